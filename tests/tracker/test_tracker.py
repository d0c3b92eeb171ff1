"""The whole live path on simulated and real volumes, and on volumes with no fetus."""

from dataclasses import replace

import numpy as np
import pytest

from fetaltrack.proto import keypoints
from fetaltrack.proto.pose import get_keypoint_array
from fetaltrack.proto.transforms import make_affine, transform_points
from fetaltrack.proto.wire import convert_to_dict
from fetaltrack.tools.evaluation.real_scans import downsample_volume, resample_oblique_copy
from fetaltrack.tools.evaluation.scores import PoseScore, summarize_heads, summarize_keypoints
from fetaltrack.tools.io.labels.landmarks import read_landmarks
from fetaltrack.tools.io.series import open_series
from fetaltrack.tools.simulation.exam import SimulatedExam


def strip_timing(pose):
    return convert_to_dict(replace(pose, timing_ms={}))


def test_tracks_simulated_series(each_tracker, frames):
    scores = [PoseScore.from_pose(each_tracker.step(volume), truth) for volume, truth in frames]
    assert all(score.head_found for score in scores)
    assert summarize_keypoints(scores)["within_10_mm"] >= 0.9


def make_oblique_copy(volume, truth):
    return resample_oblique_copy(volume, truth.mean(0), np.random.default_rng(0)), truth


def make_coarse_copy(volume, truth):
    return downsample_volume(volume), truth


def make_mirrored_copy(volume, truth):
    mirror = np.diag([-1, 1, 1, 1])
    return replace(volume, lps_from_voxel=mirror @ volume.lps_from_voxel), (truth * [-1, 1, 1])[
        keypoints.CONTRALATERAL_INDICES
    ]


@pytest.mark.parametrize("make_copy", [make_oblique_copy, make_coarse_copy, make_mirrored_copy])
def test_tracks_transformed_copies(each_tracker, frames, fetuses, make_copy):
    copies = [make_copy(*frame) for frame in (frames[0], *fetuses)]
    summary = summarize_heads([PoseScore.from_pose(each_tracker.step(volume), truth) for volume, truth in copies])
    assert summary["head_found"] >= 0.8 * len(copies)
    assert summary["head_valid_but_wrong"] == 0


@pytest.mark.parametrize("restart", [{"series": "next", "index": 9}, {"index": 0}])
def test_new_series_or_restarted_index_resets_state(tracker, frames, sample, restart):
    other_volume = replace(sample[0], **{"series": frames[0][0].series} | restart)
    expected = strip_timing(tracker.step(other_volume))
    tracker.reset()  # otherwise the series would count as superseded when it returns
    for volume, _ in frames[:3]:
        tracker.step(volume)
    assert strip_timing(tracker.step(other_volume)) == expected


def test_redetects_fetus_outside_crop(tracker, sample):
    volume, truth = sample
    tracker.step(volume)
    moved = replace(volume, index=1, data=np.roll(volume.data, (40, 40), (0, 1)))
    assert PoseScore.from_pose(tracker.step(moved), truth + [120, 120, 0]).head_found


@pytest.mark.parametrize("content", ["zeros", "constant", "noise", "negative", "one voxel", "empty uterus"])
def test_volume_without_fetus_is_lost_and_tracking_recovers(tracker, sample, content):
    volume, truth = sample
    data = {
        "zeros": lambda: 0 * volume.data,
        "constant": lambda: 0 * volume.data + 7,
        "noise": lambda: np.random.default_rng(0).rayleigh(50, volume.data.shape),
        "negative": lambda: -1 - volume.data,
        "one voxel": lambda: np.ones((1, 1, 1)),
        "empty uterus": lambda: (
            SimulatedExam(3, 28, truth.mean(0))
            .acquire_image(truth, (80,) * 3, volume.lps_from_voxel, empty=True)
            .image.data
        ),
    }[content]()
    tracker.step(volume)
    pose = tracker.step(replace(volume, index=1, data=data))
    assert (pose.status, pose.head.valid, pose.trunk.valid, pose.smpl) == ("lost", False, False, None)
    assert np.isnan(get_keypoint_array(pose)).all() and pose.head.cause == "no_fetus"
    assert PoseScore.from_pose(tracker.step(replace(volume, index=2)), truth).head_found


def test_unsupported_input_is_tracked_but_invalid(tracker, sample):
    volume, truth = sample
    thin_from_voxel = make_affine(np.diag([1, 1, 1 / 3]), np.array([0, 0, -1 / 3]))
    thin = replace(volume, data=volume.data.repeat(3, axis=2), lps_from_voxel=volume.lps_from_voxel @ thin_from_voxel)
    thick = replace(volume, data=volume.data[:, :, ::3], lps_from_voxel=volume.lps_from_voxel @ np.diag([1, 1, 3, 1]))
    for unsupported, cause in (
        (thin, "too_fine"),
        (thick, "too_coarse"),
        (replace(volume, gestational_weeks=17), "age_out_of_range"),
    ):
        pose = tracker.step(unsupported)
        assert (pose.status, pose.head.valid, pose.trunk.valid) == ("uncertain", False, False)
        assert pose.head.cause == pose.trunk.cause == pose.prescription.cause == cause
    assert PoseScore.from_pose(tracker.step(thin), truth).errors_mm[keypoints.BRAIN] < 10


def test_head_cut_by_field_of_view_is_out_of_view(tracker, sample):
    volume, truth = sample
    brain_index = round(transform_points(np.linalg.inv(volume.lps_from_voxel), truth[keypoints.BRAIN])[1])
    pose = tracker.step(replace(volume, data=volume.data[:, : brain_index + 2]))
    assert (pose.head.valid, pose.head.cause) == (False, "out_of_view")
    assert pose.prescription.reason == pose.head.reason == "the head is partly outside the field of view"


def test_twins_are_invalid_unless_one_is_tracked(tracker, sample):
    volume, truth = sample
    twins = replace(volume, index=1, data=np.concatenate([volume.data[:80], volume.data[:80]]))
    assert tracker.step(twins).head.cause == "two_heads"
    tracker.step(volume)
    assert PoseScore.from_pose(tracker.step(twins), truth).head_found


def test_detects_real_heads(each_tracker, public_data):
    scans = [scan for scan in read_landmarks(public_data / "fetal-epi") if not scan.doubtful.any()]
    summary = summarize_heads(
        [PoseScore.from_pose(each_tracker.step(scan.volume), scan.keypoints_mm) for scan in scans]
    )
    assert summary["head_found"] >= 0.9 * len(scans)
    assert summary["head_valid_but_wrong"] == 0
    assert summary["head_median_deg"] <= 8


def test_adult_heads_and_phantoms_are_lost(each_tracker, public_data):
    poses = [
        each_tracker.step(volume) for path in (public_data / "dicom").glob("*.nii") for volume in open_series(path)
    ]
    assert {pose.status for pose in poses} == {"lost"}
