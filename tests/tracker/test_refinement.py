"""Keypoint refinement: patch extraction, and the accuracy of the refinement network on simulated volumes."""

import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from fetaltrack.engines.networks.refinement import RefinementNetwork
from fetaltrack.engines.runtimes.registry import REFINEMENT_FILE, create_runner
from fetaltrack.proto.keypoints import ANKLE_L, BLADDER, CONTRALATERAL_INDICES, KNEE_L
from fetaltrack.proto.transforms import make_affine, transform_points
from fetaltrack.tools.evaluation.scores import PoseScore
from fetaltrack.tracker import load_tracker
from fetaltrack.tracker.image.bias_field import correct_bias_field
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.keypoints.channels import CLASS_OF_KEYPOINT
from fetaltrack.tracker.keypoints.patches import REFINED_KEYPOINTS, compute_patch_axes, extract_patches
from fetaltrack.tracker.keypoints.refinement import KeypointRefiner
from fetaltrack.tracker.manifest import DEFAULT_MODEL_DIRECTORY


@pytest.fixture(scope="module")
def image(frames):
    volume, _ = frames[0]
    return correct_bias_field(Image(volume.data, volume.lps_from_voxel))


@pytest.fixture(scope="module")
def true_keypoints_mm(frames):
    return frames[0][1]


@pytest.fixture(scope="module")
def refiner(loaded_tracker):
    return loaded_tracker.networks.refiner


def extract_keypoint_patches(image, keypoints_mm):
    return extract_patches(image, keypoints_mm[REFINED_KEYPOINTS], compute_patch_axes(keypoints_mm))


@pytest.mark.parametrize("seed", range(6))
def test_patches_are_invariant_to_rotation_and_reflection(image, true_keypoints_mm, seed):
    rng, is_mirrored = np.random.default_rng(seed), seed % 2
    transform = make_affine(Rotation.random(rng=rng).as_matrix() * (-1) ** is_mirrored, rng.normal(0, 100, 3))
    keypoint_order = CONTRALATERAL_INDICES if is_mirrored else range(16)
    transformed_image = Image(image.data, transform @ image.lps_from_voxel)
    transformed_mm = transform_points(transform, true_keypoints_mm)[keypoint_order]

    patches = extract_keypoint_patches(transformed_image, transformed_mm)[keypoint_order[REFINED_KEYPOINTS]]

    if is_mirrored:  # a midline keypoint has no contralateral partner, so its patch is mirrored instead
        patches[BLADDER] = patches[BLADDER, :, ::-1]
    np.testing.assert_allclose(patches, extract_keypoint_patches(image, true_keypoints_mm), atol=1e-3)


def test_refinement_reduces_error_of_perturbed_keypoints(image, true_keypoints_mm, refiner):
    perturbed_mm = true_keypoints_mm + np.random.default_rng(0).normal(0, 3, true_keypoints_mm.shape)
    refined_mm = refiner.refine_keypoints(image, perturbed_mm)
    initial_error_mm = np.linalg.norm(perturbed_mm - true_keypoints_mm, axis=1).mean()
    refined_error_mm = np.linalg.norm(refined_mm - true_keypoints_mm, axis=1).mean()
    assert refined_error_mm < 0.6 * initial_error_mm


def test_missing_knee_disables_refinement_of_its_ankle_only(image, true_keypoints_mm, refiner):
    expected_mm = refiner.refine_keypoints(image, true_keypoints_mm)
    keypoints_mm = true_keypoints_mm.copy()
    keypoints_mm[KNEE_L] = np.nan
    expected_mm[[KNEE_L, ANKLE_L]] = keypoints_mm[[KNEE_L, ANKLE_L]]
    np.testing.assert_allclose(refiner.refine_keypoints(image, keypoints_mm), expected_mm, atol=1e-6)


@pytest.mark.parametrize("keypoint_count", [1, 2, 5, 7, 12, 14])
def test_refinement_of_a_subset_matches_that_of_all_keypoints(image, true_keypoints_mm, refiner, keypoint_count):
    indices = np.random.default_rng(keypoint_count).choice(15, keypoint_count, replace=False)
    shifted_mm = true_keypoints_mm + 2
    expected_mm = shifted_mm.copy()
    expected_mm[indices] = refiner.refine_keypoints(image, shifted_mm)[indices]
    np.testing.assert_allclose(refiner.refine_keypoints(image, shifted_mm, indices), expected_mm, atol=0.05)


def test_torch_network_loaded_from_onnx_matches_openvino(image, true_keypoints_mm):
    path = DEFAULT_MODEL_DIRECTORY / REFINEMENT_FILE
    network = RefinementNetwork.load(path).eval().requires_grad_(False)
    shifted_mm = true_keypoints_mm + 2
    patches = torch.from_numpy(extract_keypoint_patches(image, shifted_mm))
    predictions = network(patches, torch.from_numpy(CLASS_OF_KEYPOINT[REFINED_KEYPOINTS])).numpy()
    expected_mm = np.einsum("nij,nj->ni", compute_patch_axes(true_keypoints_mm), predictions[:, :3])

    offsets_mm, _ = KeypointRefiner(create_runner("openvino-f32", path)).predict_offsets(image, shifted_mm)

    np.testing.assert_allclose(offsets_mm, expected_mm, atol=0.1)


def test_model_without_refinement_network_tracks_with_larger_error(tracker, frames, tmp_path):
    def compute_median_error_mm(tracker):
        scores = [PoseScore.from_pose(tracker.step(volume), truth_mm) for volume, truth_mm in frames]
        return np.median([score.errors_mm for score in scores])

    shutil.copytree(DEFAULT_MODEL_DIRECTORY, tmp_path / "model", ignore=shutil.ignore_patterns(REFINEMENT_FILE))
    assert compute_median_error_mm(tracker) < compute_median_error_mm(load_tracker(tmp_path / "model")) < 3
