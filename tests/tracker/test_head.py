"""Head registration, intra-volume motion, saturation bands and the brain mask."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetaltrack.proto import Control, Plan
from fetaltrack.proto.keypoints import BRAIN
from fetaltrack.proto.transforms import (
    compute_lps_from_head,
    compute_pose_distance,
    make_affine,
    normalize_vectors,
    transform_points,
)
from fetaltrack.tools.analysis.exports.result_writer import ResultWriter
from fetaltrack.tools.evaluation.conditions import convert_to_labelled_image
from fetaltrack.tools.evaluation.head_motion import draw_head_motion, simulate_moved_volume
from fetaltrack.tools.evaluation.rotating_head import SeriesOptions, generate_rotating_head_series
from fetaltrack.tools.io.labels.landmarks import read_landmarks, read_single_volume
from fetaltrack.tools.simulation import artefacts
from fetaltrack.tools.simulation import navigator as navigator_model
from fetaltrack.tools.simulation.exam import LabelledImage
from fetaltrack.tracker.body.growth import compute_growth_scales
from fetaltrack.tracker.frame import FrameContext
from fetaltrack.tracker.head.candidates import find_candidate
from fetaltrack.tracker.head.landmark_fusion import fuse_with_eye_landmarks
from fetaltrack.tracker.head.reference_store import create_reference
from fetaltrack.tracker.head.registration import validate_registration
from fetaltrack.tracker.head.regressor import HeadPrediction
from fetaltrack.tracker.head.result import HeadResult
from fetaltrack.tracker.image.band_detection import correct_saturation_bands, detect_saturation_bands
from fetaltrack.tracker.image.bias_field import correct_bias_field
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.image.saturation_bands import BandCorrectedImage, SaturationBand
from fetaltrack.tracker.keypoints.detector import EMPTY_PRIOR
from fetaltrack.tracker.registration.filtering import filter_image
from fetaltrack.tracker.registration.search import PoseSearch

WEEKS = 28


def measure_motion_errors(tracker, volume, truth, weeks, volume_count, add_artefacts=lambda data, rng: None):
    """Yield the (mm, degrees) error of the measured motion in volumes whose head was moved by a known transform."""
    rng, head = np.random.default_rng(0), compute_lps_from_head(truth)
    first = tracker.step(volume).head.lps_from_part
    for index in range(1, volume_count + 1):
        motion = draw_head_motion(head, rng)
        moved = simulate_moved_volume(volume, head, weeks, motion, rng)
        add_artefacts(moved.data, rng)
        pose = tracker.step(replace(moved, index=index))
        assert pose.head.valid and pose.head_motion.registered
        yield compute_pose_distance(pose.head.lps_from_part, motion @ first)


def test_tracks_head_motion_through_bias_field_and_saturation_bands(each_tracker, sample):
    volume, truth = sample

    def add_artefacts(data, rng):
        data *= np.linspace(0.5, 2, len(data))[:, None, None]
        artefacts.draw_saturation_band(truth[BRAIN], rng).apply_attenuation(Image(data, volume.lps_from_voxel))

    assert np.all(
        np.median(list(measure_motion_errors(each_tracker, volume, truth, WEEKS, 7, add_artefacts)), 0) < [0.5, 0.7]
    )


def test_tracks_head_motion_in_real_scans(each_tracker, public_data):
    scans = [scan for scan in read_landmarks(public_data / "fetal-epi") if scan.exam in "dek"]
    errors = [
        error
        for scan in scans
        for error in measure_motion_errors(each_tracker, scan.volume, scan.keypoints_mm, scan.weeks, 2)
    ]
    assert np.all(np.median(errors, 0) < [0.5, 0.7])


def test_static_head_has_no_jitter_or_drift_until_new_reference(tracker, sample):
    volume, rng = sample[0], np.random.default_rng(1)
    noisy = (
        replace(volume, index=index, data=volume.data + rng.normal(0, 3, volume.data.shape)) for index in range(99)
    )
    head_poses = [tracker.step(next(noisy)).head.lps_from_part for _ in range(20)]
    assert np.all(np.mean([compute_pose_distance(pose, head_poses[0]) for pose in head_poses[10:]], 0) < [0.2, 0.3])
    tracker.apply_control(Control("reference"))
    assert [tracker.step(next(noisy)).head_motion.reference_index for _ in range(2)] == [20, 20]


def test_measures_motion_between_interleaved_slices(tracker, sample):
    volume, _ = sample
    tracker.step(volume)
    baseline_mm = tracker.step(replace(volume, index=1)).head_motion.within_volume_mm
    data = volume.data.copy()
    data[:, :, 1::2] = np.roll(data[:, :, 1::2], 1, axis=0)
    assert tracker.step(replace(volume, index=2, data=data)).head_motion.within_volume_mm == pytest.approx(
        3, abs=baseline_mm + 0.5
    )


@pytest.mark.parametrize(("file_name", "seed"), [("ep2d_01.nii.gz", 1000), ("ep2d_26.nii.gz", 1060)])
def test_static_tissue_does_not_bias_the_rotation_if_the_head_scale_is_overestimated(public_data, file_name, seed):
    """The second volume's head is rotated by over 20 degrees, half of which the fine ROI alone would miss."""
    scan = next(scan for scan in read_landmarks(public_data / "fetal-epi") if scan.volume.series == file_name)
    image = convert_to_labelled_image(scan)
    first, second = islice(generate_rotating_head_series(image, seed, SeriesOptions(scale=0.75)), 2)
    frames = [FrameContext(item.volume, EMPTY_PRIOR, detector=None, refiner=None) for item in (first, second)]
    prediction = HeadPrediction(first.lps_from_head, 1.25 * 0.75 * image.head_scale)
    fused = fuse_with_eye_landmarks(prediction, scan.keypoints_mm, are_eyes_reliable=False)
    store, _ = create_reference(frames[0], HeadResult.from_cause("not_registered"), fused, None)
    candidate = find_candidate(store, frames[1], first.lps_from_head, use_fast_path=True)
    head = validate_registration(store, second.volume, candidate).head
    assert compute_pose_distance(head.lps_from_head, second.lps_from_head)[1] < 5


