"""Recognises a node's outage by its links going down together."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.ingest.link_downs.link_state import DownVerdict, LinkDownEvent, LinkState
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.rules.incidents import NodeDownRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import NO_DETAILS

_FEW = 0.1


@dataclass(eq=False, slots=True)
class NodeOutage:
    node: str
    after: float
    by: float
    total: int  # The links that it had.
    downs: Counter[int] = field(default_factory=Counter)  # By link.
    last_active: float = 0.0
    is_down: bool = False
    down_until: float = 0.0
    restarted: bool = False  # It fell silent, reset its counters, or stayed down.
    may_be_planned: bool = False  # Nothing could show a restart, and it looks like one.

    @property
    def key(self) -> tuple[str, float]:
        return self.node, self.by


class Restarts(Part):
    def __init__(self, rule: NodeDownRule, together: float) -> None:
        self._rule, self.together = rule, together
        self.outages: dict[str, NodeOutage] = {}
        self._boot_downs: Counter[tuple[str, int]] = Counter()

    def sync_state(self, codec: StateCodec) -> None:
        self.outages = codec.value("outages", dict[str, NodeOutage], self.outages)
        self._boot_downs = Counter(codec.pairs("forgiven", tuple[str, int], int, self._boot_downs))

    def update(
        self, now: float, readings: Readings, state: LinkState, recent: Iterable[LinkDownEvent]
    ) -> None:
        """Explain the link downs that belong to a node's outage or to its boot."""
        lost: dict[int, list[LinkDownEvent]] = {}
        for event in recent:
            # A link that was trained when first seen says nothing against its node.
            waiting = not event.times and event.link in state.inactive
            if now - event.noticed <= self.together and not waiting:
                lost.setdefault(event.link, []).append(event)
        if any(event.verdict is DownVerdict.PENDING for each in lost.values() for event in each):
            self._attribute(now, readings, state, lost)
        # A link that came back, and then went with the node at its other end, is that node's.
        active = (x for x in self.outages.values() if x.is_down or x.last_active == now)
        owner = {link: x for x in sorted(active, key=lambda each: each.by) for link in x.downs}
        for name, outage in list(self.outages.items()):
            links = np.array(list(outage.downs))
            heard = np.maximum(readings.heard[links], readings.heard[readings.wiring.far[links]])
            down = np.array([x in state.down and x not in state.inactive for x in outage.downs])
            down &= [owner.get(x, outage).by <= outage.by for x in outage.downs]
            gone = down | ((heard <= outage.by) & (heard > -np.inf))
            if outage.is_down:  # It may have come back only just now.
                outage.down_until = now
            outage.is_down = bool(down.any() and gone.sum() > outage.total / 2)
            if (node := readings.wiring.node_index.get(name)) is not None:  # Else it was renamed.
                resets = readings.reset_by[readings.wiring.ports_of(node)]
                outage.restarted |= bool(np.any(resets > outage.after))
            if outage.is_down:
                outage.restarted |= now - outage.by > self.together / 2
                outage.last_active = outage.down_until = now
            elif now - outage.last_active > self._rule.boot_grace + self.together:
                del self.outages[name]
                for link in outage.downs:
                    self._boot_downs.pop((name, link), None)

    def _attribute(
        self, now: float, readings: Readings, state: LinkState, lost: dict[int, list[LinkDownEvent]]
    ) -> None:
        wiring = readings.wiring
        cabled = (link for link in lost if not wiring.inside_host[link])
        touched = Counter(int(wiring.node_of[end]) for link in cabled for end in wiring.ends(link))
        suspects = [
            _Suspect(node, readings, state, lost) for node, links in touched.items() if links > 1
        ]
        # A link has two ends: the likeliest node takes its links before the others are judged.
        free = set(lost)
        for suspect in sorted(suspects, key=_Suspect.order):
            links = free & suspect.lost
            if suspect.went_away(links):
                free -= links
                losses = [event for link in links for event in lost[link]]
                self._attribute_to_node(now, wiring.nodes[suspect.node].name, suspect, losses)
        for link in free:
            for end in wiring.ends(link):
                self._add_late_link(wiring.ports[end].node, lost[link])
                self._suppress_boot_downs(wiring.ports[end].node, lost[link])

    def _attribute_to_node(
        self, now: float, node: str, suspect: "_Suspect", losses: list[LinkDownEvent]
    ) -> None:
        new = [event for event in losses if event.verdict is not DownVerdict.EXPLAINED]
        if not new:
            return
        after, by = _when_lost(new)
        last = self.outages.get(node)
        has_booted = last and not last.is_down and by - last.last_active > self._rule.boot_grace
        if not last or (has_booted and last.restarted):
            # Links that were shut down say nothing against a node that is still running.
            if suspect.answers and not suspect.went_away({x.link for x in losses} - suspect.shut):
                return
            for link in last.downs if last else ():
                self._boot_downs.pop((node, link), None)
            self.outages[node] = NodeOutage(node, min(after, by), by, len(suspect.live))
        outage = self.outages[node]
        outage.last_active = now
        outage.restarted |= suspect.interrupted
        outage.downs.update(dict.fromkeys(suspect.dark, 0))
        for event in new:
            event.verdict = DownVerdict.EXPLAINED
            outage.downs[event.link] += event.times

    def _add_late_link(self, node: str, losses: list[LinkDownEvent]) -> None:
        """Add a link that was read late: it is down with its node, or was unread meanwhile."""
        outage, event = self.outages.get(node), losses[-1]
        if not outage or event.verdict is not DownVerdict.PENDING or event.link in outage.downs:
            return
        spans_it = event.after < outage.by <= event.by and event.times <= self._rule.boot_downs
        if spans_it or (outage.is_down and event.ended is None):
            event.verdict = DownVerdict.EXPLAINED
            outage.downs[event.link] = event.times
            outage.total = max(outage.total, len(outage.downs))

    def _suppress_boot_downs(self, node: str, losses: list[LinkDownEvent]) -> None:
        """Explain a boot's later downs, which come singly as drivers start each adapter."""
        outage = self.outages.get(node)
        for event in losses:
            if outage and event.verdict is DownVerdict.PENDING and event.link in outage.downs:
                downs = self._boot_downs[node, event.link] + event.times
                if downs < self._rule.boot_downs:
                    self._boot_downs[node, event.link] = downs
                    event.verdict = DownVerdict.EXPLAINED


