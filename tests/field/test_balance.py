"""Rails that a host leaves idle, and links that no route uses."""

from dataclasses import replace

import numpy as np
import pytest

from fabwatch.model.job import Job
from tests.support.field import Field
from tests.support.rig import START

SIZES = [
    pytest.param({"hosts": 8, "rails": 2, "interval": 10, "hours": 0.6}, id="small, 10 s"),
    pytest.param({"hosts": 16, "rails": 8, "interval": 60, "hours": 1}, id="8 rails, 1 min"),
    pytest.param({"hosts": 48, "rails": 4, "interval": 300, "hours": 2}, id="large, 5 min"),
]


def move_rail(field, idle, onto=None, start=10, end=None):
    samples, ends = field.during(start, end), field.ends(idle)
    if onto:
        field.load[samples, field.ends(onto)] += field.load[samples, ends]
    field.load[samples, ends] = 0


def seen(outcome):
    return [(x.kind, x.severity, set(map(str, x.ports))) for x in outcome.incidents]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("known", [True, False], ids=["plan and jobs", "neither"])
def test_a_host_that_doubles_up_names_its_idle_adapter(size, known):
    field = Field(**size)
    move_rail(field, "h3:mlx5_1", "h3:mlx5_0")
    outcome = field.run(plan=known, jobs=known)
    assert outcome.warned == [("idle_rail", field.link("h3:mlx5_1") if known else {"h3:mlx5_1"})]
    assert outcome.minutes_to_page() <= 10 + max(8, 3 * field.interval / 60)
    assert outcome.last.incidents[0].lead.evidence["doubled_adapter"] == "h3:mlx5_0"


def test_an_idle_rail_costs_half_the_job_s_bandwidth_until_the_job_ends():
    field = Field(rails=4, hours=1.5)
    move_rail(field, "h3:mlx5_1", start=0)
    field.end_job("first", 40)
    outcome = field.run(restart_at=20)
    (incident,) = outcome.snapshots[field.at(35)].incidents
    assert incident.impact.jobs == ("first",)
    assert incident.impact.utilization_loss.expected == pytest.approx(1 - 1 / 1.2)
    assert (len(outcome.pages), outcome.last.incidents) == (1, ())


def test_a_wrong_map_on_several_hosts_is_one_incident_through_checkpoints():
    field = Field(hosts=32, rails=4, hours=1)
    for host in ("h2", "h5", "h9"):
        move_rail(field, f"{host}:mlx5_1", f"{host}:mlx5_0")
    for minute in range(13, 60, 10):
        field.load[field.during(minute, minute + 3)] = 0
    (incident,) = field.run().pages
    assert incident.lead.evidence["idle_adapters"] == ["h2:mlx5_1", "h5:mlx5_1", "h9:mlx5_1"]


def test_with_no_jobs_another_job_on_the_same_rails_hides_no_idle_rail():
    field = Field(hours=0.5)
    field.load[:, field.ends(*(f"{host}:mlx5_1" for host in field.hosts[8:]))] = 0
    field.load[:, field.ends(*field.hosts[8:])] *= 0.5
    move_rail(field, "h3:mlx5_1", "h3:mlx5_0")
    assert field.run(jobs=False).warned == [("idle_rail", field.link("h3:mlx5_1"))]


def some_rails_on_all_hosts(field):
    for host in field.hosts[:8]:
        move_rail(field, f"{host}:mlx5_1", f"{host}:mlx5_0")


def a_shared_host(field):
    field.jobs.append(Job("third", ("h3",), 4, START - 60))
    move_rail(field, "h3:mlx5_1")


def a_host_with_fewer_gpus(field):
    field.jobs[0] = replace(field.jobs[0], gpus=60)
    move_rail(field, "h8:mlx5_2")
    move_rail(field, "h8:mlx5_3")


def a_storage_adapter_that_one_host_does_not_need(field):
    field.load[:, field.ends(*(f"{host}:mlx5_3" for host in field.hosts))] *= 0.3
    move_rail(field, "h3:mlx5_3")


def a_host_that_numbers_its_adapters_differently(field):
    for host in field.hosts:
        move_rail(field, f"{host}:mlx5_{0 if host == 'h3' else 3}", start=0)


def a_slow_start(field):
    field.load[field.during(0, 10)] = 0
    move_rail(field, "h3:mlx5_1", end=13)


