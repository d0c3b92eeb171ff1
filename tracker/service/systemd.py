"""Readiness and watchdog notifications for systemd, as specified in sd_notify(3)."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify_systemd(state: str) -> None:
    """Send `state`, such as "READY=1", to the service manager. Do nothing unless it has set `NOTIFY_SOCKET`."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):  # an abstract socket
            address = "\0" + address[1:]
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
                notify_socket.sendto(state.encode(), socket.MSG_DONTWAIT, address)
        except OSError as error:
            log.warning("cannot send %s to NOTIFY_SOCKET: %s", state, error.strerror)
