"""The repeatability benchmark, which scores body keypoints on real scans that have no body labels.

It compares each scan with obliquely resampled copies of itself, and the scans of one fetus with each other by their
bone lengths. Agreement is necessary for accuracy, but does not prove it.
"""

from collections.abc import Iterable
from itertools import combinations
from math import nan
from typing import NamedTuple

import numpy as np

from ...proto import KEYPOINTS, Volume
from ...proto.keypoints import HEAD, LIMB_BONES
from ...proto.pose import get_confidence_array, get_keypoint_array
from ...tracker import Tracker
from ...tracker.keypoints.channels import CLASS_OF_KEYPOINT, KEYPOINT_CLASSES
from ...tracker.keypoints.confidence import MIN_REPORTING_CONFIDENCE
from ..io.labels.landmarks import LabelledScan
from .real_scans import resample_oblique_copy
from .scores import KEYPOINT_TOLERANCE_MM, Metrics

_BODY_KEYPOINTS = [index for index in range(len(KEYPOINTS)) if index not in HEAD]
_PROXIMAL_JOINTS, _DISTAL_JOINTS = np.array(LIMB_BONES).T


class KeypointEstimate(NamedTuple):
    """The keypoints that the tracker finds in one volume."""

    keypoints_mm: np.ndarray
    """(16, 3) in LPS; NaN if the fetus is lost."""
    is_confident: np.ndarray
    """(16,)."""


class ScanEstimates(NamedTuple):
    """The estimates for one scan of `exam`, as acquired and in each of its rotated copies."""

    exam: str
    original: KeypointEstimate
    rotated: list[KeypointEstimate]


def track_rotated_copies(tracker: Tracker, scan: LabelledScan, rotation_count: int) -> ScanEstimates:
    """Track `scan` and `rotation_count` oblique copies of it, each as a first volume with no gestational age.

    The rotations depend only on the scan's voxels, so that two models, or two sets of scans, get the same ones.
    """
    rng = np.random.default_rng(int(scan.fingerprint, 16))
    labels_mm = scan.keypoints_mm[np.isfinite(scan.keypoints_mm).all(1)]
    fetus_mm = labels_mm.mean(0) if len(labels_mm) else scan.volume.centre_mm
    copies = (resample_oblique_copy(scan.volume, fetus_mm, rng) for _ in range(rotation_count))
    original = _estimate_keypoints(tracker, scan.volume)
    return ScanEstimates(scan.exam, original, [_estimate_keypoints(tracker, copy) for copy in copies])


def summarize_repeatability(estimates: Iterable[ScanEstimates]) -> dict[str, Metrics]:
    """Return the metrics of each body keypoint class in `estimates`, and of "all" body keypoints.

    `repeatable` and `confident_disagreement` are the fractions of (scan, copy, keypoint) comparisons that are
    confident in both volumes, and within or beyond 10 mm. `bone_difference_mm` is the mean difference in length of
    the bone that ends at the keypoint, over the `bone_pairs` in which two scans of one exam both have it confident.
    """
    scans = list(estimates)
    pairs = [(scan.original, rotated) for scan in scans for rotated in scan.rotated]
    is_confident = np.array([first.is_confident & second.is_confident for first, second in pairs])
    distances_mm = np.linalg.norm([first.keypoints_mm - second.keypoints_mm for first, second in pairs], axis=2)
    is_close = distances_mm <= KEYPOINT_TOLERANCE_MM
    bone_differences_mm = np.array(
        [
            np.abs(_measure_bones_mm(first.original) - _measure_bones_mm(second.original))
            for first, second in combinations(scans, 2)
            if first.exam == second.exam
        ]
    ).reshape(-1, len(KEYPOINTS))

    groups: dict[str, list[int]] = {}
    for index in _BODY_KEYPOINTS:
        groups.setdefault(KEYPOINT_CLASSES[CLASS_OF_KEYPOINT[index]], []).append(index)
    rows = {}
    for name, indices in (groups | {"all": _BODY_KEYPOINTS}).items():
        differences_mm = bone_differences_mm[:, indices]
        differences_mm = differences_mm[np.isfinite(differences_mm)]
        rows[name] = {
            "comparisons": is_close[:, indices].size,
            "repeatable": float(np.mean((is_confident & is_close)[:, indices])),
            "confident_disagreement": float(np.mean((is_confident & ~is_close)[:, indices])),
            "bone_pairs": len(differences_mm),
            "bone_difference_mm": float(differences_mm.mean()) if len(differences_mm) else nan,
        }
    return rows


def _estimate_keypoints(tracker: Tracker, volume: Volume) -> KeypointEstimate:
    tracker.reset()
    pose = tracker.step(volume)
    return KeypointEstimate(get_keypoint_array(pose), get_confidence_array(pose) >= MIN_REPORTING_CONFIDENCE)


def _measure_bones_mm(estimate: KeypointEstimate) -> np.ndarray:
    """Return, for each of the 16 keypoints, the length of the limb bone that ends there; NaN if it is not confident."""
    confident_mm = np.where(estimate.is_confident[:, None], estimate.keypoints_mm, nan)
    lengths_mm = np.full(len(KEYPOINTS), nan)
    lengths_mm[_DISTAL_JOINTS] = np.linalg.norm(confident_mm[_DISTAL_JOINTS] - confident_mm[_PROXIMAL_JOINTS], axis=1)
    return lengths_mm
