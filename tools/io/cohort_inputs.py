"""Selection of the pose files and scans that `movement` reads, so that each series is counted exactly once."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...proto import Refused
from .input_tree import ParticipantFilter, get_cohort_labels, walk_directories
from .labels.joint_coord import read_joint_coord
from .nifti.file import get_nifti_stem
from .poses import read_poses
from .provenance import InputIdentity, Provenance, compute_location_digest, get_error_log_path, read_provenance
from .replay_jobs import ReplayJob, create_single_job, find_jobs, is_result_or_metadata

log = logging.getLogger(__name__)

# In order of preference, if several of these files contain the same poses.
_POSE_SUFFIXES = ".jsonl", ".csv", ".mat"


class SavedPoses(NamedTuple):
    """A file of poses or keypoints."""

    path: Path
    cohort_columns: dict[str, str]
    """The participant, session, run and covariates, where they are known."""
    provenance: Provenance | None
    job: ReplayJob | None = None
    """The scan from which the poses were made, if it is among the inputs."""

    def check_complete(self) -> None:
        """Raise `Refused` if the run that wrote the file was interrupted, or could not read all of its input."""
        if (error_log_path := get_error_log_path(self.path.with_suffix(".jsonl"))).exists():
            raise Refused(f"some volumes of its scan were unreadable; see {error_log_path}")
        if self.provenance and self.provenance.outputs.get(self.path.name, "") is None:
            raise Refused("the `replay` that was replacing it was interrupted; run that command again")
        if self.provenance and not self.provenance.is_output_intact(self.path):
            log.warning("%s has changed since `replay` wrote it, and may be truncated", self.path)


class CohortInputs(NamedTuple):
    """What `movement` reads."""

    pose_files: list[SavedPoses]
    jobs: list[ReplayJob]
    """The scans that have no saved poses."""
    errors: list[str]
    """A message for each input that is interrupted or cannot be listed."""


def find_cohort_inputs(
    paths: list[Path], one_series: bool | None, pick: int | None, participants: ParticipantFilter
) -> CohortInputs:
    """Return the pose files and scans of `participants` in `paths`, which are files or directory trees.

    `one_series` and `pick` have the same meaning as in `open_series`.
    """
    pose_files: dict[Path, SavedPoses] = {}
    jobs: dict[tuple[Path, ...], ReplayJob] = {}
    errors: list[str] = []
    for path in paths:
        try:
            candidate_files = _list_files(path, participants)
            path_poses = list(_find_pose_files(path, candidate_files))
            path_jobs = find_jobs(path, one_series, pick, participants) if path.is_dir() else []
            if not (path_poses or path_jobs or (participants and path.is_dir())):
                if len(paths) > 1 and is_result_or_metadata(path):
                    log.warning("skipped %s: it contains neither poses nor a scan", path)
                else:  # the job also reports why a directory has no usable input
                    path_jobs = [create_single_job(path, one_series, pick)]
        except (Refused, OSError) as error:
            errors.append(f"{path}: {error}")
            continue
        pose_files |= {poses.path.resolve(): poses for poses in path_poses}
        jobs |= {(job.path.resolve(), job.files[0].resolve()): job for job in path_jobs}
        errors += [
            f"{file} is from an interrupted `replay`, and is not used; run that command again"
            for file in candidate_files
            if file.name.endswith(".jsonl.partial") and not file.with_suffix("").exists()
        ]
    selected_poses = [
        poses
        for resolved_path, poses in pose_files.items()
        if participants.is_selected(poses.cohort_columns.get("participant_id"))
        and not _is_duplicate_export(resolved_path, pose_files)
    ]
    selected_jobs = [job for job in jobs.values() if participants.is_selected(job.labels.get("participant_id"))]
    participants.check_all_found()
    return CohortInputs(*_match_poses_to_scans(selected_poses, selected_jobs), errors)


def _list_files(path: Path, participants: ParticipantFilter) -> list[Path]:
    return [file for _, files in walk_directories(path, participants) for file in files] if path.is_dir() else [path]


def _find_pose_files(root: Path, files: list[Path]) -> Iterator[SavedPoses]:
    """Yield the pose files among `files`, which are under `root`. A .csv file counts only if it is `root` itself."""
    poses_by_input: dict[InputIdentity, Path] = {}
    for file in files:
        if file.suffix.lower() not in _POSE_SUFFIXES or (file.suffix.lower() == ".csv" and file != root):
            continue
        provenance = read_provenance(file) if file.suffix == ".jsonl" else None
        if provenance and provenance.settings.get("pick") is None:
            first_file = poses_by_input.setdefault(provenance.input, file)
            if first_file != file:
                log.warning("skipped %s: it was made from the same scan as %s", file, first_file)
                continue
        labels = get_cohort_labels(file.relative_to(root) if file != root else Path(file.name))
        yield SavedPoses(file, labels | (provenance.cohort_columns if provenance else {}), provenance)


def _is_duplicate_export(path: Path, pose_files: dict[Path, SavedPoses]) -> bool:
    """Return True if another of `pose_files` contains the same series as `path` and is preferred."""
    stem = path.stem.rpartition("_series-")[0] or path.stem
    label_path = path.with_name(f"{stem}.mat")
    if path.suffix == ".jsonl":  # the output of `fit` is derived from the labels of the same name
        return label_path in pose_files and not pose_files[path].provenance and _is_label_file(label_path)
    preferred_suffixes = _POSE_SUFFIXES[: _POSE_SUFFIXES.index(path.suffix.lower())]
    has_preferred_file = any(path.with_name(stem + suffix) in pose_files for suffix in preferred_suffixes)
    return has_preferred_file and not (path.suffix == ".mat" and _is_label_file(path))


def _is_label_file(path: Path) -> bool:
    """Return True if `path` is a readable .mat file that fetaltrack did not export."""
    with suppress(Refused):
        return read_joint_coord(path).lps_from_voxel is None
    return False


def _match_poses_to_scans(
    pose_files: list[SavedPoses], jobs: list[ReplayJob]
) -> tuple[list[SavedPoses], list[ReplayJob]]:
    """Return the pose files that are up to date, each with its scan from `jobs`, and the scans without poses."""
    identities: dict[int, InputIdentity] = {}
    if any(poses.provenance for poses in pose_files):
        for job_index, job in enumerate(jobs):
            with suppress(OSError):  # the job reports an unreadable file
                identities[job_index] = InputIdentity.from_files(job.files)
    unmatched_jobs = dict(enumerate(jobs))
    current_poses = []
    for poses in pose_files:
        recorded = poses.provenance and poses.provenance.input
        matches = [
            index
            for index in unmatched_jobs.keys() & identities
            if recorded and recorded.is_same_scan(identities[index])
        ]
        if recorded and matches:
            matches = [min(matches, key=lambda index: (identities[index] != recorded, index))]
            if identities[matches[0]].content_sha256 != recorded.content_sha256:
                log.warning("skipped %s: %s has changed, and is tracked again", poses.path, jobs[matches[0]].path)
                continue
        elif unmatched_jobs:
            series_names = _read_series_names(poses.path)
            matches = [index for index, job in unmatched_jobs.items() if _has_matching_name(poses, series_names, job)]
        matched_jobs = [unmatched_jobs.pop(index) for index in matches]
        current_poses.append(poses._replace(job=matched_jobs[0]) if len(matched_jobs) == 1 else poses)
    return current_poses, list(unmatched_jobs.values())


def _read_series_names(path: Path) -> set[str]:
    """Return the series names in the .jsonl file `path`. An unreadable file has none, and is reported later."""
    with suppress(Refused, OSError):
        return {pose.series for pose in read_poses(path)} if path.suffix == ".jsonl" else set()
    return set()


def _has_matching_name(poses: SavedPoses, series_names: set[str], job: ReplayJob) -> bool:
    """Return True if `poses`, or one of its `series_names`, is named after the scan of `job` and lies near it.

    This identifies files without a provenance record, and files that contain all scans of one directory.
    """
    if job.bids_run:
        return poses.path.stem == f"{job.bids_run.relative_stem.name}_poses"
    scan_directory = job.path.resolve().parent
    if poses.provenance:
        is_near = poses.provenance.input.location_sha256 == compute_location_digest(scan_directory)
    else:
        is_near = poses.path.resolve().is_relative_to(scan_directory)
    return is_near and not {get_nifti_stem(job.path), job.path.stem}.isdisjoint({poses.path.stem, *series_names})
