"""Detection of the frames of a keypoint series that contain a gross labelling error."""

import numpy as np

from ...proto.keypoints import BRAIN
from .rigid_pairs import RIGID_PAIRS, compute_pair_lengths_mm

# A rigid pair's length may differ from its median by the sum of these two tolerances.
_ABSOLUTE_TOLERANCE_MM = 5.0
_RELATIVE_TOLERANCE = 0.08


def find_inlier_frames(keypoints_mm: np.ndarray) -> np.ndarray:
    """Return a (frames,) mask of the frames in `keypoints_mm`, (frames, 16, 3), that have no gross error.

    An inlier frame has all 15 body keypoints, and the length of every rigid pair is close to its median over the
    series. The brain keypoint is ignored.
    """
    is_complete = np.isfinite(keypoints_mm[:, :BRAIN]).all((1, 2))
    if not is_complete.any():
        return is_complete
    lengths_mm = np.column_stack([compute_pair_lengths_mm(keypoints_mm, pair) for pair in RIGID_PAIRS])
    median_lengths_mm = np.nanmedian(lengths_mm, axis=0)
    tolerances_mm = _ABSOLUTE_TOLERANCE_MM + _RELATIVE_TOLERANCE * median_lengths_mm
    return is_complete & np.all(np.abs(lengths_mm - median_lengths_mm) < tolerances_mm, axis=1)
