"""snmp_exporter's series, from its text to incidents."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from fabwatch.cli.app import build_app
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.prometheus.exposition import parse_exposition
from fabwatch.formats.prometheus.layout import ScrapeLayout
from fabwatch.formats.prometheus.meanings import is_wanted
from fabwatch.formats.targets import parse_file_sd, parse_targets
from fabwatch.model.batch import SourceInfo
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import InputError
from tests.support.snmp import DOWN, UP, Switch
from tests.support.telemetry import INTERVAL, Bench, inspected, ports_of


def read(text, layout=None, time=1, target="leaf1.example.org"):
    layout, found = layout or ScrapeLayout(Namer(), {}), parse_exposition(text, is_wanted)
    layout.arrange([(target, each) for each in found.series])
    values = np.array(found.values)
    return layout.batch(SourceInfo("test"), values, np.full(len(values), float(time)))


def values(text):
    return {port["port"]: port["values"] for port in ports_of(read(text)).values()}


def interfaces(*names):
    return "".join(f'ifOperStatus{{ifIndex="{n}",ifName="{x}"}} 1\n' for n, x in enumerate(names))


class Watched(Bench):
    def __init__(self, with_uptime=True, **switch):
        super().__init__()
        self.switch, self.layout = Switch(**switch), ScrapeLayout(Namer(), {})
        self.with_uptime, self.seen = with_uptime, set()
        self.run(2)

    def run(self, steps):
        for _ in range(steps):
            self.step(read(self.switch.scrape(self.with_uptime), self.layout, self.now))
            self.seen |= {
                (kind, *ports) for kind, level, ports in self.incidents if level != "info"
            }
            self.switch.run(INTERVAL)

    def downs(self):
        return [self.total(f"leaf1:Ethernet{number}", "link_downs") for number in (1, 2, 3)]


either_module = pytest.mark.parametrize("with_uptime", [True, False], ids=["0.27", "0.28"])


@either_module
def test_a_moved_last_change_is_a_flap_on_a_cable_only(with_uptime):
    watched = Watched(with_uptime)
    for _ in range(3):
        for name in ("Ethernet2", "Ethernet5", "Management1", "Uplinks"):
            watched.switch.change(name)
        watched.switch.ports["Ethernet1"]["ifLastChange"] += 3  # The agent's rounding.
        watched.run(2)
    assert watched.downs() == [0, 3, 0]
    assert watched.seen == {("flap", "leaf1:Ethernet2")}


@pytest.mark.parametrize(
    ("admin", "seen"), [(UP, {("link_down", "leaf1:Ethernet1")}), (DOWN, set())]
)
@pytest.mark.slow
def test_an_outage_is_one_down_and_a_shutdown_raises_nothing(admin, seen):
    watched = Watched()
    watched.switch.change("Ethernet1", ifOperStatus=DOWN, ifAdminStatus=admin)
    watched.run(32)
    watched.switch.change("Ethernet1", ifOperStatus=UP, ifAdminStatus=UP)
    watched.run(2)
    assert watched.downs() == [1, 0, 0]
    assert watched.seen == seen


@either_module
@pytest.mark.parametrize("links_up_at", [7000, 12_000])
def test_a_reboot_is_no_link_down(with_uptime, links_up_at):
    watched = Watched(with_uptime)
    watched.switch.reboot(links_up_at)
    watched.run(3)
    assert watched.downs() == [0, 0, 0]


@pytest.mark.parametrize("is_zeroed", [True, False])
def test_a_wrap_of_uptime_is_no_link_down_and_hides_no_later_one(is_zeroed):
    watched = Watched(uptime=2**32 - 1500)
    watched.switch.ports["Ethernet1"]["ifLastChange"] *= not is_zeroed
    watched.run(2)
    assert watched.downs() == [0, 0, 0]
    watched.switch.change("Ethernet3")
    watched.run(2)
    assert watched.downs() == [0, 0, 1]


def test_a_step_of_the_agents_clock_is_no_link_down():
    watched = Watched(with_uptime=False)
    for port in watched.switch.ports.values():
        port["ifLastChange"] += 360_000
    watched.run(2)
    assert watched.downs() == [0, 0, 0]


def test_an_agent_that_keeps_no_last_change_is_named_and_its_downs_still_count():
    watched = Watched()
    assert not list(watched.layout.warnings())
    for port in watched.switch.ports.values():
        port["ifLastChange"] = 0
    for status in (UP, DOWN, UP, DOWN, UP):
        watched.switch.ports["Ethernet1"]["ifOperStatus"] = status
        watched.run(1)
    assert watched.seen == {("flap", "leaf1:Ethernet1")}
    assert "ifLastChange is 0 on every port of leaf1," in next(watched.layout.warnings())


def test_the_count_of_downs_survives_a_restart():
    watched, saved = Watched(), {}
    for _ in range(2):
        watched.layout.downs.sync_state(StateCodec(saved, loading=False))
        watched.switch.change("Ethernet1")
        watched.layout = ScrapeLayout(Namer(), {})
        watched.layout.downs.sync_state(StateCodec(saved, loading=True))
        watched.run(2)
    assert watched.downs() == [2, 0, 0]


def test_errors_are_counted_across_a_wrap_and_wrapped_traffic_raises_nothing():
    watched = Watched()
    watched.switch.add("Ethernet6", ifInErrors=2**32 - 12_000)
    watched.switch.add("Ethernet7", ifHCInOctets=2**53 - 25 * 10**10)
    for _ in range(9):
        watched.run(1)
        port = watched.switch.ports["Ethernet6"]
        port["ifInErrors"] = (port["ifInErrors"] + 5000) % 2**32
    assert watched.total("leaf1:Ethernet6", "rx_errors") == 40_000
    assert watched.seen == {("link_errors", "leaf1:Ethernet6")}


@pytest.mark.slow
def test_a_switch_that_is_walked_once_a_minute_is_judged_beside_a_fast_one():
    bench, layout, seen = Bench(), ScrapeLayout(Namer(), {}), set()
    switches = {"slow": Switch(), "fast": Switch()}
    for step in range(60):
        found = {x: parse_exposition(each.scrape(), is_wanted) for x, each in switches.items()}
        layout.arrange([(name, each) for name in found for each in found[name].series])
        slow = np.array(found["slow"].values) * (np.nan if step % 6 else 1)
        values = np.concatenate([slow, found["fast"].values])
        bench.step(layout.batch(SourceInfo("test"), values, values * 0 + bench.now))
        seen |= {(kind, *ports) for kind, level, ports in bench.incidents if level != "info"}
        for switch in switches.values():
            switch.run(INTERVAL)
        switches["slow"].ports["Ethernet1"]["ifInErrors"] += 4000
        if step % 20 == 3:
            switches["slow"].change("Ethernet2")
    assert seen == {("link_errors", "slow:Ethernet1"), ("flap", "slow:Ethernet2")}


@pytest.mark.parametrize(
    ("cables", "others"),
    [
        ("Ethernet1/1", "Management0 Port-Channel1 Vlan40 Loopback0 Ethernet1/1.10 mgmt0 nve1"),
        ("swp1 swp2s0", "lo eth0 mgmt br_default peerlink to-gpu01 vlan10 swp1.20"),
        ("etp1 Ethernet8", "eth0 PortChannel0001 Ethernet-BP0"),
        ("et-0/0/0:1", "et-0/0/0:1.0 em0 fxp0 ae0 irb vme re0:mgmt-0"),
        ("eth1 eth2", "lo"),
    ],
)
def test_only_cabled_interfaces_are_ports(cables, others):
    assert set(values(interfaces(*cables.split(), *others.split()))) == set(cables.split())


def test_series_are_tied_together_by_index_and_the_best_of_each_kind_is_used():
    text = """
        ifDescr{ifIndex="7",ifDescr="Unit 1 Port 7"} 1
        ifName{ifIndex="7",ifName="Eth7"} 1
        ifOperStatus{ifIndex="7",ifOperStatus="up"} 1
        ifOperStatus{ifIndex="7",ifOperStatus="down"} 0
        ifSpeed{ifIndex="7"} 4.294967295e+09
        ifInOctets{ifIndex="7"} 5
        ifInErrors{ifIndex="7"} 90
        dot3StatsFCSErrors{dot3StatsIndex="7"} 4
        dot3InPauseFrames{dot3StatsIndex="7"} 6
        ifOperStatus{ifName="Eth8",ifOperStatus="up"} 0
        ifOperStatus{ifName="Eth8",ifOperStatus="lowerLayerDown"} 1
        ifOperStatus{ifName="Eth9"} 4
        ifSpeed{ifName="Eth9"} 1e9
    """
    assert values(text) == {
        "Eth7": {"up": 1, "rx_errors": 4, "rx_pause_frames": 6},
        "Eth8": {"up": 0},
        "Eth9": {"speed_gbps": 1},
    }


def sensors(readings):
    lines = []
    for index, (description, reading) in enumerate(readings.items()):
        label = f'entPhysicalIndex="{index}"'
        lines.append(f'entPhysicalDescr{{{label},entPhysicalDescr="{description}"}} 1\n')
        names = "Value", "Type", "Scale", "Precision", "OperStatus"
        lines += [f"entPhySensor{x}{{{label}}} {y}\n" for x, y in zip(names, reading, strict=True)]
    return "".join(lines)


def light(milliwatts, status=1):
    return round(milliwatts * 1e4), 6, 8, 4, status


def test_sensors_are_tied_to_ports_and_lanes_by_their_descriptions():
    text = interfaces("Ethernet1/1", "Ethernet1/3", "etp2", "Eth1/9", "Ethernet5", "Ethernet6")
    text += sensors(
        {
            "DOM Temperature Sensor for Ethernet1": (415, 8, 9, 1, 1),
            "DOM RX Power Sensor for Ethernet1/1": light(1),
            "DOM RX Power Sensor for Ethernet1/2": light(0.1),
            "DOM TX Bias Sensor for Ethernet1/4": (750, 5, 8, 2, 1),
            "DOM RX Power Sensor for etp2/1": light(1),
            "DOM RX Power Sensor for etp2/2": light(0),
            "Eth1/9 Port Module Sensor, Tx Power, Channel 1": light(0.1),
            "DOM RX Power Sensor for Ethernet5": light(0),
            "DOM Temperature Sensor for Ethernet5": (0, 8, 9, 1, 1),
            "DOM RX Power Sensor for Ethernet6": light(0.01, status=2),
            "Cpu temp sensor": (900, 8, 9, 1, 1),
        }
    )
    heat = {"up": 1, "temperature_celsius": 41.5}
    assert values(text) == {
        "Ethernet1/1": heat | {"rx_power_dbm": -10, "rx_power_dbm_lane2": -10},
        "Ethernet1/3": heat | {"bias_ma": 7.5, "bias_ma_lane4": 7.5},
        "etp2": {"up": 1, "rx_power_dbm": 0, "rx_power_dbm_lane1": 0, "rx_power_dbm_lane2": -40},
        "Eth1/9": {"up": 1, "tx_power_dbm": -10, "tx_power_dbm_lane1": -10},
        "Ethernet5": {"up": 1},
        "Ethernet6": {"up": 1},
    }


@pytest.mark.parametrize(
    ("stated", "nodes"),
    [
        ({"leaf1.lan": "other", "10.0.0.2": "leaf2.lan"}, {"leaf1", "leaf2"}),
        ({"10.0.0.1": "twin", "10.0.0.2": "twin"}, {"10.0.0.1", "10.0.0.2"}),
        ({"10.0.0.1": "sonic"}, {"10.0.0.1"}),
        ({"leaf1.dc1": "", "leaf1.dc2": ""}, {"leaf1.dc1", "leaf1.dc2"}),
        ({"10.0.0.1:1161": "", "10.0.0.1:1162": ""}, {"10.0.0.1-1161", "10.0.0.1-1162"}),
    ],
)
def test_no_two_switches_share_a_name(stated, nodes):
    layout = ScrapeLayout(Namer(), {})
    walks = {
        x: f'{interfaces("swp1")}sysName{{sysName="{name}"}} 1\n' for x, name in stated.items()
    }
    layout.arrange([(x, y) for x in walks for y in parse_exposition(walks[x], is_wanted).series])
    assert {(x.name, x.role) for x in layout.topology.nodes} == {(x, "switch") for x in nodes}


def test_a_pasted_command_names_its_switch(tmp_path):
    command = "$ curl 'mgmt01:9116/snmp?module=if_mib,system&target={}'\n"
    text = "".join(command.format(name) + Switch().scrape() for name in ("leaf1.lan", "leaf2"))
    assert [node.name for node in inspected(tmp_path, text).nodes] == ["leaf1", "leaf2"]


def test_unnamed_walks_in_one_file_are_not_taken_for_one(tmp_path):
    assert "link_downs" not in inspected(tmp_path, Switch().scrape()).values.counters
    with pytest.raises(InputError, match="several walks"):
        inspected(tmp_path, Switch().scrape() * 2)


@pytest.mark.slow
def test_saved_scrapes_show_a_flap(tmp_path):
    switch = Switch()
    for minute in (10, 20, 30, 40):
        (tmp_path / f"leaf1-2026-01-31T14{minute}.prom").write_text(switch.scrape())
        switch.run(600)
        switch.change("Ethernet2")
    result = CliRunner().invoke(build_app(), ["analyze", "--json", str(tmp_path)])
    (incident,) = json.loads(result.stdout)["incidents"]
    assert (incident["kind"], incident["ports"][0]["port"]) == ("flap", "Ethernet2")


def test_a_target_names_many_switches_and_modules():
    targets = parse_targets("mgmt01:9116/snmp?module=if_mib,system&target=leaf[1,3]:161", 9100)
    assert [each.switch for each in targets] == ["leaf1", "leaf3"]
    assert targets[0].path == "/snmp?module=if_mib%2Csystem&target=leaf1:161"
    text = "- {targets: ['mgmt01:9116'], labels: {__param_target: leaf1, __param_auth: ours}}"
    assert parse_file_sd(text, 9100)[0].path == "/snmp?target=leaf1&auth=ours"
