"""Pairing of an anatomical image with the issued slice that it shows."""

from collections.abc import Sequence

import numpy as np

from ...proto import SliceImage
from ...proto.errors import UnpairedSliceError
from .issued_slice import IssuedSlice

# A header matches a prescription if its centre is within these distances, through and along the slice, and its normal
# is within this angle. Conventions for the centre of an image differ by up to a pixel.
_MAX_THROUGH_PLANE_MM = 0.5
_MAX_IN_PLANE_MM = 3.0
_MAX_NORMAL_ANGLE_DEG = 1.0


def pair_slice_image(image: SliceImage, candidates: Sequence[IssuedSlice]) -> tuple[IssuedSlice, np.ndarray]:
    """Return the slice among `candidates`, oldest first, that `image` shows, and the (4, 4) `slice_from_voxel`.

    A header geometry that matches a prescription takes precedence over `navigator_index`, because an image can arrive
    after the next navigator. Raise `UnpairedSliceError` if neither identifies a slice that has no image yet.
    """
    candidates = [issued for issued in candidates if issued.image is None and issued.is_acquired is not False]
    same_navigator = [issued for issued in candidates if issued.target.volume_index == image.navigator_index]
    if (lps_from_image := image.lps_from_slice) is not None:
        # A reacquired slice of a motionless fetus has the geometry of the earlier attempt, so the latest one is taken.
        for issued in *same_navigator, *reversed(candidates):
            slice_from_image = np.linalg.solve(issued.lps_from_slice, lps_from_image)
            if _is_same_slice(slice_from_image):
                return issued, slice_from_image @ image.slice_from_voxel
    if same_navigator:
        return same_navigator[-1], image.slice_from_voxel
    raise UnpairedSliceError(
        f"slice image {image.index} was dropped: neither its lps_from_voxel nor its navigator_index"
        f" ({image.navigator_index}) matches a recently issued slice that has no image"
    )


def _is_same_slice(slice_from_image: np.ndarray) -> bool:
    """Return whether the (4, 4) pose `slice_from_image` lies in the slice's plane, with any in-plane axes."""
    offset_mm = slice_from_image[:3, 3]
    is_parallel = abs(slice_from_image[2, 2]) >= np.cos(np.radians(_MAX_NORMAL_ANGLE_DEG))
    is_centred = abs(offset_mm[2]) <= _MAX_THROUGH_PLANE_MM and np.hypot(*offset_mm[:2]) <= _MAX_IN_PLANE_MM
    return bool(is_parallel and is_centred)
