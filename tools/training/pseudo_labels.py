"""Pseudo-labels: model-labelled keypoints for the real scans in which only the head, or nothing, is labelled."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ...proto import Pose
from ...proto.keypoints import BRAIN, LIMB_BONES
from ...proto.pose import get_keypoint_array
from ...tracker import Tracker, load_tracker
from ..evaluation.scores import PoseScore
from ..io.labels.landmarks import LabelledScan

_SYMMETRY_COUNT = 24
# A pose that is further than these from the existing head labels is of another fetus, or flipped.
_MAX_BRAIN_ERROR_MM = 20.0
_MAX_HEAD_ERROR_DEG = 45.0


def load_teacher(model_directory: Path | None) -> Tracker:
    """Return a tracker of `model_directory` (by default the shipped model) that averages over 24 cube symmetries."""
    return load_tracker(model_directory).average_symmetries(_SYMMETRY_COUNT)


def add_pseudo_labels(teacher: Tracker, scan: LabelledScan, min_confidence: float) -> tuple[LabelledScan, Pose]:
    """Return `scan` with the keypoints that `teacher` finds with at least `min_confidence`, and the teacher's pose.

    Only missing labels and those flagged as doubtful are filled, and none if the pose contradicts the head labels.
    """
    teacher.reset()
    pose = teacher.step(replace(scan.volume, gestational_weeks=scan.weeks))
    if contradicts_labels(pose, scan):
        return scan, pose
    needs_label = np.isnan(scan.keypoints_mm).any(1) | scan.doubtful
    is_accepted = needs_label & (PoseScore.from_pose(pose, scan.keypoints_mm).confidence >= min_confidence)
    for proximal, distal in LIMB_BONES:  # a joint cannot be verified visually if its parent joint was not found
        is_accepted[distal] &= is_accepted[proximal] or not needs_label[proximal]
    labelled_scan = replace(
        scan,
        keypoints_mm=np.where(is_accepted[:, None], get_keypoint_array(pose), scan.keypoints_mm),
        doubtful=scan.doubtful & ~is_accepted,
        model_labelled=scan.model_labelled | is_accepted,
    )
    return labelled_scan, pose


def contradicts_labels(pose: Pose, scan: LabelledScan) -> bool:
    """Return whether the head of `pose` is far from the labelled head of `scan`, in position or in orientation."""
    score = PoseScore.from_pose(pose, scan.keypoints_mm)
    return bool(score.errors_mm[BRAIN] > _MAX_BRAIN_ERROR_MM or score.head_deg > _MAX_HEAD_ERROR_DEG)


def mask_doubtful_labels(scan: LabelledScan) -> np.ndarray:
    """Return the (16, 3) labels of `scan` in LPS mm, with NaN for those that are flagged as doubtful."""
    return np.where(scan.doubtful[:, None], np.nan, scan.keypoints_mm)
