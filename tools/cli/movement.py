"""The `movement` command."""

from collections import Counter
from functools import cache, partial
from math import isfinite
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ...proto import Refused
from ...proto.limits import check_gestational_age
from ..io.input_tree import ParticipantFilter
from ..io.output_files import check_output_paths
from .console import BatchErrorHandler
from .options import (
    EngineName,
    Force,
    LookAhead,
    ModelDirectory,
    OneSeries,
    ParticipantLabels,
    RepetitionTime,
    SeriesNumber,
    SymmetryCount,
)


def run_movement(
    inputs: Annotated[
        list[Path],
        Argument(help="Image series, a BIDS data set, saved poses, .mat keypoint series, or directory trees of these."),
    ],
    out: Annotated[
        Path, Option(help="The .csv or .tsv table to write. A plot against age is saved as a .png of the same name.")
    ],
    tr: RepetitionTime = None,
    weeks: Annotated[float | None, Option(help="The gestational age in weeks. Overrides the inputs' values.")] = None,
    participant_label: ParticipantLabels = None,
    one_series: OneSeries = None,
    pick: SeriesNumber = None,
    model: ModelDirectory = None,
    engine: EngineName = "auto",
    symmetries: SymmetryCount = 1,
    look_ahead: LookAhead = False,
    force: Force = False,
) -> None:
    """Compute fetal movement statistics, and write a table with one row per series."""
    from ...tracker import load_tracker
    from ..analysis.exports.masks import BodyMaskExport
    from ..analysis.exports.result_writer import get_export_path
    from ..analysis.movement.body_measures import MaskSampler, MasksByPose, read_exported_masks
    from ..analysis.movement.cohort import build_cohort_row, convert_rows_to_columns
    from ..analysis.replay import Replayer
    from ..io.cohort_inputs import SavedPoses, find_cohort_inputs
    from ..io.pose_tables import read_pose_tables
    from ..io.replay_jobs import ReplayJob
    from ..io.series import Overrides
    from ..io.tables import write_table
    from ..skeletons.pose_table import PoseTable
    from .reading import create_progress_reader

    check_gestational_age(weeks)
    if out.suffix not in (".csv", ".tsv"):
        raise Refused(f"--out {out} must end in .csv or .tsv")
    plot_path = out.with_suffix(".png")
    check_output_paths(out, plot_path, force=force, inputs=inputs)
    pose_files, jobs, errors = find_cohort_inputs(inputs, one_series, pick, ParticipantFilter(participant_label or ()))
    get_tracker = cache(partial(load_tracker, model, engine))  # Only image inputs need a tracker.
    file_name_counts = Counter([*(poses.path.name for poses in pose_files), *(job.path.name for job in jobs)])
    rows: list[dict[str, Any]] = []
    error_handler = BatchErrorHandler()
    for error in errors:
        error_handler.report_error(error)

    def add_row(path: Path, table: PoseTable, masks_by_pose: MasksByPose, cohort_columns: dict[str, str]) -> None:
        file_label = path.name if file_name_counts[path.name] == 1 else str(path)
        with error_handler.catch_errors(f"{path}, series {table.series}"):
            rows.append(build_cohort_row(file_label, table, masks_by_pose, cohort_columns))

    def add_saved_poses(poses: SavedPoses) -> None:
        """Add a row for each series of `poses`. The tables of their scan's data set override the saved values."""
        job = poses.job
        series_weeks = weeks or (job.find_gestational_weeks() if job else None)
        cohort_columns = poses.cohort_columns | (job.read_cohort_columns() if job else {})
        for series_number, table in enumerate(read_pose_tables(poses.path), 1):
            masks_path = get_export_path(poses.path, BodyMaskExport.FILE_SUFFIXES[0], series_number)
            masks_by_pose = read_exported_masks(table, masks_path)
            add_row(poses.path, table.apply_overrides(tr, series_weeks), masks_by_pose, cohort_columns)
        poses.check_complete()

    def add_scan(job: ReplayJob) -> None:
        """Track `job` and add a row for each of its series, then raise `Refused` if a volume was unreadable."""
        overrides = Overrides(tr_s=tr, gestational_weeks=weeks or job.find_gestational_weeks())
        cohort_columns = job.read_cohort_columns()
        reader = create_progress_reader(job.open_source(), overrides, "tracking")
        mask_sampler = MaskSampler()
        replayer = Replayer(get_tracker().average_symmetries(symmetries), look_ahead=look_ahead)
        for table in replayer.compute_pose_tables(reader, mask_sampler.add_result):
            add_row(job.path, table, mask_sampler.masks_by_pose, cohort_columns)
        reader.raise_if_errors()

    for poses in pose_files:
        with error_handler.catch_errors(poses.path):
            add_saved_poses(poses)
    for job in jobs:
        with error_handler.catch_errors(job.path):
            add_scan(job)
    if rows:
        columns = convert_rows_to_columns(rows)
        write_table(out, columns, decimals=6)
        print(f"wrote {len(rows)} series to {out}")
        _update_age_plot(columns, plot_path)
    if error_handler.failure_count:
        raise Refused(f"{error_handler.failure_count} of the inputs were unusable or incomplete; see the errors above")
    if not rows:
        raise Refused("the input contains neither poses nor a scan")


def _update_age_plot(columns: dict[str, list[Any]], path: Path) -> None:
    """Plot `columns` to `path` if at least two series have a gestational age, and otherwise delete any stale plot."""
    known_age_count = sum(map(isfinite, columns["ga_weeks"]))
    if known_age_count < 2:
        path.unlink(missing_ok=True)
        return
    from ..analysis.movement.plot import plot_against_age

    plot_against_age(columns, path)
    print(f"plotted the {known_age_count} series that have a gestational age in {path}")
