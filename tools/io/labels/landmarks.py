"""Reading and writing of `landmarks.csv`, the table of keypoint labels for a directory of NIfTI scans."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from ....proto import KEYPOINTS, FileFormatError, Refused, Volume
from ....proto.limits import check_gestational_age, check_volume
from ....proto.transforms import transform_points
from ....tracker.manifest import compute_fingerprint
from ...skeletons.proportions import estimate_gestational_weeks
from ..nifti.file import NiftiFile
from ..tables import Row, read_table, write_table
from .markups import read_corrections


@dataclass(frozen=True, eq=False)
class LabelledScan:
    """One volume with labels for some or all of its keypoints."""

    volume: Volume
    """`volume.series` is the file name, and `volume.index` is the index of the volume in that file."""
    exam: str
    weeks: float | None
    """The gestational age, if it is known."""
    keypoints_mm: np.ndarray
    """The (16, 3) LPS positions; NaN where there is no label."""
    doubtful: np.ndarray
    """A (16,) mask of the labels that the table's `doubtful` column flags as unreliable."""
    model_labelled: np.ndarray
    """A (16,) mask of the labels that a model predicted. These are used for training, but never for evaluation."""
    markups: Path | None = None
    """The 3D Slicer point list in which the labels can be corrected."""

    @property
    def estimated_weeks(self) -> float:
        """The gestational age if it is known, and otherwise an estimate from the distance between the eyes."""
        return self.weeks or estimate_gestational_weeks(self.keypoints_mm[None])

    @property
    def fingerprint(self) -> str:
        """A hash of the voxels, which identifies training data regardless of its file name."""
        return compute_fingerprint(self.volume.data)


def read_landmarks(directory: Path, table_path: Path | None = None) -> list[LabelledScan]:
    """Return a scan for each row of `table_path` (default: `landmarks.csv` in `directory`), even an unlabelled row.

    Image paths in the table are relative to `directory`, and markups paths are relative to the table.
    """
    table_path = table_path or directory / "landmarks.csv"
    rows = read_table(table_path)
    indices_by_file = defaultdict(set)
    for row in rows:
        indices_by_file[row["file"]].add(_parse_volume_index(row))
    volumes = {name: _read_volumes_by_index(directory, name, indices) for name, indices in indices_by_file.items()}
    scans = []
    for row in rows:
        scan = _parse_scan(row, volumes[row["file"]][_parse_volume_index(row)])
        if row.cells.get("markups"):
            _apply_corrections(scan, table_path.parent / row["markups"])
        scans.append(scan)
    return scans


def write_landmarks(scans: Sequence[LabelledScan], table_path: Path) -> None:
    """Write the labels of `scans` to `table_path` in voxel coordinates, in the format that `read_landmarks` reads."""
    columns: dict[str, Iterable] = {
        "file": [scan.volume.series for scan in scans],
        "exam": [scan.exam for scan in scans],
        "ga_weeks": [scan.weeks for scan in scans],
    }
    voxels = np.array(
        [transform_points(np.linalg.inv(scan.volume.lps_from_voxel), scan.keypoints_mm) for scan in scans]
    )
    for keypoint_index, name in enumerate(KEYPOINTS):
        for axis_index, axis in enumerate("ijk"):
            columns[f"{name}_{axis}"] = voxels[:, keypoint_index, axis_index]
    columns["doubtful"] = [" ".join(compress(KEYPOINTS, scan.doubtful)) for scan in scans]
    columns["model_labelled"] = [" ".join(compress(KEYPOINTS, scan.model_labelled)) for scan in scans]
    columns["frame"] = [scan.volume.index for scan in scans]
    columns["markups"] = [scan.markups and scan.markups.relative_to(table_path.parent).as_posix() for scan in scans]
    write_table(table_path, columns, decimals=2)


def read_single_volume(directory: Path, name: str) -> Volume:
    """Read the NIfTI file `name` in `directory`, which must contain exactly one volume."""
    return _read_volumes_by_index(directory, name, {None})[None]


def read_volumes(directory: Path, name: str, indices: Collection[int]) -> list[Volume]:
    """Read and validate the volumes at `indices` of the NIfTI file `name` in `directory`, in ascending order."""
    file = NiftiFile(directory / name)
    sorted_indices = sorted(indices)
    if sorted_indices[0] < 0 or sorted_indices[-1] >= file.volume_count:
        raise Refused(f"{file.path} has volumes 0 to {file.volume_count - 1}, but {sorted_indices} were requested")
    volumes = [
        Volume(name, index, data, file.lps_from_voxel)
        for index, data in zip(sorted_indices, file.read_voxels(sorted_indices), strict=True)
    ]
    for volume in volumes:
        check_volume(volume)
    return volumes


def _read_volumes_by_index(directory: Path, name: str, indices: set[int | None]) -> dict[int | None, Volume]:
    """Map each of `indices` to its volume in the file `name`. The index None means the only volume of a 3D file."""
    if None in indices and (volume_count := NiftiFile(directory / name).volume_count) > 1:
        raise Refused(
            f"{directory / name} has {volume_count} volumes, but a label applies to one; "
            "give its index in a column named frame"
        )
    volumes = {volume.index: volume for volume in read_volumes(directory, name, {index or 0 for index in indices})}
    return {index: volumes[index or 0] for index in indices}


def _parse_volume_index(row: Row) -> int | None:
    index = row.get_optional_number("frame")
    return None if index is None else int(index)


def _parse_scan(row: Row, volume: Volume) -> LabelledScan:
    voxels = np.full((len(KEYPOINTS), 3), np.nan)
    for keypoint_index, name in enumerate(KEYPOINTS):
        if any(row.cells.get(f"{name}_{axis}") for axis in "ijk"):
            voxels[keypoint_index] = [row.get_number(f"{name}_{axis}") for axis in "ijk"]
    keypoints_mm = transform_points(volume.lps_from_voxel, voxels)
    doubtful = _parse_keypoint_mask(row, "doubtful")
    model_labelled = _parse_keypoint_mask(row, "model_labelled")
    weeks = row.get_optional_number("ga_weeks")
    check_gestational_age(weeks)
    return LabelledScan(volume, row["exam"], weeks, keypoints_mm, doubtful, model_labelled)


def _parse_keypoint_mask(row: Row, column: str) -> np.ndarray:
    """Convert the space-separated keypoint names in `column` to a (16,) boolean mask."""
    names = row.cells.get(column, "").split()
    if unknown_names := set(names) - set(KEYPOINTS):
        raise FileFormatError(
            f"{row.location}: {column} contains {', '.join(sorted(unknown_names))}; "
            f"the keypoint names are {', '.join(KEYPOINTS)}"
        )
    return np.isin(KEYPOINTS, names)


def _apply_corrections(scan: LabelledScan, markups_path: Path) -> None:
    """Overwrite the labels of `scan` with the points that were edited in `markups_path`, and clear their flags."""
    for keypoint_index, position_mm in read_corrections(markups_path).items():
        scan.keypoints_mm[keypoint_index] = position_mm
        scan.doubtful[keypoint_index] = scan.model_labelled[keypoint_index] = False
