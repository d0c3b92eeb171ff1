"""Head detection in the full field of view: the keypoint network proposes brains, and the head network tests them."""

import numpy as np

from ..body.growth import compute_growth_scales
from ..frame import FrameContext
from ..image.network_grid import compute_scale_factor
from ..keypoints.detector import KeypointDetection
from .config import HEAD_CONFIG
from .multistart import MultistartResult, estimate_pose_multistart, find_distinct_heads
from .regressor import HeadPoseRegressor, HeadPrediction

_SMALL_HEAD_SCALE = compute_growth_scales(20).head
_INPUT_HEAD_SCALE = 0.92  # the typical head scale in the keypoint network's resampled input
_MIN_RESCALE_RATIO = 1.12  # a smaller change of the input scale factor is not worth a second inference


def detect_heads(
    regressor: HeadPoseRegressor, frame: FrameContext, known_scale: float | None = None
) -> list[MultistartResult]:
    """Return every head in `frame`, in ascending order of predicted orientation error.

    The keypoint network runs a second time if the head's scale calls for another input scale factor. Without a
    confident head, that is the `known_scale` of a lost head, or else the scale of 20 weeks, because a small head is
    easily missed. If any head is found, the second detection replaces the first in `frame`.
    """
    image, detection = frame.normalized_image, frame.get_detection()
    heads = find_distinct_heads(regressor, image, _create_initial_poses(detection))
    frame.timer.record_stage("head")
    is_confident = heads and heads[0].predicted_error_deg < HEAD_CONFIG.max_predicted_error_deg
    head_scale = heads[0].head_scale if is_confident else known_scale or _SMALL_HEAD_SCALE
    if abs(np.log(compute_scale_factor(head_scale) / detection.scale_factor)) > np.log(_MIN_RESCALE_RATIO):
        detection = frame.detect_at_scale(head_scale)
        heads = find_distinct_heads(regressor, image, heads + _create_initial_poses(detection))
        if heads:
            frame.set_detection(detection)
    results = [estimate_pose_multistart(regressor, image, head) for head in heads]
    frame.timer.record_stage("head")
    return results


def _create_initial_poses(detection: KeypointDetection) -> list[HeadPrediction]:
    head_scale = _INPUT_HEAD_SCALE / detection.scale_factor
    return [HeadPrediction(peak.lps_from_head, head_scale) for peak in detection.brain_peaks]
