"""The sequential body fit, on simulated and real keypoint series."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fetaltrack.proto.keypoints import HIP_L, KNEE_L, WRIST_R
from fetaltrack.tools.io.labels.joint_coord import read_motions
from fetaltrack.tools.simulation.motion import sample_motion
from fetaltrack.tracker.body.fitter import BodyFitter

FULL_CONFIDENCE = np.ones(16)


def sample_keypoints(body, seed, weeks=30):
    return next(sample_motion(body, weeks, np.random.default_rng(seed))) + [80, -300, 40]


def create_converged_fitter(body, keypoints_mm):
    fitter = BodyFitter(body)
    for _ in range(5):
        fitter.fit_keypoints(keypoints_mm, FULL_CONFIDENCE)
    return fitter


@pytest.mark.parametrize("seed", range(10))
def test_cold_start_converges_at_any_orientation_and_age(body, seed):
    fit = BodyFitter(body).fit_keypoints(sample_keypoints(body, seed, weeks=20 + 2 * seed), FULL_CONFIDENCE)
    assert fit.residual_mm.max() < 5
    np.testing.assert_allclose(1000 * body.keypoint_regressor @ body.vertices(fit.smpl), fit.keypoints_mm, atol=0.02)


def test_fit_suppresses_noise_of_static_keypoints(body):
    keypoints_mm, rng = sample_keypoints(body, 0), np.random.default_rng(0)
    fitter = create_converged_fitter(body, keypoints_mm)
    noisy_frames_mm = [keypoints_mm + rng.normal(0, 1, keypoints_mm.shape) for _ in range(60)]
    fitted_mm = np.array([fitter.fit_keypoints(frame, FULL_CONFIDENCE).keypoints_mm for frame in noisy_frames_mm])
    assert fitted_mm.std(0).mean() < 0.45
    thigh_lengths_mm = np.linalg.norm(fitted_mm[30:, HIP_L] - fitted_mm[30:, KNEE_L], axis=1)
    assert thigh_lengths_mm.std() < 0.2


@pytest.mark.parametrize("rotation_deg", [20, 90, 180])
def test_large_movement_is_fitted_in_one_frame(body, rotation_deg):
    keypoints_mm = sample_keypoints(body, 3)
    centroid_mm = keypoints_mm.mean(0)
    moved_mm = Rotation.from_euler("y", rotation_deg, degrees=True).apply(keypoints_mm - centroid_mm) + centroid_mm + 25
    fit = create_converged_fitter(body, keypoints_mm).fit_keypoints(moved_mm, FULL_CONFIDENCE)
    assert fit.residual_mm.max() < 3


def test_outlier_and_missing_keypoints_keep_their_previous_positions(body):
    keypoints_mm = sample_keypoints(body, 4)
    observed_mm = keypoints_mm.copy()
    observed_mm[KNEE_L] += [35, 35, 35]
    observed_mm[WRIST_R] = np.nan
    fit = create_converged_fitter(body, keypoints_mm).fit_keypoints(observed_mm, FULL_CONFIDENCE)
    assert np.linalg.norm(fit.keypoints_mm - keypoints_mm, axis=1).max() < 4


def test_two_keypoints_give_no_fit(body):
    assert BodyFitter(body).fit_keypoints(sample_keypoints(body, 0), np.arange(16) < 2) is None


def test_residuals_are_small_on_held_out_real_series(body, public_data):
    residuals_mm = []
    for motion in read_motions(public_data / "fetal-motion"):
        if int(motion.exam) % 5 == 0:  # these exams were excluded when the priors were learned
            fitter = BodyFitter(body)
            for keypoints_mm in motion.keypoints_mm[:60]:
                residuals_mm.append(fitter.fit_keypoints(keypoints_mm, FULL_CONFIDENCE).residual_mm)
    assert np.nanmedian(residuals_mm) < 2.5
