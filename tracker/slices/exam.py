"""The stacks of one series: their order, the evidence about their slices, and their outcomes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from ...proto import Plan, SliceImage
from ...proto.stack import NextSlice, SliceAcquisition, StackOutcome, StackProgress, StackState
from .image_pairing import pair_slice_image
from .issued_slice import IssuedSlice, PairedImage, RequiredEvidence, StackTarget
from .scheduler import SliceScheduler
from .slice_quality import SliceQualityScorer

# The number of most recent slices that can still receive an acknowledgement, a rejection or an image.
RECENT_SLICE_COUNT = 16


@dataclass(eq=False)
class _Stack:
    """A stack from which at least one slice has been issued."""

    scheduler: SliceScheduler
    image_scorer: SliceQualityScorer
    reported_outcome: str | None = None

    @property
    def is_settled(self) -> bool:
        """True if a pose has carried the current verdict on every slice."""
        return all(issued.is_reported for issued in self.scheduler.slices)


class Exam:
    """Acquires the stacks of the active plan in turn, for one fetus in one series."""

    def __init__(self, plan: Plan, report_outcome: Callable[[StackOutcome], None]) -> None:
        """Start with the first stack of `plan`, and call `report_outcome` whenever a stack ends."""
        self._report_outcome = report_outcome
        self._slice_serials = count()
        self._stack_serials = count()
        self._recent_slices: dict[IssuedSlice, _Stack] = {}
        self._open_stacks: list[_Stack] = []
        """The stacks of the active plan, after any earlier stacks that have a slice in `_recent_slices`."""
        self._uses_acknowledgements = False
        self._uses_images = False
        self.restart_plan(plan)

    @property
    def has_issued_slices(self) -> bool:
        """True after the first slice of the series has been issued."""
        return bool(self._recent_slices)

    def restart_plan(self, plan: Plan) -> None:
        """Start `plan` from its first stack. The slices that were already issued are still scored and reported."""
        self._plan = plan
        self._plan_stacks: list[_Stack] = []
        self._stack_index = 0
        self._stack_plan: Plan | None = None
        self._target: StackTarget | None = None
        self._current_slice: IssuedSlice | None = None
        """The slice that was issued for the latest navigator."""
        self._close_earlier_stacks()

    def end_series(self) -> None:
        """Report the outcome of each stack that is unfinished."""
        for stack in self._open_stacks:
            self._report_stack(stack, is_abandoned=True)

    def score_slices(
        self, poses: Mapping[str, np.ndarray | None], interval_s: float | None
    ) -> tuple[SliceAcquisition, ...]:
        """Apply a new navigator to the issued slices, and return the acquisitions whose verdict is new.

        `poses` has the (4, 4) pose of each anatomy by name, in the frame in which the slices were issued, or None if it
        is not valid. `interval_s` is the time since the previous navigator.
        """
        landed: list[SliceAcquisition] = []
        for stack in self._open_stacks:
            if not stack.is_settled:
                plan = stack.scheduler.plan
                required = self._get_required_evidence(plan)
                landed += stack.scheduler.score_pending_slices(poses.get(plan.part), interval_s, required).landed
                self._report_stack(stack, is_abandoned=False)
        self._close_earlier_stacks()
        return tuple(landed)

    def select_stack(self) -> int:
        """Return the index of the plan's first unfinished stack, or of its last stack, for the next prescription."""
        states = (stack.scheduler.state for stack in self._plan_stacks)
        unfinished_indices = (index for index, state in enumerate(states) if state in ("acquire", "wait"))
        self._stack_index = next(unfinished_indices, min(len(self._plan_stacks), len(self._plan.stack_plans) - 1))
        return self._stack_index

    def set_prescription(self, stack_plan: Plan | None, target: StackTarget | None) -> None:
        """Store the selected stack's final `stack_plan` and its `target`, which is None unless it is valid."""
        self._stack_plan, self._target, self._current_slice = stack_plan, target, None

    def get_stack_plan(self) -> Plan:
        """Return the plan of the selected stack, with its final slice count if that is known."""
        if self._stack_index < len(self._plan_stacks):
            return self._plan_stacks[self._stack_index].scheduler.plan
        return self._stack_plan or self._plan.stack_plans[self._stack_index]

    def get_progress(self, landed: tuple[SliceAcquisition, ...] = ()) -> StackProgress | None:
        """Return the progress of the selected stack with `landed`, or None if there is nothing to report yet."""
        if not self._plan_stacks and not landed:
            return None
        if self._stack_index < len(self._plan_stacks):
            progress = self._plan_stacks[self._stack_index].scheduler.get_progress(landed)
        else:
            stack_plan = self.get_stack_plan()
            progress = StackProgress(stack_plan.count, 0, 0, "acquire", landed, name=stack_plan.label)
        state = self._get_plan_state() if progress.state in ("complete", "spent") else progress.state
        return replace(progress, state=state, stack_index=self._stack_index, stack_count=len(self._plan.stack_plans))

    def get_current_slice(self) -> NextSlice | None:
        """Return the slice that was issued for the latest navigator, unless the sequence has rejected it."""
        issued = self._current_slice
        return (
            NextSlice("acquire", issued.number, issued.serial) if issued and issued.is_acquired is not False else None
        )

    def issue_next_slice(self) -> NextSlice:
        """Issue another slice at the latest prescription, or return the state that prevents it."""
        if self._stack_index == len(self._plan_stacks):
            if self._target is None:
                return NextSlice("wait")
            self._start_stack()
        stack = self._plan_stacks[self._stack_index]
        state = stack.scheduler.state
        if state in ("complete", "spent"):
            return NextSlice(self._get_plan_state())
        if state == "wait" or self._target is None:
            return NextSlice("wait")
        next_slice = stack.scheduler.issue_next_slice(self._target, next(self._slice_serials))
        self._current_slice = stack.scheduler.slices[-1]
        self._recent_slices[self._current_slice] = stack
        if len(self._recent_slices) > RECENT_SLICE_COUNT:
            del self._recent_slices[next(iter(self._recent_slices))]
        return next_slice

    def require_acknowledgements(self) -> bool:
        """Accept no further slice of the series without a confirmation. Return False if that was already so."""
        was_required, self._uses_acknowledgements = self._uses_acknowledgements, True
        return not was_required

    def confirm_slice(self, serial: int | None, is_acquired: bool) -> bool:
        """Record whether the sequence `is_acquired` slice `serial`. Return False if that is not a recent slice."""
        issued = next((issued for issued in self._recent_slices if issued.serial == serial), None)
        if issued is None:
            return False
        if issued.is_acquired is not is_acquired:
            issued.is_acquired, issued.is_reported = is_acquired, False
        return True

    def add_slice_image(self, image: SliceImage, is_phantom: bool) -> None:
        """Pair `image` with a recent slice, and score its brain unless it `is_phantom`. Raise `Refused` if unpaired."""
        issued, slice_from_voxel = pair_slice_image(image, list(self._recent_slices))
        stack = self._recent_slices[issued]
        score, cause = None, None
        if stack.scheduler.plan.part == "head" and not is_phantom:
            head_from_pixel = issued.part_from_planned @ slice_from_voxel
            score, cause = stack.image_scorer.score_slice(image.data, head_from_pixel, issued.target.head_scale)
        issued.image = PairedImage(image.series, image.index, slice_from_voxel, score, cause)
        issued.is_reported = False
        self._uses_images = True

    def _start_stack(self) -> None:
        stack = _Stack(SliceScheduler(self.get_stack_plan(), next(self._stack_serials)), SliceQualityScorer())
        self._plan_stacks.append(stack)
        self._open_stacks.append(stack)

    def _close_earlier_stacks(self) -> None:
        """Report the settled stacks of earlier plans, and discard those that can receive no further evidence."""
        for stack in tuple(self._open_stacks):
            if stack not in self._plan_stacks and stack.is_settled:
                self._report_stack(stack, is_abandoned=True)
                if stack not in self._recent_slices.values():
                    self._open_stacks.remove(stack)

    def _get_plan_state(self) -> StackState:
        """Return "complete" or "spent" if every stack of the plan has ended, and otherwise "wait"."""
        states = {stack.scheduler.state for stack in self._plan_stacks}
        if len(self._plan_stacks) < len(self._plan.stack_plans) or states & {"acquire", "wait"}:
            return "wait"
        return "spent" if "spent" in states else "complete"

    def _get_required_evidence(self, plan: Plan) -> RequiredEvidence:
        return RequiredEvidence(
            confirmation=plan.confirmation != "auto" or self._uses_acknowledgements or self._uses_images,
            image=plan.confirmation == "image",
            waits_for_image=self._uses_images,
        )

    def _report_stack(self, stack: _Stack, is_abandoned: bool) -> None:
        """Report the outcome of `stack` if it has ended or `is_abandoned`, unless that outcome has been reported."""
        scheduler = stack.scheduler
        progress = scheduler.get_progress()
        outcome = progress.state if progress.state in ("complete", "spent") else "abandoned" if is_abandoned else None
        if outcome and outcome != stack.reported_outcome:
            stack.reported_outcome = outcome
            counts = progress.planned, progress.accepted, progress.acquired
            self._report_outcome(StackOutcome(scheduler.stack_serial, scheduler.plan.label, outcome, *counts))
