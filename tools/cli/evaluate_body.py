"""The `evaluate-body` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ..io.output_files import check_output_paths
from .console import print_metrics_table, show_progress
from .options import Force, Seed


def run_evaluate_body(
    out: Annotated[Path, Option(help="The JSON file to write. A PNG plot of the same name is written beside it.")],
    subjects: Annotated[int, Option(min=3, help="Number of simulated subjects in the training set.")] = 24,
    unseen: Annotated[int, Option(min=1, help="Number of additional subjects in the test set.")] = 8,
    frames: Annotated[int, Option(min=2, help="Number of poses of each subject.")] = 8,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Learn a body model from a simulated cohort, and measure its error on held-out subjects."""
    from ..evaluation.body_learning import draw_study, run_body_study

    plot_path = out.with_suffix(".png")
    check_output_paths(out, plot_path, force=force)
    results = run_body_study(subjects, unseen, frames, seed, show_progress)
    for variable, metrics_by_value in results.items():
        print_metrics_table(variable, metrics_by_value)
    out.write_text(json.dumps({"version": 1} | results, indent=1))
    draw_study(results, plot_path)
