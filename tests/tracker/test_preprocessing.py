"""Bias-field correction, resampling to the network grid, and the interpolation kernels."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates, zoom
from scipy.spatial.transform import Rotation

from fetaltrack.proto.pose import get_keypoint_array
from fetaltrack.proto.transforms import make_affine, transform_points
from fetaltrack.tracker.image.bias_field import correct_bias_field
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.image.network_grid import resample_network_input
from fetaltrack.tracker.image.sampling import resample_array, upsample_linear

seeds = st.integers(0, 10**6)


def make_oblique_image(rng, voxel_mm=(3, 2.5, 4.5)):
    lps_from_voxel = make_affine(Rotation.random(rng=rng).as_matrix() * voxel_mm, rng.normal(0, 100, 3))
    return Image(rng.uniform(1, 100, (21, 30, 14)).astype(np.float32), lps_from_voxel)


def preprocess_image(image):
    return resample_network_input(correct_bias_field(image))


@given(seeds, st.permutations(range(3)), st.tuples(*[st.booleans()] * 3))
def test_network_input_is_invariant_to_axis_order_flips_and_intensity_scale(seed, axis_order, is_flipped):
    image = make_oblique_image(np.random.default_rng(seed))
    data = np.flip(image.data, np.flatnonzero(is_flipped)).transpose(axis_order)
    flip = make_affine(np.diag(np.where(is_flipped, -1, 1)), is_flipped * (np.array(image.data.shape) - 1))

    actual = preprocess_image(Image(1000 * data, (image.lps_from_voxel @ flip)[:, [*axis_order, 3]]))

    expected = preprocess_image(image)
    np.testing.assert_allclose(actual.lps_from_voxel, expected.lps_from_voxel, atol=1e-9)
    np.testing.assert_allclose(actual.data, expected.data, atol=1e-4)
    assert np.isclose(np.linalg.det(actual.lps_from_voxel), 3**3)  # right-handed, with 3 mm voxels


@given(seeds, st.sampled_from([0.7, 1.5, 2, 3, 6]))
def test_preprocessing_preserves_position_of_gaussian_blob(seed, voxel_mm):
    lps_from_voxel = make_oblique_image(np.random.default_rng(seed), voxel_mm).lps_from_voxel
    centre_offsets_mm = np.array([33, 36, 35])
    axis_offsets_mm = voxel_mm * np.arange(round(70 / voxel_mm))
    profiles = [np.exp(-np.square(axis_offsets_mm - offset_mm) / 50) for offset_mm in centre_offsets_mm]
    blob = np.einsum("i,j,k->ijk", *profiles)

    result = preprocess_image(Image(blob + 1, lps_from_voxel))

    weights = np.maximum(result.data - 1, 0)
    centroid = np.average(np.indices(result.data.shape).reshape(3, -1), axis=1, weights=weights.ravel())
    expected_mm = transform_points(lps_from_voxel, centre_offsets_mm / voxel_mm)
    assert np.linalg.norm(transform_points(result.lps_from_voxel, centroid) - expected_mm) < 0.4


@given(seeds)
def test_interpolation_kernels_match_scipy(seed):
    rng = np.random.default_rng(seed)
    data = make_oblique_image(rng).data
    voxel_from_output = make_affine(Rotation.random(rng=rng).as_matrix(), np.array([10, 15, 7]))
    coordinates = transform_points(voxel_from_output, np.moveaxis(np.indices((4, 3, 4)), 0, -1))

    expected_resampled = map_coordinates(data, np.moveaxis(coordinates, -1, 0), order=1)
    np.testing.assert_allclose(resample_array(data, voxel_from_output, (4, 3, 4)), expected_resampled, rtol=1e-3)
    expected_upsampled = zoom(data, (2, 3, 2), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(upsample_linear(data, (42, 90, 28)), expected_upsampled, rtol=1e-4)


def test_preprocessing_on_a_second_core_changes_no_pose(tracker, frames, monkeypatch):
    def track_series(core_count):
        monkeypatch.setattr("fetaltrack.tracker.frame.process_cpu_count", lambda: core_count)
        tracker.reset()
        return [get_keypoint_array(tracker.step(volume)) for volume, _ in frames[:3]]

    np.testing.assert_array_equal(track_series(2), track_series(1))
