"""Predicts the diffusion-weighted contrast of an unweighted head, so that volumes of both kinds can be registered.

Diffusion weighting suppresses fluid, which is the brightest signal without it, and leaves the brain as the brightest
tissue. Registering the two contrasts directly aligns the wrong edges, with errors of 10 degrees and more.
"""

import numpy as np
from scipy.ndimage import gaussian_filter

from ...proto.transforms import transform_points
from ..image.image import Image
from ..image.saturation_bands import BandCorrectedImage
from .roi import compute_lps_from_roi

_FLUID_QUANTILE = 0.98
# Radii are fractions of the ROI's. Intensities are relative to the local brain mean of the normalized image.
_CORE_RADIUS = 0.8
_LOCAL_MEAN_SD_MM = 15.0
_FLUID_SLOPE = 0.9  # the predicted intensity falls by this for each unit by which a voxel is brighter than the brain
_NOISE_FLOOR = 0.55
_OUTER_RADII = 0.95, 1.25  # between these, the signal above the noise floor fades to _OUTER_SIGNAL
_OUTER_SIGNAL = 0.25


def measure_fluid_signal(data: np.ndarray) -> float:
    """Return the level of the brightest tissue in the voxels `data`, which diffusion weighting lowers severalfold.

    The signal of the brain would not do: it also doubles when the head moves towards a receive coil.
    """
    return float(np.quantile(data[::2, ::2, ::2], _FLUID_QUANTILE))


def predict_diffusion_contrast(
    source: BandCorrectedImage, lps_from_head: np.ndarray, head_scale: float
) -> BandCorrectedImage:
    """Return the unweighted `source` with diffusion contrast, for a head of `head_scale` near `lps_from_head`."""
    image = source.image
    roi_from_voxel = np.linalg.solve(compute_lps_from_roi(lps_from_head, head_scale), image.lps_from_voxel)
    radii = np.linalg.norm(transform_points(roi_from_voxel, np.moveaxis(np.indices(image.data.shape), 0, -1)), axis=-1)
    is_core, sd_voxels = np.float32(radii < _CORE_RADIUS), _LOCAL_MEAN_SD_MM / image.voxel_mm
    brain_mean = gaussian_filter(image.data * is_core, sd_voxels) / (gaussian_filter(is_core, sd_voxels) + 1e-9)
    relative = image.data / (brain_mean + 1e-3)
    signal = np.maximum(np.minimum(relative, 1 - _FLUID_SLOPE * (relative - 1)) - _NOISE_FLOOR, 0)
    predicted = _NOISE_FLOOR + signal * np.interp(radii, _OUTER_RADII, (1, _OUTER_SIGNAL))
    return source._replace(image=Image(predicted.astype(np.float32), image.lps_from_voxel))
