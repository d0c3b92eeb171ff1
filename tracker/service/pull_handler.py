"""The server side of the pull protocol, by which a sequence requests prescriptions over plain TCP."""

import logging
import time
from select import select
from socket import MSG_PEEK, SO_ERROR, SOL_SOCKET, socket

import numpy as np

from ...proto.causes import Cause, format_reason
from ...proto.pull import AXES, LATEST_INDEX, MIN_REPLY_BYTES, REQUEST, REQUEST_MAGIC, VERSION, Action
from .daemon import Daemon
from .prescription_store import PrescriptionStore, StoredPrescription
from .pull_replies import add_next_slice, build_empty_reply, build_reply
from .request_matcher import PullRequest, RequestMatcher

log = logging.getLogger(__name__)

# Upper limit on the timeout that a request can specify.
_MAX_TIMEOUT_S = 60.0
# Interval at which a waiting request checks whether its client has disconnected.
_DISCONNECT_CHECK_INTERVAL_S = 0.1
# Time after a client's disconnection in which a TCP reset can still show that it did not read the last reply.
_RESET_TIMEOUT_S = 0.1


def handle_pull_connection(store: PrescriptionStore, daemon: Daemon, connection: socket) -> None:
    """Reply to each request on `connection` until the client disconnects or sends a malformed request.

    Prescriptions are read from `store`, and slices are issued by `daemon`.
    """
    _PullConnection(store, daemon, connection).serve_requests()


class _PullConnection:
    """The state of one client's connection."""

    def __init__(self, store: PrescriptionStore, daemon: Daemon, connection: socket) -> None:
        self._store = store
        self._daemon = daemon
        self._connection = connection
        self._matcher = RequestMatcher(store, daemon.clock)
        self._unread_slice_id: int | None = None
        """The slice in the last reply, until the next request shows that the client has read that reply."""
        self._last_cause: Cause | None = None

    def serve_requests(self) -> None:
        """Serve requests until the connection ends. A slice whose reply was never read is then issued again."""
        try:
            self._exchange_records()
            is_reset = self._unread_slice_id is not None and self._wait_for_reset()
        except OSError:
            is_reset = True
        if is_reset and self._unread_slice_id is not None:
            self._daemon.slices.handle_lost_reply(self._unread_slice_id)

    def _exchange_records(self) -> None:
        with self._connection.makefile("rb") as stream:
            while len(request_bytes := stream.read(REQUEST.itemsize)) == REQUEST.itemsize:
                self._unread_slice_id = None
                request = np.frombuffer(request_bytes, REQUEST)[0]
                if not _is_well_formed(request):
                    self._connection.sendall(build_empty_reply(b"", "refused").tobytes()[:MIN_REPLY_BYTES])
                    return
                reply_size = max(int(request["reply_bytes"]), MIN_REPLY_BYTES)
                self._connection.sendall(self._handle_request(request).tobytes()[:reply_size].ljust(reply_size, b"\0"))

    def _wait_for_reset(self) -> bool:
        """Return whether the client resets the connection, which its TCP stack does if it closed without reading."""
        deadline = time.monotonic() + _RESET_TIMEOUT_S
        while not self._connection.getsockopt(SOL_SOCKET, SO_ERROR):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_RESET_TIMEOUT_S / 10)
        return True

    def _handle_request(self, request: np.void) -> np.ndarray:
        """Return the `REPLY` record for `request`, after waiting for the prescription that it specifies."""
        series, index, action = request["series"].split(b"\0")[0], int(request["index"]), Action(request["action"])
        if action in (Action.ACKNOWLEDGE_SLICE, Action.REJECT_SLICE):
            is_known = self._daemon.slices.handle_confirmation(index, action is Action.ACKNOWLEDGE_SLICE)
            return build_empty_reply(series, "fresh" if is_known else "none")

        self._matcher.start_request(PullRequest(series.decode(errors="replace"), index, action is not Action.PULL))
        timeout_s = 0 if index == LATEST_INDEX else min(request["timeout_ms"] / 1000, _MAX_TIMEOUT_S)
        stored = self._wait_while_connected(timeout_s)
        cause = self._matcher.end_request(stored)
        if cause and cause != self._last_cause:  # the log omits the name, which can identify a patient
            log.warning("no prescription for the pull request for volume %d: %s", index, format_reason(cause))
        self._last_cause = cause
        if stored is None or cause:
            return build_empty_reply(series, "timeout" if stored is None and index != LATEST_INDEX else "none", cause)

        now = self._daemon.clock()
        reply = build_reply(series, stored, stored.get_state(now), now)
        if reply["valid"] and AXES[request["axes"]] == "device" and np.isnan(reply["device"]["centre_mm"]).any():
            reply = build_reply(series, stored, "none", now)
            reply["cause"] = "no_device_axes"
        if reply["valid"] and action is not Action.PULL:
            next_slice = self._daemon.slices.handle_request(stored, action is Action.NEXT_SLICE_TO_ACKNOWLEDGE)
            add_next_slice(reply, next_slice, stored.run)
            self._unread_slice_id = int(reply["slice_id"]) if reply["valid"] else None
        return reply

    def _wait_while_connected(self, timeout_s: float) -> StoredPrescription | None:
        """Wait up to `timeout_s` seconds for the answer, but return early if the client closes the connection."""
        deadline = time.monotonic() + timeout_s
        while True:
            wait_s = min(deadline - time.monotonic(), _DISCONNECT_CHECK_INTERVAL_S)
            stored = self._store.wait_for_prescription(self._matcher.is_answer, wait_s)
            if stored or time.monotonic() >= deadline or _is_peer_closed(self._connection):
                return stored


def _is_well_formed(request: np.void) -> bool:
    """Return whether the header and the enumerated fields of `request` are valid, and log a warning if they are not."""
    has_header = (request["magic"], request["version"]) == (REQUEST_MAGIC, VERSION)
    if has_header and request["axes"] < len(AXES) and request["action"] < len(Action):
        return True
    message = "refused a pull request: expected magic FTRQ, version %d, axes < %d and action < %d"
    log.warning(message, VERSION, len(AXES), len(Action))
    return False


def _is_peer_closed(connection: socket) -> bool:
    readable, _, _ = select([connection], [], [], 0)
    return bool(readable) and not connection.recv(1, MSG_PEEK)
