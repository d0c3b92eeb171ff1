"""Tests of offline body fitting, biometry, mesh export and model learning, on a simulated cohort."""

import json
from dataclasses import replace
from itertools import islice

import nibabel
import numpy as np
import pytest
import scipy.io
import smplx
import trimesh

from fetaltrack.proto import Refused
from fetaltrack.proto.keypoints import BRAIN, ELBOW_L, EYES, WRIST_L
from fetaltrack.proto.transforms import LPS_FROM_RAS, make_affine, transform_points
from fetaltrack.tools.body_model.fitting.biometry import (
    MEASUREMENT_NAMES,
    compute_circumference,
    compute_mesh_volume,
    measure_shape,
    measure_subject,
)
from fetaltrack.tools.body_model.fitting.learning import BodyModelLearner
from fetaltrack.tools.body_model.fitting.measurement_table import MeasurementTable
from fetaltrack.tools.body_model.fitting.observations import Observation, read_observations, read_subject
from fetaltrack.tools.body_model.fitting.registration import BodyRegistration
from fetaltrack.tools.body_model.fitting.shape_space import compute_robust_pca
from fetaltrack.tools.body_model.fitting.surfaces import Surface, compute_mesh_surface, extract_mask_surface
from fetaltrack.tools.body_model.fitting.unposing import unpose_surface
from fetaltrack.tools.evaluation.cohort import simulate_cohort, voxelise_mesh
from fetaltrack.tools.evaluation.scores import PoseScore
from fetaltrack.tools.io.poses import read_poses
from fetaltrack.tools.io.series import open_series
from fetaltrack.tools.simulation.motion import sample_motion
from fetaltrack.tools.viewer.report_inputs import ReportEntry
from fetaltrack.tracker import Tracker
from fetaltrack.tracker.body.growth import compute_head_circumference_mm
from fetaltrack.tracker.body.model import BodyModel


@pytest.fixture(scope="module")
def subjects(body):
    """Three simulated subjects with three poses each."""
    return list(islice(simulate_cohort(body, 3, seed=2), 3))


@pytest.fixture(scope="module")
def cohort_directory(subjects, tmp_path_factory):
    """The subjects as files: labels in voxel coordinates, and masks of 0 and 255 on a left-handed grid."""
    directory = tmp_path_factory.mktemp("cohort")
    for subject_index, subject in enumerate(subjects):
        masks_directory = directory / str(subject_index) / "masks"
        masks_directory.mkdir(parents=True)
        joint_coord = []
        scans = subject.simulate_scans(np.random.default_rng(0))
        for frame_index, (keypoints_mm, mask, lps_from_voxel) in enumerate(scans):
            lps_from_flipped = lps_from_voxel @ make_affine(np.diag([-1, 1, 1]), [len(mask) - 1, 0, 0])
            image = nibabel.Nifti1Image(255 * mask[::-1].astype("u1"), LPS_FROM_RAS @ lps_from_flipped)
            nibabel.save(image, masks_directory / f"{frame_index}.nii")
            joint_coord.append(1 + transform_points(np.linalg.inv(lps_from_flipped), keypoints_mm[:15]).T[[1, 0, 2]])
        scipy.io.savemat(masks_directory.with_name("labels.mat"), {"joint_coord": joint_coord})
    return directory


@pytest.fixture
def track_sample(loaded_tracker, sample):
    """Return a function that tracks the sample volume with a given body model."""
    return lambda body: Tracker(loaded_tracker.networks, loaded_tracker.manifest, body).step(sample[0])


def run_registration(body, observations):
    registration = BodyRegistration(body, observations)
    list(registration.run_stages())
    return registration


def test_circumference_and_volume_of_a_sphere_and_a_box():
    sphere = trimesh.creation.icosphere(4, 50)
    assert compute_circumference(sphere.vertices, sphere.faces, 30) == pytest.approx(2 * np.pi * 40, rel=0.003)
    assert compute_mesh_volume(sphere.vertices + 7, sphere.faces) == pytest.approx(4 / 3 * np.pi * 50**3, rel=0.003)
    box = trimesh.creation.box((10, 20, 30))
    assert compute_circumference(box.vertices, box.faces, 1) == pytest.approx(80)
    assert compute_mesh_volume(box.vertices, box.faces) == pytest.approx(6000)


def test_mask_surface_matches_the_voxelised_sphere():
    sphere = trimesh.creation.icosphere(3, 10)
    mask = voxelise_mesh(np.array(sphere.triangles) + [14.3, 12.1, 13.7])
    surface = extract_mask_surface(mask, make_affine(np.diag([-3, 3, 3]), [42.9, -36.3, -41.1]))
    assert np.linalg.norm(surface.points_mm, axis=1).mean() == pytest.approx(30, abs=0.2)
    assert np.sum(surface.normals * surface.points_mm / 30, axis=1).min() > 0.9


