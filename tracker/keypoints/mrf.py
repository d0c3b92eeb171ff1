"""The skeleton as a Markov random field (MRF) over the heatmap peaks. Costs are negative log-probabilities.

Each node is one keypoint class. Its state is a pair: the peak of the left keypoint and the peak of the right one,
either of which can be absent. With pairs as states, the two sides cannot select the same peak, left-right orientation
is a unary cost, and the graph remains a tree. A midline keypoint uses only the left entry.
"""

from itertools import product

import numpy as np
from numba import njit

from . import channels
from .channels import CLASS_OF_KEYPOINT, KEYPOINT_CLASSES
from .config import KEYPOINT_CONFIG
from .network_outputs import CANDIDATE_COUNT, NetworkOutputs, project_vector_field, sample_vector_field
from .temporal_prior import compute_temporal_prior

ABSENT = CANDIDATE_COUNT
"""The peak index of a keypoint that has no peak."""
STATES = np.array(
    [(left, right) for left, right in product(range(CANDIDATE_COUNT + 1), repeat=2) if left != right or left == ABSENT]
)
"""The (states, 2) left and right peak indices of each state."""

_NO_FIELD = -1
# One row per node: its keypoint class, its parent's class, and the part affinity field of the bone between them.
_TREE = (
    ("brain", "brain", _NO_FIELD),
    ("eye", "brain", _NO_FIELD),
    ("shoulder", "eye", _NO_FIELD),
    ("hip", "shoulder", _NO_FIELD),
    ("bladder", "hip", _NO_FIELD),
    ("elbow", "shoulder", channels.UPPER_ARM),
    ("wrist", "elbow", channels.FOREARM),
    ("knee", "hip", channels.THIGH),
    ("ankle", "knee", channels.SHANK),
)
_BRAIN_NODE, _EYE_NODE, _SHOULDER_NODE, _HIP_NODE, _BLADDER_NODE = range(5)
_NODE_NAMES = [name for name, _, _ in _TREE]
_NODE_FIELDS = np.array([field for _, _, field in _TREE])
NODE_CLASSES = np.array([KEYPOINT_CLASSES.index(name) for name in _NODE_NAMES])
"""The (nodes,) heatmap channel of each node."""
PARENTS = np.array([_NODE_NAMES.index(parent) for _, parent, _ in _TREE])
"""The (nodes,) parent of each node."""
NODE_KEYPOINTS = np.array([np.flatnonzero(channel == CLASS_OF_KEYPOINT)[[0, -1]] for channel in NODE_CLASSES])
"""The (nodes, 2) left and right keypoint indices of each node. They are equal for a midline keypoint."""

_INFEASIBLE_COST = 1e4  # finite, as belief propagation requires
_AFFINITY_SAMPLE_FRACTIONS = 0.2, 0.5, 0.8  # positions along a bone at which its part affinity field is averaged
_AFFINITY_SAMPLE_COUNT = len(_AFFINITY_SAMPLE_FRACTIONS)

# Numba kernels can read module-level numbers, but not dataclass attributes.
_MAX_PEAK_MASS = KEYPOINT_CONFIG.max_peak_mass
_ABSENCE_COST = KEYPOINT_CONFIG.absence_cost
_MISSING_PARENT_COST = KEYPOINT_CONFIG.missing_parent_cost
_BONE_LENGTH_WEIGHT = KEYPOINT_CONFIG.bone_length_weight
_MAX_BONE_LENGTH_COST = KEYPOINT_CONFIG.max_bone_length_cost
_BONE_REWARD = KEYPOINT_CONFIG.bone_reward
_AFFINITY_WEIGHT = KEYPOINT_CONFIG.affinity_weight
_NEUTRAL_AFFINITY = KEYPOINT_CONFIG.neutral_affinity
_HANDEDNESS_WEIGHT = KEYPOINT_CONFIG.handedness_weight
_LATERAL_ALIGNMENT_WEIGHT = KEYPOINT_CONFIG.lateral_alignment_weight
_TEMPORAL_WEIGHT = KEYPOINT_CONFIG.mrf_temporal_weight


