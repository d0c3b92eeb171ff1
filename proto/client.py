"""ZeroMQ clients for the daemon's volume, pose, image and control ports."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self
from uuid import uuid4

import zmq
from zmq.utils.monitor import recv_monitor_message

from .addresses import CONTROL_ADDRESS, POSES_ADDRESS, VOLUMES_ADDRESS
from .control import Control
from .errors import AddressError, Refused
from .keepalive import enable_tcp_keepalive
from .keys import configure_curve_client
from .limits import check_slice_image, check_volume
from .pose import Error, Pose, Status
from .slice_image import SliceImage
from .volume import Volume
from .wire import ImageMessage, Reply, decode_reply, decode_volume, encode_message

log = logging.getLogger(__name__)

# Maximum time that closing a `Sender` waits for queued volumes to be transmitted.
_SEND_LINGER_MS = 5000
# Reconnection interval of subscribers. It is shorter than the time a restarted daemon needs for its first pose.
_RECONNECT_INTERVAL_MS = 10
# Time after which a `Sender` drops a connection whose data is unacknowledged. Keepalive probes only an idle one.
_MAX_RETRANSMISSION_MS = 5000
# First byte of the message that an XPUB socket receives when a peer subscribes.
_SUBSCRIBE_PREFIX = b"\x01"


class _Connection:
    """A connected ZeroMQ socket with its own context, usable as a context manager."""

    def __init__(self, socket_type: int, address: str, linger_ms: int, keys: Path | None) -> None:
        """Connect a socket of `socket_type` to `address`, with CURVE encryption if `keys` is a key directory."""
        self._address = address
        self._context = zmq.Context()
        self._socket = self._context.socket(socket_type)
        self._socket.linger = linger_ms
        enable_tcp_keepalive(self._socket)
        if socket_type == zmq.SUB:
            self._socket.reconnect_ivl = _RECONNECT_INTERVAL_MS
        try:
            self._configure_socket()
            if keys:
                configure_curve_client(self._socket, Path(keys))
            self._socket.connect(address)
        except Refused:
            self.close()
            raise
        except zmq.ZMQError as error:
            self.close()
            raise AddressError(f"cannot connect to {address}; use an address such as {VOLUMES_ADDRESS}") from error

    def _configure_socket(self) -> None:
        """Set the options that a subclass needs before the socket connects."""

    def close(self) -> None:
        """Close the socket and its context."""
        self._context.destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Subscriber(_Connection):
    """Receives the daemon's messages. Iteration yields poses only; `receive` also returns errors and status."""

    def __init__(self, address: str = POSES_ADDRESS, keys: Path | None = None) -> None:
        """Subscribe to the pose port at `address`. `keys` is this client's directory from `fetaltrack keys`."""
        super().__init__(zmq.SUB, address, 0, keys)
        self._socket.subscribe(b"")

    def receive(self, timeout_s: float = 5.0) -> Reply:
        """Return the next message, or raise `TimeoutError` after `timeout_s` seconds.

        A running daemon publishes its status every second, so a longer timeout indicates that it is unavailable.
        """
        deadline_s = time.monotonic() + timeout_s
        while self._socket.poll(max(round(1000 * (deadline_s - time.monotonic())), 0)):
            if reply := decode_reply(self._socket.recv()):
                return reply
        raise TimeoutError(f"no message from a daemon at {self._address} in {timeout_s:g} s")

    def __iter__(self) -> Iterator[Pose]:
        """Yield poses indefinitely. If the daemon stops, log one warning and resume when it restarts."""
        has_warned = False
        while True:
            try:
                reply = self.receive()
            except TimeoutError as error:
                if not has_warned:
                    log.warning("%s; still listening", error)
                has_warned = True
                continue
            has_warned = False
            if isinstance(reply, Pose):
                yield reply


