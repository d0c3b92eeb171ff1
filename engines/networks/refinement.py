"""The keypoint refinement network, which predicts a keypoint's offset from small patches around its estimate."""

from pathlib import Path

import torch
from torch import Tensor, nn

from .layers import ResidualBlock, make_conv_block
from .onnx_weights import load_weights, read_onnx_weights

_BASE_WIDTH = 32  # feature channels of the first stage


class _ConditionedStage(nn.Module):
    """Layers common to all keypoint classes, followed by a class-specific gain and offset per channel (FiLM)."""

    def __init__(self, class_count: int, width: int, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.gain = nn.Parameter(torch.ones(class_count, width, 1, 1, 1))
        self.offset = nn.Parameter(torch.zeros(class_count, width, 1, 1, 1))

    def forward(self, features: Tensor, classes: Tensor) -> Tensor:
        features = self.layers(features)
        gain = self.gain.index_select(0, classes).to(features.dtype)
        offset = self.offset.index_select(0, classes).to(features.dtype)
        return (features * gain + offset).relu_()


class RefinementNetwork(nn.Module):
    """A convolutional regressor for patches at `scale_count` voxel sizes and `class_count` keypoint classes."""

    def __init__(self, scale_count: int, class_count: int) -> None:
        super().__init__()
        fine_width, middle_width, coarse_width = _BASE_WIDTH, 2 * _BASE_WIDTH, 4 * _BASE_WIDTH
        self.stages = nn.ModuleList(
            [
                _ConditionedStage(class_count, fine_width, make_conv_block(scale_count, fine_width, 4, 2)),
                _ConditionedStage(
                    class_count,
                    middle_width,
                    make_conv_block(fine_width, fine_width, 3),
                    nn.ReLU(inplace=True),
                    make_conv_block(fine_width, middle_width, 2, 2),
                ),
                _ConditionedStage(
                    class_count,
                    coarse_width,
                    ResidualBlock(middle_width),
                    make_conv_block(middle_width, coarse_width, 2, 2),
                ),
                _ConditionedStage(class_count, coarse_width, make_conv_block(coarse_width, coarse_width, 2, 2)),
            ]
        )
        self.readout = nn.Parameter(torch.zeros(class_count, 4, coarse_width))  # one linear output layer per class

    def forward(self, patches: Tensor, classes: Tensor) -> Tensor:
        """Map the (n, scales, 16, 16, 16) `patches` and the (n,) keypoint `classes` to (n, 4) predictions.

        Each row holds the offset in mm along the patch axes, and the logarithm of the predicted error in mm.
        """
        features = patches
        for stage in self.stages:
            features = stage(features, classes)
        return (self.readout.index_select(0, classes) * features.flatten(1)[:, None].float()).sum(2)

    @classmethod
    def load(cls, path: Path) -> "RefinementNetwork":
        """Build the network from the weights in the ONNX file `path`."""
        weights = read_onnx_weights(path)
        network = cls(scale_count=weights["stages.0.layers.0.0.weight"].shape[1], class_count=len(weights["readout"]))
        load_weights(network, weights)
        return network
