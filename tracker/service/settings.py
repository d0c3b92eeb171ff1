"""The daemon's settings, which correspond to the options of `fetaltrack serve`."""

from dataclasses import dataclass, field
from pathlib import Path

from ...proto import POSES_ADDRESS, VOLUMES_ADDRESS
from .access import AccessPolicy


@dataclass(frozen=True, kw_only=True)
class DaemonSettings:
    """The addresses and options of a daemon. A port whose address is None is not opened."""

    volumes: str = VOLUMES_ADDRESS
    """ZeroMQ address at which volumes are received."""
    poses: str = POSES_ADDRESS
    """ZeroMQ address at which poses, errors and status messages are published."""
    connect: bool = False
    """Whether to connect to a publisher at `volumes` instead of binding that address."""
    control: str | None = None
    """ZeroMQ address at which commands are received."""
    pull: str | None = None
    """Plain TCP address at which pull requests are served."""
    images: str | None = None
    """ZeroMQ address at which tracked volumes are published."""
    metrics: str | None = None
    """Plain TCP address at which the health check and Prometheus metrics are served over HTTP."""
    deadline_s: float | None = None
    """Time for which a prescription is valid. If it is None, the TR of the series is used."""
    record: Path | None = None
    """Directory in which to create a recording."""
    access: AccessPolicy = field(default_factory=AccessPolicy)
    announce: bool = False
    """Whether to print the engine name and the bound addresses as JSON to standard output when ready."""
