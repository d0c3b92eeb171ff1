"""The detection of signal loss and blur in anatomical slices."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, zoom

from fetaltrack.proto.transforms import make_affine
from fetaltrack.tools.evaluation.slice_quality_benchmark import read_haste_stacks, run_slice_quality_benchmark
from fetaltrack.tracker.slices.slice_quality import SliceQuality, SliceQualityScorer

RADII_MM = np.hypot(*(np.indices((128, 128)) - 64))
HEAD_FROM_PIXEL = make_affine(np.diag([1.1, 1.1, 1]), np.array([-70.4, -70.4, 0]))


def draw_head(seed, brain_gain=1.0):
    """Return a bright, textured disc on darker tissue."""
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=RADII_MM.shape), 1.5) > 0
    return np.where(RADII_MM < 42, brain_gain * (300 + 150 * texture), 200.0)


@pytest.fixture(scope="module")
def haste_stacks(public_data, loaded_tracker):
    return read_haste_stacks(public_data / "fetal-haste", loaded_tracker)


@pytest.mark.parametrize("earlier_count", [0, 4])
@pytest.mark.parametrize(
    ("pixels", "expected_cause"),
    [
        (draw_head(9), None),
        (draw_head(9, brain_gain=0.3), "signal_loss"),
        (np.zeros(RADII_MM.shape, np.int16), "signal_loss"),
        (gaussian_filter(draw_head(9), 2.5), "blur"),
        (np.full(RADII_MM.shape, 400), "blur"),
    ],
)
def test_corrupted_slice_is_rejected_with_its_cause_even_as_the_first(pixels, expected_cause, earlier_count):
    scorer = SliceQualityScorer()
    for seed in range(earlier_count):
        assert scorer.score_slice(draw_head(seed), HEAD_FROM_PIXEL, 1.0).cause is None
    score, cause = scorer.score_slice(pixels, HEAD_FROM_PIXEL, 1.0)
    assert (cause, score >= 0.5) == (expected_cause, expected_cause is None)


@pytest.mark.parametrize("offset_mm", [(0, 0, 33), (500, 0, 0), (0, -500, 0)])
def test_slice_with_little_or_no_brain_is_not_scored(offset_mm):
    head_from_pixel = make_affine(np.eye(3), np.array(offset_mm)) @ HEAD_FROM_PIXEL
    assert SliceQualityScorer().score_slice(draw_head(0, 0.1), head_from_pixel, 1.0) == SliceQuality(None, None)


def test_coil_gradient_along_the_stack_is_not_signal_loss():
    scorer = SliceQualityScorer()

    def score_slice(position_mm, brain_gain=1.0):
        head_from_pixel = make_affine(np.eye(3), np.array([0, 0, position_mm])) @ HEAD_FROM_PIXEL
        return scorer.score_slice(np.exp(-0.025 * position_mm) * draw_head(0, brain_gain), head_from_pixel, 1.0)

    assert {score_slice(position_mm).cause for position_mm in range(-18, 25, 6)} == {None}
    assert [score_slice(9, brain_gain).cause for brain_gain in (0.7, 1)] == ["signal_loss", None]


@pytest.mark.parametrize(("corruption", "stack_count"), [("through_plane_10_mm", 1), ("smear_6_mm", 3)])
def test_real_slices_are_rejected_only_with_simulated_motion(haste_stacks, corruption, stack_count):
    metrics = run_slice_quality_benchmark(haste_stacks[:stack_count], [corruption])[corruption]
    assert metrics["slices"] >= 12 * stack_count
    assert metrics["corrupted_rejected"] >= 0.85 and metrics["intact_rejected"] <= 0.02


@pytest.mark.parametrize(
    ("zoom_factor", "noise_sd", "bias", "scale_error"),
    [(2, 0, 0, 1), (0.7, 0, 0, 1), (1, 25, 0, 1), (1, 0, 0.6, 1), (1, 0, 0, 0.88), (1, 0, 0, 1.12)],
)
def test_intact_real_slices_are_accepted_under_other_protocols(haste_stacks, zoom_factor, noise_sd, bias, scale_error):
    rng = np.random.default_rng(0)
    causes = []
    for stack in haste_stacks:
        scorer = SliceQualityScorer()
        bias_field = np.exp(bias * sum(np.ix_(*(np.linspace(-0.5, 0.5, size) for size in stack.data.shape))))
        data = np.abs(stack.data * bias_field + rng.normal(0, noise_sd, stack.data.shape))
        for index in range(0, data.shape[2], 2):
            voxel_from_pixel = make_affine(np.eye(3) / zoom_factor, np.array([0, 0, index]))
            pixels = zoom(data[:, :, index], zoom_factor)
            quality = scorer.score_slice(
                pixels, stack.head_from_voxel @ voxel_from_pixel, scale_error * stack.head_scale
            )
            causes += [quality.cause] * (quality.score is not None)
    assert len(causes) >= 15 and set(causes) == {None}
