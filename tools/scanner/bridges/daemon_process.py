"""The daemon as a child process of a bridge, for `bridge --serve`."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Event, Thread

from ....proto import Refused
from ...local_daemon import SERVE_COMMAND


@contextmanager
def run_daemon_process(serve_options: Sequence[str], stop_event: Event) -> Iterator[str]:
    """Run `fetaltrack serve` with `serve_options`, and yield the address at which it receives volumes.

    The daemon stops when the block ends or `stop_event` is set, and `stop_event` is set when the daemon exits. Raise
    `Refused` if the daemon does not start or exits with an error. Its log goes to this process's standard error.
    """
    with subprocess.Popen([*SERVE_COMMAND, *serve_options], stdout=subprocess.PIPE, text=True) as process:

        def stop_bridge_after_daemon() -> None:
            process.wait()
            stop_event.set()

        def stop_daemon_after_bridge() -> None:
            stop_event.wait()
            process.terminate()

        for monitor in stop_bridge_after_daemon, stop_daemon_after_bridge:
            Thread(target=monitor, daemon=True).start()
        try:
            yield _read_volumes_address(process, echo="--announce" in serve_options)
        finally:
            stop_event.set()
    if process.returncode:
        raise Refused(f"the daemon exited with status {process.returncode}; see its messages above")


def _read_volumes_address(process: subprocess.Popen[str], echo: bool) -> str:
    """Wait for the announcement of the daemon `process`, print it if `echo`, and return the volume port's address."""
    for line in process.stdout or ():
        is_announcement = line.startswith("{")
        if echo or not is_announcement:
            sys.stdout.write(line)
            sys.stdout.flush()
        if is_announcement:
            return json.loads(line)["addresses"]["volumes"].replace("//0.0.0.0:", "//127.0.0.1:")
    raise Refused("the daemon did not start; see its messages above")
