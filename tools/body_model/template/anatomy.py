"""The anatomy of the template fetus at 30 weeks: joints, soft-tissue primitives and degrees of freedom.

Positions are in millimetres in SMPL's T-pose and SMPL's axes (+x left, +y superior, +z anterior). The origin is the
midpoint of the hips.
"""

from typing import NamedTuple

import numpy as np

from ....proto import KEYPOINTS
from ...skeletons.proportions import EYE_MIDPOINT_MM, INTEROCULAR_DISTANCE_MM

Vector3 = tuple[float, float, float]

JOINTS = (
    "pelvis", "hip_l", "hip_r", "spine1", "knee_l", "knee_r", "spine2", "ankle_l", "ankle_r", "spine3",
    "foot_l", "foot_r", "neck", "collar_l", "collar_r", "head", "shoulder_l", "shoulder_r",
    "elbow_l", "elbow_r", "wrist_l", "wrist_r", "hand_l", "hand_r",
)  # fmt: skip
"""The names of the 24 joints, in SMPL's order."""
PARENTS = (-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 20, 21)
"""The index of each joint's parent in the kinematic tree."""

SCALE_PARAMETERS = (
    "head", "head_width", "girth", "trunk", "shoulders", "hips", "thigh", "shank", "upper_arm", "forearm", "bladder",
)  # fmt: skip
"""The dimensionless factors that scale the template. All equal 1 for the average fetus at 30 weeks."""


class Bone(NamedTuple):
    """A rigid segment of the template, which starts at its joint."""

    joint_mm: Vector3
    """The position of the joint."""
    scale_parameters: tuple[str, str, str]
    """The entries of `SCALE_PARAMETERS` that scale the bone along x, y and z."""


# Paired bones are given for the left side.
_BONES = {
    "pelvis": Bone((0, 10, -4), ("hips", "trunk", "girth")),
    "spine1": Bone((0, 35, -10), ("girth", "trunk", "girth")),
    "spine2": Bone((0, 62, -12), ("girth", "trunk", "girth")),
    "spine3": Bone((0, 90, -10), ("shoulders", "trunk", "girth")),
    "neck": Bone((0, 130, -8), ("girth", "head", "girth")),
    "head": Bone((0, 150, -6), ("head_width", "head", "head")),
    "hip": Bone((22, 0, 0), ("girth", "thigh", "girth")),
    "knee": Bone((22, -71, 0), ("girth", "shank", "girth")),
    "ankle": Bone((22, -138, 0), ("girth", "girth", "shank")),
    "foot": Bone((22, -148, 30), ("girth", "girth", "shank")),
    "collar": Bone((10, 118, -2), ("shoulders", "trunk", "girth")),
    "shoulder": Bone((37, 121, 0), ("upper_arm", "girth", "girth")),
    "elbow": Bone((97, 121, 0), ("forearm", "girth", "girth")),
    "wrist": Bone((152, 121, 0), ("forearm", "girth", "girth")),
    "hand": Bone((172, 121, 0), ("forearm", "girth", "girth")),
}


class SweptEllipsoid(NamedTuple):
    """A soft-tissue primitive: an axis-aligned ellipsoid that is swept from `start_mm` to `end_mm`."""

    bone: str
    """The name of the joint that it is attached to, without a side suffix."""
    start_mm: Vector3
    radii_mm: Vector3
    """The semi-axes at `start_mm`."""
    end_mm: Vector3 | None = None
    """None for a plain ellipsoid."""
    taper: float = 1.0
    """The ratio of the semi-axes at `end_mm` to those at `start_mm`."""


_BRAIN_CENTRE_MM = np.array([0.0, 190.0, 0.0])
_BLADDER_CENTRE_MM = np.array([0.0, 15.0, 4.0])

AXIAL_PRIMITIVES = (
    SweptEllipsoid("pelvis", (0, 14, -3), (37, 36, 34), (0, 62, -1), 1.12),
    SweptEllipsoid("spine3", (0, 66, -1), (40, 38, 37), (0, 102, -4), 0.88),
    SweptEllipsoid("neck", (0, 136, -6), (21, 14, 21)),
    SweptEllipsoid("head", (0, 190, 0), (39, 36, 48)),
    SweptEllipsoid("head", (0, 161, 19), (29, 27, 27)),
    SweptEllipsoid("head", (0, 142, 34), (11, 8, 9)),
)
"""The abdomen, chest, neck, cranium, face and chin."""
FACE_PRIMITIVES = (
    SweptEllipsoid("head", (0, 159, 46), (5.5, 5, 6)),
    SweptEllipsoid("head", (0, 149, 43), (8, 3, 4)),
    SweptEllipsoid("head", (32, 169, 1), (5, 11, 7)),
    SweptEllipsoid("head", (16, 168, 39), (7.5, 5.5, 5.5)),
)
"""The nose, lips, left ear and left eyelid."""
LEFT_LIMB_PRIMITIVES = (
    SweptEllipsoid("hip", (22, -8, 0), (20, 22, 23), (22, -68, 0), 0.74),
    SweptEllipsoid("knee", (22, -88, -1), (15.5, 20, 16.5), (22, -134, 0), 0.6),
    SweptEllipsoid("ankle", (22, -146, -3), (9, 9, 10), (22, -148, 20), 0.95),
    SweptEllipsoid("foot", (22, -150, 34), (11.5, 5.5, 13)),
    SweptEllipsoid("collar", (22, 119, -3), (16, 12, 16)),
    SweptEllipsoid("shoulder", (42, 121, 0), (15, 15, 15), (94, 121, 0), 0.82),
    SweptEllipsoid("elbow", (108, 121, 0), (14, 12, 12.5), (149, 121, 0), 0.66),
    SweptEllipsoid("wrist", (164, 121, 0), (12, 6, 11.5)),
    SweptEllipsoid("wrist", (161, 119, 9), (4.5, 4.5, 4.5), (171, 116, 19), 0.75),
    SweptEllipsoid("hand", (181, 119.5, 0), (13, 4.5, 11)),
)
"""The left leg and arm. The right side is their mirror image."""