class ImageSubscriber(_Connection):
    """Receives the tracked volumes that a daemon republishes on its `--images` port."""

    def __init__(self, address: str, keys: Path | None = None) -> None:
        """Subscribe to the image port at `address`. `keys` is this client's directory from `fetaltrack keys`."""
        super().__init__(zmq.SUB, address, 0, keys)
        self._socket.subscribe(b"")

    def receive_latest(self) -> Volume | None:
        """Drain the queue without blocking and return its last volume, or None if it is empty or that is invalid."""
        payload = None
        while self._socket.poll(0):
            payload = self._socket.recv()
        message = decode_volume(payload) if payload else None
        return message if isinstance(message, Volume) else None


class Sender(_Connection):
    """Sends volumes and anatomical slices to the daemon."""

    def __init__(self, address: str = VOLUMES_ADDRESS, timeout_s: float = 60.0, keys: Path | None = None) -> None:
        """Connect to the volume port at `address`, and wait up to `timeout_s` seconds for the daemon to subscribe.

        ZeroMQ drops messages that are sent before the subscription. `keys` is this client's directory from
        `fetaltrack keys`.
        """
        super().__init__(zmq.XPUB, address, _SEND_LINGER_MS, keys)
        self._has_subscription = False
        self._has_handshake = False
        self._sender_id = uuid4().hex[:16]
        if not self._socket.poll(round(1000 * timeout_s)):
            self.close()
            raise TimeoutError(
                f"no daemon subscribed at {address} in {timeout_s:g} s;"
                " check that `fetaltrack serve` is running and that its --keys match the client's"
            )

    def _configure_socket(self) -> None:
        # Without ZMQ_IMMEDIATE, volumes queued for a stopped daemon would be delivered to its successor.
        self._socket.immediate = True
        self._socket.tcp_maxrt = _MAX_RETRANSMISSION_MS
        # The monitor reports a disconnection at once; the unsubscription message can arrive after the next send.
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)

    def is_connected(self) -> bool:
        """Return True if a daemon is currently subscribed. The socket reconnects to a restarted daemon."""
        while self._monitor.poll(0):
            self._has_handshake = recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
        while self._socket.poll(0):
            self._has_subscription = self._socket.recv().startswith(_SUBSCRIBE_PREFIX)
        return self._has_handshake and self._has_subscription

    def send(self, volume: Volume) -> bool:
        """Validate and send `volume`, with its `sender_id` and `sent_s` filled in, and return True.

        If no daemon is connected, log a warning and return False. The volume is then dropped, never delivered late.
        """
        check_volume(volume)
        return self._send_image(replace(volume, sender_id=self._sender_id, sent_s=time.monotonic()), "volume")

    def send_slice(self, image: SliceImage) -> bool:
        """Validate and send the anatomical slice `image`. Return False if it is dropped, as `send` does."""
        check_slice_image(image)
        return self._send_image(image, "slice")

    def _send_image(self, message: ImageMessage, kind: str) -> bool:
        if not self.is_connected():
            log.warning("%s %d was dropped: the daemon at %s is disconnected", kind, message.index, self._address)
            return False
        self._socket.send(encode_message(message), copy=False)
        return True


class _ControlClient(_Connection):
    def send_request(self, control: Control, timeout_s: float) -> Reply | None:
        self._socket.send(encode_message(control))
        if not self._socket.poll(round(1000 * timeout_s)):
            raise TimeoutError(
                f"no reply from {self._address} in {timeout_s:g} s; start `fetaltrack serve` with --control"
            )
        return decode_reply(self._socket.recv())


def send_control(
    control: Control, address: str = CONTROL_ADDRESS, timeout_s: float = 5.0, keys: Path | None = None
) -> Status:
    """Send `control` to the control port at `address`, and return the daemon's status after it has applied it.

    The command therefore applies to every volume sent after this call. Raise `Refused` if the daemon rejects it, and
    `TimeoutError` after `timeout_s` seconds without a reply. `keys` is this client's directory from `fetaltrack keys`.
    """
    with _ControlClient(zmq.REQ, address, 0, keys) as client:
        reply = client.send_request(control, timeout_s)
    if isinstance(reply, Error):
        raise Refused(reply.reason)
    if not isinstance(reply, Status):
        raise AddressError(f"{address} is not a daemon's control port; use the address given to `serve --control`")
    return reply
