"""The daemon, `analyze` and `audit` give the same answer on the same fabric."""

import os
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from fabwatch.config.schema import load_config
from fabwatch.daemon.stepper import Stepper
from fabwatch.formats.tables.small_tables import write_topology
from fabwatch.model.topology import Link
from tests.support.analysing import analyze
from tests.support.auditing import audit
from tests.support.rig import HALF, Rig, port

LINK, TRUNK = "h1:mlx5_0", "l1:51"
ONE_LANE = {"lanes": 1, "speed_gbps": 100}
GAUGES = ("up", "speed_gbps", "lanes", "max_speed_gbps", "rx_power_dbm", "rx_power_min_dbm")
COUNTERS = ("symbol_errors", "link_downs", "tx_bytes")
AUDIT_KINDS = {
    "degraded": "slow_link",
    "optics": "fault",
    "link_errors": "fault",
    "flap": "fault",
}


class Fabric(Rig):
    """A fabric that the daemon's engine watches, and that can be saved as files."""

    def __init__(self, folder):
        super().__init__(hosts=6, rails=3)
        self.folder, self.rows = folder, []

    def new_engine(self):
        return Stepper._new_engine(SimpleNamespace(_config=load_config(None)))

    def batch(self):
        batch = super().batch()
        for name in sorted(self.peer.keys() - self.silent):
            values = self.gauges[name] | self.counters[name]
            state = "Down" if not values["up"] else "Active" if values.get("active", 1) else "Init"
            cells = (values.get(each, "") for each in (*GAUGES, *COUNTERS))
            self.rows.append(",".join(map(str, (self.now, *name.split(":"), state, *cells))))
        return batch

    def swap(self, first, second):
        a, b = self.peer[first], self.peer[second]
        self.peer |= {first: b, b: first, second: a, a: second}
        links = tuple(Link(port(x), port(y)) for x, y in self.peer.items() if x < y)
        self.discovered = replace(self.plan, links=links)

    def save(self, name, text):
        path = self.folder / name
        path.write_text(text)
        os.utime(path, (self.now, self.now))
        return path

    def trace(self):
        header = ",".join(("time", "node", "port", "port_state", *GAUGES, *COUNTERS))
        return self.save("trace.csv", "\n".join([header, *self.rows]))

    def saved_output(self, when):
        return self.save(f"links-{when}", self._iblinkinfo()), self.save(
            f"errors-{when}", self._ibqueryerrors()
        )

    def _switches(self):
        for guid, node in enumerate(sorted({x.split(":")[0] for x in self.peer if x[0] != "h"}), 1):
            yield guid, node, [x for x in self.ports_of(node) if x not in self.silent]

    def _iblinkinfo(self):
        lines, guids = [], {node: guid for guid, node, _ in self._switches()}
        for guid, node, names in self._switches():
            lines.append(f"Switch: {guid:#018x} {node}:")
            for name in names:
                far, values = self.peer[name], self.gauges[name]
                near = f"{guid:12} {name.split(':')[1]:>4}[  ]"
                if not values["up"]:
                    lines.append(f'{near} ==(     Down/ Polling)==>      [  ] "" ( )')
                    continue
                far_node, number = far.split(":")
                if far_node not in guids:
                    lid = 100 + sorted(self.peer).index(far)
                    far_end = f'{lid} 1[  ] "{far_node} {number}"'
                    lines.insert(0, f"CA: {far_node} {number}:")
                    back = f'{guid} {name.split(":")[1]}[  ] "{node}"'
                    lines.insert(1, f"      {lid:#018x} {lid} 1[  ] {self._state(far, back)}")
                else:
                    far_end = f'{guids[far_node]} {number}[  ] "{far_node}"'
                lines.append(f"{near} {self._state(name, far_end)}")
        return "\n".join(lines) + "\n"

    def _state(self, name, far_end):
        values = self.gauges[name]
        rate = {100: "106.25", 50: "53.125"}[values["speed_gbps"] / values["lanes"]]
        state = "Active" if values.get("active", 1) else "Initialize"
        could_be = "Could be 4X" if values.get("max_speed_gbps", 0) > values["speed_gbps"] else ""
        return f"==( {values['lanes']}X {rate} Gbps {state}/ LinkUp)==> {far_end} ({could_be} )"

    def _ibqueryerrors(self):
        lines = []
        for guid, node, names in self._switches():
            lines.append(f'Errors for {guid:#x} "{node}"')
            for name in names:
                errors, downs, _ = (int(self.counters[name][each]) for each in COUNTERS)
                counts = f"[SymbolErrorCounter == {errors}] [LinkDownedCounter == {downs}]"
                lines.append(f"   GUID {guid:#x} port {name.split(':')[1]}: {counts}")
        summary = "## Summary: 9 nodes checked, 5 bad nodes found\n## Thresholds: \n## Suppressed:"
        return "\n".join([*lines, summary]) + "\n"


