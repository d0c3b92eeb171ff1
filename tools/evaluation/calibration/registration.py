"""Fits the uncertainty and the minimum correlations of the head registration, on series of a rotating head."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ....proto.transforms import compute_pose_distance, compute_rotation_angle_deg
from ....tracker import Tracker
from ....tracker.head.config import HEAD_CONFIG
from ....tracker.head.reference_store import ReferenceStore, create_reference
from ....tracker.head.result import HeadResult
from ....tracker.image.band_detection import correct_saturation_bands
from ....tracker.manifest import DEFAULT_REGISTRATION_CALIBRATION, RegistrationCalibration
from ....tracker.registration.filtering import filter_image
from ....tracker.registration.search import ROTATIONS_BY_180_DEG, PoseSearch
from ..navigator_series import LabelledVolume
from ..scores import GROSS_ERROR_DEG, GROSS_ERROR_MM, Metrics, summarize_error_over_sd
from .results import FitResult, InsufficientDataError
from .samples import create_frame, detect_labelled_head

MIN_REGISTRATION_COUNT = 30
"""A fit needs this many correct registrations above the minimum correlation."""
_WRONG_CORRELATION_QUANTILE = 0.99
_CORRELATION_MARGIN = 0.04
"""The minimum correlation exceeds that quantile of the wrong registrations by this, as the default one does."""
_UNCERTAINTY_BOUNDS = [(1.0, 20.0), (0.0, 0.5), (0.0, 0.5)]
"""Of `sd_factor`, `error_mm_per_deg` and `error_deg_per_deg`. No error is below its least-squares SD on average."""


class RegistrationSample(NamedTuple):
    """One registration to the reference, before any validation."""

    error: np.ndarray
    least_squares_sd: np.ndarray
    """Both are (2,): millimetres and degrees."""
    rotation_deg: float
    """The registered head's rotation from the reference."""
    correlation: float


def measure_registration_samples(tracker: Tracker, series: Iterable[LabelledVolume]) -> Iterator[RegistrationSample]:
    """Make the first head that `tracker` detects in `series` the reference, and register each later volume twice.

    One registration starts from the previous true pose. The other starts from 180° rotations of it, and finds the
    best-correlated wrong pose, which tracking reaches too rarely for a threshold to be fitted.
    """
    volumes = iter(series)
    for first in volumes:
        if store := _create_reference(tracker, first):
            break
    else:
        return
    reference = store.reference
    labelled_from_tracked = np.linalg.solve(first.lps_from_head, reference.lps_from_head)
    previous_pose = reference.lps_from_head
    for volume, true_lps_from_head in volumes:
        brain_mm, true_pose = previous_pose[:3, 3], true_lps_from_head @ labelled_from_tracked
        corrected_image = correct_saturation_bands(create_frame(tracker, volume).normalized_image, brain_mm)
        image = filter_image(corrected_image, brain_mm, reference.head_scale)
        correct, *flipped = (
            PoseSearch(reference, image, previous_pose @ rotation).result
            for rotation in (np.eye(4), *ROTATIONS_BY_180_DEG)
        )
        for result in correct, max(flipped, key=lambda result: result.correlation):
            yield RegistrationSample(
                np.array(compute_pose_distance(result.lps_from_head, true_pose)),
                np.array([result.sd_mm, result.sd_deg]),
                compute_rotation_angle_deg(result.lps_from_head, reference.lps_from_head),
                result.correlation,
            )
        previous_pose = true_pose


def _create_reference(tracker: Tracker, labelled: LabelledVolume) -> ReferenceStore | None:
    frame = create_frame(tracker, labelled.volume)
    detected = detect_labelled_head(tracker, frame, labelled.lps_from_head)
    if not detected or compute_rotation_angle_deg(detected[1].lps_from_head, labelled.lps_from_head) > GROSS_ERROR_DEG:
        return None
    return create_reference(frame, HeadResult.from_cause("not_registered"), detected[1], None)[0]


def fit_registration_calibration(
    samples: Sequence[RegistrationSample], previous: RegistrationCalibration
) -> FitResult[RegistrationCalibration]:
    """Return the thresholds that reject the wrong `samples`, and the most likely uncertainty of the accepted ones.

    The three thresholds move together, and never below their defaults, which also reject images that the series lack,
    such as those without a head. `previous` is only for the metrics.
    """
    default = DEFAULT_REGISTRATION_CALIBRATION
    errors = np.reshape([sample.error for sample in samples], (-1, 2))
    sds = np.reshape([sample.least_squares_sd for sample in samples], (-1, 2))
    rotations_deg = np.array([sample.rotation_deg for sample in samples])
    correlations = np.array([sample.correlation for sample in samples])
    is_wrong = np.any(errors > [GROSS_ERROR_MM, GROSS_ERROR_DEG], axis=1)
    wrong_correlation = float(np.quantile(correlations[is_wrong], _WRONG_CORRELATION_QUANTILE)) if is_wrong.any() else 0
    shift = max(wrong_correlation + _CORRELATION_MARGIN - default.min_correlation, 0)
    default_thresholds = default.min_correlation, default.min_noisy_correlation, default.min_conclusive_correlation
    thresholds = [min(threshold + shift, 1.0) for threshold in default_thresholds]
    is_fitted = ~is_wrong & (correlations >= thresholds[0]) & np.isfinite(sds).all(1)
    if is_fitted.sum() < MIN_REGISTRATION_COUNT:
        raise InsufficientDataError(
            f"{is_fitted.sum()} registrations are correct and accepted, and the fit needs {MIN_REGISTRATION_COUNT}; "
            "pass more --scans or raise --series"
        )

    def compute_variances(values: Sequence[float] | np.ndarray) -> np.ndarray:
        deficit_errors = np.outer(1 - correlations[is_fitted], HEAD_CONFIG.error_per_deficit)
        rotation_errors = np.outer(rotations_deg[is_fitted], values[1:])
        return np.square(values[0] * sds[is_fitted]) + np.square(deficit_errors) + np.square(rotation_errors)

    def compute_loss(values: np.ndarray) -> float:
        variances = compute_variances(values)
        return np.mean(np.log(variances) + np.square(errors[is_fitted]) / variances)

    def compute_metrics(calibration: RegistrationCalibration) -> Metrics:
        is_accepted = correlations >= calibration.min_correlation
        ratios = errors[is_fitted] / np.sqrt(compute_variances(_get_uncertainty_values(calibration)))
        return {
            "correct": int(np.sum(~is_wrong)),
            "correct_accepted": int(np.sum(is_accepted & ~is_wrong)),
            "wrong": int(np.sum(is_wrong)),
            "wrong_accepted": int(np.sum(is_accepted & is_wrong)),
        } | summarize_error_over_sd("motion", list(ratios))

    # Variances are even in each value, so a gradient method would stop at a bound of zero.
    optimum = minimize(compute_loss, _get_uncertainty_values(default), method="Nelder-Mead", bounds=_UNCERTAINTY_BOUNDS)
    fitted = RegistrationCalibration(*optimum.x.tolist(), *thresholds)
    return FitResult(fitted, compute_metrics(previous), compute_metrics(fitted))


def _get_uncertainty_values(calibration: RegistrationCalibration) -> tuple[float, float, float]:
    return calibration.sd_factor, calibration.error_mm_per_deg, calibration.error_deg_per_deg
