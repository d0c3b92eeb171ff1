"""Data association for twins: which of the detected heads belongs to the tracked fetus, called the target."""

from collections.abc import Sequence

import numpy as np

from ..frame import FrameContext
from ..image.image import Image
from .config import HEAD_CONFIG
from .multistart import is_same_head
from .regressor import HeadPoseRegressor, HeadPrediction


class TwinAssociation:
    """Stores the last brain position, in LPS mm, of the target and of every other head that has been detected."""

    def __init__(self, regressor: HeadPoseRegressor) -> None:
        self._regressor = regressor
        self._target_mm: np.ndarray | None = None
        self._others_mm: list[np.ndarray] = []
        self._last_target_frame: FrameContext | None = None

    @property
    def has_other_heads(self) -> bool:
        """Whether any head other than the target has been detected."""
        return bool(self._others_mm)

    @property
    def has_target(self) -> bool:
        """Whether a head has been tracked or selected."""
        return self._target_mm is not None

    @property
    def heads_mm(self) -> np.ndarray | None:
        """(N, 3): the brain positions with the target first, or None if no other head has been detected."""
        return np.array(self._list_positions_mm()) if self.has_other_heads else None

    def select_target(self, near_mm: np.ndarray) -> None:
        """Make the known head nearest to `near_mm` the target. If none is near, expect the target at `near_mm`."""
        positions_mm = sorted(self._list_positions_mm(), key=lambda position: float(np.linalg.norm(position - near_mm)))
        if not positions_mm or np.linalg.norm(positions_mm[0] - near_mm) >= HEAD_CONFIG.max_twin_step_mm:
            positions_mm = [near_mm, *positions_mm[: HEAD_CONFIG.max_other_head_count]]
        self._target_mm, *self._others_mm = positions_mm
        self._last_target_frame = None

    def update_target(self, brain_mm: np.ndarray, frame: FrameContext) -> None:
        """Record that the target's brain is at `brain_mm` in `frame`."""
        self._target_mm = brain_mm
        self._last_target_frame = frame

    def update_other_heads(self, heads: Sequence[HeadPrediction]) -> None:
        """Store the position of each of `heads`, replacing any stored position near it."""
        for head in heads:
            radius_mm = HEAD_CONFIG.max_twin_step_mm * head.head_scale
            distant = [position for position in self._others_mm if np.linalg.norm(position - head.brain_mm) > radius_mm]
            self._others_mm = [*distant, head.brain_mm][-HEAD_CONFIG.max_other_head_count :]

    def compute_target_distance_mm(self, head: HeadPrediction) -> float:
        """Return the distance from `head` to the target's last position."""
        return float(np.linalg.norm(head.brain_mm - self._target_mm))

    def is_target_candidate(self, head: HeadPrediction) -> bool:
        """Return whether `head` can be the target, which must have been set."""
        if self._last_target_frame is not None and not self.has_other_heads:
            return not self._was_separate_head(head, self._last_target_frame.normalized_image)
        distance_mm = self.compute_target_distance_mm(head)
        is_nearest = all(distance_mm < np.linalg.norm(position - head.brain_mm) for position in self._others_mm)
        return is_nearest and distance_mm < HEAD_CONFIG.max_twin_step_mm

    def _was_separate_head(self, head: HeadPrediction, earlier_image: Image) -> bool:
        """Return whether `head` was already present in `earlier_image`, apart from the target.

        Tracking runs no detection, so a twin can be in view for many volumes before it is first detected.
        """
        earlier = self._regressor.refine_pose(earlier_image, head, iterations=2)
        return (
            earlier.head_probability > HEAD_CONFIG.min_head_probability
            and is_same_head(earlier, head)
            and self.compute_target_distance_mm(earlier) > HEAD_CONFIG.max_twin_step_mm * head.head_scale
        )

    def _list_positions_mm(self) -> list[np.ndarray]:
        return self._others_mm if self._target_mm is None else [self._target_mm, *self._others_mm]
