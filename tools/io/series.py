"""Opening of a stored series in any supported format, and user overrides of its metadata."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from ...proto import Control, Pose, Refused, SliceImage, Volume
from ...proto.limits import check_gestational_age, check_volume
from ...tracker.body.model import BodyModel
from ...tracker.service.recorder import SUFFIX as RECORDING_SUFFIX
from .assembly.series_index import SeriesIndex
from .bids_names import is_exported_image
from .errors import SkippedVolume, UnreadableVolumeError
from .file_grid import FileGrid
from .nifti.file import is_nifti_path
from .nifti.series import NiftiSeries
from .recorded_series import RecordedSeries
from .recording import RecordingFile

SeriesItem = Volume | SliceImage | Control | Pose | SkippedVolume | Refused
"""Only a recording yields the middle four. An error is yielded, not raised, so that reading can continue."""

_MRD_SUFFIXES = (".mrd", ".h5", ".hdf5", ".ismrmrd")


class SeriesSource(Protocol):
    """A stored series that is read lazily, one item at a time."""

    count: int | None
    """The number of volumes, or None if it is unknown before reading."""

    def __iter__(self) -> Iterator[SeriesItem]: ...


@dataclass(frozen=True)
class Overrides:
    """User-supplied values for the `Volume` fields of the same names. None keeps the source's value."""

    series: str | None = None
    tr_s: float | None = None
    gestational_weeks: float | None = None
    patient_position: str | None = None
    isocentre_lps_mm: tuple[float, float, float] | None = None


class SeriesRenamer:
    """A callable that maps the distinct series names of a source to `name`, `name-1`, `name-2` and so on.

    If `name` is None or empty, it returns each series name unchanged.
    """

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._series_numbers = dict[str, int]()

    def __call__(self, series: str) -> str:
        if not self._name:
            return series
        series_number = self._series_numbers.setdefault(series, len(self._series_numbers))
        return f"{self._name}-{series_number}" if series_number else self._name


class OverrideApplier:
    """Applies one set of overrides to successive volumes, and validates each result."""

    def __init__(self, overrides: Overrides) -> None:
        check_gestational_age(overrides.gestational_weeks)
        self._rename_series = SeriesRenamer(overrides.series)
        self._field_values = {name: value for name, value in vars(overrides).items() if value is not None}
        if overrides.tr_s is not None:  # the times must follow from the given TR
            self._field_values["acquired_s"] = None
        if overrides.isocentre_lps_mm:
            self._field_values["isocentre_lps_mm"] = np.array(overrides.isocentre_lps_mm)

    def apply_overrides(self, volume: Volume) -> Volume | Refused:
        """Return `volume` with the overrides applied, or return an error if the result fails `check_volume`."""
        updated_volume = replace(replace(volume, **self._field_values), series=self._rename_series(volume.series))
        try:
            check_volume(updated_volume)
        except Refused as error:
            return UnreadableVolumeError(f"volume {volume.index}: {error}", [volume.index])
        return updated_volume


def open_series(path: Path, one_series: bool | None = None, pick: int | None = None) -> SeriesSource:
    """Open the NIfTI, DICOM, MRD or recording file or directory at `path`.

    `one_series` specifies whether several NIfTI files form one series; None infers it from their grids. `pick`
    selects a series by number in a DICOM directory or an MRD file, and by position, counting from 1, in a
    recording or a directory of NIfTI files.
    """
    contents = probe_input(path, one_series, pick)
    return contents.select_series(pick) if isinstance(contents, SeriesIndex) else contents


def probe_input(path: Path, one_series: bool | None = None, pick: int | None = None) -> SeriesSource | SeriesIndex:
    """Detect the format at `path`, and return a source for NIfTI or a recording, or an index for DICOM or MRD.

    `one_series` and `pick` have the same meaning as in `open_series`, but `pick` does not apply to an index.
    """
    if not path.exists():
        raise Refused(f"{path} does not exist")
    files = sorted(file for file in path.iterdir() if not file.name.startswith(".")) if path.is_dir() else [path]
    nifti_files = [file for file in files if is_nifti_path(file) and (file == path or not is_exported_image(file))]
    if nifti_files:
        return NiftiSeries(path, nifti_files, one_series, pick)
    run_files = [file for file in files if is_run_file(file)]
    if len(run_files) > 1:
        names = ", ".join(file.name for file in run_files)
        raise Refused(f"{path} contains several runs; pass the path of one of {names}")
    if run_files and run_files[0].suffix == RECORDING_SUFFIX:
        return RecordingFile(run_files[0]) if pick is None else RecordedSeries(run_files[0], pick)
    # The MRD and DICOM libraries are slow to import, so they are imported on demand.
    if run_files:
        from .mrd.file import index_mrd_file

        return SeriesIndex(run_files[0], index_mrd_file(run_files[0]))
    from .dicom.directory import index_dicom_files

    return SeriesIndex(path, index_dicom_files(path))


def is_run_file(path: Path) -> bool:
    """Return True if `path` has the extension of a recording or an MRD file."""
    return path.suffix.lower() in (RECORDING_SUFFIX, *_MRD_SUFFIXES)


def get_file_grid(source: SeriesSource, volume: Volume) -> FileGrid:
    """Return the voxel grid in which `source` stores `volume`, which is one of its items."""
    return source.get_file_grid(volume) if isinstance(source, NiftiSeries) else FileGrid.from_volume(volume)


def get_recorded_body_model(source: SeriesSource) -> BodyModel | None:
    """Return the custom body model stored in `source`, or None if it is not a recording or used the default model."""
    return source.body if isinstance(source, RecordingFile) else None
