"""The rule that gives each volume its time, from the declared TR and the scanner's time stamps."""

from dataclasses import replace

from ....proto import Volume

MAX_VOLUME_INTERVAL_S = 100.0
"""A TR of at least this many seconds in a sidecar, header or table is a unit error."""
# A step between two time stamps that exceeds the TR by less than this is rounding. Siemens stamps vary by 12.5 ms.
_TIME_STAMP_JITTER_S = 0.02
_SECONDS_PER_DAY = 86_400


class VolumeClock:
    """Converts the time stamps of the successive volumes of one run to seconds since its first volume.

    A volume takes at least one TR. A longer step between time stamps is a delay that the TR omits, and is used. A
    shorter one means that the stamps are not acquisition times, as when all equal the start of the series.
    """

    def __init__(self) -> None:
        self._previous_index: int | None = None
        self._previous_stamp_s: float | None = None
        self._time_s: float | None = 0.0

    def assign_time(self, volume: Volume) -> Volume:
        """Return `volume` with its time stamp in `acquired_s` replaced by its time, or by None if that is unknown."""
        stamp_s = volume.acquired_s
        if self._previous_index is not None and self._time_s is not None:
            declared_step_s = (volume.tr_s or 0) * (volume.index - self._previous_index)
            step_s = _select_step_s(declared_step_s, self._previous_stamp_s, stamp_s)
            self._time_s = round(self._time_s + step_s, 6) if step_s > 0 else None
        elif stamp_s is None:  # without stamps, the tracker multiplies the index by the TR
            self._time_s = None
        self._previous_index, self._previous_stamp_s = volume.index, stamp_s
        return replace(volume, acquired_s=self._time_s)


def _select_step_s(declared_step_s: float, previous_stamp_s: float | None, stamp_s: float | None) -> float:
    """Return the step between two times of day if it clearly exceeds `declared_step_s`, and otherwise the latter."""
    if previous_stamp_s is None or stamp_s is None:
        return declared_step_s
    measured_step_s = stamp_s - previous_stamp_s
    if measured_step_s < -_SECONDS_PER_DAY / 2:  # the series crosses midnight
        measured_step_s += _SECONDS_PER_DAY
    resolution_s = 1.0 if stamp_s % 1 == previous_stamp_s % 1 == 0 else _TIME_STAMP_JITTER_S
    return measured_step_s if measured_step_s >= declared_step_s + resolution_s else declared_step_s
