"""The HTML report: the scenes, charts and tables of one or more series in a single file."""

from typing import IO, Any

from ...proto import Pose, Refused
from ...proto.series import is_same_series
from ...tracker.body.model import BodyModel
from ..analysis.movement.kinematics import Kinematics, compute_part_displacements_mm
from ..analysis.movement.repair import repair_keypoints_mm
from ..body_model.fitting.observations import Observation
from ..skeletons.pose_table import PoseRow, PoseTable
from .charts import build_chart_data
from .events import HEAD_STILL, MOVEMENT, find_events
from .header import Header, build_pose_header
from .page import render_data_block, render_page_end, render_page_start
from .report_inputs import ReportEntry, ReportInput
from .report_tables import (
    build_daemon_table,
    build_events_table,
    build_measurements_table,
    build_movement_table,
    build_stacks_table,
    build_unavailable_table,
    build_volumes_table,
)
from .scenes import SceneBuilder

MAX_POSE_COUNT = 5000
_MAX_FULL_RESOLUTION_SCENES = 1000  # later scenes are downsampled, or the file would be too large for a browser
# The maximum number of volumes per series that the measurements use, with and without body masks.
_MAX_SAMPLES_WITH_MASKS = 12
_MAX_SAMPLES_WITHOUT_MASKS = 100
_NO_POSE_REASONS = {
    "skipped": "the daemon skipped this volume because it was busy",
    "refused": "the daemon refused this volume",
    "unreadable": "this volume could not be read",
    "missing": "the input has no volume with this index",
}


def check_pose_count(pose_count: int | None) -> None:
    """Raise `Refused` if `pose_count` is known and exceeds `MAX_POSE_COUNT`."""
    if pose_count is not None and pose_count > MAX_POSE_COUNT:
        raise Refused(
            f"the input has at least {pose_count} poses, but a report holds at most {MAX_POSE_COUNT}; split the input"
        )


def write_report(
    file: IO[str], report_input: ReportInput, body: BodyModel, tr_s: float | None, weeks: float | None
) -> None:
    """Write the report of `report_input`, whose poses were fitted with `body`, to `file`.

    `tr_s` and `weeks` override the input's TR and gestational age. Raise `Refused` if it has no pose or too many.
    """
    check_pose_count(report_input.pose_count)
    writer = _ReportWriter(file, body)
    for entry in report_input.entries:
        writer.add_entry(entry)
    writer.finalize_report(report_input, tr_s, weeks)


class _EntrySampler:
    """Keeps a bounded, evenly spaced sample of a stream of entries whose length is unknown."""

    def __init__(self) -> None:
        self.entries: list[ReportEntry] = []
        self._input_count = 0
        self._stride = 1

    def add_entry(self, entry: ReportEntry) -> None:
        """Keep `entry` if it falls on the current stride, and double the stride when the sample is too large."""
        if self._input_count % self._stride == 0:
            self.entries.append(entry)
        self._input_count += 1
        max_count = _MAX_SAMPLES_WITH_MASKS if entry.compute_mask_logits else _MAX_SAMPLES_WITHOUT_MASKS
        if len(self.entries) > max_count:
            del self.entries[1::2]
            self._stride *= 2


