"""Access control, the configuration file, and start-up with a damaged or unwritable Numba cache."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from inspect import signature
from pathlib import Path

import pytest

from fetaltrack.proto import Control, Refused, Sender, Subscriber, send_control
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.keys import create_keys
from fetaltrack.proto.pull import STATES, pull
from fetaltrack.tools.cli.serve import run_serve
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tracker.service.access import AccessPolicy

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def parse_serve_options(run_serve_in_process, monkeypatch):
    """Return a function that gives the `DaemonSettings` that `serve` derives from command-line options."""

    def parse_options(*options):
        calls = []
        monkeypatch.setattr("fetaltrack.tracker.service.loop.run_daemon", lambda *arguments: calls.append(arguments))
        run_serve_in_process(*options, status=0)
        ((_, settings, _),) = calls
        return settings

    return parse_options


def test_only_clients_with_a_listed_key_can_connect(run_in_process, sample, tmp_path):
    for client in "scanner", "revoked":
        run_in_process("keys", tmp_path / "daemon", tmp_path / client)
    (tmp_path / "daemon/clients/revoked.key").unlink()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.key_secret")} == {0o600}
    rejected_keys = None, tmp_path / "revoked"
    options = "--keys", str(tmp_path / "daemon"), "--control", ANY_PORT
    with LocalDaemon(*options, keys=tmp_path / "scanner") as daemon, ExitStack() as clients:
        subscribers = [clients.enter_context(Subscriber(daemon.addresses["poses"], keys)) for keys in rejected_keys]
        for keys in rejected_keys:
            with pytest.raises(TimeoutError, match="--keys"):
                Sender(daemon.addresses["volumes"], 0.5, keys)
            with pytest.raises(TimeoutError):
                send_control(Control("status"), daemon.addresses["control"], 0.5, keys)
        assert daemon.track_volume(sample[0])[0].head.valid
        run_in_process("control", "reset", "--control", daemon.addresses["control"], "--keys", tmp_path / "scanner")
        for subscriber in subscribers:  # they were connected while the pose and several statuses were published
            with pytest.raises(TimeoutError):
                subscriber.receive(0)


def test_keys_are_never_overwritten_and_a_damaged_key_is_named(tmp_path):
    create_keys(tmp_path / "daemon", tmp_path / "a")
    with pytest.raises(Refused, match="exists"):
        create_keys(tmp_path / "daemon", tmp_path / "a")
    (tmp_path / "a/daemon.key").write_text('curve\n    public-key = "short"\n')
    with pytest.raises(Refused, match=r"daemon\.key is damaged"):
        Subscriber(f"ipc://{tmp_path}/none", tmp_path / "a")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_only_allowed_peers_can_pull(parse_serve_options, start_daemon_thread, caplog):
    access = parse_serve_options("--allow", "127.0.0.2/31").access
    with start_daemon_thread(access=access) as daemon:

        def pull_state_from(source_host):
            with socket.create_connection(parse_tcp_address(daemon.addresses["pull"]), 60, (source_host, 0)) as client:
                return STATES[pull(client, "a")["state"]]

        assert pull_state_from("127.0.0.3") == "none"
        with pytest.raises(ConnectionError):
            pull_state_from("127.0.0.1")
    assert "refused 127.0.0.1" in caplog.text


@pytest.mark.parametrize("address", ["tcp://*:1", "tcp://0.0.0.0:1", "tcp://eth0:1", "tcp://127.0.0.1.example:1"])
def test_a_non_loopback_address_needs_the_matching_access_option_or_insecure(address):
    with pytest.raises(Refused, match="--keys"):
        AccessPolicy(allow=["::1"]).check_zeromq(address)
    with pytest.raises(Refused, match="--allow"):
        AccessPolicy(keys=Path()).check_tcp(address)
    AccessPolicy(insecure=True).check_zeromq(address)


def test_serve_refuses_to_bind_a_non_loopback_address(run_serve_in_process):
    assert "--insecure" in run_serve_in_process("--volumes", "tcp://*:*", status=1).stderr


def test_options_come_from_the_config_file_unless_given_on_the_command_line(sample, tmp_path):
    lines = [
        f'control = "{ANY_PORT}"',
        'volumes = "overridden"',
        'record = "runs"',
        "deadline = 9",
        "insecure = false",
        'allow = ["127.0.0.1"]',
    ]
    (tmp_path / "serve.toml").write_text("\r\n".join(lines), "utf-8-sig")  # as Windows Notepad saves it
    with LocalDaemon("--config", str(tmp_path / "serve.toml")) as daemon:
        daemon.track_volume(sample[0])
        assert send_control(Control("status"), daemon.addresses["control"], 60).deadline_s == 9
    assert len(list((tmp_path / "runs").iterdir())) == 1


def test_an_empty_record_option_disables_recording(parse_serve_options, tmp_path):
    (tmp_path / "serve.toml").write_text('record = ""')
    assert parse_serve_options("--config", tmp_path / "serve.toml").record is None
    assert parse_serve_options("--record", "").record is None


@pytest.mark.parametrize(
    ("text", "expected_error"), [("pul = 1", "no option 'pul'"), ("allow = 1", "a list"), ("=", "not TOML")]
)
def test_an_invalid_config_file_gives_a_specific_error(run_in_process, tmp_path, text, expected_error):
    (tmp_path / "serve.toml").write_text(text)
    assert expected_error in run_in_process("serve", "--config", tmp_path / "serve.toml", status=1).stderr


def test_the_example_config_file_lists_every_option():
    uncommented = re.sub(r"(?m)^# (?=\w+ = )", "", (REPOSITORY / "deploy/serve.toml").read_text())
    assert tomllib.loads(uncommented).keys() == signature(run_serve).parameters.keys() - {"config"}


def test_a_damaged_numba_cache_is_named_in_the_error(fetaltrack, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    compile_first_kernels = (
        "import numpy; from fetaltrack.tracker.image import bias_field, image;"
        "bias_field.correct_bias_field(image.Image(numpy.ones((4, 4, 4), 'f'), numpy.diag([3.0, 3, 3, 1])))"
    )
    subprocess.run([sys.executable, "-c", compile_first_kernels], check=True)
    for index_file in tmp_path.rglob("*.nbi"):
        index_file.write_bytes(index_file.read_bytes()[:60])
    message = fetaltrack("serve", "--volumes", ANY_PORT, "--poses", ANY_PORT, status=1).stderr
    assert f"delete the .nbi and .nbc files under {tmp_path}" in message


def test_an_unwritable_numba_cache_gives_a_one_line_error(tmp_path):
    for package in "proto", "engines", "tracker", "tools":
        shutil.copytree(
            REPOSITORY / package, tmp_path / "copy_of" / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    # Permissions do not restrict root, so regular files take the names of the cache directories.
    for module in tmp_path.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    environment = os.environ | {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-m", "copy_of.tools.cli", "doctor"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (
        result.stderr == "error: Numba has no writable cache directory; set NUMBA_CACHE_DIR to a writable directory\n"
    )
