"""Coordinate transforms.

Positions are in millimetres. A name of the form `a_from_b` is a (4, 4) matrix that maps coordinates in frame b to
coordinates in frame a.
"""

from math import acos, degrees, dist, hypot

import numpy as np

from .keypoints import BRAIN, EYE_L, EYE_R, EYES, HIP_L, HIP_R, HIPS, SHOULDER_L, SHOULDER_R, SHOULDERS, TRUNK

# Maps NIfTI world coordinates (RAS) to DICOM patient coordinates (LPS). The matrix is its own inverse.
LPS_FROM_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
# Angle by which the line from the brain centre to the midpoint of the eyes points below the head's anterior axis
# (Hoffmann et al. 2021).
EYE_DEPRESSION_ANGLE_DEG = 30.0
# Reflects the head frame in the midsagittal plane.
LEFT_RIGHT_MIRROR = np.diag([-1.0, 1.0, 1.0, 1.0])
_IDENTITY = np.eye(4)


def make_affine(linear: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return the (4, 4) affine matrix with the (3, 3) part `linear` and the (3,) translation `origin`."""
    a_from_b = _IDENTITY.copy()
    a_from_b[:3, :3] = linear
    a_from_b[:3, 3] = origin
    return a_from_b


def transform_points(a_from_b: np.ndarray, points_b: np.ndarray) -> np.ndarray:
    """Map `points_b`, of shape (..., 3), from frame b to frame a with the (4, 4) matrix `a_from_b`."""
    return points_b @ a_from_b[:3, :3].T + a_from_b[:3, 3]


def compute_axis_lengths(a_from_b: np.ndarray) -> np.ndarray:
    """Return the (3,) lengths in frame a of the unit axes of frame b, for the (4, 4) matrix `a_from_b`."""
    return np.array(list(map(hypot, *a_from_b[:3, :3].tolist(), strict=True)))


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit length along the last axis. A zero vector remains zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def build_orthonormal_basis(z: np.ndarray, towards_x: np.ndarray) -> np.ndarray:
    """Return the (3, 3) rotation whose third column is parallel to the (3,) vector `z`.

    The first column is the component of the (3,) vector `towards_x` that is perpendicular to `z`, normalized.
    """
    z = normalize_vectors(z)
    x = normalize_vectors(towards_x - z * (towards_x @ z))
    y = x[[2, 0, 1]] * z[[1, 2, 0]] - x[[1, 2, 0]] * z[[2, 0, 1]]  # Equals np.cross(z, x), which is slower.
    return np.array([x, y, z]).T


def find_nearest_rotation(linear: np.ndarray) -> np.ndarray:
    """Return the (3, 3) rotation that is closest to the (3, 3) matrix `linear` in the Frobenius norm."""
    u, _, vt = np.linalg.svd(linear)
    return u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt


def compute_rotation_angle_deg(first: np.ndarray, second: np.ndarray) -> float:
    """Return the angle in degrees between `first` and `second`, which are (3, 3) rotations or (4, 4) rigid poses."""
    cosine = (float(np.vdot(first[:3, :3], second[:3, :3])) - 1) / 2
    return degrees(acos(min(max(cosine, -1), 1)))


def compute_pose_distance(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return the translation in mm and the rotation in degrees between the (4, 4) rigid poses `first` and `second`."""
    return dist(first[:3, 3].tolist(), second[:3, 3].tolist()), compute_rotation_angle_deg(first, second)


def compute_displacement_mm(first: np.ndarray, second: np.ndarray, radius_mm: float) -> float:
    """Return the translation between the (4, 4) rigid poses `first` and `second` plus their rotation's arc length.

    The arc has the radius `radius_mm`, so no point within that distance of the origin moves by more than the result.
    """
    translation_mm, rotation_deg = compute_pose_distance(first, second)
    return add_arc_length_mm(translation_mm, rotation_deg, radius_mm)


def add_arc_length_mm(translation_mm: float, rotation_deg: float, radius_mm: float) -> float:
    """Return `translation_mm` plus the arc length of `rotation_deg` at `radius_mm`."""
    return translation_mm + radius_mm * float(np.radians(rotation_deg))


def compute_lps_from_head(keypoints_mm: np.ndarray) -> np.ndarray:
    """Return the (4, 4) pose of the head from the (16, 3) `keypoints_mm` in LPS.

    The origin is the brain centre. The axes point to the fetus's left, posterior and superior, with the midpoint of
    the eyes `EYE_DEPRESSION_ANGLE_DEG` below the anterior direction.
    """
    brain_mm = keypoints_mm[BRAIN]
    gaze_direction = keypoints_mm[EYES].mean(0) - brain_mm
    lps_from_gaze = build_orthonormal_basis(gaze_direction, keypoints_mm[EYE_L] - keypoints_mm[EYE_R])
    depression_rad = np.radians(EYE_DEPRESSION_ANGLE_DEG)
    sin, cos = np.sin(depression_rad), np.cos(depression_rad)
    gaze_from_head = np.array([[1, 0, 0], [0, -sin, cos], [0, -cos, -sin]])
    return make_affine(lps_from_gaze @ gaze_from_head, brain_mm)


def compute_lps_from_trunk(keypoints_mm: np.ndarray) -> np.ndarray:
    """Return the (4, 4) pose of the trunk from the (16, 3) `keypoints_mm` in LPS.

    The origin is the centroid of the hips and shoulders. The axes point to the fetus's left, posterior and superior.
    """
    superior = keypoints_mm[SHOULDERS].mean(0) - keypoints_mm[HIPS].mean(0)
    left = keypoints_mm[[HIP_L, SHOULDER_L]].sum(0) - keypoints_mm[[HIP_R, SHOULDER_R]].sum(0)
    return make_affine(build_orthonormal_basis(superior, left), keypoints_mm[TRUNK].mean(0))


def interpolate_rigid(start: np.ndarray, end: np.ndarray, fraction: float) -> np.ndarray:
    """Interpolate between the (4, 4) rigid poses `start` (at `fraction` 0) and `end` (at `fraction` 1).

    The matrices are blended linearly and projected to a rotation, so the poses must be less than 90° apart.
    """
    blended = start + fraction * (end - start)
    return make_affine(find_nearest_rotation(blended[:3, :3]), blended[:3, 3])
