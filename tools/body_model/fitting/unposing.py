"""Unposing, which maps the observations of all frames to the T-pose, and shape fitting in that pose."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial import KDTree

from ....proto import Smpl
from ....proto.transforms import normalize_vectors
from ....tracker.body.fitter import KEYPOINT_SCALE_MM
from ....tracker.body.model import BodyModel
from ....tracker.body.solver import compute_barron_loss
from .chamfer import FINE_LOSS_SCALES_MM, PointTerms, linearize_chamfer_distance, project_point_terms
from .observations import Observation
from .surfaces import Surface, compute_mesh_surface

_UNPOSED_POINT_COUNT = 40_000  # summed over all frames
# The length of a unit normal in the nearest-vertex search. It separates the opposing surfaces of a narrow gap.
_NORMAL_LENGTH_MM = 6.0
_ELASTIC_WEIGHT = 0.012  # of the penalty on edge vector changes in `fit_vertices`


class UnposedObservations(NamedTuple):
    """The observations of one subject, pooled in the T-pose."""

    surface: Surface
    keypoint_terms: PointTerms
    """The keypoint energy summed over all frames, linearized at the shape that was used for unposing."""
    surface_frame_count: int
    """The number of frames that contributed to `surface`."""


def unpose_surface(body: BodyModel, smpl: Smpl, observed: Surface) -> Surface:
    """Map the `observed` surface from the pose `smpl` of `body` to the T-pose.

    Each point is transformed by the exact inverse of its nearest vertex's skinning transform.
    """
    skinning = body.compute_skinning(smpl)
    posed = compute_mesh_surface(1000 * skinning.pose_vertices(body.compute_shaped_vertices(smpl.betas)), body.f)
    tree = KDTree(np.c_[posed.points_mm, _NORMAL_LENGTH_MM * posed.normals], balanced_tree=False)
    nearest_vertices = tree.query(np.c_[observed.points_mm, _NORMAL_LENGTH_MM * observed.normals])[1]
    linear_transforms = skinning.linear[nearest_vertices]
    untranslated_mm = observed.points_mm - 1000 * skinning.translations[nearest_vertices]
    points_mm = np.linalg.solve(linear_transforms, untranslated_mm[..., None])[..., 0]
    normals = normalize_vectors(np.einsum("nab,na->nb", linear_transforms, observed.normals))
    return Surface(points_mm - 1000 * skinning.pose_offsets[nearest_vertices], normals)


def unpose_observations(
    body: BodyModel, observations: Sequence[Observation], poses: Sequence[Smpl]
) -> UnposedObservations:
    """Pool `observations` in the T-pose of `body`, given their `poses`. At least one must have a surface."""
    surface_frame_count = sum(observation.surface is not None for observation in observations)
    points_per_frame = _UNPOSED_POINT_COUNT // surface_frame_count + 1
    surfaces = []
    weight_sums = np.zeros(len(body.keypoint_regressor))
    gradients = np.zeros((len(body.keypoint_regressor), 3))
    for observation, smpl in zip(observations, poses, strict=True):
        skinning = body.compute_skinning(smpl)
        posed_vertices_m = skinning.apply_blend_transforms(body.compute_shaped_vertices(smpl.betas))
        residuals_mm = np.nan_to_num(1000 * body.keypoint_regressor @ posed_vertices_m - observation.keypoints_mm)
        weights = observation.confidence * compute_barron_loss(np.square(residuals_mm).sum(1), KEYPOINT_SCALE_MM)[1]
        keypoint_transforms = np.tensordot(body.keypoint_regressor, skinning.linear, 1)
        weight_sums += weights
        gradients += np.einsum("k,kab,ka->kb", weights, keypoint_transforms, residuals_mm)
        if observation.surface:
            surfaces.append(unpose_surface(body, smpl, observation.surface.subsample_points(points_per_frame)))
    pooled_surface = Surface(
        np.concatenate([surface.points_mm for surface in surfaces]),
        np.concatenate([surface.normals for surface in surfaces]),
    )
    keypoint_terms = PointTerms(weight_sums[:, None, None] * np.eye(3), gradients, weight_sums > 0)
    return UnposedObservations(pooled_surface, keypoint_terms, surface_frame_count)


def fit_betas(
    body: BodyModel, initial_betas: np.ndarray, unposed: UnposedObservations, weeks: float | None
) -> np.ndarray:
    """Fit the betas of `body` to `unposed`, with the shape prior for the gestational age `weeks`.

    `initial_betas` must be the shape that was used for unposing.
    """
    prior_mean, prior_precision = body.compute_shape_prior(weeks)
    vertex_jacobian_mm = 1000 * body.shapedirs.astype(float)
    keypoint_jacobian_mm = np.tensordot(body.keypoint_regressor, vertex_jacobian_mm, 1)
    keypoint_hessian, keypoint_gradient = project_point_terms(unposed.keypoint_terms, keypoint_jacobian_mm)
    betas = initial_betas
    for loss_scale_mm in FINE_LOSS_SCALES_MM:
        model_surface = compute_mesh_surface(1000 * body.compute_shaped_vertices(betas), body.f)
        terms = linearize_chamfer_distance(model_surface, unposed.surface, loss_scale_mm)
        surface_hessian, surface_gradient = project_point_terms(terms, vertex_jacobian_mm)
        gradient = unposed.surface_frame_count * surface_gradient
        gradient += (
            keypoint_gradient + keypoint_hessian @ (betas - initial_betas) + prior_precision @ (betas - prior_mean)
        )
        hessian = unposed.surface_frame_count * surface_hessian + keypoint_hessian + prior_precision
        betas = betas - np.linalg.solve(hessian, gradient)
    return betas


def fit_vertices(
    body: BodyModel, initial_mm: np.ndarray, reference_mm: np.ndarray, unposed: UnposedObservations
) -> np.ndarray:
    """Fit free-form T-pose vertices of `body` to `unposed`, and return them with shape (vertices, 3), in mm.

    `initial_mm` must be the vertices that were used for unposing. An elastic term keeps the edge vectors close to those
    of the vertices `reference_mm`.
    """
    elastic_hessian = _ELASTIC_WEIGHT * build_graph_laplacian(body.f)
    regressor = body.keypoint_regressor
    keypoint_weights = unposed.keypoint_terms.hessians[:, 0, :1] / unposed.surface_frame_count
    keypoint_gradient = regressor.T @ unposed.keypoint_terms.gradients / unposed.surface_frame_count

    def apply_keypoint_hessian(step_mm: np.ndarray) -> np.ndarray:
        return regressor.T @ (keypoint_weights * (regressor @ step_mm))

    vertices_mm = initial_mm
    for loss_scale_mm in FINE_LOSS_SCALES_MM:
        terms = linearize_chamfer_distance(compute_mesh_surface(vertices_mm, body.f), unposed.surface, loss_scale_mm)

        def apply_hessian(flat_step_mm: np.ndarray, surface_hessians: np.ndarray = terms.hessians) -> np.ndarray:
            step_mm = flat_step_mm.reshape(-1, 3)
            surface_product = np.einsum("vab,vb->va", surface_hessians, step_mm)
            return (surface_product + elastic_hessian @ step_mm + apply_keypoint_hessian(step_mm)).ravel()

        gradient = (
            terms.gradients
            + elastic_hessian @ (vertices_mm - reference_mm)
            + keypoint_gradient
            + apply_keypoint_hessian(vertices_mm - initial_mm)
        )
        hessian = LinearOperator((vertices_mm.size, vertices_mm.size), apply_hessian, dtype=float)
        newton_step_mm, _ = cg(hessian, gradient.ravel(), rtol=0.02, maxiter=100)
        vertices_mm = vertices_mm - newton_step_mm.reshape(-1, 3)
    return vertices_mm


def build_graph_laplacian(faces: np.ndarray) -> sparse.csr_array:
    """Return the (vertices, vertices) graph Laplacian of a closed mesh with the (triangles, 3) `faces`.

    It is the Hessian of half the sum of squared changes in the edge vectors.
    """
    adjacency = sparse.csr_array((np.ones(faces.size), (faces.ravel(), np.roll(faces, 1, axis=1).ravel())))
    return sparse.csr_array(sparse.diags_array(adjacency.sum(1)) - adjacency)
