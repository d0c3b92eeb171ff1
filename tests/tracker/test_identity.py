"""A valid pose belongs to the fetus in the reference volume, and that volume is free of large intra-volume motion."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Control, Plan
from fetaltrack.proto.keypoints import BRAIN
from fetaltrack.proto.transforms import compute_lps_from_head, compute_pose_distance, make_affine
from fetaltrack.tools.evaluation.head_motion import simulate_head_motion
from fetaltrack.tools.evaluation.navigator_benchmark import has_reliable_head_labels
from fetaltrack.tools.io.labels.landmarks import read_landmarks
from fetaltrack.tracker.head.detection import detect_heads
from fetaltrack.tracker.head.identity import has_same_background
from fetaltrack.tracker.image.bias_field import correct_bias_field
from fetaltrack.tracker.image.image import Image

FETUS_WIDTH_VOXELS = 80


@pytest.fixture
def twins(sample):
    """Return a function that makes a volume with either or both twins, and the two brain positions."""
    volume, truth = sample

    def make_volume(index, first=True, second=True):
        halves = [volume.data[:FETUS_WIDTH_VOXELS] * is_shown for is_shown in (first, second)]
        return replace(volume, index=index, data=np.concatenate(halves))

    return make_volume, truth[BRAIN], truth[BRAIN] + FETUS_WIDTH_VOXELS * volume.lps_from_voxel[:3, 0]


def is_valid_near(pose, brain_mm):
    return pose.prescription.valid and np.linalg.norm(pose.head.lps_from_part[:3, 3] - brain_mm) < 8


@pytest.mark.parametrize("part", ["head", "trunk"])
def test_hidden_twin_holds_prescription(tracker, twins, part):
    make_volume, target_mm, _ = twins
    tracker.plan = Plan(part=part)
    assert all(
        is_valid_near(tracker.step(volume), target_mm) for volume in (make_volume(0, second=False), make_volume(1))
    )
    for index in 2, 3, 4:
        hidden = tracker.step(make_volume(index, first=False)).prescription
        assert (hidden.state, hidden.cause) == ("held", "other_twin")
    assert is_valid_near([tracker.step(make_volume(index)) for index in (5, 6)][-1], target_mm)


def test_twins_need_explicit_selection(tracker, twins):
    make_volume, *brains_mm = twins
    both, one = tracker.step(make_volume(0)), tracker.step(make_volume(1, first=False))
    assert both.head.cause == one.head.cause == "two_heads"
    np.testing.assert_allclose(np.sort(both.heads_mm, axis=0), np.sort(brains_mm, axis=0), atol=8)
    for index, brain_mm in enumerate(brains_mm, 2):
        tracker.apply_control(Control("follow", near_mm=brain_mm + 10))
        pose = tracker.step(make_volume(index))
        assert is_valid_near(pose, brain_mm) and pose.head_motion.reference_index == index


@pytest.mark.parametrize("ghost_fraction", [0.04, 0.15, 0.3])
def test_nyquist_ghost_is_not_a_twin(tracker, sample, ghost_fraction):
    volume, truth = sample
    data = np.concatenate([volume.data[:FETUS_WIDTH_VOXELS], ghost_fraction * volume.data[:FETUS_WIDTH_VOXELS]])
    noise = np.random.default_rng(0).normal(0, 0.3, (2, *data.shape))
    pose = tracker.step(replace(volume, data=np.hypot(data + noise[0], noise[1])))
    assert is_valid_near(pose, truth[BRAIN]) and pose.heads_mm is None


def add_intravolume_rotation(sample, angle_deg, index):
    volume, truth = sample
    head = compute_lps_from_head(truth)
    rotation = make_affine(Rotation.from_euler("y", angle_deg, degrees=True).as_matrix(), np.zeros(3))
    data = volume.data.astype(np.float32)
    data[:, :, 1:-1:2] = (data[:, :, :-2:2] + data[:, :, 2::2]) / 2  # removes the sample's own interleave motion
    moved = simulate_head_motion(Image(data, volume.lps_from_voxel), head, 1.0, head @ rotation @ np.linalg.inv(head))
    data[:, :, 1::2] = moved.data[:, :, 1::2]
    return replace(volume, index=index, data=data)


@pytest.mark.parametrize("angle_deg", [30, 45, 90])
def test_volume_with_intravolume_motion_does_not_become_reference(tracker, sample, angle_deg):
    assert not tracker.step(add_intravolume_rotation(sample, angle_deg, 0)).head.valid
    assert tracker.step(add_intravolume_rotation(sample, 0, 1)).head_motion.reference_index == 1


def test_reference_image_upgrade_moves_no_stack(tracker, sample):
    tracker.plan = Plan("follow")
    tracker.step(add_intravolume_rotation(sample, 14, 0))
    first, second = (tracker.step(add_intravolume_rotation(sample, 0, index)) for index in (1, 2))
    assert second.head.sd_deg < first.head.sd_deg / 2 and second.head_motion.reference_index == 0
    np.testing.assert_allclose(second.prescription.lps.centre_mm, first.prescription.lps.centre_mm, atol=0.3)


def test_new_reference_accepts_another_fetus(tracker, sample, frames):
    tracker.step(sample[0])
    tracker.apply_control(Control("reference"))
    volume, truth = frames[0]
    pose = tracker.step(replace(volume, series=sample[0].series, index=1))
    assert pose.head_motion.reference_index == 1
    assert np.all(np.less(compute_pose_distance(pose.head.lps_from_part, compute_lps_from_head(truth)), [6, 12]))


def test_rejects_other_fetus_and_accepts_second_scan(tracker, public_data, monkeypatch):
    detections = {}

    def detect_heads_once(regressor, frame, known_scale):
        """Detection takes most of the time, and each scan appears in many pairs."""
        if (key := frame.volume.fingerprint) not in detections:
            detections[key] = detect_heads(regressor, frame, known_scale), frame.get_detection()
        heads, detection = detections[key]
        frame.set_detection(detection)
        return heads

    monkeypatch.setattr("fetaltrack.tracker.head.tracker.detect_heads", detect_heads_once)
    scans = [
        scan
        for scan in read_landmarks(public_data / "fetal-epi")
        if scan.exam in "dek" and has_reliable_head_labels(scan)
    ]
    validity_by_same_exam = {True: [], False: []}
    for first, second in permutations(scans, 2):
        tracker.reset()
        poses = [
            tracker.prescribe(replace(scan.volume, series="s", index=index)).pose
            for index, scan in enumerate([first, second])
        ]
        validity_by_same_exam[first.exam == second.exam].append(poses[1].head.valid)
    assert np.mean(validity_by_same_exam[True]) >= 0.9 and np.mean(validity_by_same_exam[False]) <= 0.25


def test_similar_heads_of_two_fetuses_are_distinguished(tracker, public_data):
    """The heads of exams a and c correlate as well as two scans of one fetus."""
    scans = read_landmarks(public_data / "fetal-epi")
    reference = next(scan for scan in scans if scan.exam == "c")
    assert tracker.prescribe(replace(reference.volume, series="s", index=0)).pose.head.valid
    for index, scan in enumerate([scan for scan in scans if scan.exam == "a"], 1):
        assert not tracker.prescribe(replace(scan.volume, series="s", index=index)).pose.head.valid


def test_background_distinguishes_two_mothers(public_data):
    scans = read_landmarks(public_data / "fetal-epi")
    first, second = [scan for scan in scans if scan.exam == "e"][:2]
    other = next(scan for scan in scans if scan.exam == "j")

    def prepare_scan(scan):
        image = correct_bias_field(Image(scan.volume.data, scan.volume.lps_from_voxel))
        return image, compute_lps_from_head(scan.keypoints_mm)

    assert has_same_background(*prepare_scan(first), *prepare_scan(second))
    assert not has_same_background(*prepare_scan(first), *prepare_scan(other))
