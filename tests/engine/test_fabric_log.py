"""Each change to the fabric is one entry of the event log, and nothing else is."""

import json
from dataclasses import replace

import pytest

from fabwatch.engine.engine import Engine
from fabwatch.formats.nvidia.query import parse_query
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.snapshot import Inputs
from fabwatch.model.subnet import Manager, ManagerState
from fabwatch.model.topology import (
    Details,
    Link,
    Module,
    Node,
    Role,
    Topology,
    port_from_name,
)
from fabwatch.util.units import DAY, HOUR
from tests.support.nvidia import Gpu, query_xml
from tests.support.rig import HALF, START, Rig, names, restarted, rules

CABLES = {"h1:mlx5_0": "l0:1", "h1:mlx5_1": "l1:1", "h2:mlx5_0": "l0:2", "l0:51": "s1:1"}
LINK, FAR, FULL = "h1:mlx5_0", "l0:1", {"lanes": 4, "speed_gbps": 400}


class Fabric:
    """Cables that a source discovers. Ports are read while they are cabled or in `states`."""

    def __init__(self, guids=True):
        self.cables, self.states, self.plan = dict(CABLES), {}, None
        self.guids = {"h1": 1, "h2": 2, "l0": 10, "l1": 11, "s1": 20} if guids else {}
        self.engine, self.now, self.log = Engine(rules(), 60), START, []

    def port(self, name):
        node, port = name.split(":")
        guid = self.guids.get(node)
        number = guid and int(port.rpartition("_")[2])
        return port_from_name(node, port)._replace(guid=guid, number=number)

    def topology(self, cables):
        links = tuple(Link(self.port(a), self.port(b)) for a, b in cables.items())
        nodes = sorted({port.node for link in links for port in link[:2]})
        roles = (Node(x, Role.HOST if x[0] == "h" else Role.SWITCH) for x in nodes)
        return Topology(tuple(roles), links)

    def batch(self, source="a", cables=None, **more):
        cables = self.cables if cables is None else cables
        states = dict.fromkeys([*cables, *cables.values()], 1) | self.states
        rows = [Row(self.port(name), {}, {"up": up}) for name, up in states.items()]
        batch = Batch.from_rows(SourceInfo(source), self.now + 1, rows, self.topology(cables))
        return replace(batch, **more)

    def step(self, *batches, wait=60):
        batches = batches or [self.batch()]
        self.now += wait
        batches = [replace(each, time=self.now) for each in batches if each]
        self.snapshot, _ = self.engine.step(self.now, batches, Inputs(self.plan))
        self.log += self.snapshot.log_entries
        return self

    def hours(self, count):
        for _ in range(count):
            self.step(wait=HOUR)
        return self

    def restart(self):
        self.engine = restarted(self.engine, self.snapshot, Engine(rules(), 60))
        return self


def changes(fabric):
    return [each for each in fabric.log if each.incident is None]


def only(fabric, change):
    (entry,) = changes(fabric)
    assert entry.type == change
    assert json.loads(json.dumps([entry.before, entry.after])) == [entry.before, entry.after]
    return entry


def links(values):
    return [[f"{end['node']}:{end['port']}" for end in link] for link in values["links"]]


@pytest.fixture(params=["running", "stopped"])
def settle(request):
    """Let the engine see a change, which was made while the daemon was running or stopped."""
    return lambda x: (x.restart() if request.param == "stopped" else x).step().step().step()


def test_a_new_host_is_a_link_added(settle):
    fabric = Fabric().hours(3)
    fabric.cables["h3:mlx5_0"] = "l0:3"
    entry = only(settle(fabric), "link_added")
    assert links(entry.after) == [["h3:mlx5_0", "l0:3"]]
    assert names(entry.ports) == {"h3:mlx5_0", "l0:3"}
    assert entry.text == "h3:mlx5_0 ↔ l0:3 was added."


def test_a_cable_between_ports_that_were_down_is_a_link_added(settle):
    fabric = Fabric()
    fabric.states = {"l1:51": 0, "s1:2": 0}
    fabric.step().states = {}
    fabric.cables["l1:51"] = "s1:2"
    assert links(only(settle(fabric), "link_added").after) == [["l1:51", "s1:2"]]


def test_a_link_is_removed_once_it_has_been_gone_for_a_day_and_can_be_added_again(settle):
    fabric = Fabric().hours(3)
    del fabric.cables["h2:mlx5_0"]
    assert changes(settle(fabric).hours(23)) == []
    assert links(only(fabric.restart().hours(5), "link_removed").before) == [["h2:mlx5_0", "l0:2"]]
    fabric.cables = dict(CABLES)
    assert [each.type for each in changes(fabric.step())] == ["link_removed", "link_added"]


