"""The pull endpoint: fixed-size little-endian records over plain TCP, with which a sequence requests prescriptions.

clients/c/fetaltrack.h declares the same records, and docs/prescriptions.md describes their fields. New fields are
appended to the reply, and a request states how many reply bytes the client expects, so older clients keep working.
"""

import socket
from enum import IntEnum
from typing import Literal, get_args

import numpy as np

from .control import MAX_SLICES
from .limits import MAX_SERIES_BYTES
from .prescription import PrescriptionState
from .stack import StackState

VERSION = 1
REQUEST_MAGIC = b"FTRQ"
REPLY_MAGIC = b"FTRP"
# As a request's index, this selects the latest prescription without waiting.
LATEST_INDEX = -1
# As a request's series, this selects the series that the daemon is receiving.
CURRENT_SERIES = ""
# The reply size of release 0.1.0, which every daemon supports.
MIN_REPLY_BYTES = 792

Axes = Literal["either", "lps", "device"]
"""The coordinate system in which the client requires a complete geometry."""


class Action(IntEnum):
    """What a request asks for. Release 0.1.0 has only the first value, and release 0.2.0 the first two."""

    PULL = 0
    NEXT_SLICE = 1
    NEXT_SLICE_TO_ACKNOWLEDGE = 2
    """Like `NEXT_SLICE`, but from now on a slice of this series counts only after it is acknowledged."""
    ACKNOWLEDGE_SLICE = 3
    """This and the next action take a reply's `slice_id` as the request's index."""
    REJECT_SLICE = 4


# The fields `state`, `stack_state` and `axes` are indices into these tuples.
STATES = (*get_args(PrescriptionState), "timeout", "refused")
STACK_STATES = get_args(StackState)
AXES = get_args(Axes)

_SERIES_FIELD = ("series", f"S{MAX_SERIES_BYTES + 1}")
REQUEST = np.dtype(
    [
        ("magic", "S4"),
        ("version", "<u4"),
        ("index", "<i8"),
        ("timeout_ms", "<u4"),
        ("reply_bytes", "<u2"),
        ("axes", "u1"),
        ("action", "u1"),
        _SERIES_FIELD,
    ]
)
_GEOMETRY = np.dtype(
    [
        ("centre_mm", "<f8", 3),
        ("read", "<f8", 3),
        ("phase", "<f8", 3),
        ("slice", "<f8", 3),
        ("navigator_shift_mm", "<f8", 3),
        ("now_from_reference", "<f8", (4, 4)),
    ]
)
REPLY = np.dtype(
    [
        ("magic", "S4"),
        ("version", "<u4"),
        ("valid", "<u4"),
        ("state", "<u4"),
        ("index", "<i8"),
        ("age_ms", "<f8"),
        ("displacement_mm", "<f8"),
        ("lps", _GEOMETRY),
        ("device", _GEOMETRY),
        _SERIES_FIELD,  # The first MIN_REPLY_BYTES end with this field.
        ("cause", "S32"),
        ("sd_mm", "<f8"),
        ("sd_deg", "<f8"),
        ("within_volume_mm", "<f8"),
        ("within_volume_deg", "<f8"),
        ("reference_index", "<i8"),
        ("registered", "<u4"),
        ("phantom", "<u4"),
        ("isocentre_lps_mm", "<f8", 3),
        ("thickness_mm", "<f8"),
        ("slice_count", "<u4"),
        ("accepted_slices", "<u4"),
        ("stack_state", "<u4"),
        ("next_slice", "<i4"),
        ("next_centre_lps_mm", "<f8", 3),
        ("next_centre_device_mm", "<f8", 3),
        ("slice_offsets_mm", "<f4", MAX_SLICES),  # The 3016 bytes of release 0.2.0 end with this field.
        ("slice_id", "<i8"),
        ("stack_index", "<u4"),
        ("stack_count", "<u4"),
        ("navigator_centre_lps_mm", "<f8", 3),
        ("navigator_centre_device_mm", "<f8", 3),
    ]
)


def pull(
    connection: socket.socket, series: str, index: int = LATEST_INDEX, timeout_ms: int = 0, axes: Axes = "either"
) -> np.void:
    """Request the latest prescription of `series` over `connection`, and return it as a `REPLY` record.

    The daemon first waits up to `timeout_ms` for the prescription of volume `index`. The reply is valid only if its
    geometry is complete in the coordinate system `axes`.
    """
    return _send_request(connection, series, index, timeout_ms, axes)


def pull_state(connection: socket.socket, series: str, index: int, timeout_ms: int) -> str:
    """Wait up to `timeout_ms` for the prescription of volume `index` of `series`, and return its state in `STATES`.

    Only `MIN_REPLY_BYTES` are requested over `connection`, so this works with a daemon of any release.
    """
    reply = _send_request(connection, series, index, timeout_ms, "either", reply_bytes=MIN_REPLY_BYTES)
    return STATES[reply["state"]]


def next_slice(
    connection: socket.socket, series: str, index: int, timeout_ms: int, axes: Axes, acknowledge: bool = False
) -> np.void:
    """Request the slice to acquire after navigator `index` of `series`, and return a `REPLY` record.

    The reply is valid only if it contains a slice, and a repeated request gets the same slice. If `acknowledge` is
    true, the slice counts as acquired only after `acknowledge_slice`. The other parameters are those of `pull`.
    """
    action = Action.NEXT_SLICE_TO_ACKNOWLEDGE if acknowledge else Action.NEXT_SLICE
    return _send_request(connection, series, index, timeout_ms, axes, action)


def acknowledge_slice(connection: socket.socket, slice_id: int, acquired: bool = True) -> bool:
    """Report over `connection` that the slice with the reply's `slice_id` was `acquired`, or else must be reissued.

    Return False if the daemon does not know the slice, as after a restart or the end of its series.
    """
    action = Action.ACKNOWLEDGE_SLICE if acquired else Action.REJECT_SLICE
    return bool(_send_request(connection, CURRENT_SERIES, slice_id, 0, "either", action, MIN_REPLY_BYTES)["valid"])


def _send_request(
    connection: socket.socket,
    series: str,
    index: int,
    timeout_ms: int,
    axes: Axes,
    action: Action = Action.PULL,
    reply_bytes: int = REPLY.itemsize,
) -> np.void:
    """Send one request and return its reply, zero-padded from `reply_bytes` to the full record size."""
    request = REQUEST_MAGIC, VERSION, index, timeout_ms, reply_bytes, AXES.index(axes), action, series.encode()
    connection.sendall(np.array(request, REQUEST).tobytes())
    with connection.makefile("rb") as stream:
        reply = stream.read(reply_bytes)
    if len(reply) < reply_bytes:
        raise ConnectionError("the daemon closed the pull connection")
    return np.frombuffer(reply.ljust(REPLY.itemsize, b"\0"), REPLY)[0]
