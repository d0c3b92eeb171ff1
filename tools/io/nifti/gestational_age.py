"""Parsing of the gestational age at the time of the scan from a row of a BIDS table."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from ..tables import Row, check_weeks

log = logging.getLogger(__name__)

# The columns that may contain the age, in order of precedence. Those that name the scan come first, because a column
# such as gestational_age often holds the age at birth.
_AGE_COLUMNS = (
    *("scan_age", "scan_ga", "ga_scan", "ga_at_scan", "gestational_age_at_scan"),
    *("gestational_age", "gestational_weeks", "ga_weeks", "ga", "age"),
)
_WEEKS_PER_UNIT = {"week": 1.0, "wk": 1.0, "day": 1 / 7}
_WEEKS_AND_DAYS_PATTERN = re.compile(r"([0-9]+) *(?:w *\+?|\+) *([0-6]) *d?", re.IGNORECASE)
_MAX_AGE_DIFFERENCE_WEEKS = 1.0  # Two columns that differ by more are reported as a conflict.


def parse_weeks(row: Row, column_metadata: Mapping[str, Any]) -> float | None:
    """Return the age in weeks in `row`, or None if it has none. `column_metadata` is the table's sidecar.

    Raise `Refused` if the age is impossible. Log a warning if another column of `row` contradicts it.
    """
    used_column, used_weeks = None, None
    for column in filter(row.has_value, _AGE_COLUMNS):
        metadata = column_metadata.get(column)
        metadata = metadata if isinstance(metadata, dict) else {}
        # BIDS defines the age column in years, and it may be the mother's age.
        unit = str(metadata.get("Units", "years" if column == "age" else "weeks"))
        weeks_per_unit = next((weeks for name, weeks in _WEEKS_PER_UNIT.items() if name in unit.lower()), None)
        description = f"{metadata.get('LongName')} {metadata.get('Description')}".lower()
        is_birth_age = re.search("birth|delivery", description) and "scan" not in f"{column} {description}"
        if used_weeks is None and is_birth_age:
            log.warning("%s: %s is described as the age at birth, and is ignored", row.location, column)
        elif used_weeks is None and weeks_per_unit is None:
            message = '%s: %s is in %s and is ignored; if it is a gestational age, set "Units": "weeks" in the sidecar'
            log.warning(message, row.location, column, unit)
        elif weeks_per_unit and not is_birth_age:
            weeks = _parse_cell_weeks(row, column, weeks_per_unit)
            if used_weeks is None:
                used_column, used_weeks = column, check_weeks(row, column, weeks)
            elif abs(weeks - used_weeks) > _MAX_AGE_DIFFERENCE_WEEKS:
                message = "%s: using %s of %g weeks, not %s of %g weeks"
                log.warning(message, row.location, used_column, used_weeks, column, weeks)
    return used_weeks


def _parse_cell_weeks(row: Row, column: str, weeks_per_unit: float) -> float:
    """Return the age in `column`, which is a number of units or has the form 30+2 or 30w2d."""
    if weeks_and_days := _WEEKS_AND_DAYS_PATTERN.fullmatch(row[column]):
        return int(weeks_and_days[1]) + int(weeks_and_days[2]) / 7
    return weeks_per_unit * row.get_number(column)
