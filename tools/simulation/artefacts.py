"""EPI artefacts, applied in place to float32 arrays (ni, nj, nk). Phase is encoded along j, and slices are along k."""

from collections.abc import Iterable

import numpy as np
from numba import njit
from scipy.ndimage import gaussian_filter, map_coordinates

from ...proto.transforms import normalize_vectors
from ...tracker.image.sampling import upsample_linear
from ...tracker.image.saturation_bands import SaturationBand

_NOISE_GRID_SIZE = 14
"""Samples per axis of the low-resolution grid on which smooth noise is drawn."""
_SMALL_IMAGE_VOXELS = 72
"""An image whose longest side has fewer voxels is treated as a crop of a full field of view."""
_VOXELS_PER_NOISE_SAMPLE = 9
"""Spacing of the noise grid in such a crop."""


def draw_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], smoothness: float) -> np.ndarray:
    """Return float32 noise of `shape` with unit variance, smoothed by a Gaussian of `smoothness` / 14 of each side."""
    noise = gaussian_filter(rng.standard_normal((_NOISE_GRID_SIZE,) * 3), smoothness, mode="wrap")
    noise = (noise - noise.mean()) / noise.std()
    if max(shape) < _SMALL_IMAGE_VOXELS:
        # Cropping the noise gives a small image the same correlation length as a full field of view.
        sample_count = max(max(shape) // _VOXELS_PER_NOISE_SAMPLE, 2)
        noise = noise[:sample_count, :sample_count, :sample_count]
    return upsample_linear(noise, shape)


def apply_distortion(images: list[np.ndarray], voxels: np.ndarray, shift: np.ndarray, axis: int) -> None:
    """Displace each of `images` along `axis`, as B0 off-resonance does, and move the points `voxels` (n, 3) with them.

    Each output voxel samples the input `shift` (ni, nj, nk) voxels further along `axis`. Rows of `voxels` with NaN
    are left unchanged.
    """
    for image in images:
        displace_along_axis(image, shift, axis)
    is_labelled = np.isfinite(voxels).all(1)
    undistorted = voxels[is_labelled, axis]
    for _ in range(6):  # fixed-point iteration that inverts the displacement
        local_shift = map_coordinates(shift, voxels[is_labelled].T, order=1, mode="nearest")
        voxels[is_labelled, axis] = undistorted - local_shift


def displace_along_axis(image: np.ndarray, shift: np.ndarray, axis: int) -> None:
    """Replace each voxel of `image` by the value `shift` (ni, nj, nk) voxels further along `axis`."""
    _displace_along_last_axis(np.moveaxis(image, axis, 2), np.moveaxis(shift, axis, 2))


@njit(cache=True, fastmath=True)
def _displace_along_last_axis(image: np.ndarray, shift: np.ndarray) -> None:
    last_index = image.shape[2] - 1
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            row = image[i, j].copy()
            for k in range(last_index + 1):
                position = min(max(k + shift[i, j, k], 0.0), last_index)
                lower = int(position)
                image[i, j, k] = row[lower] + (position - lower) * (row[min(lower + 1, last_index)] - row[lower])


def add_interleave_motion(image: np.ndarray, sd_voxels: np.ndarray, rng: np.random.Generator) -> None:
    """Displace the odd and even slices of `image` in opposite directions, by about `sd_voxels` (3,) along each axis.

    Labels stay valid for the position midway between the two slice packages.
    """
    for axis, sd in enumerate(sd_voxels):
        shift = np.float32(rng.normal(0, sd)) + np.float32(0.6 * sd) * draw_smooth_noise(rng, image.shape, 1.5)
        shift[:, :, 1::2] *= -1
        displace_along_axis(image, shift, axis)


def apply_edge_dephasing(image: np.ndarray, strength: float) -> None:
    """Attenuate `image` by `strength` times its in-plane gradient, as intravoxel dephasing at tissue edges does."""
    gradient_i, gradient_j = np.gradient(image, axis=(0, 1))
    gradient_magnitude = np.sqrt(gradient_i * gradient_i + gradient_j * gradient_j)
    image *= np.maximum(1 - np.float32(strength) * gradient_magnitude, 0.2)


def add_gibbs_ringing(image: np.ndarray, strength: float) -> None:
    """Approximate Gibbs ringing in `image` with an in-plane unsharp mask of weight `strength`."""
    neighbour_sum = image[2:, 1:-1] + image[:-2, 1:-1] + image[1:-1, 2:] + image[1:-1, :-2]
    image[1:-1, 1:-1] += np.float32(strength) * (image[1:-1, 1:-1] - 0.25 * neighbour_sum)


def apply_coil_sensitivity(image: np.ndarray, rng: np.random.Generator, strength: float) -> None:
    """Multiply `image` by a random receive-coil bias field, and in 60% of calls by signal voids from bowel gas.

    `strength` scales the bias field; 1 is the full variation of a simulated exam.
    """
    image *= np.exp(np.float32(strength * rng.uniform(0.15, 0.7)) * draw_smooth_noise(rng, image.shape, 2.2))
    # A surface coil lies near one face of the field of view. Positions are fractions of each side.
    coil_position = rng.uniform(0.1, 0.9, 3)
    coil_position[rng.integers(3)] = rng.choice([0.03, 0.97])
    grid_size = 2 * _NOISE_GRID_SIZE
    positions = (np.moveaxis(np.indices((grid_size,) * 3), 0, -1) + 0.5) / grid_size
    coil_radius = rng.uniform(0.1, 0.25)
    coil_profile = 1 / (1 + np.square(positions - coil_position).sum(-1) / coil_radius**2) ** 1.5
    local_gain = np.exp(rng.uniform(0, 0.12) * gaussian_filter(rng.standard_normal(coil_profile.shape), 0.8) / 0.21)
    image *= upsample_linear(local_gain * (1 + strength * rng.uniform(0, 9) * coil_profile), image.shape)
    if rng.random() < 0.6:
        gas_density = draw_smooth_noise(rng, image.shape, 0.9) - np.float32(rng.uniform(1.2, 2.4))
        image *= np.clip(1 - 1.5 * gas_density, 0.1, 1)


def add_spin_history(image: np.ndarray, rng: np.random.Generator) -> None:
    """Modulate the odd slices of `image` by a smooth random gain, and every slice by a small constant one."""
    odd_slices = image[:, :, 1::2]
    amplitude = np.float32(min(rng.exponential(0.04), 0.25))
    odd_slices *= 1 + amplitude * draw_smooth_noise(rng, odd_slices.shape, 1.2).clip(-2.5, 2.5)
    image *= 1 + rng.exponential(0.012) * rng.standard_normal(image.shape[2:], np.float32)


def add_spike_stripes(
    image: np.ndarray, slice_indices: Iterable[int], amplitude: float, rng: np.random.Generator
) -> None:
    """Add the stripes of one random k-space spike to each of the `slice_indices` of the magnitude `image`.

    A spike is a complex plane wave of `amplitude`, in the image's units, and of 0.08 to 0.4 cycles per voxel.
    """
    i, j = np.indices(image.shape[:2])
    for slice_index in slice_indices:
        cycles_per_voxel = rng.uniform(0.08, 0.4)
        direction_rad, phase_rad = rng.uniform(0, 2 * np.pi, 2)
        cycles = cycles_per_voxel * (i * np.cos(direction_rad) + j * np.sin(direction_rad))
        wave = amplitude * np.exp(1j * (2 * np.pi * cycles + phase_rad))
        image[:, :, slice_index] = np.abs(image[:, :, slice_index] + wave)


def darken_slices(image: np.ndarray, slice_indices: Iterable[int], rng: np.random.Generator) -> None:
    """Scale each of the `slice_indices` of `image` by a random gain of 0.1 to 0.5, as motion-induced dropout does."""
    for slice_index in slice_indices:
        image[:, :, slice_index] *= rng.uniform(0.1, 0.5)


def draw_saturation_band(point_mm: np.ndarray, rng: np.random.Generator) -> SaturationBand:
    """Return a saturation band through `point_mm` (3,) in LPS, with a random orientation, depth and width."""
    normal = normalize_vectors(rng.standard_normal(3))
    return SaturationBand(normal, normal @ point_mm, rng.uniform(0.3, 0.98), rng.uniform(1.5, 4.6))


def add_noise(image: np.ndarray, sd: float, floor_sds: float, rng: np.random.Generator) -> None:
    """Add magnitude noise of standard deviation `sd` to `image`, above a multi-coil noise floor of `floor_sds` SDs."""
    noise = rng.standard_normal(image.shape, np.float32)
    np.abs(np.sqrt(image * image + np.float32(floor_sds * sd) ** 2) + np.float32(sd) * noise, out=image)
