"""The image type that the DICOM, MRD and vSend readers produce, and the conversions that they share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ....proto import Refused, Volume
from ....proto.device import PATIENT_POSITIONS

# A shorter TR is assumed to be the shot interval of a 3D sequence, not the time per volume.
_MIN_VOLUME_TR_S = 0.1
# Images with a smaller in-plane voxel size are assumed to be anatomical slices: 1.5 mm less a rounding margin.
_MIN_NAVIGATOR_VOXEL_MM = 1.49

# The values of `ScannerImage.kind`. All but the first are also the skip reasons that the log shows.
MAGNITUDE = "magnitude images"
NON_MAGNITUDE = "phase or other non-magnitude images"
MOTION_CORRECTED = "motion-corrected copies"
LATER_ECHO = "later echoes"

type SlicePosition = tuple[float, ...]
type SeriesKey = tuple[object, ...]


class ScannerImage(NamedTuple):
    """One image as a scanner sends it: a single slice or a stack of slices, with the metadata for assembly."""

    volume: Volume
    """The voxels and geometry. `volume.index` is the source's repetition counter, which may be constant.
    `volume.acquired_s` is the scanner's time stamp, which `VolumeClock` validates."""
    slice_count: int | None = None
    """The number of slices in a complete volume, if the source declares it."""
    kind: str = MAGNITUDE
    echo: float = 0.0
    """The echo time or echo number. Only the lowest echo of a series is used."""
    series_number: int = 0
    """The number that `--pick` selects."""
    description: str = ""
    """The series description that `--named` is matched against."""
    instance_number: int = 0
    """The order among images with the same repetition counter."""
    run_id: str = ""
    """Distinguishes runs with the same series name, if the source can."""

    @property
    def series_key(self) -> SeriesKey:
        """A key that is equal for all images of one series.

        It includes the matrix size, because navigators and anatomical slices may have the same series name.
        """
        return self.volume.series, self.run_id, self.series_number, self.volume.data.shape[:2]

    @property
    def slice_position(self) -> SlicePosition:
        """The LPS position of the first voxel, rounded to 0.1 mm for use as a dictionary key."""
        return tuple([round(coordinate_mm, 1) for coordinate_mm in self.volume.lps_from_voxel[:3, 3].tolist()])

    @property
    def is_anatomical(self) -> bool:
        """Whether the in-plane resolution is too high for a navigator."""
        return bool(self.volume.voxel_mm[:2].min() < _MIN_NAVIGATOR_VOXEL_MM)


type ScannerItem = ScannerImage | Refused | str
"""What a reader yields: an image, a recoverable error, or the reason for which some input was skipped."""


def sort_by_acquisition[T](items: Iterable[T], get_image: Callable[[T], ScannerImage]) -> list[T]:
    """Sort `items` by the repetition counter, echo and instance number of `get_image(item)`.

    Some vendors keep the counter constant and store all time points of one slice consecutively. Such images are
    reordered so that the slices of each time point are consecutive.
    """
    groups: defaultdict[tuple[object, ...], list[T]] = defaultdict(list)
    for item in sorted(items, key=lambda item: get_image(item).instance_number):
        image = get_image(item)
        groups[image.volume.index, image.echo, image.kind, image.series_key].append(item)
    sorted_items = []
    for _, group in sorted(groups.items()):
        position_counts = Counter[SlicePosition]()
        items_with_occurrence = []
        for item in group:
            position = get_image(item).slice_position
            position_counts[position] += 1
            items_with_occurrence.append((position_counts[position], item))
        # The nth occurrence of a position belongs to the nth time point only if no slice is missing.
        if len(set(position_counts.values())) == 1:
            items_with_occurrence.sort(key=lambda pair: pair[0])
        sorted_items += [item for _, item in items_with_occurrence]
    return sorted_items


def convert_to_volume_tr_s(tr_ms: float | None) -> float | None:
    """Convert `tr_ms` to seconds, or return None if it is missing or too short to be the time per volume.

    The TR of a 3D sequence is its shot interval. Used as the deadline, it would mark every prescription as late.
    """
    return tr_ms / 1000 if tr_ms and tr_ms / 1000 >= _MIN_VOLUME_TR_S else None


def parse_patient_position(value: object) -> str | None:
    """Return the DICOM patient position code in `value`, ignoring case and whitespace, or None if it is unknown."""
    position = "".join(str(value).upper().split())
    return position if position in PATIENT_POSITIONS else None


def split_mosaic(mosaic: np.ndarray, tile_rows: int, tile_columns: int, slice_count: int) -> np.ndarray:
    """Split the 2D `mosaic` of `tile_rows` by `tile_columns` tiles into a (width, height, `slice_count`) array."""
    tiles = mosaic.reshape(tile_rows, len(mosaic) // tile_rows, tile_columns, -1).swapaxes(1, 2)
    return tiles.reshape(tile_rows * tile_columns, *tiles.shape[2:])[:slice_count].T
