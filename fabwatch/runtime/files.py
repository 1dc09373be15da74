"""Reads users' files, and names the file in every error and warning."""

import gzip
import logging
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

from fabwatch.formats.infiniband.dump_fts import TABLE_START, parse_dump_fts
from fabwatch.formats.infiniband.ib_names import Namer, parse_node_name_map
from fabwatch.formats.infiniband.saved import as_plan, parse_scan, recognise
from fabwatch.formats.text import HEAD_BYTES, Content, decode, head, read_content, read_up_to
from fabwatch.model.job import Job, JobThroughput
from fabwatch.model.routes import Routes
from fabwatch.model.topology import HostsTable, Topology
from fabwatch.runtime.archives import starts_a_tar
from fabwatch.util.errors import InputError, ParseError

if TYPE_CHECKING:  # The table parsers load pandas, which a daemon with no tables never needs.
    from fabwatch.formats.logs.scanner import Scanner
    from fabwatch.formats.tables.cable_headers import CableList
    from fabwatch.formats.tables.small_tables import TableFormat
    from fabwatch.model.log_line import LogLine
    from fabwatch.model.trace import Trace

MAX_BYTES = 8 << 30
MAX_UNSEEKABLE = 512 << 20
_SMALL = 16 << 20  # Bytes. Up to this size, a file is read once and kept.
_BINARY = (b"PAR1", b"PK\x03\x04")  # Parquet, and workbooks.
# xz, zstd, bzip2, zip, and a file of systemd's journal.
_PACKED = (b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"PK\x03\x04", b"LPKSHHRH")
_CABLE_LISTS = ("ibnetdiscover", "db_csv", "ibnetdiscover --ports", "iblinkinfo", "net_dump")
_JOB_LISTS = ("scontrol", "squeue", "kubectl", "slurm json")
_BARE_UTF16 = re.compile(rb"(?:[^\0]\0){16}|(?:\0[^\0]){16}")
CUT_SHORT = "the gzip file is cut short, so its end is missing"

Warn = Callable[[str], None]
Version = tuple[int, int, int]
_Parsed = TypeVar("_Parsed")

log_warning: Warn = logging.getLogger(__name__).warning


class CutShortError(InputError):
    """A gzip file ends early."""


class LogGzip(gzip.GzipFile):
    """Reads whole lines. If the file is cut short, it ends at the last of them."""

    is_cut = False
    _rest = b""

    def read(self, size: Any = 1 << 16) -> bytes:
        data = self._rest
        try:
            while len(data) < size and (more := self.read1(size - len(data))):
                data += more
        except EOFError:
            self.is_cut = True
        end = data.rfind(b"\n") + 1 or (0 if self.is_cut else len(data))
        self._rest = data[end:]
        return data[:end]


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ParseError as error:
        raise InputError(f"{path}: {error}") from None
    except EOFError as error:
        raise CutShortError(f"{path}: {error}") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError:
        raise InputError(f"{path}: too large for the available memory; split it") from None


def warn_about(path: Path, warnings: Sequence[str], warn: Warn) -> None:
    for warning in warnings:
        warn(f"{path}: {warning}")


