"""The volume times, slice axis and slice times of a NIfTI file, from its header and its BIDS sidecars."""

import logging
from collections.abc import Mapping
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from nibabel.spatialimages import HeaderDataError

from ....proto import FileFormatError
from ....proto.validation import get_numeric_field
from ..assembly.scanner_image import convert_to_volume_tr_s
from ..assembly.volume_clock import MAX_VOLUME_INTERVAL_S

log = logging.getLogger(__name__)

# The bit mask and the codes of the time unit in xyzt_units. Undefined codes occur, and are treated as unknown.
_TIME_UNIT_MASK, _SECONDS_PER_TIME_UNIT = 0b111000, {8: 1.0, 16: 1e-3, 24: 1e-6}
_TR_RELATIVE_TOLERANCE = 0.01  # Two TRs that differ by a larger fraction are reported as a conflict.
_SLICE_AXIS_NAMES = "ijk"


class NiftiTiming(NamedTuple):
    """The acquisition timing of one file. A value is None if neither the header nor a sidecar gives it."""

    tr_s: float | None
    volume_times_s: np.ndarray | None
    """The (volumes,) onsets from `VolumeTiming`."""
    slice_axis: int
    """The voxel axis of the file along which slices were acquired. It is 2 if unknown."""
    slice_times_s: np.ndarray | None
    """The (slices,) acquisition times, in the order of increasing voxel index along `slice_axis`."""


def read_timing(
    path: Path, header: nibabel.Nifti1Header, metadata: Mapping[str, Any], volume_count: int
) -> NiftiTiming:
    """Return the timing of the file `path`, which has `volume_count` volumes. Sidecar `metadata` overrides `header`."""
    volume_times_s = _read_volume_times_s(metadata, volume_count)
    if volume_times_s is None:
        tr_s = _select_tr_s(path, header, get_numeric_field(metadata, "RepetitionTime"), volume_count)
    else:
        tr_s = float(np.median(np.diff(volume_times_s))) if volume_count > 1 else 0.0
    return NiftiTiming(convert_to_volume_tr_s(1000 * tr_s), volume_times_s, *_read_slice_timing(path, header, metadata))


def _read_volume_times_s(metadata: Mapping[str, Any], volume_count: int) -> np.ndarray | None:
    times_s = get_numeric_field(metadata, "VolumeTiming", (volume_count,))
    if times_s is not None and not np.all(np.diff(times_s) > 0):
        raise FileFormatError("VolumeTiming must increase from each volume to the next")
    return times_s


def _select_tr_s(path: Path, header: nibabel.Nifti1Header, sidecar_tr_s: float | None, volume_count: int) -> float:
    """Return the TR in seconds, or 0 if it is unknown, and log a warning for each assumption or conflict."""
    time_step = float(header["pixdim"][4]) if volume_count > 1 else 0.0
    seconds_per_unit = _SECONDS_PER_TIME_UNIT.get(int(header["xyzt_units"]) & _TIME_UNIT_MASK)
    is_default_step = time_step == 1 and seconds_per_unit is None
    declared_tr_s = time_step * (seconds_per_unit or 1) if time_step > 0 and not is_default_step else 0.0
    header_tr_s = _correct_milliseconds(declared_tr_s)

    if sidecar_tr_s is None or sidecar_tr_s <= 0:
        if is_default_step:
            log.warning("%s has no time unit and the default time step of 1, so its TR is unknown; pass --tr", path)
        elif header_tr_s and seconds_per_unit is None:
            log.warning("%s has no time unit; assuming a TR of %g s", path, header_tr_s)
        elif header_tr_s != declared_tr_s:
            message = "%s declares a TR of %g s, which must be milliseconds; assuming %g s. --tr overrides it"
            log.warning(message, path, declared_tr_s, header_tr_s)
        return header_tr_s

    has_header_tr = convert_to_volume_tr_s(1000 * header_tr_s) is not None
    is_sidecar_plausible = sidecar_tr_s < MAX_VOLUME_INTERVAL_S
    tr_s = _correct_milliseconds(sidecar_tr_s) if is_sidecar_plausible or not has_header_tr else header_tr_s
    if has_header_tr and not isclose(sidecar_tr_s, header_tr_s, rel_tol=_TR_RELATIVE_TOLERANCE):
        message = "%s: RepetitionTime is %g s in the sidecar, but %g s in the header; using %g s. --tr overrides it"
        log.warning(message, path, sidecar_tr_s, header_tr_s, tr_s)
    elif not is_sidecar_plausible:
        message = "%s: RepetitionTime %g in the sidecar must be milliseconds; assuming %g s. --tr overrides it"
        log.warning(message, path, sidecar_tr_s, tr_s)
    return tr_s


def _correct_milliseconds(tr_s: float) -> float:
    """Return `tr_s`, divided by 1000 if it is too long to be a TR in seconds."""
    return tr_s / 1000 if tr_s >= MAX_VOLUME_INTERVAL_S else tr_s


def _read_slice_timing(
    path: Path, header: nibabel.Nifti1Header, metadata: Mapping[str, Any]
) -> tuple[int, np.ndarray | None]:
    """Return the slice axis, and the acquisition times in seconds of the slices along it."""
    header_axis = header.get_dim_info()[2]
    direction = metadata.get("SliceEncodingDirection") or _SLICE_AXIS_NAMES[2 if header_axis is None else header_axis]
    if direction not in ("i", "j", "k", "i-", "j-", "k-"):
        raise FileFormatError(f"SliceEncodingDirection must be i, j, k, i-, j- or k-, not {direction!r}")
    axis = _SLICE_AXIS_NAMES.index(direction[0])
    slice_count = header.get_data_shape()[axis]
    if metadata.get("SliceTiming") is None:
        return axis, _read_header_slice_times_s(header) if axis == header_axis else None
    if np.shape(metadata["SliceTiming"]) != (slice_count,):
        message = "%s: SliceTiming is ignored, because it does not list the %d slices along %s"
        log.warning(message, path, slice_count, direction[0])
        return axis, None
    slice_times_s = get_numeric_field(metadata, "SliceTiming", (slice_count,))
    return axis, slice_times_s[::-1] if direction.endswith("-") else slice_times_s


def _read_header_slice_times_s(header: nibabel.Nifti1Header) -> np.ndarray | None:
    """Return the slice times that `slice_code` and `slice_duration` describe, or None unless they cover every slice."""
    try:
        slice_times = np.array(header.get_slice_times(), float)
    except HeaderDataError, KeyError, ValueError:
        return None
    is_complete = len(slice_times) == header.get_n_slices() and np.isfinite(slice_times).all() and slice_times.any()
    seconds_per_unit = _SECONDS_PER_TIME_UNIT.get(int(header["xyzt_units"]) & _TIME_UNIT_MASK, 1.0)
    return slice_times * seconds_per_unit if is_complete else None
