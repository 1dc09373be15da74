"""Collects the lines about links from log files or the journal."""

import math
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from glob import has_magic
from itertools import groupby
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import quote

from pydantic import AfterValidator, model_validator

from fabwatch.collectors.base import Collector, CollectorContext, CollectorSettings
from fabwatch.collectors.log.dating import Dater
from fabwatch.collectors.log.files import FileReader
from fabwatch.collectors.log.journal import JournalReader
from fabwatch.collectors.log.reader import Progress, Written
from fabwatch.collectors.log.rotation import Position
from fabwatch.formats.logs.scanner import Scanner
from fabwatch.formats.logs.storms import summarise
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.log_line import LogLine
from fabwatch.model.settings import ConfigPath, Duration
from fabwatch.model.source_health import DeadTarget, SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import SourceError
from fabwatch.util.schedule import parse_zone
from fabwatch.util.tasks import DaemonThreadExecutor
from fabwatch.util.units import DAY, MINUTE, iso_time, list_some, plural, printable

_MAX_SECONDS = 2.0  # Of reading in one sweep, or a quarter of the interval if that is less.
_MAX_SCANNERS = 100
_GAP_SHOWN_FOR = DAY
# NCCL's own prefix, after at most a rank's label or a time. In syslog, another always comes first.
_NCCL_LINE = re.compile(
    rb"^(?: *\d+: )?(?:\[[^]\n]{1,40}\]:? ?){0,2}[\w.-]+:\d+:\d+ \[\d+\] .{0,80}?NCCL ",
    re.MULTILINE,
)


def _check_zone(name: str) -> str:
    parse_zone(name)
    return name


class LogSettings(CollectorSettings):
    type: Literal["log"] = "log"  # The lines about links in log files or the journal.
    path: ConfigPath | None = None  # A file, or a pattern such as `/var/log/switches/*.log`.
    journal: bool = False  # Read the journal in place of files.
    journal_dir: ConfigPath | None = None  # A folder of journal files, in place of this host's.
    node: str | None = None  # The node of lines that name none. The default is this host.
    # The zone of times that give none, such as `UTC` or `Europe/Oslo`. The default is this host's.
    timezone: Annotated[str, AfterValidator(_check_zone)] | None = None
    job_output: bool = False  # The files are jobs' output, so no line in them raises an incident.
    # Whose logs are the system's, besides root's and fabwatch's own: names or user ids.
    trusted_users: tuple[str | int, ...] = ("syslog", "slurm", "ufmapp", "systemd-network")
    lookback: Duration = 15 * MINUTE  # How old a line may be to be read at the first start.

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if bool(self.path) == self.journal:
            raise ValueError("give either path or journal = true; for both, add a second collector")
        if self.path and self.path.suffix == ".gz":
            raise ValueError("a compressed file cannot be followed; give it to `fabwatch analyze`")
        if self.journal_dir and not self.journal:
            raise ValueError("journal_dir needs journal = true")
        return self

    def build(self, name: str, context: CollectorContext) -> Collector:
        return LogCollector(name, self, context)


class _Positions(NamedTuple):
    started: float | None = None  # The time of the first start.
    files: tuple[Position, ...] | None = None
    cursor: str | None = None
    has_caught_up: bool = False  # No history is left, even if the clock goes back to before it.


