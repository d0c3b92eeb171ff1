"""Wall-clock time of each pipeline stage. The times are reported and never affect a result."""

from time import perf_counter


class StageTimer:
    """Accumulates the time spent in each named stage while one volume is processed."""

    def __init__(self) -> None:
        self._start_s = self._previous_s = perf_counter()
        self._stages_ms: dict[str, float] = {}

    def record_stage(self, stage: str) -> None:
        """Add the time since the previous call, or since construction, to the total of `stage`."""
        now_s = perf_counter()
        self._stages_ms[stage] = self._stages_ms.get(stage, 0.0) + 1000 * (now_s - self._previous_s)
        self._previous_s = now_s

    def get_timing_ms(self) -> dict[str, float]:
        """Return the milliseconds spent in each stage, and those since construction under the key "total"."""
        return self._stages_ms | {"total": 1000 * (perf_counter() - self._start_s)}
