"""The daemon's handling of slice requests, acknowledgements and lost replies, which arrive in client threads."""

import logging
from collections.abc import Callable
from dataclasses import replace
from threading import Lock

from ...proto import Control
from ...proto.control import RecordedCommand
from ...proto.stack import NextSlice
from ..slices.exam import RECENT_SLICE_COUNT
from ..slices.planner import Planner
from .prescription_store import PrescriptionStore, StoredPrescription

log = logging.getLogger(__name__)


class SliceDispatcher:
    """Issues one slice for each navigator to any number of clients. Its `handle_*` methods are thread-safe."""

    def __init__(
        self, planner: Planner, store: PrescriptionStore, lock: Lock, record_control: Callable[[Control], None]
    ) -> None:
        """Change `planner` and `store` only while holding `lock`, and pass each change to `record_control`."""
        self._planner = planner
        self._store = store
        self._lock = lock
        self._record_control = record_control
        self._reply_counts: dict[int, int] = {}
        """By the identifier of a recent slice: the number of replies that contained it and are not known to be lost."""

    def handle_request(self, stored: StoredPrescription, will_acknowledge: bool = False) -> NextSlice:
        """Return the slice for the prescription `stored`, or the state "wait" if that is no longer the latest one.

        If `will_acknowledge`, the slices of this series count as acquired only after a confirmation.
        """
        with self._lock:
            latest, exam = self._store.latest, self._planner.exam
            if latest is None or latest.pose is not stored.pose:
                return NextSlice()
            if will_acknowledge and exam.require_acknowledgements():
                self._record_control(Control("require_acknowledgements"))
            repeated_slice = exam.get_current_slice()
            next_slice = repeated_slice or exam.issue_next_slice()
            if next_slice.serial is not None:
                if repeated_slice is None:
                    self._record_control(Control("next_slice"))
                slice_id = stored.run.first_slice_id + next_slice.serial
                self._reply_counts[slice_id] = self._reply_counts.get(slice_id, 0) + 1
                if len(self._reply_counts) > RECENT_SLICE_COUNT:
                    del self._reply_counts[next(iter(self._reply_counts))]
            return next_slice

    def handle_confirmation(self, slice_id: int, is_acquired: bool) -> bool:
        """Record whether the slice `slice_id` `is_acquired`. Return False if it is not a recent slice of this run."""
        with self._lock:
            return self._confirm_slice(slice_id, is_acquired)

    def handle_lost_reply(self, slice_id: int) -> None:
        """Reject the slice `slice_id`, whose reply a client never read, unless another reply contained it."""
        with self._lock:
            if slice_id not in self._reply_counts:
                return
            self._reply_counts[slice_id] -= 1
            if self._reply_counts[slice_id] == 0 and self._confirm_slice(slice_id, is_acquired=False):
                log.warning("a client disconnected without reading its slice, which will be issued again")

    def refresh_progress(self) -> None:
        """Update the stored stack progress after a slice's verdict has changed. The caller holds the lock."""
        if (latest := self._store.latest) and latest.progress:
            self._store.set_latest(replace(latest, progress=self._planner.exam.get_progress()))

    def _confirm_slice(self, slice_id: int, is_acquired: bool) -> bool:
        run = self._store.run
        if run is None or not self._planner.exam.confirm_slice(slice_id - run.first_slice_id, is_acquired):
            return False
        command: RecordedCommand = "acknowledge_slice" if is_acquired else "reject_slice"
        self._record_control(Control(command, serial=slice_id - run.first_slice_id))
        self.refresh_progress()
        return True
