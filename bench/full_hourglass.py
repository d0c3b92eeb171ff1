"""The baseline network: an untrained full-resolution hourglass with the default sizes of Xu et al.'s code."""

from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat

import numpy as np
from torch import nn

from ..engines.export import export_onnx
from ..engines.networks.full_resolution import build_hourglass_backbone
from ..engines.runtimes.openvino_engine import OpenVinoEngine
from ..proto import Volume
from ..tracker.image.bias_field import correct_bias_field
from ..tracker.image.image import Image
from ..tracker.image.network_grid import resample_network_input

_FEATURE_CHANNELS = 64
_HEATMAP_CHANNELS = 15
# The number of timed inferences behind each median.
_REPEAT_COUNT = 3


def build_full_hourglass() -> nn.Module:
    """Return the baseline network, which maps a (batch, 1, i, j, k) image to 15 heatmaps of the same size."""
    return nn.Sequential(
        build_hourglass_backbone(_FEATURE_CHANNELS), nn.Conv3d(_FEATURE_CHANNELS, _HEATMAP_CHANNELS, 1)
    )


class HourglassBaseline:
    """Times the baseline network on OpenVINO, without preprocessing or postprocessing."""

    def __init__(self, volume: Volume) -> None:
        """Compile the network, resample `volume` to the 3 mm input grid, and run one warm-up inference."""
        with TemporaryDirectory() as directory:
            onnx_path = Path(directory, "baseline.onnx")
            export_onnx(build_full_hourglass(), onnx_path, ["heatmaps"])
            self._engine = OpenVinoEngine(onnx_path)
        self._image = resample_network_input(correct_bias_field(Image(volume.data, volume.lps_from_voxel))).data
        self._engine.infer(self._image)

    def measure_median_ms(self) -> float:
        """Return the median duration of one inference in milliseconds."""
        durations_s = repeat(lambda: self._engine.infer(self._image), number=1, repeat=_REPEAT_COUNT)
        return 1000 * float(np.median(durations_s))
