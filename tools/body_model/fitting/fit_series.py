"""Pose messages for a keypoint series without images, from the online fit or from an offline registration."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ....proto import Pose
from ....proto.causes import Cause
from ....proto.keypoints import TRUNK
from ....tracker.body.fitter import BodyFit, BodyFitter
from ....tracker.body.model import BodyModel
from ....tracker.keypoints.confidence import MIN_VALID_CONFIDENCE, downweight_by_fit_residual
from ....tracker.poses import build_body_pose, build_lost_pose
from ....tracker.timer import StageTimer
from .observations import Observation
from .registration import BodyRegistration

SMOOTHING_WARNING = (
    "The keypoints that `fit` writes are smoothed and have constant bone lengths, so they underestimate movement and"
    " have no noise floor. For movement statistics, use the source keypoints."
)
_MIN_TRACKING_KEYPOINT_COUNT = 10  # of valid keypoints, for the status "tracking"


def fit_series(
    body: BodyModel, observations: Iterable[Observation], series_name: str, weeks: float | None = None
) -> Iterator[Pose]:
    """Yield a pose for each of `observations` from the daemon's online fit of `body` at the gestational age `weeks`."""
    fitter = BodyFitter(body)
    fitter.reset(weeks)
    for observation in observations:
        timer = StageTimer()
        fit = fitter.fit_keypoints(observation.keypoints_mm, observation.confidence)
        timer.record_stage("body")
        yield replace(_build_pose(series_name, observation, fit), timing_ms=timer.get_timing_ms())


def build_registered_poses(
    registration: BodyRegistration, observations: Iterable[Observation], series_name: str
) -> Iterator[Pose]:
    """Return a pose for each of `observations` from a completed `registration`. Frames that it dropped are "lost"."""
    fits = {
        observation.index: BodyFit(smpl, keypoints_mm, np.linalg.norm(keypoints_mm - observation.keypoints_mm, axis=1))
        for observation, smpl, keypoints_mm in zip(
            registration.observations, registration.poses, registration.keypoints_mm, strict=True
        )
    }
    return (_build_pose(series_name, observation, fits.get(observation.index)) for observation in observations)


def _build_pose(series_name: str, observation: Observation, fit: BodyFit | None) -> Pose:
    """Return the pose message for `fit`.

    Its head is never valid: no image confirms it, and two eye keypoints do not constrain the pitch.
    """
    if fit is None:
        return build_lost_pose(series_name, observation.index)
    confidence = downweight_by_fit_residual(observation.confidence, fit)
    is_valid = confidence > MIN_VALID_CONFIDENCE
    is_tracking = bool(is_valid.sum() >= _MIN_TRACKING_KEYPOINT_COUNT)
    trunk_invalid_cause: Cause | None = None if is_tracking and is_valid[TRUNK].all() else "unclear"
    pose = build_body_pose(
        series_name, observation.index, fit.keypoints_mm, confidence, fit.smpl, "no_image", trunk_invalid_cause
    )
    return replace(pose, status="tracking") if is_tracking else pose
