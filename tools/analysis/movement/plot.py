"""The plot of a cohort's mean keypoint velocities against gestational age."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ...colours import LEFT, RIGHT
from ...io.output_files import open_atomic

_PLOTTED_KEYPOINTS = "wrist", "elbow", "shoulder", "eye", "ankle", "knee", "hip"
# The legend label, colour and marker for each column suffix.
_STYLES_BY_SIDE = {"L": ("left", LEFT, "o"), "R": ("right", RIGHT, "^")}


def plot_against_age(columns: Mapping[str, Sequence[Any]], path: Path) -> None:
    """Save a figure to `path` with one panel per keypoint. `columns` is the cohort table, with one row per series."""
    figure = Figure((12, 6), layout="constrained")
    *panels, legend_panel = figure.subplots(2, 4, sharey=True).flat
    ages_weeks = columns["ga_weeks"]
    for panel, keypoint in zip(panels, _PLOTTED_KEYPOINTS, strict=True):
        for side, (label, colour, marker) in _STYLES_BY_SIDE.items():
            velocities_mm_s = columns[f"mean_velocity_{keypoint}_{side}"]
            panel.plot(ages_weeks, velocities_mm_s, marker, color=colour, label=label, markersize=5)
        noise_floors_mm_s = [*columns[f"noise_floor_{keypoint}_L"], *columns[f"noise_floor_{keypoint}_R"]]
        panel.plot([*ages_weeks, *ages_weeks], noise_floors_mm_s, "_", color="grey", label="noise floor", zorder=1)
        panel.set(title=keypoint, xlabel="gestational age, weeks")
    panels[-1].set_ylim(bottom=0)  # All panels have the same y axis.
    figure.supylabel("mean velocity, mm/s")
    legend_panel.axis("off")
    legend_panel.legend(*panels[-1].get_legend_handles_labels(), loc="center", title="one series")
    with open_atomic(path, "wb", is_private=False) as file:
        figure.savefig(file, format="png", dpi=100)
