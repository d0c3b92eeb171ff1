"""The tracker's state for one series. A reset replaces the whole object."""

import numpy as np

from ..proto import Volume
from ..proto.errors import NoHeadNearbyError
from .body.model import BodyModel
from .body_tracker import BodyTracker
from .head.config import HEAD_CONFIG
from .head.phantom import PhantomTracker
from .head.regressor import HeadPoseRegressor
from .head.result import HeadResult
from .head.tracker import HeadTracker
from .manifest import Manifest
from .motion_monitor import MotionMonitor


class SeriesState:
    """The first volume, the motion summary, and the head, phantom and body trackers of one series."""

    def __init__(self, regressor: HeadPoseRegressor, manifest: Manifest, body: BodyModel) -> None:
        self.head_tracker = HeadTracker(regressor, manifest)
        self.phantom_tracker = PhantomTracker()
        self.body_tracker = BodyTracker(body, manifest)
        self.first_volume: Volume | None = None
        """The first volume of the tracked fetus. Selecting a twin clears it."""
        self.motion_monitor = MotionMonitor()
        self._known_heads_mm: np.ndarray | None = np.empty((0, 3))
        """(N, 3): the last LPS position of each detected brain, or None if two heads were detected but not located."""

    def start_fetus(self, volume: Volume) -> None:
        """Record `volume` as the tracked fetus's first, and initialize the body shape for its gestational age."""
        self.first_volume = volume
        self.motion_monitor = MotionMonitor()
        self.body_tracker.reset_shape(volume.gestational_weeks)

    def record_head(self, volume: Volume, head: HeadResult) -> None:
        """Update the motion summary and the known head positions with `head`, which was measured in `volume`."""
        self.motion_monitor.update_summary(volume, head)
        if head.heads_mm is not None:
            self._known_heads_mm = head.heads_mm
        elif head.is_valid:
            self._known_heads_mm = head.brain_mm[None]
        elif head.cause == "two_heads":
            self._known_heads_mm = None

    def check_twin_position(self, near_mm: np.ndarray) -> None:
        """Raise `NoHeadNearbyError` unless the (3,) LPS position `near_mm` can select a detected head."""
        heads_mm, max_distance_mm = self._known_heads_mm, HEAD_CONFIG.max_twin_step_mm
        if heads_mm is None or np.any(np.linalg.norm(heads_mm - near_mm, axis=1) < max_distance_mm):
            return
        positions = " or ".join("{:.0f} {:.0f} {:.0f}".format(*head_mm) for head_mm in heads_mm)
        remedy = f"use --near {positions}" if positions else "no head has been detected in this series yet"
        raise NoHeadNearbyError(f"near_mm is not within {max_distance_mm:g} mm of a known head; {remedy}")

    def select_twin(self, near_mm: np.ndarray) -> None:
        """Track the fetus whose brain is nearest to the LPS position `near_mm` from the next volume on."""
        self.head_tracker.select_twin(near_mm)
        self.body_tracker.select_twin(near_mm)
        self.first_volume = None

    def request_new_reference(self) -> None:
        """Make the next volume that passes validation the reference volume."""
        self.head_tracker.request_new_reference()
        self.phantom_tracker.request_new_reference()

    def compute_time_s(self, volume: Volume) -> float | None:
        """Return the seconds from the first volume to `volume`, from `acquired_s` or else the TR, or None."""
        first = self.first_volume or volume
        if first.acquired_s is not None and volume.acquired_s is not None:
            return volume.acquired_s - first.acquired_s
        return volume.tr_s and volume.tr_s * (volume.index - first.index)
