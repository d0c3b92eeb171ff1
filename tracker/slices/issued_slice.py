"""One slice that was issued to the sequence, the evidence about its acquisition, and the verdict on it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...proto.stack import RejectionCause

MIN_ACCEPTED_QUALITY = 0.5
"""A slice is accepted at or above this quality, which corresponds to an error equal to the plan's tolerance."""
# The number of navigators after a slice by which its acknowledgement or image must have arrived.
_CONFIRMATION_TIMEOUT_NAVIGATORS = 3


class StackTarget(NamedTuple):
    """The geometry of a valid prescription, from which slices are issued."""

    volume_index: int
    """Index of the navigator in which the pose was measured."""
    lps_from_part: np.ndarray
    """Pose (4, 4) of the target anatomy in that navigator."""
    part_from_stack: np.ndarray
    """Planned pose (4, 4) of the stack in the anatomy's coordinate frame."""
    reference_index: int | None = None
    head_scale: float = 1.0
    """The head's linear size relative to that at 30 weeks."""


class RequiredEvidence(NamedTuple):
    """What must arrive before a slice counts as acquired."""

    confirmation: bool = False
    """Whether an acknowledgement or an image is required."""
    image: bool = False
    """Whether an image is required."""
    waits_for_image: bool = False
    """Whether the verdict waits for an image, because the sequence sends them."""


class MotionScore(NamedTuple):
    """The position of a slice according to the navigators. The fields are those of `SliceAcquisition`."""

    number: int
    part_from_slice: np.ndarray
    miss_mm: float | None
    miss_deg: float | None
    quality: float


class PairedImage(NamedTuple):
    """The `slice` message that shows an issued slice, without its pixels."""

    series: str
    image_index: int
    slice_from_voxel: np.ndarray
    quality: float | None
    cause: RejectionCause | None
    """The fault that the image shows, if there is one."""


@dataclass(eq=False)
class IssuedSlice:
    """A slice that the sequence was told to acquire."""

    serial: int
    issued_number: int
    """Index of the planned slice, in acquisition order."""
    target: StackTarget
    part_from_planned: np.ndarray
    """The (4, 4) pose at which it was issued, relative to the anatomy."""
    motion: MotionScore | None = None
    """None until the next navigator."""
    is_acquired: bool | None = None
    """The sequence's acknowledgement or rejection, or None if it has sent neither."""
    image: PairedImage | None = None
    navigator_count: int = 0
    """The number of navigators since the slice was issued."""
    required: RequiredEvidence | None = None
    """The evidence that the verdict is based on. It is None until the verdict is due."""
    is_reported: bool = False
    """Whether a pose has carried the current verdict."""

    @property
    def number(self) -> int:
        """The index of the planned slice that it counts for. After motion, this can differ from `issued_number`."""
        return self.motion.number if self.motion else self.issued_number

    @property
    def lps_from_slice(self) -> np.ndarray:
        """The (4, 4) prescribed read, phase and slice directions and centre."""
        return self.target.lps_from_part @ self.part_from_planned

    @property
    def is_pending(self) -> bool:
        """True while the slice may still be accepted, so that it must not be issued again."""
        return self.required is None and self.rejection_cause is None

    @property
    def is_accepted(self) -> bool:
        """True if the verdict is due and nothing rejects the slice."""
        return self.required is not None and self.rejection_cause is None

    @property
    def rejection_cause(self) -> RejectionCause | None:
        """Why the evidence so far rejects the slice, or None."""
        if self.is_acquired is False:
            return "not_acquired"
        if self.motion and self.motion.quality < MIN_ACCEPTED_QUALITY:
            return "no_pose" if self.motion.miss_mm is None else "motion"
        if self.image:
            return self.image.cause
        return "unconfirmed" if self.required and self._lacks_evidence(self.required) else None

    @property
    def quality(self) -> float:
        """The lower of the motion and image scores, or 0 if the slice may not have been acquired."""
        if self.motion is None or self.rejection_cause in ("not_acquired", "unconfirmed"):
            return 0.0
        image_quality = self.image.quality if self.image else None
        return self.motion.quality if image_quality is None else min(self.motion.quality, image_quality)

    def count_navigator(self, required: RequiredEvidence) -> None:
        """Count one navigator after the slice, and make the verdict due unless `required` evidence can still come."""
        self.navigator_count += 1
        is_waiting = self.image is None and (required.waits_for_image or self._lacks_evidence(required))
        if not is_waiting or self.rejection_cause or self.navigator_count >= _CONFIRMATION_TIMEOUT_NAVIGATORS:
            self.required = required

    def _lacks_evidence(self, required: RequiredEvidence) -> bool:
        return self.image is None and (required.image or (required.confirmation and not self.is_acquired))
