"""The tables of each series in a report, formatted as text for report.js."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...proto import Refused
from ...proto.stack import SliceAcquisition
from ...tracker.body.model import BodyModel
from ..analysis.movement.kinematics import MOVEMENT_THRESHOLD_MM_S, Kinematics
from ..analysis.movement.statistics import compute_movement_statistics
from ..body_model.fitting.biometry import MEASUREMENT_NAMES
from ..body_model.fitting.fit_series import SMOOTHING_WARNING
from ..body_model.fitting.measurement_table import MEASUREMENT_COLUMNS, MeasurementTable
from ..body_model.fitting.observations import Observation, check_body_model
from ..body_model.fitting.registration import BodyRegistration
from ..skeletons.pose_table import PoseTable
from .events import MAX_STILL_DISPLACEMENT_MM, Event
from .lateness import get_latency_ms, is_late
from .report_inputs import DaemonCounts

type Table = dict[str, Any]

_EVENTS_NOTE = (
    f"Green in the charts: the head is still, moving under {MAX_STILL_DISPLACEMENT_MM:g} mm between volumes. Red: the"
    " head pose is invalid or the prescription is late. A movement is a speed over"
    f" {MOVEMENT_THRESHOLD_MM_S:g} mm/s. The size is the path length of the body part that moves most, or of the head"
    " while it is still."
)
_MOVEMENT_NOTE = "A displacement counts only if the keypoint was detected in both consecutive volumes."
_MASKS_WARNING = (
    "All measurements except femur length use the network's body masks. The network learned these from simulated"
    " fetuses, and they have never been evaluated against a real segmentation, so the values are rough estimates."
    " The SD reflects noise, not bias."
)
_PAIRED_KEYPOINT_NAMES = "eye", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
# For each column heading, the prefix of its movement statistic and the format specification of its values.
_MOVEMENT_COLUMNS = {
    "velocity, mm/s": ("mean_velocity", ".1f"),
    "relative to trunk": ("mean_velocity_on_trunk", ".1f"),
    "noise floor": ("noise_floor", ".1f"),
    "moving": ("movement_time_relative", ".0%"),
    "detected": ("seen_share", ".0%"),
}


def build_daemon_table(counts: DaemonCounts) -> Table:
    """Return the `counts` of a whole recording, in the terms of the daemon's status message."""
    received_count = None if counts.refused is None else counts.tracked + counts.skipped + counts.refused
    cells = ["not recorded" if count is None else str(count) for count in (received_count, *counts)]
    note = "These are the daemon's own counts, which --deadline does not change. Late volumes are among the tracked."
    return _serialize_table("Volumes in the recording", ("received", *counts._fields), [cells], note)


def build_volumes_table(table: PoseTable) -> Table:
    """Return the number of volumes with each status in `table`, the late ones, the usable time and the latency."""
    poses = table.poses
    rows = [("total", str(len(table)))]
    rows += [(status, str(count)) for status, count in Counter(table.status.tolist()).items()]
    deadlines_s = {pose.deadline_s for pose in poses if pose.deadline_s}
    if deadlines_s or any(map(is_late, poses)):
        label = f"late, at a deadline of {min(deadlines_s):g} s" if len(deadlines_s) == 1 else "late"
        rows.append((label, str(sum(map(is_late, poses)))))
    if usable_minutes := [pose.usable_minutes for pose in poses if pose.usable_minutes is not None]:
        rows += [("usable", str(sum(pose.usable for pose in poses))), ("usable minutes", f"{usable_minutes[-1]:.2f}")]
    if displacements_mm := [mm for pose in poses if (mm := pose.framewise_displacement_mm) is not None]:
        rows.append(("mean framewise displacement", f"{np.mean(displacements_mm):.2f} mm"))
    note = ""
    if latencies_ms := [latency_ms for pose in poses if (latency_ms := get_latency_ms(pose)) is not None]:
        rows.append(("median latency", f"{np.median(latencies_ms):.1f} ms"))
        rows.append(("maximum latency", f"{max(latencies_ms):.1f} ms"))
        includes_queue = any(pose.latency_ms is not None for pose in poses)
        note = f"The latency {'includes' if includes_queue else 'excludes'} the time in the daemon's queue."
    return _serialize_table("Volumes", (), rows, note)


