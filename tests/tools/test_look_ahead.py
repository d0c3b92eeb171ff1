"""Offline revision of limb keypoints from later volumes."""

from dataclasses import replace

import numpy as np
import pytest

from fetaltrack.proto import KEYPOINTS
from fetaltrack.proto.pose import get_keypoint_array
from fetaltrack.tools.analysis.look_ahead import LOOK_AHEAD_VOLUME_COUNT, revise_from_later_volumes
from fetaltrack.tracker import Tracker
from fetaltrack.tracker.poses import build_lost_pose

ERROR_MM = np.array([30.0, -20, 10])


@pytest.fixture(scope="module")
def tracked(loaded_tracker, body, sample):
    """The correct result for the sample volume, as a later volume of its series."""
    result = Tracker(loaded_tracker.networks, loaded_tracker.manifest, body).track_volume(sample[0])
    assert result.pose.confidence["knee_l"] > 0.8
    return replace_pose(result, starts_series=False)


def replace_pose(result, **fields):
    return replace(result, pose=replace(result.pose, **fields))


def misplace_keypoint(result, name, confidence=0.6):
    pose = result.pose
    keypoints = pose.keypoints | {name: pose.keypoints[name] + ERROR_MM}
    return replace_pose(result, keypoints=keypoints, confidence=pose.confidence | {name: confidence})


def revise_poses(results, body):
    return [result.pose for result, _ in revise_from_later_volumes(((result, None) for result in results), body)]


@pytest.mark.parametrize("confidence", [0.1, 0.6])
def test_a_joint_that_is_found_late_is_corrected_in_earlier_poses_and_in_their_bodies(tracked, body, confidence):
    wrong = misplace_keypoint(tracked, "knee_l", confidence)
    wrong = replace_pose(wrong, smpl=replace(wrong.pose.smpl, body_pose=0 * wrong.pose.smpl.body_pose))
    for pose in revise_poses([wrong, wrong, tracked], body):
        np.testing.assert_allclose(pose.keypoints["knee_l"], tracked.pose.keypoints["knee_l"], atol=0.01)
        assert pose.confidence == tracked.pose.confidence
        knee_index = KEYPOINTS.index("knee_l")
        model_knee_mm = 1000 * body.keypoint_regressor[knee_index] @ body.vertices(pose.smpl)
        assert np.linalg.norm(model_knee_mm - pose.keypoints["knee_l"]) < 5


def test_a_joint_that_moved_keeps_its_earlier_position(tracked, body):
    image = tracked.normalized_image
    moved = misplace_keypoint(
        replace(tracked, normalized_image=replace(image, data=np.roll(image.data, 6, 0))), "knee_l"
    )
    assert revise_poses([moved, tracked], body)[0] is moved.pose


def test_the_trunk_and_a_less_confident_later_joint_revise_nothing(tracked, body):
    later = misplace_keypoint(misplace_keypoint(tracked, "hip_l", confidence=1.0), "knee_l")
    assert revise_poses([tracked, later], body)[0] is tracked.pose


def test_revision_crosses_neither_a_series_start_nor_a_lost_pose(tracked, body):
    wrong, lost = misplace_keypoint(tracked, "knee_l"), replace(tracked, pose=build_lost_pose("a", 1))
    assert revise_poses([wrong, replace_pose(tracked, starts_series=True)], body)[0] is wrong.pose
    assert revise_poses([wrong, lost, tracked], body)[:2] == [wrong.pose, lost.pose]


def test_only_a_bounded_number_of_volumes_is_held_back(tracked, body):
    poses = revise_poses([*(LOOK_AHEAD_VOLUME_COUNT + 2) * [misplace_keypoint(tracked, "knee_l")], tracked], body)
    errors_mm = [np.abs(get_keypoint_array(pose) - get_keypoint_array(tracked.pose)).max() for pose in poses]
    assert [error_mm > 20 for error_mm in errors_mm] == 2 * [True] + (LOOK_AHEAD_VOLUME_COUNT + 1) * [False]
