"""A plain TCP server with access control and one thread for each client, so that a stalled client blocks no other."""

import logging
import socket
from collections.abc import Callable
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import BoundedSemaphore, Thread
from typing import Any

from ...proto import AddressError
from ...proto.addresses import parse_tcp_address
from .access import AccessPolicy

log = logging.getLogger(__name__)

# Number of clients that can be connected at once.
MAX_CLIENTS = 32
# Time for which a new client waits for a free slot. It covers the delay in detecting that another has disconnected.
_SLOT_TIMEOUT_S = 0.5
# Interval at which the accepting thread checks for shutdown.
_SHUTDOWN_POLL_INTERVAL_S = 0.2


class TcpServer(ThreadingTCPServer):
    """Accepts connections in a background thread from construction until its `with` block ends."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CLIENTS

    def __init__(self, address: str, access: AccessPolicy, serve_client: Callable[[socket.socket], None]) -> None:
        """Listen at `address` (tcp://HOST:PORT), and call `serve_client` with each connection that `access` allows."""
        self._access = access
        self._serve_client = serve_client
        self._connection_slots = BoundedSemaphore(MAX_CLIENTS)
        bind_address = parse_tcp_address(address)
        access.check_tcp(address)
        try:
            super().__init__(bind_address, BaseRequestHandler)
        except OSError as error:
            raise AddressError(f"cannot open {address}: {error.strerror}") from error
        self.address = "tcp://{}:{}".format(*self.socket.getsockname())
        """The bound address, with a wildcard port resolved."""
        Thread(target=self.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_S,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Return whether the access policy allows the peer at `client_address`, which is (host, port)."""
        is_allowed = self._access.is_peer_allowed(client_address[0])
        if not is_allowed:
            log.warning("refused %s at %s: --allow does not list it", client_address[0], self.address)
        return is_allowed

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Serve the connected socket `request` in the calling thread, unless all connection slots are in use."""
        if not self._connection_slots.acquire(timeout=_SLOT_TIMEOUT_S):
            log.warning("refused a client at %s: the limit of %d connections is reached", self.address, MAX_CLIENTS)
            return
        try:
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            request.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # frees the slot of a powered-off peer
            self._serve_client(request)
        finally:
            self._connection_slots.release()
