"""Maternal anatomy: a uterus fitted around the fetus, the placenta, the umbilical cord, organs, muscle and fat."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.spatial.transform import Rotation

from ...proto.transforms import normalize_vectors, transform_points
from ...tracker.image.sampling import upsample_linear
from .shapes import ShapeList, Tissue, get_noise_texture, sample_texture
from .tissues import Tissues

_HULL_NORMALS = normalize_vectors(np.random.default_rng(0).standard_normal((120, 3)))
"""Unit normals of the planes that bound the amniotic sac."""
_DISTANCE_GRID_SIZE = 16
"""Samples per axis at which the distance maps are computed, before they are interpolated to the image grid."""


class _LayerParameters(NamedTuple):
    """The tissue layers outside the amniotic sac. Signals are relative to amniotic fluid."""

    wall_thickness_mm: float
    wall_signal: float
    placenta_signal: float
    placenta_texture_sd: float
    fine_texture_scale_mm: float
    muscle_signal: float
    fat_signal: float
    coarse_texture_scale_mm: float
    fat_threshold: float
    """The value of the coarse texture below which tissue is fat, and above which it is muscle."""
    min_body_wall_mm: float
    """Minimum distance from the uterine wall to the skin."""
    texture_offset: float


class Mother:
    """The anatomy around a fetus. The same seed gives the same mother for any fetal pose."""

    def __init__(self, centre_mm: np.ndarray, scale: float, seed: int, tissues: Tissues, extra_fluid_mm: float) -> None:
        """Draw a mother whose uterus is centred on `centre_mm` (3,) in LPS.

        `scale` is the fetal size relative to 30 weeks. `extra_fluid_mm` dilates the sac, as in early gestation.
        """
        rng = np.random.default_rng(seed)
        self._centre_mm = centre_mm
        self._scale = scale
        self._fluid_signal = tissues.fluid_gain
        self._placenta_direction, self._anterior_direction = normalize_vectors(rng.standard_normal((2, 3)))
        self._max_placenta_mm = rng.uniform(22, 65) * scale
        # The sac encloses three spherical pockets of fluid as well as the fetus.
        pocket_directions = normalize_vectors(rng.standard_normal((3, 3)))
        pocket_centres_mm = centre_mm + pocket_directions * rng.uniform(10, 65, (3, 1)) * scale
        self._pocket_extents_mm = (pocket_centres_mm @ _HULL_NORMALS.T + rng.uniform(15, 55, (3, 1)) * scale).max(0)
        self._sac_margin_mm = rng.uniform(-7, 1) + rng.exponential(3) + extra_fluid_mm
        self._placenta_inward_fraction = rng.uniform(0.2, 1.0)
        self._layers = _draw_layer_parameters(tissues.maternal_gain, rng)
        self._organs = ShapeList(rng)
        self._intrauterine_shapes = ShapeList(rng)
        self._add_organs(tissues.maternal_gain, rng)
        self._add_umbilical_cord(rng)
        self._add_uterine_folds(rng)

    def _add_organs(self, gain: float, rng: np.random.Generator) -> None:
        """Add random ellipsoids and tubes around the uterus, mainly posterior to it."""
        for _ in range(rng.integers(25, 70)):
            direction = normalize_vectors(rng.standard_normal(3) - 0.7 * self._anterior_direction)
            position_mm = self._centre_mm + direction * rng.uniform(80, 170) * self._scale**0.5
            signal = gain**0.5 * rng.uniform(0.1, 1.1) ** 1.5
            tissue = Tissue(signal, rng.uniform(0.03, 0.4), rng.uniform(1.8, 6), rng.uniform(0.3, 2.5))
            if rng.random() < 0.25:
                axes = Rotation.random(rng=rng).as_matrix()
                radii_mm = rng.uniform(10, 42, 3)
                outer_radii_mm = radii_mm + rng.uniform(0, 4)
                self._organs.add_ellipsoid(position_mm, axes, outer_radii_mm, Tissue(rng.uniform(0.02, 0.3)))
                self._organs.add_ellipsoid(position_mm, axes, radii_mm, tissue)
            else:
                radius_mm = 3 + rng.exponential(5)
                end_mm = position_mm + rng.normal(0, 25, 3)
                self._organs.add_capsule(position_mm, end_mm, radius_mm, radius_mm * rng.uniform(0.6, 1.3), tissue)

    def _add_umbilical_cord(self, rng: np.random.Generator) -> None:
        """Add a cord with two vessels, along a random walk that is attracted to the centre of the uterus."""
        scale = self._scale
        direction = rng.standard_normal(3)
        path_mm = [self._centre_mm + rng.normal(0, 20, 3)]
        for _ in range(45):
            attraction = (self._centre_mm - path_mm[-1]) / (190 * scale)
            direction = normalize_vectors(direction + rng.normal(0, 0.55, 3) + attraction)
            path_mm.append(path_mm[-1] + 10 * scale * direction)
        whartons_jelly = Tissue(self._fluid_signal * rng.uniform(0.6, 1.0))
        vessel = Tissue(rng.uniform(0.1, 0.6), 0.3)
        for start_mm, end_mm in pairwise(path_mm):
            self._intrauterine_shapes.add_capsule(start_mm, end_mm, 7 * scale, 7 * scale, whartons_jelly)
        for radius_mm in 2.8 * scale, 1.8 * scale:
            for start_mm, end_mm in pairwise(path_mm + rng.normal(0, 3 * scale, (len(path_mm), 3))):
                self._intrauterine_shapes.add_capsule(start_mm, end_mm, radius_mm, radius_mm, vessel)

    def _add_uterine_folds(self, rng: np.random.Generator) -> None:
        """Add up to five folds of wall or placenta, which fill part of the space between the fetus and the sac."""
        for _ in range(rng.integers(6)):
            direction = normalize_vectors(rng.standard_normal(3))
            position_mm = self._centre_mm + direction * rng.uniform(55, 105) * self._scale
            signal = (self._layers.wall_signal, self._layers.placenta_signal)[rng.integers(2)]
            tissue = Tissue(signal, rng.uniform(0.08, 0.28), rng.uniform(2.5, 6), 1.5)
            axes = Rotation.random(rng=rng).as_matrix()
            self._intrauterine_shapes.add_ellipsoid(position_mm, axes, rng.uniform(18, 60, 3) * self._scale, tissue)

    def render_background(
        self, fetus: ShapeList, shape: tuple[int, ...], lps_from_voxel: np.ndarray, voxel_mm: np.ndarray
    ) -> np.ndarray:
        """Return a float32 image of `shape` with everything except the fetus. The sac is fitted around `fetus`.

        The mean of `voxel_mm` (3,) is the width of the partial-volume edges.
        """
        organs = np.zeros(shape, np.float32)
        organ_occupancy = np.zeros(shape, np.float32)
        image = np.full(shape, self._fluid_signal, np.float32)
        self._organs.render_into(organs, organ_occupancy, lps_from_voxel, voxel_mm)
        self._intrauterine_shapes.render_into(image, np.zeros(shape, np.float32), lps_from_voxel, voxel_mm)

        grid_indices = np.moveaxis(np.indices((_DISTANCE_GRID_SIZE,) * 3), 0, -1)
        points_mm = transform_points(lps_from_voxel, (grid_indices + 0.5) * np.array(shape) / _DISTANCE_GRID_SIZE - 0.5)
        sac_distance_mm = self._compute_sac_distance_mm(fetus, points_mm)
        radial = normalize_vectors(points_mm - self._centre_mm)
        placenta_mm = self._max_placenta_mm * np.sqrt(np.maximum(radial @ self._placenta_direction - 0.25, 0) / 0.75)
        sac_distance_mm += self._placenta_inward_fraction * placenta_mm
        posterior_tissue_mm = 160 * np.clip(0.45 - radial @ self._anterior_direction, 0, 1) ** 1.5
        _render_layers(
            image,
            organs,
            organ_occupancy,
            upsample_linear(sac_distance_mm, shape),
            upsample_linear(placenta_mm, shape),
            upsample_linear(posterior_tissue_mm, shape),
            lps_from_voxel,
            voxel_mm.mean(),
            self._layers,
            get_noise_texture(),
        )
        return image

    def _compute_sac_distance_mm(self, fetus: ShapeList, points_mm: np.ndarray) -> np.ndarray:
        """Return the signed distance, positive outside, of `points_mm` (..., 3) from the hull of fetus and fluid."""
        extents_mm = np.maximum(fetus.compute_extents_mm(_HULL_NORMALS), self._pocket_extents_mm) + self._sac_margin_mm
        plane_distances_mm = (points_mm @ _HULL_NORMALS.T - extents_mm).astype(np.float32)
        max_distance_mm = plane_distances_mm.max(-1)
        # A log-sum-exp maximum over the planes rounds the corners of the convex hull.
        return max_distance_mm + 4 * np.log(np.exp((plane_distances_mm - max_distance_mm[..., None]) / 4).sum(-1)) - 5


def _draw_layer_parameters(gain: float, rng: np.random.Generator) -> _LayerParameters:
    """Draw the layers' thicknesses, signals and textures. Fat is suppressed with a probability of 0.85."""
    return _LayerParameters(
        wall_thickness_mm=rng.uniform(4, 12),
        wall_signal=gain * rng.uniform(0.3, 0.95),
        placenta_signal=gain**0.6 * rng.uniform(0.35, 1.0),
        placenta_texture_sd=rng.uniform(0.05, 0.28),
        fine_texture_scale_mm=rng.uniform(2.5, 6),
        muscle_signal=gain * rng.uniform(0.15, 0.6),
        fat_signal=gain * (rng.uniform(0.01, 0.15) if rng.random() < 0.85 else rng.uniform(0.4, 1.1)),
        coarse_texture_scale_mm=rng.uniform(6, 18),
        fat_threshold=rng.uniform(-0.4, 1.0),
        min_body_wall_mm=rng.uniform(8, 45),
        texture_offset=rng.uniform(0, 1000),
    )


