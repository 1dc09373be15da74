"""Sources that lie for a sample, or refresh seldom, beside the real events that look like them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fabwatch.engine.engine import Engine
from fabwatch.model.snapshot import Inputs
from tests.support.analysing import analyze
from tests.support.field import Field, Outcome
from tests.support.rig import rules

LINK = "l0:2"
RATES = pytest.mark.parametrize(("hosts", "interval"), [(4, 1), (8, 60), (16, 300)])


def short(hosts=8, interval=60, samples=30, **more):
    return Field(hosts=hosts, interval=interval, hours=samples * interval / 3600, **more)


def zeros(field, sample, ports, samples):
    for totals in field.totals.values():
        totals[sample : sample + samples, ports] = 0


def old_reading(field, sample, ports, samples):
    for values in (*field.totals.values(), *field.gauges.values()):
        values[sample : sample + samples, ports] = values[sample - 3, ports]


def all_ones(field, sample, ports, samples):
    for totals in field.totals.values():
        totals[sample : sample + samples, ports] = 2**32 - 1


def spike(field, sample, ports, _):
    for totals in field.totals.values():
        totals[sample, ports] += field.random.choice([200, 10**4, 2**32])


def torn(field, sample, ports, _):
    for totals in field.totals.values():
        totals[sample, ports] = np.abs(totals[sample, ports] + field.random.choice([-1, 1]) * 2**32)


def false_optics(field, sample, ports, _):
    during = slice(sample, sample + field.at(20))
    field.gauge("temperature_celsius")[during, ports] = 255
    field.gauge("rx_power_dbm")[during, ports] = -40


LIES = zeros, old_reading, all_ones, spike, torn, false_optics


def run(field, batches, step):
    """Step the engine with a list of batches each time."""
    engine, outcome = Engine(rules(), step), Outcome([], [])
    inputs = Inputs(field.plan, tuple(field.jobs))
    for tick, each in enumerate(batches):
        snapshot, events = engine.step(field.times[0] + tick * step, each, inputs)
        outcome.snapshots.append(snapshot)
        outcome.events += events
    return outcome


@RATES
@pytest.mark.parametrize("lie", LIES)
def test_a_lie_of_a_whole_switch_is_no_incident(lie, hosts, interval):
    field = short(hosts, interval, 20).with_optics().with_fec()
    field.rate("link_recoveries"), field.rate("tx_stall_seconds")
    lie(field, 8, field.ports("l0"), 2)
    assert field.run(plan=interval != 60).incidents == []


@pytest.mark.parametrize("lie", LIES)
def test_analyze_pages_no_one_for_a_lie(lie, tmp_path):
    field = short().with_optics()
    lie(field, 8, field.ports("l0"), 2)
    assert field.analyze(tmp_path)["incidents"] == []


@pytest.mark.parametrize("traffic", [True, False])
@pytest.mark.parametrize("seen_down", [True, False])
def test_an_old_reading_does_not_count_a_bounce_twice(traffic, seen_down):
    field = short()
    field.outage([LINK], 10, 11 if seen_down else 10)
    for name in () if traffic else ("tx_bytes", "rx_bytes", "tx_packets", "rx_packets"):
        del field.totals[name]
    old_reading(field, 12 + seen_down, slice(None), 1)
    assert [x.lead.evidence["downs"] for x in field.run().incidents] == [1]


@RATES
@pytest.mark.parametrize("ends", [1, 2])
def test_a_real_burst_of_downs_pages_by_the_next_sample(hosts, interval, ends):
    field = short(hosts, interval, 14)
    field.count("link_downs")[10, field.ends(LINK)[:ends]] = 3
    outcome = field.run()
    assert outcome.warned == [("flap", field.link(LINK))]
    assert outcome.minutes_to_page() * 60 == pytest.approx((12 - ends) * interval)


@pytest.mark.parametrize(("interval", "downs"), [(60, 6), (300, 30)])
@pytest.mark.parametrize("other_end", ["agrees", "is unread", "was read before", "denies"])
def test_a_burst_in_a_last_sample_counts_unless_it_is_denied(other_end, interval, downs, tmp_path):
    field = short(interval=interval, samples=10)
    own, far = field.port(LINK), field.far[field.port(LINK)]
    field.count("link_downs")[-1, [own, far]] = downs, downs * (other_end == "agrees")
    field.silent[:, far] = other_end == "is unread"
    field.lag[far] = 0.8 * interval * (other_end == "was read before")
    report = field.analyze(tmp_path)
    if other_end == "denies":
        assert (report["verdict"], report["incidents"]) == ("insufficient_evidence", [])
        assert report["bad_readings"] == {"trace": {"unconfirmed": 1}}
    else:
        assert [f"went down {downs} times" in x["summary"] for x in report["incidents"]] == [True]


@pytest.mark.parametrize("sign", ["link_downs", "link_recoveries", "symbol_errors", "a stray"])
def test_many_downs_at_one_end_wait_one_sample_if_the_link_shows_another_sign(sign):
    field = short(samples=16)
    own, far = field.port(LINK), field.far[field.port(LINK)]
    field.count("link_downs")[10, own] = 9
    name = "symbol_errors" if sign == "a stray" else sign
    field.count(name)[10, far] = 500 if sign == "symbol_errors" else 1
    assert field.run().minutes_to_page() == (13 if sign == "a stray" else 11)


@pytest.mark.parametrize(
    ("name", "end", "gain", "found_by"),
    [
        ("rx_errors", 0, 0, 13),
        ("rx_errors", 0, 5, 11),
        ("link_recoveries", 1, 1, 11),
        ("corrected_bits", 0, 10**11, 11),
        ("symbol_errors", 1, 10**6, 11),
    ],
)
def test_a_full_counter_waits_one_sample_if_the_link_shows_another_sign(name, end, gain, found_by):
    field = short(samples=16).with_fec()
    ends = field.ends(LINK)
    field.count("symbol_errors")[10, ends[0]] = 10**6
    field.count(name)[10, ends[end]] = gain
    np.minimum(field.totals["symbol_errors"], full := 2**16 - 1, out=field.totals["symbol_errors"])

    def narrow(batch):
        errors = replace(batch.counters["symbol_errors"], ceiling=full)
        return [replace(batch, counters={**batch.counters, "symbol_errors": errors})]

    snapshots = run(field, map(narrow, field.batches()), 60).snapshots
    found = [any(x.kind == "link_errors" for x in each.incidents) for each in snapshots]
    assert found.index(True) == found_by


@pytest.mark.parametrize(("ends", "kinds"), [(1, []), (2, ["flap"])])
def test_a_first_reading_of_zero_downs_is_false_if_the_other_end_denies_the_rise(ends, kinds):
    field = short(samples=8)
    field.totals["link_downs"][0, field.ends(LINK)[:ends]] = 0
    assert [kind for kind, _ in field.run().warned] == kinds


@pytest.mark.parametrize("seconds", [86400, 1500, -(10**9)])
@pytest.mark.parametrize("rows", [1, 3])
def test_rows_dated_far_from_the_rest_do_not_stretch_a_trace(rows, seconds, tmp_path):
    field = short(samples=20)
    trace, plan, _ = field.write(tmp_path)
    truth, table = analyze(trace, topology=plan), pd.read_parquet(trace)
    table.loc[table.index[15 * len(field.names) :][:rows], "time"] += seconds
    table.to_parquet(trace)
    report = analyze(trace, topology=plan)
    assert [x for x in truth if truth[x] != report[x]] == ["warnings"]
    assert f"left out {rows} row" in report["warnings"][0]


def test_downs_after_a_real_clear_count_even_if_they_reach_the_old_total():
    field = short()
    field.resets[10] = True
    field.count("link_downs")[12, field.ends(LINK)] = 7
    assert [x.lead.evidence["downs"] for x in field.run().pages] == [7]


def test_a_reading_from_before_a_clear_is_no_burst():
    field = short(interval=300)
    field.resets[20] = True
    for totals in field.totals.values():
        totals[22] = totals[19]
    assert field.run().incidents == []


def test_two_agents_in_the_daemon_page_no_one():
    field = short(interval=300)
    batches = [[each] for each in field.batches()]
    for step in batches[10:15]:
        higher = {x: replace(y, raw=y.raw + np.uint64(16)) for x, y in step[0].counters.items()}
        step.insert(0, replace(step[0], time=step[0].time - 1, counters=higher))
    assert run(field, batches, 300).pages == []


def test_darkness_is_believed_on_a_link_that_has_errors():
    field = short().with_optics()
    field.gauge("rx_power_dbm")[10:, field.port(LINK)] = -40
    field.rate("symbol_errors")[10:, field.port(LINK)] = 50
    assert "optics" in {x.kind for x in field.run().last.incidents[0].findings}


@pytest.mark.parametrize("base", [35, -5])
@pytest.mark.parametrize("later", [0, 1])
def test_two_agents_in_one_trace_page_no_one(base, later, tmp_path):
    field = short()
    trace, plan, _ = field.write(tmp_path)
    rows = pd.read_parquet(trace)
    second = rows[rows.node == "h2"].copy()
    second["time"] += later
    second[list(field.totals)] += base
    pd.concat([rows, second]).sample(frac=1, random_state=0).sort_values("time").to_parquet(trace)
    assert {x["severity"] for x in analyze(trace, topology=plan)["incidents"]} <= {"info"}


@pytest.mark.parametrize("skew", [-90, 90, 3600])
def test_a_wrong_clock_neither_doubles_a_bounce_nor_hides_a_flap(skew):
    field = short(interval=10, samples=60)
    field.outage([LINK], 3, 3)
    field.outage([LINK], 8, 8)
    wrong = np.isin(np.arange(len(field.names)), field.ports("h2")) * skew
    outcome = run(field, ([replace(x, time=x.time + wrong)] for x in field.batches()), 10)
    assert outcome.warned == [("flap", field.link(LINK))]
    assert outcome.minutes_to_page() == pytest.approx(8, abs=0.2)


@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize(("refresh", "step", "load"), [(300, 10, 0.4), (30, 10, 0.1)])
def test_a_slow_source_keeps_its_state_and_its_rates(repeats, refresh, step, load):
    field, polls = short(4, refresh, 6), refresh // step
    field.load[:], field.load[5:] = load, 0
    batches = [
        [replace(batch, time=batch.time + poll * step)] if repeats or not poll else []
        for batch in field.batches()
        for poll in range(polls)
    ]
    outcome = run(field, batches, step)
    assert outcome.incidents == []
    assert all((x.gauges["up"] == 1).all() for x in outcome.snapshots)
    loads = [x.load[0] for x in outcome.snapshots]
    assert loads[3 * polls : 5 * polls] == pytest.approx([load] * 2 * polls, rel=0.1)
    assert loads[5 * polls + polls // 5 + 2] < (load / 2 if refresh < 60 else 0.01)


def test_nodes_that_refresh_at_different_times_have_true_rates_and_one_reboot():
    field, polls = Field(hosts=8, interval=20, hours=0.5), 15
    field.outage(["h3"], 16, 18)
    field.resets[field.at(18), field.ports("h3")] = True
    phase = np.array([7 * int(name.partition(":")[0][1:]) % polls for name in field.names])
    read = (np.arange(len(field.times))[:, None] - phase) // polls * polls + phase
    for values in (*field.totals.values(), *field.gauges.values()):
        values[:] = np.take_along_axis(values, read.clip(0), axis=0)
    outcome = field.run()
    assert [each.kind for each in outcome.incidents if each.merged_into is None] == ["node_down"]
    assert 0.15 < outcome.snapshots[45].load.min() < outcome.snapshots[45].load.max() < 0.5


def test_a_source_that_lies_often_is_reported_once():
    field = short(samples=60)
    for sample in range(5, 60, 7):
        zeros(field, sample, field.ports("l0"), 1)
    (incident,) = field.run(restart_at=20).incidents
    assert (incident.kind, incident.severity) == ("bad_readings", "info")
    assert incident.lead.evidence["bad_readings"] == 8 * len(field.ports("l0"))


def test_a_source_that_mostly_lies_is_a_warning():
    field = short(samples=70).with_optics()
    field.gauge("temperature_celsius")[5:] = 255
    assert field.run().warned == [("bad_readings", set())]


def flapping(field):
    for sample in (12, 20, 31):
        field.count("link_downs")[sample, field.ends(LINK)] = 1


def erring(field):
    field.rate("symbol_errors")[15:, field.port(LINK)] = 100


def dead_host(field):
    field.power_off(["h3"], 15 * field.interval / 60)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_lies_do_not_change_the_pages(seed):
    def pages(lies):
        field = short(8, (30, 60, 300)[seed % 3], 50, seed=seed).with_optics().with_fec()
        field.lag = field.random.uniform(0, field.interval / 2, len(field.names))
        (flapping, erring, dead_host, Field.with_fec)[seed % 4](field)
        draw = field.random
        for sample in range(6, 6 + 10 * lies, 10):
            scope = draw.choice([LINK, "l0", "h2", "s1", ""])
            ports = field.ports(scope) if scope else slice(None)
            draw.choice(LIES)(field, sample + draw.integers(4), ports, draw.integers(1, 3))
        return [each for each in field.run().warned if each[0] != "bad_readings"]

    assert len(truth := pages(0)) == (seed % 4 < 3)
    assert pages(4) == truth


@pytest.mark.parametrize(("node", "plan"), [("l0", True), ("l0", False), ("", True)])
def test_a_row_of_zeros_with_its_state_is_no_down(node, plan):
    field = short(samples=16).with_optics()
    for values in (*field.totals.values(), *field.gauges.values()):
        values[8:10, field.ports(node) if node else slice(None)] = 0
    assert field.run(plan=plan).incidents == []


@pytest.mark.parametrize("is_real", [True, False])
def test_a_port_is_not_down_while_its_traffic_flows(is_real):
    field = short(samples=20)
    field.gauges["up"][8:, field.port(LINK)] = 0
    field.load[9:, field.ends(LINK)] *= not is_real
    assert field.run().warned == [("link_down", field.link(LINK))] * is_real


@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.parametrize(("name", "value"), [("speed_gbps", 800), ("lanes", 8)])
def test_a_wrong_speed_is_not_a_links_best(name, value, plan):
    field = short(samples=14)
    field.planned_gbps = None
    field.gauges[name][5:7, field.port(LINK)] = value
    assert field.run(plan=plan).pages == []


@pytest.mark.parametrize("plan", [True, False])
def test_a_better_speed_that_lasts_is_a_links_best(plan):
    field = short(samples=14)
    field.planned_gbps = None
    field.gauges["speed_gbps"][5:9, field.ends(LINK)] = 800
    assert {kind for kind, _ in field.run(plan=plan).warned} == {"degraded"}


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("where", ["l0", LINK])
def test_long_zeros_in_error_counters_alone_are_no_burst(where, start):
    field = short(samples=36)
    for name in ("link_downs", "symbol_errors"):
        field.totals[name][start:30, field.ports(where if start else "l0")] = 0
    assert field.run().incidents == []


def test_downs_that_are_taken_back_do_not_add_up():
    field = short(samples=40)
    field.totals["link_downs"][[5, 30], field.port(LINK)] += 1
    field.totals["link_downs"][10:12, field.port("l1:2")] += 9
    assert field.run().pages == []


def test_all_ones_after_zeros_is_no_restart():
    field = short(interval=300, samples=14)
    field.totals["link_transitions"] = field.totals.pop("link_downs") * 0 + 4
    zeros(field, 8, slice(None), 1)
    for totals in field.totals.values():
        totals[9, field.port(LINK)] = 2**16 - 1
    assert field.run().incidents == []


@pytest.mark.parametrize(("until", "kinds"), [(11, set()), (None, {"link_errors"})])
def test_a_quiet_counter_that_reads_full_must_stay_full(until, kinds, tmp_path):
    field = short(samples=16)
    field.totals["symbol_errors"][8:until, field.port(LINK)] = 2**16 - 1
    assert {x["kind"] for x in field.analyze(tmp_path)["incidents"]} - {"source_down"} == kinds


def freeze(field, ports, start, end=None):
    for totals in field.totals.values():
        totals[start:end, ports] = totals[start, ports]


@pytest.mark.parametrize(("node", "fec"), [("", True), ("", False), ("l0", True), ("l0", False)])
def test_a_frozen_source_is_a_blind_spot_and_its_thaw_pages_no_one(node, fec):
    field = short(interval=120, samples=60)
    freeze(field.with_fec() if fec else field, field.ports(node) if node else slice(None), 15, 45)
    outcome = field.run()
    assert [x.kind for x in outcome.snapshots[44].incidents] == ["source_down"]
    assert outcome.pages == []


@pytest.mark.parametrize("case", ["idle", "idle with FEC", "never moves"])
def test_an_idle_fabric_is_no_blind_spot(case):
    field = short(interval=300, samples=28)
    field.jobs, field.load[5:] = [], 0
    if case != "idle":
        field.with_fec()
    if case == "never moves":
        freeze(field, slice(None), 0)
    assert field.run().incidents == []


@pytest.mark.parametrize("case", ["ended", "one host", "modules move", "keep-alives", "dead host"])
def test_traffic_that_stops_under_a_job_is_no_blind_spot_if_it_has_a_reason(case):
    field = short(interval=300, samples=28)
    field.load[5:] = 0
    if case == "ended":
        field.end_job("first", 25), field.end_job("second", 30)
    elif case == "one host":
        field.jobs = [replace(job, nodes=job.nodes[:1]) for job in field.jobs]
    elif case == "modules move":
        field.with_optics()
    elif case == "keep-alives":
        field.load[5:, field.ends("s1")] = 1e-9
    else:
        field.power_off(["h1", "h8"], 25)
    assert "source_down" not in {x.kind for x in field.run().incidents}


def test_a_replica_that_lags_does_not_count_a_bounce_twice():
    field = short(interval=30, samples=44)
    field.outage([LINK], 10, 10)
    for values in field.totals.values():
        values[24:30, field.ports("l0")] = values[12:18, field.ports("l0")]
    assert [x.lead.evidence["downs"] for x in field.run().incidents] == [1]


def test_a_raw_ber_that_no_fec_could_mend_is_false_on_a_clean_link():
    field = short(samples=40)
    field.gauge("raw_ber", 1e-9)[15:, field.port(LINK)] = 0.01
    assert field.run().pages == []


@pytest.mark.parametrize("is_cleared", [True, False])
@pytest.mark.parametrize("interval", [10, 300])
def test_a_full_counter_that_reads_zero_and_then_full_is_no_burst(interval, is_cleared, tmp_path):
    field = short(interval=interval, samples=18)
    field.resets[9] = is_cleared
    field.totals["symbol_errors"][:, field.port(LINK)] = 2**16 - 1
    zeros(field, 8, slice(None), 2)
    assert {x["kind"] for x in field.analyze(tmp_path)["incidents"]} == {"source_down"}


@pytest.mark.parametrize(("until", "pages"), [(13, False), (None, True)])
def test_rows_that_a_repeated_sweep_lacks_have_not_vanished(until, pages):
    field = short(16, interval=300, samples=20)
    field.silent[10:until, field.ends("l0:2", "l1:4", "l2:52", "l3:7")] = True
    for totals in field.totals.values():
        totals[11:13] = totals[10]
    assert {kind for kind, _ in field.run().warned} == ({"link_down"} if pages else set())


@pytest.mark.parametrize(("is_shut", "pages"), [(True, 0), (False, 1)])
def test_a_shutdown_is_no_fault_when_the_samples_that_say_so_are_lost(is_shut, pages):
    field = Field(interval=300)
    field.outage(["l0:51"], 30)
    field.gauge("enabled", 1)[field.during(30), field.port("l0:51")] = not is_shut
    field.silent[field.during(30, 40), field.port("l0:51")] = True
    assert len(field.run().pages) == pages


def test_a_counter_that_stands_at_all_ones_does_not_gain_that_much_when_it_moves():
    field = short(interval=300, samples=30)
    field.count("link_recoveries")
    field.totals["link_recoveries"][5:, field.port(LINK)] = 2**16 - 1
    field.totals["link_recoveries"][20:22, field.port(LINK)] += 18
    assert field.run().last.totals["link_recoveries"][field.port(LINK)] == 18


def test_rows_that_a_slow_source_loses_for_two_refreshes_are_no_links_down():
    field = short(interval=300, samples=7)
    field.silent[3:5] = field.random.random(len(field.names)) < 0.3
    field.silent[:, 0] = False
    engine, events = Engine(rules(), 10), []
    for batch in field.batches():
        for poll in range(30):
            now, sent = batch.time + 10 * poll, batch.counters["tx_bytes"]
            raw = sent.raw.copy()
            raw[0] += poll  # One row that changes makes each poll look new.
            counters = {**batch.counters, "tx_bytes": replace(sent, raw=raw)}
            polled = replace(batch, time=now, counters=counters)
            events += engine.step(now, [polled], Inputs(field.plan))[1]
    assert Outcome([], events).pages == []


def test_dropouts_in_half_of_the_first_samples_teach_no_low_ber():
    field = short(interval=300, samples=14).with_fec()
    field.rates["corrected_bits"][3:5] = 0
    assert field.run().pages == []


@pytest.mark.parametrize("read_at", [[0], [0, 20]], ids=["once", "after a gap"])
def test_a_link_down_does_not_wait_long_for_an_end_that_was_seldom_read(read_at):
    field = short(samples=32)
    field.gauge("enabled", 1)
    field.outage(["l0:51"], 22)
    field.silent[:, field.port("l0:51")] = ~np.isin(range(len(field.times)), read_at)
    assert [kind for kind, _ in field.run().warned] == ["link_down"]
