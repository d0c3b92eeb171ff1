"""The `commission` command."""

from typing import Annotated

from typer import Option, prompt

from ...proto import POSES_ADDRESS, Refused, Subscriber
from .options import ClientKeysDirectory

_LABEL_BY_RESULT = {True: "PASS", False: "FAIL", None: "NOT CHECKED"}


def run_commission(
    poses: Annotated[str, Option(help="The --poses address of a daemon that runs with --phantom.")] = POSES_ADDRESS,
    keys: ClientKeysDirectory = None,
) -> None:
    """Check a sequence's isocentre, axes, rotations and feedback loop with known movements of a phantom."""
    from ..scanner.commissioning.checks import run_checks
    from ..scanner.commissioning.procedure import collect_poses

    with Subscriber(poses, keys) as subscriber:
        subscriber.receive()  # fails before the first prompt if no daemon is running
        stages = collect_poses(subscriber, _prompt_operator)
    failure_count = 0
    for result in run_checks(stages):
        print(f"{result.name}: {_LABEL_BY_RESULT[result.passed]}: {result.description}")
        failure_count += result.passed is False
    if failure_count:
        raise Refused(f"{failure_count} of the checks failed")


def _prompt_operator(instruction: str) -> None:
    prompt(f"{instruction} Then press Enter", "", show_default=False)
