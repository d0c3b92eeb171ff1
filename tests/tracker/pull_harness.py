"""A real `Daemon` and pull server on a manual clock, to which a test passes volumes synchronously."""

import socket
from contextlib import ExitStack
from functools import partial
from select import select
from threading import Thread

import numpy as np
from stub_stages import make_volume

from fetaltrack.proto import Control, Pose
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.pull import REPLY, REQUEST, REQUEST_MAGIC, VERSION, Action
from fetaltrack.tools.local_daemon import ANY_PORT
from fetaltrack.tracker.service.access import AccessPolicy
from fetaltrack.tracker.service.daemon import Daemon
from fetaltrack.tracker.service.prescription_store import PrescriptionStore
from fetaltrack.tracker.service.pull_handler import handle_pull_connection
from fetaltrack.tracker.service.tcp_server import TcpServer

TR_S = 2.0
# Only a failing test waits this long.
TIMEOUT_S = 60


class PullHarness(ExitStack):
    """Runs `tracker` in a daemon that records to `recorder`. Closing it closes all connections."""

    def __init__(self, tracker, recorder=None):
        super().__init__()
        self.now = 0.0
        self.published = []
        self.store = PrescriptionStore()
        self.daemon = Daemon(tracker, self.store, self.published.append, recorder, None, lambda: self.now)
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))

    def connect(self):
        """Return a new TCP connection to the daemon's pull handler."""
        connection, thread = self._open_connection()
        thread.start()
        return connection

    def start_server(self):
        """Start a pull server for clients in other processes, and return its host and port."""
        server = TcpServer(ANY_PORT, AccessPolicy(), partial(handle_pull_connection, self.store, self.daemon))
        return parse_tcp_address(self.enter_context(server).address)

    def set_plan(self, plan):
        self.daemon.handle_command(Control("plan", plan))

    def send_volume(self, index, series="s", x_mm=0, has_head=True, **fields):
        """Track the volume of `make_volume`, and return its pose."""
        self.daemon.handle_volume(make_volume(index, series, x_mm, has_head, tr_s=TR_S, **fields), self.now)
        self.daemon.step()
        return next(message for message in reversed(self.published) if isinstance(message, Pose))

    def lose_slice_reply(self, series, index, has_timed_out=False):
        """Request a slice without acknowledgement, and close the connection without reading the reply.

        If `has_timed_out`, the client closes it before the daemon reads the request, and otherwise after the reply.
        """
        connection, thread = self._open_connection()
        with connection:
            request = REQUEST_MAGIC, VERSION, index, 0, REPLY.itemsize, 0, Action.NEXT_SLICE, series.encode()
            connection.sendall(np.array(request, REQUEST).tobytes())
            if has_timed_out:
                connection.close()
            thread.start()
            assert has_timed_out or select([connection], [], [], TIMEOUT_S)[0]
        thread.join()

    def _open_connection(self):
        connection = self.enter_context(socket.create_connection(self._listener.getsockname(), TIMEOUT_S))
        server_side, _ = self._listener.accept()

        def serve_connection():
            with server_side:
                handle_pull_connection(self.store, self.daemon, server_side)

        return connection, Thread(target=serve_connection, daemon=True)
