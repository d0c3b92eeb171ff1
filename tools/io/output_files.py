"""Output file handling: overwrite checks, owner-only permissions and atomic replacement."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from ...proto import Refused
from .bids_names import find_dataset_root, is_exported_image

# Suffixes of fetaltrack's own results. Such a file in an input directory is an earlier result, not an input.
_RESULT_SUFFIXES = (".jsonl", ".json", ".html", ".csv", ".tsv", ".npz", ".mat", ".png")
# The tables and sidecars that describe inputs, although they have the suffix of a result.
_METADATA_NAME_PATTERN = re.compile(
    r"(series|landmarks)\.csv|dataset_description\.json|(.*_)?(participants|sessions|scans)\.(tsv|json)|(.*_)?bold\.json"
)
_OWNER_ONLY_MODE = 0o600


def check_output_paths(*paths: Path, force: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Check that each of `paths` may be written, and create its parent directory.

    Raise `Refused` if a path exists and is not a regular file, if it belongs to one of the files or directories in
    `inputs` (even with `force`), or if it is a non-empty file and `force` is False.
    """
    existing_inputs = [input_path for input_path in inputs if input_path and input_path.exists()]
    for path in paths:
        if path.exists() and not path.is_file():
            raise Refused(f"{path} is not a regular file; choose another --out")
        if path.exists() and any(_belongs_to_input(path, input_path) for input_path in existing_inputs):
            raise Refused(f"{path} is an input and would be overwritten; choose another --out")
        if path.is_file() and path.stat().st_size and not force:
            raise Refused(f"{path} exists; pass --force to replace it")
        path.parent.mkdir(parents=True, exist_ok=True)


def create_private_file(path: Path) -> Path:
    """Create `path` with owner-only permissions and return it. Call this before writing patient images to it."""
    path.touch(_OWNER_ONLY_MODE)
    path.chmod(_OWNER_ONLY_MODE)
    return path


def get_partial_path(path: Path) -> Path:
    """Return the path at which the contents of `path` are written until they are complete."""
    return path.with_name(f"{path.name}.partial")


class PartialFile:
    """An open file named `NAME.partial`, which `commit` renames to `NAME`.

    Use `open_atomic` instead, unless the partial file must survive an interrupted run.
    """

    def __init__(self, path: Path, mode: Literal["w", "wb"] = "w", *, is_private: bool = True) -> None:
        """Open the partial file of `path` for UTF-8 text ("w") or bytes ("wb"), owner-only if `is_private`."""
        self._path = path
        self._partial_path = get_partial_path(path)
        if is_private:
            create_private_file(self._partial_path)
        text_options: dict[str, Any] = {"encoding": "utf-8", "newline": ""} if mode == "w" else {}
        self.file: IO[Any] = self._partial_path.open(mode, **text_options)

    def commit(self) -> None:
        """Close the file and rename it to its final path, replacing any existing file atomically."""
        self.file.close()
        self._partial_path.replace(self._path)

    def discard(self) -> None:
        """Close and delete the partial file. This has no effect after `commit`."""
        try:
            self.file.close()
        finally:
            self._partial_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path, mode: Literal["w", "wb"] = "w", *, is_private: bool = True) -> Iterator[IO[Any]]:
    """Yield a temporary file that replaces `path` when the block completes, and is deleted if the block raises.

    `mode` is "w" for UTF-8 text or "wb" for bytes. The file has owner-only permissions if `is_private`.
    """
    partial_file = PartialFile(path, mode, is_private=is_private)
    try:
        yield partial_file.file
        partial_file.commit()
    finally:
        partial_file.discard()


def write_json(path: Path, value: object) -> None:
    """Replace `path` atomically with `value` as indented JSON."""
    with open_atomic(path, is_private=False) as file:
        json.dump(value, file, indent=1)


def _belongs_to_input(path: Path, input_path: Path) -> bool:
    """Return whether `path` is the file `input_path`, a file inside that directory, or metadata that describes it.

    Earlier results inside an input directory do not count.
    """
    path, resolved_input = path.resolve(), input_path.resolve()
    is_inside = path.is_relative_to(resolved_input)
    if path.samefile(input_path):
        return True
    if is_exported_image(path):
        return False
    if is_inside and path.suffix not in _RESULT_SUFFIXES:
        return True
    input_directory = input_path.absolute().parent
    metadata_root = (find_dataset_root(input_path) or input_directory).resolve()
    return (is_inside or path.is_relative_to(metadata_root)) and _is_metadata_file(path)


def _is_metadata_file(path: Path) -> bool:
    """Return whether `path` is a BIDS table or sidecar, a `series.csv`, or the label file of a subject directory."""
    if path.suffix == ".json" and any(path.with_suffix(suffix).exists() for suffix in (".nii", ".nii.gz")):
        return True
    has_poses_file = any(path.with_suffix(suffix).exists() for suffix in (".jsonl", ".jsonl.provenance"))
    if path.suffix in (".csv", ".mat") and has_poses_file:  # an export of those poses
        return False
    return path.name == f"{path.parent.name}.mat" or bool(_METADATA_NAME_PATTERN.fullmatch(path.name))
