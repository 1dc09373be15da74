"""Scans a file of any size for log lines, and tells a job's output from a system's log."""

import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from fabwatch.formats.logs.prefixes import Record, read_records
from fabwatch.formats.logs.scanner import CHUNK_BYTES, Scanner, as_logged
from fabwatch.formats.logs.shapes import LogShape
from fabwatch.formats.logs.storms import summarise
from fabwatch.formats.text import HEAD_BYTES, PROMPT, Content, decode, open_content, read_content
from fabwatch.model.log_line import CONTEXT, LogLine, Origin
from fabwatch.report.job_log.digest import JobLog
from fabwatch.runtime import files
from fabwatch.runtime.archives import starts_a_tar
from fabwatch.util.errors import ParseError
from fabwatch.util.units import DAY

_KEPT_WHOLE = 20_000  # Lines. After these, storms are summarised.
_LARGE = 16 << 20  # Bytes. A job's output of this size is never loaded to look for tools.
_TAIL_LINES = 50
_NOT_TEXT = (b"PAR1", b"PK\x03\x04", b"LPKSHHRH")  # Parquet, zip, and the journal's own files.
_JOB_NAME = re.compile(r"slurm[-_.](\d+(?:_\d+)?).*\.(?:out|err)\b")
# Apart, each of these is searched for at the speed of its first word.
_JOB_MARKS = (
    re.compile(rb"NCCL (?:INFO|WARN) "),
    re.compile(rb"UCX +(?:ERROR|WARN|INFO|DIAG) "),
    re.compile(rb"slurmstepd[\w.-]*: (?:error|debug)"),
)
# A system's log may hold a job's lines too.
_IN_SYSLOG = re.compile(r'\d\d:\d\d:\d\d\S* \S+ (?:kernel|[\w./-]+\[\d+\]): |"MESSAGE"')
_IN_A_CELL = re.compile(r'\s*["{]|\s*[^\s%[]*[,;|=\t]|\S+ \d\d:\d\d:\d\d\S*[,;|\t](?!\d{3}\b)')
_PROMPT = re.compile(rf"^(?:{PROMPT}|\$) \S", re.MULTILINE)


@dataclass(slots=True)
class Log:
    path: Path
    modified: float
    job: str  # The id in a name such as slurm-123.out, or empty.
    is_job: bool  # A user's program wrote it, so nothing in it is trusted.
    lines: list[LogLine] = field(default_factory=list)
    last: Record | None = None  # Its last line with a time, about a link or not.
    # It has lines of a log, and not only cells of a table or strings of JSON that quote them.
    is_evident: bool = False
    has_context: bool = False
    has_prompts: bool = False
    is_cut: bool = False
    is_alone: bool = False  # It is not searched for tools' output.


