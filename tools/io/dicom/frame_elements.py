"""Reading of a DICOM file, with a fast parser for the per-frame functional groups of an enhanced image.

pydicom builds a `Dataset` for each of the thousands of nested items, which takes most of the time to read such a file.
"""

from collections.abc import Iterable
from functools import lru_cache
from io import BytesIO
from mmap import ACCESS_READ, mmap
from struct import Struct
from struct import error as StructError
from typing import Any, BinaryIO

from pydicom import Dataset, dcmread, filereader
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32
from pydicom.values import convert_value

type FrameElements = dict[int, Dataset | tuple[bytes, bytes]]
"""For each tag of one frame, either the functional group that contains it, or its encoded VR and value."""

# The functional groups that are needed; the last three are private.
_FUNCTIONAL_GROUP_TAGS = [
    *map(Tag, ("FrameContentSequence", "PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence")),
    *map(Tag, ("MRImageFrameTypeSequence", "MREchoSequence", "PixelValueTransformationSequence")),
    *map(Tag, ("MRTimingAndRelatedParametersSequence", "MRFOVGeometrySequence")),
    *map(Tag, (0x002110FE, 0x002111FE, 0x2005140F)),
]
_FUNCTIONAL_GROUP_NUMBERS = frozenset(map(int, _FUNCTIONAL_GROUP_TAGS))
_PER_FRAME_TAG = 0x52009230
_PIXEL_DATA_GROUP = 0x7FE0
_DELIMITER_GROUP, _ITEM_ELEMENT = 0xFFFE, 0xE000
_UNDEFINED_LENGTH = 0xFFFFFFFF
_LONG_LENGTH_VRS = frozenset(str(vr.value).encode() for vr in EXPLICIT_VR_LENGTH_32)
_unpack_header, _unpack_length = Struct("<HH2sH").unpack_from, Struct("<I").unpack_from
# The nesting depths of a frame's item, of its functional group sequences, and of the elements in a group's item.
_FRAME_DEPTH, _GROUP_DEPTH, _ELEMENT_DEPTH = 1, 2, 4


def read_dataset(file: BinaryIO, stop_before_pixels: bool = False) -> Dataset:
    """Read the DICOM `file` like `pydicom.dcmread`. Use `list_frame_elements` for the per-frame functional groups."""
    has_per_frame_groups = False

    def should_stop(tag: int, _vr: str | None, _length: int) -> bool:
        nonlocal has_per_frame_groups
        has_per_frame_groups = int.__eq__(tag, _PER_FRAME_TAG)
        return has_per_frame_groups or (stop_before_pixels and tag >> 16 == _PIXEL_DATA_GROUP)

    dataset = filereader.read_partial(file, should_stop)
    if not has_per_frame_groups:
        return dataset
    try:
        if dataset.original_encoding != (False, True) or dataset.file_meta.TransferSyntaxUID.is_deflated:
            raise ValueError("the encoding is not explicit VR little endian")
        if isinstance(file, BytesIO):
            frames, end = _scan_frames(file.getvalue(), file.tell())
        else:
            with mmap(file.fileno(), 0, access=ACCESS_READ) as content:
                frames, end = _scan_frames(content, file.tell())
    except ValueError, StructError:  # pydicom handles other encodings and reports corruption
        file.seek(0)
        return dcmread(file, stop_before_pixels=stop_before_pixels)
    file.seek(end)
    dataset.update(filereader.read_dataset(file, is_implicit_VR=False, is_little_endian=True, stop_when=should_stop))
    dataset.scanned_frames = frames
    return dataset


def list_frame_elements(dataset: Dataset) -> list[FrameElements]:
    """Return the elements of each frame of `dataset`. Per-frame functional groups take precedence over shared ones."""
    shared_elements = _index_groups(dataset.get("SharedFunctionalGroupsSequence", ()))
    frames = getattr(dataset, "scanned_frames", None)
    if frames is None:
        frames = [_index_groups([item]) for item in dataset.get("PerFrameFunctionalGroupsSequence", ())]
    return [shared_elements | elements for elements in frames] or [shared_elements]


@lru_cache(maxsize=4096)
def decode_value(vr: bytes, encoded_value: bytes) -> Any:
    """Return `encoded_value` as pydicom decodes an element of type `vr`. Most values are equal in all frames."""
    element = RawDataElement(Tag(0), vr.decode(), len(encoded_value), encoded_value, 0, False, True)
    return convert_value(vr.decode(), element)


def _index_groups(items: Iterable[Dataset]) -> FrameElements:
    """Map each tag in the needed functional groups of `items` to the first group that contains it."""
    sequences = (item[tag] for item in items for tag in _FUNCTIONAL_GROUP_TAGS if tag in item)
    groups = [sequence.value[0] for sequence in sequences if sequence.VR == "SQ" and sequence.value]
    # Iterating over a Dataset itself would parse its values.
    return {int(tag): group for group in reversed(groups) for tag in group.keys()}  # noqa: SIM118


def _scan_frames(content: bytes | mmap, offset: int) -> tuple[list[FrameElements], int]:
    """Return the elements of each frame in the sequence at `offset` of `content`, and the offset that follows it.

    Raise `ValueError` or `struct.error` if the sequence is truncated, or if only pydicom can interpret an element.
    """
    frames: list[FrameElements] = []
    elements: FrameElements = {}
    end_offsets: list[int] = []  # of the open sequences and items; -1 if a delimiter ends them
    is_needed_group = False
    while True:
        group, element, vr, length = _unpack_header(content, offset)
        offset += 8
        depth = len(end_offsets)
        if group == _DELIMITER_GROUP and element != _ITEM_ELEMENT and depth:
            end_offsets.pop()
        elif group == _DELIMITER_GROUP or vr == b"SQ":
            offset += 0 if group == _DELIMITER_GROUP else 4
            (length,) = _unpack_length(content, offset - 4)
            end_offsets.append(-1 if length == _UNDEFINED_LENGTH else offset + length)
            if depth == _FRAME_DEPTH:
                frames.append(elements := {})
            elif depth == _GROUP_DEPTH:
                is_needed_group = group << 16 | element in _FUNCTIONAL_GROUP_NUMBERS
        else:
            if vr in _LONG_LENGTH_VRS:
                (length,) = _unpack_length(content, offset)
                offset += 4
            if vr == b"UN" or not vr.isupper() or not depth:
                raise ValueError("an element has no known VR")
            if depth == _ELEMENT_DEPTH and is_needed_group:
                elements.setdefault(group << 16 | element, (vr, content[offset : offset + length]))
            offset += length
        while end_offsets and end_offsets[-1] == offset:
            end_offsets.pop()
        if not end_offsets:
            return frames, offset
