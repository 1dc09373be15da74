"""A crash between any two writes, or an exception in any part, loses and doubles nothing."""

import asyncio
import math
import random
import sqlite3
from collections import Counter
from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fabwatch.engine.detectors.degraded import DegradedDetector
from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.controls import Command, Remark
from fabwatch.model.incident import Incident
from fabwatch.model.log_line import LineType
from fabwatch.model.snapshot import DaemonHealth, Inputs
from fabwatch.util.errors import FabwatchError
from fabwatch_exporters.metrics.exposition import Exposition, MetricsSettings
from tests.engine.test_log_lines import LogsOnly, log
from tests.support.host_clock import Host
from tests.support.monitoring import Driven, monitoring
from tests.support.receivers import Service
from tests.support.rig import HALF, Rig, job, port

LINKS = [f"l{leaf}:{host}" for leaf in range(4) for host in range(1, 5)]
PRICED = {"impact": {"price_per_gpu_hour": 2}}


def stored_bounces(monitor):
    counts = Counter()
    for event in monitor.records.link_events(0, math.inf):
        (leaf,) = (x for x in event["ports"] if x["node"].startswith("l"))
        counts[f"{leaf['node']}:{leaf['port']}"] += event["times"]
    return counts


def checkpoint(monitor, due):
    monitor.checkpoint.is_due = lambda changed: due


def inputs(rig):
    return Inputs(rig.plan, rig.jobs)


async def started(rig, folder, **keys):
    """With one checkpoint, and no other to come."""
    monitor = Driven(rig, folder, **keys)
    checkpoint(monitor, True)
    await monitor.steps(2)
    checkpoint(monitor, False)
    return monitor


async def test_a_checkpoint_between_a_sample_and_its_step_doubles_no_bounce(tmp_path):
    rig = Rig()
    monitor = await started(rig, tmp_path)
    rig.bounce("l0:1")
    rig.now += 60
    sample = rig.batch()
    rig.now += 1
    checkpoint(monitor, True)
    await monitor.step([], inputs(rig))
    checkpoint(monitor, False)
    await monitor.step([sample], inputs(rig))
    assert stored_bounces(monitor) == {"l0:1": 1}
    monitor.crash()
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(2)
        assert stored_bounces(monitor) == {"l0:1": 1}


async def test_a_bounce_that_no_counter_shows_any_more_outlives_a_crash(tmp_path):
    rig = Rig()
    monitor = await started(rig, tmp_path)
    rig.bounce("l0:1")
    await monitor.steps(2)
    before = monitor.records.link_events(0, math.inf)
    monitor.crash()
    for end in rig.ends("l0:1"):
        rig.counters[end]["link_downs"] = 1
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(2)
        assert monitor.records.link_events(0, math.inf) == before != []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
async def test_each_bounce_is_stored_once_wherever_crashes_and_full_disks_fall(tmp_path, seed):
    draw, rig, bounced = random.Random(seed), Rig(), Counter()
    monitor, samples = await started(rig, tmp_path), []

    def full(*statements):
        raise sqlite3.OperationalError("database or disk is full")

    for _ in range(60):
        for link in draw.sample(LINKS, draw.randrange(3)):
            rig.bounce(link)
            bounced[link] += 1
        rig.now += 20
        if not samples and draw.random() < 0.8:
            samples = [rig.batch()]
        rig.now += 1
        checkpoint(monitor, draw.random() < 0.3)
        vars(monitor._database).pop("_write", None)
        if draw.random() < 0.2:
            monitor._database._write = full
        late = draw.random() < 0.4
        await monitor.step([] if late else samples, inputs(rig))
        samples = samples if late else []
        if draw.random() < 0.25:
            monitor.crash()
            monitor, samples = Driven(rig, tmp_path), []
    vars(monitor._database).pop("_write", None)
    await monitor.steps(3)
    assert stored_bounces(monitor) == bounced
    await monitor.close()


