"""Writers of the tabular export formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import scipy.io

from ....proto import Pose
from ....proto.keypoints import BRAIN
from ....proto.transforms import transform_points
from ...io.output_files import open_atomic, write_json
from ...io.tables import write_table
from ...skeletons.pose_table import PoseTable
from ..head_motion import HeadTrajectory
from .confounds import CONFOUNDS_SIDECAR, MOTION_SIDECAR, compute_confounds, compute_motion_parameters

SMPL_FORMAT_VERSION = 1
"""The value of `format_version` in the SMPL export."""
_SMPL_PARAMETER_LENGTHS = {"global_orient": 3, "body_pose": 69, "transl": 3, "betas": 10}
# The text field that starts a MAT-file. It replaces the creation time, so that equal results are equal files.
_MAT_DESCRIPTION = b"MATLAB 5.0 MAT-file, written by fetaltrack".ljust(116)


@dataclass(frozen=True, eq=False)
class ExportData:
    """The input of every writer."""

    tables: Sequence[PoseTable]
    """One table for each series. A format without a series column receives only one."""
    lps_from_voxel_by_pose: Mapping[Pose, np.ndarray]
    """The (4, 4) affine of the volume that each pose was estimated from."""
    brain_signal_by_pose: Mapping[Pose, np.ndarray | None]
    """The samples of `BrainSignalSampler`."""

    @cached_property
    def poses(self) -> list[Pose]:
        """The poses of all rows of all series."""
        return [pose for table in self.tables for pose in table.poses]

    @cached_property
    def pose_columns(self) -> dict[str, np.ndarray]:
        """The `PoseTable.columns` of all series."""
        return _concatenate_columns([table.columns() for table in self.tables])


def write_csv(data: ExportData, path: Path) -> None:
    """Write the keypoints and confidences in `data` to the CSV file `path`, with one row per input volume."""
    write_table(path, data.pose_columns, decimals=3)


def write_mat(data: ExportData, path: Path) -> None:
    """Write the 15 body keypoints in `data` to `path`, as the (rows, 3, 15) `joint_coord` of the fetal-pose tools.

    The format has 1-based voxel coordinates in the order j, i, k. It has no confidence, so a keypoint below the
    reporting threshold is written as 0, which means missing.
    """
    keypoints_mm = np.concatenate([table.seen_mm for table in data.tables])[:, :BRAIN]
    lps_from_voxel = np.array([data.lps_from_voxel_by_pose.get(pose, np.eye(4)) for pose in data.poses])
    voxels = np.array(list(map(transform_points, np.linalg.inv(lps_from_voxel), keypoints_mm, strict=True)))
    joint_coord = np.nan_to_num(voxels + 1).transpose(0, 2, 1)[:, [1, 0, 2]]
    row_columns = {name: data.pose_columns[name] for name in ("index", "time_s")}
    with open_atomic(path, "wb", is_private=False) as file:
        scipy.io.savemat(file, {"joint_coord": joint_coord, "lps_from_voxel": lps_from_voxel, **row_columns})
        file.seek(0)
        file.write(_MAT_DESCRIPTION)


def write_smpl(data: ExportData, path: Path) -> None:
    """Write the SMPL parameters in `data` to the .npz file `path`, with NaN in the rows that have no body fit."""
    arrays = {
        name: np.array([getattr(pose.smpl, name, np.full(length, np.nan)) for pose in data.poses], np.float32)
        for name, length in _SMPL_PARAMETER_LENGTHS.items()
    }
    arrays |= {name: data.pose_columns[name] for name in ("series", "index", "status", "time_s")}
    with open_atomic(path, "wb", is_private=False) as file:
        np.savez(file, allow_pickle=False, format_version=SMPL_FORMAT_VERSION, **arrays)


def write_confounds(data: ExportData, path: Path) -> None:
    """Write all confounds of `data` to the TSV file `path`."""
    (table,) = data.tables
    samples_by_row = [data.brain_signal_by_pose.get(pose) for pose in table.poses]
    write_table(path, compute_confounds(table, samples_by_row), decimals=6)


def write_confounds_sidecar(_: ExportData, path: Path) -> None:
    """Write the JSON sidecar of the confounds table to `path`."""
    write_json(path, CONFOUNDS_SIDECAR)


def write_motion(data: ExportData, path: Path) -> None:
    """Write only the six rigid-body motion parameters of `data` to the TSV file `path`."""
    (table,) = data.tables
    parameters = compute_motion_parameters(HeadTrajectory.from_table(table))
    write_table(path, dict(zip(MOTION_SIDECAR, parameters.T, strict=True)), decimals=6)


def write_motion_sidecar(_: ExportData, path: Path) -> None:
    """Write the JSON sidecar of the motion table to `path`."""
    write_json(path, MOTION_SIDECAR)


def _concatenate_columns(columns_by_series: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenate the columns of the same name from all entries of `columns_by_series`."""
    return {name: np.concatenate([columns[name] for columns in columns_by_series]) for name in columns_by_series[0]}
