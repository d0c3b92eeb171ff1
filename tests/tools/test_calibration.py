"""The `calibrate` command, and whether each of its fits recovers a known calibration."""

from dataclasses import astuple, replace
from shutil import copytree

import numpy as np
import pytest

from fetaltrack.proto.transforms import compute_lps_from_head
from fetaltrack.tools.evaluation.calibration.confidence import (
    ConfidenceSample,
    fit_confidence_calibration,
    measure_confidence_sample,
    predict_confidence,
)
from fetaltrack.tools.evaluation.calibration.head_errors import (
    HeadErrorSample,
    fit_head_error_calibration,
    measure_head_error_sample,
)
from fetaltrack.tools.evaluation.calibration.registration import RegistrationSample, fit_registration_calibration
from fetaltrack.tools.evaluation.calibration.results import InsufficientDataError
from fetaltrack.tools.evaluation.calibration.samples import create_frame
from fetaltrack.tracker import Tracker
from fetaltrack.tracker.manifest import (
    DEFAULT_CALIBRATION,
    DEFAULT_MODEL_DIRECTORY,
    DEFAULT_REGISTRATION_CALIBRATION,
    UNSCALED_HEAD_ERRORS,
    HeadErrorCalibration,
    Manifest,
    RegistrationCalibration,
)

OTHER_CONFIDENCE = replace(
    DEFAULT_CALIBRATION,
    peak_intercept=3.0,
    peak_log_mass_weight=1.8,
    limb_intercept=0.3,
    limb_marginal_weight=0.8,
    limb_parent_weight=0.9,
)


def replace_manifest(tracker, **entries):
    return Tracker(tracker.networks, replace(tracker.manifest, **entries), tracker.body)


def test_confidence_fit_recovers_the_coefficients_that_generated_the_outcomes():
    rng, shape = np.random.default_rng(0), (1500, 16)
    inputs = np.exp(rng.uniform(-3, 0, shape)), rng.uniform(0.9, 1, shape), rng.uniform(-4, 4, shape)
    stacked = ConfidenceSample(*inputs, is_correct=np.empty(shape), is_scored=rng.random(shape) < 0.9)
    is_correct = stacked.is_scored & (rng.random(shape) < predict_confidence(stacked, OTHER_CONFIDENCE))
    samples = [ConfidenceSample(*row) for row in zip(*stacked._replace(is_correct=is_correct), strict=True)]
    fit = fit_confidence_calibration(samples, DEFAULT_CALIBRATION)
    assert astuple(fit.calibration) == pytest.approx(astuple(OTHER_CONFIDENCE), abs=0.2)
    assert fit.metrics_after["log_loss"] < fit.metrics_before["log_loss"]


def test_a_confidence_sample_predicts_the_detector_under_another_calibration(tracker, sample):
    volume, truth_mm = sample
    measured = measure_confidence_sample(
        create_frame(tracker, volume), truth_mm, tracker.manifest.confidence_calibration
    )
    detection = create_frame(replace_manifest(tracker, confidence_calibration=OTHER_CONFIDENCE), volume).get_detection()
    assert np.isfinite(measured.traced_log_odds).sum() > 4
    assert measured.is_correct.sum() > 12
    np.testing.assert_allclose(predict_confidence(measured, OTHER_CONFIDENCE), detection.confidence, atol=0.01)


def test_head_error_fit_recovers_the_factors_that_generated_the_errors():
    rng, label_variance = np.random.default_rng(0), np.array([6.0, 9.0])
    unscaled_errors = rng.uniform([1, 4], [4, 12], (2000, 2))
    errors = np.abs(rng.normal(0, np.sqrt(label_variance + np.square(unscaled_errors * [2.0, 0.6]))))
    samples = [HeadErrorSample(*row, label_variance) for row in zip(errors, unscaled_errors, strict=True)]
    fit = fit_head_error_calibration(samples, UNSCALED_HEAD_ERRORS)
    assert astuple(fit.calibration) == pytest.approx((2.0, 0.6), rel=0.08)
    with pytest.raises(InsufficientDataError, match="no factor"):
        fit_head_error_calibration([row._replace(error=np.zeros(2)) for row in samples], UNSCALED_HEAD_ERRORS)


def test_a_head_error_sample_does_not_depend_on_the_previous_factors(tracker, sample):
    volume, truth_mm = sample
    first, second = (
        measure_head_error_sample(each, create_frame(each, volume), compute_lps_from_head(truth_mm))
        for each in (tracker, replace_manifest(tracker, head_error_calibration=HeadErrorCalibration(3.0, 0.5)))
    )
    np.testing.assert_allclose(first, second)


