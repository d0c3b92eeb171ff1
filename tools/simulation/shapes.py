"""Rasterization of textured ellipsoids and tapered capsules, with partial-volume edges."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.ndimage import gaussian_filter

from ...proto.transforms import build_orthonormal_basis
from ...tracker.image.sampling import interpolate_trilinear

TEXTURE_PERIOD = 48
"""Number of voxels after which the noise texture repeats along each axis."""
_CAPSULE_X_DIRECTION = np.array([0.81, 0.47, 0.35])
"""An arbitrary direction that fixes a capsule's rotation about its own axis."""
_MIN_RADIUS_MM = 0.3


class Tissue(NamedTuple):
    """The appearance of one tissue. The order of the fields is the order in which `_render_primitives` reads them."""

    signal: float
    """Mean signal, relative to amniotic fluid."""
    texture_sd: float = 0.1
    """Standard deviation of the texture, as a fraction of `signal`."""
    texture_scale_mm: float = 4.0
    """Size of one voxel of the noise texture."""
    roughness_mm: float = 0.4
    """Standard deviation of the surface displacement that the texture causes."""
    septa_contrast: float = 0.0
    """Fraction of the signal lost in the septa between muscle bundles, from 0 to 1."""


@cache
def get_noise_texture() -> np.ndarray:
    """Return periodic noise of unit variance, (49, 49, 49). Each axis repeats its first plane for interpolation."""
    white_noise = np.random.default_rng(0).standard_normal((TEXTURE_PERIOD,) * 3)
    noise = gaussian_filter(white_noise, 0.7, mode="wrap") + 2.5 * gaussian_filter(white_noise, 2.0, mode="wrap")
    return np.pad(noise / noise.std(), (0, 1), mode="wrap").astype(np.float32)


@njit(cache=True, fastmath=True, inline="always")
def sample_texture(texture: np.ndarray, x: float, y: float, z: float) -> float:
    """Interpolate the periodic `texture` at the position (`x`, `y`, `z`), in texture voxels."""
    return interpolate_trilinear(texture, _wrap_coordinate(x), _wrap_coordinate(y), _wrap_coordinate(z))


@njit(cache=True, fastmath=True, inline="always")
def _wrap_coordinate(coordinate: float) -> float:
    return coordinate - TEXTURE_PERIOD * np.floor(coordinate * (1 / TEXTURE_PERIOD))


class ShapeList:
    """An ordered list of geometric primitives in LPS millimetres. Later primitives occlude earlier ones."""

    def __init__(self, rng: np.random.Generator) -> None:
        """Create an empty list. `rng` draws the texture offset of each primitive that is added."""
        self._rng = rng
        self._rows: list[list[float]] = []
        """One row per primitive: origin (3), axes (9), radii (3), length, taper, `Tissue` (5), texture offset."""

    def __len__(self) -> int:
        return len(self._rows)

    def add_ellipsoid(self, centre_mm: np.ndarray, axes: np.ndarray, radii_mm: np.ndarray, tissue: Tissue) -> None:
        """Append an ellipsoid at `centre_mm` (3,), with `radii_mm` (3,) along the columns of `axes` (3, 3)."""
        self._add_primitive(centre_mm, axes, radii_mm, 0.0, 1.0, tissue)

    def add_capsule(
        self, start_mm: np.ndarray, end_mm: np.ndarray, start_radius_mm: float, end_radius_mm: float, tissue: Tissue
    ) -> None:
        """Append a capsule from `start_mm` (3,) to `end_mm` (3,), whose radius changes linearly between its ends."""
        axes = build_orthonormal_basis(end_mm - start_mm + 1e-6, _CAPSULE_X_DIRECTION)
        length_mm = float(np.linalg.norm(end_mm - start_mm))
        taper = end_radius_mm / start_radius_mm
        self._add_primitive(start_mm, axes, np.full(3, start_radius_mm), length_mm, taper, tissue)

    def _add_primitive(
        self,
        origin_mm: np.ndarray,
        axes: np.ndarray,
        radii_mm: np.ndarray,
        length_mm: float,
        taper: float,
        tissue: Tissue,
    ) -> None:
        """Append an ellipsoid swept by `length_mm` along its third axis, and scaled by `taper` at the far end."""
        texture_offset = self._rng.uniform(0, 1000)
        radii_mm = np.maximum(radii_mm, _MIN_RADIUS_MM)
        self._rows.append([*origin_mm, *axes.T.ravel(), *radii_mm, length_mm, taper, *tissue, texture_offset])

    def compute_extents_mm(self, directions: np.ndarray) -> np.ndarray:
        """Return the support function (n,): the largest projection of any primitive on each of `directions` (n, 3)."""
        rows = np.array(self._rows)
        origins_mm, axes, radii_mm = rows[:, :3], rows[:, 3:12].reshape(-1, 3, 3), rows[:, 12:15, None]
        lengths_mm, tapers = rows[:, 15:16], rows[:, 16:17]
        local_directions = axes @ directions.T
        start_extents_mm = np.linalg.norm(local_directions * radii_mm, axis=1)
        end_extents_mm = lengths_mm * local_directions[:, 2] + tapers * start_extents_mm
        return (origins_mm @ directions.T + np.maximum(start_extents_mm, end_extents_mm)).max(0)

    def render_into(
        self,
        image: np.ndarray,
        occupancy: np.ndarray,
        lps_from_voxel: np.ndarray,
        voxel_mm: np.ndarray,
        selection: slice = slice(None),
    ) -> None:
        """Composite the primitives in `selection` into `image` (ni, nj, nk), in place.

        `occupancy` (ni, nj, nk) is raised to the fraction of each voxel that a primitive fills. The mean of
        `voxel_mm` (3,) is the width of the partial-volume edge.
        """
        if rows := self._rows[selection]:
            voxel_from_lps = np.linalg.inv(lps_from_voxel)
            texture = get_noise_texture()
            _render_primitives(image, occupancy, np.array(rows), lps_from_voxel, voxel_from_lps, voxel_mm, texture)


