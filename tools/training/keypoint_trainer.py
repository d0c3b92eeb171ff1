"""Trains the keypoint network and, on the same batches, the smaller tracking network."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...engines.export import export_onnx
from ...engines.networks.compact import CompactHourglass
from ...engines.networks.keypoint_network import KeypointNetwork, NetworkConfig
from ...engines.runtimes.registry import NETWORK_FILE, TRACKING_NETWORK_FILE, TRACKING_WEIGHTS_FILE, WEIGHTS_FILE
from ...proto import Refused
from ...tracker.image.network_grid import resample_network_input
from ...tracker.keypoints.channels import BODY_MASK, FIELD_CHANNEL_COUNT, HEATMAP_COUNT
from ...tracker.manifest import Manifest, TrainingExample
from .annotations import CUBE_SYMMETRIES, CropAnnotations
from .datasets import RealDataset, SyntheticDataset, simulate_calibration_scans
from .keypoint_crops import KeypointCrops
from .loop import TrainingLoop
from .pruning import copy_pruned_weights
from .recipes import RECIPES, Recipe
from .targets import TargetRenderer

TRACKING_CONFIG = NetworkConfig("slim", 8)
"""The tracking network, which has 8, 32 and 64 features."""
_TRACKING_KEY_PREFIX = "tracking_"
_MASK_LOSS_WEIGHT = 0.0005  # per input voxel
_FIELD_LOSS_WEIGHT = 0.12
_DISTILLATION_WEIGHT = 0.5  # the fraction of the tracking network's targets that the keypoint network's outputs make up


class KeypointTrainer:
    """Trains a network of `config` into `output_directory`.

    It resumes the run in that directory, or else starts from the model directory `start_from`, or else from random
    weights. It also trains a tracking network if that run or model has one, or if `add_tracking_network` is set.
    """

    def __init__(
        self,
        output_directory: Path,
        recipe: Recipe,
        config: NetworkConfig,
        device: str,
        start_from: Path | None,
        add_tracking_network: bool = False,
    ) -> None:
        torch.manual_seed(0)
        self._directory = output_directory
        self.loop = TrainingLoop(output_directory / "checkpoint.pt", recipe, device)
        self.network = KeypointNetwork(config, HEATMAP_COUNT, FIELD_CHANNEL_COUNT)
        self.tracking_network: KeypointNetwork | None = None
        self._manifest = Manifest(SyntheticDataset.voxel_range_mm, SyntheticDataset.weeks_range, [], [])
        if checkpoint := self.loop.checkpoint:
            _check_config(output_directory, NetworkConfig(**checkpoint["design"]), config)
            self._manifest = Manifest.from_dict(checkpoint["manifest"])
            self.network.layers.load_state_dict(checkpoint["network"])
            add_tracking_network |= f"{_TRACKING_KEY_PREFIX}network" in checkpoint
        elif (output_directory / NETWORK_FILE).exists():
            raise Refused(f"{output_directory} holds a model but no checkpoint to resume; choose another --out")
        elif start_from:
            self._manifest = Manifest.load(start_from)
            self.network = KeypointNetwork.load(start_from / WEIGHTS_FILE)
            _check_config(start_from, self.network.config, config)
            if (start_from / TRACKING_WEIGHTS_FILE).exists():
                self.tracking_network = KeypointNetwork.load(start_from / TRACKING_WEIGHTS_FILE)
        if add_tracking_network and not self.tracking_network:
            self.tracking_network = self._prune_network()

        self.loss_names: tuple[str, ...] = ("heatmaps", "mask", "fields")
        self.loop.add_network(self.network.layers)
        if self.tracking_network:
            self.loss_names += tuple(f"tracking {name}" for name in self.loss_names)
            self.loop.add_network(self.tracking_network.layers, _TRACKING_KEY_PREFIX)
        self._renderers = {side: TargetRenderer(side, config, self.loop.device) for side in recipe.list_crop_sides()}
        self._rng = np.random.default_rng(self.loop.step)
        output_directory.mkdir(parents=True, exist_ok=True)

    def freeze_stem(self) -> None:
        """Keep the weights of the first layers of both networks fixed."""
        for network in self._list_networks():
            if not isinstance(network.layers, CompactHourglass):
                raise Refused(f"--freeze-stem needs --network compact, not {network.config.kind}")
            network.layers.fine_in.eval().requires_grad_(False)

    def freeze_keypoint_network(self) -> None:
        """Keep all weights of the keypoint network fixed, so that only the tracking network is trained."""
        if not self.tracking_network:
            raise Refused("--freeze-keypoint-network leaves nothing to train; add --tracking-network")
        self.network.layers.eval().requires_grad_(False)

    def compile_networks(self) -> None:
        """Compile both networks with `torch.compile` at their first step."""
        for network in self._list_networks():
            network.layers.compile(dynamic=False)

    def run_steps(self, synthetic: SyntheticDataset, real: RealDataset | None, worker_count: int) -> Iterator[Tensor]:
        """Train on `synthetic` and `real` with `worker_count` loader processes, and yield each step's losses."""
        self._record_training_data(synthetic, real)
        config = self.network.config
        batches = KeypointCrops(synthetic, real, self.loop.recipe, config.stride, seed=self.loop.step)
        metadata = {"manifest": self._manifest.to_dict(), "design": vars(config)}
        return self.loop.run_steps(batches, worker_count, self._compute_losses, **metadata)

    def export_model(self) -> None:
        """Write the networks and the manifest, which makes the output directory a model directory."""
        images = [resample_network_input(image).data for image, _ in simulate_calibration_scans()]
        file_names = (WEIGHTS_FILE, NETWORK_FILE), (TRACKING_WEIGHTS_FILE, TRACKING_NETWORK_FILE)
        for network, (weights_file, onnx_file) in zip(self._list_networks(), file_names, strict=False):
            network.save(self._directory / weights_file)
            # The reloaded network is on the CPU and uncompiled, and has the rounded weights that torch engines use.
            reloaded = KeypointNetwork.load(self._directory / weights_file)
            export_onnx(reloaded, self._directory / onnx_file, ["heatmap_logits", "field_vectors"], images)
        self._manifest.save(self._directory)

    def _list_networks(self) -> list[KeypointNetwork]:
        return [self.network, self.tracking_network] if self.tracking_network else [self.network]

    def _prune_network(self) -> KeypointNetwork:
        """Return a tracking network that is initialized with the most important channels of the keypoint network."""
        tracking_network = KeypointNetwork(TRACKING_CONFIG, HEATMAP_COUNT, FIELD_CHANNEL_COUNT)
        source, destination, config = self.network.layers, tracking_network.layers, self.network.config
        is_compact = isinstance(source, CompactHourglass) and isinstance(destination, CompactHourglass)
        if not is_compact or config.output_type != "logits" or config.width < NetworkConfig.width:
            raise Refused("--tracking-network needs --network compact, --recipe shipped and a --width of at least 16")
        copy_pruned_weights(source, destination)  # type: ignore[arg-type]
        return tracking_network

    def _record_training_data(self, synthetic: SyntheticDataset, real: RealDataset | None) -> None:
        """Add the exams, the fingerprints and the supported ranges of both datasets to the manifest."""
        manifest = self._manifest
        scans = real.examples if real else []
        examples: list[TrainingExample] = [*scans, *synthetic.examples]
        manifest = replace(
            manifest,
            real_exams=sorted({*manifest.real_exams, *(scan.exam for scan in scans)}),
            motion_exams=sorted({*manifest.motion_exams, *(motion.exam for motion in synthetic.examples)}),
            fingerprints=sorted({*manifest.fingerprints, *(example.fingerprint for example in examples)}),
        )
        if self.loop.recipe.steps:  # weights that are only copied keep their supported ranges
            manifest = replace(manifest, voxel_mm=synthetic.voxel_range_mm, gestational_weeks=synthetic.weeks_range)
        self._manifest = manifest

    def _compute_losses(
        self, images: Tensor, body_masks: Tensor, has_mask: Tensor, is_real: Tensor, *annotation_tensors: Tensor
    ) -> Tensor:
        """Augment one batch of `KeypointCrops`, and return the losses that `loss_names` names."""
        side = images.shape[-1]
        # Each step applies a new symmetry, so a replayed crop is seen in another orientation.
        symmetry = CUBE_SYMMETRIES[self._rng.integers(len(CUBE_SYMMETRIES))]
        images, body_masks = symmetry.transform_volumes(images), symmetry.transform_volumes(body_masks)
        annotations = symmetry.transform_annotations(CropAnnotations(*annotation_tensors), side)
        images = self.loop.recipe.augment_intensity(images, body_masks, is_real)
        heatmap_targets, heatmap_weights = self._renderers[side].render_heatmaps(annotations, body_masks, has_mask)
        field_targets, field_weights = self._renderers[side].render_fields(annotations)

        losses = []
        for network in self._list_networks():
            heatmaps, fields = self.loop.run_forward(network.layers, images)
            heatmaps, fields = heatmaps.float().contiguous(), fields.float().reshape(field_targets.shape)
            voxel_losses = self.loop.recipe.compute_heatmap_loss(heatmaps, heatmap_targets, heatmap_weights)
            heatmap_losses = voxel_losses.sum((0, 2, 3, 4))
            losses += [
                heatmap_losses[:BODY_MASK].sum(),
                _MASK_LOSS_WEIGHT * network.config.stride**3 * heatmap_losses[BODY_MASK],
                _FIELD_LOSS_WEIGHT * ((fields - field_targets).square() * field_weights).sum(),
            ]
            if network is self.network and self.tracking_network:
                heatmap_targets = heatmap_targets.lerp(heatmaps.detach().sigmoid(), _DISTILLATION_WEIGHT)
                field_targets = field_targets.lerp(fields.detach(), _DISTILLATION_WEIGHT)
        return torch.stack(losses) / len(images)


def _check_config(source: Path, stored: NetworkConfig, requested: NetworkConfig) -> None:
    if stored != requested:
        recipe = next(name for name, recipe in RECIPES.items() if recipe.gaussian_sd == stored.gaussian_sd)
        raise Refused(f"{source} was trained with --network {stored.kind} --width {stored.width} --recipe {recipe}")
