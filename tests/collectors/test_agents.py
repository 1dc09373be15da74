"""From reports to incidents, with no broker between."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fabwatch.collectors.agents.fleet import Fleet, Message
from fabwatch.formats.agent_report import MAX_BYTES, Head, encode, pack
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.topology import Details, Link, Module, Port, PortType, Topology
from tests.support.agents import INTERVAL, Host, Judge
from tests.support.rig import START


class Reporter(Host):
    def __init__(self, name, **options):
        super().__init__(name, **options)
        self.run, self.sequence, self.skew, self.unit = 1000, 0, 0, 4
        self.tally, self.health, self.amend = np.zeros(8, np.uint64), (), lambda batch: batch
        self.exclude = ()

    def bounce(self, port):
        self.downs[port] += 1
        self.tally[port] += 1

    def restart(self, run):
        self.run, self.sequence, self.tally = run, 0, self.tally * 0

    def report(self, now, farewell=None):
        self.sequence += 1
        time = now + self.skew
        times = {"sent": time, "wall": time, "interval": INTERVAL, "exclude": self.exclude}
        head = Head(
            run=self.run, sequence=self.sequence, health=self.health, farewell=farewell, **times
        )
        batch = self.amend(self.batch(time, self.unit))
        parts = [] if farewell else [pack("sysfs", batch, self.tally)]
        return Message(f"fabwatch/agents/default/{self.name}", encode(head, parts), now)


class Site(Judge):
    def __init__(self, hosts=2, **options):
        super().__init__()
        self.hosts = [Reporter(f"h{number}", **options) for number in range(hosts)]
        self.host, self.fleet, self.audible_from = self.hosts[0], Fleet("mqtt"), START
        self.run(2)

    def run(self, steps=1, extra=()):
        for _ in range(steps):
            self.now += INTERVAL
            messages = [*(host.report(self.now) for host in self.hosts), *extra]
            self.batches = self.fleet.gather(x._replace(arrived=self.now) for x in messages)
            called = self.fleet.check_heartbeats(self.now, self.audible_from)
            self.note, self.absences = called.note, called.absences
            self.health = SourceHealth("mqtt", self.started_at, self.now, **called._asdict())
            self.judge(self.batches, self.health)
        return self

    def total(self, name, port=0):
        return self.snapshot.totals[name][port]


def test_many_agents_make_few_batches_whose_ports_and_topology_stay():
    site = Site(50)
    before = site.batches
    site.hosts.pop()
    assert [len(batch.ports) for batch in site.run().batches] == [400, 400]
    assert site.batches[0].ports is before[0].ports
    assert site.batches[0].topology is before[0].topology
    assert site.batches[0].source.rank == 2


def test_counters_stay_exact_and_keep_each_agents_unit_and_ceiling():
    site = Site()
    site.hosts.append(Reporter("h2"))
    site.hosts[2].unit, site.hosts[2].downs[0] = 1, 255
    site.run(2)
    assert site.total("tx_bytes") == 12_000
    assert site.total("tx_bytes", 16) == 1000
    assert site.incidents("source_down")[0].lead.summary.endswith("link downs on h2:mlx5_0")


def test_new_cabling_and_modules_reach_the_engine_and_unknown_values_do_not():
    site, module = Site(), Details(Module(serial="S1"))
    cabling = Topology((), (Link(Port("h1", "mlx5_2"), Port("leaf", "7")),))
    site.hosts[1].amend = lambda batch: replace(
        batch, topology=cabling, details={2: module}, gauges={"mood": np.ones(8), **batch.gauges}
    )
    wiring = site.run(2).snapshot.wiring
    assert wiring.ports[wiring.peer[10]] == Port("leaf", "7")
    assert site.snapshot.details == {10: module}
    assert "mood" not in site.snapshot.gauges


def test_a_port_that_comes_later_goes_at_the_end():
    site = Site()
    site.host.up, site.host.downs, site.host.tally = [1] * 9, [3] * 9, np.zeros(9, np.uint64)
    site.run().host.bounce(8)
    assert site.run(4).batches[0].ports[-1] == Port("h0", "mlx5_8", type=PortType.ADAPTER)
    assert site.downs == {"h0:mlx5_8": 1}


@pytest.mark.parametrize("counts", [True, False])
def test_repeated_late_and_reordered_reports_double_nothing(counts):
    site = Site(counts=counts)
    old = [site.host.report(site.now)]
    site.host.bounce(1)
    old += [site.run().host.report(site.now + 1) for _ in range(3)]
    random.Random(1).shuffle(old)
    site.run(5, old)
    assert site.downs == {"h0:mlx5_1": 1}
    assert site.note == "2 agents; messages ignored: 20 late"
    site.hosts = []
    assert "1 repeated" in site.run(1, [site.host.report(site.now)] * 2).note


def test_unreadable_messages_are_counted_and_harm_no_one():
    site = Site()
    good = site.host.report(site.now)
    huge = encode(Head(run=1, sequence=1, sent=0, wall=0, interval=1), [bytes(MAX_BYTES)])
    payloads = b"", good.payload[:-9], b"FW\x07", huge
    site.run(1, [good._replace(payload=payload) for payload in payloads])
    assert "2 malformed, 1 of a newer version, 1 oversized" in site.note
    assert "fabwatch/agents/default/h0" in site.note
    assert site.total("tx_bytes") == 12_000
    assert site.events == []


@pytest.mark.parametrize(
    "skews", [[86400] * 4, [-86400] * 4, [0, 3600, 3600, 3600], [0, 0, -3600, -3600]], ids=str
)
def test_a_wrong_or_stepping_clock_changes_nothing(skews):
    site = Site()
    site.hosts.append(host := Reporter("late"))
    for host.skew in skews:
        assert (site.run().batches[0].time == site.now).all()
        host.bounce(0)
    assert site.run(4).downs == {"late:mlx5_0": 4}
    assert site.note == "3 agents; 1 clock-skewed (late)"


@pytest.mark.slow
def test_a_sample_from_the_future_hides_no_flap_and_its_clock_is_named():
    site = Site()
    site.host.amend = lambda batch: replace(batch, time=batch.time + 3600)
    site.run().host.amend = lambda batch: batch
    for _ in range(3):
        site.host.bounce(0)
        site.run()
    assert site.run(4).downs == {"h0:mlx5_0": 3}
    (clock,) = site.incidents("source_down")
    assert clock.severity == "info"
    assert clock.lead.summary == "Source mqtt: the clock of h0 is wrong"
    assert site.run(100).incidents("source_down") == []


def test_silent_agents_are_counted():
    site = Site(3)
    assert site.health.state == "up"
    assert site.health.failing == 0
    assert site.health.targets == 3
    site.hosts.pop()
    assert site.run(3).health.state == "partly failing"
    assert site.health.failing == 1
    site.hosts.clear()
    assert site.run(3).health.state == "failing"


def test_the_logical_state_and_the_managers_lid_travel():
    site = Site(1)
    more = {"active": np.float32([0, *[1] * 7]), "sm_lid": np.full(8, 49151, np.float32)}
    site.host.amend = lambda batch: replace(batch, gauges={**batch.gauges, **more})
    assert site.run().snapshot.inactive_links == (0,)
    assert site.snapshot.gauges["sm_lid"][1] == 49151


def test_an_adapter_that_leaves_an_agent_is_missing_unless_it_was_excluded():
    site = Site().run()
    site.hosts[1].exclude = (((), ("mlx5_7",)),)
    for host in site.hosts:
        host.up, host.downs, host.tally = host.up[:7], host.downs[:7], host.tally[:7]
    assert [str(x.ports[0]) for x in site.run(32).snapshot.incidents] == ["h0:mlx5_7"]


def test_an_agent_whose_port_names_keep_changing_is_refused(monkeypatch):
    monkeypatch.setattr("fabwatch.collectors.agents.fleet.MAX_PORTS_PER_NODE", 20)
    site = Site(1)
    site.host.amend = lambda batch: replace(
        batch, ports=tuple(x._replace(port=f"{x.port}-{site.now}") for x in batch.ports)
    )
    assert len(site.run(20).snapshot.wiring) <= 40
    assert "beyond this daemon's limits" in site.note


def test_a_report_that_was_held_up_keeps_its_time():
    site = Site(1)
    held, sampled, site.hosts = site.host.report(site.now + 1), site.now + 1, []
    assert (site.run(2).run(1, [held]).batches[0].time == sampled).all()


@pytest.mark.parametrize("run", [2000, 5], ids=["later", "with its clock set back"])
def test_an_agents_restart_is_not_taken_for_a_reboot(run):
    site = Site(counts=False)
    site.host.bounce(1)
    site.run(4).host.restart(run)
    site.run(4).host.bounce(1)
    assert site.run(4).downs == {"h0:mlx5_1": 2}


def test_a_report_from_before_a_restart_is_late():
    site = Site()
    old = site.host.report(site.now)
    site.host.restart(2000)
    site.host.bounce(1)
    assert site.run().run(4, [old]).downs == {"h0:mlx5_1": 1}


def test_a_bounce_while_the_daemon_was_away_is_counted():
    site = Site(counts=False)
    site.host.bounce(1)
    site.run(4).fleet = Fleet("mqtt")
    site.host.bounce(1)
    assert site.run(4).downs == {"h0:mlx5_1": 2}


def test_a_tally_that_falls_as_the_daemon_restarts_excuses_nothing():
    site = Site(counts=False)
    site.host.bounce(1)
    site.run(4).fleet = Fleet("mqtt")
    site.host.restart(2000)
    site.run(2).host.bounce(1)
    assert site.run(4).downs == {"h0:mlx5_1": 2}


def test_a_bounce_between_an_agents_first_two_reports_is_counted():
    site, host = Site(), Reporter("new", counts=False)
    first = host.report(site.now + 5)
    host.bounce(0)
    site.run(1, [first, host.report(site.now + 9)]).hosts.append(host)
    assert site.run(4).downs == {"new:mlx5_0": 1}


@pytest.mark.slow
def test_a_thousand_silent_agents_are_one_incident():
    site = Site(1001)
    everyone, site.hosts = site.hosts, site.hosts[:1]
    assert site.run(4).events == []
    assert "1,000 silent" in site.note
    [incident] = site.run(36).snapshot.incidents
    assert incident.kind == "source_down"
    assert incident.severity == "warning"
    assert len(site.events) == 1
    assert incident.lead.summary.startswith("No counters from 1,000 nodes: h1, ")
    assert len(incident.affected_ports) == 8000
    site.hosts = everyone
    site.run().now += 300
    assert site.run().snapshot.incidents == ()


def test_a_silent_agent_shows_even_if_another_source_reads_its_ports():
    site = Site()
    silent = site.hosts.pop()
    for _ in range(6):
        site.run().step(
            [replace(silent.batch(site.now), source=SourceInfo("fabric"))], site.absences
        )
    assert site.incidents("source_down")[0].lead.summary == "No counters from 1 node: h1"


def test_a_goodbye_pages_only_when_a_reboot_would_be_over():
    site = Site()
    leaver = site.hosts.pop()
    site.run(1, [leaver.report(site.now, "goodbye"), leaver.report(site.now, "will")])
    assert site.run(14 * 6).events == []
    assert site.note == "2 agents; 1 stopped (h1)"
    assert "was stopped" in site.run(12).incidents("source_down")[0].lead.cause


def test_agents_get_time_to_return_after_the_broker_does():
    site = Site()
    site.now += 3600
    site.hosts, site.audible_from = [], site.now + 20
    assert site.run(6).events == []
    assert len(site.run(1).incidents("source_down")) == 1


def test_failing_collectors_are_one_incident_that_says_why():
    site = Site(3)
    for host in site.hosts[1:]:
        host.health = (("nvlink", site.now, "nvidia-smi failed"),)
    assert site.run(4).events == []
    [incident] = site.run(2).snapshot.incidents
    assert incident.lead.summary == "Agents have 2 failing collectors: nvlink on h1, nvlink on h2"
    assert incident.lead.cause == "nvidia-smi failed"


def test_an_agent_that_was_removed_is_forgotten_after_a_day():
    site = Site()
    site.hosts.pop()
    site.now += 86400
    assert site.run().note == "1 agent"
    assert site.events == []


def test_agents_cannot_make_batches_without_end():
    fleet, head = Fleet("mqtt"), Head(run=1, sequence=1, sent=0, wall=0, interval=1)
    batch = Batch(SourceInfo("x"), (Port("h", "p"),), 0.0)
    reports = (encode(head, [pack(f"kind{n}", batch, np.uint64([0]))]) for n in range(70))
    assert len(fleet.gather(Message(str(n), x, 0) for n, x in enumerate(reports))) == 64
    assert "6 beyond this daemon's limits" in fleet.check_heartbeats(0, 0)[0]
