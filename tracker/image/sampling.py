"""Linear interpolation kernels, used by both the tracker and the simulator."""

import numpy as np
from numba import njit

_ALIGNMENT_TOLERANCE_VOXELS = 1e-5  # exceeds the rounding error of an affine stored as float32
_MIN_INTERPOLATION_WEIGHT = 10 * _ALIGNMENT_TOLERANCE_VOXELS  # smaller weights are treated as zero
_KERNEL_RADIUS_SDS = 2.6


@njit(cache=True, fastmath=True, inline="always")
def interpolate_trilinear(image: np.ndarray, x: float, y: float, z: float) -> float:
    """Return the value of the 3D `image` at the voxel coordinates (`x`, `y`, `z`), clamped to its border."""
    size_i, size_j, size_k = image.shape
    x, y, z = min(max(x, 0.0), size_i - 1.0), min(max(y, 0.0), size_j - 1.0), min(max(z, 0.0), size_k - 1.0)
    # Unsigned indices avoid Numba's check for negative indices.
    i, j, k = np.uint32(x), np.uint32(y), np.uint32(z)
    i1 = np.uint32(min(i + 1, size_i - 1))
    j1 = np.uint32(min(j + 1, size_j - 1))
    k1 = np.uint32(min(k + 1, size_k - 1))
    fraction_i, fraction_j, fraction_k = np.float32(x - i), np.float32(y - j), np.float32(z - k)
    # Interpolate along k, then j, then i. The digits in each name are the offsets along i and j.
    value_00 = image[i, j, k] + fraction_k * (image[i, j, k1] - image[i, j, k])
    value_01 = image[i, j1, k] + fraction_k * (image[i, j1, k1] - image[i, j1, k])
    value_10 = image[i1, j, k] + fraction_k * (image[i1, j, k1] - image[i1, j, k])
    value_11 = image[i1, j1, k] + fraction_k * (image[i1, j1, k1] - image[i1, j1, k])
    value_0 = value_00 + fraction_j * (value_01 - value_00)
    value_1 = value_10 + fraction_j * (value_11 - value_10)
    return value_0 + fraction_i * (value_1 - value_0)


@njit(cache=True, fastmath=True, inline="always")
def interpolate_with_gradient(
    image: np.ndarray, x: np.float32, y: np.float32, z: np.float32
) -> tuple[float, float, float, float]:
    """Return the trilinear interpolation of `image` at a voxel position, and its three derivatives.

    (`x`, `y`, `z`) are not clamped: each must be at least 0 and below the last index of its axis.
    """
    i, j, k = np.uint32(np.int32(x)), np.uint32(np.int32(y)), np.uint32(np.int32(z))
    i1, j1, k1 = np.uint32(i + 1), np.uint32(j + 1), np.uint32(k + 1)
    u, v, w = x - np.float32(i), y - np.float32(j), z - np.float32(k)
    # a, b, c and d are the values on the cell's four edges along k, and da to dd are their derivatives.
    da, db = image[i, j, k1] - image[i, j, k], image[i, j1, k1] - image[i, j1, k]
    dc, dd = image[i1, j, k1] - image[i1, j, k], image[i1, j1, k1] - image[i1, j1, k]
    a, b, c, d = image[i, j, k] + w * da, image[i, j1, k] + w * db, image[i1, j, k] + w * dc, image[i1, j1, k] + w * dd
    lower, upper = a + v * (b - a), c + v * (d - c)
    lower_dk, upper_dk = da + v * (db - da), dc + v * (dd - dc)
    return lower + u * (upper - lower), upper - lower, b - a + u * (d - c - b + a), lower_dk + u * (upper_dk - lower_dk)


