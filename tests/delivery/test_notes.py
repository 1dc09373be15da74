"""An alert carries what people wrote on its incident before."""

from dataclasses import replace

import pytest

from fabwatch.model.controls import Command, Remark, Silence
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.store.event_log import RecentNotes
from fabwatch.util.units import iso_time
from fabwatch_exporters.receivers.message import digest, message
from tests.support.alerts import ROUTING_KEY, alert, receiver, send, slow_link
from tests.support.monitoring import Driven, monitoring
from tests.support.receivers import CHATS, PagerDutyServer, Service, SlackServer
from tests.support.rig import HALF, START, Rig, job

NOTES = Remark(START, "ana", "DO NOT reseat"), Remark(START + 60, "bo", "On my way")


async def acknowledged_twice(monitor):
    """Make incident 1 a warning, and return the two notes on it."""
    rig = monitor.rig
    for _ in range(2):
        await monitor.steps()
        rig.bounce("l0:1")
    notes = []
    for note in NOTES:
        await monitor.steps()
        notes.append(note._replace(at=rig.now))
        await monitor.command(Command("ack", 1, notes[-1]))
    await monitor.delivered()
    return notes


async def escalate(monitor):
    monitor.rig.set_link("l0:1", **HALF)
    await monitor.steps(3)
    await monitor.delivered()


@pytest.mark.slow
@pytest.mark.parametrize("restart", [False, True])
async def test_an_escalation_has_both_acknowledgements_before_the_advice(tmp_path, restart):
    rig = Rig(jobs=(job(),))
    with (
        Service() as hook,
        SlackServer() as slack,
        PagerDutyServer() as pager,
        Service() as am,
    ):
        receivers = (
            {"type": "webhook", "url": hook.url},
            {"type": "slack", "url": slack.url},
            {"type": "pagerduty", "url": pager.url, "routing_key": ROUTING_KEY},
            {"type": "alertmanager", "url": am.url},
        )
        async with monitoring(rig, tmp_path, *receivers) as monitor:
            notes = await acknowledged_twice(monitor)
            if not restart:
                await escalate(monitor)
        if restart:
            async with monitoring(rig, tmp_path, *receivers) as monitor:
                await escalate(monitor)
    assert hook.bodies[0]["notes"] == []
    assert hook.bodies[-1]["event"] == "escalated"
    assert hook.bodies[-1]["notes"] == [note.to_json() for note in notes]
    expected = "\n".join(f"Note from {x.by} ({iso_time(x.at)}): {x.comment}" for x in notes)
    for text in (
        slack.texts[-1],
        pager.bodies[-1]["payload"]["custom_details"]["message"],
        am.bodies[-1][-1]["annotations"]["description"],
    ):
        assert expected in text.partition("Action:")[0]


@pytest.mark.slow
@pytest.mark.parametrize("restart", [False, True])
async def test_a_reopening_has_the_notes_from_before_it_resolved(tmp_path, restart):
    rig = Rig(jobs=(job(),))

    async def reopen(monitor):
        await monitor.steps()
        await escalate(monitor)

    with Service() as hook:
        webhook = {"type": "webhook", "url": hook.url}
        async with monitoring(rig, tmp_path, webhook) as monitor:
            await monitor.steps()
            await escalate(monitor)
            for note in NOTES:
                await monitor.command(Command("ack", 1, note))
            brief = Silence(0, rig.now, rig.now + 1, Remark(rig.now, "cy", "Known"), incident=1)
            await monitor.add_silence(brief)
            rig.set_link("l0:1", lanes=4, speed_gbps=400)
            await monitor.command(Command("repaired", 1, Remark(rig.now, "bo", "New cable")))
            if not restart:
                await reopen(monitor)
        if restart:
            async with monitoring(rig, tmp_path, webhook) as monitor:
                await reopen(monitor)
    assert [body["event"] for body in hook.bodies] == ["opened", "resolved", "opened"]
    comments = [note["comment"] for note in hook.bodies[-1]["notes"]]
    assert comments == ["DO NOT reseat", "On my way", "Known", "New cable"]


async def test_routing_reads_no_database(tmp_path, monkeypatch):
    with Service() as hook:
        webhook = {"type": "webhook", "url": hook.url}
        async with monitoring(Rig(jobs=(job(),)), tmp_path, webhook) as monitor:
            await acknowledged_twice(monitor)
            with monkeypatch.context() as patch:
                patch.setattr(monitor._database, "rows", None)
                await escalate(monitor)
    assert len(hook.bodies[-1]["notes"]) == 2


def acknowledgement(incident, note):
    return LogEntry(note.at, EntryType.ACKNOWLEDGED, incident, by=note.by, text=note.comment)


async def test_an_incident_has_the_notes_of_those_that_it_absorbed_after_a_restart(tmp_path):
    monitor = Driven(Rig(), tmp_path)
    log = monitor.records.event_log
    entries = [
        acknowledgement(1, NOTES[0]),
        acknowledgement(3, NOTES[1]),
        LogEntry(START + 70, EntryType.MERGED, 2, after={"absorbed": 1}),
        LogEntry(START + 80, EntryType.MERGED, 3, after={"absorbed": 2}),
    ]
    monitor.records.put(START, log.rows_for(START, entries))
    await monitor._database.commit()
    log.load_notes([3])
    await monitor.close()
    assert log.notes.by_incident[3] == NOTES


def test_only_the_latest_five_notes_are_kept():
    notes = [Remark(START + x, "ana", f"Step {x}") for x in range(8)]
    kept = RecentNotes(acknowledgement(1, note) for note in notes)
    assert kept.by_incident[1] == tuple(notes[3:])


def test_a_repeated_or_empty_comment_pushes_out_no_other():
    notes = [NOTES[0], *[NOTES[1], Remark(START, "cy")] * 9]
    assert RecentNotes(acknowledgement(1, note) for note in notes).by_incident[1] == NOTES


def test_notes_are_forgotten_with_their_incident():
    notes = RecentNotes([acknowledgement(1, NOTES[0])])
    notes.update(Rig().step().snapshot)
    assert notes.by_incident == {}


def test_the_current_acknowledgement_is_quoted_once():
    incident = slow_link(state="acknowledged", acknowledged=NOTES[1].to_json())
    lines = message(alert(incident, notes=NOTES)).lines
    assert lines[1:3] == (
        f"Note from ana ({iso_time(START)}): DO NOT reseat",
        "Acknowledged by bo (On my way).",
    )


def test_a_digest_has_each_incidents_own_notes():
    first, second = digest([alert(slow_link(), notes=NOTES), alert(slow_link(id=2))]).items
    assert first.endswith("note from ana: DO NOT reseat; note from bo: On my way")
    assert "note" not in second


@pytest.mark.parametrize("chat", CHATS)
def test_long_notes_fit_with_the_advice_and_mention_nobody(chat):
    notes = tuple(Remark(START, "a" * 200, f"{x} @all " + "<&*" * 660) for x in range(5))
    with CHATS[chat]() as server:
        send(receiver(chat, server.url), replace(alert(slow_link()), notes=notes))
    (text,) = server.texts
    assert text.count("Note from") == 5
    assert "Action: Drain h1 first" in text
    assert "@all" not in text
