"""The movement statistics of one series: the columns of Vasung et al. 2023, followed by fetaltrack's own."""

from collections.abc import Mapping

import numpy as np

from ....proto import KEYPOINTS
from ....proto.keypoints import ARMS, BRAIN, LEGS
from ...skeletons.pose_table import PoseTable
from ...skeletons.rigid_pairs import RIGID_PAIRS, compute_pair_lengths_mm
from ..head_motion import HeadTrajectory
from .kinematics import BODY_PARTS, HINGE_JOINTS, MOVEMENT_THRESHOLD_MM_S, Kinematics, compute_nan_mean
from .repair import BONES

# The indices of the 15 body keypoints, keyed by their published names, such as "wrist_L".
_KEYPOINT_INDICES = {
    name.replace("_l", "_L").replace("_r", "_R"): index for index, name in enumerate(KEYPOINTS[:BRAIN])
}
# The subset that can move relative to the trunk: elbows, wrists, knees and ankles.
_LIMB_KEYPOINT_INDICES = {
    name: index for name, index in _KEYPOINT_INDICES.items() if any(index in limb[1:] for limb in (*ARMS, *LEGS))
}


def compute_movement_statistics(table: PoseTable, kinematics: Kinematics | None = None) -> dict[str, float]:
    """Return the row of the cohort table for `table`, keyed by column name.

    Units are millimetres, seconds and degrees. A value is NaN if too few keypoints were detected to compute it.
    Pass `kinematics` if it has already been built from `table`.
    """
    kinematics = kinematics or Kinematics(table)
    intervals_s = kinematics.intervals_s
    scanner_speeds_mm_s = kinematics.scanner_frame_speeds_mm_s
    trunk_speeds_mm_s = kinematics.trunk_frame_speeds_mm_s
    row = {"ga_weeks": table.weeks or np.nan, "frames": len(table), "frame_interval_s": table.interval_s or np.nan}

    # The published columns.
    row |= _compute_movement_times("movement_time", scanner_speeds_mm_s, intervals_s, _KEYPOINT_INDICES)
    bone_lengths_mm = {name: compute_pair_lengths_mm(kinematics.keypoints_mm, pair) for name, pair in BONES.items()}
    row |= _compute_means_and_sds("avg", "length", bone_lengths_mm)
    row |= _compute_means_and_sds("mean", "velocity", _select_keypoints(scanner_speeds_mm_s, _KEYPOINT_INDICES))
    row |= _compute_angle_statistics(kinematics)

    # The additional columns.
    limb_speeds_mm_s = _select_keypoints(trunk_speeds_mm_s, _LIMB_KEYPOINT_INDICES)
    row |= _compute_means_and_sds("mean", "velocity_on_trunk", limb_speeds_mm_s)
    row |= _compute_movement_times("movement_time_on_trunk", trunk_speeds_mm_s, intervals_s, _LIMB_KEYPOINT_INDICES)
    row |= _compute_bout_statistics(table, kinematics)
    is_detected_and_kept = np.isfinite(table.seen_mm + kinematics.keypoints_mm).all(2)
    row |= {f"seen_share_{name}": is_detected_and_kept[:, index].mean() for name, index in _KEYPOINT_INDICES.items()}
    for name, index in _KEYPOINT_INDICES.items():
        # A fitted body has constant bone lengths, so they do not reveal the noise.
        row[f"noise_floor_{name}"] = np.nan if table.is_fitted else _estimate_noise_floor_mm_s(kinematics, index)
    row |= _compute_head_statistics(table)
    return {name: value if name == "frames" else float(value) for name, value in row.items()}


def _compute_head_statistics(table: PoseTable) -> dict[str, float]:
    """Return the fraction of valid heads, and the mean and the maximum of the head's steps between adjacent volumes."""
    trajectory = HeadTrajectory.from_table(table)
    is_adjacent = np.r_[False, trajectory.is_valid[:-1]]
    # Fitted poses and the .csv and .mat formats have no measured head, so their fraction is unknown, not 0.
    has_head_poses = any(pose.head.lps_from_part is not None or pose.head.cause for _, _, pose in table.rows if pose)
    columns = {"head_valid_share": trajectory.is_valid.mean() if has_head_poses and not table.is_fitted else np.nan}
    for name, steps in (
        ("head_displacement_mm", trajectory.translations_mm),
        ("head_rotation_deg", trajectory.rotations_deg),
        ("framewise_displacement_mm", trajectory.framewise_displacements_mm),
    ):
        columns[f"mean_{name}"] = compute_nan_mean(steps[is_adjacent])
        columns[f"max_{name}"] = np.fmax.reduce(steps[is_adjacent], initial=np.nan)
    return columns


