"""Evaluation on real scans, each tracked as a first volume with no gestational age or TR given.

The head is scored against its labels. The body has no labels, so it is scored by its consistency between the scan and
an obliquely resampled copy.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto import KEYPOINTS, Pose, Volume
from ...proto.keypoints import HEAD, LIMB_BONES
from ...proto.pose import get_keypoint_array
from ...proto.transforms import compute_lps_from_head, compute_pose_distance, make_affine
from ...tracker import Tracker, TrackingResult
from ...tracker.body.growth import compute_bone_scales
from ...tracker.body.model import BodyModel
from ...tracker.image.image import Image
from ...tracker.image.network_grid import GRID_MM
from ...tracker.keypoints.confidence import MIN_REPORTING_CONFIDENCE
from ..io.labels.landmarks import LabelledScan
from ..simulation.navigator import NAVIGATOR_VOXEL_MM
from .head_motion import draw_head_motion, simulate_moved_volume
from .scores import (
    KEYPOINT_TOLERANCE_MM,
    Metrics,
    PoseScore,
    compute_error_over_sd,
    summarize_error_over_sd,
    summarize_heads,
    summarize_keypoints,
)

_BODY_KEYPOINTS = [index for index in range(len(KEYPOINTS)) if index not in HEAD]
_BONE_ENDS = np.array(LIMB_BONES).T
"""(2, bones): the keypoint indices of both ends of each limb bone."""
_MAX_BONE_Z_SCORE = 2.5
"""A bone whose length is within this many SDs of the mean for its age is counted as typical."""
_OBLIQUE_SHAPE = (144, 144, 144)
_MOTIONS_PER_SCAN = 3


@dataclass(frozen=True, eq=False)
class ScanEvaluation:
    """All measurements on one real scan."""

    scan: LabelledScan
    pose: Pose
    score: PoseScore
    downsampled_score: PoseScore
    """Score of the scan after it is downsampled to 6 mm."""
    is_repeatable: np.ndarray
    """(13,): whether each body keypoint is confident in the scan and the oblique copy, and agrees within 10 mm."""
    bone_z_scores: np.ndarray
    """Standardized length of each limb bone whose two ends are confident."""
    motion_errors: np.ndarray
    """(n, 2): millimetres and degrees for simulated head motions; infinite where the head was not valid."""
    mask_logits: Image
    mask_dice: float
    """Dice coefficient between the body masks of the scan and the oblique copy."""
    head_error_over_sd: np.ndarray
    """(2,): against the labels."""
    trunk_error_over_sd: np.ndarray
    """(2,): against the oblique copy, so it excludes any error that is common to both."""


def evaluate_scan(tracker: Tracker, scan: LabelledScan, rng: np.random.Generator) -> ScanEvaluation:
    """Track `scan` as acquired, obliquely resampled, with simulated head motions and at 6 mm, and score each."""
    truth_mm = np.where(scan.model_labelled[:, None], np.nan, scan.keypoints_mm)
    result = _track_as_first_volume(tracker, scan.volume)
    pose, mask_logits = result.pose, result.body_mask_logits
    score = PoseScore.from_pose(pose, truth_mm)
    keypoints_mm = get_keypoint_array(pose)
    is_confident = score.confidence >= MIN_REPORTING_CONFIDENCE

    oblique_volume = resample_oblique_copy(scan.volume, np.nanmean(scan.keypoints_mm, axis=0), rng)
    oblique_result = _track_as_first_volume(tracker, oblique_volume)
    mask_dice = _compute_dice(mask_logits, oblique_result.body_mask_logits)
    oblique_score = PoseScore.from_pose(oblique_result.pose, keypoints_mm)
    is_repeatable = (
        is_confident
        & (oblique_score.confidence >= MIN_REPORTING_CONFIDENCE)
        & (oblique_score.errors_mm <= KEYPOINT_TOLERANCE_MM)
    )
    oblique_trunk = oblique_result.pose.trunk
    trunk_ratio = compute_error_over_sd(pose.trunk, oblique_trunk.lps_from_part if oblique_trunk.valid else None)

    motion_errors = _measure_motion_errors(tracker, scan, rng)
    downsampled_pose = _track_as_first_volume(tracker, downsample_volume(scan.volume)).pose
    return ScanEvaluation(
        scan=scan,
        pose=pose,
        score=score,
        downsampled_score=PoseScore.from_pose(downsampled_pose, truth_mm),
        is_repeatable=is_repeatable[_BODY_KEYPOINTS],
        bone_z_scores=_compute_bone_z_scores(tracker.body, keypoints_mm, is_confident, scan.estimated_weeks),
        motion_errors=motion_errors,
        mask_logits=mask_logits,
        mask_dice=mask_dice,
        head_error_over_sd=compute_error_over_sd(pose.head, compute_lps_from_head(truth_mm)),
        trunk_error_over_sd=trunk_ratio / np.sqrt(2),  # a difference of two estimates has twice the variance of one
    )


def _track_as_first_volume(tracker: Tracker, volume: Volume) -> TrackingResult:
    tracker.reset()
    return tracker.track_volume(volume)


def _compute_dice(logits: Image, other_logits: Image) -> float:
    mask = logits.data > 0
    other_mask = other_logits.resample_to_grid(logits.lps_from_voxel, logits.data.shape).data > 0
    return float(2 * np.sum(mask & other_mask) / max(int(mask.sum() + other_mask.sum()), 1))


def _compute_bone_z_scores(
    body: BodyModel, keypoints_mm: np.ndarray, is_confident: np.ndarray, weeks: float
) -> np.ndarray:
    """Standardize the length of each limb bone with two confident ends by the prior of `body` at the age `weeks`."""
    starts, ends = _BONE_ENDS[:, is_confident[_BONE_ENDS].all(0)]
    lengths_mm = np.linalg.norm(keypoints_mm[starts] - keypoints_mm[ends], axis=1)
    normalized_lengths_mm = lengths_mm / compute_bone_scales(weeks)[starts, ends]
    return (normalized_lengths_mm - body.bone_mean_mm[starts, ends]) / body.bone_sd_mm[starts, ends]


def _measure_motion_errors(tracker: Tracker, scan: LabelledScan, rng: np.random.Generator) -> np.ndarray:
    """Return the errors (n, 2) of tracking simulated head motions in `scan`; n is 0 if its head is not labelled."""
    if np.isnan(scan.keypoints_mm[HEAD]).any():
        return np.empty((0, 2))
    lps_from_head = compute_lps_from_head(scan.keypoints_mm)

    def simulate_volume(motion: np.ndarray) -> Volume:
        return simulate_moved_volume(scan.volume, lps_from_head, scan.estimated_weeks, motion, rng)

    tracker.reset()
    errors = np.full((_MOTIONS_PER_SCAN, 2), np.inf)
    reference_head = tracker.step(simulate_volume(np.eye(4))).head
    if not reference_head.valid:
        return errors
    for index in range(_MOTIONS_PER_SCAN):
        motion = draw_head_motion(lps_from_head, rng)
        head = tracker.step(replace(simulate_volume(motion), index=index + 1)).head
        if head.valid and head.lps_from_part is not None:
            errors[index] = compute_pose_distance(head.lps_from_part, motion @ reference_head.lps_from_part)
    return errors


def summarize_scans(evaluations: list[ScanEvaluation]) -> Metrics:
    """Summarize `evaluations`. Metrics that depend on labels exclude every scan that has a `doubtful` label."""
    reliable = [item for item in evaluations if not item.scan.doubtful.any()]
    bone_z_scores = np.concatenate([item.bone_z_scores for item in evaluations])
    return {
        "scans": len(evaluations),
        "exams": len({item.scan.exam for item in evaluations}),
        **summarize_heads([item.score for item in reliable]),
        "head_found_at_6_mm": sum(item.downsampled_score.head_found for item in reliable),
        "head_valid_but_wrong_at_6_mm": sum(item.downsampled_score.head_valid_but_wrong for item in reliable),
        **summarize_keypoints([item.score for item in reliable], slice(None)),
        **_summarize_motion_errors([errors for item in reliable for errors in item.motion_errors]),
        "body_repeats_when_turned": float(np.mean([item.is_repeatable for item in evaluations])),
        "mask_overlap_when_turned": float(np.median([item.mask_dice for item in evaluations])),
        **summarize_error_over_sd("head", [item.head_error_over_sd for item in reliable]),
        **summarize_error_over_sd("trunk", [item.trunk_error_over_sd for item in evaluations]),
        "limb_bones_found": len(bone_z_scores),
        "limb_bones_of_usual_length": int(np.sum(np.abs(bone_z_scores) <= _MAX_BONE_Z_SCORE)),
    }


def _summarize_motion_errors(errors: list[np.ndarray]) -> Metrics:
    if not errors:
        return {}
    median_mm, median_deg = np.median(errors, axis=0).tolist()
    return {"head_motion_median_mm": median_mm, "head_motion_median_deg": median_deg}


def resample_oblique_copy(volume: Volume, fetus_mm: np.ndarray, rng: np.random.Generator) -> Volume:
    """Resample `volume` on a randomly rotated 3 mm grid. The anatomy keeps its LPS coordinates.

    The grid is centred midway between the volume's centre and `fetus_mm` (3,).
    """
    image = Image(np.ascontiguousarray(volume.data, np.float32), volume.lps_from_voxel)
    voxel_axes = GRID_MM * Rotation.random(rng=rng).as_matrix()
    origin_mm = (fetus_mm + image.centre_mm) / 2 - voxel_axes @ _OBLIQUE_SHAPE / 2
    oblique_image = image.resample_to_grid(make_affine(voxel_axes, origin_mm), _OBLIQUE_SHAPE)
    return replace(volume, data=oblique_image.data, lps_from_voxel=oblique_image.lps_from_voxel, slice_times_s=None)


def downsample_volume(volume: Volume) -> Volume:
    """Return `volume` in 6 mm voxels over its own field of view, each the area-weighted mean of those it overlaps."""
    factors = np.maximum(NAVIGATOR_VOXEL_MM / volume.voxel_mm, 1)
    data = volume.data.astype(np.float32)
    for voxel_count, factor in zip(volume.data.shape, factors, strict=True):
        edges = np.arange(int(voxel_count / factor + 1e-3) + 1) * factor
        weights = np.diff(np.clip(edges - np.arange(voxel_count)[:, None], 0, 1), axis=1) / factor
        # Contracting the first axis appends the new one last, so three passes restore the order of the axes.
        data = np.tensordot(data, weights.astype(np.float32), (0, 0))
    old_from_new_voxel = make_affine(np.diag(factors), (factors - 1) / 2)
    return replace(volume, data=data, lps_from_voxel=volume.lps_from_voxel @ old_from_new_voxel)
