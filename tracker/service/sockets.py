"""The daemon's ZeroMQ sockets."""

import time
from contextlib import ExitStack
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from ...proto import AddressError, KeyFileError, Volume
from ...proto.keepalive import enable_tcp_keepalive
from ...proto.keys import CLIENTS_DIRECTORY, configure_curve_server
from ...proto.limits import MAX_MESSAGE_BYTES
from ...proto.wire import Reply, encode_message
from .settings import DaemonSettings

# High-water marks, in messages, of the incoming volume queue and of each subscriber's outgoing image queue.
_VOLUME_QUEUE_LENGTH = 64
_IMAGE_QUEUE_LENGTH = 2
# ZeroMQ silently disconnects a peer that sends a larger frame. This limit is well above `MAX_MESSAGE_BYTES`, so that
# a moderately oversized message receives an error message instead.
_MAX_VOLUME_FRAME_BYTES = 8 * MAX_MESSAGE_BYTES
_MAX_CONTROL_FRAME_BYTES = 2**20
# Time allowed at shutdown for delivering the last poses.
_POSE_LINGER_MS = 200
# Time allowed at start-up for senders to reconnect. By default, ZeroMQ retries every 0.1 to 0.2 s.
_RECONNECT_PERIOD_S = 0.3


class DaemonSockets:
    """Opens the `volumes`, `poses`, `control` and `images` sockets at the addresses in `settings`."""

    def __init__(self, settings: DaemonSettings) -> None:
        self._settings = settings
        self.addresses: dict[str, str] = {}
        """The address of each open socket by name, with wildcard ports resolved."""
        with ExitStack() as resources:
            context = zmq.Context()
            resources.callback(context.destroy)
            context.linger = 0
            self.volumes = context.socket(zmq.SUB)
            self.volumes.rcvhwm = _VOLUME_QUEUE_LENGTH
            if not settings.connect:  # a connecting subscriber would never reconnect after an oversized frame
                self.volumes.maxmsgsize = _MAX_VOLUME_FRAME_BYTES
            self.poses = context.socket(zmq.PUB)
            self.poses.linger = _POSE_LINGER_MS
            self.control = context.socket(zmq.REP)
            self.control.maxmsgsize = _MAX_CONTROL_FRAME_BYTES
            self.images = context.socket(zmq.PUB)
            self.images.sndhwm = _IMAGE_QUEUE_LENGTH
            if settings.access.keys:  # without an authenticator, CURVE accepts every client
                resources.callback(_start_authenticator(context, settings.access.keys / CLIENTS_DIRECTORY).stop)
            for name in "volumes", "poses", "control", "images":
                if address := getattr(settings, name):
                    self.addresses[name] = self._open_socket(getattr(self, name), address)
            self._resources = resources.pop_all()
        self._poller = zmq.Poller()
        self._poller.register(self.volumes, zmq.POLLIN)
        self._poller.register(self.control, zmq.POLLIN)

    def close(self) -> None:
        """Close all sockets."""
        self._resources.close()

    def subscribe_to_volumes(self) -> None:
        """Start accepting volumes, after discarding those that senders queued for an earlier daemon process."""
        deadline = time.monotonic() + _RECONNECT_PERIOD_S
        while time.monotonic() < deadline:
            self.wait_for_message(0.01)  # polling discards messages that match no subscription
        self.volumes.subscribe(b"")

    def wait_for_message(self, timeout_s: float) -> None:
        """Block until a volume or a command can be read, or for `timeout_s` seconds (at least 1 ms)."""
        self._poller.poll(max(round(1000 * timeout_s), 1))

    def publish_message(self, message: Reply | Volume) -> None:
        """Publish `message`: a volume on the `images` socket if that is open, and anything else on `poses`."""
        if not isinstance(message, Volume):
            self.poses.send(encode_message(message))
        elif "images" in self.addresses:
            self.images.send(encode_message(message), copy=False)

    def _open_socket(self, socket: zmq.Socket, address: str) -> str:
        """Bind or connect `socket` to `address`, and return the resolved address."""
        access = self._settings.access
        should_connect = self._settings.connect and socket is self.volumes
        if not should_connect:
            access.check_zeromq(address)
        enable_tcp_keepalive(socket)
        if access.keys:
            configure_curve_server(socket, access.keys)
        try:
            if should_connect:
                socket.connect(address)
            else:
                socket.bind(address)
        except zmq.ZMQError as error:
            raise AddressError(f"cannot open {address}: {zmq.strerror(error.errno or 0)}") from error
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def _start_authenticator(context: zmq.Context, clients_directory: Path) -> ThreadAuthenticator:
    """Start an authenticator for `context` that accepts only the public keys in `clients_directory`."""
    if not any(clients_directory.glob("*.key")):
        raise KeyFileError(f"{clients_directory} contains no client key; create one with `fetaltrack keys`")
    authenticator = ThreadAuthenticator(context)
    authenticator.configure_curve(location=clients_directory)
    authenticator.start()
    return authenticator