class Scraper:
    """Fails if a counter falls, other than a port's to 0 or a group's at a start."""

    def __init__(self):
        self.highest = {}

    def scrape(self, monitor):
        health = DaemonHealth("1", "default", 60, 0.1)
        text = Exposition(MetricsSettings()).render(monitor.snapshot, health).decode()
        families = (x for x in text_string_to_metric_families(text) if x.type == "counter")
        for sample in (each for family in families for each in family.samples):
            key = sample.name, *sample.labels.values()
            if not (sample.name.startswith("fabwatch_port_") and sample.value == 0):
                assert sample.value >= self.highest.get(key, 0) * (1 - 1e-12), key
            self.highest[key] = sample.value


@pytest.mark.slow
async def test_no_counter_falls_after_a_crash(tmp_path):
    rig, scraper = Rig(jobs=(job(),)), Scraper()
    rig.load(0.5)
    monitor = await started(rig, tmp_path, rules=PRICED)
    rig.set_link("l0:1", **HALF)
    rig.down("l0:4")
    for life in range(3):
        for step in range(6):
            rig.add("l1:1", symbol_errors=1)
            checkpoint(monitor, step == 2)
            await monitor.steps()
            scraper.scrape(monitor)
        lost = scraper.highest["fabwatch_gpu_lost_seconds_total",]
        monitor.crash()
        rig.counters["l2:2"] = dict.fromkeys(rig.counters["l2:2"], 0)
        rig.now += 600 * life
        monitor = Driven(rig, tmp_path, rules=PRICED)
        scraper.scrape(monitor)
        await monitor.step([], inputs(rig))
        scraper.scrape(monitor)
    await monitor.steps(6)
    scraper.scrape(monitor)
    await monitor.close()
    assert scraper.highest["fabwatch_gpu_lost_seconds_total",] > lost
    moved = {name.removeprefix("fabwatch_") for (name, *_), x in scraper.highest.items() if x}
    assert moved >= {
        *("gpu_lost_bound_seconds_total", "gpu_lost_by_cause_seconds_total", "money_lost_total"),
        *("incident_gpu_lost_seconds_total", "workload_gpu_lost_seconds_total"),
        *("gpu_stranded_seconds_total", "seen_seconds_total", "port_tx_bytes_total"),
    }


@pytest.mark.slow
async def test_a_new_price_applies_only_to_what_is_lost_from_then_on(tmp_path):
    rig, scraper, totals = Rig(jobs=(job(),)), Scraper(), []
    await (await started(rig, tmp_path)).close()
    rig.set_link("l0:1", **HALF)
    for price in (4, 1):
        monitor = Driven(rig, tmp_path, rules={"impact": {"price_per_gpu_hour": price}})
        scraper.scrape(monitor)
        await monitor.steps(5)
        scraper.scrape(monitor)
        totals.append(monitor.snapshot.impact.gpu_hours_lost.expected)
        await monitor.close()
    (money,) = (x for key, x in scraper.highest.items() if key[0] == "fabwatch_money_lost_total")
    assert money == pytest.approx(4 * totals[0] + (totals[1] - totals[0]))
    assert 0 < totals[0] < totals[1]


def failing(monitor):
    found = (x for x in monitor.snapshot.incidents if "parts" in x.lead.evidence)
    return [part for x in found if not x.cleared_at for part in x.lead.evidence["parts"]]


def bad_batch(now):
    batch = Batch.from_rows(SourceInfo("odd"), now, [Row(port("x:1"), gauges={"up": 1})])
    return replace(batch, gauges={"up": np.ones(3, np.float32)})


