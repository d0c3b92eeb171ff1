"""The limits that a volume must satisfy. Error messages may quote a sender's numbers, but never its strings."""

from math import prod

import numpy as np

from .device import PATIENT_POSITIONS
from .errors import InvalidVolumeError
from .slice_image import SliceImage
from .volume import Volume

MAX_VOXELS = 2**24
# The largest float32 volume, plus 1 MiB for the other fields.
MAX_MESSAGE_BYTES = 4 * MAX_VOXELS + 2**20
# Maximum UTF-8 length of `series` and `sender_id`.
MAX_SERIES_BYTES = 255
# The pull endpoint transmits a volume index as an int64.
MAX_INDEX = 2**63 - 1
# Maximum extent of a volume along each of its axes.
MAX_FIELD_OF_VIEW_MM = 640.0
# Maximum magnitude of any coordinate or matrix element.
MAX_COORDINATE_MM = 10_000.0
MAX_TR_S = 600.0
# These ranges are (minimum, maximum), inclusive.
VOXEL_SIZE_RANGE_MM = (0.5, 10.0)
GESTATIONAL_AGE_RANGE_WEEKS = (16.0, 44.0)
PIXEL_SIZE_RANGE_MM = (0.1, 10.0)
# Minimum ratio of a voxel's volume to the product of its side lengths. The ratio is 1 for orthogonal axes.
_MIN_ORTHOGONALITY = 0.7


def check_shape(shape: tuple[int, ...]) -> None:
    """Raise `InvalidVolumeError` unless `shape` has three positive sizes and at most `MAX_VOXELS` voxels."""
    if len(shape) != 3 or min(shape) < 1:
        raise InvalidVolumeError(f"shape must be three positive integers, not {shape}")
    if prod(shape) > MAX_VOXELS:
        raise InvalidVolumeError(f"voxel count {prod(shape)} is over the limit of {MAX_VOXELS}")


def check_gestational_age(weeks: float | None) -> None:
    """Raise `InvalidVolumeError` unless `weeks` is None or within `GESTATIONAL_AGE_RANGE_WEEKS`."""
    min_weeks, max_weeks = GESTATIONAL_AGE_RANGE_WEEKS
    if weeks is not None and not min_weeks <= weeks <= max_weeks:
        raise InvalidVolumeError(f"gestational_weeks {weeks:g} is outside {min_weeks:g} to {max_weeks:g} weeks")


def check_volume(volume: Volume) -> None:
    """Raise `InvalidVolumeError` for the first limit that `volume` violates."""
    _check_name("series", volume.series)
    _check_name("sender_id", volume.sender_id or "")
    _check_index("index", volume.index)
    check_shape(volume.data.shape)
    _check_geometry(volume)
    check_gestational_age(volume.gestational_weeks)
    if volume.tr_s is not None and not 0 < volume.tr_s <= MAX_TR_S:
        raise InvalidVolumeError(f"tr_s must be more than 0 and at most {MAX_TR_S:g} s, not {volume.tr_s:g}")
    if volume.patient_position not in (None, *PATIENT_POSITIONS):
        raise InvalidVolumeError(f"patient_position must be one of {', '.join(PATIENT_POSITIONS)}")
    if volume.isocentre_lps_mm is not None and not np.all(np.abs(volume.isocentre_lps_mm) <= MAX_COORDINATE_MM):
        raise InvalidVolumeError(f"each component of isocentre_lps_mm must be within ±{MAX_COORDINATE_MM:g} mm")
    if volume.slice_times_s is not None:
        slice_count = volume.data.shape[2]
        if np.shape(volume.slice_times_s) != (slice_count,) or not np.isfinite(volume.slice_times_s).all():
            raise InvalidVolumeError(f"slice_times_s must be {slice_count} finite numbers, one for each slice")
    _check_finite(volume.data)


def check_slice_image(image: SliceImage) -> None:
    """Raise `InvalidVolumeError` for the first limit that the anatomical slice `image` violates."""
    _check_name("series", image.series)
    _check_index("index", image.index)
    _check_index("navigator_index", image.navigator_index or 0)
    if image.data.ndim != 2:
        raise InvalidVolumeError(f"the data of a slice must have two dimensions, not the shape {image.data.shape}")
    check_shape((*image.data.shape, 1))
    _check_finite(image.data)
    min_pixel_mm, max_pixel_mm = PIXEL_SIZE_RANGE_MM
    if np.shape(image.pixel_mm) != (2,) or not all(min_pixel_mm <= side <= max_pixel_mm for side in image.pixel_mm):
        raise InvalidVolumeError(f"pixel_mm must be two sizes from {min_pixel_mm:g} to {max_pixel_mm:g} mm")
    if image.lps_from_voxel is not None:
        _check_affine(image.lps_from_voxel)
    elif image.navigator_index is None:
        raise InvalidVolumeError("a slice needs lps_from_voxel or navigator_index, by which it is paired")


def _check_name(field_name: str, text: str) -> None:
    if len(text.encode(errors="replace")) > MAX_SERIES_BYTES:
        raise InvalidVolumeError(f"{field_name} is over the limit of {MAX_SERIES_BYTES} bytes")


def _check_index(field_name: str, index: int) -> None:
    if not 0 <= index <= MAX_INDEX:
        raise InvalidVolumeError(f"{field_name} must be from 0 to {MAX_INDEX}, not {index}")


def _check_finite(data: np.ndarray) -> None:
    if data.dtype.kind == "f" and not np.isfinite(data).all():
        raise InvalidVolumeError("data contains NaN or infinite voxels")


def _check_affine(matrix: np.ndarray) -> None:
    if matrix.shape != (4, 4) or not np.all(np.abs(matrix) <= MAX_COORDINATE_MM):
        raise InvalidVolumeError(f"lps_from_voxel must be 4x4 finite numbers within ±{MAX_COORDINATE_MM:g} mm")
    if np.abs(matrix[3] - [0, 0, 0, 1]).max() > 1e-6:
        raise InvalidVolumeError("lps_from_voxel must end with the row 0, 0, 0, 1; matrices are lists of rows")


def _check_geometry(volume: Volume) -> None:
    matrix = volume.lps_from_voxel
    _check_affine(matrix)
    voxel_mm = volume.voxel_mm.round(4)
    min_voxel_mm, max_voxel_mm = VOXEL_SIZE_RANGE_MM
    if voxel_mm.min() < min_voxel_mm or voxel_mm.max() > max_voxel_mm:
        voxel_size = " x ".join(f"{side_mm:g}" for side_mm in voxel_mm)
        raise InvalidVolumeError(
            f"voxel size {voxel_size} mm in lps_from_voxel is outside {min_voxel_mm:g} to {max_voxel_mm:g} mm"
        )
    if abs(np.linalg.det(matrix[:3, :3])) < _MIN_ORTHOGONALITY * voxel_mm.prod():
        raise InvalidVolumeError("lps_from_voxel is singular or strongly sheared")

    field_of_view_mm = (voxel_mm * volume.data.shape).max()
    if field_of_view_mm > MAX_FIELD_OF_VIEW_MM:
        raise InvalidVolumeError(
            f"field of view of {field_of_view_mm:g} mm is over the limit of {MAX_FIELD_OF_VIEW_MM:g} mm"
        )
