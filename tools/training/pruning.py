"""Structured pruning, which initializes a narrow compact hourglass from a wider one."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from ...engines.networks.compact import CompactHourglass
from ...engines.networks.layers import ResidualBlock


def copy_pruned_weights(source: CompactHourglass, destination: CompactHourglass) -> None:
    """Copy into `destination` the channels of `source` that have the largest batch-norm scales.

    Channels that residual and skip connections add together are pruned together. `destination` must not be wider.
    """
    source_blocks, destination_blocks = _list_conv_blocks(source), _list_conv_blocks(destination)
    importance: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    for block, _, output_group in source_blocks:
        importance[output_group] = importance[output_group] + block.get_parameter("1.weight").detach().abs()
    kept_channels = {"image": torch.arange(1)}
    for block, _, output_group in destination_blocks:
        kept_channels[output_group] = importance[output_group].topk(len(block.get_parameter("1.weight"))).indices

    for (block, input_group, output_group), (pruned_block, _, _) in zip(source_blocks, destination_blocks, strict=True):
        state = {
            name: value[kept_channels[output_group]] if value.ndim else value
            for name, value in block.state_dict().items()
        }
        state["0.weight"] = state["0.weight"][:, kept_channels[input_group]]
        pruned_block.load_state_dict(state)
    for head, pruned_head, input_group in (
        (source.heatmaps, destination.heatmaps, "fine"),
        (source.fields, destination.fields, "middle"),
    ):
        pruned_head.load_state_dict({"weight": head.weight[:, kept_channels[input_group]], "bias": head.bias})


def _list_conv_blocks(network: CompactHourglass) -> list[tuple[nn.Module, str, str]]:
    """Return each convolution with its batch norm, and the names of the channel groups that it reads and writes."""
    blocks: list[tuple[nn.Module, str, str]] = [
        (network.fine_in[0], "image", "fine"),
        (network.middle_in[0], "fine", "middle"),
        (network.coarse[0], "middle", "coarse"),
        (network.coarse_up, "coarse", "middle"),
        (network.middle_up, "middle", "fine"),
    ]
    for name, module in network.named_modules():
        if isinstance(module, ResidualBlock):
            level = name.replace("_", ".").split(".")[0]
            blocks += [(module.first, level, name), (module.second, name, level)]
    return blocks
