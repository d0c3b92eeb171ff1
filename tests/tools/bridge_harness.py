"""Helpers that run a bridge against a ZeroMQ socket, which replaces the daemon."""

import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from unittest.mock import patch

import numpy as np
import pytest

from fetaltrack.proto import Sender
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.transforms import transform_points
from fetaltrack.proto.wire import decode_image_message
from fetaltrack.tools.io.series import Overrides
from fetaltrack.tools.scanner.bridges import dicom
from fetaltrack.tools.scanner.bridges.directory_poller import DirectoryPoller
from fetaltrack.tools.scanner.bridges.forwarder import VolumeForwarder

PATIENT_SURNAME = "Doe"


class VolumeReceiver:
    """The daemon's end of the volume socket."""

    def __init__(self, subscriber):
        self.socket = subscriber
        self.address = subscriber.last_endpoint.decode()

    def receive_volume(self):
        """Return the next volume or slice, and assert that its message does not contain the patient's name."""
        message = self.socket.recv()
        assert PATIENT_SURNAME.encode() not in message
        return decode_image_message(message)

    def receive_volumes(self, volume_count):
        return [self.receive_volume() for _ in range(volume_count)]

    def process_subscriptions(self):
        """Let the socket subscribe to new senders, which ZeroMQ does only during a call on the socket."""
        self.socket.poll(20)


class BridgeProcess:
    """A running `fetaltrack bridge` command."""

    def __init__(self, process):
        self.process = process
        self.address = None

    def wait_for_log(self, text):
        """Return the next log line that contains `text`, and assert that no line has a patient name or traceback."""
        for line in self.process.stderr:
            assert PATIENT_SURNAME not in line and "Traceback" not in line
            if text in line:
                return line
        pytest.fail(f"the bridge exited without logging {text!r}")

    def send_bytes(self, data):
        """Send `data` over a new TCP connection, and return the bridge's complete reply."""
        with socket.create_connection(self.address, timeout=30) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as reply:
                return reply.read()


@contextmanager
def run_bridge(receiver, protocol, *arguments):
    """Run `fetaltrack bridge PROTOCOL ARGUMENTS` as a process that sends to `receiver`, and assert a clean exit."""
    is_tcp_server = protocol != "dicom"
    command = [sys.executable, "-m", "fetaltrack.tools.cli", "bridge", protocol, *arguments]
    command += ["--volumes", receiver.address] + (["--listen", "tcp://127.0.0.1:*"] if is_tcp_server else [])
    # Without --foreground, timeout forwards SIGTERM twice, and the second signal can kill a bridge that is exiting.
    timeout_command = ["timeout", "--foreground", "--kill-after=5", "120"]
    with subprocess.Popen(timeout_command + command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not select.select([process.stderr], [], [], 0)[0]:
                receiver.process_subscriptions()
            bridge = BridgeProcess(process)
            if is_tcp_server:
                bridge.address = parse_tcp_address(bridge.wait_for_log("listening").split()[-1])
            else:
                bridge.wait_for_log("watching")
            yield bridge
        finally:
            process.terminate()
        assert process.wait(20) == 0


@contextmanager
def run_dicom_bridge_thread(receiver, directory):
    """Run the DICOM bridge on `directory` in a thread, which starts much faster than a process."""
    is_watching, stop_event = Event(), Event()

    def create_poller(root):
        poller = DirectoryPoller(root)
        is_watching.set()
        return poller

    def run_until_stopped():
        with Sender(receiver.address, 120.0) as sender:
            dicom.watch_directory(directory, VolumeForwarder(sender, Overrides(), None), stop_event)

    with patch.object(dicom, "DirectoryPoller", create_poller), ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_until_stopped)
        try:
            while not (is_watching.is_set() or future.done()):
                receiver.process_subscriptions()
            yield
        finally:
            stop_event.set()
        future.result()


def assert_same_physical_image(volume, reference):
    """Assert that `volume` and `reference` have equal values at equal LPS positions, in any voxel order."""
    reference_indices = np.indices(reference.data.shape).reshape(3, -1)
    volume_from_reference = np.linalg.solve(volume.lps_from_voxel, reference.lps_from_voxel)
    coordinates = transform_points(volume_from_reference, reference_indices.T)
    assert np.abs(coordinates - coordinates.round()).max() < 0.01
    assert volume.data.size == reference.data.size
    values = volume.data[tuple(coordinates.round().astype(int).T)]
    np.testing.assert_allclose(values, reference.data[tuple(reference_indices)], rtol=1e-5)
