"""The body model reduced to its keypoints, with analytic Jacobians.

Skinning and the keypoint regressor are both linear. Each keypoint is therefore a sum of a few terms, each attached to
one joint, and the fit never evaluates the mesh. Pose blend shapes are assumed not to move keypoints.

The state vector is the concatenation of:

- the root position in LPS mm (3),
- the root rotation vector in radians, applied after a separate base rotation (3),
- the model's free joint angles in radians,
- the betas.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.sparse import csr_array

from ...proto import Smpl
from .model import BodyModel

# Layout of the state vector.
ROOT_POSITION = slice(0, 3)
ROOT_ROTATION = slice(3, 6)
FIRST_ANGLE_INDEX = 6

_MIN_TERM_MAGNITUDE = 1e-7  # a term is omitted unless its weight, or its offset in metres, exceeds this


class Rig(NamedTuple):
    """The arrays that determine a body model's keypoints. It is a named tuple so that Numba accepts it.

    An array with a last axis of length 1 + betas holds the coefficients of a linear function of (1, betas).
    """

    parents: np.ndarray
    """(joints,) index of each joint's parent, with -1 for the root."""
    joints_mm: np.ndarray
    """(joints, 3, 1 + betas) joint positions in the rest pose."""
    pose_indices: np.ndarray
    """For each rotational entry of the state, its index in the full SMPL pose vector."""
    is_ancestor: np.ndarray
    """(joints, joints): entry [a, b] is True if joint a is joint b or an ancestor of it."""
    term_keypoint: np.ndarray
    """(terms,) index of the keypoint that each term contributes to, in ascending order."""
    term_joint: np.ndarray
    """(terms,) index of the joint that each term is attached to."""
    term_weight: np.ndarray
    """(terms,) skinning weight of each term."""
    term_offset_mm: np.ndarray
    """(terms, 3, 1 + betas) weighted offset of each term from its joint, in the rest pose."""


@lru_cache(maxsize=2)
def get_keypoint_rig(model: BodyModel) -> Rig:
    """Return the rig for the keypoints of `model`. It is cached, because each series' first volume waits for it."""
    return build_rig(model)


def build_rig(model: BodyModel, vertex_indices: np.ndarray | None = None) -> Rig:
    """Build the rig for the keypoints of `model`, or for the mesh vertices `vertex_indices` if they are given."""
    vertices = np.concatenate([model.v_template[..., None], model.shapedirs], axis=2).astype(float)
    joints = _compute_weighted_sums(model.J_regressor, vertices)
    if vertex_indices is None:
        vertex_weights = model.keypoint_regressor[:, None, :].astype(float) * model.weights.T
        weights = vertex_weights.sum(2)
        weighted_positions = _compute_weighted_sums(vertex_weights, vertices)
    else:
        weights = model.weights[vertex_indices].astype(float)
        weighted_positions = weights[..., None, None] * vertices[vertex_indices, None]
    offsets = weighted_positions - weights[..., None, None] * joints
    is_term = (np.abs(offsets).max((2, 3)) > _MIN_TERM_MAGNITUDE) | (np.abs(weights) > _MIN_TERM_MAGNITUDE)
    term_keypoint, term_joint = np.nonzero(is_term)

    is_ancestor = np.eye(len(joints), dtype=bool)
    for child, parent in enumerate(model.parents[1:], 1):
        is_ancestor[:, child] |= is_ancestor[:, parent]
    return Rig(
        parents=model.parents,
        joints_mm=1000 * joints,
        pose_indices=np.concatenate([np.arange(3), 3 + model.free_angles]),
        is_ancestor=is_ancestor,
        term_keypoint=term_keypoint.copy(),  # `np.nonzero` returns strided views, and Numba needs contiguous arrays
        term_joint=term_joint.copy(),
        term_weight=weights[term_keypoint, term_joint],
        term_offset_mm=1000 * offsets[term_keypoint, term_joint],
    )


