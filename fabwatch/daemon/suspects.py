"""Chooses the suspect links, and has them read between sweeps."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import islice

from fabwatch.daemon.monitor import Monitor
from fabwatch.daemon.sources import Sources
from fabwatch.model.batch import Batch
from fabwatch.model.incident import Incident
from fabwatch.model.log_line import Endpoint, Origin
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.util.time_share import TimeShare
from fabwatch.util.units import MINUTE

_FRESH_FOR = 2 * MINUTE
_MAX_PLACES = 256  # Those that fresh lines name.
_MAX_PORTS_EACH = 128  # For one incident or line, which leaves room for others.
_MAX_PORTS = 4096  # Offered to each collector, which reads only the first of its own.
_STEP_SHARE = 0.2  # The most of the daemon's time that goes on early steps.
_OVERRUN = 1.0  # Seconds. A read that would delay a sweep for longer is cancelled.


def faulty_ports(snapshot: Snapshot) -> list[Port]:
    """Return the ends of the links that have an incident or are isolated, the most urgent first."""
    faulty = (x for x in snapshot.incidents if x.kind.traits.suspects_links)
    isolated = (port for x in snapshot.actions if x.in_effect for port in x.ports)
    return list(dict.fromkeys([*(port for x in faulty for port in x.ports), *isolated]))


class Suspects:
    """The links with an incident, a fresh log line or a repair on test."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._logged: dict[Endpoint, float] = {}  # Each place's latest line, the last read last.
        self._steps = TimeShare(monitor.now, _STEP_SHARE)

    def note_lines(self, batches: Iterable[Batch]) -> None:
        now, logged = self._monitor.now(), self._logged
        for line in (x for batch in batches for x in batch.lines if x.origin is not Origin.JOB):
            at = min(line.last_time or line.time or now, now)
            if at > now - _FRESH_FOR:
                logged[line.at] = max(at, logged.pop(line.at, at))
        self._logged = dict(list(logged.items())[-_MAX_PLACES:])

    def ports(self) -> Iterator[Port]:
        """Yield the suspect links' ports, the freshest first."""
        snapshot, oldest = self._monitor.snapshot, self._monitor.now() - _FRESH_FOR
        incidents = [x for x in snapshot.incidents if x.kind.traits.suspects_links]
        incidents += [x for x in snapshot.resolved if x.is_testing_repair]
        reasons: list[tuple[Incident | Endpoint, float]] = [
            *((x, max(x.opened_at, x.repair.remark.at if x.repair else 0)) for x in incidents),
            *((place, at) for place, at in self._logged.items() if at > oldest),
        ]
        for reason, _ in sorted(reasons, key=lambda each: -each[1]):
            ports = reason.ports if isinstance(reason, Incident) else _ports_at(snapshot, reason)
            yield from ports[:_MAX_PORTS_EACH]

    async def read(self, sources: Sources, sweep_in: float) -> None:
        """Read the logs and then the suspects, and step the engine if a link has changed."""
        monitor = self._monitor
        if self._steps.is_used_up or monitor.stalled or sweep_in < monitor.step_seconds:
            return
        deadline = asyncio.get_running_loop().time() + sweep_in + _OVERRUN
        self.note_lines(await sources.read_lines(deadline))
        batches = await sources.read_suspects(lambda: islice(self.ports(), _MAX_PORTS), deadline)
        if batches:
            with self._steps.spend():
                await monitor.step_early(batches)


def _ports_at(snapshot: Snapshot, place: Endpoint) -> tuple[Port, ...]:
    """A line that names only a node, as a switch's trap does, may be about any of its links."""
    if not (found := snapshot.addresses.locate(place)):
        return ()
    wiring = snapshot.wiring
    ports = wiring.ports_of(found.node).tolist() if found.port is None else [found.port]
    return tuple(wiring.ports[port] for port in ports)
