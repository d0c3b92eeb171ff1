"""A replay buffer, which reuses samples because a GPU consumes them faster than the simulator produces them."""

from collections.abc import Sequence

import torch
from torch import Tensor


class ReplayBuffer:
    """Enlarges each batch `repeats` times with earlier samples, stored in at most `max_bytes` per batch shape."""

    def __init__(self, repeats: int, max_bytes: int) -> None:
        self._repeats = repeats
        self._max_bytes = max_bytes
        self._buffers: dict[torch.Size, _RingBuffer] = {}

    def extend_batch(self, batch: Sequence[Tensor]) -> Sequence[Tensor]:
        """Store `batch`, whose tensors share their first axis, and return it with random stored samples appended."""
        if self._repeats == 1:
            return batch
        shape = batch[0].shape
        if shape not in self._buffers:
            self._buffers[shape] = _RingBuffer(batch, self._max_bytes)
        buffer = self._buffers[shape]
        buffer.add_batch(batch)
        replayed = buffer.draw_samples((self._repeats - 1) * shape[0])
        return [torch.cat(pair) for pair in zip(batch, replayed, strict=True)]


class _RingBuffer:
    """The latest batches of one shape, on their device."""

    def __init__(self, batch: Sequence[Tensor], max_bytes: int) -> None:
        self._capacity = max(max_bytes // sum(tensor.nbytes for tensor in batch), 1)
        self._storage = [tensor.new_empty((self._capacity, *tensor.shape)) for tensor in batch]
        self._batch_count = 0

    def add_batch(self, batch: Sequence[Tensor]) -> None:
        for storage, tensor in zip(self._storage, batch, strict=True):
            storage[self._batch_count % self._capacity] = tensor
        self._batch_count += 1

    def draw_samples(self, sample_count: int) -> list[Tensor]:
        stored = [storage[: self._batch_count].flatten(0, 1) for storage in self._storage]
        indices = torch.randint(len(stored[0]), (sample_count,), device=stored[0].device)
        return [tensor[indices] for tensor in stored]
