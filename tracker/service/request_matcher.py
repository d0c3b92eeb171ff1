"""The rules by which a stored prescription answers the pull requests of one connection.

A request names a series and an index, but a sequence can repeat both in its next run, or leave the name empty. Its
request also usually arrives before its navigator does, while the previous run's last prescription is still stored.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...proto import Pose
from ...proto.causes import Cause
from ...proto.pull import LATEST_INDEX
from ...proto.series import MAX_FIRST_INDEX
from .prescription_store import PrescriptionStore, SeriesRun, StoredPrescription


class PullRequest(NamedTuple):
    """The fields of a request that select a prescription."""

    series: str
    """It is empty for the current series."""
    volume_index: int
    is_slice_request: bool


class RequestMatcher:
    """Matches the requests of one connection. Call `start_request`, then `is_answer` repeatedly, then `end_request`."""

    def __init__(self, store: PrescriptionStore, clock: Callable[[], float]) -> None:
        """Match against the prescriptions in `store`, whose times are in seconds on `clock`."""
        self._store = store
        self._clock = clock
        self._request = PullRequest("", LATEST_INDEX, False)
        self._pose_at_start: Pose | None = None
        """The pose that was stored when the request arrived."""
        self._previous_run_pose: Pose | None = None
        """A pose that was already stored when this client started a new run."""
        self._last_answer: tuple[SeriesRun, int] | None = None
        """The run and the requested index of the last indexed request that was answered."""
        self._last_index = 0
        self._counts_from_zero = False

    def start_request(self, request: PullRequest) -> None:
        """Make `request` the one that the other methods refer to."""
        self._request = request
        self._pose_at_start = latest.pose if (latest := self._store.latest) else None
        index = request.volume_index
        if index != LATEST_INDEX:
            if index == 0 or index < self._last_index:  # the client starts a run
                self._counts_from_zero = index == 0
                self._last_answer = None
            self._last_index = self._store.requested_index = index

    def is_answer(self, stored: StoredPrescription) -> bool:
        """Return whether `stored` is the prescription that the request waits for."""
        index, pose = self._request.volume_index, stored.pose
        if not self._is_requested_series(stored.run):
            return False
        if index == LATEST_INDEX:
            return True
        if pose.index < index or pose is self._previous_run_pose:
            return False
        is_first_request = index <= MAX_FIRST_INDEX and not self._is_continuing(stored.run)
        if is_first_request and pose is self._pose_at_start and not stored.is_recent(self._clock()):
            return False
        if pose.index == index or (index == 0 and pose.index == stored.run.first_index == 1):
            return True  # `end_request` refuses the second case
        # The requested volume was skipped or superseded. A slice belongs to one navigator, so it gets no substitute.
        return not self._request.is_slice_request and (not is_first_request or pose.starts_series)

    def end_request(self, answer: StoredPrescription | None) -> Cause | None:
        """Record the `answer`, which is None after a timeout, and return the cause for which it must be withheld."""
        index = self._request.volume_index
        if answer is None:
            run, pose = self._store.run, self._pose_at_start
            if run is None or not self._is_requested_series(run):
                return "unknown_series"
            if pose and 0 <= index <= min(MAX_FIRST_INDEX, pose.index):
                self._previous_run_pose = pose
            return None
        if index == LATEST_INDEX:
            return None
        run = answer.run
        self._last_answer = run, index
        if index == 0 and run.first_index == 1:  # the mark on the run also covers a client that reconnects
            run.has_index_mismatch = True
        return "index_mismatch" if run.has_index_mismatch or (self._counts_from_zero and run.first_index == 1) else None

    def _is_requested_series(self, run: SeriesRun) -> bool:
        """Return whether `run` has the requested name or, for an empty name, that of this client's earlier answers."""
        series, index, _ = self._request
        if not series and index > MAX_FIRST_INDEX and self._last_answer:
            return run.name == self._last_answer[0].name
        return series in ("", run.name)

    def _is_continuing(self, run: SeriesRun) -> bool:
        """Return whether this client has had an answer from `run` for a lower index than it requests now."""
        last_run, last_index = self._last_answer or (None, 0)
        return last_run is run and last_index < self._request.volume_index
