"""A folder from an older release opens whole, and a migration that fails harms nothing."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from fabwatch.model.alert import Alert
from fabwatch.model.controls import Silence
from fabwatch.model.incident import Incident
from fabwatch.model.state_codec import StateCodec, decode, encode
from fabwatch.model.topology import Port
from fabwatch.store import migrations
from fabwatch.store.checkpoint import Checkpoint
from fabwatch.store.database import Database
from fabwatch.store.history.history import History
from fabwatch.store.history.settings import HistorySettings
from fabwatch.store.records import Records
from fabwatch.util.errors import FabwatchError
from tests.store import format_1
from tests.support.event_log import stored_entries
from tests.support.monitoring import Driven, monitoring
from tests.support.processes import need
from tests.support.receivers import Service
from tests.support.rig import START, port

RELEASED = Path(__file__).with_name("b408a0f")
TABLES = ("incidents", "link_events", "runs", "totals", "silences", "outbox", "told")
# A finding's `action` is now built from its remedy, and a repair's test counts each link's seconds.
REPLACED = {"action", "seconds"}
LATEST = len(migrations.DATABASE)


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(RELEASED, tmp_path / "state"))


def query(folder, text, *values):
    with closing(sqlite3.connect(folder / "fabwatch.db")) as connection, connection:
        return connection.execute(text, values).fetchall()


def version(folder):
    return query(folder, "PRAGMA user_version")[0][0]


def holds(new, old):
    """Whether `new` has every value of `old`. Objects and named tuples may have gained fields."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], old[name]) for name in old.keys() - REPLACED)
    if isinstance(old, list):
        return len(new) >= len(old) and all(map(holds, new, old))
    return new == old or repr(new) == repr(old) == "nan"


def contents(folder):
    def parsed(cell):
        return json.loads(cell) if str(cell).startswith("{") else cell

    return {
        table: [[*map(parsed, row)] for row in query(folder, f"SELECT * FROM {table}")]
        for table in TABLES
    }


def test_every_released_row_is_there_after_each_start(folder, caplog):
    released = contents(folder)
    assert all(released.values())
    for _ in range(2):
        Driven(format_1.rig_at_the_end(), folder).crash()
        for table, rows in released.items():
            columns = len(rows[0])  # A migration may add more.
            assert [row[:columns] for row in contents(folder)[table]] == rows, table
        assert version(folder) == LATEST
        assert query(folder, "SELECT count(*) FROM events") == [(10,)]
    assert not caplog.text


@pytest.mark.parametrize(
    ("table", "kind"), [("incidents", Incident), ("silences", Silence), ("outbox", Alert)]
)
def test_every_value_of_a_released_record_is_still_read(folder, table, kind):
    released = query(folder, f"SELECT record FROM {table}")
    Database(folder).close()
    for (old,), (new,) in zip(released, query(folder, f"SELECT record FROM {table}"), strict=True):
        record, expected = decode(kind, new), json.loads(old)
        for place, finding in enumerate(expected.get("findings", ())):
            assert record.findings[place].action == finding["action"]
        assert holds(json.loads(encode(kind, record)), expected)


def test_every_value_of_the_released_checkpoint_is_still_read(folder):
    """A part that is renamed would otherwise start afresh in silence."""
    monitor = Driven(format_1.rig_at_the_end(), folder)
    saved = monitor._stepper._gather(with_sources=True)
    monitor.crash()
    with np.load(RELEASED / "engine.npz") as released:
        names = [name for name in released if name.startswith("engine/")]
        names.remove("engine/congestion/usual/load.json")  # A median that is no longer used.
        assert set(names) <= saved.keys()
        names.remove("engine/profiles/due_at.json")  # Loading brings it forward on purpose.
        names.remove("engine/pricing/incidents.json")  # Its flags are no longer used.
        new, old = (
            json.loads(x["engine/pricing/incidents.json"].tobytes()) for x in (saved, released)
        )
        assert holds(new, {number: costs[:2] for number, costs in old.items()})
        for name in names:
            if name.endswith(".json"):
                new, old = (x[name].tobytes().splitlines() for x in (saved, released))
                assert holds([*map(json.loads, new)], [*map(json.loads, old)]), name
            else:
                np.testing.assert_array_equal(saved[name], released[name], name)


async def test_a_repair_that_was_being_tested_keeps_its_progress(folder):
    with np.load(folder / "engine.npz") as released:
        arrays = dict(released)
    migrations.update_arrays(
        arrays, "engine/repairs/trials", lambda trials: {"2": trials["2"] | {"seconds": 1e6}}
    )
    np.savez(folder / "engine.npz", **arrays)
    async with monitoring(format_1.rig_at_the_end(), folder) as monitor:
        await monitor.steps(4)  # For the first few minutes, the link counts as being worked on.
    assert monitor.snapshot.resolved[0].repair.state == "held"


