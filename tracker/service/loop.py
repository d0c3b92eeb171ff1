"""The daemon's start-up and its event loop: receive volumes, track the latest one, apply commands."""

import gc
import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

import zmq

from ...proto import Control, Error, InvalidMessageError, Refused, SliceImage, Volume
from ...proto.wire import decode_control, decode_image_message, encode_message
from ..body.model import BodyModel
from ..tracker import Tracker
from .daemon import Daemon
from .prescription_store import PrescriptionStore
from .pull_handler import handle_pull_connection
from .recorder import Recorder
from .settings import DaemonSettings
from .sockets import DaemonSockets
from .systemd import notify_systemd
from .tcp_server import TcpServer
from .timing import ArrivalTimeEstimator, StallDetector

log = logging.getLogger(__name__)

# Interval between status messages.
_STATUS_INTERVAL_S = 1.0
# Longest poll. A signal does not interrupt a ZeroMQ poll, so this bounds the time to notice a stop request.
_POLL_TIMEOUT_S = 0.1
# Longest time spent reading the volume queue before the latest volume is tracked, even if more keep arriving.
_DRAIN_TIMEOUT_S = 0.5
# A small command can overtake a large volume that was sent before it. A command is therefore applied only when the
# volume queue is empty at least the minimum delay after the command arrived, or when the maximum delay has passed.
_MIN_COMMAND_DELAY_S = 0.05
_MAX_COMMAND_DELAY_S = 2.0


def run_daemon(
    tracker: Tracker, settings: DaemonSettings, stop: Event, clock: Callable[[], float] = time.monotonic
) -> None:
    """Open the ports and the recording given in `settings`, and serve `tracker` until the event `stop` is set.

    `clock` returns monotonic time in seconds, and is used for all arrival times and deadlines.
    """
    if tracker.plan.has_drawn_stack and tracker.plan.drawn_on_index is None:
        # A daemon that restarts during a series reads the same plan again. Assume that the stack was positioned on
        # volume 0, so that it is not applied to a fetus that has moved since.
        tracker.plan = replace(tracker.plan, drawn_on_index=0)
    with ExitStack() as resources:
        sockets = resources.enter_context(closing(DaemonSockets(settings)))
        addresses = dict(sockets.addresses)
        recorder = None
        if settings.record:
            recorder = resources.enter_context(closing(_start_recording(settings.record, tracker, settings.deadline_s)))
        store = PrescriptionStore()
        daemon = Daemon(tracker, store, sockets.publish_message, recorder, settings.deadline_s, clock)
        if settings.pull:
            server = TcpServer(settings.pull, settings.access, partial(handle_pull_connection, store, daemon))
            addresses["pull"] = resources.enter_context(server).address
        if settings.metrics:
            from .metrics import MetricsEndpoint  # a daemon without this port does not load the Prometheus client

            server = TcpServer(settings.metrics, settings.access, MetricsEndpoint(daemon).handle_connection)
            addresses["metrics"] = resources.enter_context(server).address
        if tracker.is_phantom_mode:
            log.warning("phantom mode: any object in the field of view gives a valid pose; never scan a patient")
        gc.freeze()  # exclude the objects created at start-up from garbage collection, which shortens its pauses
        sockets.subscribe_to_volumes()  # senders wait for the subscription, so no volume arrives during start-up
        ports = ", ".join(f"{name} at {address}" for name, address in addresses.items())
        log.info("ready on %s: %s", tracker.engine.name, ports)
        if settings.announce:
            print(json.dumps({"engine": tracker.engine.name, "addresses": addresses}), flush=True)
        notify_systemd("READY=1")
        _EventLoop(daemon, sockets, stop).run()
        notify_systemd("STOPPING=1")
        daemon.end_series()
        status = daemon.get_status()
        log.info("stopped: %d tracked, %d skipped, %d refused", status.tracked, status.skipped, status.refused)


def _start_recording(directory: Path, tracker: Tracker, deadline_s: float | None) -> Recorder:
    """Create a recording in `directory` that starts with the configuration needed to replay `tracker`."""
    settings: dict[str, object] = {"engine": tracker.engine.name, "deadline_s": deadline_s}
    if tracker.body.fingerprint != BodyModel.load().fingerprint:
        settings["body"] = tracker.body.to_bytes()
    recorder = Recorder(directory, settings)
    recorder.record_message(Control("plan", tracker.plan))
    if tracker.is_phantom_mode:
        recorder.record_message(Control("phantom"))
    log.info("recording to %s", recorder.path.name)
    return recorder


