"""Closed loops with a scanner that moves its field of view, and reports that in its headers or does not."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from fetaltrack.proto import HeadMotion, Part, Plan, Volume
from fetaltrack.proto.transforms import make_affine
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.poses import build_lost_pose
from fetaltrack.tracker.slices.planner import Planner

SHAPE = 24, 24, 16
FIRST_HEADER = make_affine(6 * np.eye(3), np.array([-69.0, -69, -45]))
MOTHER = Image(
    gaussian_filter(np.random.default_rng(0).normal(size=(40, 40, 40)), 1.5).astype(np.float32),
    make_affine(6 * np.eye(3), np.full(3, -117.0)),
)
STEP = [np.eye(4), *[make_affine(np.eye(3), np.array([12.0, -5, 3]))] * 5]
ROTATION = [
    np.eye(4),
    *[make_affine(Rotation.from_euler("z", 15, degrees=True).as_matrix(), np.array([4.0, 0, 0]))] * 5,
]


def run_loop(
    head_poses, mode="actual", feedback="shift", has_true_headers=False, lost_replies=(), is_rigid_scene=False
):
    """Return the prescriptions for the true `head_poses`, with the scanner's `feedback`, less `lost_replies`."""
    planner, applied, prescriptions = Planner(), np.eye(4), []
    planner.plan = Plan(header_geometry=mode)
    for index, lps_from_head in enumerate(head_poses):
        true_header = applied @ FIRST_HEADER
        scene_from_voxel = np.linalg.solve(lps_from_head, true_header) if is_rigid_scene else true_header
        data = MOTHER.resample_to_grid(scene_from_voxel, SHAPE).data + np.random.default_rng(index).normal(
            0, 0.01, SHAPE
        )
        volume = planner.correct_geometry(
            Volume("s", index, data, true_header if has_true_headers else FIRST_HEADER), False
        )
        measured = volume.lps_from_voxel @ np.linalg.solve(true_header, lps_from_head)
        pose = replace(build_lost_pose("s", index), head=Part(True, measured), head_motion=HeadMotion(0))
        prescription = planner.prescribe_head(volume, pose, 1.0).prescription
        prescriptions.append(prescription)
        if prescription.valid and feedback and index not in lost_replies:
            shift = make_affine(np.eye(3), prescription.lps.navigator_shift_mm)
            applied = shift if feedback == "shift" else prescription.lps.now_from_reference
    return prescriptions


def assert_follows_head(prescriptions, head_poses):
    assert all(prescription.valid for prescription in prescriptions)
    np.testing.assert_allclose([item.lps.now_from_reference for item in prescriptions], head_poses, atol=1e-6)


@pytest.mark.parametrize(("head_poses", "feedback"), [(STEP, "shift"), (ROTATION, "rigid")])
def test_constant_headers_are_detected_before_a_wrong_prescription(head_poses, feedback):
    causes = [prescription.cause for prescription in run_loop(head_poses, feedback=feedback)]
    assert causes == [None] * 2 + ["stale_geometry"] * 4


def test_constant_headers_are_detected_at_the_second_reversal_if_the_whole_image_moved():
    causes = [prescription.cause for prescription in run_loop(STEP, is_rigid_scene=True)]
    assert causes == [None] * 3 + ["stale_geometry"] * 3


@pytest.mark.parametrize(("feedback", "has_true_headers"), [(None, False), ("shift", True)])
def test_a_fetus_that_moves_back_and_forth_is_not_mistaken_for_constant_headers(feedback, has_true_headers):
    head_poses = STEP[:2] * 4
    assert_follows_head(run_loop(head_poses, "actual", feedback, has_true_headers), head_poses)


@pytest.mark.parametrize("lost_replies", [(), (1,)])
@pytest.mark.parametrize("has_true_headers", [False, True])
@pytest.mark.parametrize(
    ("head_poses", "mode", "feedback"), [(STEP, "fixed_shifted", "shift"), (ROTATION, "fixed_rigid", "rigid")]
)
def test_the_fixed_modes_add_the_motion_that_was_applied(head_poses, mode, feedback, has_true_headers, lost_replies):
    assert_follows_head(run_loop(head_poses, mode, feedback, has_true_headers, lost_replies), head_poses)


def test_breathing_at_half_the_navigator_rate_is_not_mistaken_for_constant_headers():
    planner = Planner()
    for index, lps_from_head in enumerate(STEP[:2] * 4):
        data = MOTHER.resample_to_grid(np.linalg.solve(lps_from_head, FIRST_HEADER), SHAPE).data
        data[:12, 12:] = MOTHER.resample_to_grid(FIRST_HEADER, SHAPE).data[:12, 12:]  # a quarter stays still
        volume = planner.correct_geometry(Volume("s", index, data, FIRST_HEADER), False)
        pose = replace(build_lost_pose("s", index), head=Part(True, lps_from_head), head_motion=HeadMotion(0))
        assert planner.prescribe_head(volume, pose, 1.0).prescription.valid
