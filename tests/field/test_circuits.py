"""Optical circuit switches, whose cross-connects change on purpose."""

import json

import pytest

from fabwatch.config.schema import Config
from fabwatch.daemon.sources import Sources
from fabwatch.emulator.recording import record
from fabwatch.engine.engine import Engine
from fabwatch.formats.settings_file import validate
from fabwatch.formats.tables import small_tables
from fabwatch.model.names import links_of
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Link, Topology
from fabwatch.util.units import iso_time
from tests.emulator.emulating import emulator, names
from tests.support.analysing import analyze
from tests.support.rig import START, Rig, port, rules
from tests.support.tables import parsed

HEADER = "node_a,port_a,node_b,port_b,role_b,start,end\n"
UPLINKS = [(leaf, spine) for leaf in range(8) for spine in (1, 2)]


def read(text):
    return parsed(small_tables.topology_format(None), small_tables.parse_topology, text)


def plan_of(rig, role="ocs", switches=2):
    """The rig's cabling of this moment, with its uplinks through circuit switches."""
    rows = [f"{a},{b},,," for a, b in rig.peer.items() if a[0] == "h"]
    for leaf, spine in UPLINKS:
        ocs, near = f"ocs{(leaf + spine) % switches}", f"l{leaf}:{50 + spine}"
        rows.append(f"{near},{ocs},N{leaf}{spine},{role},,")
        rows.append(f"s{spine}:{leaf + 1},{ocs},S{leaf}{spine},{role},,")
        if (far := rig.peer[near]) != near:
            rows.append(f"{ocs},N{leaf}{spine},{ocs},S{int(far[3:]) - 1}{far[1]},,,")
    plan, warnings = read(HEADER + "\n".join(rows).replace(":", ","))
    assert not warnings
    return plan


def discover(rig):
    up = (x for x in rig.peer.items() if x[0] < x[1] and rig.gauges[x[0]]["up"])
    rig.discovered = Topology((), tuple(Link(port(a), port(b)) for a, b in up))


def fabric(interval=30, lldp=True, **plan):
    rig = Rig(hosts=8, rails=4, pods=2, interval=interval)
    rig.plan = plan_of(rig, **plan)
    for name in rig.peer:
        rig.set(name, rx_power_dbm=-1, tx_power_dbm=1)
    rig.load(0.3)
    if lldp:
        discover(rig)
    return rig.step(6)


def swap(rig, one="l0:51", other="l2:51"):
    a, b = rig.peer[one], rig.peer[other]
    rig.peer |= {one: b, b: one, other: a, a: other}


