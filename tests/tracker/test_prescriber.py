"""The geometry of prescriptions, and the conditions under which they are held."""

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Part, Plan, Volume
from fetaltrack.proto.device import PATIENT_POSITIONS, get_device_from_lps_rotation
from fetaltrack.proto.transforms import make_affine, transform_points
from fetaltrack.tracker.body.growth import compute_growth_scales
from fetaltrack.tracker.slices.prescriber import Prescriber
from fetaltrack.tracker.slices.stack_geometry import compute_part_from_stack, count_covering_slices

OUTER_FLUID_LABEL = 4
seeds = st.integers(0, 10**6)


def draw_rigid_transform(rng, sd_deg=100.0, sd_mm=100.0):
    rotation = Rotation.from_rotvec(rng.normal(0, sd_deg, 3), degrees=True)
    return make_affine(rotation.as_matrix(), rng.normal(0, sd_mm, 3))


def make_translation(x_mm):
    return make_affine(np.eye(3), np.array([x_mm, 0, 0]))


def prescribe_series(head_poses, plan, old_from_new_by_index=None, **volume_fields):
    """Return the prescription of `plan` for each of `head_poses`, in which None stands for an invalid head."""
    prescriber = Prescriber("head")
    prescriptions = []
    for index, lps_from_head in enumerate(head_poses):
        volume = Volume("s", index, np.zeros((5, 5, 3)), np.diag([3.0, -3, 4, 1]), tr_s=2.0, **volume_fields)
        head = Part().invalidate("not_found", "head") if lps_from_head is None else Part(True, lps_from_head)
        prescriber.update_pose(volume, head, (old_from_new_by_index or {}).get(index))
        prescriptions.append(prescriber.prescribe_stack(volume, plan).prescription)
    return prescriptions


def get_stack_pose(geometry):
    return make_affine(np.c_[geometry.read, geometry.phase, geometry.slice], geometry.centre_mm)


@pytest.mark.parametrize(("orientation", "normal_axis"), [("axial", 2), ("coronal", 1), ("sagittal", 0)])
@given(seed=seeds)
def test_anatomical_planes_are_fixed_in_the_head_frame(orientation, normal_axis, seed):
    rng = np.random.default_rng(seed)
    head_poses = [draw_rigid_transform(rng)]
    for _ in range(20):
        head_poses.append(head_poses[-1] @ draw_rigid_transform(rng, 10, 3))
    prescriptions = prescribe_series(head_poses, Plan(orientation, offset_mm=np.array([1.0, 2, 3])))
    head_from_stacks = np.linalg.solve(head_poses, [get_stack_pose(prescription.lps) for prescription in prescriptions])
    first = head_from_stacks[0]
    np.testing.assert_allclose(head_from_stacks, [first] * len(head_poses), atol=1e-9)
    np.testing.assert_allclose([abs(first[normal_axis, 2]), np.linalg.det(first)], [1, 1])
    np.testing.assert_allclose(first[:3, 3], [1, 2, 3])


@pytest.mark.parametrize(
    ("order", "expected_offsets_mm"),
    [("ascending", [-6, -2, 2, 6]), ("descending", [6, 2, -2, -6]), ("interleaved", [-6, 2, -2, 6])],
)
def test_slice_centres_follow_the_order_and_gap(order, expected_offsets_mm):
    (prescription,) = prescribe_series([np.eye(4)], Plan(count=4, thickness_mm=3, gap_mm=1, order=order))
    np.testing.assert_allclose(prescription.lps.slice_centres_mm[:, 2], expected_offsets_mm)


@given(seeds)
def test_a_follow_stack_stays_fixed_to_the_fetus_across_a_new_reference(seed):
    rng = np.random.default_rng(seed)
    head, stack = draw_rigid_transform(rng), draw_rigid_transform(rng)
    motion, old_from_new = draw_rigid_transform(rng, 2, 2), draw_rigid_transform(rng, 3, 1)
    plan = Plan("follow", lps_from_stack=stack, series="s")
    head_poses = [head, motion @ head, motion @ head @ old_from_new]
    first, moved, rereferenced = prescribe_series(head_poses, plan, {2: old_from_new})
    np.testing.assert_allclose(get_stack_pose(first.lps), stack, atol=1e-9)
    np.testing.assert_allclose(get_stack_pose(moved.lps), motion @ stack, atol=1e-9)
    np.testing.assert_allclose(get_stack_pose(rereferenced.lps), motion @ stack, atol=1e-9)
    np.testing.assert_allclose(moved.lps.now_from_reference, motion, atol=1e-9)
    np.testing.assert_allclose(rereferenced.lps.now_from_reference, np.eye(4), atol=1e-9)
    assert rereferenced.displacement_mm < 1e-3


