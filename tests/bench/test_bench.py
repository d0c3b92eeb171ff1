"""The latency benchmark. Statistics are tested on known timings, so that no assertion depends on machine speed."""

import json
import socket
import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fetaltrack.bench import full_hourglass, load_generator
from fetaltrack.bench.cli import main
from fetaltrack.bench.load_generator import Measurements, generate_volumes, measure_latencies
from fetaltrack.bench.report import assess_report, find_budget_violations, find_differing_conditions, load_report
from fetaltrack.engines.runtimes.registry import compute_model_fingerprint
from fetaltrack.proto import Part, Pose
from fetaltrack.proto.pull import MIN_REPLY_BYTES, REPLY, STATES
from fetaltrack.proto.transforms import LPS_FROM_RAS
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tracker.manifest import DEFAULT_MODEL_DIRECTORY

SMALL_VOLUME_OPTIONS = "--shape", 32, 32, 24


@pytest.fixture(scope="module")
def shared_daemon():
    with LocalDaemon("--pull", ANY_PORT) as daemon:
        yield daemon


@pytest.fixture
def daemon_options(shared_daemon):
    return "--daemon", shared_daemon.addresses["volumes"], shared_daemon.addresses["poses"]


@pytest.fixture
def run_bench(monkeypatch, capsys):
    """Return a function that runs `fetaltrack-bench` in this process. A failure's `exit_code` may be its message."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fetaltrack-bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(exit_code=exit_info.value.code, stdout=stdout, stderr=stderr)

    return run_command


def make_measurements():
    """Return a run at a TR of 100 ms in which volume 0 is late, volume 1 has no pull, and volume 2 is skipped."""
    poses = [Pose("s", index, "tracking", {}, {}, Part(index > 0), timing_ms={"head": index}) for index in (0, 1, 3)]
    send_times_s = {("s", index): 0.1 * index for index in range(4)}
    return Measurements(0.1, send_times_s, poses, [150.0, 30.0, 20.0], {("s", 0): 12.0, ("s", 3): 10.0})


def test_summary_counts_late_and_skipped_volumes_as_missed_deadlines():
    assert make_measurements().summarize(include_pulls=True) == {
        "volumes": 4,
        "p50_ms": 30,
        "p99_ms": None,
        "max_ms": 150,
        "pull_p50_ms": 12,
        "pull_p99_ms": None,
        "pull_max_ms": 30,
        "first_volume_ms": 150,
        "deadline_misses": 2,
        "skipped": 1,
        "head_valid": 2,
        "inferences": 0,
        "stage_ms": {"head": 1},
        "latencies_ms": [150, 30, 20],
        "pulls_ms": [12, 30, 10],
    }


def test_budget_applies_to_pull_latency_deadlines_and_valid_heads():
    report = make_measurements().summarize(include_pulls=True)
    assert find_budget_violations(report, 29) == ["pull_max_ms is 30.0, over 29", "2 deadlines were missed"]
    assert find_budget_violations(report | {"deadline_misses": 0}, 30) == []
    assert find_budget_violations(report | {"deadline_misses": 0, "head_valid": 0}, 30) == ["no head pose was valid"]


@pytest.mark.parametrize("state", ["fresh", "timeout"])
def test_pull_is_timed_before_the_pose_unless_it_times_out(state, shared_daemon, sample):
    reply = np.zeros((), REPLY)
    reply["state"] = STATES.index(state)
    client, server = socket.socketpair()
    with client, server:
        server.sendall(reply.tobytes()[:MIN_REPLY_BYTES])
        volumes = generate_volumes([sample[0]], 1, 1, 0.001)
        measurements = measure_latencies(shared_daemon.sender, shared_daemon.subscriber, client, volumes, 0.001)
    summary = measurements.summarize(include_pulls=True)
    (pull_ms,), (pose_ms,) = summary["pulls_ms"], summary["latencies_ms"]
    assert 0 < pull_ms < pose_ms if state == "fresh" else pull_ms == pose_ms


def test_running_daemon_is_measured_and_reports_are_compared(run_bench, shared_daemon, daemon_options, tmp_path):
    original, slower, other_machine = (tmp_path / name for name in ("a.json", "b.json", "c.json"))
    result = run_bench(*daemon_options, "--count", 20, "--tr", 0.001, *SMALL_VOLUME_OPTIONS, "--out", original)
    assert result.exit_code == 0
    report = json.loads(original.read_text())
    assert report["skipped"] + len(report["latencies_ms"]) == report["volumes"] == 20
    assert report["p99_ms"] is None and report["engine"] == shared_daemon.engine
    assert original.with_suffix(".png").exists()
    assert report["model"] == compute_model_fingerprint(DEFAULT_MODEL_DIRECTORY)
    assert (report["version"], report["budget_ms"], report["verdict"]) == (3, None, None)

    slower.write_text(json.dumps(report | {"p50_ms": 2 * report["p50_ms"]}))
    assert run_bench("compare", slower, original).exit_code == 0
    assert run_bench("compare", original, slower).exit_code == "worse: p50_ms"

    other_machine.write_text(json.dumps(report | {"cores": 1000}))
    result = run_bench("compare", original, other_machine)
    assert (result.exit_code, result.stderr) == (3, "not comparable: the runs differ in cores\n")
    assert "after: c.json" in result.stdout


def test_assessment_gives_the_verdict_and_warns_if_inference_was_mostly_skipped():
    report = make_measurements().summarize(include_pulls=True) | {"deadline_misses": 0}
    assert assess_report(report | {"inferences": 2}, 30) == {
        "budget_ms": 30,
        "verdict": "passed",
        "violations": [],
        "warnings": [],
    }
    (warning,) = assess_report(report | {"inferences": 1}, 30)["warnings"]
    assert "only 1 of 3 volumes" in warning


def test_volumes_are_timed_through_a_bridge(run_bench, daemon_options, shared_daemon, sample, tmp_path):
    volume, series_path, report_path = sample[0], tmp_path / "scan.nii", tmp_path / "a.json"
    nibabel.save(nibabel.Nifti1Image(volume.data, LPS_FROM_RAS @ volume.lps_from_voxel), series_path)
    options = "--bridge", "vsend", "--pull", shared_daemon.addresses["pull"], "--count", 2, "--out", report_path
    assert run_bench(*daemon_options, "--series", series_path, *options).exit_code == 0
    report = load_report(report_path)
    assert report["bridge"] == "vsend"
    assert report["head_valid"] == len(report["latencies_ms"]) > 0
    assert find_differing_conditions({"shape": report["shape"]}, report) == ["bridge"]


def test_existing_plot_is_not_overwritten_without_force(run_bench, tmp_path):
    (tmp_path / "a.png").write_text("earlier plot")
    assert "a.png exists; pass --force" in run_bench("--out", tmp_path / "a.json").exit_code
    assert "also the path of the plot" in run_bench("--out", tmp_path / "b.png").exit_code


def test_conflicting_options_are_rejected(run_bench, daemon_options, shared_daemon):
    assert "its own engine" in run_bench(*daemon_options, "--engine", "tensorrt").exit_code
    assert "--pull requires --daemon" in run_bench("--pull", shared_daemon.addresses["pull"]).exit_code


def test_stored_series_is_measured_against_a_budget_without_its_file_name(run_bench, sample, tmp_path):
    volume, series_path, report_path = sample[0], tmp_path / "Jane Doe.nii", tmp_path / "a.json"
    nibabel.save(nibabel.Nifti1Image(volume.data, LPS_FROM_RAS @ volume.lps_from_voxel), series_path)
    result = run_bench("--series", series_path, "--count", 1, "--budget-ms", 0, "--out", report_path)
    assert "failed the budget: pull_max_ms" in result.exit_code
    assert "Jane" not in report_path.read_text()
    report = load_report(report_path)
    assert report["head_valid"] == len(report["pulls_ms"]) == 1
    assert all(report[key] for key in ("cpu", "cores", "model", "engine", "series_fingerprint", "release"))
    assert (report["budget_ms"], report["verdict"]) == (0, "failed")
    assert datetime.fromisoformat(report["date"]).tzinfo == UTC
    assert report["versions"]["numpy"] == np.__version__


def test_version_1_report_counts_skipped_volumes_as_missed_deadlines(tmp_path):
    (tmp_path / "old.json").write_text(json.dumps({"version": 1, "p50_ms": 30.0, "deadline_misses": 1, "skipped": 2}))
    assert load_report(tmp_path / "old.json")["deadline_misses"] == 3


def test_every_stage_is_timed_with_its_baseline(run_bench):
    rows = [line.split("│") for line in run_bench("stages", "--count", 3).stdout.splitlines() if "│" in line]
    timed_stages = [row[1].strip() for row in rows if float(row[2]) > 0 and float(row[3]) > 0]
    assert timed_stages == ["peaks", "belief propagation", "body update"]


def test_soak_test_fails_if_memory_growth_exceeds_the_limit(run_bench):
    result = run_bench("soak", "--count", 20, "--fetuses", 1, "--most-growth-mb", -1)
    assert "MB after warm-up" in result.stdout
    assert result.exit_code == "the memory growth exceeds --max-growth-mb -1"


@pytest.mark.parametrize("baseline_times_ms", [(900.0, 600.0), (600.0, 900.0)])
def test_speedup_uses_the_faster_baseline_time(
    baseline_times_ms, run_bench, shared_daemon, daemon_options, monkeypatch, tmp_path
):
    stub_baseline = SimpleNamespace(measure_median_ms=iter(baseline_times_ms).__next__)
    monkeypatch.setattr(full_hourglass, "HourglassBaseline", lambda volume: stub_baseline)
    monkeypatch.setattr(load_generator, "measure_latencies", lambda *arguments: make_measurements())
    options = "--pull", shared_daemon.addresses["pull"], "--count", 1, "--out", tmp_path / "a.json"
    assert run_bench(*daemon_options, "--baseline", *SMALL_VOLUME_OPTIONS, *options).exit_code == 0
    report = load_report(tmp_path / "a.json")
    assert (report["full_hourglass_ms"], report["times_as_fast"], report["pull_times_as_fast"]) == (600, 20, 50)


def test_baseline_network_runs_on_openvino(run_bench, daemon_options, tmp_path):
    options = "--count", 1, *SMALL_VOLUME_OPTIONS, "--out", tmp_path / "a.json"
    assert run_bench(*daemon_options, "--baseline", *options).exit_code == 0
    assert load_report(tmp_path / "a.json")["full_hourglass_ms"] > 0


def test_baseline_network_has_the_documented_operation_count():
    with FlopCounterMode(display=False) as counter:
        full_hourglass.build_full_hourglass().to("meta")(torch.empty(1, 1, 120, 120, 80, device="meta"))
    assert counter.get_total_flops() == pytest.approx(292e9, rel=0.01)
