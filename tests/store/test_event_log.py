"""The event log keeps everything once, in order, whatever happens to the daemon."""

import math
import random
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from fabwatch.engine.engine import Engine
from fabwatch.model.controls import Command, Remark, Silence
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.state_codec import StateCodec
from fabwatch.store import database
from fabwatch.store.database import Database
from fabwatch.store.event_log import EventLog
from fabwatch.store.records import KEPT_FOR
from fabwatch.util.units import DAY, HOUR
from tests.support.event_log import stored_entries
from tests.support.host_clock import Host
from tests.support.monitoring import Driven, monitoring
from tests.support.rig import HALF, START, Rig, port


def whole_log(monitor, *types):
    return stored_entries(monitor.records, types or EntryType)


def fail_writes(monitor):
    def full(*statements):
        raise sqlite3.OperationalError("database or disk is full")

    monitor._database._write = full


async def flapping(rig, folder):
    """Return a monitor with incident 1 on l0:1, and a checkpoint from before it."""
    monitor = Driven(rig, folder)
    await monitor.steps()
    monitor.checkpoint.is_due = lambda changed: False
    rig.bounce("l0:1", 3)
    await monitor.steps(2)
    return monitor


@pytest.mark.slow
async def test_a_timeline_has_every_note_and_silence_in_order_after_a_restart(tmp_path):
    rig = Rig()
    monitor = await flapping(rig, tmp_path)
    await monitor.command(Command("ack", 1, Remark(rig.now, "ana", "DO NOT reseat")))
    await monitor.command(Command("ack", 1, Remark(rig.now, "bo", "On my way")))
    quiet = Silence(0, rig.now, rig.now + HOUR, Remark(rig.now, "cy", "Known"), kinds=("flap",))
    await monitor.add_silence(replace(quiet, incident=1))
    await monitor.add_silence(quiet)
    for _ in range(2):
        await monitor.end_silence(1, "di")
    await monitor.command(Command("repaired", 1, Remark(rig.now, "bo")))
    await monitor.close()
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps()
        timeline = monitor.records.timeline(1)
        assert monitor.records.timeline(2) == []
    assert [(each.type, each.by) for each in timeline] == [
        ("opened", None),
        ("acknowledged", "ana"),
        ("acknowledged", "bo"),
        ("silence_added", "cy"),
        ("silence_ended", "di"),
        ("repaired", "bo"),
        ("resolved", None),
    ]
    assert [each.text for each in timeline[1:4]] == ["DO NOT reseat", "On my way", "Known"]


async def test_a_note_survives_a_queue_that_overflows(tmp_path, monkeypatch):
    rig = Rig()
    monitor = await flapping(rig, tmp_path)
    monkeypatch.setattr(database, "_MAX_PENDING", 10)
    fail_writes(monitor)
    await monitor.command(Command("ack", 1, Remark(rig.now, "ana", "DO NOT reseat")))
    for at in range(100):
        monitor._database.write("link_events", {"link": "x", "at": at}, {})
    del monitor._database._write
    await monitor.steps()
    assert [each.text for each in whole_log(monitor, "acknowledged")] == ["DO NOT reseat"]
    await monitor.close()


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE events SET record = ''",
        "REPLACE INTO events (id, record) VALUES (1, '')",
        "INSERT INTO events (id) VALUES (1) ON CONFLICT DO UPDATE SET record = ''",
        "DELETE FROM events",
    ],
)
async def test_sqlite_refuses_to_overwrite_the_log(tmp_path, statement):
    await (await flapping(Rig(), tmp_path)).close()
    with (
        closing(sqlite3.connect(tmp_path / "fabwatch.db")) as connection,
        pytest.raises(sqlite3.IntegrityError, match="append-only"),
    ):
        connection.execute(statement)


def speed(time, name, before, after):
    ports, values = (port(name),), ({"speed_gbps": x} for x in (before, after))
    return LogEntry(time, EntryType.SPEED_CHANGED, None, None, ports, None, None, *values)


