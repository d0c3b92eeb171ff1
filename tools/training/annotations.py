"""The geometry from which the targets of keypoint crops are rendered, and its transformation by cube symmetries."""

from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...proto.keypoints import ARMS, BRAIN, EYES, HEAD, HIPS, LEGS, SHOULDERS, TRUNK
from ...proto.transforms import compute_lps_from_head, compute_lps_from_trunk, normalize_vectors
from ...tracker.image.network_grid import GRID_MM
from ...tracker.keypoints import channels
from ...tracker.keypoints.channels import CLASS_OF_KEYPOINT, KEYPOINT_CLASSES

SOFT_PEAK_COUNT = 3
"""Teacher peaks per keypoint class."""
_LABELS_PER_CLASS = 2  # left and right
_SOFT_TARGET_WEIGHT = 0.5  # the loss weight of a heatmap that is partly the teacher's

CAPSULE_FIELDS = (
    *2 * (channels.THIGH, channels.SHANK),
    *2 * (channels.UPPER_ARM, channels.FOREARM),
    *(channels.HEAD_UP, channels.HEAD_BACK, channels.TRUNK_UP, channels.TRUNK_BACK),
)
"""The vector field that each capsule of `CropAnnotations.capsule_ends_mm` fills."""
CAPSULE_RADII_MM = (*8 * (12.0,), 26.0, 26.0, 42.0, 42.0)


class SoftPeaks(NamedTuple):
    """A teacher's heatmaps as Gaussian mixtures, for the keypoints that have no label."""

    positions_mm: np.ndarray
    """(classes, SOFT_PEAK_COUNT, 3)."""
    masses: np.ndarray
    """(classes, SOFT_PEAK_COUNT): the probability that each peak is a keypoint of its class."""


class CropAnnotations(NamedTuple):
    """The labels of a batch of crops, in mm along a crop's axes from the centre of its first voxel."""

    peaks_mm: Tensor
    """(batch, classes, peaks, 3)."""
    peak_masses: Tensor
    """(batch, classes, peaks): 1 for a label, the teacher's probability for a soft peak, and 0 for an unused slot."""
    class_weights: Tensor
    """(batch, classes): the loss weight of each heatmap where an unlabelled keypoint of its class may lie."""
    brain_mm: Tensor
    """(batch, 3); NaN if not labelled."""
    capsule_ends_mm: Tensor
    """(batch, capsules, 2, 3): the ends of the capsules in which the vector fields are non-zero."""
    capsule_directions: Tensor
    """(batch, capsules, 3): the unit vector in each capsule; NaN if a keypoint that defines it is not labelled."""


class CubeSymmetry(NamedTuple):
    """A reflection of the axes in `flipped_axes`, followed by the permutation `axis_order`."""

    axis_order: tuple[int, ...]
    flipped_axes: tuple[int, ...]

    def transform_volumes(self, volumes: Tensor) -> Tensor:
        """Return the transformed (batch, channels, side, side, side) `volumes`."""
        flipped = volumes.flip([2 + axis for axis in self.flipped_axes])
        return flipped.permute(0, 1, *(2 + axis for axis in self.axis_order)).contiguous()

    def transform_annotations(self, annotations: CropAnnotations, crop_side: int) -> CropAnnotations:
        """Return the `annotations` of crops of `crop_side` voxels that `transform_volumes` has transformed.

        A reflection swaps left and right, which changes no target: both sides share their heatmaps and fields.
        """
        extent_mm = GRID_MM * (crop_side - 1)
        return annotations._replace(
            peaks_mm=self._transform_coordinates(annotations.peaks_mm, extent_mm),
            brain_mm=self._transform_coordinates(annotations.brain_mm, extent_mm),
            capsule_ends_mm=self._transform_coordinates(annotations.capsule_ends_mm, extent_mm),
            capsule_directions=self._transform_coordinates(annotations.capsule_directions, 0.0),
        )

    def _transform_coordinates(self, values: Tensor, extent: float) -> Tensor:
        columns = [
            extent - values[..., axis] if axis in self.flipped_axes else values[..., axis] for axis in self.axis_order
        ]
        return torch.stack(columns, -1)


CUBE_SYMMETRIES = [
    CubeSymmetry(axis_order, tuple(axis for axis in range(3) if is_flipped[axis]))
    for axis_order in permutations(range(3))
    for is_flipped in product((False, True), repeat=3)
]
"""All 48."""


def annotate_crop(keypoints_mm: np.ndarray, soft_peaks: SoftPeaks | None = None) -> CropAnnotations:
    """Return a batch of one crop's annotations, from its (16, 3) `keypoints_mm`, which are NaN where not labelled.

    Without `soft_peaks`, a heatmap has no loss wherever an unlabelled keypoint of its class may lie.
    """
    class_count = len(KEYPOINT_CLASSES)
    peaks_mm = np.zeros((class_count, _LABELS_PER_CLASS + SOFT_PEAK_COUNT, 3))
    masses = np.zeros(peaks_mm.shape[:2])
    class_weights = np.ones(class_count)
    is_labelled = np.isfinite(keypoints_mm).all(1)
    for class_index in range(class_count):
        labels_mm = keypoints_mm[is_labelled & (class_index == CLASS_OF_KEYPOINT)]
        peaks_mm[class_index, : len(labels_mm)] = labels_mm
        masses[class_index, : len(labels_mm)] = 1
    class_weights[CLASS_OF_KEYPOINT[~is_labelled]] = _SOFT_TARGET_WEIGHT if soft_peaks else 0
    if soft_peaks:
        peaks_mm[:, _LABELS_PER_CLASS:], masses[:, _LABELS_PER_CLASS:] = soft_peaks
    arrays = peaks_mm, masses, class_weights, keypoints_mm[BRAIN], *_compute_capsules(keypoints_mm)
    return CropAnnotations(*(torch.tensor(array[None], dtype=torch.float32) for array in arrays))


def _compute_capsules(keypoints_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends and the directions of the capsules, in the order of `CAPSULE_FIELDS`."""
    ends_mm = [keypoints_mm[list(limb[start : start + 2])] for limb in (*LEGS, *ARMS) for start in range(2)]
    directions = [normalize_vectors(end - start) for start, end in ends_mm]
    for members, compute_frame, starts, ends in (
        (HEAD, compute_lps_from_head, [BRAIN], EYES),
        (TRUNK, compute_lps_from_trunk, HIPS, SHOULDERS),
    ):
        is_complete = np.isfinite(keypoints_mm[members]).all()
        frame = compute_frame(keypoints_mm) if is_complete else np.full((4, 4), np.nan)
        superior, posterior = frame[:3, 2], frame[:3, 1]
        ends_mm += 2 * [np.array([keypoints_mm[starts].mean(0), keypoints_mm[ends].mean(0)])]
        directions += [superior, posterior]
    return np.array(ends_mm), np.array(directions)
