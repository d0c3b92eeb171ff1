"""Expansion of an input path into the image series to process: one series, a BIDS data set, or a directory tree."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from ...proto import Refused
from .bids_names import find_dataset_root, is_exported_image, is_raw_dataset, parse_entities
from .input_tree import ParticipantFilter, get_cohort_labels, walk_directories
from .nifti.bids_dataset import BidsRun, list_bids_runs
from .nifti.file import NiftiFile, get_nifti_stem, is_nifti_path
from .nifti.series import are_time_points
from .nifti.sidecars import list_sidecars
from .series import SeriesSource, is_run_file, open_series

# Files with these suffixes are results or metadata, so they are not examined as possible DICOM files.
_NON_IMAGE_SUFFIXES = (
    *(".jsonl", ".provenance", ".partial", ".errors", ".json", ".csv", ".tsv"),
    *(".mat", ".npz", ".tfm", ".png", ".html"),
)


class ReplayJob(NamedTuple):
    """One input of a batch. It is opened lazily, so that an error in one input does not affect the others."""

    path: Path
    """The input file or directory."""
    poses_file: Path
    """The path of the output poses, relative to the output directory."""
    files: list[Path]
    """The image files."""
    open_source: Callable[[], SeriesSource]
    labels: dict[str, str]
    """The participant, session, task and run, where they are known."""
    bids_run: BidsRun | None = None

    def find_gestational_weeks(self) -> float | None:
        """Return the age that the tables of the job's BIDS data set give, or None."""
        return self.bids_run and self.bids_run.find_gestational_weeks()

    def read_cohort_columns(self) -> dict[str, str]:
        """Return `labels` and the covariates in the participants table of the job's BIDS data set."""
        covariates = self.bids_run.read_covariates() if self.bids_run else {}
        return covariates | self.labels

    def list_sidecars(self) -> list[Path]:
        """Return the JSON sidecars that apply to the job's files."""
        nifti_files = filter(is_nifti_path, self.files)
        return [sidecar for file in nifti_files for sidecar in list_sidecars(file, get_nifti_stem(file))]


def is_result_or_metadata(path: Path) -> bool:
    """Return True if `path` is named like an output of fetaltrack, or like a table, a sidecar or a mask."""
    is_output_directory = path.name.endswith(("_mode-image_xfm", "_markups"))
    is_mask = "masks" in (get_nifti_stem(path), path.parent.name)  # the masks of a subject directory for `learn-body`
    is_derived_image = is_exported_image(path) or is_mask or path.parent.name.endswith("_markups")
    return path.suffix.lower() in _NON_IMAGE_SUFFIXES or is_derived_image or is_output_directory


def create_single_job(path: Path, one_series: bool | None, pick: int | None) -> ReplayJob:
    """Return the job that reads the file or directory `path` with `open_series`, and is named after `path`."""
    files = [path]
    if path.is_dir():
        listed_files = (file for _, files in walk_directories(path, ParticipantFilter()) for file in files)
        image_files = [file for file in listed_files if not is_result_or_metadata(file)]
        files = [file for file in image_files if file.parent == path and is_nifti_path(file)] or image_files or files
    root = find_dataset_root(path) if is_nifti_path(path) else None
    bids_run = BidsRun(root, path) if root and path.absolute().parent.name == "func" else None
    labels = get_cohort_labels(Path(path.absolute().name))
    open_source = partial(open_series, path, one_series, pick)
    return ReplayJob(path, Path(f"{get_nifti_stem(path)}.jsonl"), files, open_source, labels, bids_run)


def find_jobs(
    root: Path, one_series: bool | None, pick: int | None, participants: ParticipantFilter
) -> list[ReplayJob]:
    """Return a job for each series of `participants` in the directory tree `root`. Output names mirror the tree.

    `one_series` and `pick` have the same meaning as in `open_series`, and do not apply to a BIDS data set.
    """
    jobs: list[ReplayJob] = []
    other_files = []
    for directory, all_files in walk_directories(root, participants):
        files = [file for file in all_files if not is_result_or_metadata(file)]
        if is_raw_dataset(directory):
            jobs += (_create_bids_job(run, directory.relative_to(root)) for run in list_bids_runs(directory))
        elif nifti_files := [file for file in files if is_nifti_path(file)]:
            # Other files beside NIfTI files are ignored, because they are typically the DICOM source of the same scan.
            paths = [directory] if _is_one_series(nifti_files, one_series) else nifti_files
            jobs += (_create_tree_job(root, create_single_job(path, one_series, None)) for path in paths)
        else:
            other_files += [file for file in files if not is_run_file(file)]
        jobs += (_create_tree_job(root, create_single_job(file, None, pick)) for file in files if is_run_file(file))
    if other_files:
        jobs += _create_dicom_jobs(root, other_files, pick)
    return [job for job in jobs if participants.is_selected(job.labels.get("participant_id"))]


def _is_one_series(nifti_files: list[Path], one_series: bool | None) -> bool:
    """Return True if `nifti_files`, which are in one directory, are the time points of one series."""
    subjects = {parse_entities(file.name).get("sub") for file in nifti_files}
    if one_series is None and len(nifti_files) > 1 and len(subjects) == 1:
        with suppress(Refused):  # an invalid file is reported by its own job
            return NiftiFile(nifti_files[0]).volume_count == 1 and are_time_points([*map(NiftiFile, nifti_files)])
    return bool(one_series)


def _create_bids_job(run: BidsRun, output_directory: Path) -> ReplayJob:
    job = create_single_job(run.path, True, None)
    return job._replace(poses_file=output_directory / f"{run.relative_stem}_poses.jsonl", bids_run=run)


def _create_tree_job(root: Path, job: ReplayJob) -> ReplayJob:
    """Return `job` with the output directory and the labels that its position under `root` gives it."""
    if job.path == root:
        return job
    relative_path = job.path.relative_to(root)
    # A directory directly under `root` is both the series and the participant.
    is_participant_directory = job.path.is_dir() and len(relative_path.parts) == 1
    labels = get_cohort_labels(relative_path / relative_path if is_participant_directory else relative_path)
    return job._replace(poses_file=relative_path.parent / job.poses_file, labels=labels)


def _create_dicom_jobs(root: Path, files: list[Path], pick: int | None) -> Iterator[ReplayJob]:
    """Yield a job for each DICOM series in `files`, named after its directory and, if necessary, its number."""
    from .dicom.tree import group_dicom_files  # pydicom is slow to import

    all_series = group_dicom_files(files, pick)
    directories = [Path(os.path.commonpath([file.parent for file in series.files])) for series in all_series]
    directory_counts = Counter(directories)
    number_counts = Counter(zip(directories, (series.number for series in all_series), strict=True))
    for series, directory in zip(all_series, directories, strict=True):
        path, name = directory, get_nifti_stem(directory)
        if directory_counts[directory] > 1:
            name = f"series-{series.number}"
            if number_counts[directory, series.number] > 1:
                name += f"-{sha256(repr(series.key).encode()).hexdigest()[:8]}"
            path = directory / name
        job = ReplayJob(path, Path(f"{name}.jsonl"), series.files, partial(series.open_series, path), {})
        job = _create_tree_job(root, job)
        yield job._replace(labels=job.labels | {"run": str(series.number)})