def _when_lost(losses: list[LinkDownEvent]) -> tuple[float, float]:
    """Return the times between which links went down together. One may have bounced before."""
    by_link: dict[int, list[LinkDownEvent]] = {}
    for event in sorted(losses, key=lambda each: each.by):
        by_link.setdefault(event.link, []).append(event)
    after = max(events[0].after for events in by_link.values())
    by = min(next((x.by for x in each if x.by > after), each[-1].by) for each in by_link.values())
    return after, by


class _Suspect:
    """The evidence that one node, rather than its cables, is what failed."""

    def __init__(
        self,
        node: int,
        readings: Readings,
        state: LinkState,
        lost: Mapping[int, list[LinkDownEvent]],
    ) -> None:
        wiring = readings.wiring
        ports = wiring.ports_of(node)
        ports = ports[~wiring.inside_host[ports]]
        links = wiring.link_of[ports]
        self.node = node
        self.lost = {link for link in links.tolist() if link in lost}
        enabled_at = np.maximum(
            state.disabled_until[ports], state.disabled_until[wiring.far[ports]]
        )
        self.shut = set(links[enabled_at == np.inf].tolist())
        unused = (readings.latest("up")[ports] == 0) | (state.disabled_until[ports] == np.inf)
        self.live = {link for link in links[~unused].tolist() if link not in state.down} | self.lost
        self._is_host = bool(wiring.is_host[node])
        self._has_peers = bool((wiring.peer[ports] >= 0).any())
        trunks = (wiring.peer[ports] >= 0) & ~wiring.on_host[wiring.far[ports]]
        self._trunks = set(links[trunks].tolist()) & self.live
        losses = [event for link in self.lost for event in lost[link]]
        heard, far_heard = readings.heard[ports], readings.heard[wiring.far[ports]]
        latest = max(far_heard.max(), *(event.by for event in losses))
        silent = -np.inf < heard.max() < latest  # False if the node is never read itself.
        # In-band, nothing reports a dead leaf's host links down: both their ends just fall silent.
        dark = links[(far_heard < latest) & (far_heard > -np.inf)].tolist() if silent else []
        self.dark = set() if self._is_host else (set(dark) & self.live) - self.lost
        # Silent trunks may only mean that no switch is read, unless its hosts have lost it too.
        if 2 * len(self.lost - self._trunks) <= len(self.live - self._trunks):
            self.dark -= self._trunks
        reset = readings.reset_by[ports].max() > min(event.after for event in losses)
        self._seen_to_go = any(event.times for event in losses)
        self.interrupted = bool(silent or reset)
        self.answers = bool(heard.max() >= latest) and not reset
        # A port with no cabling may be unused, unless no port has any.
        midway = (max(event.after for event in losses) + latest) / 2
        is_read = (heard > midway) & ((wiring.peer[ports] >= 0) | (not self._has_peers))
        self._stayed_up = (set(links[is_read].tolist()) & self.live) - self.lost
        self._readings, self._logs_downs = readings, bool(readings.logged[ports].any())

    def order(self) -> tuple[int, float]:
        """Sort key: switches with trunks or a restart, then hosts, then the other switches."""
        place = 1 if self._is_host else 0 if self._trunks or self.interrupted else 2
        return place, -(len(self.lost) + len(self.dark)) / len(self.live) - self.interrupted

    def went_away(self, links: set[int]) -> bool:
        if len(links) < 2 or len(links) + len(self.dark) <= len(self.live) / 2:
            return False
        if self.answers and self._share_a_module(links):
            return False
        if not self.interrupted and links <= self._readings.wiring.circuit_ports.keys():
            return False  # A circuit switch may have moved them all, before the plan says so.
        if self._is_host:
            return len(links) > 2 or self._has_peers or self.interrupted
        if self._logs_downs:
            return False  # It is running, and its other links are unknown.
        if self._trunks and len((links | self.dark) & self._trunks) <= len(self._trunks) / 2:
            return False  # Its hosts went, and it did not.
        if self.answers and len(self._stayed_up) > _FEW * len(self.live):
            return False  # One of its boards went or, with no cabling, its hosts may have.
        # A switch that answers, and whose links were never seen up, has not gone anywhere.
        return self.interrupted or (len(links) > 2 and self._seen_to_go)

    def _share_a_module(self, links: set[int]) -> bool:
        """Whether these are the two links of a twin-port module, at either end."""
        if len(links) != 2:
            return False
        wiring, details = self._readings.wiring, self._readings.inventory.details
        modules = ([details.get(x, NO_DETAILS).module for x in wiring.ends(y)] for y in links)
        one, other = ({x.serial for x in each if x and x.has_serial} for each in modules)
        return not one.isdisjoint(other)
