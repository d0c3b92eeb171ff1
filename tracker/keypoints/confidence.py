"""Keypoint confidence: the calibrated probability that a keypoint is within 10 mm of its true position."""

import numpy as np
from scipy.special import expit

from ..body.fitter import BodyFit
from ..manifest import DEFAULT_CALIBRATION, ConfidenceCalibration
from .config import KEYPOINT_CONFIG

# `KeypointConfig` describes these three levels.
MIN_DETECTION_CONFIDENCE = KEYPOINT_CONFIG.min_detection_confidence
MIN_REPORTING_CONFIDENCE = KEYPOINT_CONFIG.min_reporting_confidence
MIN_VALID_CONFIDENCE = KEYPOINT_CONFIG.min_valid_confidence

_MIN_MASS = 1e-4  # keeps the logarithm finite


def calibrate_peak_probability(
    mass: np.ndarray, calibration: ConfidenceCalibration = DEFAULT_CALIBRATION
) -> np.ndarray:
    """Convert each heatmap peak `mass` to the probability, under `calibration`, that the peak is a true keypoint."""
    log_mass = np.log(np.clip(mass, _MIN_MASS, 1.0))
    log_odds = calibration.peak_intercept + calibration.peak_log_mass_weight * log_mass
    return np.where(mass > 0, expit(log_odds), 0.0)


def downweight_by_fit_residual(
    confidence: np.ndarray, fit: BodyFit, calibration: ConfidenceCalibration = DEFAULT_CALIBRATION
) -> np.ndarray:
    """Return the (16,) `confidence`, reduced according to `calibration` where the residual of `fit` is large."""
    margin_mm = calibration.residual_midpoint_mm - np.nan_to_num(fit.residual_mm)
    return confidence * expit(margin_mm / calibration.residual_scale_mm)
