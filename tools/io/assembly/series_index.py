"""An index of the series in a scanner export (a DICOM directory or an MRD file), and lazy reading of one series."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ....proto import Refused, Volume
from ..errors import UnreadableVolumeError
from .scanner_image import MAGNITUDE, ScannerImage, sort_by_acquisition
from .volume_assembler import ANATOMICAL, SkipCounter, VolumeAssembler


class IndexEntry(NamedTuple):
    """The metadata of one image, and a function that loads its pixels."""

    image: ScannerImage
    """The image with placeholder pixels."""
    load_images: Callable[[], list[ScannerImage]]
    """Reads the image with its pixels, together with any other images in the same DICOM file."""


type IndexItem = IndexEntry | Refused | str
"""What indexing yields: an entry, a recoverable error, or the reason for which some input was skipped."""


class SeriesIndex:
    """The magnitude series of an export, grouped by their headers."""

    def __init__(self, path: Path, items: Iterable[IndexItem]) -> None:
        """Group `items` by series. `path` names the export in error messages."""
        self.path = path
        self.errors: list[Refused] = []
        self.skip_counter = SkipCounter()
        entries_by_series = defaultdict(list)
        for item in items:
            if isinstance(item, Refused):
                self.errors.append(item)
            elif isinstance(item, str):
                self.skip_counter.count_skip(item)
            elif item.image.kind != MAGNITUDE:
                self.skip_counter.count_skip(item.image.kind)
            else:
                entries_by_series[item.image.series_key].append(item)
        self.series: list[list[IndexEntry]] = sorted(entries_by_series.values(), key=_get_series_number)

    def select_series(self, pick: int | None) -> ExportedSeries:
        """Return the series with the number `pick`, or the only series if `pick` is None.

        Anatomical series are candidates only if there is no other. Raise `Refused` unless there is one candidate.
        """
        if not self.series:
            skipped = [f"skipped {reason}" for reason in self.skip_counter.counts]
            unique_causes = dict.fromkeys([*map(str, self.errors), *skipped])
            raise Refused("; ".join([f"{self.path} contains no volume that can be tracked", *unique_causes]))
        matching_series = [entries for entries in self.series if pick in (None, _get_series_number(entries))]
        candidates = [entries for entries in matching_series if not entries[0].image.is_anatomical] or matching_series
        if len(candidates) != 1:
            choices = ", ".join(map(_describe_series, self.series))
            raise Refused(f"{self.path} contains series {choices}; select one with --pick, or pass its own directory")
        for entries in matching_series:
            if entries is not candidates[0]:
                self.skip_counter.counts[ANATOMICAL] += len(entries)
        return ExportedSeries(candidates[0], self.errors, self.skip_counter)


class ExportedSeries:
    """One series of an export. Iteration loads its images one file at a time, and yields volumes and errors."""

    def __init__(self, entries: list[IndexEntry], errors: list[Refused], skip_counter: SkipCounter) -> None:
        """Read `entries`. The indexing `errors` are yielded first, and `skip_counter` is logged at the end."""
        self._entries = sort_by_acquisition(entries, lambda entry: entry.image)
        self._errors = errors
        self._skip_counter = skip_counter
        counters = {entry.image.volume.index for entry in entries}
        # A constant repetition counter does not reveal the number of volumes.
        self.count: int | None = len(counters) if len(counters) > 1 else None

    def __iter__(self) -> Iterator[Volume | Refused]:
        yield from self._errors
        assembler = VolumeAssembler(self._skip_counter, description_filter="")  # the series is already selected
        series_key = self._entries[0].image.series_key
        # The entries of a multi-frame file have the same loader, so each file is read once.
        counter_by_loader = {entry.load_images: entry.image.volume.index for entry in self._entries}
        for load_images, counter in counter_by_loader.items():
            try:
                for image in load_images():
                    if image.series_key == series_key and image.kind == MAGNITUDE:
                        yield from assembler.add_image(image)
            except Refused as error:
                yield UnreadableVolumeError(f"volume {counter}: {error}", [counter])
        yield from assembler.flush_volumes()
        self._skip_counter.log_summary()


def _get_series_number(entries: list[IndexEntry]) -> int:
    return entries[0].image.series_number


def _describe_series(entries: list[IndexEntry]) -> str:
    image_count = len({entry.load_images for entry in entries})
    return f"{_get_series_number(entries)} ({image_count} images)"
