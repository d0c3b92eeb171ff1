"""Keypoint series that drive a simulation: sampled from the body model's prior, or prepared from a real series."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto import Refused
from ...proto.keypoints import ARMS, BRAIN, EYES, HIPS, LEGS, SHOULDERS
from ...proto.transforms import normalize_vectors
from ...tracker.body.growth import compute_growth_scales
from ...tracker.body.model import BodyModel
from ...tracker.body.rig import FIRST_ANGLE_INDEX, compute_keypoints_and_jacobian, get_keypoint_rig
from ..skeletons.outliers import find_inlier_frames
from ..skeletons.proportions import estimate_gestational_weeks
from ..skeletons.variation import add_brain_keypoint

_ROTATION_SD_RAD = 0.2
"""Standard deviation, about each axis, of the body's rotation in a step of size 1."""
_DISTAL_JOINTS = [joint for limb in (*ARMS, *LEGS) for joint in limb[1:]]
"""Elbows, wrists, knees and ankles."""


def sample_motion(
    body: BodyModel, weeks: float, rng: np.random.Generator, min_step: float = 0.0
) -> Iterator[np.ndarray]:
    """Yield keypoints (16, 3) in millimetres, centred on the origin, from an infinite random walk in the pose prior.

    The fetus is `weeks` old. The logarithm of the step size is autoregressive, so motion comes in bursts as it does
    in real fetuses. The step size is between `min_step` and 1, where 1 draws independent joint angles.
    """
    rig = get_keypoint_rig(body)
    angle_cholesky = np.linalg.cholesky(body.angle_covariance)
    beta_cholesky = np.linalg.cholesky(body.beta_covariance)
    betas = body.interpolate_betas(weeks) + 0.7 * beta_cholesky @ rng.standard_normal(len(beta_cholesky))
    log_step_mean, log_step_sd, autocorrelation = body.activity
    orientation = Rotation.random(rng=rng)
    whitened_angles = np.zeros(len(angle_cholesky))
    activity = rng.standard_normal()
    step = 1.0
    while True:
        proposal = np.sqrt(1 - step**2) * whitened_angles + step * rng.standard_normal(len(whitened_angles))
        angles = np.clip(body.angle_mean + angle_cholesky @ proposal, *body.angle_limits.T)
        state = np.concatenate([np.zeros(FIRST_ANGLE_INDEX), angles, betas])
        keypoints_mm = compute_keypoints_and_jacobian(rig, np.eye(3), state)[0]
        if _has_self_intersection(keypoints_mm, weeks):
            continue
        whitened_angles = proposal
        orientation = orientation * Rotation.from_rotvec(rng.normal(0, _ROTATION_SD_RAD * step, 3))
        yield orientation.apply(keypoints_mm - keypoints_mm[[BRAIN, *SHOULDERS, *HIPS]].mean(0))
        activity = autocorrelation * activity + np.sqrt(1 - autocorrelation**2) * rng.standard_normal()
        step = float(np.clip(np.exp(log_step_mean + log_step_sd * activity), min_step, 1.0))


def prepare_recorded_motion(keypoints_mm: np.ndarray, weeks: float | None) -> tuple[np.ndarray, float]:
    """Drop the outlier frames of the real series `keypoints_mm` (frames, 16, 3), and add the brain keypoint.

    Return the remaining frames and the gestational age, which is estimated from the fetus's size if `weeks` is None.
    """
    frames_mm = keypoints_mm[find_inlier_frames(keypoints_mm)]
    if not len(frames_mm):
        raise Refused(
            "no frame of the keypoint series has all 15 keypoints with consistent bone lengths; use another series"
        )
    # The head is rigid, so the eyes are set to their median distance in every frame.
    interocular_mm = np.diff(frames_mm[:, EYES], axis=1)
    eye_distance_mm = float(np.median(np.linalg.norm(interocular_mm, axis=-1)))
    eye_offsets_mm = normalize_vectors(interocular_mm) * [[-0.5], [0.5]] * eye_distance_mm
    frames_mm[:, EYES] = frames_mm[:, EYES].mean(1, keepdims=True) + eye_offsets_mm
    weeks = weeks or estimate_gestational_weeks(frames_mm)
    return np.array([add_brain_keypoint(frame_mm, weeks) for frame_mm in frames_mm]), weeks


def _has_self_intersection(keypoints_mm: np.ndarray, weeks: float) -> bool:
    """Return True if a distal joint is inside the head's sphere or one of four spheres along the trunk."""
    scales = compute_growth_scales(weeks)
    trunk_centres_mm = np.linspace(keypoints_mm[HIPS].mean(0), keypoints_mm[SHOULDERS].mean(0), 4)
    centres_mm = np.array([keypoints_mm[BRAIN], *trunk_centres_mm])
    radii_mm = np.array([42 * scales.head, *[28 * scales.girth] * 4])
    return bool(np.any(np.linalg.norm(keypoints_mm[_DISTAL_JOINTS, None] - centres_mm, axis=-1) < radii_mm))
