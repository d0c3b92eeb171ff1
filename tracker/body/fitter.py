"""Sequential fitting of the SMPL body model to the keypoints of one fetus."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto import Smpl
from ...proto.keypoints import BLADDER, HEAD, TRUNK
from ...proto.transforms import find_nearest_rotation
from .config import BODY_CONFIG
from .model import BodyModel
from .rig import (
    FIRST_ANGLE_INDEX,
    ROOT_POSITION,
    ROOT_ROTATION,
    compute_keypoints_and_jacobian,
    convert_state_to_smpl,
    get_keypoint_rig,
)
from .solver import FitProblem, linearize_energy, marginalize_pose, minimize_energy

INLIER_THRESHOLD_MM = BODY_CONFIG.inlier_threshold_mm
KEYPOINT_SCALE_MM = BODY_CONFIG.loss_scale_mm

# A schedule lists the scales of the robust loss for successive optimizations (graduated non-convexity).
_WARM_START_SCHEDULES_MM = [KEYPOINT_SCALE_MM], [BODY_CONFIG.initial_loss_scale_mm, KEYPOINT_SCALE_MM]
_COLD_START_SCHEDULE_MM = [BODY_CONFIG.initial_loss_scale_mm, 2 * KEYPOINT_SCALE_MM, KEYPOINT_SCALE_MM]
_HEAD_AND_TRUNK = [*HEAD, *TRUNK, BLADDER]


@dataclass(frozen=True, eq=False)
class BodyFit:
    """The body model fitted to the keypoints of one frame."""

    smpl: Smpl
    keypoints_mm: np.ndarray
    """(16, 3) LPS positions of the fitted model's keypoints."""
    residual_mm: np.ndarray
    """(16,) distances from the observed to the fitted keypoints; NaN where there was no observation."""


@dataclass(frozen=True, eq=False)
class _Solution:
    """A local minimum of the energy. The root orientation is in `base_rotation`, and is zero in `state`."""

    energy: float
    base_rotation: np.ndarray
    state: np.ndarray
    keypoints_mm: np.ndarray


