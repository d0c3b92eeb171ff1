"""The model manifest, and the effect of its confidence calibration on tracking."""

import json
from dataclasses import asdict, replace

import pytest

from fetaltrack.proto import FileFormatError
from fetaltrack.proto.transforms import compute_lps_from_head
from fetaltrack.tracker import Tracker
from fetaltrack.tracker.head.regressor import HeadPrediction
from fetaltrack.tracker.image.bias_field import correct_bias_field
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.manifest import (
    DEFAULT_CALIBRATION,
    DEFAULT_MODEL_DIRECTORY,
    MANIFEST_FILE,
    HeadErrorCalibration,
    Manifest,
    RegistrationCalibration,
)


def write_manifest(directory, **overrides):
    """Write the default model's manifest to `directory`, with no calibration unless `overrides` has one."""
    entries = json.loads((DEFAULT_MODEL_DIRECTORY / MANIFEST_FILE).read_text())
    entries = {key: value for key, value in entries.items() if not key.endswith("_calibration")}
    (directory / MANIFEST_FILE).write_text(json.dumps(entries | overrides))


def test_manifest_without_calibration_gets_default_values(tmp_path):
    write_manifest(tmp_path)
    manifest = Manifest.load(tmp_path)
    assert manifest.confidence_calibration == DEFAULT_CALIBRATION
    assert manifest.head_error_calibration == HeadErrorCalibration(1.0, 1.0)
    assert manifest.registration_calibration == RegistrationCalibration()


def test_custom_calibration_survives_round_trip(tmp_path):
    calibration = replace(DEFAULT_CALIBRATION, peak_intercept=3.0)
    manifest = replace(Manifest.load(DEFAULT_MODEL_DIRECTORY), confidence_calibration=calibration)
    manifest.save(tmp_path)
    assert Manifest.load(tmp_path) == Manifest.from_dict(manifest.to_dict()) == manifest


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"format_version": 2}, "model format 2"),
        ({"voxel_mm": [3]}, "voxel_mm"),
        ({"confidence_calibration": {"peak_intercept": 4}}, "peak_log_mass_weight"),
        ({"confidence_calibration": asdict(DEFAULT_CALIBRATION) | {"limb_intercept": "1"}}, "limb_intercept"),
        ({"confidence_calibration": asdict(DEFAULT_CALIBRATION) | {"residual_scale_mm": 0}}, "residual_scale_mm"),
        ({"head_error_calibration": {"orientation_factor": 0}}, "orientation_factor"),
        ({"registration_calibration": {"min_correlation": 66}}, "min_correlation"),
    ],
)
def test_error_names_invalid_manifest_entry(tmp_path, overrides, expected_message):
    write_manifest(tmp_path, **overrides)
    with pytest.raises(FileFormatError, match=expected_message):
        Manifest.load(tmp_path)


@pytest.mark.parametrize(
    ("coefficient", "keypoint"),
    [("peak_intercept", "bladder"), ("limb_intercept", "knee_l"), ("residual_midpoint_mm", "bladder")],
)
def test_tracker_applies_calibration_from_manifest(tracker, sample, coefficient, keypoint):
    volume, _ = sample
    calibration = tracker.manifest.confidence_calibration
    lowered = replace(calibration, **{coefficient: getattr(calibration, coefficient) - 3})
    recalibrated = Tracker(tracker.networks, replace(tracker.manifest, confidence_calibration=lowered), tracker.body)
    assert recalibrated.step(volume).confidence[keypoint] < tracker.step(volume).confidence[keypoint]


def test_head_error_calibration_scales_the_predicted_errors_only(tracker, sample):
    volume, true_keypoints_mm = sample
    image = correct_bias_field(Image(volume.data, volume.lps_from_voxel))
    initial = HeadPrediction(compute_lps_from_head(true_keypoints_mm), 1.0)
    unscaled, scaled = (
        tracker.networks.head.replace_calibration(calibration).predict_pose(image, initial)
        for calibration in (HeadErrorCalibration(), HeadErrorCalibration(2.0, 0.5))
    )
    assert scaled.predicted_error_mm == pytest.approx(2 * unscaled.predicted_error_mm)
    assert scaled.predicted_error_deg == pytest.approx(0.5 * unscaled.predicted_error_deg)
    assert (scaled.lps_from_head == unscaled.lps_from_head).all()
