"""The closed surface mesh of the template, and its linear blend skinning weights."""

import numpy as np
import trimesh
from scipy.special import logsumexp, softmax
from skimage.measure import marching_cubes

from .anatomy import AXIAL_PRIMITIVES, FACE_PRIMITIVES, JOINTS, LEFT_LIMB_PRIMITIVES, SweptEllipsoid, get_bone

# The grid on which the signed distance is sampled. Its spacing gives more vertices than SMPL's 6890, so that the
# default vertex IDs of the smplx library exist.
_GRID_SPACING_MM = 4.0
_GRID_MIN_MM = np.array([-202.0, -166.0, -58.0])
_GRID_MAX_MM = np.array([203.0, 236.0, 62.0])
_LEFT_RIGHT_REFLECTION = np.array([-1, 1, 1])

_SKINNING_SOFTNESS_MM = 0.8  # The temperature of the softmax over the distances to each joint's primitives.
_SPINE_WEIGHT_OFFSET_MM = 12  # A spine joint's weight peaks this far above the joint.
_WEIGHT_SMOOTHING_ITERATIONS = 5
_MAX_JOINTS_PER_VERTEX = 4
_MIN_SKINNING_WEIGHT = 0.005  # Smaller weights are set to zero.


def build_surface_mesh() -> trimesh.Trimesh:
    """Return the surface of the smooth union of the template's primitives, in millimetres."""
    axes = [np.arange(start, stop, _GRID_SPACING_MM) for start, stop in zip(_GRID_MIN_MM, _GRID_MAX_MM, strict=True)]
    points_mm = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    points_mm[..., 0] = np.abs(points_mm[..., 0])  # This mirrors the left side's primitives to the right.

    axial_distances_mm, limb_distances_mm, face_distances_mm = (
        [_compute_signed_distance_mm(primitive, points_mm) for primitive in primitives]
        for primitives in (AXIAL_PRIMITIVES, LEFT_LIMB_PRIMITIVES, FACE_PRIMITIVES)
    )
    axial_distance_mm = _compute_smooth_minimum(axial_distances_mm, softness_mm=3.0)
    limb_distance_mm = _compute_smooth_minimum(limb_distances_mm, softness_mm=1.2)
    body_distance_mm = _compute_smooth_minimum([axial_distance_mm, limb_distance_mm], softness_mm=2.0)
    distance_mm = _compute_smooth_minimum([body_distance_mm, *face_distances_mm], softness_mm=0.8)

    vertices_mm, faces, *_ = marching_cubes(distance_mm, 0.0, spacing=(_GRID_SPACING_MM,) * 3)
    mesh = trimesh.Trimesh(vertices_mm + _GRID_MIN_MM, faces, process=False)
    mesh.fix_normals()
    return trimesh.smoothing.filter_taubin(mesh, nu=0.52, iterations=6)


def compute_skinning_weights(mesh: trimesh.Trimesh) -> np.ndarray:
    """Return the (vertices, 24) skinning weights of `mesh`. Each row sums to 1 and has at most 4 non-zero entries.

    A vertex is assigned to the joints of the nearest primitives, and the weights are then smoothed over the mesh.
    """
    distances_mm = np.full((len(mesh.vertices), len(JOINTS)), np.inf)
    for primitive in (*AXIAL_PRIMITIVES, *FACE_PRIMITIVES, *LEFT_LIMB_PRIMITIVES):
        for side, reflection in ("_l", 1), ("_r", _LEFT_RIGHT_REFLECTION):
            joint_index = JOINTS.index(primitive.bone if primitive.bone in JOINTS else primitive.bone + side)
            primitive_distances_mm = _compute_signed_distance_mm(primitive, mesh.vertices * reflection)
            distances_mm[:, joint_index] = np.minimum(distances_mm[:, joint_index], primitive_distances_mm)
    weights = softmax(-distances_mm / _SKINNING_SOFTNESS_MM, axis=1)

    # The trunk's primitives span several joints, so their total weight is redistributed along the spine by height.
    spine_indices = [JOINTS.index(joint) for joint in ("pelvis", "spine1", "spine2", "spine3")]
    peak_heights_mm = [get_bone(JOINTS[index]).joint_mm[1] + _SPINE_WEIGHT_OFFSET_MM for index in spine_indices]
    fractions = np.array([np.interp(mesh.vertices[:, 1], peak_heights_mm, row) for row in np.eye(len(spine_indices))])
    weights[:, spine_indices] = weights[:, spine_indices].sum(1, keepdims=True) * fractions.T

    neighbour_averaging = trimesh.smoothing.laplacian_calculation(mesh)
    for _ in range(_WEIGHT_SMOOTHING_ITERATIONS):
        weights = neighbour_averaging @ weights
    smallest_kept_weights = np.sort(weights, axis=1)[:, [-_MAX_JOINTS_PER_VERTEX]]
    weights[weights < np.maximum(smallest_kept_weights, _MIN_SKINNING_WEIGHT)] = 0
    return weights / weights.sum(1, keepdims=True)


def _compute_smooth_minimum(distances_mm: list[np.ndarray], softness_mm: float) -> np.ndarray:
    """Return the signed distance of the union of several shapes, with joins rounded over about `softness_mm`."""
    return -softness_mm * logsumexp(-np.array(distances_mm) / softness_mm, axis=0)


def _compute_signed_distance_mm(primitive: SweptEllipsoid, points_mm: np.ndarray) -> np.ndarray:
    """Approximate the distance from `points_mm`, (..., 3), to the surface of `primitive`. It is negative inside."""
    offsets_mm = points_mm - primitive.start_mm
    sweep_mm = np.subtract(primitive.end_mm or primitive.start_mm, primitive.start_mm)
    sweep_fractions = np.clip(offsets_mm @ sweep_mm / (sweep_mm @ sweep_mm + 1e-9), 0, 1)[..., None]
    radii_mm = np.array(primitive.radii_mm) * (1 + (primitive.taper - 1) * sweep_fractions)
    normalized_offsets = (offsets_mm - sweep_fractions * sweep_mm) / radii_mm + 1e-9
    normalized_radius = np.linalg.norm(normalized_offsets, axis=-1)
    # A first-order estimate: the implicit function `normalized_radius - 1`, divided by the norm of its gradient.
    return (normalized_radius - 1) * normalized_radius / np.linalg.norm(normalized_offsets / radii_mm, axis=-1)
