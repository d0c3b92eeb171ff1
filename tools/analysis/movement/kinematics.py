"""Keypoint speeds and joint angles of one series.

Step n is the interval from row n to row n + 1 of a pose table. Its value is NaN unless both rows have the keypoint.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ....proto import Refused
from ....proto.keypoints import ARMS, HEAD, LEGS, TRUNK
from ....proto.transforms import compute_lps_from_trunk, normalize_vectors
from ...skeletons.pose_table import PoseTable
from .repair import repair_keypoints_mm

MOVEMENT_THRESHOLD_MM_S = 3.0
"""A keypoint or body part counts as moving above this speed."""

BODY_PARTS = {"head": HEAD, "trunk": TRUNK} | {
    f"{name}_{side}": list(limb[1:])
    for name, limbs in (("arm", ARMS), ("leg", LEGS))
    for side, limb in zip("LR", limbs, strict=True)
}
"""The keypoint indices of each body part. Shoulders and hips belong to the trunk."""

HINGE_JOINTS = {
    f"{name}_{side}": limb
    for name, limbs in (("knee", LEGS), ("elbow", ARMS))
    for side, limb in zip("LR", limbs, strict=True)
}
"""The proximal, middle and distal keypoint indices that define the angle of each knee and elbow."""


class RowRange(NamedTuple):
    """A range of rows in a pose table. Both `first` and `last` are included."""

    first: int
    last: int


def find_true_runs(flags: np.ndarray) -> list[RowRange]:
    """Return the index range of each run of True values in the one-dimensional `flags`."""
    starts_and_stops = np.flatnonzero(np.diff(np.r_[0, flags, 0])).reshape(-1, 2).tolist()
    return [RowRange(start, stop - 1) for start, stop in starts_and_stops]


def find_step_runs(flags: np.ndarray) -> list[RowRange]:
    """Return the range of rows that is spanned by each run of True values in `flags`, (steps,)."""
    return [RowRange(first, last + 1) for first, last in find_true_runs(flags)]


def compute_nan_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the mean of `values` along `axis`, ignoring NaN. Unlike `np.nanmean`, do not warn if all are NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.isfinite(values).sum(axis)


def compute_part_displacements_mm(keypoints_mm: np.ndarray) -> dict[str, np.ndarray]:
    """Return the (steps,) mean keypoint displacements in mm of each body part, from `keypoints_mm`, (rows, 16, 3)."""
    displacements_mm = _compute_displacements_mm(keypoints_mm)
    return {part: compute_nan_mean(displacements_mm[:, indices], axis=1) for part, indices in BODY_PARTS.items()}


class Kinematics:
    """The speeds and joint angles of one series, computed from its repaired keypoints."""

    intervals_s: np.ndarray
    """The (steps,) durations, which are NaN where the time does not increase."""
    keypoints_mm: np.ndarray
    """The (rows, 16, 3) keypoints in LPS, as returned by `repair_keypoints_mm`."""

    def __init__(self, table: PoseTable) -> None:
        """Repair the keypoints of `table`. Raise `Refused` if it has fewer than two volumes, or no times."""
        if len(table) < 2:
            raise Refused("the series has only one volume; movement statistics require at least two")
        if table.interval_s is None:
            raise Refused("the input has no time_s or tr_s; pass --tr SECONDS")
        intervals_s = np.diff(table.time_s)
        self.intervals_s = np.where(intervals_s > 0, intervals_s, np.nan)
        self.keypoints_mm = repair_keypoints_mm(table)

    @cached_property
    def scanner_frame_speeds_mm_s(self) -> np.ndarray:
        """The (steps, 16) keypoint speeds in scanner coordinates."""
        return _compute_displacements_mm(self.keypoints_mm) / self.intervals_s[:, None]

    @cached_property
    def trunk_frame_speeds_mm_s(self) -> np.ndarray:
        """The (steps, 16) keypoint speeds relative to the trunk, which are NaN if a trunk keypoint is missing."""
        trunk_frame_keypoints_mm = np.full_like(self.keypoints_mm, np.nan)
        has_complete_trunk = np.isfinite(self.keypoints_mm[:, TRUNK]).all((1, 2))
        for row in np.flatnonzero(has_complete_trunk):
            lps_from_trunk = compute_lps_from_trunk(self.keypoints_mm[row])
            trunk_frame_keypoints_mm[row] = (self.keypoints_mm[row] - lps_from_trunk[:3, 3]) @ lps_from_trunk[:3, :3]
        return _compute_displacements_mm(trunk_frame_keypoints_mm) / self.intervals_s[:, None]

    @cached_property
    def part_speeds_mm_s(self) -> dict[str, np.ndarray]:
        """The (steps,) mean keypoint speeds of each body part, in scanner coordinates."""
        displacements_by_part_mm = compute_part_displacements_mm(self.keypoints_mm)
        return {part: steps_mm / self.intervals_s for part, steps_mm in displacements_by_part_mm.items()}

    def find_bouts(self, part: str) -> list[RowRange]:
        """Return the row ranges in which `part`, a key of `BODY_PARTS`, exceeds `MOVEMENT_THRESHOLD_MM_S`."""
        return find_step_runs(self.part_speeds_mm_s[part] > MOVEMENT_THRESHOLD_MM_S)

    def compute_joint_angles_deg(self, joint: str) -> np.ndarray:
        """Return the (rows,) angles in degrees of `joint`, a key of `HINGE_JOINTS`. A straight limb has 180."""
        proximal_mm, middle_mm, distal_mm = np.moveaxis(self.keypoints_mm[:, HINGE_JOINTS[joint]], 1, 0)
        proximal_directions = normalize_vectors(proximal_mm - middle_mm)
        distal_directions = normalize_vectors(distal_mm - middle_mm)
        cosines = np.sum(proximal_directions * distal_directions, axis=1)
        return np.degrees(np.arccos(np.clip(cosines, -1, 1)))


def _compute_displacements_mm(keypoints_mm: np.ndarray) -> np.ndarray:
    """Return the (steps, 16) distances between consecutive rows of `keypoints_mm`, (rows, 16, 3)."""
    return np.linalg.norm(np.diff(keypoints_mm, axis=0), axis=2)
