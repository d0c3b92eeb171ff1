"""Input patches of the refinement network.

Each patch is rotated into axes defined by the neighbouring keypoints, and mirrored on the right side. The network
therefore receives every joint of a class in the same orientation.
"""

import numpy as np
from numba import njit

from ...proto import KEYPOINTS
from ...proto.keypoints import ARMS, BLADDER, BRAIN, CONTRALATERAL_INDICES, EYES, HIP_L, HIP_R, HIPS, LEGS, SHOULDERS
from ...proto.transforms import normalize_vectors
from ..image.image import Image
from ..image.sampling import resample_oblique

REFINED_KEYPOINTS = slice(BRAIN)
"""All keypoints but the brain. Its centre is not a visible landmark, and refining it added error on real scans."""
PATCH_SIDE = 16  # voxels
PATCH_VOXEL_SIZES_MM = (2.55, 6.3)  # one channel for the joint, and one for its context

# Indices of the midpoints that `compute_patch_axes` appends to the keypoints.
_HIP_MIDPOINT, _SHOULDER_MIDPOINT, _EYE_MIDPOINT = range(len(KEYPOINTS), len(KEYPOINTS) + 3)


def _list_axis_landmarks() -> np.ndarray:
    """Return the (4, 15) indices of the points that define each patch's axes: z start, z end, x start and x end."""
    landmarks = {BLADDER: (_HIP_MIDPOINT, _SHOULDER_MIDPOINT, HIP_R, HIP_L)}
    for eye in EYES:
        landmarks[eye] = BRAIN, _EYE_MIDPOINT, CONTRALATERAL_INDICES[eye], eye
    for proximal, middle, distal in (*ARMS, *LEGS):
        landmarks[proximal] = _HIP_MIDPOINT, _SHOULDER_MIDPOINT, CONTRALATERAL_INDICES[proximal], proximal
        landmarks[middle] = proximal, middle, middle, distal
        landmarks[distal] = middle, distal, proximal, middle
    return np.array([landmarks[keypoint] for keypoint in sorted(landmarks)]).T


_AXIS_LANDMARKS = _list_axis_landmarks()
_MIRROR_SIGNS = np.array([[-1 if name.endswith("_r") else 1] for name in KEYPOINTS[REFINED_KEYPOINTS]])


def compute_patch_axes(keypoints_mm: np.ndarray) -> np.ndarray:
    """Return the (15, 3, 3) patch axes, as LPS column vectors, for the (16, 3) LPS `keypoints_mm`.

    Axes that depend on a NaN keypoint are NaN.
    """
    points_mm = np.vstack([keypoints_mm, keypoints_mm[[HIPS, SHOULDERS, EYES]].mean(1)])
    z_start, z_end, x_start, x_end = points_mm[_AXIS_LANDMARKS]
    z_axes = normalize_vectors(z_end - z_start)
    y_axes = normalize_vectors(np.cross(z_axes, x_end - x_start))
    return np.stack([np.cross(y_axes, z_axes), _MIRROR_SIGNS * y_axes, z_axes], axis=-1)


def extract_patches(normalized_image: Image, centres_mm: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Sample `normalized_image` around the (n, 3) LPS `centres_mm`, along the (n, 3, 3) `axes`.

    Return an array of shape (n, voxel sizes, 16, 16, 16).
    """
    voxel_axes_mm = axes[:, None] * np.array(PATCH_VOXEL_SIZES_MM)[:, None, None]
    lps_from_patch = np.tile(np.eye(4), (len(axes), len(PATCH_VOXEL_SIZES_MM), 1, 1))
    lps_from_patch[..., :3, :3] = voxel_axes_mm
    lps_from_patch[..., :3, 3] = centres_mm[:, None] - voxel_axes_mm.sum(-1) * (PATCH_SIDE - 1) / 2
    voxel_from_patch = np.linalg.inv(normalized_image.lps_from_voxel) @ lps_from_patch
    return _resample_patches(normalized_image.data, voxel_from_patch)


@njit(cache=True, nogil=True)
def _resample_patches(image: np.ndarray, voxel_from_patch: np.ndarray) -> np.ndarray:
    point_count, scale_count = len(voxel_from_patch), len(PATCH_VOXEL_SIZES_MM)
    patches = np.zeros((point_count, scale_count, PATCH_SIDE, PATCH_SIDE, PATCH_SIDE), np.float32)
    for point in range(point_count):
        for scale in range(scale_count):
            resample_oblique(image, voxel_from_patch[point, scale], patches[point, scale])
    return patches
