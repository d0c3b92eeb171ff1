"""Arrival times of volumes, prescription deadlines and idle timeouts. Times are seconds on the monotonic clock."""

import time
from collections import deque
from collections.abc import Callable
from statistics import median
from threading import Event, Thread
from typing import NamedTuple

from ...proto import Volume

# Time that volumes delayed by a stall or backlog may still need to travel from the sender to the local queue.
_STALL_RECOVERY_S = 0.25
# A volume can initialize the clock offset only if it is read within this time after the queue was last empty.
_MAX_CALIBRATION_DELAY_S = 0.05
# Largest assumed drift between the sender's clock and the local clock, in seconds per second.
_MAX_CLOCK_DRIFT = 1e-4
# Interval between heartbeats, and the time without a heartbeat that counts as a stall of the process.
_HEARTBEAT_INTERVAL_S = 0.05
_STALL_THRESHOLD_S = 0.3
# Without a TR, the volume interval is the median of this many intervals, clamped to this range.
_MEASURED_INTERVAL_COUNT = 5
_MIN_MEASURED_INTERVAL_S = 1.0
_MAX_MEASURED_INTERVAL_S = 10.0
# Idle times after which a series has paused and ended. Each is extended to at least `_MIN_IDLE_INTERVALS` intervals.
_PAUSE_TIMEOUT_S = 10.0
_SERIES_TIMEOUT_S = 120.0
_MIN_IDLE_INTERVALS = 3


class _SenderStamp(NamedTuple):
    """The fields of a volume that show whether its sender has restarted."""

    sender_id: str | None
    series: str
    volume_index: int
    sent_s: float | None


class ArrivalTimeEstimator:
    """Estimates when each volume arrived, which can be long before the daemon reads it.

    The estimate is conservative: if the time is uncertain, the earliest possible one is used.
    """

    def __init__(self, now: float) -> None:
        self.queue_empty_at = now
        """The last time at which no volume was in the queue or delayed on its way to the queue."""
        self._recovered_at = now
        self._previous_stamp: _SenderStamp | None = None
        self._clock_offset_s: float | None = None
        """The minimum observed difference between the local receive time and `Volume.sent_s`."""
        self._clock_offset_updated_at = now

    def record_stall(self, ended_at: float) -> None:
        """Record a stall or backlog that ended at `ended_at`. An empty queue is ignored for a short time after it."""
        self._recovered_at = max(self._recovered_at, ended_at + _STALL_RECOVERY_S)

    def record_empty_queue(self, now: float) -> None:
        """Record that the volume queue is empty at the time `now`."""
        if now >= self._recovered_at:
            self.queue_empty_at = now

    def estimate_arrival_time(self, volume: Volume, now: float) -> float:
        """Return the arrival time of `volume`, which was read from the queue at the time `now`.

        The result is `volume.sent_s` plus the minimum observed clock offset. Without `sent_s` or an offset, it is the
        last time at which the queue was empty.
        """
        if not self._has_same_clock(volume):
            self._clock_offset_s = None
        self._previous_stamp = _SenderStamp(volume.sender_id, volume.series, volume.index, volume.sent_s)
        may_be_delayed = now - self.queue_empty_at > _MAX_CALIBRATION_DELAY_S
        if volume.sent_s is None or (self._clock_offset_s is None and may_be_delayed):
            return self.queue_empty_at
        offset_s = now - volume.sent_s
        if self._clock_offset_s is not None:
            max_drift_s = _MAX_CLOCK_DRIFT * (now - self._clock_offset_updated_at)
            offset_s = min(self._clock_offset_s + max_drift_s, offset_s)
        self._clock_offset_s = offset_s
        self._clock_offset_updated_at = now
        return volume.sent_s + offset_s

    def _has_same_clock(self, volume: Volume) -> bool:
        """Return whether `volume.sent_s` is on the same clock as that of the previous volume."""
        previous = self._previous_stamp
        if previous is None or volume.sender_id != previous.sender_id:
            return False
        if volume.sent_s is not None and previous.sent_s is not None and volume.sent_s < previous.sent_s:
            return False
        # Without an identifier, a new run can come from a new process, whose clock has another origin.
        return volume.sender_id is not None or (
            volume.series == previous.series and volume.index > previous.volume_index
        )


class StallDetector:
    """Detects that the process was suspended, using a heartbeat thread that runs until the event `stop` is set.

    The heartbeat continues while the main thread is busy, so a long computation does not count as a stall.
    """

    def __init__(self, stop: Event, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last_heartbeat_at = clock()
        self._last_stall_end = -float("inf")
        Thread(target=self._run_heartbeat, args=(stop,), daemon=True).start()

    def get_last_stall_end(self) -> float:
        """Return the time at which the last stall ended, or negative infinity if there has been none."""
        now = self._clock()
        return now if now - self._last_heartbeat_at > _STALL_THRESHOLD_S else self._last_stall_end

    def _run_heartbeat(self, stop: Event) -> None:
        while not stop.is_set():
            time.sleep(_HEARTBEAT_INTERVAL_S)
            now = self._clock()  # read once, so that a stall between two reads cannot be missed
            if now - self._last_heartbeat_at > _STALL_THRESHOLD_S:
                self._last_stall_end = now
            self._last_heartbeat_at = now


class SeriesTimer:
    """Derives the prescription deadline and the idle timeouts of one series from its volume interval."""

    def __init__(self, deadline_override_s: float | None) -> None:
        """Create a timer that uses `deadline_override_s` as the deadline, or the volume interval if that is None."""
        self._deadline_override_s = deadline_override_s
        self._tr_s: float | None = None
        self._last_arrival_time: float | None = None
        self._intervals_s: deque[float] = deque(maxlen=_MEASURED_INTERVAL_COUNT)

    @property
    def deadline_s(self) -> float:
        """The time after the arrival of a volume for which its prescription is valid."""
        return self._deadline_override_s or self._estimate_interval_s()

    def record_arrival(self, volume: Volume, arrived_at: float) -> None:
        """Record the TR of `volume` and its arrival time `arrived_at`."""
        if self._last_arrival_time is not None:
            self._intervals_s.append(arrived_at - self._last_arrival_time)
        self._last_arrival_time = arrived_at
        self._tr_s = volume.tr_s

    def has_paused(self, now: float) -> bool:
        """Return whether the idle time at `now` is long enough to treat a repeated index as a restarted series."""
        return self._is_idle_for(_PAUSE_TIMEOUT_S, now)

    def has_ended(self, now: float) -> bool:
        """Return whether the idle time at `now` is long enough to end the series."""
        return self._is_idle_for(_SERIES_TIMEOUT_S, now)

    def _estimate_interval_s(self) -> float:
        """Return the TR if the volumes state one, and otherwise the clamped median interval between arrivals."""
        if self._tr_s:
            return self._tr_s
        if not self._intervals_s:
            return _MAX_MEASURED_INTERVAL_S
        return min(max(median(self._intervals_s), _MIN_MEASURED_INTERVAL_S), _MAX_MEASURED_INTERVAL_S)

    def _is_idle_for(self, timeout_s: float, now: float) -> bool:
        if self._last_arrival_time is None:
            return False
        return now - self._last_arrival_time > max(timeout_s, _MIN_IDLE_INTERVALS * self._estimate_interval_s())
