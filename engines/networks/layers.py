"""Layers common to all the networks."""

from torch import Tensor, nn
from torch.nn import functional


def make_conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    """Return a 3D convolution and its batch normalization, padded so that each side shrinks by exactly `stride`."""
    padding = (kernel_size - stride) // 2
    convolution = nn.Conv3d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(out_channels))


def make_encoder_stage(in_channels: int, out_channels: int, kernel_size: int, block_count: int = 1) -> nn.Sequential:
    """Return a stride-2 convolution of `kernel_size` and a ReLU, followed by `block_count` residual blocks."""
    return nn.Sequential(
        make_conv_block(in_channels, out_channels, kernel_size, stride=2),
        nn.ReLU(inplace=True),
        *(ResidualBlock(out_channels) for _ in range(block_count)),
    )


def upsample_nearest(features: Tensor) -> Tensor:
    """Upsample the (n, channels, i, j, k) `features` by 2 along each spatial axis, by repeating voxels."""
    return functional.interpolate(features, scale_factor=2.0)


class ResidualBlock(nn.Module):
    """Two 3 x 3 x 3 convolutions with `width` channels and an identity skip connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = make_conv_block(width, width, 3)
        self.second = make_conv_block(width, width, 3)

    def forward(self, features: Tensor) -> Tensor:
        """Map the (n, width, i, j, k) `features` to a tensor of the same shape."""
        return (features + self.second(self.first(features).relu_())).relu_()
