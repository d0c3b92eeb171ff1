"""The filtered copies of the box around a head, which registration reads."""

from typing import NamedTuple

import numpy as np
from numba import njit

from ..image.image import Image
from ..image.sampling import apply_separable_filter, build_gaussian_weights
from ..image.saturation_bands import BandCorrectedImage
from ..linear_algebra import compute_column_length, find_bounding_box, invert_affine

UNFILTERED, SMOOTHED, UNFILTERED_RATIO, SMOOTHED_RATIO, LOCAL_MEAN, SAMPLE_WEIGHT = range(6)
"""The channels of a `FilteredImage`. A ratio is locally normalized: it is divided by the local mean."""
_CHANNEL_COUNT = 6
_BOX_RADIUS_MM = 70.0  # at 30 weeks
_SMOOTHING_SD_VOXELS = 0.6
_LOCAL_MEAN_SD_MM = 5.0  # at 30 weeks
_MIN_LOCAL_MEAN_SD_VOXELS = 0.85
_LOCAL_MEAN_FLOOR = 0.02  # keeps the division finite where the normalized image is zero


class FilteredImage(NamedTuple):
    """The box around a head, filtered for registration. It contains the head in any orientation."""

    source: BandCorrectedImage
    channels: np.ndarray
    """(6, i, j, k) float32."""
    lps_from_voxel: np.ndarray

    def get_channel(self, channel: int) -> Image:
        """Return one channel as an image that shares its memory."""
        return Image(self.channels[channel], self.lps_from_voxel)


def filter_image(source: BandCorrectedImage, centre_mm: np.ndarray, head_scale: float) -> FilteredImage:
    """Filter the box of `source` around a head of `head_scale` whose brain is near the LPS position `centre_mm`."""
    smoothed, local_mean, lps_from_box, box = smooth_box(source.image, centre_mm, head_scale, upsampling=1)
    channels = _stack_channels(source.image.data, box, smoothed, local_mean)
    image = FilteredImage(source, channels, lps_from_box)
    # Band correction amplifies noise, and the band's profile is only approximate, so the attenuation counts twice.
    for band in source.bands:
        band.apply_attenuation(image.get_channel(SAMPLE_WEIGHT), exponent=2)
    return image


def smooth_box(
    image: Image, centre_mm: np.ndarray, head_scale: float, upsampling: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the smoothed box of `image` around a head, its local mean, its affine and its (3, 2) voxel range.

    The box is upsampled by the factor `upsampling`, and is then equally smooth everywhere. Plain linear interpolation
    is smoother between voxel centres than on them, which biases a registration towards half-voxel shifts.
    """
    return _smooth_box(image.data, image.lps_from_voxel, np.ascontiguousarray(centre_mm), head_scale, upsampling)


@njit(cache=True, fastmath=True, nogil=True)
def _smooth_box(
    data: np.ndarray, lps_from_voxel: np.ndarray, centre_mm: np.ndarray, head_scale: float, upsampling: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    voxel_from_ball = invert_affine(lps_from_voxel)
    for row in range(3):
        for column in range(3):
            voxel_from_ball[row, 3] += voxel_from_ball[row, column] * centre_mm[column]
            voxel_from_ball[row, column] *= head_scale * _BOX_RADIUS_MM
    box = find_bounding_box(voxel_from_ball, data.shape)
    lps_from_box = lps_from_voxel.copy()
    narrow, wide = [], []
    for axis in range(3):
        for row in range(3):
            lps_from_box[row, 3] += lps_from_voxel[row, axis] * box[axis, 0]
            lps_from_box[row, axis] /= upsampling
        voxel_mm = compute_column_length(lps_from_voxel, axis)
        mean_sd = max(_LOCAL_MEAN_SD_MM * head_scale / voxel_mm, _MIN_LOCAL_MEAN_SD_VOXELS)
        first, last, length = box[axis, 0], box[axis, 1], data.shape[axis]
        narrow.append(build_gaussian_weights(first, last, length, _SMOOTHING_SD_VOXELS, upsampling))
        wide.append(build_gaussian_weights(first, last, length, mean_sd, upsampling))
    smoothed = apply_separable_filter(data, narrow[0], narrow[1], narrow[2])
    local_mean = apply_separable_filter(data, wide[0], wide[1], wide[2])
    flat_mean = local_mean.ravel()
    for n in range(len(flat_mean)):
        flat_mean[n] += np.float32(_LOCAL_MEAN_FLOOR)
    return smoothed, local_mean, lps_from_box, box


@njit(cache=True, fastmath=True, nogil=True, error_model="numpy")
def _stack_channels(data: np.ndarray, box: np.ndarray, smoothed: np.ndarray, local_mean: np.ndarray) -> np.ndarray:
    size_i, size_j, size_k = smoothed.shape
    channels = np.empty((_CHANNEL_COUNT, size_i, size_j, size_k), np.float32)
    for i in range(size_i):
        for j in range(size_j):
            row = data[box[0, 0] + i, box[1, 0] + j, box[2, 0] :]
            for k in range(size_k):
                channels[UNFILTERED, i, j, k] = row[k]
                channels[SMOOTHED, i, j, k] = smoothed[i, j, k]
                channels[UNFILTERED_RATIO, i, j, k] = row[k] / local_mean[i, j, k]
                channels[SMOOTHED_RATIO, i, j, k] = smoothed[i, j, k] / local_mean[i, j, k]
                channels[LOCAL_MEAN, i, j, k] = local_mean[i, j, k]
                channels[SAMPLE_WEIGHT, i, j, k] = 1
    return channels
