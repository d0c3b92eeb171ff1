"""Checks and corrects a detected head by registering it to the mean image of real fetal heads.

The head and keypoint networks were trained on the same data, so they can agree on a tilted or inverted orientation, or
take the maternal bladder for a small head. Registration depends on neither network, nor on the head's surroundings.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...proto.transforms import compute_rotation_angle_deg, interpolate_rigid, make_affine, transform_points
from ..image.band_detection import correct_saturation_bands
from ..image.image import Image
from ..image.saturation_bands import BandCorrectedImage
from ..registration.filtering import filter_image
from ..registration.reference import Reference
from ..registration.search import PoseSearch
from .config import HEAD_CONFIG
from .landmark_fusion import FusedHeadPose, are_poses_consistent
from .symmetry import is_symmetric

ATLAS_PATH = Path(__file__).with_name("atlas.npz")


class AtlasMatch(NamedTuple):
    """The best registration of a head to the atlas."""

    lps_from_head: np.ndarray
    correlation: float
    margin: float
    """The correlation by which it exceeds the other orientations."""

    @property
    def is_distinct(self) -> bool:
        """Whether the image shows a head in this pose, and in no other."""
        return self.correlation >= HEAD_CONFIG.min_atlas_correlation and self.margin >= HEAD_CONFIG.min_atlas_margin


class HeadAtlas:
    """The mean normalized `image` of heads at 30 weeks, whose affine maps its voxels into the head frame."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self._reference = Reference(BandCorrectedImage(image, []), np.eye(4), 1.0)

    def register_head(self, normalized_image: Image, initial_pose: np.ndarray, head_scale: float) -> AtlasMatch:
        """Register a head of `head_scale` in `normalized_image` from around the 4x4 `initial_pose`."""
        brain_mm = initial_pose[:3, 3]
        image = filter_image(correct_saturation_bands(normalized_image, brain_mm), brain_mm, head_scale)
        # Scaling the image's coordinates gives the head the size of the atlas.
        image = image._replace(lps_from_voxel=np.diag([*3 * [1 / head_scale], 1]) @ image.lps_from_voxel)
        start = make_affine(initial_pose[:3, :3], brain_mm / head_scale)
        search = PoseSearch(self._reference, image, start)
        search.add_surrounding_starts(start)
        pose = search.result.lps_from_head
        return AtlasMatch(make_affine(pose[:3, :3], head_scale * pose[:3, 3]), search.result.correlation, search.margin)

    def confirm_head(self, normalized_image: Image, head: FusedHeadPose, is_confident: bool) -> FusedHeadPose | None:
        """Return `head`, rotated towards the atlas's pose if the atlas matches, or None if it is not confirmed.

        Another contrast or an anomaly does not match. `head` then stands if `is_confident` is set, or if its symmetry
        confirms it, which requires high resolution.
        """
        match = self.register_head(normalized_image, head.lps_from_head, head.head_scale)
        if match.is_distinct:
            return _rotate_towards_match(head, match)
        if is_confident:
            return head
        has_high_resolution = np.cbrt(normalized_image.voxel_mm.prod()) <= HEAD_CONFIG.max_symmetry_voxel_mm
        # Symmetry shows no rotation by 180 degrees, which even a weak match does.
        is_near_match = are_poses_consistent(head.lps_from_head, match.lps_from_head)
        return head if has_high_resolution and is_near_match and is_symmetric(normalized_image, head) else None

    def save(self, path: Path) -> None:
        """Write the atlas to the .npz file `path`."""
        data, head_from_voxel = self.image.data.astype(np.float16), self.image.lps_from_voxel
        with path.open("wb") as file:
            np.savez_compressed(file, data=data, head_from_voxel=head_from_voxel)


@cache
def load_head_atlas() -> HeadAtlas:
    """Return the shipped atlas, which `fetaltrack learn-atlas` wrote."""
    with np.load(ATLAS_PATH) as arrays:
        return HeadAtlas(Image(arrays["data"].astype(np.float32), arrays["head_from_voxel"]))


def _rotate_towards_match(head: FusedHeadPose, match: AtlasMatch) -> FusedHeadPose | None:
    """Return `head`, rotated about its brain to within a tolerance of `match`, or None if the two contradict."""
    pose = head.lps_from_head
    angle_deg = compute_rotation_angle_deg(pose, match.lps_from_head)
    if angle_deg > HEAD_CONFIG.max_atlas_disagreement_deg:
        return None
    # The networks are the more precise in a typical volume, but the atlas has fewer large errors.
    tolerance_deg = HEAD_CONFIG.atlas_tolerance_deg_per_deficit * (1 - match.correlation)
    if angle_deg <= tolerance_deg:
        return head
    atlas_orientation = make_affine(match.lps_from_head[:3, :3], pose[:3, 3])
    rotated = interpolate_rigid(pose, atlas_orientation, 1 - tolerance_deg / angle_deg)
    keypoints_mm = transform_points(rotated @ np.linalg.inv(pose), head.keypoints_mm)
    return head._replace(lps_from_head=rotated, keypoints_mm=keypoints_mm)
