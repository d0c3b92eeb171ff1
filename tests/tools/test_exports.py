"""The confounds, transforms and derivatives are correct, and the field's own tools accept them."""

import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import scipy.io
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from offline_fixtures import RAS_FROM_VOXEL, build_pose, create_image, read_columns, write_dataset, write_files
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Control, Volume
from fetaltrack.proto.pose import HeadMotion
from fetaltrack.proto.transforms import make_affine
from fetaltrack.tools import api
from fetaltrack.tools.analysis.exports.brain_signal import compute_signal_confounds
from fetaltrack.tools.analysis.exports.confounds import compute_confounds
from fetaltrack.tools.analysis.exports.result_writer import ResultWriter
from fetaltrack.tools.analysis.replay import Replayer
from fetaltrack.tools.skeletons.pose_table import build_pose_tables
from fetaltrack.tracker.service.recorder import Recorder


def make_rigid(rotation_vector_deg=(0, 0, 0), translation_mm=(0, 0, 0)):
    return make_affine(Rotation.from_rotvec(rotation_vector_deg, degrees=True).as_matrix(), np.array(translation_mm))


def compute_pose_confounds(poses):
    (table,) = build_pose_tables(poses)
    return compute_confounds(table, [None] * len(table))


@given(st.integers(0, 2**32 - 1))
def test_a_one_degree_step_has_the_same_displacement_at_any_orientation(seed):
    random = np.random.default_rng(seed)
    start = make_rigid(random.uniform(-100, 100, 3), random.uniform(-200, 200, 3))
    axis = Rotation.random(rng=random).apply([1, 0, 0])
    angles_deg = [0, 1, 90, 179.5, 180.5, 270, 359.5, 360.5]
    confounds = compute_pose_confounds(
        [
            build_pose(index, make_rigid(angle_deg * axis, start[:3, 3]) @ make_affine(start[:3, :3], np.zeros(3)))
            for index, angle_deg in enumerate(angles_deg)
        ]
    )
    expected_mm = 50 * np.radians(np.diff(angles_deg)) * np.abs(axis).sum()
    np.testing.assert_allclose(confounds["framewise_displacement"][1:], expected_mm, atol=1e-4)
    derivatives = [confounds[f"rot_{name}_derivative1"][1:] for name in "xyz"]
    np.testing.assert_allclose(np.linalg.norm(derivatives, axis=0), np.radians(np.diff(angles_deg)), atol=1e-6)


def test_a_jump_over_an_invalid_volume_is_censored():
    head_poses = [None, make_rigid(), None, *[make_rigid(translation_mm=(0, 0, 25))] * 2]
    confounds = compute_pose_confounds([build_pose(index, pose) for index, pose in enumerate(head_poses)])
    np.testing.assert_array_equal(confounds["framewise_displacement"], [np.nan, np.nan, np.nan, 25, 0])
    assert confounds["censor"].tolist() == [1, 0, 1, 1, 0]
    assert confounds["trans_z"].tolist() == [0, 0, 0, 25, 25]


def test_a_new_reference_without_a_saved_transform_is_an_unmeasured_step():
    redefined_pose = make_rigid((0, 5, 0), (3, 0, 0))
    poses = [build_pose(0, make_rigid()), build_pose(1, redefined_pose, head_motion=HeadMotion(1))]
    poses.append(build_pose(2, make_rigid(translation_mm=(0, 0, 1)) @ redefined_pose, head_motion=HeadMotion(1)))
    confounds = compute_pose_confounds(poses)
    np.testing.assert_allclose(confounds["framewise_displacement"], [np.nan, np.nan, 1], atol=1e-5)
    np.testing.assert_allclose([confounds["trans_z"], confounds["rot_y"]], [[0, 0, 1], [0, 0, 0]], atol=1e-9)
    assert confounds["censor"].tolist() == [0, 1, 0]


