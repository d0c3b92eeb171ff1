"""Iteration over a stored series that applies the user's overrides and continues after unreadable volumes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from ...proto import Control, Pose, Refused, SliceImage, Volume
from .errors import SkippedVolume, UnreadableVolumeError
from .series import OverrideApplier, Overrides, SeriesItem


class SeriesReader:
    """Yields the valid items of a series, and collects its errors."""

    def __init__(self, items: Iterable[SeriesItem], overrides: Overrides, report_error: Callable[[str], None]) -> None:
        """Read `items`, apply `overrides` to each volume, and call `report_error` with each error message."""
        self._items = items
        self._override_applier = OverrideApplier(overrides)
        self._report_error = report_error
        self.errors: list[str] = []
        self.unreadable_indices = defaultdict[int, list[int]](list)
        """The indices of unreadable volumes, keyed by the number of valid volumes that preceded them."""
        self.skipped_indices = defaultdict[int, list[int]](list)
        """The indices of the volumes that a recorded daemon skipped, with the same keys."""

    def __iter__(self) -> Iterator[Volume | SliceImage | Control | Pose]:
        volume_count = 0
        for raw_item in self._items:
            item = self._override_applier.apply_overrides(raw_item) if isinstance(raw_item, Volume) else raw_item
            if isinstance(item, Refused):
                self.errors.append(str(item))
                self.unreadable_indices[volume_count] += item.indices if isinstance(item, UnreadableVolumeError) else ()
                self._report_error(str(item))
            elif isinstance(item, SkippedVolume):
                self.skipped_indices[volume_count].append(item.index)
            else:
                volume_count += isinstance(item, Volume)
                yield item

    def raise_if_errors(self) -> None:
        """Raise `Refused` if any volume or file has been unusable so far."""
        if self.errors:
            raise Refused(f"{len(self.errors)} of the input's volumes or files could not be used; see the errors above")
