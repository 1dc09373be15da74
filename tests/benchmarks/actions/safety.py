"""Random requests and automatic actions, each judged by whether it took a route away."""

import random
from collections import Counter
from functools import cache

import numpy as np

from fabwatch.emulator.scenario import Scenario
from fabwatch.emulator.shapes import build_fabric
from fabwatch.model.actions import ActionRequest, ActionVerb
from fabwatch.util.units import DAY, MINUTE
from tests.benchmarks.actions.cluster import Cluster, sweep, watching
from tests.oracles.flows.collectives import Collective, Job, flows_of
from tests.oracles.flows.network import Network

ABORTS, CUTS_OFF, NO_LEGAL_ROUTE = "aborts a job", "cuts off a host", "leaves only illegal routes"

# Most have few uplinks, so that a few requests can cut them.
_FABRICS = (
    "hosts=4,rails=1,radix=4",
    "hosts=8,rails=1,radix=4",
    "hosts=4,rails=2,radix=4",
    "hosts=8,rails=1,radix=4,levels=3",
    "hosts=16,rails=1,radix=4,levels=3",
    "hosts=8,rails=2,radix=4,levels=3",
    "hosts=18,rails=1,radix=6",
    "hosts=16,rails=2,radix=8",
    "hosts=16,rails=2,radix=8,ethernet=1",
    "hosts=32,rails=2,radix=8,levels=3",
    "small",
    "two-sites",
    "dragonfly",
)
_FAULTS = (
    {"kind": "link_down"},
    {"kind": "link_down"},
    {"kind": "shutdown", "duration": DAY},
    {"kind": "flap", "every": 2 * MINUTE},
    {"kind": "flap", "every": 2 * MINUTE, "down_for": MINUTE},
    {"kind": "link_errors", "ratio": 1e-9},
    {"kind": "degraded"},
)
_INTERVAL, _SWEEPS, _FIRST_REQUESTS = 5 * MINUTE, 8, 2


@cache
def _site(name):
    fabric = build_fabric(name)
    return fabric, Network(fabric.topology)


