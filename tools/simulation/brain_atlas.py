"""Real brain segmentations, given random contrast, a skull and a scalp, for rendering into a simulated head."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt, gaussian_filter

from ...proto.transforms import make_affine, transform_points
from ...tracker.image.image import Image
from .shapes import TEXTURE_PERIOD, get_noise_texture
from .tissues import Tissues

# Label values of the atlas of Fidon et al. 2021.
_WHITE_MATTER, _VENTRICLES, _CEREBELLUM, _EXTRA_AXIAL_CSF, _CORTEX, _DEEP_GREY, _BRAIN_STEM, _CALLOSUM = range(1, 9)
_LABEL_GROUPS = (
    (_WHITE_MATTER, _CALLOSUM),
    (_VENTRICLES,),
    (_EXTRA_AXIAL_CSF,),
    (_CORTEX,),
    (_DEEP_GREY, _BRAIN_STEM, _CEREBELLUM),
)
"""The labels of each group have the same signal."""
_INTRACRANIAL_VOLUME_ML = 235.0
"""At 30 weeks. Every atlas is scaled to this volume."""
_GRID_VOXEL_MM = 2.5
_GRID_SHAPE = (44, 52, 48)
_HEAD_FROM_GRID = make_affine(_GRID_VOXEL_MM * np.eye(3), -_GRID_VOXEL_MM * (np.array(_GRID_SHAPE) - 1) / 2)
"""The grid on which a brain is stored, centred on the origin of the head's frame."""


class BrainCoverings(NamedTuple):
    """The thicknesses of the skull and the scalp, and the scalp's signal relative to amniotic fluid."""

    skull_mm: float
    scalp_mm: float
    scalp_signal: float


class TexturedBrain(NamedTuple):
    """A brain with its skull and scalp, as three float32 arrays on the grid `_HEAD_FROM_GRID`."""

    signal: np.ndarray
    """Signal, premultiplied by `occupancy`."""
    occupancy: np.ndarray
    """Fraction of each voxel that the brain, skull and scalp fill."""
    intracranial_fraction: np.ndarray
    """Fraction of each voxel that is inside the skull."""

    def render_into(self, image: Image, occupancy: np.ndarray, lps_from_scaled_head: np.ndarray) -> None:
        """Composite the brain into `image`, and raise `occupancy` (ni, nj, nk) to its own, both in place.

        `lps_from_scaled_head` (4, 4) includes the head's scale.
        """
        fraction = _resample_to_image(self.occupancy, lps_from_scaled_head, image)
        image.data[:] += _resample_to_image(self.signal, lps_from_scaled_head, image) - fraction * image.data
        np.maximum(occupancy, fraction, out=occupancy)

    def compute_mask(self, lps_from_scaled_head: np.ndarray, grid: Image) -> np.ndarray:
        """Return the intracranial fraction of each voxel of `grid`, for a head at `lps_from_scaled_head` (4, 4)."""
        return _resample_to_image(self.intracranial_fraction, lps_from_scaled_head, grid)


class BrainAtlas:
    """The tissue fractions of one real brain in the head's frame, scaled to 30 weeks."""

    def __init__(self, labels: Image) -> None:
        """Centre, scale and resample `labels`, an upright segmentation with the values 0 to 8."""
        is_intracranial = labels.data > 0
        centre_mm = transform_points(labels.lps_from_voxel, np.argwhere(is_intracranial).mean(0))
        volume_ml = is_intracranial.sum() * labels.voxel_mm.prod() / 1000
        scale = (volume_ml / _INTRACRANIAL_VOLUME_ML) ** (1 / 3)
        lps_from_grid = make_affine(scale * np.eye(3), centre_mm) @ _HEAD_FROM_GRID

        def downsample_mask(mask: np.ndarray) -> np.ndarray:
            smoothed = gaussian_filter(mask.astype(np.float32), 0.35 * _GRID_VOXEL_MM * scale / labels.voxel_mm)
            return Image(smoothed, labels.lps_from_voxel).resample_to_grid(lps_from_grid, _GRID_SHAPE).data

        self._group_fractions = np.array([downsample_mask(np.isin(labels.data, group)) for group in _LABEL_GROUPS])
        self._intracranial_fraction = self._group_fractions.sum(0)
        distance_mm = distance_transform_edt(self._intracranial_fraction < 0.5, _GRID_VOXEL_MM) - _GRID_VOXEL_MM / 2
        self._distance_mm = gaussian_filter(distance_mm.astype(np.float32), 0.6)
        """Distance of each voxel outside the inner surface of the skull."""

    def draw_brain(self, tissues: Tissues, coverings: BrainCoverings, rng: np.random.Generator) -> TexturedBrain:
        """Draw a signal for each label group around the values in `tissues`, and add texture and `coverings`."""
        white_matter, csf = tissues.brain.signal, tissues.csf.signal
        ventricle_options = [csf, (csf + white_matter) / 2, white_matter * rng.uniform(0.75, 1)]
        ventricles = rng.choice(ventricle_options, p=[0.5, 0.3, 0.2])
        cortex, deep_grey = white_matter * rng.uniform(0.8, 1.05), white_matter * rng.uniform(0.72, 1.0)
        group_signals = np.array([white_matter, ventricles, csf, cortex, deep_grey], np.float32)
        noise = np.roll(get_noise_texture(), rng.integers(TEXTURE_PERIOD, size=3), (0, 1, 2))
        noise = np.pad(noise, (0, 4), "wrap")[: _GRID_SHAPE[0], : _GRID_SHAPE[1], : _GRID_SHAPE[2]]
        brain_signal = np.tensordot(group_signals, self._group_fractions, 1) * (1 + tissues.brain.texture_sd * noise)

        def dilate_brain(dilation_mm: float) -> np.ndarray:
            fraction = np.clip(0.5 + (dilation_mm + 0.4 * noise - self._distance_mm) / _GRID_VOXEL_MM, 0, 1)
            return np.maximum(fraction, self._intracranial_fraction)

        inside_skull_surface = dilate_brain(coverings.skull_mm)
        inside_scalp_surface = dilate_brain(coverings.skull_mm + coverings.scalp_mm)
        # The scalp fades out between 20 and 30 mm below the brain's centre, where the face and the neck begin.
        scalp_weight = np.clip((np.arange(_GRID_SHAPE[2]) * _GRID_VOXEL_MM + _HEAD_FROM_GRID[2, 3] + 30) / 10, 0, 1)
        scalp_fraction = (inside_scalp_surface - inside_skull_surface) * scalp_weight
        skull_fraction = inside_skull_surface - self._intracranial_fraction
        signal = brain_signal + tissues.bone.signal * skull_fraction + coverings.scalp_signal * scalp_fraction
        occupancy = inside_skull_surface + scalp_fraction
        return TexturedBrain(signal.astype(np.float32), occupancy.astype(np.float32), self._intracranial_fraction)


def _resample_to_image(data: np.ndarray, lps_from_scaled_head: np.ndarray, grid: Image) -> np.ndarray:
    source = Image(data, lps_from_scaled_head @ _HEAD_FROM_GRID)
    return source.resample_to_grid(grid.lps_from_voxel, grid.data.shape).data
