"""The state of a stack that is acquired slice by slice, with reacquisition of motion-corrupted slices."""

from dataclasses import dataclass
from typing import Literal

from .control import PartName
from .validation import Matrix4x4

StackState = Literal["wait", "acquire", "complete", "spent"]
"""In order: acquire another navigator first; acquire the given slice; all slices are accepted; the reacquisition limit
was reached before all slices were accepted."""

Outcome = Literal["complete", "spent", "abandoned"]
"""How a stack ended. It is "abandoned" if a new plan, reference or series ended it early."""

RejectionCause = Literal["motion", "no_pose", "not_acquired", "unconfirmed", "signal_loss", "blur"]
"""In order: the navigators show too much motion; the next navigator has no valid pose; the sequence rejected the slice
or never received it; no acknowledgement or image arrived; and the two faults that the slice's image can show."""


@dataclass(frozen=True)
class NextSlice:
    """The scheduler's response to a request for a slice."""

    state: StackState = "wait"
    number: int | None = None
    """The index of the slice in the plan's acquisition order, if `state` is "acquire"."""
    serial: int | None = None
    """The slice's `SliceAcquisition.serial`, if `state` is "acquire"."""


@dataclass(frozen=True, eq=False)
class SliceAcquisition:
    """One acquired slice, scored from the navigators before and after it."""

    serial: int
    """The zero-based count of this acquisition among all slices issued in the series."""
    number: int
    """The index of the planned slice to which it is assigned. After motion, this may differ from the issued one."""
    index: int
    """The volume index of the preceding navigator."""
    lps_from_slice: Matrix4x4
    """The prescribed read, phase and slice directions and centre, as columns."""
    part_from_slice: Matrix4x4
    """The estimated geometry relative to the target anatomy, or the planned one if the next pose is invalid."""
    miss_mm: float | None
    """The position error relative to the planned slice, or None if the next pose is invalid."""
    miss_deg: float | None
    """The orientation error relative to the planned slice, or None if the next pose is invalid."""
    quality: float
    """A score that is 1 for no error and no motion, 0.5 at the plan's tolerance, and 0 if the error is unknown."""
    accepted: bool
    cause: RejectionCause | None = None
    """Why the slice is not accepted."""
    stack_serial: int = 0
    """The zero-based count of its stack among all stacks of the series, including those of earlier plans."""
    stack_name: str | None = None
    """The `label` of the stack's plan."""
    part: PartName = "head"
    """The anatomy whose coordinate frame `part_from_slice` refers to."""
    thickness_mm: float | None = None
    reference_index: int | None = None
    """The reference volume. Only slices that have the same one share the frame of `part_from_slice`."""
    image_series: str | None = None
    """This and the next field are the `series` and `index` of the paired `slice` message, if there is one."""
    image_index: int | None = None
    image_quality: float | None = None
    """The score of that image from 0 to 1, which must reach 0.5. It is None if the image was not scored."""
    slice_from_voxel: Matrix4x4 | None = None
    """Maps the pixel indices (i, j, 0) of that image to the coordinates that `part_from_slice` takes."""


@dataclass(frozen=True, eq=False)
class StackProgress:
    """The numbers of planned, accepted and acquired slices of a stack, and the latest scores."""

    planned: int
    accepted: int
    acquired: int
    state: StackState
    """It is "complete" or "spent" only after the last stack of the plan, and "spent" if any stack is."""
    landed: tuple[SliceAcquisition, ...] = ()
    """The acquisitions scored with this pose's volume. A serial recurs if a late message changes its result."""
    to_repeat: tuple[int, ...] = ()
    """The indices of the planned slices that have been acquired but not accepted."""
    stack_index: int = 0
    """The position of the current stack in the plan, from 0. The counts above describe this stack."""
    stack_count: int = 1
    """The number of stacks in the plan."""
    name: str | None = None
    """The `label` of the current stack's plan."""


@dataclass(frozen=True)
class StackOutcome:
    """The result of a stack that has ended."""

    stack_serial: int
    """The zero-based count of the stack in its series."""
    name: str
    """The `label` of the stack's plan."""
    outcome: Outcome
    planned: int
    accepted: int
    acquired: int
