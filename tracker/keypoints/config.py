"""Thresholds and weights of keypoint detection. The confidence calibration is in each model's manifest instead.

Numba compiles these values into the kernels of this package, and its cache does not track this file. After changing a
value, delete `tracker/keypoints/__pycache__`, or the directory in `NUMBA_CACHE_DIR` if that is set.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class KeypointConfig:
    """Parameters of keypoint detection.

    A confidence is the probability that a keypoint is within 10 mm of its true position. A mass is the heatmap
    probability summed around a peak. Costs are negative log-probabilities and scores are log-odds, both in nats.
    """

    # Confidence levels (confidence.py)

    min_detection_confidence: float = 0.2
    """Below this probability, a keypoint is replaced by the body model's estimate. Hand-set."""
    min_reporting_confidence: float = 0.5
    """From this probability, a keypoint is used in measurements and charts, and drawn as detected. Hand-set."""
    min_valid_confidence: float = 0.8
    """From this probability, a keypoint can support a valid head or trunk pose. Hand-set."""

    # Search region (detector.py)

    crop_margin_mm: float = 22.0
    """Margin around the previous keypoints when the network runs on a crop. Hand-set."""
    max_crops_without_trunk: int = 3
    """Consecutive cropped volumes allowed while the trunk is invalid, since it may be outside the crop. Hand-set."""
    max_confidence_loss: float = 3.0
    """Drop in the sum of the 16 confidences at which a crop is rejected for a full-FOV search. Hand-set."""
    same_head_mm: float = 25.0
    """Two brain positions closer than this belong to the same head. Hand-set."""

    # Heatmap peaks (peaks.py, brain_peaks.py)

    min_peak_logit: float = -7.5
    """Heatmap logit that a local maximum must exceed. Hand-set."""
    centroid_radius_voxels: float = 2.4
    """Radius, in heatmap voxels, at which the weight of the centroid window reaches zero. Hand-set."""
    centroid_iterations: int = 3
    """Mean-shift iterations for the sub-voxel position of a peak. Hand-set."""
    min_brain_peak_mass: float = 0.01
    """Mass that a brain candidate must exceed. It is low because the head network validates each. Hand-set."""
    max_brain_peak_count: int = 4
    """Brain candidates passed to the head network. Hand-set."""

    # Markov random field (mrf.py, skeleton.py, temporal_prior.py)

    max_peak_mass: float = 0.9
    """Masses are clipped to this probability before conversion to log-odds. Hand-set."""
    absence_cost: float = 2.0
    """Cost of assigning no peak to a keypoint. Hand-set."""
    missing_parent_cost: float = 4.0
    """Cost of a limb joint whose parent is absent, so that its side is undetermined. Hand-set."""
    bone_length_weight: float = 1.0
    """Cost per squared z-score of a bone length. This is alpha in Xu et al. 2019."""
    max_bone_length_cost: float = 25.0
    """Upper limit of the bone length cost. Hand-set."""
    bone_reward: float = 2.5
    """Subtracted from each bone's cost, because a false peak is rarely at a plausible distance. Hand-set."""
    affinity_weight: float = 5.0
    """Cost per unit by which the part affinity field along a bone is below `neutral_affinity`. Hand-set."""
    neutral_affinity: float = 0.4
    """Mean projection of the part affinity field onto a bone that has zero cost. Dimensionless; hand-set."""
    handedness_weight: float = 4.0
    """Reward for a left-right pair that is aligned with the predicted left direction. Hand-set."""
    lateral_alignment_weight: float = 1.5
    """Reward per unit cosine between the left-right axes of eyes and shoulders, or shoulders and hips. Hand-set."""
    mrf_temporal_weight: float = 1.5
    """Maximum reward for a peak at the keypoint's previous position. Hand-set."""
    temporal_prior_radius_mm: float = 10.0
    """Distance from the previous position at which the temporal reward is halved. Hand-set."""
    peak_position_sd_mm: float = 2.5
    """Localization error added in quadrature to each bone length's SD. Hand-set."""
    head_scale_sd: float = 0.1
    """Extra SD of distances in the head, as a fraction, since false limbs can select a wrong age. Hand-set."""
    marginal_radius_mm: float = 10.0
    """Peaks within this distance of the selected peak add to its marginal probability. Hand-set."""

    # Limb tracing (limbs.py)

    limb_min_parent_confidence: float = 0.3
    """Confidence of the parent joint that is required to trace a bone. Hand-set."""
    limb_min_logit: float = -9.0
    """Heatmap logit that a candidate voxel must exceed. Hand-set."""
    limb_max_length_sds: float = 3.5
    """Maximum deviation of a candidate's bone length, in standard deviations. Hand-set."""
    limb_heatmap_weight: float = 0.7
    """Score per unit heatmap logit. Maximum-likelihood fit on simulated scans."""
    limb_length_weight: float = 0.2
    """Penalty per squared z-score of the bone length. Maximum-likelihood fit on simulated scans."""
    limb_affinity_weights: tuple[tuple[float, float], ...] = ((0.2, 3.0), (0.5, 3.4), (0.8, 1.2))
    """Pairs of (fraction of the bone, score per unit affinity there). Maximum-likelihood fit on simulated scans."""
    limb_overlap_cost: float = 2.3
    """Penalty at the position of the contralateral joint. Maximum-likelihood fit on simulated scans."""
    limb_overlap_sd_mm: float = 8.0
    """Standard deviation of the Gaussian profile of that penalty. Hand-set."""
    limb_temporal_weight: float = 1.3
    """Maximum reward at the joint's previous position. Maximum-likelihood fit on simulated scans."""
    limb_mean_shift_sd_mm: float = 7.0
    """Standard deviation of the Gaussian mean-shift kernel. Hand-set."""
    limb_mean_shift_iterations: int = 4
    """Mean-shift iterations for the joint position. Hand-set."""
    limb_same_joint_mm: float = 11.0
    """Positions closer than this count as the same joint. Hand-set."""
    limb_absence_odds: float = 1.0
    """Odds that the joint is in no candidate voxel, so that bone length alone gives no confidence. Hand-set."""

    # Validation (validation.py)

    min_head_mass: float = 1.0
    """A fetus is present if the masses of the brain and both eyes sum to more than this, out of 3. Hand-set."""
    min_confident_peak_count: int = 6
    """A fetus is also present if this many peaks exceed `min_valid_confidence`. Hand-set."""
    max_head_shape_sds: float = 4.0
    """Maximum deviation of the distances between the brain and the eyes, in standard deviations. Hand-set."""
    max_orientation_error_deg: float = 35.0
    """Maximum angle between an axis derived from keypoints and the predicted orientation vector. Hand-set."""
    min_orientation_norm: float = 0.5
    """Minimum norm of a predicted orientation vector, whose training target has norm 1. Hand-set."""
    second_head_min_mass: float = 0.4
    """Mass that the brain and eye peaks of a second head must exceed. Hand-set."""
    second_brain_min_distance_mm: float = 40.0
    """Minimum distance of a second brain from the selected brain. Hand-set."""
    second_eye_min_distance_mm: float = 15.0
    """Minimum distance of a second head's eye from both selected eyes. Hand-set."""
    max_brain_to_eye_mm: float = 75.0
    """Maximum distance from a second brain to its eyes. Hand-set."""

    # Refinement and stabilization (refinement.py, stabilizer.py)

    refinement_half_weight_error_mm: float = 3.0
    """Predicted error at which half of the refinement offset is applied. Hand-set."""
    static_match_mm: float = 10.0
    """A new detection within this distance confirms a static keypoint. Hand-set."""
    static_override_margin: float = 0.3
    """Confidence advantage with which a new detection replaces a static keypoint in a moving body. Hand-set."""
    evidence_decay: float = 0.9
    """Factor per inference on the confidence that has been summed for a position of a static keypoint. Hand-set."""
    evidence_switch_margin: float = 0.5
    """Advantage in summed confidence with which another position replaces that of a static keypoint. Hand-set."""

    # Predicted uncertainty of poses derived from keypoints (part_uncertainty.py). `evaluate` checks these.
    # Each pair (min_sd, slope) gives the standard deviation `min_sd + slope * (1 - confidence) ** 2`.

    head_sd_mm: tuple[float, float] = (3.4, 15.0)
    """Head position. Hand-set."""
    head_sd_deg: tuple[float, float] = (6.0, 45.0)
    """Head orientation. Hand-set."""
    trunk_sd_mm: tuple[float, float] = (2.0, 20.0)
    """Trunk position. Hand-set."""
    trunk_sd_deg: tuple[float, float] = (3.0, 40.0)
    """Trunk orientation. Hand-set."""


KEYPOINT_CONFIG = KeypointConfig()
