"""Groups the routes that fail, so that one cause gives one fault."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from fabwatch.engine.routes.faults import Flows, Problem, RouteFault
from fabwatch.engine.routes.subnets import DEAD, HOST, MISSING, Subnet
from fabwatch.model.routes import NO_ROUTE
from fabwatch.util.arrays import Indices, which

_Key = tuple[Problem, Hashable]


@dataclass
class _Cause:
    entries: list[int]
    lids: list[int] = field(default_factory=list)
    # The destinations that are cut off, by the packed mask of the leaves that they are cut from.
    cut: dict[bytes, list[int]] = field(default_factory=lambda: defaultdict(list))


class Causes:
    def __init__(self, net: Subnet, owner: Indices, rivals: dict[int, list[int]]) -> None:
        self._net, self._owner, self._rivals = net, owner, rivals
        self._causes: dict[_Key, _Cause] = {}

    def add(self, lid: int, adapter: int, entries: Indices, leaves: Indices, ends: Indices) -> None:
        """Record a LID's failed routes, which start at the rows `leaves` and end at `ends`."""
        net, last = self._net, entries[ends]
        leads = net.next.take(last)
        if (missing := leads == MISSING).any():
            is_lost = bool((entries[net.weight > 0] & 255 == NO_ROUTE).all())
            rows = np.unique(last[missing])
            # Lost from every table, it says nothing of the switches, so it joins only its leaf's.
            key = rows.tobytes(), is_lost and int(net.leaf(np.array(adapter)))
            self._record((Problem.NO_ROUTE, key), rows, lid, adapter, leaves[missing])
        for entry in np.unique(last[~missing]).tolist():
            lead, hops = net.next.item(entry), [entry]
            problem = {HOST: Problem.WRONG_HOST, DEAD: Problem.DEAD_PORT}.get(lead, Problem.LOOP)
            if problem is Problem.LOOP:
                hops = self._loop(entries, entry, adapter)
            # Each of a switch's wrong deliveries is part of one wrong idea of its hosts.
            place = entry >> 8 if problem is Problem.WRONG_HOST else hops[0]
            self._record((problem, place), np.array(hops), lid, adapter, leaves[last == entry])

    def _record(self, key: _Key, entries: Indices, lid: int, adapter: int, leaves: Indices) -> None:
        if (cause := self._causes.get(key)) is None:
            cause = self._causes[key] = _Cause(entries.tolist())
        elif key[0] is Problem.WRONG_HOST and entries[0] not in cause.entries:
            cause.entries += entries.tolist()
        mask = np.zeros(len(self._net), np.bool_)
        mask[leaves] = True
        cause.lids.append(lid)
        cause.cut[np.packbits(mask).tobytes()].append(adapter)

    def _loop(self, entries: Indices, entry: int, adapter: int) -> list[int]:
        """List a loop from its switch nearest the destination, which sends the wrong way."""
        net, loop = self._net, [entry]
        while (entry := entries.item(net.next.item(entry))) != loop[0]:
            loop.append(entry)
        hops = net.graph.hops_from(int(net.leaf(np.array(adapter))))
        first = loop.index(min(loop, key=lambda x: (hops[x >> 8], x)))
        return loop[first:] + loop[:first]

    def faults(self) -> Iterator[RouteFault]:
        net, groups, shared = self._net, defaultdict[_Key, list[_Cause]](list), self._dead_parts()
        for key, cause in self._causes.items():
            part = shared.get(cause.entries[0]) if key[0] is Problem.DEAD_PORT else None
            groups[key if part is None else (key[0], part)].append(cause)
        for (problem, _), causes in groups.items():
            # Of a trunk's two ends, name the leaf's.
            causes.sort(key=lambda x: (not net.weight[x.entries[0] >> 8], x.entries[0]))
            flows = (
                Flows(
                    net.sources_on(np.unpackbits(np.frombuffer(mask, np.uint8)) > 0), np.unique(x)
                )
                for cause in causes
                for mask, x in cause.cut.items()
            )
            hops = (net.hop(*divmod(x, 256)) for cause in causes for x in cause.entries)
            lids = {lid for cause in causes for lid in cause.lids} - {0}
            possible = {x for lid in lids for x in self._rivals.get(lid, ())}
            sure = tuple(sorted(lids - possible))
            yield RouteFault(problem, tuple(hops), tuple(flows), sure, tuple(sorted(possible)))

    def _dead_parts(self) -> dict[int, Hashable]:
        """Name the cable or the switch that each dead port leads to."""
        net, wiring = self._net, self._net.wiring
        dead = {x.entries[0]: x for key, x in self._causes.items() if key[0] is Problem.DEAD_PORT}
        parts: dict[int, Hashable] = {}
        for entry in (x for x in dead if net.cabled.item(x)):
            row = net.row_of.item(wiring.node_of.item(net.far.item(entry)))
            is_gone = row >= 0 and not net.is_joined[row]
            parts[entry] = (
                ("switch", row) if is_gone else ("link", wiring.link_of[net.port.item(entry)])
            )
        loose = {entry: cause for entry, cause in dead.items() if entry not in parts}
        return parts | self._pair_ends(loose) | self._find_absent_switches(list(loose))

    def _pair_ends(self, loose: dict[int, _Cause]) -> dict[int, Hashable]:
        """Pair the ends of cables that are not listed: each end's routes fit the other's switch."""
        if len(loose) < 2:
            return {}
        net, ends = self._net, np.array(list(loose))
        rows, gain = ends >> 8, np.zeros((len(ends), len(ends)))
        own_lids = net.out[rows].argmin(axis=1)
        for at, (entry, cause) in enumerate(loose.items()):
            leaves = np.unique(net.leaf(np.concatenate(list(cause.cut.values()))))
            hops = net.distance[:, leaves].mean(axis=1)
            gain[at] = np.where(
                hops[rows] < hops[entry >> 8], hops[entry >> 8] - hops[rows], -np.inf
            )
            gain[at] += net.out[entry >> 8, own_lids] == entry & 255
        gain, parts = gain + gain.T, dict[int, Hashable]()
        pairs = np.argwhere(gain > 0)
        for one, other in ends[pairs[np.argsort(-gain[gain > 0], kind="stable")]].tolist():
            if one not in parts and other not in parts:
                parts[one] = parts[other] = "ends", one
        return parts

    def _find_absent_switches(self, loose: list[int]) -> dict[int, Hashable]:
        """Find a switch that is not listed, by the LID that several switches send into nothing."""
        net, rows = self._net, np.unique(np.array(loose, np.intp) >> 8)
        lids = which((self._owner == -1) & ~(net.out == 0).any(axis=0)) if loose else rows
        entries = (rows[:, None] << 8) + net.out[rows][:, lids]
        into = np.isin(entries, loose)
        parts: dict[int, Hashable] = {}
        for column in which(into.sum(axis=0) > 1).tolist():
            sent = entries[into[:, column], column].tolist()
            part = next((parts[x] for x in sent if x in parts), ("lid", column))
            parts |= dict.fromkeys(sent, part)
        # A parallel trunk to that switch does not carry its LID.
        by_row = {entry >> 8: part for entry, part in parts.items()}
        return {entry: by_row[entry >> 8] for entry in loose if entry >> 8 in by_row} | parts
