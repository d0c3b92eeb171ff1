"""Terminal output for commands that read a stored series."""

from ..io.prefetch import prefetch_items
from ..io.series import Overrides, SeriesSource
from ..io.series_reader import SeriesReader
from .console import print_error, show_progress


def create_progress_reader(source: SeriesSource, overrides: Overrides, label: str | None) -> SeriesReader:
    """Return a reader that reads `source` ahead in a thread, applies `overrides` and prints errors.

    It shows a progress bar named `label`, unless that is None.
    """
    items = prefetch_items(source)
    return SeriesReader(show_progress(items, label, source.count) if label else items, overrides, print_error)
