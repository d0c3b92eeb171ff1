"""Benchmark reports: display, storage, comparison and the latency budget. A report is a JSON-serializable dict."""

import json
from pathlib import Path

from matplotlib.figure import Figure
from rich.table import Table

from ..proto import FileFormatError
from ..tools.io.output_files import open_atomic

FORMAT_VERSION = 3
# With a smaller fraction of volumes that ran the keypoint network, the median is that of a static fetus.
_MIN_INFERENCE_FRACTION = 0.5
# The latencies that `find_regressions` compares.
_LATENCY_KEYS = "p50_ms", "p99_ms", "pull_p50_ms", "pull_p99_ms"
# The conditions that must be equal in comparable runs. The engine, model and versions may differ.
_CONDITION_KEYS = (
    "shape",
    "voxel_mm",
    "tr_s",
    "series_length",
    "seed",
    "series_fingerprint",
    "bridge",
    "cpu",
    "cores",
    "gpu",
)
# The fields that do not get a row of their own in the table.
_HIDDEN_KEYS = "version", "versions", "stage_ms", "latencies_ms", "pulls_ms", "violations", "warnings"


def build_table(reports: dict[str, dict]) -> Table:
    """Return a table with one column for each of `reports`, which maps column titles to reports."""
    columns = [
        {key: value for key, value in report.items() if key not in _HIDDEN_KEYS}
        | {f"  {stage}_ms": duration_ms for stage, duration_ms in report["stage_ms"].items()}
        for report in reports.values()
    ]
    table = Table("", *reports)
    for key in dict.fromkeys(key for column in columns for key in column):
        table.add_row(key, *(_format_cell(column.get(key)) for column in columns))
    return table


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def get_plot_path(report_path: Path) -> Path:
    """Return the path of the plot that accompanies the report at `report_path`."""
    return report_path.with_suffix(".png")


def save_report(report: dict, path: Path) -> None:
    """Write `report` as JSON to `path`, and plot its latencies to `get_plot_path(path)`."""
    with open_atomic(path, is_private=False) as report_file:
        json.dump({"version": FORMAT_VERSION} | report, report_file, indent=1)
    figure = Figure((10, 3.5), layout="constrained")
    latency_axes, stage_axes = figure.subplots(1, 2, width_ratios=[2, 1])
    latency_axes.plot(report["latencies_ms"], ".", markersize=3, label="complete pose")
    latency_axes.plot(report["pulls_ms"], ".", markersize=3, label="prescription (pull request)")
    latency_axes.legend()
    latency_axes.set(xlabel="volume", ylabel="latency from scheduled send time (ms)", ylim=(0, None))
    stage_axes.barh(list(report["stage_ms"])[::-1], list(report["stage_ms"].values())[::-1])
    stage_axes.set(xlabel="median duration (ms)")
    with open_atomic(get_plot_path(path), "wb", is_private=False) as plot_file:
        figure.savefig(plot_file, format="png", dpi=100)


def load_report(path: Path) -> dict:
    """Return the report in the JSON file `path`, which may have any format version up to `FORMAT_VERSION`."""
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise FileFormatError(f"{path} is not JSON: {error}") from error
    if not isinstance(report, dict) or report.get("version") not in (1, 2, FORMAT_VERSION) or "p50_ms" not in report:
        raise FileFormatError(
            f"{path} is not a benchmark report of version 1 to {FORMAT_VERSION}; write one with fetaltrack-bench --out"
        )
    if report["version"] == 1:  # Version 1 did not count skipped volumes as missed deadlines.
        report["deadline_misses"] += report["skipped"]
    return report


def find_differing_conditions(before: dict, after: dict) -> list[str]:
    """Return the names of the conditions that differ between the reports `before` and `after`."""
    before, after = ({"bridge": None} | report for report in (before, after))  # format version 3 added this key
    return [key for key in _CONDITION_KEYS if key in before and key in after and before[key] != after[key]]


def find_regressions(before: dict, after: dict, tolerance: float) -> list[str]:
    """Return the names of the metrics that are worse in the report `after` than in `before`.

    A latency may grow by the fraction `tolerance`. The rate of missed deadlines may not grow at all.
    """
    common_keys = [key for key in _LATENCY_KEYS if before.get(key) and after.get(key)]
    regressions = [key for key in common_keys if after[key] > (1 + tolerance) * before[key]]
    if after["deadline_misses"] / after["volumes"] > before["deadline_misses"] / before["volumes"]:
        regressions.append("deadline_misses")
    return regressions


def assess_report(report: dict, budget_ms: float | None) -> dict:
    """Return the report fields that hold the warnings about `report`, `budget_ms`, and the verdict on that budget.

    The verdict is "passed" or "failed", or None without a budget.
    """
    warnings = []
    pose_count = len(report["latencies_ms"])
    if report["inferences"] < _MIN_INFERENCE_FRACTION * pose_count:
        warnings.append(
            f"the keypoint network ran on only {report['inferences']} of {pose_count} volumes, because the series is "
            "static; a moving fetus has a higher pose latency"
        )
    violations = [] if budget_ms is None else find_budget_violations(report, budget_ms)
    verdict = None if budget_ms is None else "failed" if violations else "passed"
    return {"budget_ms": budget_ms, "verdict": verdict, "violations": violations, "warnings": warnings}


def find_budget_violations(report: dict, budget_ms: float) -> list[str]:
    """Return a message for each way in which `report` fails the latency budget `budget_ms`.

    The budget applies to the pull latency, or to the pose latency in a run without pull requests. The p99 is used,
    or the maximum if the run is too short for a p99. A missed deadline or a run without a valid head also fails.
    """
    prefix = "pull_" if report["pulls_ms"] else ""
    key = f"{prefix}p99_ms" if report[f"{prefix}p99_ms"] else f"{prefix}max_ms"
    violations = []
    if report[key] > budget_ms:
        violations.append(f"{key} is {report[key]:.1f}, over {budget_ms:g}")
    if report["deadline_misses"]:
        violations.append(f"{report['deadline_misses']} deadlines were missed")
    if not report["head_valid"]:
        violations.append("no head pose was valid")
    return violations
