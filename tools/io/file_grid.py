"""The geometry of a volume as its input file stores it, to which exports in voxel coordinates refer."""

from typing import NamedTuple

import numpy as np

from ...proto import Volume


class FileGrid(NamedTuple):
    """A voxel grid in the axis order of the input file, which differs from a volume's if slices lie along i or j."""

    shape: tuple[int, int, int]
    lps_from_voxel: np.ndarray
    itk_from_lps: np.ndarray
    """The (4, 4) transform to the coordinates in which ITK places the file. It is the identity unless ITK reads a
    NIfTI file by a qform that differs from its sform."""

    @classmethod
    def from_volume(cls, volume: Volume) -> FileGrid:
        """Return the grid of `volume` itself."""
        size_i, size_j, size_k = volume.data.shape
        return cls((size_i, size_j, size_k), volume.lps_from_voxel, np.eye(4))