def test_follow_without_a_stack_uses_the_navigator_geometry():
    (prescription,) = prescribe_series([make_translation(9)], Plan("follow"))
    expected = make_affine(np.diag([1, -1, 1]), np.array([6, -6, 4]))
    np.testing.assert_allclose(get_stack_pose(prescription.lps), expected)


@given(seeds, st.sampled_from(PATIENT_POSITIONS))
def test_device_geometry_is_relative_to_the_isocentre(seed, patient_position):
    rng = np.random.default_rng(seed)
    head, isocentre_mm = draw_rigid_transform(rng), rng.normal(0, 500, 3)
    head_poses = [head, head @ draw_rigid_transform(rng, 5, 5)]
    first, moved = prescribe_series(
        head_poses, Plan(), patient_position=patient_position, isocentre_lps_mm=isocentre_mm
    )
    lps_from_device = make_affine(get_device_from_lps_rotation(patient_position).T, isocentre_mm)
    np.testing.assert_allclose(lps_from_device @ get_stack_pose(moved.device), get_stack_pose(moved.lps), atol=1e-9)
    moved_centres_mm = transform_points(moved.device.now_from_reference, first.device.slice_centres_mm)
    np.testing.assert_allclose(moved_centres_mm, moved.device.slice_centres_mm)
    np.testing.assert_allclose(moved.device.navigator_shift_mm, moved.device.centre_mm - first.device.centre_mm)


def test_device_fields_are_none_without_the_patient_position_or_isocentre():
    assert prescribe_series([np.eye(4)], Plan(), isocentre_lps_mm=np.zeros(3))[0].device is None
    device = prescribe_series([np.eye(4)], Plan(), patient_position="HFS")[0].device
    assert (device.centre_mm, device.now_from_reference, list(device.slice)) == (None, None, [0, 0, -1])


def test_an_invalid_pose_holds_the_last_valid_prescription():
    none, _, _, held, fresh = prescribe_series([None, make_translation(5), None, None, make_translation(8)], Plan())
    assert (none.valid, none.state, none.lps) == (False, "none", None)
    assert (held.valid, held.state, held.index, held.age_volumes, held.age_s) == (False, "held", 1, 2, 4.0)
    assert (held.lps.centre_mm[0], fresh.valid, fresh.displacement_mm) == (5, True, 3)


def test_a_step_above_the_limit_is_held_until_the_next_volume_confirms_it():
    prescriptions = prescribe_series([make_translation(x_mm) for x_mm in (0, 34, 120, 121)], Plan())
    assert [prescription.state for prescription in prescriptions] == ["fresh", "fresh", "held", "fresh"]
    assert [prescription.lps.centre_mm[0] for prescription in prescriptions] == [0, 34, 34, 121]
    assert (prescriptions[2].cause, prescriptions[2].displacement_mm) == ("step_too_large", 86)


@pytest.mark.parametrize(
    ("drawn_on_index", "expected_centres_mm"),
    [(0, [None] * 4), (1, [None, 100, 130, 135]), (2, [None, None, 100, 105]), (9, [None] * 4)],
)
def test_a_drawn_stack_is_anchored_to_the_pose_in_its_volume(drawn_on_index, expected_centres_mm):
    plan = Plan("follow", lps_from_stack=make_translation(100), series="s", drawn_on_index=drawn_on_index)
    prescriptions = prescribe_series([None, *map(make_translation, (0, 30, 35))], plan)
    assert [item.lps and item.lps.centre_mm[0] for item in prescriptions] == expected_centres_mm
    assert all(item.valid or item.cause == "stack_missed" for item in prescriptions[1:])


def test_an_anchor_outlasts_the_limit_on_stored_poses(monkeypatch):
    monkeypatch.setattr("fetaltrack.tracker.slices.prescriber._MAX_STORED_POSES", 4)
    plan = Plan("follow", lps_from_stack=make_translation(100), series="s", drawn_on_index=2)
    assert prescribe_series(list(map(make_translation, range(12))), plan)[-1].lps.centre_mm[0] == 109


