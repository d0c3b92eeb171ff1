"""Reading of one or more NIfTI files as a sequence of volumes whose slices lie along k."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....proto import Refused, Volume
from ..errors import UnreadableVolumeError
from ..file_grid import FileGrid
from .file import NiftiFile, get_natural_sort_key, get_nifti_stem

# The absolute tolerance for two affines to describe the same voxel grid.
_AFFINE_TOLERANCE_MM = 1e-3


def are_time_points(files: list[NiftiFile]) -> bool:
    """Return True if all `files` are 3D and have the same voxel grid, so that they form one series."""
    return all(
        file.volume_count == 1
        and file.shape == files[0].shape
        and np.allclose(file.lps_from_voxel, files[0].lps_from_voxel, atol=_AFFINE_TOLERANCE_MM)
        for file in files
    )


class NiftiSeries:
    """NIfTI files in natural sort order. Iteration yields their volumes, and an error for each unreadable file."""

    def __init__(self, path: Path, file_paths: list[Path], one_series: bool | None, pick: int | None = None) -> None:
        """Open `file_paths`.

        If `one_series` is True, they form one series that is named after `path`. If it is False, each file is a
        separate series. If it is None, `are_time_points` decides. `pick` selects one of several separate series,
        counting from 1.
        """
        self._files = [NiftiFile(file) for file in sorted(file_paths, key=get_natural_sort_key)]
        if one_series is None:
            one_series = are_time_points(self._files)
        if pick is not None and not one_series and len(self._files) > 1:
            if not 1 <= pick <= len(self._files):
                raise Refused(f"--pick is {pick}, but {path} contains series 1 to {len(self._files)}")
            self._files = [self._files[pick - 1]]
        self._common_series_name = get_nifti_stem(path) if one_series else None
        self.count: int | None = sum(file.volume_count for file in self._files)
        # All volumes of a file share one affine object, which identifies the file after overrides are applied.
        self._affines = [file.lps_from_voxel[:, [*_get_axis_order(file), 3]] for file in self._files]
        self._file_by_affine_id = dict(zip(map(id, self._affines), self._files, strict=True))

    def get_file_grid(self, volume: Volume) -> FileGrid:
        """Return the voxel grid of the file from which `volume`, an item of this series, was read."""
        file = self._file_by_affine_id[id(volume.lps_from_voxel)]
        return FileGrid(file.shape, file.lps_from_voxel, file.itk_from_lps)

    def __iter__(self) -> Iterator[Volume | Refused]:
        first_index = 0
        for file, lps_from_voxel in zip(self._files, self._affines, strict=True):
            series_name = self._common_series_name or get_nifti_stem(file.path)
            timing = file.timing
            index = first_index
            try:
                for volume_number, data in enumerate(file.read_voxels()):
                    yield Volume(
                        series_name,
                        index,
                        data.transpose(_get_axis_order(file)),
                        lps_from_voxel,
                        timing.tr_s,
                        None if timing.volume_times_s is None else float(timing.volume_times_s[volume_number]),
                        patient_position=file.patient_position,
                        slice_times_s=timing.slice_times_s,
                    )
                    index += 1
            except Refused as error:
                yield UnreadableVolumeError(str(error), range(index, first_index + file.volume_count))
            if self._common_series_name:
                first_index += file.volume_count


def _get_axis_order(file: NiftiFile) -> list[int]:
    """Return the permutation of the axes of `file` that ends in its slice axis. It is cyclic, to keep handedness."""
    return [(file.timing.slice_axis + offset) % 3 for offset in (1, 2, 3)]
