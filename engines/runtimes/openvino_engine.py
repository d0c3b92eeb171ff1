"""The OpenVINO CPU engine, in floating point or with its 3 x 3 x 3 convolutions quantized to int8."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

# Block the telemetry module. Importing OpenVINO otherwise uploads usage data and writes to the home directory.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from llvmlite.binding import get_host_cpu_features  # noqa: E402
from openvino.opset13 import constant, fake_quantize  # noqa: E402

from .. import EngineUnavailableError, Precision  # noqa: E402

RANGES_KEY = "input_ranges"
"""The ONNX metadata key that stores the result of `measure_input_ranges`, as JSON."""
_ACTIVATION_LEVEL_COUNT = 256
_WEIGHT_LEVEL_COUNT = 255  # symmetric about zero


class OpenVinoEngine:
    """Runs the model in `onnx_path` on the CPU at the given `precision`. It implements both `Engine` and `Runner`.

    `batch_size`, if given, replaces the fixed batch size with which the model was exported.
    """

    def __init__(self, onnx_path: Path, precision: Precision = "fastest float", batch_size: int | None = None) -> None:
        core = openvino.Core()
        model = core.read_model(onnx_path)
        if batch_size:
            _set_batch_size(model, batch_size)
        if precision == "int8":
            _quantize_model(model)
        settings = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        if precision == "float32":
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        compiled_model = core.compile_model(model, "CPU", settings)
        self._request = compiled_model.create_infer_request()
        float_type = compiled_model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.name = "openvino-int8" if precision == "int8" else f"openvino-{float_type}"

    def infer(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the heatmap logits and the vector fields for the (i, j, k) `image`, valid until the next call."""
        outputs = self.run(image[None, None])
        return outputs[0][0], outputs[-1][0]

    def run(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Run the model on `inputs`, and return its outputs in graph order, valid until the next call."""
        return self._request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def measure_input_ranges(onnx_path: Path, calibration_inputs: Iterable[Sequence[np.ndarray]]) -> list[list[float]]:
    """Return [minimum, maximum] of the input of each quantizable convolution in `onnx_path`.

    The ranges are measured over `calibration_inputs`, each item of which has one array per model input.
    """
    model = openvino.Core().read_model(onnx_path)
    activations = [convolution.input_value(0) for convolution in _find_quantizable_convolutions(model)]
    probe_model = openvino.compile_model(openvino.Model(activations, model.get_parameters()), "CPU")
    ranges = np.array(
        [[(values.min(), values.max()) for values in probe_model(inputs).to_tuple()] for inputs in calibration_inputs]
    )
    return np.c_[ranges[..., 0].min(0), ranges[..., 1].max(0)].tolist()


def get_cpu_name() -> str:
    """Return the product name of this machine's CPU."""
    return openvino.Core().get_property("CPU", "FULL_DEVICE_NAME").strip()


def has_avx2() -> bool:
    """Return True if the CPU supports AVX2, which int8 inference requires."""
    return bool(get_host_cpu_features().get("avx2"))


def _set_batch_size(model: openvino.Model, batch_size: int) -> None:
    """Set the first axis of every input of `model` to `batch_size`, and that of each Reshape node that fixes it."""
    exported_size = model.input(0).shape[0]
    for node in model.get_ops():
        if node.get_type_name() != "Reshape" or node.input_value(0).get_node().get_type_name() == "Constant":
            continue
        if node.output(0).shape[0] == exported_size:
            target_shape = np.array([batch_size, *list(node.output(0).shape)[1:]])
            node.input(1).replace_source_output(constant(target_shape).output(0))
    for parameter in model.get_parameters():
        parameter.set_partial_shape(openvino.PartialShape([batch_size, *list(parameter.shape)[1:]]))
    model.validate_nodes_and_infer_types()


def _has_vnni() -> bool:
    return any(get_host_cpu_features().get(name) for name in ("avx512vnni", "avxvnni"))


def _find_quantizable_convolutions(model: openvino.Model) -> list[openvino.Node]:
    """Return the 3 x 3 x 3 convolutions of `model`, sorted by name, which is the order of the stored ranges."""
    convolutions = [
        node
        for node in model.get_ordered_ops()
        if node.get_type_name() == "Convolution" and node.input_value(1).shape[-1] == 3
    ]
    return sorted(convolutions, key=lambda node: node.friendly_name)


def _quantize_model(model: openvino.Model) -> None:
    """Insert FakeQuantize nodes into `model`, per tensor for activations and per output channel for weights."""
    if not has_avx2():
        raise EngineUnavailableError("an x86 CPU with AVX2")
    # Without VNNI, the CPU sums pairs of products in 16 bits. Limiting the weights to 7 bits prevents overflow.
    weight_range_factor = np.float32(1 if _has_vnni() else 2)
    ranges = json.loads(model.get_rt_info(["framework", RANGES_KEY]).astype(str))
    for convolution, (minimum, maximum) in zip(_find_quantizable_convolutions(model), ranges, strict=True):
        high = np.float32(max(maximum, -minimum))
        low = np.float32(-high * 128 / 127 if minimum < 0 else 0)
        weights = convolution.input_value(1).get_node().data
        limit = weight_range_factor * np.abs(weights).max((1, 2, 3, 4), keepdims=True)
        quantized_input = fake_quantize(convolution.input_value(0), low, high, low, high, _ACTIVATION_LEVEL_COUNT)
        convolution.input(0).replace_source_output(quantized_input.output(0))
        quantized_weights = fake_quantize(weights, -limit, limit, -limit, limit, _WEIGHT_LEVEL_COUNT)
        convolution.input(1).replace_source_output(quantized_weights.output(0))