def _compute_weighted_sums(weights: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Contract the last axis of `weights` with the first axis of `vertices`.

    The product is sparse to avoid BLAS, whose rounding depends on its thread count. A replay must reproduce the poses
    of a live run bit for bit.
    """
    sums = csr_array(weights.reshape(-1, len(vertices))) @ vertices.reshape(len(vertices), -1)
    return sums.reshape(*weights.shape[:-1], *vertices.shape[1:])


def convert_state_to_smpl(rig: Rig, state: np.ndarray) -> Smpl:
    """Convert the `state` vector of `rig` to SMPL parameters. The base rotation must be the identity."""
    first_beta_index = 3 + len(rig.pose_indices)
    betas = state[first_beta_index:]
    pose = np.zeros(3 * len(rig.parents))
    pose[rig.pose_indices] = state[3:first_beta_index]
    translation_m = (state[ROOT_POSITION] - rig.joints_mm[0] @ np.r_[1, betas]) / 1000
    return Smpl(pose[:3], pose[3:], translation_m, betas)


def convert_smpl_to_state(rig: Rig, smpl: Smpl) -> np.ndarray:
    """Convert the parameters `smpl` to a state vector of `rig`, for an identity base rotation."""
    root_mm = 1000 * smpl.transl + rig.joints_mm[0] @ np.r_[1, smpl.betas]
    pose = np.r_[smpl.global_orient, smpl.body_pose]
    return np.r_[root_mm, pose[rig.pose_indices], smpl.betas]


@njit(cache=True, fastmath=True)
def compute_keypoints_and_jacobian(
    rig: Rig, base_rotation: np.ndarray, state: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (keypoints, 3) LPS positions in mm, and their (keypoints, 3, len(state)) derivatives.

    The root orientation is the rotation vector in `state` applied after the (3, 3) `base_rotation`.
    """
    joint_count = len(rig.parents)
    first_beta_index = 3 + len(rig.pose_indices)
    beta_count = len(state) - first_beta_index
    pose = np.zeros(3 * joint_count)
    for angle in range(len(rig.pose_indices)):
        pose[rig.pose_indices[angle]] = state[3 + angle]

    # Forward kinematics. Positions remain linear functions of (1, betas), whose coefficients are the shape derivatives.
    rotations = np.zeros((joint_count, 3, 3))
    rotation_jacobians = np.zeros((joint_count, 3, 3))
    joint_coefficients = np.zeros_like(rig.joints_mm)
    local_rotation = np.empty((3, 3))
    local_jacobian = np.empty((3, 3))
    identity = np.eye(3)
    for joint in range(joint_count):
        compute_rodrigues(pose[3 * joint], pose[3 * joint + 1], pose[3 * joint + 2], local_rotation, local_jacobian)
        parent = rig.parents[joint]
        if parent < 0:
            _add_product(rotations[joint], local_rotation, base_rotation, 1.0)
            _add_product(rotation_jacobians[joint], identity, local_jacobian, 1.0)
            for axis in range(3):
                joint_coefficients[joint, axis, 0] = state[axis]
        else:
            _add_product(rotations[joint], rotations[parent], local_rotation, 1.0)
            _add_product(rotation_jacobians[joint], rotations[parent], local_jacobian, 1.0)
            _add_product(joint_coefficients[joint], rotations[parent], rig.joints_mm[joint], 1.0)
            _add_product(joint_coefficients[joint], rotations[parent], rig.joints_mm[parent], -1.0)
            # An array `+=` here would add seconds to Numba's compilation time.
            _add_product(joint_coefficients[joint], identity, joint_coefficients[parent], 1.0)
    joint_positions = np.empty((joint_count, 3))
    for joint in range(joint_count):
        _evaluate_at_betas(joint_coefficients[joint], state[first_beta_index:], joint_positions[joint])

    keypoint_count = rig.term_keypoint[-1] + 1
    keypoints_mm = np.zeros((keypoint_count, 3))
    jacobian = np.zeros((keypoint_count, 3, len(state)))
    term_position = np.empty(3)
    for term in range(len(rig.term_joint)):
        keypoint = rig.term_keypoint[term]
        joint = rig.term_joint[term]
        weight = rig.term_weight[term]
        term_coefficients = weight * joint_coefficients[joint]
        _add_product(term_coefficients, rotations[joint], rig.term_offset_mm[term], 1.0)
        _evaluate_at_betas(term_coefficients, state[first_beta_index:], term_position)
        for axis in range(3):
            keypoints_mm[keypoint, axis] += term_position[axis]
            jacobian[keypoint, axis, axis] += weight
            for beta in range(beta_count):
                jacobian[keypoint, axis, first_beta_index + beta] += term_coefficients[axis, 1 + beta]
        # The derivative by an angle is the cross product of its rotation axis and the lever arm from its joint.
        for angle in range(len(rig.pose_indices)):
            pivot, component = divmod(rig.pose_indices[angle], 3)
            if rig.is_ancestor[pivot, joint]:
                for axis in range(3):
                    second, third = (axis + 1) % 3, (axis + 2) % 3
                    lever_second = term_position[second] - weight * joint_positions[pivot, second]
                    lever_third = term_position[third] - weight * joint_positions[pivot, third]
                    jacobian[keypoint, axis, 3 + angle] += (
                        rotation_jacobians[pivot, second, component] * lever_third
                        - rotation_jacobians[pivot, third, component] * lever_second
                    )
    return keypoints_mm, jacobian


@njit(cache=True, fastmath=True)
def compute_rodrigues(x: float, y: float, z: float, rotation: np.ndarray, left_jacobian: np.ndarray) -> None:
    """Evaluate Rodrigues' formula for the rotation vector (`x`, `y`, `z`), in radians.

    Write the rotation matrix to the (3, 3) `rotation`, and the left Jacobian of SO(3) to the (3, 3) `left_jacobian`.
    """
    angle_squared = x * x + y * y + z * z + 1e-12
    angle = np.sqrt(angle_squared)
    sinc = np.sin(angle) / angle
    scaled_versine = 2 * np.sin(angle / 2) ** 2 / angle_squared
    vector = (x, y, z)
    skew = ((0.0, -z, y), (z, 0.0, -x), (-y, x, 0.0))
    for row in range(3):
        for column in range(3):
            skew_squared = vector[row] * vector[column] - angle_squared * (row == column)
            rotation[row, column] = (row == column) + sinc * skew[row][column] + scaled_versine * skew_squared
            left_jacobian[row, column] = (
                (row == column) + scaled_versine * skew[row][column] + (1 - sinc) / angle_squared * skew_squared
            )


@njit(cache=True, fastmath=True)
def _add_product(output: np.ndarray, left: np.ndarray, right: np.ndarray, sign: float) -> None:
    """Compute `output += sign * left @ right` for a (3, 3) `left`, without allocating an array."""
    for row in range(3):
        for column in range(right.shape[1]):
            output[row, column] += sign * (
                left[row, 0] * right[0, column] + left[row, 1] * right[1, column] + left[row, 2] * right[2, column]
            )


@njit(cache=True, fastmath=True)
def _evaluate_at_betas(coefficients: np.ndarray, betas: np.ndarray, output: np.ndarray) -> None:
    """Write the product of the (3, 1 + betas) `coefficients` and the vector (1, betas) to the (3,) `output`."""
    for axis in range(3):
        output[axis] = coefficients[axis, 0]
        for beta in range(len(betas)):
            output[axis] += coefficients[axis, 1 + beta] * betas[beta]
