"""Coordinate transforms and distances between poses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from fetaltrack.proto.keypoints import EYES, TRUNK
from fetaltrack.proto.transforms import (
    compute_displacement_mm,
    compute_lps_from_head,
    compute_lps_from_trunk,
    compute_rotation_angle_deg,
    make_affine,
    normalize_vectors,
    transform_points,
)

SEEDS = st.integers(0, 10**6)


def make_upright_keypoints():
    """Return (16, 3) keypoints whose head frame and trunk frame are both the identity."""
    keypoints_mm = np.zeros((16, 3))
    keypoints_mm[EYES] = [[16, -40 * np.cos(np.pi / 6), -20], [-16, -40 * np.cos(np.pi / 6), -20]]
    keypoints_mm[TRUNK] = [[22, 0, -60], [-22, 0, -60], [37, 0, 60], [-37, 0, 60]]
    return keypoints_mm


def make_random_pose(rng):
    return make_affine(Rotation.random(rng=rng).as_matrix(), rng.normal(0, 200, 3))


@given(SEEDS)
def test_head_and_trunk_frames_have_the_fetal_anatomical_axes(seed):
    lps_from_fetus = make_random_pose(np.random.default_rng(seed))
    keypoints_mm = transform_points(lps_from_fetus, make_upright_keypoints())
    np.testing.assert_allclose(compute_lps_from_head(keypoints_mm), lps_from_fetus, atol=1e-9)
    np.testing.assert_allclose(compute_lps_from_trunk(keypoints_mm), lps_from_fetus, atol=1e-9)


@given(SEEDS)
def test_rotation_angle_matches_scipy(seed):
    first, second = Rotation.random(2, rng=seed)
    expected_deg = np.degrees((first.inv() * second).magnitude())
    assert np.isclose(compute_rotation_angle_deg(first.as_matrix(), second.as_matrix()), expected_deg)


def test_displacement_is_translation_plus_arc_length():
    pose = make_affine(Rotation.from_rotvec([0, 0, 0.5]).as_matrix(), np.array([3.0, 4, 0]))
    assert compute_displacement_mm(np.eye(4), pose, 40) == pytest.approx(25)


@given(SEEDS)
def test_displacement_bounds_the_motion_of_points_at_the_radius(seed):
    rng = np.random.default_rng(seed)
    first, second = make_random_pose(rng), make_random_pose(rng)
    points_mm = 40 * normalize_vectors(rng.normal(size=(100, 3)))
    motion_mm = np.linalg.norm(transform_points(first, points_mm) - transform_points(second, points_mm), axis=1)
    assert motion_mm.max() <= compute_displacement_mm(first, second, 40)