def test_a_link_that_is_shut_down_and_no_longer_discovered_is_removed():
    rig = Rig(plan=False, interval=HOUR)
    rig.discovered = Rig().plan
    rig.step().set_link(LINK, up=0, enabled=0)
    rig.step().discovered = replace(rig.discovered, links=rig.discovered.links[1:])
    assert links(only(rig.step(26), "link_removed").before) == [[LINK, FAR]]


@pytest.mark.parametrize("guids", [True, False])
def test_a_cable_that_is_moved_is_one_entry(settle, guids):
    fabric = Fabric(guids).step()
    fabric.cables[LINK] = "l0:9"
    entry = only(settle(fabric).hours(30), "link_recabled")
    assert links(entry.before) == [[LINK, FAR]]
    assert links(entry.after) == [[LINK, "l0:9"]]
    assert names(entry.ports) == {LINK, FAR, "l0:9"}


def test_two_cables_that_change_places_are_two_entries(settle):
    fabric = Fabric(guids=False).step()
    fabric.cables |= {LINK: "l0:2", "h2:mlx5_0": FAR}
    found = changes(settle(fabric).hours(30))
    assert [each.type for each in found] == ["link_recabled"] * 2
    assert links(found[0].before) == [[LINK, FAR], ["l0:2", "h2:mlx5_0"]]


def test_a_new_adapter_is_not_also_a_new_link(settle):
    fabric = Fabric().hours(3)
    fabric.guids["h2"] = 3
    entry = only(settle(fabric).hours(30), "adapter_replaced")
    assert entry.before == {"guid": "0x0000000000000002"}
    assert entry.after == {"guid": "0x0000000000000003"}
    assert names(entry.ports) == {"h2:mlx5_0", "l0:2"}


def test_a_new_adapter_is_seen_without_any_cabling():
    fabric = Fabric()
    fabric.step(fabric.batch(topology=None)).guids["h2"] = 3
    entry = only(fabric.step(fabric.batch(topology=None)), "adapter_replaced")
    assert names(entry.ports) == {"h2:mlx5_0"}


def read_hourly(fabric, hours, cabling):
    for _ in range(hours):
        fabric.step(fabric.batch() if cabling else fabric.batch(topology=None), wait=HOUR)


def guids(fabric):
    return [[int(x["guid"], 16) for x in (each.before, each.after)] for each in changes(fabric)]


@pytest.mark.parametrize("cabling", [False, True])
@pytest.mark.parametrize(
    ("fitted", "expected"),
    [
        pytest.param([{"h2": 3}, {"h2": 2}], [[2, 3], [3, 2]], id="put back"),
        pytest.param([{"h1": 2, "h2": 1}], [[1, 2], [2, 1]], id="swapped"),
    ],
)
def test_a_known_adapter_in_another_ones_slot_is_a_replacement(cabling, fitted, expected):
    fabric = Fabric()
    del fabric.cables["h1:mlx5_1"]
    for change in ({}, *fitted):
        fabric.guids |= change
        read_hourly(fabric, 2, cabling)
    read_hourly(fabric.restart(), 2, cabling)
    assert guids(fabric) == expected
    wiring = fabric.snapshot.wiring
    current = {x for x, is_current in zip(wiring.ports, wiring.current, strict=True) if is_current}
    assert {x for x in current if x.node == "h2"} == {fabric.port("h2:mlx5_0")}


def test_an_adapter_that_is_replaced_while_its_host_is_off_for_days_is_logged():
    fabric = Fabric()
    read_hourly(fabric, 3, cabling=False)
    del fabric.cables["h2:mlx5_0"]
    read_hourly(fabric, 50, cabling=False)
    fabric.guids["h2"], fabric.cables = 3, dict(CABLES)
    read_hourly(fabric.restart(), 2, cabling=False)
    assert guids(fabric) == [[2, 3]]


@pytest.mark.parametrize("states", [{"l0:7": 0}, {}])
def test_a_planned_cable_that_is_plugged_in_is_a_link_added(settle, states):
    fabric, cables = Fabric(), CABLES | {"h3:mlx5_0": "l0:7"}
    fabric.plan, fabric.states = fabric.topology(cables), states
    fabric.hours(3).cables, fabric.states = cables, {}
    assert links(only(settle(fabric), "link_added").after) == [["h3:mlx5_0", "l0:7"]]


def test_a_planned_cable_that_is_read_long_before_it_is_discovered_is_no_change():
    fabric, cables = Fabric(), CABLES | {"h3:mlx5_0": "l0:7"}
    fabric.plan, topology = fabric.topology(cables), fabric.topology(CABLES)
    for read in (CABLES, cables, cables, cables):
        fabric.step(fabric.batch(cables=read, topology=topology), wait=HOUR)
    assert changes(fabric.step(fabric.batch(cables=cables))) == []


