"""Validation of a head that was detected in a single volume."""

import numpy as np

from ...proto import Volume
from ...proto.causes import Cause
from ...proto.transforms import compute_lps_from_head, compute_rotation_angle_deg
from ..body.growth import compute_growth_scales
from ..keypoints.detector import KeypointDetection
from ..linear_algebra import invert_affine
from ..registration.roi import compute_lps_from_roi
from .config import HEAD_CONFIG
from .landmark_fusion import are_poses_consistent
from .multistart import MultistartResult, is_same_head
from .regressor import HeadPrediction

_MIN_HEAD_SCALE = 0.8 * compute_growth_scales(18).head
_MAX_HEAD_SCALE = 1.15 * compute_growth_scales(41).head
_CUBE_POINTS = np.moveaxis(np.mgrid[-1:1:9j, -1:1:9j, -1:1:9j], 0, -1)
_UNIT_BALL_POINTS = _CUBE_POINTS[np.linalg.norm(_CUBE_POINTS, axis=-1) < 1].T.copy()


def is_in_view(volume: Volume, lps_from_head: np.ndarray, head_scale: float) -> bool:
    """Return whether enough of a brain of `head_scale` at the pose `lps_from_head` lies inside `volume`."""
    lps_from_roi = compute_lps_from_roi(np.ascontiguousarray(lps_from_head), float(head_scale))
    voxel_from_roi = invert_affine(np.array(volume.lps_from_voxel, float, order="C")) @ lps_from_roi
    voxels = voxel_from_roi[:3, :3] @ _UNIT_BALL_POINTS + (voxel_from_roi[:3, 3:] + 0.5)
    is_inside = ((voxels >= 0) & (voxels < np.array(volume.data.shape)[:, None])).all(0)
    return int(np.count_nonzero(is_inside)) >= HEAD_CONFIG.min_fraction_in_view * len(is_inside)


def validate_detection(head: MultistartResult, detection: KeypointDetection, volume: Volume) -> Cause | None:
    """Return the cause for which `head` is invalid in `volume`, or None.

    The head network must be confident, and the keypoint network's independent `detection` must agree with it.
    """
    config, prediction = HEAD_CONFIG, head.prediction
    if not _MIN_HEAD_SCALE < prediction.head_scale < _MAX_HEAD_SCALE:
        return "no_fetus"
    if not is_in_view(volume, prediction.lps_from_head, prediction.head_scale):
        return "out_of_view"
    is_error_large = prediction.predicted_error_deg > config.max_predicted_error_deg
    peaks = (peak for peak in detection.brain_peaks if is_same_head(prediction, HeadPrediction(peak.lps_from_head, 0)))
    peak = next(peaks, None)
    if peak is None or peak.mass < config.min_brain_peak_mass:
        return "not_found" if is_error_large else "unclear"
    if prediction.head_probability < config.min_valid_head_probability or is_error_large:
        return "unclear"

    # A saturation band through an eye corrupts the eye landmarks more often than the head pose. Landmark agreement
    # can therefore accept a detection but never reject it.
    if detection.are_eyes_reliable:
        landmark_pose = compute_lps_from_head(detection.skeleton.keypoints_mm)
        if are_poses_consistent(prediction.lps_from_head, landmark_pose):
            return None
    is_confident = (
        prediction.predicted_error_deg < config.confident_error_deg
        and head.converged_fraction >= config.min_converged_fraction
    )
    max_angle_deg = config.max_confident_disagreement_deg if is_confident else config.same_orientation_deg
    angle_deg = compute_rotation_angle_deg(peak.lps_from_head, prediction.lps_from_head)
    return None if angle_deg < max_angle_deg else "evidence_disagrees"
