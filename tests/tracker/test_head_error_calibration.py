"""The effect of the manifest's head error calibration on a loaded model."""

from dataclasses import replace
from shutil import copytree

from fetaltrack.tracker import load_tracker
from fetaltrack.tracker.manifest import DEFAULT_MODEL_DIRECTORY, HeadErrorCalibration


def test_loaded_model_applies_the_head_error_calibration(tracker, sample, tmp_path):
    directory = copytree(DEFAULT_MODEL_DIRECTORY, tmp_path / "model")
    replace(tracker.manifest, head_error_calibration=HeadErrorCalibration(position_factor=10.0)).save(directory)
    volume, _ = sample
    assert load_tracker(directory).step(volume).head.sd_mm > 2 * tracker.step(volume).head.sd_mm
