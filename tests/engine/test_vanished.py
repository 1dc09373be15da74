"""Ports that their source stops listing."""

import random

import pytest

from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.catalogue import CounterAlias
from fabwatch.model.snapshot import Inputs
from fabwatch.model.source_health import Exclusion, SourceHealth
from fabwatch.model.topology import port_from_name
from tests.support.rig import START, Rig, names, rules

ADAPTERS = [f"mlx5_{number}" for number in range(4)]
GPUS = [f"gpu{gpu}/{x}" for gpu in range(2) for x in ("pcie", "link0", "link1")]


class Host:
    """One host, whose batches hold only the ports that it has."""

    def __init__(self, ports, counter="tx_bytes"):
        self.ports, self.counter, self.now = list(ports), counter, START
        self.engine, self.exclusions, self.events = Engine(rules(), 60), (), []
        self.minutes(3)

    def without(self, *starts):
        self.ports = [name for name in self.ports if not name.startswith(starts)]
        return self

    def minutes(self, count):
        for _ in range(count):
            self.now += 60
            rows = [
                Row(port_from_name("h1", name), {self.counter: (7, CounterAlias(""))})
                for name in self.ports
            ]
            health = SourceHealth("host", START, self.now, exclusions=self.exclusions)
            batch = Batch.from_rows(SourceInfo("host"), self.now, rows)
            self.snapshot, events = self.engine.step(self.now, [batch], Inputs(sources=(health,)))
            self.events += events
        return [
            (x.kind, x.severity, [port.port for port in x.ports]) for x in self.snapshot.incidents
        ]


def test_an_adapter_that_leaves_is_one_warning_until_it_returns():
    host = Host([*ADAPTERS, *(f"{name}/pcie" for name in ADAPTERS)]).without("mlx5_1")
    assert host.minutes(5) == []
    assert host.minutes(1) == [("link_down", "warning", ["mlx5_1"])]
    assert host.snapshot.incidents[0].lead.summary == "h1:mlx5_1 has been missing for 6 min"
    host.ports += ["mlx5_1", "mlx5_1/pcie"]
    assert host.minutes(7) == []


def test_a_gpu_that_leaves_is_one_warning_for_all_its_links():
    assert Host(GPUS).without("gpu1").minutes(6) == [("link_down", "warning", ["gpu1/pcie"])]


@pytest.mark.parametrize(
    ("ports", "gone"),
    [
        pytest.param([*ADAPTERS, *GPUS], ["gpu"], id="the GPUs' exporter stops"),
        pytest.param(GPUS, ["gpu0/link", "gpu1/link"], id="one query fails"),
        pytest.param([*GPUS, "mlx5_0", "mlx5_0/pcie"], ["mlx5_0/"], id="only PCIe is unread"),
        pytest.param([*ADAPTERS, "eni3f2a"], ["eni"], id="a container ends"),
    ],
)
def test_what_has_not_left_its_host_is_not_missing(ports, gone):
    assert Host(ports).without(*gone).minutes(20) == []


def test_a_source_that_visits_ports_in_turn_misses_none():
    assert Host(ADAPTERS, "corrected_bits").without("mlx5_1").minutes(20) == []


def test_an_adapter_that_was_excluded_is_not_missing():
    host = Host(ADAPTERS).without("mlx5_1")
    assert host.minutes(6)
    host.exclusions = (Exclusion.on_host("h1", ("mlx5_1",)),)
    assert host.minutes(7) == []


def test_a_boot_that_brings_adapters_back_one_by_one_is_quiet():
    host = Host(ADAPTERS)
    for present, minutes in ((2, 2), (0, 12), (1, 1), (2, 1), (4, 10)):
        host.ports = ADAPTERS[:present]
        host.minutes(minutes)
    assert host.events == []


def test_an_adapter_that_does_not_come_back_from_a_boot_is_missing():
    host = Host(ADAPTERS).without("mlx5")
    host.minutes(12)
    host.ports = ADAPTERS[:3]
    assert host.minutes(6) == [("link_down", "warning", ["mlx5_3"])]


@pytest.mark.parametrize("link", ["h1:mlx5_0", "l0:51"])
@pytest.mark.parametrize("seen_down", [False, True])
def test_a_link_whose_rows_leave_warns_across_a_restart(link, seen_down):
    rig = Rig().step(3)
    if seen_down:
        rig.down(link)
    rig.step().silent = set(rig.ends(link))
    assert rig.minutes(3).restart().minutes(3).pages == [("opened", "link_down")]
    assert names(rig.incident.ports) == set(rig.ends(link))


@pytest.mark.parametrize("hosts_are_read", [True, False])
def test_a_host_whose_rows_all_leave_for_a_reboot_is_quiet(hosts_are_read):
    rig = Rig()
    rig.silent = unread = {name for name in rig.peer if name[0] == "h" and not hosts_are_read}
    rig.step(3).silent = unread | {end for name in rig.ports_of("h1") for end in rig.ends(name)}
    for name in rig.minutes(12).ports_of("h1"):
        rig.silent -= set(rig.ends(name)) - unread
        rig.step()
    assert rig.minutes(10).pages == []
    rig.silent |= set(rig.ends("h1:mlx5_2"))
    assert rig.minutes(6).pages == [("opened", "link_down")]


def test_a_link_that_is_still_read_at_one_end_is_not_missing():
    rig = Rig().step(3)
    rig.silent = {"h1:mlx5_0"}
    assert rig.minutes(30).open == []


def test_a_port_that_was_shut_down_may_leave():
    rig = Rig().step(3)
    rig.set_link("l0:51", up=0, enabled=0)
    rig.step().silent = set(rig.ends("l0:51"))
    assert rig.minutes(30).pages == []


@pytest.mark.slow
@pytest.mark.parametrize(("calm", "share", "lossy"), [(0, 0.05, 200), (150, 0.2, 20)])
def test_rows_that_are_lost_at_random_are_not_missing_links(calm, share, lossy):
    rig, draw = Rig(hosts=16, interval=300), random.Random(1)

    def lose():
        links = [name for name in rig.peer if draw.random() < share]
        rig.silent = {end for name in links for end in rig.ends(name)}

    assert rig.step(calm).step(lossy, lose).pages == []


@pytest.mark.parametrize(("gone", "named"), [("h1", "h1"), ("l0 l1 l2 l3", "l0, l1, l2, l3")])
def test_a_host_that_only_switches_show_is_silent_if_its_rows_stay_away(gone, named):
    rig = Rig()
    rig.sources = (SourceHealth("rig", START, START + 1e6),)
    rig.silent = unread = {name for name in rig.peer if name[0] == "h"}
    ports = {name for node in gone.split() for name in rig.ports_of(node)}
    rig.step(3).silent = unread | ports | {rig.peer[x] for x in ports if x[0] == "h"}
    assert rig.minutes(17).restart().minutes(3).pages == [("opened", "source_down")]
    assert rig.incident.summary.endswith(f": {named}")
    rig.silent = unread
    assert rig.minutes(7).open == []
