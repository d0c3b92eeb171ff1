"""Artefacts that stay fixed in the scanner while a head moves: B0 distortion, a bias field and signal voids."""

from typing import NamedTuple

import numpy as np

from ...proto.transforms import normalize_vectors, transform_points
from ...tracker.image.image import Image
from . import artefacts

_PHASE_AXIS = 1
_BRAIN_HALF_WIDTH_MM = 30.0
"""Half the side of the cube over which the fields are normalized, at 30 weeks."""
_VOID_DISTANCE_RANGE_MM = 35.0, 60.0
"""Distance of a void's centre from the brain's, at 30 weeks. A void therefore overlaps the edge of the brain."""
_VOID_SD_RANGE_MM = 10.0, 20.0
_VOID_DEPTH_RANGE = 0.6, 0.95
"""Fraction of the signal that is lost at a void's centre."""


class FieldRanges(NamedTuple):
    """The (low, high) ranges from which the fields' strengths are drawn uniformly, and the number of voids."""

    distortion_sd_mm: tuple[float, float] = (0.5, 3.5)
    """Spatial standard deviation of the displacement along the phase-encoding axis."""
    log_bias_sd: tuple[float, float] = (0.15, 0.7)
    """Spatial standard deviation of the bias field's logarithm."""
    void_count: int = 1


DEFAULT_FIELDS = FieldRanges()
"""The distortion and the smooth bias field have the same ranges as in a `SimulatedExam`."""
NO_FIELDS = FieldRanges((0, 0), (0, 0), 0)
"""Ranges that leave an image unchanged."""


class ScannerFields:
    """One random draw of the fields, on a grid that is fixed in the scanner.

    The mean displacement over the brain's initial position is zero, as after the scanner's frequency adjustment.
    """

    def __init__(
        self, grid: Image, brain_mm: np.ndarray, head_scale: float, ranges: FieldRanges, rng: np.random.Generator
    ) -> None:
        """Draw the fields on the voxels of `grid`, for a head of `head_scale` that starts at `brain_mm` (3,)."""
        shape = grid.data.shape

        def draw_field(sd_range: tuple[float, float], smoothness: float) -> np.ndarray:
            # Drawing on a cube and cropping gives the same correlation length along every axis.
            noise = artefacts.draw_smooth_noise(rng, (max(shape),) * 3, smoothness)[: shape[0], : shape[1], : shape[2]]
            brain_fov_mm = np.full(3, 2 * _BRAIN_HALF_WIDTH_MM * head_scale)
            brain_mean = Image(noise, grid.lps_from_voxel).crop_around(brain_mm, brain_fov_mm).data.mean()
            return np.float32(rng.uniform(*sd_range)) * (noise - brain_mean)

        self._shift_voxels = draw_field(ranges.distortion_sd_mm, 1.3) / float(grid.voxel_mm[_PHASE_AXIS])
        # Where the distortion compresses the image, signal piles up by the Jacobian of the displacement.
        self._jacobian = np.maximum(1 + np.gradient(self._shift_voxels, axis=_PHASE_AXIS), 0)
        self._gain = np.exp(draw_field(ranges.log_bias_sd, 2.2))
        for _ in range(ranges.void_count):
            self._gain *= draw_void_gain(grid, brain_mm, head_scale, rng)

    def apply_to(self, image: np.ndarray) -> None:
        """Attenuate and distort `image` (ni, nj, nk), which is on the fields' grid, in place."""
        image *= self._gain
        artefacts.displace_along_axis(image, self._shift_voxels, _PHASE_AXIS)
        image *= self._jacobian


def draw_void_gain(grid: Image, brain_mm: np.ndarray, head_scale: float, rng: np.random.Generator) -> np.ndarray:
    """Return the gain on `grid` of a random signal void at the edge of a brain of `head_scale` at `brain_mm` (3,)."""
    distance_mm = head_scale * rng.uniform(*_VOID_DISTANCE_RANGE_MM)
    centre_mm = brain_mm + distance_mm * normalize_vectors(rng.standard_normal(3))
    profile = _evaluate_gaussian(grid, centre_mm, rng.uniform(*_VOID_SD_RANGE_MM))
    return 1 - rng.uniform(*_VOID_DEPTH_RANGE) * profile


def _evaluate_gaussian(grid: Image, centre_mm: np.ndarray, sd_mm: float) -> np.ndarray:
    """Return an isotropic Gaussian of unit height at `centre_mm` (3,), on the orthogonal `grid`."""
    centre_voxel = transform_points(np.linalg.inv(grid.lps_from_voxel), centre_mm)
    profiles = (
        np.exp(-0.5 * ((np.arange(count) - centre) * voxel_mm / sd_mm) ** 2)
        for count, centre, voxel_mm in zip(grid.data.shape, centre_voxel, grid.voxel_mm, strict=True)
    )
    return np.einsum("i,j,k->ijk", *profiles)