def test_the_released_history_is_read(folder):
    history = History(folder / "history", HistorySettings())
    (chart,) = history.series([port("l0:1")], 0, 2e9)
    history.close()
    files = list(folder.glob("history/*.parquet"))
    assert history.bytes_used == sum(path.stat().st_size for path in files)
    assert len(chart["time"]) == len(pq.read_table(files, filters=[("port", "=", "l0:1")])) == 3
    assert set(chart["values"]["raw_ber"][1:]) == {1e-7}


async def test_the_released_folder_goes_on_where_it_stopped(folder):
    rig, queued = format_1.rig_at_the_end(), contents(folder)["outbox"]
    with Service() as hook:
        for _ in range(2):
            async with monitoring(rig, folder, {"type": "webhook", "url": hook.url}) as monitor:
                await monitor.steps()
                await monitor.delivered()
                found = {each.kind: each for each in monitor.snapshot.incidents}
                assert found.keys() == {"flap", "optics", "ber_drift"}
                assert found["flap"].acknowledged.comment == "DO NOT reseat"
                assert found["optics"].silenced_until
                assert monitor.snapshot.resolved[0].repair.state == "testing"
                assert monitor.snapshot.silences[0].report.verdict == "2 links as before"
                assert monitor.records.runs("short")[0]["verdict"] == "network"
    assert [body["event_id"] for body in hook.bodies] == [row[3]["id"] for row in queued]


def test_released_incidents_get_timelines(folder):
    with closing(Database(folder)) as database:
        flap, degraded, optics = (Records(database).timeline(x) for x in (1, 2, 3))
        silences = stored_entries(Records(database), ["silence_added"])
    assert [(x.type, x.by, x.text) for x in flap[1:]] == [("acknowledged", "ana", "DO NOT reseat")]
    assert [x.type for x in degraded] == ["opened", "acknowledged", "repaired", "resolved"]
    assert degraded[2].text == "Neues Kabel ✓"
    assert degraded[3].time == START + 31 * 300
    assert [(x.type, x.by) for x in optics] == [("opened", None), ("silence_added", "cy")]
    assert [x.after["maintenance"] for x in silences] == [True, False]


def test_an_incident_has_the_notes_of_one_that_the_release_merged_into_it(folder):
    merge = "json_set(record, '$.merged_into', 3, '$.resolved_at', ?)"
    query(folder, f"UPDATE incidents SET record = {merge} WHERE id = 1", START + 1e5)
    with closing(Database(folder)) as database:
        records = Records(database)
        records.event_log.load_notes([3])
        assert "DO NOT reseat" in [x.text for x in records.timeline(3)]
    assert "DO NOT reseat" in [x.comment for x in records.event_log.notes.by_incident[3]]


async def test_commits_do_not_wait_for_a_reader_that_blocks_the_upgrade(folder, monkeypatch):
    with closing(sqlite3.connect(folder / "fabwatch.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM incidents").fetchall()
        with monkeypatch.context() as patch:  # The start itself may wait.
            patch.setattr(sqlite3, "connect", partial(sqlite3.connect, timeout=0))
            database = Database(folder)
        monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, timeout=30))
        await database.commit()
        assert database.error.endswith("database is locked")  # And not the commit's timeout.
    with closing(database):
        await database.commit()
    assert database.error is None
    assert version(folder) == LATEST


def test_the_backfill_indexes_ports_by_guid_and_skips_a_damaged_row(folder):
    named = Port("old-name", "1", 0xB8599F0300FC6DE4, 1)
    change = "UPDATE incidents SET record = json_set(record, '$.ports[0]', json(?)) WHERE id = 1"
    query(folder, change, json.dumps(named))
    query(folder, "UPDATE incidents SET record = 'damaged' WHERE id = 2")
    with closing(Database(folder)) as database:
        indexed = "SELECT incident, type FROM events JOIN event_ports ON id = event WHERE port = ?"
        entries = database.rows(f"{indexed} ORDER BY id", named._replace(node="new").identity)
    assert entries == [(1, "opened"), (1, "acknowledged")]


def test_a_new_database_has_the_same_schema_as_a_migrated_one(folder, tmp_path):
    def schema(path):
        Database(path).close()
        return query(path, "SELECT type, name, sql FROM sqlite_master ORDER BY name")

    assert schema(tmp_path) == schema(folder)


async def test_a_new_column_takes_one_migration(folder, monkeypatch):
    def add_column(connection):
        connection.execute("ALTER TABLE silences ADD COLUMN origin TEXT")
        connection.execute(
            "UPDATE silences SET record = json_set(record, '$.origin', 'old')"
            " WHERE json_valid(record)"
        )

    query(folder, "UPDATE silences SET record = 'damaged' WHERE id = 1")
    monkeypatch.setattr(migrations, "DATABASE", [*migrations.DATABASE, add_column])
    with closing(Database(folder)) as database:
        database.write("silences", {"id": 3}, {"origin": "new"})
        await database.commit()
    rows = query(folder, "SELECT origin, record FROM silences")
    assert rows[0] == (None, "damaged")
    assert json.loads(rows[1][1])["origin"] == "old"
    assert rows[2] == ("new", None)


