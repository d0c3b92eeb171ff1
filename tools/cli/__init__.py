"""The `fetaltrack` command and its registry of subcommands.

Each subcommand imports its heavy dependencies only when it runs, which keeps `--help` fast.
"""

import os
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

from typer import Exit, Option

# This must be set before NumPy is imported. The matrices are small, so more BLAS threads give no speed-up, and on a
# loaded machine they make the linear algebra several times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from . import bridge
from .console import create_app, run_app

# The command `a-b` is the function `run_a_b` in the module `a_b`. The keys are the panel titles in `--help`.
_COMMAND_MODULES_BY_PANEL = {
    "Live": ("serve", "monitor", "control", "commission", "send", "keys", "demo", "doctor"),
    "Offline": ("replay", "movement", "report", "fit", "measure", "meshes"),
    "Network": ("simulate", "train", "label", "learn_atlas", "calibrate", "evaluate", "compare"),
    "Body model": ("learn_priors", "learn_body", "import_body", "evaluate_body"),
}

app = create_app(
    help="Real-time fetal pose estimation from EPI volumes, for prospective motion correction."
    " Research software, not a medical device.",
    no_args_is_help=True,
)
for panel_title, module_names in _COMMAND_MODULES_BY_PANEL.items():
    for module_name in module_names:
        command_function = getattr(import_module(f".{module_name}", __package__), f"run_{module_name}")
        app.command(module_name.replace("_", "-"), rich_help_panel=panel_title)(command_function)
app.add_typer(bridge.app, name="bridge", rich_help_panel="Live")


def _print_version(is_requested: bool) -> None:
    """Print the package version and exit if `is_requested`."""
    if is_requested:
        print(f"fetaltrack {version('fetaltrack')}")
        raise Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Declare the options that precede a subcommand. Their callbacks do the work."""


def main() -> None:
    """Run the `fetaltrack` command with the arguments in `sys.argv`."""
    run_app(app)
