"""The output of the head stage."""

from dataclasses import dataclass

import numpy as np

from ...proto import HeadMotion, Part
from ...proto.causes import Cause


@dataclass(frozen=True, eq=False)
class HeadResult:
    """A head pose, or the cause for which there is none. An invalid head has no motion, keypoints or scale."""

    part: Part
    motion: HeadMotion | None = None
    keypoints_mm: np.ndarray | None = None
    """(3, 3): the eyes and the brain centre in LPS. None for a phantom."""
    head_scale: float = 1.0
    """The head's linear size relative to that at 30 weeks."""
    old_from_new: np.ndarray | None = None
    """Set if this volume became the reference: the 4x4 map from the redefined head frame into the previous one."""
    out_of_view_brain_mm: np.ndarray | None = None
    """For a head that is partly out of view: the approximate brain centre in LPS, to move the navigator to."""
    heads_mm: np.ndarray | None = None
    """(N, 3): the last brain positions in LPS, the tracked one first. None until two heads have been detected."""

    @classmethod
    def from_cause(cls, cause: Cause) -> HeadResult:
        """Return an invalid head with the code `cause`."""
        return cls(Part().invalidate(cause, "head"))

    @property
    def is_valid(self) -> bool:
        """Whether a sequence may act on this pose."""
        return self.part.valid

    @property
    def cause(self) -> Cause | None:
        """Why the head is invalid, or None if it is valid."""
        return self.part.cause

    @property
    def has_twins(self) -> bool:
        """Whether a second head has been detected in this series."""
        return self.heads_mm is not None

    @property
    def lps_from_head(self) -> np.ndarray:
        """The 4x4 pose of a valid head."""
        assert self.part.lps_from_part is not None
        return self.part.lps_from_part

    @property
    def brain_mm(self) -> np.ndarray:
        """The brain centre of a valid head in LPS."""
        return self.lps_from_head[:3, 3]
