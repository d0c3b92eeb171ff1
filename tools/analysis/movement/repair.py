"""Removal of gross errors from a keypoint series, following the rules of Vasung et al. 2023."""

import numpy as np
from scipy.stats import trim_mean

from ....proto.keypoints import ARMS, EYES, LEGS
from ....tracker.keypoints.confidence import MIN_VALID_CONFIDENCE
from ...skeletons.pose_table import PoseTable
from ...skeletons.rigid_pairs import compute_pair_lengths_mm

BONES = {
    f"{name}_{side}": list(limb[start : start + 2])
    for name, limbs, start in (("tibia", LEGS, 1), ("femur", LEGS, 0), ("radius", ARMS, 1), ("humerus", ARMS, 0))
    for side, limb in zip("LR", limbs, strict=True)
}
"""The two keypoint indices of each limb bone, keyed by its published name. Bones are repaired in this order."""

_MIN_JUMP_MM = 10.0  # A displacement between consecutive volumes of at least this length splits a track.
_MAX_RELATIVE_LENGTH_ERROR = 0.3  # A larger deviation from a pair's trimmed mean length is a gross error.
_TRIMMED_FRACTION = 0.05  # The fraction of lengths that the trimmed mean excludes at each end.


def repair_keypoints_mm(table: PoseTable) -> np.ndarray:
    """Return the (rows, 16, 3) detected keypoints of `table` in mm, without their gross errors.

    Errors in labels are interpolated, as published. Errors in tracked keypoints become NaN instead, so that an
    estimated position is never counted as movement.
    """
    keypoints_mm = table.seen_mm
    if table.from_labels:
        _fill_single_frame_gaps(keypoints_mm)
    else:
        for track_mm, confidence in zip(keypoints_mm.swapaxes(0, 1), table.confidence.T, strict=True):
            track_mm[_find_unconfirmed_jumps(track_mm, confidence)] = np.nan

    # All lengths are measured before any pair is repaired, because pairs have keypoints in common.
    pairs = [*BONES.values(), EYES]
    lengths_by_pair_mm = [compute_pair_lengths_mm(keypoints_mm, pair) for pair in pairs]
    for pair, lengths_mm in zip(pairs, lengths_by_pair_mm, strict=True):
        _repair_length_outliers(keypoints_mm, pair, lengths_mm, interpolate=table.from_labels)
    return keypoints_mm


def _fill_single_frame_gaps(keypoints_mm: np.ndarray) -> None:
    """Replace each NaN in `keypoints_mm`, (rows, 16, 3), with the mean of the two adjacent rows, in place."""
    interior_mm = keypoints_mm[1:-1]
    neighbour_means_mm = (keypoints_mm[:-2] + keypoints_mm[2:]) / 2
    interior_mm[:] = np.where(np.isnan(interior_mm), neighbour_means_mm, interior_mm)


def _repair_length_outliers(
    keypoints_mm: np.ndarray, pair: list[int], lengths_mm: np.ndarray, *, interpolate: bool
) -> None:
    """Overwrite both keypoints of `pair` in the rows where `lengths_mm`, (rows,), has a gross error.

    With `interpolate`, outliers between two inlier rows are interpolated linearly and the others are kept. Without
    it, or if there is no inlier row, outliers become NaN.
    """
    if np.isnan(lengths_mm).all():
        return
    mean_length_mm = trim_mean(lengths_mm[np.isfinite(lengths_mm)], _TRIMMED_FRACTION)
    errors_mm = np.abs(lengths_mm - mean_length_mm)
    inlier_rows = np.flatnonzero(errors_mm <= _MAX_RELATIVE_LENGTH_ERROR * mean_length_mm)
    outlier_rows = np.flatnonzero(errors_mm > _MAX_RELATIVE_LENGTH_ERROR * mean_length_mm)
    if not (interpolate and len(inlier_rows)):
        keypoints_mm[np.ix_(outlier_rows, pair)] = np.nan
        return
    outlier_rows = outlier_rows[(inlier_rows[0] < outlier_rows) & (outlier_rows < inlier_rows[-1])]
    for keypoint_index in pair:
        for coordinates_mm in keypoints_mm[:, keypoint_index].T:
            coordinates_mm[outlier_rows] = np.interp(outlier_rows, inlier_rows, coordinates_mm[inlier_rows])


def _find_unconfirmed_jumps(track_mm: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Return a (rows,) mask of the samples of one keypoint's `track_mm`, (rows, 3), that are probably misdetections.

    The track is split into segments at missing samples and at jumps of at least `_MIN_JUMP_MM`. A sample next to a
    jump is flagged if the `confidence`, (rows,), of its segment never reaches `MIN_VALID_CONFIDENCE`.
    """
    displacements_mm = np.linalg.norm(np.diff(track_mm, axis=0), axis=1)
    starts_segment = ~(displacements_mm < _MIN_JUMP_MM)  # True for NaN too.
    segment_ids = np.r_[0, np.cumsum(starts_segment)]
    is_confirmed = np.isin(segment_ids, segment_ids[confidence >= MIN_VALID_CONFIDENCE])
    is_jump = displacements_mm >= _MIN_JUMP_MM
    is_next_to_jump = np.r_[False, is_jump] | np.r_[is_jump, False]
    return is_next_to_jump & ~is_confirmed
