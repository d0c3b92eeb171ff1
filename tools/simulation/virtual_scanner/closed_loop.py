"""Prospective motion correction on a virtual scanner: acquire a navigator, pull its prescription, move the stack."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ....proto import Control, Pose, Volume, send_control
from ....proto.addresses import parse_tcp_address
from ....proto.device import get_device_from_lps_rotation
from ....proto.pull import pull
from ....proto.transforms import (
    compute_lps_from_head,
    compute_pose_distance,
    interpolate_rigid,
    make_affine,
    transform_points,
)
from ...local_daemon import LocalDaemon
from ..series import SimulatedSeries
from .haste import SLICE_DELAY
from .stack_planning import get_stack_pose, plan_brain_stack, sample_brain_points_mm

# A lateral patient position and a non-zero isocentre, so that the conversion to device coordinates is exercised.
_PATIENT_POSITION = "HFDL"
_ISOCENTRE_LPS_MM = np.array([12.0, -30.0, 45.0])

STRATEGIES = ("uncorrected", "corrected", "perfect")
"""The stack stays at its initial pose, follows the daemon's prescription, or follows the navigator's true head pose."""


@dataclass(frozen=True, eq=False)
class NavigatorResult:
    """One navigator, the daemon's pose for it, and the errors of the stack that is acquired after it."""

    volume: Volume
    true_keypoints_mm: np.ndarray
    """The simulated keypoints (16, 3) in LPS."""
    pose: Pose
    latency_ms: float
    """Time from sending the volume to receiving the pose."""
    valid: bool
    """Whether the pulled prescription was valid."""
    stack_errors: np.ndarray
    """Shape (3, 3). For each of `STRATEGIES`: the error in mm, the error in degrees and the brain coverage fraction."""


def run_closed_loop(series: SimulatedSeries, daemon: LocalDaemon) -> Iterator[NavigatorResult]:
    """Scan `series` with feedback from `daemon`, and yield a result for every navigator except the last.

    An axial stack is prescribed on the first navigator. Every strategy is scored against the head pose `SLICE_DELAY`
    after the navigator, so even "perfect" has an error. `daemon` must have its control and pull ports open.
    """
    brain_points_mm = sample_brain_points_mm(series.weeks)
    lps_from_device = make_affine(get_device_from_lps_rotation(_PATIENT_POSITION).T, _ISOCENTRE_LPS_MM)
    navigator_shift_mm = np.zeros(3)
    volume, true_keypoints_mm = series.acquire_volume(0, navigator_shift_mm)
    uncorrected_stack = corrected_stack = compute_lps_from_head(series.poses_mm[0])
    plan = plan_brain_stack(brain_points_mm, uncorrected_stack, volume.series)
    stack_height_mm = plan.count * plan.thickness_mm
    send_control(Control("plan", plan), daemon.addresses["control"])

    with socket.create_connection(parse_tcp_address(daemon.addresses["pull"])) as connection:
        for index in range(len(series) - 1):
            navigator = replace(volume, patient_position=_PATIENT_POSITION, isocentre_lps_mm=_ISOCENTRE_LPS_MM)
            pose, latency_ms = daemon.track_volume(navigator)
            reply = pull(connection, volume.series, index, round(1000 * series.protocol.tr_s))
            if reply["valid"]:
                corrected_stack = lps_from_device @ get_stack_pose(reply["device"])
                navigator_shift_mm = lps_from_device[:3, :3] @ reply["device"]["navigator_shift_mm"]

            head_at_navigator = compute_lps_from_head(series.poses_mm[index])
            head_at_next_navigator = compute_lps_from_head(series.poses_mm[index + 1])
            head_at_slice = interpolate_rigid(head_at_navigator, head_at_next_navigator, SLICE_DELAY)
            errors = [
                _compute_stack_error(lps_from_stack, head_at_slice, brain_points_mm, stack_height_mm)
                for lps_from_stack in (uncorrected_stack, corrected_stack, head_at_navigator)
            ]
            yield NavigatorResult(volume, true_keypoints_mm, pose, latency_ms, bool(reply["valid"]), np.array(errors))
            volume, true_keypoints_mm = series.acquire_volume(index + 1, navigator_shift_mm)


def _compute_stack_error(
    lps_from_stack: np.ndarray, lps_from_head: np.ndarray, brain_points_mm: np.ndarray, stack_height_mm: float
) -> list[float]:
    """Return the stack's error in mm and in degrees, and the fraction of `brain_points_mm` (N, 3) that it covers."""
    stack_from_head = np.linalg.solve(lps_from_stack, lps_from_head)
    is_covered = np.abs(transform_points(stack_from_head, brain_points_mm)[:, 2]) <= stack_height_mm / 2
    return [*compute_pose_distance(lps_from_stack, lps_from_head), is_covered.mean()]
