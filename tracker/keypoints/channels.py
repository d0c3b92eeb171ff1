"""The layout of the keypoint network's output channels.

A small network cannot distinguish left from right, so both sides of a keypoint class use one heatmap. Part affinity
fields indicate which peaks a bone connects, and orientation fields give the superior and posterior directions of the
head and the trunk. Left and right then follow from a cross product.
"""

import numpy as np

from ...proto import KEYPOINTS
from ...proto.transforms import make_affine

KEYPOINT_CLASSES = ("ankle", "knee", "bladder", "elbow", "eye", "hip", "shoulder", "wrist", "brain")
"""The keypoint heatmaps, in channel order."""
CLASS_OF_KEYPOINT = np.array([KEYPOINT_CLASSES.index(name.split("_")[0]) for name in KEYPOINTS])
"""The (16,) heatmap channel of each keypoint."""
BODY_MASK = len(KEYPOINT_CLASSES)
"""The last heatmap channel, which segments the fetal body."""
HEATMAP_COUNT = len(KEYPOINT_CLASSES) + 1

VECTOR_FIELDS = ("thigh", "shank", "upper_arm", "forearm", "head_up", "head_back", "trunk_up", "trunk_back")
"""Each has three channels: a unit vector in the axes of the input grid inside the body part, and zero outside."""
THIGH, SHANK, UPPER_ARM, FOREARM, HEAD_UP, HEAD_BACK, TRUNK_UP, TRUNK_BACK = range(len(VECTOR_FIELDS))
FIELD_CHANNEL_COUNT = 3 * len(VECTOR_FIELDS)

HEATMAP_STRIDE = 2  # input voxels per heatmap voxel, along each axis
FIELD_STRIDE = 4  # input voxels per vector-field voxel, along each axis
HEATMAP_SD_MM = 3.6  # standard deviation of the Gaussian training target of a keypoint


def make_input_from_output(stride: int) -> np.ndarray:
    """Return the (4, 4) affine from voxel indices of an output with the given `stride` to input voxel indices."""
    return make_affine(stride * np.eye(3), np.full(3, (stride - 1) / 2))
