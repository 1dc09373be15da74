"""What a run lost, from the emulator's truth and the flow simulation. It uses no estimate."""

import math
from collections import Counter
from functools import cache

import numpy as np

from fabwatch.util.units import HOUR, MINUTE
from tests.benchmarks.actions.month import INTERVAL, PACKET_BITS
from tests.oracles.flows.adaptive import AdaptiveRouting
from tests.oracles.flows.collectives import flows_of
from tests.oracles.flows.network import Network
from tests.oracles.flows.sharing import fair_rates

HOST, TRUNK = "host links", "trunks"
FLAPS, ERRORS = "flaps", "errors"
BANDWIDTH, REROUTES, IDLE, ABORTS = "lost bandwidth", "reroutes", "idle", "aborts"

TIMEOUT_SHARE = 0.001  # Of lost packets, those that only a timeout reveals. It is an assumption.
_TIMEOUT = 4.295  # Seconds, NCCL's default. A reroute takes less, so it stalls a job for one.
_IN_FLIGHT = 122
_PACKET_SECONDS = PACKET_BITS / 400e9
_ABORT = 25 * MINUTE  # Half the time between checkpoints, and a restart.


class Account:
    def __init__(self, month):
        self._network, self._gpus = Network(month.fabric.topology), month.fabric.gpus_per_host
        self._down_for = {link: spec.get("down_for") for link, spec in month.faults}
        self._routing, self._flows = cache(self._routing), cache(self._flows)
        self._rates, self._shares = cache(self._rates), cache(self._shares)

    def lost(self, intervals, timeout_share=TIMEOUT_SHARE):
        """Return GPU-hours by place and cause."""
        lost, before = Counter(), intervals[0]
        for now in intervals[1:]:
            lost[HOST, IDLE] += now.idle_hosts * self._gpus * INTERVAL / HOUR
            for job in now.jobs:
                for cause, share in self._job_lost(job, before, now, timeout_share).items():
                    lost[cause] += share * len(job.hosts) * self._gpus * INTERVAL / HOUR
            before = now
        return lost

    def _job_lost(self, job, before, now, timeout_share):
        """Return the share of the interval that a job lost, split by each cause's cost alone."""
        out = self._trunks(now.isolated)
        for link in now.isolated - out:
            if self._crosses(job, out, link):
                is_new = link not in before.isolated or job not in before.jobs
                return {(HOST, ABORTS): _ABORT / INTERVAL * is_new}
        stalls, speeds, losses = Counter(), {}, {}
        for link, downs in now.flaps.items():
            if self._crosses(job, out, link):
                place = self._place(link)
                timeouts = math.ceil(self._down_for[link] / _TIMEOUT) if place == HOST else 1
                stalls[place, FLAPS] += downs * timeouts * _TIMEOUT / INTERVAL
        for link in out ^ self._trunks(before.isolated):  # A restore is charged too.
            stalls[TRUNK, REROUTES] += self._crosses(job, out - {link}, link) * _TIMEOUT / INTERVAL
        for channel, loss in now.losses:
            cause = self._place(channel // 2), ERRORS
            losses[cause] = losses.get(cause, 0) + loss * self._shares(job, out, channel)
        speeds = {cause: _goodput(each.max(), timeout_share) for cause, each in losses.items()}
        speed = _goodput(np.max(sum(losses.values())), timeout_share)
        if out:
            left = self._rates(now.jobs, out)[job] / self._rates(now.jobs, frozenset())[job]
            speeds[TRUNK, BANDWIDTH] = min(left, 1)
            speed *= min(left, 1)
        total = 1 - max(1 - stalls.total(), 0) * _pace(job, speed)
        alone = stalls + Counter({cause: 1 - _pace(job, each) for cause, each in speeds.items()})
        return {cause: total * each / alone.total() for cause, each in alone.items()}

    def _place(self, link):
        return TRUNK if self._network.between_switches[2 * link] else HOST

    def _trunks(self, links):
        return frozenset(link for link in links if self._place(link) == TRUNK)

    def _crosses(self, job, out, link):
        return any(self._shares(job, out, 2 * link + way).any() for way in (0, 1))

    def _routing(self, out):
        return AdaptiveRouting(self._network, self._network.capacity(dict.fromkeys(out, 0)))

    def _flows(self, job):
        return flows_of(job, self._network)

    def _rates(self, jobs, out):
        """Every job is taken to communicate at once, which is when a missing link costs most."""
        routing = self._routing(out)
        traffics = [routing.carry(self._flows(job)) for job in jobs]
        return dict(zip(jobs, fair_rates(traffics, routing.capacity).tolist(), strict=True))

    def _shares(self, job, out, channel):
        """Return the share of what each adapter sends, and receives, that takes this channel."""
        flows, count = self._flows(job), len(self._network.uplink)
        taken = flows.demand * self._routing(out).shares(flows, channel)
        return np.array([np.bincount(ends, taken, count) for ends in flows[:2]])


def _goodput(loss, timeout_share):
    """Go-back-N resends all that followed a lost packet, and some losses wait for the timeout."""
    resent = (1 - loss) / (1 + (_IN_FLIGHT - 1) * loss)
    return resent / (1 + loss * timeout_share * _TIMEOUT / _PACKET_SECONDS)


def _pace(job, speed):
    return 1 / (1 + job.comm_share * (1 / speed - 1))
