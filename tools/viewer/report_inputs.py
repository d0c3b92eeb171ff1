"""The three kinds of input of a report, in one form: a recording, images to track, and a file of poses or keypoints."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ...proto import Error, Pose, Volume
from ...tracker import Tracker
from ...tracker.body.model import BodyModel
from ...tracker.image.image import Image
from ..analysis.exports.masks import convert_logits_to_probabilities
from ..analysis.replay import Replayer
from ..body_model.fitting.fit_series import fit_series
from ..body_model.fitting.observations import Observation
from ..body_model.fitting.surfaces import extract_mask_surface
from ..io.errors import SkippedVolume
from ..io.pose_tables import read_pose_tables
from ..io.recording import RecordingFile
from ..io.series import SeriesRenamer
from ..io.series_reader import SeriesReader
from ..skeletons.pose_table import PoseRow, PoseTable, build_pose_tables
from .lateness import apply_deadline, is_late

POSE_FILE_SUFFIXES = ".jsonl", ".csv", ".mat"


class ReportEntry(NamedTuple):
    """One pose of a report, with its image if that is available."""

    pose: Pose
    volume: Volume | None = None
    compute_mask_logits: Callable[[], Image] | None = None
    """Returns the logits of the body mask. It is called only for the volumes that the measurements use."""
    fitted_pose: Pose | None = None
    """If `pose` has keypoints only, the body model's fit to them. It is displayed, but nothing is computed from it."""

    def build_observation(self) -> Observation:
        """Return the keypoints of `pose`, with the surface of the body mask if there is one."""
        surface = None
        if self.compute_mask_logits:
            mask = convert_logits_to_probabilities(self.compute_mask_logits())
            surface = extract_mask_surface(mask.data, mask.lps_from_voxel)
        return Observation.from_pose(self.pose, surface)


class DaemonCounts(NamedTuple):
    """The numbers of volumes in a whole recording, which equal those in the daemon's last status message."""

    tracked: int
    skipped: int
    refused: int | None
    """It is None for a recording of release 0.2.0 or earlier, which has no record of refusals."""
    late: int
    """The number of tracked volumes whose prescription the daemon published as late."""


@dataclass(frozen=True)
class ReportInput:
    """The poses of a report, which may be computed while they are read."""

    entries: Iterable[ReportEntry]
    pose_count: int | None
    """The number of `entries`, if it is known in advance."""
    build_tables: Callable[[list[Pose]], list[PoseTable]]
    """Groups the poses of all `entries` by series."""
    daemon_counts: DaemonCounts | None = None


def read_pose_file(path: Path, body: BodyModel, series_name: str | None, deadline_s: float | None) -> ReportInput:
    """Read the .jsonl, .csv or .mat file `path`, and fit `body` for display to the series that have keypoints only.

    `series_name` renames the series, and `deadline_s` replaces the deadline of each pose.
    """
    rename_series = SeriesRenamer(series_name)
    tables = []
    for table in read_pose_tables(path):
        name = rename_series(table.series)
        rows = [
            row._replace(pose=row.pose and apply_deadline(replace(row.pose, series=name), deadline_s))
            for row in table.rows
        ]
        tables.append(replace(table, series=name, rows=rows))

    def generate_entries() -> Iterator[ReportEntry]:
        for table in tables:
            poses = [row.pose for row in table.rows if row.pose]
            if any(pose.smpl or pose.phantom for pose in poses):
                yield from map(ReportEntry, poses)
            else:
                fitted_poses = fit_series(body, map(Observation.from_pose, poses), table.series, table.weeks)
                yield from (ReportEntry(pose, fitted_pose=fit) for pose, fit in zip(poses, fitted_poses, strict=True))

    pose_count = sum(row.pose is not None for table in tables for row in table.rows)
    return ReportInput(generate_entries(), pose_count, lambda _: tables)


def track_images(
    reader: SeriesReader, volume_count: int | None, replayer: Replayer, deadline_s: float | None
) -> ReportInput:
    """Track the `volume_count` volumes of `reader` with `replayer`, and apply `deadline_s` to the tracker's latency."""
    entries = (
        ReportEntry(apply_deadline(result.pose, deadline_s), volume, partial(getattr, result, "body_mask_logits"))
        for result, volume in replayer.track_series(reader)
    )
    return ReportInput(entries, volume_count, lambda poses: build_pose_tables(poses, reader.unreadable_indices))


