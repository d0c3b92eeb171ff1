"""Inputs that could give a valid but wrong head pose. Each must give the correct pose, or an invalid one."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Volume
from fetaltrack.proto.keypoints import BRAIN
from fetaltrack.proto.transforms import compute_lps_from_head, compute_pose_distance, make_affine, transform_points
from fetaltrack.tools.evaluation.conditions import convert_to_labelled_image
from fetaltrack.tools.evaluation.navigator_benchmark import get_valid_errors, run_motion_trials
from fetaltrack.tools.evaluation.rotating_head import SeriesOptions, generate_rotating_head_series
from fetaltrack.tools.io.labels.landmarks import read_landmarks
from fetaltrack.tools.simulation import artefacts
from fetaltrack.tools.simulation.exam import LabelledImage
from fetaltrack.tools.simulation.navigator import resample_to_navigator
from fetaltrack.tracker.frame import FrameContext
from fetaltrack.tracker.head.aliasing import is_near_wrapped_edge
from fetaltrack.tracker.head.atlas import HeadAtlas
from fetaltrack.tracker.head.config import HEAD_CONFIG
from fetaltrack.tracker.head.phantom import PhantomTracker
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.image.saturation_bands import BandCorrectedImage
from fetaltrack.tracker.image.slice_artefacts import correct_slice_artefacts
from fetaltrack.tracker.registration.filtering import UNFILTERED_RATIO
from fetaltrack.tracker.registration.reference import Reference, Stage


@pytest.fixture(scope="module")
def labelled_sample(sample):
    volume, truth = sample
    return LabelledImage(Image(volume.data.astype(np.float32), volume.lps_from_voxel), truth, 0.93)


def track_head(tracker, volume):
    """Return the pose after the head stage alone, which is faster than `Tracker.step`."""
    return tracker.prescribe(volume).pose


def measure_motion_errors(tracker, series):
    """Return the (mm, degrees) errors of the motion since the first volume, for the later volumes that are valid."""
    first, *later = series
    labelled_from_tracked = np.linalg.solve(first.lps_from_head, track_head(tracker, first.volume).head.lps_from_part)
    heads = [(track_head(tracker, volume).head, truth @ labelled_from_tracked) for volume, truth in later]
    errors = [compute_pose_distance(head.lps_from_part, truth) for head, truth in heads if head.valid]
    return np.reshape(errors, (-1, 2))


def test_tracks_large_rotations_through_scanner_fixed_artefacts(each_tracker, labelled_sample):
    errors = measure_motion_errors(each_tracker, generate_rotating_head_series(labelled_sample, seed=0))
    is_within_tolerance = np.all(errors < [3, 5], axis=1)
    assert len(errors) >= 10 and is_within_tolerance.mean() >= 0.9 and errors[:, 1].max() < 10


def test_an_ambiguous_volume_is_invalid(tracker, public_data, monkeypatch):
    """The last volume correlates best 40 degrees from the truth, where the head network also predicts the head.

    The first volume's detection is accepted unconfirmed, because nothing would be registered otherwise.
    """
    monkeypatch.setattr(HeadAtlas, "confirm_head", lambda self, image, head, is_confident: head)
    scan = [scan for scan in read_landmarks(public_data / "fetal-epi") if scan.exam == "d"][1]
    series = list(generate_rotating_head_series(convert_to_labelled_image(scan), seed=22))[8:]
    assert get_valid_errors(run_motion_trials(tracker, series))[:, 1].max() < 10


def test_diffusion_volumes_after_b0_reference_are_accurate_or_invalid(tracker, labelled_sample):
    options = SeriesOptions(volume_count=4, voxel_mm=3, snr=8, band_depth=0, b_value=1000)
    assert np.all(measure_motion_errors(tracker, generate_rotating_head_series(labelled_sample, 0, options)) < [3, 5])


@pytest.mark.parametrize("is_reference_weighted", [False, True])
def test_b0_and_diffusion_weighted_volumes_register_to_each_other(tracker, public_data, is_reference_weighted):
    scan = convert_to_labelled_image(read_landmarks(public_data / "fetal-epi")[0])
    options = SeriesOptions(volume_count=2, voxel_mm=3, snr=8, band_depth=0, b_value=1000)
    series = list(generate_rotating_head_series(scan, 0, options))[:: -1 if is_reference_weighted else 1]
    series = [item._replace(volume=replace(item.volume, index=index)) for index, item in enumerate(series)]
    (error,) = measure_motion_errors(tracker, series)
    assert np.all(error < [3, 5])


@pytest.mark.parametrize("is_global", [False, True], ids=["coil sensitivity", "receiver gain"])
def test_a_signal_change_is_not_mistaken_for_diffusion_weighting(tracker, sample, is_global):
    volume, truth = sample
    first = track_head(tracker, volume).head.lps_from_part
    positions_mm = transform_points(volume.lps_from_voxel, np.moveaxis(np.indices(volume.data.shape), 0, -1))
    gain = 0.3 if is_global else 1 + 1.5 * np.exp(-np.square((positions_mm - truth[BRAIN]) / 60).sum(-1))
    double_image = np.mean([np.roll(volume.data, shift, axis=0) for shift in (-2, 2)], axis=0)  # it correlates poorly
    head = track_head(tracker, replace(volume, index=1, data=np.float32(gain * double_image))).head
    assert head.valid and np.all(np.less(compute_pose_distance(head.lps_from_part, first), [1.5, 2]))


def test_a_double_image_gives_the_midpoint_of_its_copies(tracker, sample):
    volume, _ = sample
    first = track_head(tracker, volume).head.lps_from_part
    copies = [np.roll(volume.data, shift, axis=0) for shift in (-2, 2)]  # 12 mm apart
    head = track_head(tracker, replace(volume, index=1, data=np.mean(copies, axis=0, dtype=np.float32))).head
    assert head.valid and compute_pose_distance(head.lps_from_part, first)[0] < 1.5


@pytest.mark.parametrize("half_distance_voxels", [3, 4])
def test_a_wide_double_image_gives_its_midpoint_too(tracker, sample, half_distance_voxels):
    volume, _ = sample
    first = track_head(tracker, volume).head.lps_from_part
    copies = [np.roll(volume.data, sign * half_distance_voxels, axis=0) for sign in (-1, 1)]
    head = track_head(tracker, replace(volume, index=1, data=np.mean(copies, axis=0, dtype=np.float32))).head
    assert head.valid and compute_pose_distance(head.lps_from_part, first)[0] < 1.5


def test_a_reference_with_a_wide_double_image_is_still_tracked(tracker, sample):
    volume, _ = sample
    copies = [np.roll(volume.data, shift, axis=0) for shift in (-3, 3)]
    first = track_head(tracker, replace(volume, data=np.mean(copies, axis=0, dtype=np.float32))).head.lps_from_part
    head = track_head(tracker, replace(volume, index=1)).head
    assert head.valid and compute_pose_distance(head.lps_from_part, first)[0] < 1.5


def test_mirrored_affine_in_mid_series_is_invalid(tracker, sample):
    volume, truth = sample
    head = compute_lps_from_head(truth)
    mirror = head @ np.diag([-1.0, 1, 1, 1]) @ np.linalg.inv(head)  # leaves the head where it is
    assert track_head(tracker, volume).head.valid
    for index in 1, 2:
        mirrored = replace(volume, index=index, lps_from_voxel=mirror @ volume.lps_from_voxel)
        assert not track_head(tracker, mirrored).head.valid
    assert track_head(tracker, replace(volume, index=3)).head.valid


def test_head_that_aliases_in_mid_series_stays_invalid(tracker, sample):
    volume, truth = sample
    assert track_head(tracker, volume).head.valid
    brain_i = round(transform_points(np.linalg.inv(volume.lps_from_voxel), truth[BRAIN])[0])
    shift = brain_i + 20  # the field of view moves past the head, which reappears 20 voxels from the opposite edge
    aliased = replace(
        volume,
        data=np.roll(volume.data, -shift, axis=0),
        lps_from_voxel=volume.lps_from_voxel @ make_affine(np.eye(3), [shift, 0, 0]),
    )
    assert [track_head(tracker, replace(aliased, index=index)).head.cause for index in (1, 2)] == ["out_of_view"] * 2


def test_head_near_an_edge_is_rejected_only_with_fold_over(sample):
    volume, truth = sample
    brain_i = round(transform_points(np.linalg.inv(volume.lps_from_voxel), truth[BRAIN])[0])
    first = brain_i - 14
    lps_from_voxel = volume.lps_from_voxel @ make_affine(np.eye(3), [first, 0, 0])
    cropped = replace(volume, data=volume.data[first:], lps_from_voxel=lps_from_voxel)
    wrapped = replace(volume, data=np.roll(volume.data, -first, axis=0), lps_from_voxel=lps_from_voxel)
    assert is_near_wrapped_edge(wrapped, truth[BRAIN]) and not is_near_wrapped_edge(cropped, truth[BRAIN])


def test_unmeasurable_intravolume_motion_is_null(tracker, sample, monkeypatch):
    volume, _ = sample
    track_head(tracker, volume)
    monkeypatch.setattr(
        "fetaltrack.tracker.registration.slice_packages._PACKAGE_STAGE", Stage(UNFILTERED_RATIO, 1.0, 60, 10)
    )
    motion = track_head(tracker, replace(volume, index=1)).head_motion
    assert motion.registered and motion.within_volume_mm is None and motion.within_volume_deg is None


@pytest.mark.parametrize("artefact", ["spike", "dropout"])
def test_corrupted_slices_are_corrected_and_others_are_unchanged(labelled_sample, artefact):
    rng, corrupted_indices = np.random.default_rng(0), [11, 14]
    clean = resample_to_navigator(labelled_sample, 6, labelled_sample.keypoints_mm[BRAIN]).image.data
    corrupted = clean.copy()
    if artefact == "spike":
        artefacts.add_spike_stripes(corrupted, corrupted_indices, 0.6 * clean.max(), rng)
    else:
        artefacts.darken_slices(corrupted, corrupted_indices, rng)
    assert correct_slice_artefacts(clean) is clean
    corrected = correct_slice_artefacts(corrupted)
    assert np.flatnonzero((corrected != corrupted).any((0, 1))).tolist() == corrupted_indices
    assert np.linalg.norm(corrected - clean) < 0.5 * np.linalg.norm(corrupted - clean)


def test_signal_void_in_the_brain_is_masked(sample):
    volume, truth = sample
    image, head = FrameContext(volume, None, None, None).normalized_image, compute_lps_from_head(truth)
    positions_mm = transform_points(image.lps_from_voxel, np.moveaxis(np.indices(image.data.shape), 0, -1))
    is_void = np.linalg.norm(positions_mm - transform_points(head, np.array([0, 20, 20])), axis=-1) < 18
    with_void = Image(np.where(is_void, 0.3 * image.data, image.data), image.lps_from_voxel)
    references = [Reference(BandCorrectedImage(source, []), head, 0.93, True) for source in (image, with_void)]
    assert references[0].void_fraction == 0 and 0.1 < references[1].void_fraction < HEAD_CONFIG.max_void_fraction


def measure_phantom_step(half_sides_mm, has_notch, angle_deg):
    """Return the cause and the (mm, degrees) error after one rotation of a box, which can have a notched corner."""
    shape, rng, tracker = (36, 36, 36), np.random.default_rng(0), PhantomTracker()
    lps_from_voxel = make_affine(6 * np.eye(3), np.full(3, -105))
    motion = make_affine(Rotation.from_rotvec([0, 0, angle_deg], degrees=True).as_matrix(), [4, -7, 2])
    heads = []
    for index, pose in enumerate([np.eye(4), motion]):
        points_mm = transform_points(np.linalg.solve(pose, lps_from_voxel), np.moveaxis(np.indices(shape), 0, -1))
        outside_mm = (np.abs(points_mm) - half_sides_mm).max(-1)
        if has_notch:
            outside_mm = np.maximum(outside_mm, 45 - np.linalg.norm(points_mm - half_sides_mm, axis=-1))
        data = np.abs(np.clip(0.5 - outside_mm / 6, 0, 1) + rng.normal(0, 0.04, shape))
        heads.append(tracker.update_head(FrameContext(Volume("p", index, data, lps_from_voxel), None, None, None)))
    first, second = heads
    error = compute_pose_distance(second.lps_from_head, motion @ first.lps_from_head) if second.is_valid else None
    return second.cause, error


@pytest.mark.parametrize("angle_deg", [20, 60, 90])
def test_asymmetric_phantom_is_tracked_through_large_steps(angle_deg):
    cause, error = measure_phantom_step([50, 40, 32], True, angle_deg)
    assert cause is None and np.all(np.less(error, 1))


@pytest.mark.parametrize(("half_sides_mm", "angle_deg"), [([40, 40, 40], 80), ([50, 40, 32], 90)], ids=["cube", "box"])
def test_phantom_step_that_a_symmetry_makes_ambiguous_is_invalid(half_sides_mm, angle_deg):
    assert measure_phantom_step(half_sides_mm, False, angle_deg) == ("evidence_disagrees", None)
