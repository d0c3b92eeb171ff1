"""The `volume` message: one reconstructed 3D image with its geometry and acquisition parameters."""

from dataclasses import dataclass
from zlib import crc32

import numpy as np

from .transforms import compute_axis_lengths, transform_points
from .validation import FiniteFloat, Matrix4x4, Vector, Vector3


@dataclass(frozen=True, eq=False)
class Volume:
    """One volume of a series. `proto.limits.check_volume` validates its values."""

    series: str
    """The name of the series. It is copied to poses and recordings, so it must not contain patient identifiers."""
    index: int
    """The volume's number, which increases within a series."""
    data: np.ndarray
    """The magnitude image, indexed [i, j, k], where k is the slice index."""
    lps_from_voxel: Matrix4x4
    """Maps zero-based indices of voxel centres to LPS positions in mm."""
    tr_s: FiniteFloat | None = None
    """The time between volumes, which is also the default deadline of the prescription."""
    acquired_s: FiniteFloat | None = None
    """The acquisition time, on any clock."""
    gestational_weeks: FiniteFloat | None = None
    patient_position: str | None = None
    """The DICOM patient position, such as "HFS"."""
    isocentre_lps_mm: Vector3 | None = None
    sender_id: str | None = None
    """Distinguishes senders that use the same series name. `Sender` sets it."""
    sent_s: FiniteFloat | None = None
    """The send time on the sender's monotonic clock, from which the daemon detects delays. `Sender` sets it."""
    slice_times_s: Vector | None = None
    """The acquisition time of each slice, relative to an arbitrary origin."""

    @property
    def centre_mm(self) -> np.ndarray:
        """The (3,) LPS centre of the field of view."""
        return transform_points(self.lps_from_voxel, (np.array(self.data.shape) - 1) / 2)

    @property
    def voxel_mm(self) -> np.ndarray:
        """The (3,) voxel size along i, j and k."""
        return compute_axis_lengths(self.lps_from_voxel)

    @property
    def fingerprint(self) -> int:
        """The CRC-32 of a subsample of the voxels. Image noise makes it differ between acquisitions."""
        return crc32(self.data[::7, ::7, ::3].astype("<f4").tobytes())

    def contains_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Return a (...) mask of the LPS positions `points_mm`, of shape (..., 3), that are in the field of view."""
        voxel_coordinates = transform_points(np.linalg.inv(self.lps_from_voxel), points_mm)
        upper_bounds = np.array(self.data.shape) - 0.5
        return np.all((voxel_coordinates >= -0.5) & (voxel_coordinates <= upper_bounds), axis=-1)
