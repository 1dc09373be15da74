"""What `analyze` and the daemon say that they cannot see."""

import pytest

from fabwatch.engine.coverage import live_gaps
from fabwatch.offline.verdict import cannot_show_lines
from tests.support.field import Field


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
