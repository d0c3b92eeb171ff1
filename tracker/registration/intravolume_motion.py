"""Head motion between the two slice packages (the even and the odd slices) of an interleaved volume."""

from typing import NamedTuple

import numpy as np

from ...proto.transforms import add_arc_length_mm, compute_pose_distance, interpolate_rigid
from ..image.image import Image
from ..image.saturation_bands import BandCorrectedImage
from .reference import Reference
from .slice_packages import find_slice_axis

# Real scans with no visible artefact reach 12 mm and 16 degrees.
_MAX_MOTION_MM = 16.0
_MAX_MOTION_DEG = 20.0
_MIN_PACKAGE_CORRELATION = 0.7  # of one package with the other, without local normalization
_SKULL_RADIUS_MM = 40.0
# Motion is significant above this offset plus this multiple of the least-squares SD, which underestimates the error.
_SIGNIFICANCE_OFFSET_MM = 1.0
_SIGNIFICANCE_SDS = 8.0


class IntraVolumeMotion(NamedTuple):
    """The translation and the rotation of the head between two slice packages."""

    mm: float
    deg: float

    @classmethod
    def from_poses(cls, first: np.ndarray, second: np.ndarray) -> IntraVolumeMotion:
        """Return the motion between the 4x4 poses `first` and `second`."""
        return cls(*compute_pose_distance(first, second))

    @property
    def exceeds_limit(self) -> bool:
        """Whether the motion is too large for the volume to have a valid pose."""
        return self.mm > _MAX_MOTION_MM or self.deg > _MAX_MOTION_DEG

    @property
    def displacement_mm(self) -> float:
        """The largest displacement of a point on the skull."""
        return add_arc_length_mm(self.mm, self.deg, _SKULL_RADIUS_MM)


def correct_interleave_motion(
    corrected: BandCorrectedImage, slice_normal: np.ndarray, lps_from_head: np.ndarray, head_scale: float
) -> tuple[BandCorrectedImage, IntraVolumeMotion | None]:
    """Register the even slices to the odd slices. If the motion is significant, resample both to the midpoint pose.

    `slice_normal` is in LPS. Return the resulting image, and the motion or None if there are too few voxels. In an
    uncorrected reference, later volumes would match one package, and every pose would be biased by half of the motion.
    """
    axis = find_slice_axis(corrected.image, slice_normal)
    odd, even = (corrected._replace(image=extract_slice_package(corrected.image, axis, first)) for first in (1, 0))
    result = Reference(odd, lps_from_head, head_scale).register_image(even, lps_from_head)
    if result.sd_deg == np.inf:  # too few samples
        return corrected, None
    if result.correlation < _MIN_PACKAGE_CORRELATION:
        return corrected, IntraVolumeMotion(np.inf, np.inf)
    motion = IntraVolumeMotion.from_poses(result.lps_from_head, lps_from_head)
    noise_mm = IntraVolumeMotion(result.sd_mm, result.sd_deg).displacement_mm
    if motion.displacement_mm < _SIGNIFICANCE_SDS * noise_mm + _SIGNIFICANCE_OFFSET_MM:
        return corrected, motion

    midpoint_pose = interpolate_rigid(lps_from_head, result.lps_from_head, 0.5)
    lps_from_voxel = corrected.image.lps_from_voxel
    head_from_voxel = np.linalg.solve(midpoint_pose, lps_from_voxel)
    ni, nj, nk = corrected.image.data.shape
    odd_data = odd.image.resample_to_grid(lps_from_head @ head_from_voxel, (ni, nj, nk)).data
    even_data = even.image.resample_to_grid(result.lps_from_head @ head_from_voxel, (ni, nj, nk)).data
    return corrected._replace(image=Image((odd_data + even_data) / 2, lps_from_voxel)), motion


def extract_slice_package(image: Image, axis: int, first_slice: int) -> Image:
    """Return every second slice of `image` along `axis`, starting at `first_slice`."""
    voxel_from_package = np.eye(4)
    voxel_from_package[axis, [axis, 3]] = 2, first_slice
    data = image.data.take(range(first_slice, image.data.shape[axis], 2), axis)
    return Image(data, image.lps_from_voxel @ voxel_from_package)