def read_recording(
    recording: RecordingFile,
    reader: SeriesReader,
    load_tracker: Callable[[], Tracker],
    series_name: str | None,
    deadline_s: float | None,
) -> ReportInput:
    """Read the live poses of `recording`, with the volumes that `reader` yields from it.

    `load_tracker` provides the body masks, which are not recorded. `series_name` renames the series, and `deadline_s`
    replaces the daemon's deadline.
    """
    outcomes = _remove_failed_volumes(recording.read_outcomes())
    live_poses = [outcome for outcome in outcomes if isinstance(outcome, Pose)]
    records_refusals = any(pose.latency_ms is not None for pose in live_poses)
    counts = DaemonCounts(
        tracked=len(live_poses),
        skipped=sum(isinstance(outcome, SkippedVolume) for outcome in outcomes),
        refused=sum(isinstance(outcome, Error) for outcome in outcomes) if records_refusals else None,
        late=sum(map(is_late, live_poses)),
    )
    get_tracker = cache(load_tracker)
    rename_series = SeriesRenamer(series_name)

    def compute_mask_logits(volume: Volume) -> Image:
        get_tracker().reset()
        return get_tracker().track_volume(volume).body_mask_logits

    def generate_entries() -> Iterator[ReportEntry]:
        for pose, volume in _pair_poses_with_volumes(reader):
            pose = replace(pose, series=rename_series(pose.series), deadline_s=pose.deadline_s or recording.deadline_s)
            compute_logits = partial(compute_mask_logits, volume) if volume else None
            yield ReportEntry(apply_deadline(pose, deadline_s), volume, compute_logits)

    return ReportInput(generate_entries(), counts.tracked, partial(_build_recording_tables, outcomes), counts)


def _remove_failed_volumes(outcomes: Iterable[Pose | Error | SkippedVolume]) -> list[Pose | Error | SkippedVolume]:
    """Return `outcomes` without the skip that precedes a tracking failure. The daemon counts that volume as refused."""
    kept: list[Pose | Error | SkippedVolume] = []
    for outcome in outcomes:
        is_failure = isinstance(outcome, Error) and outcome.code == "tracking_failed"
        if is_failure and kept and kept[-1] == SkippedVolume(outcome.series or "", outcome.index or 0):
            kept.pop()
        kept.append(outcome)
    return kept


def _pair_poses_with_volumes(messages: Iterable[object]) -> Iterator[tuple[Pose, Volume | None]]:
    """Yield each pose in the recorded `messages` with its volume, or with None if that record is damaged.

    The pose takes the volume's TR and age. A pose without a recorded time gets the volume's index times its TR.
    """
    volume = None
    for message in messages:
        if isinstance(message, Volume):
            volume = message
        elif isinstance(message, Pose):
            if volume and volume.index == message.index:
                time_s = volume.tr_s and volume.tr_s * volume.index if message.time_s is None else message.time_s
                yield (
                    replace(message, tr_s=volume.tr_s, time_s=time_s, gestational_weeks=volume.gestational_weeks),
                    volume,
                )
            else:
                yield message, None
            volume = None


def _build_recording_tables(outcomes: Sequence[Pose | Error | SkippedVolume], poses: list[Pose]) -> list[PoseTable]:
    """Return the tables of the displayed `poses`, which correspond one to one to the poses among the `outcomes`."""
    skipped_indices: dict[int, list[int]] = {}
    refused_indices: dict[Pose, set[int | None]] = {}  # by the displayed pose that precedes them
    pose_count, live_series = 0, None
    for outcome in outcomes:
        if isinstance(outcome, Pose):
            pose_count, live_series = pose_count + 1, outcome.series
        elif isinstance(outcome, SkippedVolume):
            skipped_indices.setdefault(pose_count, []).append(outcome.index)
        elif pose_count and outcome.series == live_series:
            refused_indices.setdefault(poses[pose_count - 1], set()).add(outcome.index)

    # `Pose.skipped` only counts volumes, and carries over from the previous series. The recorded indices are exact.
    displayed_poses = {replace(pose, skipped=0) if skipped_indices else pose: pose for pose in poses}
    tables = []
    for table in build_pose_tables(displayed_poses, skipped_indices=skipped_indices):
        rows = [row._replace(pose=row.pose and displayed_poses[row.pose]) for row in table.rows]
        refused = {index for row in rows if row.pose for index in refused_indices.get(row.pose, ())}
        is_refused = [row.status == "missing" and row.volume_index in refused for row in rows]
        rows = [
            PoseRow(row.volume_index, "refused") if flag else row for row, flag in zip(rows, is_refused, strict=True)
        ]
        tables.append(replace(table, rows=rows))
    return tables
