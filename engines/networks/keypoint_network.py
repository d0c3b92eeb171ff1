"""A wrapper that gives every keypoint architecture the same outputs, and saves and loads its weights."""

from dataclasses import dataclass, fields
from math import pi
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .compact import CompactHourglass
from .full_resolution import FullResolutionNetwork, build_hourglass_backbone, build_unet_backbone

GAUSSIAN_HEIGHT = 10.0
"""Amplitude of the Gaussian targets. Xu et al. 2019 give none; a larger one improves the ratio to optimizer noise."""
_FULL_RESOLUTION_BACKBONES = {"hourglass": build_hourglass_backbone, "unet": build_unet_backbone}
_COMPACT_WIDTH_FACTORS = {"compact": (3, 6), "slim": (4, 8)}  # channels at strides 4 and 8, as multiples of `width`
_OUTPUT_STRIDE = 2  # input voxels per voxel of the output heatmaps, along each axis
_INITIAL_LOGIT = -9.0  # initial heatmap bias, low because nearly all target voxels are zero
_MIN_PROBABILITY, _MAX_PROBABILITY = 1e-4, 0.99  # pooled heatmaps are clamped to this range to keep the logit finite


@dataclass(frozen=True)
class NetworkConfig:
    """The architecture selected by `train --network --width --recipe`. The field names are keys of `weights.npz`."""

    kind: str = "compact"
    """One of "compact", "slim", "hourglass" and "unet"."""
    width: int = 16
    """Feature channels at the highest resolution."""
    gaussian_sd: float = 0.0
    """SD, in voxels, of Gaussian heatmap targets as in Xu et al. 2019. Zero for a network that predicts logits."""

    @property
    def output_type(self) -> Literal["logits", "gaussians"]:
        """The meaning of the architecture's raw heatmap values."""
        return "gaussians" if self.gaussian_sd > 0 else "logits"

    @property
    def stride(self) -> int:
        """Input voxels per voxel of the architecture's raw heatmaps, along each axis."""
        return 1 if self.kind in _FULL_RESOLUTION_BACKBONES else 2


class KeypointNetwork(nn.Module):
    """The architecture selected by `config`, with its raw heatmaps converted to logits at stride 2."""

    def __init__(self, config: NetworkConfig, heatmap_count: int, field_channel_count: int) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.layers: CompactHourglass | FullResolutionNetwork
        if build_backbone := _FULL_RESOLUTION_BACKBONES.get(config.kind):
            self.layers = FullResolutionNetwork(build_backbone(width), width, heatmap_count, field_channel_count)
        else:
            middle_factor, coarse_factor = _COMPACT_WIDTH_FACTORS[config.kind]
            widths = width, middle_factor * width, coarse_factor * width
            self.layers = CompactHourglass(heatmap_count, field_channel_count, widths)
        # `peak_integral` is the sum of one keypoint's raw heatmap values, times the input voxels per raw heatmap voxel.
        with torch.no_grad():
            self.layers.fields.weight.mul_(0.1)
            if config.output_type == "gaussians":
                self.layers.get_parameter("heatmaps.bias").zero_()
                self.layers.heatmaps.weight.mul_(0.1)
                peak_integral = GAUSSIAN_HEIGHT * (2 * pi * config.gaussian_sd**2) ** 1.5
            else:
                self.layers.get_parameter("heatmaps.bias").fill_(_INITIAL_LOGIT)
                peak_integral = config.stride**3
        # `chance_from_mean` converts average-pooled heatmaps to probabilities. Keypoint probabilities are summed over
        # an output voxel. The last heatmap is the body mask, which stays an average.
        channel_scales = [_OUTPUT_STRIDE**3 / peak_integral] * (heatmap_count - 1) + [1.0]
        self.chance_from_mean = nn.Buffer(torch.tensor(channel_scales).view(1, -1, 1, 1, 1))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Map the (n, 1, i, j, k) `image` to heatmap logits at stride 2 and vector fields at stride 4."""
        heatmaps, vector_fields = self.layers(image)
        if self.config.output_type == "logits":
            if self.config.stride == _OUTPUT_STRIDE:
                return heatmaps, vector_fields
            heatmaps = heatmaps.sigmoid()
        probability = functional.avg_pool3d(heatmaps, _OUTPUT_STRIDE // self.config.stride) * self.chance_from_mean
        return probability.clamp(_MIN_PROBABILITY, _MAX_PROBABILITY).logit(), vector_fields

    @classmethod
    def load(cls, path: Path) -> "KeypointNetwork":
        """Build the network from the configuration and the weights in the .npz file `path`."""
        with np.load(path) as file:
            arrays = dict(file)
        config = NetworkConfig(**{field.name: arrays.pop(field.name).item() for field in fields(NetworkConfig)})
        network = cls(config, len(arrays["heatmaps.bias"]), len(arrays["fields.bias"]))
        network.layers.load_state_dict({name: torch.from_numpy(value) for name, value in arrays.items()})
        return network

    def save(self, path: Path) -> None:
        """Write the configuration and the weights to the .npz file `path`, with kernels in float16 to save space."""
        state = {name: value.half() if value.ndim > 1 else value for name, value in self.layers.state_dict().items()}
        arrays = {name: value.cpu().numpy() for name, value in state.items()}
        np.savez(path, allow_pickle=False, **vars(self.config), **arrays)
