"""The confirmation of a head detection by the atlas of real heads."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fetaltrack.proto.keypoints import HEAD, KEYPOINTS
from fetaltrack.proto.transforms import compute_lps_from_head, compute_pose_distance, make_affine
from fetaltrack.tools.evaluation.conditions import convert_to_labelled_image
from fetaltrack.tools.evaluation.rotating_head import SeriesOptions, generate_rotating_head_series
from fetaltrack.tools.io.labels.landmarks import read_landmarks
from fetaltrack.tracker.head.atlas import ATLAS_PATH, load_head_atlas
from fetaltrack.tracker.head.landmark_fusion import fuse_with_eye_landmarks
from fetaltrack.tracker.head.regressor import HeadPrediction
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.image.preprocessing import preprocess_image


@pytest.fixture(scope="module")
def held_out_scans(public_data):
    """The first scan of each fetus that is not in the atlas, with its normalized image."""
    scans = read_landmarks(public_data / "fetal-epi")
    first_scans = (convert_to_labelled_image(next(scan for scan in scans if scan.exam == exam)) for exam in "dek")
    return [(scan, preprocess_image(scan.image).image) for scan in first_scans]


def create_rotated_head(scan, rotation_deg):
    """Return a detection whose pose is the labelled one of `scan`, rotated by the vector `rotation_deg`."""
    rotation = make_affine(Rotation.from_rotvec(rotation_deg, degrees=True).as_matrix(), np.zeros(3))
    prediction = HeadPrediction(compute_lps_from_head(scan.keypoints_mm) @ rotation, scan.head_scale)
    return fuse_with_eye_landmarks(prediction, scan.keypoints_mm, are_eyes_reliable=False)


@pytest.mark.parametrize("rotation_deg", [(30, 0, 0), (-30, 0, 0), (0, 30, 0), (0, -20, 20)])
def test_a_tilted_detection_is_corrected_with_its_eyes(held_out_scans, rotation_deg):
    for scan, image in held_out_scans:
        head = load_head_atlas().confirm_head(image, create_rotated_head(scan, rotation_deg), is_confident=False)
        assert compute_pose_distance(head.lps_from_head, compute_lps_from_head(scan.keypoints_mm))[1] < 15
        keypoints_mm = np.zeros((len(KEYPOINTS), 3))
        keypoints_mm[HEAD] = head.keypoints_mm
        np.testing.assert_allclose(compute_lps_from_head(keypoints_mm), head.lps_from_head, atol=1e-3)


@pytest.mark.parametrize("rotation_deg", [(180, 0, 0), (0, 180, 0), (0, 0, 180), (0, 0, 90)])
def test_an_uncertain_detection_in_a_wrong_orientation_is_rejected(held_out_scans, rotation_deg):
    for scan, image in held_out_scans:
        assert load_head_atlas().confirm_head(image, create_rotated_head(scan, rotation_deg), False) is None


def test_only_a_confident_detection_stands_where_the_atlas_does_not_match(held_out_scans):
    scan, image = held_out_scans[0]
    noise = Image(np.random.default_rng(0).uniform(0.5, 1.5, image.data.shape).astype("f4"), image.lps_from_voxel)
    head = create_rotated_head(scan, (0, 0, 0))
    assert load_head_atlas().confirm_head(noise, head, is_confident=True) is head
    assert load_head_atlas().confirm_head(noise, head, is_confident=False) is None


def test_an_uncertain_detection_in_a_diffusion_weighted_volume_is_confirmed_only_if_correct(held_out_scans):
    scan, _ = held_out_scans[0]
    options = SeriesOptions(2, max_rotation_deg=0, max_translation_mm=0, voxel_mm=3, snr=8, band_depth=0, b_value=1000)
    volume = list(generate_rotating_head_series(scan, 0, options))[1].volume
    image = preprocess_image(Image(volume.data, volume.lps_from_voxel)).image
    assert load_head_atlas().confirm_head(image, create_rotated_head(scan, (0, 0, 0)), is_confident=False)
    assert load_head_atlas().confirm_head(image, create_rotated_head(scan, (90, 0, 0)), is_confident=False) is None


def test_the_documented_command_reproduces_the_shipped_atlas(run_in_process, public_data, tmp_path):
    run_in_process("learn-atlas", public_data / "fetal-epi", "--hold-out", "d,e,k", "--out", tmp_path / "atlas.npz")
    with np.load(tmp_path / "atlas.npz") as built, np.load(ATLAS_PATH) as shipped:
        np.testing.assert_array_equal(built["head_from_voxel"], shipped["head_from_voxel"])
        assert np.abs(built["data"] - shipped["data"]).mean() < 0.002


def test_the_maternal_bladder_is_not_taken_for_a_small_head(tracker, public_data):
    """In two of these volumes both networks prefer the bladder, because the head lies in a signal void."""
    scan = next(scan for scan in read_landmarks(public_data / "fetal-epi") if scan.volume.series == "ep2d_26.nii.gz")
    series = list(generate_rotating_head_series(convert_to_labelled_image(scan), 1060, SeriesOptions(scale=0.75)))
    for volume, true_pose in series[3::3]:
        tracker.reset()
        head = tracker.prescribe(volume).pose.head
        assert not head.valid or compute_pose_distance(head.lps_from_part, true_pose)[0] < 10


def test_a_head_that_both_networks_rotate_by_180_degrees_is_invalid(tracker, public_data):
    scan = [scan for scan in read_landmarks(public_data / "fetal-epi") if scan.exam == "d"][1]
    volume, true_pose = list(generate_rotating_head_series(convert_to_labelled_image(scan), seed=22))[8]
    head = tracker.prescribe(volume).pose.head
    assert not head.valid or compute_pose_distance(head.lps_from_part, true_pose)[1] < 25
