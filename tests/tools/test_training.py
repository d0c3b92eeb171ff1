"""The trainers, their checkpoints, pruning and distillation."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit

from fetaltrack.engines.networks.compact import CompactHourglass
from fetaltrack.engines.networks.keypoint_network import NetworkConfig
from fetaltrack.engines.runtimes.registry import HEAD_FILE, create_runner
from fetaltrack.proto import Refused
from fetaltrack.proto.keypoints import BRAIN, HEAD, WRIST_L
from fetaltrack.proto.transforms import make_affine
from fetaltrack.tools.io.labels.joint_coord import RecordedMotion
from fetaltrack.tools.io.labels.landmarks import LabelledScan, read_landmarks, read_single_volume
from fetaltrack.tools.training import distillation
from fetaltrack.tools.training.datasets import EasySyntheticDataset, RealDataset
from fetaltrack.tools.training.head_trainer import BrainMaskTrainer, HeadTrainer
from fetaltrack.tools.training.keypoint_trainer import KeypointTrainer
from fetaltrack.tools.training.optimizer import BatchedMuon
from fetaltrack.tools.training.pruning import copy_pruned_weights
from fetaltrack.tools.training.recipes import Recipe
from fetaltrack.tools.training.refinement_trainer import RefinementTrainer
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.keypoints.channels import CLASS_OF_KEYPOINT
from fetaltrack.tracker.manifest import DEFAULT_MODEL_DIRECTORY, Manifest


class SingleFetusDataset:
    """One simulated volume, which a network can begin to fit within a test."""

    voxel_range_mm, weeks_range, examples = (3, 3), (25, 39), ()

    def __init__(self):
        self.volume = EasySyntheticDataset([]).generate_volume(np.random.default_rng(0))

    def generate_volume(self, rng):
        return self.volume

    def generate_head(self, rng):
        scan = self.volume.scan
        image = scan.image.crop_around(scan.keypoints_mm[BRAIN], np.full(3, 150))
        grid = image.lps_from_voxel, image.data.shape
        body_mask, brain_mask = (mask.resample_to_grid(*grid) for mask in (scan.body_mask, scan.brain_mask))
        return replace(scan, image=image, body_mask=body_mask, brain_mask=brain_mask)


@pytest.fixture(scope="module")
def dataset():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # parallel test workers use the other cores
    yield SingleFetusDataset()
    torch.set_num_threads(thread_count)


@pytest.fixture
def head_labelled_scan(sample):
    volume, true_mm = sample
    labels_mm = np.full_like(true_mm, np.nan, dtype=float)
    labels_mm[HEAD] = true_mm[HEAD]
    return LabelledScan(volume, "a", None, labels_mm, np.zeros(16, bool), np.zeros(16, bool))


def measure_losses(trainer, dataset):
    """Train, and return the mean losses of the first and of the last quarter of the steps."""
    losses = torch.stack(list(trainer.run_steps(dataset, None, worker_count=0))).numpy()
    quarter = len(losses) // 4
    return losses[:quarter].mean(0), losses[-quarter:].mean(0)


def test_the_keypoint_network_learns(dataset, tmp_path):
    recipe = Recipe(120, 2, learning_rate=0.02, crop_side=32)
    first, last = measure_losses(KeypointTrainer(tmp_path, recipe, NetworkConfig(width=8), "cpu", None), dataset)
    assert last[0] < 0.9 * first[0]
    assert last[1] < 0.7 * first[1]


def test_the_refinement_network_learns(dataset, tmp_path):
    recipe = Recipe(24, learning_rate=0.02, refinement_batch_size=32)
    first, last = measure_losses(RefinementTrainer(tmp_path, recipe, "cpu", None), dataset)
    assert last < 0.8 * first


def test_the_head_network_learns(dataset, tmp_path):
    recipe = Recipe(24, learning_rate=0.02, head_batch_size=10)
    first, last = measure_losses(HeadTrainer(tmp_path, recipe, "cpu", None), dataset)
    assert last.sum() < 0.9 * first.sum()
    assert last[-1] < 0.8 * first[-1]


def test_training_the_brain_mask_changes_no_pose_output(dataset, tmp_path):
    trainer = BrainMaskTrainer(tmp_path, Recipe(2, head_batch_size=2), "cpu", DEFAULT_MODEL_DIRECTORY / HEAD_FILE)
    list(trainer.run_steps(dataset, None, worker_count=0))
    trainer.export_model()
    crop = np.random.default_rng(0).random((1, 1, 32, 32, 32), np.float32)
    (old_pose, old_mask, _), (new_pose, new_mask, _) = (
        [output.copy() for output in create_runner("openvino-f32", directory / HEAD_FILE).run(crop)]
        for directory in (DEFAULT_MODEL_DIRECTORY, tmp_path)
    )
    assert np.array_equal(old_pose, new_pose)
    assert not np.array_equal(old_mask, new_mask)


@pytest.mark.parametrize("run", [1, 3, 5])
def test_the_shipped_brain_mask_covers_a_manually_drawn_one(each_tracker, public_data, run):
    stack, drawn = (
        read_single_volume(public_data / "fetal-haste", f"run-{run}_{name}.nii.gz") for name in ("T2w", "mask")
    )
    binned_stack = replace(
        stack,
        data=stack.data.astype(np.float32).reshape(160, 2, 160, 2, -1).mean((1, 3)),
        lps_from_voxel=stack.lps_from_voxel @ make_affine(np.diag([2, 2, 1]), np.array([0.5, 0.5, 0])),
    )
    logits = each_tracker.track_volume(binned_stack).compute_brain_mask_logits()
    probabilities = Image(expit(logits.data), logits.lps_from_voxel)
    predicted = probabilities.resample_to_grid(drawn.lps_from_voxel, drawn.data.shape).data > 0.5
    expected = drawn.data > 0
    assert 2 * np.sum(predicted & expected) / (predicted.sum() + expected.sum()) > 0.85


def test_a_tracking_network_is_trained_and_then_resumed_without_the_option(dataset, tmp_path):
    def create_trainer(steps, add_tracking_network):
        recipe = Recipe(steps, 2, crop_side=16)
        return KeypointTrainer(tmp_path, recipe, NetworkConfig(), "cpu", None, add_tracking_network)

    trainer = create_trainer(2, add_tracking_network=True)
    initial_weights = trainer.tracking_network.layers.heatmaps.weight.clone()
    assert [len(losses) for losses in trainer.run_steps(dataset, None, worker_count=0)] == [6, 6]
    trained_weights = trainer.tracking_network.layers.heatmaps.weight
    assert not torch.equal(trained_weights, initial_weights)
    assert torch.equal(create_trainer(3, False).tracking_network.layers.heatmaps.weight, trained_weights)


def test_a_frozen_keypoint_network_is_unchanged_while_the_tracking_network_learns(dataset, tmp_path):
    trainer = KeypointTrainer(tmp_path, Recipe(1, 2, crop_side=16), NetworkConfig(), "cpu", None, True)
    trainer.freeze_keypoint_network()
    initial_state = deepcopy(trainer.network.state_dict())
    initial_weights = trainer.tracking_network.layers.heatmaps.weight.clone()
    list(trainer.run_steps(dataset, None, worker_count=0))
    torch.testing.assert_close(trainer.network.state_dict(), initial_state, rtol=0, atol=0)
    assert not torch.equal(trainer.tracking_network.layers.heatmaps.weight, initial_weights)


def test_batched_muon_makes_the_updates_of_torch_muon():
    results = []
    for optimizer_class in torch.optim.Muon, BatchedMuon:
        torch.manual_seed(0)
        matrices = [torch.randn(shape) for shape in [(8, 24), (24, 8), (8, 24)]]
        optimizer = optimizer_class(matrices, lr=0.5, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        for _ in range(3):
            for matrix in matrices:
                matrix.grad = torch.randn_like(matrix)
            optimizer.step()
        results.append(matrices)
    torch.testing.assert_close(*results, rtol=0, atol=0.02)  # torch's rounds to bfloat16


def test_pruning_unused_channels_changes_no_output():
    torch.manual_seed(0)
    wide, narrow = CompactHourglass(10, 24, (8, 16, 24)).eval(), CompactHourglass(10, 24, (4, 8, 12)).eval()
    for module in wide.modules():
        if isinstance(module, torch.nn.BatchNorm3d):
            module.weight.data.uniform_(0.5, 2)[::2] = 0
    copy_pruned_weights(wide, narrow)
    image = torch.rand(1, 1, 16, 16, 16)
    torch.testing.assert_close(narrow(image), wide(image))


def test_teacher_targets_are_accurate_and_computed_once(head_labelled_scan, sample, tracker, monkeypatch, tmp_path):
    def load_targets():
        return list(distillation.load_teacher_targets(DEFAULT_MODEL_DIRECTORY, [head_labelled_scan], tmp_path))

    teachers = [tracker]  # a second load would fail
    monkeypatch.setattr(distillation, "load_teacher", lambda directory: teachers.pop())
    (targets,), (cached_targets,) = load_targets(), load_targets()
    np.testing.assert_array_equal(cached_targets.keypoints_mm, targets.keypoints_mm)
    assert np.array_equal(targets.keypoints_mm[HEAD], head_labelled_scan.keypoints_mm[HEAD])
    assert np.sum(np.linalg.norm(targets.keypoints_mm - sample[1], axis=1) < 10) >= 13

    # A soft peak at a keypoint must stay there through every augmentation.
    wrist = CLASS_OF_KEYPOINT[WRIST_L]
    targets.soft_peaks.positions_mm[wrist, 0] = targets.keypoints_mm[BRAIN]
    volume = RealDataset([head_labelled_scan], [targets]).generate_volume(np.random.default_rng(0))
    np.testing.assert_allclose(volume.soft_peaks.positions_mm[wrist, 0], volume.scan.keypoints_mm[BRAIN])
    assert volume.scan.body_mask.crop_around(volume.scan.keypoints_mm[BRAIN], np.full(3, 10)).data.min() > 0.9


def test_a_teacher_that_contradicts_the_labels_gives_no_targets(head_labelled_scan, tracker):
    shifted_scan = replace(head_labelled_scan, keypoints_mm=head_labelled_scan.keypoints_mm + 30)
    assert distillation.compute_teacher_targets(tracker, shifted_scan) is None


def test_a_diverged_run_stops_without_writing_a_checkpoint(dataset, tmp_path):
    trainer = KeypointTrainer(tmp_path, Recipe(1, 2, np.inf, crop_side=16), NetworkConfig(width=4), "cpu", None)
    with pytest.raises(Refused, match="diverged"):
        list(trainer.run_steps(dataset, None, worker_count=0))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("state", [{"format_version": 2}, {"step": 1}])
def test_a_checkpoint_of_another_format_is_refused(tmp_path, state):
    torch.save(state, tmp_path / "checkpoint.pt")
    with pytest.raises(Refused, match="this release reads 1"):
        KeypointTrainer(tmp_path, Recipe(1), NetworkConfig(width=4), "cpu", None)


def test_zero_steps_keep_the_supported_ranges(dataset, tmp_path):
    trainer = KeypointTrainer(tmp_path, Recipe(0), NetworkConfig(), "cpu", DEFAULT_MODEL_DIRECTORY)
    list(trainer.run_steps(dataset, None, worker_count=0))
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    assert Manifest.from_dict(checkpoint["manifest"]) == Manifest.load(DEFAULT_MODEL_DIRECTORY)


@pytest.mark.parametrize("trainer_class", [RefinementTrainer, HeadTrainer])
def test_zero_steps_keep_an_initial_file_in_the_output_directory(tmp_path, trainer_class):
    shipped_path = DEFAULT_MODEL_DIRECTORY / trainer_class.onnx_file
    trainer_class(tmp_path, Recipe(0), "cpu", shipped_path.copy_into(tmp_path)).export_model()
    assert (tmp_path / shipped_path.name).read_bytes() == shipped_path.read_bytes()


def test_the_shipped_manifest_identifies_training_exams_by_content_and_not_by_name(public_data):
    manifest, scans = Manifest.load(DEFAULT_MODEL_DIRECTORY), read_landmarks(public_data / "fetal-epi")
    assert manifest.find_training_exams(scans, manifest.real_exams) == set("abcfghij")
    renamed_scans = [replace(scan, exam="a") for scan in scans if scan.exam == "d"]
    assert not manifest.find_training_exams(renamed_scans, manifest.real_exams)
    site_motion = RecordedMotion("1.mat", "1", 30, np.ones((2, 16, 3)))
    assert not manifest.find_training_exams([site_motion], manifest.motion_exams)
