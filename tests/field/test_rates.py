"""Faults that show only in the rate of a counter, and the healthy noise that looks like them."""

import numpy as np
import pytest

from tests.support.field import Field
from tests.support.rig import Rig

pytestmark = pytest.mark.slow

SIZES = [
    pytest.param({"hosts": 2, "rails": 1, "spines": 1, "interval": 10, "hours": 0.4}, id="tiny"),
    pytest.param({"hosts": 16, "interval": 60, "hours": 0.6}, id="minutes"),
    pytest.param({"hosts": 64, "interval": 300, "hours": 1.5}, id="five minutes"),
]
HOST, LEAF = "h2:mlx5_0", "l0:2"


def adapters(field):
    return field.ports(*field.hosts)


def towards_hosts(field):
    return field.far[adapters(field)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("counter", "port", "rate", "start", "kind"),
    [
        ("link_replays", HOST, 30, 0, "replays"),
        ("tx_discards", LEAF, 2, 0, "discards"),
        ("rx_discards", HOST, 3000, 10, "discards"),
        ("transport_timeouts", HOST, 0.3, 10, "retransmits"),
        ("transport_retries", HOST, 200, 0, "retransmits"),
        ("relay_errors", LEAF, 20, 10, "routing"),
        ("integrity_errors", LEAF, 0.03, 10, "link_errors"),
    ],
)
def test_one_port_that_counts_is_named(size, counter, port, rate, start, kind):
    field = Field(**size)
    field.rate(counter)[:] = rate / 1000
    field.rate(counter)[field.during(start), field.port(port)] = rate
    if counter == "integrity_errors":
        field.rate(counter)[field.rate(counter) < rate] = 0
    outcome = field.run(restart_at=13)
    assert outcome.warned == [(kind, field.link(port))]
    assert outcome.minutes_to_page() <= start + max(11, field.interval / 12)
    assert outcome.pages[0].lead.evidence["port"] == port


@pytest.mark.parametrize(
    ("before", "after", "warns"), [(0, 5, True), (5, 5, False), (5, 200, True), (900, 900, True)]
)
def test_a_port_with_no_peers_is_judged_by_its_past_and_the_limit(before, after, warns):
    field = Field(hosts=2, hours=0.6)
    field.rate("link_replays")[:] = before
    field.rate("link_replays")[field.during(20)] = after
    field.totals["link_replays"][:, np.array(field.names) != HOST] = np.nan
    assert bool(field.run().warned) == warns


@pytest.mark.parametrize(("interval", "step", "hours"), [(2, 2, 0.15), (300, 30, 0.5)])
def test_the_pace_of_samples_and_steps_changes_no_verdict(interval, step, hours):
    field = Field(hosts=4, interval=interval, hours=hours)
    field.rate("tx_discards")[:, field.port(LEAF)] = 2
    field.count("tx_discards")[1:4, field.port("l1:1")] = 1000 * (interval < 60)  # One burst.
    assert field.run(step=step).warned == [("discards", field.link(LEAF))]


@pytest.mark.parametrize("counter", ["vl15_dropped", "rx_constraint_errors"])
def test_drops_that_lose_no_data_page_no_one(counter):
    field = Field(hours=0.3)
    field.rate(counter)[:, field.port(LEAF)] = 2
    assert [each.severity for each in field.run().incidents] == ["info"]


@pytest.mark.parametrize(("interval", "every"), [(20, 4), (60, 4), (300, 4), (300, 90)])
def test_a_link_that_keeps_retraining_is_named_and_priced(interval, every):
    field = Field(interval=interval, hours=every / 10)
    for minute in range(every, 6 * every, every):
        field.count("link_recoveries")[field.at(minute), field.ends(HOST)] += 1
    outcome = field.run()
    assert outcome.warned == [("retraining", field.link(HOST))]
    assert outcome.last.incidents[0].impact.gpu_hours_lost.expected > 0


