"""The `learn-atlas` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..io.output_files import check_output_paths
from .options import Force


def run_learn_atlas(
    scans: Annotated[Path, Argument(help="A directory of real scans with a landmarks.csv.")],
    out: Annotated[Path, Option(help="The .npz file to write.")],
    hold_out: Annotated[str, Option(help="Comma-separated exams to exclude.")] = "",
    force: Force = False,
) -> None:
    """Average labelled heads into the atlas against which each detected head is checked."""
    from ..io.labels.datasets import read_labelled_scans
    from ..io.tables import exclude_exams
    from ..training.head_atlas import build_head_atlas

    check_output_paths(out, force=force)
    build_head_atlas(exclude_exams(read_labelled_scans(scans, None), hold_out)).save(out)
    print(f"wrote {out}")
