"""The head network, which regresses the head pose from a cubic crop around an initial estimate."""

from pathlib import Path

import torch
from torch import Tensor, nn

from .compact import CompactHourglass
from .layers import ResidualBlock, make_conv_block, make_encoder_stage, upsample_nearest
from .onnx_weights import load_weights, read_onnx_weights

_FINE_WIDTH, _MIDDLE_WIDTH, _COARSE_WIDTH = 16, 48, 96  # feature channels at strides 2, 4 and 8
_CONTEXT_WIDTH = 16  # input channels of the global context convolution
_VOTE_STRIDE = 4  # input voxels per voting voxel, along each axis
_VOTE_CHANNEL_COUNT = 16  # length of one prediction; tracker/head defines its layout


class HeadNetwork(nn.Module):
    """A dense voting regressor for crops of `side` voxels along each axis.

    Each output voxel predicts the complete head pose, and the result is their softmax-weighted mean. An occluded eye or
    a saturation band therefore corrupts only the local votes. `offset_channels` selects the three vote channels that
    hold a position, which each voxel predicts relative to itself.

    The layer names match those of `CompactHourglass`, so that training can start from that network's weights.
    """

    def __init__(self, side: int, offset_channels: slice) -> None:
        super().__init__()
        self.fine_in = make_encoder_stage(1, _FINE_WIDTH, kernel_size=4)
        self.middle_in = make_encoder_stage(_FINE_WIDTH, _MIDDLE_WIDTH, kernel_size=2)
        self.coarse = make_encoder_stage(_MIDDLE_WIDTH, _COARSE_WIDTH, kernel_size=2)
        # `whole` is the global context branch: one kernel covers the entire crop. Its stride must stay 1, because
        # OpenVINO computes a wrong result in bfloat16 when the stride equals this kernel size.
        global_conv = nn.Sequential(
            nn.Conv3d(_CONTEXT_WIDTH, _COARSE_WIDTH, side // 8, bias=False), nn.BatchNorm3d(_COARSE_WIDTH)
        )
        self.whole = nn.Sequential(
            make_conv_block(_COARSE_WIDTH, _CONTEXT_WIDTH, 1), nn.ReLU(inplace=True), global_conv
        )
        self.coarse_up = make_conv_block(_COARSE_WIDTH, _MIDDLE_WIDTH, 1)
        self.middle_out = ResidualBlock(_MIDDLE_WIDTH)
        self.middle_up = make_conv_block(_MIDDLE_WIDTH, _FINE_WIDTH, 1)
        self.votes = nn.Conv3d(_MIDDLE_WIDTH, _VOTE_CHANNEL_COUNT + 1, 1)  # the last channel is the vote's weight logit
        self.mask = nn.Conv3d(_FINE_WIDTH, 1, 1)
        with torch.no_grad():
            self.votes.weight.mul_(0.1)
            self.get_parameter("whole.2.1.weight").fill_(0.1)

        # `places` holds the position of each voting voxel relative to the crop centre, in the offset channels.
        vote_side = side // _VOTE_STRIDE
        coordinates = torch.arange(vote_side) - (vote_side - 1) / 2
        voxel_positions = torch.zeros(_VOTE_CHANNEL_COUNT, vote_side**3)
        voxel_positions[offset_channels] = torch.cartesian_prod(coordinates, coordinates, coordinates).T
        self.places = nn.Buffer(voxel_positions)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map the (n, 1, side, side, side) `crops` to predictions, brain mask logits and votes.

        Their shapes are (n, 16), (n, 1, side/2, side/2, side/2) and (n, 16, voting voxels).
        """
        fine = self.fine_in(crops)
        middle = self.middle_in(fine)
        coarse = self.coarse(middle)
        coarse = (coarse + self.whole(coarse)).relu_()
        middle = self.middle_out(middle + upsample_nearest(self.coarse_up(coarse)))
        mask_logits = self.mask((fine + upsample_nearest(self.middle_up(middle))).relu_())
        voxel_outputs = self.votes(middle).float().flatten(2)
        votes = voxel_outputs[:, :-1] + self.places
        vote_weights = voxel_outputs[:, -1:].softmax(2)
        return (votes * vote_weights).sum(2), mask_logits, votes

    @classmethod
    def load(cls, path: Path) -> "HeadNetwork":
        """Build the network from the weights in the ONNX file `path`."""
        weights = read_onnx_weights(path)
        # `offset_channels` is arbitrary here, because the stored weights overwrite the buffer that depends on it.
        network = cls(side=8 * weights["whole.2.0.weight"].shape[-1], offset_channels=slice(3))
        load_weights(network, weights)
        return network

    def copy_backbone_weights(self, hourglass: CompactHourglass) -> None:
        """Copy the weights of the layers that `hourglass` also has. Copy nothing if the layer widths differ."""
        state = self.state_dict()
        common_weights = {name: value for name, value in hourglass.state_dict().items() if name in state}
        if all(value.shape == state[name].shape for name, value in common_weights.items()):
            self.load_state_dict(common_weights, strict=False)