def test_registration_must_match_image_and_prefers_correct_orientation(sample):
    volume, truth = sample
    frame = FrameContext(volume, EMPTY_PRIOR, detector=None, refiner=None)
    image, pose, head_scale = frame.normalized_image, compute_lps_from_head(truth), compute_growth_scales(WEEKS).head
    fused = fuse_with_eye_landmarks(HeadPrediction(pose, head_scale, 1.0, 2, 4), truth, are_eyes_reliable=True)
    store, unregistered = create_reference(frame, HeadResult.from_cause("not_registered"), fused, None)

    def register_head(source, *initial_poses):
        search = PoseSearch(store.reference, filter_image(source, pose[:3, 3], head_scale), initial_poses[0])
        for initial_pose in initial_poses[1:]:
            search.add_start(initial_pose)
        return validate_registration(store, volume, search).head

    corrected = correct_saturation_bands(image, pose[:3, 3])
    registered = register_head(corrected, pose)
    assert registered.motion.registered and unregistered.part.sd_deg > 4 * registered.part.sd_deg
    noise = Image(np.random.default_rng(0).random(image.data.shape, np.float32), image.lps_from_voxel)
    assert register_head(BandCorrectedImage(noise, []), pose).cause == "not_registered"
    blank = Image(np.zeros_like(image.data), image.lps_from_voxel)
    assert register_head(BandCorrectedImage(blank, []), pose).cause == "not_registered"
    flipped = pose @ np.diag([-1.0, -1, 1, 1])
    assert not register_head(corrected, flipped).is_valid
    best = register_head(corrected, flipped, pose @ make_affine(np.eye(3), [12, 0, 0]))
    np.testing.assert_allclose(best.lps_from_head, registered.lps_from_head, atol=0.1)


@given(st.integers(0, 10**6))
def test_detects_saturation_band_in_any_orientation(sample, seed):
    rng, (volume, truth) = np.random.default_rng(seed), sample
    normal = normalize_vectors(rng.standard_normal(3))
    band = SaturationBand(normal, normal @ truth[BRAIN] + rng.uniform(-20, 20), 0.8, 3.0)
    scan = LabelledImage(Image(volume.data.astype(np.float32), volume.lps_from_voxel), truth, 1.0)
    navigator = navigator_model.resample_to_navigator(navigator_model.add_saturation_band(scan, band), 6, truth[BRAIN])
    detected = detect_saturation_bands(correct_bias_field(navigator.image), truth[BRAIN])[0]
    sign = np.sign(detected.normal @ normal)
    assert sign * detected.normal @ normal > np.cos(np.radians(3))
    assert sign * (detected.normal @ truth[BRAIN] - detected.offset_mm) == pytest.approx(
        normal @ truth[BRAIN] - band.offset_mm, abs=2
    )


def test_brain_mask_covers_brain(tracker, sample, tmp_path):
    volume, truth = sample
    with ResultWriter(tmp_path / "a.jsonl", {"brain masks"}) as writer:
        writer.add_tracking_result(tracker.track_volume(volume), volume)
        writer.finalize_outputs()
    mask = read_single_volume(tmp_path, "a_desc-brain_mask.nii.gz")
    inside_mm = transform_points(mask.lps_from_voxel, np.argwhere(mask.data))
    assert mask.data.shape == volume.data.shape
    assert np.linalg.norm(inside_mm.mean(0) - truth[BRAIN]) < 6
    assert 120 < len(inside_mm) * volume.voxel_mm.prod() / 1000 < 330  # in millilitres, at 28 weeks


@settings(max_examples=8)
@given(st.permutations(range(3)), st.tuples(*[st.booleans()] * 3), st.tuples(*[st.integers(0, 7)] * 3))
def test_prescription_is_independent_of_axis_order_and_field_of_view(loaded_tracker, sample, order, flips, padding):
    volume = replace(sample[0], series="stored")
    data = np.pad(volume.data, [(width, 0) for width in padding])
    moved = volume.lps_from_voxel @ make_affine(np.eye(3), -np.array(padding))
    flip = make_affine(np.diag(np.where(flips, -1, 1)), flips * (np.array(data.shape) - 1))
    stored = replace(
        volume,
        index=1,
        data=np.flip(data, np.flatnonzero(flips)).transpose(order),
        lps_from_voxel=(moved @ flip)[:, [*order, 3]],
    )
    first, second = (loaded_tracker.step(each_volume).prescription.lps for each_volume in (volume, stored))
    np.testing.assert_allclose(second.slice_centres_mm, first.slice_centres_mm, atol=0.15)
    np.testing.assert_allclose(second.read, first.read, atol=0.003)


def test_new_series_never_receives_previous_prescription(tracker, sample):
    volume = sample[0]
    assert tracker.step(volume).prescription.valid
    assert tracker.step(replace(volume, series="next", index=1, data=0 * volume.data)).prescription.lps is None
    tracker.apply_control(Control("plan", Plan("follow", lps_from_stack=np.eye(4), series=volume.series)))
    restarted = [volume, volume, replace(volume, series="next")]
    assert [tracker.step(each_volume).prescription.state for each_volume in restarted] == ["fresh", "none", "none"]
