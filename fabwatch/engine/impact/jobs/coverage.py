"""Tracks what fabwatch could see: which periods of time, and which jobs' links."""

import math
from collections.abc import Iterable

import numpy as np

from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.step import Step
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, has_nan, which
from fabwatch.util.units import MINUTE

DOWN_COUNTERS = ("link_downs", "link_transitions")

_TRUNKS_TRACED = 32  # Each costs a search of the fabric.


class Uptime:
    """Detects gaps between steps: a stop, a hang or a jump of the clock."""

    def __init__(self) -> None:
        self.last_step: float | None = None
        self.since = -math.inf  # The end of the latest gap.
        self.elapsed = 0.0  # Since the step before. 0 after a gap.

    def sync_state(self, codec: StateCodec) -> None:
        self.last_step = codec.value("last_step", float | None, self.last_step)
        self.since = codec.value("up_since", float, self.since)

    def update(self, step: Step) -> None:
        elapsed, self.last_step = step.now - (self.last_step or step.now), step.now
        # A replay spaces its steps ever wider through a quiet log of events.
        if 0 <= elapsed <= max(MINUTE, GAP_INTERVALS * max(step.interval, self.elapsed)):
            self.elapsed = elapsed
        else:
            self.elapsed, self.since = 0.0, step.now


def is_read(step: Step, links: Iterable[int]) -> bool:
    """Whether a source still reports an end of any of these links."""
    ends = [end for link in links for end in step.wiring.ends(link)]
    lately = step.now - 2 * GAP_INTERVALS * step.interval
    return any(step.readings.seen_since(end, lately) for end in ends) or bool(
        step.readings.is_watched(np.array(ends, np.intp), step.now).any()
    )


def unseen_jobs(step: Step) -> set[PlacedJob]:
    """The jobs that cross a link which could go down unnoticed."""
    wiring, readings, traffic = step.wiring, step.readings, step.placement.traffic
    if readings.all_watched(step.now) and not has_nan(readings.latest("up")):
        return set()
    seen = _shows_downs(step)
    unseen = ~(seen | seen[wiring.far]) & wiring.current & (readings.working_gbps > 0)
    hosts = set(wiring.node_of[unseen & wiring.on_host & ~wiring.inside_host].tolist())
    jobs = {x for host in hosts & traffic.on_host.keys() for x in traffic.on_host[host]}
    if (trunks := which(unseen & traffic.paths.is_trunk)).size:
        leaves = set(wiring.node_of[trunks].tolist()) & traffic.on_leaf.keys()
        jobs.update(x for leaf in leaves for x in traffic.on_leaf[leaf])
        traced = wiring.link_of[trunks[:: math.ceil(len(trunks) / _TRUNKS_TRACED)]]
        jobs.update(x for link in traced.tolist() for x in traffic.crossing(link))
    return {placed for placed in jobs if len(placed.hosts) > 1}


def _shows_downs(step: Step) -> Bools:
    readings = step.readings
    shows: Bools = ~np.isnan(readings.latest("up"))
    for name in readings.counters.keys() & DOWN_COUNTERS:
        shows |= readings.counters[name].at > -np.inf
    if not readings.all_watched(step.now):
        shows &= readings.is_watched(np.arange(len(shows)), step.now)
    return shows
