"""The `serve` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ...proto import POSES_ADDRESS, VOLUMES_ADDRESS
from ...proto.addresses import IMAGES_ADDRESS
from ..io.plans import read_plan
from .config import ConfigFile
from .console import initialize_service
from .options import AllowedAddresses, BodyModelFile, EngineName, Insecure, ModelDirectory, PlanFile, VolumesAddress


def _parse_optional_directory(text: str) -> Path | None:
    """Return None if `text` is empty, as from an unset shell variable, instead of the working directory."""
    return Path(text) if text else None


def run_serve(
    volumes: VolumesAddress = VOLUMES_ADDRESS,
    poses: Annotated[str, Option(help="The address at which poses, errors and status are published.")] = POSES_ADDRESS,
    connect: Annotated[
        bool, Option("--connect", help="Connect to a publisher at --volumes instead of binding that address.")
    ] = False,
    control: Annotated[
        str | None, Option(help="Accept commands at this address, such as tcp://127.0.0.1:5557.")
    ] = None,
    pull: Annotated[
        str | None, Option(help="Serve prescriptions over plain TCP at this address, such as tcp://127.0.0.1:5558.")
    ] = None,
    images: Annotated[
        str | None, Option(help=f"Publish each tracked volume for `monitor` at this address, such as {IMAGES_ADDRESS}.")
    ] = None,
    metrics: Annotated[
        str | None,
        Option(help="Serve /health and Prometheus /metrics over HTTP at this address, such as tcp://127.0.0.1:5561."),
    ] = None,
    plan: PlanFile = None,
    phantom: Annotated[
        bool, Option("--phantom", help="Track any rigid object instead of a fetus. Use this only for commissioning.")
    ] = False,
    deadline: Annotated[
        float | None,
        Option(min=0.001, help="Seconds after a volume arrives until its prescription expires. The default is one TR."),
    ] = None,
    record: Annotated[
        Path | None,
        Option(
            parser=_parse_optional_directory,
            metavar="PATH",
            help="Record volumes, commands and poses to a new file in this directory.",
        ),
    ] = None,
    model: ModelDirectory = None,
    body: BodyModelFile = None,
    engine: EngineName = "auto",
    keys: Annotated[
        Path | None,
        Option(help="The daemon's key directory from `keys`. The ZeroMQ ports then accept only the clients in it."),
    ] = None,
    allow: AllowedAddresses = None,
    insecure: Insecure = False,
    announce: Annotated[
        bool, Option("--announce", help="When ready, print the engine and the addresses as one line of JSON.")
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Run the daemon, which receives volumes and publishes poses and slice prescriptions."""
    stop = initialize_service()

    from ...tracker import load_tracker
    from ...tracker.service.access import AccessPolicy
    from ...tracker.service.loop import run_daemon
    from ...tracker.service.settings import DaemonSettings

    settings = DaemonSettings(
        volumes=volumes,
        poses=poses,
        connect=connect,
        control=control,
        pull=pull,
        images=images,
        metrics=metrics,
        deadline_s=deadline,
        record=record,
        access=AccessPolicy(keys, allow or (), insecure),
        announce=announce,
    )
    tracker = load_tracker(model, engine, body)
    tracker.is_phantom_mode = phantom
    if plan:
        tracker.plan = read_plan(plan)
    run_daemon(tracker, settings, stop)
