"""Recovery from peers that stall, start in any order or restart, and from an engine that raises an exception."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from fetaltrack.proto import Sender, Status, Subscriber
from fetaltrack.tools.evaluation.real_scans import downsample_volume
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tracker import Tracker


@pytest.fixture
def ipc_addresses(tmp_path_factory):
    """Addresses for volumes and poses that stay the same when a daemon restarts."""
    directory = tmp_path_factory.mktemp("ipc")
    return f"ipc://{directory}/v", f"ipc://{directory}/p"


def receive_reply(subscriber):
    """Return the next pose or error. The loop is bounded because a running daemon never stops sending status."""
    messages = (subscriber.receive(60) for _ in range(100))
    return next(message for message in messages if not isinstance(message, Status))


def test_clients_time_out_without_a_daemon(ipc_addresses):
    volumes, poses = ipc_addresses
    with pytest.raises(TimeoutError, match="no daemon"):
        Sender(volumes, timeout_s=0.1)
    with Subscriber(poses) as subscriber, pytest.raises(TimeoutError):
        subscriber.receive(0.1)


def test_clients_that_start_first_connect_and_reconnect_after_a_kill(
    ipc_addresses, start_daemon_thread, sample, wait_until
):
    volumes, poses = ipc_addresses
    with ThreadPoolExecutor() as pool, Subscriber(poses) as subscriber:
        sender_future = pool.submit(Sender, volumes, timeout_s=200)
        with LocalDaemon("--volumes", volumes, "--poses", poses) as first_daemon:
            subscriber.receive(60)  # poses are delivered only once the subscription is active
            sender_future.result().send(sample[0])
            assert receive_reply(subscriber).head.valid
            first_daemon.process.kill()
        with sender_future.result() as sender, start_daemon_thread(volumes=volumes, poses=poses):
            wait_until(sender.is_connected)
            wait_until(lambda: subscriber.receive(60).received == 0)  # a status of the second daemon
            sender.send(replace(sample[0], index=1))
            assert receive_reply(subscriber).head_motion.reference_index == 1


def test_sigterm_stops_the_daemon_despite_a_stalled_client(sample, connect_to_pull_port):
    with LocalDaemon("--pull", ANY_PORT) as daemon, connect_to_pull_port(daemon):
        daemon.sender.send(sample[0])
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0


def test_the_voxel_size_can_change_within_a_series(tracker, sample):
    first = tracker.step(sample[0])
    second = tracker.step(replace(downsample_volume(sample[0]), index=1))
    assert second.head.valid
    assert abs(second.head.lps_from_part - first.head.lps_from_part).max() < 1.5


def test_an_engine_exception_loses_only_one_volume(start_daemon_thread, loaded_tracker, body, sample):
    class FailingOnceEngine:
        name = "failing"
        has_failed = False

        def infer(self, image):
            if not self.has_failed:
                self.has_failed = True
                raise MemoryError
            return loaded_tracker.engine.infer(image)

    tracker = Tracker(loaded_tracker.networks._replace(keypoints=FailingOnceEngine()), loaded_tracker.manifest, body)
    with start_daemon_thread(tracker) as daemon:
        daemon.sender.send(sample[0])
        assert "MemoryError" in daemon.receive_reply().reason
        daemon.sender.send(sample[0])
        assert daemon.receive_reply().head.valid
