"""Selection of the series to track from a mixed stream of scanner images, and assembly of its volumes."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ....proto import Refused, Volume
from .scanner_image import LATER_ECHO, MAGNITUDE, ScannerImage, SeriesKey
from .slice_stacker import SliceStacker

log = logging.getLogger(__name__)

# Above this number of series, the least recently active one is flushed and its state is discarded.
_MAX_OPEN_SERIES = 16
# An interleaved series replaces the selected one only if the ratio of selected to new voxel volume is at most this.
_MAX_VOXEL_VOLUME_RATIO = 0.99

# Skip reasons.
ANATOMICAL = "anatomical slices (in-plane voxel size under 1.5 mm)"
_NAME_MISMATCH = "series whose description does not match --named"
_INTERLEAVED_SERIES = "volumes of a second series that is interleaved with the selected one"


class SkipCounter:
    """Counts skipped input by reason."""

    def __init__(self) -> None:
        self.counts = Counter[str]()

    def count_skip(self, reason: str) -> None:
        """Increment the count for `reason`, and log the reason on its first occurrence."""
        if reason not in self.counts:
            log.info("skipping %s", reason)
        self.counts[reason] += 1

    def log_summary(self) -> None:
        """Log each reason with its count, and reset the counts."""
        for reason, count in self.counts.items():
            log.warning("skipped %d: %s", count, reason)
        self.counts.clear()


@dataclass
class _SeriesState:
    """The assembly state of one series. Sequence numbers count the images that the assembler has received."""

    lowest_echo: float
    last_volume_sequence_number: int
    last_image_sequence_number: int = 0
    voxel_volume_mm3: float = 0.0
    stacker: SliceStacker = field(default_factory=SliceStacker)


class VolumeAssembler:
    """Filters scanner images, and assembles the first-echo magnitude images of each series into volumes."""

    def __init__(self, skip_counter: SkipCounter, description_filter: str | None = None) -> None:
        """Accept only images whose description contains `description_filter`, and count others in `skip_counter`.

        If `description_filter` is None, accept every series that is not anatomical.
        """
        self._skip_counter = skip_counter
        self._description_filter = description_filter
        self._series_states: dict[SeriesKey, _SeriesState] = {}
        self._selected_series: _SeriesState | None = None
        self._sequence_number = 0

    def add_image(self, image: ScannerImage) -> Iterator[Volume | Refused]:
        """Add `image`, and yield the volumes that it completes and an error for each dropped volume."""
        self._sequence_number += 1
        if skip_reason := self._get_skip_reason(image):
            self._skip_counter.count_skip(skip_reason)
            return
        series = self._series_states.setdefault(image.series_key, _SeriesState(image.echo, self._sequence_number))
        if image.echo > series.lowest_echo:
            self._skip_counter.count_skip(LATER_ECHO)
            return
        if image.echo < series.lowest_echo:  # a later echo arrived first, so its slices are discarded
            self._skip_counter.count_skip(LATER_ECHO)
            series.lowest_echo, series.stacker = image.echo, SliceStacker()
        series.last_image_sequence_number = self._sequence_number
        yield from self._select_navigator_volumes(series, series.stacker.add_image(image))
        if len(self._series_states) > _MAX_OPEN_SERIES:
            oldest_key = min(self._series_states, key=lambda key: self._series_states[key].last_image_sequence_number)
            oldest_series = self._series_states.pop(oldest_key)
            yield from self._select_navigator_volumes(oldest_series, oldest_series.stacker.flush_volumes())

    def flush_volumes(self, only_unknown_slice_count: bool = False) -> Iterator[Volume | Refused]:
        """Close all pending volumes, and yield each one or its error. Call this at the end of the input.

        With `only_unknown_slice_count`, close only volumes whose slice count is unknown, as after an idle timeout.
        """
        for series in self._series_states.values():
            if series.stacker.has_volume_of_unknown_size or not only_unknown_slice_count:
                yield from self._select_navigator_volumes(series, series.stacker.flush_volumes())

    def _get_skip_reason(self, image: ScannerImage) -> str | None:
        if image.kind != MAGNITUDE:
            return image.kind
        if self._description_filter is None:
            return f"{ANATOMICAL}; --named selects a series of any voxel size" if image.is_anatomical else None
        return None if self._description_filter.lower() in image.description.lower() else _NAME_MISMATCH

    def _select_navigator_volumes(
        self, series: _SeriesState, items: Iterator[Volume | Refused]
    ) -> Iterator[Volume | Refused]:
        """Yield the `items` of `series`, except for volumes that an interleaved series supersedes.

        Of two interleaved series, the one with larger voxels is the navigator. If both were forwarded, each change
        of series would reset the daemon's tracking.
        """
        for item in items:
            if isinstance(item, Volume):
                series.voxel_volume_mm3 = float(item.voxel_mm.prod())
                is_superseded = self._is_superseded(series)
                series.last_volume_sequence_number = self._sequence_number
                if is_superseded:
                    self._skip_counter.count_skip(_INTERLEAVED_SERIES)
                    continue
                self._selected_series = series
            yield item

    def _is_superseded(self, series: _SeriesState) -> bool:
        """Return True if another series is selected, is interleaved with `series` and has voxels at least as large."""
        selected = self._selected_series
        if selected is None or selected is series:
            return False
        is_interleaved = selected.last_image_sequence_number > series.last_volume_sequence_number
        return is_interleaved and selected.voxel_volume_mm3 > _MAX_VOXEL_VOLUME_RATIO * series.voxel_volume_mm3
