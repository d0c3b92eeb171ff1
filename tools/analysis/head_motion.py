"""The motion of the head through a series, in one head coordinate frame."""

from typing import NamedTuple

import numpy as np

from ...proto import Pose
from ...proto.motion import compute_framewise_displacement_mm
from ...proto.transforms import compute_pose_distance
from ..skeletons.pose_table import PoseTable


class HeadFrameChain:
    """Expresses the successive head poses of a series in the head frame of its first reference volume.

    A new reference redefines the head frame, which would otherwise appear as motion.
    """

    def __init__(self) -> None:
        self._current_from_first = np.eye(4)
        self._reference_index: int | None = None
        self._previous_lps_from_head: np.ndarray | None = None
        self.is_step_measured = False
        """False if the latest pose is the first, or is a new reference with no saved registration to the old one."""

    def convert_pose(self, pose: Pose) -> np.ndarray | None:
        """Return the (4, 4) `lps_from_head` of `pose` in the first head frame, or None if its head is not valid."""
        lps_from_current, motion = pose.head.lps_from_part, pose.head_motion
        if not pose.head.valid or lps_from_current is None:
            return None
        self.is_step_measured = self._previous_lps_from_head is not None
        if motion and self._previous_lps_from_head is not None and motion.reference_index != self._reference_index:
            if motion.old_from_new is None:
                self._current_from_first = np.linalg.solve(lps_from_current, self._previous_lps_from_head)
                self.is_step_measured = False
            else:
                self._current_from_first = np.linalg.solve(motion.old_from_new, self._current_from_first)
                self.is_step_measured = motion.registered
        self._reference_index = motion.reference_index if motion else None
        self._previous_lps_from_head = lps_from_current @ self._current_from_first
        return self._previous_lps_from_head


class HeadTrajectory(NamedTuple):
    """The head motion of each row of a pose table. A step is measured from the previous row with a valid head."""

    lps_from_head: np.ndarray
    """The (rows, 4, 4) poses in the first head frame, which are NaN where the head is not valid."""
    translations_mm: np.ndarray
    """The (rows,) distances that the brain centre moved. Like the next two, they are NaN where unmeasured."""
    rotations_deg: np.ndarray
    framewise_displacements_mm: np.ndarray

    @classmethod
    def from_table(cls, table: PoseTable) -> HeadTrajectory:
        """Compute the trajectory of `table`."""
        chain = HeadFrameChain()
        poses, steps = np.full((len(table), 4, 4), np.nan), np.full((len(table), 3), np.nan)
        previous_row = 0
        for row, pose in enumerate(table.poses):
            if (lps_from_head := chain.convert_pose(pose)) is not None:
                if chain.is_step_measured:
                    steps[row, :2] = compute_pose_distance(poses[previous_row], lps_from_head)
                    steps[row, 2] = compute_framewise_displacement_mm(poses[previous_row], lps_from_head)
                poses[row], previous_row = lps_from_head, row
        return cls(poses, *steps.T)

    @property
    def is_valid(self) -> np.ndarray:
        """The (rows,) mask of the volumes with a valid head."""
        return np.isfinite(self.lps_from_head).all((1, 2))


def select_source_rows(is_valid: np.ndarray) -> np.ndarray:
    """Return, for each of the (rows,) flags `is_valid`, the latest valid row, or the first if none precedes it."""
    return np.maximum.accumulate(np.where(is_valid, np.arange(len(is_valid)), np.argmax(is_valid)))
