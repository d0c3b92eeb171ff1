"""Extension of the keypoint network's ONNX graph with the top-k outputs that `SparseEngine` reads."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from .sparse import TOP_K

TOPK_OUTPUT_NAMES = "top_logits", "top_indices", "mask_logits", "field_vectors"
_PADDING_LOGIT = -1e4  # lower than any real logit


def append_topk_outputs(model: ModelProto) -> ModelProto:
    """Replace the outputs of `model` in place by the float32 outputs `TOPK_OUTPUT_NAMES`, and return `model`."""
    graph = model.graph
    heatmaps = graph.output[0]
    class_count = heatmaps.type.tensor_type.shape.dim[1].dim_value - 1  # the last channel is the body mask
    integer_constants = {
        "first_channel": [0],
        "channel_axis": [1],
        "mask_channel": [class_count],
        "channel_count": [class_count + 1],
        "flat_shape": [class_count, -1],
        "top_k": [TOP_K],
    }
    constants = {name: np.array(value, np.int64) for name, value in integer_constants.items()}
    # TopK fails if a heatmap has fewer than TOP_K voxels, so every heatmap is padded.
    constants["padding"] = np.full((class_count, TOP_K), _PADDING_LOGIT, np.float32)
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    graph.node.extend([
        helper.make_node("Slice", [heatmaps.name, "first_channel", "mask_channel", "channel_axis"], ["class_logits"]),
        helper.make_node("Slice", [heatmaps.name, "mask_channel", "channel_count", "channel_axis"], ["mask_logits"]),
        helper.make_node("Reshape", ["class_logits", "flat_shape"], ["flat_logits"]),
        helper.make_node("Concat", ["flat_logits", "padding"], ["padded_logits"], axis=1),
        helper.make_node("TopK", ["padded_logits", "top_k"], ["top_logits", "top_indices_int64"]),
        helper.make_node("Cast", ["top_indices_int64"], ["top_indices"], to=TensorProto.FLOAT),
    ])  # fmt: skip
    del graph.output[:]
    graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in TOPK_OUTPUT_NAMES)
    return model
