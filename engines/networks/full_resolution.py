"""The full-resolution networks of Xu et al. 2019: their hourglass, and the 3D U-Net that was their baseline."""

import torch
from torch import Tensor, nn

from .layers import make_conv_block, upsample_nearest

_POOLING_LEVEL_COUNT = 3


def _make_conv_relu(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    return nn.Sequential(make_conv_block(in_channels, out_channels, kernel_size), nn.ReLU(inplace=True))


class _Bottleneck(nn.Module):
    """A residual block whose 3 x 3 x 3 convolution has half the output channels."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.body = nn.Sequential(
            _make_conv_relu(in_channels, hidden_channels, 1),
            _make_conv_relu(hidden_channels, hidden_channels, 3),
            nn.Conv3d(hidden_channels, out_channels, 1),
        )
        self.skip = nn.Identity() if in_channels == out_channels else nn.Conv3d(in_channels, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features) + self.skip(features)


class _HourglassLevel(nn.Module):
    """One resolution of the hourglass, which contains the `depth` lower resolutions."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.skip = _Bottleneck(width, width)
        inner = _HourglassLevel(width, depth - 1) if depth > 1 else _Bottleneck(width, width)
        self.low = nn.Sequential(nn.MaxPool3d(2), _Bottleneck(width, width), inner, _Bottleneck(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return self.skip(features) + upsample_nearest(self.low(features))


class _UNetLevel(nn.Module):
    """One resolution of the U-Net, which contains the `depth` lower resolutions."""

    def __init__(self, in_channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = nn.Sequential(_make_conv_relu(in_channels, width // 2, 3), _make_conv_relu(width // 2, width, 3))
        self.low: nn.Module | None = None
        if depth:
            self.low = nn.Sequential(nn.MaxPool3d(2), _UNetLevel(width, 2 * width, depth - 1))
            self.up = nn.Sequential(_make_conv_relu(3 * width, width, 3), _make_conv_relu(width, width, 3))

    def forward(self, features: Tensor) -> Tensor:
        features = self.down(features)
        if self.low is None:
            return features
        return self.up(torch.cat([features, upsample_nearest(self.low(features))], 1))


def build_hourglass_backbone(width: int) -> nn.Module:
    """Build a feature extractor with `width` channels at every resolution, and additive skip connections."""
    stem_width = width // 2
    return nn.Sequential(
        _make_conv_relu(1, stem_width, 5),
        _Bottleneck(stem_width, stem_width),
        _Bottleneck(stem_width, width),
        _HourglassLevel(width, _POOLING_LEVEL_COUNT),
        _Bottleneck(width, width),
        _make_conv_relu(width, width, 1),
    )


def build_unet_backbone(width: int) -> nn.Module:
    """Build a feature extractor with `width` channels that double at each pooling, and concatenated skips."""
    return _UNetLevel(1, width, _POOLING_LEVEL_COUNT)


class FullResolutionNetwork(nn.Module):
    """Output layers on a `backbone` with `width` channels.

    The vector fields are an addition to the paper's networks. The tracker needs them to distinguish left from right.
    """

    def __init__(self, backbone: nn.Module, width: int, heatmap_count: int, field_channel_count: int) -> None:
        super().__init__()
        self.features = backbone
        self.heatmaps = nn.Conv3d(width, heatmap_count, 1)
        self.fields = nn.Conv3d(width, field_channel_count, 4, 4)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Map the (n, 1, i, j, k) `image` to heatmaps at stride 1 and vector fields at stride 4."""
        features = self.features(image)
        return self.heatmaps(features), self.fields(features)
