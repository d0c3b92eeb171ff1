"""Live framewise displacement and usable scan time, with which an operator decides how long to scan."""

from typing import NamedTuple

import numpy as np

from ..proto import Volume
from ..proto.motion import compute_framewise_displacement_mm, is_volume_usable
from .head.result import HeadResult


class MotionSummary(NamedTuple):
    """The values of the `Pose` fields of the same names."""

    framewise_displacement_mm: float | None = None
    usable: bool = False
    usable_minutes: float | None = None


class MotionMonitor:
    """Compares each valid head pose of one fetus with the previous one, and adds up the time of the usable volumes."""

    def __init__(self) -> None:
        self.summary = MotionSummary()
        """The result for the latest volume."""
        self._previous_pose: np.ndarray | None = None
        self._first_timestamp: tuple[int, float] | None = None
        """The `index` and `acquired_s` of the first volume that has an acquisition time."""
        self._usable_count = 0

    def update_summary(self, volume: Volume, head: HeadResult) -> None:
        """Set `summary` for `volume`, in which the head stage measured `head`."""
        displacement_mm, is_usable = None, False
        if head.is_valid:
            is_comparable = head.old_from_new is None or (head.motion is not None and head.motion.registered)
            if self._previous_pose is not None and is_comparable:
                # A new reference redefines the head's coordinate frame, which is not motion.
                old_from_new = np.eye(4) if head.old_from_new is None else head.old_from_new
                pose_in_old_frame = head.lps_from_head @ np.linalg.inv(old_from_new)
                displacement_mm = compute_framewise_displacement_mm(self._previous_pose, pose_in_old_frame)
            is_motion_known = self._previous_pose is None or is_comparable
            is_usable = is_motion_known and is_volume_usable(displacement_mm, head.motion)
            self._previous_pose = head.lps_from_head
        self._usable_count += is_usable
        interval_s = volume.tr_s or self._measure_interval_s(volume)
        usable_minutes = None if interval_s is None else self._usable_count * interval_s / 60
        self.summary = MotionSummary(displacement_mm, is_usable, usable_minutes)

    def _measure_interval_s(self, volume: Volume) -> float | None:
        """Return the mean time per volume up to `volume` from the acquisition times, or None without two of them."""
        if volume.acquired_s is None:
            return None
        self._first_timestamp = self._first_timestamp or (volume.index, volume.acquired_s)
        first_index, first_s = self._first_timestamp
        return (volume.acquired_s - first_s) / (volume.index - first_index) if volume.acquired_s > first_s else None
