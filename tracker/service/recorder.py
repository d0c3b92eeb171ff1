"""Recording of volumes, anatomical slices, commands, poses and errors to a file of consecutive msgpack maps."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from tempfile import mkstemp
from threading import Thread
from typing import Any
from zlib import crc32

import msgpack

from ...proto import Control, Error, Pose
from ...proto.wire import ImageMessage, convert_to_dict

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
"""The version in the header of a recording."""
SUFFIX = ".ftrec"
"""The file name extension of a recording."""
# Number of messages that can await writing. If the queue overflows, the recording stops.
_MAX_QUEUE_LENGTH = 128


class Recorder:
    """Writes messages to a new file in a background thread, so that disk latency does not delay tracking."""

    def __init__(self, directory: Path, settings: dict[str, Any]) -> None:
        """Create a recording in `directory`, named by the UTC time, with `settings` in its header."""
        directory.mkdir(parents=True, exist_ok=True)
        # `mkstemp` creates a file that only its owner can read, as is required for patient images.
        descriptor, path = mkstemp(SUFFIX, time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime()), directory)
        self.path = Path(path)
        self.failure: str | None = None
        """Why the recording stopped, or None while it is running."""
        self._queue: Queue[tuple[ImageMessage | Control | Pose | Error, dict[str, Any]] | None] = Queue(
            _MAX_QUEUE_LENGTH
        )
        header = {"type": "recording", "version": FORMAT_VERSION, "settings": settings}
        self._thread = Thread(target=self._write_messages, args=(descriptor, header), daemon=True)
        self._thread.start()

    def record_message(self, message: ImageMessage | Control | Pose | Error, **extra_fields: Any) -> None:
        """Queue `message` for writing, with `extra_fields` added to its map. This never blocks.

        After a failure, no further message is queued, so a recording never has a gap.
        """
        if self.failure is None:
            try:
                self._queue.put_nowait((message, extra_fields))
            except Full:
                self._report_failure("the disk is too slow and the write queue is full")

    def close(self) -> None:
        """Write the queued messages and close the file."""
        while self._thread.is_alive():  # the writer thread can fail and exit while the queue is full
            with suppress(Full):
                self._queue.put(None, timeout=0.1)
                self._thread.join()

    def _write_messages(self, descriptor: int, header: dict[str, Any]) -> None:
        """Write `header` and then the queued messages to the file `descriptor`, until None is dequeued."""
        try:
            with os.fdopen(descriptor, "wb") as file:
                msgpack.pack(header, file)
                file.flush()
                for message, extra_fields in iter(self._queue.get, None):
                    record = convert_to_dict(message) | extra_fields
                    if isinstance(message, ImageMessage):
                        record["crc32"] = crc32(record["data"])
                    msgpack.pack(record, file)
                    file.flush()
        except OSError as error:
            self._report_failure(error.strerror or type(error).__name__)

    def _report_failure(self, reason: str) -> None:
        self.failure = reason
        log.error("recording stopped: %s; tracking continues", reason)
