"""The `fetaltrack-bench` command. Slow and optional modules are imported by the subcommands that need them."""

import resource
import socket
import sys
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

from rich.table import Table
from typer import Argument, Context, Exit, Option

from ..proto import Refused, Sender, Status, Subscriber, Volume
from ..proto.addresses import parse_tcp_address
from ..tools.cli.console import create_app, print_metrics_table, run_app, show_progress, stderr, stdout
from ..tools.cli.options import EngineName, Force, ModelDirectory, Seed, VolumeShape, VoxelMm
from ..tools.io.output_files import check_output_paths

# A longer run repeats its simulated volumes.
_MAX_SIMULATED_VOLUMES = 25
# Maximum time to wait for a running daemon to subscribe.
_CONNECT_TIMEOUT_S = 10
# Exit status 1 reports a regression, and 2 a usage error.
_EXIT_NOT_COMPARABLE = 3

app = create_app()


@app.callback(invoke_without_command=True)
def run_benchmark(
    context: Context,
    count: Annotated[int, Option(min=1, help="The number of volumes to send.")] = 200,
    tr: Annotated[float, Option(min=0.001, help="Seconds between volumes, which is also the deadline.")] = 0.25,
    shape: VolumeShape = (120, 120, 80),
    voxel_mm: VoxelMm = (3.0, 3.0, 3.0),
    series_length: Annotated[
        int, Option(min=1, help="The number of volumes per series. With 1, every volume needs a full-FOV search.")
    ] = 200,
    daemon: Annotated[
        tuple[str, str] | None, Option(help="Measure a running daemon at these volume and pose addresses.")
    ] = None,
    pull: Annotated[str | None, Option(help="The pull address of the daemon given by --daemon.")] = None,
    bridge: Annotated[
        Literal["vsend"] | None, Option(help="Send the volumes through a bridge of this type, as a scanner does.")
    ] = None,
    series: Annotated[Path | None, Option(help="A stored series to send instead of a simulated one.")] = None,
    budget_ms: Annotated[
        float | None,
        Option(min=0, help="Exit with 1 if the p99 prescription latency exceeds this, or if a deadline is missed."),
    ] = None,
    baseline: Annotated[
        bool,
        Option("--baseline", help="Also time a full-resolution hourglass network on OpenVINO (CPU). Requires torch."),
    ] = False,
    out: Annotated[Path | None, Option(help="The JSON report to write. A PNG plot is written next to it.")] = None,
    engine: EngineName = "auto",
    model: ModelDirectory = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Measure a daemon's socket-to-socket latency, from sending a volume to receiving its prescription and its pose."""
    if context.invoked_subcommand:
        return
    from ..engines.runtimes.registry import compute_model_fingerprint
    from ..tools.local_daemon import ANY_PORT, LocalDaemon
    from ..tools.simulation.series import AcquisitionProtocol, SimulatedSeries
    from ..tracker.manifest import DEFAULT_MODEL_DIRECTORY, compute_fingerprint
    from .environment import describe_build, describe_machine
    from .load_generator import REPLY_TIMEOUT_S, generate_volumes, measure_latencies
    from .report import assess_report, build_table, get_plot_path, save_report
    from .vsend_bridge import VsendSender, start_vsend_bridge

    if daemon and (engine != "auto" or model):
        raise Refused("a running daemon has its own engine and model; remove --engine and --model, or --daemon")
    if pull and not daemon:
        raise Refused("--pull requires --daemon")
    if out:
        if out == get_plot_path(out):
            raise Refused(f"--out {out} is also the path of the plot; use the suffix .json")
        check_output_paths(out, get_plot_path(out), force=force, inputs=[series])

    if series:
        source_volumes = _read_first_series(series, count)
    else:
        protocol = AcquisitionProtocol(shape, voxel_mm, tr)
        simulated_series = SimulatedSeries(min(count, _MAX_SIMULATED_VOLUMES), seed, protocol=protocol)
        source_volumes = [volume for volume, _ in show_progress(simulated_series, "simulating")]
    first_volume = source_volumes[0]
    report: dict = (
        describe_build()
        | describe_machine()
        | {
            "seed": None if series else seed,
            "series_fingerprint": compute_fingerprint(first_volume.data) if series else None,
            "shape": first_volume.data.shape,
            "voxel_mm": first_volume.voxel_mm.round(3).tolist(),
            "tr_s": tr,
            "series_length": min(series_length, count),
            "bridge": bridge,
        }
    )

    with ExitStack() as stack:
        sender: Sender | VsendSender
        if daemon:
            volumes_address, poses_address = daemon
            sender = stack.enter_context(Sender(volumes_address, _CONNECT_TIMEOUT_S))
            subscriber = stack.enter_context(Subscriber(poses_address))
            status = _receive_status(subscriber)
            report |= {
                "daemon": "external, possibly on another machine",
                "engine": status.engine,
                "model": status.model_fingerprint,
            }
        else:
            start_s = time.perf_counter()
            model_options = ["--model", str(model)] if model else []
            local_daemon = stack.enter_context(LocalDaemon("--pull", ANY_PORT, "--engine", engine, *model_options))
            sender, subscriber, pull = local_daemon.sender, local_daemon.subscriber, local_daemon.addresses["pull"]
            volumes_address = local_daemon.addresses["volumes"]
            report |= {
                "engine": local_daemon.engine,
                "model": compute_model_fingerprint(model or DEFAULT_MODEL_DIRECTORY),
                "start_up_s": local_daemon.ready_at - start_s,
            }
        if bridge:
            sender = stack.enter_context(start_vsend_bridge(volumes_address))
        pull_connection = None
        if pull:
            pull_connection = socket.create_connection(parse_tcp_address(pull), tr + REPLY_TIMEOUT_S)
            stack.enter_context(pull_connection)
        if baseline:
            from .full_hourglass import HourglassBaseline

            hourglass = HourglassBaseline(first_volume)
            baseline_before_ms = hourglass.measure_median_ms()
        volumes = show_progress(generate_volumes(source_volumes, count, series_length, tr), "timing", count)
        measurements = measure_latencies(sender, subscriber, pull_connection, volumes, tr)

    summary = measurements.summarize(include_pulls=bool(pull))
    report |= summary
    if not daemon:
        report["peak_memory_mb"] = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    if baseline:
        # A shared machine's speed drifts. The faster of the two measurements gives the more conservative speedup.
        baseline_ms = min(baseline_before_ms, hourglass.measure_median_ms())
        report["full_hourglass_ms"] = baseline_ms
        report["times_as_fast"] = baseline_ms / summary["p50_ms"]
        report["pull_times_as_fast"] = baseline_ms / summary["pull_p50_ms"] if pull else None

    report |= assess_report(report, budget_ms)
    stdout.print(build_table({"this run": report}))
    if out:
        save_report(report, out)
    for warning in report["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    if report["violations"]:
        sys.exit(f"failed the budget: {'; '.join(report['violations'])}")
    if report["verdict"]:
        print("passed the budget")


def _read_first_series(path: Path, max_count: int) -> list[Volume]:
    """Return up to `max_count` volumes of the first series in `path`."""
    from ..tools.cli.reading import create_progress_reader
    from ..tools.io.series import Overrides, open_series

    reader = create_progress_reader(open_series(path), Overrides(), "reading")
    volumes = list(islice((item for item in reader if isinstance(item, Volume)), max_count))
    reader.raise_if_errors()
    if not volumes:
        raise Refused(f"--series {path} contains no volume")
    # The stored acquisition times do not match the benchmark's schedule, so they are removed.
    return [replace(volume, acquired_s=None) for volume in volumes if volume.series == volumes[0].series]


def _receive_status(subscriber: Subscriber) -> Status:
    """Return the next status message on `subscriber`."""
    while True:
        reply = subscriber.receive()
        if isinstance(reply, Status):
            return reply


@app.command("compare")
def run_compare(
    before: Annotated[Path, Argument(help="The reference report.")],
    after: Annotated[Path, Argument(help="The report to check for regressions.")],
    tolerance: Annotated[float, Option(min=0, help="The fraction by which a p50 or p99 latency may grow.")] = 0.1,
) -> None:
    """Show two reports side by side. Exit with 1 if the second is worse, and with 3 if they are not comparable."""
    from .report import build_table, find_differing_conditions, find_regressions, load_report

    before_report, after_report = load_report(before), load_report(after)
    stdout.print(build_table({f"before: {before.name}": before_report, f"after: {after.name}": after_report}))
    if conditions := find_differing_conditions(before_report, after_report):
        stderr.print(f"not comparable: the runs differ in {', '.join(conditions)}")
        raise Exit(_EXIT_NOT_COMPARABLE)
    if regressions := find_regressions(before_report, after_report, tolerance):
        sys.exit(f"worse: {', '.join(regressions)}")


@app.command("stages")
def run_stages(
    count: Annotated[int, Option(min=3, help="The number of simulated volumes to time.")] = 15, seed: Seed = 0
) -> None:
    """Time peak detection, belief propagation and the body update against scikit-image, pgmpy, and Adam on smplx."""
    warnings.filterwarnings("ignore", module="pgmpy")  # pgmpy warns about its own deprecations and about underflow.
    from ..tools.simulation.series import SimulatedSeries
    from ..tracker import load_tracker
    from .stages import measure_stages_ms

    samples = show_progress(SimulatedSeries(count, seed, weeks=30), "timing")
    table = Table("stage", "fetaltrack, median ms", "baseline, median ms", "speedup")
    for stage, (fetaltrack_ms, baseline_ms) in measure_stages_ms(load_tracker().engine, samples).items():
        table.add_row(stage, f"{fetaltrack_ms:.3f}", f"{baseline_ms:.1f}", f"{baseline_ms / fetaltrack_ms:.0f}")
    stdout.print(table)


@app.command("soak")
def run_soak(
    count: Annotated[
        int, Option(min=10, help="The number of volumes. Each is sent when the previous pose arrives.")
    ] = 20000,
    fetuses: Annotated[int, Option(min=1, help="The number of simulated fetuses that the series cycle through.")] = 25,
    max_growth_mb: Annotated[
        float,
        Option(
            "--max-growth-mb",
            "--most-growth-mb",
            help="Exit with 1 if memory use grows by more than this after the first tenth of the run.",
        ),
    ] = 20.0,
    engine: EngineName = "auto",
) -> None:
    """Send many series to one daemon, and show its latency and memory use in each tenth of the run."""
    from ..tools.local_daemon import LocalDaemon
    from .soak import generate_soak_volumes, measure_soak

    with LocalDaemon("--engine", engine) as daemon:
        volumes = show_progress(islice(generate_soak_volumes(fetuses), count), "soak test", count)
        segments = measure_soak(daemon, volumes)
    columns = {
        metric: {str(number): round(segment[metric], 1) for number, segment in enumerate(segments, 1)}
        for metric in segments[0]
    }
    print_metrics_table("tenth", columns)
    growth_mb = max(segment["memory_mb"] for segment in segments) - segments[0]["memory_mb"]
    print(f"memory grew by {growth_mb:.1f} MB after warm-up")
    if growth_mb > max_growth_mb:
        sys.exit(f"the memory growth exceeds --max-growth-mb {max_growth_mb:g}")


def main() -> None:
    """Run the `fetaltrack-bench` command with the arguments in `sys.argv`."""
    run_app(app)
