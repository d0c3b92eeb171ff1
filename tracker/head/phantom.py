"""Tracks any rigid object in place of a head, by registration alone, for commissioning a sequence."""

import numpy as np
from scipy.spatial.transform import Rotation

from ...proto import HeadMotion, Part, Volume
from ...proto.transforms import compute_rotation_angle_deg, make_affine, transform_points
from ..frame import FrameContext
from ..image.saturation_bands import BandCorrectedImage
from ..registration.filtering import SMOOTHED, FilteredImage, filter_image
from ..registration.reference import CAPTURE_STAGE, COARSE_STAGE, FINE_STAGE, UNFILTERED_STAGES, Reference, Stage
from ..registration.rigid import RegistrationResult
from ..registration.roi import ROI_RADII_MM
from .result import HeadResult

_FOREGROUND_THRESHOLD = 0.3  # relative to the 99.5th percentile of the intensities
_FOREGROUND_FRACTION_RANGE = 0.002, 0.6  # of all voxels; pure noise exceeds the upper limit
_ROI_MARGIN = 1.2  # the ROI's radius over the object's, so that the edges lie well inside it
_MIN_CORRELATION = 0.85
_MAX_SD_DEG = 1.0  # rejects a sphere or a cylinder, whose rotation is not observable

# The orientation search tries all 24 alignments of the object's principal axes with those in the reference. A symmetry
# maps principal axes onto principal axes, so these alignments also contain the poses that could be mistaken for it.
_AXIS_ALIGNMENTS = [make_affine(rotation, np.zeros(3)) for rotation in Rotation.create_group("O").as_matrix()]
# The axes are undefined if two principal moments are nearly equal. The search then adds 60 evenly spread orientations.
_MIN_MOMENT_RATIO = 1.15
_UNIFORM_ROTATIONS = [make_affine(rotation, np.zeros(3)) for rotation in Rotation.create_group("I").as_matrix()]
_REFINED_CANDIDATE_COUNT = 6
# A robust fit would discard as outliers the very features that break a symmetry, so optima are ranked by least squares.
_RANKING_STAGE = Stage(SMOOTHED, roi_scale=1.0, max_sample_count=4500, max_iterations=3, is_robust=False)
_SAME_ORIENTATION_DEG = 10.0
_MAX_RIVAL_DEFICIT_RATIO = 1.3  # an orientation whose 1 - correlation is within this ratio of the best one's is a rival
# Among rivals, the nearest to the previous pose is accepted only if it is this near and all others are this far.
_MAX_SYMMETRIC_STEP_DEG = 45.0
_MIN_RIVAL_STEP_DEG = 135.0


class PhantomTracker:
    """Has the interface of `HeadTracker`. The phantom's frame starts at its centroid, with the axes of LPS."""

    def __init__(self) -> None:
        self._reference: Reference | None = None
        self._reference_index = 0
        self._needs_reference = True
        self._lps_from_phantom = np.eye(4)
        self._principal_from_phantom = np.eye(4)

    def request_new_reference(self) -> None:
        """Make the next volume that contains an object the reference."""
        self._needs_reference = True

    def update_head(self, frame: FrameContext) -> HeadResult:
        """Return the phantom's pose in `frame`."""
        foreground_mm = _find_foreground_mm(frame.volume)
        if foreground_mm is None:
            return HeadResult.from_cause("no_phantom")
        image = BandCorrectedImage(frame.normalized_image, [])
        head = self._register_phantom(image, foreground_mm)
        if self._needs_reference:
            head = self._create_reference(image, head, foreground_mm, frame.volume.index)
        if head.is_valid:
            self._lps_from_phantom = head.lps_from_head
        frame.timer.record_stage("head")
        return head

    def _register_phantom(self, image: BandCorrectedImage, foreground_mm: np.ndarray) -> HeadResult:
        if self._reference is None:
            return HeadResult.from_cause("not_registered")
        filtered = filter_image(image, foreground_mm.mean(0), self._reference.head_scale)
        results = _find_distinct_optima(self._reference, filtered, self._list_initial_poses(foreground_mm))
        result = _resolve_symmetry(results, self._lps_from_phantom)
        if result is None:
            return HeadResult.from_cause("evidence_disagrees")
        # A phantom has strong edges and no anatomy, so the unfiltered images give the most precise pose.
        result = self._reference.run_stages(filtered, result.lps_from_head, UNFILTERED_STAGES)
        if result.correlation < _MIN_CORRELATION or result.sd_deg > _MAX_SD_DEG:
            return HeadResult.from_cause("not_registered")
        part = Part(True, result.lps_from_head, result.sd_mm, result.sd_deg)
        return HeadResult(part, HeadMotion(self._reference_index, registered=True))

    def _list_initial_poses(self, foreground_mm: np.ndarray) -> list[np.ndarray]:
        lps_from_principal, moments = _compute_principal_frame(foreground_mm)
        previous = make_affine(self._lps_from_phantom[:3, :3], lps_from_principal[:3, 3])
        poses = [lps_from_principal @ alignment @ self._principal_from_phantom for alignment in _AXIS_ALIGNMENTS]
        are_axes_defined = np.all(moments[1:] > _MIN_MOMENT_RATIO * moments[:-1])
        return poses + ([previous] if are_axes_defined else [previous @ rotation for rotation in _UNIFORM_ROTATIONS])

    def _create_reference(
        self, image: BandCorrectedImage, registered: HeadResult, foreground_mm: np.ndarray, index: int
    ) -> HeadResult:
        centroid_mm = foreground_mm.mean(0)
        part = registered.part if registered.is_valid else Part(True, make_affine(np.eye(3), centroid_mm))
        head = HeadResult(part, HeadMotion(index, registered.is_valid), old_from_new=np.eye(4))
        radius_mm = np.percentile(np.linalg.norm(foreground_mm - centroid_mm, axis=1), 99)
        self._reference = Reference(image, head.lps_from_head, _ROI_MARGIN * radius_mm / ROI_RADII_MM.min())
        self._principal_from_phantom = np.linalg.solve(_compute_principal_frame(foreground_mm)[0], head.lps_from_head)
        self._reference_index = index
        self._needs_reference = False
        return head


