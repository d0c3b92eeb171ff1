"""The active slice plan, applied to the poses of the current series."""

from collections import deque
from dataclasses import replace

import numpy as np

from ...proto import Plan, Pose, Prescription, Volume
from ...proto.causes import Cause, format_reason
from ...proto.stack import StackOutcome
from ...proto.transforms import make_affine
from .exam import Exam
from .header_geometry import HeaderGeometryMonitor
from .prescriber import PrescribedStack, Prescriber
from .stack_geometry import compute_lps_from_navigator, convert_to_device_position

# The number of stack outcomes that are kept until the caller collects them.
_MAX_QUEUED_OUTCOMES = 64


class Planner:
    """Adds the prescription and the stack progress of the active plan to each pose.

    The head and the trunk are both updated in every volume, so a new plan for either has a reference pose at once.
    """

    def __init__(self) -> None:
        self._plan = Plan()
        self._expired_plan: Plan | None = None
        """A plan whose `lps_from_stack` was positioned on a previous fetus."""
        self.stack_outcomes: deque[StackOutcome] = deque(maxlen=_MAX_QUEUED_OUTCOMES)
        """The stacks that have ended. The caller removes those that it has handled."""
        self._received_volume: Volume | None = None
        """The latest volume of the series, with the geometry of its header."""
        self._scoring_pose: np.ndarray | None = None
        """The latest volume's valid `lps_from_head`, in the coordinate frame of the volume before it."""
        self._start_series()

    @property
    def plan(self) -> Plan:
        """The active plan. Setting it starts its first stack."""
        return self._plan

    @plan.setter
    def plan(self, plan: Plan) -> None:
        self._plan = plan
        self.exam.restart_plan(plan)
        self.header_monitor.clear_evidence()

    @property
    def measured_indices(self) -> set[int]:
        """The indices of the volumes that a held prescription can still refer to."""
        return {item.accepted_index for item in self._prescribers.values() if item.accepted_index is not None}

    @property
    def reference_index(self) -> int | None:
        """The index of the reference volume of the plan's anatomy, or None if it has had no valid pose."""
        reference = self._prescribers[self.plan.part].reference
        return reference.index if reference else None

    def reset_series(self) -> None:
        """Discard the poses and the stack progress of the current fetus."""
        # `lps_from_stack` was positioned on this fetus. It must not apply to the next one, even in a series of the
        # same name.
        if self.plan.has_drawn_stack and self._received_volume and self._received_volume.series == self.plan.series:
            self._expired_plan = self.plan
        self.exam.end_series()
        self._start_series()

    def request_new_reference(self) -> None:
        """Make the next valid trunk pose the trunk's reference. The head tracker selects the head's reference."""
        self._is_trunk_reference_requested = True

    def correct_geometry(self, volume: Volume, is_phantom: bool) -> Volume:
        """Return `volume` with the geometry that the plan's `header_geometry` implies. Call it once per volume."""
        self._received_volume = volume
        return self.header_monitor.correct_volume(volume, self.plan.header_geometry, is_phantom)

    def prescribe_head(
        self, volume: Volume, pose: Pose, head_scale: float, out_of_view_brain_mm: np.ndarray | None = None
    ) -> Pose:
        """Store the head pose of `volume`, and return `pose` with a prescription if the plan targets the head.

        `head_scale` is the head's linear size relative to that at 30 weeks. `out_of_view_brain_mm` (3,) is the LPS
        centre of a brain that is partly out of view, on which the next navigator is then centred.
        """
        motion, prescriber = pose.head_motion, self._prescribers["head"]
        old_from_new = motion.old_from_new if motion else None
        is_unrelated = bool(motion and old_from_new is not None and not motion.registered and prescriber.reference)
        if is_unrelated:  # the head of the new reference does not register to the previous one
            for item in self._prescribers.values():
                item.discard_past_poses()
        prescriber.update_pose(volume, pose.head, old_from_new, head_scale)
        lps_from_head = None if is_unrelated else prescriber.current_pose
        if lps_from_head is not None and old_from_new is not None:
            lps_from_head = lps_from_head @ np.linalg.inv(old_from_new)
        self._scoring_pose = lps_from_head
        if self.plan.part != "head":
            return pose
        pose = self._add_prescription(volume, pose, {"head": lps_from_head}, is_new_reference=old_from_new is not None)
        return self._add_navigator(volume, pose, out_of_view_brain_mm)

    def prescribe_trunk(self, volume: Volume, pose: Pose) -> Pose:
        """Store the trunk pose of `volume`, and return `pose` with a prescription if the plan targets the trunk.

        Call it after `prescribe_head`. If the plan targets the head, it modifies no state of `exam`, so slices can be
        issued in another thread.
        """
        is_new_reference = self._is_trunk_reference_requested and pose.trunk.valid
        if is_new_reference:
            self._is_trunk_reference_requested = False
        prescriber = self._prescribers["trunk"]
        prescriber.update_pose(volume, pose.trunk, np.eye(4) if is_new_reference else None)
        if self.plan.part != "trunk":
            return pose
        scoring_poses = {"head": self._scoring_pose, "trunk": prescriber.current_pose}
        return self._add_navigator(volume, self._add_prescription(volume, pose, scoring_poses, is_new_reference))

    def _start_series(self) -> None:
        self.exam = Exam(self._plan, self.stack_outcomes.append)
        """The stacks of the current series."""
        self._prescribers = {"head": Prescriber("head"), "trunk": Prescriber("trunk")}
        self.header_monitor = HeaderGeometryMonitor()
        self._is_trunk_reference_requested = False
        self._received_volume = None
        self._previous_time_s: float | None = None

    def _add_prescription(
        self, volume: Volume, pose: Pose, scoring_poses: dict[str, np.ndarray | None], is_new_reference: bool
    ) -> Pose:
        """Score the issued slices with `scoring_poses`, and return `pose` with its prescription and progress."""
        plan, prescriber = self.plan, self._prescribers[self.plan.part]
        cause = self._check_plan_applies(volume)
        landed = self.exam.score_slices({} if cause == "stale_geometry" else scoring_poses, self._get_interval_s(pose))
        if is_new_reference:  # the earlier slices are expressed in the previous coordinate frame
            self.exam.restart_plan(plan)
        if cause:
            prescribed = PrescribedStack(Prescription(reason=format_reason(cause), cause=cause))
        else:
            prescribed = prescriber.prescribe_stack(volume, plan, self.exam.select_stack())
        self.exam.set_prescription(prescribed.stack, prescribed.target)
        return replace(pose, prescription=prescribed.prescription, stack=self.exam.get_progress(landed))

    def _add_navigator(self, volume: Volume, pose: Pose, recovery_centre_mm: np.ndarray | None = None) -> Pose:
        """Return `pose` with the centre of the next navigator, and record the motion that the sequence will apply.

        Without a valid prescription, the centre is the (3,) LPS position `recovery_centre_mm`, if that is given.
        """
        reference, prescription = self._prescribers[self.plan.part].reference, pose.prescription
        lps_from_header = compute_lps_from_navigator(self._received_volume or volume)
        if prescription.valid and prescription.lps and reference:
            centre_mm = reference.lps_from_navigator[:3, 3] + prescription.lps.navigator_shift_mm
            lps_from_next_navigator = prescription.lps.now_from_reference @ reference.lps_from_navigator
            rigid_motion = lps_from_next_navigator @ np.linalg.inv(lps_from_header)
            self.header_monitor.record_prescription("fixed_rigid", rigid_motion)
        elif recovery_centre_mm is not None and not self._check_plan_applies(volume):
            centre_mm = recovery_centre_mm
        else:
            return pose
        shift = make_affine(np.eye(3), centre_mm - lps_from_header[:3, 3])
        self.header_monitor.record_prescription("fixed_shifted", shift)
        device_centre_mm = convert_to_device_position(centre_mm, volume)
        prescription = replace(
            prescription, navigator_centre_lps_mm=centre_mm, navigator_centre_device_mm=device_centre_mm
        )
        return replace(pose, prescription=prescription)

    def _get_interval_s(self, pose: Pose) -> float | None:
        """Return the time from the previous pose to `pose`, or None if it is unknown."""
        previous_time_s, self._previous_time_s = self._previous_time_s, pose.time_s
        if previous_time_s is None or pose.time_s is None or pose.time_s <= previous_time_s:
            return pose.tr_s
        return pose.time_s - previous_time_s

    def _check_plan_applies(self, volume: Volume) -> Cause | None:
        """Return why the plan does not apply to `volume`, or None if it applies."""
        if self.plan.series not in (None, volume.series) or self.plan is self._expired_plan:
            return "other_series"
        return "stale_geometry" if self.header_monitor.is_stale else None
