"""Support for batches of any size on networks with a fixed input shape."""

import numpy as np

from .. import Runner


class PaddedBatchRunner:
    """Runs batches of any size on `runners`, whose keys are their fixed batch sizes."""

    def __init__(self, runners: dict[int, Runner]) -> None:
        self._runners = runners
        self._max_size = max(runners)
        self.name = runners[self._max_size].name

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Run the network on `inputs`, in chunks of at most the largest batch size, and return its outputs."""
        starts = range(0, len(inputs[0]), self._max_size)
        chunks = [self._run_padded(*(values[start : start + self._max_size] for values in inputs)) for start in starts]
        return [np.concatenate(outputs) for outputs in zip(*chunks, strict=True)]

    def _run_padded(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Pad `inputs` with rows of zeros for the smallest sufficient runner, and copy the other rows' outputs."""
        row_count = len(inputs[0])
        batch_size = min(size for size in self._runners if size >= row_count)
        padded_inputs = [np.zeros((batch_size, *values.shape[1:]), values.dtype) for values in inputs]
        for padded, values in zip(padded_inputs, inputs, strict=True):
            padded[:row_count] = values
        return [output[:row_count].copy() for output in self._runners[batch_size].run(*padded_inputs)]
