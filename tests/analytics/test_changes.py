"""What changed, from what the real engine logged and the store kept."""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from fabwatch.analytics.changes import changes
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.topology import Link, Port, Topology
from fabwatch.report.changes import changes_lines
from fabwatch.report.text import seconds
from fabwatch.store.database import Database
from fabwatch.util.units import DAY, HOUR
from fabwatch.web.routes import description
from tests.store.format_1 import rig_at_the_end
from tests.store.test_migrations import RELEASED
from tests.support.changing import COMMENT, LINK, plug
from tests.support.openapi import check_answer
from tests.support.processes import fabwatch, need
from tests.support.rig import START, Rig, port
from tests.support.stage import Stage
from tests.support.stored_rig import StoredRig

EVERY = [
    *("speed_changed", "action", "firmware_changed", "module_replaced"),
    *("maintenance_ended", "maintenance_started"),
]


@pytest.fixture
def rig(tmp_path):
    rig = StoredRig(tmp_path, rails=1, interval=600)
    yield rig
    rig.database.close()


def ask(rig, start=START + 600, rows=slice(0, 50), **more):
    asyncio.run(rig.database.commit())
    latest = [rig.snapshot.running_totals()]
    return changes(rig.database, start, rig.now, rows, latest_totals=latest, **more)


def text_of(answer):
    return "\n".join(line.lead + line.text for line in changes_lines(answer))


def types(answer):
    return [each["type"] for each in answer["changes"]]


def test_each_change_has_a_sentence_and_its_author(changed):
    status, answer = changed.ask("changes")
    check_answer(description("1"), "get", "/api/v1/changes", status, answer)
    assert sorted(types(answer)) == sorted(EVERY)
    assert (answer["total"], answer["counts"]) == (6, dict.fromkeys(EVERY, 1))
    times = [seconds(x["time"]) for x in answer["changes"]]
    assert times == sorted(times, reverse=True)
    speed, action, _, module, ended, started = answer["changes"]
    assert (speed["before"]["speed_gbps"], speed["after"]["speed_gbps"]) == (400, 200)
    assert [x["node"] for x in module["ports"]] == ["h1", "l0"]
    assert (action["text"], action["by"]) == ("h3 was drained.", "night-shift")
    assert started["text"] == f"Maintenance of h[2-3] started: {COMMENT}."
    assert ended["text"] == "Maintenance of h[2-3] ended: 4 links as before."
    assert (started["by"], ended["by"]) == ("day-shift", "night-shift")
    assert seconds(ended["time"]) - seconds(started["time"]) == 600


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("h1", {"speed_changed", "module_replaced"}),
        ("h1:mlx5_0 ↔ l0:1", {"speed_changed", "module_replaced", "firmware_changed"}),
        ("h3", {"action", "maintenance_started", "maintenance_ended"}),
        ("l1:2", {"maintenance_started", "maintenance_ended"}),
        ("R1", set(EVERY) - {"firmware_changed"}),
        ("s1", set()),
    ],
)
def test_a_name_selects_its_own_changes(changed, name, expected):
    assert set(types(changed.ask("changes", name=name)[1])) == expected


def test_a_wrong_filter_is_an_error_and_not_an_empty_list(changed):
    assert changed.ask("changes", name="h99")[0] == 404
    assert changed.ask("changes", type="opened")[0] == 400
    assert changed.ask("changes", since="1d", until="2d")[0] == 400


def test_pages_and_printed_times_lose_no_change(changed):
    whole = changed.ask("changes")[1]["changes"]
    pages = [changed.ask("changes", limit=4, offset=x)[1] for x in (0, 4)]
    assert [x["next_offset"] for x in pages] == [4, None]
    assert pages[0]["changes"] + pages[1]["changes"] == whole
    period = {"since": whole[-1]["time"], "until": whole[0]["time"]}
    assert changed.ask("changes", **period)[1]["changes"] == whole


