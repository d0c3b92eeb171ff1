"""The daemon's ZeroMQ interface, start-up and shutdown."""

import re
import signal
import sys
from dataclasses import replace
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest
import zmq

from fetaltrack.proto import Control, Sender, Status, send_control
from fetaltrack.proto.limits import MAX_MESSAGE_BYTES
from fetaltrack.proto.wire import convert_to_dict, encode_message
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tracker import Tracker


@pytest.fixture
def raw_publisher():
    with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        yield socket


def test_live_poses_equal_offline_poses(shared_daemon, tracker, frames):
    for volume, _ in frames:
        volume = replace(volume, tr_s=600.0)
        live, _ = shared_daemon.track_volume(volume)
        offline = tracker.step(volume)
        live_fields = {"timing_ms": {}, "latency_ms": None, "deadline_s": None, "requested_index": None}
        assert convert_to_dict(replace(live, **live_fields)) == convert_to_dict(replace(offline, timing_ms={}))
        assert live.timing_ms["total"] > live.timing_ms["network"] > 0


def test_each_invalid_message_gets_an_error_and_the_next_volume_is_tracked(shared_daemon, raw_publisher, sample):
    volume = replace(sample[0], series="Doe^Jane")
    raw_publisher.connect(shared_daemon.addresses["volumes"])
    raw_publisher.recv()
    invalid_messages = [
        ([b""], "msgpack"),
        ([b"\x01"], "map"),
        ([b"topic", encode_message(volume)], "multipart"),
        ([bytes(MAX_MESSAGE_BYTES + 1)], "message size"),
        ([encode_message(replace(volume, gestational_weeks=3))], "gestational_weeks"),
    ]
    for index, (message_frames, expected_text) in enumerate(invalid_messages):
        raw_publisher.send_multipart(message_frames)
        assert expected_text in shared_daemon.receive_reply().reason
        raw_publisher.send(encode_message(replace(volume, index=index)))
        assert shared_daemon.receive_reply().status == "tracking"
    assert "Doe" not in "".join(shared_daemon.log)


def test_a_backlog_is_skipped_and_counted(start_daemon_thread, loaded_tracker, body, sample):
    all_sent = Event()

    def infer_after_all_are_sent(image):
        all_sent.wait(60)
        return loaded_tracker.engine.infer(image)

    engine = SimpleNamespace(name="blocking", infer=infer_after_all_are_sent)
    tracker = Tracker(loaded_tracker.networks._replace(keypoints=engine), loaded_tracker.manifest, body)
    with start_daemon_thread(tracker) as daemon:
        with Sender(daemon.addresses["volumes"]) as sender:  # closing it flushes its queue
            for index in range(30):
                sender.send(replace(sample[0], index=index))
        all_sent.set()
        poses = [daemon.receive_reply()]
        while poses[-1].index != 29:
            poses.append(daemon.receive_reply())
        status = send_control(Control("status"), daemon.addresses["control"], 60)
    assert len(poses) < 30
    assert sum(1 + pose.skipped for pose in poses) == 30
    assert (status.received, status.tracked, status.skipped) == (30, len(poses), 30 - len(poses))


def test_an_idle_daemon_publishes_status_and_connect_subscribes_to_a_publisher(raw_publisher, sample, tracker):
    raw_publisher.bind(ANY_PORT)
    with LocalDaemon("--connect", "--volumes", raw_publisher.last_endpoint.decode()) as daemon:
        idle_fields = {"plan": "30 axial slices of 3 mm on the head", "slices": "none", "following": False}
        idle_fields["model_fingerprint"] = tracker.networks.fingerprint
        assert daemon.subscriber.receive(60) == Status(daemon.engine, 0, 0, 0, 0, None, **idle_fields)
        raw_publisher.recv()
        raw_publisher.send(encode_message(sample[0]))
        assert daemon.receive_reply().status == "tracking"
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(60) == 0


def test_a_port_in_use_gives_a_one_line_error(shared_daemon, run_serve_in_process):
    address = shared_daemon.addresses["volumes"]
    result = run_serve_in_process("--volumes", address, "--poses", ANY_PORT, status=1)
    assert result.stderr.splitlines()[-1] == f"error: cannot open {address}: Address already in use"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_daemon_loads_neither_torch_nor_telemetry_and_writes_nothing_to_home(tmp_path, monkeypatch, sample):
    monkeypatch.delenv("CI", raising=False)  # OpenVINO disables its telemetry if CI is set
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")  # logs every import
    with LocalDaemon() as daemon:
        daemon.track_volume(sample[0])
        assert "libtorch" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()
    log = "".join(daemon.log)
    assert re.search(r"\| +openvino\n", log)
    assert "openvino_telemetry.main" not in log
    assert not list(tmp_path.iterdir())