class LogCollector(Collector):
    may_start_later = True

    def __init__(self, name: str, settings: LogSettings, context: CollectorContext) -> None:
        self._source, self._settings, self._context = SourceInfo(name), settings, context
        self._where = printable(str(settings.path or settings.journal_dir or "the journal"))
        trusted = settings.trusted_users
        self._files = settings.path and FileReader(settings.path, trusted, settings.job_output)
        self._journal = JournalReader(settings.journal_dir, trusted)
        self._zone = parse_zone(settings.timezone) if settings.timezone else None
        self._dater = Dater(settings.node, settings.lookback)
        self._thread, self._scanners = DaemonThreadExecutor(), dict[tuple[str, bool], Scanner]()
        self._given = self._consumed = _Positions()
        # A read that outlasts its sweep leaves its result here, for the next sweep.
        self._result: tuple[list[LogLine], _Positions, Progress] | None = None
        self._progress, self._count = Progress(), 0
        self._failing_since: dict[str, float] = {}
        self._gap: tuple[float, str] | None = None
        self.has_fresh_lines = not settings.job_output
        self._jobs_logs: set[str] = set()  # Those that only their content shows to be so.

    def state_key(self, name: str) -> str:
        # Unnamed collectors are numbered, so a new one in the config would take another's name.
        return f"log/{quote(self._where, safe='')}"

    def sync_state(self, codec: StateCodec) -> None:
        stored = codec.value("positions", _Positions, self._consumed)
        if codec.loading:
            self._given = self._consumed = stored
            self._journal.cursor = stored.cursor
            if self._files:
                self._files.positions = stored.files

    async def collect(self) -> Batch:
        if not self._result:
            progress = Progress()
            output = b"" if self._files else await self._journal.fetch(progress)
            await self._thread.call(partial(self._read, output, progress))
        assert self._result
        (lines, positions, self._progress), self._result = self._result, None
        now, progress = self._context.clock(), self._progress
        self._failing_since = {x: self._failing_since.get(x, now) for x in progress.errors}
        self._gap = (now, printable(progress.gaps[0])) if progress.gaps else self._gap
        self._count += sum(line.count for line in lines)
        is_settled, self._given = self._consumed is self._given, positions
        if not lines and (error := self._error()):
            self._consumed = positions if is_settled else self._consumed
            raise SourceError(error)
        acknowledge = partial(setattr, self, "_consumed", positions)
        return Batch(self._source, (), now, lines=lines, acknowledge=acknowledge)

    def describe(self, health: SourceHealth) -> SourceHealth:
        progress = self._progress
        # A user must not be able to raise an incident by making a file that cannot be read.
        dead = tuple(
            DeadTarget(printable(path), "", self._failing_since[path], reason)
            for path, reason in progress.errors.items()
            if path not in progress.users_errors
        )
        return replace(
            health,
            note="; ".join(self._notes()),
            targets=progress.files,
            failing=None if progress.files is None else len(progress.errors),
            dead_targets=dead,
        )

    async def close(self) -> None:
        if self._files:
            self._files.close()

    def _read(self, output: bytes, progress: Progress) -> None:
        if self._result:
            return
        now, files = time.time(), self._files
        started, has_caught_up = self._given.started or now, self._given.has_caught_up
        if files:
            interval = math.inf if self._is_only_sweep else self._context.interval
            seconds = min(_MAX_SECONDS, interval / 4)
            pieces = files.read(progress, seconds, self._dater.earliest(started))
        else:
            pieces = self._journal.read(output, progress, 0 if has_caught_up else started, now)
        lines = summarise(self._scan(pieces, started, now))
        has_caught_up |= not progress.is_behind
        offsets = files.positions if files else None
        positions = _Positions(started, offsets, self._journal.cursor, has_caught_up)
        self._result = lines, positions, progress

    def _scan(
        self, pieces: Iterable[tuple[Written, bytes]], started: float, now: float
    ) -> Iterator[LogLine]:
        marked = ((self._marked(written, data), data) for written, data in pieces)
        for written, group in groupby(marked, key=lambda piece: piece[0]):
            # A log keeps its scanner, so an event whose lines span two sweeps is still one event.
            key = written.log, written.is_job
            self._scanners[key] = scanner = self._scanners.pop(key, None) or Scanner(
                self._context.log_shapes, job=written.is_job, zone=self._zone
            )
            if len(self._scanners) > _MAX_SCANNERS:
                del self._scanners[next(iter(self._scanners))]
            for _, data in group:
                yield from self._dater.date(scanner.feed(data, now), written, started)
            yield from self._dater.date(scanner.finish(now), written, started)

    def _marked(self, written: Written, data: bytes) -> Written:
        """Mark a log with NCCL's lines as a job's. A job that runs as root may print `dmesg`."""
        if not written.is_job and b"NCCL " in data and _NCCL_LINE.search(data):
            self._jobs_logs.add(written.log)
        return written._replace(is_job=True) if written.log in self._jobs_logs else written

    def _error(self) -> str | None:
        """Say why nothing at all can be read."""
        progress, settings = self._progress, self._settings
        if progress.files is None or progress.files > len(progress.errors):
            return None
        if progress.errors.keys() - progress.users_errors:
            return self._unreadable()
        if not has_magic(self._where):
            return self._unreadable() if progress.errors else f"{self._where} does not exist"
        if progress.errors or settings.job_output:  # No job need be running.
            return None
        return f"no file matches {self._where}"

    def _unreadable(self) -> str:
        each = [f"{path} ({reason})" for path, reason in self._progress.errors.items()]
        return printable(f"cannot read {list_some(each, 3)}")

    def _notes(self) -> Iterator[str]:
        progress = self._progress
        files = f" ({plural(progress.files or 0, 'file')})" * has_magic(self._where)
        yield f"following {self._where}{files}"
        if self._is_only_sweep:
            yield f"{plural(self._count, 'recent line')} about links"
        if count := progress.job_files + len(self._jobs_logs):
            yield f"{plural(count, 'file')} read as jobs' output, which raises nothing"
        if progress.errors:
            yield self._unreadable()
        if progress.is_behind:
            yield "catching up on a backlog"
        if self._gap and self._context.clock() - self._gap[0] < _GAP_SHOWN_FOR:
            seen, why = self._gap
            yield f"lines from just before {iso_time(round(seen))} may be missing: {why}"
        yield from self._dater.notes()
