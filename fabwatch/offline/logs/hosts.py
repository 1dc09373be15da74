"""Names the host of lines that name none, and drops the lines that several files repeat."""

import os
import re
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fabwatch.config.fabric import FabricConfig
from fabwatch.model.addresses import AddressBook
from fabwatch.model.log_line import LogLine, Origin
from fabwatch.model.topology import Topology
from fabwatch.offline.captures.input_files import Capture
from fabwatch.offline.captures.timing import subject
from fabwatch.offline.inspection.contents import HOST, SWITCH, Contents
from fabwatch.offline.logs.reading import Log, lacks_host, on_host
from fabwatch.runtime import files
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import MINUTE, list_some

_ROTATED = re.compile(r"(?:(?<!\d)\.(?:\d{1,3}|old)|-20\d{6}\d*)?(?:\.gz)?$")
_LOG_WORDS = re.compile(
    r"(?i)(?<![a-z\d])(?:dmesg(?:[-_ ]+(?-i:x?Tx?|H))?|kern(?:el)?|kmsg|messages|syslog"
    r"|journal(?:ctl)?|var|logs?|txt|out)(?![a-z\d])"
)
_DMESG_DATE = re.compile(r"\[\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\] ")
_DRIFT = 2 * MINUTE  # Of dmesg -T's dates, which it works out from the uptime.
_LIKE_A_HOST = re.compile(r"(?i)(?!.*(?:mlx|xid|cx\d))[a-z][a-z-]*\d[a-z\d-]*")


def name_lines(contents: Contents, path: Path, config: FabricConfig, topology: Path | None) -> None:
    """Name the hosts and addresses in one file's log lines, for `inspect`."""
    if not (log := contents.log):
        return
    log.path, warn = path, contents.warnings.append
    plan = Topology(tuple(contents.nodes), tuple(contents.links))
    plan = plan.with_addresses(contents.lids, contents.port_guids)
    if topology := topology or config.topology:
        plan = config.load_plan(topology, warn)
    own = [Capture(path, contents, 0)] * bool(contents.ports)
    name_hosts([log], (node.name for node in plan.nodes), own, warn)
    if plan.links or config.hosts:
        from fabwatch.engine.ingest.addresses import book_from_files

        book = book_from_files(plan, files.load_hosts(config.hosts) if config.hosts else None)
        log.lines = [named(line, book) for line in log.lines]


def named(line: LogLine, book: AddressBook) -> LogLine:
    return replace(line, at=book.named(line.at), peer=line.peer and book.named(line.peer))


def name_hosts(
    logs: Sequence[Log], nodes: Iterable[str], captures: Sequence[Capture], warn: files.Warn
) -> None:
    """Use a known node in the file's path, or the host of output saved with it, or its name."""
    logged: dict[Path, set[str]] = defaultdict(set)  # The hosts that each folder's logs name.
    for log in logs:
        kernels = (x.at.node for x in log.lines if x.origin is Origin.KERNEL and x.at.node)
        logged[log.path.parent].update(map(short_host, set(kernels)))
    if not (logs := [log for log in logs if any(map(lacks_host, log.lines))]):
        return
    known = {short_host(node).lower(): node for node in nodes}
    paths = [Path(_ROTATED.sub("", str(log.path.absolute()), count=1)) for log in logs]
    common = os.path.commonpath([path.parent for path in paths])
    subjects = [_subject(path.relative_to(common)) for path in paths]
    guessed = []
    for log, path, own in zip(logs, paths, subjects, strict=True):
        words = (own, _subject(Path(path.name)), *re.split(r"[._/]", f"{own}/{path.parent.name}"))
        name = next((known[x.lower()] for x in words if x.lower() in known), None)
        name = _host_beside(log, captures, same_folder=False) or name
        name = name or _host_beside(log, captures, same_folder=len(set(subjects)) == 1)
        if not (name or own) and len(beside := logged[log.path.parent]) == 1:
            name = min(beside)
        if not name:
            likely = {x for x in own.split("/") if _LIKE_A_HOST.fullmatch(x)}
            name = likely.pop() if len(likely) == 1 else own * (len(set(subjects)) > 1)
            guessed.append(str(log.path))
        log.lines = [
            on_host(x, name or (SWITCH if x.origin is Origin.SWITCH else HOST))
            if lacks_host(x)
            else x
            for x in log.lines
        ]
    if guessed and known.keys() - {HOST}:
        warn(
            f"these logs name no known host, so their lines are not matched to ports:"
            f" {list_some(guessed)}. Put the host in each file's name, as in gpu01-dmesg.txt"
        )


def _subject(path: Path) -> str:
    return "/".join(filter(None, (subject(Path(_LOG_WORDS.sub("", x))) for x in path.parts)))


def _host_beside(log: Log, captures: Sequence[Capture], same_folder: bool) -> str | None:
    """Find the one host of the tools' output in a log's file, or an unnamed one in its folder."""
    nodes = {
        port.node
        for each in captures
        if each.path == log.path or (same_folder and each.path.parent == log.path.parent)
        for port in each.contents.ports
        if each.path == log.path or port.node == HOST
    }
    return nodes.pop() if len(nodes) == 1 else HOST if HOST in nodes else None


def drop_repeats(logs: Sequence[Log]) -> None:
    """Keep a line as often as any one file has it: a copy, a rotated file or dmesg may overlap."""
    _drop_drifted(logs)
    most = Counter[object]()
    # Of two copies of a line, the one with a date is kept.
    for log in sorted(logs, key=lambda x: not any(line.time for line in x.lines)):
        seen, kept = Counter[object](), []
        for line in log.lines:
            keys = _keys(line)
            seen.update(keys)
            kept += [line] * all(seen[key] > most[key] for key in keys)
        most |= seen
        log.lines = kept


def _drop_drifted(logs: Sequence[Log]) -> None:
    """Drop the lines of dmesg -T that another log has with a true time."""
    exact: dict[object, list[float]] = defaultdict(list)
    for line in (x for log in logs for x in log.lines if not _DMESG_DATE.search(x.text)):
        insort(exact[_what(line)], line.time or 0)

    def is_repeat(line: LogLine, used: dict[object, int]) -> bool:
        times, time = exact[what := _what(line)], line.time or 0
        at = bisect_left(times, time - _DRIFT, used.get(what, 0))
        if is_near := at < len(times) and times[at] <= time + _DRIFT:
            used[what] = at + 1
        return is_near

    for log in logs:
        used: dict[object, int] = {}
        log.lines = [
            x for x in log.lines if not (_DMESG_DATE.search(x.text) and is_repeat(x, used))
        ]


def _what(line: LogLine) -> object:
    return line.type, line.at._replace(node=short_host(line.at.node or "")), line.code


def _keys(line: LogLine) -> list[object]:
    what = _what(line)
    times = ("uptime", line.uptime), ("time", line.time and int(line.time))
    return [(what, x) for x in times if x[1] is not None] or [(what, line.text)]
