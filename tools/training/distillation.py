"""Soft targets for real scans from a symmetry-averaged teacher, cached on disk.

The teacher's heatmaps are stored as Gaussian mixtures. Unlike voxel arrays, these pass through every spatial
augmentation without interpolation, and render to targets as sharp as those of labels.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ...engines.runtimes.registry import NETWORK_FILE
from ...proto.pose import get_keypoint_array
from ...tracker import Tracker
from ...tracker.body.growth import compute_growth_scales
from ...tracker.image.bias_field import correct_bias_field
from ...tracker.image.image import Image
from ...tracker.image.network_grid import compute_scale_factor, crop_network_input
from ...tracker.keypoints.channels import CLASS_OF_KEYPOINT, KEYPOINT_CLASSES
from ...tracker.keypoints.confidence import MIN_VALID_CONFIDENCE
from ...tracker.keypoints.network_outputs import NetworkOutputs, run_keypoint_network
from ...tracker.manifest import Manifest
from ...tracker.timer import StageTimer
from ..io.labels.landmarks import LabelledScan
from ..io.output_files import open_atomic
from .annotations import SOFT_PEAK_COUNT, SoftPeaks
from .pseudo_labels import add_pseudo_labels, contradicts_labels, load_teacher, mask_doubtful_labels

_CROP_MARGIN_MM = 70.0  # around the teacher's skeleton, so that a limb that it misplaced is still inside
_SAME_PEAK_MM = 12.0  # a peak this near a label of its class is that label


class TeacherTargets(NamedTuple):
    """What a teacher adds to the labels of one scan. Positions are in LPS mm."""

    keypoints_mm: np.ndarray
    """(16, 3): the scan's reliable labels and the teacher's confident keypoints; NaN for the others."""
    soft_peaks: SoftPeaks
    body_mask: Image
    """The probability that each voxel is inside the fetus."""


def load_teacher_targets(
    model_directory: Path, scans: Sequence[LabelledScan], cache_directory: Path
) -> Iterator[TeacherTargets | None]:
    """Yield the targets of the teacher in `model_directory` for each of `scans`, or None where it finds no fetus.

    The teacher runs only on scans that `cache_directory` does not hold for the same weights, voxels and labels.
    """
    Manifest.load(model_directory)  # raises a clear error for a directory that holds no model
    weights_hash = sha256((model_directory / NETWORK_FILE).read_bytes()).digest()
    get_teacher = cache(lambda: load_teacher(model_directory))
    cache_directory.mkdir(parents=True, exist_ok=True)
    for scan in scans:
        labels = np.r_[mask_doubtful_labels(scan).ravel(), scan.volume.lps_from_voxel.ravel(), scan.weeks or 0]
        rounded_labels = np.nan_to_num(100 * labels, nan=-1).round().astype("<i8")
        key = sha256(weights_hash + scan.fingerprint.encode() + rounded_labels.tobytes()).hexdigest()[:16]
        path = cache_directory / f"{key}.npz"
        if not path.exists():
            _write_targets(compute_teacher_targets(get_teacher(), scan), path)
        yield _read_targets(path)


def compute_teacher_targets(teacher: Tracker, scan: LabelledScan) -> TeacherTargets | None:
    """Return the targets of `teacher` for `scan`, or None if it finds no fetus or contradicts the head labels."""
    labelled_scan, pose = add_pseudo_labels(teacher, scan, MIN_VALID_CONFIDENCE)
    if pose.status == "lost" or contradicts_labels(pose, scan):
        return None
    image = correct_bias_field(Image(scan.volume.data, scan.volume.lps_from_voxel))
    scale_factor = compute_scale_factor(compute_growth_scales(scan.estimated_weeks).head)
    crop = crop_network_input(image, get_keypoint_array(pose), _CROP_MARGIN_MM, (0, 0, 0), scale_factor)
    outputs = run_keypoint_network(teacher.engine, crop, StageTimer())
    keypoints_mm = mask_doubtful_labels(labelled_scan)
    body_mask = Image(expit(outputs.mask_logits.data), outputs.mask_logits.lps_from_voxel)
    return TeacherTargets(keypoints_mm, _select_soft_peaks(outputs, keypoints_mm), body_mask)


def _select_soft_peaks(outputs: NetworkOutputs, keypoints_mm: np.ndarray) -> SoftPeaks:
    """Return the strongest peaks that are not labels. A class's total mass is at most its count of missing labels."""
    positions_mm = np.zeros((len(KEYPOINT_CLASSES), SOFT_PEAK_COUNT, 3))
    masses = np.zeros(positions_mm.shape[:2])
    for class_index, (peaks_mm, peak_masses) in enumerate(zip(outputs.peaks_mm, outputs.mass, strict=True)):
        labels_mm = keypoints_mm[class_index == CLASS_OF_KEYPOINT]
        is_label = (np.linalg.norm(peaks_mm[:, None] - labels_mm, axis=2) < _SAME_PEAK_MM).any(1)
        free_masses = np.where(is_label, 0, np.minimum(peak_masses, 1))
        strongest = np.argsort(-free_masses)[:SOFT_PEAK_COUNT]
        missing_count = np.isnan(labels_mm).any(1).sum()
        positions_mm[class_index] = peaks_mm[strongest]
        masses[class_index] = free_masses[strongest] * min(1, missing_count / (free_masses[strongest].sum() + 1e-9))
    return SoftPeaks(positions_mm, masses)


def _write_targets(targets: TeacherTargets | None, path: Path) -> None:
    """Write `targets` to `path`. None is stored as a file without arrays."""
    arrays = {}
    if targets:
        arrays = {
            "keypoints_mm": targets.keypoints_mm,
            "peaks_mm": targets.soft_peaks.positions_mm,
            "peak_masses": targets.soft_peaks.masses,
            "body_mask": np.round(255 * targets.body_mask.data).astype(np.uint8),
            "lps_from_mask": targets.body_mask.lps_from_voxel,
        }
    with open_atomic(path, "wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def _read_targets(path: Path) -> TeacherTargets | None:
    with np.load(path) as arrays:
        if not arrays:
            return None
        body_mask = Image(arrays["body_mask"] / np.float32(255), arrays["lps_from_mask"])
        return TeacherTargets(arrays["keypoints_mm"], SoftPeaks(arrays["peaks_mm"], arrays["peak_masses"]), body_mask)
