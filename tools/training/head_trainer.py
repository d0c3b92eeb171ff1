"""Trains the head network: all of it, or only its brain-mask branch."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import IterableDataset

from ...engines.networks.compact import CompactHourglass
from ...engines.networks.head import HeadNetwork
from ...engines.runtimes.registry import HEAD_FILE
from ...proto.transforms import compute_lps_from_head
from ...tracker.body.growth import estimate_head_scale
from ...tracker.head import crop
from ...tracker.image.image import Image
from .auxiliary_trainer import AuxiliaryTrainer
from .datasets import RealDataset, SyntheticDataset
from .head_crops import CROP_SHAPE, HeadCrops
from .intensity_augmentation import augment_contrast
from .recipes import Recipe

_LABEL_PRECISION = 0.02  # in radians or feature voxels; a floor for the predicted errors
_MASK_LAYERS = ("middle_up", "mask")  # no pose output depends on these


class HeadTrainer(AuxiliaryTrainer[HeadNetwork]):
    """Trains the network that predicts the head's pose and scale, their errors, its presence and the brain mask."""

    onnx_file = HEAD_FILE
    checkpoint_file = "head_checkpoint.pt"
    input_names: ClassVar = ["crop"]
    loss_names: ClassVar[tuple[str, ...]] = "head pose", "votes", "predicted error", "presence", "brain mask"

    def initialize_backbone(self, keypoint_layers: nn.Module) -> None:
        """Copy matching `keypoint_layers` into an untrained network, which would otherwise memorize the real heads."""
        if not (self.loop.step or self._initial_path) and isinstance(keypoint_layers, CompactHourglass):
            self.network.copy_backbone_weights(keypoint_layers)

    def _create_network(self) -> HeadNetwork:
        return HeadNetwork(crop.SIDE_VOXELS, crop.OFFSET)

    def _create_batches(self, synthetic: SyntheticDataset, real: RealDataset | None) -> IterableDataset:
        return HeadCrops(synthetic, real, self.loop.recipe, self.loop.step, is_mask_only=False)

    def _create_inputs(self, image: Image, keypoints_mm: np.ndarray) -> Sequence[np.ndarray]:
        lps_from_head, head_scale = compute_lps_from_head(keypoints_mm), estimate_head_scale(keypoints_mm)
        lps_from_crop = crop.compute_lps_from_crop(lps_from_head, head_scale)
        return (image.resample_to_grid(lps_from_crop, CROP_SHAPE).data[None, None],)

    def _compute_losses(self, *batch: Tensor) -> Tensor:
        images, true_poses, is_head, masks, mask_weights = batch
        outputs, mask_logits, votes = self.loop.run_forward(self.network, augment_contrast(images))
        rotation_error, translation_error, scale_error = _compute_pose_errors(outputs, true_poses)
        # The logarithm rewards halving a small error as much as halving a large one.
        pose_loss = torch.log(rotation_error + 0.12) + 0.5 * torch.log(translation_error + 0.15) + 3 * scale_error

        vote_weights = functional.avg_pool3d(masks[:, None], crop.FEATURE_STRIDE // crop.MASK_STRIDE).flatten(1)
        vote_rotation, vote_translation, vote_scale = _compute_pose_errors(votes, true_poses[..., None])
        vote_errors = 2 * vote_rotation + 0.5 * vote_translation + vote_scale
        vote_loss = (vote_errors * vote_weights).sum(1) / (vote_weights.sum(1) + 1e-3)

        uncertainty_loss = sum(
            (error.detach() + _LABEL_PRECISION) / outputs[:, channel].exp() + outputs[:, channel]
            for error, channel in ((rotation_error, crop.LOG_ERROR_RAD), (translation_error, crop.LOG_ERROR_OFFSET))
        )
        presence_loss = functional.binary_cross_entropy_with_logits(outputs[:, crop.HEAD_LOGIT], is_head)
        head_losses = [(loss * is_head).mean() for loss in (pose_loss, vote_loss, 0.3 * uncertainty_loss)]
        return torch.stack([*head_losses, 2 * presence_loss, _compute_mask_loss(mask_logits, masks, mask_weights)])


class BrainMaskTrainer(HeadTrainer):
    """Trains only the brain-mask branch of the head network in `initial_path`. Its pose outputs stay bit-identical."""

    checkpoint_file = "brain_mask_checkpoint.pt"
    loss_names = ("brain mask",)

    def __init__(self, output_directory: Path, recipe: Recipe, device: str, initial_path: Path) -> None:
        super().__init__(output_directory, recipe, device, initial_path)
        self._initial_model = onnx.load(initial_path)
        self.network.eval().requires_grad_(False)
        for name in _MASK_LAYERS:
            self.network.get_submodule(name).requires_grad_(True)

    def export_model(self) -> None:
        """Write the initial ONNX file with the mask layers' weights replaced, so that its int8 ranges are kept."""
        state = self.network.state_dict()
        for initializer in self._initial_model.graph.initializer:
            if initializer.name in state and initializer.name.split(".")[0] in _MASK_LAYERS:
                values = state[initializer.name].cpu().numpy()
                initializer.CopyFrom(onnx.numpy_helper.from_array(values, initializer.name))
        onnx.save(self._initial_model, self._onnx_path)

    def _create_batches(self, synthetic: SyntheticDataset, real: RealDataset | None) -> IterableDataset:
        # Real scans have no brain masks.
        return HeadCrops(synthetic, None, self.loop.recipe, self.loop.step, is_mask_only=True)

    def _compute_losses(self, *batch: Tensor) -> Tensor:
        images, _, _, masks, mask_weights = batch
        _, mask_logits, _ = self.loop.run_forward(self.network, augment_contrast(images))
        return _compute_mask_loss(mask_logits, masks, mask_weights)[None]


def _compute_mask_loss(logits: Tensor, masks: Tensor, weights: Tensor) -> Tensor:
    return 5 * functional.binary_cross_entropy_with_logits(logits[:, 0].float(), masks, weights)


def _compute_pose_errors(outputs: Tensor, true_poses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the errors of the rotation (about radians), the translation (feature voxels) and the log scale."""
    differences = outputs[:, : crop.LOG_SCALE + 1] - true_poses
    rotation_error = (differences[:, crop.AXES].square().sum(1) / 2 + 1e-6).sqrt()
    translation_error = (differences[:, crop.OFFSET].square().sum(1) + 1e-6).sqrt()
    return rotation_error, translation_error, differences[:, crop.LOG_SCALE].abs()
