"""The positions of a plan's stacks in the coordinate frame of the target anatomy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...proto import Plan
from ...proto.transforms import make_affine
from .stack_geometry import compute_part_from_stack, compute_phase_rotation_rad, count_covering_slices


@dataclass(frozen=True, eq=False)
class ReferencePose:
    """The anatomy and the scanner in the reference volume."""

    index: int
    lps_from_part: np.ndarray
    """The (4, 4) pose of the anatomy."""
    lps_from_navigator: np.ndarray
    """The (4, 4) pose of the field of view."""
    isocentre_lps_mm: np.ndarray | None
    head_scale: float
    """The head's linear size relative to that at 30 weeks."""


class PlanPlacement:
    """Positions the stacks of `plan`. A "follow" stack is anchored to the anatomy's pose in one volume."""

    def __init__(self, plan: Plan, reference: ReferencePose) -> None:
        """Use the volume `reference` as the anchor of each "follow" stack that has no `drawn_on_index`."""
        self.plan = plan
        self._default_anchor = reference
        self._covering_stacks: dict[int, Plan] = {}
        """By stack index: the plans whose slice count has been derived from the size of the brain."""
        self._phase_rotations_rad: dict[int, float] = {}
        """By stack index: the in-plane rotation that gives the plan's `phase_direction`."""

    @property
    def anchor_indices(self) -> set[int]:
        """The indices of the volumes whose poses `place_stack` needs."""
        return {self._default_anchor.index, *(self._get_anchor_index(stack) for stack in self.plan.stack_plans)}

    def place_stack(
        self, stack_index: int, poses: Mapping[int, np.ndarray], lps_from_part: np.ndarray, reference: ReferencePose
    ) -> tuple[Plan, np.ndarray] | None:
        """Return the plan of stack `stack_index` with its final slice count, and its (4, 4) `part_from_stack`.

        `poses` has the anatomy's (4, 4) pose by volume index, `lps_from_part` is its pose now, and `reference` is the
        current reference. Return None if the stack was positioned on a volume that is not in `poses`.
        """
        stack = self.plan.stack_plans[stack_index]
        part_from_drawn_stack = None
        if stack.orientation == "follow":
            part_from_drawn_stack = self._find_part_from_drawn_stack(stack, poses, reference)
            if part_from_drawn_stack is None:
                return None
        part_from_stack = compute_part_from_stack(stack, part_from_drawn_stack)
        if stack.cover_brain and stack_index not in self._covering_stacks:
            count = count_covering_slices(stack, part_from_stack, reference.head_scale)
            self._covering_stacks[stack_index] = replace(stack, count=count, cover_brain=False)
        if stack.phase_direction != "anatomy":
            current_rad = self._phase_rotations_rad.get(stack_index)
            angle_rad = compute_phase_rotation_rad(stack, lps_from_part @ part_from_stack, current_rad)
            self._phase_rotations_rad[stack_index] = angle_rad
            cos, sin = np.cos(angle_rad), np.sin(angle_rad)
            part_from_stack @= make_affine(np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]), np.zeros(3))
        return self._covering_stacks.get(stack_index, stack), part_from_stack

    def _find_part_from_drawn_stack(
        self, stack: Plan, poses: Mapping[int, np.ndarray], reference: ReferencePose
    ) -> np.ndarray | None:
        """Return the (4, 4) pose of the "follow" `stack` relative to the anatomy in its anchor volume, if known."""
        if stack.lps_from_stack is None:
            # The stack is a field of view. A reference that does not register to the anchor supplies a new one.
            anchor = self._default_anchor if self._default_anchor.index in poses else reference
            lps_from_anchor_part, lps_from_stack = poses.get(anchor.index), anchor.lps_from_navigator
        else:
            lps_from_anchor_part, lps_from_stack = poses.get(self._get_anchor_index(stack)), stack.lps_from_stack
        return None if lps_from_anchor_part is None else np.linalg.solve(lps_from_anchor_part, lps_from_stack)

    def _get_anchor_index(self, stack: Plan) -> int:
        return self._default_anchor.index if stack.drawn_on_index is None else stack.drawn_on_index
