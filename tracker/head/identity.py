"""Decides whether a redetected head belongs to the tracked fetus.

The heads of two fetuses of one age can register as well as two scans of one. Their mothers differ much more.
"""

import numpy as np
from scipy.ndimage import gaussian_filter

from ...proto.transforms import make_affine
from ..image.image import Image
from ..registration.search import PoseSearch
from .config import HEAD_CONFIG
from .reference_store import ReferenceStore
from .regressor import HeadPrediction

# The background is a shell around the head, sampled on a cubic grid and band-pass filtered.
_GRID_MM = 6.0
_GRID_SHAPE = 40, 40, 40
_HEAD_FROM_GRID = make_affine(_GRID_MM * np.eye(3), -_GRID_MM * (np.array(_GRID_SHAPE) - 1) / 2)
_GRID_RADII_MM = _GRID_MM * np.linalg.norm(np.indices(_GRID_SHAPE) - (_GRID_SHAPE[0] - 1) / 2, axis=0)
_IS_IN_SHELL = (_GRID_RADII_MM > 55) & (_GRID_RADII_MM < 125)
_BAND_PASS_SDS_VOXELS = 0.8, 3.0
_MIN_SAMPLE_COUNT = 500


def is_typical(store: ReferenceStore, candidate: PoseSearch) -> bool:
    """Return whether `candidate` correlates about as well as recent volumes."""
    max_deficit = HEAD_CONFIG.typical_deficit_ratio * store.get_typical_deficit(candidate.has_other_contrast)
    return 1 - candidate.result.correlation <= max_deficit


def is_similar_head(store: ReferenceStore, candidate: PoseSearch, prediction: HeadPrediction) -> bool:
    """Return whether the correlation of `candidate` and the head scale of `prediction` fit the reference's head."""
    scale_term = np.log(prediction.head_scale / store.landmarks.head_scale) / HEAD_CONFIG.max_log_scale_difference
    return bool(np.hypot(scale_term, (1 - candidate.result.correlation) / HEAD_CONFIG.max_identity_deficit) < 1)


def has_same_asymmetry(store: ReferenceStore, candidate: PoseSearch) -> bool:
    """Return whether `candidate` is a strong match that its mirror image is not.

    This identifies a head after the mother has turned over. Another fetus matches either way about equally well.
    """
    is_strong = is_typical(store, candidate) or candidate.result.correlation >= HEAD_CONFIG.min_repositioned_correlation
    return is_strong and candidate.measure_mirror_margin() >= HEAD_CONFIG.min_identity_mirror_margin


def has_same_background(earlier: Image, earlier_pose: np.ndarray, image: Image, pose: np.ndarray) -> bool:
    """Return whether the tissue around the head at the 4x4 `earlier_pose` in `earlier` is also in `image`.

    It may be static, or have moved with the head to the 4x4 `pose`. Both images are normalized.
    """
    expected = earlier.resample_to_grid(earlier_pose @ _HEAD_FROM_GRID, _GRID_SHAPE).data
    shells = (image.resample_to_grid(centre @ _HEAD_FROM_GRID, _GRID_SHAPE).data for centre in (earlier_pose, pose))
    return any(_correlate_shells(expected, shell) >= HEAD_CONFIG.min_background_correlation for shell in shells)


def _correlate_shells(first: np.ndarray, second: np.ndarray) -> float:
    """Return the band-pass correlation where both arrays are in view, or 0 if they barely overlap."""
    is_shared = _IS_IN_SHELL & (first > 0) & (second > 0)
    if np.count_nonzero(is_shared) < _MIN_SAMPLE_COUNT:
        return 0.0
    masked = np.array([first, second, np.ones_like(first)]) * is_shared
    fine, coarse = (gaussian_filter(masked, sd, axes=(1, 2, 3))[:, is_shared] for sd in _BAND_PASS_SDS_VOXELS)
    first_detail, second_detail = fine[:2] / fine[2] - coarse[:2] / coarse[2]
    return float(first_detail @ second_detail / (np.linalg.norm(first_detail) * np.linalg.norm(second_detail) + 1e-9))