def version_of(path: Path) -> Version:
    """Return a stamp that changes when the file is written to or replaced."""
    with naming(path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def is_gzipped(file: BufferedReader) -> bool:
    return file.peek(2).startswith(b"\x1f\x8b")


def content_of(path: Path) -> Content:
    """Open a file's content, unzipping it if needed. A large file's size is checked first."""
    with naming(path), path.open("rb") as file:
        zipped = is_gzipped(file)
        stream: Any = gzip.GzipFile(fileobj=file) if zipped else file
        if starts_a_tar(stream.peek(512)):
            raise ParseError("it is a tar archive; unpack it, and name a file in it")
        # A pipe can be read only once, and gzip cannot seek as Parquet and zip need.
        if not path.is_file() or (zipped and stream.peek(4).startswith(_BINARY)):
            if len(data := read_up_to(stream, MAX_UNSEEKABLE + 1)) > MAX_UNSEEKABLE:
                raise ParseError(
                    f"larger than the limit of {MAX_UNSEEKABLE >> 20} MiB for a pipe or a gzipped"
                    " Parquet file or workbook; save it as a plain file"
                )
            return data
        if len(data := read_up_to(stream, _SMALL)) < _SMALL:
            return data
        if (_unzipped_size(path) if zipped else path.stat().st_size) > MAX_BYTES:
            raise ParseError(f"larger than the limit of {MAX_BYTES >> 30} GiB; split it")
    return lambda: cast(IO[bytes], gzip.open(path) if zipped else path.open("rb"))


def _unzipped_size(path: Path) -> int:
    """Measure the unzipped size, up to the limit. The size that gzip stores wraps at 4 GiB."""
    from isal import igzip, isal_zlib  # Several times as fast as zlib.

    size, chunk = 0, bytearray(1 << 20)
    try:
        with igzip.open(path) as stream:  # type: ignore[no-untyped-call]
            while size <= MAX_BYTES and (count := stream.readinto(chunk)):
                size += count
    except isal_zlib.error as error:  # type: ignore[misc]
        raise ParseError(f"damaged gzip: {error}") from None
    return size


def read_text(path: Path) -> str:
    with naming(path):
        return decode(read_content(content_of(path)))


def refuse_bare_utf16(start: bytes) -> None:
    if _BARE_UTF16.match(start):
        order = "LE" if start[0] else "BE"
        raise ParseError(
            f"it is UTF-16 with no byte order mark; convert it with iconv -f UTF-16{order} -t UTF-8"
        )


def read_log(path: Path, scanner: "Scanner", warn: Warn = log_warning) -> "Iterator[LogLine]":
    """Stream the recognised lines of a log of any size, which may be gzipped or a pipe."""
    with naming(path), path.open("rb") as file:
        stream: Any = LogGzip(fileobj=file) if is_gzipped(file) else file
        if starts_a_tar(start := stream.peek(512)) or start.startswith(_PACKED):
            raise ParseError("it is not text or gzip; unpack it, or save it as text")
        refuse_bare_utf16(start)
        # No line is later than the file's last change, which so gives a year to those with none.
        now = path.stat().st_mtime if path.is_file() else time.time()
        yield from scanner.scan(stream, now)
    if getattr(stream, "is_cut", False):
        warn(f"{path}: {CUT_SHORT}")


def _output(data: Content, tools: tuple[str, ...]) -> str:
    """Return a file's text or, from a pasted terminal, only one of these tools' output."""
    from fabwatch.formats.terminal import output_of  # Its patterns are slow to compile.

    return (
        ""
        if read_content(data, 4).startswith(_BINARY)
        else output_of(decode(read_content(data)), tools)
    )


def load_trace(path: Path, warn: Warn = log_warning) -> "Trace":
    from fabwatch.formats.tables import table, trace

    with naming(path):
        whole = table.parse_table(content_of(path), trace.REQUIRED, trace.MAX_ROWS)
        parsed = trace.parse_trace(whole)
    warn_about(path, parsed.warnings, warn)
    return parsed


def load_topology(
    path: Path,
    warn: Warn = log_warning,
    namer: Namer | None = None,
    site: "CableList | None" = None,
) -> Topology:
    """Load a topology table, or the output of a tool that lists InfiniBand cables."""
    data = content_of(path)
    with naming(path):
        start = head(data)
        saved = (
            parse_scan(_output(data, _CABLE_LISTS))
            if recognise(start) or "DR path" in start
            else None
        )
    if saved:
        name, scan = saved
        if not scan.fabric.cables:
            raise InputError(
                f"{path}: this {name} file lists no cables; save ibnetdiscover instead"
            )
        warn_about(path, scan.warnings, warn)
        return as_plan(scan, namer or Namer())
    from fabwatch.formats.tables.small_tables import topology_format

    return _load_table(path, data, topology_format(site), warn)


def load_jobs(path: Path, warn: Warn = log_warning) -> tuple[Job, ...]:
    """Load a jobs table, or saved output of Slurm or Kubernetes."""
    from fabwatch.formats.schedulers.saved import job_format

    data = content_of(path)
    with naming(path):
        is_whole = isinstance(data, bytes) or job_format(head(data))
        text = _output(data, _JOB_LISTS) if is_whole else ""
        listing = saved.read(text) if (saved := job_format(text[:HEAD_BYTES])) else None
    if listing is not None:
        warn_about(path, listing.warnings, warn)
        return listing.runs()
    from fabwatch.formats.tables.small_tables import JOBS

    return _load_table(path, data, JOBS, warn)


def load_routes(path: Path) -> Routes:
    with naming(path):
        data = content_of(path)
        # Splitting a paste takes five times as long as parsing, and a plain dump needs none.
        is_plain = head(data).startswith(TABLE_START)
        text = decode(read_content(data)) if is_plain else _output(data, ("dump_fts",))
        return parse_dump_fts(text)


def load_pace(path: Path, warn: Warn = log_warning) -> tuple[JobThroughput, ...]:
    from fabwatch.formats.tables.small_tables import PACE

    return _load_table(path, content_of(path), PACE, warn)


def load_hosts(path: Path, warn: Warn = log_warning) -> HostsTable:
    from fabwatch.formats.tables.small_tables import hosts_format

    data = content_of(path)
    with naming(path):
        format = hosts_format(data)
    return _load_table(path, data, format, warn)


def load_node_name_map(path: Path) -> dict[int, str]:
    with naming(path):
        return parse_node_name_map(read_text(path))


def _load_table(path: Path, data: Content, format: "TableFormat[_Parsed]", warn: Warn) -> _Parsed:
    from fabwatch.formats.tables.table import parse_table

    with naming(path):
        table = parse_table(data, format.required)
        parsed = format.parse(table)
    empty = [] if len(table.lines) else ["it has a header, but no rows"]
    warn_about(path, table.left_out(format.columns) + empty, warn)
    return parsed