def test_unposing_inverts_skinning_exactly(subjects):
    body = subjects[0].body
    smpl = subjects[0].poses[0]
    unposed = unpose_surface(body, smpl, compute_mesh_surface(1000 * body.vertices(smpl), body.f))
    np.testing.assert_allclose(unposed.points_mm, 1000 * body.v_template, atol=1e-6)


def test_robust_pca_ignores_outlier_entries():
    rng = np.random.default_rng(0)
    true_component = rng.standard_normal(3000)
    samples = np.outer(rng.standard_normal(40), true_component) + rng.normal(0, 0.05, (40, 3000))
    samples[rng.random(samples.shape) < 0.01] += 15
    mean, (first_component, second_component) = compute_robust_pca(samples, 2)
    assert abs(np.corrcoef(first_component, true_component)[0, 1]) > 0.998
    assert second_component.std() < 0.15  # standard PCA gives 0.24
    assert abs(mean.mean()) < 0.03


def test_offline_fit_interpolates_a_gap_using_later_frames(body):
    start_mm, end_mm = islice(sample_motion(body, 30, np.random.default_rng(3)), 0, 31, 30)
    truth_mm = np.linspace(start_mm, start_mm + 0.25 * (end_mm - start_mm), 7) + np.arange(7)[:, None, None] * [6, 0, 0]
    labels_mm = truth_mm.copy()
    labels_mm[:4, BRAIN] = np.nan
    labels_mm[2:5, [WRIST_L, ELBOW_L]] = np.nan
    observations = [Observation.from_labels(index, keypoints_mm) for index, keypoints_mm in enumerate(labels_mm)]
    errors_mm = np.linalg.norm(run_registration(body, observations).keypoints_mm - truth_mm, axis=2)
    assert errors_mm[2:5, WRIST_L].max() < 5


def test_measurements_without_mask_coverage_are_none(body, subjects):
    def crop_surface_to_face(observation):
        surface = observation.surface
        is_near_eyes = np.linalg.norm(surface.points_mm - observation.keypoints_mm[EYES].mean(0), axis=1) < 25
        return replace(observation, surface=Surface(surface.points_mm[is_near_eyes], surface.normals[is_near_eyes]))

    observations = list(map(crop_surface_to_face, subjects[0].simulate_frames(np.random.default_rng(0))))
    measurements = measure_subject(run_registration(body, observations))
    assert [name for name, measurement in measurements.items() if measurement] == ["femur_length_mm"]


def test_measurements_are_flagged_by_age_and_by_intravolume_motion(body):
    keypoints_mm = 1000 * body.keypoint_regressor @ body.compute_shaped_vertices(body.interpolate_betas(30))
    observation = Observation.from_labels(0, keypoints_mm)
    registration = run_registration(body, [observation])
    flags = [MeasurementTable(registration, weeks).list_flags("femur_length_mm") for weeks in (22, 30, 38, None)]
    assert flags == [["above the expected range"], [], ["below the expected range"], []]
    registration = run_registration(body, [replace(observation, is_motion_corrupted=True)])
    assert MeasurementTable(registration, 30).serialize_fields()["femur_length_mm"]["flags"] == ["motion-corrupted"]


def test_head_is_measured_in_a_real_scan_whose_body_is_out_of_view(public_data, tracker, body):
    [volume] = open_series(public_data / "fetal-epi/ep2d_10.nii.gz")
    result = tracker.track_volume(volume)
    observation = ReportEntry(result.pose, volume, lambda: result.body_mask_logits).build_observation()
    circumference = measure_subject(run_registration(body, [observation]))["head_circumference_mm"]
    assert circumference.value == pytest.approx(compute_head_circumference_mm(26), rel=0.2)


def test_measure_command_with_and_without_masks(cohort_directory, subjects, run_in_process, tmp_path):
    labels_path = cohort_directory / "0/labels.mat"
    run_in_process("measure", labels_path, "--masks", cohort_directory / "0/masks", "--out", tmp_path / "out.json")
    measurements = json.loads((tmp_path / "out.json").read_text())
    true_body = subjects[0].body
    expected_values = measure_shape(true_body, 1000 * true_body.v_template)
    np.testing.assert_allclose([measurements[name]["value"] for name in MEASUREMENT_NAMES], expected_values, rtol=0.08)
    assert all(measurements[name]["sd"] > 0 for name in MEASUREMENT_NAMES)
    assert run_in_process("measure", labels_path).stdout.count("not measured") == 4


