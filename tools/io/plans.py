"""Reader for slice plans in TOML files."""

import tomllib
from dataclasses import fields
from pathlib import Path

from ...proto import FileFormatError, Plan
from ...proto.wire import parse_plan
from .errors import wrap_errors


def read_plan(path: Path) -> Plan:
    """Return the plan in the TOML file `path`. Raise `Refused` if a setting is unknown or invalid."""
    with wrap_errors(str(path)):
        settings = tomllib.loads(path.read_text("utf-8-sig"))
        # Unlike in a message, an unknown key is an error: a misspelt setting would silently misplace the slices.
        known_names = [field.name for field in fields(Plan)]
        stacks = settings.get("stacks")
        tables = [settings, *stacks] if isinstance(stacks, list) else [settings]
        used_names = {name for table in tables if isinstance(table, dict) for name in table}
        if unknown_names := sorted(used_names.difference(known_names)):
            raise FileFormatError(
                f"a plan has no setting {', '.join(unknown_names)}; the settings are {', '.join(known_names)}"
            )
        return parse_plan(settings)
