"""The `label` command."""

import re
from glob import escape
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...proto import Refused
from ..io.output_files import check_output_paths
from .console import show_progress
from .options import Force, LabelsFile, ModelDirectory


def run_label(
    scans: Annotated[Path, Argument(help="A NIfTI file or a directory of them, with or without labels.")],
    out: Annotated[
        Path, Option(help="The table to write, for `train --labels`. Overlays and markups are written beside it.")
    ],
    frames: Annotated[
        str, Option(help="Comma-separated 0-based frames of a 4D file. By default five evenly spaced ones.")
    ] = "",
    labels: LabelsFile = None,
    confidence: Annotated[float, Option(min=0.3, max=1, help="The minimum confidence of an added keypoint.")] = 0.6,
    model: ModelDirectory = None,
    force: Force = False,
) -> None:
    """Add model-labelled keypoints to scans, to correct in 3D Slicer and then train on."""
    from ..analysis.exports.slicer_markups import export_markups
    from ..evaluation.contact_sheets import draw_contact_sheets
    from ..io.labels.datasets import read_scans_for_labelling
    from ..io.labels.landmarks import write_landmarks
    from ..training.pseudo_labels import add_pseudo_labels, load_teacher

    if frames and not re.fullmatch(r" *[0-9]+( *, *[0-9]+)* *", frames):
        raise Refused(f"--frames {frames} is not a comma-separated list of non-negative integers")
    frame_indices = {int(frame) for frame in frames.split(",")} if frames else None
    input_scans = read_scans_for_labelling(scans, labels, frame_indices)
    teacher = load_teacher(model)
    sheet_paths = out.parent.glob(f"{escape(out.stem)}_[0-9]*.png")
    check_output_paths(out, *sheet_paths, force=force, inputs=[scans, scans / "landmarks.csv", labels])
    markups_directory = out.with_name(f"{out.stem}_markups")
    if markups_directory.exists() and any(markups_directory.iterdir()):
        raise Refused(
            f"{markups_directory} may hold corrections, so it is never replaced; choose another --out, or delete it"
        )
    results = [add_pseudo_labels(teacher, scan, confidence) for scan in show_progress(input_scans, "labelling")]
    labelled_scans, poses = zip(*results, strict=True)
    write_landmarks(export_markups(labelled_scans, poses, markups_directory), out)
    draw_contact_sheets(input_scans, poses, out.with_suffix(""))
    print(f"wrote {sum(scan.model_labelled.sum() for scan in labelled_scans)} model-labelled keypoints to {out}")
    print(f"correct them in 3D Slicer with the files in {markups_directory}")
