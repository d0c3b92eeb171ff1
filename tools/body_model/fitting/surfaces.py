"""Oriented point clouds that sample the body surface, computed from a mesh or from a mask."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import find_objects, gaussian_filter, map_coordinates
from scipy.spatial import KDTree

from ....proto.transforms import normalize_vectors, transform_points

_MAX_MASK_SURFACE_POINTS = 5000
_MASK_THRESHOLD = 0.5
_CROP_MARGIN_VOXELS = 3  # around the mask's bounding box, for the smoothing kernel
_NORMAL_SMOOTHING_SD_VOXELS = 0.8


@dataclass(frozen=True, eq=False)
class Surface:
    """Points on a surface with their outward unit normals. Both arrays have shape (points, 3)."""

    points_mm: np.ndarray
    normals: np.ndarray

    @cached_property
    def tree(self) -> KDTree:
        """A k-d tree of `points_mm`, for nearest-neighbour queries."""
        return KDTree(self.points_mm, balanced_tree=False)

    def subsample_points(self, max_count: int) -> Surface:
        """Return a deterministic pseudo-random subset of at most `max_count` points, in their original order."""
        indices = np.sort(np.random.default_rng(0).permutation(len(self.normals))[:max_count])
        return Surface(self.points_mm[indices], self.normals[indices])


def compute_mesh_surface(vertices_mm: np.ndarray, faces: np.ndarray) -> Surface:
    """Return the (vertices, 3) `vertices_mm` with their area-weighted normals, given the (triangles, 3) `faces`."""
    first, second, third = vertices_mm[faces.T]
    corner_normals = np.tile(np.cross(second - first, third - first), (3, 1))
    corner_vertices = faces.T.ravel()
    normal_sums = [np.bincount(corner_vertices, component, len(vertices_mm)) for component in corner_normals.T]
    return Surface(vertices_mm, normalize_vectors(np.transpose(normal_sums)))


def extract_mask_surface(mask: np.ndarray, lps_from_voxel: np.ndarray) -> Surface | None:
    """Return the marching-cubes surface of a 3D `mask` of labels or probabilities, in LPS.

    The surface is open where the body leaves the field of view. Return None if the mask is empty, full or a single
    slice.
    """
    from skimage.measure import marching_cubes

    is_inside = mask > _MASK_THRESHOLD
    if is_inside.all() or not is_inside.any() or min(mask.shape) < 2:
        return None
    bounding_box = find_objects(is_inside.view(np.uint8))[0]
    crop = tuple(
        slice(max(extent.start - _CROP_MARGIN_VOXELS, 0), extent.stop + _CROP_MARGIN_VOXELS) for extent in bounding_box
    )
    probabilities = np.clip(mask[crop], 0, 1).astype(np.float32)
    crop_coordinates = marching_cubes(probabilities, _MASK_THRESHOLD)[0]

    # The normals come from the smoothed mask, because those of a binary mask have staircase artefacts.
    smoothed = gaussian_filter(probabilities, _NORMAL_SMOOTHING_SD_VOXELS)
    gradients = [map_coordinates(component, crop_coordinates.T, order=1) for component in np.gradient(smoothed)]
    normals = normalize_vectors(-np.transpose(gradients) @ np.linalg.inv(lps_from_voxel[:3, :3]))
    points_mm = transform_points(lps_from_voxel, crop_coordinates + [extent.start for extent in crop])
    return Surface(points_mm, normals).subsample_points(_MAX_MASK_SURFACE_POINTS)
