"""The decision whether the outputs of one job are up to date or may be replaced, and the upkeep of their record."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ....proto import Refused
from ...io.output_files import check_output_paths, get_partial_path
from ...io.provenance import Provenance, compute_digest, get_error_log_path, get_provenance_path, read_provenance
from .head_series import delete_itk_transforms
from .slices import DIRECTORY_SUFFIXES, delete_slice_images


class OutputSet:
    """A poses file and its exports.

    Their record is marked unfinished before any of them is replaced, and lists them all. After an interruption at any
    point, the next run therefore knows that they are incomplete and that it may overwrite them.
    """

    def __init__(self, poses_path: Path, provenance: Provenance, *, is_batch: bool, force: bool) -> None:
        """Prepare to write `poses_path` and its exports from the input and the settings in `provenance`.

        With `is_batch`, earlier results of the same input are updated without `force`. Raise `Refused` if the existing
        results belong to another input and `force` is False.
        """
        self._poses_path = poses_path
        self._force = force
        self._is_batch = is_batch
        self._previous = previous = read_provenance(poses_path)
        self._previous_paths = [poses_path.with_name(name) for name in previous.outputs] if previous else []
        self._has_error_log = get_error_log_path(poses_path).exists()
        if previous and previous.input.is_same_scan(provenance.input):
            # Earlier exports are rewritten too, so that none contradicts the new poses.
            provenance = replace(provenance, formats=sorted({*provenance.formats, *previous.formats}))
        elif any(path.exists() for path in self._previous_paths) and not force:
            raise Refused(f"{poses_path} was made from another input; choose another --out, or pass --force")
        self._provenance = provenance
        self._paths: list[Path] = []

    @property
    def formats(self) -> list[str]:
        """The formats to write."""
        return self._provenance.formats

    def reuse_if_up_to_date(self) -> bool:
        """Return True if a batch may skip the job, after updating the parts of its record that affect no output."""
        previous, current = self._previous, self._provenance
        if self._force or not self._is_batch or self._has_error_log or not (previous and previous.is_finished):
            return False
        if previous.input.content_sha256 != current.input.content_sha256:
            return False
        if (previous.settings, previous.formats) != (current.settings, current.formats):
            return False
        if not all(map(previous.is_output_intact, self._previous_paths)):
            return False
        if (updated := replace(current, outputs=previous.outputs)) != previous:
            updated.write_record(self._poses_path)
        for path in self._poses_path, get_provenance_path(self._poses_path):
            get_partial_path(path).unlink(missing_ok=True)  # from an interrupted run with --force
        return True

    def check_paths(self, paths: Iterable[Path], inputs: list[Path | None]) -> None:
        """Raise `Refused` if one of `paths` belongs to `inputs`, or is an existing file that must not be replaced."""
        previous = self._previous
        is_resumed = previous is not None and (self._is_batch or not previous.is_finished)
        # Release 0.2.0 wrote no record, so its error log is the only sign of an incomplete result.
        is_unrecorded_retry = previous is None and self._is_batch and self._has_error_log
        for path in paths:
            if not (path.is_dir() and path.name.endswith(("_xfm", *DIRECTORY_SUFFIXES))):
                may_replace = self._force or is_unrecorded_retry or (is_resumed and path in self._previous_paths)
                check_output_paths(path, force=may_replace, inputs=inputs)

    def begin_writing(self, paths: list[Path], inputs: list[Path | None]) -> None:
        """Check `paths` as `check_paths` does, mark the record unfinished, and delete the previous run's exports."""
        self.check_paths(paths, inputs)
        self._paths = paths
        claimed_names = sorted({path.name for path in paths + self._previous_paths})
        replace(self._provenance, outputs=dict.fromkeys(claimed_names)).write_record(self._poses_path)
        for path in self._previous_paths:
            if path.is_dir() and path.name.endswith(DIRECTORY_SUFFIXES):
                delete_slice_images(path)
            elif path.is_dir():
                delete_itk_transforms(path)
            elif path != self._poses_path:
                path.unlink(missing_ok=True)
                get_partial_path(path).unlink(missing_ok=True)

    def finish_writing(self) -> None:
        """Record the digest of each output. An export that failed has none, so the next batch repeats the job."""
        digests = {path.name: compute_digest([path]) if path.exists() else None for path in sorted(self._paths)}
        replace(self._provenance, outputs=digests).write_record(self._poses_path)
