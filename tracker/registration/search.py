"""A multi-start search for the head's pose in one image, which also measures how distinct the best pose is."""

from collections.abc import Iterable
from math import hypot

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto.transforms import (
    LEFT_RIGHT_MIRROR,
    compute_pose_distance,
    compute_rotation_angle_deg,
    interpolate_rigid,
    make_affine,
)
from .filtering import FilteredImage
from .reference import CAPTURE_STAGE, COARSE_STAGE, FINE_STAGE, Reference, Stage
from .rigid import RegistrationResult

# Rotations of 30 degrees about each axis, which extend the capture range of the registration to about 60 degrees.
_NEARBY_ROTATIONS = [
    make_affine(Rotation.from_rotvec(30 * axis, degrees=True).as_matrix(), np.zeros(3))
    for axis in np.r_[np.eye(3), -np.eye(3)]
]
# The head's principal axes in the head frame, as measured from the wrong optima of real heads against the atlas.
_HEAD_FROM_PRINCIPAL = make_affine(Rotation.from_euler("x", -22, degrees=True).as_matrix(), np.array([0.0, -3, 1]))
ROTATIONS_BY_180_DEG = [
    _HEAD_FROM_PRINCIPAL @ np.diag([*signs, 1]) @ np.linalg.inv(_HEAD_FROM_PRINCIPAL) for signs in 2 * np.eye(3) - 1
]
"""The head is nearly an ellipsoid, so the strongest wrong optima are rotations by 180 degrees about its axes."""
_SAME_OPTIMUM_DEG = 20.0
_MIN_CAPTURED_CORRELATION = 0.75
# A noisy image is refined with all of its voxels.
_MAX_NOISY_CORRELATION = 0.65
_DENSE_STAGE = FINE_STAGE._replace(max_sample_count=30000)
# Diffusion contrast is predictable only inside the skull.
_OTHER_CONTRAST_COARSE_STAGE = COARSE_STAGE._replace(roi_scale=1.0, max_sample_count=3000, max_iterations=15)
_OTHER_CONTRAST_FINE_STAGE = _DENSE_STAGE._replace(roi_scale=0.9, max_iterations=16)
# The fine ROI includes the skull of a head of the estimated scale. If the head is smaller, static tissue in that ROI
# biases the rotation towards zero. The inner ROI is less precise, so it replaces it only if the two disagree.
_INNER_ROI_SCALE = 1.05
_MAX_INNER_DISAGREEMENT_DEG = 3.5
# The two copies of a double image.
_MAX_COPY_CORRELATION = 0.85  # one copy explains no more of the image
_MIN_COPY_DISTANCE_MM = 4.0
_MIN_COPY_CORRELATION_RATIO = 0.75
_COPY_SD_FRACTION = 0.05  # of their distance, which is added to the least-squares SD


