"""Timelines and repair times, which are read from the event log."""

from dataclasses import replace

import pytest

from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.report.period import TraceLog
from fabwatch.util.errors import FabwatchError
from fabwatch.util.units import MINUTE
from fabwatch.web.requests import EndSilenceBody
from fabwatch.web.routes import description
from tests.support.openapi import check_answer
from tests.support.timelines import NOTE, reopened, reopened_rig


@pytest.fixture
def stage(tmp_path):
    with reopened(tmp_path) as stage:
        yield stage


@pytest.mark.slow
def test_a_timeline_keeps_every_note_in_order(stage):
    status, incident = stage.ask("incidents/1")
    check_answer(description("1"), "get", "/api/v1/incidents/{id}", status, incident)
    entries = [x for x in incident["timeline"] if x["type"] != "speed_changed"]
    assert [x["type"] for x in entries] == [
        *("opened", "acknowledged", "acknowledged", "cleared", "resolved"),
        *("reopened", "acknowledged"),
    ]
    assert {x["by"]: x["text"] for x in entries if x["by"]} == {
        "ana": NOTE,
        "bo": "on my way",
        "cy": "back again",
    }


def test_a_note_on_an_absorbed_incident_is_on_the_timeline_of_the_whole(stage):
    snapshot = stage.published.snapshot
    entries = (
        LogEntry(snapshot.time, EntryType.ACKNOWLEDGED, 2, by="di", text="absorbed"),
        LogEntry(snapshot.time, EntryType.ACKNOWLEDGED, 3, by="ed", text="unrelated"),
        LogEntry(snapshot.time, EntryType.MERGED, 1, after={"absorbed": 2}),
    )
    stage.store(replace(snapshot, log_entries=entries), [])
    timeline = stage.ask("incidents/1")[1]["timeline"]
    assert [x["text"] for x in timeline if x["incident"] not in (1, None)] == ["absorbed"]


def test_a_live_incident_is_served_when_the_log_cannot_be_read(stage, monkeypatch):
    def fail(number):
        raise FabwatchError("cannot read the database")

    monkeypatch.setattr(stage.records, "timeline", fail)
    status, incident = stage.ask("incidents/1")
    assert status == 200
    assert incident["timeline"] is None


def test_repair_times_survive_a_second_acknowledgement_and_a_reopening(stage):
    repairs = stage.ask("report")[1]["period"]["repairs"]
    assert repairs["acknowledged"] == {
        "count": 2,
        "median_seconds": 7 * MINUTE,
        "longest_seconds": 10 * MINUTE,
    }
    assert repairs["cleared"]["count"] == 1
    assert repairs["open"]["longest_seconds"] == 5 * MINUTE


@pytest.mark.slow
def test_a_trace_gives_the_same_repair_times_as_the_daemon(stage):
    rig, log = reopened_rig(), TraceLog()
    for snapshot, _ in rig.history:
        log.add(snapshot)
    report = log.report("lab", rig.history[0][0].time, [rig.incident.to_json()], [])
    assert report["period"]["repairs"] == stage.ask("report")[1]["period"]["repairs"]


def test_ending_a_silence_takes_the_same_body_as_other_writes():
    assert EndSilenceBody.model_validate({"by": "bo", "comment": "Done"}).by == "bo"
