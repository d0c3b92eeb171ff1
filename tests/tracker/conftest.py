"""Daemons for the tests of the service: one shared subprocess, and threads that can run on a manual clock."""

import gc
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from threading import Event

import pytest
import zmq
from stub_stages import StubBodyTracker, StubHeadTracker

from fetaltrack.proto import Control, Plan, Sender, Subscriber, send_control
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.wire import encode_message
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tracker import Tracker
from fetaltrack.tracker.service.loop import run_daemon
from fetaltrack.tracker.service.settings import DaemonSettings

# Only a failing test waits this long.
TIMEOUT_S = 60


def poll_until(get_result, timeout_s=TIMEOUT_S):
    """Return the first true result of `get_result`, and fail if there is none within `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := get_result()):
        assert time.monotonic() < deadline, f"the condition was not met in {timeout_s} s"
        time.sleep(0.01)
    return result


class ManualClock:
    """A clock that changes only when a test sets `now`. The daemon treats a step above 0.3 s as a stall."""

    now = 0.0

    def __call__(self):
        return self.now


class DaemonThread(LocalDaemon):
    """Runs `run_daemon` in a thread of the test process, with the same clients as `LocalDaemon`."""

    def __init__(self, tracker, clock, settings, capsys):
        self._tracker, self._clock, self._settings, self._capsys = tracker, clock, settings, capsys
        self._output = ""

    def __enter__(self):
        stop = Event()
        with ExitStack() as resources:
            pool = resources.enter_context(ThreadPoolExecutor(1))
            self._future = pool.submit(run_daemon, self._tracker, self._settings, stop, self._clock)
            resources.callback(self._future.result)
            resources.callback(stop.set)
            announcement = json.loads(poll_until(self._read_announcement))
            gc.unfreeze()  # `run_daemon` freezes all objects, which hides them from Hypothesis's referrer checks
            self.engine, self.addresses = announcement["engine"], announcement["addresses"]
            self.subscriber = resources.enter_context(Subscriber(self.addresses["poses"]))
            self.sender = resources.enter_context(Sender(self.addresses["volumes"]))
            poll_until(self._receive_requested_status)  # confirms that the subscription is active
            self._resources = resources.pop_all()
        return self

    def _read_announcement(self):
        assert not self._future.done(), self._future.exception()
        self._output += self._capsys.readouterr().out
        return self._output.endswith("\n") and self._output.splitlines()[-1]

    def _receive_requested_status(self):
        send_control(Control("status"), self.addresses["control"], TIMEOUT_S)
        with suppress(TimeoutError):
            return self.subscriber.receive(0.05)


@pytest.fixture
def wait_until():
    return poll_until


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def start_daemon_thread(tracker, capsys):
    """Return a function that creates a `DaemonThread`. Its keyword arguments are fields of `DaemonSettings`."""

    def create_daemon(tracker=tracker, clock=time.monotonic, **settings):
        ports = dict.fromkeys(["volumes", "poses", "control", "pull"], ANY_PORT)
        return DaemonThread(tracker, clock, DaemonSettings(**ports | settings, announce=True), capsys)

    return create_daemon


@pytest.fixture(scope="session")
def daemon_process():
    with LocalDaemon("--pull", ANY_PORT, "--control", ANY_PORT) as daemon:
        yield daemon


@pytest.fixture
def shared_daemon(daemon_process):
    """A `serve` subprocess with pull and control ports, reset to no series, the default plan and no unread message."""
    for control in Control("reset"), Control("plan", Plan()):
        send_control(control, daemon_process.addresses["control"], TIMEOUT_S)
    with suppress(TimeoutError):
        while True:
            daemon_process.subscriber.receive(0)
    return daemon_process


@pytest.fixture
def long_tr_volume(sample):
    """The sample volume, with a TR so long that the machine's speed cannot make its prescription late."""
    return replace(sample[0], tr_s=600.0)


@pytest.fixture
def connect_to_pull_port():
    """Return a function that opens a TCP connection to a daemon's pull port."""
    return lambda daemon: socket.create_connection(parse_tcp_address(daemon.addresses["pull"]), TIMEOUT_S)


@pytest.fixture
def open_raw_sender():
    """Return a context manager that yields a function to send volumes to an address without using `Sender`.

    Like a client in another language, it uses ZeroMQ's default options and does not set `sender_id` or `sent_s`.
    """

    @contextmanager
    def open_sender(address):
        with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
            publisher.linger, publisher.rcvtimeo = 0, 1000 * TIMEOUT_S
            publisher.connect(address)
            publisher.recv()  # the daemon's subscription
            yield lambda volume: publisher.send(encode_message(volume))

    return open_sender


@pytest.fixture
def run_serve_in_process(run_in_process, monkeypatch, tracker):
    """Return a function that runs `serve` in this process, for options that make it fail during start-up."""
    monkeypatch.setattr("fetaltrack.tools.cli.serve.initialize_service", Event)  # keeps pytest's signal handlers
    monkeypatch.setattr("fetaltrack.tracker.load_tracker", lambda *_: tracker)
    return lambda *options, status: run_in_process("serve", *options, status=status)


@pytest.fixture
def create_tracker(loaded_tracker, body, sample, monkeypatch):
    """Return a function that creates a `Tracker` with the stub head and body stages."""
    keypoints_mm = sample[1].round().astype(float)  # integers keep the trunk's translation exact
    monkeypatch.setattr("fetaltrack.tracker.series.HeadTracker", StubHeadTracker)
    monkeypatch.setattr("fetaltrack.tracker.series.BodyTracker", lambda *_: StubBodyTracker(keypoints_mm))
    return lambda: Tracker(loaded_tracker.networks, loaded_tracker.manifest, body)
