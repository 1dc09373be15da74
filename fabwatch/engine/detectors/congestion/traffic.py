"""The traffic in each direction of each link, as far as either end shows it."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.step import Step
from fabwatch.model.finding import Severity
from fabwatch.model.rules.congestion import CongestionRule
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import Bools, Bytes, Floats, Indices, which

BUSY = 0.05  # Of line rate. Below this a port is idle, or paused for good.
SLOWED = 0.75  # Of a port's load before it stalled.
MEMBER = 1 / 3  # Of the stall that counts: enough to belong to a tree.


class Measure(IntEnum):
    """What a stall was read from."""

    SECONDS = 0
    TICKS = 1  # Their length is uncertain.
    FRAMES = 2  # The time that one pauses for is uncertain.


@dataclass(frozen=True, eq=False)
class Traffic:
    """Arrays by direction, as shares of time or of packets. NaN is unknown.

    Direction `p` is what port `p` sends. After those comes what each port with no known peer
    receives. All that no source reads is taken as one switch, the node `unseen`.
    """

    step: Step
    rule: CongestionRule  # A number that differs by link is an array by direction.
    port: Indices
    stall: Floats
    measure: Bytes
    waiting: Bools  # Its stall is more than noise.
    barely: Bools  # It only just stands out, in ticks. Among thousands of ports, a few always do.
    is_new: Bools  # It waits far more than it did while it carried `load_before`.
    load: Floats
    load_before: Floats
    marks: Floats
    blind: Bools  # The wait counter is saturated. The worst port's saturates first.

    @property
    def unseen(self) -> int:
        return len(self.step.wiring.nodes)

    @cached_property
    def _ends(self) -> tuple[Indices, Indices]:
        wiring = self.step.wiring
        is_read = wiring.is_host.copy()
        is_read[wiring.node_of[self.step.readings.heard > -np.inf]] = True
        near = np.where(is_read[wiring.node_of], wiring.node_of, self.unseen)
        far = np.where(wiring.peer == NO_PEER, self.unseen, near[wiring.far])
        alone = self.port[len(wiring) :]
        return np.concatenate([near, far[alone]]), np.concatenate([far, near[alone]])

    @cached_property
    def sender(self) -> Indices:
        return self._ends[0]

    @cached_property
    def receiver(self) -> Indices:
        return self._ends[1]

    @cached_property
    def from_host(self) -> Bools:
        from_host: Bools = np.append(self.step.wiring.is_host, False)[self.sender]
        return from_host

    @cached_property
    def to_host(self) -> Bools:
        to_host: Bools = np.append(self.step.wiring.is_host, False)[self.receiver]
        return to_host

    @cached_property
    def climb(self) -> Indices:
        climb: Indices = self.step.wiring.climb[self.port]
        return climb

    @cached_property
    def can_queue(self) -> Bools:
        """The directions that a switch sends on. A switch's own port stands for what it sends."""
        can_queue: Bools = ~self.from_host & (self.to_host | (self.sender != self.unseen))
        can_queue &= self.step.wiring.current[self.port]
        return can_queue

    @cached_property
    def is_high(self) -> Bools:
        return self.waiting & (self.stall >= self.rule.stall)

    @cached_property
    def is_slowed(self) -> Bools:
        has_fallen = (self.load_before > BUSY) & (self.load < SLOWED * self.load_before)
        return self.waiting & self.is_new & has_fallen

    @cached_property
    def is_frozen(self) -> Bools:
        """Paused for good. A wait counter cannot show that, since its tick is uncertain."""
        held = np.where(self.measure == Measure.FRAMES, self.stall > self.load, self.stall > 0.5)
        is_frozen: Bools = self.waiting & held & (self.load < BUSY)
        is_frozen &= self.measure != Measure.TICKS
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
        return np.isin(self.step.wiring.link_of[self.port], links)

    @cached_property
    def is_down(self) -> Bools:
        return np.isin(self.step.wiring.link_of[self.port], list(self.step.down_log.state.down))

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
        return (rules.at(ports) if np.ndim(ports) else rules.of(int(ports))).congestion

    def egress(self, node: int) -> Indices:
        return which((self.sender == node) & self.can_queue)

    def slowdown(self, directions: Indices) -> float:
        """The share of their throughput that these typically lost."""
        kept = self.load[directions] / np.maximum(self.load_before[directions], BUSY)
        kept = kept[(self.load_before[directions] > BUSY) & ~np.isnan(kept)]
        return max(0.0, 1 - float(np.median(kept))) if kept.size else 0.0
