"""A vSend bridge subprocess, to which the benchmark sends volumes as a scanner does."""

import re
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Thread

import numpy as np

from ..proto import Refused, Volume
from ..proto.addresses import parse_tcp_address
from ..proto.transforms import LPS_FROM_RAS
from ..tools import cli
from ..tools.io.vsend import HEADER_DTYPE
from ..tools.local_daemon import ANY_PORT


class VsendSender:
    """Writes volumes as vSend records to the TCP `connection`."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, volume: Volume) -> None:
        """Send `volume`, in 16 bits if its voxels are integers and otherwise as float32."""
        is_integer = np.issubdtype(volume.data.dtype, np.integer)
        header = np.zeros((), HEADER_DTYPE)
        header["magic"], header["version"], header["image_type"], header["little_endian"] = b"ERTI", 4, b"3Dt", True
        header["series_uid"], header["counter"] = volume.series.encode(), volume.index
        header["data_type"] = b"uint16_t" if is_integer else b"float32_t"
        header["shape"], header["ras_from_voxel"] = volume.data.shape, LPS_FROM_RAS @ volume.lps_from_voxel
        header["tr_ms"] = round(1000 * (volume.tr_s or 0))
        voxels = np.maximum(volume.data, 0).astype("<u2" if is_integer else "<f4")
        self._connection.sendall(header.tobytes() + voxels.tobytes("F"))


@contextmanager
def start_vsend_bridge(volumes_address: str) -> Iterator[VsendSender]:
    """Run `fetaltrack bridge vsend` for the daemon at `volumes_address`, and yield a sender that is connected to it."""
    command = [sys.executable, "-P", "-m", cli.__name__, "bridge", "vsend"]
    command += ["--listen", ANY_PORT, "--volumes", volumes_address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log_reader = Thread(target=process.stderr.read)
        try:
            address = _wait_for_address(process.stderr)
            log_reader.start()  # a full pipe would block the bridge
            with socket.create_connection(parse_tcp_address(address)) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                yield VsendSender(connection)
        finally:
            process.terminate()
            if log_reader.is_alive():
                log_reader.join()


def _wait_for_address(log_lines: Iterable[str]) -> str:
    """Return the address in the bridge's `log_lines`. Raise `Refused` with the log if it ends without one."""
    earlier_lines = []
    for line in log_lines:
        if match := re.search(r"listening at (tcp://\S+)", line):
            return match[1]
        earlier_lines.append(line)
    raise Refused(f"the bridge did not start:\n{''.join(earlier_lines)}")
