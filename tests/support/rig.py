"""A small scripted fabric for the engine. It shares no code with the emulator."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from fabwatch.config.schema import Config
from fabwatch.engine.engine import Engine
from fabwatch.formats.settings_file import validate
from fabwatch.model.address_table import AddressTable
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.catalogue import CounterAlias, lookup
from fabwatch.model.controls import Command, Remark
from fabwatch.model.incident import Incident
from fabwatch.model.job import Job
from fabwatch.model.snapshot import Inputs
from fabwatch.model.state_codec import StateCodec, decode, encode
from fabwatch.model.topology import (
    Details,
    Link,
    Module,
    Node,
    Role,
    Topology,
    port_from_name,
)

START = 1_800_000_000.0
HALF = {"lanes": 2, "speed_gbps": 200}
LINE_BYTES = 50e9  # A second at 400 Gb/s.


def rules(**overrides):
    return validate(Config, {"rules": overrides}, Path()).rules


def job(name="train", nodes=("h1", "h2", "h3"), gpus=512, **more):
    known = {"comm_share": 0.3, "checkpoint_seconds": 1800, "restart_seconds": 600}
    return Job(name, nodes, gpus, **known | more)


def triple(estimate):
    return estimate.low, estimate.expected, estimate.high


@cache
def port(name):
    return port_from_name(*name.split(":"))


@cache
def _alias(counter):
    return CounterAlias(counter, 1e-9) if counter.endswith("_seconds") else lookup(counter)


class Rig:
    """Hosts h1.. with rails mlx5_0.. on leaves l0.., under spines s1 and s2.

    Ports are named "node:port". Host hN is on port N of its leaves, whose uplinks are 51 and 52.
    """

    def __init__(self, hosts=4, rails=4, pods=1, interval=60, jobs=None, plan=True, **overrides):
        per_pod = hosts // pods
        pairs = [
            (f"h{host + 1}:mlx5_{rail}", f"l{host // per_pod * rails + rail}:{host + 1}")
            for host in range(hosts)
            for rail in range(rails)
        ]
        pairs += [
            (f"l{leaf}:{50 + spine}", f"s{spine}:{leaf + 1}")
            for leaf in range(pods * rails)
            for spine in (1, 2)
        ]
        self.peer = dict(pairs) | {b: a for a, b in pairs}
        names = {name.partition(":")[0] for name in self.peer}
        nodes = tuple(Node(x, Role.HOST if x[0] == "h" else Role.SWITCH) for x in sorted(names))
        links = tuple(Link(port(a), port(b)) for a, b in pairs)
        self.plan = Topology(nodes, links) if plan else None
        self.jobs, self.sources, self.discovered, self.parts = jobs, (), None, {}
        self.details = {}
        self.interval, self.now = interval, START
        self.inputs = {}  # Other fields of Inputs. Paces and commands are given once.
        self.rules = rules(**overrides)
        self.engine = self.new_engine()
        healthy = {"up": 1, "enabled": 1, "speed_gbps": 400, "lanes": 4}
        self.gauges = {name: dict(healthy) for name in self.peer}
        old = {"link_downs": 7, "symbol_errors": 90, "tx_bytes": 10**15}
        self.counters = {name: dict(old) for name in self.peer}
        self.rates = defaultdict(dict)
        self.silent = set()
        self.events, self.log = [], []
        self.lines, self.addresses = [], {}  # Log lines are given once.
        self.snapshot = None

    def new_engine(self):
        return Engine(self.rules, self.interval)

    def cable(self, one, other):
        """Add a healthy link."""
        model = next(iter(self.peer))
        for name, far in ((one, other), (other, one)):
            self.peer[name] = far
            self.gauges[name] = dict(self.gauges[model])
            self.counters[name] = dict(self.counters[model])
        self.plan = replace(self.plan, links=(*self.plan.links, Link(port(one), port(other))))

    def in_racks(self, **racks):
        """Give racks to nodes, as in `h1="A1"`."""
        nodes = tuple(x._replace(rack=racks.get(x.name)) for x in self.plan.nodes)
        self.plan = replace(self.plan, nodes=nodes)
        return self

    def ports_of(self, node):
        return [name for name in self.peer if name.startswith(f"{node}:")]

    def ends(self, name):
        return name, self.peer[name]

    def add(self, name, **increments):
        for counter, increment in increments.items():
            self.counters[name][counter] = self.counters[name].get(counter, 0) + increment

    def rate(self, name, **per_second):
        self.rates[name] |= per_second

    def load(self, share, names=None):
        for name in names or self.peer:
            self.rate(name, tx_bytes=share * LINE_BYTES)

    def set(self, name, **gauges):
        self.gauges[name] |= gauges

    def set_link(self, name, **gauges):
        for end in self.ends(name):
            self.set(end, **gauges)

    def bounce(self, name, times=1):
        for end in self.ends(name):
            self.add(end, link_downs=times)

    def down(self, name):
        self.bounce(name)
        self.set_link(name, up=0)

    def up(self, name):
        self.set_link(name, up=1)

    def power_off(self, node):
        for name in self.ports_of(node):
            self.down(name)
            self.silent.add(name)

    def power_on(self, node):
        for name in self.ports_of(node):
            self.up(name)
            self.silent.discard(name)
            self.counters[name] = dict.fromkeys(self.counters[name], 0)

    def batch(self):
        rows = []
        for name in self.peer:
            self.add(name, **{key: each * self.interval for key, each in self.rates[name].items()})
            row = Row(port(name))
            if name not in self.silent:
                row.gauges = dict(self.gauges[name])
                for counter, total in self.counters[name].items():
                    alias = _alias(counter)
                    row.count(alias, min(int(total / alias.scale), alias.ceiling))
            rows.append(row)
        batch = Batch.from_rows(SourceInfo("rig"), self.now, rows, self.discovered)
        known = {name: Details(Module(part=part)) for name, part in self.parts.items()}
        known |= self.details
        if self.addresses:
            table = AddressTable.from_ports(self.addresses.get(name, ()) for name in self.peer)
            batch = replace(batch, addresses=table)
        return replace(
            batch, details={row: known[x] for row, x in enumerate(self.peer) if x in known}
        )

    def batches(self):
        lines, self.lines = self.lines, []
        logged = [Batch(SourceInfo("log"), (), self.now, lines=lines)] if lines else []
        return [self.batch(), *logged]

    def step(self, count=1, each=None):
        for _ in range(count):
            self.now += self.interval
            if each:
                each()
            inputs = Inputs(self.plan, self.jobs, self.sources, **self.inputs)
            self.inputs.pop("paces", None)
            self.inputs.pop("commands", None)
            self.snapshot, events = self.engine.step(self.now, self.batches(), inputs)
            self.events += events
            self.log += self.snapshot.log_entries
        return self

    def restart(self):
        """Go on with a new engine, which has only what the old one would have stored."""
        self.engine = restarted(self.engine, self.snapshot, self.new_engine())
        return self

    def tell(self, verb, incident=None):
        number = incident or self.incident.id
        self.inputs["commands"] = (Command(verb, number, Remark(self.now, "ana")),)
        return self.step()

    def minutes(self, minutes, each=None):
        return self.step(round(minutes * 60 / self.interval), each)

    @property
    def open(self):
        return [(each.kind, each.severity) for each in self.snapshot.incidents]

    @property
    def incident(self):
        (only,) = self.snapshot.incidents
        return only

    @property
    def pages(self):
        """The alerts that a person on call would have received."""
        return [(kind, incident.kind) for kind, incident in OnCall().hears(self.events)]


class OnCall:
    """Receives warnings and worse."""

    def __init__(self):
        self._notified = set()

    def hears(self, events):
        for kind, incident in ((event.type, event.incident) for event in events):
            if incident.severity != "info" and kind in ("opened", "escalated", "resolved"):
                yield kind if incident.id in self._notified else "opened", incident
                (self._notified.discard if kind == "resolved" else self._notified.add)(incident.id)


def restarted(old, snapshot, new):
    arrays = {}
    old.sync_state(StateCodec(arrays, loading=False))
    new.sync_state(StateCodec({name: each.copy() for name, each in arrays.items()}, loading=True))
    incidents = (*reversed(snapshot.resolved), *snapshot.incidents)
    new.restore_incidents(
        snapshot.time, decode(list[Incident], encode(list[Incident], list(incidents)))
    )
    return new


def names(ports):
    return {str(each) for each in ports}
