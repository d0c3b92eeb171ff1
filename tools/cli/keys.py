"""The `fetaltrack keys` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from ...proto.keys import create_keys


def run_keys(
    daemon: Annotated[Path, Argument(help="The daemon's key directory. It is created if it does not exist.")],
    client: Annotated[Path, Argument(help="A new key directory for one client. Move it to the client's machine.")],
) -> None:
    """Create CURVE encryption keys for one client, and authorize that client with the daemon."""
    authorized_key_path = create_keys(daemon, client)
    print(f"start the daemon with --keys {daemon}, and the client with --keys {client}")
    print(f"to revoke this client's access, delete {authorized_key_path} and restart the daemon")
