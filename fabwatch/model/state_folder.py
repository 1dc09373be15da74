"""The default state folder, for a config that sets no `state_dir`."""

import os
from pathlib import Path

SYSTEM = Path("/var/lib/fabwatch")
TOKEN = "token"


def default_folder() -> Path:
    if base := os.environ.get("XDG_STATE_HOME"):
        return Path(base) / "fabwatch"
    if given := os.environ.get("STATE_DIRECTORY"):  # systemd sets this.
        return Path(given.partition(":")[0])
    return SYSTEM if os.geteuid() == 0 else Path("~/.local/state/fabwatch").expanduser()
