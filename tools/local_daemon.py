"""A daemon subprocess on free loopback ports with connected clients, for demos, evaluations, benchmarks and tests."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from threading import Thread
from typing import Any, Self

from ..proto import Error, Pose, Refused, Sender, Status, Subscriber, Volume

ANY_PORT = "tcp://127.0.0.1:*"
"""An address that binds a free loopback port."""
SERVE_COMMAND = sys.executable, "-P", "-m", f"{__package__}.cli", "serve", "--announce"
"""The command that starts this installation's daemon, which prints its addresses when it is ready."""
# Time without any message, including the periodic status, after which the daemon is considered unresponsive.
_RECEIVE_TIMEOUT_S = 60


class LocalDaemon:
    """A context manager that runs `fetaltrack serve` and connects a `sender` and a `subscriber` to it."""

    def __init__(self, *options: str, keys: Path | None = None) -> None:
        """Store the command-line `options` for `serve`, and the key directory `keys` for the clients."""
        self._options = options
        self._keys = keys
        self.log: list[str] = []
        """The lines that the daemon has written to standard error."""

    def __enter__(self) -> Self:
        command = [*SERVE_COMMAND, "--volumes", ANY_PORT, "--poses", ANY_PORT, *self._options]
        with ExitStack() as resources:
            self.process = resources.enter_context(subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True))
            self._log_reader = Thread(target=self.log.extend, args=(self.process.stderr,))
            self._log_reader.start()  # a full pipe would block the daemon
            resources.callback(self._stop_process)
            announcement = self._wait_until_ready()
            self.engine: str = announcement["engine"]
            self.addresses: dict[str, str] = announcement["addresses"]
            self.ready_at = time.perf_counter()
            self.subscriber = resources.enter_context(Subscriber(self.addresses["poses"], self._keys))
            if "--connect" not in self._options:
                self.sender = resources.enter_context(Sender(self.addresses["volumes"], keys=self._keys))
            self.subscriber.receive(_RECEIVE_TIMEOUT_S)  # the first status confirms that the subscription is active
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def receive_reply(self) -> Pose | Error:
        """Return the next pose or error that the daemon publishes, skipping status messages."""
        while True:
            reply = self.subscriber.receive(_RECEIVE_TIMEOUT_S)
            if not isinstance(reply, Status):
                return reply

    def track_volume(self, volume: Volume) -> tuple[Pose, float]:
        """Send `volume`, and return its pose and the round-trip time in ms, including encoding and decoding.

        Raise `Refused` if the daemon replies with an error.
        """
        start = time.perf_counter()
        self.sender.send(volume)
        reply = self.receive_reply()
        if isinstance(reply, Error):
            raise Refused(reply.reason)
        return reply, 1000 * (time.perf_counter() - start)

    def _wait_until_ready(self) -> dict[str, Any]:
        """Return the JSON that `--announce` prints. Raise `Refused` with the log if the daemon exits before that."""
        if self.process.stdout and (line := self.process.stdout.readline()):
            return json.loads(line)
        self._log_reader.join()
        raise Refused(f"the daemon did not start:\n{''.join(self.log)}")

    def _stop_process(self) -> None:
        self.process.terminate()
        self.process.wait()
        self._log_reader.join()
