"""Fits the factors on the head network's predicted errors, so that a single volume's SDs match its errors."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from ....proto.transforms import compute_pose_distance
from ....tracker import Tracker
from ....tracker.frame import FrameContext
from ....tracker.manifest import HeadErrorCalibration
from ..scores import GROSS_ERROR_DEG, GROSS_ERROR_MM, Metrics, summarize_error_over_sd
from .results import FitResult, InsufficientDataError
from .samples import detect_labelled_head

MIN_HEAD_COUNT = 20
"""A fit needs this many volumes with a detected head. They determine an RMS error to about 10%."""
_FACTOR_RANGE = 0.1, 10.0


class HeadErrorSample(NamedTuple):
    """One detected head. Each array is (2,): millimetres and degrees."""

    error: np.ndarray
    """Of the fused pose, against the labels."""
    unscaled_error: np.ndarray
    """The network's predicted error with factors of 1."""
    label_variance: np.ndarray
    """The part of the pose's squared SD that the factors do not scale."""


def measure_head_error_sample(
    tracker: Tracker, frame: FrameContext, true_lps_from_head: np.ndarray
) -> HeadErrorSample | None:
    """Score the head that `tracker` detects in `frame` against `true_lps_from_head` (4, 4).

    Return None for a missed head or a gross error, which are failures of detection that no SD describes.
    """
    if not (detected := detect_labelled_head(tracker, frame, true_lps_from_head)):
        return None
    prediction, fused = detected
    error = np.array(compute_pose_distance(fused.lps_from_head, true_lps_from_head))
    if np.any(error > [GROSS_ERROR_MM, GROSS_ERROR_DEG]):
        return None
    predicted_error = np.array([prediction.predicted_error_mm, prediction.predicted_error_deg])
    label_variance = np.square([fused.sd_mm, fused.sd_deg]) - np.square(predicted_error)
    return HeadErrorSample(error, predicted_error / astuple(tracker.manifest.head_error_calibration), label_variance)


def fit_head_error_calibration(
    samples: Sequence[HeadErrorSample], previous: HeadErrorCalibration
) -> FitResult[HeadErrorCalibration]:
    """Return the factors for which the RMS of error over SD in `samples` is 1. `previous` is only for the metrics."""
    if len(samples) < MIN_HEAD_COUNT:
        raise InsufficientDataError(
            f"{len(samples)} labelled heads were detected, and the fit needs {MIN_HEAD_COUNT}; "
            "pass more --scans or raise --navigators"
        )
    errors, unscaled_errors, label_variances = map(np.array, zip(*samples, strict=True))

    def compute_ratios(factors: float | tuple[float, ...]) -> np.ndarray:
        return errors / np.sqrt(label_variances + np.square(unscaled_errors * factors))

    def compute_excess_variance(factor: float, column: int) -> float:
        return np.square(compute_ratios(factor)[:, column]).mean() - 1

    def compute_metrics(calibration: HeadErrorCalibration) -> Metrics:
        return {"heads": len(samples)} | summarize_error_over_sd("head", list(compute_ratios(astuple(calibration))))

    try:
        fitted = HeadErrorCalibration(
            *(brentq(compute_excess_variance, *_FACTOR_RANGE, (column,)) for column in (0, 1))
        )
    except ValueError as error:  # no root in the range
        raise InsufficientDataError(
            "no factor from {:g} to {:g} explains the head's errors; check the labels of --scans".format(*_FACTOR_RANGE)
        ) from error
    return FitResult(fitted, compute_metrics(previous), compute_metrics(fitted))
