"""End-to-end tests of the `fetaltrack` subcommands."""

import csv
import filecmp
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
import scipy.io
import zmq

from fetaltrack.proto import Refused
from fetaltrack.proto.pose import get_keypoint_array
from fetaltrack.proto.transforms import make_affine, transform_points
from fetaltrack.proto.wire import decode_volume
from fetaltrack.tools import api
from fetaltrack.tools.analysis.exports.result_writer import ResultWriter
from fetaltrack.tools.io.labels.joint_coord import read_keypoints
from fetaltrack.tools.io.poses import read_poses
from fetaltrack.tools.io.series import open_series
from fetaltrack.tracker.manifest import DEFAULT_MODEL_DIRECTORY

SCAN_NAME = "=scan.nii.gz"  # A spreadsheet would evaluate this name as a formula unless it is escaped.


def read_pose_list(path):
    return list(read_poses(path))


@pytest.fixture(scope="module")
def replay_directory(tmp_path_factory, fetaltrack):
    """Return a directory with a simulated series and its replayed poses. Its name contains console markup."""
    directory = tmp_path_factory.mktemp("[red]a b")
    scan_path = directory / SCAN_NAME
    fetaltrack("simulate", "--out", scan_path, "--frames", 4, "--seed", 7, "--weeks", 29, "--shape", 96, 88, 80)
    fetaltrack("replay", scan_path, "--out", directory / "poses.jsonl", "--export", "csv,mat,smpl,bids")
    return directory


@pytest.fixture(scope="module")
def replayed_poses(replay_directory):
    return read_pose_list(replay_directory / "poses.jsonl")


