"""The logs that `analyze` is given, fitted to the traces and snapshots beside them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fabwatch.engine.ingest.addresses import book_from_files
from fabwatch.model.addresses import AddressBook
from fabwatch.model.batch import Batch
from fabwatch.model.log_line import LineType, LogLine, Origin, events
from fabwatch.model.snapshot import Inputs
from fabwatch.offline.captures.input_files import InputFiles
from fabwatch.offline.logs import clocks
from fabwatch.offline.logs.hosts import drop_repeats, name_hosts, named
from fabwatch.offline.logs.steps import LogSteps
from fabwatch.offline.replay import Steps
from fabwatch.report.job_log.digest import JobLog
from fabwatch.runtime.files import Warn
from fabwatch.util.units import list_some

_DATES = "For dates, save journalctl -k -o short-iso-precise"


@dataclass(frozen=True, slots=True)
class SavedLogs:
    lines: list[LogLine]
    joined: LogSteps  # With the traces and snapshots.
    apart: list[tuple[LogSteps, float | None]]  # Each needs an engine. With its `Timeline.base`.
    jobs: list[tuple[list[str], JobLog]]  # Each job's files, and its lines.
    are_alone: bool

    def events(self, book: AddressBook) -> Iterator[dict[str, object]]:
        return (named(line, book).to_json() for line in events(self.lines))


def arrange_logs(
    given: InputFiles,
    inputs: Inputs,
    counted: Steps | None,
    traced: Steps | None,
    cabling: Sequence[Batch],
    warn: Warn,
) -> SavedLogs:
    logs, systems = given.logs, [log for log in given.logs if not log.is_job]
    plan = inputs.plan or next((x.topology for x in cabling), None)
    nodes = {port.node for port in (counted.ports if counted else ())}
    nodes |= {port.node for link in (plan.links if plan else ()) for port in link[:2]}
    name_hosts(systems, nodes, given.snapshots, warn)
    if counted:
        for log in logs:
            clocks.with_year_of(log, counted.end)
    drop_repeats(systems)
    lines = [line for log in logs for line in log.lines]
    if counted and counted.start < counted.end and any(line.time for line in lines):
        book = book_from_files(plan, inputs.hosts)
        downs = clocks.downs_in(counted.steps(), book)
        period = counted.start, counted.end
        for text in (
            x for y in logs for x in clocks.check_clock(y, period, downs, book, bool(traced))
        ):
            warn(text)
    timeline = clocks.dated(systems)
    apart = [(LogSteps(x, cabling), x.base) for x in clocks.undated(systems)]
    undated = [str(x.path) for x in systems if not all(line.time for line in x.lines)]
    if undated and (counted or timeline.lines):
        warn(f"{list_some(undated)}: lines with no date are judged apart from the rest. {_DATES}")
    for log in systems:
        if sum(x.type is LineType.LINK_DOWN and not (x.time or x.uptime) for x in log.lines) > 1:
            warn(f"{log.path}: its link downs have no times, so may be far apart. {_DATES}")
    if counted:
        # Steps after the last sample would take the end of a trace for a source that failed.
        if later := [x for x in timeline.lines if (x.time or 0) > counted.end]:
            apart.insert(0, (LogSteps(timeline._replace(lines=later), cabling), None))
        own = clocks.dated([log for log in logs if log.is_job]).lines
        own = [x for x in own if x.origin is Origin.JOB and (x.time or 0) >= counted.start]
        both = (x for x in (*timeline.lines, *own) if (x.time or 0) <= counted.end)
        timeline = timeline._replace(lines=sorted(both, key=lambda x: x.time or 0))
    joined = LogSteps(timeline, cabling, counted, traced)
    return SavedLogs(lines, joined, apart, list(_jobs(given)), counted is None)


def _jobs(given: InputFiles) -> Iterator[tuple[list[str], JobLog]]:
    """Yield each job's files and lines, with the controller's lines on nodes that failed it."""
    paths: dict[str, list[str]] = {}
    for log in (x for x in given.logs if x.is_job):
        paths.setdefault(log.job, []).append(str(log.path))
    others = (line for log in given.logs if not log.is_job for line in log.lines)
    failures = [x for x in others if x.type is LineType.NODE_FAILED and x.job]
    for job, files in paths.items():
        digest = given.log_reader.jobs[job]
        digest.add((x for x in failures if x.job in (job, *digest.jobs)), -1)
        yield files, digest
