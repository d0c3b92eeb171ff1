"""Trains the refinement network on patches around keypoints that are displaced as the keypoint network's are."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ...engines.networks.refinement import RefinementNetwork
from ...engines.runtimes.registry import REFINEMENT_FILE
from ...proto.transforms import transform_points
from ...tracker.image.image import Image
from ...tracker.keypoints.channels import CLASS_OF_KEYPOINT, KEYPOINT_CLASSES
from ...tracker.keypoints.patches import PATCH_VOXEL_SIZES_MM, REFINED_KEYPOINTS, compute_patch_axes, extract_patches
from ..simulation.exam import LabelledImage
from .auxiliary_trainer import AuxiliaryTrainer
from .datasets import RealDataset, SyntheticDataset
from .intensity_augmentation import augment_contrast
from .recipes import Recipe
from .volume_pool import VolumePool, create_worker_rng

_REFINED_CLASSES = CLASS_OF_KEYPOINT[REFINED_KEYPOINTS]
_SAMPLES_PER_VOLUME = 14
# The SD along each axis of the keypoint network's error, for each keypoint.
_DISPLACEMENT_SD_MM = np.array(
    [[2.8 if KEYPOINT_CLASSES[index] in ("wrist", "ankle") else 1.9] for index in CLASS_OF_KEYPOINT]
)
_REAL_FRACTION_FACTOR = 0.5  # real labels are few and rounded to voxels, and this network memorizes them quickly


class RefinementTrainer(AuxiliaryTrainer[RefinementNetwork]):
    """Trains the network that predicts a keypoint's offset from a patch centre, and the error of that prediction."""

    onnx_file = REFINEMENT_FILE
    checkpoint_file = "close_up_checkpoint.pt"
    input_names: ClassVar = ["patches", "kinds"]
    loss_names = ("refinement",)

    def _create_network(self) -> RefinementNetwork:
        return RefinementNetwork(len(PATCH_VOXEL_SIZES_MM), len(KEYPOINT_CLASSES))

    def _create_batches(self, synthetic: SyntheticDataset, real: RealDataset | None) -> IterableDataset:
        return _RefinementPatches(synthetic, real, self.loop.recipe, self.loop.step)

    def _create_inputs(self, image: Image, keypoints_mm: np.ndarray) -> Sequence[np.ndarray]:
        patches = extract_patches(image, keypoints_mm[REFINED_KEYPOINTS], compute_patch_axes(keypoints_mm))
        return patches, _REFINED_CLASSES

    def _compute_losses(self, *batch: Tensor) -> Tensor:
        """Return a third of the negative log-likelihood of a three-dimensional Laplace distribution."""
        patches, classes, offsets_mm = batch
        outputs = self.loop.run_forward(self.network, augment_contrast(patches), classes)
        errors_mm = (outputs[:, :3] - offsets_mm).norm(dim=1)
        log_predicted_error = outputs[:, 3]
        return (errors_mm / log_predicted_error.exp() + log_predicted_error).mean()[None]


class _RefinementPatches(IterableDataset):
    """Yields [patches, keypoint classes, offsets in mm along the patch axes]."""

    def __init__(self, synthetic: SyntheticDataset, real: RealDataset | None, recipe: Recipe, seed: int) -> None:
        self._synthetic_pool = VolumePool(synthetic.generate_volume, _SAMPLES_PER_VOLUME)
        self._real_pool = real and VolumePool(real.generate_volume, _SAMPLES_PER_VOLUME)
        self._recipe = recipe
        self._seed = seed

    def __iter__(self) -> Iterator[list[Tensor]]:
        rng = create_worker_rng(self._seed)
        patch_count = self._recipe.refinement_batch_size
        while True:
            samples: list[tuple[np.ndarray, ...]] = []
            while sum(len(patches) for patches, *_ in samples) < patch_count:
                is_real = rng.random() < _REAL_FRACTION_FACTOR * self._recipe.real_fraction
                pool = self._real_pool if self._real_pool and is_real else self._synthetic_pool
                samples.append(_extract_displaced_patches(pool.sample_volume(rng).scan, rng))
            yield [torch.from_numpy(np.concatenate(arrays)[:patch_count]) for arrays in zip(*samples, strict=True)]


def _extract_displaced_patches(scan: LabelledImage, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return the patch, the class and the true offset of each labelled keypoint inside the image of `scan`."""
    displacement_sd_mm = _DISPLACEMENT_SD_MM * rng.lognormal(0, 0.55, _DISPLACEMENT_SD_MM.shape)
    displaced_mm = rng.normal(scan.keypoints_mm, displacement_sd_mm)
    axes = compute_patch_axes(displaced_mm) * rng.lognormal(0, 0.05)
    true_mm, centres_mm = scan.keypoints_mm[REFINED_KEYPOINTS], displaced_mm[REFINED_KEYPOINTS]
    voxels = transform_points(np.linalg.inv(scan.image.lps_from_voxel), true_mm)
    is_usable = np.isfinite(axes).all((1, 2)) & np.all((voxels > 0) & (voxels < scan.image.data.shape), axis=1)
    patches = extract_patches(scan.image, centres_mm[is_usable], axes[is_usable])
    offsets_mm = np.linalg.solve(axes[is_usable], (true_mm - centres_mm)[is_usable, :, None])[..., 0]
    return patches, _REFINED_CLASSES[is_usable], offsets_mm.astype(np.float32)
