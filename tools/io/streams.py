"""Reading of length-prefixed records from a binary stream."""

from io import BufferedIOBase

from ...proto import Refused
from ...proto.limits import MAX_MESSAGE_BYTES

# Twice the size of a volume message, because a scanner may send complex or double-precision voxels.
_MAX_RECORD_BYTES = 2 * MAX_MESSAGE_BYTES


def read_exactly(stream: BufferedIOBase, byte_count: int) -> bytes:
    """Read `byte_count` bytes from `stream`.

    Raise `Refused` before reading if `byte_count` is out of range, and `EOFError` if the stream ends first.
    """
    if not 0 <= byte_count <= _MAX_RECORD_BYTES:
        raise Refused(f"a record size of {byte_count} bytes is outside the range of 0 to {_MAX_RECORD_BYTES} bytes")
    data = stream.read(byte_count)
    if len(data) < byte_count:
        raise EOFError(f"the stream ended {byte_count - len(data)} bytes before the end of a record")
    return data
