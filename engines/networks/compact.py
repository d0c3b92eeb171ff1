"""The compact hourglass, the default keypoint network: a stride-2 stem, residual blocks and additive skips."""

from torch import Tensor, nn

from .layers import ResidualBlock, make_conv_block, make_encoder_stage, upsample_nearest


class CompactHourglass(nn.Module):
    """An encoder-decoder whose fine, middle and coarse levels have strides 2, 4 and 8, and the channels in `widths`."""

    def __init__(self, heatmap_count: int, field_channel_count: int, widths: tuple[int, int, int]) -> None:
        super().__init__()
        fine_width, middle_width, coarse_width = widths
        self.fine_in = make_encoder_stage(1, fine_width, kernel_size=4)
        self.middle_in = make_encoder_stage(fine_width, middle_width, kernel_size=2)
        self.coarse = make_encoder_stage(middle_width, coarse_width, kernel_size=2, block_count=2)
        self.coarse_up = make_conv_block(coarse_width, middle_width, 1)
        self.middle_out = ResidualBlock(middle_width)
        self.middle_up = make_conv_block(middle_width, fine_width, 1)
        self.fine_out = ResidualBlock(fine_width)
        self.heatmaps = nn.Conv3d(fine_width, heatmap_count, 1)
        self.fields = nn.Conv3d(middle_width, field_channel_count, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Map the (n, 1, i, j, k) `image` to heatmaps at stride 2 and vector fields at stride 4."""
        fine = self.fine_in(image)
        middle = self.middle_in(fine)
        coarse = self.coarse(middle)
        middle = self.middle_out(middle + upsample_nearest(self.coarse_up(coarse)))
        fine = self.fine_out(fine + upsample_nearest(self.middle_up(middle)))
        return self.heatmaps(fine), self.fields(middle)
