"""Recognition of the anatomical slices that a sequence acquires between its navigators."""

from itertools import count

from ....proto import SliceImage, Volume
from ...io.assembly.scanner_image import MAGNITUDE, ScannerImage, SeriesKey
from ...io.vsend import UNPOSITIONED_SLICE

# The largest ratio of an anatomical slice's pixel size to the navigator's.
_MAX_PIXEL_SIZE_RATIO = 0.75
# Each navigator is followed by one slice. This many slices may be outstanding, because files can arrive out of order.
_MAX_OUTSTANDING_SLICES = 4


class SliceSelector:
    """Selects single slices that follow a navigator and have smaller pixels than it.

    It selects at most one slice for each navigator, so a series without navigators is not forwarded.
    """

    def __init__(self) -> None:
        self._navigator: Volume | None = None
        self._outstanding_count = 0
        self._image_indices = count()
        self._last_selection: tuple[SeriesKey, Volume] | None = None
        """The series of the last selected slice, and the navigator before it."""
        self._interleaved_series: SeriesKey | None = None
        """The last series in which a navigator arrived between two selected slices."""

    def record_navigator(self, navigator: Volume) -> None:
        """Record that `navigator` was sent to the daemon."""
        self._navigator = navigator
        self._outstanding_count = min(self._outstanding_count + 1, _MAX_OUTSTANDING_SLICES)

    def may_start_volume(self, image: ScannerImage) -> bool:
        """Return whether the selected `image` may instead belong to a new EPI series with smaller pixels."""
        return image.kind == MAGNITUDE and not image.is_anatomical and image.series_key != self._interleaved_series

    def select_slice(self, image: ScannerImage) -> SliceImage | None:
        """Return the `slice` message for `image`, or None if it is not an anatomical slice of a navigator."""
        volume, navigator = image.volume, self._navigator
        if not (navigator and self._outstanding_count):
            return None
        is_single_slice = volume.data.shape[2] == 1 and image.kind in (MAGNITUDE, UNPOSITIONED_SLICE)
        pixel_mm = volume.voxel_mm[:2]
        if not (is_single_slice and pixel_mm.min() <= _MAX_PIXEL_SIZE_RATIO * navigator.voxel_mm[:2].min()):
            return None
        self._outstanding_count -= 1
        if self._last_selection:
            last_series, last_navigator = self._last_selection
            if last_series == image.series_key and last_navigator is not navigator:
                self._interleaved_series = last_series
        self._last_selection = image.series_key, navigator
        lps_from_voxel = None if image.kind == UNPOSITIONED_SLICE else volume.lps_from_voxel
        index = next(self._image_indices)  # a scanner's counter can be the same for all slices of a stack
        return SliceImage(volume.series, index, volume.data[:, :, 0], pixel_mm, lps_from_voxel, navigator.index)
