"""The output of one run: its JSON Lines file of poses, and the exports in the same directory."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ....proto import Pose, Refused, SliceImage, Volume
from ....proto.series import is_same_series
from ....proto.wire import convert_to_dict
from ....tracker import TrackingResult
from ...io.file_grid import FileGrid
from ...io.output_files import PartialFile, open_atomic
from ...io.provenance import get_error_log_path
from ...skeletons.pose_table import PoseTable, build_pose_tables
from .brain_signal import BrainSignalSampler
from .formats import (
    ExportData,
    write_confounds,
    write_confounds_sidecar,
    write_csv,
    write_mat,
    write_motion,
    write_motion_sidecar,
    write_smpl,
)
from .frame_spool import FrameSpool
from .head_series import HeadSeriesExport, SpooledHeadSeries
from .masks import BodyMaskExport, BrainMaskExport
from .slices import TABLE_SUFFIX, SliceExport

TableWriter = Callable[[ExportData, Path], None]
ImageExport = BodyMaskExport | HeadSeriesExport
FinishedImageExport = BodyMaskExport | SpooledHeadSeries


class _TableExport(NamedTuple):
    """One tabular file."""

    formats: set[str]
    """The file is written if any of these formats is requested."""
    suffix: str
    write_file: TableWriter
    is_per_series: bool
    """Whether each series has its own file, because the format has no series column."""


_CONFOUNDS_FORMATS = {"bids", "fmri", "confounds"}
_TABLE_EXPORTS = (
    _TableExport({"csv"}, ".csv", write_csv, is_per_series=False),
    _TableExport({"smpl"}, "_smpl.npz", write_smpl, is_per_series=False),
    _TableExport({"mat"}, ".mat", write_mat, is_per_series=True),
    _TableExport({"bids"}, "_motion.tsv", write_motion, is_per_series=True),
    _TableExport({"bids"}, "_motion.json", write_motion_sidecar, is_per_series=True),
    _TableExport(_CONFOUNDS_FORMATS, "_desc-confounds_timeseries.tsv", write_confounds, is_per_series=True),
    _TableExport(_CONFOUNDS_FORMATS, "_desc-confounds_timeseries.json", write_confounds_sidecar, is_per_series=True),
)
# The values that `--export` accepts.
_EXPORT_FORMATS = "csv", "mat", "smpl", "slices", "bids", "fmri"
_IMAGE_EXPORT_TYPES: dict[str, type[ImageExport]] = {
    "masks": BodyMaskExport,
    "brain masks": BrainMaskExport,
    "fmri": HeadSeriesExport,
}


def parse_export_formats(text: str) -> set[str]:
    """Return the format names in `text`, the comma-separated value of `--export`. Raise `Refused` for unknown ones."""
    formats = {name.strip() for name in text.split(",")} - {""}
    if unknown_formats := formats - set(_EXPORT_FORMATS):
        raise Refused(
            f"--export has no format {', '.join(sorted(unknown_formats))}; choose from {', '.join(_EXPORT_FORMATS)}"
        )
    return formats


def get_export_path(poses_path: Path, suffix: str, series_number: int = 1) -> Path:
    """Return the path of the export with `suffix` for series `series_number` of the poses file `poses_path`."""
    # A suffix with BIDS entities replaces "_poses", because a BIDS name has only one suffix.
    stem = poses_path.stem.removesuffix("_poses") if "-" in suffix else poses_path.stem
    series_entity = f"_series-{series_number}" if series_number > 1 else ""
    return poses_path.with_name(stem + series_entity + suffix.rstrip("/"))


class ResultWriter:
    """Writes the poses and exports of one run. In a `with` block, add each pose and then call `finalize_outputs`.

    Poses are appended to NAME.partial as they arrive. An interrupted run therefore keeps its poses, and is not
    mistaken for a complete one. Every other file is replaced atomically.
    """

    def __init__(self, path: Path, formats: Collection[str]) -> None:
        """Plan the JSON Lines file `path` and the exports in `formats`, without creating any file.

        `formats` contains values of `--export`, and optionally "masks", "brain masks" and "confounds".
        """
        self.path = path
        self._table_exports = [export for export in _TABLE_EXPORTS if not export.formats.isdisjoint(formats)]
        self._image_export_types = [export_type for name, export_type in _IMAGE_EXPORT_TYPES.items() if name in formats]
        self._exports_slices = "slices" in formats
        if self.paths.count(path) > 1:
            raise Refused(f"--out {path} is also the path of an export; use a name that ends in .jsonl")
        self.needs_brain_masks = "fmri" in formats or "brain masks" in formats
        self.export_errors: list[Refused] = []
        """The image exports that `finalize_outputs` could not write."""
        self._needs_brain_signal = not _CONFOUNDS_FORMATS.isdisjoint(formats)
        self._status_counts = Counter[str]()
        self._poses: list[Pose] = []
        self._lps_from_voxel_by_pose: dict[Pose, np.ndarray] = {}
        self._brain_signal_by_pose: dict[Pose, np.ndarray | None] = {}
        self._signal_sampler = BrainSignalSampler()
        self._active_image_exports: list[ImageExport] = []
        self._finished_image_exports_by_series: list[list[FinishedImageExport]] = []

    @property
    def paths(self) -> list[Path]:
        """The files that a run with one series writes. Further series add files that are not listed."""
        suffixes = [export.suffix for export in self._table_exports]
        suffixes += [TABLE_SUFFIX] if self._exports_slices else []
        suffixes += [suffix for export_type in self._image_export_types for suffix in export_type.FILE_SUFFIXES]
        return [self.path, *(get_export_path(self.path, suffix) for suffix in suffixes if not suffix.endswith("/"))]

    def __enter__(self) -> Self:
        """Open the partial poses file and the frame spool."""
        self._open_files = ExitStack()
        self._poses_file = PartialFile(self.path, is_private=False)
        self._open_files.enter_context(self._poses_file.file)
        self._spool = self._open_files.enter_context(closing(FrameSpool(self.path.parent)))
        self._slice_export = SliceExport(self._spool) if self._exports_slices else None
        return self

    def __exit__(self, *_: object) -> None:
        """Close both files, and delete the partial poses file if it is empty."""
        self._open_files.close()
        if not self._status_counts:
            self._poses_file.discard()

    def add_pose(self, pose: Pose, lps_from_voxel: np.ndarray) -> None:
        """Write `pose`, and retain it for the tabular exports with `lps_from_voxel`, its volume's (4, 4) affine."""
        self._poses_file.file.write(json.dumps(convert_to_dict(pose), allow_nan=False) + "\n")
        self._poses_file.file.flush()
        self._status_counts[pose.status] += 1
        if self._slice_export:
            self._slice_export.add_pose(pose)
        if self._table_exports or self._image_export_types:
            self._poses.append(pose)
            self._lps_from_voxel_by_pose[pose] = lps_from_voxel

    def add_slice_image(self, image: SliceImage) -> None:
        """Retain the anatomical slice `image` for the `slices` export. Call this before the pose that scores it."""
        if self._slice_export:
            self._slice_export.add_image(image)

    def add_tracking_result(self, result: TrackingResult, volume: Volume, grid: FileGrid | None = None) -> None:
        """Add the pose of `result`, and pass `result` and its `volume` to the exports that use images.

        `grid` is the geometry of `volume` in its file, if that differs from its own.
        """
        grid = grid or FileGrid.from_volume(volume)
        if not (self._poses and is_same_series(result.pose, self._poses[-1])):
            self._finish_active_series()
            self._active_image_exports = [export_type(self._spool, grid) for export_type in self._image_export_types]
            self._signal_sampler = BrainSignalSampler()
        if result.compute_brain_mask_logits:  # Run the brain mask network at most once for all exports.
            result = replace(result, compute_brain_mask_logits=cache(result.compute_brain_mask_logits))
        for export in self._active_image_exports:
            export.add_volume(result, volume)
        if self._needs_brain_signal:
            self._brain_signal_by_pose[result.pose] = self._signal_sampler.sample_volume(result.pose, volume)
        self.add_pose(result.pose, grid.lps_from_voxel)

    def finalize_outputs(
        self,
        read_errors: Sequence[str] = (),
        unreadable_indices: Mapping[int, Sequence[int]] | None = None,
        skipped_indices: Mapping[int, Sequence[int]] | None = None,
        before_writing: Callable[[list[Path]], None] | None = None,
    ) -> str:
        """Write the exports, rename the poses file to `path`, and return a one-line summary.

        `read_errors` are written to NAME.errors. The two mappings are passed to `build_pose_tables`. `before_writing`
        receives the paths of all outputs before any is replaced. Raise `Refused` if no pose was added.
        """
        if not self._status_counts:
            raise Refused("no volume could be read")
        self._finish_active_series()
        writes = self._plan_writes(build_pose_tables(self._poses, unreadable_indices, skipped_indices))
        if before_writing:
            before_writing([self.path, *(path for paths, _ in writes for path in paths)])
        if read_errors:
            with open_atomic(get_error_log_path(self.path), "wb", is_private=False) as file:
                file.write("".join(f"{error}\n" for error in read_errors).encode(errors="replace"))
        for paths, write_files in writes:
            try:
                write_files(*paths)
            except Refused as error:
                self.export_errors.append(error)
        self._poses_file.commit()
        if not read_errors:
            get_error_log_path(self.path).unlink(missing_ok=True)
        counts_text = ", ".join(f"{count} {status}" for status, count in self._status_counts.most_common())
        return f"wrote {self._status_counts.total()} poses to {self.path}: {counts_text}"

    def _finish_active_series(self) -> None:
        """Release the working memory of the current series' image exports, keeping only what writes their files."""
        if self._active_image_exports:
            finished_exports = [export.finish_series() for export in self._active_image_exports]
            self._finished_image_exports_by_series.append(finished_exports)
            self._active_image_exports = []

    def _plan_writes(self, tables: list[PoseTable]) -> list[tuple[list[Path], Callable[..., None]]]:
        """Return the paths of each export of `tables`, with the function that takes these paths and writes them."""
        tracked_tables = [table for table in tables if table.has_poses]
        writes: list[tuple[list[Path], Callable[..., None]]] = []
        for export in self._table_exports:
            table_groups = [[table] for table in tracked_tables] if export.is_per_series else [tables]
            for series_number, table_group in enumerate(table_groups, 1):
                data = ExportData(table_group, self._lps_from_voxel_by_pose, self._brain_signal_by_pose)
                path = get_export_path(self.path, export.suffix, series_number)
                writes.append(([path], partial(export.write_file, data)))
        for series_number, image_exports in enumerate(self._finished_image_exports_by_series, 1):
            for export_type, image_export in zip(self._image_export_types, image_exports, strict=True):
                paths = [get_export_path(self.path, suffix, series_number) for suffix in export_type.FILE_SUFFIXES]
                writes.append((paths, partial(image_export.write_files, tracked_tables[series_number - 1])))
        if self._slice_export:
            writes += self._slice_export.plan_writes(partial(get_export_path, self.path))
        return writes
