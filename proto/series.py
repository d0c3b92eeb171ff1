"""The ordering rules for volumes, which also define where one series ends and the next begins."""

from collections import deque
from typing import NamedTuple

from .errors import VolumeOrderError
from .pose import Pose
from .volume import Volume

# Senders number their volumes from 0 or from 1.
MAX_FIRST_INDEX = 1
# The number of superseded runs whose late volumes are still recognized.
_MAX_SUPERSEDED_RUNS = 16


class _Run(NamedTuple):
    """Identifies the volumes of one series from one sender."""

    series: str
    sender_id: str | None


class SeriesSequencer:
    """Classifies each volume as the next of its series, the first of a new series, or one to drop.

    It reads no clock. The caller reports an idle period with `mark_paused`.
    """

    def __init__(self) -> None:
        self._current_run: _Run | None = None
        self._first_index = 0
        self._last_index = 0
        self._superseded_runs: deque[_Run] = deque(maxlen=_MAX_SUPERSEDED_RUNS)
        self._is_paused = False

    @property
    def has_series(self) -> bool:
        """True after the first volume has been accepted."""
        return self._current_run is not None

    def mark_paused(self) -> None:
        """Record that the input has been idle for so long that the next volume cannot be a delayed one."""
        self._is_paused = True
        self._superseded_runs.clear()

    def accept_volume(self, volume: Volume) -> bool:
        """Record `volume` as the latest, and return True if it starts a new series.

        Raise `VolumeOrderError` if it is a duplicate, is out of order, or belongs to a superseded run.
        """
        run = _Run(volume.series, volume.sender_id)
        if run in self._superseded_runs and volume.index > 0:
            raise VolumeOrderError(
                f"volume {volume.index} was dropped: its series or sender_id was superseded;"
                " restart at index 0, or stop the other sender"
            )
        current_run = self._current_run
        starts_series = current_run is None or run.series != current_run.series or self._is_restart(run, volume.index)
        if starts_series:
            if run in self._superseded_runs:
                self._superseded_runs.remove(run)
            if current_run and current_run != run and not self._is_paused:
                self._superseded_runs.append(current_run)
            self._first_index = volume.index
        self._current_run = run
        self._last_index = volume.index
        self._is_paused = False
        return starts_series

    def _is_restart(self, run: _Run, index: int) -> bool:
        """Return True if `index` restarts the current series name, and False if it advances. Otherwise raise."""
        if index > self._last_index:
            return False
        is_first_index = index <= min(self._first_index, MAX_FIRST_INDEX)
        if is_first_index or run != self._current_run or self._is_paused:
            return True
        raise VolumeOrderError(
            f"volume {index} was dropped: it is a duplicate or out of order, after volume {self._last_index}"
        )


def is_same_series(pose: Pose, previous_pose: Pose) -> bool:
    """Return True if `pose` continues the series of `previous_pose`, so that both describe the same fetus."""
    return pose.series == previous_pose.series and pose.index > previous_pose.index and not pose.starts_series
