"""Table 1 of Xu et al. 2019: keypoint errors from heatmap peaks alone, and with the Markov random field (MRF)."""

import numpy as np

from ...proto.keypoints import BRAIN, CONTRALATERAL_INDICES
from ...tracker import Tracker
from ...tracker.image.image import Image
from ...tracker.keypoints.channels import CLASS_OF_KEYPOINT, KEYPOINT_CLASSES
from ...tracker.keypoints.detector import EMPTY_PRIOR
from ...tracker.keypoints.network_outputs import run_keypoint_network
from ...tracker.keypoints.skeleton import SkeletonFinder
from ...tracker.timer import StageTimer
from .scores import Metrics, summarize_errors

DECODING_METHODS = "peaks", "MRF"
_METRIC_NAMES = "median_mm", "mean_mm", "within_10_mm"
_PEAK_RANKS = (np.array(CONTRALATERAL_INDICES) < np.arange(len(CONTRALATERAL_INDICES))).astype(int)
"""(16,): left and right use one heatmap, so a right keypoint takes its second-highest peak and any other the first."""


def measure_decoding_errors(tracker: Tracker, image: Image, weeks: float, truth_mm: np.ndarray) -> np.ndarray:
    """Return the errors (2, 16) in millimetres against `truth_mm` (16, 3), for each of `DECODING_METHODS`.

    `image` is a network input of a fetus that is `weeks` old. Peaks have no side, so neither method is scored on it.
    """
    outputs = run_keypoint_network(tracker.engine, image, StageTimer())
    peaks_mm = outputs.peaks_mm[CLASS_OF_KEYPOINT, _PEAK_RANKS]
    finder = SkeletonFinder(tracker.body)
    skeleton = finder.find_skeleton(outputs, [weeks], EMPTY_PRIOR.keypoints_mm, EMPTY_PRIOR.confidence)
    # The paper's MRF has no state for an absent keypoint, so an absent one falls back to its peak.
    mrf_mm = np.where(np.isnan(skeleton.keypoints_mm), peaks_mm, skeleton.keypoints_mm)
    return np.array([compute_side_agnostic_errors(predicted_mm, truth_mm) for predicted_mm in (peaks_mm, mrf_mm)])


def compute_side_agnostic_errors(predicted_mm: np.ndarray, truth_mm: np.ndarray) -> np.ndarray:
    """Return the errors (16,) of `predicted_mm` (16, 3), swapping each left-right pair if that lowers its sum."""
    direct_mm = np.linalg.norm(predicted_mm - truth_mm, axis=1)
    swapped_mm = np.linalg.norm(predicted_mm[CONTRALATERAL_INDICES] - truth_mm, axis=1)
    keeps_sides = direct_mm + direct_mm[CONTRALATERAL_INDICES] <= swapped_mm + swapped_mm[CONTRALATERAL_INDICES]
    return np.where(keeps_sides, direct_mm, swapped_mm)


def summarize_by_class(errors_mm: np.ndarray) -> dict[str, Metrics]:
    """Summarize `errors_mm` (volumes, 16) by metric, and then by the paper's keypoint classes and for all 15."""
    errors_by_class = {
        KEYPOINT_CLASSES[class_index]: errors_mm[:, class_index == CLASS_OF_KEYPOINT]
        for class_index in CLASS_OF_KEYPOINT[:BRAIN]
    }
    errors_by_class["all"] = errors_mm[:, :BRAIN]
    summaries = {name: summarize_errors(class_errors_mm) for name, class_errors_mm in errors_by_class.items()}
    return {metric: {name: summary[metric] for name, summary in summaries.items()} for metric in _METRIC_NAMES}
