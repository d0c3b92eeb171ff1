"""The data of the motion and latency charts of one series. charts.js draws them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto.motion import MAX_FRAMEWISE_DISPLACEMENT_MM
from .. import colours
from ..analysis.head_motion import HeadTrajectory
from ..skeletons.pose_table import PoseTable
from .lateness import get_latency_ms, is_late

type Chart = dict[str, Any]

# For each chart title, the body part, legend label and colour of each line.
_MOTION_CHARTS = {
    "Head, trunk": [("head", "head", colours.HEAD), ("trunk", "trunk", colours.MIDLINE)],
    "Arms": [("arm_L", "left", colours.LEFT), ("arm_R", "right", colours.RIGHT)],
    "Legs": [("leg_L", "left", colours.LEFT), ("leg_R", "right", colours.RIGHT)],
}


def build_chart_data(table: PoseTable, displacements_mm: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the charts of `table` as JSON-serializable data. A volume without a pose is a gap in each line.

    `displacements_mm` has each body part's displacement between consecutive rows. The x axis is the time if it is
    known, and otherwise the volume index. A chart without measured values is omitted, as are all for a single volume.
    """
    trajectory = HeadTrajectory.from_table(table)
    charts = [
        *(_build_phantom_charts(trajectory) if any(pose.phantom for pose in table.poses) else ()),
        *_build_motion_charts(displacements_mm),
        _build_framewise_displacement_chart(table, trajectory),
        _build_latency_chart(table),
    ]
    has_time = table.interval_s is not None
    return {
        "x": _serialize_values(table.time_s if has_time else table.index),
        "xTitle": "time" if has_time else "volume",
        "xSuffix": " s" if has_time else "",
        "volumeIndices": table.index.tolist(),
        "charts": [chart for chart in charts if len(table) > 1 and _has_values(chart)],
    }


def _build_motion_charts(displacements_mm: Mapping[str, np.ndarray]) -> list[Chart]:
    return [
        _build_chart(
            title,
            "motion",
            "mm",
            [_build_line(label, colour, [np.nan, *displacements_mm[part]]) for part, label, colour in lines],
        )
        for title, lines in _MOTION_CHARTS.items()
    ]


def _build_phantom_charts(trajectory: HeadTrajectory) -> list[Chart]:
    """Return the translation and the rotation vector in LPS axes, relative to the first valid pose of `trajectory`."""
    poses = trajectory.lps_from_head[trajectory.is_valid]
    translations_mm, rotations_deg = np.full((2, len(trajectory.is_valid), 3), np.nan)
    if len(poses):
        translations_mm[trajectory.is_valid] = poses[:, :3, 3] - poses[0, :3, 3]
        rotations = Rotation.from_matrix(poses[:, :3, :3] @ poses[0, :3, :3].T)
        rotations_deg[trajectory.is_valid] = rotations.as_rotvec(degrees=True)
    return [
        _build_chart("Phantom", quantity, unit, list(map(_build_line, "LPS", colours.LPS_AXES, values.T, strict=True)))
        for quantity, unit, values in (("translation", "mm", translations_mm), ("rotation", "deg", rotations_deg))
    ]


def _build_framewise_displacement_chart(table: PoseTable, trajectory: HeadTrajectory) -> Chart:
    # The published value comes first, because `table` may lack the pose from which it was measured.
    published_mm = np.array([pose.framewise_displacement_mm for pose in table.poses], float)
    values_mm = np.where(np.isnan(published_mm), trajectory.framewise_displacements_mm, published_mm)
    lines = [
        _build_line("FD", colours.HEAD, values_mm),
        _build_line("limit", colours.UNUSABLE, [MAX_FRAMEWISE_DISPLACEMENT_MM] * len(table), style="limit"),
    ]
    return _build_chart("Framewise displacement", "FD", "mm", lines) | {"hasLegend": False}


def _build_latency_chart(table: PoseTable) -> Chart:
    """Return the latency of each pose with its deadline. A late pose has a cross, at the deadline or above it."""
    latencies_ms = np.array([get_latency_ms(pose) for pose in table.poses], float)
    includes_queue = any(pose.latency_ms is not None for pose in table.poses)
    lines = [_build_line("daemon" if includes_queue else "tracker", colours.NEUTRAL, latencies_ms)]
    deadlines_ms = 1000 * np.array([pose.deadline_s or pose.tr_s for pose in table.poses], float)
    if (known_rows := np.flatnonzero(np.isfinite(deadlines_ms))).size:
        deadlines_ms = np.interp(range(len(table)), known_rows, deadlines_ms[known_rows])
        lines.append(_build_line("deadline", colours.UNUSABLE, deadlines_ms, style="limit"))
    if any(late_flags := [is_late(pose) for pose in table.poses]):
        late_ms = np.where(late_flags, np.fmax(latencies_ms, deadlines_ms), np.nan)
        lines.append(_build_line("late", colours.UNUSABLE, late_ms, style="crosses"))
    return _build_chart("Latency", "time", "ms", lines) | {"isLog": True}


def _build_chart(title: str, quantity: str, unit: str, lines: list[dict[str, Any]]) -> Chart:
    return {"title": title, "quantity": quantity, "unit": unit, "lines": lines}


def _build_line(name: str, colour: str, values: Iterable[float], style: str = "measured") -> dict[str, Any]:
    """Return one line of a chart. `style` is "measured", "limit" or "crosses"."""
    return {"name": name, "colour": colour, "y": _serialize_values(values), "style": style}


def _has_values(chart: Chart) -> bool:
    return any(value is not None for line in chart["lines"] if line["style"] != "limit" for value in line["y"])


def _serialize_values(values: Iterable[float]) -> list[float | None]:
    """Round `values` to 3 decimals, and replace non-finite ones by None, since JSON has no NaN."""
    return [round(float(value), 3) if np.isfinite(value) else None for value in values]
