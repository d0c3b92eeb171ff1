"""Export of torch networks to ONNX files."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import optimizer
from onnxscript.rewriter import rewrite
from onnxscript.rewriter.rules.common import remove_optional_bias_from_conv_rule
from torch import Tensor, nn

from .runtimes.openvino_engine import RANGES_KEY, measure_input_ranges


def export_onnx(
    network: nn.Module, path: Path, output_names: list[str], calibration_images: Sequence[np.ndarray] = ()
) -> None:
    """Write a keypoint `network` with the given `output_names` to `path`, for input sides that are multiples of 8.

    The (i, j, k) `calibration_images` give the activation ranges. Without them, the file cannot run in int8.
    """
    dynamic_sides = {axis: 8 * torch.export.Dim(name, min=1, max=64) for axis, name in enumerate("ijk", 2)}
    example_inputs = {"image": torch.zeros(1, 1, 32, 40, 48)}
    model = _trace_network(network, example_inputs, output_names=output_names, dynamic_shapes=(dynamic_sides,))
    _save_with_ranges(model, path, [(image[None, None],) for image in calibration_images])


def export_with_weights(
    network: nn.Module, path: Path, input_names: list[str], calibration_inputs: Sequence[Sequence[np.ndarray]]
) -> None:
    """Write `network` to `path` without fusing layers, so that torch can load its weights from the file.

    Each item of `calibration_inputs` has one array per name in `input_names`. The first item fixes the input shapes,
    and all items give the activation ranges for int8 inference.
    """
    example_inputs = dict(zip(input_names, map(torch.from_numpy, calibration_inputs[0]), strict=True))
    model = _trace_network(network, example_inputs, optimize=False)
    # The exporter adds a zero bias of the wrong shape to each convolution that has no bias. Remove it.
    optimizer.fold_constants(model)
    _save_with_ranges(rewrite(model, [remove_optional_bias_from_conv_rule]), path, calibration_inputs)


def _save_with_ranges(model: onnx.ModelProto, path: Path, calibration_inputs: Sequence[Sequence[np.ndarray]]) -> None:
    """Save `model`, then measure its activation ranges on `calibration_inputs` and add them as metadata."""
    onnx.save(model, path)
    if calibration_inputs:
        onnx.helper.set_model_props(model, {RANGES_KEY: json.dumps(measure_input_ranges(path, calibration_inputs))})
        onnx.save(model, path)


def _trace_network(network: nn.Module, inputs: dict[str, Tensor], **options: Any) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns about every missing optional package
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # a deprecation internal to torch
    program = torch.onnx.export(
        network.cpu().eval(), (*inputs.values(),), input_names=[*inputs], opset_version=18, verbose=False, **options
    )
    assert program is not None
    model = program.model_proto
    # Remove the exporter's metadata, whose stack traces contain file paths of the training machine.
    graph = model.graph
    for item in graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer:
        del item.metadata_props[:]
    return model
