"""Offline revision of limb keypoints from later volumes.

The live path accumulates evidence only forwards in time, so a joint that it finds late stays wrong in earlier poses.
A confident joint is therefore propagated backwards for as long as the image around it is unchanged.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...proto import KEYPOINTS, Volume
from ...proto.keypoints import ARMS, LEGS
from ...proto.pose import get_confidence_array, get_keypoint_array
from ...tracker import TrackingResult
from ...tracker.body.fitter import BodyFitter
from ...tracker.body.model import BodyModel
from ...tracker.image.template_matching import TemplatePatches
from ...tracker.keypoints.confidence import MIN_DETECTION_CONFIDENCE, MIN_REPORTING_CONFIDENCE
from ...tracker.keypoints.config import KEYPOINT_CONFIG

LOOK_AHEAD_VOLUME_COUNT = 24
"""A pose is revised from at most this many later volumes, which bounds the memory."""
# The shoulders and the hips define the trunk's pose and prescription, which stay those of the live path.
_REVISED_JOINTS = np.array([joint for limb in (*ARMS, *LEGS) for joint in limb[1:]])


@dataclass(eq=False)
class _PendingPose:
    """A tracked volume whose (16, 3) LPS `keypoints_mm` and (16,) `confidence` later volumes can still revise."""

    result: TrackingResult
    volume: Volume
    keypoints_mm: np.ndarray
    confidence: np.ndarray
    is_revised: bool = False


def revise_from_later_volumes(
    tracked_volumes: Iterable[tuple[TrackingResult, Volume]], body: BodyModel
) -> Iterator[tuple[TrackingResult, Volume]]:
    """Yield `tracked_volumes` with revised elbows, wrists, knees and ankles, and with `body` refitted to them."""
    window: deque[_PendingPose] = deque()
    fitter = BodyFitter(body)
    for result, volume in tracked_volumes:
        while window and (result.pose.starts_series or len(window) > LOOK_AHEAD_VOLUME_COUNT):
            yield _finalize_pose(window.popleft(), fitter)
        latest = _PendingPose(result, volume, get_keypoint_array(result.pose), get_confidence_array(result.pose))
        _propagate_backwards(latest, reversed(window))
        window.append(latest)
    while window:
        yield _finalize_pose(window.popleft(), fitter)


def _propagate_backwards(latest: _PendingPose, earlier_poses: Iterable[_PendingPose]) -> None:
    """Copy each confident joint of `latest` to `earlier_poses`, which are ordered from the newest.

    Copying stops at a pose in which the image at the joint differs, or which has the joint there or more confidently.
    """
    joints = _REVISED_JOINTS[latest.confidence[_REVISED_JOINTS] >= MIN_REPORTING_CONFIDENCE]
    for earlier in earlier_poses:
        distances_mm = np.linalg.norm(earlier.keypoints_mm[joints] - latest.keypoints_mm[joints], axis=1)
        confidence = earlier.confidence[joints]
        was_found = (confidence >= MIN_REPORTING_CONFIDENCE) & (distances_mm < KEYPOINT_CONFIG.static_match_mm)
        joints = joints[~was_found & (confidence < latest.confidence[joints])]
        image, earlier_image = latest.result.normalized_image, earlier.result.normalized_image
        if not (len(joints) and image and earlier_image and earlier.result.pose.smpl):
            return
        templates = TemplatePatches.extract_patches(image, latest.keypoints_mm[joints])
        shifts_mm = templates.estimate_shifts_mm(earlier_image)
        is_static = np.isfinite(shifts_mm).all(1)
        joints = joints[is_static]
        earlier.keypoints_mm[joints] = latest.keypoints_mm[joints] + shifts_mm[is_static]
        earlier.confidence[joints] = latest.confidence[joints]
        earlier.is_revised |= bool(len(joints))


def _finalize_pose(pending: _PendingPose, fitter: BodyFitter) -> tuple[TrackingResult, Volume]:
    """Return the result of `pending`. `fitter` takes every pose in order, since it accumulates the body's shape."""
    pose = pending.result.pose
    if pose.starts_series:
        fitter.reset(pose.gestational_weeks)
    is_detected = pending.confidence > MIN_DETECTION_CONFIDENCE
    fit = fitter.fit_keypoints(pending.keypoints_mm, pending.confidence * is_detected)
    if fit and pending.is_revised:
        predicted_joints = _REVISED_JOINTS[~is_detected[_REVISED_JOINTS]]
        pending.keypoints_mm[predicted_joints] = fit.keypoints_mm[predicted_joints]
        pose = replace(
            pose,
            keypoints=dict(zip(KEYPOINTS, pending.keypoints_mm, strict=True)),
            confidence=dict(zip(KEYPOINTS, pending.confidence.tolist(), strict=True)),
            smpl=fit.smpl,
        )
    return replace(pending.result, pose=pose), pending.volume
