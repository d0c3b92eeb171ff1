"""Pose tables and movement statistics."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from fetaltrack.proto import KEYPOINTS, Pose, Refused
from fetaltrack.proto.keypoints import ANKLE_L, KNEE_L, WRIST_R
from fetaltrack.tools.analysis.movement.kinematics import find_true_runs
from fetaltrack.tools.api import load, movement
from fetaltrack.tools.skeletons.pose_table import build_pose_tables


def build_table(frames_mm, confidence=1.0, tr_s=2.0):
    """Return the pose table of the tracked keypoints `frames_mm`, (frames, 16, 3)."""
    confidences = np.broadcast_to(confidence, np.shape(frames_mm)[:2])
    poses = []
    for index, (keypoints_mm, frame_confidence) in enumerate(zip(frames_mm, confidences, strict=True)):
        keypoints_by_name = dict(zip(KEYPOINTS, keypoints_mm, strict=True))
        confidence_by_name = dict(zip(KEYPOINTS, frame_confidence, strict=True))
        poses.append(Pose("a", index, "tracking", keypoints_by_name, confidence_by_name, time_s=index * tr_s))
    (table,) = build_pose_tables(poses)
    return table


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def static_frames_mm(sample):
    """Return 20 identical frames of keypoints."""
    _, keypoints_mm = sample
    return np.tile(keypoints_mm.astype(float), (20, 1, 1))


def test_the_published_table_is_reproduced(public_data, run_in_process, tmp_path):
    motion_directory = public_data / "fetal-motion"
    published_rows = read_rows(motion_directory / "published_movement.csv")
    for published in published_rows:
        actual = movement(load(motion_directory / published["file"], tr_s=float(published["frame_interval_s"])))
        names = list(published)[1:]
        expected_values = [float(published[name]) for name in names]
        np.testing.assert_allclose([actual[name] for name in names], expected_values, rtol=1e-4)

    run_in_process("movement", motion_directory, "--out", tmp_path / "cohort.csv")
    cohort_rows = read_rows(tmp_path / "cohort.csv")
    assert [row["file"] for row in cohort_rows] == [row["file"] for row in published_rows]
    assert cohort_rows[0]["ga_weeks"] == "27.14"
    assert (tmp_path / "cohort.png").read_bytes().startswith(b"\x89PNG")


def test_a_low_confidence_keypoint_never_counts_as_movement(static_frames_mm):
    confidence = np.ones((20, 16))
    static_frames_mm[5:10, ANKLE_L] += 8
    confidence[5:10, ANKLE_L] = 0.3
    confidence[:, WRIST_R] = 0.1
    row = movement(build_table(static_frames_mm, confidence))
    assert (row["mean_velocity_ankle_L"], row["bouts_leg_L"], row["seen_share_ankle_L"]) == (0, 0, 0.75)
    for name in "mean_velocity_wrist_R", "movement_time_absolute_wrist_R", "avg_angle_elbow_R":
        assert np.isnan(row[name])


def test_a_rigid_rotation_is_one_bout_with_no_motion_relative_to_the_trunk(static_frames_mm):
    angles_deg = np.clip(np.arange(20) - 4, 0, 3) * 40
    rotations = [Rotation.from_rotvec([angle_deg, 0, 0], degrees=True) for angle_deg in angles_deg]
    row = movement(build_table(np.array([rotation.apply(static_frames_mm[0] + 100) for rotation in rotations])))
    assert (row["bouts_leg_R"], row["mean_bout_s_leg_R"], row["movement_time_absolute_ankle_R"]) == (1, 6, 6)
    assert row["mean_velocity_ankle_R"] > 3
    assert row["mean_velocity_on_trunk_ankle_R"] < 1e-9


def test_the_noise_floor_equals_the_velocity_of_a_static_fetus(sample):
    _, keypoints_mm = sample
    row = movement(build_table(np.random.default_rng(0).normal(keypoints_mm, 0.7, (2000, 16, 3))))
    for name in "wrist_L", "knee_R", "bladder":
        assert row[f"noise_floor_{name}"] == pytest.approx(row[f"mean_velocity_{name}"], rel=0.07)


@pytest.mark.parametrize(("later_confidence", "expected_bout_count"), [(0.6, 0), (0.9, 1)])
def test_a_jump_counts_only_if_a_later_volume_confirms_it(static_frames_mm, later_confidence, expected_bout_count):
    static_frames_mm[10:, [KNEE_L, ANKLE_L]] += [7, 7, 7]
    confidence = np.ones((20, 16))
    confidence[10:, [KNEE_L, ANKLE_L]] = 0.6
    confidence[15, [KNEE_L, ANKLE_L]] = later_confidence
    assert movement(build_table(static_frames_mm, confidence))["bouts_leg_L"] == expected_bout_count


def test_an_unusable_series_is_rejected_and_the_others_are_processed(static_frames_mm, run_in_process, tmp_path):
    joint_coord = (static_frames_mm[:, :15] / 3 + 99).transpose(0, 2, 1)
    for name in "=a", "b":
        scipy.io.savemat(tmp_path / f"{name}.mat", {"joint_coord": joint_coord})
    with pytest.raises(Refused, match="pass --tr"):
        movement(load(tmp_path / "b.mat"))

    (tmp_path / "b.mat").write_text("damaged")
    result = run_in_process("movement", tmp_path, "--tr", 2, "--out", tmp_path / "out.csv", status=1)
    assert "b.mat cannot be read" in result.stderr
    # The apostrophe prevents a spreadsheet from evaluating the name as a formula.
    assert [row["file"] for row in read_rows(tmp_path / "out.csv")] == ["'=a.mat"]


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=6).filter(any), min_size=1, max_size=3))
def test_every_input_volume_has_one_row(sample, readable_flags_by_series):
    _, keypoints_mm = sample
    template_pose = build_table(keypoints_mm[None]).poses[0]
    poses, unreadable_indices = [], {}
    for series_index, readable_flags in enumerate(readable_flags_by_series):
        for index, is_readable in enumerate(readable_flags):
            if is_readable:
                time_s = 2.0 * (index - readable_flags.index(True))
                poses.append(replace(template_pose, series=str(series_index), index=index, tr_s=2.0, time_s=time_s))
            else:
                unreadable_indices.setdefault(len(poses), []).append(index)
    tables = build_pose_tables(poses, unreadable_indices)
    assert [(table.status != "unreadable").tolist() for table in tables] == readable_flags_by_series
    assert all(table.time_s.tolist() == list(range(0, 2 * len(table), 2)) for table in tables)


def test_find_true_runs_returns_inclusive_ranges():
    assert find_true_runs([True, False, True, True, False, True]) == [(0, 0), (2, 3), (5, 5)]
