"""The `fetaltrack control` command."""

import json
from typing import Annotated

import numpy as np
from typer import Argument, Option

from ...proto import CONTROL_ADDRESS, Control, send_control
from ...proto.control import Command
from ...proto.wire import convert_to_dict
from ..io.plans import read_plan
from .options import ClientKeysDirectory, PlanFile

_COMMAND_HELP = (
    "`plan` sets the slice plan, `reference` requests a new reference volume, `reset` ends the series,"
    " `follow` selects the twin to track, and `status` changes nothing."
)
_NEAR_HELP = "For `follow`: a position near the brain of the twin to track, in LPS mm."


def run_control(
    command: Annotated[Command, Argument(help=_COMMAND_HELP)],
    plan: PlanFile = None,
    near: Annotated[tuple[float, float, float] | None, Option(help=_NEAR_HELP)] = None,
    address: Annotated[str, Option("--control", help="The daemon's --control address.")] = CONTROL_ADDRESS,
    keys: ClientKeysDirectory = None,
) -> None:
    """Send a command to a running daemon, and print the daemon's status as JSON."""
    message = Control(command, read_plan(plan) if plan else None, np.array(near) if near else None)
    status = send_control(message, address, keys=keys)
    print(json.dumps(convert_to_dict(status)))
