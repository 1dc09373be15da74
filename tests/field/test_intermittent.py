"""Faults that come and go, faults that creep up, and what only looks like them."""

import numpy as np
import pytest

from fabwatch.model.catalogue import FEC_BINS
from tests.support.analysing import analyze, raised
from tests.support.field import Field

pytestmark = pytest.mark.slow

PORT, FAR = "h3:mlx5_0", "l0:3"
LINK = {PORT, FAR}


def small(interval, hours, **more):
    return Field(**{"hosts": 4, "rails": 1, "spines": 2} | more, interval=interval, hours=hours)


def at_times(field, start, lasts, every):
    """The samples that fall within `lasts` minutes of each `every`, from `start` on."""
    seconds = field.times - field.times[0] - start * 60
    return (seconds >= 0) & (seconds % (every * 60) < lasts * 60)


def bursts(field, minutes, counter="symbol_errors", name=PORT):
    for minute in minutes:
        field.count(counter)[field.at(minute), field.port(name)] += field.random.integers(
            1000, 3000
        )


def pages_once(outcome, kind):
    """One page, for the link, whose incident is still open."""
    assert outcome.warned == [(kind, LINK)]
    assert [x.cleared_at for x in outcome.last.incidents if x.kind == kind] == [None]
    return outcome.last.incidents[0].summary


@pytest.mark.parametrize(
    ("counter", "interval", "apart", "gbps"),
    [
        ("symbol_errors", 60, 40, 400),
        ("symbol_errors", 10, 12, 800),
        ("rx_errors", 300, 360, 200),
        ("uncorrected_codewords", 300, 40, 400),
    ],
)
def test_bursts_far_apart_are_one_warning_from_the_third(counter, interval, apart, gbps):
    field = small(interval, 4.9 * apart / 60, gbps=gbps)
    bursts(field, apart * np.arange(1, 5), counter)
    outcome = field.run(restart_at=2.5 * apart)
    assert "had bursts" in pages_once(outcome, "link_errors") or apart < 30
    assert outcome.minutes_to_page() == pytest.approx(3 * apart, abs=interval / 60)


def test_bursts_add_up_under_a_daemon_that_steps_faster_than_its_source():
    field = small(300, 2.5)
    bursts(field, [20, 60, 100])
    field.lag[field.port(PORT)] = 100
    summary = pages_once(field.run(step=20), "link_errors")
    assert "had bursts of symbol errors 3 times in 85 min" in summary


def test_the_warning_clears_once_the_bursts_have_stopped():
    field = small(300, 7)
    bursts(field, [20, 60, 100])
    outcome = field.run()
    assert (len(outcome.pages), outcome.last.incidents) == (1, ())


def test_bursts_that_each_warn_stay_open_from_the_second():
    field = small(60, 4)
    field.rate("symbol_errors")[at_times(field, 10, 6, 50), field.port(PORT)] = 10
    assert len(field.run().pages) == 2


@pytest.mark.parametrize("interval", [1, 10, 60])
def test_one_burst_pages_no_one_though_two_samples_see_it(interval):
    field = small(interval, 0.1)
    field.count("symbol_errors")[field.at(1) : field.at(1) + 2, field.port(PORT)] = 1500
    assert field.run().pages == []


@pytest.mark.parametrize("late", [-1, 0, 1], ids=["before", "with", "after"])
def test_the_errors_of_a_host_that_keeps_rebooting_are_no_bursts(late):
    field = small(120, 6, rails=2)
    field.jobs = []
    for minute in range(30, 330, 70):
        field.power_off(["h3"], minute, minute + 4)
        bursts(field, [minute + {-1: -2, 0: 0, 1: 6}[late]], name=FAR)
    assert "link_errors" not in [each.kind for each in field.run().incidents]


def test_weeks_of_strays_and_a_rare_burst_page_no_one():
    field = small(900, 14 * 24)
    strays = field.random.random(field.shape) < 0.05
    field.count("symbol_errors")[:] = strays * field.random.integers(1, 6, field.shape)
    bursts(field, [1000, 1300, 9000, 17000])
    assert field.run().pages == []


def give_as(field, source):
    """Give the corrected bits in another form."""
    rate = field.rates.pop("corrected_bits")
    if source == "gauge":
        field.gauges["raw_ber"] = rate / (field.gbps * 1e9)
    else:
        field.rates[
            {"counter": "corrected_bits", "lane": "corrected_bits_lane2"}.get(source, FEC_BINS[1])
        ] = rate


