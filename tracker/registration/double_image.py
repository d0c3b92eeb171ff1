"""Finds the second copy of a head that moved during a volume in a way that its slices do not separate."""

import numpy as np
from scipy.fft import irfftn, rfftn

from ...proto.transforms import make_affine, transform_points
from .filtering import SMOOTHED_RATIO, FilteredImage
from .roi import ROI_CENTRE_MM, ROI_RADII_MM

# A cubic grid in the head frame. Lengths are at 30 weeks.
_SIDE = 20
_SHAPE = _SIDE, _SIDE, _SIDE
_GRID_MM = 7.0
_HEAD_FROM_GRID = make_affine(_GRID_MM * np.eye(3), np.full(3, -_GRID_MM * (_SIDE - 1) / 2))
_VOXELS = np.moveaxis(np.indices(_SHAPE), 0, -1)
_NORMALIZED_RADII = np.linalg.norm((transform_points(_HEAD_FROM_GRID, _VOXELS) - ROI_CENTRE_MM) / ROI_RADII_MM, axis=-1)
_WINDOW = np.interp(_NORMALIZED_RADII, (0.9, 1.25), (1, 0)).astype(np.float32)
_SHIFTS_MM = (_GRID_MM * ((_VOXELS + _SIDE // 2) % _SIDE - _SIDE // 2)).reshape(-1, 3)  # in the order of an FFT
_SEARCHED_INDICES = np.flatnonzero(np.linalg.norm(_SHIFTS_MM, axis=1) < 29)[1:]
_MIN_COPY_AMPLITUDE = 0.38  # relative to the first copy


class DoubleImageDetector:
    """Searches for translated copies of the head of `head_scale` at the 4x4 `lps_from_head` in `reference`."""

    def __init__(self, reference: FilteredImage, lps_from_head: np.ndarray, head_scale: float) -> None:
        self._scaling = np.diag([head_scale, head_scale, head_scale, 1])
        self._reference = self._sample_grid(reference, lps_from_head)
        template = _WINDOW * (self._reference - np.average(self._reference, weights=_WINDOW))
        self._template = template / (np.vdot(template, self._reference) + 1e-9)
        self._template_spectrum = rfftn(self._template).conj()
        # Subtracting the head also removes a part of a nearby copy. This fraction remains, by shift.
        self._remaining_fractions = np.maximum(1 - self._correlate_with_template(self._reference), 0.1)

    def find_second_copy(self, image: FilteredImage, lps_from_head: np.ndarray) -> np.ndarray | None:
        """Return the approximate 4x4 pose of a possible copy of the head at `lps_from_head` in `image`, or None.

        The registered head is subtracted, and the residual is cross-correlated with the reference.
        """
        values = self._sample_grid(image, lps_from_head)
        amplitude = np.vdot(self._template, values)
        residuals = values - amplitude * self._reference
        copy_amplitudes = self._correlate_with_template(residuals) / self._remaining_fractions
        if copy_amplitudes.max() <= _MIN_COPY_AMPLITUDE * abs(amplitude):
            return None
        best_index = np.argmax(copy_amplitudes * self._remaining_fractions**0.5)  # it explains the most variance
        shift_mm = _SHIFTS_MM[_SEARCHED_INDICES[best_index]]
        return make_affine(lps_from_head[:3, :3], transform_points(lps_from_head @ self._scaling, shift_mm))

    def _correlate_with_template(self, values: np.ndarray) -> np.ndarray:
        """Return the amplitude of the reference's head in the grid `values`, at each searched shift."""
        return np.asarray(irfftn(self._template_spectrum * rfftn(values), _SHAPE)).take(_SEARCHED_INDICES)

    def _sample_grid(self, image: FilteredImage, lps_from_head: np.ndarray) -> np.ndarray:
        """Return the locally normalized `image` minus 1 on the grid, with 0 outside the image."""
        lps_from_grid = lps_from_head @ self._scaling @ _HEAD_FROM_GRID
        ratios = image.get_channel(SMOOTHED_RATIO).resample_to_grid(lps_from_grid, _SHAPE).data
        return ratios - (ratios > 0)
