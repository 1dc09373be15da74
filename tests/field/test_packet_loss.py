"""A link that loses packets silently, and sound links whose two ends do not count alike."""

import numpy as np
import pytest

from tests.support.field import PACKET_BYTES, Field

pytestmark = pytest.mark.slow

SENDER, RECEIVER = "l0:2", "h2:mlx5_0"


def lose(field, share, during=slice(None), senders=None):
    """Take a share of what these ports send from what their peers receive."""
    senders = [field.port(SENDER)] if senders is None else senders
    lost = (field.load * field.gbps * 1e9 / 8 * share)[during][:, senders]
    field.rate("rx_bytes")[during, field.far[senders]] -= lost
    field.rate("rx_packets")[during, field.far[senders]] -= lost / PACKET_BYTES
    return lost[:, 0] / PACKET_BYTES


def losses(outcome):
    return [y for x in outcome.incidents for y in x.findings if y.kind == "packet_loss"]


@pytest.mark.parametrize(
    ("hosts", "interval", "lag", "share", "start", "within"),
    [
        (2, 10, 0, 0.03, 0, 7),
        (16, 60, 0, 0.03, 10, 7),
        (16, 60, 0, 0.002, 10, 20),
        (16, 60, 0, 1, 10, 7),
        (16, 60, 50, 0.03, 10, 30),
        (64, 300, 250, 0.03, 0, 120),
    ],
)
def test_the_link_and_the_direction_are_named(hosts, interval, lag, share, start, within):
    field = Field(hosts=hosts, interval=interval, hours=(start + within) / 60)
    field.lag = field.random.uniform(0, lag, len(field.names))
    lose(field, share, field.during(start))
    outcome = field.run(restart_at=start + 3)
    assert outcome.warned == [("packet_loss", field.link(SENDER))]
    evidence = outcome.pages[0].lead.evidence
    assert (evidence["sender"], evidence["receiver"]) == (SENDER, RECEIVER)
    assert evidence["share_lost"] == pytest.approx(share, rel=0.4)


def test_another_jobs_end_hides_no_loss():
    field = Field(hours=0.8)
    field.lag[field.ports(*field.hosts[8:])] = 40
    field.end_job("second", 10)
    field.load += 1e-7
    lose(field, 0.01, field.during(20))
    assert field.run().warned == [("packet_loss", field.link(SENDER))]


def test_a_loss_that_began_under_little_load_is_found_under_more():
    field = Field(interval=300, hours=1.2)
    field.load[field.during(0, 20)] /= 20
    lose(field, 0.02, field.during(10))
    assert field.run().warned == [("packet_loss", field.link(SENDER))]


def test_a_loss_is_found_where_many_gaps_rise_and_fall_back():
    field = Field(hosts=32, hours=3.5)
    field.lag = field.random.uniform(0, 10, len(field.names))
    field.load[30::37] *= 0.03  # Checkpoints.
    lose(field, 0.01, field.during(120))
    field.totals["rx_packets"][:, field.far] += 2e7 * field.random.random(field.shape)
    field.lag[:] = 0
    assert field.run().warned == [("packet_loss", field.link(SENDER))]


def test_an_earlier_jump_is_no_part_of_a_loss():
    field = Field(hours=1.2)
    lose(field, 0.02, field.during(10, 11))
    lose(field, 0.05, field.during(60))
    (loss,) = losses(field.run())
    assert loss.began_at - field.times[0] == pytest.approx(3600, abs=120)
    assert loss.evidence["share_lost"] == pytest.approx(0.05)


@pytest.mark.parametrize("start", [0, 10])
def test_most_packets_missing_is_a_loss_if_the_ends_were_once_alike(start):
    field = Field(hours=0.4)
    lose(field, 0.01 * (-1) ** np.arange(field.shape[0])[:, None])  # They never agree.
    lose(field, 0.9, field.during(start))
    assert len(losses(field.run())) == (start > 0)


def test_a_wrong_plan_is_no_loss_when_one_job_ends():
    field = Field(hours=0.6)
    field.load[:] = 0.3 * field.random.normal(1, 0.02, field.shape)
    field.end_job("second", 15)
    field.load += 1e-7
    swapped = np.array([field.port(SENDER), field.far[field.port("h10:mlx5_0")]])
    for totals in field.totals.values():
        totals[:, swapped] = totals[:, swapped[::-1]]
    assert losses(field.run()) == []


def test_bytes_serve_where_packets_are_not_counted(tmp_path):
    field = Field(hours=0.5)
    lose(field, 0.005, senders=field.ports(*field.hosts))  # Headers that switches leave out.
    lose(field, 0.03, field.during(10))
    del field.totals["tx_packets"], field.totals["rx_packets"]
    assert [each["kind"] for each in field.analyze(tmp_path)["incidents"]] == ["packet_loss"]


def test_loss_that_comes_and_goes_pages_once():
    field = Field(interval=120, hours=4)
    for minute in range(10, 200, 40):
        lose(field, 0.03, field.during(minute, minute + 2))
    outcome = field.run()
    assert outcome.warned == [("packet_loss", field.link(SENDER))]


