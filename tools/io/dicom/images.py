"""Conversion of a DICOM data set (a single slice, an enhanced multi-frame image or a mosaic) into scanner images.

Only geometry, timing, series metadata and pixels are read. Error messages never quote a file's name or contents,
because either may identify the patient.
"""

import warnings
from dataclasses import replace
from functools import lru_cache
from math import ceil, sqrt

import numpy as np
from pydicom import Dataset

from ....proto import FileFormatError, Refused, Volume
from ....proto.limits import MAX_VOXELS, check_shape
from ....proto.transforms import make_affine, normalize_vectors, transform_points
from ..assembly.scanner_image import (
    MAGNITUDE,
    ScannerImage,
    convert_to_volume_tr_s,
    parse_patient_position,
    sort_by_acquisition,
    split_mosaic,
)
from .tags import FrameTags, list_frame_tags

# An enhanced multi-frame file may contain an entire series, so its limit is that of several volumes.
_MAX_PIXELS_PER_FILE = 32 * MAX_VOXELS

# Skip reasons.
NON_DICOM_FILES = "files that are not DICOM"
NON_IMAGE_OBJECTS = "DICOM objects that are not images"


def is_image_storage(dataset: Dataset) -> bool:
    """Return True if the SOP class of `dataset` is an image, and not raw data, a report or a presentation state."""
    try:
        return "Image Storage" in dataset.file_meta.MediaStorageSOPClassUID.name
    except Exception as error:  # pydicom raises many exception types
        raise FileFormatError("a DICOM file has no valid MediaStorageSOPClassUID") from error


def check_pixel_data(dataset: Dataset) -> None:
    """Raise `FileFormatError` if `dataset` has no PixelData element."""
    if "PixelData" not in dataset:
        raise FileFormatError("a DICOM image has no PixelData")


def extract_images(dataset: Dataset) -> list[ScannerImage]:
    """Return one image for each DICOM frame of `dataset`, in acquisition order.

    If `dataset` was read without its pixels, the images contain broadcast zeros, which use no memory.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values
            return _convert_frames(dataset)
    except Refused:
        raise
    except Exception as error:  # pydicom raises many exception types
        raise FileFormatError(f"a DICOM file is corrupt or lacks geometry tags ({type(error).__name__})") from error


def _convert_frames(dataset: Dataset) -> list[ScannerImage]:
    frame_tags = list_frame_tags(dataset)
    check_shape((dataset.Columns, dataset.Rows, 1))
    shape = len(frame_tags), dataset.Rows, dataset.Columns
    if (pixel_count := np.prod(shape)) > _MAX_PIXELS_PER_FILE:
        raise Refused(f"a DICOM file declares {pixel_count} pixels, which is over the limit of {_MAX_PIXELS_PER_FILE}")
    has_pixels = "PixelData" in dataset
    frames = _decode_pixels(dataset).reshape(shape) if has_pixels else np.broadcast_to(np.int16(0), shape)

    first_tags = frame_tags[0]
    patient_position = parse_patient_position(dataset.get("PatientPosition"))
    tr_s = convert_to_volume_tr_s(first_tags.get_volume_interval_ms())
    series_name, series_number = first_tags.get_series_name_and_number()
    isocentre_mm = first_tags.get_isocentre_mm(patient_position)
    template = Volume(
        series_name, 0, frames, np.eye(4), tr_s, patient_position=patient_position, isocentre_lps_mm=isocentre_mm
    )
    description = str(dataset.get("SeriesDescription", ""))
    instance_number = int(dataset.get("InstanceNumber") or 0)

    images = []
    for tags, pixels in zip(frame_tags, frames, strict=True):
        counter, slice_count = tags.get_counter_and_slice_count()
        if has_pixels:
            pixels = tags.rescale_pixels(pixels[::-1] if tags.has_reversed_rows(counter) else pixels)
        data, lps_from_voxel = _compute_voxel_grid(tags, pixels)
        time_stamp_s = tags.get_time_stamp_s()
        volume = replace(
            template,
            index=counter,
            data=data,
            lps_from_voxel=lps_from_voxel,
            acquired_s=time_stamp_s,
            slice_times_s=tags.get_slice_times_s(data.shape[2], time_stamp_s),
        )
        kind, echo_time_ms = tags.get_image_kind(), tags.get_echo_time_ms()
        images.append(
            ScannerImage(volume, slice_count, kind, echo_time_ms, series_number, description, instance_number)
        )

    # A multi-frame file contains every slice position of its volumes, unless it is part of a concatenation.
    position_count = len({image.slice_position for image in images if image.kind == MAGNITUDE})
    if position_count > 1 and "ConcatenationUID" not in dataset:
        images = [image._replace(slice_count=position_count) for image in images]
    return sort_by_acquisition(images, lambda image: image)


def _decode_pixels(dataset: Dataset) -> np.ndarray:
    try:
        return dataset.pixel_array
    except Exception as error:
        transfer_syntax = dataset.file_meta.TransferSyntaxUID
        problem = f"cannot be decoded from {transfer_syntax.name}" if transfer_syntax.is_compressed else "is truncated"
        raise FileFormatError(f"the PixelData of a DICOM file {problem}") from error


@lru_cache(maxsize=16)
def _compute_pixel_axes(orientation: tuple[float, ...], spacing_mm: tuple[float, ...]) -> np.ndarray:
    """Return the (3, 3) matrix whose columns are the steps in mm along a row and a column, and the unit normal."""
    row_direction, column_direction = np.reshape(np.array(orientation, float), (2, 3))
    row_spacing_mm, column_spacing_mm = map(float, spacing_mm)
    normal = normalize_vectors(np.cross(row_direction, column_direction))
    return np.c_[row_direction * column_spacing_mm, column_direction * row_spacing_mm, normal]


def _compute_voxel_grid(tags: FrameTags, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert one frame's (rows, columns) `pixels` to (width, height, slices) voxels and their `lps_from_voxel`."""
    orientation, spacing_mm = (tuple(tags.get_value(name)) for name in ("ImageOrientationPatient", "PixelSpacing"))
    axes = _compute_pixel_axes(orientation, spacing_mm).copy()

    tile_origins_mm = tags.get_uih_tile_origins_mm()
    if (slice_count := len(tile_origins_mm)) > 1:
        tile_columns = ceil(sqrt(slice_count))
        axes[:, 2] = (tile_origins_mm[-1] - tile_origins_mm[0]) / (slice_count - 1)
        data = split_mosaic(pixels, ceil(slice_count / tile_columns), tile_columns, slice_count)
        return data, make_affine(axes, tile_origins_mm[0])

    lps_from_pixel = make_affine(axes, np.array(tags.get_value("ImagePositionPatient"), float))
    slice_count, mosaic_normal = tags.get_siemens_mosaic_layout()
    if not slice_count:
        return pixels.T[:, :, None], lps_from_pixel

    tiles_per_side = ceil(sqrt(slice_count))
    data = split_mosaic(pixels, tiles_per_side, tiles_per_side, slice_count)
    is_reversed = mosaic_normal is not None and mosaic_normal @ axes[:, 2] < 0
    axes[:, 2] *= float(tags.get_value("SpacingBetweenSlices")) * (-1 if is_reversed else 1)
    # ImagePositionPatient is the corner of an image of the mosaic's size that is centred on the first slice.
    first_voxel_offset = np.r_[np.subtract(pixels.T.shape, data.shape[:2]) / 2, 0]
    return data, make_affine(axes, transform_points(lps_from_pixel, first_voxel_offset))
