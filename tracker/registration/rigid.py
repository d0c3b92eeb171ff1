"""Robust rigid registration by Gauss-Newton, with a linear intensity model that absorbs the residual bias field.

The kernels run short loops over float32 rows, which the compiler vectorizes.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from ..body.rig import compute_rodrigues
from ..image.sampling import interpolate_with_gradient
from ..linear_algebra import compose_affines, invert_affine, solve_positive_definite

VALUE, WEIGHT = 3, 4
"""Rows of a sample array. Rows 0 to 2 hold the position in mm. A weight is at most 1, and scales the residual."""

# The parameters are a translation, a rotation vector, an intensity offset, a gain, and the gain's spatial gradient.
_RIGID_COUNT, _PARAMETER_COUNT = 6, 11
_OFFSET, _GAIN = _RIGID_COUNT, _RIGID_COUNT + 1
_HEAD_RADIUS_MM = 40.0
_CAUCHY_SCALE_SDS = 2.0
_LEAST_SQUARES_SCALE = 1e3  # far above any residual, so that every Cauchy weight is 1
_SD_PER_MEDIAN_ABSOLUTE = 1.48  # for normally distributed residuals
_CONVERGENCE_TOLERANCE_MM = 0.03  # of the displacement at _HEAD_RADIUS_MM in one iteration
# Noise in the image gradients inflates the Hessian, so plain Gauss-Newton steps are too short.
_MAX_STEP_FACTOR = 3.0
_MIN_SAMPLE_COUNT = 70
_MEDIAN_SAMPLE_COUNT = 200
_RELATIVE_DAMPING = 2e-6  # float32 rounding would otherwise make the Hessian of a blank reference indefinite


class RegistrationResult(NamedTuple):
    """The estimated pose and the quality of the fit."""

    lps_from_head: np.ndarray
    correlation: float
    """The robustly weighted correlation between the samples and the reference; 0 if too few samples overlap."""
    sd_mm: float
    sd_deg: float
    """The least-squares standard deviations of the translation and the rotation."""


@njit(cache=True, fastmath=True, nogil=True, error_model="numpy")
def register_samples(
    reference: np.ndarray,
    voxel_from_head: np.ndarray,
    samples: np.ndarray,
    initial_pose: np.ndarray,
    max_iterations: int,
    is_robust: bool,
) -> tuple[np.ndarray, float, float, float]:
    """Find the pose at which the 3D array `reference` best predicts `samples`. Return a `RegistrationResult`'s fields.

    `voxel_from_head` maps the head frame into the voxels of `reference`. The (5, N) `samples` are positioned in the
    head frame at the 4x4 `initial_pose`. `is_robust` gives outliers less weight.
    """
    sample_count = samples.shape[1]
    rows = np.empty((_PARAMETER_COUNT + 1, sample_count), np.float32)  # the Jacobian, and then the residuals
    head_from_initial = np.eye(4)
    intensity_model = np.zeros(_PARAMETER_COUNT - _RIGID_COUNT)
    intensity_model[1] = 1
    previous_step, step_factor = np.zeros(_PARAMETER_COUNT), 1.0
    for _ in range(max_iterations):
        inside_count = _linearize_residuals(
            reference, voxel_from_head, samples, head_from_initial, intensity_model, rows
        )
        if inside_count < _MIN_SAMPLE_COUNT:
            return initial_pose.copy(), 0.0, np.inf, np.inf
        residual_scale = _estimate_residual_scale(rows[-1])
        products = _multiply_rows(rows, _CAUCHY_SCALE_SDS * residual_scale if is_robust else _LEAST_SQUARES_SCALE)
        hessian = products[:-1, :-1].copy()
        step = solve_positive_definite(hessian, products[-1, :-1].copy())
        # The secant rule: if a step of this factor left the fraction r of the previous one, 1 / (1 - r) would not have.
        remainder = _project_step(step, previous_step) / (_project_step(previous_step, previous_step) + 1e-12)
        step_factor = min(max(step_factor / max(1 - remainder, 0.1), 0.7), _MAX_STEP_FACTOR)
        previous_step = step
        head_from_initial = compose_affines(_build_rigid_step(step, step_factor), head_from_initial)
        for n in range(len(intensity_model)):
            intensity_model[n] += step[_RIGID_COUNT + n]
        if _project_step(step, step) < _CONVERGENCE_TOLERANCE_MM**2:
            break

    # The Hessian's offset and gain entries are the weighted moments of the reference's intensities.
    total_weight = hessian[_OFFSET, _OFFSET]
    variance = hessian[_GAIN, _GAIN] / total_weight - (hessian[_OFFSET, _GAIN] / total_weight) ** 2
    explained_variance = max(intensity_model[1], 0.0) ** 2 * max(variance, 0.0)
    correlation = np.sqrt(explained_variance / (explained_variance + products[-1, -1] / total_weight + 1e-8))
    variances = np.zeros(2)
    for parameter in range(_RIGID_COUNT):
        unit_vector = np.zeros(_PARAMETER_COUNT)
        unit_vector[parameter] = 1
        variances[parameter // 3] += solve_positive_definite(hessian, unit_vector)[parameter] * residual_scale**2
    lps_from_head = compose_affines(initial_pose, invert_affine(head_from_initial))
    return lps_from_head, correlation, np.sqrt(variances[0]), np.degrees(np.sqrt(variances[1]))


def linearize_samples(reference: np.ndarray, voxel_from_head: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return the (12, N) Jacobian and residuals of the registered `samples`, robustly weighted and in units of SD.

    The parameters are those of `register_samples`. The first three rows are the derivatives by the translation.
    """
    rows = np.empty((_PARAMETER_COUNT + 1, samples.shape[1]), np.float32)
    intensity_model = np.array([0.0, 1, 0, 0, 0])
    _linearize_residuals(reference, voxel_from_head, samples, np.eye(4), intensity_model, rows)
    products = _multiply_rows(rows, _LEAST_SQUARES_SCALE)[_OFFSET:, _OFFSET:]
    intensity_model += solve_positive_definite(products[:-1, :-1].copy(), products[-1, :-1].copy())
    _linearize_residuals(reference, voxel_from_head, samples, np.eye(4), intensity_model, rows)
    residual_scale = _estimate_residual_scale(rows[-1])
    return np.asarray(rows / np.hypot(residual_scale, rows[-1] / _CAUCHY_SCALE_SDS))