def test_exported_mat_file_uses_the_voxel_grid_of_the_masks(cohort_directory, run_in_process, tmp_path):
    labels_path = cohort_directory / "0/labels.mat"
    masks_path = cohort_directory / "0/masks"
    run_in_process("fit", labels_path, "--masks", masks_path, "--export", "mat", "--out", tmp_path / "poses.jsonl")
    input_coordinates = scipy.io.loadmat(labels_path)["joint_coord"]
    exported_coordinates = scipy.io.loadmat(tmp_path / "poses.mat")["joint_coord"]
    assert np.median(np.abs(exported_coordinates - input_coordinates)) < 1


def test_masks_with_another_frame_count_or_position_are_refused(cohort_directory, tmp_path):
    coordinates = scipy.io.loadmat(cohort_directory / "0/labels.mat")["joint_coord"]
    for invalid_coordinates, message in (coordinates[:2], "has 2 frames"), (coordinates + 200, "not aligned"):
        scipy.io.savemat(tmp_path / "labels.mat", {"joint_coord": invalid_coordinates})
        with pytest.raises(Refused, match=message):
            read_observations(tmp_path / "labels.mat", cohort_directory / "0/masks")


def test_replay_fit_and_meshes_give_a_subject_model_and_meshes(sample, body, track_sample, run_in_process, tmp_path):
    volume, truth_mm = sample
    fitted_path = tmp_path / "fitted.jsonl"
    subject_model_path = tmp_path / "subject.npz"
    nibabel.save(nibabel.Nifti1Image(volume.data, LPS_FROM_RAS @ volume.lps_from_voxel), tmp_path / "scan.nii")
    run_in_process("replay", tmp_path / "scan.nii", "--out", tmp_path / "scan.jsonl", "--masks")
    inputs = tmp_path / "scan.jsonl", "--masks", tmp_path / "scan_desc-body_probseg.nii.gz"
    run_in_process("fit", *inputs, "--out", fitted_path, "--shape-out", subject_model_path)
    [fitted_pose] = read_poses(fitted_path)
    assert np.median(PoseScore.from_pose(fitted_pose, truth_mm).errors_mm) < 4

    for mesh_format, unit_mm in ("ply", 1), ("glb", 1000):
        run_in_process("meshes", fitted_path, "--out", tmp_path / mesh_format, "--format", mesh_format)
        posed_mesh = trimesh.load_mesh(tmp_path / mesh_format / f"00000.{mesh_format}", process=False)
        np.testing.assert_allclose(unit_mm * posed_mesh.vertices, 1000 * body.vertices(fitted_pose.smpl), atol=0.01)
        assert trimesh.load_mesh(tmp_path / mesh_format / f"canonical.{mesh_format}").is_volume

    subject_model = BodyModel.load(subject_model_path)
    tracked_shape_m = subject_model.compute_shaped_vertices(track_sample(subject_model).smpl.betas)
    fitted_shape_m = body.compute_shaped_vertices(fitted_pose.smpl.betas)
    assert 1000 * np.abs(tracked_shape_m - fitted_shape_m).mean() < 1


def test_learning_resumes_and_gives_a_model_that_fits_better_and_tracks(
    cohort_directory, subjects, body, sample, track_sample, run_in_process, tmp_path
):
    model_path = tmp_path / "body.npz"
    checkpoint_path = tmp_path / "body.npz.checkpoint"
    run_in_process("learn-body", cohort_directory, "--out", model_path, "--rounds", 1)
    second_run = run_in_process("learn-body", cohort_directory, "--out", model_path, "--rounds", 2, "--force")
    assert "resuming after round 1" in second_run.stderr
    cohort = [read_subject(directory) for directory in sorted(cohort_directory.iterdir())]
    assert BodyModelLearner(body, cohort, checkpoint_path).last_completed_round == 2
    cohort[0][0].surface.points_mm[0] += 3
    with pytest.raises(Refused, match="another cohort"):
        BodyModelLearner(body, cohort, checkpoint_path)

    learned_body = BodyModel.load(model_path)
    observations = subjects[1].simulate_frames(np.random.default_rng(1))

    def compute_surface_error_mm(model):
        smpl = run_registration(model, observations).poses[0]
        model_surface = compute_mesh_surface(1000 * model.vertices(smpl), model.f)
        return np.median(model_surface.tree.query(observations[0].surface.points_mm)[0])

    assert compute_surface_error_mm(learned_body) < compute_surface_error_mm(body) - 0.1
    assert smplx.SMPL("", data_struct=smplx.utils.Struct(**vars(learned_body)))().vertices.isfinite().all()
    assert PoseScore.from_pose(track_sample(learned_body), sample[1]).head_found


def test_evaluate_body_command_reports_the_surface_error(run_in_process, tmp_path):
    run_in_process("evaluate-body", "--out", tmp_path / "study.json", "--subjects", 3, "--unseen", 1, "--frames", 2)
    errors_by_component_count = json.loads((tmp_path / "study.json").read_text())["components"]
    assert 0.3 < errors_by_component_count["10"]["surface_mm"] < 4