def _compute_principal_frame(points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the right-handed 4x4 frame of the principal axes of the (N, 3) `points_mm`, and the ascending moments."""
    centroid_mm = points_mm.mean(0)
    moments, axes = np.linalg.eigh((points_mm - centroid_mm).T @ (points_mm - centroid_mm))
    return make_affine(axes * np.sign(np.linalg.det(axes)), centroid_mm), moments


def _find_distinct_optima(
    reference: Reference, image: FilteredImage, initial_poses: list[np.ndarray]
) -> list[RegistrationResult]:
    """Register `image` from each of the 4x4 `initial_poses`, and return the best distinct optima, the best first."""
    coarse_results = [reference.run_stages(image, pose, [CAPTURE_STAGE, COARSE_STAGE]) for pose in initial_poses]
    results: list[RegistrationResult] = []
    for coarse in sorted(coarse_results, key=lambda result: -result.correlation):
        if len(results) < _REFINED_CANDIDATE_COUNT and _is_distinct(coarse, results):
            stages = CAPTURE_STAGE, COARSE_STAGE, FINE_STAGE, _RANKING_STAGE
            refined = reference.run_stages(image, coarse.lps_from_head, stages)
            results += [refined] if _is_distinct(refined, results) else []
    return sorted(results, key=lambda result: -result.correlation)


def _is_distinct(result: RegistrationResult, others: list[RegistrationResult]) -> bool:
    angles_deg = (compute_rotation_angle_deg(result.lps_from_head, other.lps_from_head) for other in others)
    return all(angle_deg > _SAME_ORIENTATION_DEG for angle_deg in angles_deg)


def _resolve_symmetry(results: list[RegistrationResult], previous_pose: np.ndarray) -> RegistrationResult | None:
    """Return the pose among `results`, which are sorted best first, or None if a symmetry leaves it ambiguous."""
    max_deficit = _MAX_RIVAL_DEFICIT_RATIO * (1 - results[0].correlation) + 0.002
    rivals = [result for result in results if 1 - result.correlation <= max_deficit]
    if len(rivals) == 1:
        return rivals[0]
    steps_deg = np.array([compute_rotation_angle_deg(rival.lps_from_head, previous_pose) for rival in rivals])
    nearest, second_nearest = steps_deg.argsort()[:2]
    is_resolved = steps_deg[nearest] < _MAX_SYMMETRIC_STEP_DEG and steps_deg[second_nearest] > _MIN_RIVAL_STEP_DEG
    return rivals[nearest] if is_resolved else None


def _find_foreground_mm(volume: Volume) -> np.ndarray | None:
    """Return the (N, 3) LPS positions of the object's voxels, or None if no object is brighter than the background."""
    is_foreground = volume.data > _FOREGROUND_THRESHOLD * np.percentile(volume.data, 99.5)
    min_fraction, max_fraction = _FOREGROUND_FRACTION_RANGE
    if not min_fraction < is_foreground.mean() < max_fraction:
        return None
    return transform_points(volume.lps_from_voxel, np.argwhere(is_foreground))
