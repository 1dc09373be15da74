"""Noisy traces of a rail-optimised fabric under jobs. It shares no code with the emulator.

A test builds a `Field`, edits its arrays, and runs it:

    field = Field(hosts=16, interval=30, hours=2)
    field.rate("link_replays")[field.during(30), field.port("h3:mlx5_0")] = 1000
    assert field.run().warned == [("replays", {"h3:mlx5_0", "l0:3"})]

Arrays are by sample and port, and times are in minutes from the start.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fabwatch.engine.engine import Engine
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.job import Job
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Details, Link, Module, Node, Role, Topology
from fabwatch.util.units import iso_time
from tests.support.analysing import analyze
from tests.support.rig import START, OnCall, port, restarted, rules

PACKET_BYTES = 4096
BY_RECEIVER = {"tx_bytes": "rx_bytes", "tx_packets": "rx_packets"}


@dataclass
class Outcome:
    snapshots: list
    events: list

    @property
    def last(self):
        return self.snapshots[-1]

    @property
    def pages(self):
        """The incidents that paged someone, as they were then. One that reopens pages again."""
        return [incident for what, incident in OnCall().hears(self.events) if what == "opened"]

    @property
    def warned(self):
        return [(each.kind, set(map(str, each.ports))) for each in self.pages]

    @property
    def incidents(self):
        """Every incident of any severity, as it was when last unresolved."""
        return list({x.id: x for each in self.snapshots for x in each.incidents}.values())

    def minutes_to_page(self):
        warning = (x for x in self.snapshots if any(y.severity != "info" for y in x.incidents))
        return (next(warning).time - START) / 60


class Field:
    """Hosts h1.. have rails mlx5_0.. on leaves l0.., with `per_leaf` hosts on each leaf.

    A leaf's ports 1.. go to hosts, and 51.. to spines s1... Each of two jobs has half the hosts.
    """

    def __init__(
        self, hosts=16, rails=2, per_leaf=8, spines=4, interval=60, hours=2, seed=0, gbps=400
    ):
        self.random, self.interval, self.gbps = np.random.default_rng(seed), interval, gbps
        self.times = START + interval * np.arange(int(hours * 3600 / interval) + 1)
        self.hosts = [f"h{host + 1}" for host in range(hosts)]
        pairs = [
            (f"{name}:mlx5_{rail}", f"l{host // per_leaf * rails + rail}:{host % per_leaf + 1}")
            for host, name in enumerate(self.hosts)
            for rail in range(rails)
        ]
        pairs += [
            (f"l{leaf}:{50 + spine}", f"s{spine}:{leaf + 1}")
            for leaf in range(-(-hosts // per_leaf) * rails)
            for spine in range(1, spines + 1)
        ]
        self.names = [name for pair in pairs for name in pair]
        self.far = np.arange(len(self.names)) ^ 1
        self.shape = len(self.times), len(self.names)
        self.racks = {}  # By node.
        self.serials = {}  # By port name.
        self.planned_gbps = gbps
        self.jobs = [
            Job(name, tuple(nodes), 8 * len(nodes), START - 3600, comm_share=share)
            for name, nodes, share in (
                ("first", self.hosts[: hosts // 2], 0.2),
                ("second", self.hosts[hosts // 2 :], 0.3),
            )
        ]
        self.load = self._usual_load(2 * hosts * rails, rails)  # What each port sends.
        self.rates = {}  # Per second. `rx_bytes` and `rx_packets` are added to what the peer sent.
        self.counts = {"link_downs": np.zeros(self.shape), "symbol_errors": np.zeros(self.shape)}
        healthy = {"up": 1, "speed_gbps": gbps, "lanes": 4}
        self.gauges = {name: np.full(self.shape, float(x)) for name, x in healthy.items()}
        self.silent = np.zeros(self.shape, bool)
        self.resets = np.zeros(self.shape, bool)
        self.lag = np.zeros(len(self.names))  # How many seconds early each port is read.
        self._totals = None

    def _usual_load(self, host_ports, rails):
        """A job's hosts move together. Short samples see its steps, and trunks hash unevenly."""
        samples, ports = self.shape
        swing = min(0.6, 0.05 + 2 / self.interval)
        by_job = np.array([0.3, 0.4]) * self.random.uniform(1 - swing, 1 + swing, (samples, 2))
        in_second = np.arange(ports) // (2 * rails) >= len(self.hosts) // 2
        load = by_job[:, in_second.astype(int)]
        hashing = self.random.uniform(0.6, 1.2, ports - host_ports)
        load[:, host_ports:] = by_job.mean(axis=1, keepdims=True) * hashing
        return load * self.random.normal(1, 0.02, self.shape)

    def port(self, name):
        return self.names.index(name)

    def ends(self, *names):
        """Both ends of the links of these ports or nodes."""
        ports = self.ports(*names)
        return np.union1d(ports, self.far[ports])

    def ports(self, *names):
        """These ports, and all the ports of these nodes."""
        return np.flatnonzero([x in names or x.partition(":")[0] in names for x in self.names])

    def link(self, name):
        return {name, self.names[self.far[self.port(name)]]}

    def at(self, minute):
        """The first sample that covers this time."""
        return int(np.ceil(minute * 60 / self.interval))

    def during(self, start, end=None):
        return slice(self.at(start), None if end is None else self.at(end))

    def rate(self, name):
        return self.rates.setdefault(name, np.zeros(self.shape))

    def count(self, name):
        """Exact increments, on top of the rate."""
        return self.counts.setdefault(name, np.zeros(self.shape))

    def gauge(self, name, usual=np.nan):
        return self.gauges.setdefault(name, np.full(self.shape, usual, float))

    def with_optics(self):
        for name, mean, spread, noise in (
            ("temperature_celsius", 47, 3, 0.2),
            ("rx_power_dbm", 0, 0.7, 0.03),
            ("tx_power_dbm", 1.5, 0.4, 0.02),
        ):
            usual = self.random.normal(mean, spread, len(self.names))
            self.gauges[name] = usual + self.random.normal(0, noise, self.shape)
        return self

    def with_fec(self):
        usual = self.random.normal(-8.6, 0.6, len(self.names))
        ratio = 10 ** (usual + self.random.normal(0, 0.06, self.shape))
        self.rates["corrected_bits"] = ratio * self.gbps * 1e9
        return self

    def outage(self, names, start, end=None):
        """Take down the links of these ports or nodes. A short outage falls between samples."""
        ends, samples = self.ends(*names), self.during(start, end)
        self.counts["link_downs"][self.at(start), ends] += 1
        self.gauges["up"][samples, ends] = self.load[samples, ends] = 0

    def power_off(self, nodes, start, end=None):
        self.outage(nodes, start, end)
        self.silent[self.during(start, end), self.ports(*nodes)] = True
        if end is not None:
            self.resets[self.at(end), self.ports(*nodes)] = True

    def end_job(self, name, minute, **fields):
        index = [job.name for job in self.jobs].index(name)
        job = self.jobs[index] = replace(self.jobs[index], end=START + minute * 60, **fields)
        self.load[self.during(minute), self.ends(*job.nodes)] = 0

    @property
    def totals(self):
        """The counters as read. Edit these last, to make the source wrong, or delete some."""
        if self._totals is None:
            sent = self.load * self.gbps * 1e9 / 8 * self.interval
            gained = {"tx_bytes": sent, "tx_packets": sent / PACKET_BYTES}
            gained |= {BY_RECEIVER[name]: each[:, self.far] for name, each in gained.items()}
            for name, rate in self.rates.items():
                mean = rate * self.interval
                is_exact = name.endswith(("_seconds", "_bytes", "_packets"))
                gained[name] = gained.get(name, 0) + (
                    mean if is_exact else self.random.poisson(mean)
                )
            for name, count in self.counts.items():
                gained[name] = gained.get(name, 0) + count
            self._totals = {name: self._summed(name, each) for name, each in gained.items()}
        return self._totals

    def _summed(self, name, gained):
        old = {"link_downs": 7, "symbol_errors": 90}.get(name, 3 * gained.mean())
        total = old + np.cumsum(gained, axis=0, dtype=float)
        if name in (*BY_RECEIVER, *BY_RECEIVER.values()):
            total -= gained * self.lag / self.interval
        total -= np.maximum.accumulate(np.where(self.resets, total, 0), axis=0)
        return total if name.endswith("_seconds") else np.floor(total)

    @property
    def plan(self):
        nodes = sorted({name.partition(":")[0] for name in self.names})
        ports = list(map(port, self.names))
        return Topology(
            tuple(
                Node(x, Role.HOST if x[0] == "h" else Role.SWITCH, self.racks.get(x)) for x in nodes
            ),
            tuple(Link(*ports[at : at + 2], self.planned_gbps) for at in range(0, len(ports), 2)),
        )

    def batches(self, source="field"):
        ports = tuple(map(port, self.names))
        details = {self.port(x): Details(Module(serial=y)) for x, y in self.serials.items()}
        for sample, time in enumerate(self.times.tolist()):
            silent, counters = self.silent[sample], {}
            for name, totals in self.totals.items():
                scale = 1e-6 if name.endswith("_seconds") else 1
                raw = (np.nan_to_num(totals[sample]) / scale).astype(np.uint64)
                raw[silent | np.isnan(totals[sample])] = MISSING
                counters[name] = Counter(raw, scale)
            gauges = {
                name: np.where(silent, np.nan, values[sample]).astype(np.float32)
                for name, values in self.gauges.items()
            }
            read_at = time - self.lag if self.lag.any() else time
            yield Batch(SourceInfo(source), ports, read_at, counters, gauges, details=details)

    def run(self, step=None, plan=True, jobs=True, restart_at=None, **overrides):
        """Run the daemon's engine. With `step`, it steps that often, between samples too."""
        step, limits = step or self.interval, rules(**overrides)
        engine, outcome = Engine(limits, step), Outcome([], [])
        inputs = Inputs(self.plan if plan else None, tuple(self.jobs) if jobs else None)
        for sample, batch in enumerate(self.batches()):
            if restart_at is not None and sample == self.at(restart_at):
                engine = restarted(engine, outcome.last, Engine(limits, step))
            for tick in range(round(self.interval / step)):
                now = self.times.item(sample) + tick * step
                snapshot, events = engine.step(now, [] if tick else [batch], inputs)
                outcome.snapshots.append(snapshot)
                outcome.events += events
        return outcome

    def write(self, folder):
        """Write the trace, the plan and the jobs as tables, and return their paths."""
        nodes, ports = zip(*(name.split(":") for name in self.names), strict=True)
        columns = {"time": (self.times[:, None] - self.lag).ravel()}
        columns |= {"node": nodes * len(self.times), "port": ports * len(self.times)}
        columns |= {name: each.ravel() for name, each in (self.totals | self.gauges).items()}
        if self.serials:
            columns["module_serial"] = list(map(self.serials.get, self.names)) * len(self.times)
        pd.DataFrame(columns)[~self.silent.ravel()].to_parquet(folder / "trace.parquet")
        plan = {"speed_gbps": self.planned_gbps}
        for end, side in enumerate("ab"):
            plan[f"node_{side}"], plan[f"port_{side}"] = nodes[end::2], ports[end::2]
            plan[f"role_{side}"] = ["host" if x[0] == "h" else "switch" for x in nodes[end::2]]
            plan[f"rack_{side}"] = list(map(self.racks.get, nodes[end::2]))
        pd.DataFrame(plan).to_csv(folder / "plan.csv", index=False)
        pd.DataFrame(map(_job_row, self.jobs)).to_csv(folder / "jobs.csv", index=False)
        return folder / "trace.parquet", folder / "plan.csv", folder / "jobs.csv"

    def analyze(self, folder, plan=True, jobs=True):
        """Return what `fabwatch analyze --json` prints."""
        trace, cabling, schedule = self.write(folder)
        return analyze(trace, topology=cabling if plan else None, jobs=schedule if jobs else None)


def _job_row(job):
    return {
        "job": job.name,
        "nodes": ",".join(job.nodes),
        "gpus": job.gpus,
        "start": iso_time(job.start),
        "end": job.end and iso_time(job.end),
        "comm_share": job.comm_share,
    }
