"""Compares a port's rate, or its count of bursts, with its peers'."""

import math
from collections.abc import Iterator
from functools import cached_property
from statistics import median

import numpy as np

from fabwatch.engine.common.episodes import Episodes
from fabwatch.engine.common.peers import (
    CLASSES,
    Usual,
    are_too_few,
    by_class,
    peer_classes,
    port_names,
    sampled,
    usual_among,
)
from fabwatch.engine.detectors.rates.table import MEASURES
from fabwatch.engine.detectors.rates.windows import Counts
from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.ingest.counters import GAP_INTERVALS, CounterTrack
from fabwatch.engine.step import Step
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import NO_PORTS, Doubles, Floats, Indices, largest, which
from fabwatch.util.identity import IdentityWatcher

_AS_BUSY = 0.75  # Of a port's load, rounded down to a power of two.
_MAX_KEPT = 8  # Sets of ports. Hosts, switches and both have counters of their own.
_PRONE = 3  # A healthy port may have this many times the bursts of its average peer.


class PeerGroups:
    """Sorts the working ports into classes, again only when those ports change."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._cabling = rules, IdentityWatcher()
        self._by_ports: dict[bytes, dict[int, Indices]] = {}

    def of(self, step: Step, track: CounterTrack) -> dict[int, Indices]:
        """Return the ports of each class that give a counter. Under -1 are a few of every class."""
        readings = step.readings
        works = track.at >= step.now - GAP_INTERVALS * self._rules.rates.window
        if (slow := which((track.at > -np.inf) & ~works)).size:
            works[slow] = step.now - track.at[slow] <= GAP_INTERVALS * readings.spacing[slow]
        works &= readings.not_down & ~track.saturated
        if self._cabling.changed(step.wiring) or len(self._by_ports) > _MAX_KEPT:
            self._by_ports = {}
        if (ports := np.packbits(works).tobytes()) not in self._by_ports:
            classes = {x: own.copy() for x, own in by_class(step.wiring, which(works), 1)}
            every = np.concatenate([NO_PORTS, *classes.values()])
            self._by_ports[ports] = classes | {-1: every}
        return self._by_ports[ports]


class Peers:
    """The ports that give one counter, in one step. `number` is its place in `MEASURES`."""

    def __init__(
        self, rules: Rules, step: Step, groups: PeerGroups, counts: Counts, number: int
    ) -> None:
        self._rules, self._step, self._groups = rules, step, groups
        self._counts, self._moved = counts, counts.of_counter(number)
        self._known: dict[bool, Floats] = {}  # The levels of those rows, and of their bursts.
        self._track = step.readings.counters[MEASURES[number].counter]

    @cached_property
    def _classes(self) -> dict[int, Indices]:
        return self._groups.of(self._step, self._track)

    def _of_class(self, each: int) -> Indices:
        members = self._classes.get(each)
        is_enough = members is not None and len(members) >= self._rules.rates.peers
        return self._classes[each if is_enough else -1]

    def _load(self, ports: Indices) -> Floats:
        """The load of each port's link, in its busier direction."""
        load, far = self._step.readings.smooth_load, self._step.wiring.far
        known: Floats = np.fmax(np.fmax(load[ports], load[far[ports]]), 0)
        return known

    def alike(self, ports: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Yield positions in `ports`, and their peers: as busy as they are, if enough are.

        A link that has no other to compare with is left out.
        """
        busy, enough = self._rules.impact.busy, self._rules.rates.peers
        doublings = np.floor(np.log2(np.maximum(self._load(ports), max(busy, 1e-9))))
        groups = peer_classes(self._step.wiring)[ports] - doublings.astype(np.intp) * CLASSES
        for group in set(groups.tolist()):
            members, load = self._of_class(group % CLASSES), _AS_BUSY / 2 ** (group // CLASSES)
            theirs = self._load(members)
            for least in (load, busy, 0):
                if (links := self._links(peers := members[theirs >= least])) >= enough:
                    break
            if links > 1:
                yield which(groups == group), peers

    def _links(self, ports: Indices) -> int:
        return len(set(self._step.wiring.link_of[ports[: 2 * self._rules.rates.peers]].tolist()))

    def _levels(self, ports: Indices, of_bursts: bool = False) -> Floats:
        """Return the level of each of these ports. It is 0 where the counter has not moved."""
        moved, rows = self._moved
        if of_bursts not in self._known:
            self._known[of_bursts] = self._counts.levels(self._step, moved, rows, of_bursts)
        at = moved.searchsorted(ports)
        levels: Floats = self._known[of_bursts].take(at, mode="clip")
        levels *= moved.take(at, mode="clip") == ports
        return levels

    def usual(self, peers: Indices, of_bursts: bool = False) -> Usual:
        if are_too_few(len(self._moved[0]), len(peers)):
            return Usual()
        return usual_among(self._step.wiring, peers, self._levels(peers, of_bursts))

    def limit(self, usual: Usual, ports: Indices) -> float | Doubles:
        """Return the rate that stands out at these ports. It is higher if the peers differ more."""
        rule = self._step.rules.at(ports).rates
        least, most = rule.times_usual, rule.most_times_usual
        if not usual.common:
            return 0
        # Of n log-normal rates, the common one is a standard deviation above the median, and the
        # highest about sqrt(2 ln n). The limit is one more.
        deviations = math.sqrt(2 * math.log(max(len(self._step.wiring), 2)))
        spread = (usual.common / usual.median) ** deviations if usual.median > 1e-9 else np.inf
        times: float | Doubles = np.minimum(np.maximum(spread, least), most)
        return usual.common * times

    def job_limits(self, ports: Indices, since: Doubles) -> Floats:
        """Return the rate at which each adapter stands out from those that share its traffic.

        Those are its job's, its rail's in that job, and the others whose rates rose with its own.
        """
        step, rule = self._step, self._rules.rates
        traffic, hosts = step.placement.traffic, step.wiring.node_of[ports]
        limits, in_job = np.zeros(len(ports), np.float32), dict[PlacedJob, list[int]]()
        for position, host in enumerate(hosts.tolist()):
            for job in traffic.on_host.get(host, ()):
                in_job.setdefault(job, []).append(position)
        for job, positions in in_job.items():
            peers = sampled(traffic.ports(job))
            peers = peers[step.wiring.on_host[peers] & (self._track.at[peers] > -np.inf)]
            peers = peers[step.readings.working_gbps[peers] > 0]  # One that is down counts nothing.
            own, levels, names = np.array(positions), self._levels(peers), port_names(step.wiring)
            rails, own_rails = names[peers], names[ports[own]]
            groups = [(own[own_rails == x], rails == x) for x in set(own_rails.tolist())]
            for chosen, alike in groups if job.assumed else [*groups, (own, slice(None))]:
                if (usual := self._among_others(peers[alike], levels[alike])).common:
                    limits[chosen] = np.maximum(limits[chosen], self.limit(usual, ports[chosen]))
        if len(ports) < rule.peers:
            return limits
        margin = 1.5 * max(rule.window, largest(step.readings.spacing[ports]))
        slots = since // margin
        for slot in set(slots.tolist()):
            together = np.abs(slots - slot) <= 1
            if len(set(hosts[together].tolist())) >= rule.peers:
                own, usual = slots == slot, self.usual(ports[together])
                limits[own] = np.maximum(limits[own], self.limit(usual, ports[own]))
        return limits

    def _among_others(self, peers: Indices, levels: Floats) -> Usual:
        """Return what is usual in a job. The worst host is left out, as a small job has few."""
        if np.count_nonzero(levels) < 2:
            return Usual()
        hosts = self._step.wiring.node_of[peers]
        others = which(hosts != hosts[levels.argmax()])
        return usual_among(self._step.wiring, peers[others], levels[others])

    def chance_of_bursts(self, episodes: Episodes, port: int, watched: float) -> float:
        """Return how likely a healthy port is to have this one's bursts, going by its peers'."""
        from scipy.special import gammainc  # Slow to import, and a healthy run never needs it.

        bursts, typical = episodes.recurring[port], median([x.peak for x in episodes.by_port[port]])
        peers, counts = self._bursts_of_peers(episodes, port, typical)
        if not peers.size:
            return 0
        sound = counts[~np.isin(peers, list(episodes.recurring))]
        usual = (sound.sum() + 0.5) / len(peers)  # A few quiet peers do not prove a rate of 0.
        usual = max(usual, usual_among(self._step.wiring, peers, counts).common)
        expected = _PRONE * usual * min((bursts.last - bursts.since) / watched, 1)
        return float(gammainc(bursts.episodes - 1, expected))

    def bursts_per_second(self, episodes: Episodes, port: int, size: float, since: float) -> float:
        """Return how often a healthy port may have a burst like this, going by its peers'."""
        peers, counts = self._bursts_of_peers(episodes, port, size)
        counts = counts[~np.isin(peers, list(episodes.ongoing))]  # Those may be faults.
        return _PRONE * float(counts.sum()) / max(len(peers) * (self._step.now - since), 1)

    def _bursts_of_peers(
        self, episodes: Episodes, port: int, size: float
    ) -> tuple[Indices, Floats]:
        """Return a port's peers, and how many bursts each had that were not far below this size."""
        wiring = self._step.wiring
        peers = self._of_class(peer_classes(wiring).item(port))
        peers = peers[wiring.link_of[peers] != wiring.link_of[port]]
        times = self._step.rules.of(port).rates.times_usual
        ports, peaks = episodes.peaks
        as_large = ports[peaks * times > size]
        counts = as_large.searchsorted(peers, "right") - as_large.searchsorted(peers)
        return peers, counts.astype(np.float32)
