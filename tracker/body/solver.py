"""Levenberg-Marquardt minimization of the body-fit energy, the negative log-posterior of one frame.

The energy has four terms: a robust loss on the keypoint residuals, a Cauchy penalty on each keypoint's displacement
since the previous frame, a Gaussian prior on the state, and a quadratic penalty beyond the joint limits. `rig.py`
defines the state vector.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from ..linear_algebra import solve_positive_definite
from .config import BODY_CONFIG
from .rig import FIRST_ANGLE_INDEX, Rig, compute_keypoints_and_jacobian

# Numba kernels can read module-level numbers, but not dataclass attributes.
_BARRON_ALPHA = BODY_CONFIG.barron_alpha
_KEYPOINT_SD_MM = BODY_CONFIG.keypoint_sd_mm
_DISPLACEMENT_SCALE_MM = BODY_CONFIG.displacement_scale_mm
_DISPLACEMENT_WEIGHT = BODY_CONFIG.displacement_weight
_ANGLE_LIMIT_SD_RAD = BODY_CONFIG.angle_limit_sd_rad
_CONVERGENCE_TOLERANCE = BODY_CONFIG.convergence_tolerance
_INITIAL_DAMPING = BODY_CONFIG.initial_damping
_DAMPING_DECREASE_FACTOR = BODY_CONFIG.damping_decrease_factor
_DAMPING_INCREASE_FACTOR = BODY_CONFIG.damping_increase_factor

_DIAGONAL_REGULARIZATION = 1e-6  # keeps the Hessian positive definite when a state entry is unconstrained


class FitProblem(NamedTuple):
    """The observations and priors that define the energy of one frame."""

    observed_mm: np.ndarray
    """(16, 3) detected keypoints in LPS. All values are finite; missing keypoints have zero weight."""
    observed_weight: np.ndarray
    """(16,) weight of each keypoint's robust loss."""
    previous_mm: np.ndarray
    """(16, 3) fitted keypoints of the previous frame."""
    previous_weight: np.ndarray
    """(16,) weight of each keypoint's displacement penalty."""
    prior_mean: np.ndarray
    """(state,) mean of the Gaussian prior."""
    prior_precision: np.ndarray
    """(state, state) precision matrix of the Gaussian prior."""
    angle_limits: np.ndarray
    """(free angles, 2) lower and upper joint limits, in radians."""


@njit(cache=True, fastmath=True)
def compute_barron_loss(squared_residual_mm2: float, scale_mm: float) -> tuple[float, float]:
    """Return Barron's robust loss for `squared_residual_mm2` at `scale_mm`, and its least-squares (IRLS) weight."""
    alpha_offset = abs(_BARRON_ALPHA - 2)
    base = squared_residual_mm2 / scale_mm**2 / alpha_offset + 1
    power = base ** (_BARRON_ALPHA / 2)
    loss = (scale_mm / _KEYPOINT_SD_MM) ** 2 * alpha_offset / _BARRON_ALPHA * (power - 1)
    return loss, power / base / _KEYPOINT_SD_MM**2


