"""Finds and locks the state folder, and handles the files in it that are damaged or too new."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fabwatch.util.errors import FabwatchError, InputError

SYSTEM = Path("/var/lib/fabwatch")
TOKEN = "token"
_ADDRESS = "address"
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

log = logging.getLogger(__name__)


def default_folder() -> Path:
    """Return the state folder for a config that sets no `state_dir`."""
    if base := os.environ.get("XDG_STATE_HOME"):
        return Path(base) / "fabwatch"
    if given := os.environ.get("STATE_DIRECTORY"):  # systemd sets this.
        return Path(given.partition(":")[0])
    return SYSTEM if os.geteuid() == 0 else Path("~/.local/state/fabwatch").expanduser()


def lock(folder: Path) -> int | None:
    """Lock the folder itself, which needs no disk space, and return the locked descriptor."""
    try:
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return None
        raise InputError(
            f"state_dir {folder}: {error.strerror}; set state_dir to a folder that can be written"
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise FabwatchError(
            f"another fabwatch is using {folder}; stop it, or give this one its own state_dir"
        ) from None
    return descriptor


@contextmanager
def listening(folder: Path, host: str, port: int) -> Iterator[None]:
    """Record where the folder's daemon listens. The file is locked for as long as that is true."""
    path = folder / _ADDRESS
    with ExitStack() as stack:
        try:
            path.unlink(missing_ok=True)
            file = stack.enter_context(path.open("xb", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX)
            found = socket.getaddrinfo(_WILDCARDS.get(host, host), port, type=socket.SOCK_STREAM)
            file.write(b"".join(_address_line(x[4][0], port) for x in found))
        except OSError as error:
            log.warning("cannot write %s: %s. Commands need --token-file", path, error.strerror)
        yield


def listens_at(folder: Path, ip: str, port: int) -> bool:
    """Whether the folder's daemon is running, and is what answers at this address."""
    with suppress(OSError), (folder / _ADDRESS).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return _address_line(ip, port) in file
    return False


def _address_line(ip: object, port: int) -> bytes:
    # Hosts may share a home folder, and each has a loopback of its own.
    return f"{socket.gethostname()} {ip} {port}\n".encode()


def sync(folder: Path) -> None:
    """Flush the folder, so that new file names survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refuse_newer(path: Path, version: int, known: int) -> None:
    if version > known:
        raise FabwatchError(
            f"{path} has format {version}, from a newer fabwatch; this one reads up to {known}."
            " Upgrade it, or give it another state_dir"
        )


def set_aside(path: Path, reason: object, loss: str) -> None:
    """Rename a damaged file, with any SQLite journal that it has, and log what is lost."""
    suffix = f".damaged-{time.time_ns() // 1000}"
    try:
        for part in (Path(f"{path}{x}") for x in ("-journal", "-wal", "-shm", "")):
            if part.exists():
                part.rename(part.with_name(part.name.replace(path.name, path.name + suffix)))
    except OSError as error:
        raise FabwatchError(f"{path} is damaged, and cannot be moved: {error.strerror}") from None
    log.error("%s is damaged (%s). It is now %s; %s", path, reason, path.name + suffix, loss)
