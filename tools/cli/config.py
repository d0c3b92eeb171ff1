"""The `--config` option, which reads a command's options from a TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, get_args, get_type_hints

from typer import Context, Option

from ...proto import Refused
from ..io.errors import wrap_errors


def _load_option_defaults(context: Context, path: Path | None) -> None:
    """Use the values in the TOML file `path` as the option defaults of `context`, with paths relative to that file."""
    if path is None:
        return
    with wrap_errors(f"{path} is not TOML in UTF-8"):
        values = tomllib.loads(path.read_text("utf-8-sig"))
    options = {option.name: option for option in context.command.params if option.name != "config"}
    type_hints = get_type_hints(context.command.callback)
    context.default_map = {}
    for name, value in values.items():
        option = options.get(name)
        if option is None:
            raise Refused(f"{path}: there is no option {name!r}; the options are {', '.join(map(str, options))}")
        if isinstance(value, dict) or isinstance(value, list) != option.multiple:
            raise Refused(f"{path}: {name} takes {'a list' if option.multiple else 'one value'}, not {value!r}")
        if value == "":  # treated as unset, because as a path it would resolve to the file's own directory
            continue
        if Path in get_args(type_hints[name]):
            context.default_map[name] = path.parent / str(value)
        else:
            context.default_map[name] = [str(item) for item in value] if option.multiple else str(value)


ConfigFile = Annotated[
    Path | None,
    Option(
        callback=_load_option_defaults,
        is_eager=True,
        help="A TOML file with values for these options. The command line takes precedence.",
    ),
]
