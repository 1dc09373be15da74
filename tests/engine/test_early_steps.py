"""Steps between sweeps, which hold only the states and downs of a few links."""

import numpy as np
import pytest

from fabwatch.model.batch import QuickBatch, Row, SourceInfo
from fabwatch.model.catalogue import lookup
from fabwatch.model.snapshot import Inputs
from tests.support.rig import Rig, job, port

LINK, OTHER = "h1:mlx5_0", "h4:mlx5_3"


def early(rig, seconds, link=LINK):
    """Step on a quick batch of the link's host, that long after the last sweep."""
    rows = []
    for name in (end for x in rig.ports_of(link.partition(":")[0]) for end in rig.ends(x)):
        if name not in rig.silent:
            rows.append(row := Row(port(name)))
            row.count(lookup("link_downs"), rig.counters[name]["link_downs"])
            row.gauges = dict(rig.gauges[name]) if name in rig.ends(link) else {}
    batch = QuickBatch.from_rows(SourceInfo("rig"), rig.now + seconds, rows)
    rig.snapshot, events = rig.engine.step(batch.time, [batch], Inputs(rig.plan, rig.jobs))
    rig.events += events


def bounced_once(interval=10):
    rig = Rig(interval=interval).step(2)
    rig.bounce(LINK)
    return rig.step(8)


def test_a_second_bounce_pages_at_once_and_the_sweep_does_not_count_it_again():
    rig = bounced_once()
    rig.bounce(LINK)
    early(rig, 1)
    assert rig.pages == [("opened", "flap")]
    assert rig.step(3).incident.lead.evidence["downs"] == 2
    assert rig.snapshot.bad_readings.get("rig", {}) == {}


def test_one_bounce_pages_no_one_however_often_it_is_read():
    rig = Rig(interval=10).step(2)
    rig.down(LINK)
    for second in range(1, 10):
        if second == 6:
            rig.up(LINK)
        early(rig, second)
    assert rig.step(3).open == [("flap", "info")]
    assert rig.incident.lead.evidence["downs"] == 1


def test_a_link_that_stays_down_is_judged_when_it_is_read_again_after_the_wait():
    rig = bounced_once(interval=60)
    rig.down(LINK)
    early(rig, 1)
    assert (rig.pages, len(rig.snapshot.down_links)) == ([], 1)
    early(rig, 11)
    assert rig.pages == [("opened", "flap")]


def test_a_relapse_is_not_excused_by_a_state_that_was_last_read_while_the_repair_settled():
    rig = bounced_once()
    rig.bounce(LINK)
    rig.step().tell("repaired").step(11)
    rig.set_link(LINK, up=np.nan)
    rig.step(3).down(LINK)
    early(rig, 1)
    rig.up(LINK)
    early(rig, 6)
    assert rig.incident.repair.state == "failed"


def test_another_links_step_does_not_judge_the_first_down_of_a_reboot():
    rig = bounced_once(interval=60)
    rig.down(LINK)
    early(rig, 1)
    for name in rig.ports_of("h1")[1:]:
        rig.down(name)
    rig.silent.update(rig.ports_of("h1"))
    early(rig, 30, OTHER)
    rig.step(2).power_on("h1")
    assert rig.step(3).pages == []


@pytest.mark.parametrize("restarts", [False, True])
def test_the_errors_of_training_are_excused_though_they_come_with_the_next_sweep(restarts):
    rig = Rig(interval=10).step(2)
    for _ in range(5):
        rig.bounce(LINK)
        rig.add(LINK, symbol_errors=5000)
        early(rig, 1)
        (rig.restart() if restarts else rig).step()
    assert [x.kind for x in rig.step(3).incident.findings] == ["flap"]


def test_early_steps_change_nothing_that_is_found_or_charged_on_other_links():
    def run(is_interrupted):
        jobs = (job(nodes=("h2", "h3", "h4")),)
        rig, seen = Rig(interval=10, jobs=jobs, congestion={"hold": 60}), []
        rig.load(0.5)
        rig.step(3).set_link("h2:mlx5_1", lanes=2, speed_gbps=200)
        rig.rate("h3:mlx5_2", symbol_errors=50)
        for name in ("l3:4", "s1:4", "s2:4", "h2:mlx5_3"):
            rig.rate(name, tx_stall_seconds=0.5)
            rig.load(0.2, [name])
        for _ in range(18):
            for second in (1, 9) if is_interrupted else ():
                early(rig, second)
                assert not rig.snapshot.unseen_ports.size + rig.snapshot.silent_ports.size
            seen.append(sorted(rig.step().open))
        return seen, rig.snapshot

    (expected, plain), (seen, interrupted) = run(False), run(True)
    assert {kind for kind, _ in expected[-1]} == {"degraded", "link_errors", "congestion"}
    assert seen == expected
    assert np.array_equal(interrupted.load, plain.load)
    lost = interrupted.impact.gpu_hours_lost.expected
    assert lost == pytest.approx(plain.impact.gpu_hours_lost.expected, rel=0.05)
