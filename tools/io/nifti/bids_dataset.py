"""The functional runs of a BIDS data set, and the rows of its tables that describe each run."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from ....proto import Refused
from ..bids_names import is_exported_image, normalize_label, parse_entities
from ..tables import Row, normalize_column_name, read_table
from .file import get_nifti_stem, is_nifti_path
from .gestational_age import parse_weeks
from .sidecars import read_json_object

log = logging.getLogger(__name__)

# The names that tables give to the session column. BIDS defines only the first.
_SESSION_COLUMNS = "session_id", "session", "ses"


class BidsRun(NamedTuple):
    """The BOLD image `path` of the data set in the directory `root`."""

    root: Path
    path: Path

    @property
    def relative_stem(self) -> Path:
        """The path relative to `root`, without `_bold` and the file extension."""
        relative_path = self.path.absolute().relative_to(self.root.absolute())
        return relative_path.with_name(get_nifti_stem(self.path).removesuffix("_bold"))

    def find_gestational_weeks(self) -> float | None:
        """Return the gestational age from the first of the scans, sessions and participants tables that has one.

        Raise `Refused` if several rows of that table apply to the run and give different ages.
        """
        for table_path, key_column, key in self._list_tables():
            rows = self._find_rows(table_path, key_column, key)
            if not rows:
                log.warning("%s has no row for %s", table_path, self.path.name)
            ages_weeks = {parse_weeks(row, self._read_column_metadata(table_path)) or 0 for row in rows} - {0}
            if len(ages_weeks) > 1:
                listed_ages = " and ".join(f"{weeks:g}" for weeks in sorted(ages_weeks))
                raise Refused(
                    f"{table_path} has {len(rows)} rows for {key}, with ages of {listed_ages} weeks;"
                    " add a session_id column, or keep one row"
                )
            if ages_weeks:
                is_per_subject = key_column == "participant_id" and not _get_session_label(rows[0])
                if is_per_subject and len(list((self.root / key).glob("ses-*/func"))) > 1:
                    message = "%s gives one age for all sessions of %s; list each session's age in %s_sessions.tsv"
                    log.warning(message, table_path, key, key)
                return ages_weeks.pop()
        return None

    def read_covariates(self) -> dict[str, str]:
        """Return the cells of participants.tsv for this run by column. A missing or contradictory value is ""."""
        values_by_column = defaultdict[str, set[str]](set)
        for table_path, key_column, key in self._list_tables():
            for row in self._find_rows(table_path, key_column, key) if key_column == "participant_id" else ():
                for column in row.cells:
                    values_by_column[column] |= {row[column]} if row.has_value(column) else set()
        return {
            column: values.pop() if len(values) == 1 else ""
            for column, values in values_by_column.items()
            if column not in ("", "participant_id", *_SESSION_COLUMNS)
        }

    def _list_tables(self) -> list[tuple[Path, str, str]]:
        """Return the path, the key column and this run's key of each existing table, the most specific first."""
        scans_directory = self.relative_stem.parents[1]  # the session directory, or else the subject directory
        subject, *sessions = scans_directory.parts
        scans_path = self.root / scans_directory / f"{'_'.join(scans_directory.parts)}_scans.tsv"
        tables = [(scans_path, "filename", self.path.name)]
        tables += [(self.root / subject / f"{subject}_sessions.tsv", "session_id", session) for session in sessions]
        tables.append((self.root / "participants.tsv", "participant_id", subject))
        return [table for table in tables if table[0].exists()]

    def _find_rows(self, table_path: Path, key_column: str, key: str) -> list[Row]:
        """Return the rows whose `key_column` matches `key`, except for those that name another session."""
        rows = read_table(table_path, key_column, allow_empty=True)
        if key_column == "filename":
            return [row for row in rows if get_nifti_stem(Path(row[key_column])) == get_nifti_stem(self.path)]
        # Leading zeros, which spreadsheets remove, are ignored only if no label matches exactly.
        exact_rows = [row for row in rows if row[key_column] in (key, key.partition("-")[2])]
        rows = exact_rows or [row for row in rows if normalize_label(row[key_column]) == normalize_label(key)]
        session = normalize_label(parse_entities(self.path.name).get("ses", ""))
        session_rows = [row for row in rows if _get_session_label(row) == session]
        return session_rows or [row for row in rows if not (session and _get_session_label(row))]

    def _read_column_metadata(self, table_path: Path) -> dict[str, Any]:
        """Merge the top-level sidecar of this table type with the table's own, keyed by normalized column name."""
        table_type = table_path.stem.rpartition("_")[2]
        column_metadata: dict[str, Any] = {}
        for sidecar_path in self.root / f"{table_type}.json", table_path.with_suffix(".json"):
            if sidecar_path.exists():
                entries = read_json_object(sidecar_path).items()
                column_metadata |= {normalize_column_name(name): value for name, value in entries}
        return column_metadata


def list_bids_runs(root: Path) -> list[BidsRun]:
    """Return one image for each BOLD run under `root`: its earliest echo, and its magnitude if it has several parts.

    The other echoes and parts show the same motion. No sidecar is read, so an invalid one affects only its own run.
    """
    paths_by_run = defaultdict[tuple[Any, ...], list[Path]](list)
    for path in sorted([*root.glob("sub-*/func/sub-*_bold.nii*"), *root.glob("sub-*/ses-*/func/sub-*_bold.nii*")]):
        if is_nifti_path(path) and not is_exported_image(path):
            run_tokens = [
                token for token in get_nifti_stem(path).split("_") if not token.startswith(("echo-", "part-"))
            ]
            paths_by_run[path.parent, *run_tokens].append(path)
    runs = []
    for paths in paths_by_run.values():
        path = min(paths, key=_rank_image)
        is_not_magnitude, echo_number = _rank_image(path)
        if is_not_magnitude:
            log.warning("skipped %s: its run has no magnitude image", path)
            continue
        if echo_number > 1:
            log.warning("%s: its run has no first echo, so echo %d is used", path, echo_number)
        runs.append(BidsRun(root, path))
    if not runs:
        raise Refused(f"the BIDS data set {root} contains no sub-*/func/*_bold.nii or .nii.gz file")
    return runs


def _rank_image(path: Path) -> tuple[bool, int]:
    """Return whether `path` is not a magnitude image, and its echo number. The lowest rank of a run is tracked."""
    entities = parse_entities(path.name)
    echo = entities.get("echo", "")
    return entities.get("part", "mag") != "mag", int(echo) if echo.isdecimal() else 1


def _get_session_label(row: Row) -> str:
    """Return the normalized label of the session that `row` describes, or "" if it names none."""
    return next((normalize_label(row[column]) for column in _SESSION_COLUMNS if row.has_value(column)), "")
