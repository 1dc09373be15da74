"""Reads users' files, and names the file in every error and warning."""

import gzip
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fabwatch.formats.infiniband.dump_fts import parse_dump_fts
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.node_name_map import parse_node_name_map
from fabwatch.formats.infiniband.saved import as_plan, parse_scan
from fabwatch.formats.recognition import head
from fabwatch.formats.text import decode
from fabwatch.model.errors import InputError, ParseError
from fabwatch.model.job import Job, Pace
from fabwatch.model.routes import Routes
from fabwatch.model.topology import HostEntry, Topology

if TYPE_CHECKING:  # The table parsers load pandas, which a daemon with no tables never needs.
    from fabwatch.formats.tables.table import Table
    from fabwatch.formats.tables.trace import Trace

MOST_BYTES = 8 << 30
_CHUNK = 16 << 20

Warn = Callable[[str], None]
Version = tuple[int, int, int]
_Parsed = TypeVar("_Parsed")

log_warning: Warn = logging.getLogger(__name__).warning


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ParseError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def version_of(path: Path) -> Version:
    """It changes when the file is written to or replaced."""
    with naming(path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_bytes(path: Path) -> bytes:
    """A file's content, unzipped if it is gzipped."""
    with naming(path), path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        chunks: list[bytes] = []
        while chunk := stream.read(_CHUNK):
            chunks.append(chunk)
            if len(chunks) * _CHUNK > MOST_BYTES:
                raise ParseError(f"larger than the limit of {MOST_BYTES >> 30} GiB; split it")
        return b"".join(chunks)


def read_text(path: Path) -> str:
    return decode(read_bytes(path))


def load_trace(path: Path, warn: Warn = log_warning) -> "Trace":
    from fabwatch.formats.tables import table, trace

    with naming(path):
        parsed = trace.parse_trace(table.parse_table(read_bytes(path), trace.REQUIRED))
    for warning in parsed.warnings:
        warn(f"{path}: {warning}")
    return parsed


def load_topology(path: Path, warn: Warn = log_warning, namer: Namer | None = None) -> Topology:
    """A topology table, or the output of a tool that lists InfiniBand's cables."""
    data = read_bytes(path)
    with naming(path):
        saved = parse_scan(head(data), lambda: decode(data))
    if saved:
        name, scan = saved
        if not scan.fabric.cables:
            raise InputError(
                f"{path}: this {name} file lists no cables; save ibnetdiscover instead"
            )
        for warning in scan.warnings:
            warn(f"{path}: {warning}")
        return as_plan(scan, namer or Namer())
    from fabwatch.formats.tables.topology_table import OPTIONAL, REQUIRED, parse_topology

    return _load_table(path, data, REQUIRED, OPTIONAL, parse_topology, warn)


def load_jobs(path: Path, warn: Warn = log_warning) -> tuple[Job, ...]:
    """A jobs table, or saved output of Slurm or Kubernetes."""
    from fabwatch.formats.schedulers.saved import job_format

    data = read_bytes(path)
    if saved := job_format(head(data)):
        with naming(path):
            listing = saved.parse(decode(data))
        for warning in listing.warnings:
            warn(f"{path}: {warning}")
        return listing.runs()
    from fabwatch.formats.tables.jobs_table import OPTIONAL, REQUIRED, parse_jobs

    return _load_table(path, data, REQUIRED, OPTIONAL, parse_jobs, warn)


def load_routes(path: Path) -> Routes:
    with naming(path):
        return parse_dump_fts(read_text(path))


def load_pace(path: Path, warn: Warn = log_warning) -> tuple[Pace, ...]:
    from fabwatch.formats.tables.pace_table import OPTIONAL, REQUIRED, parse_pace

    return _load_table(path, read_bytes(path), REQUIRED, OPTIONAL, parse_pace, warn)


def load_hosts(path: Path, warn: Warn = log_warning) -> dict[int, HostEntry]:
    from fabwatch.formats.tables.hosts_table import OPTIONAL, REQUIRED, parse_hosts

    return _load_table(path, read_bytes(path), REQUIRED, OPTIONAL, parse_hosts, warn)


def load_node_name_map(path: Path) -> dict[int, str]:
    with naming(path):
        return parse_node_name_map(read_text(path))


def _load_table(
    path: Path,
    data: bytes,
    required: Sequence[str],
    optional: Sequence[str],
    parse: Callable[["Table"], _Parsed],
    warn: Warn,
) -> _Parsed:
    from fabwatch.formats.tables.table import parse_table

    with naming(path):
        table = parse_table(data, required)
        parsed = parse(table)
    empty = [] if len(table.lines) else ["it has a header, but no rows"]
    for warning in (*table.left_out([*required, *optional]), *empty):
        warn(f"{path}: {warning}")
    return parsed
