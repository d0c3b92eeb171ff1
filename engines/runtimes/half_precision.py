"""Conversion of an ONNX model to float16. TensorRT networks are strongly typed, so the graph sets the precision."""

from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper


def convert_to_half_precision(onnx_path: Path) -> ModelProto:
    """Return the model in `onnx_path` with float16 weights, and casts that keep its inputs and outputs float32."""
    model = onnx.load(onnx_path)
    graph = model.graph
    # ONNX requires the scales of a Resize node to be float32.
    resize_inputs = {name for node in graph.node if node.op_type == "Resize" for name in node.input}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in resize_inputs:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))

    half_names = {value.name: f"{value.name}_half" for value in (*graph.input, *graph.output)}
    for node in graph.node:
        node.input[:] = [half_names.get(name, name) for name in node.input]
        node.output[:] = [half_names.get(name, name) for name in node.output]
    for value in graph.input:
        graph.node.insert(0, helper.make_node("Cast", [value.name], [half_names[value.name]], to=TensorProto.FLOAT16))
    for value in graph.output:
        graph.node.append(helper.make_node("Cast", [half_names[value.name]], [value.name], to=TensorProto.FLOAT))
    del graph.value_info[:]  # it still declares the intermediate tensors as float32
    return model
