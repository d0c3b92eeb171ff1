"""Loading of torch weights from an ONNX file written by `export_with_weights`."""

from pathlib import Path

import onnx
import torch
from torch import Tensor, nn


def read_onnx_weights(path: Path) -> dict[str, Tensor]:
    """Return the initializers of the ONNX file `path`, keyed by their `state_dict` names."""
    initializers = onnx.load(path).graph.initializer
    return {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in initializers}


def load_weights(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Copy `weights`, as returned by `read_onnx_weights`, into `network`."""
    # The only scalars are the `num_batches_tracked` counters, which ONNX omits and inference does not use.
    state = {name: value if value.ndim == 0 else weights[name] for name, value in network.state_dict().items()}
    network.load_state_dict(state)
