"""The registry of engines, and the functions that create them. Each runtime is imported only when it is requested."""

import ctypes
import sys
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple

from .. import BatchSizes, Engine, EngineUnavailableError, Precision, Runner
from .padded_batch import PaddedBatchRunner
from .sparse import SparseEngine

# File names in a model directory.
NETWORK_FILE = "network.onnx"  # the keypoint network
WEIGHTS_FILE = "weights.npz"  # its torch weights
TRACKING_NETWORK_FILE = "tracking_network.onnx"  # an optional, smaller keypoint network
TRACKING_WEIGHTS_FILE = "tracking_weights.npz"  # its torch weights
REFINEMENT_FILE = "close_up.onnx"
HEAD_FILE = "head.onnx"


class EngineSpec(NamedTuple):
    """The runtime and settings that an engine name selects."""

    runtime: Literal["tensorrt", "onnxruntime", "torch", "openvino"]
    extra: str | None = None
    """The optional dependency group of this package that installs the runtime."""
    on_gpu: bool = False
    precision: Precision = "fastest float"
    """Used only by OpenVINO."""


ENGINES = {
    "tensorrt": EngineSpec("tensorrt", "gpu", on_gpu=True),
    "onnxruntime-cuda": EngineSpec("onnxruntime", "gpu", on_gpu=True),
    "torch-cuda": EngineSpec("torch", "train", on_gpu=True),
    "openvino-int8": EngineSpec("openvino", precision="int8"),
    "openvino": EngineSpec("openvino"),
    "openvino-f32": EngineSpec("openvino", precision="float32"),
    "onnxruntime-cpu": EngineSpec("onnxruntime", "gpu"),
    "torch-cpu": EngineSpec("torch", "train"),
}
"""All engines by name, fastest first."""
AUTO_ENGINE_ORDER = ("tensorrt", "onnxruntime-cuda", "torch-cuda", "openvino-int8", "openvino")
"""The engines that `--engine auto` tries, in order."""


def create_engine(name: str, model_directory: Path, is_tracking_network: bool = False) -> Engine:
    """Load the keypoint network in `model_directory` on the engine `name`, a key of `ENGINES`.

    `is_tracking_network` selects the directory's smaller network instead. Raise `EngineUnavailableError` or
    `ModuleNotFoundError` if this machine lacks a requirement of the engine.
    """
    onnx_path = model_directory / (TRACKING_NETWORK_FILE if is_tracking_network else NETWORK_FILE)
    weights_path = model_directory / (TRACKING_WEIGHTS_FILE if is_tracking_network else WEIGHTS_FILE)
    spec = ENGINES[name]
    if spec.runtime == "openvino":
        from .openvino_engine import OpenVinoEngine

        return OpenVinoEngine(onnx_path, spec.precision)
    if spec.runtime == "torch":
        if spec.on_gpu and not has_cuda_driver():  # importing torch would cost seconds and hundreds of megabytes
            raise EngineUnavailableError("an NVIDIA GPU and its driver")
        from ..networks.keypoint_network import KeypointNetwork
        from .torch_runner import TopKNetwork, TorchRunner

        network = TopKNetwork(KeypointNetwork.load(weights_path))
        return SparseEngine(TorchRunner(network, spec.on_gpu, use_float16=spec.on_gpu))
    return SparseEngine(_create_onnx_runner(spec, onnx_path, is_keypoint_network=True))


def create_runner(name: str, path: Path) -> Runner:
    """Load the refinement or head network in the ONNX file `path` on the runtime of the engine `name`.

    GPU runtimes use float32 here, because these networks are too small to run faster in float16.
    """
    spec = ENGINES[name]
    if spec.runtime == "openvino":
        from .openvino_engine import OpenVinoEngine

        return OpenVinoEngine(path, spec.precision)
    if spec.runtime == "torch":
        from ..networks.head import HeadNetwork
        from ..networks.refinement import RefinementNetwork
        from .torch_runner import TorchRunner

        network = HeadNetwork.load(path) if path.name == HEAD_FILE else RefinementNetwork.load(path)
        return TorchRunner(network, spec.on_gpu, use_float16=False)
    return _create_onnx_runner(spec, path, is_keypoint_network=False)


def create_batch_runner(name: str, path: Path, batch_sizes: BatchSizes) -> Runner:
    """Do the same as `create_runner`, but accept batches of any size."""
    spec = ENGINES[name]
    if spec.runtime == "openvino":
        from .openvino_engine import OpenVinoEngine

        return PaddedBatchRunner({size: OpenVinoEngine(path, spec.precision, size) for size in batch_sizes.compiled})
    return PaddedBatchRunner({batch_sizes.exported: create_runner(name, path)})


def compute_model_fingerprint(model_directory: Path) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of the ONNX files in `model_directory`."""
    onnx_bytes = b"".join(path.read_bytes() for path in sorted(model_directory.glob("*.onnx")))
    return sha256(onnx_bytes).hexdigest()[:12]


def has_cuda_driver() -> bool:
    """Return True if the NVIDIA driver is installed and finds a GPU. This imports no inference runtime."""
    try:
        return bool(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def _create_onnx_runner(spec: EngineSpec, path: Path, is_keypoint_network: bool) -> Runner:
    import onnx

    from .half_precision import convert_to_half_precision
    from .topk import append_topk_outputs

    use_float16 = spec.on_gpu and is_keypoint_network
    model = convert_to_half_precision(path) if use_float16 else onnx.load(path)
    if is_keypoint_network:
        model = append_topk_outputs(model)
    if spec.runtime == "tensorrt":
        from .tensorrt_runner import TensorRtRunner

        return TensorRtRunner(model, use_float16)
    from .onnxruntime_runner import OnnxRuntimeRunner

    return OnnxRuntimeRunner(model, spec.on_gpu, use_float16)
