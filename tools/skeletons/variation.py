"""Preparation of recorded keypoints for simulation: estimating the brain keypoint, and random augmentation."""

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto.keypoints import ARMS, BRAIN, CONTRALATERAL_INDICES, EYE_L, EYE_R, EYES, LEGS, SHOULDERS
from ...proto.transforms import build_orthonormal_basis, compute_lps_from_trunk, transform_points
from ...tracker.body.growth import compute_growth_scales
from .proportions import EYE_MIDPOINT_MM, INTEROCULAR_DISTANCE_MM, SKULL_BASE_MM

# Rotation matrices about the head's left-right axis, from -1.3 to 1.3 rad in steps of 0.01 rad.
_CANDIDATE_PITCH_ROTATIONS = Rotation.from_rotvec(np.linspace(-1.3, 1.3, 261)[:, None] * [1, 0, 0]).as_matrix()
# The offset from the midpoint of the shoulders to the top of the neck at 30 weeks, in the trunk frame.
_NECK_OFFSET_MM = np.array([0, 0, 24])

# Standard deviations of the random perturbations. Those of scales and lengths are relative.
_BODY_SCALE_SD = 0.03
_JOINT_ROTATION_SD_RAD = 0.13
_BONE_LENGTH_SD = 0.04
_EYE_AXIS_ROTATION_SD_RAD = 0.12
_INTEROCULAR_DISTANCE_SD = 0.06
_HEAD_AGE_SD_WEEKS = 0.7
_HEAD_PITCH_SD_DEG = 7


def add_brain_keypoint(keypoints_mm: np.ndarray, weeks: float, extra_pitch_deg: float = 0.0) -> np.ndarray:
    """Return a copy of `keypoints_mm`, (16, 3), with an estimate of the brain keypoint, which motion series lack.

    A head of the size expected at `weeks` is rotated about the axis through the eyes until its skull base is closest
    to the top of the neck. It is then rotated by a further `extra_pitch_deg`.
    """
    head_scale = compute_growth_scales(weeks).head
    trunk_axes = compute_lps_from_trunk(keypoints_mm)[:3, :3]
    eye_midpoint_mm = keypoints_mm[EYES].mean(0)
    neck_top_mm = keypoints_mm[SHOULDERS].mean(0) + trunk_axes @ _NECK_OFFSET_MM * head_scale

    eye_basis = build_orthonormal_basis(keypoints_mm[EYE_L] - keypoints_mm[EYE_R], trunk_axes[:, 2])
    left, superior, anterior = np.roll(eye_basis.T, 1, axis=0)
    candidate_head_axes = np.array([left, -anterior, superior]).T @ _CANDIDATE_PITCH_ROTATIONS
    skull_bases_mm = eye_midpoint_mm + candidate_head_axes @ (SKULL_BASE_MM - EYE_MIDPOINT_MM) * head_scale
    head_axes = candidate_head_axes[np.linalg.norm(skull_bases_mm - neck_top_mm, axis=1).argmin()]
    head_axes = head_axes @ Rotation.from_euler("x", extra_pitch_deg, degrees=True).as_matrix()

    completed_mm = keypoints_mm.copy()
    completed_mm[BRAIN] = eye_midpoint_mm - head_axes @ EYE_MIDPOINT_MM * head_scale
    return completed_mm


def augment_keypoints(
    keypoints_mm: np.ndarray, from_weeks: float, weeks: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the (16, 3) keypoints of a random fetus of age `weeks` whose pose resembles `keypoints_mm`, (16, 3).

    `from_weeks` is the gestational age of the source. The pose is mirrored with probability 0.5, rescaled, perturbed
    at the limbs and the head, centred on the origin, and given a uniformly random orientation.
    """
    points_mm = transform_points(np.linalg.inv(compute_lps_from_trunk(keypoints_mm)), keypoints_mm)
    if rng.random() < 0.5:
        points_mm = points_mm[CONTRALATERAL_INDICES] * [-1, 1, 1]

    source_scales = compute_growth_scales(from_weeks)
    target_scales = compute_growth_scales(weeks)
    growth_ratio = np.sqrt(target_scales.limb * target_scales.head / (source_scales.limb * source_scales.head))
    points_mm *= growth_ratio * rng.normal(1, _BODY_SCALE_SD)

    for proximal, middle, distal in (*ARMS, *LEGS):
        proximal_rotation, middle_rotation = Rotation.from_rotvec(rng.normal(0, _JOINT_ROTATION_SD_RAD, (2, 3)))
        upper_bone_mm = proximal_rotation.apply(points_mm[middle] - points_mm[proximal])
        upper_bone_mm *= rng.normal(1, _BONE_LENGTH_SD)
        lower_bone_mm = (proximal_rotation * middle_rotation).apply(points_mm[distal] - points_mm[middle])
        lower_bone_mm *= rng.normal(1, _BONE_LENGTH_SD)
        points_mm[middle] = points_mm[proximal] + upper_bone_mm
        points_mm[distal] = points_mm[middle] + lower_bone_mm

    eye_rotation = Rotation.from_rotvec(rng.normal(0, _EYE_AXIS_ROTATION_SD_RAD, 3))
    eye_axis_mm = eye_rotation.apply(points_mm[EYE_L] - points_mm[EYE_R])
    interocular_distance_mm = INTEROCULAR_DISTANCE_MM * target_scales.head * rng.normal(1, _INTEROCULAR_DISTANCE_SD)
    eye_axis_mm *= interocular_distance_mm / np.linalg.norm(eye_axis_mm)
    points_mm[EYES] = points_mm[EYES].mean(0) + np.outer([0.5, -0.5], eye_axis_mm)

    head_weeks = weeks + rng.normal(0, _HEAD_AGE_SD_WEEKS)
    points_mm = add_brain_keypoint(points_mm, head_weeks, rng.normal(0, _HEAD_PITCH_SD_DEG))
    bounding_box_centre_mm = (points_mm.min(0) + points_mm.max(0)) / 2
    return Rotation.random(rng=rng).apply(points_mm - bounding_box_centre_mm)