class FreeAngle(NamedTuple):
    """One component of a joint's rotation vector that is fitted to keypoints."""

    joint: str
    axis: int
    limits_rad: tuple[float, float]
    initial_mean_rad: float
    """The mean of the initial pose prior, which is then re-estimated from real series."""
    initial_sd_rad: float
    """The standard deviation of the initial pose prior."""


_UNLIMITED_RAD = (-np.pi, np.pi)
_MAX_FLEXION_RAD = np.radians(165)

FREE_ANGLES = (
    *(FreeAngle(f"hip_{side}", axis, _UNLIMITED_RAD, -2.0 * (axis == 0), 0.5) for side in "lr" for axis in range(3)),
    *(FreeAngle(f"knee_{side}", 0, (0, _MAX_FLEXION_RAD), 1.8, 0.7) for side in "lr"),
    *(
        FreeAngle(joint, axis, (-0.6, 0.7), 0.15 * (axis == 0), 0.14)
        for joint in ("spine1", "spine2", "spine3")
        for axis in range(3)
    ),
    *(FreeAngle(joint, axis, (-0.9, 0.9), 0.15 * (axis == 0), 0.25) for joint in ("neck", "head") for axis in range(3)),
    *(FreeAngle(f"collar_{side}", axis, (-0.8, 0.8), 0.0, 0.22) for side in "lr" for axis in (1, 2)),
    *(
        FreeAngle(f"shoulder_{side}", axis, _UNLIMITED_RAD, sign * -0.8 * (axis > 0), 0.6)
        for side, sign in (("l", 1), ("r", -1))
        for axis in range(3)
    ),
    FreeAngle("elbow_l", 1, (-_MAX_FLEXION_RAD, 0), -1.9, 0.7),
    FreeAngle("elbow_r", 1, (0, _MAX_FLEXION_RAD), 1.9, 0.7),
)
"""The degrees of freedom of the keypoint fit. All other entries of `body_pose` stay at zero."""


def get_body_pose_index(joint: str, axis: int) -> int:
    """Return the index in SMPL's `body_pose`, which omits the root, of the rotation of `joint` about `axis`."""
    return 3 * (JOINTS.index(joint) - 1) + axis


EXTREMITY_ANGLE_INDICES = [
    get_body_pose_index(joint, axis) for joint in ("ankle_l", "ankle_r", "wrist_l", "wrist_r") for axis in range(3)
]
"""The entries of `body_pose` that orient the feet and hands. They move no keypoint, so fitting them needs a surface."""


def get_bone(joint: str) -> Bone:
    """Return the bone that starts at `joint`, an entry of `JOINTS`."""
    bone = _BONES[joint.split("_")[0]]
    x, y, z = bone.joint_mm
    return bone._replace(joint_mm=(-x, y, z)) if joint.endswith("_r") else bone


def compute_rest_keypoints() -> tuple[np.ndarray, list[int]]:
    """Return the (16, 3) keypoints of the template in mm, and the index of the joint that each is attached to."""
    eye_midpoint_mm = _BRAIN_CENTRE_MM + np.array([0, EYE_MIDPOINT_MM[2], -EYE_MIDPOINT_MM[1]])
    left_eye_offset_mm = np.array([INTEROCULAR_DISTANCE_MM / 2, 0, 0])
    non_joint_keypoints = {
        "brain": (_BRAIN_CENTRE_MM, "head"),
        "eye_l": (eye_midpoint_mm + left_eye_offset_mm, "head"),
        "eye_r": (eye_midpoint_mm - left_eye_offset_mm, "head"),
        "bladder": (_BLADDER_CENTRE_MM, "pelvis"),
    }
    positions_mm, joint_indices = [], []
    for name in KEYPOINTS:
        position_mm, joint = non_joint_keypoints.get(name) or (np.array(get_bone(name).joint_mm), name)
        positions_mm.append(position_mm)
        joint_indices.append(JOINTS.index(joint))
    return np.array(positions_mm), joint_indices
