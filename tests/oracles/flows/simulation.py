"""What a fault costs each job, when a step is compute followed by a communication phase."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from fabwatch.model.routes import Routes
from fabwatch.model.topology import Topology
from tests.oracles.flows.adaptive import AdaptiveRouting
from tests.oracles.flows.collectives import Flows, Job, flows_of
from tests.oracles.flows.network import CutOffError, Doubles, Network
from tests.oracles.flows.sharing import fair_rates
from tests.oracles.flows.static import StaticRouting

_MAX_JOBS = 10  # Every set of them is simulated.
_SETTLING_ROUNDS = 20


class Routing(StrEnum):
    ADAPTIVE = "adaptive"
    STATIC = "static"


class Outcome(NamedTuple):
    losses: dict[str, float]  # Below zero for a job that gains, say by a lucky new route.
    routes: Routes | None  # As they are after the fault, where routing is static.


class Simulation:
    def __init__(self, topology: Topology, routing: Routing) -> None:
        self._network = Network(topology)
        kind = StaticRouting if Routing(routing) is Routing.STATIC else AdaptiveRouting
        self._healthy = kind(self._network, self._network.speed)

    def run(self, jobs: Sequence[Job], remaining: Mapping[int, float]) -> Outcome:
        """`remaining` is the share of capacity left, by index in the topology's links."""
        _check(jobs)
        network, capacity = self._network, self._network.capacity(remaining)
        faulty = (
            StaticRouting(network, capacity, before=self._healthy)
            if isinstance(self._healthy, StaticRouting)
            else AdaptiveRouting(network, capacity)
        )
        talking = [job for job in jobs if len(job.hosts) > 1]
        flows = [flows_of(job, network) for job in talking]
        after = _rates_by_company(faulty, flows)
        if not after.any(axis=0).all():
            raise CutOffError("the link of one of a job's adapters is down")

        # A healthy step takes one unit of time.
        share = np.array([job.comm_share for job in talking])
        volume = share * _mean_rates(_rates_by_company(self._healthy, flows), share)
        step, duty = np.ones(len(talking)), share
        # A slowed job stays longer on the links, and so meets the others more often.
        for _ in range(_SETTLING_ROUNDS):
            phase = volume / _mean_rates(after, duty)
            step = 1 - share + phase
            duty = phase / step
        losses = dict.fromkeys((job.name for job in jobs), 0.0)
        losses.update(zip((job.name for job in talking), (1 - 1 / step).tolist(), strict=True))
        return Outcome(losses, faulty.routes() if isinstance(faulty, StaticRouting) else None)


def _check(jobs: Sequence[Job]) -> None:
    if len(jobs) > _MAX_JOBS or len({job.name for job in jobs}) < len(jobs):
        raise ValueError(f"expected up to {_MAX_JOBS} jobs, each with a name of its own")
    for job in jobs:
        if not 0 <= job.comm_share <= 1 or len(set(job.hosts)) < len(job.hosts):
            raise ValueError(f"{job.name}: expected a comm_share of 0 to 1, and each host once")


def _rates_by_company(routing: AdaptiveRouting | StaticRouting, flows: Sequence[Flows]) -> Doubles:
    """A row for each set of jobs that communicate at once, as a bit mask. The rest have rate 0."""
    traffics = [routing.carry(some) for some in flows]
    rates = np.zeros((2 ** len(flows), len(flows)))
    for company in range(1, len(rates)):
        members = [job for job in range(len(flows)) if company >> job & 1]
        rates[company, members] = fair_rates([traffics[job] for job in members], routing.capacity)
    return rates


def _mean_rates(rates: Doubles, duty: Doubles) -> Doubles:
    """Jobs drift out of step, so each other one is communicating with a chance of its `duty`."""
    present = np.arange(len(rates))[:, None] >> np.arange(len(duty)) & 1
    chances = np.where(present, duty, 1 - duty)
    of_others = np.where(np.eye(len(duty), dtype=np.bool_), 1, chances[:, None]).prod(axis=2)
    mean: Doubles = (of_others * rates).sum(axis=0)
    return mean
