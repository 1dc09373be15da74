from dataclasses import replace

import pytest

from fabwatch.model.topology import Medium
from tests.support.rig import Rig, names

PORT = "l0:1"
BITS = 400e9


def with_medium(rig, medium):
    rig.plan = replace(rig.plan, links=tuple(x._replace(medium=medium) for x in rig.plan.links))


@pytest.mark.parametrize("interval", [10, 60, 300])
@pytest.mark.parametrize(
    ("counter", "ratio", "expected"),
    [
        ("symbol_errors", 1e-12, ["warning"]),
        ("symbol_errors", 4e-14, ["info"]),
        ("symbol_errors", 3e-15, []),
        ("rx_errors", 1e-12, ["warning"]),
        ("uncorrected_codewords", 1e-10, ["warning"]),
        ("uncorrected_codewords", 1e-12, []),
    ],
)
def test_a_steady_rate_is_held_to_its_limit(interval, counter, ratio, expected):
    rig = Rig(interval=interval, hosts=2, rails=1)
    rig.rate(PORT, **{counter: ratio * BITS})
    assert rig.minutes(40).open == [("link_errors", severity) for severity in expected]


def test_it_takes_three_samples_names_the_receiver_and_clears():
    rig = Rig().step()
    # The first, which is sudden, counts when the second agrees.
    assert rig.step(3, lambda: rig.add(PORT, symbol_errors=5000)).open == []
    assert rig.step(1, lambda: rig.add(PORT, symbol_errors=5000)).open == [
        ("link_errors", "warning")
    ]
    assert names(rig.incident.ports) == {PORT, "h1:mlx5_0"}
    assert rig.incident.lead.evidence["receiver"] == PORT
    assert rig.minutes(40).pages == [("opened", "link_errors"), ("resolved", "link_errors")]


def test_one_burst_and_some_strays_are_no_rate():
    rig = Rig().step()
    for errors in (30000, 0, 1, 0, 0, 2, 0, 1):
        rig.add(PORT, symbol_errors=errors)
        rig.step()
    assert rig.events == []


def test_errors_made_as_a_link_drops_belong_to_the_flap():
    rig = Rig().step()
    rig.step(5, lambda: (rig.bounce(PORT), rig.add(PORT, symbol_errors=900)))
    assert [finding.kind for finding in rig.incident.findings] == ["flap"]


@pytest.mark.slow
def test_a_counter_that_fills_keeps_its_incident_and_says_it_is_blind():
    rig = Rig().step()
    rig.add(PORT, symbol_errors=10**6)
    assert sorted(rig.minutes(90).open) == [("link_errors", "warning"), ("source_down", "info")]


@pytest.mark.parametrize(
    ("medium", "ber", "warns"),
    [
        (Medium.COPPER, 3e-6, True),
        (None, 3e-6, False),
        (None, 3e-5, True),
        (Medium.COHERENT, 1e-3, False),
    ],
)
def test_raw_ber_that_stays_over_the_limit_of_its_medium(medium, ber, warns):
    rig = Rig()
    with_medium(rig, medium)
    rig.set(PORT, raw_ber=ber)
    assert rig.minutes(8).open == []
    assert rig.minutes(4).open == [("link_errors", "warning")] * warns


def test_the_summary_counts_the_errors_before_it_gives_their_rate():
    rig = Rig().step()
    rig.step(30, lambda: rig.add(PORT, symbol_errors=600))
    assert rig.incident.lead.summary.endswith(
        "has had 18,000 symbol errors in 30 min: a BER of 2.5e-11, against a limit of 1e-13"
    )


@pytest.mark.parametrize(
    ("gauge", "words"),
    [("effective_ber", "had uncorrectable codewords: a BER"), ("raw_ber", "a raw BER")],
)
def test_a_printed_ratio_gives_no_count(gauge, words):
    rig = Rig(hosts=2, rails=1).step()
    rig.minutes(20, lambda: rig.set(PORT, **{gauge: 1e-3 + rig.now % 997 * 1e-9}))
    assert f"has {words} of 1.0e-03, against a limit" in rig.incident.lead.summary
