"""Detects saturation bands in one volume: a Hough transform proposes planes, and Gauss-Newton refines each.

The kernels work in mm from the brain's centre, along the axes of LPS.
"""

import numpy as np
from numba import njit

from ..linear_algebra import compute_column_length, invert_affine, solve_positive_definite, transform_point
from .image import Image
from .sampling import apply_separable_filter, build_gaussian_weights, interpolate_trilinear
from .saturation_bands import BandCorrectedImage, SaturationBand

HEAD_BOX_MM = np.full(3, 170.0)
"""The sides of the box around a head that band detection and registration read."""
_MAX_BAND_COUNT = 3
_SAMPLE_SPACING_MM = 6.0  # the vote and the fit use every second voxel of a grid with about this spacing

# The Hough transform.
_HOUGH_RADIUS_MM = 75.0  # wider than a head, so that the skull and the uterine wall curve away from any plane
_NORMAL_COUNT = 400
_BIN_MM = 3.0
_BIN_COUNT = round(2 * _HOUGH_RADIUS_MM / _BIN_MM) + 1
_MATCHED_FILTER = np.array([-1, -2, -1, 2, 4, 2, -1, -2, -1], np.float32) / 16  # over the bins across a band
_BORDER_BIN_COUNT = 6  # a plane in these outer bins misses the head
_MIN_VOTE_CONTRAST = 0.08
_MIN_SCORE = 0.16  # for each sample in the plane; anatomy alone rarely reaches this

# The fit. Its parameters are two tilts (rad), the offset (mm), the depth, and the SD of the profile (mm).
_FIT_RADIUS_MM = 90.0
_FIT_HALF_WIDTH_MM = 9.0
_MIN_FIT_SAMPLE_COUNT = 100
_MAX_FIT_ITERATIONS = 4
_MAX_STEP = 0.06, 0.06, 3.0, 1.0, 1.0
_CONVERGENCE_TOLERANCE = 0.005, 0.005, 0.2, 0.03, 0.25
_DEPTH_RANGE = 0.02, 0.85
_SD_RANGE_MM = 1.5, 5.6  # a profile that reaches the upper limit is anatomy
_MIN_DEPTH = 0.08

_VALUE, _VOTE = 3, 4  # rows of the samples, after the position
_OFFSET, _DEPTH, _SD = 3, 4, 5  # entries of a band's vector, after the normal


def _sample_hemisphere(count: int) -> np.ndarray:
    """Return (3, `count`) unit vectors on a Fibonacci lattice."""
    height = (np.arange(count) + 0.5) / count
    longitude = np.arange(count) * np.pi * (3 - np.sqrt(5))
    radius = np.sqrt(1 - height**2)
    return np.array([radius * np.cos(longitude), radius * np.sin(longitude), height], np.float32)


_NORMALS = _sample_hemisphere(_NORMAL_COUNT)


def correct_saturation_bands(image: Image, brain_mm: np.ndarray) -> BandCorrectedImage:
    """Return the box of the normalized `image` around the LPS position `brain_mm`, with its bands divided out."""
    box = image.crop_around(brain_mm, HEAD_BOX_MM)
    bands = detect_saturation_bands(box, brain_mm)
    for band in bands:
        band.apply_attenuation(box, exponent=-1)
    return BandCorrectedImage(box, bands)


def detect_saturation_bands(image: Image, brain_mm: np.ndarray) -> list[SaturationBand]:
    """Return the bands of the normalized `image` that cross the head at `brain_mm`, the highest-scoring first."""
    mm_from_voxel = image.lps_from_voxel.copy()
    mm_from_voxel[:3, 3] -= brain_mm
    return [
        SaturationBand(band[:3], band[_OFFSET] + band[:3] @ brain_mm, band[_DEPTH], band[_SD])
        for band in _find_bands(image.data, mm_from_voxel, _NORMALS)
    ]


