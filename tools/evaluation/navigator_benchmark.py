"""The navigator benchmark: degraded real scans, tracked singly and in short series, with no gestational age given."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import permutations
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...proto import Part
from ...proto.keypoints import HEAD
from ...proto.transforms import compute_lps_from_head, compute_pose_distance
from ...tracker import Tracker
from ..io.labels.landmarks import LabelledScan
from ..simulation.degradations import scale_scan
from ..simulation.exam import LabelledImage
from .conditions import (
    CONDITIONS,
    NAVIGATOR_CONDITIONS,
    Condition,
    apply_condition,
    convert_to_labelled_image,
    convert_to_volume,
)
from .navigator_series import LabelledVolume, generate_moving_series, generate_rescan_series
from .scores import GROSS_ERROR_DEG, GROSS_ERROR_MM, Metrics, compute_error_over_sd, summarize_error_over_sd

GROSS_MOTION_ERROR_DEG = 10.0
"""A valid pose is wrong if its rotation differs from a known, simulated one by more than this."""
_SERIES_SCALES = 1.0, 0.8
"""Each scan gives one series at each of these scale factors."""
_UNMEASURED = np.full(2, np.nan)


class Trial(NamedTuple):
    """The result for one volume."""

    error: np.ndarray
    """(2,): position error in millimetres and orientation error in degrees; NaN if the head was not valid."""
    error_over_sd: np.ndarray
    """(2,): `error` divided by the pose's `sd_mm` and `sd_deg`."""
    step_ms: float
    """Processing time."""


Baseline = Callable[[Sequence[LabelledVolume], float], list[Trial]]
"""Another registration method. It takes a series and the head scale, and scores every volume after the first."""


def run_navigator_benchmark(
    tracker: Tracker,
    scans: Sequence[LabelledScan],
    draw_count: int,
    baseline: Baseline | None,
    show_progress: Callable = iter,
) -> dict[str, Metrics]:
    """Return the metrics of `tracker`, and of `baseline` if given, for each row of the benchmark.

    Each of `scans` gives `draw_count` volumes to each condition, and series with `draw_count` motions.
    """
    rng = np.random.default_rng(0)
    single_trials: dict[str, list[Trial]] = defaultdict(list)
    series_trials: dict[str, list[Trial]] = defaultdict(list)
    for scan in show_progress(scans):
        image = convert_to_labelled_image(scan)
        for name, condition in CONDITIONS.items():
            single_trials[name] += run_single_volume_trials(tracker, image, condition, draw_count, rng)
        for scale in _SERIES_SCALES:
            series = list(generate_moving_series(scale_scan(image, scale), draw_count + 1, rng))
            series_trials["series"] += run_motion_trials(tracker, series)
            if baseline:
                series_trials["series_by_baseline"] += baseline(series, scale * image.head_scale)
    single_trials["all_navigators"] = [trial for name in NAVIGATOR_CONDITIONS for trial in single_trials[name]]
    rows = {name: summarize_trials(trials) for name, trials in single_trials.items()}
    rows |= {name: summarize_trials(trials, GROSS_MOTION_ERROR_DEG) for name, trials in series_trials.items()}
    # Between two real scans the true motion is known only from their labels, so the single-volume limit applies.
    if rescan_trials := _run_rescan_trials(tracker, scans, rng):
        rows["second_scans"] = summarize_trials(rescan_trials)
    return rows


def _run_rescan_trials(tracker: Tracker, scans: Sequence[LabelledScan], rng: np.random.Generator) -> list[Trial]:
    """Track every ordered pair of `scans` that belong to one exam as a series of two navigators."""
    trials = []
    for first, second in permutations(scans, 2):
        if first.exam == second.exam:
            images = [convert_to_labelled_image(first), convert_to_labelled_image(second)]
            trials += run_motion_trials(tracker, generate_rescan_series(images, rng))
    return trials


def has_reliable_head_labels(scan: LabelledScan) -> bool:
    """Return True if the brain and both eyes of `scan` are labelled, and none is `doubtful` or model-labelled."""
    is_unreliable = scan.doubtful | scan.model_labelled
    return bool(np.isfinite(scan.keypoints_mm[HEAD]).all() and not is_unreliable[HEAD].any())


def run_single_volume_trials(
    tracker: Tracker, scan: LabelledImage, condition: Condition, draw_count: int, rng: np.random.Generator
) -> list[Trial]:
    """Degrade `scan` by `condition` `draw_count` times, and track each result as the first volume of a series."""
    trials = []
    for _ in range(draw_count):
        degraded_scan = apply_condition(condition, scan, rng)
        tracker.reset()
        pose = tracker.step(convert_to_volume(degraded_scan))
        true_lps_from_head = compute_lps_from_head(degraded_scan.keypoints_mm)
        trials.append(_score_head(pose.head, true_lps_from_head, pose.timing_ms["total"]))
    return trials


def run_motion_trials(tracker: Tracker, series: Iterable[LabelledVolume]) -> list[Trial]:
    """Track `series`, and score the head's motion since its first valid pose in every volume except that one.

    The constant offset between the tracker's head frame and the labels' is measured in that volume and removed.
    """
    tracker.reset()
    trials = []
    labelled_from_tracked = None
    for volume, true_lps_from_head in series:
        start_s = perf_counter()
        head = tracker.step(volume).head
        step_ms = 1000 * (perf_counter() - start_s)
        if labelled_from_tracked is not None:
            trials.append(_score_head(head, true_lps_from_head @ labelled_from_tracked, step_ms))
        elif head.valid and head.lps_from_part is not None:
            labelled_from_tracked = np.linalg.solve(true_lps_from_head, head.lps_from_part)
        else:
            trials.append(Trial(_UNMEASURED, _UNMEASURED, step_ms))
    return trials


def _score_head(head: Part, true_lps_from_head: np.ndarray, step_ms: float) -> Trial:
    if not head.valid or head.lps_from_part is None:
        return Trial(_UNMEASURED, _UNMEASURED, step_ms)
    error = np.array(compute_pose_distance(head.lps_from_part, true_lps_from_head))
    return Trial(error, compute_error_over_sd(head, true_lps_from_head), step_ms)


def get_valid_errors(trials: list[Trial]) -> np.ndarray:
    """Return the errors (n, 2), in millimetres and degrees, of those `trials` whose head was valid."""
    return np.array([trial.error for trial in trials if np.isfinite(trial.error).all()]).reshape(-1, 2)


def summarize_trials(trials: list[Trial], gross_error_deg: float = GROSS_ERROR_DEG) -> Metrics:
    """Summarize `trials`. Errors are of the valid poses; `wrong` counts those over 15 mm or `gross_error_deg`."""
    errors = get_valid_errors(trials)
    mean_mm, mean_deg = errors.mean(0).tolist() if len(errors) else (np.inf, np.inf)
    median_mm, median_deg = np.median(errors, axis=0).tolist() if len(errors) else (np.inf, np.inf)
    return {
        "volumes": len(trials),
        "valid": len(errors) / len(trials),
        "wrong": int(np.any(errors > [GROSS_ERROR_MM, gross_error_deg], axis=1).sum()),
        "mean_mm": mean_mm,
        "mean_deg": mean_deg,
        "median_mm": median_mm,
        "median_deg": median_deg,
        **summarize_error_over_sd("head", [trial.error_over_sd for trial in trials]),
        "median_ms": float(np.median([trial.step_ms for trial in trials])),
    }
