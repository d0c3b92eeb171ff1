"""The `evaluate` command."""

import json
from collections.abc import Iterator
from functools import partial
from math import isfinite, nan
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ...proto import KEYPOINTS, Refused
from ..io.output_files import check_output_paths
from .console import print_metrics_table, show_progress
from .options import MOTION_HELP, EngineName, Force, LabelsFile, ModelDirectory, ScansDirectory, SymmetryCount

if TYPE_CHECKING:
    from ...tracker import Tracker
    from ..evaluation.scores import Metrics, PoseScore
    from ..io.labels.landmarks import LabelledScan

Report = dict[str, object]
"""Entries of `summary.json`."""

_NAVIGATOR_METRICS = "volumes", "valid", "wrong", "mean_deg", "median_mm", "median_deg", "median_ms"
"""The printed columns of the navigator benchmark. `summary.json` has every metric."""
_SERIES_COLUMNS = {
    "count": "volumes",
    "valid": "valid",
    "within\n3 mm,\n5°": "within_tolerance",
    "worst\nmm": "worst_mm",
    "worst\ndeg": "worst_deg",
    "error/\nsd_mm": "head_error_over_sd_mm",
    "error/\nsd_deg": "head_error_over_sd_deg",
    "ms": "median_ms",
}
"""The heading of each printed column of the series benchmark, and its metric."""


def run_evaluate(
    out: Annotated[Path, Option(help="The output directory for summary.json, plots and overlays.")],
    scans: ScansDirectory = None,
    labels: LabelsFile = None,
    motion: Annotated[
        Path | None, Option(help=f"{MOTION_HELP} The series that the model was not trained on drive the simulation.")
    ] = None,
    frames: Annotated[int, Option(min=1, help="Number of volumes simulated from each keypoint series.")] = 30,
    unfamiliar: Annotated[
        bool, Option("--unfamiliar", help="Simulate darker tissue and a larger girth than any in training.")
    ] = False,
    stacks: Annotated[
        bool, Option("--stacks", help="Also simulate the acquisition of one HASTE stack with each keypoint series.")
    ] = False,
    navigators: Annotated[
        int, Option(min=0, help="Run the navigator benchmark, with this many degraded copies of each scan per row.")
    ] = 0,
    simpleitk: Annotated[
        bool, Option("--simpleitk", help="Also register the series of --navigators and --series with SimpleITK.")
    ] = False,
    series: Annotated[
        int, Option(min=0, help="Run the series benchmark, with this many series of a rotating head per scan and row.")
    ] = 0,
    series_rows: Annotated[
        str, Option(help="Comma-separated rows of the series benchmark, such as navigators. By default all run.")
    ] = "",
    haste: Annotated[
        Path | None,
        Option(help="Run the slice-quality benchmark on this directory of NAME_T2w.nii.gz and NAME_mask.nii.gz files."),
    ] = None,
    rotations: Annotated[
        int, Option(min=0, help="Run the repeatability benchmark, with this many rotated copies of each scan.")
    ] = 0,
    model: ModelDirectory = None,
    engine: EngineName = "auto",
    symmetries: SymmetryCount = 1,
    force: Force = False,
) -> None:
    """Measure accuracy on labelled real scans, on simulated series, or on both."""
    from ...tracker import load_tracker
    from ..evaluation.closed_loop import evaluate_closed_loops, evaluate_stacks
    from ..io.labels.datasets import read_labelled_scans
    from ..io.labels.joint_coord import read_held_out_motions
    from ..simulation.series import AcquisitionProtocol
    from ..simulation.tissues import OUT_OF_DISTRIBUTION_RANGES, TRAINING_RANGES

    if not (scans or motion or haste):
        raise Refused("there is no input to evaluate; pass at least one of --scans, --motion and --haste")
    for option, value, required_option, required_value in (
        ("--navigators", navigators, "--scans", scans),
        ("--series", series, "--scans", scans),
        ("--rotations", rotations, "--scans", scans),
        ("--simpleitk", simpleitk, "--navigators or --series", navigators or series),
        ("--series-rows", series_rows, "--series", series),
        ("--stacks", stacks, "--motion", motion),
        ("--symmetries", symmetries > 1, "--rotations", rotations),
    ):
        if value and not required_value:
            raise Refused(f"{option} requires {required_option}")
    row_names = _parse_series_rows(series_rows)
    check_output_paths(out / "summary.json", force=force)
    tracker = load_tracker(model, engine, allow_failed_self_test=not motion)
    serve_options = ["--engine", engine, *(["--model", str(model)] if model else [])]
    labelled_scans = read_labelled_scans(scans, labels) if scans else []
    held_out_motions = read_held_out_motions(motion, [tracker.manifest]) if motion else []

    metrics, scores = _evaluate_real_scans(tracker, labelled_scans, out) if scans else ({}, {})
    if motion:
        protocol = AcquisitionProtocol(tissue_ranges=OUT_OF_DISTRIBUTION_RANGES if unfamiliar else TRAINING_RANGES)
        motions = show_progress(held_out_motions, "simulated series")
        metrics["simulated"], scores["simulated"] = evaluate_closed_loops(motions, frames, protocol, serve_options)
    if metrics:
        print_metrics_table("", metrics)
    report: Report = {"version": 1, **_replace_non_finite(metrics)}
    for dataset_name, dataset_scores in scores.items():
        report |= _report_keypoints(dataset_name, dataset_scores, out)
    if stacks:
        report["stacks"] = stack_metrics = evaluate_stacks(show_progress(held_out_motions, "stacks"), serve_options)
        print_metrics_table("stacks", stack_metrics)
    if navigators:
        report |= _report_navigator_benchmark(tracker, labelled_scans, navigators, simpleitk)
    if series:
        report |= _report_series_benchmark(tracker, labelled_scans, series, row_names, simpleitk)
    if haste:
        report |= _report_slice_quality_benchmark(tracker, haste)
    if rotations:
        tracker = tracker.average_symmetries(symmetries)
        report |= _report_repeatability(tracker, labelled_scans, rotations)
    (out / "summary.json").write_text(json.dumps(report, indent=1))