@njit(cache=True, fastmath=True, error_model="numpy")
def compute_potentials(
    outputs: NetworkOutputs,
    bone_mean_mm: np.ndarray,
    bone_sd_mm: np.ndarray,
    previous_mm: np.ndarray,
    previous_confidence: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (nodes, states) unary and (nodes, states, states) pairwise costs of the peaks in `outputs`.

    `bone_mean_mm` and `bone_sd_mm` are the (16, 16) priors on the distances between keypoints. The (16, 3) LPS
    `previous_mm` and the (16,) `previous_confidence` are the keypoints of the previous volume.
    """
    node_count = len(PARENTS)
    state_count = len(STATES)
    unary = np.zeros((node_count, state_count))
    pairwise = np.zeros((node_count, state_count, state_count))
    # Unit vectors from the right peak to the left peak, for eyes, shoulders and hips. Zero if a side is absent.
    lateral_axes = np.zeros((node_count, state_count, 3))

    for node in range(node_count):
        peaks_mm = outputs.peaks_mm[NODE_CLASSES[node]]
        left = NODE_KEYPOINTS[node, 0]
        right = NODE_KEYPOINTS[node, 1]
        left_costs = _compute_peak_costs(outputs, node, previous_mm[left], previous_confidence[left])
        right_costs = _compute_peak_costs(outputs, node, previous_mm[right], previous_confidence[right])
        for state in range(state_count):
            left_peak, right_peak = STATES[state, 0], STATES[state, 1]
            if left == right:
                unary[node, state] = left_costs[left_peak] if right_peak == ABSENT else _INFEASIBLE_COST
                continue
            unary[node, state] = left_costs[left_peak] + right_costs[right_peak]
            if node <= _HIP_NODE and left_peak != ABSENT and right_peak != ABSENT:
                width_mm = _compute_distance(peaks_mm[left_peak], peaks_mm[right_peak])
                for axis in range(3):
                    offset_mm = peaks_mm[left_peak, axis] - peaks_mm[right_peak, axis]
                    lateral_axes[node, state, axis] = offset_mm / width_mm
                unary[node, state] += _compute_length_cost(width_mm, bone_mean_mm[left, right], bone_sd_mm[left, right])
                leftward_mm = _project_onto_left_axis(outputs, node, peaks_mm[left_peak], peaks_mm[right_peak])
                unary[node, state] -= _HANDEDNESS_WEIGHT * leftward_mm / width_mm

    for node in range(1, node_count):
        parent = PARENTS[node]
        start, end = NODE_KEYPOINTS[parent, 0], NODE_KEYPOINTS[node, 0]
        bone_costs = _compute_bone_costs(outputs, node, bone_mean_mm[start, end], bone_sd_mm[start, end])
        # Columns of STATES for the right-side bone. A midline node uses column 0 for both sides.
        parent_right_column = int(parent != _BRAIN_NODE)
        right_column = int(node != _BLADDER_NODE)
        alignment_weight = _LATERAL_ALIGNMENT_WEIGHT if node in (_SHOULDER_NODE, _HIP_NODE) else 0.0
        for parent_state in range(state_count):
            left_bone_costs = bone_costs[STATES[parent_state, 0]]
            right_bone_costs = bone_costs[STATES[parent_state, parent_right_column]]
            parent_axis = lateral_axes[parent, parent_state]
            for state in range(state_count):
                cosine = (
                    parent_axis[0] * lateral_axes[node, state, 0]
                    + parent_axis[1] * lateral_axes[node, state, 1]
                    + parent_axis[2] * lateral_axes[node, state, 2]
                )
                pairwise[node, parent_state, state] = (
                    left_bone_costs[STATES[state, 0]]
                    + right_bone_costs[STATES[state, right_column]]
                    - alignment_weight * cosine
                )
    return unary, pairwise


@njit(cache=True, fastmath=True)
def _compute_peak_costs(
    outputs: NetworkOutputs, node: int, previous_mm: np.ndarray, previous_confidence: float
) -> np.ndarray:
    """Return the (candidates + 1,) cost of assigning each peak of `node`, or no peak, to one keypoint."""
    costs = np.full(CANDIDATE_COUNT + 1, _ABSENCE_COST)
    for peak in range(CANDIDATE_COUNT):
        mass = min(outputs.mass[NODE_CLASSES[node], peak], _MAX_PEAK_MASS)
        displacement_mm = _compute_distance(outputs.peaks_mm[NODE_CLASSES[node], peak], previous_mm)
        temporal_reward = compute_temporal_prior(_TEMPORAL_WEIGHT, previous_confidence, displacement_mm**2)
        costs[peak] = np.log((1 - mass) / mass) - temporal_reward if mass > 0 else _INFEASIBLE_COST
    return costs


@njit(cache=True, fastmath=True, error_model="numpy")
def _compute_bone_costs(outputs: NetworkOutputs, node: int, mean_mm: float, sd_mm: float) -> np.ndarray:
    """Return the costs of the bone that ends at `node`, indexed by [parent peak, peak].

    Each cost has a length term and, for a plausible limb bone, a part affinity term.
    """
    costs = np.zeros((CANDIDATE_COUNT + 1, CANDIDATE_COUNT + 1))
    field = _NODE_FIELDS[node]
    if field != _NO_FIELD:
        costs[ABSENT, :ABSENT] = _MISSING_PARENT_COST
    for parent_peak in range(CANDIDATE_COUNT):
        for peak in range(CANDIDATE_COUNT):
            start_mm = outputs.peaks_mm[NODE_CLASSES[PARENTS[node]], parent_peak]
            end_mm = outputs.peaks_mm[NODE_CLASSES[node], peak]
            costs[parent_peak, peak] = _compute_length_cost(_compute_distance(start_mm, end_mm), mean_mm, sd_mm)
            if field != _NO_FIELD and costs[parent_peak, peak] < _AFFINITY_WEIGHT:
                affinity = 0.0
                for fraction in _AFFINITY_SAMPLE_FRACTIONS:
                    projection = project_vector_field(outputs, field, start_mm, end_mm, fraction)
                    affinity += projection / _AFFINITY_SAMPLE_COUNT
                costs[parent_peak, peak] += _AFFINITY_WEIGHT * (_NEUTRAL_AFFINITY - affinity)
    return costs


@njit(cache=True, fastmath=True, error_model="numpy")
def _compute_length_cost(length_mm: float, mean_mm: float, sd_mm: float) -> float:
    z_score = (length_mm - mean_mm) / sd_mm
    return min(_BONE_LENGTH_WEIGHT * z_score**2, _MAX_BONE_LENGTH_COST) - _BONE_REWARD


@njit(cache=True, fastmath=True)
def _project_onto_left_axis(outputs: NetworkOutputs, node: int, left_mm: np.ndarray, right_mm: np.ndarray) -> float:
    """Project `left_mm - right_mm` onto the fetal left axis, the cross product of the predicted back and up vectors."""
    x, y, z = (left_mm[0] + right_mm[0]) / 2, (left_mm[1] + right_mm[1]) / 2, (left_mm[2] + right_mm[2]) / 2
    up_field = channels.HEAD_UP if node == _EYE_NODE else channels.TRUNK_UP
    up_x, up_y, up_z = sample_vector_field(outputs, up_field, x, y, z)
    back_field = channels.HEAD_BACK if node == _EYE_NODE else channels.TRUNK_BACK
    back_x, back_y, back_z = sample_vector_field(outputs, back_field, x, y, z)
    dx, dy, dz = left_mm[0] - right_mm[0], left_mm[1] - right_mm[1], left_mm[2] - right_mm[2]
    return (
        dx * (back_y * up_z - back_z * up_y)
        + dy * (back_z * up_x - back_x * up_z)
        + dz * (back_x * up_y - back_y * up_x)
    )


@njit(cache=True, fastmath=True)
def _compute_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the distance between two (3,) points. A small constant keeps it nonzero, because callers divide by it."""
    return np.sqrt((first[0] - second[0]) ** 2 + (first[1] - second[1]) ** 2 + (first[2] - second[2]) ** 2 + 1e-6)