@pytest.mark.parametrize("patient_position", PATIENT_POSITIONS)
def test_a_table_move_is_part_of_the_motion_in_device_coordinates(patient_position):
    prescriber, devices = Prescriber("head"), []
    for index, table_mm in enumerate([0.0, 40.0]):
        device_fields = {"patient_position": patient_position, "isocentre_lps_mm": np.array([0, 0, table_mm])}
        volume = Volume("s", index, np.zeros((5, 5, 3)), np.eye(4), **device_fields)
        prescriber.update_pose(volume, Part(True, make_translation(index)), None)
        devices.append(prescriber.prescribe_stack(volume, Plan()).prescription.device)
    first, moved = devices
    assert abs(moved.navigator_shift_mm[2]) == 40
    np.testing.assert_allclose(moved.navigator_shift_mm, moved.centre_mm - first.centre_mm)
    np.testing.assert_allclose(transform_points(moved.now_from_reference, first.centre_mm), moved.centre_mm)


def test_slices_are_interleaved_by_any_step():
    assert (Plan(count=6, thickness_mm=1, interleave=4).slice_offsets_mm + 2.5).tolist() == [0, 4, 1, 5, 2, 3]


def test_a_tilt_rotates_the_stack_about_its_centre():
    plan = Plan("transverse", tilt_deg=np.array([30.0, 0, 0]), offset_mm=np.array([0.0, 5, 0]))
    lps = prescribe_series([np.eye(4)], plan)[0].lps
    np.testing.assert_allclose([lps.slice, lps.centre_mm], [[0, -0.5, 0.75**0.5], [0, 5, 0]])


@pytest.mark.parametrize(("phase_direction", "axis"), [("RL", 0), ("AP", 1), ("HF", 2)])
@settings(max_examples=20)
@given(seed=seeds)
def test_the_phase_direction_stays_near_the_scanner_axis_while_the_fetus_rotates(phase_direction, axis, seed):
    rng = np.random.default_rng(seed)
    head_poses = [draw_rigid_transform(rng)]
    for _ in range(8):
        head_poses.append(head_poses[-1] @ draw_rigid_transform(rng, 12, 1))
    prescriptions = prescribe_series(head_poses, Plan(phase_direction=phase_direction))
    for lps_from_head, lps in zip(head_poses, (item.lps for item in prescriptions), strict=True):
        np.testing.assert_allclose([lps.slice, np.cross(lps.read, lps.phase)], [lps_from_head[:3, 2]] * 2, atol=1e-9)
        if abs(lps.slice[axis]) < np.cos(np.radians(20)):
            assert np.degrees(np.arctan(abs(lps.read[axis] / lps.phase[axis]))) <= 30


def test_the_phase_direction_is_fixed_to_the_head_during_a_small_rotation():
    rotation = make_affine(Rotation.from_euler("z", 10, degrees=True).as_matrix(), np.zeros(3))
    first, second = prescribe_series([np.eye(4), rotation], Plan(phase_direction="RL"))
    np.testing.assert_allclose([first.lps.phase, second.lps.phase], [[1, 0, 0], rotation[:3, 0]], atol=1e-9)


def test_a_centred_navigator_moves_onto_the_brain():
    (prescription,) = prescribe_series([make_translation(40)], Plan(centre_navigator=True))
    np.testing.assert_allclose(prescription.lps.navigator_shift_mm, [34, 6, -4])  # the centre was at 6, -6, 4


def test_covering_stacks_contain_real_brains(public_data):
    for path in sorted((public_data / "fetal-brains").glob("week_*.nii.gz"))[::7]:
        atlas = nibabel.load(path)
        labels = np.asarray(atlas.dataobj)[::3, ::3, ::3]
        points_mm = transform_points(atlas.affine, 3 * np.argwhere((labels > 0) & (labels != OUTER_FLUID_LABEL)))
        radii_mm = np.abs(points_mm - points_mm.mean(0)).max(0)
        head_scale = compute_growth_scales(int(path.name.split("_")[1])).head
        for orientation, radius_mm in zip(["sagittal", "coronal", "axial"], radii_mm, strict=True):
            plan = Plan(orientation)
            count = count_covering_slices(plan, compute_part_from_stack(plan), head_scale)
            assert radius_mm < count * plan.thickness_mm / 2 < radius_mm + 15