@njit(cache=True, fastmath=True, error_model="numpy")
def _render_primitives(
    image: np.ndarray,
    occupancy: np.ndarray,
    rows: np.ndarray,
    lps_from_voxel: np.ndarray,
    voxel_from_lps: np.ndarray,
    voxel_mm: np.ndarray,
    texture: np.ndarray,
) -> None:
    """Composite each primitive of `rows` (n, 23) into `image`, using its approximate signed distance."""
    edge_width_mm = voxel_mm.mean()
    local_from_voxel = np.empty((3, 4))
    box_start = np.empty(3, np.int64)
    box_stop = np.empty(3, np.int64)
    for row in rows:
        origin_mm = row[:3]
        axes = row[3:12].copy().reshape(3, 3)
        radius_x, radius_y, radius_z, length_mm, taper = row[12:17]
        signal, texture_sd, texture_scale_mm, roughness_mm, septa_contrast, offset = row[17:]
        margin_mm = edge_width_mm / 2 + 2.5 * roughness_mm
        bounding_radius_mm = max(radius_x, radius_y, radius_z) * max(taper, 1.0) + margin_mm
        for axis in range(3):
            for column in range(4):
                local_from_voxel[axis, column] = (axes[axis] * lps_from_voxel[:3, column]).sum()
            local_from_voxel[axis, 3] -= (axes[axis] * origin_mm).sum()
            start = (voxel_from_lps[axis, :3] * origin_mm).sum() + voxel_from_lps[axis, 3]
            end = start + length_mm * (voxel_from_lps[axis, :3] * axes[2]).sum()
            bounding_radius = bounding_radius_mm * np.linalg.norm(voxel_from_lps[axis, :3])
            box_start[axis] = max(np.ceil(min(start, end) - bounding_radius), 0)
            box_stop[axis] = min(np.floor(max(start, end) + bounding_radius) + 1, image.shape[axis])
        max_squared_radius = (max(taper, 1.0) + margin_mm / min(radius_x, radius_y, radius_z)) ** 2
        inverse_length = 1 / max(length_mm, 1e-6)
        frequency = 1 / texture_scale_mm
        inverse_x = 1 / radius_x
        inverse_y = 1 / radius_y
        inverse_z = 1 / radius_z
        to_x, to_y, to_z = local_from_voxel[0], local_from_voxel[1], local_from_voxel[2]
        for i in range(box_start[0], box_stop[0]):
            for j in range(box_start[1], box_stop[1]):
                for k in range(box_start[2], box_stop[2]):
                    x = to_x[0] * i + to_x[1] * j + to_x[2] * k + to_x[3]
                    y = to_y[0] * i + to_y[1] * j + to_y[2] * k + to_y[3]
                    z = to_z[0] * i + to_z[1] * j + to_z[2] * k + to_z[3]
                    axial_fraction = min(max(z * inverse_length, 0.0), 1.0)
                    # (u, v, w) is the offset from the nearest point of the axis, in units of the radii.
                    u, v, w = x * inverse_x, y * inverse_y, (z - axial_fraction * length_mm) * inverse_z
                    squared_radius = u * u + v * v + w * w + 1e-9
                    if squared_radius > max_squared_radius:
                        continue
                    squared_gradient = (u * inverse_x) ** 2 + (v * inverse_y) ** 2 + (w * inverse_z) ** 2
                    gradient = np.sqrt((squared_gradient + 1e-9 * inverse_x * inverse_x) / squared_radius)
                    distance_mm = (np.sqrt(squared_radius) - 1 - (taper - 1) * axial_fraction) / gradient
                    if distance_mm > margin_mm:
                        continue
                    noise = sample_texture(
                        texture, x * frequency + offset, y * frequency + 3 * offset, z * frequency + 7 * offset
                    )
                    fraction = min(max(0.5 - (distance_mm - roughness_mm * noise) / edge_width_mm, 0.0), 1.0)
                    gain = max(1 + texture_sd * noise, 0.0)
                    if septa_contrast > 0:
                        # Septa are the zero crossings of a texture that is elongated along the primitive's axis.
                        fibres = sample_texture(texture, x / 8 + 5 * offset, y / 8 + offset, z / 20)
                        gain *= 1 + 0.15 * septa_contrast * fibres - septa_contrast * max(1 - 2.2 * abs(fibres), 0.0)
                    image[i, j, k] += fraction * (signal * gain - image[i, j, k])
                    occupancy[i, j, k] = max(occupancy[i, j, k], fraction)
