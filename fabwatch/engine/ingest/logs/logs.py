"""Takes in log lines. Where no source reads a link, they also give its state and its downs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.ingest.link_downs.link_state import DownObservation
from fabwatch.engine.ingest.logs.locate import STATES, Locator
from fabwatch.engine.ingest.logs.recent import Located, RecentLines
from fabwatch.engine.ingest.port_index import PortIndex, Selection
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.addresses import AddressBook
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.log_line import Endpoint, LineType, LogLine, Origin
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Indices, grown

_SOURCE = SourceInfo("log lines")
_MAX_APART = 4  # Downs of one port in one step.
_INSTANT = 1e-3  # Seconds.
_SAME_MOMENT = 1.0  # Syslog gives whole seconds.


class _State(NamedTuple):
    is_up: bool
    at: float
    unsure_since: float | None = None  # Its first line was a down, which counts if it comes up.


class Logs(Part):
    def __init__(self, rules: Rules, index: PortIndex) -> None:
        self._rules, self._index = rules, index
        self._states: dict[int, _State] = {}  # By port, as its lines have it.
        self._names: dict[tuple[str, str], str] = {}  # Of added ports, by host and PCI address.
        self.recent = RecentLines()
        self.shut: dict[int, float] = {}  # When each port's log said that it was shut down.
        self.enabled: dict[int, float] = {}  # The same for those enabled again in this step.
        self._downs: dict[int, list[DownObservation]] = {}  # This step's, by port.
        self.max_skew = rules.logs.max_skew

    @property
    def downs(self) -> list[DownObservation]:
        return [down for own in self._downs.values() for down in own]

    def parts(self) -> dict[str, Part]:
        return {"recent": self.recent}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._states = codec.pairs("states", int, _State, self._states)
        self._names = codec.pairs("names", tuple[str, str], str, self._names)
        self.shut = codec.pairs("shut", int, float, self.shut)

    def erase(self, ports: Indices) -> None:
        super().erase(ports)
        for port in ports.tolist():
            self._states.pop(port, None)
            self.shut.pop(port, None)

    def add_ports(self, lines: Sequence[LogLine], book: AddressBook, readings: Readings) -> None:
        """Index the ports that only these lines know. Call it before `update`."""
        if lines:
            self._index.learn_ports(self._locator(book, readings).unknown_ports(lines))

    def update(
        self, now: float, lines: Sequence[LogLine], book: AddressBook, readings: Readings
    ) -> list[tuple[Batch, Selection]]:
        """Return the new states of the links that no source reads."""
        self._downs, self.enabled = {}, {}
        self.recent.add(self._locate(now, lines, book, readings))
        if not self._states and not self.recent.new:
            return []
        wiring, is_read = book.wiring, self._is_read(book, readings)
        is_read |= is_read[wiring.far]
        self._hand_over(book, readings, is_read)
        changed = self._follow()
        if not (ports := [x for x in changed if not is_read[x]]):
            return []
        readings.logged[ports] = True
        is_up, times = np.array([self._states[x][:2] for x in ports]).T
        named = tuple(wiring.ports[x] for x in ports)
        batch = Batch(_SOURCE, named, times, gauges={"up": is_up.astype(np.float32)})
        return [(batch, np.array(ports, np.intp))]

    def _locate(
        self, now: float, lines: Sequence[LogLine], book: AddressBook, readings: Readings
    ) -> list[Located]:
        if not lines:
            return []
        locator, rules = self._locator(book, readings), self._rules
        found = (locator.locate(now, line, rules.logs.max_skew) for line in lines)
        oldest = now - rules.incident.forget_after
        # Only a restart brings a GPU back, and a collector gives no earlier boot's lines.
        kept = (
            x for x in found if x and (x.last_time > oldest or x.line.type is LineType.GPU_LOST)
        )
        return sorted(kept, key=lambda each: each.time)

    def _is_read(self, book: AddressBook, readings: Readings) -> Bools:
        readings.fit(size := len(book.wiring))
        is_read: Bools = grown(self._index.is_read(), size, False)[:size] | (
            readings.heard > -np.inf
        )
        return is_read

    def _locator(self, book: AddressBook, readings: Readings) -> Locator:
        """A manager's directed routes start at its own port, which every other port names."""
        lids = readings.latest("sm_lid")
        lids = np.unique(lids[lids > 0])
        manager = book.locate(Endpoint(lid=int(lids[0]))) if len(lids) == 1 else None
        return Locator(book, self._is_read(book, readings), manager, self._names)

    def _hand_over(self, book: AddressBook, readings: Readings, is_read: Bools) -> None:
        """Drop the logged state of a link that a source now reads, perhaps by another name."""
        wiring = book.wiring
        hosts = np.zeros(len(wiring.nodes), np.bool_)
        hosts[wiring.node_of[is_read & wiring.on_host & ~wiring.inside_host]] = True
        ports = np.flatnonzero(readings.logged & (is_read | hosts[wiring.node_of]))
        if ports.size:
            readings.logged[ports] = False
            readings.gauges["up"].erase(ports[readings.heard[ports] == -np.inf])
            for port in ports.tolist():
                self._states.pop(port, None)

    def _follow(self) -> list[int]:
        """Apply this step's lines to their ports' states. Return the ports that have changed."""
        lines = [x for x in self.recent.new if x.ports and x.line.origin is not Origin.JOB]
        downs = defaultdict[int, set[str]](set)  # The nodes that logged one, by second.
        for each in (x for x in lines if x.line.type is LineType.LINK_DOWN):
            downs[int(each.time)].add(each.node)
        before, changed = dict(self._states) if lines else {}, dict[int, None]()
        # A storm's downs and ups overlap, and the one that ends last gives the state.
        for each in sorted(lines, key=lambda x: x.last_time):
            port, type = each.ports[0], each.line.type
            old, known = self._states.get(port), before[port].at if port in before else -math.inf
            if each.last_time < known - _SAME_MOMENT:
                continue  # A second log of the same port is behind the first.
            if type is LineType.ADMIN_DOWN:
                self.shut[port] = each.time
                self.enabled.pop(port, None)
            elif (type is LineType.ADMIN_UP or STATES.get(type)) and self.shut.pop(port, None):
                self.enabled[port] = each.last_time
            is_up = False if type is LineType.ADMIN_DOWN else STATES.get(type)
            if is_up is None or (old and old.is_up == is_up and each.line.count == 1):
                continue
            is_new = STATES.get(type) is False and each.last_time >= known - 10 * _INSTANT
            is_loss = is_new and self._is_a_loss(each, old, downs)
            if is_loss:
                span = each.time - _INSTANT, each.last_time
                self._count(DownObservation(port, "log", *span, each.line.count))
            elif is_up and old and (since := old.unsure_since):
                self._count(DownObservation(port, "log", since - _INSTANT, since, 1))
            # A gauge takes only a later sample, and syslog's seconds repeat.
            at = max(each.last_time, known + _INSTANT)
            self._states[port] = _State(is_up, at, each.time if is_loss is None else None)
            changed[port] = None
        return list(changed)

    def _count(self, down: DownObservation) -> None:
        """Join the downs of a storm, since a link's history holds only so many."""
        own = self._downs.setdefault(down.port, [])
        if len(own) == _MAX_APART:
            last = own.pop()
            down = last._replace(by=down.by, times=last.times + down.times)
        own.append(down)

    def _is_of_a_boot(self, down: Located) -> bool:
        rule, uptime = self._rules.node_down, down.line.uptime
        known = [
            x for x in self.recent.at((down.node, *down.ports)) if x.line.origin is Origin.KERNEL
        ]
        boots = (x.time for x in known if x.line.type is LineType.BOOTED)
        booted = max((x for x in boots if x <= down.time), default=-math.inf)
        booted = booted if uptime is None else down.time - uptime
        own = (x for x in known if x.ports and x.line.type is LineType.LINK_DOWN)
        return (
            down.time - booted < rule.boot_grace
            and sum(x.line.count for x in own if booted <= x.time <= down.time) <= rule.boot_downs
        )

    def _is_a_loss(
        self, down: Located, old: _State | None, downs: dict[int, set[str]]
    ) -> bool | None:
        """A driver also logs a port as down when it loads, although that was never up.

        None means that the line may be of either kind.
        """
        line = down.line
        if line.origin is not Origin.KERNEL:
            return True
        if self._is_of_a_boot(down):
            return False
        if old or line.count > 1 or line.uptime is not None:
            return True
        seconds = range(int(down.time) - 1, int(down.time) + 2)
        return max(len(downs[x]) for x in seconds) >= self._rules.shared.links or None
