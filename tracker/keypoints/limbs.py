"""Limb tracing: locates each limb joint from its parent joint, using every heatmap voxel as a candidate.

A low-contrast wrist or ankle often gives a diffuse heatmap response with no local maximum, which the MRF cannot select.
The part affinity field and the bone length prior locate the joint within that response.
"""

import numpy as np
from numba import njit

from ...proto.keypoints import ARMS, LEGS
from ..manifest import DEFAULT_CALIBRATION, ConfidenceCalibration
from . import channels
from .channels import CLASS_OF_KEYPOINT
from .config import KEYPOINT_CONFIG
from .network_outputs import NetworkOutputs, project_vector_field
from .temporal_prior import compute_temporal_prior

# The bones are the thigh, shank, upper arm and forearm, so each proximal bone precedes its distal bone.
_BONE_FIELDS = np.array([channels.THIGH, channels.SHANK, channels.UPPER_ARM, channels.FOREARM])
# The (bones, sides) keypoint indices of the proximal and the distal end of each bone.
_PARENT_JOINTS = np.array([np.array(limbs)[:, joint] for limbs in (LEGS, ARMS) for joint in (0, 1)])
_CHILD_JOINTS = np.array([np.array(limbs)[:, joint] for limbs in (LEGS, ARMS) for joint in (1, 2)])

# Numba kernels can read module-level numbers, but not dataclass attributes.
_MIN_PARENT_CONFIDENCE = KEYPOINT_CONFIG.limb_min_parent_confidence
_MIN_LOGIT = KEYPOINT_CONFIG.limb_min_logit
_MAX_LENGTH_SDS = KEYPOINT_CONFIG.limb_max_length_sds
_HEATMAP_WEIGHT = KEYPOINT_CONFIG.limb_heatmap_weight
_LENGTH_WEIGHT = KEYPOINT_CONFIG.limb_length_weight
_AFFINITY_WEIGHTS = KEYPOINT_CONFIG.limb_affinity_weights
_OVERLAP_COST = KEYPOINT_CONFIG.limb_overlap_cost
_OVERLAP_SD_MM = KEYPOINT_CONFIG.limb_overlap_sd_mm
_TEMPORAL_WEIGHT = KEYPOINT_CONFIG.limb_temporal_weight
_MEAN_SHIFT_SD_MM = KEYPOINT_CONFIG.limb_mean_shift_sd_mm
_MEAN_SHIFT_ITERATIONS = KEYPOINT_CONFIG.limb_mean_shift_iterations
_SAME_JOINT_MM = KEYPOINT_CONFIG.limb_same_joint_mm
_ABSENCE_ODDS = KEYPOINT_CONFIG.limb_absence_odds


def trace_limbs(
    outputs: NetworkOutputs,
    keypoints_mm: np.ndarray,
    confidence: np.ndarray,
    bone_mean_mm: np.ndarray,
    bone_sd_mm: np.ndarray,
    previous_mm: np.ndarray,
    previous_confidence: np.ndarray,
    calibration: ConfidenceCalibration = DEFAULT_CALIBRATION,
) -> None:
    """Re-estimate the knees, ankles, elbows and wrists from `outputs`, in place.

    The (16, 3) LPS `keypoints_mm` and the (16,) `confidence` hold the MRF solution and are updated, the latter by
    `calibration`. `bone_mean_mm` and `bone_sd_mm` are the (16, 16) priors on the distances between keypoints.
    `previous_mm` and `previous_confidence` are the keypoints of the previous volume.
    """
    coefficients = calibration.limb_intercept, calibration.limb_marginal_weight, calibration.limb_parent_weight
    _trace_bones(
        outputs, keypoints_mm, confidence, bone_mean_mm, bone_sd_mm, previous_mm, previous_confidence, coefficients
    )


# Absent keypoints are NaN, so the fastmath flags must not include "nnan".
@njit(cache=True, fastmath={"reassoc", "contract", "afn"}, error_model="numpy")
def _trace_bones(
    outputs: NetworkOutputs,
    keypoints_mm: np.ndarray,
    confidence: np.ndarray,
    bone_mean_mm: np.ndarray,
    bone_sd_mm: np.ndarray,
    previous_mm: np.ndarray,
    previous_confidence: np.ndarray,
    coefficients: tuple[float, float, float],
) -> None:
    for bone in range(len(_BONE_FIELDS)):
        # The side with the higher confidence is traced first.
        first_side = int(confidence[_CHILD_JOINTS[bone, 1]] > confidence[_CHILD_JOINTS[bone, 0]])
        for side in first_side, 1 - first_side:
            parent, joint = _PARENT_JOINTS[bone, side], _CHILD_JOINTS[bone, side]
            if confidence[parent] < _MIN_PARENT_CONFIDENCE:
                continue
            candidates_mm, scores = _score_candidates(
                outputs,
                CLASS_OF_KEYPOINT[joint],
                _BONE_FIELDS[bone],
                keypoints_mm[parent],
                bone_mean_mm[parent, joint],
                bone_sd_mm[parent, joint],
            )
            if not len(candidates_mm):
                continue
            contralateral = _CHILD_JOINTS[bone, 1 - side]
            if confidence[contralateral] > 0:
                overlap = _evaluate_gaussian(candidates_mm, keypoints_mm[contralateral], _OVERLAP_SD_MM)
                scores -= _OVERLAP_COST * confidence[contralateral] * overlap
            for index, squared_mm2 in enumerate(_compute_squared_distances(candidates_mm, previous_mm[joint])):
                scores[index] += compute_temporal_prior(_TEMPORAL_WEIGHT, previous_confidence[joint], squared_mm2)

            odds = np.exp(scores)
            mode_mm = _find_mode(candidates_mm, odds)
            if side != first_side and _is_same_joint(mode_mm, keypoints_mm[contralateral]):
                # Both sides traced to one joint. Keep the MRF position, with zero confidence if it is that joint too.
                confidence[joint] *= not _is_same_joint(keypoints_mm[joint], keypoints_mm[contralateral])
                continue
            odds_near_mode = odds[_compute_squared_distances(candidates_mm, mode_mm) < _SAME_JOINT_MM**2].sum()
            marginal_probability = odds_near_mode / (odds.sum() + _ABSENCE_ODDS)
            confidence[joint] = _calibrate_confidence(marginal_probability, confidence[parent], coefficients)
            for axis in range(3):
                keypoints_mm[joint, axis] = mode_mm[axis]