class Case(NamedTuple):
    change: Callable[[Fabric, str], None]
    kind: str | None = None
    severity: str = "warning"
    is_from_the_start: bool = True
    cannot_see: Mapping[str, str] = {}  # The judges that lack the evidence, and why.


def gauges(**values):
    return lambda fabric, link: fabric.set_link(link, **values)


def plan_half_speed(fabric, link):
    links = (x._replace(speed_gbps=200) if str(x.a) == link else x for x in fabric.plan.links)
    fabric.plan = replace(fabric.plan, links=tuple(links))
    fabric.set_link(link, **HALF)


def add_errors(fabric, link):
    fabric.rate(fabric.peer[link], symbol_errors=5)


ONE_LOOK = {"audit of saved output": "one look has no past to compare with"}
NO_LIGHT = dict.fromkeys(
    ("analyze of saved output", "audit of saved output"), "these tools do not read modules"
)
NO_CABLING = dict.fromkeys(("analyze of a trace", "audit of a trace"), "a trace lists no cables")
CASES = {
    "healthy": Case(gauges()),
    "slow as planned": Case(plan_half_speed),
    "a stray error": Case(lambda x, link: x.add(x.peer[link], symbol_errors=1), None, "", False),
    "one lane": Case(gauges(**ONE_LANE), "degraded"),
    "an older generation": Case(gauges(speed_gbps=200), "degraded", "info"),
    "below both ends": Case(gauges(**HALF, max_speed_gbps=400), "degraded"),
    "one lane at its maximum": Case(gauges(**ONE_LANE, max_speed_gbps=100, active=1), "degraded"),
    "slow at its maximum": Case(gauges(speed_gbps=200, max_speed_gbps=200), "degraded", "info"),
    "narrowed": Case(gauges(**ONE_LANE), "degraded", is_from_the_start=False),
    "never up": Case(gauges(up=0), "link_down"),
    "went down": Case(Fabric.down, "link_down", is_from_the_start=False),
    "in Init": Case(gauges(active=0), "link_down"),
    "errors": Case(add_errors, "link_errors", is_from_the_start=False, cannot_see=ONE_LOOK),
    "flapping": Case(lambda x, link: x.bounce(link, 3), "flap", "warning", False, ONE_LOOK),
    "one bounce": Case(Fabric.bounce, "flap", "info", False, ONE_LOOK),
    "dim": Case(gauges(rx_power_dbm=-12, rx_power_min_dbm=-8), "optics", cannot_see=NO_LIGHT),
}


def run(folder, faults):
    """Apply each (case, link), and return every judge's (kind, severity, ports)."""
    fabric = Fabric(folder)
    for is_start in (True, False):
        for case, link in faults:
            if case.is_from_the_start is is_start:
                case.change(fabric, link)
        if is_start:
            before = fabric.step(2).saved_output("before")
    after = fabric.minutes(12).saved_output("after")
    plan, trace = fabric.save("plan.csv", write_topology(fabric.plan)), fabric.trace()
    assert fabric.snapshot.failed_parts == ()
    return fabric, {
        "daemon": answer(each.to_json() for each in fabric.snapshot.incidents),
        "analyze of a trace": answer(analyze(trace, topology=plan)["incidents"]),
        "analyze of saved output": answer(analyze(*before, *after, topology=plan)["incidents"]),
        "audit of a trace": audited(trace, plan),
        "audit of saved output": audited(after[0], plan),
    }


def answer(found):
    return {
        (x["kind"], x["severity"], frozenset("{node}:{port}".format(**end) for end in x["ports"]))
        for x in found
    }


def audited(path, plan):
    """Return an audit's findings about links. Only an audit compares hosts and leaves."""
    return answer(x for x in audit(path, plan, warn=print)["findings"] if x["ports"])


def expected(fabric, judge, faults):
    names = AUDIT_KINDS if judge.startswith("audit") else {}
    return {
        (names.get(case.kind, case.kind), case.severity, frozenset(fabric.ends(link)))
        for case, link in faults
        if case.kind and judge not in case.cannot_see
    }


def assert_all_agree(folder, faults):
    fabric, answers = run(folder, faults)
    assert answers == {judge: expected(fabric, judge, faults) for judge in answers}


