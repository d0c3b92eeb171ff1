"""Reader for the recordings that `serve --record` writes: a header record followed by a stream of msgpack messages."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

import msgpack
import msgspec

from ...proto import Control, Error, FileFormatError, Pose, Refused, Volume
from ...proto.limits import MAX_MESSAGE_BYTES
from ...proto.validation import FiniteFloat, convert_fields
from ...proto.wire import MAX_CONTAINER_ITEMS, ImageMessage, parse_control, parse_image_message, parse_reply
from ...tracker.body.model import BodyModel
from ...tracker.service.recorder import FORMAT_VERSION
from .errors import SkippedVolume, wrap_errors

log = logging.getLogger(__name__)

type RecordedItem = ImageMessage | Control | Pose | SkippedVolume | Refused

# Matches the start of a record: a msgpack map header, then the key "type" with the name of a recorded message type.
_RECORD_START_PATTERN = re.compile(
    rb"(?:[\x80-\x8f]|\xde\x00.)\xa4type(?:\xa6volume|\xa5slice|\xa7control|\xa4pose|\xa5error)", re.DOTALL
)


class _RecordedSettings(msgspec.Struct):
    """The daemon settings in the header that a replay needs."""

    deadline_s: FiniteFloat | None = None
    body: bytes | None = None


class RecordingFile:
    """A recording, which can be iterated any number of times."""

    count: int | None = None
    """The number of volumes, which is unknown because the header does not store it."""
    deadline_s: float | None
    """The `--deadline` of the recorded daemon."""
    body: BodyModel | None
    """The `--body` model of the recorded daemon."""

    def __init__(self, path: Path) -> None:
        """Read the header of the file `path`. Raise `Refused` if it is not a recording of a supported version."""
        self._path = path
        header: dict[str, Any] = {}
        with path.open("rb") as file, suppress(Refused, EOFError):
            header, self._header_bytes = _read_record(file, 0)
        if header.get("type") != "recording":
            raise FileFormatError(f"{path} is not a fetaltrack recording")
        version = header.get("version")
        if version != FORMAT_VERSION:
            raise FileFormatError(f"{path} has recording format {version}; this release reads {FORMAT_VERSION}")
        with wrap_errors(f"{path} has damaged settings"):
            settings = convert_fields(header.get("settings", {}), _RecordedSettings)
            self.deadline_s = settings.deadline_s
            self.body = None if settings.body is None else BodyModel.from_bytes(settings.body, "its body model")

    def __iter__(self) -> Iterator[RecordedItem]:
        """Yield the live tracker's inputs and poses in their original order, and an error for each damaged record."""
        previous: Volume | None = None
        for message in self._read_messages():
            if isinstance(message, Volume):
                # Release 0.1.0 started a new series at a new name or a repeated index, without recording a reset.
                if previous and (message.series != previous.series or message.index <= previous.index):
                    yield Control("reset")
                previous = message
            elif isinstance(message, Control) and message.command == "reset":
                previous = None
            if not isinstance(message, Error):
                yield message

    def read_outcomes(self) -> Iterator[Pose | Error | SkippedVolume]:
        """Yield what the daemon did with each volume, in order. Damaged records are omitted."""
        return (message for message in self._read_messages() if isinstance(message, Pose | Error | SkippedVolume))

    def _read_messages(self) -> Iterator[RecordedItem | Error]:
        """Yield all messages, with a placeholder for a skipped volume. After a damaged record, resume at the next."""
        with self._path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as content:
            start = self._header_bytes
            while start < len(content):
                try:
                    record, end = _read_record(file, start)
                    message = _parse_record(record)
                except (Refused, EOFError) as error:
                    next_record = _RECORD_START_PATTERN.search(content, start + 1)
                    end = next_record.start() if next_record else len(content)
                    if isinstance(error, EOFError) and not next_record:
                        log.warning("%s ends within a record, as after a killed daemon; it is skipped", self._path)
                    else:
                        yield FileFormatError(f"{self._path} is damaged between bytes {start} and {end}: {error}")
                else:
                    if isinstance(message, Volume) and record.get("skipped"):
                        yield SkippedVolume(message.series, message.index)
                    else:
                        yield message
                start = end


def _read_record(file: BinaryIO, offset: int) -> tuple[dict[str, Any], int]:
    """Return the msgpack map at the byte `offset` of `file`, and the offset of the next record."""
    file.seek(offset)
    unpacker = msgpack.Unpacker(file, max_buffer_size=2 * MAX_MESSAGE_BYTES, max_array_len=MAX_CONTAINER_ITEMS)
    with wrap_errors("the record is not a msgpack map"):
        for record in unpacker:
            return {**record}, offset + unpacker.tell()
    raise EOFError("the record extends past the end of the file")


def _parse_record(record: dict[str, Any]) -> ImageMessage | Control | Pose | Error:
    if record.get("type") in ("volume", "slice"):
        image = parse_image_message(record)
        if "crc32" in record and record["crc32"] != crc32(record["data"]):
            raise FileFormatError(f"{record['type']} {image.index} has a bad checksum")
        return image
    if record.get("type") == "control":
        return parse_control(record)
    message = parse_reply(record)
    if not isinstance(message, Pose | Error):
        raise FileFormatError("the record's type must be volume, slice, control, pose or error")
    return message