def test_a_migration_with_a_bug_leaves_the_last_format_whole(folder, monkeypatch):
    def faulty(connection):
        connection.execute("DELETE FROM incidents")
        connection.execute("SELECT nothing FROM nowhere")

    monkeypatch.setattr(migrations, "DATABASE", [*migrations.DATABASE, faulty])
    with pytest.raises(FabwatchError, match=f"is still whole, in format {LATEST}. Keep it"):
        Database(folder)
    assert version(folder) == LATEST
    assert query(folder, "SELECT count(*) FROM incidents") == [(4,)]


@pytest.mark.slow
def test_a_crash_in_a_migration_leaves_the_old_format_whole(folder):
    script = """
import os, pathlib, sys
from fabwatch.store import database, migrations
def crash(connection, real=migrations.DATABASE[1]):
    connection.execute("PRAGMA cache_size = 1")
    real(connection)
    os._exit(9)
migrations.DATABASE[1] = crash
database.Database(pathlib.Path(sys.argv[1]))
"""
    released = contents(folder)
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == 9
    assert version(folder) == 1
    assert contents(folder) == released
    Database(folder).close()
    assert query(folder, "SELECT count(*) FROM events") == [(10,)]


ON_A_SMALL_DISK = """
import asyncio, json, os, pathlib, shutil, subprocess, sys
from fabwatch.store.database import Database
source, disk = map(pathlib.Path, sys.argv[1:3])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", disk], check=True)

async def attempt(free):
    shutil.copytree(source, disk / "state")
    if free is None:
        subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    else:
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - free))
    database = Database(disk / "state")
    database.write("events", {}, {"at": 1, "ports": "[]"})
    counts = "SELECT (SELECT count(*) FROM incidents), (SELECT count(*) FROM events)"
    await database.commit()
    before = database.error, *database.rows(counts)
    subprocess.run(["mount", "-o", "remount,rw", disk], check=True)
    (disk / "ballast").unlink(missing_ok=True)
    await database.commit()
    print(json.dumps([before, (database.error, *database.rows(counts))]))
    database.close()
    shutil.rmtree(disk / "state")

for free in (None, 0, 4096, 12288, 36864):
    asyncio.run(attempt(free))
"""


@pytest.mark.parametrize("state", ["released", "migrated", "crashed"])
def test_on_a_full_or_read_only_disk_it_opens_whole_and_writes_later(folder, tmp_path, state):
    if state != "released":
        with closing(Database(folder)):
            if state == "crashed":  # The copy has commits that are only in its write-ahead log.
                folder = shutil.copytree(folder, tmp_path / "crashed")
    (disk := tmp_path / "disk").mkdir()
    program = [need("unshare", "util-linux"), "-r", "-m", sys.executable, "-c", ON_A_SMALL_DISK]
    ran = subprocess.run([*program, folder, disk], capture_output=True, text=True)
    assert not ran.stderr
    attempts = [json.loads(line) for line in ran.stdout.splitlines()]
    assert [after for _, after in attempts] == [[None, [4, 11]]] * 5
    assert [counts for (_, counts), _ in attempts[:2]] == [[4, 10]] * 2
    assert all(error.startswith("cannot write") for (error, _), _ in attempts[:2])


def load_ports(folder):
    found = []
    Checkpoint(folder).load(lambda codec: found.extend(codec.rows("ports", list, ())))
    return found


def save_ports(folder, ports):
    arrays = {}
    StateCodec(arrays, loading=False).rows("ports", list, ports)
    Checkpoint(folder).write(START, lambda: arrays, final=True)


def appending(value):
    return lambda arrays: migrations.update_arrays(
        arrays, "ports", lambda rows: [[*row, value] for row in rows]
    )


def test_a_checkpoint_gets_only_the_migrations_that_it_lacks_in_order(tmp_path, monkeypatch):
    steps = [*migrations.CHECKPOINT, appending("not run")]
    monkeypatch.setattr(migrations, "CHECKPOINT", steps)
    save_ports(tmp_path, [[x] for x in range(3000)])
    steps += appending("a"), appending("b")
    migrated = load_ports(tmp_path)
    assert migrated == [[x, "a", "b"] for x in range(3000)]
    save_ports(tmp_path, migrated)
    assert load_ports(tmp_path) == migrated


def test_a_checkpoint_is_kept_if_its_migration_has_a_bug(tmp_path, monkeypatch):
    save_ports(tmp_path, [[1]])
    monkeypatch.setattr(migrations, "CHECKPOINT", [*migrations.CHECKPOINT, lambda x: x["missing"]])
    with pytest.raises(FabwatchError, match="has not been changed"):
        load_ports(tmp_path)
    monkeypatch.undo()
    assert load_ports(tmp_path) == [[1]]
