"""Reading of keypoint time series from MATLAB files in the `joint_coord` format of the fetal-pose tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
from scipy.io.matlab import matfile_version

from ....proto import KEYPOINTS, Refused
from ....proto.keypoints import BRAIN
from ....proto.transforms import transform_points
from ....tracker.manifest import Manifest, compute_fingerprint
from ..errors import wrap_errors
from ..tables import check_weeks, read_table

_MAX_TIME_POINTS = 100_000
_JOINT_COUNT = BRAIN  # the format has all keypoints except the last one, the brain
_VARIABLE_NAMES = "joint_coord", "lps_from_voxel", "time_s"
_NUMERIC_CLASS_PREFIXES = "double", "single", "int", "uint"
# 3 mm isotropic voxels are assumed for a file that has no affine.
DEFAULT_LPS_FROM_VOXEL = np.diag([3.0, 3, 3, 1])


@dataclass(frozen=True, eq=False)
class RecordedMotion:
    """The keypoint time series of a real fetus."""

    name: str
    """The file name, as listed in `series.csv`."""
    exam: str
    weeks: float
    """The gestational age."""
    keypoints_mm: np.ndarray
    """The (time points, 16, 3) LPS positions; NaN where missing."""

    @property
    def fingerprint(self) -> str:
        """A hash of the keypoints, which identifies training data regardless of its file name."""
        return compute_fingerprint(self.keypoints_mm)


class JointCoord(NamedTuple):
    """The contents of a `joint_coord` file. Only fetaltrack's exports have `lps_from_voxel` and `time_s`."""

    voxels: np.ndarray
    """The (time points, 16, 3) zero-based voxel coordinates. The brain and missing keypoints are NaN."""
    lps_from_voxel: np.ndarray | None
    """The (time points, 4, 4) affines."""
    time_s: np.ndarray | None
    """The (time points,) acquisition times."""

    @property
    def keypoints_mm(self) -> np.ndarray:
        """The (time points, 16, 3) LPS positions, using `DEFAULT_LPS_FROM_VOXEL` if the file has no affines."""
        if self.lps_from_voxel is None:
            return transform_points(DEFAULT_LPS_FROM_VOXEL, self.voxels)
        return np.array(list(map(transform_points, self.lps_from_voxel, self.voxels, strict=True)))


def read_keypoints(path: Path) -> np.ndarray:
    """Return the (time points, 16, 3) keypoints in the `.mat` file at `path`, in LPS millimetres."""
    return read_joint_coord(path).keypoints_mm


def read_joint_coord(path: Path) -> JointCoord:
    """Read the `.mat` file at `path`, checking the type and size of each variable before loading it."""
    with wrap_errors(f"{path} cannot be read as a MATLAB file"), path.open("rb") as file:
        if matfile_version(file)[0] > 1:
            raise Refused("format version 7.3 is not supported; save it with -v7")
        declarations = {name: declaration for name, *declaration in scipy.io.whosmat(file) if name in _VARIABLE_NAMES}
        if "joint_coord" not in declarations:
            raise Refused("it has no variable named joint_coord")
        for name, (shape, matlab_class) in declarations.items():
            is_too_large = prod(shape) > _MAX_TIME_POINTS * 3 * _JOINT_COUNT
            if not matlab_class.startswith(_NUMERIC_CLASS_PREFIXES) or is_too_large:
                raise Refused(
                    f"{name} is {matlab_class} {shape}, but must be numeric with at most {_MAX_TIME_POINTS} time points"
                )
        variables = scipy.io.loadmat(file, variable_names=[*declarations])
        coordinates = np.array(variables["joint_coord"], float, ndmin=3)
        if coordinates.shape[1:] != (3, _JOINT_COUNT) or not len(coordinates):
            raise Refused(f"joint_coord has shape {coordinates.shape}, but must have shape (time points, 3, 15)")
        lps_from_voxel, time_s = (
            variables[name].reshape(len(coordinates), *shape).astype(float) if name in declarations else None
            for name, shape in (("lps_from_voxel", (4, 4)), ("time_s", ()))
        )
    # The file stores one-based (column, row, slice) coordinates. Without swapping the first two, the pose is mirrored.
    one_based_voxels = coordinates[:, [1, 0, 2]].transpose(0, 2, 1)
    is_present = np.all(np.isfinite(one_based_voxels) & (one_based_voxels > 0), axis=2, keepdims=True)
    voxels = np.full((len(coordinates), len(KEYPOINTS), 3), np.nan)
    voxels[:, :_JOINT_COUNT] = np.where(is_present, one_based_voxels - 1, np.nan)
    return JointCoord(voxels, lps_from_voxel, time_s)


def read_motions(directory: Path) -> list[RecordedMotion]:
    """Read each series for which `series.csv` in `directory` lists a gestational age."""
    return [
        RecordedMotion(
            row["file"],
            row["exam"],
            check_weeks(row, "ga_weeks", row.get_number("ga_weeks")),
            read_keypoints(directory / row["file"]),
        )
        for row in read_table(directory / "series.csv")
        if row["ga_weeks"]
    ]


def read_held_out_motions(directory: Path, manifests: Sequence[Manifest]) -> list[RecordedMotion]:
    """Read the series in `directory` whose exams were not used to train any of the models in `manifests`."""
    motions = read_motions(directory)
    training_exams = {
        exam for manifest in manifests for exam in manifest.find_training_exams(motions, manifest.motion_exams)
    }
    held_out_motions = [motion for motion in motions if motion.exam not in training_exams]
    if not held_out_motions:
        raise Refused(f"the weights were trained on every exam in {directory}; pass a directory with other exams")
    return held_out_motions
