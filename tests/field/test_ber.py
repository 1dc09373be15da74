"""Raw BER from counters that fill, from sparse samples, and from sources that start late."""

from dataclasses import replace

import numpy as np
import pytest

from fabwatch.engine.engine import Engine
from fabwatch.model.batch import SourceInfo
from fabwatch.model.snapshot import Inputs
from tests.support.field import Field
from tests.support.narrow_fec import FULL, Narrow
from tests.support.rig import rules

pytestmark = pytest.mark.slow

PORT = "h3:mlx5_0"
WARNED = [("ber_drift", {PORT, "l0:3"})]


def small(interval, hours, kind=Field, hosts=4):
    return kind(hosts=hosts, rails=1, spines=2, interval=interval, hours=hours).with_fec()


def ber(field):
    """The port's corrected bits a second, to be changed in place."""
    return field.rates["corrected_bits"][:, field.port(PORT)]


def fill(field, sample, share=0.5):
    """Make the port's counter fill this far into a sample."""
    totals = field.totals["corrected_bits"][:, field.port(PORT)]
    totals += np.floor(FULL - totals[sample - 1] - share * (totals[sample] - totals[sample - 1]))
    assert totals[0] > 0


@pytest.mark.parametrize("interval", [60, 300])
@pytest.mark.parametrize("decades", [1.5, 3.2], ids=["counted at once", "held as sudden"])
def test_a_step_that_fills_its_counter_in_two_samples_warns(interval, decades):
    field = small(interval, 2.5, Narrow)
    ber(field)[:] = 1000
    ber(field)[field.during(70)] *= 10**decades
    fill(field, field.at(70) + 1)
    outcome = field.run(restart_at=70 + interval / 60)
    assert outcome.warned == WARNED
    (incident,) = outcome.last.incidents
    assert "its FEC counter has filled" in incident.summary
    assert incident.cleared_at is None


def test_a_second_spell_that_fills_its_counter_warns():
    field = small(60, 1.7, Narrow)
    ber(field)[[70, 82]] *= 100
    fill(field, 82)
    assert field.run().warned == WARNED


@pytest.mark.parametrize("after_a_gap", [False, True])
@pytest.mark.parametrize(("interval", "decades"), [(60, 2), (300, 3.5)])
def test_one_spike_that_fills_a_counter_is_only_noted(interval, decades, after_a_gap):
    field = small(interval, 1.7, Narrow)
    ber(field)[:] = 1000
    ber(field)[field.at(70)] *= 10**decades
    field.silent[field.at(70) - 1] = after_a_gap
    fill(field, field.at(70))
    outcome = field.run()
    assert outcome.pages == []
    (incident,) = outcome.last.incidents
    assert incident.lead.action.startswith("Clear the link's counters")


@pytest.mark.parametrize("spike", [1, 100], ids=["quietly", "just after a spike"])
@pytest.mark.parametrize("interval", [60, 300])
def test_a_counter_that_fills_with_age_is_no_fault(interval, spike):
    field = small(interval, 1.7, Narrow)
    ber(field)[field.at(70) - 1] *= spike
    fill(field, field.at(70))
    assert field.run().incidents == []


def spells(field, decades, lasts, every, start):
    """Raise the port's BER now and then. A sample has the mean of its seconds."""
    seconds = np.arange(-field.interval, field.times[-1] - field.times[0]) - start * 60
    is_up = (seconds >= 0) & (seconds % (every * 60) < lasts * 60)
    ber(field)[:] *= np.where(is_up, 10**decades, 1).reshape(-1, field.interval).mean(axis=1)


@pytest.mark.parametrize(
    ("decades", "lasts", "every", "start", "found_in"),
    [(3, 5, 60, 90, 255), (3, 4, 45, 62, 195), (2.5, 2, 8, 0, 70), (2.5, 2, 8, 20, 70)],
)
def test_spells_are_found_in_five_minute_samples(decades, lasts, every, start, found_in):
    field = small(300, (start + found_in) / 60)
    spells(field, decades, lasts, every, start)
    assert field.run(restart_at=start + found_in / 2).warned == WARNED


def test_five_spikes_in_hours_are_no_fault_where_other_ports_have_spikes_too():
    field = small(300, 6)
    field.rates["corrected_bits"][[14, 15, 17], [0, 3, 8]] *= 1000
    spells(field, 3, 5, 60, 90)
    assert field.run().pages == []


@pytest.mark.parametrize(("samples", "factor"), [([4, 5], 0.01), ([2, 5, 9], 0)])
def test_one_dip_or_some_dropouts_do_not_become_the_baseline(samples, factor):
    field = small(300, 2)
    field.gauges["raw_ber"] = field.rates.pop("corrected_bits") / 400e9
    field.gauges["raw_ber"][samples, field.port(PORT)] *= factor
    assert field.run().incidents == []


@pytest.mark.parametrize(
    ("interval", "zeros", "then", "warned"),
    [
        pytest.param(60, [PORT], 1, [], id="one port starts late"),
        pytest.param(300, slice(None), 1, [], id="all start late"),
        pytest.param(300, [PORT], 1000, WARNED, id="it is far worse than its peers"),
    ],
)
def test_a_ber_that_reads_zero_at_first(interval, zeros, then, warned):
    field = small(interval, 2)
    ber(field)[:] = 1000 * then
    ratio = field.gauges["raw_ber"] = field.rates.pop("corrected_bits") / 400e9
    ratio[field.during(0, 45), field.ports(PORT) if zeros == [PORT] else zeros] = 0
    assert field.run().warned == warned


