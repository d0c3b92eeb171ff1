"""Training batches: their targets, background compositing and the replay buffer."""

from itertools import islice

import numpy as np
import pytest
import torch
from scipy.ndimage import maximum_filter

from fetaltrack.engines.networks.keypoint_network import NetworkConfig
from fetaltrack.proto.keypoints import BRAIN, WRIST_L
from fetaltrack.tools.simulation.exam import LabelledImage
from fetaltrack.tools.training.annotations import CUBE_SYMMETRIES, CropAnnotations, SoftPeaks, annotate_crop
from fetaltrack.tools.training.compositing import composite_background
from fetaltrack.tools.training.datasets import EasySyntheticDataset, SyntheticDataset
from fetaltrack.tools.training.keypoint_crops import KeypointCrops
from fetaltrack.tools.training.recipes import Recipe
from fetaltrack.tools.training.replay_buffer import ReplayBuffer
from fetaltrack.tools.training.targets import TargetRenderer
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.keypoints.channels import BODY_MASK, KEYPOINT_CLASSES


@pytest.mark.parametrize(("dataset_type", "patch_side"), [(SyntheticDataset, 64), (EasySyntheticDataset, 32)])
def test_heatmap_targets_lie_inside_the_body_mask(dataset_type, patch_side):
    recipe = Recipe(6, batch_size=2, crop_side=patch_side)
    targets = []
    for images, masks, has_mask, _, *annotations in islice(KeypointCrops(dataset_type([]), None, recipe, 2, seed=0), 6):
        renderer = TargetRenderer(images.shape[-1], NetworkConfig())
        targets += list(renderer.render_heatmaps(CropAnnotations(*annotations), masks, has_mask)[0].numpy())
    total_mass = sum(target[:BODY_MASK].sum() for target in targets)
    mass_inside_body = sum(np.sum(target[:BODY_MASK] * maximum_filter(target[BODY_MASK], 2)) for target in targets)
    assert mass_inside_body > 0.8 * total_mass > 20


def test_an_unlabelled_keypoint_is_supervised_only_where_it_is_anatomically_impossible():
    keypoints = np.full((16, 3), np.nan)
    keypoints[BRAIN] = 30
    (heatmaps,), (loss_weights,) = TargetRenderer(64, NetworkConfig()).render_heatmaps(annotate_crop(keypoints))
    assert np.isclose(heatmaps[KEYPOINT_CLASSES.index("brain")].sum(), 1, atol=0.02)
    # The three voxels are too close to the brain, at a plausible distance from it, and too far from it.
    assert loss_weights[KEYPOINT_CLASSES.index("shoulder"), [5, 15, 31], 5, 5].tolist() == [1, 0, 1]


def test_soft_peaks_supervise_an_unlabelled_keypoint_everywhere():
    keypoints = np.random.default_rng(0).uniform(20, 70, (16, 3))
    keypoints[WRIST_L] = np.nan
    wrist = KEYPOINT_CLASSES.index("wrist")
    soft_peaks = SoftPeaks(np.full((9, 3, 3), 45.0), np.zeros((9, 3)))
    soft_peaks.masses[wrist, 0] = 0.3
    renderer = TargetRenderer(32, NetworkConfig())
    (heatmaps,), (loss_weights,) = renderer.render_heatmaps(annotate_crop(keypoints, soft_peaks))
    assert np.isclose(heatmaps[wrist].sum(), 1.3, atol=0.02)
    assert loss_weights[wrist].min() == 0.5


def test_targets_follow_the_image_under_every_cube_symmetry():
    annotations = annotate_crop(np.random.default_rng(0).uniform(10, 80, (16, 3)))
    renderer = TargetRenderer(32, NetworkConfig())
    heatmaps, fields = renderer.render_heatmaps(annotations)[0], renderer.render_fields(annotations)[0][0]
    assert len(set(CUBE_SYMMETRIES)) == 48
    for symmetry in CUBE_SYMMETRIES:
        transformed = symmetry.transform_annotations(annotations, 32)
        torch.testing.assert_close(renderer.render_heatmaps(transformed)[0], symmetry.transform_volumes(heatmaps))
        signs = torch.tensor([-1 if axis in symmetry.flipped_axes else 1 for axis in range(3)]).view(3, 1, 1, 1)
        expected_fields = symmetry.transform_volumes(signs * fields)[:, list(symmetry.axis_order)]
        torch.testing.assert_close(renderer.render_fields(transformed)[0][0], expected_fields)


def test_a_background_with_a_body_mask_contributes_no_tissue_from_inside_that_mask():
    affine = np.diag([3.0, 3, 3, 1])
    # The fetus extends far beyond its keypoints, which are all at its centre.
    fetus = (3 * np.linalg.norm(np.indices((120,) * 3, np.float32) - 60, axis=0) < 60).astype(np.float32)
    real_scan = LabelledImage(Image(1 + 10 * fetus, affine), np.full((16, 3), 180.0), 1.0, Image(fetus, affine))
    empty_crop, empty_mask = np.zeros((64,) * 3, np.float32), np.zeros((32,) * 3, np.float32)
    composite = composite_background(empty_crop, empty_mask, real_scan, np.random.default_rng(0))
    assert composite.mean() > 0.4
    assert np.mean(composite > 2) < 1e-3


def test_a_real_background_neither_covers_the_simulated_fetus_nor_contains_the_real_one():
    distances_from_fetus_mm = 3 * np.linalg.norm(np.indices((120,) * 3, np.float32) - 60, axis=0)
    real_image = Image(np.where(distances_from_fetus_mm < 35, 100, 1).astype(np.float32), np.diag([3.0, 3, 3, 1]))
    real_scan = LabelledImage(real_image, np.full((16, 3), 180.0), 1.0)
    simulated_patch = np.zeros((64,) * 3, np.float32)
    body_mask = np.zeros((32,) * 3, np.float32)
    body_mask[10:20, 10:20, 10:20] = 1
    rng = np.random.default_rng(0)
    for _ in range(5):
        composite = composite_background(simulated_patch, body_mask, real_scan, rng)
        assert composite.mean() > 0.4
        assert composite.max() < 1.01  # The real fetus has an intensity of 100.
        assert composite[22:38, 22:38, 22:38].max() < 0.01


def test_the_replay_buffer_keeps_samples_with_their_targets_and_evicts_the_oldest():
    torch.manual_seed(0)
    replay_buffer = ReplayBuffer(repeats=20, max_bytes=3 * 2 * 16)  # The capacity is three batches of two samples.
    for step in range(8):
        new_samples = torch.tensor([2 * step, 2 * step + 1])
        samples, targets = replay_buffer.extend_batch([new_samples, -new_samples])
        assert len(samples) == 40
        assert torch.equal(samples[:2], new_samples)
        assert torch.equal(targets, -samples)
        assert set(samples.tolist()) == set(range(max(2 * step - 4, 0), 2 * step + 2))
