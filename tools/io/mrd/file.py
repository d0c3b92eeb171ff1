"""Indexing of the images in an MRD file, which is either HDF5 or a saved stream."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

import h5py
import numpy as np

from ....proto import FileFormatError
from ..assembly.series_index import IndexEntry, IndexItem
from ..errors import wrap_errors
from ..nifti.file import get_nifti_stem
from .library import ismrmrd
from .measurement import Measurement
from .stream import RAW_ACQUISITIONS, MrdImage, check_value_count, read_mrd_messages

# The approximate size of one image header in 4-byte values, used to limit the size of an HDF5 header table.
_VALUES_PER_IMAGE_HEADER = 50


def index_mrd_file(path: Path) -> Iterator[IndexItem]:
    """Yield an entry for each image in the MRD file at `path`, and a skip reason for other data.

    A truncated stream yields its complete images and then an error.
    """
    name = get_nifti_stem(path.with_suffix(""))
    try:
        yield from _index_hdf5_file(path, name) if h5py.is_hdf5(path) else _index_stream_file(path, name)
    except EOFError as error:
        yield FileFormatError(f"{path} is truncated: {error}")


def _create_entry(measurement: Measurement, read_image: Callable[[], MrdImage], mrd_image: MrdImage) -> IndexEntry:
    """Return an entry that retains only the metadata of `mrd_image`, and calls `read_image` to load the voxels."""
    image = measurement.convert_image(mrd_image)
    placeholder = replace(image.volume, data=np.broadcast_to(np.int16(0), image.volume.data.shape))
    return IndexEntry(image._replace(volume=placeholder), lambda: [measurement.convert_image(read_image())])


def _index_stream_file(path: Path, name: str) -> Iterator[IndexEntry | str]:
    def read_image(offset: int) -> MrdImage:
        with path.open("rb") as stream:
            stream.seek(offset)
            return next(message for message in read_mrd_messages(stream) if isinstance(message, MrdImage))

    measurement = Measurement(name)
    with path.open("rb") as stream:
        offset = 0
        for message in read_mrd_messages(stream):
            if isinstance(message, bytes):
                measurement.parse_header(message)
            elif isinstance(message, str):
                yield message
            else:
                yield _create_entry(measurement, partial(read_image, offset), message)
            offset = stream.tell()


def _index_hdf5_file(path: Path, name: str) -> Iterator[IndexEntry | str]:
    """Index each top-level group of the HDF5 file as one measurement."""
    with wrap_errors(f"{path} cannot be read as MRD"):
        file = h5py.File(path)  # closed by garbage collection when no entry refers to it
        groups = [group for group in file.values() if isinstance(group, h5py.Group)]
        for number, group in enumerate(groups, 1):
            measurement = Measurement(name) if len(groups) == 1 else Measurement(f"{name}-{number}", number)
            if "xml" in group:
                measurement.parse_header(bytes(group["xml"][0]))
            if "data" in group:
                yield RAW_ACQUISITIONS
            for image_group in group.values():
                if isinstance(image_group, h5py.Group) and "header" in image_group:
                    yield from _index_image_group(measurement, image_group)


def _index_image_group(measurement: Measurement, image_group: h5py.Group) -> Iterator[IndexEntry]:
    voxels = image_group["data"]  # indexed [image, channel, z, y, x]
    check_value_count(max(prod(voxels.shape[1:]), _VALUES_PER_IMAGE_HEADER * len(image_group["header"])))

    def read_image(index: int, placeholder: MrdImage) -> MrdImage:
        with wrap_errors("an MRD image cannot be read"):
            data = voxels[index]
            return placeholder._replace(data=data["real"] + 1j * data["imag"] if data.dtype.names else data)

    zeros = np.broadcast_to(np.int16(0), (1, *voxels.shape[2:]))
    headers = image_group["header"][:].astype(ismrmrd.hdf5.image_header_dtype)
    for index, (header, attributes) in enumerate(zip(headers, image_group["attributes"][: len(headers)], strict=True)):
        placeholder = MrdImage(ismrmrd.ImageHeader.from_buffer_copy(header.tobytes()), attributes, zeros)
        yield _create_entry(measurement, partial(read_image, index, placeholder), placeholder)
