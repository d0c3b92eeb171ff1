"""The `report` command."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...proto import Refused
from ...proto.limits import check_gestational_age
from ..io.output_files import check_output_paths, open_atomic
from ..io.plans import read_plan
from .console import show_progress
from .options import (
    SERIES_HELP,
    BodyModelFile,
    EngineName,
    Force,
    GestationalWeeks,
    LookAhead,
    ModelDirectory,
    OneSeries,
    PlanFile,
    SeriesName,
    SeriesNumber,
    SymmetryCount,
)


def run_report(
    path: Annotated[Path, Argument(help=f"{SERIES_HELP} A .jsonl, .csv or .mat file gives a report without images.")],
    out: Annotated[Path, Option(help="The HTML file to write. It contains patient images.")],
    tr: Annotated[
        float | None, Option(min=0.001, help="The time between volumes in seconds. It overrides the input's TR.")
    ] = None,
    deadline: Annotated[
        float | None,
        Option(
            min=0.001,
            help="Count a prescription as late if its latency exceeds this many seconds. By default, the daemon's"
            " verdicts are shown.",
        ),
    ] = None,
    weeks: GestationalWeeks = None,
    series: SeriesName = None,
    one_series: OneSeries = None,
    pick: SeriesNumber = None,
    plan: PlanFile = None,
    model: ModelDirectory = None,
    body: BodyModelFile = None,
    engine: EngineName = "auto",
    symmetries: SymmetryCount = 1,
    look_ahead: LookAhead = False,
    force: Force = False,
) -> None:
    """Write a self-contained HTML report. A recording is shown with its live poses, and other images are tracked."""
    from ...tracker import load_tracker
    from ...tracker.body.model import BodyModel
    from ..analysis.replay import Replayer
    from ..io.recording import RecordingFile
    from ..io.series import Overrides, get_recorded_body_model, open_series
    from ..viewer.report import write_report
    from ..viewer.report_inputs import POSE_FILE_SUFFIXES, read_pose_file, read_recording, track_images
    from .reading import create_progress_reader

    check_gestational_age(weeks)
    check_output_paths(out, force=force, inputs=[path, plan, body])
    source = None if path.suffix.lower() in POSE_FILE_SUFFIXES else open_series(path, one_series, pick)
    if (model or plan or look_ahead or symmetries > 1) and (source is None or isinstance(source, RecordingFile)):
        raise Refused(
            f"--look-ahead, --symmetries, --model and --plan do not apply to {path}, because the report shows its"
            " stored poses; run `replay` on the images with those options first"
        )
    body_model = (source and body is None and get_recorded_body_model(source)) or BodyModel.load(body)

    reader = None
    if source is None:
        report_input = read_pose_file(path, body_model, series, deadline)
        entries = show_progress(report_input.entries, "rendering", report_input.pose_count)
        report_input = replace(report_input, entries=entries)
    else:
        reader = create_progress_reader(source, Overrides(series, tr, weeks), "rendering")
        if isinstance(source, RecordingFile):
            report_input = read_recording(source, reader, partial(load_tracker, engine=engine), series, deadline)
        else:
            tracker = load_tracker(model, engine, body).average_symmetries(symmetries)
            replayer = Replayer(tracker, read_plan(plan) if plan else None, look_ahead=look_ahead)
            report_input = track_images(reader, source.count, replayer, deadline)

    with open_atomic(out) as file:
        write_report(file, report_input, body_model, tr, weeks)
    print(f"wrote {out}")
    if reader:
        reader.raise_if_errors()
