"""Thresholds and weights of the body fit.

Numba compiles these values into the kernels of `solver.py`, and its cache does not track this file. After changing a
value, delete `tracker/body/__pycache__`, or the directory in `NUMBA_CACHE_DIR` if that is set.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class BodyConfig:
    """Parameters of the body fit. An energy is a negative log-probability, in nats."""

    # Data term

    barron_alpha: float = -1.5
    """Shape parameter of Barron's robust loss. Dimensionless; from Liu et al. 2025."""
    keypoint_sd_mm: float = 1.75
    """Assumed standard deviation of an inlier keypoint. Hand-set."""
    loss_scale_mm: float = 5.0
    """Scale of the robust loss in the final optimization stage. Hand-set."""
    initial_loss_scale_mm: float = 30.0
    """Scale of the robust loss in the first stage after a large movement or without a previous pose. Hand-set."""
    inlier_threshold_mm: float = 12.0
    """A keypoint with a smaller residual is an inlier. Hand-set."""
    min_keypoint_count: int = 3
    """Keypoints required for a fit. Three is the minimum that determines a rigid pose."""

    # Priors

    displacement_scale_mm: float = 1.2
    """Scale of the Cauchy penalty on a keypoint's displacement. Smaller displacements are mostly noise. Hand-set."""
    displacement_weight: float = 0.45
    """Weight of the Cauchy penalty, in nats. Hand-set."""
    outlier_weight_decay: float = 0.3
    """Factor per frame on the displacement weight of an outlier or missing keypoint. Hand-set."""
    angle_step_sd_rad: float = 0.5
    """Standard deviation of a joint angle's change between frames. Hand-set."""
    angle_limit_sd_rad: float = 0.02
    """Standard deviation of the quadratic penalty beyond a joint limit. Hand-set."""
    shape_forgetting_factor: float = 0.997
    """Factor per frame on the accumulated shape precision, so that early errors decay. Hand-set."""

    # Optimization

    max_warm_start_residual_fraction: float = 0.7
    """A warm start is final if all residuals are below this fraction of `inlier_threshold_mm`. Hand-set."""
    cold_start_limb_weight: float = 0.1
    """Weight of limb keypoints, relative to head and trunk keypoints, in the initial rigid alignment. Hand-set."""
    max_iterations: int = 12
    """Levenberg-Marquardt iterations per loss scale. Hand-set."""
    convergence_tolerance: float = 0.02
    """Optimization stops when an iteration changes the energy by less than this, in nats. Hand-set."""
    initial_damping: float = 1e-3
    """Levenberg-Marquardt damping, as a fraction of the Hessian's diagonal. Hand-set."""
    damping_decrease_factor: float = 0.3
    """Factor on the damping after an accepted step. Hand-set."""
    damping_increase_factor: float = 10.0
    """Factor on the damping after a rejected step. Hand-set."""

    # Tracking

    max_skipped_inferences: int = 3
    """Consecutive volumes without keypoint inference. An undetected limb may have moved into view. Hand-set."""


BODY_CONFIG = BodyConfig()
