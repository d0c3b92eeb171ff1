"""The `demo` command."""

from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Option

from ...proto import Control, send_control
from .console import print_metrics_table, show_progress, stderr, stdout
from .options import KeypointsFile, Seed

# Length of the simulated series on which the HASTE stack is acquired.
_STACK_NAVIGATOR_COUNT = 60


def run_demo(
    out: Annotated[Path, Option(help="The image file to write.")] = Path("demo.png"),
    frames: Annotated[int, Option(min=2, max=1000, help="The number of navigators in the simulated scan.")] = 40,
    keypoints: KeypointsFile = None,
    seed: Seed = 7,
) -> None:
    """Demonstrate prospective motion correction and reacquisition with a virtual scanner and a real daemon."""
    import numpy as np

    from ..evaluation.scores import PoseScore, summarize_heads, summarize_keypoints
    from ..io.labels.joint_coord import read_keypoints
    from ..local_daemon import ANY_PORT, LocalDaemon
    from ..simulation.series import SimulatedSeries
    from ..simulation.virtual_scanner.closed_loop import STRATEGIES, run_closed_loop
    from ..simulation.virtual_scanner.demo_figure import draw_demo_figure
    from ..simulation.virtual_scanner.stacks import acquire_stacks

    out.parent.mkdir(parents=True, exist_ok=True)
    stderr.print("starting the daemon; the first run compiles for about a minute")
    recorded_mm = read_keypoints(keypoints) if keypoints else None
    series = SimulatedSeries(frames + 1, seed, recorded_mm=recorded_mm)
    scores = []
    latencies_ms = []
    stack_errors = []
    with LocalDaemon("--control", ANY_PORT, "--pull", ANY_PORT) as daemon:
        for result in show_progress(run_closed_loop(series, daemon), "scanning", len(series) - 1):
            scores.append(PoseScore.from_pose(result.pose, result.true_keypoints_mm))
            latencies_ms.append(result.latency_ms)
            stack_errors.append(result.stack_errors)
        stderr.print("acquiring a HASTE stack, slice by slice")
        send_control(Control("reset"), daemon.addresses["control"])
        stacks = acquire_stacks(SimulatedSeries(_STACK_NAVIGATOR_COUNT, seed, recorded_mm=recorded_mm), daemon)
    draw_demo_figure(result.volume, result.pose, np.array(stack_errors), stacks, out)

    summary = summarize_keypoints(scores) | summarize_heads(scores)
    print(f"{len(scores)} simulated volumes of 120 x 120 x 80, over real sockets, on {daemon.engine}")
    print(f"keypoints  {summary['within_10_mm']:.1%} within 10 mm, median error {summary['median_mm']:.1f} mm")
    print(f"head       found in {summary['head_found']}, median error {summary['head_median_deg']:.1f} degrees")
    print(f"latency    median {np.median(latencies_ms):.0f} ms, maximum {max(latencies_ms):.0f} ms, socket to socket")
    table = Table("slices, mean", "error, mm", "error, degrees", "brain covered")
    for strategy, (error_mm, error_deg, coverage) in zip(STRATEGIES, np.mean(stack_errors, 0), strict=True):
        table.add_row(strategy, f"{error_mm:.2f}", f"{error_deg:.2f}", f"{coverage:.1%}")
    stdout.print(table)
    print_metrics_table("one stack", {strategy: stacks.compute_scores(strategy) for strategy in stacks.by_strategy})
    print(f"figure     {out}")
