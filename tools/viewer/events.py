"""The events that a report lists: tracking failures, late prescriptions, motion-free periods and movement bouts."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..analysis.movement.kinematics import MOVEMENT_THRESHOLD_MM_S, Kinematics, RowRange, find_step_runs, find_true_runs
from ..skeletons.pose_table import PoseTable
from .lateness import get_latency_ms, is_late

HEAD_STILL = "head still"
MOVEMENT = "movement"
MAX_STILL_DISPLACEMENT_MM = 2.0
"""The head is still if its displacement between consecutive volumes is under this value."""
_MIN_STILL_VOLUME_COUNT = 3
_PART_LABELS = {"arm_L": "left arm", "arm_R": "right arm", "leg_L": "left leg", "leg_R": "right leg"}


class Event(NamedTuple):
    """A condition that applies to consecutive rows of a pose table."""

    rows: RowRange
    kind: str
    """`HEAD_STILL`, `MOVEMENT`, "late", or a row status other than "tracking"."""
    detail: str = ""
    size_mm: float | None = None
    """The path length of the head in a motion-free period, or of the part that moves most in a movement bout."""


def find_events(table: PoseTable, head_displacements_mm: np.ndarray, kinematics: Kinematics | None) -> list[Event]:
    """Return the events of `table` in chronological order.

    `head_displacements_mm` has shape (rows - 1,). Movement bouts are omitted if `kinematics` is None.
    """
    events = [*_find_tracking_failures(table), *_find_late_runs(table)]
    for rows in find_step_runs(head_displacements_mm < MAX_STILL_DISPLACEMENT_MM):
        if rows.last - rows.first + 1 >= _MIN_STILL_VOLUME_COUNT:
            events.append(Event(rows, HEAD_STILL, size_mm=float(head_displacements_mm[rows.first : rows.last].sum())))
    if kinematics:
        events += _find_movement_bouts(kinematics)
    return sorted(events, key=lambda event: (event.rows, event.kind))


def _find_tracking_failures(table: PoseTable) -> Iterator[Event]:
    """Yield each run of rows with the same status and reason, unless the status is "tracking"."""
    states = [(row.status, row.pose.head.reason if row.pose else None) for row in table.rows]
    for (status, reason), run in groupby(range(len(table)), key=states.__getitem__):
        if status != "tracking":
            row_indices = list(run)
            yield Event(RowRange(row_indices[0], row_indices[-1]), status, reason or "")


def _find_late_runs(table: PoseTable) -> Iterator[Event]:
    """Yield each run of rows with a late prescription. The detail is the reason of the slowest one."""
    for rows in find_true_runs(np.array([is_late(pose) for pose in table.poses])):
        slowest = max(table.poses[rows.first : rows.last + 1], key=lambda pose: get_latency_ms(pose) or 0)
        latency = "" if slowest.latency_ms is None else f", with a latency of up to {slowest.latency_ms:.0f} ms"
        yield Event(rows, "late", f"{slowest.prescription.reason}{latency}")


def _find_movement_bouts(kinematics: Kinematics) -> Iterator[Event]:
    """Yield each run of rows in which any body part moves. The detail lists the moving parts."""
    labels = np.array([_PART_LABELS.get(part, part) for part in kinematics.part_speeds_mm_s])
    speeds_mm_s = np.array(list(kinematics.part_speeds_mm_s.values()))
    is_moving = speeds_mm_s > MOVEMENT_THRESHOLD_MM_S
    for rows in find_step_runs(is_moving.any(0)):
        steps = slice(rows.first, rows.last)
        path_lengths_mm = np.nansum(speeds_mm_s[:, steps] * kinematics.intervals_s[steps], axis=1)
        yield Event(rows, MOVEMENT, ", ".join(labels[is_moving[:, steps].any(1)]), float(path_lengths_mm.max()))
