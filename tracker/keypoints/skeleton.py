"""Selection of one skeleton from the heatmap peaks, by solving the Markov random field of `mrf.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import njit

from ...proto import KEYPOINTS
from ...proto.keypoints import HEAD
from ..body.growth import compute_bone_scales
from ..body.model import BodyModel
from .belief_propagation import run_min_sum
from .config import KEYPOINT_CONFIG
from .mrf import ABSENT, NODE_CLASSES, NODE_KEYPOINTS, PARENTS, STATES, compute_potentials
from .network_outputs import NetworkOutputs

CANDIDATE_AGES_WEEKS = (18.0, 20.0, 22.5, 25.0, 28.0, 31.0, 34.5, 38.0, 41.0)
"""The gestational ages whose bone lengths are tried when the size of the fetus is unknown."""
_MARGINAL_RADIUS_MM = KEYPOINT_CONFIG.marginal_radius_mm  # Numba kernels cannot read dataclass attributes


@dataclass(frozen=True, eq=False)
class Skeleton:
    """The heatmap peak that belief propagation assigned to each keypoint."""

    keypoints_mm: np.ndarray
    """(16, 3) LPS positions; NaN for an absent keypoint."""
    mass: np.ndarray
    """(16,) heatmap probability summed around each selected peak."""
    marginal_probability: np.ndarray
    """(16,) probability under the MRF that the keypoint is at this position, and not at another peak or absent."""
    weeks: float
    """The gestational age whose bone lengths were used."""


class _MrfSolution(NamedTuple):
    energy: float
    states: np.ndarray
    beliefs: np.ndarray
    weeks: float


class SkeletonFinder:
    """Assigns heatmap peaks to keypoints, using the bone length priors of `body`."""

    def __init__(self, body: BodyModel) -> None:
        self._bone_mean_mm = body.bone_mean_mm
        self._bone_sd_mm = body.bone_sd_mm.copy()
        # The limbs dominate the choice of age. A wider prior stops false limb detections from excluding the true head.
        head_pairs = np.ix_(HEAD, HEAD)
        head_scale_sd_mm = KEYPOINT_CONFIG.head_scale_sd * self._bone_mean_mm[head_pairs]
        self._bone_sd_mm[head_pairs] = np.hypot(self._bone_sd_mm[head_pairs], head_scale_sd_mm)

    def compute_bone_priors(self, weeks: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the (16, 16) mean and SD, in mm, of the distances between keypoint peaks at the age `weeks`."""
        scales = compute_bone_scales(weeks)
        return self._bone_mean_mm * scales, np.hypot(self._bone_sd_mm * scales, KEYPOINT_CONFIG.peak_position_sd_mm)

    def find_skeleton(
        self,
        outputs: NetworkOutputs,
        ages_weeks: Sequence[float],
        previous_mm: np.ndarray,
        previous_confidence: np.ndarray,
    ) -> Skeleton:
        """Solve the MRF over the peaks in `outputs` at each of `ages_weeks`, and return the lowest-energy skeleton.

        The (16, 3) LPS `previous_mm` and the (16,) `previous_confidence` are the keypoints of the previous volume.
        """
        solutions = []
        for weeks in ages_weeks:
            bone_mean_mm, bone_sd_mm = self.compute_bone_priors(weeks)
            unary, pairwise = compute_potentials(outputs, bone_mean_mm, bone_sd_mm, previous_mm, previous_confidence)
            states, beliefs = run_min_sum(PARENTS, unary, pairwise)
            solutions.append(_MrfSolution(beliefs[0].min(), states, beliefs, weeks))
        best = min(solutions, key=lambda solution: solution.energy)
        keypoints_mm, mass, marginal_probability = _decode_states(outputs, best.states, best.beliefs, len(KEYPOINTS))
        return Skeleton(keypoints_mm, mass, marginal_probability, best.weeks)


@njit(cache=True)
def _decode_states(
    outputs: NetworkOutputs, states: np.ndarray, beliefs: np.ndarray, keypoint_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert the (nodes,) `states` and (nodes, states) min-marginal `beliefs` to the three arrays of a `Skeleton`."""
    keypoints_mm = np.full((keypoint_count, 3), np.nan)
    mass = np.zeros(keypoint_count)
    marginal_probability = np.zeros(keypoint_count)
    for node in range(len(states)):
        peaks_mm = outputs.peaks_mm[NODE_CLASSES[node]]
        for side in range(2):
            keypoint = NODE_KEYPOINTS[node, side]
            selected_peak = STATES[states[node], side]
            if selected_peak == ABSENT:
                continue
            nearby_odds = 0.0
            total_odds = 0.0
            for state in range(len(STATES)):
                odds = np.exp(beliefs[node, states[node]] - beliefs[node, state])
                peak = STATES[state, side]
                total_odds += odds
                if peak != ABSENT and np.sum((peaks_mm[peak] - peaks_mm[selected_peak]) ** 2) < _MARGINAL_RADIUS_MM**2:
                    nearby_odds += odds
            for axis in range(3):
                keypoints_mm[keypoint, axis] = peaks_mm[selected_peak, axis]
            mass[keypoint] = outputs.mass[NODE_CLASSES[node], selected_peak]
            marginal_probability[keypoint] = nearby_odds / total_odds
    return keypoints_mm, mass, marginal_probability