def test_a_new_reference_is_not_motion(tracker, sample):
    """The head is still. The first reference has displaced landmarks, so the second one redefines the head frame."""
    items = [replace(sample[0], index=index) for index in range(4)]
    poses = [
        result.pose for result, _ in Replayer(tracker).track_series([*items[:2], Control("reference"), *items[2:]])
    ]
    assert [pose.head_motion.reference_index for pose in poses] == [0, 0, 2, 2]
    first_from_displaced = make_rigid((0, 5, 0), (3, 0, 0))
    for index in 0, 1:
        poses[index] = build_pose(index, poses[index].head.lps_from_part @ first_from_displaced, poses[index].series)
    old_from_new = np.linalg.solve(first_from_displaced, poses[2].head_motion.old_from_new)
    poses[2] = replace(poses[2], head_motion=replace(poses[2].head_motion, old_from_new=old_from_new))
    confounds = compute_pose_confounds(poses)
    assert confounds["framewise_displacement"][1:].max() < 0.5
    assert not confounds["censor"].any()


def test_standardized_dvars_is_one_for_noise_and_marks_a_signal_drop():
    signal = np.random.default_rng(0).normal(500, 5, (200, 300))
    signal[100] -= 20
    std_dvars = compute_signal_confounds([None, *signal])["std_dvars"]
    assert np.nanmedian(std_dvars) == pytest.approx(1, abs=0.03)
    assert np.flatnonzero(std_dvars > 1.5).tolist() == [101, 102]


@pytest.fixture
def derivatives(run_with_stub, tmp_path):
    """Return the derivatives of a data set with a lost volume in each run, one of which has irregular times."""
    volume_timing = {"TaskName": "sparse", "VolumeTiming": [0, 3, 6, 9, 20, 23, 26, 29], "FrameAcquisitionDuration": 2}
    runs = "sub-1_ses-1_task-rest_run-1", "sub-2_ses-1_task-sparse"
    write_dataset(tmp_path / "in", runs, {"task-sparse_bold.json": volume_timing}, volume_count=8, empty_volumes=[3])
    options = "--export", "csv,mat,smpl,slices,bids,fmri", "--masks", "--brain-masks"
    run_with_stub("replay", tmp_path / "in", "--out", tmp_path / "out", *options)
    return tmp_path / "out"