def _report_slice_quality_benchmark(tracker: Tracker, directory: Path) -> Report:
    """Run the slice-quality benchmark on the HASTE stacks in `directory`, and print and return its results."""
    from ..evaluation.slice_quality_benchmark import read_haste_stacks, run_slice_quality_benchmark

    rows = run_slice_quality_benchmark(read_haste_stacks(directory, tracker))
    metric_names = next(iter(rows.values()))
    columns = {metric: {name: row[metric] for name, row in rows.items()} for metric in metric_names}
    print_metrics_table("slice quality", columns)
    return {"slice_quality": rows}


def _evaluate_real_scans(
    tracker: Tracker, scans: list[LabelledScan], output_directory: Path
) -> tuple[dict[str, Metrics], dict[str, list[PoseScore]]]:
    """Write the overlays of `scans`, and return the metrics and scores of the held-out and the training scans."""
    import numpy as np

    from ..evaluation.contact_sheets import draw_contact_sheets
    from ..evaluation.real_scans import evaluate_scan, summarize_scans

    rng = np.random.default_rng(0)
    evaluations = {scan: evaluate_scan(tracker, scan, rng) for scan in show_progress(scans, "real scans")}
    poses = [evaluation.pose for evaluation in evaluations.values()]
    masks = [evaluation.mask_logits for evaluation in evaluations.values()]
    draw_contact_sheets(scans, poses, output_directory / "overlays", masks)
    metrics, scores = {}, {}
    for split_name, split_scans in _split_scans(tracker, scans):
        metrics[f"real_{split_name}"] = summarize_scans([evaluations[scan] for scan in split_scans])
        scores[f"real_{split_name}"] = [evaluations[scan].score for scan in split_scans if not scan.doubtful.any()]
    return metrics, scores


def _report_keypoints(dataset_name: str, scores: list[PoseScore], output_directory: Path) -> Report:
    """Print, plot and return the errors of each labelled keypoint in `scores`."""
    from ..evaluation.plots import draw_keypoint_plots
    from ..evaluation.scores import summarize_keypoints

    rows = {name: metrics for index, name in enumerate(KEYPOINTS) if (metrics := summarize_keypoints(scores, index))}
    if not rows:
        return {}
    _print_rows(dataset_name, rows, {metric: metric for metric in next(iter(rows.values()))})
    title = dataset_name.replace("_", ", ", 1).replace("_", " ")
    draw_keypoint_plots(scores, title, output_directory / f"{dataset_name}.png")
    return {f"{dataset_name}_by_keypoint": _replace_non_finite(rows)}


