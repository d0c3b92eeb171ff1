"""The slice prescription for the head or the trunk of one fetus."""

from typing import NamedTuple

import numpy as np

from ...proto import Part, Plan, Prescription, Volume
from ...proto.causes import Cause, format_reason
from ...proto.transforms import compute_displacement_mm, compute_pose_distance
from .issued_slice import StackTarget
from .placement import PlanPlacement, ReferencePose
from .stack_geometry import build_lps_geometry, compute_lps_from_navigator, convert_to_device_geometry

# A larger change between consecutive valid poses is not prescribed until the next volume confirms it. In real series,
# the 99th percentile of an eye's displacement between volumes is 34 mm.
MAX_STEP_MM = 50.0
MAX_STEP_DEG = 75.0
# Radius at which a rotation is converted to an arc length for `Prescription.displacement_mm`.
_DISPLACEMENT_RADIUS_MM = 40.0
# The number of past poses on whose volumes a stack can still be positioned. It is over an hour at a TR of 1 s.
_MAX_STORED_POSES = 4096


class PrescribedStack(NamedTuple):
    """A prescription and, if it has a geometry, the stack that it describes."""

    prescription: Prescription
    stack: Plan | None = None
    """The stack's plan, with its final slice count."""
    target: StackTarget | None = None
    """None unless the prescription is valid."""


class Prescriber:
    """Computes prescriptions from the poses of the anatomy `part_name`, which is "head" or "trunk".

    If a pose is invalid or changes implausibly, the previous prescription is held and marked as not valid.
    """

    def __init__(self, part_name: str) -> None:
        self._part_name = part_name
        self.reference: ReferencePose | None = None
        self._placement: PlanPlacement | None = None
        self._poses_by_index: dict[int, np.ndarray] = {}
        """The accepted `lps_from_part` of each volume, in the anatomy's current coordinate frame."""
        self._last_valid_pose = np.eye(4)
        """The latest valid `lps_from_part`, including one that exceeded the step limits."""
        self._accepted_pose = np.eye(4)
        """The latest valid `lps_from_part` within the step limits. Prescriptions are computed from it."""
        self.accepted_index: int | None = None
        """Index of the volume in which `_accepted_pose` was measured."""
        self._hold_cause: Cause | None = None
        self._displacement_mm: float | None = None

    @property
    def current_pose(self) -> np.ndarray | None:
        """The (4, 4) `lps_from_part` in the last volume, or None if it was invalid or exceeded the step limits."""
        return None if self._hold_cause or self.accepted_index is None else self._accepted_pose

    def discard_past_poses(self) -> None:
        """Discard the poses to which stacks are anchored, because they may belong to another fetus."""
        self._poses_by_index.clear()

    def update_pose(self, volume: Volume, part: Part, old_from_new: np.ndarray | None, head_scale: float = 1.0) -> None:
        """Store the pose `part` that was measured in `volume`, for a head of the relative size `head_scale`.

        `old_from_new` (4, 4) is given only if `volume` is a new reference. It maps the anatomy's new coordinate frame
        to the previous one.
        """
        lps_from_part = part.lps_from_part
        if not part.valid or lps_from_part is None:
            self._hold_cause = part.cause
            self._displacement_mm = None
            return
        if self.reference is None:
            self._last_valid_pose = lps_from_part
        elif old_from_new is not None:
            self._convert_to_new_frame(old_from_new)
        if self.reference is None or old_from_new is not None:
            lps_from_navigator = compute_lps_from_navigator(volume)
            self.reference = ReferencePose(
                volume.index, lps_from_part, lps_from_navigator, volume.isocentre_lps_mm, head_scale
            )
            self._store_pose(volume.index, lps_from_part)

        # Compare with the last valid pose, not the accepted one, so that a second volume confirms a large step.
        step_mm, step_deg = compute_pose_distance(lps_from_part, self._last_valid_pose)
        self._displacement_mm = compute_displacement_mm(lps_from_part, self._last_valid_pose, _DISPLACEMENT_RADIUS_MM)
        self._last_valid_pose = lps_from_part
        if step_mm > MAX_STEP_MM or step_deg > MAX_STEP_DEG:
            self._hold_cause = "step_too_large"
        else:
            self._accepted_pose = lps_from_part
            self.accepted_index = volume.index
            self._hold_cause = None
            self._store_pose(volume.index, lps_from_part)

    def prescribe_stack(self, volume: Volume, plan: Plan, stack_index: int = 0) -> PrescribedStack:
        """Prescribe stack `stack_index` of `plan` for `volume`, which must be the last one passed to `update_pose`."""
        reason = format_reason(self._hold_cause, self._part_name) if self._hold_cause else None
        reference, lps_from_part = self.reference, self._accepted_pose
        if reference is None or self.accepted_index is None:
            return PrescribedStack(Prescription(reason=reason, cause=self._hold_cause))
        if self._placement is None or self._placement.plan is not plan:
            self._placement = PlanPlacement(plan, reference)
        placed_stack = self._placement.place_stack(stack_index, self._poses_by_index, lps_from_part, reference)
        if placed_stack is None:
            return PrescribedStack(Prescription(reason=format_reason("stack_missed"), cause="stack_missed"))

        stack, part_from_stack = placed_stack
        now_from_reference = lps_from_part @ np.linalg.inv(reference.lps_from_part)
        shift_origin = reference.lps_from_navigator if plan.centre_navigator else reference.lps_from_part
        navigator_shift_mm = lps_from_part[:3, 3] - shift_origin[:3, 3]
        lps = build_lps_geometry(stack, lps_from_part @ part_from_stack, now_from_reference, navigator_shift_mm)
        age_volumes = volume.index - self.accepted_index
        prescription = Prescription(
            valid=self._hold_cause is None,
            state="held" if self._hold_cause else "fresh",
            reason=reason,
            cause=self._hold_cause,
            index=self.accepted_index,
            age_volumes=age_volumes,
            age_s=None if volume.tr_s is None else age_volumes * volume.tr_s,
            lps=lps,
            device=convert_to_device_geometry(lps, volume, reference.isocentre_lps_mm),
            thickness_mm=stack.thickness_mm,
            displacement_mm=self._displacement_mm,
        )
        target = StackTarget(volume.index, lps_from_part, part_from_stack, reference.index, reference.head_scale)
        return PrescribedStack(prescription, stack, target if prescription.valid else None)

    def _store_pose(self, index: int, lps_from_part: np.ndarray) -> None:
        """Store the pose of volume `index`, and discard the oldest pose that is no anchor if there are too many."""
        self._poses_by_index[index] = lps_from_part
        if self.reference and len(self._poses_by_index) > _MAX_STORED_POSES:
            anchor_indices = {self.reference.index, *(self._placement.anchor_indices if self._placement else ())}
            del self._poses_by_index[next(index for index in self._poses_by_index if index not in anchor_indices)]

    def _convert_to_new_frame(self, old_from_new: np.ndarray) -> None:
        """Express the stored poses in the anatomy's new coordinate frame, given by `old_from_new` (4, 4).

        A "follow" stack thereby keeps its position on the fetus. An anatomical stack moves with the improved frame.
        """
        self._last_valid_pose = self._last_valid_pose @ old_from_new
        self._accepted_pose = self._accepted_pose @ old_from_new
        self._poses_by_index = {index: pose @ old_from_new for index, pose in self._poses_by_index.items()}