@njit(cache=True, fastmath=True, error_model="numpy")
def _score_candidates(
    outputs: NetworkOutputs, channel: int, field: int, parent_mm: np.ndarray, mean_mm: float, sd_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, 3) LPS positions and (n,) log-odds of the voxels of heatmap `channel` that could end the bone.

    A candidate has a logit above `_MIN_LOGIT`, and a distance from `parent_mm` within `_MAX_LENGTH_SDS` of `mean_mm`.
    """
    heatmap = outputs.logits[channel]
    affine = outputs.lps_from_heatmap
    flat_indices = np.flatnonzero(heatmap > _MIN_LOGIT)
    candidates_mm = np.empty((len(flat_indices), 3))
    scores = np.empty(len(flat_indices))
    count = 0
    for flat_index in flat_indices:
        row, k = divmod(flat_index, heatmap.shape[2])
        i, j = divmod(row, heatmap.shape[1])
        position_mm = candidates_mm[count]  # a view; the next voxel overwrites it if this one is rejected
        squared_length = 0.0
        for axis in range(3):
            position_mm[axis] = affine[axis, 0] * i + affine[axis, 1] * j + affine[axis, 2] * k + affine[axis, 3]
            squared_length += (position_mm[axis] - parent_mm[axis]) ** 2
        z_score = (np.sqrt(squared_length) - mean_mm) / sd_mm
        if abs(z_score) < _MAX_LENGTH_SDS:
            scores[count] = _HEATMAP_WEIGHT * min(heatmap[i, j, k], 0.0) - _LENGTH_WEIGHT * z_score**2
            for fraction, weight in _AFFINITY_WEIGHTS:
                scores[count] += weight * project_vector_field(outputs, field, parent_mm, position_mm, fraction)
            count += 1
    return candidates_mm[:count], scores[:count]


@njit(cache=True, fastmath=True, error_model="numpy")
def _find_mode(points_mm: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Run mean shift on the (n, 3) `points_mm`, weighted by `odds`, from the point with the highest odds."""
    mode_mm = points_mm[odds.argmax()].copy()
    for _ in range(_MEAN_SHIFT_ITERATIONS):
        weights = odds * _evaluate_gaussian(points_mm, mode_mm, _MEAN_SHIFT_SD_MM)
        for axis in range(3):
            mode_mm[axis] = (weights * points_mm[:, axis]).sum() / weights.sum()
    return mode_mm


@njit(cache=True)
def _is_same_joint(first_mm: np.ndarray, second_mm: np.ndarray) -> bool:
    return np.square(first_mm - second_mm).sum() < _SAME_JOINT_MM**2


@njit(cache=True, fastmath=True)
def _calibrate_confidence(
    marginal_probability: float, parent_confidence: float, coefficients: tuple[float, float, float]
) -> float:
    """Return the probability that a traced joint is within 10 mm, by the logistic model with these `coefficients`."""
    intercept, marginal_weight, parent_weight = coefficients
    log_odds = (
        intercept
        + marginal_weight * _compute_clipped_logit(marginal_probability)
        + parent_weight * _compute_clipped_logit(parent_confidence)
    )
    return 1 / (1 + np.exp(-log_odds))


@njit(cache=True, fastmath=True)
def _compute_clipped_logit(probability: float) -> float:
    clipped = min(max(probability, 0.01), 0.99)
    return np.log(clipped / (1 - clipped))


@njit(cache=True, fastmath=True)
def _evaluate_gaussian(points_mm: np.ndarray, centre_mm: np.ndarray, sd_mm: float) -> np.ndarray:
    return np.exp(-_compute_squared_distances(points_mm, centre_mm) / (2 * sd_mm**2))


@njit(cache=True, fastmath=True)
def _compute_squared_distances(points: np.ndarray, origin: np.ndarray) -> np.ndarray:
    return (points[:, 0] - origin[0]) ** 2 + (points[:, 1] - origin[1]) ** 2 + (points[:, 2] - origin[2]) ** 2