@pytest.mark.slow
async def test_a_batch_that_raises_costs_only_its_own_source(tmp_path, caplog):
    rig = Rig()
    for life in range(2):
        monitor = await started(rig, tmp_path)
        for _ in range(3):
            rig.bounce("l0:1")
            rig.now += 60
            await monitor.step([rig.batch(), bad_batch(rig.now)], inputs(rig))
            assert monitor.snapshot.time == rig.now
            assert failing(monitor) == ["reading source odd"]
        assert stored_bounces(monitor) == {"l0:1": 3 * (life + 1)}
        assert "flap" in {each.kind for each in monitor.snapshot.incidents}
        monitor._stepper.filter._retry_at = 0
        await monitor.step([replace(bad_batch(rig.now), gauges={})], inputs(rig))
        assert failing(monitor) == []
        await monitor.close()
    assert caplog.text.count("Traceback") == 2


async def test_a_rollback_loses_and_doubles_no_log_line(tmp_path):
    rig = LogsOnly()
    monitor = Driven(rig, tmp_path)
    for due, is_bad in ((True, False), (False, False), (False, True), (False, True)):
        checkpoint(monitor, due)
        log(rig, LineType.LINK_DOWN, "l0:1", 1)
        log(rig, LineType.LINK_UP, "l0:1", 3)
        rig.now += 60
        monitor._stepper.filter.skipped.clear()
        await monitor.step([*rig.batches(), *[bad_batch(rig.now)] * is_bad], inputs(rig))
    rig.now += 60
    await monitor.step([], inputs(rig))  # A logged down is judged a step later.
    (flap,) = (each for each in monitor.snapshot.incidents if each.kind == "flap")
    assert flap.lead.evidence["downs"] == 4
    assert stored_bounces(monitor) == {"l0:1": 4}
    assert failing(monitor) == ["reading source odd"]
    await monitor.close()


def raise_if(monkeypatch, owner, name, condition=lambda *arguments: True):
    real = getattr(owner, name)

    def faulty(*arguments, **options):
        if condition(*arguments):
            raise ZeroDivisionError("a bug")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, faulty)


async def test_a_detector_that_raises_is_logged_once_and_stops_no_other(
    tmp_path, monkeypatch, caplog
):
    rig = Rig()
    async with monitoring(rig, tmp_path) as monitor:
        raise_if(monkeypatch, DegradedDetector, "update")
        await monitor.steps()
        rig.bounce("l0:1", 3)
        await monitor.steps(2)
    assert sorted(each.kind for each in monitor.snapshot.incidents) == ["flap", "source_down"]
    assert failing(monitor) == ["degraded"]
    assert caplog.text.count("Traceback") == 1


async def test_jobs_that_raise_are_left_out(tmp_path, monkeypatch):
    rig = Rig(jobs=(job(),))
    raise_if(monkeypatch, Engine, "step", lambda engine, now, batches, given: given.jobs)
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(2)
    assert failing(monitor) == ["reading jobs"]
    assert len(monitor.snapshot.wiring.links) == 24


async def test_a_command_that_raises_is_refused(tmp_path, monkeypatch):
    rig = Rig()
    monitor = await started(rig, tmp_path)
    rig.bounce("l0:1", 3)
    await monitor.steps(2)
    raise_if(monkeypatch, Engine, "step", lambda engine, now, batches, given: given.commands)
    with pytest.raises(FabwatchError, match="was not done"):
        await monitor.command(Command("repaired", 1, Remark(rig.now)))
    await monitor.steps(2)
    (flap,) = (each for each in monitor.snapshot.incidents if each.kind == "flap")
    assert flap.id == 1
    assert flap.state == "open"
    assert stored_bounces(monitor) == {"l0:1": 3}
    await monitor.close()


async def test_a_command_succeeds_with_a_sweep_waiting_behind_it(tmp_path):
    rig = Rig()
    monitor = await started(rig, tmp_path)
    rig.bounce("l0:1", 3)
    await monitor.steps(2)
    await asyncio.gather(monitor.command(Command("repaired", 1, Remark(rig.now))), monitor.steps())
    assert [each.is_testing_repair for each in monitor.snapshot.resolved] == [True]
    await monitor.close()


