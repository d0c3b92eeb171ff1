"""The DICOM bridge, which monitors a scanner's real-time export directory."""

import logging
import time
from math import inf
from pathlib import Path
from threading import Event

from ...io.assembly.scanner_image import ScannerImage, sort_by_acquisition
from .directory_poller import DirectoryPoller
from .forwarder import VolumeForwarder
from .pending_dicom_file import PendingDicomFile

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.004
# While files keep arriving, they are collected for at most this time before they are sorted and forwarded.
_MAX_BATCH_DURATION_S = 0.5
# A volume with an unknown slice count is complete after this time without a new image.
_SLICE_TIMEOUT_S = 0.3
# The series is considered finished after this number of TRs without a new image.
_SERIES_TIMEOUT_TRS = 3
_DEFAULT_TR_S = 10.0  # for the series timeout, if the images have no TR


def watch_directory(directory: Path, forwarder: VolumeForwarder, stop_event: Event) -> None:
    """Pass the images of each new DICOM file under `directory` to `forwarder`, until `stop_event` is set."""
    export_reader = _ExportReader(directory, forwarder)
    log.info("watching for new files")
    slice_deadline_s = series_deadline_s = inf
    while not stop_event.wait(_POLL_INTERVAL_S):
        for image in export_reader.read_batch():
            forwarder.add_item(image)
            slice_deadline_s = time.monotonic() + _SLICE_TIMEOUT_S
            series_deadline_s = time.monotonic() + _SERIES_TIMEOUT_TRS * (image.volume.tr_s or _DEFAULT_TR_S)
        if time.monotonic() > slice_deadline_s and not export_reader.has_pending_files:
            forwarder.flush_volumes(only_unknown_slice_count=True)
            slice_deadline_s = inf
        if time.monotonic() > series_deadline_s:
            log.warning("no new image for %d TRs: the series has ended, or the export has stopped", _SERIES_TIMEOUT_TRS)
            forwarder.flush_volumes()
            forwarder.log_skip_summary()
            series_deadline_s = inf


class _ExportReader:
    """Reads the new files of an export directory as they become complete, and reports unusable ones to a forwarder."""

    def __init__(self, directory: Path, forwarder: VolumeForwarder) -> None:
        self._poller = DirectoryPoller(directory)
        self._forwarder = forwarder
        self._pending_files: list[PendingDicomFile] = []
        self._known_trailing_zero_counts: set[int] = set()
        self._is_directory_readable = True

    @property
    def has_pending_files(self) -> bool:
        return bool(self._pending_files)

    def read_batch(self) -> list[ScannerImage]:
        """Return the newly completed images in acquisition order, which may differ from the order of copying."""
        images: list[ScannerImage] = []
        deadline_s = time.monotonic() + _MAX_BATCH_DURATION_S
        while time.monotonic() < deadline_s:
            self._discover_files()
            if not (new_images := self._read_complete_files()):
                break
            images += new_images
        return sort_by_acquisition(images, lambda image: image)

    def _discover_files(self) -> None:
        try:
            new_paths = self._poller.poll_new_files()
        except OSError as error:
            if self._is_directory_readable:  # log once per outage
                log.warning("cannot read the export directory: %s", error.strerror)
            self._is_directory_readable = False
        else:
            self._pending_files += [PendingDicomFile(path, self._known_trailing_zero_counts) for path in new_paths]
            self._is_directory_readable = True

    def _read_complete_files(self) -> list[ScannerImage]:
        images = []
        for file in self._pending_files.copy():
            try:
                result = file.poll_images()
            except FileNotFoundError:
                result = []  # a temporary file was renamed, and will be discovered under its new name
            except OSError as error:
                result = f"files that cannot be read ({error.strerror})" if file.has_timed_out else None
            if result is None:
                continue
            self._pending_files.remove(file)
            if isinstance(result, list):
                images += result
            else:
                self._forwarder.add_item(result)
        return images
