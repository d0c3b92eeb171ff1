"""Keypoint stabilization: static keypoints do not jitter, and a movement is detected without delay."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import fft
from scipy.ndimage import affine_transform, fourier_shift, gaussian_filter, shift
from scipy.spatial.transform import Rotation

from fetaltrack.proto.keypoints import ANKLE_L, HIP_L, KNEE_L
from fetaltrack.proto.pose import get_keypoint_array
from fetaltrack.proto.transforms import make_affine, normalize_vectors
from fetaltrack.tools.io.labels.landmarks import read_single_volume
from fetaltrack.tools.simulation.series import AcquisitionProtocol, SimulatedSeries
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.image.network_grid import reflect_network_input
from fetaltrack.tracker.image.template_matching import TemplatePatches
from fetaltrack.tracker.keypoints.stabilizer import KeypointSet, KeypointStabilizer

LPS_FROM_VOXEL = np.diag([3.0, 3, 3, 1])


def make_noisy_copy(volume, index):
    noise_sd = 0.03 * np.percentile(volume.data, 99)
    data = np.abs(np.random.default_rng(index).normal(volume.data, noise_sd))
    return replace(volume, index=index, data=data.astype(np.float32))


def make_texture(seed):
    return 4 * gaussian_filter(np.random.default_rng(seed).standard_normal((40, 40, 40)), 1.5).astype(np.float32)


@pytest.mark.parametrize("noise_sd", [0.0, 0.03, 0.2])
def test_template_matching_measures_translation_and_distinguishes_change_from_noise(noise_sd):
    rng = np.random.default_rng(0)

    def make_noisy_image(data):
        return Image(rng.normal(data, noise_sd).astype(np.float32), LPS_FROM_VOXEL)

    points_mm = np.array([[60.0, 60, 60], [30, 80, 50], [-500, 0, 0]])  # the last is outside the image
    templates = TemplatePatches.extract_patches(make_noisy_image(make_texture(1)), points_mm)
    assert np.abs(templates.estimate_shifts_mm(make_noisy_image(make_texture(1)))).max() < 0.5
    assert np.isnan(templates.estimate_shifts_mm(make_noisy_image(make_texture(2)))).all()
    if noise_sd < 0.1:
        translated = make_noisy_image(shift(make_texture(1), (0.4, 0, -0.2), mode="nearest"))
        np.testing.assert_allclose(templates.estimate_shifts_mm(translated)[:2], [[1.2, 0, -0.6]] * 2, atol=0.3)


@pytest.mark.parametrize("noise_sd", [0.0, 0.2])
@pytest.mark.parametrize("rotation_deg", [0, 25, 90])
def test_template_matching_uses_patient_coordinates(noise_sd, rotation_deg):
    rng = np.random.default_rng(0)
    rotation = Rotation.from_euler("z", rotation_deg, degrees=True).as_matrix()
    centre = np.full(3, 19.5)
    old_from_new_voxel = make_affine(rotation, centre - rotation @ centre + [2.5, -1.5, 0.3])

    def acquire_moved_view(texture):
        data = affine_transform(texture, old_from_new_voxel, mode="nearest")
        return Image(rng.normal(data, noise_sd).astype(np.float32), LPS_FROM_VOXEL @ old_from_new_voxel)

    points_mm = rng.uniform(45, 75, (20, 3))
    first_image = Image(rng.normal(make_texture(1), noise_sd).astype(np.float32), LPS_FROM_VOXEL)
    templates = TemplatePatches.extract_patches(first_image, points_mm)
    assert np.abs(templates.estimate_shifts_mm(acquire_moved_view(make_texture(1)))).max() < 0.5
    assert np.isnan(templates.estimate_shifts_mm(acquire_moved_view(make_texture(2)))).all()


def test_template_outside_the_field_of_view_does_not_match():
    uniform = np.ones((40, 40, 40), np.float32)
    templates = TemplatePatches.extract_patches(
        Image(uniform, LPS_FROM_VOXEL), np.array([[30.0, 60, 60], [90, 60, 60]])
    )
    moved = Image(uniform, make_affine(np.eye(3), np.array([50.0, 0, 0])) @ LPS_FROM_VOXEL)
    np.testing.assert_array_equal(templates.estimate_shifts_mm(moved), [[np.nan] * 3, [0] * 3])


def test_detection_replaces_static_keypoint_only_where_image_changed():
    first_image, second_image = Image(make_texture(1), LPS_FROM_VOXEL), Image(make_texture(1), LPS_FROM_VOXEL)
    second_image.data[25:] = make_texture(2)[25:]
    initial_mm = np.full((16, 3), 20.0)
    stabilizer = KeypointStabilizer()
    stabilizer.store_templates(first_image, KeypointSet.from_detection(initial_mm, np.full(16, 0.9)))
    detected_mm = initial_mm.copy()
    detected_mm[0] = [20, 95, 95]  # in the unchanged region
    detected_mm[1] = [95, 95, 95]  # in the changed region

    propagated = stabilizer.propagate_static_keypoints(second_image)
    merged = stabilizer.merge_detection(
        second_image, propagated, KeypointSet.from_detection(detected_mm, np.full(16, 0.9))
    )

    np.testing.assert_allclose(merged.keypoints_mm[:2], [initial_mm[0], detected_mm[1]], atol=1e-6)
    np.testing.assert_allclose(merged.confidence[:3], [0.45, 0.9, 0.9])


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        pytest.param("abbbb", "aabbb", id="a wrong first detection is corrected"),
        pytest.param("aaabaabaa", "aaaaaaaaa", id="occasional errors are ignored"),
        pytest.param("abababab", "aaaaaaaa", id="alternating detections cause no jitter"),
        pytest.param("abcbb", "aaabb", id="a third position does not erase the evidence"),
    ],
)
def test_repeated_detections_correct_a_keypoint_in_a_static_image(detections, expected):
    positions_mm = {"a": [30.0, 30, 30], "b": [90.0, 30, 30], "c": [30.0, 90, 30]}
    image, stabilizer, results_mm = Image(make_texture(1), LPS_FROM_VOXEL), KeypointStabilizer(), []
    for name in detections:
        detected = KeypointSet.from_detection(np.full((16, 3), 60.0), np.full(16, 0.5 if name == "c" else 0.9))
        detected.keypoints_mm[ANKLE_L] = positions_mm[name]
        merged = stabilizer.merge_detection(image, stabilizer.propagate_static_keypoints(image), detected)
        stabilizer.store_templates(image, merged)
        results_mm.append(merged.keypoints_mm[ANKLE_L])
    np.testing.assert_allclose(results_mm, [positions_mm[name] for name in expected], atol=1e-3)


def test_each_reflection_of_the_network_input_is_distinct_and_keeps_patient_coordinates():
    image = Image(make_texture(1)[:8, :16, :24].copy(), LPS_FROM_VOXEL)
    reflections = [reflect_network_input(image, index) for index in range(8)]
    assert len({reflection.data.tobytes() for reflection in reflections}) == 8
    for reflection in reflections:
        np.testing.assert_allclose(reflection.resample_to_grid(LPS_FROM_VOXEL, (8, 16, 24)).data, image.data, atol=1e-6)


@pytest.mark.parametrize("scan_name", ["ep2d_13", "ep2d_22", "ep2d_41"])
def test_noisy_copies_of_held_out_real_scan_give_static_keypoints(tracker, public_data, scan_name):
    volume = read_single_volume(public_data / "fetal-epi", f"{scan_name}.nii.gz")
    poses = [tracker.step(make_noisy_copy(volume, index)) for index in range(14)]
    displacements_mm = np.linalg.norm(np.diff([get_keypoint_array(pose) for pose in poses], axis=0), axis=2)
    assert np.mean(displacements_mm > 3) < 0.01
    assert np.sum(displacements_mm > 9, axis=0).max() <= 1  # a keypoint may correct itself, but must not oscillate
    inference_count = sum("network" in pose.timing_ms for pose in poses)
    assert 3 < inference_count < 8


def test_keypoints_stay_static_while_the_field_of_view_moves(tracker, public_data):
    volume = read_single_volume(public_data / "fetal-epi", "ep2d_22.nii.gz")
    spectrum = fft.fftn(volume.data.astype(np.float32))
    poses = []
    for index, shift_voxels in enumerate(np.random.default_rng(0).uniform(-2, 2, (8, 3))):
        data = np.abs(fft.ifftn(fourier_shift(spectrum, -shift_voxels)))
        lps_from_voxel = volume.lps_from_voxel @ make_affine(np.eye(3), shift_voxels)
        poses.append(tracker.step(make_noisy_copy(replace(volume, data=data, lps_from_voxel=lps_from_voxel), index)))
    displacements_mm = np.linalg.norm(np.diff([get_keypoint_array(pose) for pose in poses], axis=0), axis=2)
    assert np.mean(displacements_mm > 3) < 0.02


def test_knee_extension_is_detected_in_first_volume_that_shows_it(tracker):
    protocol = AcquisitionProtocol((96, 88, 80))
    flexed_series, extended_series = (SimulatedSeries(1, seed=7, weeks=29, protocol=protocol) for _ in range(2))
    hip, knee, ankle = extended_series.poses_mm[0, [HIP_L, KNEE_L, ANKLE_L]]
    extension = Rotation.from_rotvec(-25 * normalize_vectors(np.cross(knee - hip, ankle - knee)), degrees=True)
    extended_series.poses_mm[0, ANKLE_L] = knee + extension.apply(ankle - knee)
    flexed, flexed_mm = next(iter(flexed_series))
    extended, extended_mm = next(iter(extended_series))
    assert np.linalg.norm((extended_mm - flexed_mm)[ANKLE_L]) > 15

    poses = [tracker.step(make_noisy_copy(volume, index)) for index, volume in enumerate([flexed, flexed, extended])]

    assert "network" not in poses[1].timing_ms
    assert np.linalg.norm((get_keypoint_array(poses[2]) - extended_mm)[ANKLE_L]) < 6