def test_the_command_says_when_fabwatch_was_not_watching(changed):
    text = fabwatch("changes", "--url", changed.url).stdout
    assert text.startswith("6 changes, but fabwatch watched under 1% of these 7 days.")
    assert "Its records begin at 2027-01-15 08:05 UTC." in text
    assert "it was not running" in text
    assert "h3 was drained. By night-shift." in text
    asked = "changes", "h1", "--url", changed.url, "--type", "module_replaced", "--json"
    assert types(json.loads(fabwatch(*asked).stdout)) == ["module_replaced"]


def test_an_incident_shows_what_changed_just_before(changed):
    status, incident = changed.ask(f"incidents/{changed.slow}")
    check_answer(description("1"), "get", "/api/v1/incidents/{id}", status, incident)
    assert types(incident) == ["firmware_changed", "module_replaced"]  # Its own symptom is not one.
    stored = changed.records.changes.before(changed.slow)
    assert stored["changes"] == incident["changes"]
    text = fabwatch("link", LINK, "--url", changed.url, "--hours", "0.01").stdout
    assert f"from 1.0 to 2.0. That was 10 min before #{changed.slow} began." in text


def test_a_change_of_more_than_a_day_before_is_not_the_incidents(changed):
    incident = next(x for x in changed.published.snapshot.incidents if x.id == changed.slow)
    later = replace(incident, began_at=incident.began_at + DAY, opened_at=incident.opened_at + DAY)
    assert "module_replaced" not in types(changed.records.changes.before(later))


def test_a_quiet_time_is_called_quiet_only_if_it_was_watched(rig):
    assert ask(rig.step(19))["summary"] == "No change was seen in 3 h."
    assert "watched only 50% of these 6 h" in ask(rig, START + 600 - 3 * HOUR)["summary"]
    stopped = rig.now
    answer = ask(rig.restart(after=8 * HOUR).step(7))
    assert answer["summary"].startswith("No change was seen, but fabwatch watched only 3")
    (gap,) = answer["unwatched"]
    assert (seconds(gap["start"]), gap["watched"]) == (stopped, 0)
    assert seconds(gap["end"]) - stopped == pytest.approx(8 * HOUR, abs=600)
    inside = changes(rig.database, stopped + HOUR, stopped + 2 * HOUR, slice(0, 50))
    assert inside["summary"].startswith("Cannot tell what changed")


def test_a_short_stop_and_unread_links_are_gaps_too(rig):
    rig.step(13).restart(after=HOUR / 2).step(18)
    (gap,) = ask(rig)["unwatched"]
    assert 0 < gap["watched"] < 0.7
    blind = rig.now
    rig.silent |= set(rig.peer)
    answer = ask(rig.step(30), blind + 2 * HOUR)
    assert answer["summary"].startswith("Cannot tell what changed")


def test_the_time_of_a_release_with_no_log_of_changes_is_unknown(tmp_path):
    folder, end = shutil.copytree(RELEASED, tmp_path / "state"), rig_at_the_end().now
    with closing(Database(folder)) as database:
        answer = changes(database, end - HOUR, end, slice(0, 50))
    assert (answer["records_begin"], answer["watched"]) == (None, 0)
    assert types(answer) == ["maintenance_ended", "maintenance_started"]
    assert answer["summary"].startswith("2 changes, but fabwatch has no record of the fabric")


def test_a_thousand_new_links_are_one_line_and_hide_nothing(rig):
    log = rig.step(4).records.event_log
    log.append(LogEntry(rig.now - 900, EntryType.MASTER_CHANGED, text="The master changed."))
    log.append(LogEntry(rig.now - 1500, EntryType.LINK_ADDED, text="An earlier link was added."))
    for number in range(1000):
        ends = Port(f"new{number}", "1"), Port("leaf", str(number))
        log.append(LogEntry(rig.now - 100 + number / 10, EntryType.LINK_ADDED, ports=ends))
    answer = ask(rig, fold=True)
    assert [x.get("burst", {}).get("count") for x in answer["changes"]] == [1000, None, None]
    assert (answer["total"], answer["counts"]["link_added"]) == (3, 1001)
    assert "1,000 changes of --type link_added since" in text_of(answer)
    assert "And 951 more" in text_of(ask(rig, types=["link_added"]))