def test_a_late_starter_gets_a_baseline_and_is_then_judged_by_it():
    field = small(300, 3)
    ber(field)[field.during(0, 45)] = 0
    ber(field)[field.during(140)] *= 30
    outcome = field.run()
    assert outcome.warned == WARNED
    assert outcome.minutes_to_page() > 140


@pytest.mark.parametrize(("interval", "gbps", "bits"), [(300, 400, 1000), (30, 25, 1)])
def test_a_spotless_link_that_gets_errors_among_spotless_peers_warns(interval, gbps, bits):
    field = Field(hosts=4, rails=1, spines=2, interval=interval, hours=1, gbps=gbps)
    field.rate("corrected_bits")
    ber(field)[field.during(30)] = bits
    assert field.run().warned == WARNED


def lose_cooling(field, start, end, over):
    """Warm the room by 32 degrees. Some modules mind much more than others."""
    minutes = (field.times - field.times[0]) / 60
    warming = 32 * np.interp(minutes, [start, start + over, end, end + over], [0, 1, 1, 0])
    per_degree = field.random.uniform(0.02, 0.045, len(field.names))
    per_degree[[1, 6, 12, 19]] = 0.07, 0.072, 0.074, 0.076
    field.rates["corrected_bits"] *= 10 ** (warming[:, None] * per_degree)


@pytest.mark.parametrize(("interval", "over", "hosts"), [(60, 2, 8), (300, 40, 32)])
def test_a_room_that_loses_its_cooling_unread_pages_once_and_clears(interval, over, hosts):
    field = small(interval, 4.5, hosts=hosts)
    lose_cooling(field, 70, 160, over)
    outcome = field.run(restart_at=120)
    assert len(outcome.pages) == 1
    (incident,) = outcome.snapshots[field.at(155)].incidents
    assert incident.lead.action.startswith("Check the cooling of the room")
    assert outcome.last.incidents == ()


@pytest.mark.parametrize(("interval", "hosts"), [(60, 32), (300, 48)])
def test_a_room_pages_once_when_only_a_fifth_of_its_links_mind_the_heat(interval, hosts):
    field = small(interval, 2.5, hosts=hosts)
    minutes = (field.times - field.times[0]) / 60
    for host, decades in zip(field.hosts[::3], np.linspace(1.3, 2.2, hosts // 3 + 1), strict=False):
        ends = field.ends(f"{host}:mlx5_0")
        rise = decades * np.interp(minutes, [90, 105], [0, 1])
        field.rates["corrected_bits"][:, ends] *= 10 ** rise[:, None]
    outcome = field.run()
    assert len(outcome.pages) == 1
    assert [x.lead.subject.type for x in outcome.last.incidents] == ["room"]


@pytest.mark.parametrize("every", [10, 20])
def test_a_room_pages_once_when_its_temperatures_are_read_in_turn(every):
    field = small(60, 2.2, hosts=32).with_optics()
    lose_cooling(field, 70, 200, 10)
    minutes = np.arange(len(field.times))[:, None]
    celsius = field.gauges["temperature_celsius"]
    celsius += 32 * np.interp(minutes, [70, 80], [0, 1])
    celsius[minutes % every != field.random.integers(every, size=len(field.names))] = np.nan
    assert len(field.run().pages) == 1


@pytest.mark.parametrize(("start", "decades"), [(65, 1.5), (120, 3)], ids=["older", "far worse"])
def test_a_link_with_a_fault_of_its_own_stays_apart_from_an_unread_room(start, decades):
    field = small(300, 2.5, hosts=32)
    ber(field)[:] = 40
    lose_cooling(field, 90, 200, 5)
    ber(field)[field.during(start)] *= 10**decades
    assert sorted(x.lead.subject.type for x in field.run().last.incidents) == ["link", "room"]


def test_a_room_stays_the_cause_when_most_links_overheat_beside_an_older_fault():
    field = Field(interval=120, hours=1.2).with_optics()
    field.gauges["speed_gbps"][field.during(6), field.ends("l0:3")] = 200
    celsius = field.gauges["temperature_celsius"]
    celsius[field.during(30)] += 32
    celsius[field.during(30, 32), field.ends("l0:3")] -= 32
    leads = {x.lead.subject.type for x in field.run().last.incidents}
    assert leads == {"link", "room"}


def test_a_slow_wide_source_takes_over_from_a_full_counter():
    class Both(Narrow):
        def batches(self, source="field"):
            both = zip(super().batches(), Field.batches(self), strict=True)
            for sample, (narrow, wide) in enumerate(both):
                bits = {"corrected_bits": wide.counters["corrected_bits"]}
                slow = replace(wide, source=SourceInfo("slow", 4), counters=bits, gauges={})
                yield [narrow, slow] if sample % 10 == 5 else [narrow]

    field = small(60, 2.2, Both)
    field.totals["corrected_bits"] += FULL
    totals = field.totals["corrected_bits"][:, field.port(PORT)]
    totals += np.cumsum(ber(field) * 60 * 100 * (np.arange(len(totals)) > 80)).round()
    engine = Engine(rules(), 60)
    for time, batches in zip(field.times.tolist(), field.batches(), strict=True):
        snapshot, _ = engine.step(time, batches, Inputs(field.plan))
    assert [(x.kind, x.severity) for x in snapshot.incidents] == [("ber_drift", "warning")]
