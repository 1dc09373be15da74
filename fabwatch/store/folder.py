"""Finds and locks the state folder, and handles the files in it that are damaged or too new."""

import errno
import fcntl
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from fabwatch.util.errors import FabwatchError, InputError

SYSTEM = Path("/var/lib/fabwatch")
TOKEN = "token"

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
