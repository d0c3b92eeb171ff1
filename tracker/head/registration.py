"""Validates a registration of the head, and converts it to a result. Nothing here modifies the reference."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...proto import HeadMotion, Part, Volume
from ...proto.transforms import (
    compute_pose_distance,
    compute_rotation_angle_deg,
    interpolate_rigid,
    normalize_vectors,
    transform_points,
)
from ..registration.intravolume_motion import IntraVolumeMotion
from ..registration.rigid import RegistrationResult
from ..registration.search import PoseSearch
from ..registration.slice_packages import register_slice_packages
from .config import HEAD_CONFIG
from .reference_store import ReferenceStore
from .result import HeadResult
from .validation import is_in_view


class ValidatedHead(NamedTuple):
    """The result of `validate_registration`."""

    head: HeadResult
    motion: IntraVolumeMotion | None = None
    """None if the head is invalid or if the motion could not be measured."""


def is_correlated(store: ReferenceStore, candidate: PoseSearch) -> bool:
    """Return whether `candidate` matches the reference. The weaker the match, the more distinct it has to be."""
    config, calibration = HEAD_CONFIG, store.calibration
    correlations, min_margins = (calibration.min_noisy_correlation, calibration.min_correlation), config.min_margins
    if candidate.has_other_contrast:
        correlations, min_margins = config.other_contrast_correlations, config.min_other_contrast_margins
    min_margin = np.interp(candidate.result.correlation, (*correlations, 1), min_margins, left=np.inf)
    return candidate.margin >= float(min_margin)


def validate_registration(store: ReferenceStore, volume: Volume, candidate: PoseSearch) -> ValidatedHead:
    """Measure the intra-volume motion of `candidate` in `volume`, and apply the checks that need no network."""
    config, calibration, reference = HEAD_CONFIG, store.calibration, store.reference
    result, is_match = candidate.result, is_correlated(store, candidate)
    if not is_in_view(volume, result.lps_from_head, reference.head_scale):
        brain_mm = result.lps_from_head[:3, 3] if is_match else None
        return ValidatedHead(replace(HeadResult.from_cause("out_of_view"), out_of_view_brain_mm=brain_mm))
    motion = None
    if not candidate.has_other_contrast:  # a predicted contrast is too approximate for half of the slices
        early, late = register_slice_packages(reference, candidate.image, volume, result.lps_from_head)
        # If the slices do not separate the copies of a double image, either this volume or the reference has them.
        is_double_image = candidate.has_two_copies and min(early.correlation, late.correlation) < result.correlation
        if not is_double_image and max(early.sd_deg, late.sd_deg) < np.inf:
            motion = IntraVolumeMotion.from_poses(early.lps_from_head, late.lps_from_head)
    # A package that moved beyond the capture range does not converge, so its correlation is far below the other's.
    if motion and (
        motion.exceeds_limit or abs(early.correlation - late.correlation) > config.max_package_correlation_difference
    ):
        is_head_present = max(early.correlation, late.correlation) >= calibration.min_noisy_correlation
        return ValidatedHead(HeadResult.from_cause("moved_within_volume" if is_head_present else "not_registered"))
    is_determined = (
        calibration.sd_factor * result.sd_deg <= config.max_sd_deg
        and calibration.sd_factor * candidate.inner_sd_deg <= config.max_inner_sd_deg
    )
    if not (is_match and is_determined) or reference.void_fraction > config.max_void_fraction:
        return ValidatedHead(HeadResult.from_cause("not_registered"))
    if _may_be_mirrored(store, volume, candidate):
        return ValidatedHead(HeadResult.from_cause("evidence_disagrees"))

    lps_from_head, motion_variances = result.lps_from_head, np.zeros(2)
    if motion:
        motion_sds = calibration.sd_factor * np.hypot([early.sd_mm, early.sd_deg], [late.sd_mm, late.sd_deg])
        exceeds_noise = np.any(np.greater(motion, config.min_significant_motion_sds * motion_sds))
        if motion.displacement_mm > config.min_significant_motion_mm and exceeds_noise:
            # A head that moved between the slice packages has no single pose in this volume.
            motion_variances = np.maximum(np.square(motion) - np.square(motion_sds), 0) / 4
            # The next slice needs the final pose, but only slice times identify the package that was acquired last.
            midpoint = interpolate_rigid(early.lps_from_head, late.lps_from_head, 0.5)
            lps_from_head = midpoint if volume.slice_times_s is None else late.lps_from_head
    distorted, lps_from_head = lps_from_head, store.distortion.correct_pose(lps_from_head, volume.lps_from_voxel)
    correction_sds = config.distortion_error_fraction * np.array(compute_pose_distance(distorted, lps_from_head))
    sd_mm, sd_deg = _estimate_uncertainty(store, result, motion_variances + correction_sds**2)
    if candidate.has_other_contrast and sd_deg > config.max_other_contrast_sd_deg:
        return ValidatedHead(HeadResult.from_cause("not_registered"))
    head = HeadResult(
        Part(True, lps_from_head, sd_mm, sd_deg),
        HeadMotion(store.index, True, *(motion or (None, None))),
        transform_points(lps_from_head, store.landmarks.landmarks_mm),
        reference.head_scale,
    )
    return ValidatedHead(head, motion)


def _may_be_mirrored(store: ReferenceStore, volume: Volume, candidate: PoseSearch) -> bool:
    """Return whether the affine of `volume` changed handedness without the matching change in the voxel order.

    A head is nearly symmetric, so its mirror image registers almost as well. With an unchanged slice orientation the
    change is suspect, and the head must correlate clearly better than its mirror image. Scanners do change handedness
    between slice orientations, so there it only must not correlate clearly worse.
    """
    axes, accepted_axes = volume.lps_from_voxel[:3, :3], store.lps_from_voxel[:3, :3]
    if np.linalg.det(axes) * np.linalg.det(accepted_axes) > 0:
        return False
    is_same_orientation = abs(normalize_vectors(axes[:, 2]) @ normalize_vectors(accepted_axes[:, 2])) > np.sqrt(0.5)
    return candidate.measure_mirror_margin() < HEAD_CONFIG.min_mirror_margin * (1 if is_same_orientation else -1)


def _estimate_uncertainty(
    store: ReferenceStore, result: RegistrationResult, other_variances: np.ndarray
) -> tuple[float, float]:
    """Return the predicted root-mean-square error of the pose in mm and in degrees."""
    config, calibration = HEAD_CONFIG, store.calibration
    variances = np.square(calibration.sd_factor * np.array([result.sd_mm, result.sd_deg])) + other_variances
    variances += np.square(np.multiply(config.error_per_deficit, 1 - result.correlation))
    # Distortion, the bias field and signal voids are fixed in the scanner while the head rotates.
    rotation_deg = compute_rotation_angle_deg(result.lps_from_head, store.reference.lps_from_head)
    variances += np.square(np.array([calibration.error_mm_per_deg, calibration.error_deg_per_deg]) * rotation_deg)
    # A persistent offset between the head network and the registration indicates an error in one of them.
    offset_deg = compute_rotation_angle_deg(store.landmarks.series_from_anatomical, np.eye(4))
    variances[1] += max(offset_deg**2 - config.typical_anatomical_offset_deg**2, 0)
    sd_mm, sd_deg = np.sqrt(variances).tolist()
    return sd_mm, sd_deg