@njit(cache=True, fastmath=True)
def linearize_energy(
    rig: Rig, base_rotation: np.ndarray, state: np.ndarray, problem: FitProblem, scale_mm: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the energy of `problem` at `state`, its (state,) gradient and its (state, state) Gauss-Newton Hessian.

    `base_rotation` is the (3, 3) base rotation of `rig`, and `scale_mm` is the scale of the robust loss.
    """
    keypoints_mm, jacobian = compute_keypoints_and_jacobian(rig, base_rotation, state)
    prior_offset = state - problem.prior_mean
    gradient, hessian = problem.prior_precision @ prior_offset, problem.prior_precision.copy()
    energy = 0.5 * (prior_offset @ gradient)

    for keypoint in range(len(keypoints_mm)):
        residual = keypoints_mm[keypoint] - problem.observed_mm[keypoint]
        displacement = keypoints_mm[keypoint] - problem.previous_mm[keypoint]
        loss, residual_weight = compute_barron_loss(residual @ residual, scale_mm)
        residual_weight *= problem.observed_weight[keypoint]
        # Fetal motion is intermittent. The Cauchy penalty damps jitter, but adds little cost to a large displacement.
        cauchy_weight = _DISPLACEMENT_WEIGHT * problem.previous_weight[keypoint]
        cauchy_denominator = _DISPLACEMENT_SCALE_MM**2 + displacement @ displacement
        energy += problem.observed_weight[keypoint] * loss + cauchy_weight * np.log(
            cauchy_denominator / _DISPLACEMENT_SCALE_MM**2
        )
        displacement_weight = 2 * cauchy_weight / cauchy_denominator
        for axis in range(3):
            derivatives = jacobian[keypoint, axis]
            weighted_residual = residual_weight * residual[axis] + displacement_weight * displacement[axis]
            for row in range(len(state)):
                if derivatives[row] != 0:
                    gradient[row] += weighted_residual * derivatives[row]
                    weighted_derivative = (residual_weight + displacement_weight) * derivatives[row]
                    for column in range(len(state)):
                        hessian[row, column] += weighted_derivative * derivatives[column]

    for angle in range(len(problem.angle_limits)):
        index = FIRST_ANGLE_INDEX + angle
        clamped_rad = min(max(state[index], problem.angle_limits[angle, 0]), problem.angle_limits[angle, 1])
        excess_rad = state[index] - clamped_rad
        if excess_rad != 0:
            energy += 0.5 * (excess_rad / _ANGLE_LIMIT_SD_RAD) ** 2
            gradient[index] += excess_rad / _ANGLE_LIMIT_SD_RAD**2
            hessian[index, index] += 1 / _ANGLE_LIMIT_SD_RAD**2
    return energy, gradient, hessian


@njit(cache=True, fastmath=True)
def minimize_energy(
    rig: Rig, base_rotation: np.ndarray, state: np.ndarray, problem: FitProblem, scale_mm: float, max_iterations: int
) -> tuple[float, np.ndarray]:
    """Run up to `max_iterations` iterations from `state`, and return the lowest energy and its state.

    The other parameters are those of `linearize_energy`.
    """
    energy, gradient, hessian = linearize_energy(rig, base_rotation, state, problem, scale_mm)
    damping = _INITIAL_DAMPING
    for _ in range(max_iterations):
        damped_hessian = hessian.copy()
        for index in range(len(state)):
            damped_hessian[index, index] += damping * hessian[index, index] + _DIAGONAL_REGULARIZATION
        trial_state = state - solve_positive_definite(damped_hessian, gradient)
        trial_energy, trial_gradient, trial_hessian = linearize_energy(
            rig, base_rotation, trial_state, problem, scale_mm
        )
        energy_decrease = energy - trial_energy
        if energy_decrease > 0:
            state = trial_state
            energy = trial_energy
            gradient = trial_gradient
            hessian = trial_hessian
        if abs(energy_decrease) < _CONVERGENCE_TOLERANCE:
            break
        damping *= _DAMPING_DECREASE_FACTOR if energy_decrease > 0 else _DAMPING_INCREASE_FACTOR
    return energy, state


def marginalize_pose(hessian: np.ndarray, gradient: np.ndarray, first_beta_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Reduce the (state, state) `hessian` and (state,) `gradient` to the betas, by the Schur complement.

    The state entries before `first_beta_index` are the pose, which is eliminated.
    """
    pose = slice(first_beta_index)
    betas = slice(first_beta_index, None)
    pose_hessian = hessian[pose, pose] + _DIAGONAL_REGULARIZATION * np.eye(first_beta_index)
    coupling = np.linalg.solve(pose_hessian, hessian[pose, betas]).T
    return hessian[betas, betas] - coupling @ hessian[pose, betas], gradient[betas] - coupling @ gradient[pose]
