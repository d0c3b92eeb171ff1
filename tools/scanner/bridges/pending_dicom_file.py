"""Detection of when a DICOM file that the scanner is writing becomes complete."""

import os
import time
import warnings
from io import BytesIO
from pathlib import Path

import numpy as np

from ....proto import FileFormatError, Refused
from ...io.assembly.scanner_image import ScannerImage
from ...io.dicom.frame_elements import read_dataset
from ...io.dicom.images import NON_DICOM_FILES, NON_IMAGE_OBJECTS, check_pixel_data, extract_images, is_image_storage

_MAX_FILE_BYTES = 2**28
# A file that may be preallocated is accepted after it has been unchanged for this time.
_PREALLOCATION_WAIT_S = 1.0
# A file that cannot be parsed is reported after it has been unchanged for this time.
_WRITE_TIMEOUT_S = 30.0
_WRITE_BLOCK_BYTES = 4096  # copy programs write multiples of this size
_STAT_BLOCK_BYTES = 512  # the unit of st_blocks
_PREAMBLE_BYTES = 128  # the DICOM magic number follows the preamble


class PendingDicomFile:
    """A new file in the export directory, which is parsed again after each change until it is complete."""

    def __init__(self, path: Path, known_trailing_zero_counts: set[int]) -> None:
        """Monitor `path`.

        `known_trailing_zero_counts` is shared by all files of an export. It collects the numbers of trailing zero
        bytes in files that proved complete, so that later files with the same empty region are not delayed.
        """
        self._path = path
        self._known_trailing_zero_counts = known_trailing_zero_counts
        self._size_and_mtime = (-1, -1)
        self._last_change_s = time.monotonic()
        self._images: list[ScannerImage] | None = None
        self._error_or_skip_reason: Refused | str = NON_DICOM_FILES
        self._trailing_zero_count = 0
        self._may_be_preallocated = False

    @property
    def has_timed_out(self) -> bool:
        """Whether the file has been unchanged for longer than `_WRITE_TIMEOUT_S`."""
        return time.monotonic() - self._last_change_s > _WRITE_TIMEOUT_S

    def poll_images(self) -> list[ScannerImage] | Refused | str | None:
        """Return the images of a complete file, an error or a skip reason for an unusable one, or None to retry."""
        file_status = self._path.stat()
        now_s = time.monotonic()
        if file_status.st_size > _MAX_FILE_BYTES:
            return Refused(f"a file has {file_status.st_size} bytes, which is over the limit of {_MAX_FILE_BYTES}")
        size_and_mtime = file_status.st_size, file_status.st_mtime_ns
        if size_and_mtime != self._size_and_mtime:
            self._parse_file(file_status)
            self._size_and_mtime = size_and_mtime
            self._last_change_s = now_s
        if self._images is None:
            is_final = self._error_or_skip_reason == NON_IMAGE_OBJECTS or self.has_timed_out
            return self._error_or_skip_reason if is_final else None
        if self._may_be_preallocated:
            if now_s - self._last_change_s < _PREALLOCATION_WAIT_S:
                return None
            self._parse_file(file_status)  # the modification time may be too coarse to show the last write
            self._known_trailing_zero_counts.add(self._trailing_zero_count)
        return self._images

    def _parse_file(self, file_status: os.stat_result) -> None:
        self._images = None
        content = self._path.read_bytes()
        if not content.startswith(b"DICM", _PREAMBLE_BYTES):
            return
        try:
            with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values
                dataset = read_dataset(BytesIO(content))
            if "SOPClassUID" in dataset and not is_image_storage(dataset):
                self._error_or_skip_reason = NON_IMAGE_OBJECTS
            else:
                check_pixel_data(dataset)
                self._images = extract_images(dataset)
                self._check_trailing_zeros(content, file_status, self._images[-1])
        except Refused as error:
            self._error_or_skip_reason = error
        except Exception:  # pydicom raises many exception types for a partially written header
            self._error_or_skip_reason = FileFormatError("a DICOM file has a corrupt header")

    def _check_trailing_zeros(self, content: bytes, file_status: os.stat_result, last_image: ScannerImage) -> None:
        """Determine whether the zeros at the end of `content` may be space that has not been written yet.

        Some copy programs set the file size before they write the data. Rows of zeros are also common in complete
        images, so a second indication is required before the file is delayed.
        """
        written_bytes = len(content.rstrip(b"\0"))
        self._trailing_zero_count = len(content) - written_bytes
        row_maxima = np.abs(last_image.volume.data[:, :, -1]).max(0)
        is_sparse_file = _STAT_BLOCK_BYTES * getattr(file_status, "st_blocks", len(content)) < len(content)
        ends_at_block_boundary = -written_bytes % _WRITE_BLOCK_BYTES < 2  # the last pixel's high byte may be 0
        is_unexpectedly_empty = (
            not row_maxima[len(row_maxima) // 2 :].any()
            and self._trailing_zero_count not in self._known_trailing_zero_counts
        )
        ends_with_zero_rows = not row_maxima[-2:].any()
        self._may_be_preallocated = ends_with_zero_rows and (
            is_sparse_file or ends_at_block_boundary or is_unexpectedly_empty
        )
