"""Limits the number of ports, so that no source can use up the daemon's memory."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from fabwatch.model.batch import Batch, Counter
from fabwatch.model.finding import Severity
from fabwatch.model.remedy import Remedy, Verb
from fabwatch.model.source_health import SourceWarning
from fabwatch.model.topology import Port, Topology
from fabwatch.util.units import DAY, list_some, plural

MAX_PORTS = 4_000_000
MAX_PORTS_PER_NODE = 4096  # Twice as many as the largest chassis has.
MAX_FORMER_PORTS = 10_000  # For one source, on top of twice the number that it reports now.
_GENERATION = 7 * DAY  # The engine keeps a port that has left for about as long.

_Names = dict[str, set[str]]  # Ports, by node.


@dataclass(slots=True)
class _Admitted:
    """The admitted part of one source's ports and cabling, cached until they change."""

    given: tuple[tuple[Port, ...], Topology | None]
    ports: tuple[Port, ...]
    topology: Topology | None
    rows: list[int]
    refused: _Names


class PortBudget:
    """Limits one collector's ports. Known ports always pass, and only new ones are refused."""

    def __init__(self, all_budgets: list["PortBudget"]) -> None:
        self._all_budgets = all_budgets
        all_budgets.append(self)
        self._known: dict[str, dict[str, bool]] = {}  # True if listed in this generation.
        self._count = 0
        self._aged_at: float | None = None
        self._admitted: dict[str, _Admitted] = {}  # By the source of a batch.
        self._listed: dict[str, int] = {}
        self.warning: SourceWarning | None = None

    def is_due(self, batches: list[Batch], now: float) -> bool:
        """Whether `admit` has anything to do."""
        if self.warning or now - (self._aged_at or 0) > _GENERATION:
            return True
        return not all(map(self._last, batches))

    def admit(self, batches: list[Batch], now: float) -> list[Batch]:
        if self._aged_at is None or now - self._aged_at > _GENERATION:
            self._known = {
                node: recent
                for node, ports in self._known.items()
                if (recent := {port: False for port, is_recent in ports.items() if is_recent})
            }
            self._admitted = {}
            self._count, self._aged_at = sum(map(len, self._known.values())), now
        admitted = [self._admit(batch) for batch in batches]
        refused = {
            x: names for each in self._admitted.values() for x, names in each.refused.items()
        }
        since = self.warning.since if self.warning else now
        self.warning = _over_budget(refused, since) if refused else None
        return admitted

    def _last(self, batch: Batch) -> _Admitted | None:
        last = self._admitted.get(batch.source.name)
        if last and batch.topology in (None, last.given[1]) and last.given[0] == batch.ports:
            return last
        return None

    def _admit(self, batch: Batch) -> Batch:
        last = self._admitted[batch.source.name] = self._last(batch) or self._apply_limits(batch)
        if not last.refused:
            return batch
        rows, place = last.rows, {old: new for new, old in enumerate(last.rows)}
        counters = {
            name: Counter(x.raw[rows], x.scale, np.full(len(x.raw), x.ceiling, np.uint64)[rows])
            for name, x in batch.counters.items()
        }
        return replace(
            batch,
            ports=last.ports,
            time=batch.time[rows] if isinstance(batch.time, np.ndarray) else batch.time,
            counters=counters,
            gauges={name: values[rows] for name, values in batch.gauges.items()},
            topology=batch.topology and last.topology,
            details={place[row]: x for row, x in batch.details.items() if row in place},
        )

    def _apply_limits(self, batch: Batch) -> _Admitted:
        topology, refused = batch.topology, _Names()
        links = topology.links if topology else ()
        self._listed[batch.source.name] = max(len(batch.ports), 2 * len(links))
        others = sum(each._count for each in self._all_budgets if each is not self)
        limit = min(MAX_PORTS - others, 2 * sum(self._listed.values()) + MAX_FORMER_PORTS)
        last = self._admitted.get(batch.source.name)
        # A source that visits ports in turn has other rows each time, and the same cabling.
        unchecked = () if last and last.given[1] is topology and not last.refused else links
        for port in itertools.chain(batch.ports, (end for link in unchecked for end in link[:2])):
            known = self._known.get(port.node, ())
            if port.port not in known:
                if len(known) >= MAX_PORTS_PER_NODE or self._count >= limit:
                    refused.setdefault(port.node, set()).add(port.port)
                    continue
                self._count += 1
            self._known.setdefault(port.node, {})[port.port] = True
        given = batch.ports, topology
        if not refused:
            return _Admitted(given, *given, [], refused)

        def fits(port: Port) -> bool:
            return port.port not in refused.get(port.node, ())

        rows = [row for row, port in enumerate(batch.ports) if fits(port)]
        if topology:
            topology = replace(topology, links=tuple(x for x in links if fits(x.a) and fits(x.b)))
        return _Admitted(given, tuple(batch.ports[x] for x in rows), topology, rows, refused)


def _over_budget(refused: _Names, since: float) -> SourceWarning:
    count, nodes = sum(map(len, refused.values())), list_some(sorted(refused), 3)
    return SourceWarning(
        topic="port budget",
        severity=Severity.WARNING,
        since=since,
        summary=f"too many port names; not watching {plural(count, 'new port')} of {nodes}",
        cause=(
            "The port names keep changing, or there are too many ports. The limits are"
            f" {MAX_PORTS_PER_NODE:,} ports for a node, {MAX_FORMER_PORTS:,} former ports for a"
            f" source, and {MAX_PORTS:,} ports in all."
        ),
        remedy=Remedy(Verb.EXCLUDE_TRANSIENT_DEVICES),
    )
