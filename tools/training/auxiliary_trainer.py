"""What the trainers of the refinement and head networks share. Each network is stored as one ONNX file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ...engines.export import export_with_weights
from ...engines.networks.onnx_weights import load_weights, read_onnx_weights
from ...tracker.image.image import Image
from .datasets import RealDataset, SyntheticDataset, simulate_calibration_scans
from .loop import TrainingLoop
from .recipes import Recipe


class AuxiliaryTrainer[Network: nn.Module](ABC):
    """Trains one network into `output_directory`.

    It resumes its checkpoint there, or else starts from the ONNX file `initial_path`, or else from random weights.
    """

    onnx_file: ClassVar[str]
    checkpoint_file: ClassVar[str]
    input_names: ClassVar[list[str]]
    loss_names: ClassVar[tuple[str, ...]]

    def __init__(self, output_directory: Path, recipe: Recipe, device: str, initial_path: Path | None) -> None:
        self._onnx_path = output_directory / self.onnx_file
        self._initial_path = initial_path
        self.network = self._create_network()
        if initial_path:
            load_weights(self.network, read_onnx_weights(initial_path))
        self.loop = TrainingLoop(output_directory / self.checkpoint_file, recipe, device)
        self.loop.add_network(self.network)

    def run_steps(self, synthetic: SyntheticDataset, real: RealDataset | None, worker_count: int) -> Iterator[Tensor]:
        """Train on `synthetic` and `real` with `worker_count` loader processes, and yield each step's losses."""
        return self.loop.run_steps(self._create_batches(synthetic, real), worker_count, self._compute_losses)

    def export_model(self) -> None:
        """Write the ONNX file. After zero steps, copy the initial file, or write nothing if there is none."""
        if self.loop.step:
            calibration_inputs = [self._create_inputs(*scan) for scan in simulate_calibration_scans()]
            export_with_weights(deepcopy(self.network), self._onnx_path, self.input_names, calibration_inputs)
        elif self._initial_path:
            self._onnx_path.write_bytes(self._initial_path.read_bytes())  # the two may be the same file

    @abstractmethod
    def _create_network(self) -> Network:
        """Return the network with random weights."""

    @abstractmethod
    def _create_batches(self, synthetic: SyntheticDataset, real: RealDataset | None) -> IterableDataset:
        """Return the endless stream of batches."""

    @abstractmethod
    def _create_inputs(self, image: Image, keypoints_mm: np.ndarray) -> Sequence[np.ndarray]:
        """Return the network's inputs for a fetus with the (16, 3) `keypoints_mm` in `image`."""

    @abstractmethod
    def _compute_losses(self, *batch: Tensor) -> Tensor:
        """Return the losses of `batch` that `loss_names` names."""
