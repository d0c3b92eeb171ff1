"""Offline registration of a body model to a series: one shape, and temporally regularized poses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ....proto import Refused, Smpl
from ....proto.keypoints import HEAD
from ....tracker.body.fitter import BodyFitter
from ....tracker.body.model import BodyModel
from ....tracker.body.rig import convert_smpl_to_state, convert_state_to_smpl
from .chamfer import COARSE_LOSS_SCALES_MM, FINE_LOSS_SCALES_MM, linearize_chamfer_distance
from .observations import Observation
from .pose_optimizer import PoseOptimizer, add_extremity_angles
from .surfaces import compute_mesh_surface
from .unposing import fit_betas, unpose_observations

_MIN_KEYPOINT_COUNT = 3  # per frame; fewer cannot constrain the root pose
_MAX_WARM_UP_FRAMES = 30
_MAX_HEAD_RESIDUAL_MM = 10.0  # a larger residual of a validated head keypoint means that body keypoints are wrong
_MAX_COVERAGE_FRAMES = 12
_MAX_MATCH_DISTANCE_MM = 4.0  # from a vertex to a mask surface that it matches
_MAX_INTERPOLATION_INTERVAL = 6  # in volumes, between the two detections on either side of a gap
_INTERPOLATED_CONFIDENCE = 0.05
_SUBJECT_SHAPE_SD_RATIO = 0.05  # the shape SD of a subject-specific model, relative to the population's


class BodyRegistration:
    """The state of one series' registration. Iterate over `run_stages` to complete it."""

    def __init__(self, body: BodyModel, observations: Sequence[Observation], weeks: float | None = None) -> None:
        """Initialize the shape and the poses by running the online fit of `body` on `observations`.

        `weeks` is the gestational age for the shape prior. Frames with too few keypoints are dropped, and `Refused` is
        raised if none remains.
        """
        self._weeks = weeks
        fitter = BodyFitter(body)
        observations = [_remove_conflicting_keypoints(fitter, observation, weeks) for observation in observations]
        fitter.reset(weeks)
        # Let the shape converge on a subset first, so that the first frames are fitted with it too.
        for observation in observations[:: len(observations) // _MAX_WARM_UP_FRAMES + 1]:
            fitter.fit_keypoints(observation.keypoints_mm, observation.confidence)
        fitter.reset_pose()

        self.observations: list[Observation] = []
        """The observations that could be fitted."""
        self._interpolated_observations: list[Observation] = []
        initial_poses: list[Smpl] = []
        for observation, interpolated in zip(observations, _interpolate_gaps(observations), strict=True):
            if np.count_nonzero(observation.confidence) < _MIN_KEYPOINT_COUNT:
                continue
            if fit := fitter.fit_keypoints(interpolated.keypoints_mm, interpolated.confidence):
                self.observations.append(observation)
                self._interpolated_observations.append(interpolated)
                initial_poses.append(fit.smpl)
        if not initial_poses:
            raise Refused(f"no frame has the {_MIN_KEYPOINT_COUNT} detected keypoints that a fit requires")

        self.set_body(body)
        self.states = np.array([convert_smpl_to_state(self._optimizer.rig, smpl) for smpl in initial_poses])
        """Shape (frames, state size): the pose of each frame, followed by the shared betas."""
        self.betas = initial_poses[-1].betas

    def set_body(self, body: BodyModel) -> None:
        """Replace the model by `body`, which must have the same skeleton. The states are kept."""
        self.body = body
        self._optimizer = PoseOptimizer(add_extremity_angles(body))

    @property
    def betas(self) -> np.ndarray:
        """The shape coefficients that all frames share."""
        return self.states[0, self._optimizer.first_beta_index :].copy()

    @betas.setter
    def betas(self, betas: np.ndarray) -> None:
        self.states[:, self._optimizer.first_beta_index :] = betas

    @property
    def poses(self) -> list[Smpl]:
        """The SMPL parameters for each of `observations`."""
        return [convert_state_to_smpl(self._optimizer.rig, state) for state in self.states]

    @property
    def keypoints_mm(self) -> np.ndarray:
        """The fitted keypoints, with shape (frames, 16, 3)."""
        return np.array([self._optimizer.compute_keypoints_mm(state) for state in self.states])

    def run_stages(self) -> Iterator[str]:
        """Run the registration, and yield the name of each stage when it has finished."""
        for loss_scales_mm in COARSE_LOSS_SCALES_MM, FINE_LOSS_SCALES_MM:
            self._fit_poses_and_shape(loss_scales_mm)
            yield "joint fit"
        if any(observation.surface for observation in self.observations):
            unposed = unpose_observations(self.body, self.observations, self.poses)
            self.betas = fit_betas(self.body, self.betas, unposed, self._weeks)
            yield "unposing"
        self.fit_poses(FINE_LOSS_SCALES_MM)
        yield "pose"

    def fit_poses(self, loss_scales_mm: tuple[float, ...]) -> None:
        """Refine every pose with the shape fixed, taking one Gauss-Newton step for each of `loss_scales_mm`."""
        padded_mm = np.pad(self.keypoints_mm, ((1, 1), (0, 0), (0, 0)), "reflect")
        neighbour_means_mm = (padded_mm[:-2] + padded_mm[2:]) / 2
        results = [
            self._optimizer.refine_pose(observation, state, neighbour_mean_mm, loss_scales_mm)
            for observation, state, neighbour_mean_mm in zip(
                self._interpolated_observations, self.states, neighbour_means_mm, strict=True
            )
        ]
        self.states, self._shape_hessians, self._shape_gradients = map(np.array, zip(*results, strict=True))

    def estimate_betas_per_frame(self) -> np.ndarray:
        """Return the (frames, betas) shapes that one Newton step on each single frame gives. Call after `fit_poses`."""
        _, prior_precision = self.body.compute_shape_prior(self._weeks)
        steps = np.linalg.solve(self._shape_hessians + prior_precision, self._shape_gradients[..., None])[..., 0]
        return self.betas - steps

    def find_matched_vertices(self) -> np.ndarray:
        """Return the (vertices,) flags of the vertices that lie on the mask surface of any frame, as fitted."""
        is_matched = np.zeros(len(self.body.weights), bool)
        frames = [
            (item.surface, smpl) for item, smpl in zip(self.observations, self.poses, strict=True) if item.surface
        ]
        for mask_surface, smpl in frames[:: len(frames) // _MAX_COVERAGE_FRAMES + 1]:
            model_surface = compute_mesh_surface(1000 * self.body.vertices(smpl), self.body.f)
            is_matched |= linearize_chamfer_distance(model_surface, mask_surface, _MAX_MATCH_DISTANCE_MM).is_matched
        return is_matched

    def build_subject_model(self) -> BodyModel:
        """Return a subject-specific body model: its mean is the registered shape, and its shape variance is small."""
        return replace(
            self.body,
            v_template=self.body.compute_shaped_vertices(self.betas).astype(np.float32),
            shapedirs=_SUBJECT_SHAPE_SD_RATIO * self.body.shapedirs,
            betas_by_week=np.zeros_like(self.body.betas_by_week),
            beta_covariance=np.eye(len(self.betas)),
        )

    def _fit_poses_and_shape(self, loss_scales_mm: tuple[float, ...]) -> None:
        """Refine the poses, then take one Newton step on the shared betas."""
        self.fit_poses(loss_scales_mm)
        prior_mean, prior_precision = self.body.compute_shape_prior(self._weeks)
        gradient = self._shape_gradients.sum(0) + prior_precision @ (self.betas - prior_mean)
        self.betas -= np.linalg.solve(self._shape_hessians.sum(0) + prior_precision, gradient)


def _remove_conflicting_keypoints(fitter: BodyFitter, observation: Observation, weeks: float | None) -> Observation:
    """Return `observation`, without its body keypoints if they pull the fit of `fitter` away from a valid head.

    A hand next to the face can be detected as a shoulder. The surface fit cannot recover from such a start.
    """
    if not (observation.has_valid_head and observation.surface):
        return observation
    fitter.reset(weeks)
    fit = fitter.fit_keypoints(observation.keypoints_mm, observation.confidence)
    is_conflicting = fit is not None and np.any(fit.residual_mm[HEAD] > _MAX_HEAD_RESIDUAL_MM)
    return observation.remove_body_keypoints() if is_conflicting else observation


def _interpolate_gaps(observations: Sequence[Observation]) -> list[Observation]:
    """Return copies of `observations` with each short gap in a keypoint linearly interpolated, at a low confidence."""
    volume_indices = np.array([observation.index for observation in observations])
    confidence = np.array([observation.confidence for observation in observations])
    keypoints_mm = np.array([observation.keypoints_mm for observation in observations])
    for keypoint, is_detected in enumerate(confidence.T > 0):
        if not is_detected.any():
            continue
        detected_indices = volume_indices[is_detected]
        intervals = np.diff(detected_indices, prepend=-np.inf, append=np.inf)
        enclosing_intervals = intervals[np.searchsorted(detected_indices, volume_indices)]
        is_interpolated = ~is_detected & (enclosing_intervals <= _MAX_INTERPOLATION_INTERVAL)
        for coordinate_mm in keypoints_mm[:, keypoint].T:
            coordinate_mm[is_interpolated] = np.interp(
                volume_indices[is_interpolated], detected_indices, coordinate_mm[is_detected]
            )
        confidence[is_interpolated, keypoint] = _INTERPOLATED_CONFIDENCE
    return [
        replace(observation, keypoints_mm=keypoints_mm[row], confidence=confidence[row])
        for row, observation in enumerate(observations)
    ]
