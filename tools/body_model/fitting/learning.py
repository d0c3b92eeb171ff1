"""Learning of a body model from a cohort by coordinate descent, with a checkpoint after every round."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from ....proto import FileFormatError, Refused, Smpl
from ....tracker.body.fitter import KEYPOINT_SCALE_MM
from ....tracker.body.model import BodyModel
from ....tracker.body.solver import compute_barron_loss
from ...io.output_files import open_atomic
from .chamfer import FINE_LOSS_SCALES_MM, linearize_chamfer_distance
from .observations import Observation
from .registration import BodyRegistration
from .shape_space import fit_shape_space
from .surfaces import Surface, compute_mesh_surface
from .unposing import build_graph_laplacian, fit_vertices, unpose_observations

_CHECKPOINT_VERSION = 1
_MIN_SUBJECT_COUNT = 3
_BLEND_SHAPE_SMOOTHING_WEIGHT = 4.0  # of the graph Laplacian that smooths each update of the pose blend shapes
_BLEND_SHAPE_RIDGE_WEIGHT = 20.0  # shrinks the pose blend shapes towards zero
_REGRESSOR_RIDGE_WEIGHT_MM2 = 3e5  # shrinks the keypoint regressor towards that of the initial model


class BodyModelLearner:
    """Learns a shape space, pose blend shapes and a keypoint regressor from the observations of several subjects."""

    def __init__(self, initial_body: BodyModel, cohort: Sequence[Sequence[Observation]], checkpoint_path: Path) -> None:
        """Start from `initial_body`, or resume from `checkpoint_path` if it exists.

        `cohort` has one sequence of observations per subject, each with at least one surface.
        """
        if len(cohort) < _MIN_SUBJECT_COUNT:
            raise Refused(f"the cohort has {len(cohort)} subjects, but learning requires at least {_MIN_SUBJECT_COUNT}")
        self._initial_body = initial_body
        self._shared_body = initial_body  # stores the parameters that all subjects share
        self._checkpoint_path = checkpoint_path
        self._registrations = [BodyRegistration(initial_body, observations) for observations in cohort]

        # The checksums detect a checkpoint that was made from other inputs.
        keypoint_sums = [np.nansum([frame.keypoints_mm for frame in subject]) for subject in cohort]
        self._input_checksums = np.array([initial_body.v_template.sum(), *keypoint_sums])
        self._surface_checksums = np.array(
            [sum(frame.surface.points_mm.sum() for frame in subject if frame.surface) for subject in cohort]
        )

        # Each subject's T-pose vertices after round 0 and after the latest round, with shape (subjects, vertices, 3).
        self._initial_shapes_mm = np.empty((len(cohort), *initial_body.v_template.shape))
        self._shapes_mm = np.empty_like(self._initial_shapes_mm)
        self.last_completed_round = -1
        """Round 0 is the registration of the initial model to each subject. The value is -1 until it has finished."""
        if checkpoint_path.exists():
            self._load_checkpoint()

    def run_round(self) -> Iterator[None]:
        """Run the next round and save a checkpoint. Yield once per subject in round 0, and twice in later rounds."""
        if self.last_completed_round < 0:
            yield from self._initialize_shapes()
        else:
            yield from self._update_parameters()
        self.last_completed_round += 1
        self._save_checkpoint()

    def build_model(self) -> BodyModel:
        """Return the body model of the latest round."""
        # Align the root joints first, so that no principal component is spent on translation.
        roots_mm = self._shared_body.J_regressor[:1] @ self._shapes_mm
        aligned_shapes_m = (self._shapes_mm - roots_mm + roots_mm.mean(0)) / 1000
        return fit_shape_space(self._shared_body, aligned_shapes_m, self._initial_body)

    def _initialize_shapes(self) -> Iterator[None]:
        """Register the initial model to each subject, and convert the fitted betas to free-form vertices."""
        for index, registration in enumerate(self._registrations):
            list(registration.run_stages())
            self._initial_shapes_mm[index] = 1000 * self._initial_body.compute_shaped_vertices(registration.betas)
            registration.betas = np.zeros_like(registration.betas)
            yield
        self._shapes_mm = self._initial_shapes_mm.copy()

    def _update_parameters(self) -> Iterator[None]:
        """Update the poses, then the shared parameters, then each subject's shape."""
        for index, registration in enumerate(self._registrations):
            registration.set_body(self._build_subject_body(index))
            registration.fit_poses(FINE_LOSS_SCALES_MM)
            yield
        self._shared_body = replace(
            self._shared_body, posedirs=self._fit_pose_blend_shapes(), keypoint_regressor=self._fit_keypoint_regressor()
        )
        for index, registration in enumerate(self._registrations):
            registration.set_body(self._build_subject_body(index))
            unposed = unpose_observations(registration.body, registration.observations, registration.poses)
            self._shapes_mm[index] = fit_vertices(
                registration.body, self._shapes_mm[index], self._initial_shapes_mm[index], unposed
            )
            yield

    def _build_subject_body(self, subject_index: int) -> BodyModel:
        """Return the shared model with the current shape of subject `subject_index` as its template."""
        return replace(self._shared_body, v_template=self._shapes_mm[subject_index] / 1000)

    def _fit_pose_blend_shapes(self) -> np.ndarray:
        """Return new pose blend shapes, by ridge regression of the surface residuals on the pose features."""
        posedirs = self._shared_body.posedirs
        feature_count = posedirs.shape[2]
        normal_matrix = _BLEND_SHAPE_RIDGE_WEIGHT * np.eye(feature_count)
        right_hand_side = -_BLEND_SHAPE_RIDGE_WEIGHT * posedirs.reshape(-1, feature_count).T
        for registration in self._registrations:
            samples = [
                _compute_blend_shape_sample(registration.body, smpl, observation.surface)
                for observation, smpl in zip(registration.observations, registration.poses, strict=True)
                if observation.surface
            ]
            features, corrections_m = map(np.array, zip(*samples, strict=True))
            # A correction that all frames of a subject need belongs to its shape, so the features are centred.
            centred_features = features - features.mean(0)
            normal_matrix += centred_features.T @ centred_features
            right_hand_side += centred_features.T @ corrections_m
        update = np.linalg.solve(normal_matrix, right_hand_side).T.reshape(len(posedirs), -1)
        laplacian = build_graph_laplacian(self._shared_body.f)
        smoothing_matrix = sparse.eye_array(len(update)) + _BLEND_SHAPE_SMOOTHING_WEIGHT * laplacian
        # The result must be contiguous, or every later skinning call would copy it.
        smoothed_update = np.ascontiguousarray(splu(smoothing_matrix.tocsc()).solve(update), np.float32)
        return posedirs + smoothed_update.reshape(posedirs.shape)

    def _fit_keypoint_regressor(self) -> np.ndarray:
        """Return a new (16, vertices) keypoint regressor, by ridge regression towards the initial one.

        Each row keeps its nonzero entries. The vertices are centred, so that its weights still sum to 1.
        """
        initial_regressor = self._initial_body.keypoint_regressor
        supports = [np.flatnonzero(row) for row in initial_regressor]
        normal_matrices = [_REGRESSOR_RIDGE_WEIGHT_MM2 * np.eye(len(support)) for support in supports]
        right_hand_sides = [np.zeros(len(support)) for support in supports]
        for registration in self._registrations:
            body = registration.body
            for observation, smpl in zip(registration.observations, registration.poses, strict=True):
                posed_mm = 1000 * body.compute_skinning(smpl).apply_blend_transforms(body.v_template)
                for keypoint in np.flatnonzero(observation.confidence).tolist():
                    support_mm = posed_mm[supports[keypoint]]
                    centred_mm = support_mm - support_mm.mean(0)
                    residual_mm = observation.keypoints_mm[keypoint] - initial_regressor[keypoint] @ posed_mm
                    robust_weight = compute_barron_loss(residual_mm @ residual_mm, KEYPOINT_SCALE_MM)[1]
                    weight = observation.confidence[keypoint] * robust_weight
                    normal_matrices[keypoint] += weight * centred_mm @ centred_mm.T
                    right_hand_sides[keypoint] += weight * centred_mm @ residual_mm
        regressor = initial_regressor.copy()
        for keypoint, support in enumerate(supports):
            regressor[keypoint, support] += np.linalg.solve(normal_matrices[keypoint], right_hand_sides[keypoint])
        return regressor

    def _save_checkpoint(self) -> None:
        with open_atomic(self._checkpoint_path, "wb", is_private=False) as file:
            np.savez(
                file,
                *(registration.states for registration in self._registrations),  # stored as arr_0, arr_1, ...
                format_version=_CHECKPOINT_VERSION,
                fingerprint=self._input_checksums,
                skin_sums=self._surface_checksums,
                rounds_done=self.last_completed_round,
                shapes_mm=[self._initial_shapes_mm, self._shapes_mm],
                posedirs=self._shared_body.posedirs,
                keypoint_regressor=self._shared_body.keypoint_regressor,
            )

    def _load_checkpoint(self) -> None:
        path = self._checkpoint_path
        with np.load(path) as stored:
            if (version := stored.get("format_version", 1)) != _CHECKPOINT_VERSION:
                raise FileFormatError(
                    f"{path} has format_version {version}, but this release reads {_CHECKPOINT_VERSION};"
                    " delete it, or change --out"
                )
            # Older checkpoints have no surface checksums.
            surfaces_match = np.array_equal(stored.get("skin_sums", self._surface_checksums), self._surface_checksums)
            if not (surfaces_match and np.array_equal(stored["fingerprint"], self._input_checksums)):
                raise Refused(f"{path} belongs to another cohort or initial model; delete it, or change --out")
            self.last_completed_round = int(stored["rounds_done"])
            self._initial_shapes_mm, self._shapes_mm = stored["shapes_mm"]
            self._shared_body = replace(
                self._initial_body, posedirs=stored["posedirs"], keypoint_regressor=stored["keypoint_regressor"]
            )
            for index, registration in enumerate(self._registrations):
                registration.states = stored[f"arr_{index}"]


def _compute_blend_shape_sample(body: BodyModel, smpl: Smpl, observed: Surface) -> tuple[np.ndarray, np.ndarray]:
    """Return the pose features of `smpl`, and the flat T-pose vertex correction that moves `body` towards `observed`.

    The correction is one gradient step on the Chamfer distance, in metres.
    """
    skinning = body.compute_skinning(smpl)
    model_surface = compute_mesh_surface(1000 * skinning.pose_vertices(body.v_template), body.f)
    terms = linearize_chamfer_distance(model_surface, observed, FINE_LOSS_SCALES_MM[-1])
    mean_hessian_trace = np.trace(terms.hessians, axis1=1, axis2=2).mean()
    posed_correction_m = -terms.gradients / mean_hessian_trace / 1000
    return skinning.pose_features, np.einsum("vab,va->vb", skinning.linear, posed_correction_m).ravel()