def one_host_writes_a_long_checkpoint(field):
    field.load[field.during(10, 30)] = 0
    field.load[field.during(10, 30), field.port("h1:mlx5_0")] = 0.6


def an_idle_host(field):
    field.load[:, field.ends("h3")] = 0


def a_rail_that_is_down(field):
    move_rail(field, "h3:mlx5_1", "h3:mlx5_0")
    field.outage(["h3:mlx5_1"], 10)


def a_frozen_counter(field):
    sent = field.totals["tx_bytes"]
    sent[10:, field.port("h3:mlx5_1")] = sent[10, field.port("h3:mlx5_1")]


@pytest.mark.parametrize("jobs", [True, False], ids=["jobs", "no jobs"])
@pytest.mark.parametrize(
    "arrange",
    [
        some_rails_on_all_hosts,
        a_shared_host,
        a_host_with_fewer_gpus,
        a_storage_adapter_that_one_host_does_not_need,
        a_host_that_numbers_its_adapters_differently,
        a_slow_start,
        one_host_writes_a_long_checkpoint,
        an_idle_host,
        a_rail_that_is_down,
        a_frozen_counter,
    ],
)
def test_a_rail_that_is_rightly_idle(arrange, jobs):
    field = Field(rails=4, hours=0.5)
    arrange(field)
    outcome = field.run(jobs=jobs)
    assert "idle_rail" not in {x.kind for each in outcome.incidents for x in each.findings}


@pytest.mark.parametrize(
    ("size", "spines"), [(SIZES[0].values[0], 2), (SIZES[1].values[0], 4), (SIZES[2].values[0], 16)]
)
def test_an_unused_uplink_is_info_and_no_imbalance(size, spines):
    field = Field(**size, spines=spines, per_leaf=4)
    move_rail(field, "l1:52", "l1:51", start=0)
    assert seen(field.run(restart_at=12)) == [("routing", "info", field.link("l1:52"))]


def test_many_uplinks_need_little_load_each():
    field = Field(hosts=32, spines=32, interval=300, hours=0.5)
    field.load *= 0.05
    move_rail(field, "l1:52", start=0)
    assert seen(field.run()) == [("routing", "info", field.link("l1:52"))]


def test_an_uplink_that_loses_its_routes_one_way():
    field = Field(hours=1)
    field.load[field.during(15), field.port("l1:52")] = 0
    (incident,) = field.run().incidents
    assert incident.lead.summary.startswith("l1:52 ↔ s2:2 is up and carries nothing from l1")


@pytest.mark.parametrize("job_ends", [False, True])
def test_a_switch_s_only_uplink_that_stops_while_its_jobs_go_on(job_ends):
    field = Field(hours=1, spines=1)
    field.load[field.during(15), field.ends("l1:51")] = 0
    if job_ends:
        field.end_job("first", 15)
    assert seen(field.run()) == [("routing", "info", field.link("l1:51"))] * (not job_ends)


def test_an_unused_spine_is_one_incident():
    field = Field(hours=0.5)
    field.load[:, field.ends("s2")] = 0
    (incident,) = field.run().incidents
    assert incident.lead.summary.startswith("4 links of s2 are up and carry nothing")


@pytest.mark.parametrize("flows", [1, 4, 16, 32])
def test_hashing_few_flows_leaves_links_idle_by_chance(flows):
    field = Field(hosts=64, spines=16, interval=300)
    for leaf in range(16):
        uplinks = field.ports(*(f"l{leaf}:{51 + x}" for x in range(16)))
        for ends in (uplinks, field.far[uplinks]):
            field.load[:, ends] = 0.1 * field.random.multinomial(flows, np.full(16, 1 / 16))
    assert "routing" not in [each.kind for each in field.run().incidents]


def test_an_idle_uplink_on_a_lightly_loaded_fabric():
    field = Field(hours=0.5)
    field.load *= 0.05
    move_rail(field, "l1:52", start=0)
    assert field.run().incidents == []


def test_a_slow_source_and_analyze_find_both(tmp_path):
    field = Field(interval=300, hours=1)
    move_rail(field, "h3:mlx5_1", "h3:mlx5_0", start=0)
    move_rail(field, "l1:52", start=0)
    assert [each.kind for each in field.run(step=30).incidents] == ["idle_rail", "routing"]
    assert [x["kind"] for x in field.analyze(tmp_path)["incidents"]] == ["idle_rail", "routing"]
