"""The server side of one MRD streaming connection."""

import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BufferedRWPair
from uuid import uuid4

from ....proto import Refused
from ...io.assembly.scanner_image import ScannerImage, ScannerItem
from ...io.mrd.library import MessageId
from ...io.mrd.measurement import Measurement
from ...io.mrd.stream import MrdImage, read_mrd_messages


def receive_mrd_images(stream: BufferedRWPair, send_back: bool) -> Iterator[ScannerItem]:
    """Yield an image, an error or a skip reason for each data message in `stream`, then send the close message.

    If `send_back` is True, also return every image to the client, with the same pixels and geometry.
    """

    def send_reply(message: bytes) -> None:
        with suppress(OSError):
            stream.write(message)
            stream.flush()

    connection_id = uuid4().hex[:8]
    measurement = Measurement(f"mrd-{connection_id}")
    # Replies are written by another thread, because a client may not read them until it has sent everything.
    with ThreadPoolExecutor(1) as writer:
        try:
            for message in read_mrd_messages(stream):
                if isinstance(message, bytes):
                    measurement.parse_header(message)
                elif isinstance(message, MrdImage):
                    yield _convert_image(measurement, message, connection_id)
                    if send_back:
                        # Without this attribute, FIRE and OpenRecon may reorient a returned image.
                        reply = message.replace_attribute("Keep_image_geometry", "1")
                        writer.submit(send_reply, reply.encode_message())
                else:
                    yield message
        finally:
            writer.submit(send_reply, struct.pack("<H", MessageId.CLOSE))


def _convert_image(measurement: Measurement, image: MrdImage, connection_id: str) -> ScannerImage | Refused:
    try:
        return measurement.convert_image(image)._replace(run_id=connection_id)
    except Refused as error:
        return error