class PoseSearch:
    """Collects the local optima of the registration of `image` to `reference`, starting at the 4x4 `initial_pose`.

    `has_other_contrast` selects the stages for a pair of images of which one has a predicted diffusion contrast.
    """

    def __init__(
        self, reference: Reference, image: FilteredImage, initial_pose: np.ndarray, has_other_contrast: bool = False
    ) -> None:
        self.has_other_contrast = has_other_contrast
        self._coarse_stage = _OTHER_CONTRAST_COARSE_STAGE if has_other_contrast else COARSE_STAGE
        self.fine_stage = _OTHER_CONTRAST_FINE_STAGE if has_other_contrast else FINE_STAGE
        self.reference = reference
        self.image = image
        self.has_two_copies = False
        """Whether `result` is the midpoint of a double image. Reading `result` updates it."""
        self.inner_sd_deg = np.inf
        """The least-squares SD of the rotation in the inner ROI. Reading `result` updates it."""
        self._optima: list[RegistrationResult] = []
        """The coarse results, the best-correlated first."""
        self._refined: RegistrationResult | None = None
        self.add_start(initial_pose)

    @property
    def result(self) -> RegistrationResult:
        """The best-correlated optimum, after refinement."""
        self._refined = self._refined or self._refine_optimum(self._optima[0])
        return self._refined

    @property
    def margin(self) -> float:
        """The correlation by which the best optimum exceeds every one of another orientation that has been found."""
        second_best = self._find_second_best_optimum()
        return self._optima[0].correlation - (second_best.correlation if second_best else 0)

    def list_distinct_poses(self) -> list[np.ndarray]:
        """Return the best 4x4 pose, and the best one of another orientation if there is one."""
        return [optimum.lps_from_head for optimum in (self._optima[0], self._find_second_best_optimum()) if optimum]

    def measure_intracranial_correlation(self) -> float:
        """Return the correlation of `result` in the smaller ROI that a search with `has_other_contrast` uses."""
        stage = _OTHER_CONTRAST_FINE_STAGE._replace(max_iterations=3)
        return self.reference.run_stages(self.image, self.result.lps_from_head, [stage]).correlation

    def measure_mirror_margin(self) -> float:
        """Return the correlation by which `result` exceeds the registration of its left-right mirror image."""
        mirrored_pose = self.result.lps_from_head @ LEFT_RIGHT_MIRROR
        mirrored = PoseSearch(self.reference, self.image, mirrored_pose, self.has_other_contrast)
        return self.result.correlation - mirrored.result.correlation

    def add_start(self, initial_pose: np.ndarray) -> None:
        """Register from the 4x4 `initial_pose`. Unless that matches well, repeat it with a wider capture range.

        The capture stage is not the only attempt, because a saturation band or a void can lead it away from the head.
        """
        direct = self.reference.run_stages(self.image, initial_pose, [self._coarse_stage])
        self._add_optima([direct])
        if direct.correlation < _MIN_CAPTURED_CORRELATION:
            self._add_optima([self.reference.run_stages(self.image, initial_pose, [CAPTURE_STAGE, self._coarse_stage])])

    def add_surrounding_starts(self, initial_pose: np.ndarray) -> None:
        """Register from rotations of the 4x4 `initial_pose`, and then from 180° rotations of the best optimum."""
        self._add_rotated_starts(initial_pose, _NEARBY_ROTATIONS)
        self._add_rotated_starts(self._optima[0].lps_from_head, ROTATIONS_BY_180_DEG)

    def _find_second_best_optimum(self) -> RegistrationResult | None:
        best, *others = self._optima
        for other in others:
            if compute_rotation_angle_deg(best.lps_from_head, other.lps_from_head) > _SAME_OPTIMUM_DEG:
                return other
        return None

    def _refine_optimum(self, coarse: RegistrationResult) -> RegistrationResult:
        reference, image, self.has_two_copies = self.reference, self.image, False
        if self.has_other_contrast:
            result = reference.run_stages(image, coarse.lps_from_head, [self.fine_stage])
            self.inner_sd_deg = result.sd_deg
            return result
        stage = FINE_STAGE if coarse.correlation > _MAX_NOISY_CORRELATION else _DENSE_STAGE
        result = reference.run_stages(image, coarse.lps_from_head, [stage])
        inner_stage = stage._replace(roi_scale=_INNER_ROI_SCALE, max_sample_count=stage.max_sample_count // 2)
        inner = reference.run_stages(image, result.lps_from_head, [inner_stage])
        self.inner_sd_deg = inner.sd_deg
        if compute_rotation_angle_deg(inner.lps_from_head, result.lps_from_head) > _MAX_INNER_DISAGREEMENT_DEG:
            result = inner._replace(correlation=result.correlation)  # the thresholds apply to the fine ROI
        return result if result.correlation > _MAX_COPY_CORRELATION else self._resolve_double_image(result, stage)

    def _resolve_double_image(self, result: RegistrationResult, stage: Stage) -> RegistrationResult:
        """Return `result` of `stage` or, if it is one copy of a double image, their midpoint with a larger SD."""
        reference, image, pose = self.reference, self.image, result.lps_from_head
        if (copy_pose := reference.double_image_detector.find_second_copy(image, pose)) is None:
            return result
        other = reference.run_stages(image, copy_pose, [self._coarse_stage, stage])
        distance_mm, angle_deg = compute_pose_distance(pose, other.lps_from_head)
        is_distinct = distance_mm > _MIN_COPY_DISTANCE_MM and angle_deg < _SAME_OPTIMUM_DEG
        if not is_distinct or other.correlation < _MIN_COPY_CORRELATION_RATIO * result.correlation:
            return result
        self.has_two_copies = True
        # Interpolate the relative motion, because the poses are reflections in a search for the mirror image.
        midpoint = pose @ interpolate_rigid(np.eye(4), np.linalg.solve(pose, other.lps_from_head), 0.5)
        return result._replace(lps_from_head=midpoint, sd_mm=hypot(result.sd_mm, _COPY_SD_FRACTION * distance_mm))

    def _add_rotated_starts(self, pose: np.ndarray, rotations: Iterable[np.ndarray]) -> None:
        initial_poses = (pose @ rotation for rotation in rotations)
        self._add_optima(self.reference.run_stages(self.image, start, [self._coarse_stage]) for start in initial_poses)

    def _add_optima(self, results: Iterable[RegistrationResult]) -> None:
        previous_best = self._optima[:1]
        self._optima += results
        self._optima.sort(key=lambda result: -result.correlation)
        if previous_best and previous_best[0] is not self._optima[0]:
            self._refined = None
