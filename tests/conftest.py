"""Fixtures shared by all tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from fetaltrack.tools.local_daemon import LocalDaemon
from fetaltrack.tools.simulation.series import AcquisitionProtocol, SimulatedSeries
from fetaltrack.tracker import Tracker, load_tracker
from fetaltrack.tracker.body.model import BodyModel
from fetaltrack.tracker.sample import load_sample_volume

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Pin each parallel worker to its own cores, because spinning runtime threads slow down a shared core."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[int(worker["workerid"].removeprefix("gw")) :: worker["workercount"]] or cores)


def find_external_directory(variable, default_name):
    """Return the directory that the environment `variable` names, which must exist, or the default. Else skip."""
    if configured := os.environ.get(variable):
        assert Path(configured).is_dir(), f"{variable} is not a directory"
        return Path(configured)
    if not (default := Path(__file__).parents[2] / "shared" / default_name).is_dir():
        pytest.skip(f"set {variable} (see docs/architecture.md)")
    return default


@pytest.fixture(scope="session")
def public_data():
    return find_external_directory("FETALTRACK_DATA", "data")


@pytest.fixture(scope="session")
def released():
    return find_external_directory("FETALTRACK_RELEASED", "released")


@pytest.fixture(scope="session")
def body():
    return BodyModel.load()


@pytest.fixture(scope="session")
def loaded_tracker():
    return load_tracker()


@pytest.fixture
def tracker(loaded_tracker, body):
    return Tracker(loaded_tracker.networks, loaded_tracker.manifest, body)


@pytest.fixture(scope="session")
def float32_tracker():
    return load_tracker(engine="openvino-f32")


@pytest.fixture(params=["loaded_tracker", "float32_tracker"], ids=["best engine", "float32"])
def each_tracker(request):
    """A reset tracker on this machine's best engine and then in float32. Accuracy must hold on both."""
    tracker = request.getfixturevalue(request.param)
    tracker.reset()
    return tracker


@pytest.fixture(scope="session")
def fetuses():
    """One volume each of several simulated fetuses, as (volume, true keypoints)."""
    return [next(iter(SimulatedSeries(1, seed, protocol=AcquisitionProtocol((96, 88, 80))))) for seed in range(10)]


@pytest.fixture(scope="session")
def sample():
    """A simulated volume and its true keypoints."""
    return load_sample_volume()


@pytest.fixture(scope="session")
def frames():
    """A short simulated series, as (volume, true keypoints)."""
    return list(SimulatedSeries(6, seed=7, weeks=29, protocol=AcquisitionProtocol((96, 88, 80))))


@pytest.fixture
def daemon():
    with LocalDaemon() as local_daemon:
        yield local_daemon


@pytest.fixture(scope="session")
def fetaltrack():
    """Return a function that runs the command in a subprocess and checks its exit status."""

    def run_command(*arguments, status=0):
        command = [sys.executable, "-m", "fetaltrack.tools.cli", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run_command


@pytest.fixture
def run_in_process(monkeypatch, capsys):
    """Return a function like the `fetaltrack` fixture's that runs the command in this process, which is faster."""

    def run_command(*arguments, status=0):
        from fetaltrack.tools.cli import main

        monkeypatch.setattr(sys, "argv", ["fetaltrack", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        exit_code = exit_info.value.code or 0
        if isinstance(exit_code, str):  # the interpreter would print this message and exit with 1
            stderr, exit_code = f"{stderr}{exit_code}\n", 1
        assert exit_code == status, stderr
        return subprocess.CompletedProcess(arguments, exit_code, stdout, stderr)

    return run_command
