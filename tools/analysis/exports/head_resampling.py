"""Resampling of volumes into the head coordinate frame, with a separate pose for each interleave package."""

import numpy as np
from scipy.ndimage import affine_transform

from ....proto import Volume
from ....proto.transforms import transform_points
from ....tracker.image.image import Image
from ....tracker.image.saturation_bands import BandCorrectedImage
from ....tracker.registration.intravolume_motion import (
    IntraVolumeMotion,
    correct_interleave_motion,
    extract_slice_package,
)
from ....tracker.registration.reference import Reference

_CROP_SIDE_MM = 250.0  # The side of the cube around the brain that is cut from each input volume.
_SLICE_AXIS = 2
_MIN_PACKAGE_DISPLACEMENT_MM = 2.0  # Up to this displacement, a volume is resampled with a single pose.
_MIN_CORRELATION = 0.7  # A package registration with a lower correlation is considered to have failed.
_MIN_SLICE_WEIGHT = 0.05  # Keeps the weights positive at points that lie between the slices of both packages.


class HeadSpaceResampler:
    """Resamples the volumes of one series onto a grid that is fixed to the head."""

    def __init__(self, head_from_voxel: np.ndarray, shape: tuple[int, int, int]) -> None:
        """Define the output grid by its (4, 4) affine `head_from_voxel`, in mm, and its `shape`."""
        self._head_from_voxel = head_from_voxel
        self._shape = shape
        self._grid_indices = np.moveaxis(np.indices(shape), 0, -1)
        self._reference: Reference | None = None

    def resample_volume(self, volume: Volume, lps_from_head: np.ndarray, head_scale: float) -> np.ndarray:
        """Return `volume` on the output grid, given the (4, 4) head pose and the head's size relative to 30 weeks.

        If the head moved between the even and the odd slices, each package is resampled with its own pose, and the
        two results are blended. The first volume becomes the registration reference.
        """
        image = Image(volume.data, volume.lps_from_voxel).crop_around(lps_from_head[:3, 3], np.full(3, _CROP_SIDE_MM))
        package_poses = self._estimate_package_poses(image, lps_from_head, head_scale)
        if package_poses is None:
            return self._resample_cubic(image, lps_from_head)
        packages = [extract_slice_package(image, _SLICE_AXIS, first_slice) for first_slice in range(2)]
        resampled_packages = list(map(self._resample_cubic, packages, package_poses, strict=True))
        weights = list(map(self._compute_slice_weights, packages, package_poses, strict=True))
        return np.average(resampled_packages, axis=0, weights=weights).astype(np.float32)

    def _estimate_package_poses(
        self, image: Image, lps_from_head: np.ndarray, head_scale: float
    ) -> list[np.ndarray] | None:
        """Return `lps_from_head` for the even and for the odd slices of `image`.

        Return None if either registration fails, or if the poses differ by at most `_MIN_PACKAGE_DISPLACEMENT_MM`.
        """
        root_intensities = np.sqrt(np.abs(image.data))  # The tracker registers square-root intensities too.
        normalized_image = Image(root_intensities / root_intensities.mean(), image.lps_from_voxel)
        if self._reference is None:
            slice_normal = image.lps_from_voxel[:3, _SLICE_AXIS]
            reference_image, _ = correct_interleave_motion(
                BandCorrectedImage(normalized_image, []), slice_normal, lps_from_head, head_scale
            )
            self._reference = Reference(reference_image, lps_from_head, head_scale)
        packages = (extract_slice_package(normalized_image, _SLICE_AXIS, first_slice) for first_slice in range(2))
        results = [
            self._reference.register_image(BandCorrectedImage(package, []), lps_from_head) for package in packages
        ]
        if min(result.correlation for result in results) < _MIN_CORRELATION:
            return None
        even_pose, odd_pose = (result.lps_from_head for result in results)
        has_moved = IntraVolumeMotion.from_poses(even_pose, odd_pose).displacement_mm > _MIN_PACKAGE_DISPLACEMENT_MM
        return [even_pose, odd_pose] if has_moved else None

    def _resample_cubic(self, image: Image, lps_from_head: np.ndarray) -> np.ndarray:
        """Resample `image` onto the output grid with cubic splines.

        Linear interpolation would blur by an amount that depends on the motion, which mimics a BOLD signal change.
        """
        image_from_grid = self._compute_image_from_grid(image, lps_from_head)
        return affine_transform(image.data, image_from_grid, output_shape=self._shape)

    def _compute_slice_weights(self, package: Image, lps_from_head: np.ndarray) -> np.ndarray:
        """Return a weight per output voxel that falls from about 1 on a slice of `package` to about 0 between two."""
        package_from_grid = self._compute_image_from_grid(package, lps_from_head)
        slice_coordinates = transform_points(package_from_grid, self._grid_indices)[..., _SLICE_AXIS]
        return 1 - 2 * np.abs(slice_coordinates - slice_coordinates.round()) + _MIN_SLICE_WEIGHT

    def _compute_image_from_grid(self, image: Image, lps_from_head: np.ndarray) -> np.ndarray:
        """Return the (4, 4) transform from output voxel indices to the voxel indices of `image`."""
        return np.linalg.solve(image.lps_from_voxel, lps_from_head @ self._head_from_voxel)