@pytest.mark.parametrize("interval", [15, 300])
@pytest.mark.parametrize(
    "order", ["table, switch, lldp", "switch, table, lldp", "switch, lldp, table"]
)
def test_planned_changes_are_no_flap_and_no_miswiring(interval, order):
    rig = fabric(interval)
    for change in range(3):
        swap(rig)
        for event in order.split(", "):
            if event == "table":
                rig.plan = plan_of(rig)
            elif event == "lldp":
                discover(rig)
            else:
                for name in ("l0:51", "l2:51"):
                    rig.bounce(name)
                    rig.set_link(name, rx_power_dbm=-1 - 2 * (change % 2 == 0))
            rig.step(30 // interval)
        rig.restart() if change else None
        rig.minutes(max(6, interval / 20))
    assert rig.pages == []
    assert rig.open == []


def test_a_port_that_is_taken_out_of_use_may_stay_dark_and_be_put_back():
    rig = fabric()
    whole, far = rig.plan, rig.peer["l0:51"]
    rig.peer["l0:51"] = "l0:51"
    rig.plan = plan_of(rig)
    rig.peer["l0:51"] = far
    rig.step()
    rig.down("l0:51")
    rig.set_link("l0:51", rx_power_dbm=-40)
    rig.load(0, rig.ends("l0:51"))
    discover(rig)
    rig.minutes(30)
    rig.plan = whole
    rig.step(2)
    rig.up("l0:51")
    rig.set_link("l0:51", rx_power_dbm=-1)
    rig.load(0.3)
    assert rig.minutes(30).pages == []


def test_a_change_that_the_switch_never_made_is_miswiring():
    rig = fabric()
    swap(rig)
    rig.plan = plan_of(rig)
    swap(rig)
    assert rig.minutes(10).open == [("miswired", "warning")]
    assert "onnect ports N01 and S21 of circuit switch ocs1; ports" in rig.incident.lead.action


def test_all_paths_may_go_dark_just_before_the_plan_changes():
    rig = fabric(15, lldp=False, switches=1)
    for leaf, spine in UPLINKS:
        rig.down(f"l{leaf}:{50 + spine}")
    rig.step(2)
    for leaf, spine in UPLINKS:
        rig.up(f"l{leaf}:{50 + spine}")
    for leaf, spine in UPLINKS:
        if leaf % 2:
            swap(rig, f"l{leaf}:{50 + spine}", f"l{leaf - 1}:{50 + spine}")
    rig.plan = plan_of(rig, switches=1)
    assert rig.minutes(10).pages == []


@pytest.mark.parametrize("reading", [{"temperature_celsius": 85}, {"tx_power_dbm": -7}])
def test_a_circuit_switch_is_not_blamed_for_modules(reading):
    rig = fabric(60).minutes(45)
    for name in ("l0:52", "l1:51", "l2:52"):
        rig.set(name, **reading)
    assert rig.minutes(20).pages
    assert not any("circuit switch" in x.lead.action for x in rig.snapshot.incidents)


def test_what_if_takes_a_circuit_switch_and_a_ports_other_spellings():
    snapshot = fabric().snapshot
    assert len(links_of(snapshot, "ocs1")) == 8
    assert links_of(snapshot, "l0:Port 51") == links_of(snapshot, "l0:51")


def test_analyze_says_that_a_link_is_switched_too_often_to_judge(tmp_path):
    times = [START + 300 * sample for sample in range(12)]
    spans = (f"S{1 + n % 2},,{iso_time(x)},{iso_time(x + 600)}" for n, x in enumerate(times[::2]))
    (tmp_path / "plan.csv").write_text(HEADER + FIBRES + "".join(f"o,N1,o,{x}\n" for x in spans))
    rows = "".join(f"{time},{node},1,1,0,0,400\n" for time in times for node in "abc")
    (tmp_path / "t.csv").write_text(
        f"time,node,port,up,link_downs,symbol_errors,speed_gbps\n{rows}"
    )
    report = analyze(tmp_path / "t.csv", topology=tmp_path / "plan.csv")
    assert report["verdict"] == "insufficient_evidence"
    assert any("change too often" in each["reason"] for each in report["cannot_show"])


@pytest.mark.parametrize("lldp", [True, False])
def test_a_new_path_that_stays_dark_names_its_ports(lldp):
    rig = fabric(lldp=lldp)
    swap(rig)
    rig.plan = plan_of(rig)
    rig.bounce("l2:51")
    rig.down("l0:51")
    if lldp:
        discover(rig)
    assert rig.minutes(10).pages == [("opened", "link_down")]
    assert "between ports N01 and S21 of circuit switch ocs1" in rig.incident.lead.action


@pytest.mark.parametrize("role", ["ocs", ""])
def test_light_lost_on_one_path_names_its_ports(role):
    rig = fabric(60, role=role).minutes(45)
    rig.set_link("l3:52", rx_power_dbm=-7)
    assert rig.minutes(30).pages == [("opened", "optics")]
    assert rig.incident.lead.remedies[0].verb == "check_circuit"
    assert "between ports N32 and S32 of circuit switch ocs1." in rig.incident.lead.action


@pytest.mark.parametrize("switches", [1, 2, 3])
@pytest.mark.parametrize("fault", ["down", "flap", "fade"])
def test_paths_that_fail_together_accuse_the_switch(switches, fault):
    rig = fabric(60, switches=switches).minutes(45 * (fault == "fade"))
    paths = [f"l{leaf}:{50 + x}" for leaf, x in UPLINKS if (leaf + x) % switches == 0]
    for _ in range(3 if fault == "flap" else 1):
        for name in paths:
            rig.set_link(name, rx_power_dbm=-7) if fault == "fade" else rig.bounce(name)
            rig.set_link(name, up=fault != "down")
        rig.minutes(5 if fault == "flap" else 20)
    assert [what for what, _ in rig.pages if what != "escalated"] == ["opened"]
    assert "cross-connects of circuit switch ocs0" in rig.incident.lead.action


def test_a_spine_that_loses_power_is_not_the_circuit_switch():
    rig = fabric(switches=1)
    rig.power_off("s1")
    assert rig.minutes(10).pages == [("opened", "node_down")]
    assert "circuit" not in rig.incident.lead.action


FIBRES = "a,1,o,N1,ocs,,\nb,1,o,S1,ocs,,\nc,1,o,S2,ocs,,\n"


def test_cross_connects_have_times_and_may_be_listed_both_ways():
    at = iso_time(START)
    plan, warnings = read(f"{HEADER}{FIBRES}o,N1,o,S2,,{at},\no,N1,o,S1,,,{at}\no,S1,o,N1,,,{at}\n")
    assert not warnings
    assert [str(x.b) for time in (START - 1, START) for x in plan.at(time).links] == ["b:1", "c:1"]
    assert {node.name for node in plan.nodes} == {"a", "b", "c"}
    assert read(small_tables.write_topology(plan))[0].links == plan.links


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ("o,N1,o,S1,,,\no,N1,o,S2,,,\n", "line 6: skipped, since o:N1 is then connected to o:S1"),
        ("o,N1,o,S9,,,\n", "line 5: skipped, since no fibre leads from o:S9"),
    ],
)
def test_a_cross_connect_that_cannot_be_is_named(rows, warning):
    (only,) = read(HEADER + FIBRES + rows)[1]
    assert only.startswith(warning)


