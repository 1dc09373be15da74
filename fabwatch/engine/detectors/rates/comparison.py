"""Compares a port's rate, or its count of bursts, with its peers'."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.episodes import Episodes
from fabwatch.engine.common.peers import (
    CLASSES,
    Usual,
    by_class,
    peer_classes,
    sampled,
    usual_among,
)
from fabwatch.engine.ingest.counters import GAP_INTERVALS, CounterTrack
from fabwatch.engine.step import Step
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Doubles, Floats, Indices, which

_AS_BUSY = 0.75  # Of a port's load, rounded down to a power of two.
_PRONE = 3  # A healthy port may have this many times the bursts of its average peer.

Rates = Callable[[Indices], Floats]  # Returns a rate for each of the ports that it is given.


class Peers:
    """The ports that give one counter, in one step."""

    def __init__(self, rules: Rules, step: Step, track: CounterTrack) -> None:
        self._rules, self._step, self._track = rules, step, track

    @cached_property
    def _classes(self) -> dict[int, Indices]:
        """The working ports of each class. Under -1 are a few of every class."""
        readings, track = self._step.readings, self._track
        is_read = self._step.now - track.at <= GAP_INTERVALS * np.maximum(
            readings.spacing, self._rules.rates.window
        )
        ports = which(is_read & ~track.saturated & readings.not_down)
        classes = dict(by_class(readings.wiring, ports, 1))
        return classes | {-1: np.concatenate([ports[:0], *classes.values()])}

    def _of_class(self, each: int) -> Indices:
        members = self._classes.get(each)
        is_enough = members is not None and len(members) >= self._rules.rates.peers
        return self._classes[each if is_enough else -1]

    def _load(self, ports: Indices) -> Floats:
        """The load of each port's link, in its busier direction."""
        load, far = self._step.readings.smooth_load, self._step.wiring.far
        return np.nan_to_num(np.fmax(load[ports], load[far[ports]]))

    def alike(self, ports: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Yield positions in `ports`, and their peers: as busy as they are, if enough are.

        A link that has no other to compare with is left out.
        """
        wiring, busy = self._step.wiring, self._rules.impact.busy
        classes = peer_classes(wiring)[ports]
        halvings = np.ceil(-np.log2(self._load(ports).clip(max(busy, 1e-9), 1))).astype(np.intp)
        groups = halvings * CLASSES + classes
        for group in which(np.bincount(groups) > 0).tolist():
            members, load = self._of_class(group % CLASSES), _AS_BUSY / 2 ** (group // CLASSES)
            theirs = self._load(members)
            choices = members[theirs >= load], members[theirs >= busy]
            peers = next((x for x in choices if self._links(x) >= self._rules.rates.peers), members)
            if self._links(peers) > 1:
                yield which(groups == group), peers

    def _links(self, ports: Indices) -> int:
        return len(set(self._step.wiring.link_of[ports[: 2 * self._rules.rates.peers]].tolist()))

    def usual(self, peers: Indices, rates: Rates) -> Usual:
        return usual_among(self._step.wiring, peers, rates(peers))

    def limit(self, usual: Usual, ports: Indices) -> float:
        """Return the rate that stands out at these ports. It is higher if the peers differ more."""
        rule = self._step.rules.at(ports).rates
        # Of n log-normal rates, the common one is a standard deviation above the median, and the
        # highest about sqrt(2 ln n). The limit is one more.
        deviations = math.sqrt(2 * math.log(max(len(self._step.wiring), 2)))
        spread = (usual.common / usual.median) ** deviations if usual.median > 1e-9 else np.inf
        times: float = np.minimum(np.maximum(spread, rule.times_usual), rule.most_times_usual)
        return usual.common * times

    def job_limits(self, ports: Indices, since: Doubles, rates: Rates) -> Floats:
        """Return the rate at which each adapter stands out from those that share its traffic.

        Those are its job's, its rail's in that job, and the others whose rates rose with its own.
        """
        step, rule = self._step, self._rules.rates
        traffic, hosts = step.placement.traffic, step.wiring.node_of[ports]
        limits = np.zeros(len(ports), np.float32)
        for job in {x for host in set(hosts.tolist()) for x in traffic.on_host.get(host, ())}:
            peers = sampled(traffic.ports(job))
            peers = peers[step.wiring.on_host[peers] & (self._track.at[peers] > -np.inf)]
            peers = peers[step.readings.working_gbps[peers] > 0]  # One that is down counts nothing.
            own = which(np.isin(hosts, job.hosts))
            rails, own_rails = self._names(peers), self._names(ports[own])
            groups = [(own[own_rails == rail], peers[rails == rail]) for rail in set(own_rails)]
            for chosen, alike in groups if job.assumed else [*groups, (own, peers)]:
                limit = self._beside_others(ports[chosen], alike, rates)
                limits[chosen] = np.maximum(limits[chosen], limit)
        margin = 1.5 * max(rule.window, float(step.readings.spacing[ports].max()))
        slots = since // margin
        for slot in set(slots.tolist()):
            together = np.abs(slots - slot) <= 1
            if len(set(hosts[together].tolist())) >= rule.peers:
                own, usual = slots == slot, self.usual(ports[together], rates)
                limits[own] = np.maximum(limits[own], self.limit(usual, ports[own]))
        return limits

    def _beside_others(self, ports: Indices, peers: Indices, rates: Rates) -> float:
        """Return a job's limit. The worst host is left out, as a small job has few others."""
        hosts = self._step.wiring.node_of[peers]
        others = peers[hosts != hosts[rates(peers).argmax()]] if peers.size else peers
        return self.limit(self.usual(others, rates), ports) if others.size else 0

    def _names(self, ports: Indices) -> NDArray[np.str_]:
        """The ports' names on their hosts. Adapters of one name are taken to be one rail."""
        return np.array([self._step.wiring.ports[port].port for port in ports.tolist()], np.str_)

    def chance_of_bursts(self, episodes: Episodes, port: int, watched: float) -> float:
        """Return how likely a healthy port is to have this one's bursts, going by its peers'."""
        from scipy.special import gammainc  # Slow to import, and a healthy run never needs it.

        bursts, typical = episodes.recurring[port], np.median(episodes.peak[episodes.port == port])
        peers, counts = self._bursts_of_peers(episodes, port, float(typical))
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
        counts = counts[~np.isin(peers, episodes.port[episodes.ongoing])]  # Those may be faults.
        return _PRONE * float(counts.sum()) / max(len(peers) * (self._step.now - since), 1)

    def _bursts_of_peers(
        self, episodes: Episodes, port: int, size: float
    ) -> tuple[Indices, Floats]:
        """Return a port's peers, and how many bursts each had that were not far below this size."""
        wiring = self._step.wiring
        peers = self._of_class(peer_classes(wiring).item(port))
        peers = peers[wiring.link_of[peers] != wiring.link_of[port]]
        times = self._step.rules.of(port).rates.times_usual
        as_large = np.sort(episodes.port[episodes.peak * times > size])
        counts = as_large.searchsorted(peers, "right") - as_large.searchsorted(peers)
        return peers, counts.astype(np.float32)
