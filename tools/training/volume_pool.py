"""A pool of training volumes, which amortizes the cost of simulating one over many samples."""

from collections import deque
from collections.abc import Callable

import numpy as np
from torch.utils.data import get_worker_info

# A pool that is not yet full grows at least this often, so that a short run does not overfit its first volumes.
_MAX_SAMPLES_PER_VOLUME_WHILE_FILLING = 4.0


class VolumePool[Volume]:
    """Holds the `capacity` latest results of `generate_volume`, each used `samples_per_volume` times on average."""

    def __init__(
        self, generate_volume: Callable[[np.random.Generator], Volume], samples_per_volume: float, capacity: int = 48
    ) -> None:
        self._generate_volume = generate_volume
        self._samples_per_volume = samples_per_volume
        self._volumes: deque[Volume] = deque(maxlen=capacity)

    def sample_volume(self, rng: np.random.Generator) -> Volume:
        """Return a random volume of the pool, after generating a new one with probability 1 / `samples_per_volume`."""
        samples_per_volume = self._samples_per_volume
        if len(self._volumes) != self._volumes.maxlen:
            samples_per_volume = min(samples_per_volume, _MAX_SAMPLES_PER_VOLUME_WHILE_FILLING)
        if not self._volumes or rng.random() < 1 / samples_per_volume:
            self._volumes.append(self._generate_volume(rng))
        return self._volumes[rng.integers(len(self._volumes))]


def create_worker_rng(seed: int) -> np.random.Generator:
    """Return a random generator that depends on `seed` and on the index of the calling data-loader worker."""
    worker = get_worker_info()
    return np.random.default_rng([seed, worker.id if worker else 0])