@pytest.mark.parametrize(("max_wrong_correlation", "expected_shift"), [(0.4, 0.0), (0.72, 0.1)])
def test_registration_fit_recovers_the_uncertainty_and_rejects_wrong_poses(max_wrong_correlation, expected_shift):
    rng, count = np.random.default_rng(0), 2000
    sds, rotations_deg = rng.uniform(0.1, 0.6, (count, 2)), rng.uniform(0, 90, count)
    errors = np.abs(rng.normal(0, np.hypot(4.0 * sds, np.outer(rotations_deg, [0.03, 0.05]))))
    samples = [RegistrationSample(*row, 0.85) for row in zip(errors, sds, rotations_deg, strict=True)]
    wrong_correlations = np.linspace(0.2, max_wrong_correlation, 200)
    samples += [RegistrationSample(np.array([3, 170]), sds[0], 170, value) for value in wrong_correlations]
    fit = fit_registration_calibration(samples, DEFAULT_REGISTRATION_CALIBRATION)
    default_thresholds = np.array(astuple(DEFAULT_REGISTRATION_CALIBRATION)[3:])
    assert astuple(fit.calibration)[:3] == pytest.approx((4.0, 0.03, 0.05), rel=0.1)
    assert astuple(fit.calibration)[3:] == pytest.approx(default_thresholds + expected_shift, abs=0.01)
    assert (fit.metrics_after["correct_accepted"], fit.metrics_after["wrong_accepted"]) == (count, 0)


@pytest.fixture
def model_directory(tracker, tmp_path, monkeypatch):
    """A copy of the default model, which the command loads with the session's networks and its own manifest."""
    monkeypatch.setattr(
        "fetaltrack.tracker.load_tracker",
        lambda model, *_, **__: Tracker(tracker.networks, Manifest.load(model), tracker.body),
    )
    return copytree(DEFAULT_MODEL_DIRECTORY, tmp_path / "model")


def test_command_corrects_a_miscalibrated_manifest(run_in_process, model_directory, write_labels, monkeypatch):
    monkeypatch.setattr("fetaltrack.tools.evaluation.calibration.head_errors.MIN_HEAD_COUNT", 3)
    monkeypatch.setattr("fetaltrack.tools.evaluation.calibration.registration.MIN_REGISTRATION_COUNT", 5)
    miscalibrated = replace(
        Manifest.load(model_directory),
        head_error_calibration=HeadErrorCalibration(8.0, 8.0),
        registration_calibration=RegistrationCalibration(15.0, 0.4, 0.4, 0.1, 0.1, 0.1),
    )
    miscalibrated.save(model_directory)
    options = *write_labels("a", "e"), "--fetuses", 1, "--navigators", 3, "--series", 1
    output = run_in_process("calibrate", "--model", model_directory, *options).stdout
    assert "1 of 2 scans are held out" in output
    assert "confidence_calibration is unchanged" in output

    manifest = Manifest.load(model_directory)
    head, registration = manifest.head_error_calibration, manifest.registration_calibration
    assert max(astuple(head)) < 3
    assert registration.sd_factor < 6 and max(registration.error_mm_per_deg, registration.error_deg_per_deg) < 0.15
    assert registration.min_correlation >= DEFAULT_REGISTRATION_CALIBRATION.min_correlation
    assert manifest == replace(miscalibrated, head_error_calibration=head, registration_calibration=registration)


def test_command_writes_the_default_model_only_with_force(run_in_process, model_directory, monkeypatch, tmp_path):
    def add_fetus(calibrator, _):
        is_correct, ones = np.arange(16) < 8, np.ones(16)
        calibrator.confidence_samples.append(ConfidenceSample(ones, ones, np.nan * ones, is_correct, ones > 0))

    monkeypatch.setattr("fetaltrack.tools.evaluation.calibration.model.ModelCalibrator.add_simulated_fetus", add_fetus)
    monkeypatch.setattr("fetaltrack.tracker.manifest.DEFAULT_MODEL_DIRECTORY", model_directory)
    original = Manifest.load(model_directory)
    (link := tmp_path / "link").symlink_to(model_directory)
    command = "calibrate", "--model", link
    assert "is the default model" in run_in_process(*command, status=1).stderr
    assert "peak_intercept" in run_in_process(*command, "--dry-run").stdout
    assert "too few samples" in run_in_process(*command, "--force", "--fetuses", 0, status=1).stderr
    assert Manifest.load(model_directory) == original
    run_in_process(*command, "--force")
    # Half of these keypoints are correct, which is a log-odds of 0.
    assert Manifest.load(model_directory).confidence_calibration.peak_intercept == pytest.approx(0, abs=0.1)


def test_command_refuses_scans_that_the_weights_saw(run_in_process, model_directory, write_labels):
    result = run_in_process("calibrate", "--model", model_directory, *write_labels("a"), status=1)
    assert "trained on every exam" in result.stderr
