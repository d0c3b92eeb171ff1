"""The series benchmark: the ground truth and the artefacts of its generator, and its scoring."""

import json
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Part
from fetaltrack.proto.keypoints import BRAIN, EYES
from fetaltrack.proto.transforms import compute_pose_distance, make_affine, transform_points
from fetaltrack.tools.evaluation.navigator_benchmark import run_motion_trials
from fetaltrack.tools.evaluation.rotating_head import SeriesOptions, draw_head_trajectory, generate_rotating_head_series
from fetaltrack.tools.evaluation.series_benchmark import SERIES_CONDITIONS, summarize_series_trials
from fetaltrack.tools.simulation.exam import LabelledImage
from fetaltrack.tools.simulation.scanner_fields import NO_FIELDS
from fetaltrack.tracker.image.image import Image

LPS_FROM_HEAD = make_affine(Rotation.from_rotvec([0.5, -1.1, 0.8]).as_matrix(), np.array([30.0, -50.0, 70.0]))
HEAD_MARKERS_MM = np.array([[24.0, 0, -5], [-15, 25, -5], [-5, -22, 10]])
EDGE_MARKER_MM = np.array([0.0, -45.0, -9.0])
"""In the head's frame, on the long axis of the region that moves. A rotation by 90 degrees uncovers this position."""
ARTEFACT_FREE = SeriesOptions(volume_count=8, snr=np.inf, band_depth=0, fields=NO_FIELDS)


def get_positions_mm(image):
    return transform_points(image.lps_from_voxel, np.moveaxis(np.indices(image.data.shape), 0, -1))


def make_scan(compute_signal):
    """Return a scan on an oblique, left-handed, anisotropic grid. `compute_signal` takes head coordinates."""
    shape = np.array([90, 90, 64])
    axes = Rotation.from_rotvec([0.3, 0.2, -0.4]).as_matrix() * [-3.0, 3.0, 4.0]
    grid = Image(np.empty(shape), make_affine(axes, LPS_FROM_HEAD[:3, 3] - axes @ shape / 2))
    signal = compute_signal(transform_points(np.linalg.inv(LPS_FROM_HEAD), get_positions_mm(grid)))
    keypoints_mm = np.full((16, 3), np.nan)
    keypoints_mm[BRAIN] = 0
    keypoints_mm[EYES] = [[15, -22 * np.sqrt(3), -22], [-15, -22 * np.sqrt(3), -22]]
    image = Image(signal.astype(np.float32), grid.lps_from_voxel)
    return LabelledImage(image, transform_points(LPS_FROM_HEAD, keypoints_mm), 1.0)


def make_marker_scan(markers_mm, sd_mm=4.0):
    return make_scan(lambda mm: sum(np.exp(-0.5 * np.square((mm - m) / sd_mm).sum(-1)) for m in markers_mm))


def locate_marker_mm(volume, expected_mm):
    """Return the centroid of the signal within 16 mm of `expected_mm`."""
    positions_mm = get_positions_mm(volume)
    is_near = np.linalg.norm(positions_mm - expected_mm, axis=-1) < 16
    assert volume.data[is_near].max() > 0.2
    return np.average(positions_mm[is_near], axis=0, weights=volume.data[is_near])


def sample_cube(volume, centre_mm, side_mm):
    lps_from_grid = make_affine(side_mm / 10 * np.eye(3), centre_mm - side_mm / 2)
    return Image(volume.data, volume.lps_from_voxel).resample_to_grid(lps_from_grid, (11, 11, 11)).data


@pytest.fixture(scope="module")
def uniform_scan():
    return make_scan(lambda positions_mm: np.ones(positions_mm.shape[:3]))


