"""Finds which jobs send traffic over a link, by the fabric's shape or its forwarding tables."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fabwatch.engine.impact.traffic.paths import Cut, Paths
from fabwatch.engine.impact.traffic.workloads import Workload, partners
from fabwatch.engine.routes.subnets import ports_by_number, tables_by_node
from fabwatch.model.estimate import Range
from fabwatch.model.job import Job
from fabwatch.model.routes import NO_ROUTE, Routes
from fabwatch.model.rules.impact import ImpactRule, Pattern
from fabwatch.model.topology import Tier
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import Bytes, Indices, which
from fabwatch.util.memoize import memoized

_NONE = -1
_MAX_HOPS = 16
_MAX_FLOWS = 2_000_000  # Past this, an all-to-all is sampled.
_MAX_UNROUTED_SHARE = 0.1
ASSUMED_JOB = "(assumed)"


class Forwarding:
    """Follows a job's flows through the switches' own forwarding tables."""

    def __init__(self, paths: Paths, routes: Routes) -> None:
        self._paths, wiring = paths, paths.wiring
        addresses = max((len(table.out_port) for table in routes.tables), default=0)
        # The last row is for a switch with no table, and the last column for no address.
        self._out = np.full((len(routes.tables) + 1, addresses + 1), NO_ROUTE, np.uint8)
        self._port = np.full((len(self._out), NO_ROUTE + 1), _NONE, np.intp)
        self._row = np.full(len(wiring.nodes), _NONE, np.intp)
        self._address = np.full(len(wiring), _NONE, np.intp)
        self.routed = np.zeros(len(wiring), np.bool_)  # The ports that some route leaves by.
        for row, (node, table) in enumerate(tables_by_node(wiring, routes).items()):
            self._port[row] = ports_by_number(wiring, node, table)
            self._add_table(row, node, table.out_port)

    def knows(self, link: int) -> bool:
        """Whether the tables route over a link. A link that is down is in no table."""
        return bool(self.routed[link] or self.routed[self._paths.wiring.far[link]])

    def loads(self, hosts: Indices, pattern: Pattern) -> dict[int, float] | None:
        """Return each port's load, in adapters. None if the tables do not fit the fabric."""
        wiring, rails = self._paths.wiring, self._rails(hosts)
        steps = partners(pattern, len(hosts), max(8, _MAX_FLOWS // max(rails.size, 1)))
        source = np.tile(rails.ravel(), len(steps))
        target = np.concatenate([np.roll(rails, -step, axis=0).ravel() for step in steps])
        paired = (source != _NONE) & (target != _NONE) & (source != target)
        port, target = source[paired], target[paired]
        flows, arrived, counts = len(port), 0, Counter[int]()
        for _ in range(_MAX_HOPS):
            used, times = np.unique(port, return_counts=True)
            counts.update(dict(zip(used.tolist(), times.tolist(), strict=True)))
            arrived += int(np.count_nonzero(wiring.far[port] == target))
            row = self._row[wiring.node_of[wiring.far[port]]]
            port = self._port[row, self._out[row, self._address[target]]]
            port, target = port[port != _NONE], target[port != _NONE]
        if not flows or arrived < flows * (1 - _MAX_UNROUTED_SHARE):
            return None
        return {port: count / len(steps) for port, count in counts.items()}

    def _add_table(self, row: int, node: int, out_port: Bytes) -> None:
        wiring = self._paths.wiring
        self._row[node], self._out[row, : len(out_port)] = row, out_port
        ports = self._port[row, out_port]
        self.routed[ports[ports != _NONE]] = True
        # An address belongs to the adapter that its last switch sends it to.
        last = which((ports != _NONE) & wiring.on_host[wiring.far[ports]])[::-1]
        self._address[wiring.far[ports[last]]] = last

    def _rails(self, hosts: Indices) -> Indices:
        """Return the hosts' adapters, with a row for each host and a column for each rail."""
        wiring = self._paths.wiring

        def natural(port: int) -> str:
            return re.sub(r"\d+", lambda number: number[0].zfill(8), wiring.ports[port].port)

        own = [
            sorted(ports[self._address[ports] != _NONE].tolist(), key=natural)
            for ports in map(wiring.ports_of, hosts.tolist())
        ]
        width = max(map(len, own), default=0)
        return np.array([each + [_NONE] * (width - len(each)) for each in own], np.intp)


@dataclass(eq=False, slots=True)
class PlacedJob:
    job: Job
    workload: Workload
    hosts: Indices  # Nodes of the wiring, in the order of the job's list.
    first_seen: float
    unmatched: tuple[str, ...] = ()
    ended: float = math.inf

    @property
    def assumed(self) -> bool:
        return not self.job.nodes

    @property
    def started(self) -> float:
        return self.first_seen if self.job.start is None else self.job.start

    @property
    def ended_by(self) -> float:
        """The latest that the job may have ended. Schedulers round times down to the second."""
        return self.ended + (1 if self.job.failed and self.ended % 1 == 0 else 0)

    def ran_in(self, after: float, by: float) -> bool:
        return self.ended_by > after and (self.job.start is None or self.job.start <= by)

    def checkpoint_and_restart(self, rule: ImpactRule) -> tuple[Range, Range]:
        """Return the seconds between the job's checkpoints, and that a restart takes."""
        checkpoint, restart = self.job.checkpoint_seconds, self.job.restart_seconds
        if checkpoint is None and not self.workload.profile.lockstep:
            checkpoint = 0
        return (
            rule.checkpoint if checkpoint is None else Range.exactly(checkpoint),
            rule.restart if restart is None else Range.exactly(restart),
        )


class Demand(NamedTuple):
    """A job's traffic over a cut in one direction, while it communicates."""

    adapters: float  # How many adapters' worth.
    streams: int  # The adapters that receive it. Static routing keeps each on one link.


class Traffic:
    """Jobs' traffic on the fabric. Make a new one when the jobs, cabling or routes change."""

    def __init__(
        self, paths: Paths, jobs: Sequence[PlacedJob], forwarding: Forwarding | None = None
    ) -> None:
        self.paths, self.jobs, self.forwarding = paths, jobs, forwarding

    @cached_property
    def on_host(self) -> dict[int, list[PlacedJob]]:
        jobs: dict[int, list[PlacedJob]] = {}
        for placed in self.jobs:
            for host in placed.hosts.tolist():
                jobs.setdefault(host, []).append(placed)
        return jobs

    @cached_property
    def matches_no_job(self) -> bool:
        """Whether no job has a known host. The scheduler then probably has other names for them."""
        return bool(self.jobs) and not any(each.hosts.size for each in self.jobs)

    @cached_property
    def sharing(self) -> set[PlacedJob]:
        """The jobs whose hosts' traffic may be another job's."""
        running = ([x for x in jobs if x.ended == math.inf] for jobs in self.on_host.values())
        return {placed for jobs in running if len(jobs) > 1 for placed in jobs}

    @cached_property
    def uncabled(self) -> set[PlacedJob]:
        """The jobs on several hosts that have no known cable."""
        many = (placed for placed in self.jobs if len(placed.hosts) > 1)
        return {x for x in many if (self.paths.wiring.peer[self.ports(x)] == NO_PEER).all()}

    @memoized
    def crossing(self, link: int) -> list[PlacedJob]:
        """Return the jobs that send over a link."""
        wiring = self.paths.wiring
        if not self.jobs or (tier := wiring.tier(link)) is Tier.FRONT_END:
            return []
        ends = wiring.ends(link)
        if wiring.on_host[ends[0]]:
            jobs = self.on_host.get(int(wiring.node_of[ends[0]]), [])
            if tier is Tier.SCALE_UP:
                return [x for x in jobs if x.job.gpus > 1 or not x.job.gpus_known]
            return [placed for placed in jobs if len(placed.job.nodes) != 1]
        trunk = self.paths.trunk(link)
        spanning = self._spanning(trunk.wide) if trunk else []
        by_shape = [x for x in spanning if trunk and self.paths.joins(trunk, self.leaves(x))]
        if not (self.forwarding and self.forwarding.knows(link)):
            return by_shape

        def sends(placed: PlacedJob) -> bool:
            if routed := self.loads(placed):
                return any(end in loads for loads in routed for end in ends)
            return placed in by_shape

        return [placed for placed in self.jobs if len(placed.hosts) > 1 and sends(placed)]

    @memoized
    def _spanning(self, cut: Cut) -> list[PlacedJob]:
        """Return the jobs whose hosts differ in their adapters inside a cut, and so cross it."""
        hosts = np.flatnonzero(cut.inside).tolist()
        jobs = dict.fromkeys(x for host in hosts for x in self.on_host.get(host, ()))
        return [x for x in jobs if np.ptp(cut.inside[x.hosts])]

    @memoized
    def demand(self, placed: PlacedJob, cut: Cut, pattern: Pattern) -> Demand:
        inside = cut.inside[placed.hosts].astype(np.int16)
        place = np.flatnonzero(inside)
        theirs = inside[(place + partners(pattern, len(inside))[:, None]) % len(inside)]
        surplus = np.maximum(inside[place] - theirs, 0)
        return Demand(surplus.mean(axis=0).sum(), surplus.max(axis=0).sum())

    @memoized
    def ports(self, placed: PlacedJob) -> Indices:
        return self.paths.wiring.ports_of_all(placed.hosts)

    @memoized
    def leaves(self, placed: PlacedJob) -> Indices:
        wiring = self.paths.wiring
        return np.unique(wiring.node_of[wiring.far[self.paths.adapters_of(placed.hosts)]])

    @cached_property
    def on_leaf(self) -> dict[int, list[PlacedJob]]:
        """By leaf, the jobs that send beyond it."""
        wiring, jobs = self.paths.wiring, dict[int, list[PlacedJob]]()
        for placed in self.jobs:
            own, size = self.paths.adapters_of(placed.hosts), len(wiring.nodes)
            pairs = np.unique(wiring.node_of[wiring.far[own]] * size + wiring.node_of[own])
            leaves, hosts = np.unique(pairs // size, return_counts=True)
            for leaf in leaves[hosts < len(placed.hosts)].tolist():
                jobs.setdefault(leaf, []).append(placed)
        return jobs

    def routed(self, placed: PlacedJob, link: int) -> list[dict[int, float]] | None:
        """Return the job's `loads`, if the forwarding tables route over this link."""
        return self.loads(placed) if self.forwarding and self.forwarding.knows(link) else None

    @memoized
    def loads(self, placed: PlacedJob) -> list[dict[int, float]] | None:
        """For each of the job's patterns, every port's load by the tables, if they can tell."""
        if not self.forwarding or placed.workload.sprays:
            return None
        found = []
        for pattern in placed.workload.profile.patterns:
            if (loads := self.forwarding.loads(placed.hosts, pattern)) is None:
                return None
            found.append(loads)
        return found
