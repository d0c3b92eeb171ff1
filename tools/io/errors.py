"""What readers report in place of a volume: errors for unusable input, and volumes that the daemon skipped."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ...proto import FileFormatError, Refused


class UnreadableVolumeError(Refused):
    """One or more volumes could not be read.

    `indices` lists their volume indices, so that an export with one row per volume can still write their rows.
    """

    def __init__(self, reason: str, indices: Sequence[int]) -> None:
        super().__init__(reason)
        self.indices = indices


@dataclass(frozen=True)
class SkippedVolume:
    """A recorded volume that the daemon did not track, and that a replay therefore does not track either."""

    series: str
    index: int


@contextmanager
def wrap_errors(prefix: str) -> Iterator[None]:
    """Convert any exception in the block into a `FileFormatError` whose message starts with `prefix`.

    Third-party parsers raise many different exception types for a corrupt file.
    """
    try:
        yield
    except Exception as error:
        raise FileFormatError(f"{prefix}: {str(error) or type(error).__name__}") from error
