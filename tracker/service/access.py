"""Access control for the ports of the daemon and the bridges."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path

from ...proto import AddressError
from ...proto.addresses import is_loopback_address


@dataclass(frozen=True)
class AccessPolicy:
    """The values of the options `--keys`, `--allow` and `--insecure`."""

    keys: Path | None = None
    """The daemon's key directory, which protects ZeroMQ ports."""
    allow: Sequence[str] = ()
    """The IP addresses and networks that may connect to plain TCP ports. If it is empty, every peer may."""
    insecure: bool = False
    """Whether a non-loopback address may be bound without access control."""

    def __post_init__(self) -> None:
        for network in self.allow:
            try:
                ip_network(network, strict=False)
            except ValueError:
                message = f"--allow takes an IP address or a network like 10.0.0.0/24, not {network!r}"
                raise AddressError(message) from None

    def check_zeromq(self, address: str) -> None:
        """Raise `AddressError` if a ZeroMQ socket must not be bound to `address`."""
        self._check_address(address, is_protected=self.keys is not None, option="--keys")

    def check_tcp(self, address: str) -> None:
        """Raise `AddressError` if a plain TCP socket must not be bound to `address`."""
        self._check_address(address, is_protected=bool(self.allow), option="--allow")

    def is_peer_allowed(self, host: str) -> bool:
        """Return whether the IP address `host` may connect to a plain TCP port."""
        return not self.allow or any(ip_address(host) in ip_network(network, strict=False) for network in self.allow)

    def _check_address(self, address: str, is_protected: bool, option: str) -> None:
        if not (is_protected or self.insecure or is_loopback_address(address)):
            message = f"{address} is not a loopback address; restrict access with {option}, or pass --insecure"
            raise AddressError(message)
