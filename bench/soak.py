"""The soak test, which sends volumes back to back to detect growth of the daemon's latency or memory use."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np
import psutil

from ..proto import Volume
from ..tools.local_daemon import LocalDaemon
from ..tools.simulation.series import AcquisitionProtocol, SimulatedSeries
from .load_generator import generate_volumes

# The run is summarized in this many consecutive segments. The first one is the warm-up.
SEGMENT_COUNT = 10
_PROTOCOLS = (
    AcquisitionProtocol(),
    AcquisitionProtocol((64, 64, 40), (6.0, 6.0, 6.0)),
    AcquisitionProtocol((128, 128, 56), (3.0, 3.0, 4.5)),
)
# Each fetus has this many simulated volumes, which are repeated to fill a series of `_SERIES_LENGTH` volumes.
_VOLUMES_PER_FETUS = 8
_SERIES_LENGTH = 40


def generate_soak_volumes(fetus_count: int) -> Iterator[Volume]:
    """Yield an endless sequence of series that cycle through `fetus_count` simulated fetuses and three protocols.

    The fetuses differ in crop size, so the engine must handle many input shapes.
    """
    volumes_by_fetus = [
        [volume for volume, _ in SimulatedSeries(_VOLUMES_PER_FETUS, seed, protocol=protocol)]
        for seed, protocol in zip(range(fetus_count), cycle(_PROTOCOLS))
    ]
    for source_volumes in cycle(volumes_by_fetus):
        for volume in generate_volumes(source_volumes, _SERIES_LENGTH, _SERIES_LENGTH, AcquisitionProtocol.tr_s):
            yield replace(volume, patient_position="HFS")


def measure_soak(daemon: LocalDaemon, volumes: Iterable[Volume]) -> list[dict[str, float]]:
    """Track `volumes` with `daemon`, and return the latency percentiles and peak resident memory of each segment."""
    process = psutil.Process(daemon.process.pid)
    samples = []
    for volume in volumes:
        _, latency_ms = daemon.track_volume(volume)
        samples.append((latency_ms, process.memory_info().rss / 2**20))
    return [
        {"p50_ms": np.median(latencies_ms), "p99_ms": np.percentile(latencies_ms, 99), "memory_mb": memory_mb.max()}
        for latencies_ms, memory_mb in np.array_split(np.transpose(samples), SEGMENT_COUNT, axis=1)
    ]
