"""Builds the head atlas: the left-right symmetric mean of real heads, after their registration to that mean."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...proto import Refused
from ...proto.keypoints import HEAD
from ...proto.transforms import LEFT_RIGHT_MIRROR, compute_lps_from_head, find_nearest_rotation, make_affine
from ...tracker.body.growth import compute_growth_scales
from ...tracker.head.atlas import HeadAtlas
from ...tracker.image.image import Image
from ...tracker.image.preprocessing import preprocess_image
from ..io.labels.landmarks import LabelledScan
from ..simulation.exam import make_centred_grid
from .pseudo_labels import mask_doubtful_labels

_SHAPE = 48, 48, 48
_HEAD_FROM_VOXEL = make_centred_grid(np.zeros(3), _SHAPE, np.full(3, 3.0))
_REGISTRATION_ROUND_COUNT = 2
_EXAM_WEIGHT_EXPONENT = -0.7  # of an exam's scan count, because its scans show the same fetus


def build_head_atlas(scans: Sequence[LabelledScan]) -> HeadAtlas:
    """Return the atlas of those `scans` whose brain and eyes are reliably labelled. Raise `Refused` if none is."""
    scans = [scan for scan in scans if np.isfinite(mask_doubtful_labels(scan)[HEAD]).all()]
    if not scans:
        raise Refused("no scan has reliable labels for the brain and both eyes")
    images = [preprocess_image(Image(scan.volume.data, scan.volume.lps_from_voxel)).image for scan in scans]
    head_scales = [compute_growth_scales(scan.estimated_weeks).head for scan in scans]
    scan_counts = Counter(scan.exam for scan in scans)
    weights = [scan_counts[scan.exam] ** _EXAM_WEIGHT_EXPONENT for scan in scans]

    def average_heads(poses: np.ndarray) -> HeadAtlas:
        heads = [
            image.resample_to_grid(pose @ np.diag([scale, scale, scale, 1]) @ _HEAD_FROM_VOXEL, _SHAPE).data
            for image, pose, scale in zip(images, poses, head_scales, strict=True)
        ]
        mean = np.average(heads, 0, weights)
        return HeadAtlas(Image(((mean + mean[::-1]) / 2).astype(np.float32), _HEAD_FROM_VOXEL))

    labelled_poses = np.array([compute_lps_from_head(scan.keypoints_mm) for scan in scans])
    atlas = average_heads(labelled_poses)
    for _ in range(_REGISTRATION_ROUND_COUNT):
        matches = map(atlas.register_head, images, labelled_poses, head_scales, strict=True)
        poses = np.array([match.lps_from_head for match in matches])
        # Remove the mean offset from the labels, so that the atlas keeps their head frame.
        offset = np.average(np.linalg.solve(poses, labelled_poses), 0, weights)
        offset = (offset + LEFT_RIGHT_MIRROR @ offset @ LEFT_RIGHT_MIRROR) / 2
        atlas = average_heads(poses @ make_affine(find_nearest_rotation(offset[:3, :3]), offset[:3, 3]))
    return atlas
