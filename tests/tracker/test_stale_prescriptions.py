"""The rules for deadlines, volume order and the reference, tested through real sockets."""

import signal
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import zmq

from fetaltrack.proto import Control, Error, Sender, send_control
from fetaltrack.proto.pull import STATES, pull
from fetaltrack.proto.wire import decode_volume, encode_message
from fetaltrack.tools.io.plans import read_plan
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tracker.service.settings import DaemonSettings
from fetaltrack.tracker.service.sockets import DaemonSockets


@pytest.fixture
def volume(long_tr_volume):
    return long_tr_volume


@pytest.fixture
def pull_state(connect_to_pull_port, volume):
    """Return a function that pulls the state of a daemon's latest prescription for the series of `volume`."""

    def pull_from(daemon):
        with connect_to_pull_port(daemon) as connection:
            return STATES[pull(connection, volume.series)["state"]]

    return pull_from


@contextmanager
def suspend_process(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_without_a_tr_the_deadline_is_the_interval_between_volumes(
    start_daemon_thread, clock, open_raw_sender, pull_state, volume
):
    with start_daemon_thread(clock=clock) as daemon, open_raw_sender(daemon.addresses["volumes"]) as send_volume:
        for index in range(3):
            clock.now = 2.0 * index
            send_volume(replace(volume, index=index, tr_s=None, sent_s=clock.now))
            daemon.receive_reply()
        assert send_control(Control("status"), daemon.addresses["control"], 60).deadline_s == 2
        assert pull_state(daemon) == "fresh"
        clock.now += 2.1
        assert pull_state(daemon) == "expired"


def test_a_timestamped_volume_sent_to_a_suspended_daemon_is_late(shared_daemon, volume):
    for index in range(2):  # these give the daemon the sender's clock offset
        shared_daemon.track_volume(replace(volume, index=index))
    with suspend_process(shared_daemon):
        shared_daemon.sender.send(replace(volume, index=2, tr_s=0.5))
        time.sleep(1)  # a slow machine only lengthens the suspension
    assert shared_daemon.receive_reply().prescription.state == "late"
    assert shared_daemon.track_volume(replace(volume, index=3))[0].prescription.state == "fresh"


def test_a_volume_without_a_timestamp_that_arrives_after_a_stall_is_late(
    start_daemon_thread, clock, open_raw_sender, volume
):
    with start_daemon_thread(clock=clock) as daemon, open_raw_sender(daemon.addresses["volumes"]) as send_volume:
        send_volume(replace(volume, tr_s=1))
        assert daemon.receive_reply().prescription.state == "fresh"
        clock.now = 2.0
        for _ in range(2):  # the loop finds the volume queue empty between these two commands
            send_control(Control("status"), daemon.addresses["control"], 60)
        send_volume(replace(volume, index=1, tr_s=1))
        assert daemon.receive_reply().prescription.state == "late"
        send_volume(replace(volume, index=2))
        assert daemon.receive_reply().prescription.state == "fresh"


def test_duplicate_and_out_of_order_volumes_are_dropped_without_changing_the_reference(shared_daemon, volume):
    replies = []
    for index in 0, 1, 3, 3, 2, 4:
        shared_daemon.sender.send(replace(volume, index=index))
        replies.append(shared_daemon.receive_reply())
    assert [reply.index for reply in replies if isinstance(reply, Error)] == [3, 2]
    assert replies[-1].head_motion.reference_index == 0


def test_a_restart_among_skipped_volumes_starts_a_new_series(shared_daemon, volume):
    shared_daemon.track_volume(volume)
    with suspend_process(shared_daemon):
        for index in 1, 0, 1, 2:
            shared_daemon.sender.send(replace(volume, index=index))
    poses = [shared_daemon.receive_reply()]
    while poses[-1].index != 2:
        poses.append(shared_daemon.receive_reply())
    assert sum(pose.starts_series for pose in poses) == 1


def test_a_second_sender_supersedes_the_first_which_gets_errors(shared_daemon, volume):
    replies = []
    with Sender(shared_daemon.addresses["volumes"]) as second_sender:
        for index in range(3):
            for sender in shared_daemon.sender, second_sender:
                sender.send(replace(volume, index=index))
                replies.append(shared_daemon.receive_reply())
    assert ["series or sender" in getattr(reply, "reason", "") for reply in replies[2:]] == [True, False] * 2
    assert replies[-1].head_motion.registered


def test_a_reset_waits_for_volumes_that_it_may_have_overtaken(
    start_daemon_thread, clock, pull_state, volume, wait_until
):
    with start_daemon_thread(clock=clock) as daemon, zmq.Context() as context, context.socket(zmq.REQ) as control:
        control.linger = 0
        control.connect(daemon.addresses["control"])
        daemon.track_volume(volume)
        control.send(encode_message(Control("reset")))
        for index in 1, 2:  # no time passes on the daemon's clock, so both arrive within the command delay
            pose, _ = daemon.track_volume(replace(volume, index=index))
            assert pose.head_motion.reference_index == 0

        def advance_clock_and_poll():
            clock.now += 0.02
            return control.poll(0)

        wait_until(advance_clock_and_poll)
        assert pull_state(daemon) == "none"


def test_volumes_queued_for_a_previous_daemon_are_discarded(volume):
    volume = replace(volume, data=volume.data[:8, :8, :8])
    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.linger, publisher.rcvtimeo = 0, 60_000
        with publisher.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED) as events:
            events.rcvtimeo = 60_000
            with closing(DaemonSockets(DaemonSettings(volumes=ANY_PORT, poses=ANY_PORT))) as first_sockets:
                address = first_sockets.addresses["volumes"]
                first_sockets.subscribe_to_volumes()
                publisher.connect(address)
                while not publisher.poll(0):
                    first_sockets.wait_for_message(0.01)
                publisher.recv()  # the subscription
                events.recv_multipart()  # connected
            events.recv_multipart()  # disconnected
            publisher.send(encode_message(replace(volume, index=1)))

            with closing(DaemonSockets(DaemonSettings(volumes=address, poses=ANY_PORT))) as second_sockets:
                events.recv_multipart()  # reconnected, so the queued volume is being delivered
                second_sockets.subscribe_to_volumes()
                while not second_sockets.volumes.poll(50):
                    publisher.send(encode_message(replace(volume, index=2)))
                assert decode_volume(second_sockets.volumes.recv()).index == 2


def test_a_restarted_daemon_does_not_apply_the_stack_of_its_plan(
    start_daemon_thread, tracker, volume, tmp_path, wait_until
):
    plan_path = tmp_path / "plan.toml"
    plan_path.write_text(f'orientation = "follow"\nseries = "{volume.series}"\nlps_from_stack = {np.eye(4).tolist()}')
    with LocalDaemon("--plan", str(plan_path)) as first_daemon:
        assert first_daemon.track_volume(volume)[0].prescription.valid
        first_daemon.process.kill()
        wait_until(lambda: not first_daemon.sender.is_connected())
        assert not first_daemon.sender.send(replace(volume, index=1))

        tracker.plan = read_plan(plan_path)
        with start_daemon_thread(volumes=first_daemon.addresses["volumes"]) as second_daemon:
            wait_until(first_daemon.sender.is_connected)
            first_daemon.sender.send(replace(volume, index=3))
            pose = second_daemon.receive_reply()
    assert (pose.index, pose.skipped, pose.head.valid) == (3, 0, True)
    assert (pose.prescription.lps, pose.prescription.cause) == (None, "stack_missed")
