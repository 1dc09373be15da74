"""An engine that is stopped and started again says what one that never stopped would say."""

import json
from dataclasses import replace

import pytest

from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.scenario import Scenario
from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.job import Outcome
from fabwatch.model.snapshot import Inputs, SourceHealth
from fabwatch.model.topology import Port
from tests.support.rig import HALF, START, Rig, job, restarted, rules

INTERVAL = 180
EVENTS = (
    *("flap", "link_down", "degraded", "ber_drift", "link_errors", "optics", "congestion"),
    *("discards", "timeouts", "silent_loss", "weak_module", "reboot", "burst", "warm_room"),
    *("clear_counters", "lost_samples", "shutdown", "bounce", "spike", "retrain"),
)


def told(snapshot, events):
    return (
        sorted((event.incident.id, event.type, event.incident.key) for event in events),
        [incident.to_json() for incident in snapshot.incidents],
        [run.timeline_json() for run in snapshot.jobs],
        snapshot.impact.to_json(),
    )


@pytest.mark.slow
@pytest.mark.parametrize("fabric", ["small", "roce"])
def test_restarts_change_nothing_in_a_run_with_every_kind_of_fault(fabric):
    faults = [{"kind": kind, "start": f"{75 + 7 * n}m"} for n, kind in enumerate(EVENTS)]
    scenario = Scenario.model_validate({"fabric": fabric, "interval": INTERVAL, "fault": faults})
    emulator = Emulator(scenario, 1, START)
    inputs, settings = (
        Inputs(emulator.fabric.topology, emulator.jobs),
        rules(incident={"clear_after": 0}),
    )
    steady, stopped, kinds = Engine(settings, INTERVAL), Engine(settings, INTERVAL), set()
    for step in range(100):
        batch = emulator.sample(START + step * INTERVAL)
        expected, found = (each.step(batch.time, [batch], inputs) for each in (steady, stopped))
        assert json.dumps(told(*found), indent=0) == json.dumps(told(*expected), indent=0), step
        kinds |= {each.kind for incident in found[0].incidents for each in incident.findings}
        if step % 11 == 4:
            stopped = restarted(stopped, found[0], Engine(settings, INTERVAL))
    assert kinds >= {"flap", "link_down", "degraded", "ber_drift", "optics", "congestion"}


def test_a_bounce_while_it_was_away_joins_the_one_before():
    rig = Rig().step()
    rig.bounce("l0:1")
    rig.step(2).restart().bounce("l0:1")
    rig.now += 600
    assert rig.step(2).pages == [("opened", "flap")]
    assert rig.incident.id == 1
    assert rig.incident.lead.evidence["downs"] == 2


def test_with_its_checkpoint_lost_it_still_opens_no_second_incident():
    rig = Rig(jobs=(job(),)).step()
    rig.plan = replace(rig.plan, links=tuple(x._replace(speed_gbps=400) for x in rig.plan.links))
    rig.set_link("l2:3", **HALF)
    before = rig.step(10).incident
    rig.engine = Engine(rig.rules, rig.interval)
    rig.engine.restore_incidents(rig.now, [before], before.id)
    after = rig.step(20).incident
    assert after.id == before.id
    assert after.key == before.key
    assert after.opened_at == before.opened_at
    assert rig.pages == [("opened", "degraded")]
    assert after.impact.gpu_hours_lost.expected == pytest.approx(512 * 3 / 13 * 29 / 60, rel=0.1)


def test_a_job_that_ends_while_it_is_away_keeps_its_story():
    running = job(name="caf\udce9", start=START)
    rig = Rig(jobs=(running,)).step()
    rig.bounce("l0:1")
    rig.step(2).restart()
    rig.jobs = (replace(running, end=rig.now + 1, outcome=Outcome.FAILED),)
    (run,) = rig.step().snapshot.jobs
    assert run.verdict.effect == "killed"
    assert len(run.bounces) == 1


def test_a_link_that_is_down_keeps_its_far_end_though_a_new_discovery_cannot_see_it():
    rig = Rig()
    rig.discovered, rig.plan = rig.plan, None
    rig.step().down("l0:1")
    key = rig.minutes(7).incident.key
    rig.restart().discovered = replace(rig.discovered, links=rig.discovered.links[1:])
    assert rig.minutes(10).incident.key == key
    assert len(rig.incident.ports) == 2
    assert rig.pages == [("opened", "link_down")]


def test_nodes_that_were_silent_stay_one_incident():
    rig = Rig()
    rig.sources = (SourceHealth("rig", START, START),)
    rig.step(2).silent = set(rig.ports_of("s1"))

    def answer():
        rig.sources = (replace(rig.sources[0], last_success=rig.now),)

    rig.minutes(10, answer).restart().sources = (SourceHealth("rig", rig.now),)
    assert rig.minutes(15, answer).pages == [("opened", "source_down")]


def test_what_a_source_that_is_gone_left_behind_is_dropped_after_a_day():
    rig = Rig()
    rig.discovered, rig.plan = rig.plan, None
    engine = rig.step(2).restart().engine

    def links(hours, name="eth0"):
        now = rig.now + 3600 * hours
        batch = Batch.from_rows(SourceInfo("other"), now, [Row(Port("h1", name), {}, {"up": 1})])
        return len(engine.step(now, [batch], Inputs())[0].wiring.links)

    assert [links(hours) for hours in (0, 23, 25)] == [25, 25, 1]
    assert links(25.1, "mlx5_0") == 2
