"""Selection of one series from a recording that contains several."""

from collections.abc import Iterator
from pathlib import Path

from ...proto import Control, Refused, Volume
from .errors import SkippedVolume
from .recording import RecordedItem, RecordingFile

# The commands whose effect outlasts a series.
_PERSISTENT_COMMANDS = "plan", "phantom"


class RecordedSeries(RecordingFile):
    """One series of a recording, with the commands that applied to it."""

    def __init__(self, path: Path, number: int) -> None:
        """Open the recording `path` and select series `number`, counting from 1."""
        super().__init__(path)
        self._number = number

    def __iter__(self) -> Iterator[RecordedItem]:
        """Yield the items of the series. Raise `Refused` if the recording has no such series."""
        series_count = 0
        series_name = None  # None between a reset and the next volume
        for item in super().__iter__():
            if isinstance(item, Volume) and item.series != series_name:
                series_count, series_name = series_count + 1, item.series
            elif isinstance(item, Control) and item.command == "reset":
                series_name = None
            # An item that follows a reset, or a skipped volume with a new name, precedes the next series.
            is_ahead = series_name is None or (isinstance(item, SkippedVolume) and item.series != series_name)
            if series_count > self._number:
                return
            is_persistent = isinstance(item, Control) and item.command in _PERSISTENT_COMMANDS
            if is_persistent or series_count + is_ahead == self._number:
                yield item
        if not 1 <= self._number <= series_count:
            raise Refused(f"--pick is {self._number}, but {self._path} contains series 1 to {series_count}")
