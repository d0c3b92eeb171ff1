"""The latest prescription, shared between the tracking thread and the threads that serve pull requests."""

from collections.abc import Callable
from dataclasses import dataclass, field
from secrets import randbits
from threading import Condition

import numpy as np

from ...proto import Plan, Pose
from ...proto.prescription import PrescriptionState
from ...proto.stack import StackProgress

# A slice identifier has the slice's serial in these low bits, and the random identifier of its run above them.
_SERIAL_BITS = 32


@dataclass(eq=False)
class SeriesRun:
    """One run of a series with one fetus. A later run can have the same name and the same indices."""

    name: str
    first_index: int
    """The index of the first volume that the daemon received."""
    has_index_mismatch: bool = False
    """True if a client requested volume 0 when volume 1 had just started the run."""
    first_slice_id: int = field(default_factory=lambda: randbits(63 - _SERIAL_BITS) << _SERIAL_BITS)
    """The `slice_id` of serial 0. It is random, so that an acknowledgement cannot apply to another run."""


@dataclass(frozen=True, eq=False)
class StoredPrescription:
    """A prescription, with the context that a reply to a pull request needs."""

    pose: Pose
    """The pose of the latest tracked volume. A held `pose.prescription` was measured in an earlier volume."""
    run: SeriesRun
    plan: Plan
    stack_plan: Plan
    """The stack of `plan` that the prescription describes."""
    progress: StackProgress | None
    """Unlike `pose.stack`, it includes the rejections that arrived after the volume."""
    reference_index: int | None
    isocentre_lps_mm: np.ndarray | None
    arrived_at: float
    """Arrival time of the latest tracked volume, in seconds on the daemon's clock."""
    measured_at: float
    """Arrival time of the volume in which the prescription was measured."""
    deadline_s: float
    """Time after `measured_at` at which the prescription expires."""

    def get_state(self, now: float) -> PrescriptionState:
        """Return the state of the prescription at the time `now`, in seconds on the daemon's clock."""
        is_expired = self.pose.prescription.valid and now - self.measured_at > self.deadline_s
        return "expired" if is_expired else self.pose.prescription.state

    def is_recent(self, now: float) -> bool:
        """Return whether the latest volume arrived within the deadline before the clock time `now`."""
        return now - self.arrived_at <= self.deadline_s


class PrescriptionStore:
    """A thread-safe holder of the latest prescription."""

    def __init__(self) -> None:
        self._condition = Condition()
        self.latest: StoredPrescription | None = None
        self.run: SeriesRun | None = None
        """The series that the daemon is receiving. It is known before its first prescription."""
        self.requested_index: int | None = None
        """The index in the last pull request that named one."""

    def set_latest(self, stored: StoredPrescription | None) -> None:
        """Replace the prescription with `stored`, or clear it if `stored` is None, and wake all waiting threads."""
        with self._condition:
            self.latest = stored
            self._condition.notify_all()

    def get_latest(self, series: str) -> StoredPrescription | None:
        """Return the latest prescription if it belongs to `series`, and otherwise None."""
        latest = self.latest
        return latest if latest and latest.pose.series == series else None

    def wait_for_prescription(
        self, is_answer: Callable[[StoredPrescription], bool], timeout_s: float
    ) -> StoredPrescription | None:
        """Return the latest prescription as soon as `is_answer` is true for it, or None after `timeout_s` seconds."""
        with self._condition:
            return self._condition.wait_for(
                lambda: self.latest if self.latest and is_answer(self.latest) else None, timeout_s
            )
