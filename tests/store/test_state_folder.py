"""What is stored opens again; what is newer is refused; what is damaged is set aside."""

import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from fabwatch.util.errors import FabwatchError
from fabwatch.util.units import DAY
from fabwatch.web import answers
from fabwatch.web.requests import IncidentsQuery
from tests.store import format_1
from tests.support.monitoring import Driven, monitoring
from tests.support.receivers import Service
from tests.support.rig import Rig

FILES = ("fabwatch.db", "engine.npz")


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(format_1.FOLDER, tmp_path / "state"))


def incidents(monitor, **query):
    query = IncidentsQuery(**{"state": "all", **query})
    return answers.incidents(monitor.snapshot, query, monitor.records)


async def test_format_1_opens_whole_and_goes_on(stored):
    rig = format_1.rig_at_the_end()
    with Service() as hook:
        async with monitoring(rig, stored, {"type": "webhook", "url": hook.url}) as monitor:
            rig.bounce(format_1.FLAPPING)
            await monitor.steps(2)
            await monitor.delivered()
            found = {x["kind"]: x for x in incidents(monitor)["incidents"]}
            story = answers.job(monitor.snapshot, "short", monitor.records)
            events = monitor.records.link_events(0, rig.now)
    assert {kind: x["state"] for kind, x in found.items()} == {
        "flap": "acknowledged",
        "ber_drift": "open",
        "optics": "open",
        "degraded": "resolved",
    }
    assert found["flap"]["findings"][0]["evidence"]["downs"] == 3 == sum(x["times"] for x in events)
    assert found["ber_drift"]["findings"][0]["evidence"]["baseline_ber"] == pytest.approx(
        1e-10, 0.1
    )
    assert found["optics"]["silenced_until"]
    assert found["degraded"]["repair"]["state"] == "testing"
    assert found["degraded"]["impact"]["gpu_hours_lost"]["expected"] > 10
    assert story["verdict"] == "network"
    assert story["effect"] == "killed"
    assert [body["event"] for body in hook.bodies].count("opened") == 3


async def test_format_1_shows_its_totals_before_the_first_step(stored):
    async with monitoring(format_1.rig_at_the_end(), stored) as monitor:
        before = monitor.snapshot.impact.cost.gpu_hours_lost.expected
        await monitor.steps()
        assert 10 < before <= monitor.snapshot.impact.cost.gpu_hours_lost.expected


def test_everything_in_a_format_1_checkpoint_is_still_read(stored):
    """A part that is renamed would otherwise start afresh in silence."""
    saved = Driven(format_1.rig_at_the_end(), stored)._stepper._gather(with_sources=True)
    with np.load(format_1.FOLDER / "engine.npz") as old:
        unused = "engine/congestion/usual/load.json"  # A median, from which nothing follows now.
        assert set(old) - {"format", "time", unused} <= saved.keys()
        for name in (each for each in old if each in saved and not each.endswith(".json")):
            np.testing.assert_array_equal(saved[name], old[name], name)


@pytest.mark.parametrize("name", FILES)
def test_a_newer_format_is_refused_and_left_as_it_is(stored, name):
    if name == "engine.npz":
        np.savez(stored / name, format=99)
    else:
        with closing(sqlite3.connect(stored / name)) as database:
            database.execute("PRAGMA user_version = 99")
    before = [(stored / each).read_bytes() for each in FILES]
    with pytest.raises(FabwatchError, match=f"{name} has format 99, from a newer fabwatch"):
        Driven(Rig(), stored)
    assert [(stored / each).read_bytes() for each in FILES] == before


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["cut", "scribbled", "other"])
async def test_a_damaged_file_is_set_aside_and_the_other_still_serves(stored, name, damage, caplog):
    data = (stored / name).read_bytes()
    third = len(data) // 3
    data = {
        "cut": data[:third],
        "scribbled": data[:4000] + b"\xa5" * third + data[4000 + third :],
        "other": b"not what it should be\n" * 99,
    }[damage]
    (stored / name).write_bytes(data)
    async with monitoring(format_1.rig_at_the_end(), stored) as monitor:
        await monitor.steps()
        kinds = [each["kind"] for each in incidents(monitor)["incidents"]]
    (aside,) = stored.glob(f"{name}.damaged-*")
    assert aside.read_bytes() == data
    assert f"{name} is damaged" in caplog.text
    assert kinds.count("flap") == 1
    assert kinds.count("ber_drift") == 1


