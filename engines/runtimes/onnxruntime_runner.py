"""The ONNX Runtime runner, for CUDA or the CPU."""

import os
from functools import lru_cache

import numpy as np
from onnx import ModelProto

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must precede the import, or ONNX Runtime uploads usage events

import onnxruntime

from .. import EngineUnavailableError

_MAX_CACHED_SESSIONS = 8  # one per input shape: the planned crops and the latest full fields of view


class OnnxRuntimeRunner:
    """Runs `model` on CUDA if `on_gpu`, otherwise on the CPU. `is_float16` only labels the precision in `name`."""

    def __init__(self, model: ModelProto, on_gpu: bool, is_float16: bool) -> None:
        self._provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
        if self._provider not in onnxruntime.get_available_providers():
            raise EngineUnavailableError('onnxruntime-gpu instead of onnxruntime; run pip install ".[gpu]"')
        if on_gpu:
            onnxruntime.preload_dlls()
        self._on_gpu = on_gpu
        self._model_bytes = model.SerializeToString()
        self._input_names = [value.name for value in model.graph.input]
        # A CUDA session replans every convolution when its input shape changes, so each shape gets its own session.
        self._get_session = lru_cache(_MAX_CACHED_SESSIONS)(lambda input_shape: self._create_session())
        self.name = f"onnxruntime-{'cuda' if on_gpu else 'cpu'}-{'f16' if is_float16 else 'f32'}"

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Run the model on `inputs`, and return its outputs in graph order."""
        session = self._get_session(inputs[0].shape if self._on_gpu else None)
        return session.run(None, dict(zip(self._input_names, inputs, strict=True)))

    def _create_session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # The default exhaustive search for convolution algorithms would stall tracking at every new crop shape.
        provider_options = {"cudnn_conv_algo_search": "HEURISTIC"} if self._on_gpu else {}
        session = onnxruntime.InferenceSession(self._model_bytes, options, [(self._provider, provider_options)])
        session.disable_fallback()
        if self._provider not in session.get_providers():  # without a GPU, it silently creates a CPU session
            raise RuntimeError("ONNX Runtime cannot use a CUDA device")
        return session
