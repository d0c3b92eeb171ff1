"""The thresholds of the head stage.

A head scale is the head's linear size relative to that at 30 weeks. A distance marked "scaled" is multiplied by it.
"Tuned" values were chosen on simulated fetuses and on real scans; the others are hand-set.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeadConfig:
    """Thresholds for detecting, validating and tracking a head."""

    # Detection
    min_head_probability: float = 0.5
    """A prediction of the head network at or below this probability is discarded."""
    max_predicted_error_deg: float = 12.0
    """The head network's predicted orientation error must not exceed this. Tuned."""
    same_head_mm: float = 35.0
    """Two brain centres closer than this (scaled) are one head: about the radius of a brain."""
    same_orientation_deg: float = 20.0
    """Two orientations closer than this agree."""
    same_position_mm: float = 10.0
    """Two independent estimates of the brain centre closer than this agree."""

    # Validation of a detection
    min_valid_head_probability: float = 0.9
    """The head network's probability must reach this. Tuned."""
    min_brain_peak_mass: float = 0.15
    """The keypoint network must have a brain peak of this probability mass at the head. Tuned."""
    confident_error_deg: float = 9.0
    """A detection is confident if its predicted error is below this and enough initial orientations converge. Tuned."""
    min_converged_fraction: float = 0.75
    """The fraction of the initial orientations that must converge for a confident detection. Tuned."""
    max_confident_disagreement_deg: float = 65.0
    """The keypoint network's orientation may differ by this much from a confident detection. Tuned."""
    min_fraction_in_view: float = 0.7
    """This fraction of the brain must lie inside the field of view."""

    # Confirmation of a new reference by the atlas
    min_atlas_correlation: float = 0.5
    min_atlas_margin: float = 0.1
    """The atlas matches if it correlates this well, and by this margin better than in other orientations. Tuned."""
    max_unconfirmed_error_deg: float = 7.4
    """A detection with a larger predicted error becomes the reference only if it is confirmed. Tuned."""
    max_atlas_disagreement_deg: float = 45.0
    """A matching atlas whose orientation differs by more than this contradicts the detection."""
    atlas_tolerance_deg_per_deficit: float = 12.0
    """Otherwise the detection is rotated until it is within this angle, times 1 minus the correlation, of it. Tuned."""
    max_symmetry_tilt_deg: float = 9.0
    max_symmetry_voxel_mm: float = 4.0
    """Without a match, a plane of symmetry within this angle confirms a detection, in voxels up to this size. Tuned."""

    # Fusion with the eye landmarks
    max_eye_disagreement_deg: float = 14.0
    """The orientation from the eyes is fused with the head network's only if they differ by less than this."""
    eye_weight: float = 0.5
    """The weight of the pose from the eyes in that fusion."""
    max_landmark_sample_count: int = 8
    """The landmark average is complete after this many volumes."""
    label_sd_mm: float = 2.5
    label_sd_deg: float = 3.0
    """The error of the training labels (the distance is scaled), which the network's predicted error omits."""

    # Tracking. A correlation is that of the locally normalized images, and its deficit is 1 minus it.
    # The minimum correlations are in the manifest's `RegistrationCalibration`.
    min_margins: tuple[float, float, float] = 0.2, 0.1, 0.02
    """A registration must correlate better than every optimum of another orientation by a margin, which is
    interpolated between these values at `min_noisy_correlation`, at `min_correlation` and at 1. Tuned."""
    max_deficit_ratio: float = 1.5
    """No other initial pose is tried once a registration reaches `min_conclusive_correlation`, with a deficit of at
    most this multiple of the median in recent volumes. Tuned."""
    deficit_margin: float = 0.05
    """Added to that limit, because the deficit of a low-noise series varies by more than its median."""
    initial_deficit: float = 0.1
    """Replaces that median until the first registration."""
    max_signal_ratio: float = 2.5
    """If the fluid signal differs from the reference's by a larger factor, one volume may be diffusion-weighted."""
    other_contrast_correlations: tuple[float, float] = 0.35, 0.55
    min_other_contrast_margins: tuple[float, float, float] = 0.25, 0.1, 0.02
    """Those correlations and margins for a registration through the predicted diffusion contrast. Tuned."""
    min_same_contrast_correlation: float = 0.5
    """Even above `max_signal_ratio`, the contrast is the same if the brain correlates this well as acquired. Tuned."""
    max_void_fraction: float = 0.27
    """If signal voids mask more of the head in the reference, the rest does not determine its rotation. Set below
    the fraction of the one simulated fetus, in 20, whose registration locked onto its voids."""

    # Identity
    max_continuous_step_mm: float = 20.0
    max_continuous_step_deg: float = 45.0
    """A head that is further than either from its last valid pose must pass the identity test."""
    typical_deficit_ratio: float = 1.25
    """A head passes that test if its deficit is at most this multiple of the recent median. Tuned."""
    max_log_scale_difference: float = 0.06
    max_identity_deficit: float = 0.45
    """The semi-axes of the ellipse, in log head scale and in deficit, that contains the same fetus. Tuned."""
    min_background_correlation: float = 0.2
    """The tissue around such a head must also correlate this well with the last valid volume. Tuned."""
    min_repositioned_correlation: float = 0.8
    """Above this correlation, the head's asymmetry identifies it even if the background differs."""
    min_identity_mirror_margin: float = 0.06
    """It must then exceed its mirror image's correlation by this. Another fetus has reached 0.042. Tuned."""
    min_mirror_margin: float = 0.04
    """The smallest difference in correlation that distinguishes a head from its mirror image."""

    # Intra-volume motion
    max_reference_motion_mm: float = 7.0
    """The reference image is replaced only if its intra-volume displacement exceeds this. Tuned."""
    max_package_correlation_difference: float = 0.4
    """A volume is invalid if the correlations of its two slice packages differ by more."""
    min_significant_motion_mm: float = 2.0
    min_significant_motion_sds: float = 2.5
    """Intra-volume motion changes the reported pose only if it exceeds both this displacement and this many SDs."""

    # Predicted uncertainty of a registration. Its coefficients are in the manifest's `RegistrationCalibration`.
    error_per_deficit: tuple[float, float] = 3.8, 4.6
    """The error in mm and in degrees that a deficit of 1 adds, since artefacts that bias a pose add to it. Tuned."""
    distortion_error_fraction: float = 0.7
    """The error of the distortion correction, relative to its size. The field may also move with the mother."""
    max_sd_deg: float = 4.3
    max_inner_sd_deg: float = 5.1
    """Limits on the scaled orientation SD of a registration, and on that of its inner ROI. Tuned on small heads."""
    max_other_contrast_sd_deg: float = 3.0
    """A registration through the predicted diffusion contrast is invalid if its reported SD exceeds this. Tuned."""
    typical_anatomical_offset_deg: float = 10.0
    """The mean offset between the network and the registration that the reference's anatomical error explains."""

    # Twins
    max_twin_step_mm: float = 60.0
    """A twin that moves further than this may have swapped positions with the other."""
    max_other_head_count: int = 3
    """The number of other heads whose positions are stored."""


HEAD_CONFIG = HeadConfig()
