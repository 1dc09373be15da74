"""The flows between adapters in a job's communication phase."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from tests.oracles.flows.network import Doubles, Indices, Network


class Collective(StrEnum):
    RING = "ring"
    ALL_TO_ALL = "all-to-all"
    PIPELINE = "pipeline"
    HALO = "halo"


class Job(NamedTuple):
    name: str
    hosts: tuple[str, ...]  # In rank order.
    collective: Collective
    comm_share: float
    halo_dimensions: int = 2


class Flows(NamedTuple):
    source: Indices  # Adapters.
    destination: Indices
    demand: Doubles  # The busiest adapter's flows add up to 1.


def flows_of(job: Job, network: Network) -> Flows:
    adapters = network.adapters(job.hosts)
    senders, receivers = rank_pairs(job)
    # Switches take turns among input ports, so many flows win an adapter no more than one does.
    demand = np.full(len(senders) * adapters.shape[1], 1 / np.bincount(senders).max())
    return Flows(adapters[senders].ravel(), adapters[receivers].ravel(), demand)


def rank_pairs(job: Job) -> tuple[Indices, Indices]:
    """List senders and receivers. Each pair carries the same volume, and may be listed twice."""
    ranks = np.arange(len(job.hosts))
    match Collective(job.collective):
        case Collective.RING:
            return ranks, np.roll(ranks, -1)
        case Collective.ALL_TO_ALL:
            senders, receivers = np.nonzero(ranks[:, None] != ranks)
            return senders, receivers
        case Collective.PIPELINE:
            return np.append(ranks[:-1], ranks[1:]), np.append(ranks[1:], ranks[:-1])
        case Collective.HALO:
            grid = ranks.reshape(_grid_shape(len(ranks), job.halo_dimensions))
            faces = [np.roll(grid, way, axis) for axis in range(grid.ndim) for way in (1, -1)]
            return np.tile(ranks, len(faces)), np.ravel(faces)


def _grid_shape(count: int, dimensions: int) -> list[int]:
    """Choose a grid that is nearly a square or a cube, with no side of one."""
    sides = []
    for left in range(dimensions, 0, -1):
        sides.append(max(n for n in range(1, count + 1) if count % n == 0 and n**left <= count))
        count //= sides[-1]
    return sorted((side for side in sides if side > 1), reverse=True)