@njit(cache=True, fastmath=True, inline="always")
def _evaluate_ramp(distance: float, width: float) -> float:
    """Return a step function of `distance` that rises linearly from 0 to 1 over `width`, centred on 0."""
    return min(max(0.5 + distance / width, 0.0), 1.0)


@njit(cache=True, fastmath=True, error_model="numpy")
def _render_layers(
    image: np.ndarray,
    organs: np.ndarray,
    organ_occupancy: np.ndarray,
    sac_distance_mm: np.ndarray,
    placenta_thickness_mm: np.ndarray,
    posterior_tissue_mm: np.ndarray,
    lps_from_voxel: np.ndarray,
    edge_width_mm: float,
    layers: _LayerParameters,
    texture: np.ndarray,
) -> None:
    """Composite into `image`, outwards from the sac: placenta, uterine wall, organs in muscle and fat, and air."""
    wall_mm, offset = layers.wall_thickness_mm, layers.texture_offset
    fine_mm, coarse_mm = layers.fine_texture_scale_mm, layers.coarse_texture_scale_mm
    to_x, to_y, to_z = lps_from_voxel[0], lps_from_voxel[1], lps_from_voxel[2]
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            for k in range(image.shape[2]):
                distance_mm = sac_distance_mm[i, j, k]
                placenta_mm = placenta_thickness_mm[i, j, k]
                skin_distance_mm = placenta_mm + wall_mm + layers.min_body_wall_mm + posterior_tissue_mm[i, j, k]
                if distance_mm < -10:
                    continue
                if distance_mm > skin_distance_mm + 10:
                    image[i, j, k] = 0
                    continue
                x = to_x[0] * i + to_x[1] * j + to_x[2] * k + to_x[3] + offset
                y = to_y[0] * i + to_y[1] * j + to_y[2] * k + to_y[3] + 3 * offset
                z = to_z[0] * i + to_z[1] * j + to_z[2] * k + to_z[3] + 7 * offset
                fine_noise = sample_texture(texture, x / fine_mm, y / fine_mm, z / fine_mm)
                # Shearing the coarse texture by the distance flattens it into sheets parallel to the uterine wall.
                coarse_noise = sample_texture(
                    texture, (x + 2 * distance_mm) / coarse_mm, (y - distance_mm) / coarse_mm, 0.6 * z / coarse_mm
                )
                distance_mm += (0.8 + 0.05 * placenta_mm) * coarse_noise + 0.4 * fine_noise
                signal = image[i, j, k]
                lobule_noise = 1 - 2 * np.exp(-3 * fine_noise * fine_noise) + coarse_noise
                placenta = layers.placenta_signal * (1 + layers.placenta_texture_sd * lobule_noise)
                signal += _evaluate_ramp(distance_mm, edge_width_mm) * (placenta - signal)
                wall = layers.wall_signal * (1 + 0.22 * fine_noise)
                signal += _evaluate_ramp(distance_mm - placenta_mm, edge_width_mm) * (wall - signal)
                muscle_fraction = _evaluate_ramp(coarse_noise - layers.fat_threshold, 0.35)
                body = layers.fat_signal + (layers.muscle_signal - layers.fat_signal) * muscle_fraction
                body = body * (1 + 0.17 * fine_noise) * (1 - organ_occupancy[i, j, k]) + organs[i, j, k]
                signal += _evaluate_ramp(distance_mm - placenta_mm - wall_mm, edge_width_mm) * (body - signal)
                image[i, j, k] = max(signal, 0.0) * _evaluate_ramp(skin_distance_mm - distance_mm, edge_width_mm)