def test_discards_name_the_receiver_and_resolve():
    field = Field(interval=120, hours=2)
    field.rate("tx_discards")[field.during(10, 30), field.port(LEAF)] = 3000
    outcome = field.run(step=40)
    (page,) = outcome.pages
    assert page.summary.startswith(f"{LEAF} drops packets on their way to {HOST}: 3,0")
    assert HOST in page.lead.action
    assert not outcome.last.incidents


@pytest.mark.parametrize("counter", ["tx_discards", "transport_timeouts", "link_replays"])
def test_bursts_add_up_over_hours_to_one_page(counter):
    field = Field(interval=300, hours=9)
    field.count(counter)[:] = field.random.poisson(0.002, field.shape) * 3
    for minute in range(20, 500, 70):
        field.count(counter)[field.at(minute), field.port(HOST)] = 2000
    assert [ports for _, ports in field.run().warned] == [field.link(HOST)]


@pytest.mark.parametrize(("hosts", "plan"), [(4, True), (8, False), (64, True)])
@pytest.mark.parametrize("bursty", [False, True])
def test_lossy_ethernet_is_quiet_until_one_port_drops_far_more(hosts, plan, bursty):
    field = Field(hosts=hosts, interval=120, hours=3)
    ports, random = towards_hosts(field), field.random
    drops = 5 * random.lognormal(0, 1, len(ports)) * random.lognormal(0, 0.7, (field.shape[0], 1))
    if bursty:
        drops *= 10 * (random.random(drops.shape) < 0.1)
    field.rate("tx_discards")[:, ports] = drops
    field.rate("tx_discards")[field.during(160), field.port(LEAF)] = 20_000
    outcome = field.run(plan=plan)
    assert [LEAF in ports for _, ports in outcome.warned] == [True]
    assert outcome.minutes_to_page() > 160


@pytest.mark.parametrize("interval", [30, 300])
def test_what_comes_with_reboots_and_sweeps_is_quiet(interval):
    field = Field(interval=interval, hours=3)
    for number, minute in enumerate(range(10, 170, 25)):
        host = f"h{9 + number}"
        field.power_off([host], minute, minute + 4)
        during = field.during(minute, minute + 6)
        field.rate("tx_discards")[during, field.far[field.ports(host)]] = 500
        field.count("link_recoveries")[field.at(minute + 4), field.ends(host)] = 2
        field.rate("transport_timeouts")[during, field.port("h16:mlx5_0")] = 2
        field.rate("relay_errors")[during, field.port("l2:8")] = 50
        field.rate("vl15_dropped")[during, field.port("l0:51")] = 50
    kinds = {each.kind for x in field.run().incidents for each in x.findings}
    assert not kinds & {"discards", "retraining", "retransmits", "routing"}


@pytest.mark.parametrize("jobs", [True, False])
def test_retries_on_all_hosts_of_a_small_job_are_quiet(jobs):
    field = Field(hosts=64, hours=0.6)
    field.jobs[0] = type(field.jobs[0])("small", tuple(field.hosts[:4]), 32)
    ports = field.ports(*field.hosts[:4])
    rates = 50 * field.random.lognormal(0, 0.5, len(ports))
    field.rate("transport_retries")[field.during(10), ports] = rates
    assert field.run(jobs=jobs).incidents == []


def test_a_job_that_times_out_everywhere_is_one_incident():
    field = Field(hours=0.5)
    field.rate("transport_timeouts")[field.during(10), field.ports(*field.hosts[:8])] = 5
    (page,) = field.run().pages
    assert page.lead.subject == ("job", "first")


def test_a_job_keeps_its_timeouts_after_it_ends():
    field = Field(interval=120, hours=1.3)
    field.rate("transport_timeouts")[field.during(10, 30), field.ports(*field.hosts[:8])] = 5
    field.end_job("first", 30)
    outcome = field.run(restart_at=40)
    assert {y.subject for x in outcome.incidents for y in x.findings} == {("job", "first")}