@njit(cache=True, fastmath=True, nogil=True)
def _find_bands(data: np.ndarray, mm_from_voxel: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the (N, 6) vectors of the bands in `data`."""
    samples, mm3_per_sample = _draw_samples(data, mm_from_voxel)
    min_score = _MIN_SCORE * np.pi * _HOUGH_RADIUS_MM**2 * _BIN_MM / mm3_per_sample
    accumulator = np.zeros((_NORMAL_COUNT, _BIN_COUNT), np.int32)
    _add_votes(accumulator, normals, samples, np.ones(samples.shape[1], np.float32))
    is_withdrawn = np.zeros(samples.shape[1], np.bool_)
    bands = np.empty((_MAX_BAND_COUNT, 6))
    count = 0
    for remaining_count in range(_MAX_BAND_COUNT - 1, -1, -1):
        band = bands[count]
        if _propose_band(accumulator, normals, band) < min_score:
            break
        _fit_band(band, data, invert_affine(mm_from_voxel), samples)
        count += band[_DEPTH] > _MIN_DEPTH and band[_SD] < _SD_RANGE_MM[1]
        if not remaining_count:
            break
        factors = np.zeros(samples.shape[1], np.float32)
        for n in range(len(factors)):  # withdraw this plane's votes before searching for the next
            if abs(_compute_distance_mm(band, samples, n)) <= 3 * band[_SD] and not is_withdrawn[n]:
                factors[n], is_withdrawn[n] = -1, True
        _add_votes(accumulator, normals, samples, factors)
    return bands[:count]


@njit(cache=True, fastmath=True, error_model="numpy")
def _draw_samples(data: np.ndarray, mm_from_voxel: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the (5, N) samples of the positive voxels within `_FIT_RADIUS_MM`, and the volume that each represents.

    A vote is 1 for a voxel darker than its neighbourhood, and -1 for a brighter one. Only the sign counts, so that
    one very dark organ cannot outweigh a plane.
    """
    strides, weights, mm3_per_sample = [], [], 2.0
    for axis in range(3):
        voxel_mm = compute_column_length(mm_from_voxel, axis)
        stride = max(round(_SAMPLE_SPACING_MM / voxel_mm), 1)
        length = (data.shape[axis] - 1) // stride + 1
        strides.append(stride)
        weights.append(build_gaussian_weights(0, length - 1, length, _SAMPLE_SPACING_MM / (stride * voxel_mm), 1))
        mm3_per_sample *= stride * voxel_mm
    decimated = data[:: strides[0], :: strides[1], :: strides[2]].copy()
    local_mean = apply_separable_filter(decimated, weights[0], weights[1], weights[2])
    samples = np.empty((5, decimated.size), np.float32)
    count = 0
    for i in range(decimated.shape[0]):
        for j in range(decimated.shape[1]):
            for k in range((i + j) % 2, decimated.shape[2], 2):
                x, y, z = transform_point(mm_from_voxel, i * strides[0], j * strides[1], k * strides[2])
                squared_radius, value = x * x + y * y + z * z, decimated[i, j, k]
                if squared_radius < _FIT_RADIUS_MM**2 and value > 0:
                    contrast = 1 - value / (local_mean[i, j, k] + 1e-3)
                    has_vote = squared_radius < _HOUGH_RADIUS_MM**2 and abs(contrast) > _MIN_VOTE_CONTRAST
                    samples[0, count], samples[1, count], samples[2, count] = x, y, z
                    samples[_VALUE, count], samples[_VOTE, count] = value, has_vote * np.sign(contrast)
                    count += 1
    return samples[:, :count].copy(), mm3_per_sample


@njit(cache=True, fastmath=True)
def _add_votes(accumulator: np.ndarray, normals: np.ndarray, samples: np.ndarray, factors: np.ndarray) -> None:
    """Add each sample's vote, times its entry in `factors`, to the planes of `accumulator` that contain it."""
    points, votes = np.empty((3, len(factors)), np.float32), np.empty(len(factors), np.int32)
    count = 0
    for n in range(len(factors)):
        for axis in range(3):
            points[axis, count] = samples[axis, n] / _BIN_MM
        votes[count] = samples[_VOTE, n] * factors[n]
        count += votes[count] != 0
    # Four normals at a time: their histograms stay in the fastest cache, and their increments are independent.
    bins = np.empty((4, count), np.uint8)
    for first in range(0, _NORMAL_COUNT, 4):
        for row in range(4):
            x, y, z = normals[0, first + row], normals[1, first + row], normals[2, first + row]
            for n in range(count):
                offset = x * points[0, n] + y * points[1, n] + z * points[2, n]
                bins[row, n] = np.int32(offset + np.float32(_HOUGH_RADIUS_MM / _BIN_MM))
        histograms = accumulator[first : first + 4]
        for n in range(count):
            vote = votes[n]
            for row in range(4):
                histograms[row, bins[row, n]] += vote


@njit(cache=True, fastmath=True)
def _propose_band(accumulator: np.ndarray, normals: np.ndarray, band: np.ndarray) -> float:
    """Write to `band` the plane whose votes most exceed those on either side of it, and return that excess."""
    votes = accumulator.ravel()
    radius = len(_MATCHED_FILTER) // 2
    scores = np.zeros(len(votes), np.float32)
    for tap in range(len(_MATCHED_FILTER)):
        weight, shifted_votes, inner_scores = _MATCHED_FILTER[tap], votes[tap:], scores[radius:-radius]
        for n in range(len(inner_scores)):
            inner_scores[n] += weight * np.float32(shifted_votes[n])
    best_score = np.float32(-1e9)
    for normal in range(_NORMAL_COUNT):
        for bin_index in range(_BORDER_BIN_COUNT, _BIN_COUNT - 1 - _BORDER_BIN_COUNT):
            if scores[normal * _BIN_COUNT + bin_index] > best_score:
                best_score = scores[normal * _BIN_COUNT + bin_index]
                band[0], band[1], band[2] = normals[0, normal], normals[1, normal], normals[2, normal]
                band[_OFFSET] = (bin_index + 0.5) * _BIN_MM - _HOUGH_RADIUS_MM
    band[_DEPTH], band[_SD] = 0.3, 3.5
    return float(best_score)


@njit(cache=True, fastmath=True, inline="always")
def _compute_distance_mm(band: np.ndarray, samples: np.ndarray, index: int) -> float:
    return samples[0, index] * band[0] + samples[1, index] * band[1] + samples[2, index] * band[2] - band[_OFFSET]


@njit(cache=True, fastmath=True, error_model="numpy")
def _fit_band(band: np.ndarray, data: np.ndarray, voxel_from_mm: np.ndarray, samples: np.ndarray) -> None:
    """Refine `band` in place by Gauss-Newton on the `samples` of `data`. Its depth becomes 0 if too few lie in it."""
    # The normal is tilted along the two coordinate axes that are least parallel to it.
    main_axis = 0
    for axis in range(3):
        main_axis = axis if abs(band[axis]) > abs(band[main_axis]) else main_axis
    for _ in range(_MAX_FIT_ITERATIONS):
        products, count = _linearize_band(band, data, voxel_from_mm, samples, main_axis)
        if count < _MIN_FIT_SAMPLE_COUNT:
            band[_DEPTH] = 0
            return
        step = solve_positive_definite(products[:5, :5].copy(), products[5, :5].copy())
        has_converged = True
        for n in range(5):
            has_converged &= abs(step[n]) < _CONVERGENCE_TOLERANCE[n]
            band[(main_axis + 1 + n) % 3 if n < 2 else n + 1] += min(max(step[n], -_MAX_STEP[n]), _MAX_STEP[n])
        length = np.sqrt(band[0] ** 2 + band[1] ** 2 + band[2] ** 2)
        for n in range(_OFFSET + 1):
            band[n] /= length
        band[_DEPTH] = min(max(band[_DEPTH], _DEPTH_RANGE[0]), _DEPTH_RANGE[1])
        band[_SD] = min(max(band[_SD], _SD_RANGE_MM[0]), _SD_RANGE_MM[1])
        if has_converged:
            return


@njit(cache=True, fastmath=True, error_model="numpy")
def _linearize_band(
    band: np.ndarray, data: np.ndarray, voxel_from_mm: np.ndarray, samples: np.ndarray, main_axis: int
) -> tuple[np.ndarray, int]:
    """Return the (6, 6) inner products of five derivatives and the residual over the band's samples, and their count.

    A sample's unattenuated value is interpolated between the two sides of the band, which cancels most anatomy.
    """
    products, row = 1e-6 * np.eye(6), np.empty(6)
    depth, sd_mm = band[_DEPTH], band[_SD]
    side_mm = 2.8 * sd_mm + 2
    di, dj, dk = transform_point(voxel_from_mm, band[0], band[1], band[2])
    di, dj, dk = di - voxel_from_mm[0, 3], dj - voxel_from_mm[1, 3], dk - voxel_from_mm[2, 3]
    count = 0
    for n in range(samples.shape[1]):
        distance_mm = _compute_distance_mm(band, samples, n)
        if abs(distance_mm) >= _FIT_HALF_WIDTH_MM:
            continue
        i, j, k = transform_point(voxel_from_mm, float(samples[0, n]), float(samples[1, n]), float(samples[2, n]))
        down, up = -side_mm - distance_mm, side_mm - distance_mm
        below = interpolate_trilinear(data, i + down * di, j + down * dj, k + down * dk)
        above = interpolate_trilinear(data, i + up * di, j + up * dj, k + up * dk)
        if min(below, above) <= 0:
            continue
        baseline = (below + above + distance_mm / side_mm * (above - below)) / 2
        z_score = distance_mm / sd_mm
        profile = baseline * np.exp(-0.5 * z_score**2)
        slope = depth * profile * z_score / sd_mm
        row[0], row[1] = slope * samples[(main_axis + 1) % 3, n], slope * samples[(main_axis + 2) % 3, n]
        row[2], row[3], row[4] = -slope, -profile, -slope * z_score
        row[5] = samples[_VALUE, n] - baseline + depth * profile
        for first in range(6):
            for second in range(6):
                products[first, second] += row[first] * row[second]
        count += 1
    return products, count