def test_a_restart_and_a_source_that_comes_back_are_no_change():
    fabric = Fabric().hours(3).restart().step(None).step(None, wait=HOUR)
    assert changes(fabric.hours(3)) == []


def test_a_source_that_is_away_for_days_removes_and_adds_nothing():
    fabric = Fabric().hours(3).restart()
    for _ in range(4):
        fabric.step(None, wait=DAY)
    assert changes(fabric.hours(30)) == []


def test_a_source_that_answers_late_is_no_change():
    fabric = Fabric().hours(3)
    late = fabric.batch("b", {"h7:mlx5_0": "l7:1"})
    assert changes(fabric.step(fabric.batch(), late)) == []


def test_a_source_with_other_names_for_the_same_links_is_no_change():
    fabric = Fabric(guids=False).hours(3)
    other = fabric.batch("b", {"h1:eth0": FAR})
    fabric.step(fabric.batch(), other).restart().step(other).step(fabric.batch(), other)
    assert changes(fabric.hours(30)) == []


def test_a_plan_that_is_loaded_and_edited_is_no_change():
    fabric = Fabric().hours(3)
    for cables in ({"h8:mlx5_0": "l0:8"}, {"h8:mlx5_0": "l0:9", LINK: "l0:7"}, {}):
        fabric.plan = fabric.topology(cables)
        fabric.hours(26)
    assert changes(fabric) == []


@pytest.mark.parametrize("hours_before", [0, 3])
def test_a_partial_scan_is_no_change(hours_before):
    fabric = Fabric().hours(hours_before)
    assert changes(fabric.step(fabric.batch(cables={LINK: FAR})).step().hours(30)) == []


def test_a_partial_scan_just_before_a_long_stop_is_no_change():
    fabric = Fabric().hours(3)
    fabric.step(fabric.batch(cables={LINK: FAR})).restart().step(None, wait=2 * DAY)
    assert changes(fabric.hours(3)) == []


@pytest.mark.parametrize("up", [0, 1])
def test_a_link_that_discovery_drops_while_it_reads_as_down_or_up_is_no_change(up):
    fabric = Fabric().hours(3)
    del fabric.cables[LINK]
    fabric.states[FAR] = up
    fabric.hours(30).states, fabric.cables = {}, dict(CABLES)
    assert changes(fabric.hours(2)) == []


@pytest.mark.parametrize("guids", [True, False])
@pytest.mark.parametrize("node", ["h1", "l0"])
def test_a_renamed_node_is_no_change(node, guids):
    fabric, new = Fabric(guids).hours(3), f"{node}-new"
    fabric.guids[new] = fabric.guids.get(node)
    fabric.cables = {a.replace(node, new): b.replace(node, new) for a, b in CABLES.items()}
    assert changes(fabric.hours(30)) == []


def master(guid, node):
    return (Manager(guid, guid, 0, ManagerState.MASTER, node),)


@pytest.mark.parametrize("stopped", [False, True])
def test_a_new_master_is_one_entry_however_many_sources_see_it(stopped):
    fabric = Fabric()
    fabric.step(*(fabric.batch(x, managers=master(1, "h1")) for x in "ab"))
    if stopped:
        fabric.restart()
    for source in "abab":
        fabric.step(fabric.batch(source, managers=master(2, "h2")))
    entry = only(fabric, "master_changed")
    assert entry.before == {"guid": "0x0000000000000001", "lid": 1, "node": "h1"}
    assert entry.after == {"guid": "0x0000000000000002", "lid": 2, "node": "h2"}
    assert names(entry.ports) == {"h2:mlx5_0"}


def test_a_master_that_returns_or_is_renamed_is_no_change():
    fabric = Fabric()
    for managers in (master(1, "h1"), (), master(1, "h1"), master(1, "other")):
        fabric.step(fabric.batch(managers=managers))
    assert changes(fabric) == []


def test_a_new_master_is_seen_from_the_lid_that_ports_report():
    rig = Rig()
    for lid in (1, 7):
        for name in rig.peer:
            rig.set(name, active=1, sm_lid=lid)
        rig.step(2)
    assert only(rig, "master_changed").after == {"guid": None, "lid": 7, "node": None}


@pytest.mark.parametrize("away", ["down", "silent"])
def test_the_old_lid_on_a_port_that_is_away_hides_no_change_of_master(away):
    fabric = Fabric()

    def report(lid, stale=()):
        rows = [
            Row(fabric.port(x), {}, {"up": x not in stale, "active": x not in stale})
            for x in CABLES
            if away == "down" or x not in stale
        ]
        for row in rows:
            row.gauges["sm_lid"] = lid if row.gauges["up"] else 1
        fabric.step(Batch.from_rows(SourceInfo("a"), 0, rows), wait=HOUR)

    for lid, stale in ((1, ()), (2, [LINK]), (3, [LINK]), (3, ())):
        report(lid, stale)
    assert [(x.before["lid"], x.after["lid"]) for x in changes(fabric)] == [(1, 2), (2, 3)]
    assert not [x for x in fabric.log if "from LID 1 to LID 3" in x.text]


