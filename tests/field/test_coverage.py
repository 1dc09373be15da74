"""What `analyze` and the daemon say that they cannot see."""

import numpy as np
import pytest

from fabwatch.engine.coverage import live_gaps
from fabwatch.offline.verdict import cannot_show_lines
from tests.support.field import Field
from tests.support.narrow_fec import FULL, Narrow


def unseen(gaps):
    return {each["kind"]: each["links"] for each in gaps if not each.get("partly")}


@pytest.mark.parametrize(
    ("counter", "kind", "links"),
    [
        ("link_recoveries", "retraining", 16),
        ("link_replays", "replays", 16),
        ("tx_discards", "discards", 16),
        ("transport_timeouts", "retransmits", 8),
        ("rx_constraint_errors", "partition", 16),
        ("tx_stall_seconds", "congestion", 16),
    ],
)
def test_a_kind_is_unseen_until_its_counter_is_given(tmp_path, counter, kind, links):
    without, given = (Field(hosts=4, interval=300, hours=0.5) for _ in range(2))
    given.rate(counter)
    for field, expected in ((without, links), (given, None)):
        assert unseen(field.analyze(tmp_path)["cannot_show"]).get(kind) == expected
        assert unseen(live_gaps(field.run().last)).get(kind) == expected


def test_comparing_links_needs_the_cabling_and_enough_time(tmp_path):
    kinds = {"packet_loss", "idle_rail", "routing"}
    field, brief = Field(hosts=4, interval=300, hours=0.5), Field(hosts=4, hours=0.05)
    assert kinds & unseen(field.analyze(tmp_path)["cannot_show"]).keys() == set()
    uncabled = field.analyze(tmp_path, plan=False)["cannot_show"]
    assert kinds & unseen(uncabled).keys() == {"packet_loss", "routing"}
    assert kinds <= unseen(brief.analyze(tmp_path)["cannot_show"]).keys()


@pytest.mark.parametrize("counter", ["rx_pause_frames", "ecn_marks"])
def test_congestion_is_seen_in_part_with_no_paused_time(tmp_path, counter):
    field = Field(hosts=4, interval=300, hours=0.5)
    field.rate(counter)
    report = field.analyze(tmp_path)
    (gap,) = (each for each in report["cannot_show"] if each["kind"] == "congestion")
    assert gap["partly"]
    assert gap in live_gaps(field.run().last)
    (line,) = (x for x in cannot_show_lines(report, report["links"]) if "congestion" in x)
    assert line.startswith("This input shows congestion only in part")
    assert "how long ports were paused" in line


def about(field, kind, **run):
    return [x for x in live_gaps(field.run(**run).last) if x["kind"] == kind]


@pytest.mark.parametrize("interval", [60, 300])
@pytest.mark.parametrize("value", ["corrected_bits", "raw_ber"])
def test_a_value_that_stops_coming_is_a_gap_again(interval, value):
    field = Field(hosts=4, interval=interval, hours=1.3)
    readings = field.gauge(value, 1e-9) if value == "raw_ber" else field.with_fec().totals[value]
    readings[field.during(10), field.ends("h1")] = np.nan
    readings[field.during(10), field.port("h2:mlx5_0")] = np.nan
    readings[field.during(10, 60), field.ends("h3")] = np.nan  # These come back.
    readings[field.during(70), field.ends("h4")] = np.nan  # These are only late so far.
    whole, one_end = about(field, "ber_drift", restart_at=30)
    assert (whole["links"], one_end["links"], one_end["partly"]) == (2, 1, True)
    assert "stopped coming" in whole["reason"]


def test_a_full_counter_is_a_gap_unless_another_value_stands_in():
    field = Narrow(hosts=4, interval=300, hours=0.3).with_fec()
    field.totals["corrected_bits"][2:, field.ends("h1")] += FULL
    assert unseen(about(field, "ber_drift")) == {"ber_drift": 2}
    field.gauge("raw_ber", 1e-9)
    assert about(field, "ber_drift") == []


def test_one_end_is_enough_to_count_downs():
    field = Field(hosts=4, interval=300, hours=1)
    field.totals["link_downs"][2:, field.ports("h1")] = np.nan
    assert about(field, "flap") == []