async def test_the_plan_is_reread_and_a_bad_one_is_a_failing_source(tmp_path):
    path = tmp_path / "plan.csv"
    path.write_text(f"{HEADER}{FIBRES}o,N1,o,S1,,,\n")
    settings = {"topology": "plan.csv", "collector": [{"type": "emulator", "fabric": "small"}]}
    sources = Sources(validate(Config, settings, tmp_path), lambda: START, tuple)

    async def after_writing(text):
        path.write_text(text)
        await sources.sweep(None)
        inputs = (await sources.sweep(None))[1]
        return str(inputs.plan.links[0].b), inputs.sources[-1].error

    assert await after_writing(f"{HEADER}{FIBRES}o,N1,o,S2,,,\n\n") == ("c:1", None)
    assert await after_writing(HEADER) == ("c:1", f"{path}: it lists no links")
    await sources.stop()


CHANGES = [{"kind": "reconfigure", "start": f"{minute}m"} for minute in (20, 30, 40, 50)]


@pytest.mark.slow
def test_the_emulated_fabric_through_analyze(tmp_path):
    failure = {"kind": "link_down", "shared_by": "circuit_switch", "start": "70m"}
    emulated = emulator(*CHANGES, failure, fabric="ocs")
    record(emulated, range(60, 5400, 60), tmp_path, 0)
    report = analyze(tmp_path)
    (incident,) = (x for x in report["incidents"] if x["severity"] != "info")
    truth = json.loads((tmp_path / "truth.json").read_text())["faults"][-1]
    assert incident["summary"].startswith("16 links of circuit switch ocs")
    assert sorted(names(incident["ports"])) == sorted(names(truth["ports"]))


@pytest.mark.slow
def test_the_emulated_fabric_changes_in_silence():
    emulated, engine = emulator(*CHANGES, fabric="ocs"), Engine(rules(), 30)
    inputs = Inputs(emulated.circuits.plan(emulated.fabric.topology), emulated.jobs)
    first = emulated.sample(0).topology
    events = [
        x for at in range(30, 4200, 30) for x in engine.step(at, [emulated.sample(at)], inputs)[1]
    ]
    assert events == []
    assert len(set(first.links) - set(emulated.sample(4200).topology.links)) == 8
