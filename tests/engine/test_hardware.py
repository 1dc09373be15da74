"""What an incident gives a technician: labels, modules, and links that are not cables."""

import numpy as np
import pytest

from fabwatch.model.topology import Details, Module
from tests.support.rig import HALF, Rig, job

LINK = "h1:mlx5_0"


def with_ports(rig, names, **gauges):
    for name in names:
        rig.peer[name], rig.gauges[name], rig.counters[name] = name, {"up": 1, **gauges}, {}
    return rig


def test_an_incident_gives_the_module_and_the_last_down_reason():
    rig = Rig()
    rig.details[LINK] = Details(Module("ACME", "X-400", "S1"), "Signal not detected")
    rig.step().bounce(LINK, 2)
    answer = rig.step(3).incident.to_json()
    assert answer["ports"][0]["module"] == {"vendor": "ACME", "part": "X-400", "serial": "S1"}
    assert answer["cause"].endswith("h1:mlx5_0 gave: Signal not detected.")


@pytest.mark.parametrize(("serial", "expected"), [("S1", [("ber_drift", "warning")]), ("S2", [])])
def test_a_new_serial_at_either_end_starts_a_new_baseline(serial, expected):
    rig = Rig(interval=300)
    rig.details["l0:1"] = Details(Module(serial="S1"))
    rig.set(LINK, raw_ber=1e-11)
    rig.minutes(90).set(LINK, raw_ber=1e-9)
    rig.details["l0:1"] = Details(Module(serial=serial))
    assert rig.minutes(90).open == expected


def test_a_new_module_starts_with_no_flaps_but_must_still_train_in_full():
    rig = Rig()
    rig.details[LINK] = Details(Module(serial="S1"))
    rig.step().bounce(LINK, 3)
    assert rig.step(3).incident.kind == "flap"
    rig.details[LINK] = Details(Module(serial="S2"))
    rig.set_link(LINK, **HALF)
    assert [each.kind for each in rig.minutes(20).incident.findings] == ["degraded"]


def test_a_source_that_reads_no_serial_does_not_hide_a_change_of_module():
    rig, swapped = Rig(), []
    for module in (Module(serial="S1"), Module(part="X"), Module(serial="S2")):
        rig.details[LINK] = Details(module)
        swapped.append(any(x.type == "module_replaced" for x in rig.step().snapshot.log_entries))
    assert swapped == [False, False, True]


def test_a_link_inside_a_director_names_its_boards_and_no_cable():
    rig = Rig()
    nodes = (x._replace(chassis="core1") if x.name in ("l0", "s1") else x for x in rig.plan.nodes)
    rig.plan = type(rig.plan)(tuple(nodes), rig.plan.links)
    rig.step().set_link("l0:51", **HALF)
    lead = rig.step(3).incident.lead
    assert "board l0, then board s1" in lead.action
    assert "cable" not in lead.cause + lead.action


def test_an_nvlink_slows_a_one_host_job_and_losing_many_is_not_losing_the_host():
    links = [f"h1:gpu0/link{number}" for number in range(18)]
    rig = with_ports(Rig(jobs=(job(nodes=("h1",), gpus=8),)), links, speed_gbps=200).step(2)
    rig.set(links[0], speed_gbps=100)
    incident = rig.step(3).incident
    assert incident.impact.utilization_loss.expected == pytest.approx(1 - 1 / (1 + 0.3 / 35))
    assert "cable" not in incident.lead.cause + incident.lead.action
    for name in links:
        rig.set(name, up=0)
    assert "node_down" not in {kind for kind, _ in rig.minutes(10).open}


def test_a_narrow_pcie_link_costs_what_a_slow_adapter_does():
    rig = with_ports(Rig(jobs=(job(),)), ["h1:mlx5_0/pcie"], lanes=16).step(2)
    rig.set("h1:mlx5_0/pcie", lanes=8)
    incident = rig.step(3).incident
    assert incident.impact.utilization_loss.expected == pytest.approx(3 / 13)
    assert "PCIe link of mlx5_0 of h1" in incident.lead.cause


@pytest.mark.parametrize("delay", range(3))
def test_the_watch_list_forgets_the_old_module_whenever_it_is_swapped(delay):
    rig = Rig(outlier={"average_over": "1h", "every": "1m"})
    rig.details[LINK] = Details(Module(serial="S1"))
    rig.set(LINK, temperature_celsius=70)
    rig.step(70 + delay).details[LINK] = Details(Module(serial="S2"))
    rig.set(LINK, temperature_celsius=40)
    assert np.nanmax(rig.step(12).snapshot.profiles["temperature_celsius"]) == 40
