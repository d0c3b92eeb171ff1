"""Building and caching of TensorRT plans (serialized engines).

The TensorRT module is a parameter, `trt`, so that tests can build plans with tensorrt-rtx on a machine without a GPU.
"""

import hashlib
import logging
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import MAX_INPUT_SIDE

log = logging.getLogger(__name__)

# One optimization profile covers every supported input shape, so no volume triggers a build.
_MIN_SHAPE = (1, 1, 8, 8, 8)
_OPTIMAL_SHAPE = (1, 1, 80, 120, 120)
_MAX_SHAPE = (1, 1, MAX_INPUT_SIDE, MAX_INPUT_SIDE, MAX_INPUT_SIDE)
_DYNAMIC_DIMENSION = -1


def get_max_shape(declared_shape: Sequence[int]) -> tuple[int, ...]:
    """Return the largest shape that a plan accepts for an input of `declared_shape`, in which -1 is dynamic."""
    return _MAX_SHAPE if _DYNAMIC_DIMENSION in tuple(declared_shape) else tuple(declared_shape)


def build_plan(trt: Any, logger: Any, onnx_bytes: bytes) -> bytes:
    """Build a plan for the serialized model `onnx_bytes`, with the TensorRT module `trt` and its `logger`.

    TensorRT reports most failures by return value. This function raises `RuntimeError` for each of them.
    """
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(onnx_bytes):
        raise RuntimeError(f"TensorRT cannot parse the network: {parser.get_error(0)}")
    config = builder.create_builder_config()
    image_input = network.get_input(0)
    if _DYNAMIC_DIMENSION in tuple(image_input.shape):
        profile = builder.create_optimization_profile()
        profile.set_shape(image_input.name, _MIN_SHAPE, _OPTIMAL_SHAPE, _MAX_SHAPE)
        if not profile or config.add_optimization_profile(profile) < 0:
            raise RuntimeError(f"TensorRT rejected the optimization profile for shapes {_MIN_SHAPE} to {_MAX_SHAPE}")
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("TensorRT could not build a plan; see its log messages for the cause")
    return bytes(plan)


def load_cached_engine(trt: Any, logger: Any, runtime: Any, onnx_bytes: bytes, gpu: object) -> Any:
    """Deserialize the cached plan for the model `onnx_bytes` with the TensorRT `runtime`, and return the engine.

    A missing or corrupt plan is built by `build_plan` and cached. The cache key includes the TensorRT version and
    `repr(gpu)`.
    """
    cache_key = repr(
        (trt.__version__, platform.system(), platform.machine(), gpu, _MIN_SHAPE, _OPTIMAL_SHAPE, _MAX_SHAPE)
    )
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fetaltrack")
    plan_path = cache_directory / f"{hashlib.sha256(cache_key.encode() + onnx_bytes).hexdigest()[:24]}.plan"
    if plan_path.exists() and (engine := runtime.deserialize_cuda_engine(plan_path.read_bytes())) is not None:
        return engine

    log.info("building a TensorRT plan for this network and GPU; later starts load it from %s", cache_directory)
    plan = build_plan(trt, logger, onnx_bytes)
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        # The process ID in the name lets two daemons build the same plan concurrently.
        temporary_path = plan_path.with_suffix(f".{os.getpid()}")
        temporary_path.write_bytes(plan)
        temporary_path.replace(plan_path)
    except OSError as error:
        log.warning(
            "the TensorRT plan is not cached (%s), so every start rebuilds it; "
            "set XDG_CACHE_HOME to a writable directory",
            error,
        )
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise RuntimeError("TensorRT cannot load the plan that it built")
    return engine
