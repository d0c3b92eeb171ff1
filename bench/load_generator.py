"""Open-loop load generation: volumes are sent at a fixed TR, regardless of how fast the daemon replies.

Each latency is measured from the volume's scheduled send time, so it includes any backlog.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from socket import socket
from uuid import uuid4

import numpy as np

from ..proto import Error, Pose, Refused, Sender, Subscriber, Volume
from ..proto.pull import pull_state
from .vsend_bridge import VsendSender

# Maximum time to wait for the pose of the last volume.
REPLY_TIMEOUT_S = 30.0
# The 99th percentile is reported only for at least this many samples.
_MIN_P99_SAMPLES = 100

type VolumeKey = tuple[str, int]
"""A volume's series and index."""


@dataclass
class Measurements:
    """The raw timings of one benchmark run."""

    tr_s: float
    send_times_s: dict[VolumeKey, float] = field(default_factory=dict)
    """The scheduled send time of each volume, on the `time.perf_counter` clock."""
    poses: list[Pose] = field(default_factory=list)
    pose_latencies_ms: list[float] = field(default_factory=list)
    """The latency of each entry of `poses`."""
    pull_latencies_ms: dict[VolumeKey, float] = field(default_factory=dict)
    """The latency of each pull request that returned before its timeout."""

    @property
    def is_last_pose_received(self) -> bool:
        """True if no volume has been sent, or if the pose of the last one has arrived."""
        last_pose_key = (self.poses[-1].series, self.poses[-1].index) if self.poses else None
        return last_pose_key == next(reversed(self.send_times_s), None)

    def summarize(self, include_pulls: bool) -> dict:
        """Return the timing fields of a report, with the pull latencies if `include_pulls` is true.

        A volume without a pull latency is assigned its pose latency. A skipped volume counts as a missed deadline.
        """
        pose_latencies_ms = np.array(self.pose_latencies_ms)
        pull_latencies_ms = np.array(
            [
                self.pull_latencies_ms.get((pose.series, pose.index), pose_latency_ms)
                for pose, pose_latency_ms in zip(self.poses, pose_latencies_ms, strict=True)
            ]
        )
        is_first_volume = np.array([pose.index == 0 for pose in self.poses])
        stages = dict.fromkeys(stage for pose in self.poses for stage in pose.timing_ms)
        skipped_count = len(self.send_times_s) - len(self.poses)
        late_count = int(np.sum(pose_latencies_ms > 1000 * self.tr_s))
        return {
            "volumes": len(self.send_times_s),
            **_compute_percentiles(pose_latencies_ms, ""),
            **(_compute_percentiles(pull_latencies_ms, "pull_") if include_pulls else {}),
            "first_volume_ms": np.median(pose_latencies_ms[is_first_volume]) if is_first_volume.any() else None,
            "deadline_misses": late_count + skipped_count,
            "skipped": skipped_count,
            "head_valid": sum(pose.head.valid for pose in self.poses),
            "inferences": sum("network" in pose.timing_ms for pose in self.poses),
            "stage_ms": {stage: np.median([pose.timing_ms.get(stage, 0) for pose in self.poses]) for stage in stages},
            "latencies_ms": self.pose_latencies_ms,
            "pulls_ms": pull_latencies_ms.tolist() if include_pulls else [],
        }


def generate_volumes(source_volumes: list[Volume], count: int, series_length: int, tr_s: float) -> Iterator[Volume]:
    """Yield `count` volumes with the TR `tr_s`, grouped into uniquely named series of `series_length` volumes.

    `source_volumes` are repeated alternately forwards and backwards, so that the motion remains continuous.
    """
    name_prefix = f"bench-{uuid4().hex[:8]}"
    forwards_and_backwards = source_volumes + source_volumes[-2:0:-1]
    for volume_number, volume in enumerate(islice(cycle(forwards_and_backwards), count)):
        series_number, index = divmod(volume_number, series_length)
        yield replace(volume, series=f"{name_prefix}-{series_number}", index=index, tr_s=tr_s)


def measure_latencies(
    sender: Sender | VsendSender,
    subscriber: Subscriber,
    pull_connection: socket | None,
    volumes: Iterable[Volume],
    tr_s: float,
) -> Measurements:
    """Send one of `volumes` through `sender` every `tr_s` seconds, and time the poses that `subscriber` receives.

    If `pull_connection` is given, also time a pull request for each volume. Return after the last volume's pose.
    """
    measurements = Measurements(tr_s)
    send_time_s = time.perf_counter() + tr_s
    for volume in volumes:
        with suppress(TimeoutError):
            while (remaining_s := send_time_s - time.perf_counter()) > 0:
                _receive_pose(subscriber, measurements, remaining_s)
        time.sleep(max(send_time_s - time.perf_counter(), 0))

        has_backlog = not measurements.is_last_pose_received
        measurements.send_times_s[volume.series, volume.index] = send_time_s
        sender.send(volume)
        # A pull blocks this thread. During a backlog, that would inflate the latency of the outstanding poses.
        if pull_connection and not has_backlog:
            timeout_ms = max(int(1000 * (send_time_s + tr_s - time.perf_counter())), 0)
            if pull_state(pull_connection, volume.series, volume.index, timeout_ms) != "timeout":
                measurements.pull_latencies_ms[volume.series, volume.index] = 1000 * (time.perf_counter() - send_time_s)
        send_time_s += tr_s

    while not measurements.is_last_pose_received:
        if time.perf_counter() > send_time_s + REPLY_TIMEOUT_S:
            raise TimeoutError(f"the daemon sent no pose for the last volume within {REPLY_TIMEOUT_S:g} s")
        _receive_pose(subscriber, measurements, REPLY_TIMEOUT_S)
    return measurements


def _receive_pose(subscriber: Subscriber, measurements: Measurements, timeout_s: float) -> None:
    """Receive one message within `timeout_s`, and add it to `measurements` if it is a pose of this run."""
    reply = subscriber.receive(timeout_s)
    if isinstance(reply, Error) and (reply.series, reply.index) in measurements.send_times_s:
        raise Refused(f"the daemon refused volume {reply.index}: {reply.reason}")
    if isinstance(reply, Pose) and (key := (reply.series, reply.index)) in measurements.send_times_s:
        measurements.pose_latencies_ms.append(1000 * (time.perf_counter() - measurements.send_times_s[key]))
        measurements.poses.append(reply)


def _compute_percentiles(latencies_ms: np.ndarray, key_prefix: str) -> dict[str, float | None]:
    has_p99 = len(latencies_ms) >= _MIN_P99_SAMPLES
    return {
        f"{key_prefix}p50_ms": float(np.median(latencies_ms)),
        f"{key_prefix}p99_ms": float(np.percentile(latencies_ms, 99)) if has_p99 else None,
        f"{key_prefix}max_ms": float(latencies_ms.max()),
    }