class LogReader:
    def __init__(self, shapes: Sequence[LogShape] = ()) -> None:
        self.shapes = shapes
        self.jobs = defaultdict[str, JobLog](JobLog)  # By `Log.job`: a job may have many files.
        self._files = 0

    @contextmanager
    def scan(self, path: Path) -> Iterator[tuple[Log, Callable[[], Content]]]:
        """Scan any file. Also give a way to get its content, since a pipe is read only once."""
        name = _JOB_NAME.search(path.name)
        log = Log(path, modified_at(path), name[1] if name else "", bool(name))
        with ExitStack() as stack:
            with files.naming(path):
                stream: IO[bytes] | _Pipe | None = None
                if path.is_file():
                    with suppress(files.CutShortError):  # It is then read as far as it goes.
                        content = files.content_of(path)
                        stream = stack.enter_context(open_content(content))
                if stream is None:
                    copy = stack.enter_context(tempfile.SpooledTemporaryFile(_LARGE))
                    stream = _Pipe(stack.enter_context(path.open("rb")), copy)
                chunks = iter(partial(stream.read, CHUNK_BYTES), b"")
                log.lines = summarise(self._lines(log, chunks), _KEPT_WHOLE)
            log.lines = _untrusted(log.lines) if log.is_job else log.lines
            if isinstance(stream, _Pipe):
                log.is_alone |= stream.is_over_limit and bool(log.lines)
                log.is_cut = stream.is_cut
                log.is_alone |= log.is_cut and (log.is_evident or bool(log.job))
            yield log, stream.content if isinstance(stream, _Pipe) else lambda: content

    def with_terminal_hosts(self, log: Log, content: Content) -> list[LogLine]:
        """Give lines the host of the prompt, the heading or dshbak's block above them."""
        from fabwatch.formats.terminal import by_host  # Its patterns are slow to compile.

        def lines() -> Iterator[LogLine]:
            for hosts, text in by_host(decode(read_content(content))):
                stream = open_content(text.encode())
                for line in Scanner(self.shapes).scan(stream, log.modified):
                    own = (on_host(line, host) for host in hosts)
                    yield from own if hosts and lacks_host(line) else [line]

        if log.is_job or not any(map(lacks_host, log.lines)):
            return log.lines
        has_hosts = any(hosts for hosts, _ in by_host(decode(read_content(content, HEAD_BYTES))))
        return summarise(lines(), _KEPT_WHOLE) if has_hosts else log.lines

    def _lines(self, log: Log, chunks: Iterator[bytes]) -> Iterator[LogLine]:
        """Yield a file's lines, and fill in what else `log` says of it."""
        first = next(chunks, b"")
        if first.startswith(_NOT_TEXT) or starts_a_tar(first):
            return
        self._files += 1
        scanner, size, before, chunk = Scanner(self.shapes, context=True), 0, b"", b""
        for each in as_logged(chain([first], chunks)):
            before, chunk = chunk, each
            lines = scanner.feed(chunk, log.modified)
            if size < _LARGE or lines:
                yield from self._noted(log, before + chunk, lines)
            elif not (log.is_evident or log.job or chunk[:1].strip(b"\0") or chunk.strip(b"\0")):
                return  # A sparse file.
            if (size := size + len(chunk)) > files.MAX_BYTES:
                raise ParseError(f"larger than the limit of {files.MAX_BYTES >> 30} GiB; split it")
        yield from self._noted(log, before + chunk, scanner.finish(log.modified))
        log.last = _last_stamped(before + chunk, log.modified)
        log.has_prompts = bool(_PROMPT.search(decode(first)))
        is_job = log.is_job and log.is_evident
        log.is_alone = (size > _LARGE and (is_job or bool(log.job))) or (
            size > HEAD_BYTES and is_job and not log.has_prompts
        )

    def _noted(self, log: Log, block: bytes, lines: list[LogLine]) -> list[LogLine]:
        """Learn from a block and its lines whose log it is, and return those about links."""
        events = [line for line in lines if line.type not in CONTEXT]
        if not (log.is_job and log.is_evident):
            marks = [x.start() for mark in _JOB_MARKS if (x := mark.search(block))]
            # A job's line is given without what came before it, such as a table's other cells.
            texts = [x.text for x in events if x.origin is Origin.JOB][:1]
            jobs = [_whole_line(block, x) for x in marks]
            jobs += (_whole_line(block, block.find(x[:40].encode())) or x for x in texts)
            jobs = [x for x in jobs if not _IN_SYSLOG.search(x)]
            others = (x.text for x in events if x.origin is not Origin.JOB)
            log.is_job |= bool(jobs)
            log.is_evident |= not all(map(_IN_A_CELL.match, chain(jobs, others)))
        context = [x for x in lines if x.type in CONTEXT and not _IN_SYSLOG.search(x.text)]
        log.has_context |= bool(context)
        if added := _untrusted(lines) if log.is_job else context:
            self.jobs[log.job].add(added, self._files)
        return events


def modified_at(path: Path) -> float:
    try:
        return min(max(path.stat().st_mtime, 0), time.time() + 366 * DAY)
    except OSError:
        return time.time()


def lacks_host(line: LogLine) -> bool:
    return line.at.node is None and line.origin in (Origin.KERNEL, Origin.SWITCH)


def on_host(line: LogLine, host: str | None) -> LogLine:
    return replace(line, at=line.at._replace(node=host))


def _whole_line(block: bytes, at: int) -> str:
    start = max(block.rfind(b"\n", 0, at) + 1, at - 1000)
    text = block[start : at + 200].partition(b"\n")[0]
    return "" if at < 0 else text.decode("utf-8-sig", "replace")


def _untrusted(lines: list[LogLine]) -> list[LogLine]:
    trusted = (Origin.JOB, Origin.SCHEDULER)  # The scheduler's lines open no incident either.
    return [x if x.origin in trusted else replace(x, origin=Origin.JOB) for x in lines]


def _last_stamped(block: bytes, now: float) -> Record | None:
    texts = (x[:8192].decode(errors="replace") for x in block.splitlines()[-_TAIL_LINES:])
    stamped = [x for text in texts for x in read_records(text, now, None) if x.time or x.uptime]
    return stamped[-1] if stamped else None


class _Pipe:
    """Keeps a copy of what is read, up to the limit for the formats that are loaded whole."""

    def __init__(self, file: Any, copy: IO[bytes]) -> None:
        self._stream = files.LogGzip(fileobj=file) if files.is_gzipped(file) else file
        self._copy = copy

    @property
    def is_over_limit(self) -> bool:
        return self._copy.tell() > files.MAX_UNSEEKABLE

    @property
    def is_cut(self) -> bool:
        return getattr(self._stream, "is_cut", False)

    def read(self, size: int) -> bytes:
        chunk: bytes = self._stream.read(size)
        if not self.is_over_limit:
            self._copy.write(chunk)
        return chunk

    def content(self) -> bytes:
        while not self.is_over_limit and self.read(CHUNK_BYTES):
            pass
        if self.is_over_limit:
            limit = f"{files.MAX_UNSEEKABLE >> 20} MiB for a pipe"
            raise ParseError(f"larger than the limit of {limit}; save it as a plain file")
        self._copy.seek(0)
        if starts_a_tar(data := self._copy.read()):
            raise ParseError("it is a tar archive; unpack it, and name a file in it")
        return data
