"""Parser for the MRD streaming protocol.

The `ismrmrd` package's deserializer is not used, because it rejects the XML headers of real scanners, reads MRD_INT
as 64 bits, and allocates whatever size a message declares.
"""

import struct
from collections.abc import Iterator
from ctypes import sizeof
from io import BufferedIOBase
from math import prod
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from ....proto import Refused
from ....proto.limits import MAX_VOXELS
from ..streams import read_exactly
from .library import MessageId, ismrmrd

_CONFIG_FILE_NAME_BYTES = 1024
_NDARRAY_MESSAGE_ID = 1030
_SAMPLE_BYTES = 4  # a float32 in an acquisition, or a uint32 in a waveform
_DTYPE_BY_CODE = dict(enumerate(["<u2", "<i2", "<u4", "<i4", "<f4", "<f8", "<c8", "<c16"], 1))

RAW_ACQUISITIONS = "raw acquisitions, which must be reconstructed first"  # a skip reason


class MrdImage(NamedTuple):
    """The contents of one MRD image message."""

    header: ismrmrd.ImageHeader
    attributes: bytes
    """The meta attributes, as XML."""
    data: np.ndarray
    """The voxels, indexed [channel, z, y, x]."""

    def replace_attribute(self, name: str, value: str) -> MrdImage:
        """Return a copy in which the meta attribute `name` has `value`. Attributes that are not valid XML are lost."""
        xml = self.attributes.rstrip(b"\0")
        try:
            root = ElementTree.fromstring(xml)
        except ElementTree.ParseError, ValueError, LookupError:
            root = ElementTree.Element("ismrmrdMeta")
        root[:] = [entry for entry in root if entry.findtext("name") != name]
        entry = ElementTree.SubElement(root, "meta")
        ElementTree.SubElement(entry, "name").text = name
        ElementTree.SubElement(entry, "value").text = value
        attributes = ElementTree.tostring(root, "utf-8", xml_declaration=True) + self.attributes[len(xml) :]
        header = ismrmrd.ImageHeader.from_buffer_copy(self.header)
        header.attribute_string_len = len(attributes)
        return MrdImage(header, attributes, self.data)

    def encode_message(self) -> bytes:
        """Serialize the image as a stream message, including its message ID."""
        message_id = struct.pack("<H", MessageId.IMAGE)
        attributes_size = struct.pack("<Q", len(self.attributes))
        return b"".join([message_id, bytes(self.header), attributes_size, self.attributes, self.data.tobytes()])


def read_mrd_messages(stream: BufferedIOBase) -> Iterator[bytes | MrdImage | str]:
    """Read `stream` up to its close message.

    Yield the XML header as bytes, each image as an `MrdImage`, and a skip reason for each other data message.
    Configuration and text messages are discarded.
    """
    while (message_id := _read_integer(stream, "<H")) != MessageId.CLOSE:
        if message_id in (MessageId.HEADER, MessageId.CONFIG_TEXT, MessageId.TEXT):
            text = read_exactly(stream, _read_integer(stream, "<I"))
            if message_id == MessageId.HEADER:
                yield text
        elif message_id == MessageId.CONFIG_FILE:
            read_exactly(stream, _CONFIG_FILE_NAME_BYTES)
        elif message_id == MessageId.IMAGE:
            yield _read_image(stream)
        elif message_id == MessageId.ACQUISITION:
            header = _read_structure(stream, ismrmrd.AcquisitionHeader)
            floats_per_sample = 2 * header.active_channels + header.trajectory_dimensions
            read_exactly(stream, _SAMPLE_BYTES * header.number_of_samples * floats_per_sample)
            yield RAW_ACQUISITIONS
        elif message_id == MessageId.WAVEFORM:
            header = _read_structure(stream, ismrmrd.WaveformHeader)
            read_exactly(stream, _SAMPLE_BYTES * header.number_of_samples * header.channels)
            yield "waveforms"
        elif message_id == _NDARRAY_MESSAGE_ID:
            data_type, _, dimension_count = struct.unpack("<3H", read_exactly(stream, 6))
            shape = struct.unpack(f"<{dimension_count}Q", read_exactly(stream, 8 * dimension_count))
            read_exactly(stream, prod(shape) * _get_dtype(data_type).itemsize)
            yield "arrays without an image header"
        else:
            raise Refused(f"MRD message ID {message_id} is not supported")


def check_value_count(value_count: int) -> None:
    """Raise `Refused` if an image's declared `value_count` exceeds `MAX_VOXELS`. Call this before allocating it."""
    if value_count > MAX_VOXELS:
        raise Refused(f"an MRD image declares {value_count} values, which is over the limit of {MAX_VOXELS}")


def _read_integer(stream: BufferedIOBase, struct_format: str) -> int:
    return struct.unpack(struct_format, read_exactly(stream, struct.calcsize(struct_format)))[0]


def _read_structure(stream: BufferedIOBase, structure_type: Any) -> Any:
    return structure_type.from_buffer_copy(read_exactly(stream, sizeof(structure_type)))


def _get_dtype(data_type: int) -> np.dtype:
    if data_type not in _DTYPE_BY_CODE:
        raise Refused(f"MRD data_type is {data_type}, but must be from 1 to {len(_DTYPE_BY_CODE)}")
    return np.dtype(_DTYPE_BY_CODE[data_type])


def _read_image(stream: BufferedIOBase) -> MrdImage:
    header = _read_structure(stream, ismrmrd.ImageHeader)
    shape = header.channels, *header.matrix_size[::-1]
    check_value_count(prod(shape))
    attributes = read_exactly(stream, _read_integer(stream, "<Q"))
    dtype = _get_dtype(header.data_type)
    data = np.frombuffer(read_exactly(stream, prod(shape) * dtype.itemsize), dtype).reshape(shape)
    return MrdImage(header, attributes, data)
