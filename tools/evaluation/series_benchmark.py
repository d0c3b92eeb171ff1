"""The series benchmark: the error of head motion through large rotations, with no gestational age given."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...tracker import Tracker
from ..io.labels.landmarks import LabelledScan
from .conditions import convert_to_labelled_image
from .navigator_benchmark import (
    GROSS_MOTION_ERROR_DEG,
    Baseline,
    Trial,
    get_valid_errors,
    run_motion_trials,
    summarize_trials,
)
from .rotating_head import SeriesOptions, generate_rotating_head_series
from .scores import Metrics

TOLERANCE_MM = 3.0
TOLERANCE_DEG = 5.0
"""A valid pose is within tolerance if its errors are at most `TOLERANCE_MM` and this."""

SERIES_CONDITIONS = {
    "navigators": SeriesOptions(),
    "size_0.75": SeriesOptions(scale=0.75),
    "spike_stripes": SeriesOptions(spike_slice_count=3),
    "dark_slices": SeriesOptions(dark_slice_count=2),
    "diffusion_b1000": SeriesOptions(voxel_mm=3, snr=8, band_depth=0, b_value=1000),
}
"""The benchmark's rows, by their names in `summary.json`."""


def run_series_benchmark(
    tracker: Tracker,
    scans: Sequence[LabelledScan],
    series_count: int,
    row_names: Iterable[str] = SERIES_CONDITIONS,
    baseline: Baseline | None = None,
    show_progress: Callable = iter,
) -> dict[str, Metrics]:
    """Return the metrics of `tracker` for each of `row_names`, on `series_count` series of each of `scans`.

    Every row uses the same seeds, and therefore the same head motions. `baseline`, if given, registers the same series,
    and its metrics follow each row as `NAME_by_baseline`.
    """
    conditions = {name: SERIES_CONDITIONS[name] for name in row_names}
    trials: dict[str, list[Trial]] = defaultdict(list)
    for scan_index, scan in enumerate(show_progress(scans)):
        image = convert_to_labelled_image(scan)
        for name, options in conditions.items():
            for seed in range(scan_index * series_count, (scan_index + 1) * series_count):
                series = list(generate_rotating_head_series(image, seed, options))
                trials[name] += run_motion_trials(tracker, series)
                if baseline:
                    trials[f"{name}_by_baseline"] += baseline(series, options.scale * image.head_scale)
    exam_count = len({scan.exam for scan in scans})
    return {name: {"exams": exam_count} | summarize_series_trials(row_trials) for name, row_trials in trials.items()}


def summarize_series_trials(trials: list[Trial]) -> Metrics:
    """Return `summarize_trials` of `trials`, with the fraction of valid poses within tolerance and the worst errors.

    Those three are NaN if no pose was valid.
    """
    errors = get_valid_errors(trials)
    tolerance_fraction = worst_mm = worst_deg = np.nan
    if len(errors):
        tolerance_fraction = float(np.all(errors <= [TOLERANCE_MM, TOLERANCE_DEG], axis=1).mean())
        worst_mm, worst_deg = errors.max(0).tolist()
    metrics = summarize_trials(trials, GROSS_MOTION_ERROR_DEG)
    return metrics | {"within_tolerance": tolerance_fraction, "worst_mm": worst_mm, "worst_deg": worst_deg}
