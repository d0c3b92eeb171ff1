"""Receive-coil bias-field correction and intensity normalization, the first step for every volume."""

from functools import lru_cache
from itertools import permutations
from math import ceil

import numpy as np
from numba import njit
from scipy.ndimage import gaussian_filter1d

from ...proto.transforms import make_affine
from .image import Image
from .network_grid import GRID_MM
from .sampling import apply_separable_filter, build_upsampling_weights

# Rows are the LPS directions of the canonical array axes: inferior, posterior, left. This order is right-handed, and
# its last axis is the one that scanners typically store contiguously.
_CANONICAL_AXES = np.array([[0, 0, -1], [0, 1, 0], [1, 0, 0]])
_BLOCK_SIDE_MM = 18.0  # resolution at which the bias field is estimated
_SMOOTHING_SD_MM = 22.0  # standard deviation of the Gaussian filter on the block means
_BIAS_FLOOR_FRACTION = 0.1  # of the mean tissue intensity; added to the bias field so that noise in air stays dark
_MIN_INTENSITY = 1e-30  # a smaller divisor, or one above its reciprocal, risks float32 overflow
_MAX_INTENSITY_RATIO = 6.0  # upper limit of a voxel's intensity divided by the bias field


def correct_bias_field(image: Image) -> Image:
    """Return the normalized image: the square root of each voxel of `image` divided by its local mean.

    The result is independent of the coil sensitivity, the intensity units and the stored axis order. Voxels of
    1.5 mm or less are binned first. An image with no usable signal gives zeros.
    """
    image = _bin_small_voxels(_reorient_to_canonical(image))
    data = image.data.astype(np.float32, order="C")  # the only full-size copy, which is normalized in place
    sides = zip(image.voxel_mm.tolist(), data.shape, strict=True)
    block_means = _compute_block_means(data, *(ceil(voxel_mm * size / _BLOCK_SIDE_MM) for voxel_mm, size in sides))
    tissue_intensity = _compute_tissue_intensity(block_means)
    if not _MIN_INTENSITY < tissue_intensity < 1 / _MIN_INTENSITY:
        return Image(np.zeros_like(data), image.lps_from_voxel)

    output_shape = len(block_means), *data.shape[1:]
    weights_i, weights_j, weights_k = map(_build_smoothing_weights, block_means.shape, output_shape, strict=True)
    floored_means = (block_means + _BIAS_FLOOR_FRACTION * tissue_intensity).astype(np.float32)
    _normalize_in_place(data, apply_separable_filter(floored_means, weights_i, weights_j, weights_k))
    return Image(data, image.lps_from_voxel)


@lru_cache(maxsize=64)
def _build_smoothing_weights(block_count: int, output_size: int) -> np.ndarray:
    """Return the (`output_size`, `block_count`) matrix that smooths and upsamples block means along one axis."""
    sd_blocks = _SMOOTHING_SD_MM / _BLOCK_SIDE_MM
    smoothing = gaussian_filter1d(np.eye(block_count, dtype=np.float32), sd_blocks, 0, mode="nearest", truncate=3)
    return build_upsampling_weights(block_count, output_size) @ smoothing


@njit(cache=True, error_model="numpy")
def _compute_tissue_intensity(block_means: np.ndarray) -> float:
    """Return the mean of those `block_means` that reach the mean of all."""
    total, count = 0.0, 0
    for value in block_means.flat:
        total += value
    threshold, total = 0.999 * total / block_means.size, 0.0  # the factor allows for rounding in a uniform image
    for value in block_means.flat:
        if value >= threshold:
            total, count = total + value, count + 1
    return total / count


def _reorient_to_canonical(image: Image) -> Image:
    """Permute and flip the axes of `image` to match `_CANONICAL_AXES` as closely as possible."""
    cosines = (_CANONICAL_AXES @ image.lps_from_voxel[:3, :3] / image.voxel_mm).tolist()
    axis_order = max(permutations(range(3)), key=lambda axes: sum(abs(cosines[n][axes[n]]) for n in range(3)))
    signs = [-1 if cosines[n][axis] < 0 else 1 for n, axis in enumerate(axis_order)]
    voxel_from_canonical = np.zeros((4, 4))
    voxel_from_canonical[3, 3] = 1
    for n, (axis, sign) in enumerate(zip(axis_order, signs, strict=True)):
        voxel_from_canonical[axis, n] = sign
        voxel_from_canonical[axis, 3] = (sign < 0) * (image.data.shape[axis] - 1)
    data = image.data.transpose(axis_order)[:: signs[0], :: signs[1], :: signs[2]]
    return Image(data, image.lps_from_voxel @ voxel_from_canonical)


def _bin_small_voxels(image: Image) -> Image:
    """Average voxels of 1.5 mm or less by integer factors, because interpolation to 3 mm alone would alias."""
    factors = GRID_MM / image.voxel_mm + 1e-3
    if max(factors.tolist()) < 2:
        return image
    bin_factors = np.clip(factors.astype(int), 1, image.data.shape)
    binned_shape = image.data.shape // bin_factors
    trimmed = image.data[tuple(slice(size) for size in binned_shape * bin_factors)].astype(np.float32, order="C")
    voxel_from_binned = make_affine(np.diag(bin_factors), (bin_factors - 1) / 2)
    return Image(_compute_block_means(trimmed, *binned_shape), image.lps_from_voxel @ voxel_from_binned)


@njit(cache=True, fastmath=True, nogil=True)
def _compute_block_means(data: np.ndarray, count_i: int, count_j: int, count_k: int) -> np.ndarray:
    """Divide the 3D `data` into (count_i, count_j, count_k) blocks and average each. Negative values count as 0."""
    size_i, size_j, size_k = data.shape
    count_i, count_j, count_k = min(count_i, size_i), min(count_j, size_j), min(count_k, size_k)
    means = np.empty((count_i, count_j, count_k))
    for block_i in range(count_i):
        for block_j in range(count_j):
            row_sum = np.zeros(size_k, np.float32)
            row_count = 0
            for i in range(block_i * size_i // count_i, (block_i + 1) * size_i // count_i):
                for j in range(block_j * size_j // count_j, (block_j + 1) * size_j // count_j):
                    row_count += 1
                    for k in range(size_k):
                        row_sum[k] += max(data[i, j, k], np.float32(0))
            for block_k in range(count_k):
                start_k, stop_k = block_k * size_k // count_k, (block_k + 1) * size_k // count_k
                total = 0.0
                for k in range(start_k, stop_k):
                    total += row_sum[k]
                means[block_i, block_j, block_k] = total / (row_count * (stop_k - start_k))
    return means


@njit(cache=True, fastmath=True, nogil=True, error_model="numpy")
def _normalize_in_place(data: np.ndarray, bias_planes: np.ndarray) -> None:
    """Overwrite the (i, j, k) `data` with the square root of its clipped ratio to the bias field.

    `bias_planes` is the (blocks, j, k) bias field. It is interpolated along i here, to avoid a full-size array.
    """
    plane_count = len(bias_planes)
    for i in range(len(data)):
        position = min(max((i + 0.5) * plane_count / len(data) - 0.5, 0.0), plane_count - 1.0)
        fraction = np.float32(position - int(position))
        lower = bias_planes[int(position)].ravel()
        upper = bias_planes[min(int(position) + 1, plane_count - 1)].ravel()
        plane = data[i].ravel()
        for index in range(len(plane)):
            ratio = plane[index] / (lower[index] + fraction * (upper[index] - lower[index]))
            plane[index] = np.sqrt(min(max(ratio, np.float32(0)), np.float32(_MAX_INTENSITY_RATIO)))