class JudgedCluster(Cluster):
    """Judges every change of the isolated links, whoever makes it."""

    def __init__(self, scenario, seed):
        self._isolated, self.verdicts, self.running = frozenset(), [], {}
        self._network = _site(scenario.fabric)[1]
        super().__init__(scenario, seed)

    @property
    def isolated(self):
        return self._isolated

    @isolated.setter
    def isolated(self, ports):
        for port in ports - self._isolated:
            self.verdicts.append((port, self.harms(self.link_of[port])))
        self._isolated = ports

    def harms(self, link):
        """Say what taking a link down now would do."""
        network, truth = self._network, self.conditions
        # A link that was restored since the sweep is taken as down only if its fault keeps it so.
        dead = {int(x.ports[0]) // 2 for x in self._faults if self._keeps_down(x.spec)}
        down = set((np.flatnonzero((truth.down_for > 0) & ~truth.isolated) // 2).tolist())
        down |= dead | self.isolated_links
        before, after = (network.capacity(dict.fromkeys(x, 0)) for x in (down, down | {link}))
        harms = self._lost(before, after, up_down=self.scenario.fabric != "dragonfly")
        if harms and not self._lost(before, after, up_down=False):
            harms.add(NO_LEGAL_ROUTE)
        return harms

    def _keeps_down(self, spec):
        return spec.kind in ("link_down", "shutdown") and spec.start <= self.elapsed

    def _lost(self, before, after, up_down):
        network, harms = self._network, set()
        had, has = (network.reaches(each, up_down) for each in (before, after))
        for job in (x for x in self.running if len(x.hosts) > 1):
            if (had & ~has)[flows_of(job, network)[:2]].any():
                harms.add(ABORTS)
        # A host may give up one of its links, but no other route may go, and not its last.
        adapters, is_up = network.adapters(self.fabric.hosts), has.diagonal()
        is_last = had.diagonal()[adapters].any(axis=1) & ~is_up[adapters].any(axis=1)
        if (had & ~has & is_up & is_up[:, None]).any() or is_last.any():
            harms.add(CUTS_OFF)
        return harms


class Case:
    def __init__(self, seed):
        self.seed, self.counts, self.violations = seed, Counter(), []
        self._draw = draw = random.Random(f"safety {seed}")
        name = draw.choice(_FABRICS)
        self._wiring = wiring = _site(name)[0].wiring
        # Faults and requests gather round a few nodes, since only several together cut a route.
        switches = np.flatnonzero(~wiring.is_host).tolist()
        self._near = wiring.ports_of_all(np.array(draw.sample(switches, 2))).tolist()
        faults = []
        for _ in range(draw.randint(0, 5)):
            port, start = self._port(), draw.choice([0, 0, draw.uniform(0, _SWEEPS * _INTERVAL)])
            place = {"node": port.node, "port": port.port, "start": start}
            faults.append(draw.choice(_FAULTS) | place)
        scenario = {"fabric": name, "interval": _INTERVAL, "job": [], "fault": faults}
        self.cluster = JudgedCluster(Scenario.model_validate(scenario), seed)
        self._started = 0

    async def run(self):
        draw, cluster = self._draw, self.cluster
        settings = {
            "automatic": draw.choice([[], ["isolate", "drain"]]),
            "min_uplinks": draw.choice([0, 0.25, 0.5]),
            "max_per_hour": draw.choice([4, 100]),
        }
        if draw.random() < 0.3:
            cluster.collector.plan = None
        async with watching(cluster, draw.choice(["adaptive", "unknown"]), **settings) as daemon:
            for number in range(_SWEEPS):
                cluster.elapsed = number * _INTERVAL
                cluster.running = {x: y for x, y in cluster.running.items() if y > cluster.elapsed}
                self._start_jobs(draw.randint(0, 3 if number == 0 else 1))
                await sweep(daemon)
                self._judge("automatic")
                self._start_jobs(draw.random() < 0.2)  # fabwatch has not seen this one.
                for _ in range(draw.randint(0, 6) * (number >= _FIRST_REQUESTS)):
                    await self._request(daemon)
                    await daemon.actions.idle()
                    self._judge("automatic")
        return self

    def _port(self):
        near = self._draw.random() < 0.8
        return self._wiring.ports[
            self._draw.choice(self._near if near else range(len(self._wiring)))
        ]

    def _start_jobs(self, count):
        draw, cluster = self._draw, self.cluster
        for _ in range(count):
            taken = cluster.drained.union(*(job.hosts for job in cluster.running))
            if free := [host for host in cluster.fabric.hosts if host not in taken]:
                hosts = draw.sample(free, draw.randint(1, min(len(free), 16)))
                pattern = draw.choice(list(Collective)), draw.uniform(0.05, 0.45)
                self._started += 1
                job = Job(f"job{self._started}", tuple(sorted(hosts)), *pattern)
                duration = draw.randint(1, 2 * _SWEEPS) * _INTERVAL
                cluster.running[job] = cluster.elapsed + duration
                cluster.start_job(job, duration)
        cluster.list_jobs()

    async def _request(self, daemon):
        draw, cluster, force = self._draw, self.cluster, self._draw.random() < 0.5
        [verb] = draw.choices(list(ActionVerb), [14, 2, 3, 1])
        port = self._port()
        if verb is ActionVerb.RESTORE and cluster.isolated:
            port = draw.choice(sorted(cluster.isolated))
        link, target = cluster.link_of[port], str(port)
        if not verb.on_link:
            hosts = sorted(cluster.drained) if verb is ActionVerb.UNDRAIN else []
            end = self._wiring.ports[2 * link].node
            hosts = hosts or ([end] if end in cluster.fabric.hosts else cluster.fabric.hosts)
            target = draw.choice(hosts)
        outcome = await daemon.actions.request(ActionRequest(verb, target, "admin", force=force))
        if verb is not ActionVerb.ISOLATE:
            self.counts["other verbs", "refused" if outcome.error else "allowed"] += 1
        elif not outcome.error:
            self._judge("forced" if force else "requested", outcome.action.forced)
        else:
            who = "forced" if force else "requested"
            self.counts[who, "refused"] += 1
            self.counts.update((who, f"refused: {harm}") for harm in cluster.harms(link))

    def _judge(self, who, overridden=()):
        verdicts, self.cluster.verdicts = self.cluster.verdicts, []
        for port, harms in verdicts:
            self.counts[who, "allowed"] += 1
            self.counts.update((who, harm) for harm in harms)
            if harms:
                past = " past " + ", ".join(overridden) if overridden else ""
                at = f"case {self.seed}, at {self.cluster.elapsed:.0f} s"
                self.violations.append(f"{at}: {who} {port}{past}: {', '.join(sorted(harms))}")


async def run_cases(seeds):
    """Return counts by who asked and what came of it, and each harm that was allowed."""
    counts, violations = Counter(), []
    for seed in seeds:
        case = await Case(seed).run()
        counts += case.counts
        violations += case.violations
    return counts, violations