def _report_navigator_benchmark(
    tracker: Tracker, scans: list[LabelledScan], draw_count: int, use_simpleitk: bool
) -> Report:
    from ..evaluation.navigator_benchmark import Baseline, run_navigator_benchmark

    baseline: Baseline | None = None
    if use_simpleitk:
        from ..evaluation.simpleitk_baseline import run_simpleitk_trials

        baseline = run_simpleitk_trials
    report: Report = {}
    for split_name, split_scans in _split_benchmark_scans(tracker, scans):
        name = f"navigators_{split_name}"
        progress = partial(show_progress, label=name.replace("_", " "))
        rows = run_navigator_benchmark(tracker, split_scans, draw_count, baseline, progress)
        _print_rows(name, rows, {metric: metric for metric in _NAVIGATOR_METRICS})
        report[name] = _replace_non_finite(rows)
    return report


def _parse_series_rows(series_rows: str) -> list[str]:
    """Return the names in the comma-separated `series_rows`, or the name of every row if it is empty."""
    from ..evaluation.series_benchmark import SERIES_CONDITIONS

    row_names = [name.strip() for name in series_rows.split(",")] if series_rows else list(SERIES_CONDITIONS)
    for name in row_names:
        if name not in SERIES_CONDITIONS:
            raise Refused(f"--series-rows has no row {name!r}; choose from {', '.join(SERIES_CONDITIONS)}")
    return row_names


def _report_series_benchmark(
    tracker: Tracker, scans: list[LabelledScan], series_count: int, row_names: list[str], use_simpleitk: bool
) -> Report:
    from ..evaluation.series_benchmark import run_series_benchmark

    baseline = None
    if use_simpleitk:
        from ..evaluation.simpleitk_baseline import SERIES_SETTINGS, run_simpleitk_trials

        baseline = partial(run_simpleitk_trials, settings=SERIES_SETTINGS)
    report: Report = {}
    for split_name, split_scans in _split_benchmark_scans(tracker, scans):
        name = f"series_{split_name}"
        progress = partial(show_progress, label=name.replace("_", " "))
        rows = run_series_benchmark(tracker, split_scans, series_count, row_names, baseline, progress)
        _print_rows(name, rows, _SERIES_COLUMNS)
        report[name] = _replace_non_finite(rows)
    return report


def _report_repeatability(tracker: Tracker, scans: list[LabelledScan], rotation_count: int) -> Report:
    from ..evaluation.repeatability import summarize_repeatability, track_rotated_copies

    report: Report = {}
    for split_name, split_scans in _split_scans(tracker, scans):
        name = f"repeatability_{split_name}"
        progress = show_progress(split_scans, name.replace("_", " "))
        rows = summarize_repeatability(track_rotated_copies(tracker, scan, rotation_count) for scan in progress)
        _print_rows(name, rows, {metric.replace("_", "\n"): metric for metric in rows["all"]})
        report[name] = _replace_non_finite(rows)
    return report


def _split_scans(tracker: Tracker, scans: list[LabelledScan]) -> Iterator[tuple[str, list[LabelledScan]]]:
    """Yield the name and the scans of each non-empty split: held-out exams, and exams in the model's training set."""
    training_exams = tracker.manifest.find_training_exams(scans, tracker.manifest.real_exams)
    for split_name, is_training in ("unseen", False), ("trained_on", True):
        if split_scans := [scan for scan in scans if (scan.exam in training_exams) == is_training]:
            yield split_name, split_scans


def _split_benchmark_scans(tracker: Tracker, scans: list[LabelledScan]) -> Iterator[tuple[str, list[LabelledScan]]]:
    """Yield the splits of `_split_scans`, restricted to the scans with reliable head labels."""
    from ..evaluation.navigator_benchmark import has_reliable_head_labels

    for split_name, split_scans in _split_scans(tracker, scans):
        if reliable_scans := [scan for scan in split_scans if has_reliable_head_labels(scan)]:
            yield split_name, reliable_scans


def _print_rows(title: str, rows: dict[str, Metrics], columns: dict[str, str]) -> None:
    """Print one table row for each of `rows`. `columns` maps each heading to the name of its metric."""
    values_by_heading = {
        heading: {row_name: metrics.get(metric, nan) for row_name, metrics in rows.items()}
        for heading, metric in columns.items()
    }
    print_metrics_table(title, values_by_heading)


def _replace_non_finite(rows: dict[str, Metrics]) -> dict[str, dict[str, float | None]]:
    """Return `rows` with None for each NaN or infinity, which JSON cannot represent."""
    return {
        row_name: {name: value if isfinite(value) else None for name, value in metrics.items()}
        for row_name, metrics in rows.items()
    }
