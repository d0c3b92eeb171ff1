"""The Numba linear algebra agrees with NumPy's."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from fetaltrack.proto.motion import HEAD_RADIUS_MM, compute_framewise_displacement_mm
from fetaltrack.proto.transforms import make_affine
from fetaltrack.tracker.linear_algebra import compose_affines, invert_affine, solve_positive_definite


@given(st.integers(0, 10**6))
def test_affines_are_inverted_and_composed(seed):
    rng = np.random.default_rng(seed)
    first, second = (make_affine(rng.normal(0, 3, (3, 3)), rng.normal(0, 100, 3)) for _ in range(2))
    np.testing.assert_allclose(invert_affine(first), np.linalg.inv(first), rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(compose_affines(first, second), first @ second)


@given(st.integers(0, 10**6), st.integers(1, 30))
def test_positive_definite_systems_are_solved(seed, size):
    rng = np.random.default_rng(seed)
    factor, vector = rng.normal(size=(size, size + 5)), rng.normal(size=size)
    matrix = factor @ factor.T
    np.testing.assert_allclose(matrix @ solve_positive_definite(matrix, vector), vector, atol=1e-9)


@given(st.integers(0, 10**6))
def test_framewise_displacement_sums_the_rotation_vector(seed):
    first, step = Rotation.random(2, rng=np.random.default_rng(seed))
    poses = (make_affine(rotation.as_matrix(), np.zeros(3)) for rotation in (first, step * first))
    expected_mm = HEAD_RADIUS_MM * np.abs(step.as_rotvec()).sum()
    np.testing.assert_allclose(compute_framewise_displacement_mm(*poses), expected_mm)
