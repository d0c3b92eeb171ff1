"""The temporal prior, which favours a keypoint candidate near its position in the previous volume."""

from numba import njit

from .config import KEYPOINT_CONFIG

_RADIUS_MM = KEYPOINT_CONFIG.temporal_prior_radius_mm  # Numba kernels cannot read dataclass attributes


@njit(cache=True, fastmath=True)
def compute_temporal_prior(max_reward: float, previous_confidence: float, squared_displacement_mm2: float) -> float:
    """Return the log-odds reward for a candidate at `squared_displacement_mm2` from the previous position.

    The reward is at most `max_reward * previous_confidence`, so image evidence can always override a previous error.
    """
    return max_reward * previous_confidence / (1 + squared_displacement_mm2 / _RADIUS_MM**2)
