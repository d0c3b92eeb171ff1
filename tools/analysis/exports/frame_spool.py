"""Temporary on-disk storage of 3D frames, from which NIfTI files are assembled without holding them in memory."""

import struct
import zlib
from collections.abc import Sequence
from io import SEEK_END, BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import nibabel
import numpy as np

from ...io.output_files import open_atomic

# The gzip magic number and the deflate method, with no flags, no time and an unknown operating system (RFC 1952).
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"
_FINAL_DEFLATE_BLOCK = b"\x03\x00"


class SpooledFrame(NamedTuple):
    """The location of one compressed frame in a `FrameSpool`."""

    offset_bytes: int
    size_bytes: int


class FrameSpool:
    """A temporary file of individually compressed frames.

    Each frame is a byte-aligned run of deflate blocks, so any sequence of frames can be copied into a .nii.gz file
    without recompression. The file has one gzip member, because the BIDS validator reads only the first.
    """

    def __init__(self, directory: Path) -> None:
        """Create the temporary file in `directory`."""
        self._file = TemporaryFile(dir=directory)  # noqa: SIM115

    def close(self) -> None:
        """Close and delete the temporary file."""
        self._file.close()

    def append_frame(self, frame: np.ndarray) -> SpooledFrame:
        """Compress and store `frame`, of shape (i, j, k), and return its location."""
        offset_bytes = self._file.seek(0, SEEK_END)
        size_bytes = self._file.write(_compress_blocks(frame.tobytes("F")))
        return SpooledFrame(offset_bytes, size_bytes)

    def write_nifti(self, path: Path, header: nibabel.Nifti1Header, frames: Sequence[SpooledFrame]) -> None:
        """Write `header` and then `frames`, which may repeat, to the owner-only .nii.gz file `path`."""
        header_buffer = BytesIO()
        header.write_to(header_buffer)
        checksum, byte_count = zlib.crc32(header_buffer.getvalue()), header_buffer.tell()
        with open_atomic(path, "wb") as file:
            file.write(_GZIP_HEADER + _compress_blocks(header_buffer.getvalue()))
            for frame in frames:
                self._file.seek(frame.offset_bytes)
                blocks = self._file.read(frame.size_bytes)
                file.write(blocks)
                voxel_bytes = zlib.decompressobj(-zlib.MAX_WBITS).decompress(blocks)
                checksum, byte_count = zlib.crc32(voxel_bytes, checksum), byte_count + len(voxel_bytes)
            file.write(_FINAL_DEFLATE_BLOCK + struct.pack("<II", checksum, byte_count % 2**32))


def _compress_blocks(data: bytes) -> bytes:
    """Return `data` as deflate blocks that refer to no earlier data, and that further blocks can follow."""
    compressor = zlib.compressobj(level=1, wbits=-zlib.MAX_WBITS)
    return compressor.compress(data) + compressor.flush(zlib.Z_FULL_FLUSH)
