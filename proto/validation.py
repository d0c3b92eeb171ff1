"""Conversion of untrusted decoded data to typed objects, with msgspec.

msgspec's own error messages can quote the rejected value, which may be a patient identifier. The messages raised here
are built from the expected type alone.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, get_args

import msgspec
import numpy as np
from msgspec import inspect

from .errors import InvalidMessageError, Refused

# The bounds exclude NaN and infinity, and keep the difference of two values finite.
FiniteFloat = Annotated[float, msgspec.Meta(gt=-1e300, lt=1e300)]

# Field types for float arrays. The annotation is the shape that decoding enforces; None allows any length.
Vector = np.ndarray[Annotated[Any, (None,)]]
Vector2 = np.ndarray[Annotated[Any, (2,)]]
Vector3 = np.ndarray[Annotated[Any, (3,)]]
Points = np.ndarray[Annotated[Any, (None, 3)]]
Matrix3x3 = np.ndarray[Annotated[Any, (3, 3)]]
Matrix4x4 = np.ndarray[Annotated[Any, (4, 4)]]

type _Shape = tuple[int | None, ...]

_SCALAR_DESCRIPTIONS = {
    inspect.BoolType: "true or false",
    inspect.IntType: "an integer",
    inspect.FloatType: "a finite number",
    inspect.StrType: "a string",
    inspect.BytesType: "binary",
}


class _InvalidArrayError(TypeError):
    """An array field is invalid. The message describes the expected shape."""


def convert_fields[T](fields: Mapping[str, Any], target_type: type[T]) -> T:
    """Validate `fields`, a map decoded from msgpack, JSON or TOML, and return it as a `target_type` instance.

    `target_type` is a dataclass or a `msgspec.Struct`. Unknown keys are ignored, and binary values are not copied.
    Raise `InvalidMessageError` with the name of the first field that is missing or invalid.
    """
    try:
        return msgspec.convert(fields, target_type, dec_hook=_decode_array_field, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        # `from None` keeps the original message, and any value in it, out of tracebacks.
        raise InvalidMessageError(_describe_error(error, target_type)) from None
    except UnicodeEncodeError:
        raise InvalidMessageError("a key or an enumerated value is not valid Unicode") from None


def get_numeric_field(fields: Mapping[str, Any], key: str, shape: tuple[int, ...] = ()) -> Any:
    """Return `fields[key]` as a finite float array of `shape`, as a float if `shape` is (), or None if it is absent."""
    value = fields.get(key)
    if value is None:
        return None
    try:
        numbers = msgspec.convert(value, _build_nested_list_type(shape))
    except msgspec.ValidationError:
        raise InvalidMessageError(f"{key} must be {_describe_shape(shape)}") from None
    return np.array(numbers, float) if shape else numbers


def _decode_array_field(array_type: Any, value: Any) -> np.ndarray:
    """Convert the nested list `value` to an array of `array_type`. msgspec calls this for each array field."""
    if array_type is np.ndarray:  # `Volume.data`, which `parse_volume` has already built from the voxel bytes.
        return value
    try:
        return np.array(msgspec.convert((value,), _get_array_schema(array_type)).values, float)
    except msgspec.ValidationError as error:
        # msgspec adds the field's path to a TypeError, but passes a ValidationError through unchanged.
        raise _InvalidArrayError(_describe_shape(_get_declared_shape(array_type))) from error


@cache
def _get_array_schema(array_type: Any) -> Any:
    """Return a one-field Struct for `array_type`. msgspec compiles a Struct once, but a list type on every call."""
    nested_list_type = _build_nested_list_type(_get_declared_shape(array_type))
    return msgspec.defstruct("ArraySchema", [("values", nested_list_type)], array_like=True)


def _get_declared_shape(array_type: Any) -> _Shape:
    (shape_annotation,) = get_args(array_type)
    return get_args(shape_annotation)[1]


def _build_nested_list_type(shape: _Shape) -> Any:
    """Return the msgspec type of nested lists of finite floats with the given `shape`."""
    nested_type: Any = FiniteFloat
    for length in reversed(shape):
        nested_type = Annotated[list[nested_type], msgspec.Meta(min_length=length, max_length=length)]
    return nested_type


def _describe_error(error: msgspec.ValidationError, target_type: type) -> str:
    """Return a message for `error` that contains only field names and types declared by `target_type`."""
    if isinstance(error.__cause__, Refused):  # Raised by a `__post_init__` check.
        return str(error.__cause__)
    problem, separator, location = str(error).rpartition(" - at `")
    if not separator:
        problem, location = location, ""
    names = re.findall(r"\.(\w+)", location)
    missing_field = re.fullmatch(r"Object missing required field `(\w+)`", problem)
    if missing_field:
        names.append(missing_field[1])

    declared_names = []
    expected_type = inspect.type_info(target_type)
    for name in names:
        field_types = _get_field_types(expected_type)
        if name not in field_types:
            break
        declared_names.append(name)
        expected_type = field_types[name]

    path = ".".join(declared_names) or "the message"
    if missing_field:
        return f"{path} is missing"
    if isinstance(error.__cause__, _InvalidArrayError):
        subject = f"each value in {path}" if isinstance(expected_type, inspect.DictType) else path
        return f"{subject} must be {error.__cause__}"
    return f"{path} must be {_describe_type(expected_type)}"


def _get_field_types(type_info: inspect.Type) -> dict[str, inspect.Type]:
    """Return the field types of the record that `type_info` describes, or contains as an option or as list items."""
    match type_info:
        case inspect.DataclassType(fields=fields) | inspect.StructType(fields=fields):
            return {field.name: field.type for field in fields}
        case inspect.UnionType(types=[inner_type, *_]) | inspect.VarTupleType(item_type=inner_type):
            return _get_field_types(inner_type)
    return {}


def _describe_type(type_info: inspect.Type) -> str:
    """Return the phrase that completes "the field must be ..." for `type_info`."""
    match type_info:
        case inspect.LiteralType(values=values):
            return f"one of {', '.join(map(str, values))}"
        case inspect.CustomType():
            return "a list of numbers"
        case inspect.UnionType(types=[inner_type, *_]):  # The unions in messages have the form `T | None`.
            return _describe_type(inner_type)
        case inspect.TupleType(item_types=item_types):
            return f"a list of {len(item_types)} items, each {_describe_type(item_types[0])}"
        case inspect.VarTupleType(item_type=item_type):
            return f"a list in which each item is {_describe_type(item_type)}"
        case inspect.DictType(value_type=value_type):
            return f"a map in which each value is {_describe_type(value_type)}"
    return _SCALAR_DESCRIPTIONS.get(type(type_info), "a map with string keys")


def _describe_shape(shape: _Shape) -> str:
    if not shape:
        return "a finite number"
    if shape == (None,):
        return "a list of finite numbers"
    dimensions = "x".join("N" if length is None else str(length) for length in shape)
    return f"{dimensions} finite numbers"
