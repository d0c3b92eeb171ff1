"""The `slice` message: the image of one anatomical slice, which the daemon pairs with the slice that it issued."""

from dataclasses import dataclass

import numpy as np

from .transforms import make_affine, normalize_vectors, transform_points
from .validation import Matrix4x4, Vector2


@dataclass(frozen=True, eq=False)
class SliceImage:
    """One anatomical slice, such as a HASTE image. `proto.limits.check_slice_image` validates its values."""

    series: str
    """The name of the anatomical series, which can differ from the navigators'. It must not identify a patient."""
    index: int
    """The image's number in that series."""
    data: np.ndarray
    """The magnitude image, indexed [i, j]."""
    pixel_mm: Vector2
    """The pixel size along i and j."""
    lps_from_voxel: Matrix4x4 | None = None
    """Maps the pixel indices (i, j, 0) to LPS, according to the scanner's header. It is None if that is unknown."""
    navigator_index: int | None = None
    """The index of the last navigator before the slice. It pairs the image if `lps_from_voxel` matches no slice."""

    @property
    def slice_from_voxel(self) -> np.ndarray:
        """The (4, 4) map from (i, j, 0) to mm from the image centre, with i along read and j along phase."""
        return make_affine(np.diag([*self.pixel_mm, 1]), np.append(-self.pixel_mm * self._centre_pixel, 0))

    @property
    def lps_from_slice(self) -> np.ndarray | None:
        """The (4, 4) unit directions of i, j and the normal, and the image centre, or None without a geometry."""
        if self.lps_from_voxel is None:
            return None
        row, column = normalize_vectors(self.lps_from_voxel[:3, :2].T)
        centre_mm = transform_points(self.lps_from_voxel, np.append(self._centre_pixel, 0))
        return make_affine(np.column_stack([row, column, np.cross(row, column)]), centre_mm)

    @property
    def _centre_pixel(self) -> np.ndarray:
        return (np.array(self.data.shape) - 1) / 2