@given(st.integers(0, 2**32), st.floats(0, 90), st.floats(0, 20))
def test_trajectory_respects_its_limits(seed, max_rotation_deg, max_translation_mm):
    options = SeriesOptions(30, max_rotation_deg, max_translation_mm=max_translation_mm)
    poses = draw_head_trajectory(LPS_FROM_HEAD, options, np.random.default_rng(seed))
    totals = np.array([compute_pose_distance(pose, LPS_FROM_HEAD) for pose in poses])
    steps = np.array([compute_pose_distance(*pair) for pair in pairwise(poses)])
    assert len(poses) == 30
    assert np.all(totals - 1e-4 <= [max_translation_mm, max_rotation_deg])
    assert np.all(steps - 1e-4 <= [options.max_step_mm, options.max_step_deg])


def test_default_trajectories_include_large_rotations_and_steps():
    series = [draw_head_trajectory(np.eye(4), SeriesOptions(), np.random.default_rng(seed)) for seed in range(30)]
    assert np.median([max(compute_pose_distance(pose, np.eye(4))[1] for pose in poses) for poses in series]) > 80
    assert max(compute_pose_distance(*pair)[1] for poses in series for pair in pairwise(poses)) > 29


@pytest.mark.parametrize("scale", [1.0, 0.8])
def test_head_markers_follow_the_ground_truth_and_the_mother_is_static(scale):
    maternal_marker_mm = np.array([95.0, 0.0, 0.0])
    scan = make_marker_scan([*HEAD_MARKERS_MM, maternal_marker_mm])
    series = list(generate_rotating_head_series(scan, 1, replace(ARTEFACT_FREE, scale=scale)))
    assert compute_pose_distance(series[-1].lps_from_head, series[0].lps_from_head)[1] > 60
    static_mm = scale * transform_points(LPS_FROM_HEAD, maternal_marker_mm)
    for volume, lps_from_head in series:
        for expected_mm in [*transform_points(lps_from_head, scale * HEAD_MARKERS_MM), static_mm]:
            assert np.linalg.norm(locate_marker_mm(volume, expected_mm) - expected_mm) < 0.3


def test_head_leaves_no_copy_at_its_first_position():
    scan = make_marker_scan([EDGE_MARKER_MM], sd_mm=3.0)
    for volume, lps_from_head in generate_rotating_head_series(scan, 1, replace(ARTEFACT_FREE, volume_count=12)):
        distances_mm = np.linalg.norm(
            get_positions_mm(volume) - transform_points(lps_from_head, EDGE_MARKER_MM), axis=-1
        )
        assert volume.data[distances_mm > 15].max() < 0.1 * volume.data.max()


def test_field_of_view_follows_the_previous_pose(uniform_scan):
    series = list(generate_rotating_head_series(uniform_scan, 2, ARTEFACT_FREE))
    offsets_mm = [current.volume.centre_mm - previous.lps_from_head[:3, 3] for previous, current in pairwise(series)]
    assert np.ptp(offsets_mm, axis=0).max() < 1e-6
    assert np.ptp([volume.centre_mm for volume, _ in series], axis=0).max() > 3
    assert [(volume.index, volume.data.shape) for volume, _ in series] == [(n, (54, 54, 27)) for n in range(8)]


@pytest.mark.parametrize(
    "field", [{"log_bias_sd": (0.5, 0.5)}, {"void_count": 1}, {"distortion_sd_mm": (3.5, 3.5)}], ids=str
)
def test_fields_are_fixed_in_the_scanner(uniform_scan, field):
    options = replace(ARTEFACT_FREE, voxel_mm=3, fields=NO_FIELDS._replace(**field))
    first, *_, last = generate_rotating_head_series(uniform_scan, 1, options)
    first_cube, last_cube = (sample_cube(item.volume, LPS_FROM_HEAD[:3, 3], 70) for item in (first, last))
    assert first_cube.std() > 0.02
    assert (last_cube - first_cube).std() < 0.2 * first_cube.std()


