"""Multi-start estimation of a head pose: the head network is iterated from initial orientations in all directions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto.transforms import compute_rotation_angle_deg, make_affine
from ..image.image import Image
from .config import HEAD_CONFIG
from .regressor import HeadPoseRegressor, HeadPrediction, average_predictions

_ITERATIONS_PER_START = 3
_UNANIMOUS_START_COUNT = 4  # the remaining starts are skipped if this many all converge to the initial prediction
# The 12 rotations of the tetrahedral group, tilted so that none is the identity. The first four are 180 degrees apart.
_INITIAL_ROTATIONS = [
    make_affine(rotation, np.zeros(3))
    for rotation in (Rotation.from_rotvec([0.5, 0.3, 0.4]) * Rotation.create_group("T")).as_matrix()
]
# Test-time augmentation: 10 degrees about the directions of a tetrahedron's vertices, and 1.5 mm along them.
_TTA_PERTURBATIONS = [
    make_affine(Rotation.from_rotvec(10 * axis, degrees=True).as_matrix(), 1.5 * np.roll(axis, 1))
    for axis in np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / np.sqrt(3)
]


class MultistartResult(NamedTuple):
    """A head pose that does not depend on one initial orientation."""

    prediction: HeadPrediction
    """The mean of the augmented predictions around the orientation to which most starts converged."""
    converged_fraction: float
    """The fraction of the starts that converged to that orientation."""


def find_distinct_heads(
    regressor: HeadPoseRegressor, image: Image, initial_poses: Sequence[HeadPrediction]
) -> list[HeadPrediction]:
    """Refine `initial_poses` in `image`, apply non-maximum suppression, and sort by predicted orientation error."""
    heads: list[HeadPrediction] = []
    predictions = [regressor.refine_pose(image, initial, _ITERATIONS_PER_START) for initial in initial_poses]
    for prediction in sorted(predictions, key=lambda candidate: candidate.predicted_error_deg):
        is_head = prediction.head_probability > HEAD_CONFIG.min_head_probability
        if is_head and not any(is_same_head(prediction, head) for head in heads):
            heads.append(prediction)
    return heads


def is_same_head(first: HeadPrediction, second: HeadPrediction) -> bool:
    """Return whether the brain centres of `first` and `second` are too close to belong to two heads."""
    max_distance_mm = HEAD_CONFIG.same_head_mm * max(first.head_scale, second.head_scale)
    return bool(np.linalg.norm(first.brain_mm - second.brain_mm) < max_distance_mm)


def estimate_pose_multistart(regressor: HeadPoseRegressor, image: Image, head: HeadPrediction) -> MultistartResult:
    """Estimate the pose of `head` in the normalized `image` from up to 12 initial orientations."""
    starts = [head.apply_perturbation(rotation) for rotation in _INITIAL_ROTATIONS]
    results = _iterate_until_converged(regressor, image, starts[:_UNANIMOUS_START_COUNT], head)
    if len(_select_similar_orientations(head, results)) < len(results):
        results += _iterate_until_converged(regressor, image, starts[_UNANIMOUS_START_COUNT:], head)
    largest_cluster = max((_select_similar_orientations(result, results) for result in results), key=len)
    consensus = average_predictions(largest_cluster)
    perturbed = [consensus.apply_perturbation(perturbation) for perturbation in _TTA_PERTURBATIONS]
    augmented = regressor.predict_poses(image, perturbed, [index % 2 == 1 for index in range(len(perturbed))])
    prediction = average_predictions(augmented)
    return MultistartResult(prediction, len(_select_similar_orientations(prediction, results)) / len(results))


def _iterate_until_converged(
    regressor: HeadPoseRegressor, image: Image, starts: list[HeadPrediction], head: HeadPrediction
) -> list[HeadPrediction]:
    """Iterate the network from `starts`, and stop early once all of them have the orientation of `head`."""
    for results in regressor.iterate_poses(image, starts, _ITERATIONS_PER_START):
        if len(_select_similar_orientations(head, results)) == len(results):
            break
    return results


def _select_similar_orientations(target: HeadPrediction, candidates: list[HeadPrediction]) -> list[HeadPrediction]:
    return [
        candidate
        for candidate in candidates
        if compute_rotation_angle_deg(target.lps_from_head, candidate.lps_from_head) < HEAD_CONFIG.same_orientation_deg
    ]