def test_the_bids_validator_reports_no_error(derivatives, tmp_path):
    command = [Path(sys.executable).with_name("bids-validator-deno"), derivatives, "--json"]
    environment = os.environ | {"DENO_NO_UPDATE_CHECK": "1"}
    report = json.loads(subprocess.run(command, capture_output=True, env=environment, timeout=300).stdout)
    assert [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"] == []
    assert report["summary"]["subjects"] == ["1", "2"]


def test_nilearn_scrubs_and_regresses_with_the_confounds(derivatives):
    from nilearn.interfaces.fmriprep import load_confounds
    from nilearn.signal import clean

    (bold_path,) = derivatives.glob("sub-1/*/func/*preproc_bold.nii.gz")
    options = {"strategy": ["motion", "scrub"], "motion": "full", "scrub": 0, "std_dvars_threshold": 100}
    confounds, sample_mask = load_confounds(str(bold_path), fd_threshold=2, **options)
    assert sample_mask.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert confounds.shape == (8, 24)
    assert np.isfinite(confounds.to_numpy()).all()
    assert load_confounds(str(bold_path), fd_threshold=0.7, **options)[1].tolist() == [0, 1, 2, 5, 6, 7]
    signals = nibabel.load(bold_path).get_fdata()[10, 10].T
    cleaned = clean(signals, confounds=confounds[["trans_x"]], sample_mask=sample_mask, standardize=None, detrend=False)
    assert cleaned.shape == (7, signals.shape[1])
    assert np.isfinite(cleaned).all()
    std_dvars = read_columns(next(bold_path.parent.glob("*timeseries.tsv")), "std_dvars")
    assert [cell == "n/a" for cell in std_dvars] == [index in (0, 3) for index in range(8)]


@pytest.mark.parametrize(("sform_code", "shear_mm"), [(1, 0), (2, 0), (4, 0), (1, 0.3)])
def test_itk_transforms_apply_where_qform_and_sform_differ(run_with_stub, tmp_path, caplog, sform_code, shear_mm):
    image, sform = create_image(2), RAS_FROM_VOXEL.copy()
    sform[0, 1] = shear_mm
    image.set_sform(sform, sform_code)
    image.set_qform(make_rigid((0, 0, 20), (30, 0, 0)) @ RAS_FROM_VOXEL, 1)
    path = write_files(tmp_path, {"a.nii": image}) / "a.nii"
    run_with_stub("replay", path, "--out", tmp_path / "p.jsonl", "--export", "fmri")
    assert "qform and sform differ" in caplog.text
    exported = SimpleITK.ReadImage(tmp_path / "p_space-head_desc-preproc_bold.nii.gz")[7:17, 7:17, 7:17, 0]
    transform = SimpleITK.ReadTransform(str(tmp_path / "p_from-orig_to-head_mode-image_xfm/00000.tfm"))
    resampled = SimpleITK.Resample(SimpleITK.ReadImage(path)[:, :, :, 0], exported, transform, SimpleITK.sitkBSpline)
    assert np.corrcoef([SimpleITK.GetArrayFromImage(image).ravel() for image in (exported, resampled)])[0, 1] > 0.99


def test_each_recorded_series_has_its_own_exports_with_its_skipped_volumes(run_with_stub, tmp_path):
    volume = Volume("a", 0, create_image(1).get_fdata(dtype=np.float32)[..., 0], RAS_FROM_VOXEL, 2.0)
    expected_statuses = {"a": ["skipped", "tracking", "skipped", "tracking", "skipped"], "b": ["tracking", "tracking"]}
    with closing(Recorder(tmp_path, {})) as recorder:
        for series, statuses in expected_statuses.items():
            for index, status in enumerate(statuses):
                recorder.record_message(replace(volume, series=series, index=index), skipped=status == "skipped")
            recorder.record_message(Control("reset"))
    run_with_stub("replay", recorder.path, "--out", tmp_path / "p.jsonl", "--export", "csv,mat,bids")
    assert read_columns(tmp_path / "p.csv", "status") == [*expected_statuses["a"], *expected_statuses["b"]]
    for stem, expected_times_s in ("p", [0, 2, 4, 6, 8]), ("p_series-2", [0, 2]):
        assert scipy.io.loadmat(tmp_path / f"{stem}.mat")["time_s"].ravel().tolist() == expected_times_s
        times_s = read_columns(tmp_path / f"{stem}_desc-confounds_timeseries.tsv", "time")
        assert list(map(float, times_s)) == expected_times_s

    for number, (series, statuses) in enumerate(expected_statuses.items(), 1):
        run_with_stub(
            "replay", recorder.path, "--out", tmp_path / f"{series}.jsonl", "--export", "csv", "--pick", number
        )
        table = api.load(tmp_path / f"{series}.csv")
        assert (table.series, table.status.tolist()) == (series, statuses)
    result = run_with_stub("replay", recorder.path, "--out", tmp_path / "c.jsonl", "--pick", 3, status=1)
    assert "contains series 1 to 2" in result.stderr


@pytest.mark.parametrize(
    ("indices", "expected_row_count"),
    [(range(0, 300_000, 3000), 100), (range(0, 30, 3), 10), ([0, 1, 5], 6), ([0, 2], 3), ([0, 1, 9000], 3)],
)
def test_only_consecutive_numbering_adds_rows_for_missing_volumes(indices, expected_row_count):
    (table,) = build_pose_tables(build_pose(index, make_rigid()) for index in indices)
    assert len(table) == expected_row_count


def test_smplx_loads_the_exported_model_and_reproduces_a_mesh(tracker, sample, run_in_process, tmp_path):
    import smplx
    import torch
    import trimesh

    with ResultWriter(tmp_path / "a.jsonl", {"smpl"}) as writer:
        writer.add_tracking_result(*next(Replayer(tracker).track_series([sample[0]])))
        writer.finalize_outputs()
    run_in_process("meshes", tmp_path / "a.jsonl", "--out", tmp_path / "meshes", "--format", "ply")
    replace(tracker.body, v_template=2 * tracker.body.v_template).save(tmp_path / "other.npz")
    other_body_arguments = "meshes", tmp_path / "a.jsonl", "--out", tmp_path / "b", "--body", tmp_path / "other.npz"
    assert "another body model" in run_in_process(*other_body_arguments, status=1).stderr
    with np.load(tmp_path / "a_smpl.npz") as arrays:
        parameters = {name: torch.tensor(arrays[name]) for name in ("global_orient", "body_pose", "transl", "betas")}
    vertices_m = smplx.create(str(tmp_path / "meshes"))(**parameters).vertices[0].detach().numpy()
    mesh = trimesh.load(tmp_path / "meshes/00000.ply", process=False)
    np.testing.assert_allclose(1000 * vertices_m, mesh.vertices, atol=0.01)
