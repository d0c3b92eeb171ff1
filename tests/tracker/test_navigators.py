"""Accuracy on held-out real scans, degraded to navigators and other difficult protocols."""

import numpy as np
import pytest

from fetaltrack.proto.keypoints import BRAIN
from fetaltrack.tools.evaluation.conditions import (
    CONDITIONS,
    NAVIGATOR_CONDITIONS,
    apply_condition,
    convert_to_labelled_image,
)
from fetaltrack.tools.evaluation.navigator_benchmark import (
    has_reliable_head_labels,
    run_motion_trials,
    run_single_volume_trials,
    summarize_trials,
)
from fetaltrack.tools.evaluation.navigator_series import generate_moving_series
from fetaltrack.tools.io.labels.landmarks import read_landmarks


@pytest.fixture(scope="module")
def held_out_scans(public_data):
    scans = read_landmarks(public_data / "fetal-epi")
    return [convert_to_labelled_image(scan) for scan in scans if scan.exam in "dek" and has_reliable_head_labels(scan)]


@pytest.mark.parametrize(
    "condition_names",
    [NAVIGATOR_CONDITIONS, ["size_0.66", "dark_eye", "wide_ventricles", "slab_70_mm"]],
    ids=["navigators", "3 mm"],
)
def test_single_volume_accuracy(each_tracker, held_out_scans, condition_names):
    rng = np.random.default_rng(0)
    summary = summarize_trials(
        [
            trial
            for name in condition_names
            for scan in held_out_scans
            for trial in run_single_volume_trials(each_tracker, scan, CONDITIONS[name], 1, rng)
        ]
    )
    assert summary["valid"] >= 0.85 and summary["wrong"] == 0 and summary["mean_deg"] < 10


def test_banded_series_accuracy(each_tracker, held_out_scans):
    rng = np.random.default_rng(0)
    summary = summarize_trials(
        [
            trial
            for scan in held_out_scans
            for trial in run_motion_trials(each_tracker, generate_moving_series(scan, 7, rng))
        ],
        10,
    )
    assert summary["valid"] >= 0.9 and summary["wrong"] == 0
    assert summary["median_mm"] < 0.6 and summary["median_deg"] < 1.4


def test_benchmark_navigator_has_documented_geometry(held_out_scans):
    navigator = apply_condition(CONDITIONS["band_size_0.75"], held_out_scans[0], np.random.default_rng(0))
    assert navigator.image.data.shape == (54, 54, 27)
    np.testing.assert_allclose(navigator.image.voxel_mm, 6)
    np.testing.assert_allclose(navigator.keypoints_mm[BRAIN], 0.75 * held_out_scans[0].keypoints_mm[BRAIN])
