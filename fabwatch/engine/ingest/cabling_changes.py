"""Writes the event log's entries for links that are added, removed or recabled.

Only discovered cabling counts, so editing the plan logs nothing. Sources can disagree about a
link, so a link changes only when the source that first reported it says so.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.step import Step
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Port, link_name
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Indices, which
from fabwatch.util.units import HOUR, MINUTE

_DISCOVERY_TIME = HOUR  # A source may need this long to find a link that is already there.
_NEW_PORTS_INTERVAL = 10 * MINUTE  # A planned port that starts to be read leaves the wiring as is.

_Link = tuple[Port, ...]


class CablingChanges(PortArrays):
    peer = column(np.int32, NO_PEER)  # As the log has it.
    source = column(np.int32, -1)  # The position in `_sources` of the one that reported the link.
    known_since = column(np.float64, np.nan)  # Infinite once the port's link has been taken away.

    def __init__(self, forget_after: float) -> None:
        super().__init__()
        self._forget_after = forget_after
        self._sources: dict[str, float] = {}  # When each first reported cabling.
        self._missing: dict[int, float] = {}  # By link: since when no source has reported it.
        self._check_at: dict[str, float] = {}  # By source: when to look for removed links again.
        self._ports_dated_at = -np.inf

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._sources = codec.value("sources", dict[str, float], self._sources)
        self._missing = codec.pairs("missing", int, float, self._missing)

    def erase(self, ports: Indices) -> None:
        self._disconnect(ports[ports < self.size])
        super().erase(ports)

    def update(self, step: Step, old: Wiring) -> Iterator[LogEntry]:
        if step.wiring is not old or self.size < len(old):
            yield from self._compare(step, old)
        elif abs(step.now - self._ports_dated_at) >= _NEW_PORTS_INTERVAL:
            self._date_new_ports(step)
        # Only a source that answers can remove a link: a silent one's last scan may be partial.
        for name in (batch.source.name for batch, _ in step.batches) if self._missing else ():
            if name in self._sources and step.now >= self._check_at.get(name, step.now):
                self._check_at[name] = step.now + HOUR
                yield from self._removed(step, list(self._sources).index(name))

    def _date_new_ports(self, step: Step) -> None:
        """Set `known_since` for the ports that a source has reported. The plan does not count."""
        self._ports_dated_at = step.now
        if (undated := np.isnan(self.known_since) & step.wiring.current).any():
            is_reported = ~step.readings.unseen_since(-np.inf) | (self.peer != NO_PEER)
            self.known_since[undated & is_reported] = step.now

    def _compare(self, step: Step, old: Wiring) -> Iterator[LogEntry]:
        now, wiring = step.now, step.wiring
        self.fit(len(wiring))
        self._date_new_ports(step)
        self._sources |= {name: now for name in wiring.discovered if name not in self._sources}
        reported = np.zeros(self.size, np.bool_)
        for source, (name, since) in enumerate(self._sources.items()):
            if (links := wiring.discovered.get(name)) is None:
                continue
            if (changed := links[self.peer[links] != wiring.peer[links]]).size:
                ends = np.array([changed, wiring.far[changed]])
                is_free = (self.peer[ends] == NO_PEER).all(axis=0)
                yield from self._recabled(step, old, changed[~is_free], source)
                found = changed[is_free]
                self._connect(wiring, found, source)
                for link in found[self._is_new(step, found, since)].tolist():
                    new = _ends(wiring, link)
                    text = f"{link_name(new)} was added."
                    yield _entry(now, EntryType.LINK_ADDED, text, [], [new])
            reported[links] = self.peer[links] == wiring.peer[links]
        # The links of a source that was taken out of the config are forgotten, not removed.
        dropped = [at for at, name in enumerate(self._sources) if name not in wiring.discovered]
        self.peer[np.isin(self.source, dropped)] = NO_PEER
        missing = which((self.peer > np.arange(self.size)) & ~reported)
        self._missing = {link: self._missing.get(link, now) for link in missing.tolist()}

    def _is_new(self, step: Step, links: Indices, source_since: float) -> Bools:
        """Tell links that were just plugged in from those that were only just discovered."""
        state, lately = step.down_log.state, step.now - _DISCOVERY_TIME
        ends = np.array([links, step.wiring.far[links]])
        was_down = (state.changed_at[ends] > lately) | ~np.isnan(state.down_since[ends])
        has_new_ports = ~(self.known_since[ends] <= lately).any(axis=0) & (source_since <= lately)
        return np.asarray((was_down.any(axis=0) | has_new_ports) & (source_since < step.now))

    def _recabled(self, step: Step, old: Wiring, links: Indices, source: int) -> Iterator[LogEntry]:
        """Log the links that have an end which used to lead somewhere else."""
        if not links.size:
            return
        wiring, old_peer = step.wiring, self.peer.copy()  # Two cables may have changed places.
        old_nodes = set(wiring.node_of[old_peer != NO_PEER].tolist())
        moved: dict[int, list[int]] = {}  # By link, its ends that had another peer.
        for link in links.tolist():
            ends = [end for end in wiring.ends(link) if old_peer[end] != NO_PEER]
            if (self.source[ends] == source).any():
                moved[link] = ends
        self._disconnect(np.array([end for ends in moved.values() for end in ends], np.intp))
        self._connect(wiring, np.array(list(moved), np.intp), source)
        for link, ends in moved.items():
            was, now = old_peer.item(ends[0]), wiring.peer.item(ends[0])
            if len(ends) == 1 and _is_same_socket(wiring, was, now, old_nodes):
                continue
            if any(_is_swapped(old, wiring, old_peer.item(end), end) for end in ends):
                continue
            before = [(wiring.ports[end], wiring.ports[old_peer[end]]) for end in ends]
            after = _ends(wiring, link)
            replaced = " and ".join(map(link_name, before))
            text = f"{link_name(after)} was cabled in place of {replaced}."
            if {*map(str, before[0])} == {*map(str, after)}:
                text = f"{link_name(after)} now ends on other hardware with the same name."
            yield _entry(step.now, EntryType.LINK_RECABLED, text, before, [after])

    def _removed(self, step: Step, source: int) -> Iterator[LogEntry]:
        """Log the links that have long been missing, and whose ports are gone or shut down.

        A port that still reads as down may have lost its cable, or may only have a fault.
        """
        wiring, state, oldest = step.wiring, step.down_log.state, step.now - self._forget_after
        overdue = np.array([x for x, since in self._missing.items() if since <= oldest], np.intp)
        for link in overdue[self.source[overdue] == source].tolist():
            ends = [link, self.peer.item(link)]
            is_shut_down = state.disabled_until[ends].max() == np.inf
            if not is_shut_down and any(step.readings.seen_since(end, oldest) for end in ends):
                continue
            self._disconnect(np.array(ends, np.intp))
            before = tuple(wiring.ports[x] for x in sorted(ends, key=lambda x: ~wiring.on_host[x]))
            text = f"{link_name(before)} was removed."
            yield _entry(step.now, EntryType.LINK_REMOVED, text, [before], [])

    def _connect(self, wiring: Wiring, links: Indices, source: int) -> None:
        ends = np.concatenate([links, wiring.far[links]])
        self.peer[ends], self.source[ends] = wiring.peer[ends], source

    def _disconnect(self, ports: Indices) -> None:
        ports = ports[self.peer[ports] != NO_PEER]
        ends = np.concatenate([ports, self.peer[ports]])
        self.peer[ends], self.source[ends], self.known_since[ends] = NO_PEER, -1, np.inf
        for end in ends.tolist():
            self._missing.pop(end, None)


def _is_same_socket(wiring: Wiring, old: int, new: int, old_nodes: set[int]) -> bool:
    """Whether a cable has stayed put, while its adapter was replaced or its node was renamed."""
    before, after = wiring.ports[old], wiring.ports[new]
    if before.guid is not None and after.guid is not None:  # A rename would keep the GUID.
        return before[:2] == after[:2] and bool(wiring.on_host[new])
    has_left = (wiring.peer[wiring.ports_of(wiring.node_of[old])] == NO_PEER).all()
    return before.port == after.port and bool(has_left) and wiring.node_of[new] not in old_nodes


def _is_swapped(old: Wiring, wiring: Wiring, old_peer: int, port: int) -> bool:
    """Whether a port leads to the same slot of a host, which now has an adapter from another."""
    peer = wiring.peer.item(port)
    if max(old_peer, port) >= len(old) or not wiring.on_host[peer]:
        return False
    is_same_port = old.ports[port][:2] == wiring.ports[port][:2]
    return is_same_port and old.ports[old_peer][:2] == wiring.ports[peer][:2]


def _ends(wiring: Wiring, link: int) -> _Link:
    return tuple(wiring.ports[end] for end in wiring.ends(link))


def _entry(
    now: float, change: EntryType, text: str, before: Sequence[_Link], after: Sequence[_Link]
) -> LogEntry:
    ports = tuple(dict.fromkeys(port for link in (*after, *before) for port in link))
    old, new = (
        {"links": [[port.to_json() for port in link] for link in links]} if links else None
        for links in (before, after)
    )
    return LogEntry(now, change, ports=ports, text=text, before=old, after=new)