@pytest.mark.slow
async def test_state_from_which_every_step_raises_is_set_aside(tmp_path, monkeypatch):
    rig = Rig()
    await (await started(rig, tmp_path)).close()
    real = Engine.sync_state

    def sync_state(engine, codec):
        real(engine, codec)
        engine.poisoned = codec.value("poisoned", bool, getattr(engine, "poisoned", False))

    monkeypatch.setattr(Engine, "sync_state", sync_state)
    monitor = Driven(rig, tmp_path)
    await monitor.steps()
    monitor._stepper._engine.poisoned = True
    await monitor.close()
    raise_if(monkeypatch, Engine, "step", lambda engine, *_: getattr(engine, "poisoned", False))
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps()
        rig.bounce("l0:1", 3)
        await monitor.steps(2)
    assert [each.kind for each in monitor.snapshot.incidents] == ["flap"]
    assert len(list(tmp_path.glob("engine.npz.damaged-*"))) == 1


@pytest.mark.slow
async def test_an_incident_that_cannot_be_restored_does_not_stop_the_start(
    tmp_path, monkeypatch, caplog
):
    rig = Rig()
    monitor = await started(rig, tmp_path)
    rig.bounce("l0:1", 3)
    await monitor.steps(2)
    rig.set_link("l1:2", **HALF)
    await monitor.steps(3)
    await monitor.close()
    raise_if(
        monkeypatch,
        Engine,
        "restore_incidents",
        lambda _, now, some, *more: 1 in [x.id for x in some],
    )
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps()
    assert {x.kind: x.id for x in monitor.snapshot.incidents} == {"degraded": 2, "flap": 3}
    assert "restoring incident 1 failed" in caplog.text


@pytest.mark.slow
async def test_while_no_step_can_succeed_it_waits_and_keeps_its_state(tmp_path, monkeypatch):
    rig = Rig()
    monitor = await started(rig, tmp_path)
    raise_if(monkeypatch, Engine, "step")
    rig.bounce("l0:1", 3)
    await monitor.steps(2)
    assert monitor.stalled
    monkeypatch.undo()
    await monitor.steps(2)
    assert monitor.stalled is False
    assert stored_bounces(monitor) == {"l0:1": 3}
    await monitor.close()


async def test_a_daemon_whose_steps_all_fail_gives_that_as_the_reason(tmp_path, monkeypatch):
    host = Host(tmp_path)
    async with host.running():
        raise_if(monkeypatch, Engine, "step")
        await host.run(10)
        with pytest.raises(FabwatchError, match="fails in every step"):
            host.daemon.published.require_fresh()


@pytest.mark.parametrize(
    ("part", "owner", "name"),
    [
        ("recording history", "history", "offer"),
        ("saving the checkpoint", "_stepper", "_gather"),
        ("publishing a step", None, "_on_snapshot"),
        ("storing link events", "records.bounces", "rows"),
    ],
)
async def test_a_part_that_raises_is_named_and_alerts_go_on(
    tmp_path, monkeypatch, part, owner, name
):
    rig = Rig()
    with Service() as hook:
        async with monitoring(rig, tmp_path, {"type": "webhook", "url": hook.url}) as monitor:
            checkpoint(monitor, True)
            raise_if(monkeypatch, attrgetter(owner)(monitor) if owner else monitor, name)
            await monitor.steps()
            rig.bounce("l0:1", 3)
            await monitor.steps(2)
            await monitor.delivered()
    assert failing(monitor) == [part]
    assert sorted(body["incident"]["kind"] for body in hook.bodies) == ["flap", "source_down"]


async def test_an_incident_that_cannot_be_stored_does_not_hold_up_the_others(tmp_path, monkeypatch):
    rig = Rig()
    raise_if(monkeypatch, Incident, "to_json", lambda incident: incident.kind == "flap")
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps()
        rig.bounce("l0:1", 3)
        rig.set_link("l1:2", **HALF)
        await monitor.steps(3)
        kinds = {each["kind"] for each in monitor.records.incidents_between(0, math.inf)}
    assert kinds == {"degraded", "source_down"}
