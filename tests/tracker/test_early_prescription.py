"""A tracked head's prescription is stored before the body stage runs, and passes the same checks as the pose."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fetaltrack.proto import Control, Error, Plan, Pose
from fetaltrack.proto.transforms import make_affine
from fetaltrack.proto.wire import convert_to_dict
from fetaltrack.tools.io.recording import RecordingFile
from fetaltrack.tracker import Tracker
from fetaltrack.tracker.service.daemon import Daemon
from fetaltrack.tracker.service.prescription_store import PrescriptionStore
from fetaltrack.tracker.service.recorder import Recorder


class DaemonHarness:
    """A daemon that has its reference volume. It calls `on_inference` whenever the keypoint network starts."""

    def __init__(self, loaded_tracker, volume, directory):
        self.now_s, self.published_messages, self.store, self.volume = (
            0.0,
            [],
            PrescriptionStore(),
            replace(volume, tr_s=1.0),
        )
        self.on_inference = lambda: None
        instrumented_engine = SimpleNamespace(
            name="", infer=lambda image: (self.on_inference(), loaded_tracker.engine.infer(image))[1]
        )
        tracker = Tracker(
            loaded_tracker.networks._replace(keypoints=instrumented_engine),
            loaded_tracker.manifest,
            loaded_tracker.body,
        )
        self.recorder = Recorder(directory, {})
        self.daemon = Daemon(
            tracker, self.store, self.published_messages.append, self.recorder, None, lambda: self.now_s
        )
        self.send_volume(0)

    def send_volume(self, index):
        # The fetus moves, because inference is skipped for a static one.
        moved = make_affine(np.eye(3), np.full(3, 3.0 * index)) @ self.volume.lps_from_voxel
        self.daemon.handle_volume(replace(self.volume, index=index, lps_from_voxel=moved), self.now_s)
        self.daemon.step()
        return next(message for message in reversed(self.published_messages) if isinstance(message, Pose | Error))

    def get_stored_prescription(self):
        return self.store.get_latest(self.volume.series)


@pytest.fixture
def harness(loaded_tracker, sample, tmp_path):
    harness = DaemonHarness(loaded_tracker, sample[0], tmp_path)
    with closing(harness.recorder):
        yield harness


def test_prescription_is_stored_before_keypoint_inference(harness):
    stored_during_inference = []
    harness.on_inference = lambda: stored_during_inference.append(harness.get_stored_prescription().pose)
    pose = harness.send_volume(1)
    assert pose.prescription.valid and pose.trunk.valid and stored_during_inference[0].index == 1
    assert [convert_to_dict(stored_during_inference[0])[key] for key in ("prescription", "head", "head_motion")] == [
        convert_to_dict(pose)[key] for key in ("prescription", "head", "head_motion")
    ]


def test_trunk_plan_waits_for_body_stage(harness):
    harness.daemon.handle_command(Control("plan", Plan(part="trunk")))
    stored_during_inference = []
    harness.on_inference = lambda: stored_during_inference.append(harness.get_stored_prescription())
    assert harness.send_volume(1).prescription.valid and stored_during_inference == [None]


def test_slice_issued_during_inference_is_replayed(harness, tracker):
    harness.on_inference = lambda: harness.daemon.slices.handle_request(harness.get_stored_prescription())
    live = [harness.send_volume(index).stack for index in (1, 2, 3)]
    harness.recorder.close()
    replayed = []
    for item in RecordingFile(harness.recorder.path):
        if isinstance(item, Control):
            tracker.apply_control(item)
        elif not isinstance(item, Pose):
            replayed.append(tracker.step(item).stack)
    assert [stack and stack.accepted for stack in live] == [None, 1, 2]
    assert [stack and stack.accepted for stack in replayed] == [None, None, 1, 2]


def test_pose_delayed_after_its_prescription_is_late(harness):
    harness.on_inference = lambda: setattr(harness, "now_s", 5.0)
    assert (harness.send_volume(1).prescription.state, harness.get_stored_prescription().get_state(harness.now_s)) == (
        "late",
        "expired",
    )


def test_body_stage_failure_withdraws_prescription(harness):
    harness.on_inference = lambda: 1 / 0
    assert isinstance(harness.send_volume(1), Error) and harness.get_stored_prescription() is None


def test_intravolume_motion_is_reported_before_detection(harness):
    corrupted = harness.volume.data.copy()
    corrupted[:, :, 1::2] = np.roll(corrupted, 7, axis=0)[:, :, 1::2]
    harness.volume = replace(harness.volume, data=corrupted)
    stored_during_inference = []
    harness.on_inference = lambda: stored_during_inference.append(harness.get_stored_prescription().pose)
    for pose in harness.send_volume(1), stored_during_inference[0]:
        assert (pose.index, pose.prescription.state, pose.prescription.cause) == (1, "held", "moved_within_volume")


def test_prescription_is_held_before_the_first_full_search(harness):
    stored_during_inference = []
    harness.on_inference = lambda: stored_during_inference.append(harness.get_stored_prescription().pose)
    noise = np.random.default_rng(0).integers(0, 500, harness.volume.data.shape, np.int16)
    harness.volume = replace(harness.volume, data=noise)
    harness.send_volume(1)
    early = stored_during_inference[0]
    assert (early.index, early.prescription.state, early.prescription.index) == (1, "held", 0)
    assert not early.prescription.valid

    stored_during_inference.clear()
    harness.send_volume(2)  # its reply must carry the search's result
    assert stored_during_inference[0].index == 1


def test_running_the_deferred_updates_early_changes_no_pose(loaded_tracker, frames):
    """The daemon runs them between volumes, and a replay at the start of the next volume."""
    eager, lazy = (Tracker(loaded_tracker.networks, loaded_tracker.manifest, loaded_tracker.body) for _ in range(2))
    for volume, _ in frames:
        if volume.index == 4:  # the new reference adopts the landmarks that the deferred updates averaged
            eager.apply_control(Control("reference"))
            lazy.apply_control(Control("reference"))
        eager_pose, lazy_pose = (convert_to_dict(replace(item.step(volume), timing_ms={})) for item in (eager, lazy))
        eager.run_deferred_updates()
        assert eager_pose == lazy_pose
