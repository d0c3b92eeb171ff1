"""Template matching between two noisy images in patient coordinates: has the anatomy around a point changed?"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import sliding_window_view

from ...proto.transforms import transform_points
from .image import Image
from .sampling import interpolate_trilinear

_PATCH_RADIUS_MM = 13.0  # half the side of a template patch
_MIN_PATCH_RADIUS_VOXELS = 3
_MAX_SHIFT_VOXELS = 0.7  # the first-order approximation of a shift is not valid beyond this
_MAX_RESIDUAL_VARIANCE_FRACTION = 0.1  # relative to the signal variance of the patch
_NOISE_MARGIN_SDS = 4.0  # added to the residual limit, in standard errors of the variance estimate
_GRADIENT_REGULARIZATION = 1e-3  # makes the estimated shift of a uniform patch zero
_GRID_TOLERANCE_VOXELS = 0.01  # a template whose voxels are this close to those of the image needs no interpolation
# Trilinear interpolation correlates the noise of adjacent voxels. This is the largest resulting lag-1 autocorrelation
# of the difference between an interpolated and an acquired patch, averaged over the three axes.
_MAX_INTERPOLATED_NOISE_CORRELATION = 1 / 18


class TemplatePatches(NamedTuple):
    """Image patches around several points, stored for comparison with a later image on any grid."""

    lps_from_patch: np.ndarray
    """(points, 4, 4): the affine from each patch's voxel indices to LPS mm."""
    voxels: np.ndarray
    """(points, i, j, k): intensities, without interpolation."""

    @classmethod
    def extract_patches(cls, image: Image, points_mm: np.ndarray) -> TemplatePatches:
        """Extract a patch of `image` around each of the (points, 3) LPS positions `points_mm`.

        A patch that would cross the border of the image is moved inside it.
        """
        radius_voxels = np.maximum((_PATCH_RADIUS_MM / image.voxel_mm).round(), _MIN_PATCH_RADIUS_VOXELS).astype(int)
        patch_shape = np.minimum(2 * radius_voxels + 1, image.data.shape)
        centres = transform_points(np.linalg.inv(image.lps_from_voxel), points_mm).round()
        corners = np.clip(centres - radius_voxels, 0, image.data.shape - patch_shape).astype(int)
        lps_from_patch = np.repeat(image.lps_from_voxel[None], len(corners), axis=0)
        lps_from_patch[:, :3, 3] = transform_points(image.lps_from_voxel, corners)
        return cls(lps_from_patch, sliding_window_view(image.data, tuple(patch_shape))[*corners.T])

    def estimate_shifts_mm(self, image: Image) -> np.ndarray:
        """Return the (points, 3) LPS translation of each patch in `image`, such as that caused by respiration.

        A row is NaN if a sub-voxel translation does not explain the change, or if the patch's centre is outside
        `image`. The estimate is one Lucas-Kanade iteration.
        """
        if min(self.voxels.shape[1:]) < 2:
            return np.full((len(self.voxels), 3), np.nan)
        voxel_from_patch = np.linalg.inv(image.lps_from_voxel) @ self.lps_from_patch
        patches, is_inside = _sample_patches(image.data, voxel_from_patch, self.voxels.shape)
        gradients, differences = _compute_gradients(self.voxels, patches)
        structure_tensors = gradients @ gradients.mT + _GRADIENT_REGULARIZATION * np.eye(3, dtype=np.float32)
        shifts = np.linalg.solve(structure_tensors, gradients @ differences)
        residuals = (differences - gradients.mT @ shifts).reshape(patches.shape)

        residual_variance, residual_signal_variance = _estimate_variances(residuals)
        _, signal_variance = _estimate_variances((self.voxels + patches) / 2)
        is_interpolated = np.abs(voxel_from_patch - voxel_from_patch.round()).max((1, 2)) > _GRID_TOLERANCE_VOXELS
        noise_fraction = _NOISE_MARGIN_SDS / np.sqrt(3 * patches[0].size)
        noise_margin = (noise_fraction + is_interpolated * _MAX_INTERPOLATED_NOISE_CORRELATION) * residual_variance
        is_match = residual_signal_variance <= _MAX_RESIDUAL_VARIANCE_FRACTION * signal_variance + noise_margin
        is_match &= is_inside & (np.square(shifts).sum((1, 2)) < _MAX_SHIFT_VOXELS**2)
        return np.where(is_match[:, None], (self.lps_from_patch[:, :3, :3] @ shifts)[..., 0], np.nan)


