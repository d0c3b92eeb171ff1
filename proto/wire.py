"""Encoding and decoding of wire format version 1, in which each message is one msgpack map.

The `decode_*` functions take bytes. The `parse_*` functions take a map that has already been deserialized, so they also
serve recordings, JSON Lines files and TOML plans. The field annotations of the message classes are the schema.
"""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from math import prod
from typing import Any, Literal

import msgpack
import msgspec
import numpy as np

from .control import Command, Control, Plan
from .errors import InvalidMessageError, InvalidVolumeError, Refused
from .limits import MAX_MESSAGE_BYTES, MAX_SERIES_BYTES, check_shape, check_slice_image, check_volume
from .pose import Error, Pose, Status
from .slice_image import SliceImage
from .validation import convert_fields
from .volume import Volume

VERSION = 1

Reply = Pose | Error | Status
"""Any message that the daemon publishes on its pose port."""
ImageMessage = Volume | SliceImage
"""Any message that the daemon receives on its volume port."""

_REPLY_TYPES: dict[str, type[Reply]] = {"pose": Pose, "error": Error, "status": Status}
# The little-endian NumPy type for each value of a volume's `dtype` field.
_VOXEL_DTYPES = {"int16": "<i2", "uint16": "<u2", "float32": "<f4"}
# Maximum length of a list or map. The parser checks it before it allocates the container.
MAX_CONTAINER_ITEMS = 4096


class _Header(msgspec.Struct):
    """The fields that every message has."""

    type: str
    version: int


class _VoxelFields(msgspec.Struct):
    """The fields of a volume message that encode `Volume.data`."""

    shape: tuple[int, int, int]
    dtype: Literal["int16", "uint16", "float32"]
    data: bytes


class _ControlPortFields(msgspec.Struct):
    """Restricts a control message to the commands that a client may send."""

    command: Command


def convert_to_dict(message: ImageMessage | Control | Reply) -> dict[str, Any]:
    """Return `message` as a map of built-in types. It is serializable as msgpack and, except for an image, as JSON."""
    header = {
        "type": "slice" if isinstance(message, SliceImage) else type(message).__name__.lower(),
        "version": VERSION,
    }
    if not isinstance(message, ImageMessage):
        return header | _convert_to_builtins(message)
    metadata = {
        name: value for name, value in _get_field_values(message).items() if name != "data" and value is not None
    }
    return header | _convert_to_builtins(metadata) | _encode_voxels(np.atleast_3d(message.data))


def encode_message(message: ImageMessage | Control | Reply) -> bytes:
    """Return `message` serialized as msgpack."""
    return msgpack.packb(convert_to_dict(message))


def decode_volume(payload: bytes | memoryview) -> Volume | Error:
    """Return the volume in the msgpack `payload` or, if it is invalid, the `Error` with which to reply."""
    return _decode_image(payload, parse_volume)


def decode_image_message(payload: bytes | memoryview) -> ImageMessage | Error:
    """Return the volume or slice in the msgpack `payload` or, if it is invalid, the `Error` with which to reply."""
    return _decode_image(payload, parse_image_message)


def _decode_image[T](payload: bytes | memoryview, parse_fields: Callable[[Mapping[str, Any]], T]) -> T | Error:
    fields: dict[str, Any] = {}
    try:
        fields = _unpack_map(payload)
        return parse_fields(fields)
    except Refused as error:
        series, index = fields.get("series"), fields.get("index")
        is_series_valid = isinstance(series, str) and len(series) <= MAX_SERIES_BYTES
        return Error.from_exception(error, series if is_series_valid else None, index if type(index) is int else None)


def decode_control(payload: bytes) -> Control:
    """Return the command in the msgpack `payload` from the control port, or raise `InvalidMessageError`."""
    fields = _drop_unset_fields(_unpack_map(payload))
    _check_header(fields, "control")
    convert_fields(fields, _ControlPortFields)
    return parse_control(fields)


def decode_reply(payload: bytes) -> Reply | None:
    """Return the daemon's message in the msgpack `payload`, or None if this release does not know its type."""
    return parse_reply(_unpack_map(payload))


def parse_reply(fields: Mapping[str, Any]) -> Reply | None:
    """Validate the map `fields` and return it as a pose, error or status, or None if its type is unknown."""
    reply_type = _REPLY_TYPES.get(_check_header(fields))
    return convert_fields(fields, reply_type) if reply_type else None


