"""Raw BER from counters that fill, from sparse samples, and from sources that start late."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.field import Field

pytestmark = pytest.mark.slow

PORT = "h3:mlx5_0"
WARNED = [("ber_drift", {PORT, "l0:3"})]
FULL = 2**32 - 1


class Narrow(Field):
    """Its count of corrected bits has 32 bits, and sticks."""

    def batches(self, source="field"):
        for batch in super().batches(source):
            bits = batch.counters["corrected_bits"]
            bits = replace(bits, raw=np.minimum(bits.raw, np.uint64(FULL)), ceiling=FULL)
            yield replace(batch, counters={**batch.counters, "corrected_bits": bits})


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