@njit(cache=True, fastmath=True, nogil=True)
def _sample_patches(
    image: np.ndarray, voxel_from_patch: np.ndarray, shape: tuple[int, int, int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (points, i, j, k) patches of `shape` in `image`, and whether the centre of each is inside it."""
    patches = np.empty(shape, np.float32)
    is_inside = np.ones(shape[0], np.bool_)
    for point in range(shape[0]):
        matrix = voxel_from_patch[point]
        for axis in range(3):
            centre = matrix[axis, 3]
            for column in range(3):
                centre += matrix[axis, column] * (shape[column + 1] - 1) / 2
            is_inside[point] &= -0.5 <= centre <= image.shape[axis] - 0.5
        for i in range(shape[1]):
            for j in range(shape[2]):
                for k in range(shape[3]):
                    x = matrix[0, 0] * i + matrix[0, 1] * j + matrix[0, 2] * k + matrix[0, 3]
                    y = matrix[1, 0] * i + matrix[1, 1] * j + matrix[1, 2] * k + matrix[1, 3]
                    z = matrix[2, 0] * i + matrix[2, 1] * j + matrix[2, 2] * k + matrix[2, 3]
                    patches[point, i, j, k] = interpolate_trilinear(image, x, y, z)
    return patches, is_inside


@njit(cache=True, fastmath=True, nogil=True)
def _compute_gradients(templates: np.ndarray, patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (points, 3, voxels) gradients of the mean of both arrays, and their (points, voxels, 1) difference.

    The gradients are central differences, and one-sided at the border of a patch.
    """
    point_count, size_i, size_j, size_k = patches.shape
    gradients = np.empty((point_count, 3, size_i * size_j * size_k), np.float32)
    differences = np.empty((point_count, size_i * size_j * size_k, 1), np.float32)
    for point in range(point_count):
        total = templates[point] + patches[point]
        index = 0
        for i in range(size_i):
            i0, i1 = max(i - 1, 0), min(i + 1, size_i - 1)
            for j in range(size_j):
                j0, j1 = max(j - 1, 0), min(j + 1, size_j - 1)
                for k in range(size_k):
                    k0, k1 = max(k - 1, 0), min(k + 1, size_k - 1)
                    gradients[point, 0, index] = (total[i1, j, k] - total[i0, j, k]) / (2 * (i1 - i0))
                    gradients[point, 1, index] = (total[i, j1, k] - total[i, j0, k]) / (2 * (j1 - j0))
                    gradients[point, 2, index] = (total[i, j, k1] - total[i, j, k0]) / (2 * (k1 - k0))
                    differences[point, index, 0] = templates[point, i, j, k] - patches[point, i, j, k]
                    index += 1
    return gradients, differences


@njit(cache=True, fastmath=True, nogil=True)
def _estimate_variances(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (points,) variance of the (points, i, j, k) `patches`, and the (points,) variance of their signal.

    The latter is the lag-1 autocovariance, to which uncorrelated noise does not contribute.
    """
    point_count, size_i, size_j, size_k = patches.shape
    variances, signal_variances = np.empty(point_count), np.empty(point_count)
    for point in range(point_count):
        centred = patches[point] - patches[point].mean()
        squares = products_i = products_j = products_k = 0.0
        for i in range(size_i):
            for j in range(size_j):
                for k in range(size_k):
                    value = centred[i, j, k]
                    squares += value * value
                    products_i += value * centred[i - 1, j, k] if i else 0.0
                    products_j += value * centred[i, j - 1, k] if j else 0.0
                    products_k += value * centred[i, j, k - 1] if k else 0.0
        variances[point] = squares / centred.size
        signal_variances[point] = (
            products_i * size_i / (size_i - 1) + products_j * size_j / (size_j - 1) + products_k * size_k / (size_k - 1)
        ) / (3 * centred.size)
    return variances, signal_variances
