"""Wrappers for the CUDA runtime calls that the TensorRT runner uses."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import runtime


def check_status(result: tuple[Any, ...]) -> Any:
    """Unpack the (status, value) `result` of a CUDA call. Return the value, if any, or raise `RuntimeError`."""
    status, *values = result
    if status != runtime.cudaError_t.cudaSuccess:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if values else None


class Gpu(NamedTuple):
    """A GPU's product name and its compute capability, such as "sm90". Its `repr` is part of the plan cache key."""

    model: str
    capability: str


def get_current_gpu() -> Gpu:
    """Describe the current CUDA device. Call this before TensorRT, which crashes the process if there is no driver."""
    if not check_status(runtime.cudaGetDeviceCount()):
        raise RuntimeError("there is no CUDA device")
    device = check_status(runtime.cudaGetDevice())
    properties = check_status(runtime.cudaGetDeviceProperties(device))
    return Gpu(properties.name.decode(), f"sm{properties.major}{properties.minor}")


class Buffer:
    """A pinned host array of `element_count` values of `dtype`, and a device array of that size. It is never freed."""

    def __init__(self, element_count: int, dtype: np.dtype) -> None:
        byte_count = element_count * dtype.itemsize
        self._host_address = check_status(runtime.cudaMallocHost(byte_count))
        self.device_address = check_status(runtime.cudaMalloc(byte_count))
        host_bytes = (ctypes.c_byte * byte_count).from_address(self._host_address)
        self.host_array = np.ctypeslib.as_array(host_bytes).view(dtype)

    def copy_to_device(self, element_count: int, stream: "Stream") -> None:
        """Enqueue a copy of the first `element_count` values from the host to the device on `stream`."""
        direction = runtime.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._enqueue_copy(self.device_address, self._host_address, element_count, direction, stream)

    def copy_to_host(self, element_count: int, stream: "Stream") -> None:
        """Enqueue a copy of the first `element_count` values from the device to the host on `stream`."""
        direction = runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._enqueue_copy(self._host_address, self.device_address, element_count, direction, stream)

    def _enqueue_copy(
        self, destination: int, source: int, element_count: int, direction: Any, stream: "Stream"
    ) -> None:
        byte_count = element_count * self.host_array.itemsize
        check_status(runtime.cudaMemcpyAsync(destination, source, byte_count, direction, stream.handle))


class Stream:
    """A CUDA stream, and the CUDA graph most recently captured on it."""

    def __init__(self) -> None:
        self.handle = check_status(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking))
        self._graph: Any = None

    def synchronize(self) -> None:
        """Block until all enqueued work is complete."""
        check_status(runtime.cudaStreamSynchronize(self.handle))

    def capture_graph(self, enqueue_work: Callable[[], None]) -> None:
        """Capture the operations of `enqueue_work` as a CUDA graph. If capture fails, `launch_graph` returns False."""
        capture_mode = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        check_status(runtime.cudaStreamBeginCapture(self.handle, capture_mode))
        try:
            try:
                enqueue_work()
            finally:
                graph = check_status(runtime.cudaStreamEndCapture(self.handle))
            self._graph = check_status(runtime.cudaGraphInstantiate(graph, 0))
            check_status(runtime.cudaGraphDestroy(graph))
        except RuntimeError:
            runtime.cudaGetLastError()  # resets CUDA's error state

    def launch_graph(self) -> bool:
        """Enqueue the captured graph and return True, or return False if there is none."""
        if self._graph is None:
            return False
        check_status(runtime.cudaGraphLaunch(self._graph, self.handle))
        return True

    def destroy_graph(self) -> None:
        """Release the captured graph, if there is one."""
        if self._graph is not None:
            check_status(runtime.cudaGraphExecDestroy(self._graph))
        self._graph = None
