"""The TCP server of the MRD and vSend bridges."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedRWPair
from socket import socket
from threading import Event

from ....proto import Refused
from ....tracker.service.access import AccessPolicy
from ....tracker.service.tcp_server import TcpServer
from ...io.assembly.scanner_image import ScannerItem
from .forwarder import VolumeForwarder

log = logging.getLogger(__name__)


def serve_connections(
    address: str,
    access_policy: AccessPolicy,
    read_images: Callable[[BufferedRWPair], Iterator[ScannerItem]],
    forwarder: VolumeForwarder,
    stop_event: Event,
) -> None:
    """Accept connections at `address` from the peers that `access_policy` allows, until `stop_event` is set.

    Each connection is parsed by `read_images`, and the results are passed to `forwarder`.
    """

    def handle_connection(connection: socket) -> None:
        with suppress(OSError), connection.makefile("rwb") as stream:
            if not stream.peek(1):  # scanners open an empty connection to test the port
                return
            try:
                for item in read_images(stream):
                    forwarder.add_item(item)
            except (Refused, EOFError, OSError) as error:
                log.warning("a connection ended early: %s", error)
            forwarder.flush_volumes()
            forwarder.log_skip_summary()

    with TcpServer(address, access_policy, handle_connection) as server:
        log.info("listening at %s", server.address)
        stop_event.wait()
