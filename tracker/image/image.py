"""A 3D image with its voxel-to-patient transform."""

from dataclasses import dataclass

import numpy as np

from ...proto.transforms import compute_axis_lengths, transform_points
from ..linear_algebra import invert_affine, transform_point
from .sampling import resample_array


@dataclass(frozen=True, eq=False)
class Image:
    """A 3D array of intensities and its position in the patient (LPS) coordinate system."""

    data: np.ndarray
    """(i, j, k) float32 intensities."""
    lps_from_voxel: np.ndarray
    """(4, 4) affine transform from voxel indices to the LPS position of the voxel centre, in mm."""

    def resample_to_grid(self, lps_from_grid: np.ndarray, shape: tuple[int, int, int]) -> Image:
        """Interpolate trilinearly onto the grid with the (4, 4) affine `lps_from_grid` and the given `shape`.

        Voxels outside the field of view are zero.
        """
        voxel_from_grid = np.linalg.solve(self.lps_from_voxel, lps_from_grid)
        return Image(resample_array(self.data, voxel_from_grid, shape), lps_from_grid)

    def crop_around(self, centre_mm: np.ndarray, extent_mm: np.ndarray) -> Image:
        """Return a float32 copy of `get_view_around` with the same `centre_mm` and `extent_mm`."""
        view = self.get_view_around(centre_mm, extent_mm)
        return Image(view.data.astype(np.float32, order="C"), view.lps_from_voxel)

    def get_view_around(self, centre_mm: np.ndarray, extent_mm: np.ndarray) -> Image:
        """Return the voxels in a box around the (3,) LPS position `centre_mm`, without copying them.

        `extent_mm` holds the (3,) side lengths along the voxel axes. The box is clipped to the image.
        """
        lps_from_box = np.array(self.lps_from_voxel, float, order="C")
        centre = transform_point(invert_affine(lps_from_box), *map(float, centre_mm))
        ranges = []
        for position, extent, length in zip(centre, (extent_mm / self.voxel_mm).tolist(), self.data.shape, strict=True):
            start = min(max(round(position - extent / 2 + 0.5), 0), length - 1)
            ranges.append(slice(start, max(round(position + extent / 2 + 0.5), start + 1)))
        lps_from_box[:3, 3] = transform_point(lps_from_box, *(float(axis_range.start) for axis_range in ranges))
        return Image(self.data[*ranges], lps_from_box)

    @property
    def voxel_mm(self) -> np.ndarray:
        """The (3,) voxel spacing along the array axes."""
        return compute_axis_lengths(self.lps_from_voxel)

    @property
    def centre_mm(self) -> np.ndarray:
        """The (3,) LPS position of the centre of the field of view."""
        return transform_points(self.lps_from_voxel, (np.array(self.data.shape) - 1) / 2)
