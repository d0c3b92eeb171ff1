"""The training loop, which saves a checkpoint every minute and resumes from it."""

import multiprocessing
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from ...proto import FileFormatError, Refused
from ..io.output_files import open_atomic
from .optimizer import NetworkOptimizer
from .recipes import Recipe
from .replay_buffer import ReplayBuffer

_FORMAT_VERSION = 1
_CHECKPOINT_INTERVAL_S = 60.0
_REPLAY_GPU_MEMORY_FRACTION = 0.2  # for each batch shape
_REPLAY_CPU_BYTES = 2**30


class TrainingLoop:
    """Trains one or more networks on the same batches by `recipe`, on the `device` "cpu", "cuda" or "cuda:N"."""

    def __init__(self, checkpoint_path: Path, recipe: Recipe, device: str) -> None:
        self.recipe = recipe
        self.device = _parse_device(device)
        self._checkpoint_path = checkpoint_path
        self._is_on_gpu = self.device.type == "cuda"
        # Emulated bfloat16 is slower than float32.
        self._use_bfloat16 = self._is_on_gpu or torch.cpu._is_avx512_bf16_supported()
        torch.backends.cudnn.benchmark = True  # batches have at most two shapes
        self._optimizers: dict[str, NetworkOptimizer] = {}
        self.checkpoint = self._read_checkpoint()
        """The state that this run resumes from. It is empty for a new run."""
        self.step: int = self.checkpoint.get("step", 0)
        """The number of completed steps."""

    def add_network(self, network: nn.Module, key_prefix: str = "") -> None:
        """Move `network` to the device and train it. Its checkpoint entries, if any, start with `key_prefix`."""
        network.to(self.device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        optimizer = self._optimizers[key_prefix] = self.recipe.create_optimizer(network)
        if f"{key_prefix}network" in self.checkpoint:
            network.load_state_dict(self.checkpoint[f"{key_prefix}network"])
            states = self.checkpoint[f"{key_prefix}optimiser"]
            for torch_optimizer, state in zip(optimizer.rate_factors, states, strict=True):
                torch_optimizer.load_state_dict(state)

    def run_forward(self, network: nn.Module, images: Tensor, *other_inputs: Tensor) -> Any:
        """Return the outputs of `network`, in mixed precision where the device supports it."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._use_bfloat16):
            return network(images.contiguous(memory_format=torch.channels_last_3d), *other_inputs)

    def run_steps(
        self, batches: IterableDataset, worker_count: int, compute_losses: Callable[..., Tensor], **metadata: Any
    ) -> Iterator[Tensor]:
        """Train up to the recipe's last step, and yield each step's losses. `metadata` is saved in the checkpoint.

        `compute_losses` takes the tensors of one of the `batches` and returns a vector, whose sum is minimized.
        The yielded vectors stay on the device, because reading them at every step would stall a GPU.
        """
        torch.manual_seed(self.step)
        # Each loader process would otherwise import torch again.
        multiprocessing.set_forkserver_preload([type(batches).__module__])
        loader = DataLoader(
            batches,
            batch_size=None,
            num_workers=worker_count,
            prefetch_factor=4 if worker_count else None,
            collate_fn=_convert_volumes_to_half if self._is_on_gpu else None,
            pin_memory=self._is_on_gpu,
            in_order=not self._is_on_gpu,
        )
        replay_buffer = ReplayBuffer(self.recipe.repeats, self._get_replay_bytes())
        saved_at_s = time.monotonic()
        steps = range(self.step, self.recipe.steps)
        for step, batch in zip(steps, loader if steps else (), strict=False):
            batch = replay_buffer.extend_batch([tensor.to(self.device, non_blocking=True) for tensor in batch])
            losses = compute_losses(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in batch))
            losses.sum().backward()
            for optimizer in self._optimizers.values():
                optimizer.apply_gradients(self.recipe.compute_learning_rate(step))
            self.step = step + 1
            if time.monotonic() - saved_at_s > _CHECKPOINT_INTERVAL_S:
                self._save_checkpoint(metadata)
                saved_at_s = time.monotonic()
            yield losses.detach()
        self._save_checkpoint(metadata)

    def _get_replay_bytes(self) -> int:
        if self._is_on_gpu:
            return int(_REPLAY_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(self.device).total_memory)
        return _REPLAY_CPU_BYTES

    def _read_checkpoint(self) -> dict[str, Any]:
        if not self._checkpoint_path.exists():
            return {}
        state = torch.load(self._checkpoint_path, self.device, weights_only=True)
        if (version := state.get("format_version")) != _FORMAT_VERSION:
            raise FileFormatError(
                f"{self._checkpoint_path} has format version {version}; this release reads {_FORMAT_VERSION}"
            )
        return state

    def _save_checkpoint(self, metadata: dict[str, Any]) -> None:
        state = metadata | {"format_version": _FORMAT_VERSION, "step": self.step}
        for key_prefix, optimizer in self._optimizers.items():
            if not all(parameter.isfinite().all() for parameter in optimizer.network.parameters()):
                raise Refused(
                    f"training diverged by step {self.step}; repeat the command with a lower --learning-rate "
                    f"than {self.recipe.learning_rate:g} to resume from the last checkpoint"
                )
            state[f"{key_prefix}network"] = optimizer.network.state_dict()
            state[f"{key_prefix}optimiser"] = [each.state_dict() for each in optimizer.rate_factors]
        with open_atomic(self._checkpoint_path, "wb", is_private=False) as file:
            torch.save(state, file)


def _convert_volumes_to_half(batch: list[Tensor]) -> list[Tensor]:
    """Halve the bytes that workers send to a GPU, which computes in 16 bits anyway. Coordinates stay float32."""
    return [tensor.half() if tensor.ndim == 5 else tensor for tensor in batch]


def _parse_device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise Refused(f"--device {name!r} is not cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Refused(f"--device {name} is not available: torch finds {torch.cuda.device_count()} CUDA devices")
    return device
