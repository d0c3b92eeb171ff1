"""The geometry of a plan's stack in the anatomy's frame, in patient coordinates (LPS) and in device coordinates."""

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto import Geometry, Plan, Volume
from ...proto.control import MAX_SLICES
from ...proto.device import get_device_from_lps_rotation
from ...proto.transforms import build_orthonormal_basis, make_affine, transform_points

# Read, phase and slice directions in the anatomy's own LPS frame, following the DICOM display convention.
_PLANE_DIRECTIONS = {
    "axial": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "coronal": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
    "sagittal": ((0, 1, 0), (0, 0, -1), (-1, 0, 0)),
}
_PLANE_DIRECTIONS["transverse"] = _PLANE_DIRECTIONS["axial"]
# Semi-axes, along the head's left, posterior and superior axes, of an ellipsoid that contains the brain at 30 weeks.
_BRAIN_RADII_MM = np.array([40.0, 50.0, 46.0])
# The index of the LPS axis of each phase direction, and of the axis that replaces it if it is near the slice normal.
_PHASE_AXES = {"AP": (1, 0), "RL": (0, 1), "HF": (2, 1)}
# An axis that is nearer than this to the slice normal has no stable projection onto the slice.
_MIN_NORMAL_TO_PHASE_AXIS_DEG = 20.0
# The in-plane angle from the requested axis above which the phase direction of a stack is chosen again.
_MAX_PHASE_ERROR_DEG = 30.0


def compute_part_from_stack(plan: Plan, part_from_drawn_stack: np.ndarray | None = None) -> np.ndarray:
    """Return the pose (4, 4) of the stack of `plan` in the anatomy's coordinate frame, with its tilt and offset.

    `part_from_drawn_stack` (4, 4) is the pose before both for the orientation "follow", and otherwise None.
    """
    part_from_stack = part_from_drawn_stack
    if part_from_stack is None:
        part_from_stack = make_affine(np.transpose(_PLANE_DIRECTIONS[plan.orientation]), np.zeros(3))
    axes, centre_mm = part_from_stack[:3, :3], part_from_stack[:3, 3]
    if plan.tilt_deg is not None:
        axes = Rotation.from_rotvec(np.radians(plan.tilt_deg)).as_matrix() @ axes
    return make_affine(axes, centre_mm if plan.offset_mm is None else centre_mm + plan.offset_mm)


def count_covering_slices(plan: Plan, head_from_stack: np.ndarray, head_scale: float) -> int:
    """Return the number of slices of `plan`, at the pose `head_from_stack` (4, 4), that cover the brain.

    `head_scale` is the head's linear size relative to that at 30 weeks.
    """
    normal, centre_mm = head_from_stack[:3, 2], head_from_stack[:3, 3]
    half_extent_mm = head_scale * np.linalg.norm(_BRAIN_RADII_MM * normal) + abs(centre_mm @ normal) + plan.margin_mm
    return int(np.clip(np.ceil((2 * half_extent_mm + plan.gap_mm) / (plan.thickness_mm + plan.gap_mm)), 1, MAX_SLICES))


def compute_phase_rotation_rad(plan: Plan, lps_from_stack: np.ndarray, current_rad: float | None) -> float:
    """Return the rotation about the normal of `lps_from_stack` (4, 4) that gives the plan's `phase_direction`.

    The stack's rotation so far, `current_rad`, is kept while it is near that direction, so that the slices of a stack
    share their in-plane axes unless the fetus rotates far.
    """
    read, phase, normal = lps_from_stack[:3, :3].T
    axis, fallback_axis = _PHASE_AXES[plan.phase_direction]
    if abs(normal[axis]) > np.cos(np.radians(_MIN_NORMAL_TO_PHASE_AXIS_DEG)):
        axis = fallback_axis
    ideal_rad = float(np.arctan2(-read[axis], phase[axis]))
    if current_rad is not None and abs(np.cos(ideal_rad - current_rad)) >= np.cos(np.radians(_MAX_PHASE_ERROR_DEG)):
        return current_rad
    return ideal_rad


def compute_stack_from_slices(plan: Plan) -> list[np.ndarray]:
    """Return the pose (4, 4) of each slice of `plan` relative to the stack centre, in acquisition order."""
    return [make_affine(np.eye(3), np.array([0, 0, offset_mm])) for offset_mm in plan.slice_offsets_mm]


def compute_lps_from_navigator(volume: Volume) -> np.ndarray:
    """Return the pose (4, 4) of the field of view of `volume`: its orthonormalized voxel axes, at its centre."""
    voxel_axes = volume.lps_from_voxel[:3, :3]
    axes = build_orthonormal_basis(voxel_axes[:, 2], voxel_axes[:, 0])
    axes[:, 1] *= np.sign(np.linalg.det(voxel_axes))  # preserve the handedness of the voxel axes
    return make_affine(axes, volume.centre_mm)


def build_lps_geometry(
    plan: Plan, lps_from_stack: np.ndarray, now_from_reference: np.ndarray, navigator_shift_mm: np.ndarray
) -> Geometry:
    """Return the directions and slice centres, in LPS, of the stack of `plan` at the pose `lps_from_stack` (4, 4).

    `now_from_reference` (4, 4) and `navigator_shift_mm` (3,) are the anatomy's motion since the reference volume.
    """
    read, phase, normal, centre_mm = lps_from_stack[:3].T
    slice_centres_mm = centre_mm + np.outer(plan.slice_offsets_mm, normal)
    return Geometry(read, phase, normal, navigator_shift_mm, centre_mm, slice_centres_mm, now_from_reference)


def convert_to_device_geometry(
    lps: Geometry, volume: Volume, reference_isocentre_mm: np.ndarray | None
) -> Geometry | None:
    """Convert the geometry `lps` to the device coordinate system of `volume`.

    `reference_isocentre_mm` (3,) is the LPS isocentre of the reference volume. If it differs from that of `volume`, the
    table has moved, which is part of the motion in device coordinates. Return None if `volume` has no patient position,
    and only the directions and the navigator shift if it has no isocentre.
    """
    patient_position, isocentre_mm = volume.patient_position, volume.isocentre_lps_mm
    if patient_position is None:
        return None
    rotation = get_device_from_lps_rotation(patient_position)
    read, phase, normal, shift_mm = np.array([lps.read, lps.phase, lps.slice, lps.navigator_shift_mm]) @ rotation.T
    if isocentre_mm is None or lps.centre_mm is None or lps.slice_centres_mm is None:
        return Geometry(read, phase, normal, shift_mm, None, None, None)
    if reference_isocentre_mm is None:
        reference_isocentre_mm = isocentre_mm
    device_from_lps = make_affine(rotation, -rotation @ isocentre_mm)
    lps_from_reference_device = make_affine(rotation.T, reference_isocentre_mm)
    return Geometry(
        read,
        phase,
        normal,
        navigator_shift_mm=shift_mm + rotation @ (reference_isocentre_mm - isocentre_mm),
        centre_mm=transform_points(device_from_lps, lps.centre_mm),
        slice_centres_mm=transform_points(device_from_lps, lps.slice_centres_mm),
        now_from_reference=device_from_lps @ lps.now_from_reference @ lps_from_reference_device,
    )


def convert_to_device_position(position_mm: np.ndarray, volume: Volume) -> np.ndarray | None:
    """Return the LPS `position_mm` (3,) in the device coordinates of `volume`, or None if they are unknown."""
    if volume.patient_position is None or volume.isocentre_lps_mm is None:
        return None
    return get_device_from_lps_rotation(volume.patient_position) @ (position_mm - volume.isocentre_lps_mm)