@pytest.mark.parametrize("counter", ["rx_errors", "rx_discards", "rx_pause_frames"])
def test_a_gap_that_a_counter_explains_is_not_silent_loss(counter):
    field = Field(hours=0.4)
    field.rate(counter)[:, field.port(RECEIVER)] = lose(field, 0.01)
    assert losses(field.run()) == []


@pytest.mark.parametrize("share", [-0.01, 0.0003, 0.02])
def test_ends_that_all_count_differently_are_quiet(share):
    field = Field(interval=120, hours=2)
    lose(field, share, senders=field.ports(*field.hosts))
    assert losses(field.run()) == []


@pytest.mark.parametrize(("hosts", "interval"), [(2, 30), (32, 60), (32, 300)])
@pytest.mark.parametrize("traffic", ["bursts", "ramp"])
@pytest.mark.parametrize("stamped", [True, False])
def test_ends_read_at_different_times_are_quiet(hosts, interval, traffic, stamped):
    field = Field(hosts=hosts, interval=interval, hours=interval / 50)
    samples = field.shape[0]
    if traffic == "bursts":
        field.load *= 2 * field.random.random(field.shape) ** 3
    else:
        field.load[:] = np.geomspace(0.001, 0.9, samples)[:, None]
    field.lag = field.random.uniform(0, interval, len(field.names))
    field.resets[samples // 2, field.ports("h1")] = True
    assert field.totals
    field.lag *= stamped
    assert losses(field.run()) == []


def test_noise_that_adds_up_is_quiet():
    field = Field(hosts=32, interval=120, hours=5)
    lose(field, field.random.normal(0, 0.01, field.shape), senders=np.arange(len(field.names)))
    assert losses(field.run()) == []


def test_training_steps_that_beat_against_the_samples_are_quiet():
    field = Field(hosts=2, hours=3)
    field.lag = field.random.uniform(0, 10, len(field.names))
    steps, phase = np.divmod(field.times[:, None] - field.times[0] - field.lag + 1000, 30.05)
    field.totals["tx_packets"] = field.totals["rx_packets"] = (7 * steps + phase.clip(0, 7)) * 1e7
    assert losses(field.run()) == []


def test_a_source_that_freezes_or_refreshes_slowly_is_quiet():
    field = Field(hours=2)
    sample = np.arange(field.shape[0])
    frozen = np.where((sample > 30) & (sample < 60), 30, sample)
    for totals in field.totals.values():
        totals[:, field.ports("h2")] = totals[frozen][:, field.ports("h2")]
        totals[:, field.ports("h3")] = totals[sample // 5 * 5][:, field.ports("h3")]
    assert losses(field.run()) == []


@pytest.mark.parametrize(("interval", "within"), [(60, 15), (300, 40)])
def test_a_loss_is_found_though_it_slows_its_job(interval, within):
    field = Field(interval=interval, hours=(20 + within) / 60)
    field.load[field.at(20) + 1 :] *= 0.6
    lose(field, 0.01, field.during(20))
    assert field.run().warned == [("packet_loss", field.link(SENDER))]


@pytest.mark.parametrize("share", [0, 0.03])
def test_the_other_direction_takes_out_the_noise_of_ends_that_are_read_apart(share):
    field = Field(interval=300, hours=3)
    lose(field, share, field.during(120))
    early = np.where(np.arange(len(field.names)) % 2, field.random.uniform(0, 0.07, field.shape), 0)
    for name in ("tx_packets", "rx_packets"):
        field.totals[name] -= np.diff(field.totals[name], axis=0, prepend=0) * early
    assert field.run().warned == [("packet_loss", field.link(SENDER))] * (share > 0)


def test_samples_that_one_end_misses_hide_no_loss():
    field = Field(hours=1.2)
    field.load *= field.random.uniform(0.5, 1.5, field.shape)
    field.silent[:] = field.random.random(field.shape) < 0.2
    lose(field, 0.01, field.during(40))
    assert field.run().warned == [("packet_loss", field.link(SENDER))]


@pytest.mark.parametrize("interval", [10, 60])
def test_a_loss_still_explains_its_jobs_timeouts_while_it_cannot_be_measured(interval):
    field = Field(interval=interval, hours=0.6)
    lose(field, 0.01, field.during(10))
    field.silent[field.during(22, 30), field.port(SENDER)] = True
    field.rate("transport_timeouts")[field.during(10), field.ports(*field.hosts[:8])] = 1.3
    assert [x.lead.kind for x in field.run().pages] == ["packet_loss"]


@pytest.mark.parametrize("interval", [10, 60])
def test_a_loss_that_begins_on_half_of_the_host_links_is_their_switchs(interval):
    field = Field(hosts=8, interval=interval, hours=0.6)
    lose(field, 0.03, field.during(20), field.ports(*(f"l0:{x + 1}" for x in range(8))))
    (incident,) = field.run().last.incidents
    assert (incident.kind, incident.lead.subject.name) == ("packet_loss", "l0")
