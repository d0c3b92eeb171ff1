"""Pull requests over plain TCP, from Python and from C."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fetaltrack.proto.pull import MIN_REPLY_BYTES, REPLY, REQUEST, REQUEST_MAGIC, STATES, pull
from fetaltrack.tracker.service.tcp_server import MAX_CLIENTS


@pytest.fixture
def connection(shared_daemon, connect_to_pull_port):
    with connect_to_pull_port(shared_daemon) as connection:
        yield connection


@pytest.fixture
def volume(long_tr_volume):
    return replace(long_tr_volume, patient_position="HFDL", isocentre_lps_mm=np.array([5.0, 6, 7]))


def get_state(reply):
    """Return the state name of `reply`, after checking that its `valid` flag is consistent with it."""
    state = STATES[reply["state"]]
    assert reply["valid"] == (state == "fresh")
    return state


def test_a_request_waits_for_its_volume_while_another_client_stalls(shared_daemon, connection, volume):
    with socket.create_connection(connection.getpeername()) as stalled_connection, ThreadPoolExecutor() as pool:
        stalled_connection.sendall(b"FT")  # an incomplete request
        reply_future = pool.submit(pull, connection, volume.series, 4, 60_000)
        shared_daemon.track_volume(replace(volume, index=3))
        pose, _ = shared_daemon.track_volume(replace(volume, index=4))
        reply = reply_future.result()
    assert (get_state(reply), reply["index"], reply["series"].decode()) == ("fresh", 4, volume.series)
    np.testing.assert_array_equal(reply["device"]["centre_mm"], pose.prescription.device.centre_mm)
    assert get_state(pull(connection, volume.series, 5, 50)) == "timeout"


def test_a_new_series_never_gets_the_prescription_of_the_previous_one(shared_daemon, connection, volume):
    shared_daemon.track_volume(volume)
    for reply in pull(connection, "next"), pull(connection, "next", 0, 50):
        assert not reply["valid"]
        assert np.isnan(reply["lps"]["centre_mm"]).all()


def test_replies_report_expired_held_and_late_states(
    start_daemon_thread, clock, open_raw_sender, connect_to_pull_port, volume
):
    volume = replace(volume, tr_s=1.5)
    with (
        start_daemon_thread(clock=clock) as daemon,
        open_raw_sender(daemon.addresses["volumes"]) as send_volume,
        connect_to_pull_port(daemon) as connection,
    ):
        send_volume(replace(volume, sent_s=0.0))
        daemon.receive_reply()
        clock.now = 1.5
        assert get_state(pull(connection, volume.series)) == "fresh"
        clock.now = 1.625
        assert get_state(pull(connection, volume.series)) == "expired"

        send_volume(replace(volume, index=1, data=0 * volume.data, sent_s=clock.now))
        daemon.receive_reply()
        reply = pull(connection, volume.series, 1)
        assert (get_state(reply), reply["index"], reply["age_ms"]) == ("held", 0, 1625)

        clock.now = 5.0
        send_volume(replace(volume, index=2, sent_s=3.0))
        assert daemon.receive_reply().prescription.state == "late"
        assert get_state(pull(connection, volume.series)) == "late"


def test_a_malformed_request_is_refused(connection):
    connection.sendall(bytes(REQUEST.itemsize))
    with connection.makefile("rb") as stream:
        reply_bytes = stream.read(MIN_REPLY_BYTES)
    assert get_state(np.frombuffer(reply_bytes.ljust(REPLY.itemsize), REPLY)[0]) == "refused"


def test_clients_that_disconnect_while_waiting_release_their_slots(shared_daemon, connect_to_pull_port, wait_until):
    request = np.array((REQUEST_MAGIC, 1, 5, 60_000, 0, 0, 0, b"never"), REQUEST).tobytes()
    for _ in range(MAX_CLIENTS):
        with connect_to_pull_port(shared_daemon) as connection:
            connection.sendall(request)

    def try_pull():
        with suppress(OSError), connect_to_pull_port(shared_daemon) as connection:
            return get_state(pull(connection, "never"))

    # Slots that were not released on disconnection would stay in use for the 60 s timeout of the requests.
    assert wait_until(try_pull, timeout_s=45) == "none"


def test_the_control_command_sets_a_plan_and_resets(shared_daemon, connection, volume, run_in_process, tmp_path):
    def run_control(*arguments, status=0):
        return run_in_process("control", *arguments, "--control", shared_daemon.addresses["control"], status=status)

    plan_path = tmp_path / "plan.toml"
    shared_daemon.track_volume(volume)
    plan_path.write_text('part = "trunk"\norientation = "coronal"\ncount = 7')
    run_control("plan", "--plan", plan_path)
    assert get_state(pull(connection, volume.series)) == "none"
    pose, _ = shared_daemon.track_volume(replace(volume, index=1))
    np.testing.assert_allclose(pose.prescription.lps.slice, pose.trunk.lps_from_part[:3, 1])

    run_control("reset")
    pose, _ = shared_daemon.track_volume(replace(volume, index=2))
    assert pose.head_motion.reference_index == 2

    plan_path.write_text("thickness = 2")
    assert "no setting thickness" in run_control("plan", "--plan", plan_path, status=1).stderr


def test_the_c_client_reads_a_prescription_and_times_out(shared_daemon, connection, volume, tmp_path):
    sources = (Path(__file__).parents[2] / "clients" / "c").glob("*.c")
    executable = tmp_path / "example"
    subprocess.run(["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", *sources, "-o", executable], check=True)
    device = shared_daemon.track_volume(volume)[0].prescription.device

    def run_example(host, port, timeout_ms):
        command = [executable, host, str(port), volume.series, "0", str(timeout_ms)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    tokens = run_example(*connection.getpeername(), timeout_ms=60_000).stdout.split()
    assert tokens[:6] == ["valid", "1", "state", "0", "index", "0"]
    np.testing.assert_allclose(np.array(tokens[7:10], float), device.centre_mm, atol=1e-5)
    np.testing.assert_allclose(np.array(tokens[11:], float), device.slice, atol=1e-5)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        assert run_example(*unresponsive_server.getsockname(), timeout_ms=50).returncode == 1
