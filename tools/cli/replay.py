"""The `replay` command."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ...proto import Refused
from ...proto.limits import check_gestational_age
from ..io.bids_names import is_raw_dataset
from ..io.input_tree import ParticipantFilter
from .console import BatchErrorHandler, print_message
from .options import (
    SERIES_HELP,
    BodyModelFile,
    EngineName,
    Force,
    GestationalWeeks,
    LookAhead,
    ModelDirectory,
    OneSeries,
    ParticipantLabels,
    PlanFile,
    RepetitionTime,
    SeriesName,
    SeriesNumber,
    SymmetryCount,
)

if TYPE_CHECKING:
    from ..io.replay_jobs import ReplayJob


def run_replay(
    paths: Annotated[list[Path], Argument(help=f"{SERIES_HELP} Also a BIDS data set, or a directory tree.")],
    out: Annotated[Path, Option(help="The JSON Lines file to write, or an output directory for several inputs.")],
    export: Annotated[
        str, Option(help="Comma-separated additional formats to write: csv, mat, smpl, slices, bids, fmri.")
    ] = "",
    masks: Annotated[bool, Option("--masks", help="Also write the body masks, as one 4D NIfTI file.")] = False,
    brain_masks: Annotated[
        bool, Option("--brain-masks", help="Also write the brain masks, as one 4D NIfTI file.")
    ] = False,
    weeks: GestationalWeeks = None,
    tr: RepetitionTime = None,
    participant_label: ParticipantLabels = None,
    jobs: Annotated[int, Option(min=1, max=256, help="The number of series to track in parallel processes.")] = 1,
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
    """Track stored series offline. By default, the poses are those of the daemon."""
    from ..analysis.batch import JobRunner, run_in_processes
    from ..analysis.exports.bids_derivatives import write_dataset_description
    from ..analysis.exports.result_writer import parse_export_formats
    from ..io.series import Overrides
    from .reading import create_progress_reader

    check_gestational_age(weeks)
    is_dataset = any(map(is_raw_dataset, paths))
    format_flags = {"masks": masks, "brain masks": brain_masks, "confounds": is_dataset}
    formats = parse_export_formats(export) | {name for name, is_enabled in format_flags.items() if is_enabled}
    is_file_output = out.suffix == ".jsonl"
    if is_file_output and (is_dataset or len(paths) > 1 or participant_label or out.is_dir()):
        raise Refused(f"--out {out} names a .jsonl file, but several series require an output directory")
    if is_dataset and len(paths) > 1:
        raise Refused(f"a BIDS data set must be the only input, but {len(paths)} paths were given")
    replay_jobs = _list_jobs(paths, one_series, pick, ParticipantFilter(participant_label or ()), is_file_output)
    is_batch = is_dataset or len(paths) > 1 or len(replay_jobs) > 1 or bool(participant_label) or out.is_dir()
    process_count = min(jobs, len(replay_jobs))
    runner = JobRunner(
        formats=formats,
        overrides=Overrides(series, tr, weeks),
        one_series=one_series,
        pick=pick,
        plan=plan,
        model=model,
        body=body,
        engine=engine,
        symmetry_count=symmetries,
        look_ahead=look_ahead,
        is_batch=is_batch,
        force=force,
        create_reader=partial(create_progress_reader, label="tracking" if process_count == 1 else None),
        print_message=print_message,
    )
    if not is_batch:
        runner.run_job(replay_jobs[0], out)
        return

    if is_dataset:
        write_dataset_description(out)
    if process_count == 1:
        runner.load_tracker()  # An unusable model or engine is one error, not one for each job.
    tasks = [partial(runner.run_job, job, out / job.poses_file) for job in replay_jobs]
    results: Iterable[Callable[[], None]] = tasks if process_count == 1 else run_in_processes(tasks, process_count)
    error_handler = BatchErrorHandler()
    for job, complete_job in zip(replay_jobs, results, strict=True):
        with error_handler.catch_errors(job.path):
            complete_job()
    if error_handler.failure_count:
        raise Refused(f"{error_handler.failure_count} of {len(replay_jobs)} series failed")


def _list_jobs(
    paths: list[Path], one_series: bool | None, pick: int | None, participants: ParticipantFilter, is_file_output: bool
) -> list[ReplayJob]:
    """Return the jobs for `paths`. Raise `Refused` if there is none, or if two would write the same file."""
    from ..io.nifti.file import is_nifti_path
    from ..io.replay_jobs import create_single_job, find_jobs, is_result_or_metadata

    jobs = []
    for path in paths:
        if len(paths) > 1 and is_result_or_metadata(path):  # a shell pattern also matches earlier results
            print_message(f"skipped {path}: it is a result or a metadata file, not an image")
            continue
        tree_jobs = find_jobs(path, one_series, pick, participants) if path.is_dir() and not is_file_output else []
        # The NIfTI files directly in one directory are one input, with one poses file.
        is_nifti_directory = all(job.path.parent == path and is_nifti_path(job.path) for job in tree_jobs)
        if is_raw_dataset(path) or (participants and path.is_dir()) or (len(tree_jobs) > 1 and not is_nifti_directory):
            output_directory = Path(path.absolute().name if len(paths) > 1 else "")
            jobs += [job._replace(poses_file=output_directory / job.poses_file) for job in tree_jobs]
            continue
        job = create_single_job(path, one_series, pick)
        if len(tree_jobs) == 1 and not is_nifti_directory:
            job = tree_jobs[0]._replace(poses_file=job.poses_file)
        if participants.is_selected(job.labels.get("participant_id")):
            jobs.append(job)
    participants.check_all_found()
    if not jobs:
        raise Refused("the input contains no image series to track")
    for poses_file, job_count in Counter(job.poses_file for job in jobs).items():
        if job_count > 1:
            raise Refused(
                f"{job_count} inputs have the same output name {poses_file};"
                " pass their common parent directory, or replay them with different --out"
            )
    return jobs