@pytest.mark.parametrize(
    ("source", "interval", "decades", "lasts", "every", "start", "found_in"),
    [
        ("counter", 60, 2.5, 2, 8, 70, 35),
        ("gauge", 60, 2.5, 2, 8, 0, 65),
        ("counter", 30, 2.0, 1, 4, 0, 45),
        ("histogram", 60, 2.5, 1, 20, 30, 125),
        ("lane", 60, 1.3, 6, 30, 30, 100),
        ("gauge", 10, 2.5, 1 / 6, 1, 20, 12),
        ("gauge", 300, 2.5, 2, 8, 70, 150),
    ],
)
def test_a_ber_that_is_up_for_part_of_the_time(
    source, interval, decades, lasts, every, start, found_in
):
    field = small(interval, (start + 1.5 * found_in) / 60).with_fec()
    rate = field.rates["corrected_bits"][:, field.port(PORT)]
    usual = np.median(rate) / 400e9
    rate[at_times(field, start, lasts, every)] *= 10**decades
    give_as(field, source)
    outcome = field.run(restart_at=start + found_in / 2)
    assert "; it rose " in pages_once(outcome, "ber_drift")
    assert outcome.minutes_to_page() <= start + found_in
    baseline = outcome.last.incidents[0].lead.evidence["baseline_ber"]
    assert usual / 2 < baseline / (4 if source == "lane" else 1) < usual * 2


@pytest.mark.parametrize(("interval", "hours"), [(60, 12), (300, 48)])
def test_a_few_spikes_a_day_on_every_port_page_no_one(interval, hours):
    field = small(interval, hours).with_fec()
    spikes = field.random.random(field.shape) < 4 * interval / 86400
    field.rates["corrected_bits"][spikes] *= 10 ** field.random.uniform(1, 3, spikes.sum())
    assert field.run().pages == []


def test_dropouts_while_the_baseline_is_learnt_do_not_lower_it():
    field = small(60, 2).with_fec()
    field.rates["corrected_bits"][at_times(field, 0, 1, 3), field.port(PORT)] = 0
    assert field.run().incidents == []


def test_a_histogram_whose_tail_comes_and_goes():
    field, port = small(60, 1), 4
    for wrong, name in enumerate(FEC_BINS[1:], 1):
        field.rate(name)[:] = 1e4 * 0.01 ** (wrong - 1)
        field.rate(name)[at_times(field, 5, 2, 8), port] = 1e4 * 0.8**wrong
    assert "15 wrong symbols" in pages_once(field.run(), "ber_drift")


def climb(field, tenfold, start=30):
    """Errors climb from one in three hours. Return how many have passed by each sample."""
    minutes = (field.times - field.times[0]) / 60 - start
    mean = 10 ** (np.maximum(minutes, 0) / tenfold) / 180 * field.interval / 60
    field.count("symbol_errors")[:, field.port(PORT)] = errors = field.random.poisson(mean)
    return errors.cumsum()


@pytest.mark.parametrize(
    ("interval", "tenfold", "gbps"), [(60, 90, 400), (300, 90, 800), (30, 45, 100), (300, 240, 400)]
)
def test_errors_that_climb_are_found_before_150_have_passed(interval, tenfold, gbps):
    field = small(interval, 0.5 + 3.3 * tenfold / 60, gbps=gbps)
    passed = climb(field, tenfold)
    outcome = field.run(restart_at=30 + 2 * tenfold)
    pages_once(outcome, "link_errors")
    assert passed[field.at(outcome.minutes_to_page())] < 150


def test_a_step_to_a_steady_rate_under_the_limit_is_no_climb():
    field = small(120, 7)
    field.rate("symbol_errors")[:] = 1 / 7200
    field.rate("symbol_errors")[field.during(200), field.ports("l0")] = 4e-14 * 400e9
    assert field.run().pages == []


@pytest.mark.parametrize(("interval", "lasts", "every"), [(60, 1, 30), (10, 0.5, 5), (300, 5, 120)])
@pytest.mark.parametrize(
    ("gauge", "change", "kind", "says"),
    [
        ("rx_power_dbm", -5, "optics", "receives unsteady light: off by up to 5."),
        ("temperature_celsius", 35, "optics", "overheated 6 times"),
        ("lanes", -2, "degraded", "slowed 6 times"),
    ],
)
def test_brief_faults_of_light_heat_and_width_add_up(
    interval, lasts, every, gauge, change, kind, says
):
    field = small(interval, 6.9 * every / 60).with_optics()
    lasts = interval / 60 if gauge == "lanes" else lasts
    field.gauges[gauge][at_times(field, every, lasts, every), field.port(PORT)] += change
    assert says in pages_once(field.run(restart_at=2.5 * every), kind)


def test_two_odd_readings_of_each_kind_page_no_one():
    field = small(60, 2).with_optics()
    for gauge, change in {"rx_power_dbm": -5, "temperature_celsius": 35, "lanes": -2}.items():
        field.gauges[gauge][[30, 90], field.port(PORT)] += change
    assert field.run().pages == []