@pytest.mark.parametrize("link", [LINK, TRUNK])
@pytest.mark.parametrize("name", CASES)
def test_all_name_the_same_link_kind_and_severity(tmp_path, name, link):
    assert_all_agree(tmp_path, [(CASES[name], link)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_all_agree_on_several_faults_at_once(tmp_path, seed):
    chance = random.Random(seed)
    hosts, cases = chance.sample(range(1, 7), 3), chance.sample(list(CASES.values()), 3)
    links = [f"h{host}:mlx5_{rail}" for rail, host in enumerate(hosts)]
    assert_all_agree(tmp_path, list(zip(cases, links, strict=True)))


@pytest.mark.slow
def test_all_that_see_the_cabling_name_the_same_swap(tmp_path):
    swap = Case(lambda fabric, link: fabric.swap(link, "h1:mlx5_1"))
    fabric, answers = run(tmp_path, [(swap, LINK)])
    found = {("miswired", "warning", frozenset((*fabric.ends(LINK), *fabric.ends("h1:mlx5_1"))))}
    assert answers == {judge: set() if judge in NO_CABLING else found for judge in answers}


@pytest.mark.slow
def test_all_name_the_same_missing_link(tmp_path):
    gone = Case(lambda x, link: x.silent.update(x.ends(link)), "link_down", is_from_the_start=False)
    assert_all_agree(tmp_path, [(gone, LINK)])


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["h1 h2", "h1 h2 h3 h4 h5"])
def test_all_warn_about_several_one_lane_infiniband_links(tmp_path, hosts):
    links = [f"{host}:mlx5_{at // 2}" for at, host in enumerate(hosts.split())]
    case = Case(gauges(**ONE_LANE, active=1), "degraded")
    assert_all_agree(tmp_path, [(case, link) for link in links])


def audit_trace(fabric, nodes=None):
    plan = fabric.save("plan.csv", write_topology(fabric.plan))
    return audit(fabric.trace(), plan, nodes=nodes, warn=print)


def actions(found):
    return [each["action"] for each in found["findings"] if each["ports"]]


@pytest.mark.parametrize("link", [LINK, TRUNK])
@pytest.mark.parametrize(
    ("gbps", "lanes", "severity"),
    [(25, 1, "info"), (10, 1, "info"), (1, 1, "info"), (10, 4, "warning")],
)
def test_a_trace_tells_slow_ethernet_from_sdr(tmp_path, link, gbps, lanes, severity):
    fabric = Fabric(tmp_path)
    fabric.set_link(link, speed_gbps=gbps, lanes=lanes)
    found = audit_trace(fabric.step(3))
    assert [each["severity"] for each in found["findings"]] == [severity]


def host_down(folder, host="h1"):
    fabric = Fabric(folder).step(3)
    for link in fabric.ports_of(host):
        fabric.down(link)
    return fabric.step(3)


@pytest.mark.parametrize("nodes", [None, "l2"])
def test_an_audit_sends_the_reader_to_a_host_that_is_down(tmp_path, nodes):
    assert actions(audit_trace(host_down(tmp_path), nodes)) == [
        "Check the power and the log of h1."
    ]


@pytest.mark.parametrize("minutes", [1, 12])
def test_an_audit_names_only_the_cable_that_did_not_come_back(tmp_path, minutes):
    fabric = host_down(tmp_path)
    for link in ("h1:mlx5_0", "h1:mlx5_1"):
        fabric.set_link(link, up=1)
    (action,) = actions(audit_trace(fabric.minutes(minutes)))
    assert "the cable at h1:mlx5_2 and l2:1" in action


def test_an_audit_does_not_call_a_recovered_link_down(tmp_path):
    fabric = Fabric(tmp_path).step(3)
    fabric.down(LINK)
    fabric.minutes(10).set_link(LINK, up=1)
    summaries = [each["summary"] for each in audit_trace(fabric.minutes(10))["findings"]]
    assert summaries == ["h1:mlx5_0 ↔ l0:1 stayed down for 9 min (it has since cleared)"]


def audit_with_dead_links(folder, count):
    fabric = Fabric(folder)
    for link in fabric.ports_of("l0")[:count]:
        fabric.set_link(link, up=0)
    plan = fabric.save("plan.csv", write_topology(fabric.plan))
    return audit(fabric.step().saved_output("now")[0], plan, warn=print)


def test_an_audit_lists_a_dead_switch_once_and_fails_each_cable(tmp_path):
    found = audit_with_dead_links(tmp_path, 8)
    (action,) = actions(found)
    assert action.startswith("Check l0's log, fans and power")
    assert found["verdicts"]["fail"] == 8


def test_an_audit_lists_each_of_a_few_dead_cables_on_a_switch(tmp_path):
    assert len(actions(audit_with_dead_links(tmp_path, 3))) == 3


@pytest.mark.parametrize(("levels", "faults"), [((0, 0, -12), 1), ((0, -12, 0), 0)])
def test_an_audit_judges_the_last_light_level_of_a_trace(tmp_path, levels, faults):
    fabric = Fabric(tmp_path)
    for dbm in (0, 0, 0, *levels):
        fabric.set(LINK, rx_power_dbm=dbm, rx_power_min_dbm=-8)
        fabric.step()
    assert len(audit_trace(fabric)["findings"]) == faults


def test_an_audit_keeps_the_advice_for_a_host_whose_links_are_in_init(tmp_path):
    fabric = Fabric(tmp_path)
    for link in fabric.ports_of("h1"):
        fabric.set_link(link, active=0)
    assert ["sminfo" in action for action in actions(audit_trace(fabric.step(3)))] == [True] * 3
