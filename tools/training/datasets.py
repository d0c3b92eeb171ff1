"""Endless sources of training volumes: simulated fetuses, and augmented real scans."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...proto import KEYPOINTS
from ...proto.keypoints import BRAIN, HEAD
from ...proto.transforms import normalize_vectors
from ...tracker.body.growth import REFERENCE_WEEKS, compute_growth_scales, estimate_head_scale
from ...tracker.body.model import BodyModel
from ...tracker.image.bias_field import correct_bias_field
from ...tracker.image.image import Image
from ..io.labels.joint_coord import RecordedMotion
from ..io.labels.landmarks import LabelledScan
from ..simulation import artefacts
from ..simulation.brain_atlas import BrainAtlas
from ..simulation.diffusion import DiffusionModel
from ..simulation.exam import LabelledImage, SimulatedExam, make_centred_grid
from ..simulation.motion import sample_motion
from ..simulation.series import SimulatedSeries
from ..simulation.tissues import DIFFUSION_RANGES, HIGH_CONTRAST_RANGES, LONG_ECHO_RANGES, TRAINING_RANGES
from ..skeletons.outliers import find_inlier_frames
from ..skeletons.variation import augment_keypoints
from .annotations import SoftPeaks
from .augmentation import BODY_AUGMENTATION, VOXEL_RANGE_MM, degrade_scan, distort_scan
from .distillation import TeacherTargets
from .pseudo_labels import mask_doubtful_labels

_ABSENT_OFFSET_MM = 1e4  # moves the labels of an empty uterus out of every crop
_HEAD_FIELD_OF_VIEW_MM = 175.0  # at a head scale of 1
_CONTRAST_PROBABILITIES = {TRAINING_RANGES: 0.74, LONG_ECHO_RANGES: 0.15, DIFFUSION_RANGES: 0.11}
_REAL_DIFFUSION_PROBABILITY = 0.12
_B_VALUE_RANGE = 300.0, 1100.0  # in s/mm²
_ATLAS_BRAIN_PROBABILITY = 0.6
_EMPTY_UTERUS_PROBABILITY = 0.03
_TIGHT_UTERUS_PROBABILITY = 0.35
_MAX_UTERUS_SHRINKAGE_MM = 9.0  # presses limbs into the uterine wall, as in most real third-trimester scans


class TrainingVolume(NamedTuple):
    """An augmented, bias-field corrected volume of the whole uterus."""

    scan: LabelledImage
    is_real: bool = False
    soft_peaks: SoftPeaks | None = None
    """In LPS mm, for a real scan that has a teacher."""


class SyntheticDataset:
    """Simulates fetuses in the poses of `motions`, with the brain shapes of the tissue labels `brain_segmentations`.

    Without `motions`, poses are drawn from the shipped prior. Without segmentations, brains are ellipsoids.
    """

    voxel_range_mm = VOXEL_RANGE_MM
    weeks_range = (18.0, 41.0)

    def __init__(self, motions: list[RecordedMotion], brain_segmentations: Sequence[Image] = ()) -> None:
        self.examples = motions
        series = [(motion.weeks, motion.keypoints_mm[find_inlier_frames(motion.keypoints_mm)]) for motion in motions]
        if not motions:
            poses_mm = sample_motion(BodyModel.load(), REFERENCE_WEEKS, np.random.default_rng(0), min_step=1.0)
            series = [(REFERENCE_WEEKS, np.array(list(islice(poses_mm, 2000))))]
        self._pose_series = [(weeks, frames_mm) for weeks, frames_mm in series if len(frames_mm)]
        self._atlases = [BrainAtlas(labels) for labels in brain_segmentations]

    def generate_volume(self, rng: np.random.Generator) -> TrainingVolume:
        """Return a new degraded volume of a whole uterus."""
        min_weeks, max_weeks = self.weeks_range
        weeks = rng.uniform(25, max_weeks) if rng.random() < 0.75 else rng.uniform(min_weeks, 26)
        keypoints_mm = self._draw_pose(weeks, rng)
        field_of_view_mm = _draw_field_of_view_mm(keypoints_mm, rng)
        is_empty = rng.random() < _EMPTY_UTERUS_PROBABILITY
        scan = self._simulate_scan(weeks, keypoints_mm, rng.normal(0, 12, 3), field_of_view_mm, is_empty, rng)
        return TrainingVolume(degrade_scan(scan, BODY_AUGMENTATION, False, rng))

    def generate_head(self, rng: np.random.Generator) -> LabelledImage:
        """Return a new image of a head and its surroundings, neither degraded nor bias-field corrected."""
        min_weeks, max_weeks = self.weeks_range
        weeks = rng.uniform(min_weeks, max_weeks if rng.random() < 0.75 else 26)
        keypoints_mm = self._draw_pose(weeks, rng)
        field_of_view_mm = np.full(3, _HEAD_FIELD_OF_VIEW_MM * compute_growth_scales(weeks).head)
        return self._simulate_scan(
            weeks, keypoints_mm, rng.normal(keypoints_mm[BRAIN], 3), field_of_view_mm, False, rng
        )

    def _simulate_scan(
        self,
        weeks: float,
        keypoints_mm: np.ndarray,
        centre_mm: np.ndarray,
        field_of_view_mm: np.ndarray,
        is_empty: bool,
        rng: np.random.Generator,
    ) -> LabelledImage:
        voxel_mm = _draw_acquired_voxel_mm(compute_growth_scales(weeks).head, rng)
        shape = tuple(int(side) for side in field_of_view_mm / voxel_mm)
        lps_from_voxel = make_centred_grid(centre_mm, shape, voxel_mm)
        scan = self._draw_exam(weeks, rng).acquire_image(keypoints_mm, shape, lps_from_voxel, is_empty)
        scan = distort_scan(scan, 0.5, rng)
        return replace(scan, keypoints_mm=scan.keypoints_mm + is_empty * _ABSENT_OFFSET_MM)

    def _draw_exam(self, weeks: float, rng: np.random.Generator) -> SimulatedExam:
        contrast_index = rng.choice(len(_CONTRAST_PROBABILITIES), p=list(_CONTRAST_PROBABILITIES.values()))
        tissue_ranges = list(_CONTRAST_PROBABILITIES)[contrast_index]
        has_atlas_brain = self._atlases and rng.random() < _ATLAS_BRAIN_PROBABILITY
        atlas = self._atlases[rng.integers(len(self._atlases))] if has_atlas_brain else None
        extra_fluid_mm = rng.uniform(0, np.interp(weeks, (20, 30), (28, 3)))
        if rng.random() < _TIGHT_UTERUS_PROBABILITY:
            extra_fluid_mm -= rng.uniform(0, _MAX_UTERUS_SHRINKAGE_MM)
        return SimulatedExam(int(rng.integers(2**62)), weeks, np.zeros(3), tissue_ranges, atlas, extra_fluid_mm)

    def _draw_pose(self, weeks: float, rng: np.random.Generator) -> np.ndarray:
        recorded_weeks, frames_mm = self._pose_series[rng.integers(len(self._pose_series))]
        return augment_keypoints(rng.choice(frames_mm), recorded_weeks, weeks, rng)


class EasySyntheticDataset(SyntheticDataset):
    """The easier task of `--clear`: the single protocol of Xu et al. 2019, with high tissue contrast."""

    voxel_range_mm = (3.0, 3.0)
    weeks_range = (25.0, 38.9)

    def generate_volume(self, rng: np.random.Generator) -> TrainingVolume:
        """Return a new volume of a whole uterus, without degradations."""
        weeks = rng.uniform(*self.weeks_range)
        voxel_mm = np.full(3, self.voxel_range_mm[0])
        keypoints_mm = self._draw_pose(weeks, rng)
        shape = tuple(int(side) for side in _draw_field_of_view_mm(keypoints_mm, rng) / voxel_mm)
        exam = SimulatedExam(int(rng.integers(2**62)), weeks, np.zeros(3), HIGH_CONTRAST_RANGES)
        scan = exam.acquire_image(keypoints_mm, shape, make_centred_grid(np.zeros(3), shape, voxel_mm))
        return TrainingVolume(replace(scan, image=correct_bias_field(scan.image)))


class RealDataset:
    """Augments the labelled `scans`. `teacher_targets`, if given, has one entry for each of them."""

    def __init__(self, scans: list[LabelledScan], teacher_targets: Sequence[TeacherTargets | None] = ()) -> None:
        self.examples = scans
        self._teacher_targets = list(teacher_targets) or len(scans) * [None]
        # The scans of one exam show the same fetus, so each of them is drawn less often.
        scan_counts = Counter(scan.exam for scan in scans)
        self._sampling_weights = np.array(
            [scan_counts[scan.exam] ** -0.6 * (0.6 if scan.doubtful.any() else 1) for scan in scans]
        )
        self._has_head_labels = np.array([np.isfinite(mask_doubtful_labels(scan)[HEAD]).all() for scan in scans])
        self.has_head_labels = bool(self._has_head_labels.any())

    def generate_volume(self, rng: np.random.Generator) -> TrainingVolume:
        """Return a random scan, distorted and degraded."""
        index = _draw_index(self._sampling_weights, rng)
        scan, teacher = self._convert_scan(index), self._teacher_targets[index]
        image = Image(np.array(scan.image.data, np.float32, order="C"), scan.image.lps_from_voxel)
        scan = replace(scan, image=image)
        if teacher:
            # The soft peaks follow the keypoints as extra rows, so that every augmentation moves them too.
            points_mm = np.vstack([teacher.keypoints_mm, teacher.soft_peaks.positions_mm.reshape(-1, 3)])
            body_mask = teacher.body_mask.resample_to_grid(image.lps_from_voxel, image.data.shape)
            scan = replace(scan, keypoints_mm=points_mm, body_mask=body_mask)
        scan = degrade_scan(_augment_acquisition(scan, rng), BODY_AUGMENTATION, True, rng)
        keypoints_mm, peaks_mm = np.split(scan.keypoints_mm, [len(KEYPOINTS)])
        soft_peaks = None
        if teacher:
            masses = teacher.soft_peaks.masses
            soft_peaks = SoftPeaks(peaks_mm.reshape(*masses.shape, 3), masses)
        return TrainingVolume(replace(scan, keypoints_mm=keypoints_mm), True, soft_peaks)

    def generate_head(self, rng: np.random.Generator) -> LabelledImage:
        """Return the distorted head region of a random scan whose brain and eyes are labelled."""
        scan = self._convert_scan(_draw_index(self._sampling_weights * self._has_head_labels, rng))
        field_of_view_mm = np.full(3, _HEAD_FIELD_OF_VIEW_MM * scan.head_scale)
        head_region = scan.image.crop_around(scan.keypoints_mm[BRAIN], field_of_view_mm)
        scan = replace(scan, image=head_region)
        if rng.random() < _REAL_DIFFUSION_PROBABILITY:
            direction = normalize_vectors(rng.standard_normal(3))
            b_value = rng.uniform(*_B_VALUE_RANGE)
            scan = replace(scan, image=DiffusionModel(scan).compute_weighted_image(b_value, direction))
        return _augment_acquisition(scan, rng)

    def _convert_scan(self, index: int) -> LabelledImage:
        scan = self.examples[index]
        keypoints_mm = mask_doubtful_labels(scan)
        # The age and the labels each give the head scale to about 5%.
        scale_from_age = compute_growth_scales(scan.estimated_weeks).head
        head_scale = float(np.nanmean([scale_from_age, scale_from_age, estimate_head_scale(keypoints_mm)]))
        return LabelledImage(Image(scan.volume.data, scan.volume.lps_from_voxel), keypoints_mm, head_scale)


@cache
def simulate_calibration_scans() -> list[tuple[Image, np.ndarray]]:
    """Return bias-field corrected images and their keypoints, on which the ranges for int8 inference are measured."""
    frames = (frame for seed in range(8) for frame in SimulatedSeries(1, seed))
    return [(correct_bias_field(Image(volume.data, volume.lps_from_voxel)), truth_mm) for volume, truth_mm in frames]


def _draw_index(weights: np.ndarray, rng: np.random.Generator) -> int:
    return int(rng.choice(len(weights), p=weights / weights.sum()))


def _draw_field_of_view_mm(keypoints_mm: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.ptp(keypoints_mm, axis=0) + rng.uniform(100, 170, 3)


def _draw_acquired_voxel_mm(head_scale: float, rng: np.random.Generator) -> np.ndarray:
    """Return a high-resolution voxel size, which `degrade_scan` may then downsample."""
    if head_scale < 0.8 or rng.random() < 0.15:
        in_plane_mm = rng.uniform(2.6, 3.6) * min(head_scale, 1)
        return in_plane_mm * np.array([1, 1, rng.choice([1, rng.uniform(1, 1.6)])])
    return np.array([3, 3, 3 if rng.random() < 0.67 else 4.5])


def _augment_acquisition(scan: LabelledImage, rng: np.random.Generator) -> LabelledImage:
    """Add distortion, a coil bias field and spin history to the real `scan`, whose image is modified in place."""
    scan = distort_scan(scan, 1.0, rng)
    artefacts.apply_coil_sensitivity(scan.image.data, rng, 0.4)
    artefacts.add_spin_history(scan.image.data, rng)
    return scan
