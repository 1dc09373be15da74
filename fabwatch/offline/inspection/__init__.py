"""Recognises a file or a sysfs folder, and says what it holds.

To add a format, write a `Reader` in its family's module, and list it in the `READERS` there.
"""

from pathlib import Path

from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.tables import trace
from fabwatch.formats.tables.table import NoHeaderError, parse_table
from fabwatch.formats.text import head
from fabwatch.offline.inspection import (
    ber,
    ethernet,
    infiniband,
    many_hosts,
    scale_up,
    schedulers,
    tables,
    telemetry,
)
from fabwatch.offline.inspection.contents import Contents, File, Readers
from fabwatch.runtime.files import content_of, naming
from fabwatch.util.errors import InputError

# The first reader that recognises a file wins, so distinctive formats come before loose ones.
_MARKED: Readers = (
    *infiniband.READERS,
    *schedulers.READERS,
    *ber.READERS,
    *telemetry.READERS,
    *scale_up.READERS,
)
_LOOSE: Readers = (
    *tables.READERS,
    *ethernet.READERS,
    ("nvidia-smi's error for a lost GPU", scale_up.read_lost_gpus),
    ("a node name map", infiniband.read_node_name_map),
)
SUPPORTED = "; ".join(
    [
        *(what for what, _ in (*_MARKED, *_LOOSE, *many_hosts.READERS)),
        "and a copy of /sys/class/infiniband",
    ]
)


class UnknownFormatError(InputError):
    """No reader knows the file or folder."""


def inspect(
    path: Path, now: float, namer: Namer | None = None, whole_trace: bool = False
) -> Contents:
    """Read a file or folder of any known format.

    A trace gives each port's latest values or, with `whole_trace`, all its rows in
    `Contents.trace`.
    """
    if path.is_dir():
        if contents := infiniband.read_sysfs(path) or infiniband.read_ibdiagnet_folder(path, namer):
            return contents
        raise UnknownFormatError(
            f"{path}: no DEVICE/ports/N folders or ibdiagnet2 files in it."
            f" fabwatch reads {SUPPORTED}"
        )
    data = content_of(path)
    traces = [("", _read_whole_trace)] if whole_trace else []
    with naming(path):
        file = File(path, data, head(data), now, namer)
        # Parallel shell output is tried first, since the other readers would also match it.
        for _, read in (*many_hosts.READERS, *_MARKED, *traces, *_LOOSE):
            if contents := read(file):
                return contents
    empty = "" if data else "it is empty, so "
    raise UnknownFormatError(
        f"{path}: {empty}not a format that fabwatch knows. It reads {SUPPORTED}"
    )


def _read_whole_trace(file: File) -> Contents | None:
    try:
        parsed = trace.parse_trace(parse_table(file.data, trace.REQUIRED, trace.MAX_ROWS))
    except NoHeaderError:
        return None
    return Contents("trace", warnings=list(parsed.warnings), trace=parsed)
