"""Traversal of an input directory, restricted to the participants that the user selected."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ...proto import Refused
from .bids_names import is_raw_dataset, parse_entities


class ParticipantFilter:
    """The values of `--participant-label`. Without any, every participant is selected."""

    def __init__(self, labels: Iterable[str] = ()) -> None:
        """Select `labels`, each of which may have the prefix "sub-" or be a comma-separated list."""
        self._labels = {label.strip().removeprefix("sub-") for text in labels for label in text.split(",")} - {""}
        self._matched_labels: set[str] = set()

    def __bool__(self) -> bool:
        """Return True if only some participants are selected."""
        return bool(self._labels)

    def is_selected(self, participant: str | None) -> bool:
        """Return True if `participant` is selected, and record the match for `check_all_found`."""
        label = (participant or "").removeprefix("sub-")
        self._matched_labels.add(label)
        return not self._labels or label in self._labels

    def check_all_found(self) -> None:
        """Raise `Refused` if a label has matched no participant."""
        if missing_labels := ", ".join(sorted(self._labels - self._matched_labels)):
            raise Refused(
                f"--participant-label {missing_labels} is not in the input;"
                " give a BIDS subject label or the name of a top-level directory"
            )


def get_cohort_labels(relative_path: Path) -> dict[str, str]:
    """Return the `participant_id`, `session`, `task` and `run` of the file at `relative_path` in a data set.

    They are its BIDS entities or, without a subject entity, its patient and study directories.
    """
    entities = parse_entities(relative_path.name)
    if "sub" not in entities:
        return dict(zip(("participant_id", "session"), relative_path.parts[:-1], strict=False))
    columns = {"ses": "session", "task": "task", "run": "run"}
    labels = {column: entities[key] for key, column in columns.items() if key in entities}
    return {"participant_id": f"sub-{entities['sub']}"} | labels


def walk_directories(root: Path, participants: ParticipantFilter) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each directory under `root` with its files, in sorted order and without hidden entries.

    A raw BIDS data set is yielded without files and is not entered. A top-level directory is entered only if it is
    named after one of `participants`. A link to a directory is followed unless that directory was already visited.
    """
    visited_directories = set()
    for directory, subdirectory_names, file_names in root.walk(follow_symlinks=True):
        is_dataset, is_repeated = is_raw_dataset(directory), directory.resolve() in visited_directories
        visited_directories.add(directory.resolve())
        subdirectory_names[:] = [
            name
            for name in sorted(subdirectory_names)
            if not (is_dataset or is_repeated or name.startswith("."))
            and (directory != root or participants.is_selected(name))
        ]
        if not is_repeated:
            visible_names = [name for name in sorted(file_names) if not (is_dataset or name.startswith("."))]
            yield directory, [directory / name for name in visible_names]
