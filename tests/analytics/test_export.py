"""The exported tables, and their manual."""

import json
import re
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fabwatch.analytics import export as exporting
from fabwatch.analytics.export import SCHEMAS, export
from fabwatch.store.database import Database
from fabwatch.util.units import HOUR, iso_time
from tests.store.test_migrations import RELEASED
from tests.support.changing import DEAD, LINK
from tests.support.processes import fabwatch
from tests.support.rig import HALF, START
from tests.support.stored_rig import StoredRig

MANUAL = (Path(__file__).parents[2] / "docs/export.md").read_text()
FILES = sorted(f"{name}.parquet" for name in SCHEMAS)
TYPES = {
    "text": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "time": pa.timestamp("ms", "UTC"),
}


@pytest.fixture(scope="module")
def data(changed, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "data"
    done = fabwatch("export", "--out", out, "--url", changed.url)
    assert (done.returncode, done.stderr) == (0, "")
    return out


def read(folder):
    assert sorted(path.name for path in folder.iterdir()) == FILES
    for name, schema in SCHEMAS.items():
        assert pq.read_schema(folder / f"{name}.parquet") == schema
    tables = [pd.read_parquet(folder / name) for name in FILES]
    events, incidents, jobs, links = tables
    for keys, rows in (
        *((x["incident_id"], incidents) for x in (events, jobs)),
        *((x["link_id"], links) for x in (events, incidents)),
    ):
        assert rows["id"].is_unique
        assert keys.dropna().isin(rows["id"]).all()
    return tables


def exported(database, folder):
    (out := folder / "out").mkdir()
    for name in SCHEMAS:
        export(database, name, out / f"{name}.parquet", 0, 4e9)
    return read(out)


def test_open_incidents_and_running_jobs_are_current(changed, data):
    events, incidents, jobs, _ = read(data)
    live = changed.ask(f"incidents/{changed.slow}")[1]
    slow = incidents.set_index("id").loc[changed.slow]
    assert (slow["state"], slow["acknowledged_by"]) == ("acknowledged", "day-shift")
    assert (slow["ports"], slow["racks"], slow["jobs"]) == (f"{LINK}, l0:1", "R1", "long")
    assert slow["began_at"] == pd.Timestamp(live["began_at"])
    assert pd.isna(slow["resolved_at"])
    assert slow["gpu_hours_lost"] == live["impact"]["gpu_hours_lost"]["expected"] > 0
    assert len(jobs := jobs.set_index("job")) == 2
    assert jobs["running"].to_dict() == {"short": False, "long": True}
    assert [*jobs.loc["long", ["user", "nodes", "incident_id"]]] == [
        "team-a",
        "h1, h2",
        changed.slow,
    ]
    speed = events[events["type"] == "speed_changed"].iloc[0]
    assert (speed["ports"], json.loads(speed["after_json"])["lanes"]) == (f"{LINK}, l0:1", 2)
    assert events[events["type"] == "acknowledged"][["author", "text"]].to_numpy().tolist() == [
        ["day-shift", "On my way"]
    ]


def test_an_incident_joins_the_hardware_that_its_link_had(changed, data):
    _, incidents, _, links = read(data)
    assert links[links["name"] == f"{LINK} ↔ l0:1"]["a_serial"].tolist() == ["S1", "S2", "S2"]
    joined = incidents.merge(links, left_on="link_id", right_on="id").set_index("kind")
    assert [*joined.loc["degraded", ["a_serial", "b_device_firmware"]]] == ["S2", "2.0"]
    assert [*joined.loc["link_down", ["name", "hours"]]] == [f"{DEAD} ↔ l1:4", 0]
    assert links["until"].isna().sum() == len(changed.published.snapshot.wiring.links)


def test_a_period_keeps_the_schema_and_the_keys(changed, tmp_path):
    def ask(*period):
        assert fabwatch("export", "--out", tmp_path, "--url", changed.url, *period).returncode == 0
        return read(tmp_path)

    events, incidents, jobs, _ = ask("--since", "1m")
    assert (events["type"].tolist(), jobs["job"].tolist()) == (["acknowledged"], ["long"])
    assert changed.slow in incidents["id"].tolist()
    *empty, links = ask("--until", iso_time(START - HOUR))
    assert [len(x) for x in empty] == [0, 0, 0]
    assert links["hours"].sum() == 0


def test_a_failed_export_leaves_the_earlier_files(changed, data, tmp_path, monkeypatch):
    out = shutil.copytree(data, tmp_path / "out")
    before = {path: path.read_bytes() for path in out.iterdir()}
    call = changed.published.worker.call

    def failing_last(function, database, table, path, *more):
        return call(function, database, table, tmp_path if table == "links" else path, *more)

    monkeypatch.setattr(changed.published.worker, "call", failing_last)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    done = fabwatch("export", "--out", out, "--url", changed.url, "--since", "1m")
    assert (done.returncode, "on the daemon's host" in done.stderr) == (1, True)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert [*tmp_path.iterdir()] == [out]


@pytest.mark.parametrize(
    ("given", "error"),
    [(("--out", __file__), "cannot write in"), (("--out", "x", "--since", "soon"), "--since: ")],
)
def test_bad_input_is_refused(changed, tmp_path, given, error):
    done = fabwatch("export", "--url", changed.url, *given, cwd=tmp_path)
    assert (done.returncode, error in done.stderr, [*tmp_path.iterdir()]) == (2, True, [])


def test_a_released_state_folder_is_exported_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_ROWS_PER_GROUP", 3)
    folder = shutil.copytree(RELEASED, tmp_path / "state")
    with closing((rig := StoredRig(folder, rails=2)).database):
        rig.now += 9 * HOUR
        events, incidents, jobs, _ = exported(rig.step(2).database, tmp_path)
    assert (len(events), len(incidents), jobs["job"].tolist()) == (10, 4, ["short"])
    assert incidents[["link_id", "began_at", "summary", "gpu_hours_lost"]].notna().all(axis=None)


def test_a_new_database_gives_empty_tables(tmp_path):
    with closing(Database(tmp_path)) as database:
        assert [len(x) for x in exported(database, tmp_path)] == [0] * 4


def test_damaged_rows_are_skipped(tmp_path):
    with closing((rig := StoredRig(tmp_path, rails=1)).database):
        rig.step(2).set_link(LINK, **HALF)
        for number, text in enumerate(
            ("{", "[]", "7", None, '{"ports": ["x", 1], "id": null}'), 50
        ):
            when = {"at": rig.now}
            rig.database.write("events", {}, when | {"ports": "[]", "record": text})
            rig.database.write("incidents", {"id": number}, when | {"began_at": 1, "json": text})
            rig.database.write("runs", {"job": number, "start": 1}, when | {"json": text})
        events, incidents, jobs, _ = exported(rig.step(5).database, tmp_path)
    assert (set(events["type"]), len(incidents), len(jobs)) == ({"opened", "speed_changed"}, 1, 0)


@pytest.mark.parametrize("table", SCHEMAS)
def test_the_manual_lists_every_column_with_its_type(table):
    section = MANUAL.partition(f"## `{table}.parquet`")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.+?`) \| (\w+) \| .+ \|$", section, re.MULTILINE)
    listed = {name: TYPES[kind] for names, kind in rows for name in re.findall(r"`(\w+)`", names)}
    assert listed == {field.name: field.type for field in SCHEMAS[table]}


def test_the_manuals_examples_run(data, monkeypatch):
    monkeypatch.chdir(data.parent)
    python, sql = (re.search(f"```{x}\n(.*?)```", MANUAL, re.DOTALL)[1] for x in ("python", "sql"))
    exec(python, names := {})
    assert names["by_part"].loc["P-S2", "incidents"] == 1
    ((user, jobs, lost, _),) = duckdb.sql(sql).fetchall()
    assert (user, jobs, lost > 0) == ("team-a", 1, True)
