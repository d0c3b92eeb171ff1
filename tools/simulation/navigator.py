"""Simulation of a low-resolution EPI navigator from a higher-resolution image, real or simulated."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ...tracker.image.image import Image
from ...tracker.image.saturation_bands import SaturationBand
from .degradations import add_noise_at_snr, resample_to_protocol
from .exam import LabelledImage

NAVIGATOR_VOXEL_MM = 6.0
NAVIGATOR_FOV_MM = np.array([324.0, 324.0, 162.0])
"""Field of view along i, j and k. It holds 54 x 54 x 27 voxels of `NAVIGATOR_VOXEL_MM`."""
NAVIGATOR_SNR = 12.0
"""Mean brain signal divided by the standard deviation of the added noise."""
BAND_DEPTH = 0.8
"""Fraction of the signal that the preceding anatomical slice saturates in its own plane."""
BAND_SD_MM = 3.0
"""Standard deviation of a saturation band's Gaussian profile."""


def simulate_navigator(
    scan: LabelledImage, centre_mm: np.ndarray, bands: Iterable[SaturationBand], rng: np.random.Generator
) -> LabelledImage:
    """Return a 6 mm navigator of `scan`, with its field of view centred on `centre_mm` (3,) in LPS.

    The saturation `bands` are applied before the voxels are averaged, and noise from `rng` afterwards.
    """
    for band in bands:
        scan = add_saturation_band(scan, band)
    return add_noise_at_snr(resample_to_navigator(scan, NAVIGATOR_VOXEL_MM, centre_mm), NAVIGATOR_SNR, rng)


def make_slice_band(normal: np.ndarray, point_mm: np.ndarray, depth: float = BAND_DEPTH) -> SaturationBand:
    """Return the saturation band of a slice with the unit `normal` (3,) that contains `point_mm` (3,), in LPS."""
    return SaturationBand(normal, normal @ point_mm, depth, BAND_SD_MM)


def add_saturation_band(scan: LabelledImage, band: SaturationBand) -> LabelledImage:
    """Return a copy of `scan` whose image is attenuated by `band`."""
    data = scan.image.data.astype(np.float32)
    band.apply_attenuation(Image(data, scan.image.lps_from_voxel))
    return replace(scan, image=Image(data, scan.image.lps_from_voxel))


def resample_to_navigator(scan: LabelledImage, voxel_mm: float, centre_mm: np.ndarray) -> LabelledImage:
    """Average `scan` into cubic voxels of `voxel_mm`, in a navigator's field of view about `centre_mm` (3,)."""
    return replace(scan, image=resample_to_protocol(scan.image, np.full(3, voxel_mm), centre_mm, NAVIGATOR_FOV_MM))
