"""Parser for the vSend image stream, whose header is defined in MURFI's RtExternalSenderImageInfo.h."""

from collections.abc import Iterator
from io import BufferedIOBase
from math import ceil, prod, sqrt

import numpy as np

from ...proto import Refused, Volume
from ...proto.limits import check_shape
from ...proto.transforms import LPS_FROM_RAS
from .assembly.scanner_image import (
    MAGNITUDE,
    MOTION_CORRECTED,
    ScannerImage,
    ScannerItem,
    convert_to_volume_tr_s,
    split_mosaic,
)
from .streams import read_exactly

_MAGIC_NUMBERS = b"ERTI", b"SIMU"
_WORD_BYTES = 4  # the size of a magic number, and of each field of the optional size prefix
_MAX_HEADER_BYTES = 4096
UNPOSITIONED_SLICE = "single slices, for which vSend gives no position"
"""The `ScannerImage.kind` of a single slice, of whose affine only the pixel size is meaningful."""
HEADER_DTYPE = np.dtype(
    [
        ("magic", "S5"), ("version", "<i4"), ("series_uid", "S64"), ("scan_type", "S64"), ("image_type", "S16"),
        ("note", "S256"), ("data_type", "S16"), ("little_endian", "?"), ("mosaic", "?"), ("spacing_mm", "<f8", 4),
        ("shape", "<i4", 3), ("ras_from_voxel", "<f4", (4, 4)), ("tr_ms", "<i4"), ("delay_ms", "<i4"),
        ("counter", "<i4"), ("total", "<i4"), ("corrected", "?"), ("correction_order", "S5"), ("correction", "<f8", 6),
    ],
    align=True,
)  # fmt: skip
# NumPy type codes by dataType. Senders label unsigned 16-bit magnitudes as int16_t.
_TYPE_CODES = {
    "char": "i1", "uchar": "u1", "int16_t": "u2", "uint16_t": "u2", "int32_t": "i4", "uint32_t": "u4",
    "float32_t": "f4", "float64_t": "f8",
}  # fmt: skip


def read_vsend_images(stream: BufferedIOBase) -> Iterator[ScannerItem]:
    """Yield an image or an error for each record in `stream`.

    A record may start with an 8-byte prefix (header size, data size). With the prefix, an invalid image is yielded as
    an error and parsing continues. Without it, the start of the next record is unknown, so the error is raised.
    """
    while first_word := stream.read(_WORD_BYTES):
        if first_word in _MAGIC_NUMBERS:
            header = _parse_header(first_word + read_exactly(stream, HEADER_DTYPE.itemsize - _WORD_BYTES))
            yield _decode_image(header, read_exactly(stream, _compute_data_bytes(header)))
            continue
        header_bytes = int.from_bytes(first_word, "little")
        if not HEADER_DTYPE.itemsize <= header_bytes <= _MAX_HEADER_BYTES:
            raise Refused(
                "a vSend record must start with ERTI, SIMU or a header size of "
                f"{HEADER_DTYPE.itemsize} to {_MAX_HEADER_BYTES} bytes"
            )
        data_bytes = int.from_bytes(read_exactly(stream, _WORD_BYTES), "little")
        header = _parse_header(read_exactly(stream, header_bytes))
        pixel_data = read_exactly(stream, data_bytes)
        try:
            yield _decode_image(header, pixel_data)
        except Refused as error:
            yield error


def _parse_header(buffer: bytes) -> np.void:
    """Parse the standard fields in `buffer`. The single-slice fields at the end of an extended header are ignored."""
    if not buffer.startswith(_MAGIC_NUMBERS):
        raise Refused("a vSend header must start with ERTI or SIMU")
    return np.frombuffer(buffer, HEADER_DTYPE, 1)[0]


def _get_pixel_dtype(header: np.void) -> np.dtype:
    type_name = _decode_c_string(header["data_type"])
    if type_name not in _TYPE_CODES:
        raise Refused(f"the dataType of a vSend header must be one of {', '.join(_TYPE_CODES)}")
    byte_order = "<" if header["little_endian"] else ">"
    return np.dtype(byte_order + _TYPE_CODES[type_name])


def _compute_tile_grid(header: np.void) -> tuple[int, int]:
    """Return the number of tile rows and tile columns. A volume that is not a mosaic is one column of tiles."""
    if header["shape"].min() < 1:
        raise Refused(f"a vSend header has the image size {header['shape'].tolist()}; each value must be at least 1")
    is_single_slice = _decode_c_string(header["image_type"]).startswith("2D")
    slice_count = 1 if is_single_slice else int(header["shape"][2])
    if not header["mosaic"]:
        return slice_count, 1
    tiles_per_side = ceil(sqrt(slice_count))
    return tiles_per_side, tiles_per_side


def _compute_data_bytes(header: np.void) -> int:
    pixel_count = prod([*_compute_tile_grid(header), *header["shape"][:2].tolist()])
    return pixel_count * _get_pixel_dtype(header).itemsize


def _decode_image(header: np.void, pixel_data: bytes) -> ScannerImage:
    """Return the volume or the single slice that `header` describes and `pixel_data` contains."""
    tile_rows, tile_columns = _compute_tile_grid(header)
    dtype = _get_pixel_dtype(header)
    width, height, slice_count = header["shape"].tolist()
    is_one_plane = len(pixel_data) == width * height * dtype.itemsize
    is_single_slice = tile_rows == 1 or (is_one_plane and not header["mosaic"])
    if is_single_slice:
        tile_rows = tile_columns = slice_count = 1
    elif is_one_plane and width % tile_columns == height % tile_rows == 0:
        # Some senders give the size of the full mosaic instead of the size of one tile.
        width, height = width // tile_columns, height // tile_rows
    check_shape((width, height, slice_count))
    mosaic_shape = tile_rows * height, tile_columns * width
    expected_bytes = prod(mosaic_shape) * dtype.itemsize
    if len(pixel_data) != expected_bytes:
        raise Refused(f"a vSend image has {len(pixel_data)} bytes, but its header implies {expected_bytes}")
    data = split_mosaic(np.frombuffer(pixel_data, dtype).reshape(mosaic_shape), tile_rows, tile_columns, slice_count)
    tr_s = convert_to_volume_tr_s(int(header["tr_ms"]) + int(header["delay_ms"]))
    lps_from_voxel = LPS_FROM_RAS @ header["ras_from_voxel"]
    if is_single_slice and (header["spacing_mm"][:2] > 0).all():
        lps_from_voxel = np.diag([*header["spacing_mm"][:2], 1, 1])
    volume = Volume(_decode_c_string(header["series_uid"]), int(header["counter"]), data, lps_from_voxel, tr_s)
    description = " ".join(_decode_c_string(header[name]) for name in ("scan_type", "image_type", "note"))
    kind = UNPOSITIONED_SLICE if is_single_slice else MAGNITUDE
    return ScannerImage(volume, kind=MOTION_CORRECTED if header["corrected"] else kind, description=description)


def _decode_c_string(buffer: bytes) -> str:
    return buffer.split(b"\0")[0].decode("ascii", "replace")
