"""Reader for the JSON Lines pose files that `replay` and `fit` write."""

import json
from collections.abc import Iterator
from pathlib import Path

from ...proto import KEYPOINTS, InvalidMessageError, Pose
from ...proto.wire import parse_reply
from .errors import wrap_errors


def read_poses(path: Path) -> Iterator[Pose]:
    """Yield the poses in the file `path`, skipping blank lines and other message types.

    Raise `Refused` with the line number and the field name at the first invalid line.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            with wrap_errors(f"{path}, line {line_number} is not a pose message in UTF-8"):
                message = parse_reply(json.loads(line))
                if not isinstance(message, Pose):
                    continue
                _check_keypoints(message)
            yield message


def _check_keypoints(pose: Pose) -> None:
    """Raise `InvalidMessageError` unless `pose` has an entry and a confidence from 0 to 1 for every keypoint."""
    for name in KEYPOINTS:
        if name not in pose.keypoints or name not in pose.confidence:
            raise InvalidMessageError(f"keypoints and confidence must both contain {name}")
        if not 0 <= pose.confidence[name] <= 1:
            raise InvalidMessageError(f"confidence.{name} must be from 0 to 1, not {pose.confidence[name]}")