async def append(monitor, *entries):
    for row in monitor.records.event_log.rows_for(monitor.now(), entries):
        monitor._database.write(*row)
    await monitor._database.commit()


async def test_a_timeline_has_the_changes_to_its_ports_during_its_life(tmp_path):
    rig = Rig()
    early = speed(START, "l0:1", 1, 2)
    async with monitoring(rig, tmp_path) as monitor:
        await append(monitor, early)
    monitor = await flapping(rig, tmp_path)
    during, misdated = speed(rig.now, "l0:1", 2, 3), speed(START - DAY, "h1:mlx5_0", 2, 3)
    await append(monitor, during, speed(rig.now, "l0:2", 1, 2), misdated)
    await monitor.command(Command("repaired", 1, Remark(rig.now)))
    await append(monitor, speed(rig.now + 1, "l0:1", 3, 4))
    assert [x for x in monitor.records.timeline(1) if x.incident is None] == [during, misdated]
    await monitor.close()


async def test_retention_spares_the_timelines_of_stored_incidents(tmp_path):
    rig = Rig()
    monitor = await flapping(rig, tmp_path)
    await monitor.command(Command("repaired", 1, Remark(rig.now)))
    rig.set_link("l1:2", **HALF)
    await monitor.steps(3)
    await append(monitor, speed(rig.now, "l1:2", 1, 2), speed(rig.now, "l0:1", 1, 2))
    later = rig.now + KEPT_FOR + DAY
    recent, misdated = speed(later, "l2:1", 1, 2), speed(START, "l2:1", 2, 3)
    await append(monitor, recent, misdated)
    timeline = monitor.records.timeline(2)
    monitor.records.put(later, ())
    await monitor._database.commit()
    assert monitor.records.timeline(1) == []
    assert monitor.records.timeline(2) == timeline
    assert whole_log(monitor) == [*timeline, recent, misdated]
    orphans = "SELECT * FROM event_ports WHERE event NOT IN (SELECT id FROM events)"
    assert monitor._database.rows(orphans) == []
    monitor.crash()


def cabling(kind, peer):
    return LogEntry(START, EntryType(f"link_{kind}"), ports=(port("a:1"), port(peer)))


def master(before, after):
    return LogEntry(START, EntryType.MASTER_CHANGED, before={"lid": before}, after={"lid": after})


def modules(**serials):
    after = {"modules": [{"port": name, "serial": x} for name, x in serials.items()]}
    return LogEntry(START, EntryType.MODULE_REPLACED, after=after)


def firmware(of, before, after, *names):
    versions = {
        name: {"of": of, "firmware": x} for name, x in (("before", before), ("after", after))
    }
    return LogEntry(START, EntryType.FIRMWARE_CHANGED, ports=tuple(map(port, names)), **versions)


def speeds(before, after):
    return speed(START, "a:1", before, after)


