"""The Gauss-Newton linearization of a two-sided robust Chamfer distance between a model and an observed surface."""

from typing import NamedTuple

import numpy as np

from ....proto.transforms import normalize_vectors
from ....tracker.body.solver import compute_barron_loss
from .surfaces import Surface

COARSE_LOSS_SCALES_MM = (10.0, 10.0, 6.0, 6.0)
"""The scale of the robust loss at each Gauss-Newton iteration of an initial fit."""
FINE_LOSS_SCALES_MM = (4.0, 3.0, 3.0)
"""The scale of the robust loss at each Gauss-Newton iteration of a refinement."""

# Each direction of the distance has the weight of this many keypoints, whatever its point count, because the errors of
# neighbouring points are correlated.
_EQUIVALENT_KEYPOINT_COUNT = 120
_POINT_SPACING_MM = 4.0  # a tangential offset up to this value is attributed to sampling, and is not penalized


class PointTerms(NamedTuple):
    """The quadratic approximation of an energy with respect to each point of the model."""

    hessians: np.ndarray
    """Shape (points, 3, 3)."""
    gradients: np.ndarray
    """Shape (points, 3)."""
    is_matched: np.ndarray
    """Shape (points,): whether the point has an inlier correspondence."""


def linearize_chamfer_distance(model: Surface, observed: Surface, loss_scale_mm: float) -> PointTerms:
    """Linearize the Chamfer distance between `model` and `observed`, with a robust loss of scale `loss_scale_mm`.

    Correspondences with incompatible normals have zero weight. Model points that are hidden, for example by a limb that
    touches the trunk, therefore have no gradient and do not shrink the body.
    """
    model_count = len(model.normals)
    observed_count = len(observed.normals)
    # Pair each model point with its nearest observed point, then each observed point with its nearest model point.
    model_indices = np.r_[np.arange(model_count), model.tree.query(observed.points_mm)[1]]
    observed_indices = np.r_[observed.tree.query(model.points_mm)[1], np.arange(observed_count)]
    offsets_mm = model.points_mm[model_indices] - observed.points_mm[observed_indices]
    model_normals = model.normals[model_indices]
    observed_normals = observed.normals[observed_indices]

    # Symmetric point-to-plane distance: along the mean normal, it is zero for two points of the same curved surface.
    mean_normals = normalize_vectors(model_normals + observed_normals)
    residuals_mm = np.einsum("na,na->n", offsets_mm, mean_normals)
    excess_mm = np.maximum(np.linalg.norm(offsets_mm, axis=1) - np.hypot(residuals_mm, _POINT_SPACING_MM), 0)
    squared_distances_mm2 = residuals_mm**2 + excess_mm**2

    # The compatibility rises linearly from 0 to 1 as the cosine between the normals rises from 0.4 to 0.9.
    compatibility = np.clip(2 * np.einsum("na,na->n", model_normals, observed_normals) - 0.8, 0, 1)
    robust_weights = compute_barron_loss(squared_distances_mm2, loss_scale_mm)[1]
    pair_counts = np.repeat([model_count, observed_count], [model_count, observed_count])
    weights = robust_weights * compatibility * _EQUIVALENT_KEYPOINT_COUNT / pair_counts

    # Each pair contributes a 3 x 4 block [Hessian | gradient], and the blocks are summed per model point.
    blocks = (weights[:, None] * mean_normals)[:, :, None] * np.c_[mean_normals, residuals_mm][:, None]
    entry_sums = [np.bincount(model_indices, entry, model_count) for entry in blocks.reshape(-1, 12).T]
    block_sums = np.transpose(entry_sums).reshape(-1, 3, 4)
    is_inlier = (compatibility > 0) & (squared_distances_mm2 < loss_scale_mm**2)
    return PointTerms(block_sums[..., :3], block_sums[..., 3], is_inlier[:model_count])


def project_point_terms(terms: PointTerms, jacobian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hessian and gradient of `terms` in parameter space, given a (points, 3, parameters) `jacobian`."""
    rows = jacobian.reshape(-1, jacobian.shape[2])
    hessian = rows.T @ (terms.hessians @ jacobian).reshape(rows.shape)
    gradient = rows.T @ terms.gradients.ravel()
    return hessian, gradient
