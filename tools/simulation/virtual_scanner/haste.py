"""A virtual navigated HASTE sequence, which alternates a low-resolution EPI navigator with one anatomical slice."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....proto import Volume
from ....proto.transforms import compute_lps_from_head, interpolate_rigid, make_affine
from ....tracker.body.growth import compute_growth_scales
from ....tracker.image.image import Image
from ....tracker.image.saturation_bands import SaturationBand
from ..exam import make_centred_grid
from ..navigator import NAVIGATOR_FOV_MM, make_slice_band, simulate_navigator
from ..series import SimulatedSeries

TR_S = 2.5
"""Interval between navigators."""
SLICE_DELAY = 0.4
"""Time from a navigator to its anatomical slice, as a fraction of `TR_S`."""
PIXEL_MM = 1.5
"""In-plane resolution of an anatomical slice."""
MATRIX_SIZE = 96
"""Pixels along each side of an anatomical slice."""

SLICE_FROM_PIXEL = make_centred_grid(np.zeros(3), (MATRIX_SIZE, MATRIX_SIZE, 1), np.full(3, PIXEL_MM))
"""Maps the pixel indices (i, j, 0) of an anatomical slice to mm from its centre, along read, phase and slice."""

# Voxel size at which the anatomy is simulated before it is downsampled to the navigator's resolution.
_SIMULATION_VOXEL_MM = 3.0


class AnatomicalSlice(NamedTuple):
    """One simulated HASTE slice."""

    head_from_slice: np.ndarray
    """The true pose (4, 4) of the slice relative to the head at the time of acquisition."""
    pixels: np.ndarray
    """Shape (MATRIX_SIZE, MATRIX_SIZE)."""


class HasteScanner:
    """Acquires navigators and anatomical slices of the fetus in `series`, which has one pose for each navigator."""

    def __init__(self, series: SimulatedSeries) -> None:
        self.max_navigator_count = len(series) - 1
        self.head_poses = [compute_lps_from_head(keypoints_mm) for keypoints_mm in series.poses_mm]
        """The true `lps_from_head` (4, 4) at each navigator."""
        self.slices: list[AnatomicalSlice] = []
        """The acquired slices, in order."""
        self._series = series
        self._rng = np.random.default_rng(0)
        self._saturation_band: SaturationBand | None = None
        self._navigator_index = 0
        # The head is rigid, so all slices are resampled from one high-resolution image in the head's frame.
        shape = (MATRIX_SIZE + 16,) * 3
        lps_from_voxel = make_centred_grid(self.head_poses[0][:3, 3], shape, np.full(3, PIXEL_MM))
        image = series.acquire_image(0, shape, lps_from_voxel).image
        self.head_image = Image(image.data, np.linalg.solve(self.head_poses[0], image.lps_from_voxel))
        """The motion-free head, in the head's frame."""

    def acquire_navigator(self, index: int, shift_mm: np.ndarray) -> Volume:
        """Return navigator `index`, centred at the initial head position plus `shift_mm` (3,) in LPS.

        It contains the saturation band of the slice acquired since the previous navigator, if there is one.
        """
        centre_mm = self.head_poses[0][:3, 3] + shift_mm
        shape = tuple(int(fov_mm / _SIMULATION_VOXEL_MM) for fov_mm in NAVIGATOR_FOV_MM)
        lps_from_voxel = make_centred_grid(centre_mm, shape, np.full(3, _SIMULATION_VOXEL_MM))
        scan = self._series.acquire_image(index, shape, lps_from_voxel)
        scan = replace(scan, head_scale=compute_growth_scales(self._series.weeks).head)
        bands = [self._saturation_band] if self._saturation_band else []
        image = simulate_navigator(scan, centre_mm, bands, self._rng).image
        self._navigator_index = index
        self._saturation_band = None
        return Volume(self._series.name, index, image.data, image.lps_from_voxel, TR_S)

    def acquire_slice(self, lps_from_slice: np.ndarray) -> AnatomicalSlice:
        """Acquire a slice at `lps_from_slice` (4, 4) after the latest navigator, add it to `slices` and return it."""
        normal, centre_mm = lps_from_slice[:3, 2:].T
        self._saturation_band = make_slice_band(normal, centre_mm)
        self.slices.append(self.simulate_slice(self._navigator_index, lps_from_slice))
        return self.slices[-1]

    def simulate_slice(self, index: int, lps_from_slice: np.ndarray) -> AnatomicalSlice:
        """Return the slice at `lps_from_slice` (4, 4) after navigator `index`, without changing the scanner's state."""
        lps_from_head = interpolate_rigid(self.head_poses[index], self.head_poses[index + 1], SLICE_DELAY)
        head_from_slice = np.linalg.solve(lps_from_head, lps_from_slice)
        shape = MATRIX_SIZE, MATRIX_SIZE, 2  # two samples across the slice thickness
        slice_from_pixel = make_affine(PIXEL_MM * np.eye(3), -PIXEL_MM * (np.array(shape) - 1) / 2)
        pixels = self.head_image.resample_to_grid(head_from_slice @ slice_from_pixel, shape).data.mean(2)
        return AnatomicalSlice(head_from_slice, pixels)
