"""Stacking of the images of one series into complete volumes, in order and without duplicates."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ....proto import Refused, Volume
from ....proto.limits import MAX_VOXELS
from ....proto.transforms import normalize_vectors
from ..errors import UnreadableVolumeError
from .scanner_image import ScannerImage, SlicePosition
from .volume_clock import VolumeClock

# Above this number of incomplete volumes, the oldest one is dropped.
_MAX_PENDING_VOLUMES = 4
# The largest deviation of any step between adjacent slices from the mean step.
_SLICE_SPACING_TOLERANCE_MM = 0.1
# The largest difference between the in-plane voxel axes of the slices of one volume.
_IN_PLANE_AXIS_TOLERANCE_MM = 0.01

type _Slabs = dict[SlicePosition, Volume]
"""The images received for one volume, by position. A slab is a single slice or a stack of slices."""


class SliceStacker:
    """Groups images by their repetition counter, and emits each volume as soon as it is known to be complete.

    A repeated slice position with the same counter starts a new volume, because some sources never increment the
    counter. The emitted index is the counter plus the number of such repeats.
    """

    def __init__(self) -> None:
        self._pending_volumes: dict[int, _Slabs] = {}  # by repetition counter
        self._declared_slice_count: int | None = None  # from the header of the latest image
        self._observed_slice_count = 0  # of the previous volume, or 0 if unknown
        self._reset_run()

    @property
    def has_volume_of_unknown_size(self) -> bool:
        """Whether a volume is pending that only a timeout or the start of the next volume can complete."""
        return bool(self._pending_volumes) and not (self._declared_slice_count or self._observed_slice_count)

    def add_image(self, image: ScannerImage) -> Iterator[Volume | Refused]:
        """Add `image`, and yield the volumes that it completes and an error for each dropped image or volume."""
        slab, counter, position = image.volume, image.volume.index, image.slice_position
        self._declared_slice_count = image.slice_count

        if self._last_counter is not None and counter < self._last_counter:
            if counter != self._first_counter:
                yield Refused(f"volume {counter} was dropped: it arrived after volume {self._last_counter}")
                return
            # A counter that returns to its first value starts a new run with the same series name.
            yield from self.flush_volumes()
            self._reset_run()

        earlier_slabs = self._pending_volumes.get(counter, self._last_slabs if counter == self._last_counter else {})
        is_repeated_position = position in earlier_slabs
        if is_repeated_position and slab.data.any() and np.array_equal(earlier_slabs[position].data, slab.data):
            yield Refused(f"a duplicate image of volume {counter} was dropped")
            return
        if counter in self._pending_volumes and is_repeated_position:
            # Some sources declare the number of slices in the entire series instead of the number per volume.
            if image.slice_count and image.slice_count % len(earlier_slabs) == 0:
                self._observed_slice_count = len(earlier_slabs)
            yield from self._close_volumes_before(counter + 1)
        elif counter == self._last_counter and counter not in self._pending_volumes and not is_repeated_position:
            # A new position for a closed volume means that its slice count may have been underestimated.
            self._observed_slice_count = 0
        if image.slice_count is None:  # without a declared count, the start of a volume completes the previous one
            yield from self._close_volumes_before(counter)

        slabs = self._pending_volumes.setdefault(counter, {})
        slabs[position] = slab
        if slab.data.shape[2] > 1 or len(slabs) == image.slice_count or self._matches_previous_volume(slabs):
            yield from self._close_volumes_before(counter + 1)
        elif len(self._pending_volumes) > _MAX_PENDING_VOLUMES or len(slabs) * slab.data.size > MAX_VOXELS:
            yield self._close_volume(min(self._pending_volumes), has_enough_slices=False)

    def flush_volumes(self) -> Iterator[Volume | Refused]:
        """Close all pending volumes, and yield each one or its error."""
        yield from self._close_volumes_before(max(self._pending_volumes, default=0) + 1)

    def _reset_run(self) -> None:
        """Reset the record of the volumes that were closed in the current run."""
        self._first_counter: int | None = None
        self._last_counter: int | None = None
        self._last_slabs: _Slabs = {}
        self._repeated_counter_count = 0
        self._clock = VolumeClock()

    def _matches_previous_volume(self, slabs: _Slabs) -> bool:
        """Return True if `slabs` has the slice count of the previous volume and forms a regular stack."""
        return len(slabs) == self._observed_slice_count and isinstance(_stack_slabs(list(slabs.values())), Volume)

    def _close_volumes_before(self, end_counter: int) -> Iterator[Volume | Refused]:
        for counter in sorted(counter for counter in self._pending_volumes if counter < end_counter):
            slabs = self._pending_volumes[counter]
            slice_count = sum(slab.data.shape[2] for slab in slabs.values())
            is_single_3d_image = len(slabs) == 1 and slice_count > 1
            expected_slice_count = self._observed_slice_count or self._declared_slice_count or 0
            yield self._close_volume(counter, is_single_3d_image or slice_count >= expected_slice_count)

    def _close_volume(self, counter: int, has_enough_slices: bool) -> Volume | Refused:
        """Remove the pending volume with `counter`, and return it stacked, or return the reason for dropping it."""
        if counter == self._last_counter:
            self._repeated_counter_count += 1
        index = counter + self._repeated_counter_count
        if self._first_counter is None:
            self._first_counter = counter
        self._last_counter = counter
        self._last_slabs = self._pending_volumes.pop(counter)
        slabs = [replace(slab, index=index) for slab in self._last_slabs.values()]
        if not has_enough_slices:
            return _create_drop_error(index, f"slices are missing; only {len(slabs)} arrived")
        result = _stack_slabs(slabs)
        if isinstance(result, Refused):
            return result
        self._observed_slice_count = result.data.shape[2]
        stamps_s = [slab.acquired_s for slab in slabs if slab.acquired_s is not None]
        return self._clock.assign_time(replace(result, acquired_s=min(stamps_s, default=None)))


def _create_drop_error(index: int, reason: str) -> UnreadableVolumeError:
    return UnreadableVolumeError(f"volume {index} was dropped: {reason}", [index])


def _stack_slabs(slabs: list[Volume]) -> Volume | Refused:
    """Sort `slabs` along the slice normal and concatenate them, or return an error if they form no regular grid.

    The slice spacing is computed from the positions, because a slice's own affine gives its thickness without the gap.
    """
    first = slabs[0]
    if len(slabs) == 1:
        return first if first.data.shape[2] > 1 else _create_drop_error(first.index, "it is a single slice")
    in_plane_axes = first.lps_from_voxel[:3, :2]
    for slab in slabs:
        axis_difference_mm = np.abs(slab.lps_from_voxel[:3, :2] - in_plane_axes).max()
        if slab.data.shape != first.data.shape or axis_difference_mm > _IN_PLANE_AXIS_TOLERANCE_MM:
            return _create_drop_error(first.index, "its slices differ in size or orientation")
    normal = normalize_vectors(np.cross(*in_plane_axes.T))
    slabs = sorted(slabs, key=lambda slab: slab.lps_from_voxel[:3, 3] @ normal)
    origins_mm = np.array([slab.lps_from_voxel[:3, 3] for slab in slabs])
    slice_step_mm = (origins_mm[-1] - origins_mm[0]) / (len(slabs) - 1)
    if np.abs(np.diff(origins_mm, axis=0) - slice_step_mm).max() > _SLICE_SPACING_TOLERANCE_MM:
        return _create_drop_error(first.index, "its slices are unevenly spaced, so one may be missing")
    lps_from_voxel = slabs[0].lps_from_voxel.copy()
    lps_from_voxel[:3, 2] = slice_step_mm
    data = np.concatenate([slab.data.T for slab in slabs]).T
    return replace(first, data=data, lps_from_voxel=lps_from_voxel, slice_times_s=_compute_slice_times_s(slabs))


def _compute_slice_times_s(slices: list[Volume]) -> np.ndarray | None:
    """Return the acquisition time of each of `slices`, relative to the earliest.

    Return None if a time is missing or all are equal: some vendors give every slice the time of the series.
    """
    times_s = np.array([np.nan if image.slice_times_s is None else image.slice_times_s[0] for image in slices])
    return times_s - times_s.min() if np.ptp(times_s) > 0 else None
