"""The TensorRT runner for NVIDIA GPUs, with a cached plan, pinned buffers, a dedicated stream and CUDA graphs."""

from math import prod

import numpy as np
import tensorrt as trt
from onnx import ModelProto, helper

from . import cuda
from .tensorrt_plan import get_max_shape, load_cached_engine


class TensorRtRunner:
    """Runs `model`, whose first input alone may change shape. `is_float16` only labels the precision in `name`."""

    def __init__(self, model: ModelProto, is_float16: bool) -> None:
        gpu = cuda.get_current_gpu()
        self.name = f"tensorrt-{gpu.capability}-{'f16' if is_float16 else 'f32'}"
        # The logger and the runtime must outlive the engine.
        self._logger = trt.Logger(trt.Logger.WARNING)
        self._runtime = trt.Runtime(self._logger)
        self._engine = load_cached_engine(trt, self._logger, self._runtime, model.SerializeToString(), gpu)
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise RuntimeError("TensorRT could not create an execution context; the GPU may be out of memory")
        self._stream = cuda.Stream()

        # Allocate each input and output buffer once, at its maximum shape.
        tensors = [*model.graph.input, *model.graph.output]
        self._tensor_names = [tensor.name for tensor in tensors]
        self._input_count = len(model.graph.input)
        self._set_input_shape(get_max_shape(self._engine.get_tensor_shape(self._tensor_names[0])))
        self._buffers = [
            cuda.Buffer(prod(shape), helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type))
            for tensor, shape in zip(tensors, self._shapes, strict=True)
        ]
        for name, buffer in zip(self._tensor_names, self._buffers, strict=True):
            if not self._context.set_tensor_address(name, buffer.device_address):
                raise RuntimeError(f"TensorRT rejected the buffer address of tensor {name}")

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Run the model on `inputs`, and return its outputs in graph order, valid until the next call."""
        if inputs[0].shape != self._shapes[0]:
            self._set_input_shape(inputs[0].shape)
        host_arrays = [
            buffer.host_array[: prod(shape)].reshape(shape)
            for buffer, shape in zip(self._buffers, self._shapes, strict=True)
        ]
        for host_array, values in zip(host_arrays, inputs, strict=False):
            host_array[:] = values
        self._run_count_at_shape += 1
        # The first run at a shape cannot be captured, and many shapes are used only once.
        if self._run_count_at_shape == 2:
            self._stream.capture_graph(self._enqueue_inference)
        if not self._stream.launch_graph():
            self._enqueue_inference()
        self._stream.synchronize()
        return host_arrays[self._input_count :]

    def _set_input_shape(self, shape: tuple[int, ...]) -> None:
        self._stream.destroy_graph()
        self._run_count_at_shape = 0
        if not self._context.set_input_shape(self._tensor_names[0], shape):
            raise RuntimeError(f"TensorRT rejected the input shape {shape}")
        self._shapes = [tuple(self._context.get_tensor_shape(name)) for name in self._tensor_names]

    def _enqueue_inference(self) -> None:
        transfers = list(zip(self._buffers, map(prod, self._shapes), strict=True))
        for buffer, element_count in transfers[: self._input_count]:
            buffer.copy_to_device(element_count, self._stream)
        if not self._context.execute_async_v3(int(self._stream.handle)):
            raise RuntimeError("TensorRT could not run the network")
        for buffer, element_count in transfers[self._input_count :]:
            buffer.copy_to_host(element_count, self._stream)
