"""ZeroMQ CURVE keys. The daemon and each client have a directory with their key pair and their peers' public keys."""

import shutil
from pathlib import Path

from zmq.auth import create_certificates, load_certificate
from zmq.sugar import Socket

from .errors import KeyFileError

# The subdirectory of the daemon's key directory that contains the public keys of the authorized clients.
CLIENTS_DIRECTORY = "clients"
# The length of a key in the Z85 encoding.
_KEY_LENGTH_BYTES = 40


def create_keys(daemon_directory: Path, client_directory: Path) -> Path:
    """Create a key pair in `client_directory`, and one in `daemon_directory` if it has none, and exchange public keys.

    Return the path of the client's public key in `daemon_directory`. Deleting that file revokes the client's access.
    """
    authorized_key_path = daemon_directory / CLIENTS_DIRECTORY / f"{client_directory.resolve().name}.key"
    for path in authorized_key_path, client_directory / "client.key_secret", client_directory / "daemon.key":
        if path.exists():
            raise KeyFileError(f"{path} exists; use a new directory with a unique name for each client")
    if client_directory.resolve() == daemon_directory.resolve():
        raise KeyFileError("the client directory is copied to another machine, so it must differ from the daemon's")
    for directory, name in (daemon_directory, "daemon"), (client_directory, "client"):
        secret_key_path = directory / f"{name}.key_secret"
        if not secret_key_path.exists():
            directory.mkdir(0o700, parents=True, exist_ok=True)
            secret_key_path.touch(0o600)  # Restrict the permissions before the secret is written.
            create_certificates(directory, name)
    authorized_key_path.parent.mkdir(exist_ok=True)
    shutil.copy(client_directory / "client.key", authorized_key_path)
    shutil.copy(daemon_directory / "daemon.key", client_directory)
    return authorized_key_path


def configure_curve_server(socket: Socket, key_directory: Path) -> None:
    """Make `socket` a CURVE server with the daemon's key pair from `key_directory`."""
    socket.curve_publickey, socket.curve_secretkey = _load_key_file(key_directory / "daemon.key_secret")
    socket.curve_server = True


def configure_curve_client(socket: Socket, key_directory: Path) -> None:
    """Make `socket` a CURVE client with the client's key pair and the daemon's public key from `key_directory`."""
    socket.curve_publickey, socket.curve_secretkey = _load_key_file(key_directory / "client.key_secret")
    socket.curve_serverkey, _ = _load_key_file(key_directory / "daemon.key")


def _load_key_file(path: Path) -> tuple[bytes, bytes]:
    """Return the public and the secret key in `path`. The secret key is empty for a public key file."""
    try:
        public_key, secret_key = load_certificate(path)
    except (OSError, ValueError) as error:
        raise KeyFileError(f"cannot read the key {path}; create it with `fetaltrack keys`") from error
    secret_key = secret_key or b""
    required_keys = [public_key, secret_key] if path.suffix == ".key_secret" else [public_key]
    if any(len(key) != _KEY_LENGTH_BYTES for key in required_keys):
        raise KeyFileError(f"the key {path} is damaged; create new keys with `fetaltrack keys`")
    return public_key, secret_key
