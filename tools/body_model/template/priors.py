"""Priors on bone lengths, pose and activity, learned from recorded keypoint series."""

from dataclasses import replace

import numpy as np

from ....proto.keypoints import BRAIN, CONTRALATERAL_INDICES, EYES
from ....tracker.body.fitter import BodyFitter
from ....tracker.body.growth import BRAIN_TO_EYES_MM, compute_bone_scales
from ....tracker.body.model import BodyModel
from ...io.labels.joint_coord import RecordedMotion
from ...skeletons.outliers import find_inlier_frames
from ...skeletons.proportions import BRAIN_TO_EYES_SD_MM, INTEROCULAR_DISTANCE_MM
from ...skeletons.variation import add_brain_keypoint
from .anatomy import FREE_ANGLES

_PRIOR_ITERATION_COUNT = 3
_FRAMES_PER_SERIES = 40  # Every series contributes this many frames, so that all have equal weight.
_ESTIMATED_BRAIN_CONFIDENCE = 0.1  # The series have no brain label, so the fit gives its estimate little weight.
# This fraction of the initial covariance is added to the learned one. It prevents the variance of an angle that the
# keypoints barely constrain from collapsing to zero.
_INITIAL_COVARIANCE_WEIGHT = 0.1


def compute_bone_statistics(motions: list[RecordedMotion]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (16, 16) mean and SD in mm of the distances between keypoints in `motions`, scaled to 30 weeks.

    Each frame is also used mirrored. The brain-to-eye entries, which the series lack, come from labelled scans.
    """
    distance_matrices_mm = []
    for motion in motions:
        frames_mm = _sample_inlier_frames(motion)
        distances_mm = np.linalg.norm(frames_mm[:, :, None] - frames_mm[:, None], axis=-1)
        distances_mm = distances_mm / compute_bone_scales(motion.weeks)
        mirrored_distances_mm = distances_mm[:, CONTRALATERAL_INDICES][:, :, CONTRALATERAL_INDICES]
        distance_matrices_mm += [*distances_mm, *mirrored_distances_mm]
    mean_mm = np.mean(distance_matrices_mm, axis=0)
    sd_mm = np.std(distance_matrices_mm, axis=0)
    mean_mm[BRAIN, EYES] = mean_mm[EYES, BRAIN] = np.hypot(BRAIN_TO_EYES_MM, INTEROCULAR_DISTANCE_MM / 2)
    sd_mm[BRAIN, EYES] = sd_mm[EYES, BRAIN] = BRAIN_TO_EYES_SD_MM
    return mean_mm, sd_mm


def learn_pose_prior(model: BodyModel, motions: list[RecordedMotion]) -> BodyModel:
    """Return a copy of `model` whose pose prior and activity statistics are learned from `motions`.

    Each iteration fits the series under the current prior, then re-estimates the prior from the fitted angles.
    """
    initial_covariance = model.angle_covariance
    for _ in range(_PRIOR_ITERATION_COUNT):
        fitter = BodyFitter(model)
        angles = np.concatenate(
            [_fit_angles(fitter, model, motion.weeks, _sample_inlier_frames(motion)) for motion in motions]
        )
        angles = np.concatenate([angles, _mirror_angles(angles)])
        covariance = np.cov(angles.T) + _INITIAL_COVARIANCE_WEIGHT * initial_covariance
        model = replace(model, angle_mean=angles.mean(0), angle_covariance=covariance)
    return replace(model, activity=_estimate_activity(model, motions))


def _estimate_activity(model: BodyModel, motions: list[RecordedMotion]) -> np.ndarray:
    """Return the mean, SD and lag-1 autocorrelation of the log size of the pose change between consecutive frames.

    The size is the root mean square of the change in the free angles, whitened by the pose prior of `model`.
    """
    fitter = BodyFitter(model)
    whitening = np.linalg.inv(np.linalg.cholesky(model.angle_covariance))
    consecutive_log_sizes = []
    for motion in motions:
        frames_mm = _select_inlier_frames(motion)[: 2 * _FRAMES_PER_SERIES]
        whitened_steps = np.diff(_fit_angles(fitter, model, motion.weeks, frames_mm), axis=0) @ whitening.T
        log_sizes = np.log(np.sqrt(np.mean(whitened_steps**2, axis=1)) + 1e-3)
        consecutive_log_sizes.append(np.c_[log_sizes[:-1], log_sizes[1:]])
    current, following = np.concatenate(consecutive_log_sizes).T
    return np.array([current.mean(), current.std(), np.corrcoef(current, following)[0, 1]])


def _select_inlier_frames(motion: RecordedMotion) -> np.ndarray:
    """Return the (frames, 16, 3) keypoints of the frames of `motion` that have no gross error."""
    return motion.keypoints_mm[find_inlier_frames(motion.keypoints_mm)]


def _sample_inlier_frames(motion: RecordedMotion) -> np.ndarray:
    """Return `_FRAMES_PER_SERIES` evenly spaced inlier frames of `motion`, or none if it has no inlier frame."""
    frames_mm = _select_inlier_frames(motion)
    sample_count = _FRAMES_PER_SERIES if len(frames_mm) else 0
    return frames_mm[np.linspace(0, len(frames_mm) - 1, sample_count).astype(int)]


def _fit_angles(fitter: BodyFitter, model: BodyModel, weeks: float, frames_mm: np.ndarray) -> np.ndarray:
    """Fit `frames_mm`, (frames, 16, 3), in order, and return the free angles in radians of each successful fit."""
    fitter.reset(weeks)
    confidence = np.where(np.arange(frames_mm.shape[1]) == BRAIN, _ESTIMATED_BRAIN_CONFIDENCE, 1.0)
    fits = [fitter.fit_keypoints(add_brain_keypoint(keypoints_mm, weeks), confidence) for keypoints_mm in frames_mm]
    return np.array([fit.smpl.body_pose[model.free_angles] for fit in fits if fit]).reshape(-1, len(FREE_ANGLES))


def _mirror_angles(angles: np.ndarray) -> np.ndarray:
    """Return the left-right mirror image of the poses in `angles`, (poses, free angles)."""
    angle_keys = [(angle.joint, angle.axis) for angle in FREE_ANGLES]
    mirrored_indices = [angle_keys.index((_get_contralateral_joint(joint), axis)) for joint, axis in angle_keys]
    # A reflection in x keeps the x component of a rotation vector, and negates the other two.
    signs = [1 if axis == 0 else -1 for _, axis in angle_keys]
    return angles[:, mirrored_indices] * signs


def _get_contralateral_joint(joint: str) -> str:
    """Return the name of the same `joint` on the other side, or `joint` itself if it is on the midline."""
    stem, suffix = joint[:-2], joint[-2:]
    return stem + {"_l": "_r", "_r": "_l"}.get(suffix, suffix)
