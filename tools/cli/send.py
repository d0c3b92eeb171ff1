"""The `fetaltrack send` command."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...proto import VOLUMES_ADDRESS, Sender, Volume
from .options import (
    SERIES_HELP,
    ClientKeysDirectory,
    GestationalWeeks,
    Isocentre,
    OneSeries,
    PatientPosition,
    SeriesName,
    SeriesNumber,
    Timeout,
    VolumesAddress,
)

# The interval between volumes if neither the input nor --tr gives a TR.
_DEFAULT_TR_S = 1.0


def run_send(
    path: Annotated[Path, Argument(help=SERIES_HELP)],
    volumes: VolumesAddress = VOLUMES_ADDRESS,
    tr: Annotated[
        float | None, Option(min=0.001, help="Seconds between volumes. The default is the input's TR, or else 1.")
    ] = None,
    weeks: GestationalWeeks = None,
    series: SeriesName = None,
    one_series: OneSeries = None,
    pick: SeriesNumber = None,
    patient_position: PatientPosition = None,
    isocentre: Isocentre = None,
    timeout: Timeout = 120.0,
    keys: ClientKeysDirectory = None,
) -> None:
    """Send a stored series to a running daemon, one volume per TR, as a scanner would."""
    from ..io.series import Overrides, open_series
    from .reading import create_progress_reader

    overrides = Overrides(series, tr, weeks, patient_position, isocentre)
    reader = create_progress_reader(open_series(path, one_series, pick), overrides, "sending")
    with Sender(volumes, timeout, keys) as sender:
        send_time_s = 0.0
        for volume in (item for item in reader if isinstance(item, Volume)):
            # A late volume shifts the schedule, because a burst to catch up would make the daemon skip volumes.
            now_s = time.monotonic()
            send_time_s = max(send_time_s, now_s)
            time.sleep(send_time_s - now_s)
            if not sender.send(volume):
                raise ConnectionError(f"the daemon at {volumes} disconnected before volume {volume.index}")
            send_time_s += volume.tr_s or _DEFAULT_TR_S
    reader.raise_if_errors()
