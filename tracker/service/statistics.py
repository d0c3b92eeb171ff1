"""The counts, latencies and stack outcomes that the daemon reports in its status."""

from collections import Counter, deque

import numpy as np

from ...proto.pose import Latency
from ...proto.stack import StackOutcome

# The number of most recent volumes over which latency percentiles are computed.
_LATENCY_WINDOW_VOLUMES = 1000
# The number of most recent stack outcomes in a status message.
_MAX_STACK_OUTCOMES = 16


class LatencyWindow:
    """The latencies of the most recent volumes."""

    def __init__(self) -> None:
        self._latencies_ms: deque[float] = deque(maxlen=_LATENCY_WINDOW_VOLUMES)

    def record_latency(self, latency_s: float) -> None:
        """Add `latency_s`, in seconds."""
        self._latencies_ms.append(1000 * latency_s)

    def compute_percentiles(self) -> Latency | None:
        """Return the percentiles, or None before the first volume."""
        if not self._latencies_ms:
            return None
        return Latency(len(self._latencies_ms), *np.percentile(self._latencies_ms, [50, 95, 99, 100]).tolist())


class DaemonStatistics:
    """Totals since the daemon started. The counts are those of `Status`."""

    def __init__(self) -> None:
        self.received_count = 0
        self.tracked_count = 0
        self.skipped_count = 0
        self.refused_count = 0
        self.prescription_latency = LatencyWindow()
        self.pose_latency = LatencyWindow()
        self.stack_outcomes: deque[StackOutcome] = deque(maxlen=_MAX_STACK_OUTCOMES)
        self.outcome_counts = Counter[str]()

    def record_outcome(self, outcome: StackOutcome) -> None:
        """Add the `outcome` of a stack."""
        self.stack_outcomes.append(outcome)
        self.outcome_counts[outcome.outcome] += 1