def test_distortion_displaces_markers_along_the_phase_axis_only():
    options = replace(ARTEFACT_FREE, fields=NO_FIELDS._replace(distortion_sd_mm=(3.5, 3.5)))
    shifts_mm = np.array(
        [
            (locate_marker_mm(volume, expected_mm) - expected_mm) @ volume.lps_from_voxel[:3, :3] / volume.voxel_mm
            for volume, lps_from_head in generate_rotating_head_series(make_marker_scan(HEAD_MARKERS_MM), 1, options)
            for expected_mm in transform_points(lps_from_head, HEAD_MARKERS_MM)
        ]
    )
    read_mm, phase_mm, slice_mm = np.abs(shifts_mm).max(0)
    assert phase_mm > 1 and max(read_mm, slice_mm) < 0.3


def test_saturation_band_crosses_the_head(uniform_scan):
    for volume, lps_from_head in generate_rotating_head_series(uniform_scan, 3, replace(ARTEFACT_FREE, band_depth=0.8)):
        cube = sample_cube(volume, lps_from_head[:3, 3], 90)
        assert cube.min() < 0.55 and np.median(cube) > 0.95


@pytest.mark.parametrize(("option", "darkens"), [("spike_slice_count", False), ("dark_slice_count", True)])
def test_slice_corruption_changes_only_that_many_slices(uniform_scan, option, darkens):
    clean_options = SeriesOptions(volume_count=3, corruption_probability=1)
    clean_series = generate_rotating_head_series(uniform_scan, 4, clean_options)
    corrupted_series = generate_rotating_head_series(uniform_scan, 4, replace(clean_options, **{option: 3}))
    for clean, corrupted in zip(clean_series, corrupted_series, strict=True):
        np.testing.assert_array_equal(corrupted.lps_from_head, clean.lps_from_head)
        is_changed = (corrupted.volume.data != clean.volume.data).any((0, 1))
        assert is_changed.sum() == 3
        gain = corrupted.volume.data[..., is_changed].mean() / clean.volume.data[..., is_changed].mean()
        assert gain < 0.7 if darkens else gain > 1


def test_diffusion_weighting_inverts_the_contrast_after_the_first_volume():
    scan = make_scan(lambda positions_mm: np.where(np.linalg.norm(positions_mm, axis=-1) < 40, 1.0, 1.5))
    options = replace(ARTEFACT_FREE, volume_count=2, b_value=1000)
    fluid_mm = LPS_FROM_HEAD[:3, 3] + [85, 0, 0]
    signals = [
        [sample_cube(volume, centre_mm, 10).mean() for centre_mm in (lps_from_head[:3, 3], fluid_mm)]
        for volume, lps_from_head in generate_rotating_head_series(scan, 5, options)
    ]
    np.testing.assert_allclose(signals, [[1, 1.5], [np.exp(-1.5), 1.5 * np.exp(-3)]], rtol=0.03)


def test_noise_has_the_requested_snr_and_depends_only_on_the_seed(uniform_scan):
    options = replace(ARTEFACT_FREE, volume_count=1, snr=10)
    first, repeat, other = (next(generate_rotating_head_series(uniform_scan, seed, options)) for seed in (6, 6, 7))
    assert first.volume.data[19:35, 19:35, 8:19].std() == pytest.approx(0.1, rel=0.1)
    assert np.array_equal(first.volume.data, repeat.volume.data)
    assert not np.array_equal(first.volume.data, other.volume.data)


