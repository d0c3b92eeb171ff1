"""Run `replay` with the stub tracker in forked processes, killing each at a random file operation until one finishes.

Usage: killed_batch.py OUTPUT_DIRECTORY REPLAY_ARGUMENT... It prints the number of processes that were killed.
"""

import os
import signal
import sys
from contextlib import suppress
from itertools import count
from random import Random

from offline_fixtures import StubTracker

from fetaltrack.tools.analysis import batch
from fetaltrack.tools.cli import main

TRIAL_COUNT = 6
MAX_OPERATION_COUNT = 90


def run_replay(output_directory, arguments):
    sys.argv = ["fetaltrack", "replay", *arguments, "--out", output_directory]
    with suppress(SystemExit):
        main()


def kill_at_operation(output_directory, operation_number):
    operation_numbers = count()

    def count_operation(event, arguments):
        is_file_operation = event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")
        if is_file_operation and str(arguments[0]).startswith(output_directory):
            is_read = event == "open" and arguments[1] == "r"
            if not is_read and next(operation_numbers) == operation_number:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_operation)


def run_trials(output_root, *arguments):
    batch._load_cached_tracker = lambda *_: StubTracker()
    run_replay(f"{output_root}/uninterrupted", arguments)
    random, kill_count = Random(0), 0
    for trial in range(TRIAL_COUNT):
        output_directory = f"{output_root}/trial-{trial}"
        for operation_number in *random.sample(range(MAX_OPERATION_COUNT), 2), None:
            if not (process_id := os.fork()):
                kill_at_operation(output_directory, operation_number)
                run_replay(output_directory, arguments)
                os._exit(0)
            kill_count += os.WIFSIGNALED(os.waitpid(process_id, 0)[1])
    print(kill_count)


if __name__ == "__main__":
    run_trials(*sys.argv[1:])
