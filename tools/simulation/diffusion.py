"""An approximation of diffusion weighting in a real EPI scan that has no tissue segmentation."""

import numpy as np
from scipy.ndimage import gaussian_filter

from ...proto.transforms import compute_lps_from_head, normalize_vectors, transform_points
from ...tracker.image.image import Image
from .degradations import measure_brain_signal
from .exam import LabelledImage

_BRAIN_RADII_MM = np.array([37.0, 46.0, 35.0])
"""The ellipsoid that is treated as intracranial, in the head's frame at 30 weeks."""
_BRAIN_ADC_CURVE = (0.7, 1.0, 1.35), (1.1e-3, 1.5e-3, 3.0e-3)
"""Signal relative to the local brain mean, and ADC in mm²/s, of cortex, white matter and cerebrospinal fluid."""
_BODY_ADC_CURVE = (0.4, 0.8), (1.9e-3, 3.0e-3)
"""Signal relative to the brain's, and ADC in mm²/s, of solid tissue and of free fluid outside the brain."""
_LOCAL_MEAN_SD_MM = 15.0
"""Width of the Gaussian that estimates the local brain mean, and so removes the scan's own bias field."""
_SMOOTHING_SD_MM = 1.8
"""Width of the Gaussian that suppresses noise before signal is mapped to ADC."""
_MAX_ANISOTROPY = 0.25
"""Relative increase of the ADC along the radial direction, at the brain's surface."""


class DiffusionModel:
    """Assigns each voxel an apparent diffusion coefficient (ADC) from its signal: the brightest voxels are fluid.

    Diffusion weighting then makes fluid, and so the eyes, darker than the brain. The ADC is highest in the radial
    direction in the outer brain, as in the fetal cortex, so the contrast depends on the gradient direction.
    """

    def __init__(self, scan: LabelledImage) -> None:
        """Estimate the ADC map of `scan`, whose brain and eyes must be labelled."""
        self._image = image = scan.image
        lps_from_head = compute_lps_from_head(scan.keypoints_mm)
        voxels = np.moveaxis(np.indices(image.data.shape, np.float32), 0, -1)
        positions_mm = transform_points(np.linalg.solve(lps_from_head, image.lps_from_voxel), voxels)
        radii = np.linalg.norm(positions_mm / (scan.head_scale * _BRAIN_RADII_MM), axis=-1)
        self._is_brain = is_brain = radii < 1

        signal = gaussian_filter(image.data, _SMOOTHING_SD_MM / image.voxel_mm)
        local_sd_voxels = _LOCAL_MEAN_SD_MM * scan.head_scale / image.voxel_mm
        core_weights = (radii < 0.8).astype(np.float32)
        local_sum = gaussian_filter(core_weights * signal, local_sd_voxels)[is_brain]
        local_mean = local_sum / gaussian_filter(core_weights, local_sd_voxels)[is_brain]
        self._adc = np.interp(signal / measure_brain_signal(scan), *_BODY_ADC_CURVE).astype(np.float32)
        self._adc[is_brain] = np.interp(signal[is_brain] / (local_mean + 1e-9), *_BRAIN_ADC_CURVE)
        self._radial_directions = normalize_vectors(positions_mm[is_brain]) @ lps_from_head[:3, :3].T
        self._anisotropy = _MAX_ANISOTROPY * radii[is_brain] ** 2

    def compute_weighted_image(self, b_value: float, gradient_direction: np.ndarray) -> Image:
        """Return the scan at `b_value` in s/mm², for the unit `gradient_direction` (3,) in the scan's LPS."""
        cosines = self._radial_directions @ gradient_direction
        adc = self._adc.copy()
        # The second Legendre polynomial has a mean of zero over directions, so the mean ADC is unchanged.
        adc[self._is_brain] *= 1 + self._anisotropy * (1.5 * cosines**2 - 0.5)
        return Image(self._image.data * np.exp(np.float32(-b_value) * adc), self._image.lps_from_voxel)
