"""Compositing: replaces the surroundings of a crop's fetus with the maternal tissue and fluid of a real scan."""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from ...proto.keypoints import TRUNK
from ...proto.transforms import make_affine, normalize_vectors, transform_points
from ...tracker.image.network_grid import GRID_MM
from ...tracker.image.sampling import upsample_linear
from ...tracker.keypoints.channels import make_input_from_output
from ..simulation.exam import LabelledImage

_MIN_LABEL_COUNT = 10  # fewer do not locate the background's own fetus
# Tissue this near a keypoint of the background's fetus is not used. A body mask allows the smaller distance.
_EXCLUSION_MM = 50.0
_EXCLUSION_WITH_MASK_MM = 24.0
_BLEND_WIDTH_MM = 12.0
_BLEND_STRIDE = 4  # the exclusion is computed on a grid this many times as coarse as the crop


def composite_background(
    crop: np.ndarray, body_mask: np.ndarray, background: LabelledImage, rng: np.random.Generator
) -> np.ndarray:
    """Return the cubic `crop` with a random region of the real scan `background` blended in outside `body_mask`.

    `body_mask` covers the crop at any resolution. The fetus of `background` is never copied, and `crop` is returned
    unchanged if the labels do not say where that fetus is.
    """
    points_mm = np.vstack([background.keypoints_mm, background.keypoints_mm[TRUNK].mean(0)])
    points_mm = points_mm[np.isfinite(points_mm).all(1)]
    if len(points_mm) < _MIN_LABEL_COUNT:
        return crop
    side = len(crop)
    shape = side, side, side
    axes_mm = GRID_MM * Rotation.random(rng=rng).as_matrix()
    centre_mm = points_mm.mean(0) + normalize_vectors(rng.standard_normal(3)) * rng.uniform(60, 130)
    lps_from_crop = make_affine(axes_mm, centre_mm - axes_mm @ shape / 2)
    tissue = background.image.resample_to_grid(lps_from_crop, shape).data

    coarse_side = side // _BLEND_STRIDE
    coarse_shape = coarse_side, coarse_side, coarse_side
    lps_from_coarse = lps_from_crop @ make_input_from_output(_BLEND_STRIDE)
    coarse_points_mm = transform_points(lps_from_coarse, np.indices(coarse_shape).reshape(3, -1).T)
    distance_mm = cdist(coarse_points_mm, points_mm).min(1).reshape(coarse_shape)
    exclusion_mm = _EXCLUSION_WITH_MASK_MM if background.body_mask else _EXCLUSION_MM
    is_usable = np.clip((distance_mm - exclusion_mm) / _BLEND_WIDTH_MM, 0, 1)
    if background.body_mask:
        own_fetus = background.body_mask.resample_to_grid(lps_from_coarse, coarse_shape).data
        is_usable *= 1 - _dilate_mask(own_fetus, sd_voxels=0.6, gain=5)

    # The fetus keeps a rim of its own surroundings, from almost none to about 10 mm.
    rim_sd_voxels = rng.uniform(0.15, 0.6) * len(body_mask) / coarse_side
    foreground = _dilate_mask(body_mask, rim_sd_voxels, gain=rng.uniform(2, 5))
    opacity = upsample_linear(is_usable, shape) * (1 - upsample_linear(foreground, shape)) * (tissue > 0)
    return crop + opacity * (tissue - crop)


def _dilate_mask(mask: np.ndarray, sd_voxels: float, gain: float) -> np.ndarray:
    return np.minimum(gain * gaussian_filter(mask, sd_voxels), 1)