@pytest.mark.parametrize(
    ("logged", "reported", "new"),
    [
        ([speeds(4, 2)], speeds(4, 2), []),
        ([speeds(4, 2), speeds(2, 1)], speeds(4, 1), []),
        ([speeds(4, 2)], speeds(4, 1), [speeds(2, 1)]),
        ([speeds(4, 2), speeds(2, 4)], speeds(4, 2), [speeds(4, 2)]),
        ([cabling("added", "b:1"), cabling("recabled", "c:1")], cabling("added", "c:1"), []),
        (
            [cabling("recabled", "b:1"), cabling("recabled", "c:1")],
            cabling("recabled", "b:1"),
            [cabling("recabled", "b:1")],
        ),
        ([master(1, 2), master(8, 9), master(2, 3)], master(1, 3), []),
        ([master(1, 2), master(2, 1)], master(1, 2), [master(1, 2)]),
        ([modules(a="S1"), modules(b="S2")], modules(a="S1", b="S2"), []),
        ([modules(a="S1")], modules(b="S2"), [modules(b="S2")]),
        ([firmware("switch", "1", "2", "a:1")], firmware("switch", "1", "2", "a:1", "a:2"), []),
        (
            [firmware("adapter", "1", "2", "a:1"), firmware("module", "5", "6", "a:1")],
            firmware("adapter", "1", "3", "a:1"),
            [firmware("adapter", "2", "3", "a:1")],
        ),
    ],
)
async def test_after_a_restore_only_what_the_log_lacks_is_added(tmp_path, logged, reported, new):
    with closing(Database(tmp_path)) as store:
        arrays = {}
        # The daemon crashes twice. Its second life saves before the source has reported again.
        for entries in (logged, [], [reported]):
            log = EventLog(store)
            log.sync_state(StateCodec(arrays, loading=True))
            log.resume(START)
            log.sync_state(StateCodec(arrays, loading=False))
            for row in log.rows_for(START, entries):
                store.write(*row)
            await store.commit()
        assert store.records(LogEntry, "SELECT record FROM events ORDER BY id") == logged + new


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_no_crash_rollback_reload_or_full_disk_doubles_or_loses_an_entry(
    tmp_path, monkeypatch, seed
):
    draw, rig, step, failures = random.Random(seed), Rig(), Engine.step, []

    def sometimes_failing(*arguments):
        result = step(*arguments)
        if failures:
            raise failures.pop()
        return result

    monkeypatch.setattr(Engine, "step", sometimes_failing)
    monitor = await flapping(rig, tmp_path)
    links = [f"l{leaf}:{leaf + 1}" for leaf in (1, 2, 3)] + ["l1:51", "l2:52", "l3:1"]
    for link in links:
        monitor.checkpoint.is_due = lambda changed: draw.random() < 0.2
        if draw.random() < 0.4:
            fail_writes(monitor)
        rig.set_link(link, **HALF)
        await monitor.steps(4)
        if draw.random() < 0.3:
            await monitor.command(Command("ack", 1, Remark(rig.now, link)))
        fault = draw.choice(["crash", "crash", "rollback", "reload"])
        if fault == "crash":
            monitor.crash()
            monitor = Driven(rig, tmp_path)
        elif fault == "rollback":
            failures.append(ZeroDivisionError())
        else:
            await monitor.reconfigure(monitor.config, monitor._stepper.sources)
        await monitor.steps(4)
        vars(monitor._database).pop("_write", None)
    await monitor.steps()
    changes = Counter(frozenset(map(str, x.ports)) for x in whole_log(monitor, "speed_changed"))
    assert changes == {frozenset(rig.ends(link)): 1 for link in links}
    stored = [each["id"] for each in monitor.records.incidents_between(0, math.inf)]
    assert sorted(each.incident for each in whole_log(monitor, "opened")) == stored
    notes = [each.by for each in whole_log(monitor, "acknowledged")]
    assert len(notes) == len(set(notes))
    await monitor.close()


@pytest.mark.slow
async def test_an_incident_that_cleared_just_before_a_crash_clears_once(tmp_path):
    rig = Rig()
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps()
        rig.set_link("l1:2", **HALF)
        await monitor.steps(4)
    monitor = Driven(rig, tmp_path)
    await monitor.steps()
    rig.set_link("l1:2", lanes=4, speed_gbps=400)
    while not monitor.snapshot.incidents[0].cleared_at:
        await monitor.steps()
    monitor.crash()
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(2)
        types = [each.type for each in monitor.records.timeline(1) if each.incident]
    assert types == ["opened", "cleared"]


@pytest.mark.slow
@pytest.mark.parametrize("jump", [730 * DAY, -730 * DAY])
async def test_a_clock_jump_doubles_and_loses_no_entry(tmp_path, jump):
    host = Host(tmp_path)
    async with host.running():
        await host.gather_a_past()
        past = whole_log(host.monitor)
        host.error = jump
        await host.run(90)
        host.adapters.train(3, 2)
        await host.run(60)
        host.error = 0
        await host.run(180)
        later = whole_log(host.monitor)[len(past) :]
        assert whole_log(host.monitor)[: len(past)] == past
    changes = [each.ports[0].port for each in later if each.type == "speed_changed"]
    assert changes == ["mlx5_3"]
