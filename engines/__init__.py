"""The neural networks, their ONNX export, and the inference runtimes. This package uses Python 3.12 syntax only."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

Precision = Literal["int8", "float32", "fastest float"]
MAX_INPUT_SIDE = 232
"""The largest image side, in voxels, that every engine accepts."""
MAX_SYMMETRY_COUNT = 48
"""The number of axis permutations and reflections of an image."""


class EngineUnavailableError(Exception):
    """This machine lacks hardware or software that an engine requires. The message names the requirement."""


class BatchSizes(NamedTuple):
    """The fixed batch sizes at which a network runs. Other sizes are split and padded."""

    exported: int
    """That of its ONNX file."""
    compiled: tuple[int, ...]
    """Those for which OpenVINO compiles it. They run faster than a dynamic batch axis, but each delays the start."""


class Runner(Protocol):
    """Any network loaded on one inference runtime."""

    name: str

    def run(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        """Run the network on `inputs`, and return its outputs in ONNX graph order, valid until the next call."""
        ...


class Engine(Protocol):
    """The keypoint network loaded on one inference runtime."""

    name: str

    def infer(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Run the network on the (i, j, k) float32 `image`, whose sides are multiples of 8 up to `MAX_INPUT_SIDE`.

        Return the (heatmaps, i/2, j/2, k/2) logits and the (channels, i/4, j/4, k/4) vector fields. Both are valid
        until the next call.
        """
        ...
