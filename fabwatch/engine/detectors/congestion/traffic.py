"""The traffic in each direction of each link, as far as either end shows it."""

import math
from dataclasses import InitVar, dataclass
from functools import cached_property
from statistics import median

import numpy as np

from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.step import Step
from fabwatch.model.finding import Severity
from fabwatch.model.rules.congestion import CongestionRule
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Bytes, Floats, Indices, is_in, which

BUSY = 0.05  # Of line rate. Below this a port is idle, or paused for good.
SLOWED = 0.75  # Of a port's load before it stalled.
MEMBER = 1 / 3  # Of the stall that counts: enough to belong to a tree.


class Measure:
    """What a stall was read from. NumPy compares an array with an enum ten times more slowly."""

    SECONDS = 0
    TICKS = 1  # Their length is uncertain.
    FRAMES = 2  # The time that one pauses for is uncertain.


class Directions:
    """Where each direction of each link leads.

    Direction `p` is what port `p` sends. After those comes what each port that is `alone`, with no
    known peer, receives. All that no source reads is taken as one switch, the node `unseen`.
    """

    def __init__(self, wiring: Wiring, alone: Indices, heard: Bools) -> None:
        self.wiring, self.heard, self.unseen = wiring, heard, len(wiring.nodes)
        is_read = wiring.is_host.copy()
        is_read[wiring.node_of[heard]] = True
        near = np.where(is_read[wiring.node_of], wiring.node_of, self.unseen)
        far = np.where(wiring.peer == NO_PEER, self.unseen, near[wiring.far])
        self.port: Indices = np.concatenate([np.arange(len(wiring)), alone])
        self.sender: Indices = np.concatenate([near, far[alone]])
        self.receiver: Indices = np.concatenate([far, near[alone]])
        is_host = np.append(wiring.is_host, False)
        self.from_host: Bools = is_host[self.sender]
        self.to_host: Bools = is_host[self.receiver]
        self.climb = wiring.climb[self.port].astype(np.int8)
        # The directions that a switch sends on. A switch's own port stands for what it sends.
        self.can_queue: Bools = ~self.from_host & (self.to_host | (self.sender != self.unseen))
        self.can_queue &= wiring.current[self.port]

    def of_ports(self, ports: Indices) -> Indices:
        """Return the directions that these ports, in ascending order, stand for."""
        first = len(self.wiring)
        return np.concatenate([ports, first + which(is_in(self.port[first:], ports))])


@dataclass(eq=False)
class Traffic(Directions):
    """Arrays by direction, as shares of time or of packets. NaN is unknown."""

    directions: InitVar[Directions]
    step: Step
    rule: CongestionRule  # A number that differs by link is an array by direction.
    stall: Floats
    measure: Bytes
    waiting: Bools  # Its stall is more than noise.
    barely: Bools  # It only just stands out, in ticks. Among thousands of ports, a few always do.
    is_new: Bools  # It waits far more than it did while it carried `load_before`.
    load: Floats
    load_before: Floats
    marks: Floats
    blind: Bools  # The wait counter is saturated. The worst port's saturates first.

    def __post_init__(self, directions: Directions) -> None:
        vars(self).update(vars(directions))  # They are kept from step to step.

    @cached_property
    def is_high(self) -> Bools:
        return self.waiting & (self.stall >= self.rule.stall)

    @cached_property
    def is_slowed(self) -> Bools:
        is_slowed, some = self.is_new.copy(), which(self.is_new)
        before = self.load_before[some]
        is_slowed[some] = (before > BUSY) & (self.load[some] < SLOWED * before)
        return is_slowed

    @cached_property
    def is_frozen(self) -> Bools:
        """Paused for good. A wait counter cannot show that, since its tick is uncertain."""
        is_frozen: Bools = self.waiting & (self.load < BUSY) & (self.measure != Measure.TICKS)
        some = which(is_frozen)
        least = np.where(self.measure[some] == Measure.FRAMES, self.load[some], 0.5)
        is_frozen[some] = self.stall[some] > least
        return is_frozen

    @cached_property
    def is_stalled(self) -> Bools:
        """A stall that reads high, or one that may read low and that the traffic bears out."""
        doubtful = self.measure != Measure.SECONDS
        stalled: Bools = self.is_high | self.is_frozen | (doubtful & self.is_slowed)
        return stalled

    @cached_property
    def is_faulty(self) -> Bools:
        """Whether each direction's link has a warning of another kind."""
        links = [
            each.subject.name
            for each in self.step.findings
            if each.kind.traits.hurts_traffic
            and each.severity is Severity.WARNING
            and isinstance(each.subject.name, int)
        ]
        return self._on_links(links)

    @cached_property
    def is_down(self) -> Bools:
        return self._on_links(list(self.step.down_log.state.down))

    def _on_links(self, links: list[int]) -> Bools:
        marked = np.zeros(len(self.port), np.bool_)
        marked[self.of_ports(np.array(sorted([*links, *self.wiring.far[links]]), np.intp))] = True
        return marked

    @cached_property
    def jobs(self) -> list[PlacedJob]:
        placed = self.step.placement.traffic.jobs
        return [each for each in placed if each.ended == math.inf and not each.assumed]

    @cached_property
    def job_of(self) -> Indices:
        """By node: its place in `jobs`. The hosts with no known job come after those."""
        job_of = np.full(self.unseen + 1, len(self.jobs))
        for index, placed in enumerate(self.jobs):
            job_of[placed.hosts] = index
        return job_of

    def hosts_by_job(self, hosts: Indices) -> tuple[Indices, Indices]:
        """Count these hosts in each job, and all of each job's hosts."""
        everyone = which(self.step.wiring.is_host)
        some, every = (
            np.bincount(self.job_of[each], minlength=len(self.jobs) + 1)
            for each in (np.unique(hosts), everyone)
        )
        return some, every

    def rule_at(self, directions: Indices | int) -> CongestionRule:
        """Return `rule` for only these directions. Its `tick_uncertainty` is as configured."""
        rules, ports = self.step.rules, self.port[directions]
        return (
            rules.at(ports) if isinstance(ports, np.ndarray) else rules.of(int(ports))
        ).congestion

    def egress(self, node: int) -> Indices:
        return which((self.sender == node) & self.can_queue)

    def slowdown(self, directions: Indices) -> float:
        """The share of their throughput that these typically lost."""
        kept = self.load[directions] / np.maximum(self.load_before[directions], BUSY)
        kept = kept[(self.load_before[directions] > BUSY) & ~np.isnan(kept)]
        return max(0.0, 1 - median(kept.tolist())) if kept.size else 0.0
