"""Validation of a skeleton: whether a fetus is present, and whether its head and trunk keypoints are reliable."""

import numpy as np

from ...proto.causes import Cause
from ...proto.keypoints import BRAIN, EYE_L, EYE_R, EYES, HEAD, TRUNK
from ...proto.transforms import compute_lps_from_head, compute_lps_from_trunk, normalize_vectors
from ..body.growth import compute_growth_scales
from ..body.model import BodyModel
from ..manifest import DEFAULT_CALIBRATION, ConfidenceCalibration
from . import channels
from .confidence import MIN_DETECTION_CONFIDENCE, MIN_VALID_CONFIDENCE, calibrate_peak_probability
from .config import KEYPOINT_CONFIG
from .network_outputs import NetworkOutputs, sample_vector_field
from .skeleton import Skeleton

# The head shape test passes if it passes at any of these head scales, which span 18 to 41 weeks.
_CANDIDATE_HEAD_SCALES = np.linspace(compute_growth_scales(18).head, compute_growth_scales(41).head, 30)


def compute_confidence(skeleton: Skeleton, calibration: ConfidenceCalibration = DEFAULT_CALIBRATION) -> np.ndarray:
    """Return the (16,) probability, under `calibration`, that each keypoint of `skeleton` is within 10 mm."""
    return skeleton.marginal_probability * calibrate_peak_probability(skeleton.mass, calibration)


def is_fetus_present(skeleton: Skeleton, calibration: ConfidenceCalibration = DEFAULT_CALIBRATION) -> bool:
    """Return True if the peaks of `skeleton` are strong enough, under `calibration`, to indicate a fetus.

    The marginal probabilities are ignored, because with twins they are divided between two true fetuses.
    """
    peak_probability = calibrate_peak_probability(skeleton.mass, calibration)
    confident_peak_count = np.count_nonzero(peak_probability > MIN_VALID_CONFIDENCE)
    has_head = skeleton.mass[HEAD].sum() > KEYPOINT_CONFIG.min_head_mass
    return bool(has_head or confident_peak_count >= KEYPOINT_CONFIG.min_confident_peak_count)


def are_head_landmarks_valid(
    skeleton: Skeleton, confidence: np.ndarray, outputs: NetworkOutputs, body: BodyModel
) -> bool:
    """Return True if the brain and both eyes of `skeleton` define a reliable head pose.

    All three need a high value in the (16,) `confidence`, distances that match the priors of `body` at some head scale,
    and an orientation that matches the vector fields in `outputs`.
    """
    if confidence[HEAD].min() < MIN_VALID_CONFIDENCE:
        return False
    keypoints_mm = skeleton.keypoints_mm
    starts, ends = [BRAIN, BRAIN, EYE_L], [EYE_L, EYE_R, EYE_R]
    distances_mm = np.linalg.norm(keypoints_mm[starts] - keypoints_mm[ends], axis=1)
    rescaled_distances_mm = distances_mm / _CANDIDATE_HEAD_SCALES[:, None]
    z_scores = (rescaled_distances_mm - body.bone_mean_mm[starts, ends]) / body.bone_sd_mm[starts, ends]
    is_shape_plausible = np.abs(z_scores).max(1).min() < KEYPOINT_CONFIG.max_head_shape_sds
    midpoint_mm = (keypoints_mm[BRAIN] + keypoints_mm[EYES].mean(0)) / 2
    return is_shape_plausible and _is_orientation_consistent(
        outputs, compute_lps_from_head(keypoints_mm), midpoint_mm, channels.HEAD_UP, channels.HEAD_BACK
    )


def validate_trunk(skeleton: Skeleton, confidence: np.ndarray, outputs: NetworkOutputs) -> Cause | None:
    """Return None if the hips and shoulders of `skeleton` define a reliable trunk pose, else the cause code.

    All four need a high value in the (16,) `confidence`, and an orientation that matches the fields in `outputs`.
    """
    if confidence[TRUNK].min() < MIN_VALID_CONFIDENCE:
        return "unclear" if confidence[TRUNK].max() > MIN_DETECTION_CONFIDENCE else "not_found"
    lps_from_trunk = compute_lps_from_trunk(skeleton.keypoints_mm)
    is_consistent = _is_orientation_consistent(
        outputs, lps_from_trunk, lps_from_trunk[:3, 3], channels.TRUNK_UP, channels.TRUNK_BACK
    )
    return None if is_consistent else "evidence_disagrees"


def detect_second_head(skeleton: Skeleton, outputs: NetworkOutputs) -> bool:
    """Return True if `outputs` contains a brain and two nearby eyes that are not those of `skeleton`.

    A second brain peak without eyes is more likely to be a maternal organ.
    """
    keypoints_mm = skeleton.keypoints_mm
    brains_mm = _find_unassigned_peaks(outputs, keypoints_mm, [BRAIN], KEYPOINT_CONFIG.second_brain_min_distance_mm)
    eyes_mm = _find_unassigned_peaks(outputs, keypoints_mm, EYES, KEYPOINT_CONFIG.second_eye_min_distance_mm)
    brain_to_eye_mm = np.linalg.norm(brains_mm[:, None] - eyes_mm, axis=-1)
    nearby_eye_counts = np.sum(brain_to_eye_mm < KEYPOINT_CONFIG.max_brain_to_eye_mm, axis=1)
    return bool(np.any(nearby_eye_counts >= 2))


def _find_unassigned_peaks(
    outputs: NetworkOutputs, keypoints_mm: np.ndarray, keypoint_indices: list[int], min_distance_mm: float
) -> np.ndarray:
    """Return the (n, 3) strong peaks of the class of `keypoint_indices` that are far from all of those keypoints."""
    channel = channels.CLASS_OF_KEYPOINT[keypoint_indices[0]]
    peaks_mm = outputs.peaks_mm[channel, outputs.mass[channel] > KEYPOINT_CONFIG.second_head_min_mass]
    distances_mm = np.linalg.norm(peaks_mm[:, None] - keypoints_mm[keypoint_indices], axis=-1)
    return peaks_mm[~np.any(distances_mm < min_distance_mm, axis=1)]


def _is_orientation_consistent(
    outputs: NetworkOutputs, lps_from_part: np.ndarray, position_mm: np.ndarray, up_field: int, back_field: int
) -> bool:
    """Compare the posterior and superior axes of `lps_from_part` with the vector fields at `position_mm`."""
    vectors = np.array([sample_vector_field(outputs, field, *position_mm) for field in (back_field, up_field)])
    cosines = np.sum(normalize_vectors(vectors) * lps_from_part[:3, 1:3].T, axis=1)
    has_sufficient_norm = np.linalg.norm(vectors, axis=1).min() > KEYPOINT_CONFIG.min_orientation_norm
    min_cosine = np.cos(np.radians(KEYPOINT_CONFIG.max_orientation_error_deg))
    return bool(has_sufficient_norm and cosines.min() > min_cosine)
