"""The anatomical head pose in a single volume: the head network's prediction, fused with the eye landmarks."""

from typing import NamedTuple

import numpy as np

from ...proto.keypoints import BRAIN, EYES, HEAD, KEYPOINTS
from ...proto.transforms import compute_lps_from_head, compute_pose_distance, interpolate_rigid, transform_points
from ..body.growth import BRAIN_TO_EYES_MM
from .config import HEAD_CONFIG
from .regressor import HeadPrediction

# The left and right eyes in the head frame at 30 weeks, 30 degrees below the anterior axis.
_TYPICAL_EYES_MM = np.array([[side * 17.0, -0.866 * BRAIN_TO_EYES_MM, -0.5 * BRAIN_TO_EYES_MM] for side in (1, -1)])


class FusedHeadPose(NamedTuple):
    """A head pose that uses no other volume, with its predicted uncertainty."""

    lps_from_head: np.ndarray
    keypoints_mm: np.ndarray
    """(3, 3): the brain centre and the eyes in LPS."""
    head_scale: float
    sd_mm: float
    sd_deg: float


def are_poses_consistent(
    first: np.ndarray, second: np.ndarray, max_angle_deg: float = HEAD_CONFIG.same_orientation_deg
) -> bool:
    """Return whether the 4x4 poses `first` and `second` agree in position, and within `max_angle_deg`."""
    distance_mm, angle_deg = compute_pose_distance(first, second)
    return distance_mm < HEAD_CONFIG.same_position_mm and angle_deg < max_angle_deg


def fuse_with_eye_landmarks(
    prediction: HeadPrediction, keypoints_mm: np.ndarray, are_eyes_reliable: bool
) -> FusedHeadPose:
    """Average `prediction` with the pose that the (16, 3) `keypoints_mm` define, if the eyes are reliable and agree."""
    config, lps_from_head = HEAD_CONFIG, prediction.lps_from_head
    landmarks_in_head_mm = np.zeros((len(KEYPOINTS), 3))
    landmarks_in_head_mm[BRAIN], landmarks_in_head_mm[EYES] = 0, prediction.head_scale * _TYPICAL_EYES_MM
    if are_eyes_reliable:
        landmark_pose = compute_lps_from_head(keypoints_mm)
        if are_poses_consistent(lps_from_head, landmark_pose, config.max_eye_disagreement_deg):
            lps_from_head = interpolate_rigid(lps_from_head, landmark_pose, config.eye_weight)
            landmarks_in_head_mm[HEAD] = transform_points(np.linalg.inv(landmark_pose), keypoints_mm[HEAD])
    return FusedHeadPose(
        lps_from_head,
        transform_points(lps_from_head, landmarks_in_head_mm)[HEAD],
        prediction.head_scale,
        sd_mm=float(np.hypot(config.label_sd_mm * prediction.head_scale, prediction.predicted_error_mm)),
        sd_deg=float(np.hypot(config.label_sd_deg, prediction.predicted_error_deg)),
    )


class LandmarkAverage:
    """The running mean of the eye and brain positions in the series' head frame, and of the head scale.

    The series' head frame is fixed when the reference is created, so it has that volume's anatomical error. The mean
    landmarks define a more accurate anatomical frame, which the next reference adopts.
    """

    def __init__(self) -> None:
        self._sum_mm = np.zeros((len(KEYPOINTS), 3))
        self._scale_sum = 0.0
        self.sample_count = 0

    @property
    def landmarks_mm(self) -> np.ndarray:
        """(3, 3): the mean brain centre and eyes in the series' head frame."""
        return self._sum_mm[HEAD] / self.sample_count

    @property
    def head_scale(self) -> float:
        """The mean head scale."""
        return self._scale_sum / self.sample_count

    @property
    def series_from_anatomical(self) -> np.ndarray:
        """The 4x4 map from the anatomical frame of the mean landmarks into the series' head frame."""
        return compute_lps_from_head(self._sum_mm / self.sample_count) if self.sample_count else np.eye(4)

    def add_pose(self, lps_from_head: np.ndarray, fused: FusedHeadPose) -> None:
        """Add the landmarks of `fused`, from a volume in which the series' head frame is at `lps_from_head`."""
        self._sum_mm[HEAD] += transform_points(np.linalg.inv(lps_from_head), fused.keypoints_mm)
        self._scale_sum += fused.head_scale
        self.sample_count += 1

    def adopt_anatomical_frame(self) -> np.ndarray:
        """Redefine the series' head frame as the anatomical frame, and return the 4x4 map from the new to the old."""
        old_from_new = self.series_from_anatomical
        self._sum_mm = self.sample_count * transform_points(
            np.linalg.inv(old_from_new), self._sum_mm / self.sample_count
        )
        return old_from_new
