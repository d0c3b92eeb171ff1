"""Indexing of DICOM files by their headers."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pydicom import Dataset
from pydicom.misc import is_dicom

from ....proto import FileFormatError, Refused
from ..assembly.scanner_image import ScannerImage
from ..assembly.series_index import IndexEntry, IndexItem
from .frame_elements import read_dataset
from .images import NON_DICOM_FILES, NON_IMAGE_OBJECTS, check_pixel_data, extract_images, is_image_storage


def index_dicom_files(path: Path) -> Iterator[IndexItem]:
    """Yield an entry for each image in the file or directory tree at `path`, without reading its pixels.

    A file without images yields a skip reason or an error instead. Hidden files are ignored.
    """
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if not file.is_file() or file.name.startswith("."):
            continue
        try:
            if not is_dicom(file):
                yield NON_DICOM_FILES
            elif not is_image_storage(header := _read_dataset(file, stop_before_pixels=True)):
                yield NON_IMAGE_OBJECTS
            else:
                load_images = partial(_load_images, file)
                yield from (IndexEntry(image, load_images) for image in extract_images(header))
        except Refused as error:
            yield error


def _load_images(file: Path) -> list[ScannerImage]:
    dataset = _read_dataset(file, stop_before_pixels=False)
    check_pixel_data(dataset)
    return extract_images(dataset)


def _read_dataset(file: Path, stop_before_pixels: bool) -> Dataset:
    try:
        with warnings.catch_warnings(action="ignore"), file.open("rb") as stream:  # warnings quote header values
            return read_dataset(stream, stop_before_pixels)
    except Exception as error:  # pydicom raises many exception types
        raise FileFormatError(f"a DICOM file has a corrupt header ({type(error).__name__})") from error