class BodyFitter:
    """Fits `model` frame by frame, using the previous pose and a shape posterior accumulated over earlier frames."""

    def __init__(self, model: BodyModel) -> None:
        self._model = model
        self._rig = get_keypoint_rig(model)
        self._angle_slice = slice(FIRST_ANGLE_INDEX, FIRST_ANGLE_INDEX + len(model.free_angles))
        self._beta_slice = slice(self._angle_slice.stop, None)
        self._angle_precision = np.linalg.inv(model.angle_covariance)
        self.reset()

    def reset(self, weeks: float | None = None) -> None:
        """Start a new fetus with the shape prior for gestational age `weeks`, or for all ages if that is None."""
        self._beta_mean, self._initial_beta_precision = self._model.compute_shape_prior(weeks)
        self._beta_precision = self._initial_beta_precision
        self.reset_pose()

    def reset_pose(self) -> None:
        """Discard the previous pose and keep the shape posterior."""
        self._previous: _Solution | None = None
        self._previous_weight = np.zeros(len(self._model.keypoint_regressor))

    def fit_keypoints(self, keypoints_mm: np.ndarray, confidence: np.ndarray) -> BodyFit | None:
        """Fit the (16, 3) LPS `keypoints_mm`, weighted by the (16,) `confidence`, and update the fitter's state.

        Rows that are NaN or have zero confidence are ignored. Return None if fewer than three keypoints remain.
        """
        weight = np.where(np.isfinite(keypoints_mm).all(1), confidence, 0.0)
        if np.count_nonzero(weight) < BODY_CONFIG.min_keypoint_count:
            self.reset_pose()
            return None
        problem = self._build_problem(np.where(weight[:, None] > 0, keypoints_mm, 0.0), weight)
        solution = self._find_best_solution(problem)
        residual_mm = np.where(weight > 0, _compute_residuals_mm(solution, problem), np.nan)
        self._update_shape_posterior(solution, problem)
        self._previous = solution
        decayed_weight = BODY_CONFIG.outlier_weight_decay * self._previous_weight
        self._previous_weight = np.where(residual_mm < INLIER_THRESHOLD_MM, weight, decayed_weight)
        return BodyFit(self._convert_to_smpl(solution), solution.keypoints_mm, residual_mm)

    def _find_best_solution(self, problem: FitProblem) -> _Solution:
        """Return the first warm start that fits every keypoint, or else the best of the warm and cold starts."""
        solutions = []
        max_residual_mm = BODY_CONFIG.max_warm_start_residual_fraction * INLIER_THRESHOLD_MM
        if (previous := self._previous) is not None:
            for schedule_mm in _WARM_START_SCHEDULES_MM:
                solution = self._solve_problem(previous.base_rotation, previous.state, problem, schedule_mm)
                if _compute_residuals_mm(solution, problem)[problem.observed_weight > 0].max() < max_residual_mm:
                    return solution
                solutions.append(solution)
        base_rotation, state = self._align_mean_pose(problem)
        solutions.append(self._solve_problem(base_rotation, state, problem, _COLD_START_SCHEDULE_MM))
        return min(solutions, key=lambda solution: solution.energy)

    def _build_mean_state(self) -> np.ndarray:
        return np.concatenate([np.zeros(FIRST_ANGLE_INDEX), self._model.angle_mean, self._beta_mean])

    def _build_problem(self, observed_mm: np.ndarray, weight: np.ndarray) -> FitProblem:
        angles, betas = self._angle_slice, self._beta_slice
        mean = self._build_mean_state()
        precision = np.zeros((len(mean), len(mean)))
        precision[angles, angles] = self._angle_precision
        precision[betas, betas] = self._beta_precision
        previous_mm = observed_mm  # a placeholder with zero weight until there is a previous pose
        if self._previous is not None:
            # The pose prior and the temporal prior on the angles are both Gaussian, so their product is one Gaussian.
            temporal_precision = np.eye(len(self._angle_precision)) / BODY_CONFIG.angle_step_sd_rad**2
            precision[angles, angles] += temporal_precision
            weighted_offset = temporal_precision @ (self._previous.state[angles] - self._model.angle_mean)
            mean[angles] += np.linalg.solve(self._angle_precision + temporal_precision, weighted_offset)
            previous_mm = self._previous.keypoints_mm
        return FitProblem(
            observed_mm, weight, previous_mm, self._previous_weight, mean, precision, self._model.angle_limits
        )

    def _align_mean_pose(self, problem: FitProblem) -> tuple[np.ndarray, np.ndarray]:
        """Return the base rotation and state of the mean pose, aligned to the keypoints by the Kabsch algorithm.

        The limbs deviate furthest from the mean pose, so they have a lower weight.
        """
        state = self._build_mean_state()
        model_mm, _ = compute_keypoints_and_jacobian(self._rig, np.eye(3), state)
        weight = BODY_CONFIG.cold_start_limb_weight * problem.observed_weight
        weight[_HEAD_AND_TRUNK] *= 1 / BODY_CONFIG.cold_start_limb_weight
        model_centroid = np.average(model_mm, 0, weight)
        observed_centroid = np.average(problem.observed_mm, 0, weight)
        cross_covariance = ((problem.observed_mm - observed_centroid).T * weight) @ (model_mm - model_centroid)
        base_rotation = find_nearest_rotation(cross_covariance)
        state[ROOT_POSITION] = observed_centroid - base_rotation @ model_centroid
        return base_rotation, state

    def _solve_problem(
        self, base_rotation: np.ndarray, state: np.ndarray, problem: FitProblem, schedule_mm: list[float]
    ) -> _Solution:
        for scale_mm in schedule_mm:
            energy, state = minimize_energy(
                self._rig, base_rotation, state, problem, scale_mm, BODY_CONFIG.max_iterations
            )
        # Move the root rotation into the base rotation, so that the next rotation vector starts from zero.
        base_rotation = Rotation.from_rotvec(state[ROOT_ROTATION]).as_matrix() @ base_rotation
        state = state.copy()
        state[ROOT_ROTATION] = 0
        keypoints_mm, _ = compute_keypoints_and_jacobian(self._rig, base_rotation, state)
        return _Solution(energy, base_rotation, state, keypoints_mm)

    def _update_shape_posterior(self, solution: _Solution, problem: FitProblem) -> None:
        """Store the Gaussian posterior of the betas, with the pose marginalized out, as the next frame's prior."""
        without_displacement_penalty = problem._replace(previous_weight=np.zeros_like(problem.previous_weight))
        _, _, hessian = linearize_energy(
            self._rig, solution.base_rotation, solution.state, without_displacement_penalty, KEYPOINT_SCALE_MM
        )
        precision, _ = marginalize_pose(hessian, np.zeros(len(hessian)), self._beta_slice.start)
        factor = BODY_CONFIG.shape_forgetting_factor
        self._beta_mean = solution.state[self._beta_slice]
        self._beta_precision = factor * (precision + precision.T) / 2 + (1 - factor) * self._initial_beta_precision

    def _convert_to_smpl(self, solution: _Solution) -> Smpl:
        state = solution.state.copy()
        state[ROOT_ROTATION] = Rotation.from_matrix(solution.base_rotation).as_rotvec()
        return convert_state_to_smpl(self._rig, state)


def _compute_residuals_mm(solution: _Solution, problem: FitProblem) -> np.ndarray:
    return np.linalg.norm(solution.keypoints_mm - problem.observed_mm, axis=1)
