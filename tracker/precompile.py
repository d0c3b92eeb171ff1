"""Compilation of the Numba kernels at start-up, so that no volume waits for the compiler.

A first start compiles in two processes, because Numba compiles one kernel at a time in each.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..proto.keypoints import BRAIN
from ..proto.transforms import compute_lps_from_head, transform_points
from .body.fitter import BodyFitter
from .body.model import BodyModel
from .image.band_detection import correct_saturation_bands
from .image.bias_field import correct_bias_field
from .image.image import Image
from .image.sampling import resample_oblique
from .registration.reference import Reference
from .sample import load_sample_volume

_BAND_DEPTH = 0.9  # the fraction of the signal that the warm-up's saturation band removes
_BAND_SD_MM = 4.0


@contextmanager
def precompile_in_subprocess() -> Iterator[None]:
    """If Numba's cache is empty, run `compile_late_kernels` in a subprocess for the duration of the context."""
    is_first_call = not resample_oblique.signatures
    resample_oblique(np.zeros((2, 2, 2), np.float32), np.eye(4), np.zeros((1, 1, 1), np.float32))
    if not (is_first_call and resample_oblique.stats.cache_misses):
        yield
        return
    command = [sys.executable, "-P", "-c", f"from {__name__} import compile_late_kernels; compile_late_kernels()"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()  # this process has by now compiled whatever the subprocess has not


def compile_band_kernels() -> None:
    """Compile the kernels that fit and down-weight a saturation band, which the built-in volume lacks."""
    volume, keypoints_mm = load_sample_volume()
    positions_mm = transform_points(volume.lps_from_voxel, np.moveaxis(np.indices(volume.data.shape), 0, -1))
    distances_mm = (positions_mm - keypoints_mm[BRAIN])[..., 0]
    attenuation = 1 - _BAND_DEPTH * np.exp(-0.5 * (distances_mm / _BAND_SD_MM) ** 2)
    image = correct_bias_field(Image(volume.data * attenuation, volume.lps_from_voxel))
    corrected, lps_from_head = correct_saturation_bands(image, keypoints_mm[BRAIN]), compute_lps_from_head(keypoints_mm)
    Reference(corrected, lps_from_head, 1.0).register_image(corrected, lps_from_head)


def compile_late_kernels() -> None:
    """Compile and cache the kernels that the first volume needs last: the body fit and the registration."""
    _, keypoints_mm = load_sample_volume()
    BodyFitter(BodyModel.load()).fit_keypoints(keypoints_mm.astype(float), np.ones(len(keypoints_mm)))
    compile_band_kernels()
