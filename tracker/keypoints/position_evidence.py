"""Accumulation of detections over time, with which a static keypoint that was detected wrongly corrects itself."""

import numpy as np

from ...proto import KEYPOINTS
from .config import KEYPOINT_CONFIG


class PositionEvidence:
    """Sums the confidence of each keypoint's detections at its current position, and at the best alternative."""

    def __init__(self) -> None:
        self._current_sums = np.zeros(len(KEYPOINTS))
        self._alternative_sums = np.zeros(len(KEYPOINTS))
        self._alternative_mm = np.full((len(KEYPOINTS), 3), np.nan)

    def start_positions(self, is_new: np.ndarray, confidence: np.ndarray) -> None:
        """Give each keypoint that the (16,) `is_new` marks at least its `confidence` as evidence for its position."""
        self._current_sums = np.maximum(self._current_sums, confidence * is_new)

    def add_detection(
        self, detected_mm: np.ndarray, confidence: np.ndarray, is_confirmed: np.ndarray, is_static: np.ndarray
    ) -> np.ndarray:
        """Add the (16, 3) LPS `detected_mm`, and return (16,) flags for the static keypoints that must move there.

        `confidence` weights the detections. `is_confirmed` marks those at their keypoint's current position. The sums
        are cleared for a keypoint that is not marked in `is_static`.
        """
        config = KEYPOINT_CONFIG
        current_sums = config.evidence_decay * self._current_sums + confidence * is_confirmed
        alternative_sums = config.evidence_decay * self._alternative_sums
        is_repeated = np.linalg.norm(detected_mm - self._alternative_mm, axis=1) < config.static_match_mm
        is_alternative = ~is_confirmed & (is_repeated | (confidence > alternative_sums))
        alternative_sums = np.where(is_alternative, confidence + alternative_sums * is_repeated, alternative_sums)
        self._alternative_mm[is_alternative] = detected_mm[is_alternative]

        must_move = is_static & is_alternative & (alternative_sums > current_sums + config.evidence_switch_margin)
        self._current_sums = np.where(must_move, alternative_sums, current_sums * is_static)
        self._alternative_sums = alternative_sums * (is_static & ~must_move)
        return must_move
