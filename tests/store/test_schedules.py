"""Silences that recur, windows that were missed, and requests that are sent twice."""

import pytest

from fabwatch.util.errors import InputError
from fabwatch.util.units import DAY, HOUR
from fabwatch.web import answers
from fabwatch.web.controls import new_silence
from fabwatch.web.requests import ListQuery, SilenceBody
from tests.support.host_clock import Host
from tests.support.monitoring import monitoring
from tests.support.rig import HALF, START, Rig

DAILY = {"every": "daily 08:10-08:20"}  # The rig starts on Friday 15 January, at 08:00 UTC.
WINDOW = {"nodes": ["h1"], "maintenance": True}


async def add(monitor, **fields):
    silence = new_silence(monitor.snapshot, SilenceBody(**fields), monitor.now())
    return await monitor.add_silence(silence)


def listed(monitor, *fields):
    rows = answers.silences(monitor.snapshot, ListQuery())["silences"][::-1]
    return [tuple(row[field] for field in fields) for row in rows]


async def test_each_occurrence_of_a_window_has_its_own_report_across_restarts(tmp_path):
    rig = Rig()
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(2)
        await add(monitor, **WINDOW, **DAILY)
        await monitor.steps(20)
    rig.now += 2 * DAY - 20 * 60  # It is stopped for all of Saturday's.
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(10)
        rig.set_link("l0:1", **HALF)
        await monitor.steps(10)
        assert listed(monitor, "id", "starts_at", "verdict", "repeats") == [
            (1, "2027-01-15T08:10:00Z", "4 links as before", False),
            (2, "2027-01-16T08:10:00Z", "no link was checked", False),
            (3, "2027-01-17T08:10:00Z", "1 of 4 links came back worse", False),
            (4, "2027-01-18T08:10:00Z", None, True),
        ]
        assert "fabwatch was stopped" in monitor.snapshot.silences[1].report.unchecked[0]


async def test_a_schedule_outlives_a_long_stop_and_ends_by_its_first_number(tmp_path):
    rig = Rig()
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(2)
        await add(monitor, **WINDOW, every="Fri 08:10-08:20")
    rig.now += 31 * DAY
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps()
        assert listed(monitor, "id", "state") == [(2, "ended"), (3, "pending")]
        await monitor.end_silence(1)
        assert listed(monitor, "cancelled_at", "repeats")[1] == ("2027-02-15T08:03:00Z", False)
    rig.now += 6 * DAY
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps()
        assert listed(monitor, "id", "state", "verdict") == [(3, "ended", None)]


async def test_a_recurring_silence_keeps_its_number_and_covers_only_its_hours(tmp_path):
    rig = Rig()
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(2)
        await add(monitor, nodes=["h1"], **DAILY, ends_at="sun 08:15")
        rig.set_link("l0:1", **HALF)
        for minutes, state, covered in (
            (7, "pending", []),
            (1, "active", [1]),
            (10, "pending", []),
        ):
            await monitor.steps(minutes)
            assert listed(monitor, "id", "state", "incidents") == [(1, state, covered)]
            assert bool(monitor.snapshot.incidents[0].silenced_until) == bool(covered)
        await monitor.end_silence(1, skip=True)
        assert listed(monitor, "id", "ends_at", "repeats") == [(1, "2027-01-17T08:15:00Z", False)]


async def test_a_request_that_is_sent_again_makes_one_silence_even_after_a_restart(tmp_path):
    rig, body = Rig(), {"nodes": ["h1"], "duration": "1h", "request_id": "a"}
    for _ in range(2):
        async with monitoring(rig, tmp_path) as monitor:
            await monitor.steps()
            assert (await add(monitor, **body)).id == 1
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps()
        await add(monitor, **body, comment="reworded before the second try")
        await add(monitor, **body | {"request_id": "b"})
        assert listed(monitor, "state") == [("ended",), ("active",), ("active",)]


async def test_a_schedule_comes_back_with_a_clock_that_was_years_ahead(tmp_path):
    host = Host(tmp_path)
    async with host.running():
        await host.run(10)
        await add(host.monitor, kinds=["flap"], every="daily 20:00-21:00")
        for host.error in (730 * DAY, 0):
            await host.run(90)
            assert host.monitor.snapshot.silences[0].starts == START + 12 * HOUR + host.error


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"every": "daily"}, "covers the whole week"),
        ({"every": "tuesday 2am"}, "every: expected days"),
        (DAILY | {"duration": "2h"}, "hours give its length"),
        (DAILY | {"ends_at": "08:05"}, "does not occur before"),
        (DAILY | {"ends_at": "yesterday"}, "must end after it starts"),
        (DAILY | {"starts_at": "9999-12-31"}, "must start within"),
        ({"starts_at": "999999999999d", "ends_at": "06:00"}, "within 90 days"),
    ],
)
def test_a_bad_schedule_is_refused(fields, words):
    with pytest.raises(InputError, match=words):
        new_silence(None, SilenceBody(kinds=["flap"], **fields), START)


def test_a_bare_end_is_the_first_such_time_after_the_start():
    body = SilenceBody(kinds=["flap"], starts_at="sat 22:00", ends_at="06:00")
    silence = new_silence(None, body, START)
    assert (silence.starts, silence.ends) == (START + 38 * HOUR, START + 46 * HOUR)
