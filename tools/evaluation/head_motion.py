"""Known rigid motion of the head in a real scan: an ellipsoid about the head is resampled, and the rest is fixed."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from ...proto import Volume
from ...proto.transforms import make_affine, normalize_vectors, transform_points
from ...tracker.body.growth import compute_growth_scales
from ...tracker.image.image import Image

_HEAD_CENTRE_MM = np.array([0.0, -3.0, -9.0])
_HEAD_RADII_MM = np.array([43.0, 54.0, 46.0])
"""The ellipsoid that moves, in the head's frame at 30 weeks."""
_BOX_HALF_WIDTH_MM = 70
"""Half the side of a cube about the brain that contains the ellipsoid in any orientation, at 30 weeks."""
_EDGE_SLOPE = 12
"""The ellipsoid's blending weight falls from 1 to 0 over the reciprocal of this fraction of its radius."""
_MAX_ROTATION_DEG = 15.0
_MAX_TRANSLATION_MM = 10.0
_NOISE_FRACTION = 0.04
"""Standard deviation of the added noise, relative to the head's mean signal."""

Box = tuple[slice, ...]


def draw_head_motion(lps_from_head: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a rigid motion (4, 4) in LPS of up to 15 degrees about the origin of `lps_from_head` and up to 10 mm."""
    directions = normalize_vectors(rng.standard_normal((2, 3)))
    rotation_deg, translation_mm = directions * rng.uniform(0, [[_MAX_ROTATION_DEG], [_MAX_TRANSLATION_MM]])
    head_from_moved_head = make_affine(Rotation.from_rotvec(rotation_deg, degrees=True).as_matrix(), translation_mm)
    return lps_from_head @ head_from_moved_head @ np.linalg.inv(lps_from_head)


def simulate_head_motion(image: Image, lps_from_head: np.ndarray, head_scale: float, motion: np.ndarray) -> Image:
    """Return a copy of `image` in which the head at `lps_from_head` (4, 4) is moved by `motion` (4, 4) in LPS.

    `head_scale` is relative to 30 weeks. What the moved head does not cover keeps its values, so for a large motion
    use `remove_head` and `insert_head`.
    """
    image = Image(image.data.astype(np.float32, order="C"), image.lps_from_voxel)
    return insert_head(image, image, lps_from_head, head_scale, motion)


def simulate_moved_volume(
    volume: Volume, lps_from_head: np.ndarray, weeks: float, motion: np.ndarray, rng: np.random.Generator
) -> Volume:
    """Apply `simulate_head_motion` to `volume`, whose fetus is `weeks` old, and add 4% noise to every voxel."""
    head_scale = compute_growth_scales(weeks).head
    image = simulate_head_motion(Image(volume.data, volume.lps_from_voxel), lps_from_head, head_scale, motion)
    box, _, offsets = _locate_head(image, motion @ lps_from_head, head_scale)
    noise_sd = _NOISE_FRACTION * np.average(image.data[box], weights=_compute_blend_weights(offsets))
    return replace(volume, data=np.abs(image.data + noise_sd * rng.standard_normal(image.data.shape, np.float32)))


def insert_head(
    background: Image, source: Image, lps_from_head: np.ndarray, head_scale: float, motion: np.ndarray
) -> Image:
    """Return a copy of `background` with the head of `source`, at `lps_from_head` (4, 4), moved by `motion` (4, 4)."""
    box, lps_from_box, offsets = _locate_head(background, motion @ lps_from_head, head_scale)
    ni, nj, nk = offsets.shape[:3]
    moved_head = source.resample_to_grid(np.linalg.solve(motion, lps_from_box), (ni, nj, nk)).data
    data = background.data.copy()
    data[box] += _compute_blend_weights(offsets) * (moved_head - data[box])
    return Image(data, background.lps_from_voxel)


def remove_head(image: Image, lps_from_head: np.ndarray, head_scale: float) -> Image:
    """Return a copy of `image` without the head at `lps_from_head` (4, 4).

    The head is replaced by the surrounding tissue, mirrored in the ellipsoid's surface.
    """
    box, _, offsets = _locate_head(image, lps_from_head, head_scale)
    radii = np.linalg.norm(offsets, axis=-1, keepdims=True)
    is_inside = radii[..., 0] < 1
    mirrored_offsets = normalize_vectors(offsets[is_inside]) * (2 - radii[is_inside])
    mirrored_mm = head_scale * (_HEAD_CENTRE_MM + mirrored_offsets * _HEAD_RADII_MM)
    mirrored_voxels = transform_points(np.linalg.solve(image.lps_from_voxel, lps_from_head), mirrored_mm)
    data = image.data.copy()
    data[box][is_inside] = map_coordinates(image.data, mirrored_voxels.T, order=1)
    return Image(data, image.lps_from_voxel)


def _locate_head(image: Image, lps_from_head: np.ndarray, head_scale: float) -> tuple[Box, np.ndarray, np.ndarray]:
    """Return the box of `image` about the head, the box's affine, and its voxels' offsets (ni, nj, nk, 3).

    An offset is from the ellipsoid's centre in units of its radii, so its norm is 1 on the surface.
    """
    centre_voxel = transform_points(np.linalg.inv(image.lps_from_voxel), lps_from_head[:3, 3])
    half_width = _BOX_HALF_WIDTH_MM * head_scale / image.voxel_mm
    start = np.clip(centre_voxel - half_width, 0, image.data.shape).astype(int)
    stop = np.clip(centre_voxel + half_width, 0, image.data.shape).astype(int)
    lps_from_box = image.lps_from_voxel @ make_affine(np.eye(3), start)
    box_voxels = np.moveaxis(np.indices(tuple(stop - start)), 0, -1)
    positions_mm = transform_points(np.linalg.solve(lps_from_head, lps_from_box), box_voxels) / head_scale
    return tuple(map(slice, start, stop, strict=True)), lps_from_box, (positions_mm - _HEAD_CENTRE_MM) / _HEAD_RADII_MM


def _compute_blend_weights(offsets: np.ndarray) -> np.ndarray:
    return np.clip(0.5 + (1 - np.linalg.norm(offsets, axis=-1)) * _EDGE_SLOPE, 0, 1)
