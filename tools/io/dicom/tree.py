"""Grouping of the DICOM files of a directory tree by series, wherever each series' files lie."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ....proto import Refused
from ..assembly.scanner_image import MAGNITUDE, ScannerImage, SeriesKey, SlicePosition
from ..assembly.series_index import ExportedSeries, IndexEntry, IndexItem, SeriesIndex
from ..assembly.volume_assembler import SkipCounter
from .directory import index_dicom_files

log = logging.getLogger(__name__)


@dataclass(eq=False)
class DicomSeriesFiles:
    """The files of one series, and a summary of their headers."""

    key: SeriesKey | None = None
    """None for a directory in which no header is readable."""
    number: int = 0
    is_anatomical: bool = False
    files: list[Path] = field(default_factory=list)
    cached_items: list[IndexItem] | None = None
    """The parsed headers, which are retained only for the first series, to bound the memory use."""
    _image_count: int = 0
    _positions: set[SlicePosition] = field(default_factory=set)
    _counters: set[int] = field(default_factory=set)

    def __getstate__(self) -> dict[str, object]:
        """Omit the parsed headers when the object is sent to another process."""
        return vars(self) | {"cached_items": None}

    @property
    def is_time_series(self) -> bool:
        """Whether the series has several volumes at the resolution of EPI."""
        return not self.is_anatomical and (len(self._counters) > 1 or self._image_count > len(self._positions))

    def add_image(self, file: Path, image: ScannerImage) -> None:
        """Record that `file` contains `image`."""
        if file not in self.files[-1:]:
            self.files.append(file)
        self._image_count += 1
        self._positions.add(image.slice_position)
        self._counters.add(image.volume.index)

    def open_series(self, path: Path) -> ExportedSeries:
        """Open the series. `path` names it in error messages."""
        items = self.cached_items or (item for file in self.files for item in index_dicom_files(file))
        own_items = (item for item in items if not isinstance(item, IndexEntry) or item.image.series_key == self.key)
        return SeriesIndex(path, own_items).select_series(None)


def group_dicom_files(files: Iterable[Path], pick: int | None) -> Sequence[DicomSeriesFiles]:
    """Return the series in `files` that have the number `pick` or, if it is None, those that can show motion.

    Anatomical series and single volumes are returned only if there is no time series. A corrupt file is added to
    each series in its directory, so that it is reported when that series is read.
    """
    series_by_key: dict[SeriesKey, DicomSeriesFiles] = {}
    errors_by_directory = defaultdict[Path, dict[Path, Refused]](dict)
    skip_counter = SkipCounter()
    for file in files:
        for item in index_dicom_files(file):
            if isinstance(item, Refused):
                errors_by_directory[file.parent][file] = item
            elif isinstance(item, IndexEntry) and item.image.kind == MAGNITUDE:
                image = item.image
                if image.series_key not in series_by_key:
                    cache: list[IndexItem] | None = None if series_by_key else []
                    series = DicomSeriesFiles(image.series_key, image.series_number, image.is_anatomical, [], cache)
                    series_by_key[image.series_key] = series
                series = series_by_key[image.series_key]
                series.add_image(file, image)
                if series.cached_items is not None:
                    series.cached_items.append(item)
            elif isinstance(item, IndexEntry):
                skip_counter.count_skip(item.image.kind)
    skip_counter.log_summary()

    all_series = list(series_by_key.values())
    failed_directories = dict(errors_by_directory)
    for series in all_series:
        for directory in {file.parent for file in series.files} & errors_by_directory.keys():
            failed_directories.pop(directory, None)
            series.files += errors_by_directory[directory]
            if series.cached_items is not None:
                series.cached_items += errors_by_directory[directory].values()
    candidates = [series for series in all_series if pick in (None, series.number)]
    selected = (
        [series for series in candidates if series.is_time_series]
        or [series for series in candidates if not series.is_anatomical]
        or candidates
    )
    if len(selected) < len(candidates):
        message = "skipped %d DICOM series that are anatomical or have one volume; --pick selects one by its number"
        log.warning(message, len(candidates) - len(selected))
    unreadable_series = [DicomSeriesFiles(files=list(errors)) for errors in failed_directories.values() if pick is None]
    return selected + unreadable_series