def test_a_damaged_row_is_skipped(rig):
    rig.step(2).records.event_log.append(LogEntry(rig.now, EntryType.LINK_ADDED, text="Good."))
    for kind in ("link_added", "action", "silence_added", "silence_ended"):
        for record in ("{", "[]", '{"after": {"state": "done", "maintenance": true}}', None):
            row = {"at": rig.now, "type": kind, "ports": "[]", "record": record}
            rig.database.write("events", {}, row)
    answer = ask(rig)
    assert [x["text"] for x in answer["changes"]] == ["Good."]
    assert (answer["total"], answer["counts"]) == (1, {"link_added": 1})


def test_a_damaged_row_of_totals_is_skipped(rig):
    good = rig.step(19).snapshot.running_totals()
    damaged = {}, {"time": rig.now}, good | {"gpu_hours_lost": 7}, good | {"seen_seconds": "x"}
    for at, row in enumerate(damaged):
        rig.database.write("totals", {"at": START + at + 1}, {"json": json.dumps(row)})
    assert ask(rig)["summary"] == "No change was seen in 3 h."


def test_a_link_that_has_gone_is_still_found_by_its_name(rig, tmp_path):
    ends = port("h4:mlx5_0"), port("l0:4")
    plug(rig, "l0:4", "S7")
    rig.step(2).records.event_log.append(LogEntry(rig.now, EntryType.LINK_REMOVED, ports=ends))
    rig.step()
    with Stage(tmp_path, replace(Rig(hosts=2, rails=1).step().snapshot, time=rig.now)) as stage:
        for name in ("h4", "l0:4", "h4:mlx5_0 ↔ l0:4", "l0", "S7"):
            assert types(stage.ask("changes", name=name)[1]) == ["link_removed"]


def test_a_replaced_switch_is_not_cabled_in_place_of_itself():
    rig = Rig(plan=False)
    rig.batches = lambda: [Batch.from_rows(SourceInfo("rig"), rig.now, [], rig.discovered)]
    for guid in (1, 2):
        rig.discovered = Topology((), (Link(Port("s1", "1", 9, 1), Port("l0", "5", guid, 5)),))
        rig.step(2)
    assert [x.text for x in rig.log if x.type is EntryType.LINK_RECABLED] == [
        "l0:5 ↔ s1:1 now ends on other hardware with the same name."
    ]


ON_A_FULL_DISK = """
import pathlib, shutil, subprocess, sys
from fabwatch.analytics.worker import Worker
from fabwatch.store.database import Database
source, disk = map(pathlib.Path, sys.argv[1:3])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", disk], check=True)
shutil.copytree(source, disk / "state")
(disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free))
database, worker = Database(disk / "state"), Worker()
report = worker.call("report:report", database.reader(), 1e9, 2e9, "lab")
print(bool(database.error), len(report["incidents"]), "pandas" in sys.modules)
worker.close()
database.close()
"""


def test_the_worker_reads_a_database_that_a_full_disk_left_in_memory(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "state")
    with closing(Database(folder)):  # The copy has commits that are only in its write-ahead log.
        crashed = shutil.copytree(folder, tmp_path / "crashed")
    (crashed / "fabwatch.db-shm").unlink()
    (disk := tmp_path / "disk").mkdir()
    program = [need("unshare", "util-linux"), "-r", "-m", sys.executable, "-c", ON_A_FULL_DISK]
    ran = subprocess.run([*program, crashed, disk], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("True 4 False\n", "")


def test_neither_the_commands_nor_the_server_import_pandas():
    program = "import sys, fabwatch.cli.app, fabwatch.daemon.app; fabwatch.cli.app.build_app();"
    program += "sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
