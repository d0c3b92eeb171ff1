"""Export of the slices that a recording acquired: a table, and images for slice-to-volume reconstruction."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ....proto import Pose, SliceImage
from ....proto.series import is_same_series
from ....proto.stack import SliceAcquisition
from ....proto.transforms import make_affine, normalize_vectors
from ...io.nifti.header import build_nifti_header
from ...io.output_files import open_atomic
from ...io.tables import write_table
from .frame_spool import FrameSpool, SpooledFrame

# The fields of `SliceAcquisition` that are table columns, in order. The transforms follow the first group.
_SCORE_FIELDS = "serial", "number", "index", "accepted", "quality", "miss_mm", "miss_deg"
_STACK_FIELDS = "stack_serial", "stack_name", "part", "reference_index", "thickness_mm", "cause", "image_quality"
_IMAGE_FILE_PATTERN = re.compile(r"(stack)?\d+\.nii\.gz|stack\d+_slice\d+\.tfm")

TABLE_SUFFIX = "_slices.csv"
DIRECTORY_SUFFIXES = "_nesvor", "_niftymic"


class _StoredImage(NamedTuple):
    """The location and the shape (W, H) of a slice's pixels in the spool."""

    frame: SpooledFrame
    shape: tuple[int, ...]


@dataclass(eq=False)
class _SliceRow:
    """One acquired slice, and the files to which it was written."""

    series: str
    acquisition: SliceAcquisition
    frame_key: Hashable
    """Equal for the slices whose `part_from_slice` has the same coordinate frame."""
    image: _StoredImage | None
    nesvor_file: str | None = None
    niftymic_file: str | None = None


class _PosedSlice(NamedTuple):
    """An accepted slice that has an image."""

    row: _SliceRow
    image: _StoredImage
    part_from_voxel: np.ndarray
    """The right-handed corrected affine (4, 4), whose third axis is as long as the slice is thick."""


class SliceExport:
    """Collects the slice images and the poses of a recording, in their recorded order, and writes the export."""

    def __init__(self, spool: FrameSpool) -> None:
        """Store the pixels in `spool` until they are written."""
        self._spool = spool
        self._images: dict[tuple[str | None, int | None], _StoredImage] = {}
        self._rows: dict[tuple[int, int], _SliceRow] = {}
        """Keyed by the number of the series and the slice's serial."""
        self._series_number = 0
        self._previous_pose: Pose | None = None

    def add_image(self, image: SliceImage) -> None:
        """Store `image` for the later pose that refers to it."""
        frame = self._spool.append_frame(np.atleast_3d(image.data).astype(np.float32))
        self._images[image.series, image.index] = _StoredImage(frame, image.data.shape)

    def add_pose(self, pose: Pose) -> None:
        """Add a row for each slice that `pose` scored. A slice that is scored again keeps its row."""
        if self._previous_pose and not is_same_series(pose, self._previous_pose):
            self._series_number += 1
        self._previous_pose = pose
        for acquisition in pose.stack.landed if pose.stack else ():
            image = self._images.get((acquisition.image_series, acquisition.image_index))
            frame_key = self._series_number, acquisition.reference_index, acquisition.part
            self._rows[self._series_number, acquisition.serial] = _SliceRow(pose.series, acquisition, frame_key, image)

    def plan_writes(self, get_path: Callable[[str], Path]) -> list[tuple[list[Path], Callable[..., None]]]:
        """Return the path of each output with the function that writes it. Call the functions in this order.

        `get_path` returns the path for a file name suffix. Each coordinate frame has its own pair of directories.
        """
        rows = [row for _, row in sorted(self._rows.items())]
        slices = [_pose_slice(row, row.image) for row in rows if row.image and row.acquisition.accepted]
        writes: list[tuple[list[Path], Callable[..., None]]] = []
        for number, group in enumerate(_group_slices(slices, lambda posed: posed.row.frame_key), 1):
            prefix = f"_frame{number}" if number > 1 else ""
            nesvor_directory, niftymic_directory = (get_path(prefix + suffix) for suffix in DIRECTORY_SUFFIXES)
            writes.append(([nesvor_directory], partial(self._write_nesvor_slices, group)))
            writes.append(([niftymic_directory], partial(self._write_niftymic_stacks, group)))
        return [*writes, ([get_path(TABLE_SUFFIX)], partial(_write_rows, rows))]

    def _write_nesvor_slices(self, slices: list[_PosedSlice], directory: Path) -> None:
        """Write each of `slices` to `directory` as N.nii.gz, with its corrected affine."""
        delete_slice_images(directory)
        directory.mkdir(exist_ok=True)
        for number, posed in enumerate(slices):
            path = directory / f"{number}.nii.gz"
            self._write_stack(path, [posed], posed.part_from_voxel)
            posed.row.nesvor_file = f"{directory.name}/{path.name}"

    def _write_niftymic_stacks(self, slices: list[_PosedSlice], directory: Path) -> None:
        """Write `slices` to `directory` as regular stacks, with the transform from each slice there to its pose."""
        delete_slice_images(directory)
        directory.mkdir(exist_ok=True)
        for number, stack in enumerate(_group_slices(slices, _get_stack_key)):
            normal = stack[0].part_from_voxel[:3, 2]
            positions = [normal @ posed.row.acquisition.part_from_slice[:3, 3] for posed in stack]
            stack[:] = [stack[index] for index in np.argsort(positions)]
            middle = len(stack) // 2
            part_from_stack_voxel = stack[middle].part_from_voxel @ _make_slice_offset(-middle)
            self._write_stack(directory / f"stack{number}.nii.gz", stack, part_from_stack_voxel)
            for position, posed in enumerate(stack):
                path = directory / f"stack{number}_slice{position}.tfm"
                uncorrected = part_from_stack_voxel @ _make_slice_offset(position)
                _write_itk_transform(path, posed.part_from_voxel @ np.linalg.inv(uncorrected))
                posed.row.niftymic_file = f"{directory.name}/{path.name}"

    def _write_stack(self, path: Path, slices: list[_PosedSlice], part_from_voxel: np.ndarray) -> None:
        """Write `slices`, which have one shape, to the NIfTI file `path` with the affine `part_from_voxel` (4, 4)."""
        header = build_nifti_header((*slices[0].image.shape, len(slices)), np.float32, part_from_voxel, None)
        self._spool.write_nifti(path, header, [posed.image.frame for posed in slices])