def build_stacks_table(table: PoseTable) -> Table | None:
    """Return a row for each stack of which `table` has a scored slice, or None if there is no such stack."""
    acquisitions_by_stack: dict[int, dict[int, SliceAcquisition]] = {}
    planned_by_name: dict[str | None, int] = {}
    planned_by_stack: dict[int, int] = {}
    for stack in filter(None, (pose.stack for pose in table.poses)):
        planned_by_name[stack.name] = stack.planned
        for acquisition in stack.landed:  # the last record of a serial is its final result
            acquisitions_by_stack.setdefault(acquisition.stack_serial, {})[acquisition.serial] = acquisition
            planned_by_stack.setdefault(
                acquisition.stack_serial, planned_by_name.get(acquisition.stack_name, stack.planned)
            )
    rows, alarm_rows = [], []
    for stack_serial, acquisitions_by_serial in acquisitions_by_stack.items():
        acquisitions = list(acquisitions_by_serial.values())
        accepted_count = len({acquisition.number for acquisition in acquisitions if acquisition.accepted})
        causes = Counter(acquisition.cause or "unknown" for acquisition in acquisitions if not acquisition.accepted)
        rejections = ", ".join(f"{count} {cause.replace('_', ' ')}" for cause, count in causes.most_common())
        planned_count = planned_by_stack[stack_serial]
        name = acquisitions[0].stack_name or "stack"
        rows.append((name, f"{accepted_count} of {planned_count}", str(len(acquisitions)), rejections))
        alarm_rows.append(accepted_count < planned_count)
    columns = "stack", "accepted", "scored", "rejected"
    return _serialize_table("Stacks", columns, rows) | {"alarmRows": alarm_rows} if rows else None


def build_events_table(table: PoseTable, events: Sequence[Event]) -> Table:
    """Return a row for each of the `events` of `table`. Each row links to the event's first volume."""
    volume_indices = table.index
    has_time = table.interval_s is not None
    rows, sort_keys = [], []
    for (first, last), kind, detail, size_mm in events:
        volumes = f"{volume_indices[first]} to {volume_indices[last]}" if last > first else f"{volume_indices[first]}"
        start_time = f"{table.time_s[first]:.1f} s" if has_time else ""
        size = "" if size_mm is None else f"{size_mm:.1f} mm"
        rows.append((kind, volumes, start_time, str(last - first + 1), size, detail))
        # report.js sorts in ascending order, so the longest and the largest events need the lowest keys.
        sort_keys.append((None, first, None, first - last, 1 if size_mm is None else -size_mm, None))
    columns = "event", "volumes", "start" if has_time else "", "length", "size", ""
    links = {"targetRows": [event.rows.first for event in events], "sortKeys": sort_keys}
    note = f"{_EVENTS_NOTE} {SMOOTHING_WARNING}" if table.is_fitted else _EVENTS_NOTE
    return _serialize_table("Events", columns, rows, note) | links


def build_movement_table(table: PoseTable, kinematics: Kinematics) -> Table:
    """Return the main movement statistics of each keypoint pair in `table`, given the table's `kinematics`."""
    statistics = compute_movement_statistics(table, kinematics)
    rows = []
    for keypoint_name in _PAIRED_KEYPOINT_NAMES:
        cells = [
            _format_left_and_right(statistics, f"{prefix}_{keypoint_name}", format_spec)
            for prefix, format_spec in _MOVEMENT_COLUMNS.values()
        ]
        rows.append((keypoint_name, *cells))
    caption = "Movement of smoothed keypoints, left/right" if table.is_fitted else "Movement, left/right"
    note = f"{SMOOTHING_WARNING} {_MOVEMENT_NOTE}" if table.is_fitted else _MOVEMENT_NOTE
    return _serialize_table(caption, ("", *_MOVEMENT_COLUMNS), rows, note)


def build_measurements_table(observations: Sequence[Observation], body: BodyModel, weeks: float | None) -> Table:
    """Register `body` to `observations`, and return its biometry compared with the gestational age `weeks`."""
    caption = f"Measurements at {weeks:.1f} weeks" if weeks else "Measurements"
    try:
        check_body_model(observations, body)
        registration = BodyRegistration(body, observations)
    except Refused as error:
        return build_unavailable_table(caption, error)
    list(registration.run_stages())
    measurements = MeasurementTable(registration, weeks)
    note = measurements.format_note()
    if any(observation.surface for observation in observations):
        note = f"{note} {_MASKS_WARNING}"
    alarm_rows = [bool(measurements.list_flags(name)) for name in MEASUREMENT_NAMES]
    rows = list(measurements.format_rows())
    return _serialize_table(caption, MEASUREMENT_COLUMNS, rows, note) | {"alarmRows": alarm_rows}


def build_unavailable_table(caption: str, error: Refused) -> Table:
    """Return an empty table with the title `caption`, whose note is the `error` that prevented its computation."""
    return _serialize_table(caption, (), [], f"Not measured: {error}.")


def _format_left_and_right(statistics: Mapping[str, float], name: str, format_spec: str) -> str:
    """Return "left/right" for the statistic `name`, or an empty string if it is not defined for that keypoint."""
    if f"{name}_L" not in statistics:
        return ""
    values = statistics[f"{name}_L"], statistics[f"{name}_R"]
    return "/".join(format(value, format_spec) if np.isfinite(value) else "none" for value in values)


def _serialize_table(caption: str, columns: Sequence[str], rows: Sequence[Sequence[str]], note: str = "") -> Table:
    return {"caption": caption, "columns": columns, "rows": rows, "note": note}
