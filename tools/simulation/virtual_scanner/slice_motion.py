"""Simulation of head motion during the echo train of one half-Fourier single-shot (HASTE) slice."""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

# Time of the central k-space line, as a fraction of the echo train: an echo time of 100 ms in a train of 500 ms.
_ECHO_TIME_FRACTION = 0.2
# The number of head poses at which the echo train is sampled.
_SEGMENT_COUNT = 16
# Width of the transition between the moving head and the static surroundings.
_MASK_SMOOTHING_MM = 2.0
# The median absolute value of a standard normal variable.
_NORMAL_MEDIAN_ABSOLUTE = 0.6745


class SliceMotion(NamedTuple):
    """Head motion at a constant velocity. Each field is the total over the echo train."""

    in_plane_mm: tuple[float, float] = (0.0, 0.0)
    """The translation along the two pixel axes."""
    in_plane_deg: float = 0.0
    """The rotation about the slice normal."""
    through_plane_mm: float = 0.0
    """The translation along the slice normal."""
    tilt_deg: tuple[float, float] = (0.0, 0.0)
    """The rotations that move tissue through the plane, in proportion to its position along each pixel axis."""


def simulate_slice_motion(
    pixels: np.ndarray,
    head_mask: np.ndarray,
    voxel_mm: np.ndarray,
    motion: SliceMotion,
    rng: np.random.Generator,
    phase_axis: int = 1,
) -> np.ndarray:
    """Return the motion-free slice `pixels` (W, H) as acquired while the tissue in `head_mask` (W, H) has `motion`.

    `voxel_mm` (3,) is the pixel size and the slice thickness. The k-space lines along `phase_axis` are acquired from
    the centre outwards, each at its own head pose. Tissue that has left the excited slice is not refocused, so motion
    through the plane attenuates it. Noise from `rng` replaces the noise that is attenuated with the signal.
    """
    weights = ndimage.gaussian_filter(head_mask.astype(float), _MASK_SMOOTHING_MM / voxel_mm[:2])
    centre = np.array(ndimage.center_of_mass(weights))[:, None, None]
    positions_mm = (np.indices(pixels.shape) - centre) * voxel_mm[:2, None, None]
    through_plane_mm = motion.through_plane_mm + np.tensordot(np.tan(np.radians(motion.tilt_deg)), positions_mm, 1)
    line_fractions = 2 * np.abs(fft.fftfreq(pixels.shape[phase_axis]))
    segment_by_line = np.expand_dims(np.rint(line_fractions * (_SEGMENT_COUNT - 1)), 1 - phase_axis)
    spline_coefficients = ndimage.spline_filter(pixels, output=float)
    noise = rng.normal(0, _estimate_noise_sd(pixels), pixels.shape)
    k_space = np.zeros(pixels.shape, complex)
    for segment, time in enumerate(np.linspace(_ECHO_TIME_FRACTION, 1, _SEGMENT_COUNT)):
        # The pose at the echo time is the slice's nominal pose, so the contrast stays at its original position.
        elapsed = time - _ECHO_TIME_FRACTION
        angle_rad = np.radians(elapsed * motion.in_plane_deg)
        rotation = np.array([[np.cos(angle_rad), np.sin(angle_rad)], [-np.sin(angle_rad), np.cos(angle_rad)]])
        source_mm = np.tensordot(rotation, positions_mm - elapsed * np.reshape(motion.in_plane_mm, (2, 1, 1)), 1)
        source = source_mm / voxel_mm[:2, None, None] + centre
        moved = ndimage.map_coordinates(spline_coefficients, source, mode="mirror", prefilter=False)
        refocused = np.clip(1 - time * np.abs(through_plane_mm) / voxel_mm[2], 0, 1)
        head = refocused * moved + np.sqrt(1 - refocused**2) * noise
        k_space += (segment_by_line == segment) * fft.fft2(weights * head + (1 - weights) * pixels)
    return np.abs(fft.ifft2(k_space))


def _estimate_noise_sd(pixels: np.ndarray) -> float:
    """Return the noise level of `pixels` (W, H), from the median of its mixed second differences."""
    return float(np.median(np.abs(np.diff(np.diff(pixels, axis=0), axis=1)))) / (2 * _NORMAL_MEDIAN_ABSOLUTE)
