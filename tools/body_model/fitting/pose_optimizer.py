"""Optimization of one frame's pose from its keypoints and its surface, for a fixed body shape."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

from ....tracker.body.fitter import KEYPOINT_SCALE_MM
from ....tracker.body.model import BodyModel
from ....tracker.body.rig import (
    FIRST_ANGLE_INDEX,
    ROOT_ROTATION,
    build_rig,
    compute_keypoints_and_jacobian,
    convert_state_to_smpl,
)
from ....tracker.body.solver import FitProblem, linearize_energy, marginalize_pose
from ..template.anatomy import EXTREMITY_ANGLE_INDICES
from .chamfer import linearize_chamfer_distance, project_point_terms
from .observations import Observation
from .surfaces import Surface, compute_mesh_surface

_MODEL_POINT_COUNT = 1400  # mesh vertices in the Chamfer term
_MAX_OBSERVED_POINT_COUNT = 1400  # mask surface points in the Chamfer term
_DAMPING = 0.01  # Levenberg-Marquardt damping, relative to the Hessian's diagonal
_EXTREMITY_PRIOR_SD_RAD = 0.4
_EXTREMITY_LIMIT_RAD = 1.2


def add_extremity_angles(body: BodyModel) -> BodyModel:
    """Return a copy of `body` with free wrist and ankle angles, which a surface constrains but keypoints do not."""
    angle_count = len(EXTREMITY_ANGLE_INDICES)
    limits_rad = np.outer(np.ones(angle_count), [-_EXTREMITY_LIMIT_RAD, _EXTREMITY_LIMIT_RAD])
    return replace(
        body,
        free_angles=np.r_[body.free_angles, EXTREMITY_ANGLE_INDICES],
        angle_limits=np.r_[body.angle_limits, limits_rad],
        angle_mean=np.r_[body.angle_mean, np.zeros(angle_count)],
        angle_covariance=block_diag(body.angle_covariance, _EXTREMITY_PRIOR_SD_RAD**2 * np.eye(angle_count)),
    )


class PoseOptimizer:
    """Minimizes the energy of the online fit plus a Chamfer term.

    A state vector has the layout of `tracker.body.rig`. In the states that this class takes and returns, the root
    rotation is absolute, not relative to a base rotation.
    """

    def __init__(self, body: BodyModel) -> None:
        """Build the keypoint rig, the surface rig and the pose prior of `body`."""
        self._body = body
        self.rig = build_rig(body)
        self._vertex_indices = np.linspace(0, len(body.weights) - 1, _MODEL_POINT_COUNT).astype(int)
        self._surface_rig = build_rig(body, self._vertex_indices)
        self.first_beta_index = FIRST_ANGLE_INDEX + len(body.free_angles)
        # Only the joint angles have a prior.
        beta_count = body.shapedirs.shape[2]
        self._prior_mean = np.r_[np.zeros(FIRST_ANGLE_INDEX), body.angle_mean, np.zeros(beta_count)]
        self._prior_precision = block_diag(
            np.zeros((FIRST_ANGLE_INDEX, FIRST_ANGLE_INDEX)),
            np.linalg.inv(body.angle_covariance),
            np.zeros((beta_count, beta_count)),
        )

    def compute_keypoints_mm(self, state: np.ndarray) -> np.ndarray:
        """Return the (16, 3) keypoints of `state`."""
        return compute_keypoints_and_jacobian(self.rig, np.eye(3), state)[0]

    def refine_pose(
        self,
        observation: Observation,
        initial_state: np.ndarray,
        neighbour_mean_mm: np.ndarray,
        loss_scales_mm: tuple[float, ...],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Fit the pose in `initial_state` to `observation`, with one Gauss-Newton step for each of `loss_scales_mm`.

        The keypoints are regularized towards `neighbour_mean_mm`, their (16, 3) mean in the previous and next frames.
        Return the new state, and the Hessian and gradient of the betas with the pose marginalized out.
        """
        pose_entries = slice(self.first_beta_index)
        angle_entries = slice(FIRST_ANGLE_INDEX, self.first_beta_index)
        base_rotation = Rotation.from_rotvec(initial_state[ROOT_ROTATION])
        base_matrix = base_rotation.as_matrix()
        state = initial_state.copy()
        state[ROOT_ROTATION] = 0
        problem = FitProblem(
            observed_mm=np.nan_to_num(observation.keypoints_mm),
            observed_weight=observation.confidence,
            previous_mm=neighbour_mean_mm,
            previous_weight=np.ones(len(neighbour_mean_mm)),
            prior_mean=self._prior_mean,
            prior_precision=self._prior_precision,
            angle_limits=self._body.angle_limits,
        )

        observed_surface = observation.surface and observation.surface.subsample_points(_MAX_OBSERVED_POINT_COUNT)
        if observed_surface:
            # The rig models neither normals nor pose blend shapes. They change little per step, so they are fixed.
            initial_vertices_mm = 1000 * self._body.vertices(convert_state_to_smpl(self.rig, initial_state))
            normals = compute_mesh_surface(initial_vertices_mm, self._body.f).normals[self._vertex_indices]
            rig_points_mm = compute_keypoints_and_jacobian(self._surface_rig, base_matrix, state)[0]
            pose_offsets_mm = initial_vertices_mm[self._vertex_indices] - rig_points_mm

        surface_hessian = np.zeros_like(self._prior_precision)
        surface_gradient = np.zeros_like(self._prior_mean)
        for loss_scale_mm in loss_scales_mm:
            if observed_surface:
                rig_points_mm, jacobian = compute_keypoints_and_jacobian(self._surface_rig, base_matrix, state)
                model_surface = Surface(rig_points_mm + pose_offsets_mm, normals)
                terms = linearize_chamfer_distance(model_surface, observed_surface, loss_scale_mm)
                surface_hessian, surface_gradient = project_point_terms(terms, jacobian)
            linearized_state = state.copy()
            _, gradient, hessian = linearize_energy(self.rig, base_matrix, linearized_state, problem, KEYPOINT_SCALE_MM)
            pose_hessian = (hessian + surface_hessian)[pose_entries, pose_entries]
            damped_hessian = pose_hessian + np.diag(_DAMPING * pose_hessian.diagonal() + 1e-6)
            state[pose_entries] -= np.linalg.solve(damped_hessian, (gradient + surface_gradient)[pose_entries])
            state[angle_entries] = state[angle_entries].clip(*problem.angle_limits.T)
        state[ROOT_ROTATION] = (Rotation.from_rotvec(state[ROOT_ROTATION]) * base_rotation).as_rotvec()

        # The neighbouring frames were fitted with the same shape, so the temporal term is no evidence about it.
        single_frame = problem._replace(previous_weight=np.zeros_like(problem.previous_weight))
        _, gradient, hessian = linearize_energy(
            self.rig, base_matrix, linearized_state, single_frame, KEYPOINT_SCALE_MM
        )
        return state, *marginalize_pose(hessian + surface_hessian, gradient + surface_gradient, self.first_beta_index)
