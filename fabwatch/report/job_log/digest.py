"""Keeps the earliest distinct lines of a job's output, and names their ends."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fabwatch.model.log_line import Endpoint, LineType, LogLine, Origin
from fabwatch.util.hostnames import short_host

Names = Callable[[Endpoint], Endpoint]  # Fills in the node and the port, where it knows them.

_MAX_KEPT = 20_000  # Distinct lines of one type. Past that, the later half is dropped.
_MAX_ADDRESSES = 100_000
_MAX_JOBS = 20
_MAX_NAME = 80
_NO_GIDS = ("::", "fe80::")


class End(NamedTuple):
    """One end of a connection. Where nothing names its host or adapter, an address stands in."""

    host: str  # Empty if the line does not say.
    adapter: str | None = None
    has_name: bool = True
    has_port: bool = True

    def __str__(self) -> str:
        if self.has_name and self.adapter and self.has_port:
            return f"{self.host}:{self.adapter}"
        host = self.host or "an unnamed rank"
        return host if self.adapter in (None, host) else f"{host} (adapter {self.adapter})"


class Event(NamedTuple):
    line: LogLine
    file: int
    place: int  # Among the lines of all files.
    run: int = 0  # How often the job had started again in that file.
    at: End = End("", has_name=False)
    peer: End = End("", has_name=False)

    @property
    def order(self) -> tuple[float, int]:
        return math.inf if self.line.time is None else self.line.time, self.place


@dataclass(slots=True)
class _Repeats:
    first: Event
    last: Event


class JobLog:
    """What the verdict needs of a job's output, in bounded memory."""

    def __init__(self) -> None:
        self.counts: Counter[LineType] = Counter()
        self.jobs: list[str] = []
        self.is_cut = False
        self._kept: dict[LineType, dict[object, _Repeats]] = {}
        self._owners: dict[str, Endpoint | None] = {}  # By address. None: several hosts claim it.
        self._ips: dict[str, str] = {}  # By GID or host.
        self._place = 0
        self._runs: Counter[int] = Counter()  # By file.
        self._ended: set[int] = set()  # The files whose latest run has shown its end.

    def add(self, lines: Iterable[LogLine], file: int = 0) -> None:
        """Add lines in their file's order. Each file has its own number."""
        for line in lines:
            if line.origin is Origin.JOB or line.type is LineType.NODE_FAILED:
                self._place += 1
                self._add(Event(line, file, self._place, self._runs[file]))

    def _add(self, event: Event) -> None:
        line = event.line
        if line.type is LineType.ADDRESS:
            self._runs[event.file] += event.file in self._ended
            self._ended.discard(event.file)
            self._learn(line)
            return
        if line.type in (LineType.JOB_CANCELLED, LineType.PROCESS_DIED):
            self._ended.add(event.file)
        self.counts[line.type] += line.count
        # The controller's log names every job that a node's failure killed.
        job = clean(line.job) if line.job and line.origin is Origin.JOB else None
        if job and job not in self.jobs and len(self.jobs) < _MAX_JOBS:
            self.jobs.append(job)
        kept = self._kept.setdefault(line.type, {})
        if repeats := kept.get(key := (line.at, line.peer, line.reason, line.job, event.run)):
            if event.order < repeats.first.order:
                repeats.first = event
            elif event.order > repeats.last.order:
                repeats.last = event
            return
        self._learn(line)
        kept[key] = _Repeats(event, event)
        if len(kept) > _MAX_KEPT:
            earliest = sorted(kept.items(), key=lambda x: x[1].first.order)[: _MAX_KEPT // 2]
            self._kept[line.type] = dict(earliest)
            self.is_cut |= line.type is LineType.RETRY_EXCEEDED

    def _learn(self, line: LogLine) -> None:
        if len(self._owners) + len(self._ips) > _MAX_ADDRESSES:
            return
        at, peer, host = line.at, line.peer, short_host(line.at.node or "")
        if host and at.ip:
            self._ips[host] = at.ip
            self._claim(at.ip, Endpoint(host))
        if host and (gid := _gid(at)):
            self._claim(gid, Endpoint(host, at.port))
            self._claim(gid.removeprefix("::ffff:"), Endpoint(host, at.port))
        if peer and peer.ip and (gid := _gid(peer)):
            self._ips[gid] = peer.ip

    def _claim(self, address: str, owner: Endpoint) -> None:
        known = self._owners.setdefault(address, owner)
        if known and (known.node != owner.node or owner.port):
            self._owners[address] = owner if known.node == owner.node else None

    def events(self, names: Names | None = None) -> list[Event]:
        """Return the lines with their ends named, the earliest first."""
        events = [x.first for kept in self._kept.values() for x in kept.values()]
        # A port's latest change counts too: it may have bounced long before it failed for good.
        for type in (LineType.LINK_DOWN, LineType.LINK_UP):
            events += [x.last for x in self._kept.get(type, {}).values() if x.last is not x.first]
        # A peer's GID may be known as a host's own, which then names the peer's socket too.
        for gid, ip in self._ips.items():
            if ip not in self._owners and (owner := self._owners.get(gid)):
                self._owners[ip] = Endpoint(owner.node)
        return [
            x._replace(at=self._end(x.line.at, names), peer=self._end(x.line.peer, names))
            for x in sorted(events, key=lambda x: x.order)
        ]

    def _end(self, given: Endpoint | None, names: Names | None) -> End:
        given = given or Endpoint()
        gid, node = _gid(given), short_host(given.node or "")
        ip = given.ip or self._ips.get(node or gid or "")
        by_gid, by_ip = self._owners.get(gid or ""), self._owners.get(ip or "")
        node = node or (by_gid or by_ip or Endpoint()).node or ""
        port = given.port or (by_gid.port if by_gid and by_gid.node == node else None)
        known = Endpoint(node or None, port, lid=given.lid, ip=ip, gid=gid)
        known = names(known) if names else known
        address = gid or (f"LID {given.lid}" if given.lid else None)
        adapter = known.port or address
        host = clean(known.node or ip or address or "")
        return End(host, adapter and clean(adapter), bool(known.node), bool(known.port))


def _gid(endpoint: Endpoint) -> str | None:
    return None if endpoint.gid in _NO_GIDS else endpoint.gid


def clean(text: str, limit: int = _MAX_NAME) -> str:
    """Shorten a text, and replace what could steer a terminal or reorder a line."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    return text if text.isprintable() else "".join(x if x.isprintable() else "?" for x in text)
