"""Plots of the fraction of correct keypoints and of confidence calibration."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...tracker.keypoints.channels import CLASS_OF_KEYPOINT, KEYPOINT_CLASSES
from .scores import KEYPOINT_TOLERANCE_MM, PoseScore

_CONFIDENCE_BIN_EDGES = [0.1, 0.3, 0.5, 0.7, 0.85, 0.95]


def draw_keypoint_plots(scores: list[PoseScore], title: str, path: Path) -> None:
    """Write to `path` a figure of `scores` with the heading `title`: accuracy by threshold, and calibration."""
    errors_mm = np.array([score.errors_mm for score in scores])
    confidence = np.array([score.confidence for score in scores])
    figure = Figure((10, 4), layout="constrained")
    figure.suptitle(title)
    accuracy_axes, calibration_axes = figure.subplots(1, 2)
    _plot_accuracy(accuracy_axes, errors_mm)
    is_labelled = ~np.isnan(errors_mm)
    _plot_calibration(calibration_axes, errors_mm[is_labelled], confidence[is_labelled])
    figure.savefig(path, dpi=100)


def _plot_accuracy(axes: Axes, errors_mm: np.ndarray) -> None:
    """Plot the cumulative distribution of `errors_mm` (poses, 16) for each labelled keypoint class."""
    thresholds_mm = np.linspace(0, 20, 81)
    for class_index, class_name in enumerate(KEYPOINT_CLASSES):
        class_errors_mm = errors_mm[~np.isnan(errors_mm) & (class_index == CLASS_OF_KEYPOINT)]
        if len(class_errors_mm):
            axes.plot(thresholds_mm, (class_errors_mm[:, None] <= thresholds_mm).mean(0), label=class_name)
    axes.set(xlabel="error threshold (mm)", ylabel="fraction of keypoints within the threshold", ylim=(0, 1.02))
    axes.legend()


def _plot_calibration(axes: Axes, errors_mm: np.ndarray, confidence: np.ndarray) -> None:
    """Plot the reliability diagram of `confidence` (n,) against `errors_mm` (n,)."""
    bin_indices = np.digitize(confidence, _CONFIDENCE_BIN_EDGES)
    for bin_index in np.unique(bin_indices):
        in_bin = bin_indices == bin_index
        point = confidence[in_bin].mean(), np.mean(errors_mm[in_bin] <= KEYPOINT_TOLERANCE_MM)
        axes.plot(*point, "o", color="C0")
        axes.annotate(f"n = {in_bin.sum()}", point, xytext=(-4, -13), textcoords="offset points", ha="center", size=8)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel="reported confidence", ylabel=f"fraction within {KEYPOINT_TOLERANCE_MM:g} mm")