@pytest.mark.parametrize("loss", ["is damaged (it is empty)", "is gone"])
async def test_a_database_that_is_empty_or_gone_is_logged_and_no_id_is_reused(stored, loss, caplog):
    (stored / "fabwatch.db").unlink()
    if "empty" in loss:
        (stored / "fabwatch.db").touch()
    async with monitoring(format_1.rig_at_the_end(), stored) as monitor:
        await monitor.steps()
    assert f"fabwatch.db {loss}" in caplog.text
    assert "past incidents, silences and unsent alerts are missing" in caplog.text
    assert min(each.id for each in monitor.snapshot.incidents) > 4


@pytest.mark.slow
async def test_a_new_folder_starts_in_silence(tmp_path, caplog):
    for _ in range(2):
        async with monitoring(Rig(), tmp_path) as monitor:
            await monitor.steps()
    assert not caplog.records


@pytest.mark.slow
async def test_incidents_are_listed_for_thirteen_months(tmp_path):
    rig = Rig()
    async with monitoring(rig, tmp_path) as monitor:
        for days in (0, 5, 380, 14):
            rig.now += days * DAY
            await monitor.steps(2)
            rig.bounce(f"l0:{days % 4 + 1}" if days != 380 else "l1:1")
            await monitor.steps(2)
        pages = [incidents(monitor, limit="2", offset=offset) for offset in "02"]
    assert [[x["id"] for x in page["incidents"]] for page in pages] == [[4, 3], [2, 1]]
    rig.now += 4 * DAY
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps()
        assert {each["id"] for each in incidents(monitor)["incidents"]} == {1, 2, 3, 4}
        rig.now += 7 * DAY  # Only now is the length of the stop believed.
        await monitor.steps()
        assert {each["id"] for each in incidents(monitor)["incidents"]} == {2, 3, 4}


@pytest.mark.parametrize(
    "damage",
    ["substr({}, 9)", "NULL", "'{{}}'", "CAST(x'ff' AS TEXT)", "replace({}, 'flap', 'new_kind')"],
)
async def test_a_row_that_cannot_be_decoded_is_skipped_and_left_in_place(stored, damage, caplog):
    async with monitoring(format_1.rig_at_the_end(), stored):
        pass
    changes = ", ".join(f"{x} = {damage.format(x)}" for x in ("json", "record"))
    damaged = "SELECT hex(json), hex(record) FROM incidents WHERE id = 1"
    with closing(sqlite3.connect(stored / "fabwatch.db")) as database, database:
        database.execute(f"UPDATE incidents SET {changes} WHERE id = 1")
        before = database.execute(damaged).fetchall()
    async with monitoring(format_1.rig_at_the_end(), stored) as monitor:
        await monitor.steps()
        listed = [each["id"] for each in monitor.records.incidents_between(0, math.inf)]
        warnings = caplog.text.count("It is skipped and left in place")
        assert monitor.records.incident(1) is None
        assert monitor._database.rows(damaged) == before
    assert listed[:3] == [2, 3, 4]
    assert warnings in (1, 2)  # The row has two columns.
    assert caplog.text.count("It is skipped and left in place") == warnings


async def test_state_from_the_future_does_not_blind_it(stored, caplog):
    rig = format_1.rig_at_the_end()
    rig.now -= DAY
    async with monitoring(rig, stored) as monitor:
        await monitor.steps()
        rig.bounce("l0:52", 2)
        await monitor.steps(2)
    assert any("l0:52" in each.summary for each in monitor.snapshot.incidents)
    assert "a clock is wrong" in caplog.text
