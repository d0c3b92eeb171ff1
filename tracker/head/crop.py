"""The head network's input and output. The input is a cube that is aligned and scaled to an initial head pose."""

import numpy as np

from ...proto.transforms import make_affine

SIDE_VOXELS = 32
VOXEL_MM = 3.9
"""The input voxel size for a head of 30 weeks."""
FEATURE_STRIDE = 4
"""Input voxels for each voxel of the feature map that votes for the pose."""
MASK_STRIDE = 2
"""Input voxels for each voxel of the brain mask."""
BRAIN_VOXEL = (SIDE_VOXELS - 1) / 2 + np.array([0.0, 1.0, 2.0])
"""The brain centre if the initial pose is exact. It is shifted posteriorly and superiorly to include the face."""

# Indices into the output vector. Directions are along the axes of the crop.
AXES = slice(0, 9)
"""A 3x3 matrix whose columns are the head's left, posterior and superior axes. They shorten with uncertainty."""
OFFSET = slice(9, 12)
"""The brain centre relative to the centre of the crop, in feature-map voxels."""
LOG_SCALE, LOG_ERROR_RAD, LOG_ERROR_OFFSET, HEAD_LOGIT = range(12, 16)


def compute_lps_from_crop(lps_from_head: np.ndarray, head_scale: float) -> np.ndarray:
    """Return the 4x4 map from input voxels to LPS mm for the pose `lps_from_head` of a head of `head_scale`."""
    voxel_mm = VOXEL_MM * head_scale
    return lps_from_head @ make_affine(voxel_mm * np.eye(3), -voxel_mm * BRAIN_VOXEL)
