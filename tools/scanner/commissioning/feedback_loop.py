"""Diagnosis of a sequence's feedback loop, from how the field of view responds to the prescriptions over time.

Only the lengths of shifts are compared, so swapped or flipped axes do not affect a diagnosis.
"""

import math
from collections import Counter

import numpy as np
from scipy.spatial.transform import Rotation

from ....proto import Pose

MIN_TRANSLATION_MM = 8.0
"""The smallest translation that counts as deliberate."""
MIN_ROTATION_DEG = 5.0
"""The smallest rotation that counts as deliberate."""
# Largest feedback lag that is tested, in volumes. A lag of 1 is correct.
_MAX_LAG_VOLUMES = 3
# A step is reversed if a later step cancels it to within this fraction of its length.
_MAX_REVERSAL_RESIDUAL = 0.3
# The accumulating model is selected if its error is at most this fraction of the absolute model's.
_MAX_MODEL_ERROR_RATIO = 0.3
# Largest variation, in mm or in direction cosines, of a header value that counts as constant.
_CONSTANT_TOLERANCE = 1e-3

_STALE_HEADERS = (
    "the image headers are stale: the field of view {verb}, but the headers keep its first {quantity};"
    " make the scanner update them, or set header_geometry in the plan"
)


def diagnose_unstable_loop(poses: list[Pose]) -> str | None:
    """Return why the feedback loop oscillates or diverges in the consecutive `poses`, or None if it does not."""
    if _is_constant([pose.view_centre_mm for pose in poses]) and _has_reversal(
        np.diff(_get_head_poses(poses)[:, :3, 3], axis=0), MIN_TRANSLATION_MM
    ):
        return _STALE_HEADERS.format(verb="moves", quantity="position")
    if _is_constant([pose.view_axes for pose in poses]) and _has_reversal(
        compute_rotation_steps_deg(_get_head_poses(poses)), MIN_ROTATION_DEG
    ):
        return _STALE_HEADERS.format(verb="rotates", quantity="orientation")
    # Each step of the field of view should equal a step of the shift. If it accumulates, it equals the shift itself.
    shifts_mm = _get_shifts_mm(poses)
    applied_mm = _compute_step_lengths_mm(_get_view_centres_mm(poses))
    absolute_error_mm = _compute_model_error_mm(_compute_step_lengths_mm(shifts_mm), applied_mm)
    shift_lengths_mm = {index: math.hypot(*shift_mm) for index, shift_mm in shifts_mm.items()}
    accumulated_error_mm = _compute_model_error_mm(shift_lengths_mm, applied_mm)
    if absolute_error_mm > MIN_TRANSLATION_MM and accumulated_error_mm < _MAX_MODEL_ERROR_RATIO * absolute_error_mm:
        return (
            "the shift is accumulated: the sequence adds navigator_shift_mm to the previous position of the field of"
            " view; add it to the position in the reference volume"
        )
    return None


def estimate_lag(poses: list[Pose]) -> int:
    """Return the number of volumes from a prescription in `poses` to its application. The correct lag is 1."""
    prescribed_mm = _compute_step_lengths_mm(_get_shifts_mm(poses))
    applied_mm = _compute_step_lengths_mm(_get_view_centres_mm(poses))

    def compute_correlation(lag: int) -> float:
        return sum(length_mm * applied_mm.get(index + lag, 0) for index, length_mm in prescribed_mm.items())

    return max(range(1, _MAX_LAG_VOLUMES + 1), key=compute_correlation)


def diagnose_request_index(poses: list[Pose], lag: int | None) -> str | None:
    """Return how the index in the sequence's requests is wrong, or None if `poses` do not show that it is.

    `lag` is the result of `estimate_lag`, or None if the field of view never moved.
    """
    offsets = Counter(pose.requested_index - pose.index for pose in poses if pose.requested_index is not None)
    if not offsets or lag == 1:
        return None
    ((offset, _),) = offsets.most_common(1)
    if offset == 1:
        return "the index is off by one: the sequence requests the next navigator; subtract 1 from its index"
    # A correct request also lags by 1 if it is sent after the pose is published, so the numbering must confirm this.
    counts_from_one = any(pose.head_motion and pose.head_motion.reference_index == 1 for pose in poses)
    if offset == -1 and counts_from_one:
        return "the index is off by one: the scanner counts from 1 and the sequence from 0; add 1 to its index"
    return None


def compute_rotation_steps_deg(transforms: np.ndarray) -> np.ndarray:
    """Return the (N - 1, 3) rotation vectors in degrees between the consecutive rigid `transforms` (N, 4, 4)."""
    rotations = transforms[:, :3, :3]
    return np.reshape([compute_rotation_vector_deg(step) for step in rotations[1:] @ rotations[:-1].mT], (-1, 3))


def compute_rotation_vector_deg(rotation: np.ndarray) -> np.ndarray:
    """Return the (3,) rotation vector of the matrix `rotation` (3, 3), in degrees."""
    return Rotation.from_matrix(rotation).as_rotvec(degrees=True)


def _get_head_poses(poses: list[Pose]) -> np.ndarray:
    """Return the (N, 4, 4) valid phantom poses among `poses`."""
    return np.reshape([np.asarray(pose.head.lps_from_part) for pose in poses if pose.head.valid], (-1, 4, 4))


def _is_constant(values: list[np.ndarray | None]) -> bool:
    return bool(np.ptp(np.array(values, float), axis=0).max() < _CONSTANT_TOLERANCE)


def _has_reversal(steps: np.ndarray, min_length: float) -> bool:
    """Return whether one of `steps` (N, 3) has at least `min_length` and is cancelled within the feedback lag."""
    lengths = np.linalg.norm(steps, axis=1)
    for lag in range(1, _MAX_LAG_VOLUMES + 1):
        residuals = np.linalg.norm(steps[:-lag] + steps[lag:], axis=1)
        if np.any((lengths[:-lag] >= min_length) & (residuals < _MAX_REVERSAL_RESIDUAL * lengths[:-lag])):
            return True
    return False


def _get_shifts_mm(poses: list[Pose]) -> dict[int, np.ndarray]:
    """Return the (3,) navigator shift of each valid prescription in `poses`, by volume index."""
    prescriptions = {pose.index: pose.prescription.lps for pose in poses if pose.prescription.valid}
    return {index: lps.navigator_shift_mm for index, lps in prescriptions.items() if lps}


def _get_view_centres_mm(poses: list[Pose]) -> dict[int, np.ndarray]:
    return {pose.index: np.asarray(pose.view_centre_mm) for pose in poses}


def _compute_step_lengths_mm(positions_mm: dict[int, np.ndarray]) -> dict[int, float]:
    """Return, by volume index, the distance of each of `positions_mm` from that of the volume before it."""
    indices = [index for index in positions_mm if index - 1 in positions_mm]
    return {index: math.dist(positions_mm[index], positions_mm[index - 1]) for index in indices}


def _compute_model_error_mm(prescribed_mm: dict[int, float], applied_mm: dict[int, float]) -> float:
    """Return the total difference between two sets of lengths by volume index, at the lag that minimizes it."""
    return min(
        sum(abs(applied_mm.get(index + lag, length_mm) - length_mm) for index, length_mm in prescribed_mm.items())
        for lag in range(1, _MAX_LAG_VOLUMES + 1)
    )
