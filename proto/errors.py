"""Exceptions for input that fetaltrack cannot use, and the stable codes of the `error` message."""

from typing import TYPE_CHECKING, ClassVar, Literal

ErrorCode = Literal[
    "invalid_message", "invalid_volume", "out_of_order", "no_head_nearby", "unpaired_slice", "tracking_failed",
    "recording_stopped",
]  # fmt: skip

# The type of `Error.code`. Decoding accepts any string, because a newer daemon may send new codes.
if TYPE_CHECKING:
    ErrorCodeField = ErrorCode
else:
    ErrorCodeField = str


class Refused(ValueError):
    """Base class of all errors caused by unusable input. The message is written to be shown to the user."""

    code: ClassVar[ErrorCode] = "invalid_message"
    """The `Error.code` with which the daemon reports this exception."""


class InvalidMessageError(Refused):
    """A message or plan is malformed, or one of its fields has an unsupported type or value."""


class InvalidVolumeError(InvalidMessageError):
    """A volume violates a limit in `proto.limits`."""

    code = "invalid_volume"


class VolumeOrderError(Refused):
    """A volume is a duplicate, is out of order, or belongs to a superseded series."""

    code = "out_of_order"


class NoHeadNearbyError(Refused):
    """The position of a `follow` command is not near any head that has been detected."""

    code = "no_head_nearby"


class UnpairedSliceError(Refused):
    """The image of an anatomical slice matches no slice that was issued."""

    code = "unpaired_slice"


class AddressError(Refused):
    """A network address is malformed, lacks access control, or cannot be opened."""


class EngineError(Refused):
    """An inference engine is unknown, cannot be loaded, or fails its self-test."""


class FileFormatError(Refused):
    """A file is corrupt, or has an unsupported format or format version."""


class KeyFileError(Refused):
    """A CURVE key file is missing, is corrupt, or would be overwritten."""
