"""The acquisition and reacquisition schedule of one stack of slices."""

from math import floor

import numpy as np

from ...proto import Plan
from ...proto.stack import NextSlice, SliceAcquisition, StackProgress, StackState
from ...proto.transforms import compute_pose_distance, interpolate_rigid
from .issued_slice import MIN_ACCEPTED_QUALITY, IssuedSlice, MotionScore, RequiredEvidence, StackTarget
from .stack_geometry import compute_stack_from_slices

# Limit on the motion between the navigators before and after a slice, as a multiple of the plan's tolerances.
_MOTION_TOLERANCE_FACTOR = 3
_NO_REQUIRED_EVIDENCE = RequiredEvidence()

type _PoseDistance = tuple[float, float]
"""A translation in mm and a rotation in degrees."""


class SliceScheduler:
    """Issues the slices of `plan`, scores each with the next navigator, and reissues the rejected ones.

    The stack's state is derived from the issued slices, so evidence that arrives late can reopen a finished stack.
    """

    def __init__(self, plan: Plan, stack_serial: int = 0) -> None:
        """Schedule the single stack of `plan`, which is number `stack_serial` of its series."""
        self.plan = plan
        self.stack_serial = stack_serial
        self.slices: list[IssuedSlice] = []
        """All issued slices, in order."""
        self._stack_from_slices = compute_stack_from_slices(plan)
        self._max_attempt_count = plan.count + floor(plan.spare_share * plan.count)

    @property
    def state(self) -> StackState:
        """Whether a slice is to be acquired, verdicts are pending, or the stack has ended."""
        has_missing_slices = bool(self._list_missing_slices())
        if has_missing_slices and len(self._list_attempts()) < self._max_attempt_count:
            return "acquire"
        if any(issued.is_pending for issued in self.slices):
            return "wait"
        return "spent" if has_missing_slices else "complete"

    def issue_next_slice(self, target: StackTarget | None, serial: int | None = None) -> NextSlice:
        """Return the slice to acquire at `target`, with the number `serial`, which by default counts from 0.

        Every slice is issued once in acquisition order; rejected slices follow, lowest quality first. No slice is
        issued if `target` is None, which means that there is no valid prescription.
        """
        state = self.state
        if state != "acquire":
            return NextSlice(state)
        if target is None:
            return NextSlice("wait")
        best_qualities = np.full(self.plan.count, -1.0)  # a slice that was never attempted comes first
        for attempt in self._list_attempts():
            best_qualities[attempt.issued_number] = max(best_qualities[attempt.issued_number], 0)
            best_qualities[attempt.number] = max(best_qualities[attempt.number], attempt.quality)
        number = min(self._list_missing_slices(), key=lambda number: best_qualities[number])
        serial = len(self.slices) if serial is None else serial
        self.slices.append(
            IssuedSlice(serial, number, target, target.part_from_stack @ self._stack_from_slices[number])
        )
        return NextSlice("acquire", number, serial)

    def score_pending_slices(
        self,
        lps_from_part: np.ndarray | None,
        interval_s: float | None = None,
        required: RequiredEvidence = _NO_REQUIRED_EVIDENCE,
    ) -> StackProgress:
        """Apply a new navigator to the slices that have no verdict, and return the progress with the new verdicts.

        `lps_from_part` (4, 4) is the pose of the anatomy in that navigator, or None if it is not valid. `interval_s` is
        the time since the previous navigator, if known. `required` is the evidence of acquisition that a slice needs.
        """
        landed = []
        for issued in self.slices:
            if issued.motion is None:
                issued.motion = self._score_motion(issued, lps_from_part, interval_s)
            if issued.required is None:
                issued.count_navigator(required)
            if issued.required is not None and not issued.is_reported:
                issued.is_reported = True
                landed.append(self._build_acquisition(issued, issued.motion))
        return self.get_progress(tuple(landed))

    def get_progress(self, landed: tuple[SliceAcquisition, ...] = ()) -> StackProgress:
        """Return the counts and the state of the stack, with the acquisitions `landed`."""
        attempts = self._list_attempts()
        attempted_numbers = {attempt.issued_number for attempt in attempts}
        return StackProgress(
            planned=self.plan.count,
            accepted=len({attempt.number for attempt in attempts if attempt.is_accepted}),
            acquired=len(attempts),
            state=self.state,
            landed=landed,
            to_repeat=tuple(number for number in self._list_missing_slices() if number in attempted_numbers),
            name=self.plan.label,
        )

    def _list_attempts(self) -> list[IssuedSlice]:
        """Return the slices that count towards the reacquisition limit: all but those known not to be acquired."""
        return [issued for issued in self.slices if issued.is_acquired is not False]

    def _list_missing_slices(self) -> list[int]:
        """Return the numbers of the planned slices that are neither accepted nor pending, in acquisition order."""
        covered_numbers = {issued.number for issued in self.slices if issued.rejection_cause is None}
        return [number for number in range(self.plan.count) if number not in covered_numbers]

    def _score_motion(
        self, issued: IssuedSlice, lps_from_part_after: np.ndarray | None, interval_s: float | None
    ) -> MotionScore:
        """Estimate where `issued` was acquired, and assign it to the planned slice that it matches.

        `lps_from_part_after` (4, 4) is the pose in the navigator after the slice, `interval_s` after the one before
        it. If the pose is None, the slice is rejected.
        """
        if lps_from_part_after is None:
            return MotionScore(issued.number, issued.part_from_planned, None, None, 0.0)
        delay_fraction = self.plan.slice_delay
        if self.plan.slice_delay_ms is not None and interval_s:
            delay_fraction = min(self.plan.slice_delay_ms / 1000 / interval_s, 1)
        lps_from_slice = issued.lps_from_slice
        lps_from_part = interpolate_rigid(issued.target.lps_from_part, lps_from_part_after, delay_fraction)
        part_from_slice = np.linalg.solve(lps_from_part, lps_from_slice)
        number, error = self._match_planned_slice(issued, part_from_slice)
        # Two navigators do not show when the motion occurred, so large motion rejects the slice even if the
        # interpolated position is within tolerance.
        motion = compute_pose_distance(np.linalg.solve(lps_from_part_after, lps_from_slice), issued.part_from_planned)
        quality = min(self._compute_quality(error), self._compute_quality(motion, _MOTION_TOLERANCE_FACTOR))
        return MotionScore(number, part_from_slice, *error, quality)

    def _match_planned_slice(self, issued: IssuedSlice, part_from_slice: np.ndarray) -> tuple[int, _PoseDistance]:
        """Return the number of the planned slice to assign `issued` to, and the error relative to that slice.

        The issued number is kept unless `part_from_slice` (4, 4) is outside its tolerance and within the tolerance
        of another missing slice.
        """
        issued_error = compute_pose_distance(part_from_slice, issued.part_from_planned)
        if self._compute_quality(issued_error) < MIN_ACCEPTED_QUALITY:
            part_from_stack = issued.target.part_from_stack
            errors = {
                number: compute_pose_distance(part_from_slice, part_from_stack @ self._stack_from_slices[number])
                for number in self._list_missing_slices()
            }
            nearest = min(errors, key=lambda number: errors[number], default=None)
            if nearest is not None and self._compute_quality(errors[nearest]) >= MIN_ACCEPTED_QUALITY:
                return nearest, errors[nearest]
        return issued.number, issued_error

    def _compute_quality(self, distance: _PoseDistance, tolerance_factor: float = 1) -> float:
        """Return 1 for a zero `distance` and 0.5 for one of `tolerance_factor` times the plan's tolerance."""
        distance_mm, distance_deg = distance
        ratio = max(distance_mm / self.plan.tolerance_mm, distance_deg / self.plan.tolerance_deg) / tolerance_factor
        return 1 / (1 + ratio**2)

    def _build_acquisition(self, issued: IssuedSlice, motion: MotionScore) -> SliceAcquisition:
        image = issued.image
        return SliceAcquisition(
            serial=issued.serial,
            number=issued.number,
            index=issued.target.volume_index,
            lps_from_slice=issued.lps_from_slice,
            part_from_slice=motion.part_from_slice,
            miss_mm=motion.miss_mm,
            miss_deg=motion.miss_deg,
            quality=motion.quality,
            accepted=issued.is_accepted,
            cause=issued.rejection_cause,
            stack_serial=self.stack_serial,
            stack_name=self.plan.label,
            part=self.plan.part,
            thickness_mm=self.plan.thickness_mm,
            reference_index=issued.target.reference_index,
            image_series=image.series if image else None,
            image_index=image.image_index if image else None,
            image_quality=image.quality if image else None,
            slice_from_voxel=image.slice_from_voxel if image else None,
        )
