"""Fits the logistic models of keypoint confidence by maximum likelihood."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from ....proto import KEYPOINTS
from ....proto.keypoints import ARMS, LEGS
from ....tracker.frame import FrameContext
from ....tracker.keypoints.confidence import calibrate_peak_probability
from ....tracker.keypoints.validation import compute_confidence
from ....tracker.manifest import DEFAULT_CALIBRATION, ConfidenceCalibration
from ..scores import KEYPOINT_TOLERANCE_MM, Metrics
from .results import FitResult, InsufficientDataError

MIN_OUTCOME_COUNT = 10
"""A fit needs this many correct and this many incorrect keypoints."""
_COEFFICIENT_BOUNDS = {
    "peak_intercept": (-20, 20),
    "peak_log_mass_weight": (0.1, 10),
    "limb_intercept": (-20, 20),
    "limb_marginal_weight": (0.1, 10),
    "limb_parent_weight": (0, 10),
}
"""The fitted coefficients. The bounds keep confidence increasing with the evidence."""
_PRIOR_SD = 1.0
"""SD of a Gaussian prior about each default coefficient, which decides those that the samples do not."""
_LIMB_PROBABILITY_RANGE = 0.01, 0.99
"""Limb tracing clips the probabilities that enter its logistic model to this range."""
_LIMB_BONES = [(limb[joint], limb[joint + 1]) for limb in (*LEGS, *ARMS) for joint in (0, 1)]
"""The parent and the child joint of each traced bone, with each proximal bone before its distal bone."""


class ConfidenceSample(NamedTuple):
    """The inputs of the confidence models, and the outcomes. Each array is (16,), or (n, 16) for n volumes."""

    mass: np.ndarray
    marginal_probability: np.ndarray
    """Those of the skeleton's peaks."""
    traced_log_odds: np.ndarray
    """The log-odds of the marginal probability of a traced limb joint; NaN for any other keypoint."""
    is_correct: np.ndarray
    is_scored: np.ndarray
    """Whether the keypoint is both labelled and detected."""


def measure_confidence_sample(
    frame: FrameContext, truth_mm: np.ndarray, calibration: ConfidenceCalibration
) -> ConfidenceSample:
    """Score the detection in `frame`, which uses `calibration`, against `truth_mm` (16, 3; NaN without a label)."""
    detection = frame.get_detection()
    skeleton, confidence = detection.skeleton, detection.confidence.astype(float)
    is_detected = confidence > 0
    is_traced = is_detected & (detection.confidence != compute_confidence(skeleton, calibration))
    traced_log_odds = np.full(len(KEYPOINTS), np.nan)
    for parent, joint in _LIMB_BONES:
        if is_traced[joint]:  # tracing returns only the confidence, so its logistic model is inverted
            offset = _compute_limb_offset(confidence[parent], calibration)
            traced_log_odds[joint] = (logit(confidence[joint]) - offset) / calibration.limb_marginal_weight
    is_scored = is_detected & np.isfinite(truth_mm).all(1)
    errors_mm = np.linalg.norm(frame.get_refined_keypoints_mm(np.flatnonzero(is_scored).tolist()) - truth_mm, axis=1)
    marginal_probability = skeleton.marginal_probability * is_detected
    is_correct = errors_mm <= KEYPOINT_TOLERANCE_MM
    return ConfidenceSample(skeleton.mass.astype(float), marginal_probability, traced_log_odds, is_correct, is_scored)


def predict_confidence(sample: ConfidenceSample, calibration: ConfidenceCalibration) -> np.ndarray:
    """Return the confidence (..., 16) that the detector gives the keypoints of `sample` under `calibration`."""
    confidence = sample.marginal_probability * calibrate_peak_probability(sample.mass, calibration)
    for parent, joint in _LIMB_BONES:
        log_odds = calibration.limb_marginal_weight * sample.traced_log_odds[..., joint]
        log_odds = log_odds + _compute_limb_offset(confidence[..., parent], calibration)
        confidence[..., joint] = np.where(np.isnan(log_odds), confidence[..., joint], expit(log_odds))
    return confidence


def _compute_limb_offset(parent_confidence: np.ndarray, calibration: ConfidenceCalibration) -> np.ndarray:
    """Return the terms of a traced joint's log-odds that do not depend on its own marginal probability."""
    parent_log_odds = logit(np.clip(parent_confidence, *_LIMB_PROBABILITY_RANGE))
    return calibration.limb_intercept + calibration.limb_parent_weight * parent_log_odds


def fit_confidence_calibration(
    samples: Sequence[ConfidenceSample], previous: ConfidenceCalibration
) -> FitResult[ConfidenceCalibration]:
    """Return `previous` with the peak and limb coefficients that best predict the outcomes in `samples`."""
    outcomes = np.array([is_correct for sample in samples for is_correct in sample.is_correct[sample.is_scored]], bool)
    if min(outcomes.sum(), (~outcomes).sum()) < MIN_OUTCOME_COUNT:
        raise InsufficientDataError(
            f"{outcomes.sum()} keypoints are correct and {(~outcomes).sum()} are not, and the fit needs "
            f"{MIN_OUTCOME_COUNT} of each; raise --fetuses"
        )
    stacked = ConfidenceSample(*map(np.array, zip(*samples, strict=True)))
    default_values = np.array([getattr(DEFAULT_CALIBRATION, name) for name in _COEFFICIENT_BOUNDS])

    def create_calibration(values: np.ndarray) -> ConfidenceCalibration:
        return replace(previous, **dict(zip(_COEFFICIENT_BOUNDS, values.tolist(), strict=True)))

    def compute_metrics(calibration: ConfidenceCalibration) -> Metrics:
        confidence = predict_confidence(stacked, calibration)[stacked.is_scored]
        likelihoods = np.where(outcomes, confidence, 1 - confidence)
        return {
            "keypoints": len(outcomes),
            "within_10_mm": float(outcomes.mean()),
            "mean_confidence": float(confidence.mean()),
            "log_loss": float(-np.log(np.maximum(likelihoods, 1e-12)).mean()),
        }

    def compute_loss(values: np.ndarray) -> float:
        prior_loss = np.square((values - default_values) / _PRIOR_SD).sum() / 2
        return len(outcomes) * compute_metrics(create_calibration(values))["log_loss"] + prior_loss

    fitted = create_calibration(minimize(compute_loss, default_values, bounds=list(_COEFFICIENT_BOUNDS.values())).x)
    return FitResult(fitted, compute_metrics(previous), compute_metrics(fitted))
