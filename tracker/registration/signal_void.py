"""Detects a susceptibility signal void that reaches into the brain, so that registration can ignore it.

A void is fixed in the scanner. If it is the strongest feature in the reference image, registration aligns the void
instead of the head, and reports too little motion with a high correlation.
"""

import numpy as np
from scipy.ndimage import binary_dilation, distance_transform_edt

from ...proto.transforms import make_affine, transform_points
from ..image.image import Image

# The search region in the head frame at 30 weeks: the cerebrum, above the skull base, which is dark too.
_CEREBRUM_RADII_MM = np.array([33.0, 42.0, 30.0])
_MIN_HEIGHT_MM = -8.0
# Intensities are relative to the brain's median in the normalized image, which is the square root of the signal.
_MAX_CORE_INTENSITY = 0.5  # local normalization removes a shallower void
_MAX_RIM_INTENSITY = 0.8
_MIN_CORE_FRACTION = 0.015  # of the search region
_GROWTH_MM = 24.0  # how far the void is traced beyond the search region
_MARGIN_MM = 9.0  # local normalization spreads the void's edge over this distance
_RAMP_MM = 6.0


def _find_cerebrum(head_from_voxel: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the mask of the search region on a grid of `shape`, which the 4x4 `head_from_voxel` maps to the head."""
    in_head_mm = transform_points(head_from_voxel, np.moveaxis(np.indices(shape), 0, -1))
    return (np.linalg.norm(in_head_mm / _CEREBRUM_RADII_MM, axis=-1) < 1) & (in_head_mm[..., 2] > _MIN_HEIGHT_MM)


# Most heads have no void, which a coarse grid in the head frame shows quickly.
_GRID_SHAPE = 18, 22, 11
_HEAD_FROM_GRID = make_affine(4 * np.eye(3), np.array([-34.0, -42.0, -6.0]))
_IS_CEREBRUM_IN_GRID = _find_cerebrum(_HEAD_FROM_GRID, _GRID_SHAPE)


def compute_void_weights(image: Image, lps_from_head: np.ndarray, head_scale: float) -> np.ndarray | None:
    """Return weights on the grid of the smoothed `image` that fall from 1 to 0 near a void, or None without one.

    `lps_from_head` is the 4x4 pose of a head of `head_scale`.
    """
    lps_from_scaled = lps_from_head @ np.diag([head_scale, head_scale, head_scale, 1])
    samples = image.resample_to_grid(lps_from_scaled @ _HEAD_FROM_GRID, _GRID_SHAPE).data[_IS_CEREBRUM_IN_GRID]
    samples = samples[samples > 0]  # the others are outside the field of view
    if not len(samples):
        return None
    brain_level = np.median(samples)
    if np.mean(samples < _MAX_CORE_INTENSITY * brain_level) < _MIN_CORE_FRACTION:
        return None
    is_cerebrum = _find_cerebrum(np.linalg.solve(lps_from_scaled, image.lps_from_voxel), image.data.shape)
    is_dark = image.data < _MAX_RIM_INTENSITY * brain_level
    is_void = binary_dilation(is_dark & is_cerebrum, iterations=round(_GROWTH_MM / image.voxel_mm.mean()), mask=is_dark)
    distance_mm = distance_transform_edt(~is_void, image.voxel_mm)
    return np.clip((distance_mm - _MARGIN_MM) / _RAMP_MM, 0, 1).astype(np.float32)
