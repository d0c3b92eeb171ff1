"""The record beside a poses file of what it and its exports were made from, and whether they are complete.

Paths are stored only as digests, because they may contain a patient's name.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec

from .output_files import write_json


class InputIdentity(msgspec.Struct, frozen=True):
    """SHA-256 digests that identify the images of one job."""

    location_sha256: str
    content_sha256: str

    @classmethod
    def from_files(cls, files: Iterable[Path]) -> InputIdentity:
        """Return the identity of the image files `files`."""
        paths = sorted(file.resolve() for file in files)
        common_path = os.path.commonpath([path.parent for path in paths]) if len(paths) > 1 else paths[0]
        return cls(compute_location_digest(Path(common_path)), compute_digest(paths))

    def is_same_scan(self, other: InputIdentity) -> bool:
        """Return True if `other` is this input, possibly after it was either moved or corrected."""
        return self.location_sha256 == other.location_sha256 or self.content_sha256 == other.content_sha256


class Provenance(msgspec.Struct, frozen=True):
    """The contents of NAME.jsonl.provenance. The field names are its keys."""

    input: InputIdentity
    settings: dict[str, Any]
    """Everything else that determines the results: the release, the model, the options, the sidecars and the age."""
    formats: list[str]
    cohort_columns: dict[str, str]
    """The participant, session, run and covariates, which `movement` copies to its table."""
    outputs: dict[str, str | None] = {}
    """The SHA-256 of each output by file name. It is None while the outputs are being replaced."""
    format_version: Literal[1] = 1

    @property
    def is_finished(self) -> bool:
        """Whether the run wrote all of its outputs."""
        return bool(self.outputs) and None not in self.outputs.values()

    def is_output_intact(self, path: Path) -> bool:
        """Return True if the output `path` exists and has the recorded contents."""
        return path.exists() and self.outputs.get(path.name) == compute_digest([path])

    def write_record(self, poses_path: Path) -> None:
        """Replace the record of the poses file `poses_path` atomically."""
        write_json(get_provenance_path(poses_path), msgspec.to_builtins(self))


def get_provenance_path(poses_path: Path) -> Path:
    """Return the path of the record of the poses file `poses_path`."""
    return poses_path.with_name(f"{poses_path.name}.provenance")


def get_error_log_path(poses_path: Path) -> Path:
    """Return the path of the file that lists the input errors of the poses file `poses_path`."""
    return poses_path.with_name(f"{poses_path.name}.errors")


def read_provenance(poses_path: Path) -> Provenance | None:
    """Return the record of the poses file `poses_path`, or None if it has none or the record is invalid."""
    try:
        provenance = msgspec.json.decode(get_provenance_path(poses_path).read_bytes(), type=Provenance)
    except FileNotFoundError, msgspec.DecodeError:
        return None
    # The listed files may be replaced or deleted, so each must be an output name in the same directory.
    prefix = poses_path.stem.removesuffix("_poses")
    is_valid = all(name == Path(name).name and name.startswith(prefix) and name != ".." for name in provenance.outputs)
    return provenance if is_valid else None


def compute_location_digest(path: Path) -> str:
    """Return the SHA-256 digest of the absolute `path` itself."""
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def compute_digest(paths: Iterable[Path]) -> str:
    """Return a SHA-256 digest of the contents of `paths`, in order. A directory stands for the files directly in it."""
    digest = hashlib.sha256()
    for path in paths:
        for file_path in sorted(filter(Path.is_file, path.glob("[!.]*"))) if path.is_dir() else [path]:
            with file_path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