def _select_keypoints(values: np.ndarray, keypoint_indices: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Return the column of `values`, (steps, 16), for each name in `keypoint_indices`."""
    return {name: values[:, index] for name, index in keypoint_indices.items()}


def _compute_movement_times(
    column_prefix: str, speeds_mm_s: np.ndarray, intervals_s: np.ndarray, keypoint_indices: Mapping[str, int]
) -> dict[str, float]:
    """Return each keypoint's time in motion, in seconds ("absolute") and as a fraction of its observed time.

    `speeds_mm_s` has shape (steps, 16), and `intervals_s` has shape (steps,).
    """
    durations_s = np.nan_to_num(intervals_s)
    moving_s = durations_s @ (speeds_mm_s > MOVEMENT_THRESHOLD_MM_S)
    observed_s = durations_s @ ~np.isnan(speeds_mm_s)
    moving_s[observed_s == 0] = np.nan
    return {
        f"{column_prefix}_{kind}_{name}": values[index]
        for kind, values in (("absolute", moving_s), ("relative", moving_s / observed_s))
        for name, index in keypoint_indices.items()
    }


def _compute_means_and_sds(mean_prefix: str, quantity: str, samples: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Return the columns `{mean_prefix}_{quantity}_NAME` and `std_{quantity}_NAME` of the finite `samples`."""
    means, sds = {}, {}
    for name, values in samples.items():
        finite_values = values[np.isfinite(values)]
        means[f"{mean_prefix}_{quantity}_{name}"] = finite_values.mean() if len(finite_values) else np.nan
        sds[f"std_{quantity}_{name}"] = finite_values.std() if len(finite_values) > 1 else np.nan
    return means | sds


def _compute_angle_statistics(kinematics: Kinematics) -> dict[str, float]:
    """Return the mean and SD of each hinge joint's angle, absolute angular velocity and absolute acceleration."""
    intervals_s = kinematics.intervals_s
    angles = {joint: kinematics.compute_joint_angles_deg(joint) for joint in HINGE_JOINTS}
    velocities = {joint: np.diff(values) / intervals_s for joint, values in angles.items()}
    accelerations = {joint: np.diff(values) / intervals_s[1:] for joint, values in velocities.items()}
    columns: dict[str, float] = {}
    for quantity, samples in ("angle", angles), ("angle_velocity", velocities), ("angle_acceleration", accelerations):
        magnitudes = {joint: np.abs(values) for joint, values in samples.items()}
        columns |= _compute_means_and_sds("avg", quantity, magnitudes)
    return columns


def _compute_bout_statistics(table: PoseTable, kinematics: Kinematics) -> dict[str, float]:
    """Return the count, the rate per observed minute and the mean duration of each body part's movement bouts."""
    columns = {}
    for part in BODY_PARTS:
        bouts = kinematics.find_bouts(part)
        durations_s = np.array([table.time_s[bout.last] - table.time_s[bout.first] for bout in bouts])
        observed_s = kinematics.intervals_s[np.isfinite(kinematics.part_speeds_mm_s[part])].sum() or np.nan
        columns[f"bouts_{part}"] = len(bouts) if observed_s > 0 else np.nan
        columns[f"bouts_per_minute_{part}"] = 60 * len(bouts) / observed_s
        columns[f"mean_bout_s_{part}"] = float(compute_nan_mean(durations_s))
    return columns


def _estimate_noise_floor_mm_s(kinematics: Kinematics, keypoint_index: int) -> float:
    """Estimate the mean velocity that localization noise alone would give the keypoint at `keypoint_index`.

    The lengths of its rigid pairs are constant, so their changes are noise. With equal isotropic Gaussian noise at
    both ends of a pair, the mean displacement of one end is √2 times the mean absolute change of the length.
    """
    pairs = [pair for pair in RIGID_PAIRS if keypoint_index in pair]
    lengths_mm = np.array([compute_pair_lengths_mm(kinematics.keypoints_mm, pair) for pair in pairs])
    length_change_rates_mm_s = np.abs(np.diff(lengths_mm)) / kinematics.intervals_s
    return float(np.sqrt(2) * compute_nan_mean(length_change_rates_mm_s.ravel()))
