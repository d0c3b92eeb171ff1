"""Accuracy on simulated fetuses driven by real motion, with a virtual scanner and a real daemon in a closed loop."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ...proto.transforms import compute_lps_from_head, compute_lps_from_trunk
from ..io.labels.joint_coord import RecordedMotion
from ..local_daemon import ANY_PORT, LocalDaemon
from ..simulation.series import AcquisitionProtocol, SimulatedSeries
from ..simulation.virtual_scanner.closed_loop import STRATEGIES, run_closed_loop
from ..simulation.virtual_scanner.stacks import acquire_stacks
from .scores import (
    Metrics,
    PoseScore,
    compute_error_over_sd,
    summarize_calibration,
    summarize_error_over_sd,
    summarize_heads,
    summarize_keypoints,
)

_MAX_NAVIGATORS_PER_STACK = 60
_PORT_OPTIONS = "--control", ANY_PORT, "--pull", ANY_PORT


def evaluate_closed_loops(
    motions: Iterable[RecordedMotion], volume_count: int, protocol: AcquisitionProtocol, serve_options: list[str]
) -> tuple[Metrics, list[PoseScore]]:
    """Track `volume_count` volumes simulated from each of `motions`, in a daemon started with `serve_options`.

    Return the metrics of all the series together, and the score of each volume.
    """
    scores = []
    stack_errors = []
    sd_ratios = defaultdict(list)
    with LocalDaemon(*_PORT_OPTIONS, *serve_options) as daemon:
        for seed, motion in enumerate(motions):
            series = SimulatedSeries(volume_count + 1, seed, motion.weeks, motion.keypoints_mm, protocol)
            tracked_heads = []
            for result in run_closed_loop(series, daemon):
                pose, truth_mm = result.pose, result.true_keypoints_mm
                scores.append(PoseScore.from_pose(pose, truth_mm))
                stack_errors.append(result.stack_errors)
                tracked_heads.append(pose.head.lps_from_part)
                sd_ratios["trunk"].append(compute_error_over_sd(pose.trunk, compute_lps_from_trunk(truth_mm)))
                if pose.head_motion and pose.head_motion.registered:
                    # The SDs of a registered pose describe its motion since the reference volume.
                    reference_index = pose.head_motion.reference_index
                    true_motion = _compute_true_motion(series, reference_index, pose.index)
                    expected_head = true_motion @ tracked_heads[reference_index]
                    sd_ratios["head_motion"].append(compute_error_over_sd(pose.head, expected_head))
                else:
                    sd_ratios["head"].append(compute_error_over_sd(pose.head, compute_lps_from_head(truth_mm)))
    metrics = summarize_heads(scores) | summarize_keypoints(scores) | summarize_calibration(scores)
    for name, ratios in sd_ratios.items():
        metrics |= summarize_error_over_sd(name, ratios)
    for strategy, mean_errors in zip(STRATEGIES, np.mean(stack_errors, axis=0).tolist(), strict=True):
        for suffix, mean_error in zip(("mm", "deg", "coverage"), mean_errors, strict=True):
            metrics[f"slices_{strategy}_{suffix}"] = mean_error
    return metrics, scores


def _compute_true_motion(series: SimulatedSeries, start_index: int, end_index: int) -> np.ndarray:
    """Return the head's rigid motion (4, 4) in LPS between two volumes of `series`."""
    start, end = (compute_lps_from_head(series.poses_mm[index]) for index in (start_index, end_index))
    return end @ np.linalg.inv(start)


def evaluate_stacks(motions: Iterable[RecordedMotion], serve_options: list[str]) -> dict[str, Metrics]:
    """Acquire one HASTE stack with each of `motions`, and return the mean metrics of each acquisition strategy."""
    metrics_by_strategy = defaultdict(list)
    with LocalDaemon(*_PORT_OPTIONS, *serve_options) as daemon:
        for seed, motion in enumerate(motions):
            series = SimulatedSeries(_MAX_NAVIGATORS_PER_STACK, seed, motion.weeks, motion.keypoints_mm)
            comparison = acquire_stacks(series, daemon)
            for strategy in comparison.by_strategy:
                metrics_by_strategy[strategy].append(comparison.compute_scores(strategy))
    return {strategy: _average_metrics(metrics) for strategy, metrics in metrics_by_strategy.items()}


def _average_metrics(samples: list[Metrics]) -> Metrics:
    return {name: float(np.mean([sample[name] for sample in samples])) for name in samples[0]}
