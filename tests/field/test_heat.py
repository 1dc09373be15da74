"""A failure of cooling is one incident, and hides no fault that needs a repair of its own."""

import numpy as np
import pytest

from tests.support.field import Field

pytestmark = pytest.mark.slow


def warm(field, celsius, start=10, over=10):
    minutes = (field.times - field.times[0]) / 60
    ramp = np.interp(minutes, [start, start + over], [0, 1])
    field.gauges["temperature_celsius"] += ramp[:, None] * celsius


def leads(outcome):
    return sorted((x.lead.subject.type, x.lead.kind) for x in outcome.last.incidents)


@pytest.mark.parametrize("interval", [60, 300])
@pytest.mark.parametrize("kind", ["link_down", "degraded"])
def test_a_link_that_breaks_alone_in_a_hot_room_pages(kind, interval):
    field = Field(interval=interval, hours=1.5).with_optics()
    warm(field, 32)
    if kind == "link_down":
        field.outage(["l0:3"], 60)
    else:
        field.gauges["speed_gbps"][field.during(60), field.ends("l0:3")] = 100
    outcome = field.run(restart_at=75)
    assert leads(outcome) == [("link", kind), ("room", "optics")]
    assert len(outcome.pages) == 2


def test_many_links_that_the_heat_slows_stay_with_the_room_which_names_one():
    field = Field(interval=120, hours=1.5).with_optics()
    warm(field, 32)
    field.gauges["speed_gbps"][field.during(60), field.ends("l0:3", "l1:5", "l2:7", "l3:1")] = 100
    (incident,) = field.run().last.incidents
    assert incident.lead.subject.type == "room"
    assert incident.summary.endswith("runs at 100 of 400 Gb/s")


@pytest.mark.parametrize("hosts", [16, 64])
def test_modules_that_warm_by_different_amounts_page_once(hosts):
    field = Field(hosts=hosts, interval=120, hours=1).with_optics()
    warm(field, field.random.uniform(20, 38, len(field.names)), over=20)
    assert len(field.run().pages) == 1


def test_analyze_shows_the_switch_that_a_first_hot_module_turns_out_to_share(tmp_path):
    field = Field(interval=120, hours=1.6).with_optics()
    warm(field, 35 * np.isin(range(len(field.names)), field.ports("l0")), over=70)
    (incident,) = field.analyze(tmp_path)["incidents"]
    assert incident["summary"].startswith("12 links of l0")


@pytest.mark.parametrize(("decades", "pages"), [(1.3, 0), (2.3, 1)])
def test_a_ber_that_rises_alike_everywhere_pages_once_if_it_is_large(decades, pages):
    field = Field(interval=120, hours=2.5).with_fec()
    minutes = (field.times - field.times[0]) / 60
    field.rates["corrected_bits"] *= 10 ** np.interp(minutes, [80, 110], [0, decades])[:, None]
    outcome = field.run()
    assert len(outcome.pages) == pages
    assert leads(outcome) == [("room", "ber_drift")] * pages


def test_the_rack_of_the_hosts_is_blamed_and_not_that_of_all_the_switches():
    field = Field(hosts=32, interval=120, hours=2).with_fec()
    field.racks = {host: f"r{at // 4}" for at, host in enumerate(field.hosts)}
    field.racks |= {f"l{leaf}": "net" for leaf in range(8)}
    field.rates["corrected_bits"][field.during(80), field.ports(*field.hosts[4:8])] *= 200
    assert [x.lead.subject.name for x in field.run().last.incidents] == ["r1"]