def test_version_option_prints_the_package_version(run_in_process):
    assert run_in_process("--version").stdout == f"fetaltrack {version('fetaltrack')}\n"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("replay a.nii --out a.jsonl --export csv,xls", "--export has no format xls"),
        ("replay a.nii b.nii --out a.jsonl", "several series require an output directory"),
        ("replay a.nii other/a.nii --out results", "2 inputs have the same output name a.jsonl"),
        ("movement a.nii --out table.xls", "--out table.xls must end in .csv or .tsv"),
    ],
)
def test_an_invalid_option_is_named_in_the_error(run_in_process, monkeypatch, tmp_path, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    assert expected_message in run_in_process(*arguments.split(), status=1).stderr


def test_replay_finds_the_simulated_keypoints(replay_directory, replayed_poses):
    true_rows = np.loadtxt(replay_directory / "=scan_keypoints.csv", delimiter=",", skiprows=1)
    expected_mm = true_rows[:, 1:].reshape(4, 16, 3)
    actual_mm = [get_keypoint_array(pose) for pose in replayed_poses]
    assert np.median(np.linalg.norm(actual_mm - expected_mm, axis=2)) < 3


def test_replay_averages_over_symmetries(run_in_process, replay_directory, replayed_poses, tmp_path):
    run_in_process("replay", replay_directory / SCAN_NAME, "--symmetries", 2, "--out", tmp_path / "poses.jsonl")
    averaged_mm = np.array([get_keypoint_array(row.pose) for row in api.load(tmp_path / "poses.jsonl").rows])
    differences_mm = np.linalg.norm(averaged_mm - [get_keypoint_array(pose) for pose in replayed_poses], axis=2)
    assert 0.01 < np.median(differences_mm) < 1.5


@pytest.mark.parametrize("symmetry_count", [0, 49])
def test_an_impossible_symmetry_count_is_refused(tracker, symmetry_count):
    with pytest.raises(Refused, match="from 1 to 48"):
        tracker.average_symmetries(symmetry_count)


def test_exports_match_the_poses(replay_directory, replayed_poses):
    pose = replayed_poses[3]
    csv_row = list(csv.DictReader((replay_directory / "poses.csv").read_text().splitlines()))[3]
    assert (csv_row["series"], float(csv_row["brain_y_mm"])) == ("'=scan", round(pose.keypoints["brain"][1], 3))

    lps_from_voxel = next(iter(open_series(replay_directory / SCAN_NAME))).lps_from_voxel
    voxels = scipy.io.loadmat(replay_directory / "poses.mat")["joint_coord"][3, [1, 0, 2]].T - 1
    np.testing.assert_allclose(transform_points(lps_from_voxel, voxels), get_keypoint_array(pose)[:15], atol=1e-6)

    with np.load(replay_directory / "poses_smpl.npz") as smpl:
        np.testing.assert_allclose(smpl["body_pose"][3], pose.smpl.body_pose, atol=1e-6)

    ras_translation_mm = (pose.head.lps_from_part - replayed_poses[0].head.lps_from_part)[:3, 3] * [-1, -1, 1]
    motion_parameters = np.loadtxt(replay_directory / "poses_motion.tsv", skiprows=1)
    np.testing.assert_allclose(motion_parameters[3, :3], ras_translation_mm, atol=1e-5)


def test_mat_export_omits_low_confidence_keypoints_and_preserves_handedness(replayed_poses, tmp_path):
    pose = replayed_poses[0]
    confidence = dict.fromkeys(pose.confidence, 0.9) | {"ankle_l": 0.3}
    left_handed_affine = make_affine(np.diag([-2.0, 3, 4.5]), np.array([300, -300, -300]))
    with ResultWriter(tmp_path / "a.jsonl", {"mat"}) as writer:
        writer.add_pose(replace(pose, confidence=confidence), left_handed_affine)
        writer.finalize_outputs()
    (loaded_mm,) = read_keypoints(tmp_path / "a.mat")
    assert np.isnan(loaded_mm[0]).all()
    np.testing.assert_allclose(loaded_mm[1:15], get_keypoint_array(pose)[1:15], atol=1e-6)


def test_fit_and_measure_accept_exported_poses(replay_directory, replayed_poses, run_in_process, tmp_path):
    fit_arguments = "fit", replay_directory / "poses.csv", "--out", tmp_path / "a.jsonl"
    assert "cannot export bids" in run_in_process(*fit_arguments, "--export", "bids", status=1).stderr
    run_in_process(*fit_arguments)
    for fitted, tracked in zip(read_poses(tmp_path / "a.jsonl"), replayed_poses, strict=True):
        assert np.median(np.linalg.norm(get_keypoint_array(fitted) - get_keypoint_array(tracked), axis=1)) < 3
        assert fitted.time_s == tracked.time_s == 3 * tracked.index

    # Fitted bone lengths are constant, so their SD would not describe the measurement error.
    run_in_process("measure", tmp_path / "a.jsonl", "--out", tmp_path / "measures.json")
    assert json.loads((tmp_path / "measures.json").read_text())["femur_length_mm"]["sd"] is None


def test_measure_rejects_an_unknown_status(replay_directory, run_in_process, tmp_path):
    (tmp_path / "b.csv").write_text((replay_directory / "poses.csv").read_text().replace("tracking", "tracked", 1))
    assert "line 2: status is 'tracked'" in run_in_process("measure", tmp_path / "b.csv", status=1).stderr


def test_sent_volumes_give_the_replayed_poses_in_a_daemon(replay_directory, replayed_poses, daemon, run_in_process):
    """The volumes are queued and relayed one at a time, because a daemon that is slower than the TR skips some."""
    with zmq.Context() as context, context.socket(zmq.XSUB) as relay:
        relay.linger, relay.rcvtimeo = 0, 60_000
        relay.bind("tcp://127.0.0.1:*")
        address = relay.last_endpoint.decode()
        relay.send(b"\x01")  # Subscribe to all messages.
        with ThreadPoolExecutor(1) as executor:
            # ZeroMQ transmits the subscription to a new peer only while the socket is in use.
            messages = executor.submit(lambda: [relay.recv() for _ in replayed_poses])
            run_in_process("send", replay_directory / SCAN_NAME, "--volumes", address, "--tr", 0.7)
    for message, replayed_pose in zip(messages.result(), replayed_poses, strict=True):
        live_pose, _ = daemon.track_volume(decode_volume(message))
        np.testing.assert_array_equal(get_keypoint_array(live_pose), get_keypoint_array(replayed_pose))


def test_replay_does_not_overwrite_results_without_force(replay_directory, run_in_process):
    arguments = "replay", replay_directory / SCAN_NAME, "--out", replay_directory / "poses.jsonl"
    assert "--force" in run_in_process(*arguments, status=1).stderr


def test_a_batch_continues_after_an_error_and_skips_complete_results(replay_directory, run_in_process, tmp_path):
    (tmp_path / "broken.nii").write_bytes(b"x")
    arguments = "replay", tmp_path / "broken.nii", replay_directory / SCAN_NAME, "--out", tmp_path / "out"
    assert "1 of 2 series failed" in run_in_process(*arguments, status=1).stderr
    assert len(read_pose_list(tmp_path / "out" / "=scan.jsonl")) == 4
    assert f"skipped {replay_directory}" in run_in_process(*arguments, status=1).stderr


def test_fit_and_simulate_accept_a_keypoint_file(replay_directory, run_in_process, tmp_path):
    keypoints_path = tmp_path / "keypoints.mat"
    joint_coord = scipy.io.loadmat(replay_directory / "poses.mat")["joint_coord"]
    joint_coord[1] = 0  # Zero means missing.
    scipy.io.savemat(keypoints_path, {"joint_coord": joint_coord})
    input_mm = read_keypoints(keypoints_path)

    run_in_process("fit", keypoints_path, "--out", tmp_path / "fit.jsonl")
    poses = read_pose_list(tmp_path / "fit.jsonl")
    assert [pose.status for pose in poses] == ["tracking", "lost", "tracking", "tracking"]
    assert not any(pose.head.valid for pose in poses)
    assert np.nanmedian(np.linalg.norm(get_keypoint_array(poses[3]) - input_mm[3], axis=1)) < 3

    grid_options = "--frames", 1, "--shape", 40, 40, 40
    run_in_process("simulate", "--keypoints", keypoints_path, "--out", tmp_path / "a.nii", *grid_options)
    simulated_mm = np.loadtxt(tmp_path / "a_keypoints.csv", delimiter=",", skiprows=1)[1:].reshape(16, 3)
    assert np.nanmedian(np.linalg.norm(simulated_mm - input_mm, axis=2), axis=(0, 1)) < 10


def test_demo_halves_the_slice_angle_error(fetaltrack, tmp_path):
    output = fetaltrack("demo", "--frames", 12, "--out", tmp_path / "demo.png").stdout
    table_rows = [[cell.strip() for cell in line.split("│")] for line in output.splitlines()]
    errors_deg = {cells[1]: float(cells[3]) for cells in table_rows if len(cells) > 3 and cells[3]}
    assert errors_deg["corrected"] < errors_deg["uncorrected"] / 2
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_a_site_can_label_fine_tune_resume_and_evaluate(scanner, tracker, fetaltrack, run_in_process, tmp_path):
    """Training runs in a subprocess, because the interpreter has crashed in later tests after it ran in this one."""
    scanner.write_nifti(tmp_path / "a.nii")
    landmark_names = "brain", "eye_l", "eye_r"
    landmarks_mm = np.array([tracker.step(scanner.volume).keypoints[name] for name in landmark_names])
    voxel_cells = ",".join(map(str, transform_points(np.linalg.inv(scanner.lps_from_voxel), landmarks_mm).ravel()))
    voxel_columns = ",".join(f"{name}_{axis}" for name in landmark_names for axis in "ijk")
    (tmp_path / "landmarks.csv").write_text(f"file,exam,ga_weeks,{voxel_columns}\na.nii,ours,28,{voxel_cells}\n")
    labels_path = tmp_path / "extended.csv"
    run_in_process("label", tmp_path, "--out", labels_path)
    assert "shoulder_l" in labels_path.read_text().splitlines()[1]

    model_directory = tmp_path / "model"
    train_arguments = "train", "--fine-tune", "--freeze-stem", "--scans", tmp_path, "--labels", labels_path
    train_arguments += "--out", model_directory
    assert "no such exam" in run_in_process(*train_arguments, "--hold-out", "x", status=1).stderr
    fetaltrack(*train_arguments, "--steps", 1, "--batch-size", 2)
    assert "resuming heatmaps at step 1" in fetaltrack(*train_arguments, "--steps", 2, "--batch-size", 2).stderr
    original, tuned = (np.load(directory / "weights.npz") for directory in (DEFAULT_MODEL_DIRECTORY, model_directory))
    changed_layers = {name.split(".")[0] for name in original if not np.array_equal(original[name], tuned[name])}
    assert "heatmaps" in changed_layers
    assert "fine_in" not in changed_layers
    assert not filecmp.cmp(DEFAULT_MODEL_DIRECTORY / "close_up.onnx", model_directory / "close_up.onnx", shallow=False)

    run_in_process("evaluate", "--scans", tmp_path, "--model", model_directory, "--out", tmp_path / "report")
    summary = json.loads((tmp_path / "report" / "summary.json").read_text())["real_trained_on"]
    assert summary["head_found"] == 1
    assert summary["head_motion_median_deg"] < 0.7


def test_evaluate_corrects_slices_on_held_out_motion(fetaltrack, public_data, tmp_path):
    fetaltrack("evaluate", "--motion", public_data / "fetal-motion", "--frames", 2, "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())["simulated"]
    assert (summary["heads"], summary["keypoints"], summary["head_valid_but_wrong"]) == (26, 26 * 15, 0)
    assert summary["within_10_mm"] > 0.9
    assert summary["head_found"] > 20
    assert summary["slices_perfect_deg"] < summary["slices_corrected_deg"] < summary["slices_uncorrected_deg"]