def delete_slice_images(directory: Path) -> None:
    """Delete the files that an earlier export wrote to `directory`, and the directory if that leaves it empty."""
    for path in directory.glob("*"):
        if _IMAGE_FILE_PATTERN.fullmatch(path.name):
            path.unlink()
    with suppress(OSError):
        directory.rmdir()


def _pose_slice(row: _SliceRow, image: _StoredImage) -> _PosedSlice:
    """Return `row` and its `image` with their corrected affine."""
    acquisition = row.acquisition
    assert acquisition.slice_from_voxel is not None and acquisition.thickness_mm is not None
    part_from_voxel = acquisition.part_from_slice @ acquisition.slice_from_voxel
    part_from_voxel[:3, 2] = acquisition.thickness_mm * normalize_vectors(np.cross(*part_from_voxel[:3, :2].T))
    return _PosedSlice(row, image, part_from_voxel)


def _group_slices(slices: Iterable[_PosedSlice], get_key: Callable[[_PosedSlice], Hashable]) -> list[list[_PosedSlice]]:
    """Return `slices` grouped by `get_key`, in the order of each group's first slice."""
    groups = defaultdict(list)
    for posed in slices:
        groups[get_key(posed)].append(posed)
    return list(groups.values())


def _get_stack_key(posed: _PosedSlice) -> Hashable:
    """Return a key that is equal for the slices of one stack that have the same matrix and pixel size."""
    voxel_mm = np.linalg.norm(posed.part_from_voxel[:3, :3], axis=0)
    return posed.row.acquisition.stack_serial, posed.image.shape, *voxel_mm.round(3)


def _make_slice_offset(slice_count: int) -> np.ndarray:
    """Return the (4, 4) translation by `slice_count` voxels along the slice axis."""
    return make_affine(np.eye(3), np.array([0, 0, slice_count]))


def _write_itk_transform(path: Path, transform: np.ndarray) -> None:
    """Write the rigid `transform` (4, 4) of LPS points to `path` as an ITK Euler transform, whose order is Z, X, Y."""
    z_rad, x_rad, y_rad = Rotation.from_matrix(transform[:3, :3]).as_euler("ZXY")
    parameters = " ".join(f"{value:.12g}" for value in (x_rad, y_rad, z_rad, *transform[:3, 3]))
    with open_atomic(path, is_private=False) as file:
        file.write("#Insight Transform File V1.0\n#Transform 0\nTransform: Euler3DTransform_double_3_3\n")
        file.write(f"Parameters: {parameters}\nFixedParameters: 0 0 0 0\n")


def _write_rows(rows: list[_SliceRow], path: Path) -> None:
    """Write `rows` to the CSV file `path`, with the first three rows of each transform as 12 columns."""
    columns: dict[str, list] = {"series": [row.series for row in rows]}
    columns |= {name: [getattr(row.acquisition, name) for row in rows] for name in _SCORE_FIELDS}
    for name in "part_from_slice", "lps_from_slice":
        for i, j in np.ndindex(3, 4):
            columns[f"{name}_{i}{j}"] = [getattr(row.acquisition, name)[i, j] for row in rows]
    columns |= {name: [getattr(row.acquisition, name) for row in rows] for name in _STACK_FIELDS}
    columns |= {name: [getattr(row, name) for row in rows] for name in ("nesvor_file", "niftymic_file")}
    write_table(path, columns)
