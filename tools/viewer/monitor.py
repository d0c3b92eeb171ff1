"""The monitor's web server. It serves patient images, so it binds to loopback only."""

import json
import logging
import shlex
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Thread
from typing import Any

import zmq

from ...proto import CONTROL_ADDRESS, AddressError, Subscriber
from ...proto.client import ImageSubscriber
from ...tracker.body.model import BodyModel
from .monitor_state import MonitorState
from .page import render_page_end, render_page_start
from .scenes import SceneBuilder

log = logging.getLogger(__name__)

_ALLOWED_HOST_NAMES = "127.0.0.1", "localhost"
_RECEIVE_TIMEOUT_S = 0.05  # the longest delay before a new image or the stop event is noticed
_RECONNECT_DELAY_S = 1.0  # after a failed handshake, which ZeroMQ does not always retry


class _PoseSubscriber(Subscriber):
    """A subscriber that can tell a rejected connection from an absent daemon."""

    def _configure_socket(self) -> None:
        self._failure_monitor = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        )

    def has_handshake_failed(self) -> bool:
        """Return whether the daemon has rejected the connection, as it does for a missing or unauthorized key."""
        return bool(self._failure_monitor.poll(0))


def serve_monitor(
    poses_address: str,
    images_address: str,
    control_address: str,
    keys_directory: Path | None,
    port: int,
    body: BodyModel,
    stop_event: Event,
) -> None:
    """Serve the monitor page on the loopback `port` until `stop_event` is set. Port 0 selects a free port.

    Subscribe to the daemon's `poses_address` and `images_address`, with the client keys in `keys_directory` if given.
    `control_address` only appears in the commands that the page displays. `body` must be the daemon's body model.
    """
    scene_builder = SceneBuilder(body)
    state = MonitorState(scene_builder)
    page_data = scene_builder.shared_data | {"followCommand": format_follow_command(control_address, keys_directory)}
    html = render_page_start("monitor") + render_page_end("monitor", page_data)
    with _create_server(port, html, state) as server:
        server_thread = Thread(target=server.serve_forever, daemon=True)
        while not stop_event.is_set():
            with (
                _PoseSubscriber(poses_address, keys_directory) as pose_subscriber,
                ImageSubscriber(images_address, keys_directory) as image_subscriber,
            ):
                if not server_thread.is_alive():  # only now are the addresses and the keys known to be well formed
                    server_thread.start()
                    log.info("open http://127.0.0.1:%d/", server.server_port)
                while not (stop_event.is_set() or pose_subscriber.has_handshake_failed()):
                    reply = None
                    with suppress(TimeoutError):
                        reply = pose_subscriber.receive(_RECEIVE_TIMEOUT_S)
                    state.handle_messages(reply, image_subscriber.receive_latest(), time.monotonic())
            state.handle_handshake_failure(time.monotonic())
            stop_event.wait(_RECONNECT_DELAY_S)
        if server_thread.is_alive():
            server.shutdown()


def format_follow_command(control_address: str, keys_directory: Path | None) -> str:
    """Return the shell command, up to `--near`, that selects a twin at `control_address` with `keys_directory`."""
    arguments = ["fetaltrack", "control", "follow"]
    if control_address != CONTROL_ADDRESS:
        arguments += ["--control", control_address]
    if keys_directory:
        arguments += ["--keys", str(keys_directory.resolve())]
    return shlex.join([*arguments, "--near"])


def _create_server(port: int, html: str, state: MonitorState) -> ThreadingHTTPServer:
    """Bind a server to the loopback `port`. It serves `html` at / and the JSON of `state` at /state."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            path, _, drawn_revision = self.path.partition("?revision=")
            host_name = self.headers.get("Host", "").partition(":")[0]
            # This check prevents DNS rebinding, by which the scripts of another site could read the images.
            if host_name not in _ALLOWED_HOST_NAMES:
                self.send_error(HTTPStatus.FORBIDDEN, "open the monitor as 127.0.0.1 or localhost")
            elif path == "/":
                self._send_text("text/html", html)
            elif path == "/state":
                page_state = state.build_page_state(drawn_revision, time.monotonic())
                self._send_text("application/json", json.dumps(page_state))
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

        def log_message(self, *_: Any) -> None:
            """Disable the request log, because the page polls several times per second."""

        def _send_text(self, content_type: str, text: str) -> None:
            with suppress(ConnectionError):
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", content_type)
                self.send_header("Cache-Control", "no-store")
                self.end_headers()
                self.wfile.write(text.encode())

    try:
        return ThreadingHTTPServer(("127.0.0.1", port), RequestHandler)
    except OSError as error:
        raise AddressError(f"cannot open port {port}: {error.strerror}; choose another --port") from error
