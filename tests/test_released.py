"""Backward compatibility: the files, model directories and C clients of earlier releases still work."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import msgpack
import nibabel
import numpy as np
import pytest

from fetaltrack.bench.report import build_table, find_regressions, load_report
from fetaltrack.engines.networks.keypoint_network import KeypointNetwork
from fetaltrack.proto import Control, Pose, Volume
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.keypoints import BRAIN, HEAD
from fetaltrack.proto.pose import get_keypoint_array
from fetaltrack.proto.wire import convert_to_dict
from fetaltrack.tools import api
from fetaltrack.tools.analysis.replay import Replayer
from fetaltrack.tools.body_model.fitting.observations import read_observations
from fetaltrack.tools.evaluation.scores import PoseScore
from fetaltrack.tools.io.plans import read_plan
from fetaltrack.tools.io.poses import read_poses
from fetaltrack.tools.io.series import open_series
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tracker import load_tracker
from fetaltrack.tracker.body.model import BodyModel
from fetaltrack.tracker.head.result import HeadResult

RELEASE_0_1, RELEASE_0_2 = "78a700c", "ca04691"
# The sample files of each released commit that this module tests.
SAMPLE_FILES = {
    RELEASE_0_1: {"plan.toml", "poses.jsonl", "scan.ftrec", "scan.nii.gz", "subject.npz"},
    RELEASE_0_2: {
        "bench.json", "plan.toml", "poses.csv", "poses.jsonl", "poses.mat", "poses_desc-body_probseg.nii.gz",
        "stack.ftrec",
    },
}  # fmt: skip
for_each_release = pytest.mark.parametrize("commit", SAMPLE_FILES)


@pytest.fixture(scope="module")
def pull_daemon():
    with LocalDaemon("--pull", ANY_PORT) as daemon:
        yield daemon


def contains_values(current, stored):
    """Return True if `current` equals `stored`, apart from additional keys in its maps."""
    if isinstance(stored, dict):
        return all(contains_values(current[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(current) == len(stored) and all(map(contains_values, current, stored, strict=True))
    return current == stored


def filter_by_type(items, item_type):
    return [item for item in items if isinstance(item, item_type)]


def extract_from_commit(commit, path, output_directory):
    """Extract the repository directory `path` at `commit` into `output_directory`, and return its new path."""
    archive = subprocess.run(["git", "archive", commit, path], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip("requires the repository's git history")
    subprocess.run(["tar", "-x", "-C", output_directory], input=archive.stdout, check=True)
    return output_directory / path


def test_every_sample_has_a_test(released):
    directories = [path for path in released.iterdir() if path.is_dir()]
    assert {directory.name: {path.name for path in directory.iterdir()} for directory in directories} == SAMPLE_FILES


@for_each_release
def test_saved_poses_keep_every_value(released, commit):
    path = released / commit / "poses.jsonl"
    poses = list(read_poses(path))
    assert len(poses) == 4
    for pose, line in zip(poses, path.read_text().splitlines(), strict=True):
        assert contains_values(convert_to_dict(pose), json.loads(line))


@pytest.mark.parametrize(("commit", "name"), [(RELEASE_0_1, "scan.ftrec"), (RELEASE_0_2, "stack.ftrec")])
def test_recording_keeps_every_value_and_starts_with_its_plan(released, commit, name):
    messages = list(open_series(released / commit / name))
    with (released / commit / name).open("rb") as file:
        _, *records = msgpack.Unpacker(file)
    for message, record in zip(messages, records, strict=True):
        stored_fields = {key: value for key, value in record.items() if key != "crc32"}
        if isinstance(message, Volume):
            assert not stored_fields.pop("skipped", False)
        assert contains_values(convert_to_dict(message), stored_fields)

    plan_fields = convert_to_dict(Control("plan", read_plan(released / commit / "plan.toml")))
    assert convert_to_dict(messages[0]) == plan_fields


def test_recorded_volumes_match_their_scan_and_poses(released, tracker):
    messages = list(open_series(released / RELEASE_0_1 / "scan.ftrec"))
    scan_volumes = open_series(released / RELEASE_0_1 / "scan.nii.gz")
    volumes, poses = filter_by_type(messages, Volume), filter_by_type(messages, Pose)
    assert len(poses) == 4
    for volume, scan_volume, pose in zip(volumes, scan_volumes, poses, strict=True):
        np.testing.assert_array_equal(volume.data, scan_volume.data)
        assert PoseScore.from_pose(tracker.step(volume), get_keypoint_array(pose)).head_found


def test_recorded_slice_requests_replay_to_the_recorded_stack(released, tracker, monkeypatch):
    """The head stage returns the recorded heads, because a later release measures slightly different ones."""

    def summarize_stack(pose):
        return pose.stack and (pose.stack.state, pose.stack.acquired, pose.stack.accepted)

    messages = list(open_series(released / RELEASE_0_2 / "stack.ftrec"))
    poses = {pose.index: pose for pose in filter_by_type(messages, Pose)}

    def get_recorded_head(_, frame):
        pose = poses[frame.volume.index]
        return HeadResult(pose.head, pose.head_motion, get_keypoint_array(pose)[HEAD])

    monkeypatch.setattr("fetaltrack.tracker.head.tracker.HeadTracker.update_head", get_recorded_head)
    expected_stacks = [summarize_stack(pose) for pose in filter_by_type(messages, Pose)]
    assert expected_stacks[-1][0] == "complete"
    assert [summarize_stack(result.pose) for result, _ in Replayer(tracker).track_series(messages)] == expected_stacks


def test_csv_export_loads_with_the_values_of_its_poses(released):
    expected_columns = api.load(released / RELEASE_0_2 / "poses.jsonl").columns()
    columns = api.load(released / RELEASE_0_2 / "poses.csv").columns()
    stored_names = (released / RELEASE_0_2 / "poses.csv").read_text().splitlines()[0].split(",")
    for name in stored_names:
        if name in ("series", "status"):
            np.testing.assert_array_equal(columns[name], expected_columns[name])
        else:
            np.testing.assert_allclose(columns[name], expected_columns[name], atol=1e-3)  # The CSV has 3 decimals.


def test_mat_export_loads_with_the_confident_keypoints_of_its_poses(released):
    expected_table = api.load(released / RELEASE_0_2 / "poses.jsonl")
    table = api.load(released / RELEASE_0_2 / "poses.mat")
    # The format omits the brain and all keypoints with a confidence below 0.5.
    expected_mm = np.where(expected_table.confidence[..., None] >= 0.5, expected_table.keypoints_mm, np.nan)
    np.testing.assert_allclose(table.keypoints_mm[:, :BRAIN], expected_mm[:, :BRAIN], atol=1e-6)
    np.testing.assert_array_equal(table.time_s, expected_table.time_s)


def test_body_masks_keep_every_voxel_and_match_their_poses(released):
    path = released / RELEASE_0_2 / "poses_desc-body_probseg.nii.gz"
    masks = np.stack([volume.data for volume in open_series(path)], axis=-1)
    np.testing.assert_allclose(masks, nibabel.load(path).get_fdata(), atol=1e-6)
    assert len(read_observations(released / RELEASE_0_2 / "poses.jsonl", path)) == masks.shape[-1] == 4


def test_benchmark_report_keeps_every_value_and_can_be_compared(released):
    path = released / RELEASE_0_2 / "bench.json"
    report = load_report(path)
    assert report == json.loads(path.read_text())
    assert build_table({"released": report}).row_count > len(report["stage_ms"])
    assert find_regressions(report, report | {"pull_p50_ms": 2 * report["pull_p50_ms"]}, 0.1) == ["pull_p50_ms"]


def test_body_model_keeps_every_array_and_tracks(released):
    path = released / RELEASE_0_1 / "subject.npz"
    body = BodyModel.load(path)
    with np.load(path) as stored_arrays:
        for name in set(stored_arrays) - {"format_version"}:
            np.testing.assert_array_equal(getattr(body, name), stored_arrays[name])
    volume = next(iter(open_series(released / RELEASE_0_1 / "scan.nii.gz")))
    assert load_tracker(body=path).step(volume).status == "tracking"


@for_each_release
def test_model_directory_tracks_and_loads_for_fine_tuning(commit, frames, tmp_path):
    model_directory = extract_from_commit(commit, "tracker/model", tmp_path)
    tracker = load_tracker(model_directory)
    for volume, true_keypoints_mm in frames[:2]:
        assert PoseScore.from_pose(tracker.step(volume), true_keypoints_mm).head_found
    assert KeypointNetwork.load(model_directory / "weights.npz").config.kind == "compact"


@for_each_release
def test_c_client_receives_a_valid_prescription(commit, pull_daemon, sample, tmp_path):
    sources = extract_from_commit(commit, "clients/c", tmp_path).glob("*.c")
    subprocess.run(["cc", *sources, "-o", tmp_path / "example"], check=True)
    volume = replace(sample[0], series=commit, tr_s=300, patient_position="HFS", isocentre_lps_mm=np.zeros(3))
    pose, _ = pull_daemon.track_volume(volume)
    host, port = parse_tcp_address(pull_daemon.addresses["pull"])
    command = [tmp_path / "example", host, str(port), volume.series, "0", "20000"]
    words = subprocess.check_output(command, text=True, timeout=60).split()
    assert words[:2] == ["valid", "1"]
    np.testing.assert_allclose(np.array(words[7:10], float), pose.prescription.device.centre_mm, atol=1e-5)
