"""The torch runner, on a GPU with CUDA graphs or on the CPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from .. import EngineUnavailableError
from .sparse import TOP_K

_MAX_CACHED_GRAPHS = 8  # one per input shape


class TopKNetwork(nn.Module):
    """Wraps the keypoint `network` to return the outputs that `SparseEngine` reads."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Map the (1, 1, i, j, k) `image` to top-k logits, their flat indices, mask logits and vector fields."""
        logits, fields = self.network(image)
        flat_logits = logits[0, :-1].flatten(1).contiguous()
        top_logits, top_indices = flat_logits.topk(min(TOP_K, flat_logits.shape[1]))
        return top_logits, top_indices, logits[:, -1:], fields


class TorchRunner:
    """Runs `network` on CUDA if `on_gpu`, otherwise on the CPU. It modifies `network` for inference."""

    def __init__(self, network: nn.Module, on_gpu: bool, use_float16: bool) -> None:
        if on_gpu and not torch.cuda.is_available():
            raise EngineUnavailableError("a CUDA build of torch and a GPU that it supports")
        self._dtype = torch.half if use_float16 else torch.float
        self._network = _fuse_batch_norms(network.eval()).requires_grad_(False)
        device = "cuda" if on_gpu else "cpu"
        self._network.to(device, self._dtype, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        self._stream = torch.cuda.Stream() if on_gpu else None
        self._graphs: dict[tuple[int, ...], _CapturedGraph] = {}  # least recently used first
        self.name = f"torch-{device}-{'f16' if use_float16 else 'f32'}"

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Run the network on `inputs`, and return its outputs as float32, valid until the next call."""
        if self._stream is None:
            return [output.numpy() for output in self._run_forward(*map(torch.from_numpy, inputs))]
        shape = inputs[0].shape
        graph = self._graphs.pop(shape, None) or _CapturedGraph(self._run_forward, inputs, self._stream)
        self._graphs[shape] = graph
        if len(self._graphs) > _MAX_CACHED_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return graph.replay(inputs)

    def _run_forward(self, image: Tensor, *other_inputs: Tensor) -> list[Tensor]:
        outputs = self._network(image.to(self._dtype), *other_inputs)
        return [output.float().contiguous() for output in (outputs if isinstance(outputs, tuple) else [outputs])]


class _CapturedGraph:
    """A CUDA graph of `run_forward` at one input shape, including the copies from and to pinned host memory."""

    def __init__(
        self, run_forward: Callable[..., list[Tensor]], inputs: tuple[np.ndarray, ...], stream: torch.cuda.Stream
    ) -> None:
        self._stream = stream
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            self._host_inputs = [torch.from_numpy(values).contiguous().pin_memory() for values in inputs]
            # The first run at a shape cannot be captured.
            warmup_outputs = run_forward(*(tensor.cuda() for tensor in self._host_inputs))
            self._host_outputs = [torch.empty(output.shape, pin_memory=True) for output in warmup_outputs]
            stream.synchronize()
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = run_forward(*(tensor.cuda(non_blocking=True) for tensor in self._host_inputs))
                for host_output, output in zip(self._host_outputs, outputs, strict=True):
                    host_output.copy_(output, non_blocking=True)
            finally:
                self._graph.capture_end()

    def replay(self, inputs: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        for host_input, values in zip(self._host_inputs, inputs, strict=True):
            host_input.numpy()[:] = values
        with torch.cuda.stream(self._stream):
            self._graph.replay()
        self._stream.synchronize()
        return [output.numpy() for output in self._host_outputs]


def _fuse_batch_norms(network: nn.Module) -> nn.Module:
    """Fold each batch normalization of `network` into the preceding convolution, in place."""
    blocks = [module for module in network.modules() if isinstance(module, nn.Sequential) and len(module) == 2]
    for block in blocks:
        convolution, batch_norm = block
        if isinstance(convolution, nn.Conv3d) and isinstance(batch_norm, nn.BatchNorm3d):
            block[0] = fuse_conv_bn_eval(convolution, batch_norm)
            del block[1]
    return network
