"""A comparison of motion correction and reacquisition strategies on one HASTE stack of a moving brain."""

import socket
from typing import NamedTuple

import numpy as np

from ....proto import Control, Plan, send_control
from ....proto.addresses import parse_tcp_address
from ....proto.pull import STACK_STATES, next_slice
from ....proto.stack import SliceAcquisition
from ....proto.transforms import compute_pose_distance, make_affine, transform_points
from ....tracker.slices.scheduler import SliceScheduler, StackTarget
from ....tracker.slices.stack_geometry import compute_stack_from_slices
from ...local_daemon import LocalDaemon
from ..series import SimulatedSeries
from .haste import TR_S, AnatomicalSlice, HasteScanner
from .stack_planning import get_stack_pose, plan_brain_stack, sample_brain_points_mm

# A planned slice counts towards `slices_in_place` if the true pose of an acquired slice is within these errors of it.
_TOLERANCE_MM = 3.0
_TOLERANCE_DEG = 5.0


class AcquiredStack(NamedTuple):
    """The slices that one strategy acquired."""

    acquired: list[AnatomicalSlice]
    """All slices, including rejected ones, in acquisition order."""
    best_by_number: dict[int, AnatomicalSlice]
    """The slice with the highest estimated quality for each planned slice number."""
    accepted: list[AnatomicalSlice]
    """The slices that the scheduler accepted, or all slices for a strategy without reacquisition."""


class StackComparison(NamedTuple):
    """The stack of `plan`, as acquired by each strategy."""

    plan: Plan
    by_strategy: dict[str, AcquiredStack]
    brain_points_mm: np.ndarray
    """Points (N, 3) that fill the brain, in the head's frame."""

    def compute_scores(self, strategy: str) -> dict[str, float]:
        """Return the scores of `strategy`, a key of `by_strategy`, computed from the true slice poses.

        `slices_in_place` is the fraction of planned slices that were acquired within tolerance. `brain_covered` is the
        fraction of the brain within one slice thickness of an accepted slice. `acquired_over_planned` is the ratio of
        the slice counts.
        """
        stack = self.by_strategy[strategy]
        errors = [
            [compute_pose_distance(acquired.head_from_slice, head_from_planned) for acquired in stack.acquired]
            for head_from_planned in compute_stack_from_slices(self.plan)
        ]
        is_within_tolerance = np.reshape(errors, (self.plan.count, -1, 2)) <= [_TOLERANCE_MM, _TOLERANCE_DEG]
        distances_mm = [
            np.abs(transform_points(np.linalg.inv(accepted.head_from_slice), self.brain_points_mm)[:, 2])
            for accepted in stack.accepted
        ]
        return {
            "slices_in_place": float(is_within_tolerance.all(axis=2).any(axis=1).mean()),
            "brain_covered": float(np.mean(np.any(np.array(distances_mm) <= self.plan.thickness_mm, axis=0))),
            "acquired_over_planned": len(stack.acquired) / self.plan.count,
        }


def acquire_stacks(series: SimulatedSeries, daemon: LocalDaemon) -> StackComparison:
    """Acquire an axial brain stack of `series` with four strategies. `daemon` needs its control and pull ports.

    "corrected" applies the daemon's prescriptions, "perfect" applies the true head poses, and "repeated" adds the
    reacquisition of rejected slices.
    """
    scanner = HasteScanner(series)
    brain_points_mm = sample_brain_points_mm(series.weeks)
    plan = plan_brain_stack(brain_points_mm, scanner.head_poses[0], series.name)
    send_control(Control("plan", plan), daemon.addresses["control"])
    prescribed_poses, reacquired_stack = _acquire_with_daemon(scanner, daemon)
    by_strategy = {
        "uncorrected": _acquire_without_reacquisition(scanner, plan, [scanner.head_poses[0]] * plan.count),
        "corrected": _acquire_without_reacquisition(scanner, plan, prescribed_poses),
        "corrected and repeated": reacquired_stack,
        "perfect and repeated": _acquire_with_true_poses(scanner, plan),
    }
    return StackComparison(plan, by_strategy, brain_points_mm)


def _acquire_without_reacquisition(scanner: HasteScanner, plan: Plan, stack_poses: list[np.ndarray]) -> AcquiredStack:
    """Acquire slice n of `plan` after navigator n, with the stack at the pose `stack_poses[n]` (4, 4) in LPS."""
    stack_from_slices = compute_stack_from_slices(plan)
    slices = [
        scanner.simulate_slice(number, lps_from_stack @ stack_from_slices[number])
        for number, lps_from_stack in enumerate(stack_poses[: plan.count])
    ]
    return AcquiredStack(slices, dict(enumerate(slices)), slices)


def _acquire_with_daemon(scanner: HasteScanner, daemon: LocalDaemon) -> tuple[list[np.ndarray], AcquiredStack]:
    """Acquire the slices that `daemon` issues. Also return the stack's pose (4, 4) in LPS after each navigator."""
    stack_poses: list[np.ndarray] = []
    acquisitions: list[SliceAcquisition] = []
    lps_from_stack = scanner.head_poses[0]
    navigator_shift_mm = np.zeros(3)
    with socket.create_connection(parse_tcp_address(daemon.addresses["pull"])) as connection:
        for index in range(scanner.max_navigator_count):
            pose, _ = daemon.track_volume(scanner.acquire_navigator(index, navigator_shift_mm))
            if pose.stack:
                acquisitions += pose.stack.landed
            reply = next_slice(connection, pose.series, index, round(1000 * TR_S), "lps")
            if pose.prescription.valid:
                lps_from_stack = get_stack_pose(reply["lps"])
                navigator_shift_mm = reply["lps"]["navigator_shift_mm"]
            stack_poses.append(lps_from_stack)
            if reply["valid"]:
                scanner.acquire_slice(make_affine(lps_from_stack[:3, :3], reply["next_centre_lps_mm"]))
            elif STACK_STATES[reply["stack_state"]] in ("complete", "spent"):
                break
    return stack_poses, _assemble_stack(scanner.slices, acquisitions)


def _acquire_with_true_poses(scanner: HasteScanner, plan: Plan) -> AcquiredStack:
    """Acquire the stack of `plan` with a scheduler that receives the true head pose of each navigator."""
    scheduler = SliceScheduler(plan)
    stack_from_slices = compute_stack_from_slices(plan)
    slices: list[AnatomicalSlice] = []
    acquisitions: list[SliceAcquisition] = []
    for index, lps_from_head in enumerate(scanner.head_poses[:-1]):
        acquisitions += scheduler.score_pending_slices(lps_from_head).landed
        number = scheduler.issue_next_slice(StackTarget(index, lps_from_head, np.eye(4))).number
        if number is not None:
            slices.append(scanner.simulate_slice(index, lps_from_head @ stack_from_slices[number]))
    return _assemble_stack(slices, acquisitions)


def _assemble_stack(slices: list[AnatomicalSlice], acquisitions: list[SliceAcquisition]) -> AcquiredStack:
    """Group `slices` by the scheduler's scores in `acquisitions`, whose `serial` fields index `slices`."""
    by_increasing_quality = sorted(acquisitions, key=lambda acquisition: acquisition.quality)
    best_by_number = {acquisition.number: slices[acquisition.serial] for acquisition in by_increasing_quality}
    accepted = [slices[acquisition.serial] for acquisition in acquisitions if acquisition.accepted]
    return AcquiredStack(slices, best_by_number, accepted)
