"""The `bridge` commands, which forward a scanner's DICOM, MRD or vSend images to the daemon."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ...proto import VOLUMES_ADDRESS, Refused, Sender
from .console import create_app, initialize_service
from .options import (
    AllowedAddresses,
    ClientKeysDirectory,
    GestationalWeeks,
    Insecure,
    Isocentre,
    PatientPosition,
    Timeout,
    VolumesAddress,
)

if TYPE_CHECKING:
    from ..scanner.bridges.forwarder import VolumeForwarder

app = create_app(help="Forward a scanner's images to a daemon.", no_args_is_help=True)
ListenAddress = Annotated[str, Option(help="The TCP address at which to accept the scanner's connection.")]
DescriptionFilter = Annotated[
    str | None, Option(help="Forward only series whose description contains this text, ignoring case.")
]
Serve = Annotated[bool, Option("--serve", help="Also start the daemon, and stop it when the bridge stops.")]
ServeOptions = Annotated[
    list[str] | None,
    Argument(metavar="SERVE_OPTIONS", help="With --serve: the options of `serve`, after a separate `--`."),
]


def _get_serve_options(serve: bool, serve_options: list[str] | None, volumes: str) -> list[str] | None:
    """Return the daemon's options from the command's parameters of the same names, or None without `serve`."""
    if not serve:
        if serve_options:
            raise Refused(f"unexpected argument {serve_options[0]}; options for the daemon require --serve")
        return None
    # The default address is not passed on, because it would override the daemon's --config file.
    return [*(["--volumes", volumes] if volumes != VOLUMES_ADDRESS else []), *(serve_options or [])]


@contextmanager
def _open_forwarder(
    serve_options: list[str] | None,
    named: str | None,
    volumes: str,
    timeout: float,
    keys: Path | None,
    weeks: float | None,
    patient_position: str | None,
    isocentre: tuple[float, float, float] | None,
) -> Iterator[tuple[VolumeForwarder, Event]]:
    """Yield a forwarder to the daemon and the event that stops the bridge, and log skipped input on exit.

    If `serve_options` is not None, start a daemon with them. The other parameters are the options of the same names.
    """
    from ..io.series import Overrides
    from ..scanner.bridges.daemon_process import run_daemon_process
    from ..scanner.bridges.forwarder import VolumeForwarder

    overrides = Overrides(gestational_weeks=weeks, patient_position=patient_position, isocentre_lps_mm=isocentre)
    with ExitStack() as resources:
        stop_event = None
        if serve_options is not None:
            stop_event = initialize_service()
            volumes = resources.enter_context(run_daemon_process(serve_options, stop_event))
        forwarder = VolumeForwarder(resources.enter_context(Sender(volumes, timeout, keys)), overrides, named)
        # Until here, a signal must be able to interrupt the wait for an external daemon.
        yield forwarder, stop_event or initialize_service()
        forwarder.log_skip_summary()


@app.command("dicom")
def run_dicom_bridge(
    directory: Annotated[Path, Argument(exists=True, file_okay=False, help="The scanner's export directory.")],
    named: DescriptionFilter = None,
    volumes: VolumesAddress = VOLUMES_ADDRESS,
    weeks: GestationalWeeks = None,
    patient_position: PatientPosition = None,
    isocentre: Isocentre = None,
    timeout: Timeout = 120.0,
    keys: ClientKeysDirectory = None,
    serve: Serve = False,
    serve_options: ServeOptions = None,
) -> None:
    """Forward new DICOM files from a real-time export directory. Existing files are ignored."""
    from ..scanner.bridges.dicom import watch_directory

    options = _get_serve_options(serve, serve_options, volumes)
    with _open_forwarder(options, named, volumes, timeout, keys, weeks, patient_position, isocentre) as (
        forwarder,
        stop,
    ):
        watch_directory(directory, forwarder, stop)


@app.command("mrd")
def run_mrd_bridge(
    listen: ListenAddress = "tcp://127.0.0.1:9002",
    named: DescriptionFilter = None,
    send_back: Annotated[
        bool, Option("--send-back", help="Return every image, for a reconstruction that expects them.")
    ] = False,
    allow: AllowedAddresses = None,
    insecure: Insecure = False,
    volumes: VolumesAddress = VOLUMES_ADDRESS,
    weeks: GestationalWeeks = None,
    timeout: Timeout = 120.0,
    keys: ClientKeysDirectory = None,
    serve: Serve = False,
    serve_options: ServeOptions = None,
) -> None:
    """Forward an MRD image stream, as sent by FIRE, OpenRecon and Gadgetron."""
    from ...tracker.service.access import AccessPolicy
    from ..scanner.bridges.listener import serve_connections
    from ..scanner.bridges.mrd import receive_mrd_images

    options = _get_serve_options(serve, serve_options, volumes)
    with _open_forwarder(options, named, volumes, timeout, keys, weeks, None, None) as (forwarder, stop):
        serve_connections(
            listen,
            AccessPolicy(None, allow or (), insecure),
            partial(receive_mrd_images, send_back=send_back),
            forwarder,
            stop,
        )


@app.command("vsend")
def run_vsend_bridge(
    listen: ListenAddress = "tcp://127.0.0.1:15000",
    named: DescriptionFilter = None,
    allow: AllowedAddresses = None,
    insecure: Insecure = False,
    volumes: VolumesAddress = VOLUMES_ADDRESS,
    weeks: GestationalWeeks = None,
    patient_position: PatientPosition = None,
    isocentre: Isocentre = None,
    timeout: Timeout = 120.0,
    keys: ClientKeysDirectory = None,
    serve: Serve = False,
    serve_options: ServeOptions = None,
) -> None:
    """Forward a vSend image stream."""
    from ...tracker.service.access import AccessPolicy
    from ..io.vsend import read_vsend_images
    from ..scanner.bridges.listener import serve_connections

    options = _get_serve_options(serve, serve_options, volumes)
    with _open_forwarder(options, named, volumes, timeout, keys, weeks, patient_position, isocentre) as (
        forwarder,
        stop,
    ):
        serve_connections(listen, AccessPolicy(None, allow or (), insecure), read_vsend_images, forwarder, stop)