class _ReportWriter:
    """Writes a report incrementally. Each scene is written at once, so memory use does not grow with the images."""

    def __init__(self, file: IO[str], body: BodyModel) -> None:
        """Start a report in `file`, for poses that were fitted with `body`."""
        self._file = file
        self._body = body
        self._scene_builder = SceneBuilder(body)
        self._block_ids: dict[Pose, str] = {}  # the id of each pose's scene in the page, in input order
        self._sampler = _EntrySampler()
        self._observations: dict[Pose, Observation] = {}  # of the sampled poses of the finished series
        file.write(render_page_start("report"))

    def add_entry(self, entry: ReportEntry) -> None:
        """Write the scene of `entry`. Raise `Refused` if the report already has `MAX_POSE_COUNT` poses."""
        pose_count = len(self._block_ids)
        check_pose_count(pose_count + 1)
        if self._block_ids and not is_same_series(entry.pose, next(reversed(self._block_ids))):
            self._observe_series()
        block_id = f"scene-{pose_count}"
        self._block_ids[entry.pose] = block_id
        is_downsampled = pose_count >= _MAX_FULL_RESOLUTION_SCENES
        scene = self._scene_builder.build_scene(entry.fitted_pose or entry.pose, entry.volume, is_downsampled)
        self._file.write(render_data_block(block_id, scene | {"header": build_pose_header(entry.pose)}))
        if entry.pose.status != "lost" and not entry.pose.phantom:
            self._sampler.add_entry(entry)

    def finalize_report(self, report_input: ReportInput, tr_s: float | None, weeks: float | None) -> None:
        """Write the charts, the tables and the end of the page. The parameters are those of `write_report`."""
        if not self._block_ids:
            raise Refused("no volume could be read")
        self._observe_series()
        tables = report_input.build_tables(list(self._block_ids))
        all_series = [self._serialize_series(table.apply_overrides(tr_s, weeks)) for table in tables]
        if len(all_series) > 1:
            for number, series in enumerate(all_series, 1):
                series["title"] = f"{number}. {series['title']}"
        counts = report_input.daemon_counts
        report_data = {"series": all_series, "daemonTable": counts and build_daemon_table(counts)}
        self._file.write(render_page_end("report", self._scene_builder.shared_data | report_data))

    def _observe_series(self) -> None:
        """Extract the observations of the current series for its measurements, and release its sampled volumes."""
        self._observations |= {entry.pose: entry.build_observation() for entry in self._sampler.entries}
        self._sampler = _EntrySampler()

    def _serialize_series(self, table: PoseTable) -> dict[str, Any]:
        """Return the data of the series `table` for report.js."""
        kinematics = None
        try:
            kinematics = Kinematics(table)
        except Refused as error:  # the series has one volume or no timing, so only its displacements are known
            keypoints_mm = repair_keypoints_mm(table)
            movement_table = build_unavailable_table("Movement", error)
        else:
            keypoints_mm = kinematics.keypoints_mm
            movement_table = build_movement_table(table, kinematics)
        displacements_mm = compute_part_displacements_mm(keypoints_mm)
        events = find_events(table, displacements_mm["head"], kinematics)

        tables = [build_events_table(table, events) if events else None, build_volumes_table(table)]
        tables.append(build_stacks_table(table))
        if table.has_poses and not any(pose.phantom for pose in table.poses):
            observations = [self._observations[pose] for pose in table.poses if pose in self._observations]
            tables += [movement_table, build_measurements_table(observations, self._body, table.weeks)]
        return {
            "title": table.series or "Volumes without a pose",
            "scenes": [self._serialize_scene_reference(table, row) for row in table.rows],
            "defaultRow": max(range(len(table)), key=lambda row: _rank_row(table.rows[row])),
            "chartData": build_chart_data(table, displacements_mm),
            "highlights": [
                (event.rows.first, event.rows.last, "usable" if event.kind == HEAD_STILL else "unusable")
                for event in events
                if event.kind != MOVEMENT
            ],
            "tables": list(filter(None, tables)),
        }

    def _serialize_scene_reference(self, table: PoseTable, row: PoseRow) -> dict[str, Any]:
        """Return the id of the scene of `row`, or a placeholder scene if the row has no pose."""
        if row.pose:
            return {"blockId": self._block_ids[row.pose]}
        header = Header(row.status, "idle", _NO_POSE_REASONS[row.status])
        return {"series": table.series, "index": row.volume_index, "header": header}


def _rank_row(row: PoseRow) -> tuple[bool, bool]:
    """Rank `row` as the one that represents its series: a tracked pose is best, then any other pose."""
    return row.status == "tracking", row.pose is not None