@pytest.mark.parametrize("measured", [True, False], ids=["heat is measured", "it is not"])
def test_a_room_that_keeps_warming_by_30_degrees_is_no_fault_of_the_signal(measured):
    field = small(300, 12).with_optics().with_fec()
    warming = 30 * at_times(field, 90, 20, 60)[:, None]
    field.gauges["temperature_celsius"] += warming - 20
    field.gauges["rx_power_dbm"] -= 0.03 * warming
    field.rates["corrected_bits"] *= 10 ** (0.05 * warming)
    if not measured:
        del field.gauges["temperature_celsius"]
    assert field.run().pages == []


def slow_down(field, names, lanes, gbps):
    ends = field.ends(*names)
    field.gauges["lanes"][:, ends], field.gauges["speed_gbps"][:, ends] = lanes, gbps
    field.load[:, ends] *= gbps / field.gbps


def on_one_lane(names, lacks=None, **size):
    field = Field(**{"hours": 0.1} | size)
    field.planned_gbps = None
    slow_down(field, names, 1, field.gbps / 4)
    field.gauges.pop(lacks, None)
    return field


@pytest.mark.parametrize("lacks", [None, "lanes", "speed_gbps"])
@pytest.mark.parametrize(
    ("name", "size"),
    [(PORT, {}), ("l1:52", {"hosts": 32, "gbps": 200, "interval": 300, "hours": 0.3})],
)
def test_one_lane_from_the_start_with_no_planned_speed(tmp_path, name, size, lacks):
    field = on_one_lane([name], lacks, **size)
    assert field.run().warned == [("degraded", field.link(name))]
    assert raised(field.analyze(tmp_path)) == {("degraded", *sorted(field.link(name)))}
    for jobs in (True, False):
        found = raised(field.analyze(tmp_path, plan=False, jobs=jobs))
        assert found
        assert found <= {("degraded", end) for end in field.link(name)}


@pytest.mark.parametrize("lacks", [None, "lanes", "speed_gbps"])
@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.parametrize(
    "names",
    [[f"h{host}:mlx5_1" for host in range(1, 17)], [f"h{host}:mlx5_0" for host in range(1, 5)]],
    ids=["a storage rail", "a split port"],
)
def test_links_that_are_meant_to_be_narrow_page_no_one(names, plan, lacks):
    assert on_one_lane(names, lacks).run(plan=plan).pages == []


@pytest.mark.parametrize("name", [PORT, "l1:52"])
@pytest.mark.parametrize(("lanes", "gbps"), [(1, 100), (2, 200), (4, 200)])
@pytest.mark.parametrize("storage", [(1, 100), (2, 200)])
def test_a_lone_slow_link_is_found_beside_a_slower_class(name, lanes, gbps, storage):
    field = Field(rails=3, hours=0.1)
    field.planned_gbps = None
    slow_down(field, [f"{host}:mlx5_2" for host in field.hosts], *storage)
    slow_down(field, [name], lanes, gbps)
    assert field.run().warned == [("degraded", field.link(name))]


@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.parametrize(
    ("names", "lanes"),
    [(["h3"], 4), (["h3"], 2), (["s1"], 4), (["h1:mlx5_0", "h2:mlx5_0"], 2)],
    ids=["an older host", "a host on split ports", "an older spine", "both legs of a split port"],
)
def test_half_the_speed_by_design_pages_no_one(names, lanes, plan):
    field = Field(hosts=32, spines=16, hours=0.1)
    field.planned_gbps = None
    slow_down(field, names, lanes, 200)
    assert field.run(plan=plan).pages == []


def test_analyze_finds_each_of_them(tmp_path):
    field = small(60, 5.5).with_fec().with_optics()
    climb(field, 90)
    bursts(field, range(20, 330, 40), name="h1:mlx5_0")
    field.rates["corrected_bits"][at_times(field, 100, 2, 8), field.port("h2:mlx5_0")] *= 300
    field.gauges["rx_power_dbm"][at_times(field, 100, 2, 25), field.port("h4:mlx5_0")] -= 4
    field.gauges["speed_gbps"][at_times(field, 100, 1, 60), field.ends("l0:51")[0]] = 200
    assert raised(field.analyze(tmp_path)) == {
        ("link_errors", PORT, FAR),
        ("link_errors", "h1:mlx5_0", "l0:1"),
        ("ber_drift", "h2:mlx5_0", "l0:2"),
        ("optics", "h4:mlx5_0", "l0:4"),
        ("degraded", "l0:51", "s1:1"),
    }


@pytest.mark.parametrize(("slow", "pages"), [(1, 1), (18, 0)], ids=["one link", "another GPU"])
def test_an_nvlink_that_was_always_slower_than_its_hosts_others(tmp_path, slow, pages):
    rows = [
        f"{60 * minute},h1,gpu{link // 18}/link{link % 18},nvlink,1,{200 if link < slow else 400}"
        for minute in range(3)
        for link in range(36)
    ]
    (trace := tmp_path / "trace.csv").write_text(
        "\n".join(["time,node,port,port_type,up,speed_gbps", *rows])
    )
    assert list(raised(analyze(trace))) == [("degraded", "h1:gpu0/link0")] * pages
