"""The saturation band: the dark plane that an anatomical slice leaves in the next navigator."""

from typing import NamedTuple

import numpy as np
from numba import njit

from .image import Image

_PROFILE_RADIUS_SDS = 4.0  # the signal loss beyond this is negligible


class SaturationBand(NamedTuple):
    """A plane in LPS whose signal loss has a Gaussian profile."""

    normal: np.ndarray
    offset_mm: float
    """The plane's distance from the origin along `normal`."""
    depth: float
    """The fraction of the signal that is lost in the plane."""
    sd_mm: float

    def apply_attenuation(self, image: Image, exponent: int = 1) -> None:
        """Multiply the float32 `image` in place by the remaining fraction of the signal, to the power `exponent`."""
        step_i, step_j, step_k, origin = (self.normal @ image.lps_from_voxel[:3] / self.sd_mm).tolist()
        origin -= self.offset_mm / self.sd_mm
        _apply_profile(image.data, step_i, step_j, step_k, origin, float(self.depth), exponent)


@njit(cache=True, fastmath=True, nogil=True, error_model="numpy")
def _apply_profile(
    data: np.ndarray, step_i: float, step_j: float, step_k: float, origin: float, depth: float, exponent: int
) -> None:
    """Attenuate `data`. The steps and `origin` give a voxel's distance from the band's plane, in SDs of the profile."""
    for i in range(data.shape[0]):
        for j in range(data.shape[1]):
            for k in range(data.shape[2]):
                z_score = origin + i * step_i + j * step_j + k * step_k
                if abs(z_score) < _PROFILE_RADIUS_SDS:
                    data[i, j, k] *= (1 - depth * np.exp(np.float32(-0.5 * z_score * z_score))) ** exponent


class BandCorrectedImage(NamedTuple):
    """A normalized image that has been divided by the attenuation of its saturation bands, and those bands."""

    image: Image
    bands: list[SaturationBand]