def read_gpu(fabric, generation, lanes=16, busy=True):
    (gpu,) = parse_query(query_xml({0: Gpu(generation=generation, lanes=lanes, busy=busy)}, 1)).gpus
    for _ in range(4):
        fabric.step(Batch.from_rows(SourceInfo("nvlink"), 0, [gpu.row("h1", 0)]))
    return fabric


def test_an_idle_gpu_keeps_its_speed_under_load_across_a_restart():
    fabric = read_gpu(read_gpu(Fabric(), 3).restart(), 1, busy=False)
    assert changes(read_gpu(fabric, 3)) == []


def test_an_idle_gpu_that_narrows_is_one_entry():
    fabric = read_gpu(read_gpu(Fabric(), 3).restart(), 1, lanes=8, busy=False)
    assert only(read_gpu(fabric, 3, 8), "speed_changed").after == {"speed_gbps": 64, "lanes": 8}


def test_a_new_gpu_does_not_get_the_old_ones_speed():
    fabric = read_gpu(Fabric(), 3)
    (gpu,) = parse_query(query_xml({0: Gpu(generation=1, busy=False)}, 1)).gpus
    for _ in range(3):
        rows = [gpu._replace(serial="new").row("h1", 0)]
        fabric.step(Batch.from_rows(SourceInfo("nvlink"), 0, rows))
    assert changes(fabric)[-1].after == {"speed_gbps": 512, "lanes": 16}


def test_a_retrained_link_is_one_entry(settle):
    rig = Rig().step()
    rig.set_link(LINK, **HALF)
    entry = only(settle(rig), "speed_changed")
    assert entry.before == FULL
    assert entry.after == HALF
    assert entry.text == f"{LINK} ↔ {FAR} changed from 400 Gb/s on 4 lanes to 200 Gb/s on 2 lanes."


def test_ends_that_report_a_new_speed_in_different_steps_are_one_entry_each_way(settle):
    rig = Rig().step()
    for speed in (HALF, FULL):
        for end in (LINK, FAR):
            rig.set(end, **speed)
            settle(rig)
    assert [each.after for each in changes(rig)] == [HALF, FULL]


@pytest.mark.parametrize("speed", [0, 10, float("nan")])
def test_the_speed_of_a_link_that_is_down_is_no_change(speed):
    rig = Rig().step()
    rig.set_link(LINK, up=0, speed_gbps=speed, lanes=speed)
    rig.step(2).set_link(LINK, up=1, **FULL)
    assert changes(rig.step(2)) == []


def test_a_speed_that_changes_every_step_is_rate_limited_and_ends_right():
    rig = Rig(hosts=1, rails=1).step()
    for step in range(131):
        rig.set_link(LINK, **FULL if step % 2 else HALF)
        rig.step()
    changed_at = rig.now
    assert len(changes(rig.minutes(61))) <= 20 + 3
    assert changes(rig)[-1].after == HALF
    assert changes(rig)[-1].time == changed_at


def test_a_new_module_has_both_vendors_parts_and_serials(settle):
    rig = Rig()
    rig.details[LINK] = Details(Module("Acme", "A1", "S1"))
    rig.step().details[LINK] = Details(Module("Bolt", "B2", "S2"))
    entry, port = only(settle(rig), "module_replaced"), {"port": {"node": "h1", "port": "mlx5_0"}}
    assert entry.before == {"modules": [port | {"vendor": "Acme", "part": "A1", "serial": "S1"}]}
    assert entry.after == {"modules": [port | {"vendor": "Bolt", "part": "B2", "serial": "S2"}]}
    assert names(entry.ports) == {LINK, FAR}


@pytest.mark.parametrize("steps_apart", [0, 2])
def test_a_new_cable_is_one_entry_though_both_ends_report_it(steps_apart):
    rig = Rig()
    rig.details = dict.fromkeys((LINK, FAR), Details(Module(serial="S1")))
    rig.step()
    for end in (LINK, FAR):
        rig.step(steps_apart).details[end] = Details(Module(serial="S2"))
    assert names(only(rig.step(2), "module_replaced").ports) == {LINK, FAR}


def test_a_module_that_is_read_for_the_first_time_or_not_at_all_is_no_change():
    rig = Rig().step()
    for module in (Module(part="A1"), Module(serial="S1"), None, Module(serial="S1")):
        rig.details[LINK] = Details(module)
        rig.step().restart()
    assert changes(rig) == []
