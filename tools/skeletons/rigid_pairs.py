"""Keypoint pairs whose distance is independent of the pose, and the measurement of those distances."""

from collections.abc import Sequence

import numpy as np

from ...proto.keypoints import BLADDER, EYES, HIP_L, HIP_R, HIPS, LIMB_BONES, SHOULDERS

BILATERAL_PAIRS: tuple[Sequence[int], ...] = (EYES, HIPS, SHOULDERS)
"""The rigid pairs that join a left keypoint to its right counterpart."""

RIGID_PAIRS: tuple[Sequence[int], ...] = (*reversed(LIMB_BONES), *BILATERAL_PAIRS, (BLADDER, HIP_L), (BLADDER, HIP_R))
"""All rigid pairs among the 15 body keypoints, as keypoint indices. Within a limb, the distal bone comes first."""


def compute_pair_lengths_mm(keypoints_mm: np.ndarray, pair: Sequence[int]) -> np.ndarray:
    """Return the (frames,) distances in mm between the two keypoints of `pair` in `keypoints_mm`, (frames, 16, 3)."""
    first_index, second_index = pair
    return np.linalg.norm(keypoints_mm[:, first_index] - keypoints_mm[:, second_index], axis=1)
