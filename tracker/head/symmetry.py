"""Tests a detected head by its left-right symmetry, which holds in any image contrast."""

from ...proto.transforms import LEFT_RIGHT_MIRROR, compute_rotation_angle_deg
from ..image.band_detection import correct_saturation_bands
from ..image.image import Image
from ..registration.reference import Reference
from ..registration.search import PoseSearch
from .config import HEAD_CONFIG
from .landmark_fusion import FusedHeadPose


def is_symmetric(normalized_image: Image, head: FusedHeadPose) -> bool:
    """Return whether the best plane of symmetry in `normalized_image` is near the midsagittal plane of `head`."""
    pose = head.lps_from_head
    image = correct_saturation_bands(normalized_image, pose[:3, 3])
    reference = Reference(image, pose, head.head_scale, mask_void=True)
    search = PoseSearch(reference, reference.image, pose @ LEFT_RIGHT_MIRROR)
    search.add_surrounding_starts(pose @ LEFT_RIGHT_MIRROR)
    # The result is `pose` reflected in the plane, so the plane is halfway between the two.
    tilt_deg = compute_rotation_angle_deg(pose, search.result.lps_from_head @ LEFT_RIGHT_MIRROR) / 2
    return tilt_deg < HEAD_CONFIG.max_symmetry_tilt_deg
