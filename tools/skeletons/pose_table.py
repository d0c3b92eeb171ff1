"""The poses of one series as a table with one row per input volume: the input of exports, statistics and reports."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...proto import KEYPOINTS, Pose, Refused
from ...proto.limits import MAX_TR_S, check_gestational_age
from ...proto.pose import get_confidence_array, get_keypoint_array
from ...proto.series import is_same_series
from ...tracker.keypoints.confidence import MIN_REPORTING_CONFIDENCE
from ...tracker.poses import build_lost_pose

# If more indices than this are absent for each pose of a series, the gaps are attributed to the sender's numbering.
_MAX_MISSING_VOLUMES_PER_POSE = 20
_MAX_SKIPPED_VOLUMES_PER_POSE = 10_000  # bounds the rows that the `skipped` field of a corrupt file can add


class PoseRow(NamedTuple):
    """One input volume, and its pose if it has one."""

    volume_index: int
    status: str
    """The status of the pose. Without a pose: "skipped" by a busy daemon, "unreadable", or "missing" from the input."""
    pose: Pose | None = None


@dataclass(frozen=True, eq=False)
class PoseTable:
    """The poses of one series. Every array has one row per input volume, and is NaN where a value is unavailable."""

    series: str
    rows: Sequence[PoseRow]
    time_s: np.ndarray
    """The (rows,) acquisition times, relative to the first volume."""
    weeks: float | None = None
    """The gestational age, if it is known."""
    from_labels: bool = False
    """Whether the keypoints are labels from another tool, which have no confidence values."""

    @classmethod
    def from_rows(cls, rows: Sequence[PoseRow]) -> PoseTable:
        """Build a table from `rows`, taking the series name, the times and the gestational age from their poses."""
        poses = [row.pose for row in rows if row.pose]
        series = poses[0].series if poses else ""
        weeks = next((pose.gestational_weeks for pose in poses if pose.gestational_weeks), None)
        return cls(series, rows, _compute_row_times_s(rows, poses), weeks)

    def apply_overrides(self, tr_s: float | None, weeks: float | None) -> PoseTable:
        """Return a copy with the repetition time `tr_s` and the gestational age `weeks`; None keeps the old value."""
        check_gestational_age(weeks)
        if tr_s is not None and not 0 < tr_s <= MAX_TR_S:
            raise Refused(f"tr_s must be more than 0 and at most {MAX_TR_S:g} s, not {tr_s:g}")
        time_s = tr_s * (self.index - self.index[0]) if tr_s else self.time_s
        return replace(self, time_s=time_s, weeks=weeks or self.weeks)

    def __len__(self) -> int:
        """Return the number of input volumes."""
        return len(self.rows)

    @property
    def has_poses(self) -> bool:
        """Whether any volume of the series was tracked."""
        return any(row.pose for row in self.rows)

    @property
    def is_fitted(self) -> bool:
        """Whether the keypoints are those of a body model that `fit` fitted to other keypoints."""
        return any(row.pose.head.cause == "no_image" for row in self.rows if row.pose)

    @property
    def tr_s(self) -> float | None:
        """The TR that the first volume declared, or None."""
        return next((row.pose.tr_s for row in self.rows if row.pose), None)

    @property
    def index(self) -> np.ndarray:
        """The (rows,) volume indices."""
        return np.array([row.volume_index for row in self.rows])

    @property
    def status(self) -> np.ndarray:
        """The (rows,) status strings; see `PoseRow.status`."""
        return np.array([row.status for row in self.rows])

    @cached_property
    def poses(self) -> list[Pose]:
        """One pose per row. A row without a pose gets a placeholder whose status is "lost"."""
        return [row.pose or build_lost_pose(self.series, row.volume_index) for row in self.rows]

    @cached_property
    def keypoints_mm(self) -> np.ndarray:
        """The (rows, 16, 3) keypoints in LPS, including those that were only inferred from the body model."""
        return np.array([get_keypoint_array(pose) for pose in self.poses])

    @cached_property
    def confidence(self) -> np.ndarray:
        """The (rows, 16) keypoint confidences, from 0 to 1."""
        return np.array([get_confidence_array(pose) for pose in self.poses])

    @property
    def seen_mm(self) -> np.ndarray:
        """A new copy of `keypoints_mm` that is NaN where the confidence is below `MIN_REPORTING_CONFIDENCE`."""
        is_detected = self.confidence >= MIN_REPORTING_CONFIDENCE
        return np.where(is_detected[..., None], self.keypoints_mm, np.nan)

    @property
    def lps_from_head(self) -> np.ndarray:
        """The (rows, 4, 4) head poses, which are NaN where the head is not valid."""
        head_poses = (pose.head.lps_from_part if pose.head.valid else None for pose in self.poses)
        return np.array([np.full((4, 4), np.nan) if head_pose is None else head_pose for head_pose in head_poses])

    @property
    def interval_s(self) -> float | None:
        """The median positive interval between consecutive volumes, or None if the series has no times."""
        intervals_s = np.diff(self.time_s)
        positive_intervals_s = intervals_s[intervals_s > 0]
        return float(np.median(positive_intervals_s)) if len(positive_intervals_s) else None

    def columns(self) -> dict[str, np.ndarray]:
        """Return the columns of the CSV export by name, each of shape (rows,), as `pandas.DataFrame` accepts them."""
        columns = {"series": np.full(len(self), self.series), "index": self.index, "status": self.status}
        columns["head_valid"] = np.array([pose.head.valid for pose in self.poses], int)
        columns["trunk_valid"] = np.array([pose.trunk.valid for pose in self.poses], int)
        for keypoint_index, name in enumerate(KEYPOINTS):
            for axis_index, axis in enumerate("xyz"):
                columns[f"{name}_{axis}_mm"] = self.keypoints_mm[:, keypoint_index, axis_index]
            columns[f"{name}_confidence"] = self.confidence[:, keypoint_index]
        return columns | {"time_s": self.time_s, "ga_weeks": np.full(len(self), self.weeks or np.nan)}


def build_pose_tables(
    poses: Iterable[Pose],
    unreadable_indices: Mapping[int, Sequence[int]] | None = None,
    skipped_indices: Mapping[int, Sequence[int]] | None = None,
) -> list[PoseTable]:
    """Split `poses` into series and return one table for each, with rows for the volumes that have no pose.

    `unreadable_indices` maps a count of poses to the indices of the unreadable volumes that follow that many poses.
    `skipped_indices` does the same for the volumes that a recorded daemon skipped.
    """
    pose_list = list(poses)
    rows_by_series: list[list[PoseRow]] = []
    # Visit the gap before each pose, and the gap after the last one.
    for pose_count, (previous_pose, pose) in enumerate(zip([None, *pose_list], [*pose_list, None], strict=True)):
        unreadable = [PoseRow(index, "unreadable") for index in (unreadable_indices or {}).get(pose_count, ())]
        skipped = [PoseRow(index, "skipped") for index in (skipped_indices or {}).get(pose_count, ())]
        gap_rows = sorted(unreadable + skipped) if unreadable and skipped else unreadable + skipped
        if previous_pose and pose and is_same_series(pose, previous_pose):
            rows_by_series[-1] += _list_rows_between(previous_pose, pose, gap_rows)
        else:
            # At a series boundary, the volumes that lead up to `pose` belong to the new series.
            trailing_count = len(gap_rows) - (_count_leading_rows(pose, gap_rows) if pose else 0)
            for row in gap_rows[:trailing_count]:
                # An index that does not increase starts a series in which no volume was tracked.
                if not rows_by_series or row.volume_index <= rows_by_series[-1][-1].volume_index:
                    rows_by_series.append([])
                rows_by_series[-1].append(row)
            rows_by_series.append(gap_rows[trailing_count:] or _list_rows_between(None, pose, []))
        if pose:
            rows_by_series[-1].append(PoseRow(pose.index, pose.status, pose))
    return [PoseTable.from_rows(_insert_missing_rows(rows)) for rows in rows_by_series if rows]


def _count_leading_rows(first_pose: Pose, rows: list[PoseRow]) -> int:
    """Count the rows at the end of `rows` whose indices run consecutively up to `first_pose.index`."""
    count = 0
    while count < len(rows) and rows[-1 - count].volume_index == first_pose.index - 1 - count:
        count += 1
    return count


def _list_rows_between(previous_pose: Pose | None, pose: Pose | None, gap_rows: list[PoseRow]) -> list[PoseRow]:
    """Return the `gap_rows` between the two poses in order, with a row for each volume that `pose.skipped` counts."""
    if pose is None:
        return []
    first_index = previous_pose.index + 1 if previous_pose else 0
    first_skipped_index = max(first_index, pose.index - min(pose.skipped, _MAX_SKIPPED_VOLUMES_PER_POSE))
    rows = {index: PoseRow(index, "skipped") for index in range(first_skipped_index, pose.index)}
    rows |= {row.volume_index: row for row in gap_rows if first_index <= row.volume_index < pose.index}
    return [rows[index] for index in sorted(rows)]


def _insert_missing_rows(rows: list[PoseRow]) -> list[PoseRow]:
    """Return the `rows` of one series with a "missing" row for each absent index, if it is numbered consecutively.

    A sender may number its volumes in larger steps, for example by their time in milliseconds.
    """
    indices = [row.volume_index for row in rows]
    steps = [index - previous_index for previous_index, index in pairwise(indices)]
    is_consecutive = len(steps) == 1 or 1 in steps
    if not is_consecutive or sum(steps) - len(steps) > _MAX_MISSING_VOLUMES_PER_POSE * len(rows):
        return rows
    row_by_index = dict(zip(indices, rows, strict=True))
    return [row_by_index.get(index) or PoseRow(index, "missing") for index in range(indices[0], indices[-1] + 1)]


def _compute_row_times_s(rows: Sequence[PoseRow], poses: list[Pose]) -> np.ndarray:
    """Return the (rows,) times in seconds, or NaN if none of `poses` has a time.

    A row without a time is interpolated between its neighbours. Outside the timed rows, it is extrapolated by the TR,
    or else by the median interval.
    """
    timed_poses = [pose for pose in poses if pose.time_s is not None]
    if not timed_poses:
        return np.full(len(rows), np.nan)
    indices = np.array([row.volume_index for row in rows], float)
    timed_indices, known_times_s = np.array([(pose.index, pose.time_s) for pose in timed_poses], float).T
    extrapolated_steps = indices - np.clip(indices, timed_indices[0], timed_indices[-1])
    tr_s = timed_poses[0].tr_s or (
        np.median(np.diff(known_times_s) / np.diff(timed_indices)) if len(timed_poses) > 1 else np.nan
    )
    times_s = np.interp(indices, timed_indices, known_times_s) + np.where(
        extrapolated_steps, tr_s * extrapolated_steps, 0
    )
    return times_s - np.fmin(times_s[0], 0)
