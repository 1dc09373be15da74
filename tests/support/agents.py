"""Scripted hosts for the tests of agents, and the real engine to judge them."""

from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.catalogue import CounterAlias
from fabwatch.model.snapshot import Inputs, SourceHealth
from fabwatch.model.topology import Node, Port, PortType, Role, Topology
from tests.support.rig import START, rules

INTERVAL = 10


class Host:
    """Unless it `counts`, only `up` shows its losses of link."""

    def __init__(self, name, counts=True, ports=8):
        self.name, self.counts = name, counts
        self.up, self.downs, self.sent = [1] * ports, [3] * ports, 2**63

    def lose(self, port):
        self.up[port] = 0
        self.downs[port] += 1

    def batch(self, time, unit=4):
        self.sent += 1000
        rows = []
        for number, (up, downs) in enumerate(zip(self.up, self.downs, strict=True)):
            rows.append(
                Row(Port(self.name, f"mlx5_{number}", type=PortType.ADAPTER), gauges={"up": up})
            )
            rows[-1].count(CounterAlias("tx_bytes", unit), self.sent)
            if self.counts:
                rows[-1].count(CounterAlias("link_downs", bits=8), downs)
        topology = Topology((Node(self.name, Role.HOST),), ())
        return Batch.from_rows(SourceInfo("sysfs", 2), time, rows, topology)


class Judge:
    def __init__(self):
        self.now = self.started_at = START
        self.engine, self.events = Engine(rules(), INTERVAL), []

    def step(self, batches, absences):
        health = SourceHealth("mqtt", self.started_at, self.now, absences=absences)
        self.judge(batches, health)

    def judge(self, batches, health):
        self.snapshot, events = self.engine.step(self.now, batches, Inputs(sources=(health,)))
        self.events += events

    def incidents(self, kind):
        return [each for each in self.snapshot.incidents if each.kind == kind]

    @property
    def downs(self):
        """The unexplained losses of each link that has any."""
        return {str(x.ports[0]): x.lead.evidence["downs"] for x in self.incidents("flap")}
