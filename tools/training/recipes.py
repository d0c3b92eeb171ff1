"""Training recipes: the learning-rate schedule, optimizer, heatmap loss and augmentation."""

from dataclasses import dataclass
from math import cos, floor, log2, pi
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

from .intensity_augmentation import augment_contrast, augment_gain, augment_texture
from .optimizer import NetworkOptimizer, create_adamw, create_muon

_WARM_UP_STEPS = 100
_COSINE_CYCLE_COUNT = 3
_LARGE_CROP_SIDE = 80  # voxels; the centre of such a crop is barely affected by zero padding


@dataclass(frozen=True)
class Recipe:
    """The recipe of the shipped weights."""

    steps: int
    batch_size: int = 6
    """New crops per step."""
    learning_rate: float = 2.5e-3
    real_fraction: float = 0.25
    """The fraction of samples that come from real scans."""
    decay_fraction: float = 0.5
    """The final fraction of the steps, over which the learning rate decays linearly to zero."""
    crop_side: int = 64
    """In voxels."""
    repeats: int = 1
    """How often a sample is used on average. The replay buffer makes each batch that many times as large."""
    refinement_batch_size: int = 128
    """New patches per step of the refinement network."""
    head_batch_size: int = 40
    """New crops per step of the head network."""

    gaussian_sd: ClassVar[float] = 0.0
    """The SD of Gaussian heatmap targets in voxels, or 0 for a network that outputs logits."""
    compositing_probability: ClassVar[float] = 0.5
    """The probability that the tissue around a crop's fetus is replaced by that of a real scan."""

    def list_crop_sides(self) -> list[int]:
        """Return the crop sides in voxels from which each batch draws one. One batch in five has large crops."""
        large_side = max(self.crop_side, min(self.crop_side + 24, _LARGE_CROP_SIDE))
        return 4 * [self.crop_side] + [large_side]

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate at the 0-based `step`: a linear warm-up, a plateau and a linear decay."""
        warm_up = (step + 1) / _WARM_UP_STEPS
        decay = (1 - step / self.steps) / self.decay_fraction
        return self.learning_rate * min(warm_up, 1, decay)

    def create_optimizer(self, network: nn.Module) -> NetworkOptimizer:
        """Return the optimizer for `network`."""
        return create_muon(network)

    def compute_heatmap_loss(self, heatmaps: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the loss of each voxel of `heatmaps` against `targets`, multiplied by `weights`."""
        return functional.binary_cross_entropy_with_logits(heatmaps, targets, weights, reduction="none")

    def augment_intensity(self, images: Tensor, body_masks: Tensor, is_real: Tensor) -> Tensor:
        """Return augmented `images`. The parameters are those of `augment_texture`."""
        return augment_contrast(augment_texture(images, body_masks, is_real))


@dataclass(frozen=True)
class PaperRecipe(Recipe):
    """The recipe of Xu et al. 2019."""

    learning_rate: float = 5e-3

    gaussian_sd: ClassVar[float] = 2.0
    compositing_probability: ClassVar[float] = 0.0

    def list_crop_sides(self) -> list[int]:
        """Return `crop_side` alone."""
        return [self.crop_side]

    def compute_learning_rate(self, step: int) -> float:
        """Return the rate at `step` of cosine annealing with warm restarts. Each cycle is twice as long as the last."""
        elapsed = 1 + (2**_COSINE_CYCLE_COUNT - 1) * step / self.steps
        cycle_progress = elapsed / 2 ** floor(log2(elapsed)) - 1
        return self.learning_rate * (1 + cos(pi * cycle_progress)) / 2

    def create_optimizer(self, network: nn.Module) -> NetworkOptimizer:
        """Return AdamW for `network`."""
        return create_adamw(network, weight_decay=1e-4)

    def compute_heatmap_loss(self, heatmaps: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the squared error of each voxel of `heatmaps` against `targets`, multiplied by `weights`."""
        return (heatmaps - targets).square() * weights

    def augment_intensity(self, images: Tensor, body_masks: Tensor, is_real: Tensor) -> Tensor:
        """Return `images` with a random gain."""
        return augment_gain(images)


RECIPES = {"shipped": Recipe, "paper": PaperRecipe}
"""The recipes by their `--recipe` value."""
