"""The `monitor` command."""

import os
from typing import Annotated

from typer import Option

from ...proto import CONTROL_ADDRESS, POSES_ADDRESS
from ...proto.addresses import IMAGES_ADDRESS
from .console import initialize_service
from .options import BodyModelFile, ClientKeysDirectory

_NICENESS_INCREMENT = 10  # gives priority to a daemon that runs on the same cores


def run_monitor(
    poses: Annotated[str, Option(help="The address at which the daemon publishes poses.")] = POSES_ADDRESS,
    images: Annotated[str, Option(help="The address that was passed to `serve --images`.")] = IMAGES_ADDRESS,
    control: Annotated[
        str, Option(help="The address that was passed to `serve --control`, for the commands that select a twin.")
    ] = CONTROL_ADDRESS,
    port: Annotated[
        int, Option(min=0, max=65535, help="The HTTP port of the page, on loopback. 0 selects a free port.")
    ] = 5560,
    keys: ClientKeysDirectory = None,
    body: BodyModelFile = None,
) -> None:
    """Serve a web page that shows a running daemon's poses and status in the control room."""
    stop_event = initialize_service()
    if hasattr(os, "nice"):
        os.nice(_NICENESS_INCREMENT)

    from ...tracker.body.model import BodyModel
    from ..viewer.monitor import serve_monitor

    serve_monitor(poses, images, control, keys, port, BodyModel.load(body), stop_event)