def test_scoring_recovers_known_errors_despite_a_constant_frame_offset(uniform_scan):
    series = list(generate_rotating_head_series(uniform_scan, 1, replace(ARTEFACT_FREE, volume_count=6)))
    frame_offset = make_affine(Rotation.from_euler("x", 8, degrees=True).as_matrix(), np.array([0, 4.0, 0]))
    errors = {1: (0, 0), 2: (2, 4), 3: (4, 0), 4: (2, 12), 5: (0, 0)}  # (mm, deg); volume 0 is not valid

    def step(volume):
        if volume.index not in errors:
            return SimpleNamespace(head=Part())
        error_mm, error_deg = errors[volume.index]
        error = make_affine(Rotation.from_euler("z", error_deg, degrees=True).as_matrix(), np.array([error_mm, 0, 0]))
        lps_from_head = series[volume.index].lps_from_head @ frame_offset @ error
        return SimpleNamespace(head=Part(True, lps_from_head, sd_mm=1.0, sd_deg=2.0))

    metrics = summarize_series_trials(run_motion_trials(SimpleNamespace(reset=lambda: None, step=step), series))
    expected = {
        "volumes": 5,
        "valid": 0.8,
        "within_tolerance": 0.5,
        "wrong": 1,
        "worst_mm": 4,
        "worst_deg": 12,
        "head_error_over_sd_mm": np.sqrt(6),
        "head_error_over_sd_deg": np.sqrt(10),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_simpleitk_recovers_large_rotations_from_the_previous_pose():
    pytest.importorskip("SimpleITK")
    from fetaltrack.tools.evaluation.simpleitk_baseline import SERIES_SETTINGS, run_simpleitk_trials

    wave_vectors = np.random.default_rng(0).normal(0, 0.08, (3, 12))  # radians per millimetre
    scan = make_scan(lambda positions_mm: 12 + np.sin(positions_mm @ wave_vectors + np.arange(12)).sum(-1))
    series = list(generate_rotating_head_series(scan, 1, ARTEFACT_FREE))
    assert compute_pose_distance(series[-1].lps_from_head, series[0].lps_from_head)[1] > 60
    metrics = summarize_series_trials(run_simpleitk_trials(series, 1.0, SERIES_SETTINGS))
    assert (metrics["volumes"], metrics["within_tolerance"]) == (7, 1)


@pytest.fixture
def evaluate_series(run_in_process, tracker, write_labels, tmp_path, monkeypatch):
    """Return a function that runs `evaluate --series 1` on one held-out scan, with series of four volumes."""
    monkeypatch.setattr("fetaltrack.tracker.load_tracker", lambda *_, **__: tracker)
    # The evaluation of single scans precedes the benchmark, and has its own test.
    monkeypatch.setattr("fetaltrack.tools.cli.evaluate._evaluate_real_scans", lambda *_: ({}, {}))
    for name, options in SERIES_CONDITIONS.items():
        monkeypatch.setitem(SERIES_CONDITIONS, name, replace(options, volume_count=4))

    def run_benchmark(*options):
        run_in_process("evaluate", *write_labels("e"), "--series", 1, *options, "--out", tmp_path)
        return json.loads((tmp_path / "summary.json").read_text())["series_unseen"]

    return run_benchmark


def test_evaluate_reports_every_row_of_the_series_benchmark(evaluate_series):
    report = evaluate_series()
    assert {name: (row["exams"], row["volumes"]) for name, row in report.items()} == dict.fromkeys(
        SERIES_CONDITIONS, (1, 3)
    )
    assert report["navigators"]["median_deg"] < 5


def test_evaluate_reports_simpleitk_beside_the_selected_row(evaluate_series):
    pytest.importorskip("SimpleITK")
    report = evaluate_series("--series-rows", "navigators", "--simpleitk")
    assert {name: row["volumes"] for name, row in report.items()} == {"navigators": 3, "navigators_by_baseline": 3}
    assert report["navigators_by_baseline"]["median_ms"] > 0


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--motion", ".", "--series", 1), "--series requires --scans"),
        (("--scans", ".", "--simpleitk"), "--simpleitk requires --navigators or --series"),
        (("--scans", ".", "--series-rows", "navigators"), "--series-rows requires --series"),
        (("--scans", ".", "--series", 1, "--series-rows", "navigator"), "no row 'navigator'; choose from navigators"),
    ],
)
def test_series_options_are_validated(run_in_process, tmp_path, options, expected_message):
    assert expected_message in run_in_process("evaluate", *options, "--out", tmp_path, status=1).stderr