def parse_volume(fields: Mapping[str, Any]) -> Volume:
    """Validate the map `fields` and return it as a volume whose `data` is a read-only view of `fields["data"]`."""
    fields = _drop_unset_fields(fields)
    _check_header(fields, "volume")
    data = _decode_voxels(convert_fields(fields, _VoxelFields))
    volume = convert_fields(fields | {"data": data}, Volume)
    check_volume(volume)
    return volume


def parse_image_message(fields: Mapping[str, Any]) -> ImageMessage:
    """Validate the map `fields` and return it as an anatomical slice if its type is "slice", or else as a volume."""
    if fields.get("type") != "slice":
        return parse_volume(fields)
    fields = _drop_unset_fields(fields)
    _check_header(fields)
    data = _decode_voxels(convert_fields(fields, _VoxelFields))
    if data.shape[2] != 1:
        raise InvalidVolumeError(f"the shape of a slice must be [ni, nj, 1], not {list(data.shape)}")
    image = convert_fields(fields | {"data": data[:, :, 0]}, SliceImage)
    check_slice_image(image)
    return image


def parse_control(fields: Mapping[str, Any]) -> Control:
    """Validate the map `fields` and return it as a command, which may be one that occurs only in recordings."""
    fields = _drop_unset_fields(fields)
    _check_header(fields, "control")
    if isinstance(fields.get("plan"), dict):
        fields["plan"] = _drop_unset_fields(fields["plan"])
    return convert_fields(fields, Control)


def parse_plan(fields: Mapping[str, Any]) -> Plan:
    """Validate the map `fields` and return it as a plan, with defaults for the fields that are absent or None."""
    return convert_fields(_drop_unset_fields(fields), Plan)


def _encode_voxels(data: np.ndarray) -> dict[str, Any]:
    """Return the `shape`, `dtype` and `data` fields for the image `data`. An unsupported dtype becomes float32."""
    dtype_name = data.dtype.name if data.dtype.name in _VOXEL_DTYPES else "float32"
    fortran_order_voxels = np.ascontiguousarray(data.T, _VOXEL_DTYPES[dtype_name]).reshape(-1)
    return {"shape": list(data.shape), "dtype": dtype_name, "data": fortran_order_voxels.view(np.uint8).data}


def _decode_voxels(fields: _VoxelFields) -> np.ndarray:
    check_shape(fields.shape)
    dtype = np.dtype(_VOXEL_DTYPES[fields.dtype])
    expected_bytes = prod(fields.shape) * dtype.itemsize
    if len(fields.data) != expected_bytes:
        raise InvalidVolumeError(f"data has {len(fields.data)} bytes, but shape and dtype require {expected_bytes}")
    return np.frombuffer(fields.data, dtype).reshape(fields.shape, order="F")


def _convert_to_builtins(value: Any) -> Any:
    """Recursively convert the dataclasses in `value` to dicts, and its arrays and tuples to lists."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _convert_to_builtins(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_convert_to_builtins(item) for item in value]
    return _convert_to_builtins(_get_field_values(value)) if is_dataclass(value) else value


def _get_field_values(message: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `message` in declaration order. `vars` omits a decoded message's defaults."""
    return {name: getattr(message, name) for name in message.__dataclass_fields__}


def _unpack_map(payload: bytes | memoryview) -> dict[str, Any]:
    """Deserialize `payload` with the msgpack package, whose parser, unlike msgspec's, can limit container lengths."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise InvalidMessageError(f"message size of {len(payload)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
    try:
        fields = msgpack.unpackb(
            payload, strict_map_key=False, max_array_len=MAX_CONTAINER_ITEMS, max_map_len=MAX_CONTAINER_ITEMS
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidMessageError(
            f"message is not valid msgpack with at most {MAX_CONTAINER_ITEMS} items in a list or map"
        ) from error
    if not isinstance(fields, dict):
        raise InvalidMessageError("message is not a msgpack map")
    return fields


def _drop_unset_fields(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `fields` without null values and non-string keys. A client may send null to select a default."""
    return {key: value for key, value in fields.items() if value is not None and isinstance(key, str)}


def _check_header(fields: Mapping[str, Any], expected_type: str | None = None) -> str:
    """Return the message type in `fields`. Raise if the version is unsupported or the type is not `expected_type`."""
    header = convert_fields(fields, _Header)
    if expected_type and header.type != expected_type:
        raise InvalidMessageError(f"type must be '{expected_type}'")
    if header.version != VERSION:
        raise InvalidMessageError(f"version {header.version} is not supported; this release uses version {VERSION}")
    return header.type
