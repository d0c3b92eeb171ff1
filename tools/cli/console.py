"""Terminal behaviour common to all commands: one-line errors, logging, progress bars and tables."""

import logging
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from ...proto import Refused

# The package extra that installs each optional module.
_EXTRA_BY_MODULE = {
    "torch": "train",
    "onnx": "train",
    "onnxscript": "train",
    "trimesh": "body",
    "smplx": "bench",
    "pgmpy": "bench",
    "psutil": "bench",
    "SimpleITK": "bench",
}

# Markup is disabled so that square brackets in a user's path are printed literally.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)


def create_app(**settings: Any) -> typer.Typer:
    """Return a Typer application with the project's defaults and the additional keyword arguments in `settings`."""
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown", **settings)


def run_app(app: typer.Typer) -> None:
    """Run `app`. An error that the user can correct exits with status 1 and a one-line message, not a traceback."""
    logging.getLogger("pydicom").setLevel(logging.CRITICAL)  # Its messages can quote patient data from DICOM headers.
    try:
        app()
    except (Refused, OSError) as error:
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        sys.exit("error: Numba has no writable cache directory; set NUMBA_CACHE_DIR to a writable directory")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_BY_MODULE:
            raise
        extra = _EXTRA_BY_MODULE[error.name]
        sys.exit(f'error: this command requires {error.name}; in the checkout, run pip install ".[{extra}]"')


def initialize_service() -> Event:
    """Configure logging for a long-running command, and return an event that SIGTERM and SIGINT set."""
    stop_event = Event()
    for signal_number in signal.SIGTERM, signal.SIGINT:
        # A handler runs in the main thread, which may hold the event's lock. Setting the event there could deadlock.
        signal.signal(signal_number, lambda *_: Thread(target=stop_event.set).start())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fetaltrack").setLevel(logging.INFO)
    return stop_event


def print_message(message: str) -> None:
    """Print `message` to stderr, without line wrapping."""
    stderr.print(message, soft_wrap=True)


def print_error(message: str) -> None:
    """Print `message` to stderr as a non-fatal error."""
    print_message(f"error: {message}")


class BatchErrorHandler:
    """Reports and counts the errors of individual inputs, so that a batch continues with the remaining inputs."""

    def __init__(self) -> None:
        """Start with no failures."""
        self.failure_count = 0

    @contextmanager
    def catch_errors(self, input_name: object) -> Iterator[None]:
        """Catch a `Refused` or `OSError` in the block, print it after `input_name`, and increment `failure_count`."""
        try:
            yield
        except (Refused, OSError) as error:
            self.report_error(f"{input_name}: {error}")

    def report_error(self, message: str) -> None:
        """Print `message`, and increment `failure_count`."""
        self.failure_count += 1
        print_error(message)


def show_progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` while showing a progress bar named `label` on stderr. `total` defaults to the length of `items`."""
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=stderr) as progress_bar:
        yield from progress_bar.track(items, total, description=label)


def print_metrics_table(row_header: str, columns: dict[str, dict[str, float]]) -> None:
    """Print `columns`, which maps column names to metrics by row name, to 3 decimals.

    `row_header` is the title of the column of row names. A metric that a column lacks is left blank.
    """
    table = Table(row_header, *columns)
    row_names = dict.fromkeys(row_name for column in columns.values() for row_name in column)
    for row_name in row_names:
        cells = (f"{round(column[row_name], 3):g}" if row_name in column else "" for column in columns.values())
        table.add_row(row_name, *cells)
    stdout.print(table)
