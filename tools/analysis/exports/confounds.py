"""Head motion parameters, in the columns of fMRIPrep's confounds table."""

import numpy as np
from scipy.spatial.transform import Rotation

from ....proto.motion import (
    HEAD_RADIUS_MM,
    MAX_FRAMEWISE_DISPLACEMENT_MM,
    MAX_INTRAVOLUME_DISPLACEMENT_MM,
    is_volume_usable,
)
from ....proto.transforms import LPS_FROM_RAS, normalize_vectors
from ...skeletons.pose_table import PoseTable
from ..head_motion import HeadTrajectory, select_source_rows
from .brain_signal import compute_signal_confounds

_REFERENCE_TEXT = "relative to the first valid volume, in RAS axes"

MOTION_SIDECAR = {
    f"{prefix}_{axis}": {"Description": f"{quantity} {_REFERENCE_TEXT}", "Units": units}
    for prefix, quantity, units in (
        ("trans", "Translation of the brain centre", "mm"),
        ("rot", "Rotation vector of the head", "rad"),
    )
    for axis in "xyz"
}
"""The BIDS sidecar of the six rigid-body parameters. Its keys are their column names, in order."""

CONFOUNDS_SIDECAR = MOTION_SIDECAR | {
    "framewise_displacement": {
        "Description": "Sum of the absolute components of the translation and the rotation vector since the previous"
        f" valid volume, with rotations converted to arc lengths at a radius of {HEAD_RADIUS_MM:g} mm",
        "Units": "mm",
    },
    "censor": {
        "Description": "1 if the head pose is not valid, the framewise displacement is unknown or exceeds"
        f" {MAX_FRAMEWISE_DISPLACEMENT_MM:g} mm, or the intra-volume displacement exceeds"
        f" {MAX_INTRAVOLUME_DISPLACEMENT_MM:g} mm"
    },
    "time": {"Description": "Time since the first volume", "Units": "s"},
    "head_valid": {"Description": "0 if the head pose is not valid, so that the motion parameters repeat a valid row"},
    "dvars": {"Description": "RMS intensity change in the brain since the previous valid volume, at a median of 1000"},
    "std_dvars": {"Description": "dvars divided by its expected value for stationary noise"},
}
"""The BIDS sidecar of the confounds table."""


def compute_motion_parameters(trajectory: HeadTrajectory) -> np.ndarray:
    """Return the (rows, 6) parameters of `MOTION_SIDECAR`, which are NaN where the head is not valid."""
    is_valid = trajectory.is_valid
    parameters = np.full((len(is_valid), len(MOTION_SIDECAR)), np.nan)
    if is_valid.any():
        ras_from_head = LPS_FROM_RAS @ trajectory.lps_from_head[is_valid]
        rotations = Rotation.from_matrix(ras_from_head[:, :3, :3] @ ras_from_head[0, :3, :3].T)
        translations_mm = (ras_from_head - ras_from_head[0])[:, :3, 3]
        parameters[is_valid] = np.c_[translations_mm, _unwrap_rotation_vectors(rotations.as_rotvec())]
    return parameters


def compute_confounds(table: PoseTable, samples_by_row: list[np.ndarray | None]) -> dict[str, np.ndarray]:
    """Return the confounds of `table` by column name, each of shape (rows,), in the units of `CONFOUNDS_SIDECAR`.

    `samples_by_row` comes from `BrainSignalSampler`. Regression cannot use NaN, so a row without a valid head repeats
    the motion parameters of the row whose image replaces it, and has an outlier column that removes it.
    """
    trajectory = HeadTrajectory.from_table(table)
    is_valid = trajectory.is_valid
    parameters = compute_motion_parameters(trajectory)[select_source_rows(is_valid)]
    differences = np.diff(parameters, axis=0, prepend=np.nan)
    columns: dict[str, np.ndarray] = {}
    for name, values, derivative in zip(MOTION_SIDECAR, parameters.T, differences.T, strict=True):
        columns |= {name: values, f"{name}_derivative1": derivative}
        columns |= {f"{name}_power2": values**2, f"{name}_derivative1_power2": derivative**2}

    displacements_mm = trajectory.framewise_displacements_mm
    is_measured = np.isfinite(displacements_mm)
    is_measured[np.argmax(is_valid)] = is_valid.any()  # the first valid volume has no step
    motions = [pose.head_motion for pose in table.poses]
    is_intact = is_measured & np.array([is_volume_usable(None, motion) for motion in motions])
    is_usable = is_measured & np.array([*map(is_volume_usable, np.nan_to_num(displacements_mm), motions, strict=True)])
    columns |= {
        "framewise_displacement": displacements_mm,
        "censor": (~is_usable).astype(int),
        "time": table.time_s,
        "head_valid": is_valid.astype(int),
    }
    columns |= compute_signal_confounds(samples_by_row)
    # nilearn removes the volumes that columns of this name mark, whatever thresholds its user sets.
    for number, row in enumerate(np.flatnonzero(~is_intact)):
        columns[f"non_steady_state_outlier{number:02d}"] = (np.arange(len(table)) == row).astype(np.int8)
    return columns


def _unwrap_rotation_vectors(vectors_rad: np.ndarray) -> np.ndarray:
    """Lengthen each of the (rows, 3) rotation vectors by the multiple of 2π that brings it nearest to the previous.

    Otherwise a rotation through 180° would reverse the vector.
    """
    unwrapped = vectors_rad.copy()
    for row, axis in enumerate(normalize_vectors(vectors_rad)[1:], 1):
        revolution_count = np.round((unwrapped[row - 1] - vectors_rad[row]) @ axis / (2 * np.pi))
        unwrapped[row] += 2 * np.pi * revolution_count * axis
    return unwrapped
