"""Framewise displacement and usable minutes in the live path."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from stub_stages import make_volume

from fetaltrack.proto import HeadMotion, Part, Refused
from fetaltrack.proto.transforms import make_affine
from fetaltrack.tracker.head.result import HeadResult
from fetaltrack.tracker.motion_monitor import MotionMonitor


def make_pose(angle_deg=0.0, x_mm=0.0):
    return make_affine(Rotation.from_euler("z", angle_deg, degrees=True).as_matrix(), np.array([x_mm, 0, 0]))


def make_head(lps_from_head, old_from_new=None, within_volume_mm=0.0):
    motion = HeadMotion(0, True, within_volume_mm, 0.0)
    return HeadResult(Part(True, lps_from_head), motion, old_from_new=old_from_new)


def summarize_heads(heads, get_fields=lambda index: {"tr_s": 6.0}):
    monitor, summaries = MotionMonitor(), []
    for index, head in enumerate(heads):
        monitor.update_summary(make_volume(index, **get_fields(index)), head)
        summaries.append(monitor.summary)
    return summaries


def test_a_step_of_one_degree_has_the_same_displacement_at_any_angle_from_the_reference():
    summaries = summarize_heads([make_head(make_pose(angle_deg)) for angle_deg in (0, 1, 179.5, 180.5)])
    assert summaries[0].framewise_displacement_mm is None
    assert [summaries[index].framewise_displacement_mm for index in (1, 3)] == pytest.approx([50 * np.pi / 180] * 2)


def test_invalid_moved_and_torn_volumes_are_not_usable():
    heads = [make_head(make_pose()), HeadResult.from_cause("not_found"), *[make_head(make_pose(x_mm=25))] * 2]
    summaries = summarize_heads([*heads, make_head(make_pose(x_mm=25), within_volume_mm=4)])
    assert [summary.framewise_displacement_mm for summary in summaries] == [None, None, 25, 0, 0]
    assert [summary.usable_minutes for summary in summaries] == [0.1, 0.1, 0.1, 0.2, 0.2]


def test_a_new_reference_is_not_motion():
    old_from_new = make_pose(5, 3)
    summaries = summarize_heads(
        [make_head(make_pose()), make_head(old_from_new, old_from_new), make_head(old_from_new)]
    )
    assert [summary.framewise_displacement_mm for summary in summaries[1:]] == pytest.approx([0, 0], abs=1e-9)


def test_without_a_tr_the_minutes_come_from_acquisition_times_or_are_unknown():
    heads = [make_head(make_pose())] * 2
    assert summarize_heads(heads, lambda index: {"acquired_s": 100 + 30.0 * index})[-1].usable_minutes == 1
    assert summarize_heads(heads, lambda index: {})[-1].usable_minutes is None


def test_poses_have_the_figures_of_their_own_series_and_a_superseded_series_is_refused(create_tracker):
    tracker = create_tracker()
    poses = [
        tracker.step(make_volume(index, series, index, tr_s=6.0)) for series, index in [("a", 0), ("a", 1), ("b", 0)]
    ]
    assert [(pose.framewise_displacement_mm, pose.usable_minutes) for pose in poses] == [
        (None, 0.1),
        (1, 0.2),
        (None, 0.1),
    ]
    with pytest.raises(Refused, match="superseded"):
        tracker.step(make_volume(2, "a"))
