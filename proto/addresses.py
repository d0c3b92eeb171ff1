"""Default addresses and address parsing. All ports, including the plain TCP ones, use ZeroMQ's address syntax."""

import re

from .errors import AddressError

VOLUMES_ADDRESS = "tcp://127.0.0.1:5555"
POSES_ADDRESS = "tcp://127.0.0.1:5556"
CONTROL_ADDRESS = "tcp://127.0.0.1:5557"
IMAGES_ADDRESS = "tcp://127.0.0.1:5559"

_LOOPBACK_PATTERN = re.compile(r"ipc://.*|(tcp://)?(127(\.[0-9]{1,3}){3}|localhost|lo):[^:;]*")
_TCP_PATTERN = re.compile(r"(?:tcp://)?(?P<host>[\w.-]+|\*):(?P<port>[0-9]{1,5}|\*)")
_MAX_PORT = 65535


def is_loopback_address(address: str) -> bool:
    """Return True if `address` is accessible only from this machine.

    Host names are not resolved, so every name other than `localhost` counts as remote.
    """
    return bool(_LOOPBACK_PATTERN.fullmatch(address))


def parse_tcp_address(address: str) -> tuple[str, int]:
    """Return the host and port of `address` for a plain TCP socket.

    The host `*` becomes 0.0.0.0 (all interfaces), and the port `*` becomes 0 (any free port).
    """
    if match := _TCP_PATTERN.fullmatch(address):
        host = "0.0.0.0" if match["host"] == "*" else match["host"]
        port = 0 if match["port"] == "*" else int(match["port"])
        if port <= _MAX_PORT:
            return host, port
    raise AddressError(f"{address} is not an address of the form tcp://HOST:PORT, such as tcp://127.0.0.1:5558")
