"""Reading of saved poses into `PoseTable`s, from JSON Lines, fetaltrack's CSV export or a MATLAB file."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...proto import KEYPOINTS, FileFormatError, Part, Pose, Refused
from ..skeletons.pose_table import PoseTable, build_pose_tables
from .assembly.volume_clock import MAX_VOLUME_INTERVAL_S
from .labels.joint_coord import read_joint_coord
from .poses import read_poses
from .tables import Row, check_weeks, read_table

log = logging.getLogger(__name__)

_MIN_INTERVAL_S = 0.01
# The values of the CSV export's status column.
_STATUSES_WITH_POSE = "tracking", "uncertain", "lost"
_STATUSES = *_STATUSES_WITH_POSE, "skipped", "unreadable", "missing"


def read_pose_tables(path: Path) -> list[PoseTable]:
    """Return one table for each series in the `.jsonl`, `.csv` or `.mat` file at `path`."""
    if path.suffix.lower() == ".jsonl":
        tables = build_pose_tables(read_poses(path))
    elif path.suffix.lower() == ".csv":
        tables = _read_csv_tables(path)
    else:
        tables = [_read_mat_table(path)]
    if not tables:
        raise Refused(f"{path} contains no poses")
    return tables


def read_pose_table(path: Path) -> PoseTable:
    """Return the table of the only series in the pose file at `path`. Several series are an error."""
    tables = read_pose_tables(path)
    if len(tables) > 1:
        raise Refused(
            f"{path} contains several series ({len(tables)}), which may show different fetuses; "
            "pass a file with one series"
        )
    return tables[0]


def _read_csv_tables(path: Path) -> list[PoseTable]:
    poses: list[Pose] = []
    indices_by_status = {status: defaultdict[int, list[int]](list) for status in ("unreadable", "skipped")}
    for row in read_table(path, key_column="series"):
        status: Any = row["status"].lower()
        if status not in _STATUSES:
            raise FileFormatError(f"{row.location}: status is {status!r}, but must be one of {', '.join(_STATUSES)}")
        if status in indices_by_status:
            indices_by_status[status][len(poses)].append(int(row.get_number("index")))
        elif status in _STATUSES_WITH_POSE:
            pose = Pose(
                row["series"],
                int(row.get_number("index")),
                status,
                {name: _parse_keypoint_mm(row, name) for name in KEYPOINTS},
                {name: row.get_number(f"{name}_confidence") for name in KEYPOINTS},
                head=Part(bool(row.get_number("head_valid"))),
                trunk=Part(bool(row.get_number("trunk_valid"))),
                time_s=row.get_optional_number("time_s"),
                gestational_weeks=_parse_weeks(row),
            )
            poses.append(pose)
    tables = build_pose_tables(poses, indices_by_status["unreadable"], indices_by_status["skipped"])
    return [table for table in tables if table.has_poses]


def _parse_weeks(row: Row) -> float | None:
    weeks = row.get_optional_number("ga_weeks")
    return None if weeks is None else check_weeks(row, "ga_weeks", weeks)


def _parse_interval_s(row: Row) -> float | None:
    interval_s = row.get_optional_number("frame_interval_s")
    if interval_s is not None and not _MIN_INTERVAL_S <= interval_s < MAX_VOLUME_INTERVAL_S:
        raise FileFormatError(
            f"{row.location}: frame_interval_s is {interval_s:g}, but must be from {_MIN_INTERVAL_S:g} to under"
            f" {MAX_VOLUME_INTERVAL_S:g} seconds; correct the value or its unit"
        )
    return interval_s


def _parse_keypoint_mm(row: Row, name: str) -> np.ndarray | None:
    """Return the (3,) LPS position of keypoint `name` in `row`, or None if its three cells are empty."""
    columns = [f"{name}_{axis}_mm" for axis in "xyz"]
    if not any(row[column] for column in columns):
        return None
    return np.array([row.get_number(column) for column in columns])


def _read_mat_table(path: Path) -> PoseTable:
    """Read a `joint_coord` file. Keypoints that are present get confidence 1, and missing ones 0."""
    joint_coord = read_joint_coord(path)
    poses = []
    for index, positions_mm in enumerate(joint_coord.keypoints_mm):
        keypoints = {
            name: position_mm if np.isfinite(position_mm).all() else None
            for name, position_mm in zip(KEYPOINTS, positions_mm, strict=True)
        }
        confidence = {name: float(position_mm is not None) for name, position_mm in keypoints.items()}
        poses.append(Pose(path.stem, index, "tracking" if any(confidence.values()) else "lost", keypoints, confidence))
    (table,) = build_pose_tables(poses)
    table = replace(table, from_labels=joint_coord.lps_from_voxel is None)
    if joint_coord.time_s is not None:
        table = replace(table, time_s=joint_coord.time_s)
    return _apply_series_metadata(table, path)


def _apply_series_metadata(table: PoseTable, path: Path) -> PoseTable:
    """Apply the sampling interval and gestational age that a `series.csv` in the same directory lists for `path`."""
    metadata_path = path.with_name("series.csv")
    if not metadata_path.exists():
        return table
    rows = [row for row in read_table(metadata_path) if "file" in row.cells and row["file"] in (path.name, path.stem)]
    values = {(_parse_interval_s(row), _parse_weeks(row)) for row in rows}
    if len(values) > 1:
        raise FileFormatError(f"{metadata_path} has {len(rows)} rows for {path.name} that differ; keep one")
    if not values:
        log.warning("%s has no row for %s", metadata_path, path.name)
    return table.apply_overrides(*values.pop()) if values else table