def resample_array(image: np.ndarray, voxel_from_output: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """Interpolate the 3D `image` onto a grid of the given `shape`, with zeros outside the field of view.

    `voxel_from_output` is the (4, 4) affine from output indices to indices of `image`. An axis-aligned transform
    uses the faster separable filter, and a translation by whole voxels is a copy.
    """
    spacing = voxel_from_output.diagonal()[:3]
    if np.abs(voxel_from_output[:3, :3] - np.diag(spacing)).max() > _ALIGNMENT_TOLERANCE_VOXELS:
        return resample_oblique(image, voxel_from_output, np.zeros(shape, np.float32))
    origin = voxel_from_output[:3, 3]
    if max(np.abs(spacing - 1).max(), np.abs(origin - origin.round()).max()) < _ALIGNMENT_TOLERANCE_VOXELS:
        return _copy_box(image, origin.round().astype(int), shape)
    weights_i, weights_j, weights_k = (
        _compute_linear_weights(origin[axis] + spacing[axis] * np.arange(shape[axis]), image.shape[axis])
        for axis in range(3)
    )
    return apply_separable_filter(image, weights_i, weights_j, weights_k)


def _copy_box(image: np.ndarray, corner: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """Return the box of `shape` that starts at the (3,) index `corner` of `image`, with zeros outside `image`."""
    output = np.zeros(shape, np.float32)
    start, stop = np.maximum(corner, 0), np.minimum(corner + shape, image.shape)
    if np.all(stop > start):
        output[*map(slice, start - corner, stop - corner, strict=True)] = image[*map(slice, start, stop, strict=True)]
    return output


@njit(cache=True, fastmath=True, nogil=True)
def resample_oblique(image: np.ndarray, voxel_from_output: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Interpolate the 3D `image` into the 3D array `output`, and return `output`.

    `voxel_from_output` is the (4, 4) affine from output indices to indices of `image`. Output voxels outside the
    field of view are not written.
    """
    size_i, size_j, size_k = image.shape
    matrix = voxel_from_output
    shape = output.shape
    step_x, step_y, step_z = np.float32(matrix[0, 2]), np.float32(matrix[1, 2]), np.float32(matrix[2, 2])
    last_x, last_y, last_z = np.float32(size_i - 1), np.float32(size_j - 1), np.float32(size_k - 1)
    for i in range(shape[0]):
        for j in range(shape[1]):
            x0 = np.float32(matrix[0, 0] * i + matrix[0, 1] * j + matrix[0, 3])
            y0 = np.float32(matrix[1, 0] * i + matrix[1, 1] * j + matrix[1, 3])
            z0 = np.float32(matrix[2, 0] * i + matrix[2, 1] * j + matrix[2, 3])
            for k in range(shape[2]):
                x, y, z = x0 + step_x * np.float32(k), y0 + step_y * np.float32(k), z0 + step_z * np.float32(k)
                if min(x, y, z) >= 0 and x < last_x and y < last_y and z < last_z:
                    output[i, j, k] = interpolate_with_gradient(image, x, y, z)[0]  # the compiler drops the gradient
                elif -0.5 <= x <= size_i - 0.5 and -0.5 <= y <= size_j - 0.5 and -0.5 <= z <= size_k - 0.5:
                    output[i, j, k] = interpolate_trilinear(image, float(x), float(y), float(z))
    return output


def upsample_linear(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate the 3D `image` onto a finer grid of the given `shape` that covers the same field of view."""
    weights_i, weights_j, weights_k = map(build_upsampling_weights, image.shape, shape, strict=True)
    return apply_separable_filter(image.astype(np.float32), weights_i, weights_j, weights_k)


def build_upsampling_weights(input_size: int, output_size: int) -> np.ndarray:
    """Return the (`output_size`, `input_size`) matrix that interpolates one axis over the same field of view."""
    return _compute_linear_weights((np.arange(output_size) + 0.5) * input_size / output_size - 0.5, input_size)


@njit(cache=True)
def _compute_linear_weights(positions: np.ndarray, input_size: int) -> np.ndarray:
    """Return the (positions, input_size) matrix that interpolates one axis at the voxel coordinates `positions`."""
    weights = np.zeros((len(positions), input_size), np.float32)
    for row in range(len(positions)):
        position = positions[row]
        if -0.5 <= position <= input_size - 0.5:
            clamped = min(max(position, 0.0), input_size - 1.0)
            for column in range(int(clamped), min(int(clamped) + 2, input_size)):
                weight = 1 - abs(clamped - column)
                if weight > _MIN_INTERPOLATION_WEIGHT:
                    weights[row, column] = weight
    return weights


@njit(cache=True, fastmath=True, error_model="numpy")
def build_gaussian_weights(first: int, last: int, length: int, sd: float, upsampling: int) -> np.ndarray:
    """Return the (outputs, `length`) matrix that smooths one axis by a Gaussian of `sd` voxels.

    The outputs lie from voxel `first` to voxel `last`, with `upsampling` of them for each voxel.
    """
    weights = np.zeros(((last - first) * upsampling + 1, length), np.float32)
    radius = max(_KERNEL_RADIUS_SDS * sd, 1.9)
    for output in range(len(weights)):
        position = first + output / upsampling
        start, stop = max(int(np.ceil(position - radius)), 0), min(int(position + radius) + 1, length)
        total = 0.0
        for index in range(start, stop):
            weights[output, index] = np.exp(-0.5 * ((index - position) / sd) ** 2)
            total += weights[output, index]
        for index in range(start, stop):
            weights[output, index] /= total
    return weights


@njit(cache=True, fastmath=True, nogil=True)
def apply_separable_filter(
    image: np.ndarray, weights_i: np.ndarray, weights_j: np.ndarray, weights_k: np.ndarray
) -> np.ndarray:
    """Multiply each axis of the 3D `image` by its (output size, input size) band matrix of weights.

    Only input voxels with a nonzero weight are read.
    """
    ranges_i = _find_nonzero_ranges(weights_i)
    ranges_j = _find_nonzero_ranges(weights_j)
    ranges_k = _find_nonzero_ranges(weights_k)
    size_j, size_k = len(weights_j), len(weights_k)
    output = np.zeros((len(weights_i), size_j, size_k), np.float32)
    start_j, stop_j = _merge_ranges(ranges_j)
    start_k, stop_k = _merge_ranges(ranges_k)

    # Store `weights_k` by diagonal, so that the last axis needs only a few gathers that the compiler can vectorize.
    tap_count = (ranges_k[:, 1] - ranges_k[:, 0]).max()
    tap_indices = np.zeros((tap_count, size_k), np.uint32)
    tap_weights = np.zeros((tap_count, size_k), np.float32)
    for k in range(size_k):
        for tap in range(ranges_k[k, 1] - ranges_k[k, 0]):
            tap_indices[tap, k] = ranges_k[k, 0] + tap - start_k
            tap_weights[tap, k] = weights_k[k, ranges_k[k, 0] + tap]

    line = np.empty(stop_k - start_k, np.float32)  # filtered along i
    plane = np.empty((image.shape[1], size_k), np.float32)  # filtered along i and k
    for i in range(len(output)):
        for input_j in range(start_j, stop_j):
            line[:] = 0
            for input_i in range(ranges_i[i, 0], ranges_i[i, 1]):
                _add_scaled_row(line, image[input_i, input_j, start_k:stop_k], weights_i[i, input_i])
            row = plane[input_j]
            row[:] = 0
            for tap in range(tap_count):
                for k in range(size_k):
                    row[k] += tap_weights[tap, k] * line[tap_indices[tap, k]]
        for j in range(size_j):
            for input_j in range(ranges_j[j, 0], ranges_j[j, 1]):
                _add_scaled_row(output[i, j], plane[input_j], weights_j[j, input_j])
    return output


@njit(cache=True, fastmath=True, inline="always")
def _add_scaled_row(total: np.ndarray, row: np.ndarray, weight: float) -> None:
    for index in range(len(total)):
        total[index] += weight * row[index]


@njit(cache=True)
def _find_nonzero_ranges(weights: np.ndarray) -> np.ndarray:
    """Return the (rows, 2) start and stop columns of the nonzero `weights` of each row, or (0, 0) if it has none."""
    ranges = np.zeros((len(weights), 2), np.int64)
    for row in range(len(weights)):
        for column in range(weights.shape[1]):
            if weights[row, column] != 0:
                if ranges[row, 1] == 0:
                    ranges[row, 0] = column
                ranges[row, 1] = column + 1
    return ranges


@njit(cache=True)
def _merge_ranges(ranges: np.ndarray) -> tuple[int, int]:
    """Return the start and stop of the smallest range that contains all non-empty (rows, 2) `ranges`."""
    start = stop = ranges[:, 1].max()
    for row_range in ranges:
        if row_range[1]:
            start = min(start, row_range[0])
    return start, stop
