"""Recording a daemon's run, and replaying the recording."""

import json
import resource
import sys
import time
from dataclasses import replace
from itertools import pairwise

import msgpack
import pytest

from fetaltrack.proto import Control, Error, Plan, Pose, Refused, Status, send_control
from fetaltrack.proto.wire import convert_to_dict, encode_message
from fetaltrack.tools.io.series import open_series
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tracker.service.recorder import Recorder

# This timeout only ends a test that would otherwise hang.
WAIT_TIMEOUT_S = 120


def wait_until(condition):
    deadline_s = time.monotonic() + WAIT_TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline_s, "the condition did not become true"
        time.sleep(0.02)


def test_recording_of_a_killed_daemon_replays_to_the_live_poses(frames, fetaltrack, tmp_path):
    live_poses = []
    with LocalDaemon("--record", str(tmp_path / "runs"), "--control", ANY_PORT) as daemon:
        for volume, _ in frames:
            if volume.index == 2:
                for control in Control("plan", Plan("sagittal", count=5)), Control("reference"):
                    send_control(control, daemon.addresses["control"], WAIT_TIMEOUT_S)
            pose, _ = daemon.track_volume(replace(volume, tr_s=300))
            live_poses.append(pose)
        (recording_path,) = (tmp_path / "runs").iterdir()
        wait_until(lambda: sum(isinstance(item, Pose) for item in open_series(recording_path)) == len(frames))
        daemon.process.kill()
    with recording_path.open("ab") as file:
        file.write(encode_message(frames[0][0])[:5000])  # A truncated last record.

    result = fetaltrack("replay", tmp_path / "runs", "--out", tmp_path / "poses.jsonl")

    lines = (tmp_path / "poses.jsonl").read_text().splitlines()
    replayed_poses = [json.loads(line) | {"timing_ms": {}} for line in lines]
    clock_fields = {"timing_ms": {}, "latency_ms": None, "deadline_s": None}
    assert replayed_poses == [convert_to_dict(replace(pose, **clock_fields)) for pose in live_poses]
    assert "0 differ in status" in result.stderr and "0.00 mm at most" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="requires prlimit")
def test_write_failure_is_reported_and_tracking_continues(sample, tmp_path):
    with LocalDaemon("--record", str(tmp_path)) as daemon:
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        daemon.sender.send(sample[0])
        # The recorder has its own thread, so its error may arrive before or after the pose.
        replies = {}
        while not (Pose in replies and Error in replies):
            reply = daemon.receive_reply()
            replies[type(reply)] = reply
        assert "recording stopped" in replies[Error].reason
        status = daemon.subscriber.receive(WAIT_TIMEOUT_S)
        assert isinstance(status, Status) and status.recording == "failed"
        pose, _ = daemon.track_volume(sample[0])
        assert pose.head.valid


def test_recorder_only_appends(sample, tmp_path):
    volume = sample[0]
    recorder = Recorder(tmp_path, {})
    snapshots = [b""]
    for _ in range(3):
        recorder.record_message(volume)
        wait_until(lambda: recorder.path.stat().st_size >= len(snapshots) * volume.data.nbytes)
        snapshots.append(recorder.path.read_bytes())
    recorder.close()
    assert all(later.startswith(earlier) for earlier, later in pairwise(snapshots))
    assert len(snapshots[-1]) < 3.01 * volume.data.nbytes


def test_newer_recording_format_is_rejected(tmp_path):
    (tmp_path / "a.ftrec").write_bytes(msgpack.packb({"type": "recording", "version": 2}))
    with pytest.raises(Refused, match="format 2"):
        open_series(tmp_path)
