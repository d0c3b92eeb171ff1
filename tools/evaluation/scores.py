"""Errors of a pose against ground truth, and their summary statistics."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...proto import Part, Pose
from ...proto.keypoints import BRAIN, HEAD
from ...proto.pose import get_confidence_array, get_keypoint_array
from ...proto.transforms import compute_lps_from_head, compute_pose_distance, compute_rotation_angle_deg

Metrics = dict[str, float]
"""Summary statistics by name. The names are keys of `summary.json`."""

KEYPOINT_TOLERANCE_MM = 10.0
"""A keypoint within this distance of its label is correct."""
GROSS_ERROR_MM = 15.0
GROSS_ERROR_DEG = 25.0
"""A valid head pose with a position error over `GROSS_ERROR_MM` or an orientation error over this is wrong."""
_CONFIDENCE_BIN_EDGES = 0.2, 0.6, 0.85, 0.95, 1.0


@dataclass(frozen=True, eq=False)
class PoseScore:
    """The errors of one pose against its labels."""

    errors_mm: np.ndarray
    """(16,) keypoint errors: infinite where the keypoint was lost, NaN where it has no label."""
    confidence: np.ndarray
    """(16,) confidences that the pose reported."""
    head_deg: float
    """Orientation error of the head; infinite if the pose has no head."""
    head_valid: bool

    @classmethod
    def from_pose(cls, pose: Pose, truth_mm: np.ndarray) -> PoseScore:
        """Score `pose` against the keypoints `truth_mm` (16, 3) in LPS, which are NaN where not labelled."""
        distances_mm = np.linalg.norm(get_keypoint_array(pose) - truth_mm, axis=1)
        errors_mm = np.nan_to_num(distances_mm, nan=np.inf, posinf=np.inf)
        errors_mm[np.isnan(truth_mm).any(1)] = np.nan
        head_deg = np.inf
        if pose.head.lps_from_part is not None:
            head_deg = compute_rotation_angle_deg(pose.head.lps_from_part, compute_lps_from_head(truth_mm))
        return cls(errors_mm, get_confidence_array(pose), head_deg, pose.head.valid)

    @property
    def head_found(self) -> bool:
        """Whether the head is valid, with the brain and both eyes within `KEYPOINT_TOLERANCE_MM`."""
        return self.head_valid and bool(self.errors_mm[HEAD].max() <= KEYPOINT_TOLERANCE_MM)

    @property
    def head_valid_but_wrong(self) -> bool:
        """Whether the head is valid although its error exceeds `GROSS_ERROR_MM` or `GROSS_ERROR_DEG`."""
        return self.head_valid and bool(self.errors_mm[BRAIN] > GROSS_ERROR_MM or self.head_deg > GROSS_ERROR_DEG)


def summarize_keypoints(scores: list[PoseScore], keypoints: slice | int = slice(BRAIN)) -> Metrics:
    """Summarize the errors in `scores` of the indices `keypoints`; by default the 15 keypoints of Xu et al. 2019."""
    return summarize_errors(np.array([score.errors_mm[keypoints] for score in scores]))


def summarize_errors(errors_mm: np.ndarray) -> Metrics:
    """Summarize `errors_mm` of any shape, ignoring NaN. Infinite errors count in every metric except the mean."""
    errors_mm = errors_mm[~np.isnan(errors_mm)]
    if not errors_mm.size:
        return {}
    finite_errors_mm = errors_mm[np.isfinite(errors_mm)]
    return {
        "keypoints": errors_mm.size,
        "within_5_mm": float(np.mean(errors_mm <= 5)),
        "within_10_mm": float(np.mean(errors_mm <= KEYPOINT_TOLERANCE_MM)),
        "mean_mm": float(finite_errors_mm.mean()) if finite_errors_mm.size else np.inf,
        "median_mm": float(np.median(errors_mm)),
    }


def summarize_calibration(scores: list[PoseScore]) -> Metrics:
    """Return the fraction of correct keypoints in `scores` for each non-empty bin of reported confidence."""
    errors_mm = np.ravel([score.errors_mm for score in scores])
    confidence = np.ravel([score.confidence for score in scores])
    metrics = {}
    for low, high in pairwise(_CONFIDENCE_BIN_EDGES):
        in_bin = (low < confidence) & (confidence <= high)
        if in_bin.any():
            metrics[f"within_10_mm_at_{low:g}_to_{high:g}"] = float(np.mean(errors_mm[in_bin] <= KEYPOINT_TOLERANCE_MM))
    return metrics


def compute_error_over_sd(part: Part, true_lps_from_part: np.ndarray | None) -> np.ndarray:
    """Return the errors (2,) of `part` against `true_lps_from_part` (4, 4), divided by its `sd_mm` and `sd_deg`.

    Both are NaN if `part` is not valid or the ground truth is unknown.
    """
    if not part.valid or part.lps_from_part is None or true_lps_from_part is None or np.isnan(true_lps_from_part).any():
        return np.full(2, np.nan)
    errors = compute_pose_distance(part.lps_from_part, true_lps_from_part)
    return np.array(errors) / np.array([part.sd_mm, part.sd_deg])


def summarize_error_over_sd(name: str, ratios: list[np.ndarray]) -> Metrics:
    """Return the RMS of the finite `ratios` (2,), under keys prefixed by `name`. It is 1 if the SDs are calibrated."""
    finite_ratios = [ratio for ratio in ratios if np.isfinite(ratio).all()]
    if not finite_ratios:
        return {}
    position_ratio, orientation_ratio = np.sqrt(np.mean(np.square(finite_ratios), axis=0)).tolist()
    return {f"{name}_error_over_sd_mm": position_ratio, f"{name}_error_over_sd_deg": orientation_ratio}


def summarize_heads(scores: list[PoseScore]) -> Metrics:
    """Count the found and the wrong heads among those `scores` whose brain and eyes are labelled."""
    scores = [score for score in scores if not np.isnan(score.errors_mm[HEAD]).any()]
    if not scores:
        return {}
    return {
        "heads": len(scores),
        "head_found": sum(score.head_found for score in scores),
        "head_valid_but_wrong": sum(score.head_valid_but_wrong for score in scores),
        "head_median_deg": float(np.median([score.head_deg for score in scores])),
    }