@njit(cache=True, fastmath=True)
def _compute_median(values: np.ndarray) -> float:
    """Return the approximate median of the float32 `values` by bisection. Numba takes seconds to compile NumPy's."""
    low = high = np.float32(0)
    for value in values:
        low, high = min(low, value), max(high, value)
    for _ in range(14):
        middle = (low + high) / np.float32(2)
        smaller_count = 0
        for n in range(len(values)):
            smaller_count += values[n] < middle
        low, high = (middle, high) if 2 * smaller_count < len(values) else (low, middle)
    return float(low + high) / 2


@njit(cache=True, fastmath=True)
def _estimate_residual_scale(residuals: np.ndarray) -> float:
    """Return the robust SD of the `residuals`. Those of samples outside the reference are 0, and are ignored."""
    magnitudes = np.empty(len(residuals), np.float32)
    count = 0
    for n in range(0, len(residuals), len(residuals) // _MEDIAN_SAMPLE_COUNT + 1):
        magnitudes[count] = abs(residuals[n])
        count += residuals[n] != 0
    return _SD_PER_MEDIAN_ABSOLUTE * _compute_median(magnitudes[:count]) + 1e-4


@njit(cache=True, fastmath=True)
def _project_step(first: np.ndarray, second: np.ndarray) -> float:
    """Return the inner product of two steps' rigid parameters, in mm² of displacement at `_HEAD_RADIUS_MM`."""
    total = 0.0
    for axis in range(3):
        total += first[axis] * second[axis] + _HEAD_RADIUS_MM**2 * first[3 + axis] * second[3 + axis]
    return total


@njit(cache=True, fastmath=True)
def _build_rigid_step(step: np.ndarray, factor: float) -> np.ndarray:
    """Return the 4x4 transform with `factor` times the translation `step[:3]` and the rotation vector `step[3:6]`."""
    rotation = np.empty((3, 3))
    compute_rodrigues(factor * step[3], factor * step[4], factor * step[5], rotation, np.empty((3, 3)))
    transform = np.eye(4)
    for row in range(3):
        transform[row, 3] = factor * step[row]
        for column in range(3):
            transform[row, column] = rotation[row, column]
    return transform


@njit(cache=True, fastmath=True, error_model="numpy")
def _linearize_residuals(
    reference: np.ndarray,
    voxel_from_head: np.ndarray,
    samples: np.ndarray,
    head_from_initial: np.ndarray,
    intensity_model: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Fill the (12, N) `rows` with the weighted Jacobian and residuals. Return the count of samples in `reference`."""
    sample_count = samples.shape[1]
    points_mm = _transform_rows(head_from_initial, samples, 1.0)
    voxels = _transform_rows(voxel_from_head, points_mm, 1.0)
    predicted, weights = rows[_GAIN], rows[_OFFSET]
    last_i, last_j, last_k = reference.shape[0] - 1, reference.shape[1] - 1, reference.shape[2] - 1
    inside_count = 0
    for n in range(sample_count):  # each voxel position is replaced by the reference's gradient there
        i, j, k = voxels[0, n], voxels[1, n], voxels[2, n]
        if 0 <= i < last_i and 0 <= j < last_j and 0 <= k < last_k:
            predicted[n], voxels[0, n], voxels[1, n], voxels[2, n] = interpolate_with_gradient(reference, i, j, k)
            weights[n] = samples[WEIGHT, n]
            inside_count += weights[n] > 0
        else:
            predicted[n] = weights[n] = 0
    gradients = _transform_rows(voxel_from_head.T.copy(), voxels, 0.0)

    offset, mean_gain = np.float32(intensity_model[0]), np.float32(intensity_model[1])
    gains = weights.copy()
    for n in range(sample_count):
        gains[n] *= mean_gain
    for axis in range(3):
        slope, scale = np.float32(intensity_model[2 + axis]), np.float32(1 / _HEAD_RADIUS_MM)
        positions_mm, derivatives = points_mm[axis], rows[_GAIN + 1 + axis]
        for n in range(sample_count):
            weighted_position = weights[n] * scale * positions_mm[n]
            gains[n] += slope * weighted_position
            derivatives[n] = predicted[n] * weighted_position
    residuals, values = rows[-1], samples[VALUE]
    for n in range(sample_count):
        residuals[n] = weights[n] * (values[n] - offset) - gains[n] * predicted[n]
        predicted[n] *= weights[n]
    for axis in range(3):
        first, second = (axis + 1) % 3, (axis + 2) % 3
        for n in range(sample_count):
            rows[axis, n] = gains[n] * gradients[axis, n]
        for n in range(sample_count):
            moment = points_mm[first, n] * gradients[second, n] - points_mm[second, n] * gradients[first, n]
            rows[3 + axis, n] = gains[n] * moment
    return inside_count


@njit(cache=True, fastmath=True)
def _transform_rows(matrix: np.ndarray, points: np.ndarray, translation_factor: float) -> np.ndarray:
    """Apply the 4x4 `matrix` to the first three rows of `points`. A `translation_factor` of 0 maps vectors."""
    transformed = np.empty((3, points.shape[1]), np.float32)
    for row in range(3):
        a, b, c = np.float32(matrix[row, 0]), np.float32(matrix[row, 1]), np.float32(matrix[row, 2])
        translation = np.float32(translation_factor * matrix[row, 3])
        for n in range(points.shape[1]):
            transformed[row, n] = a * points[0, n] + b * points[1, n] + c * points[2, n] + translation
    return transformed


@njit(cache=True, fastmath=True, error_model="numpy")
def _multiply_rows(rows: np.ndarray, cauchy_scale: float) -> np.ndarray:
    """Return the damped inner products of all `rows`, under Cauchy weights of `cauchy_scale` on the last row."""
    row_count, sample_count = rows.shape
    products = np.empty((row_count, row_count))
    weights = np.empty(sample_count, np.float32)
    weighted_row = np.empty(sample_count, np.float32)
    inverse_variance = np.float32(1 / cauchy_scale**2)
    for n in range(sample_count):
        weights[n] = np.float32(1) / (
            np.float32(1) + rows[row_count - 1, n] * rows[row_count - 1, n] * inverse_variance
        )
    for row in range(row_count):
        for n in range(sample_count):
            weighted_row[n] = weights[n] * rows[row, n]
        for column in range(row + 1):
            total = np.float32(0)
            for n in range(sample_count):
                total += weighted_row[n] * rows[column, n]
            products[row, column] = products[column, row] = total
        if row < _PARAMETER_COUNT:
            products[row, row] += 1e-3 + _RELATIVE_DAMPING * products[row, row]
    return products