class _EventLoop:
    """Passes the messages that arrive on `sockets` to `daemon` until the event `stop` is set."""

    def __init__(self, daemon: Daemon, sockets: DaemonSockets, stop: Event) -> None:
        self._daemon = daemon
        self._sockets = sockets
        self._stop = stop
        self._clock = daemon.clock
        self._stall_detector = StallDetector(stop, self._clock)
        self._arrival_estimator = ArrivalTimeEstimator(self._clock())
        self._next_status_at = self._clock()
        self._pending_command: Control | None = None
        self._command_received_at = 0.0

    def run(self) -> None:
        """Run the loop in the calling thread."""
        while not self._stop.is_set():
            self._publish_periodic_status()
            self._wait_for_messages()
            self._receive_volumes()
            self._daemon.step()
            self._receive_command()
            self._apply_pending_command()

    def _publish_periodic_status(self) -> None:
        if self._clock() >= self._next_status_at:
            self._daemon.publish_status()
            notify_systemd("WATCHDOG=1")
            self._next_status_at = self._clock() + _STATUS_INTERVAL_S

    def _wait_for_messages(self) -> None:
        """Block until a message arrives or a status or command is due, unless a volume is already queued."""
        if not self._sockets.volumes.poll(0):
            timeout_s = _MIN_COMMAND_DELAY_S if self._pending_command else _POLL_TIMEOUT_S
            self._sockets.wait_for_message(min(timeout_s, self._next_status_at - self._clock()))
            self._mark_queue_empty()

    def _receive_volumes(self) -> None:
        """Pass all queued volumes and anatomical slices to the daemon, for at most `_DRAIN_TIMEOUT_S`."""
        deadline = self._clock() + _DRAIN_TIMEOUT_S
        message_count = 0
        while self._sockets.volumes.poll(0):
            if self._clock() > deadline:
                return
            try:
                message = decode_image_message(_receive_single_frame(self._sockets.volumes).buffer)
            except Refused as error:
                message = Error.from_exception(error)
            if isinstance(message, SliceImage):  # it is no sign of a backlog of volumes
                self._daemon.handle_slice_image(message)
                continue
            now = self._clock()
            if isinstance(message, Volume):
                self._daemon.handle_volume(message, self._arrival_estimator.estimate_arrival_time(message, now))
            else:
                self._daemon.handle_volume(message, now)
            message_count += 1
            if message_count > 1:  # a backlog
                self._arrival_estimator.record_stall(ended_at=now)
        self._mark_queue_empty()

    def _mark_queue_empty(self) -> None:
        now = self._clock()
        self._arrival_estimator.record_stall(ended_at=self._stall_detector.get_last_stall_end())
        self._arrival_estimator.record_empty_queue(now)

    def _receive_command(self) -> None:
        """Read one command, if none is pending. Reply to an invalid command with an `Error`."""
        if self._pending_command is None and self._sockets.control.poll(0):
            try:
                self._pending_command = decode_control(_receive_single_frame(self._sockets.control).bytes)
                self._command_received_at = self._clock()
            except Refused as error:
                self._sockets.control.send(encode_message(Error.from_exception(error)))

    def _apply_pending_command(self) -> None:
        """Apply the pending command and reply with a `Status`, once the volumes sent before it have been received."""
        command = self._pending_command
        if command and (command.command == "status" or self._has_command_delay_elapsed()):
            self._pending_command = None
            try:
                self._daemon.handle_command(command)
            except Refused as error:
                self._sockets.control.send(encode_message(Error.from_exception(error)))
                return
            self._daemon.publish_status()  # so that a monitor stops showing a withdrawn prescription at once
            self._sockets.control.send(encode_message(self._daemon.get_status()))

    def _has_command_delay_elapsed(self) -> bool:
        is_queue_drained = self._arrival_estimator.queue_empty_at > self._command_received_at + _MIN_COMMAND_DELAY_S
        return is_queue_drained or self._clock() > self._command_received_at + _MAX_COMMAND_DELAY_S


def _receive_single_frame(socket: zmq.Socket) -> zmq.Frame:
    """Receive one message from `socket`. Raise `InvalidMessageError` if it has more than one frame."""
    frames = socket.recv_multipart(copy=False)
    if len(frames) > 1:
        raise InvalidMessageError(f"multipart message of {len(frames)} frames; send each message as one frame")
    return frames[0]
