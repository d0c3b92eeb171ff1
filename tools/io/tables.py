"""Reading and writing of CSV and TSV tables, with errors that name the file, line and column."""

import csv
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import isfinite
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol

from ...proto import FileFormatError, Refused
from ...proto.limits import GESTATIONAL_AGE_RANGE_WEEKS
from .errors import wrap_errors
from .output_files import open_atomic

_DELIMITERS = ",;\t"
# Matches a line in which one cell, quoted or not, equals the column name that replaces {}.
_HEADER_CELL_PATTERN = r'(^|[,;\t])[ "]*{}[ "]*([,;\t]|\s*$)'
# A spreadsheet evaluates a cell that starts with one of these characters as a formula.
_FORMULA_PREFIX_PATTERN = r"[-=+@\t\r]"


@dataclass(frozen=True)
class Row:
    """One data row of a table. `row[column]` returns the text of a required column."""

    location: str
    """The file and line number, for error messages."""
    cells: dict[str, str]
    """The raw text of each cell, by lower-case column name."""

    def __getitem__(self, column: str) -> str:
        if column not in self.cells:
            raise FileFormatError(f"{self.location}: column {column!r} is missing; add it to the header line")
        return re.sub(f"^'(?={_FORMULA_PREFIX_PATTERN})", "", self.cells[column])

    def has_value(self, column: str) -> bool:
        """Return True if `column` exists and its cell is neither empty nor "n/a"."""
        return self.cells.get(column, "").lower() not in ("", "n/a")

    def get_number(self, column: str) -> float:
        """Return the finite number in `column`, written with a decimal point or a decimal comma."""
        text = self[column]
        try:
            if isfinite(value := float(text.replace(",", "."))):
                return value
        except ValueError:
            pass
        raise FileFormatError(f"{self.location}: {column} is {text!r}, but must be a finite number")

    def get_optional_number(self, column: str) -> float | None:
        """Return the number in `column`, or None if the column has no value."""
        return self.get_number(column) if self.has_value(column) else None


def check_weeks(row: Row, column: str, weeks: float) -> float:
    """Return the gestational age `weeks` that was read from `column` of `row`. Raise `Refused` if it is impossible."""
    min_weeks, max_weeks = GESTATIONAL_AGE_RANGE_WEEKS
    if not min_weeks <= weeks <= max_weeks:
        raise FileFormatError(
            f"{row.location}: {column} is {weeks:g} weeks, but must be from {min_weeks:g} to {max_weeks:g} weeks;"
            " correct the value or its unit"
        )
    return weeks


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case with underscores for spaces, which is how `Row` keys its cells."""
    return name.lower().replace(" ", "_")


def read_table(path: Path, key_column: str = "file", *, allow_empty: bool = False) -> list[Row]:
    """Return the non-empty data rows of the comma-, semicolon- or tab-separated table at `path`.

    The header is the first line that names `key_column`, or else the first line. Earlier lines are skipped, because
    spreadsheets write titles and `sep=` directives above the header. A table without data rows is an error unless
    `allow_empty` is True.
    """
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        lines = file.readlines()
    header_pattern = re.compile(_HEADER_CELL_PATTERN.format(key_column), re.IGNORECASE)
    header_index = next((index for index, line in enumerate(lines) if header_pattern.search(line)), 0)
    header_line = lines[header_index] if lines else ""
    reader = csv.reader(lines[header_index:], delimiter=max(_DELIMITERS, key=header_line.count))
    with wrap_errors(f"{path} cannot be read as a table"):
        records = [[cell.strip() for cell in cells] for cells in reader]
    numbered_records = [(number, cells) for number, cells in enumerate(records, header_index + 1) if any(cells)]
    if len(numbered_records) < 2:
        if allow_empty:
            return []
        raise FileFormatError(f"{path} has no rows; it needs a header line and at least one data row")
    (_, header_cells), *data_records = numbered_records
    columns = [normalize_column_name(name) for name in header_cells]
    padding = [""] * len(columns)
    return [
        Row(f"{path}, line {line_number}", dict(zip(columns, cells + padding, strict=False)))
        for line_number, cells in data_records
    ]


def write_table(path: Path, columns: Mapping[str, Iterable[Any]], decimals: int | None = None) -> None:
    """Write `columns`, which maps each name to its values, to `path`, with numbers rounded to `decimals`.

    A `.tsv` path gets a BIDS table, in which None and non-finite numbers are "n/a". Any other path gets CSV, in which
    they are empty.
    """
    delimiter, missing_value = ("\t", "n/a") if path.suffix == ".tsv" else (",", "")

    def format_cell(value: Any) -> Any:
        if isinstance(value, str):
            return _escape_formula(value)
        if value is None or not isfinite(value):
            return missing_value
        return value if decimals is None or isinstance(value, Integral) else round(value, decimals)

    with open_atomic(path, is_private=False) as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(map(format_cell, row) for row in zip(*columns.values(), strict=True))


def _escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it. `Row` removes the apostrophe on reading."""
    is_formula = re.match(_FORMULA_PREFIX_PATTERN, text) and not re.fullmatch(r"-[0-9]*\.?[0-9]+", text)
    return f"'{text}" if is_formula else text


class _HasExam(Protocol):
    @property
    def exam(self) -> str: ...


def exclude_exams[T: _HasExam](items: list[T], exams: str) -> list[T]:
    """Return `items` without those whose exam is in the comma-separated list `exams`.

    An unknown exam is an error, because a misspelt name would leave test data in the training set.
    """
    excluded_exams = {exam.strip() for exam in exams.split(",")} - {""}
    if unknown_exams := excluded_exams - {item.exam for item in items}:
        names = ", ".join(sorted(unknown_exams))
        raise Refused(f"cannot hold out exam {names}: the table has no such exam; use a value from its exam column")
    return [item for item in items if item.exam not in excluded_exams]
