"""The correction of head poses for a B0 distortion that is fixed in the scanner."""

import numpy as np
import pytest
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from fetaltrack.proto.transforms import compute_lps_from_head, compute_pose_distance, make_affine, transform_points
from fetaltrack.tracker.image.bias_field import correct_bias_field
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.image.saturation_bands import BandCorrectedImage
from fetaltrack.tracker.registration.distortion import DistortionEstimate
from fetaltrack.tracker.registration.filtering import filter_image
from fetaltrack.tracker.registration.reference import Reference
from fetaltrack.tracker.registration.search import PoseSearch

HEAD_SCALE = 0.93
SHAPE = 48, 48, 48


def measure_final_errors(sample, phase_axis, gradient):
    """Rotate a head by 80 degrees through a linear field. Return its last error in degrees, raw and corrected."""
    volume, truth = sample
    source = correct_bias_field(Image(volume.data, volume.lps_from_voxel))
    first_pose, rng = compute_lps_from_head(truth), np.random.default_rng(0)
    lps_from_voxel = make_affine(3 * np.eye(3), first_pose[:3, 3] - 1.5 * np.array(SHAPE))
    true_mm = transform_points(lps_from_voxel, np.moveaxis(np.indices(SHAPE), 0, -1))
    true_mm[..., phase_axis] -= (true_mm - first_pose[:3, 3]) @ gradient

    def acquire_image(pose):
        voxels = transform_points(np.linalg.solve(source.lps_from_voxel, first_pose @ np.linalg.inv(pose)), true_mm)
        data = map_coordinates(source.data, np.moveaxis(voxels, -1, 0), order=1) + rng.normal(0, 0.03, SHAPE)
        return BandCorrectedImage(Image(data.astype(np.float32), lps_from_voxel), [])

    reference = Reference(acquire_image(first_pose), first_pose, HEAD_SCALE)
    distortion = DistortionEstimate(reference, lps_from_voxel)
    for angle_deg in range(16, 81, 16):
        rotation = Rotation.from_euler("x", angle_deg, degrees=True).as_matrix()
        pose = make_affine(rotation @ first_pose[:3, :3], first_pose[:3, 3])
        search = PoseSearch(reference, filter_image(acquire_image(pose), pose[:3, 3], HEAD_SCALE), pose)
        estimates = search.result.lps_from_head, distortion.correct_pose(search.result.lps_from_head, lps_from_voxel)
        distortion.add_registration(search, lps_from_voxel)
    return [compute_pose_distance(estimate, pose)[1] for estimate in estimates]


def test_correction_lowers_the_error_in_random_fields_along_either_axis(sample):
    gradients = np.random.default_rng(1).normal(0, 0.04, (12, 3))
    errors_deg = [measure_final_errors(sample, index % 2, gradient) for index, gradient in enumerate(gradients)]
    raw_deg, corrected_deg = np.linalg.norm(errors_deg, axis=0)
    assert corrected_deg < 0.75 * raw_deg


@pytest.mark.parametrize(
    ("phase_axis", "gradient"),
    [(0, [0, 0, 0]), (0, [0, 0.08, 0]), (1, [0.08, 0, 0])],
    ids=["no field", "ambiguous shear along i", "ambiguous shear along j"],
)
def test_correction_adds_little_error_without_evidence(sample, phase_axis, gradient):
    raw_deg, corrected_deg = measure_final_errors(sample, phase_axis, gradient)
    assert corrected_deg < raw_deg + 0.5


def test_the_registration_of_a_new_reference_image_to_the_old_one_is_no_evidence(sample):
    volume, truth = sample
    image = correct_bias_field(Image(volume.data, volume.lps_from_voxel))
    pose, shift = compute_lps_from_head(truth), make_affine(np.eye(3), np.array([20.0, 0, 0]))
    moved = BandCorrectedImage(Image(np.roll(image.data, 1, axis=0), shift @ image.lps_from_voxel), [])
    old_reference = Reference(BandCorrectedImage(image, []), pose, HEAD_SCALE)
    search = PoseSearch(old_reference, filter_image(moved, (shift @ pose)[:3, 3], HEAD_SCALE), shift @ pose)
    distortion = DistortionEstimate(Reference(moved, search.result.lps_from_head, HEAD_SCALE), volume.lps_from_voxel)
    distortion.add_registration(search, volume.lps_from_voxel)
    np.testing.assert_array_equal(distortion.correct_pose(pose, volume.lps_from_voxel), pose)