def test_a_lone_adapter_is_named_though_another_job_began_to_time_out_with_it():
    field = Field(hours=0.4)
    ports = field.ports(*field.hosts[8:], HOST)
    field.rate("transport_timeouts")[field.during(10), ports] = 5
    pages = field.run().pages
    assert {x.lead.subject.name for x in pages if not x.ports} == {"second"}
    assert [set(map(str, x.ports)) for x in pages if x.ports] == [field.link(HOST)]


def test_an_adapter_that_timed_out_first_keeps_the_blame():
    field = Field(hours=0.5)
    field.rate("transport_timeouts")[field.during(14), field.ports(*field.hosts[:8])] = 0.5
    field.rate("transport_timeouts")[field.during(10), field.port(HOST)] = 2
    assert field.run().warned == [("retransmits", field.link(HOST))]


def test_rare_overflows_that_fall_in_a_row_are_quiet():
    field = Field(hosts=64, interval=300, hours=6)
    ports = towards_hosts(field)
    field.count("tx_discards")[:, ports] = 60 * (field.random.random((73, len(ports))) < 0.005)
    field.count("tx_discards")[60:63, field.port(LEAF)] = 60
    assert field.run().warned == []


def test_links_that_all_retrain_now_and_then_are_quiet():
    field = Field(hosts=32, interval=300, hours=12)
    retrained = field.random.poisson(2 / 288, field.shape)
    field.count("link_recoveries")[:] = retrained[:, np.arange(len(field.names)) & ~1]
    assert field.run().warned == []


def test_a_loss_that_one_rail_shares_blames_no_adapter():
    field = Field(hosts=16, rails=8, interval=120, hours=1)
    rail = field.ports(*(f"{host}:mlx5_3" for host in field.hosts[:8]))
    field.rate("transport_timeouts")[field.during(10), rail] = 0.01
    assert field.run().warned == []


@pytest.mark.parametrize("plan", [True, False])
def test_analyze_finds_discards_that_fill_a_narrow_counter(tmp_path, plan):
    field = Field(hours=0.5)
    field.rate("tx_discards")[field.during(10), field.port(LEAF)] = 3000
    field.totals["tx_discards"] = np.minimum(
        field.totals["tx_discards"] * (field.rate("tx_discards") > 0), 65535
    )
    assert "discards" in [each["kind"] for each in field.analyze(tmp_path, plan)["incidents"]]


@pytest.mark.parametrize(("hosts", "minutes"), [(2, 12), (3, 60)])
def test_the_peers_of_a_port_that_was_shut_down_are_not_blamed(hosts, minutes):
    field = Field(hours=1.3)
    field.jobs[0] = type(field.jobs[0])("small", tuple(field.hosts[:hosts]), 8 * hosts)
    ends, during = field.ends("h1:mlx5_1"), field.during(10)
    field.gauge("enabled", 1)[during, ends] = field.gauges["up"][during, ends] = 0
    field.load[during, ends] = 0
    peers = field.ports(*(f"{host}:mlx5_1" for host in field.hosts[1:hosts]))
    field.rate("transport_timeouts")[field.during(10, 10 + minutes), peers] = 0.35
    assert field.run().pages == []


@pytest.mark.parametrize(("each", "pages"), [(1, 0), (10, 1)])
def test_a_handful_of_timeouts_in_a_day_pages_no_one(each, pages):
    field = Field(interval=300, hours=12)
    field.count("transport_timeouts")[6::12, field.port("h1:mlx5_1")] = each
    assert len(field.run().pages) == pages


def test_a_rate_is_judged_when_the_time_is_a_numpy_float():
    rig = Rig(interval=np.float64(60))
    rig.rate("l0:1", link_recoveries=0)
    rig.step(5).rate("l0:1", link_recoveries=0.1)
    assert rig.step(30).incident.kind == "retraining"
