"""Weekly schedules, across midnight and daylight saving."""

from datetime import UTC, datetime

import pytest

from fabwatch.util.schedule import parse_schedule


def at(text: str) -> float:
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


# 2027-01-01 is a Friday. Berlin's clocks go forward on 28 March, and back on 31 October.
@pytest.mark.parametrize(
    ("text", "now", "start", "end"),
    [
        ("Mon-Fri 09:00-18:00", "01-01 17:59", "01-01 09:00", "01-01 18:00"),
        ("Mon-Fri 09:00-18:00", "01-01 18:00", "01-04 09:00", "01-04 18:00"),
        ("Fri 22:00-06:00", "01-02 05:00", "01-01 22:00", "01-02 06:00"),
        ("Fri 22:00-06:00", "01-01 05:00", "01-01 22:00", "01-02 06:00"),
        ("Sat-Mon", "01-04 23:00", "01-02 00:00", "01-05 00:00"),
        ("Mon 08:00-09:00 Pacific/Auckland", "01-03 12:00", "01-03 19:00", "01-03 20:00"),
        ("Tue,Thu 02:00-04:00 Europe/Berlin", "01-05 03:00", "01-07 01:00", "01-07 03:00"),
        ("Tue,Thu 02:00-04:00 Europe/Berlin", "07-01 00:00", "07-01 00:00", "07-01 02:00"),
        ("daily 22:00-06:00 Europe/Berlin", "03-28 03:00", "03-27 21:00", "03-28 04:00"),
        ("daily 22:00-06:00 Europe/Berlin", "10-31 04:30", "10-30 20:00", "10-31 05:00"),
        ("Sun 02:30-03:15 Europe/Berlin", "03-27 12:00", "03-28 01:00", "03-28 01:15"),
        ("Sun 02:00-03:00 Europe/Berlin", "03-21 12:00", "04-04 00:00", "04-04 01:00"),
        ("Sun 02:00-03:00 Europe/Berlin", "10-30 12:00", "10-31 00:00", "10-31 02:00"),
    ],
)
def test_the_occurrence_that_holds_or_comes_next(text, now, start, end):
    now, start, end = (at(f"2027-{x}") for x in (now, start, end))
    assert parse_schedule(text).span_from(now) == (start, end)
    assert parse_schedule(text).holds_at(now) == (start <= now)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"])
def test_a_day_shift_and_a_night_shift_leave_no_gap_and_no_overlap_in_a_year(zone):
    shifts = [parse_schedule(f"daily {x} {zone}") for x in ("02:15-23:30", "23:30-02:15")]
    time = shifts[0].span_from(at("2027-01-01"))[0]
    for shift in shifts * 366:
        start, end = shift.span_from(time)
        assert start == time < end
        time = end


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("weekdays 9:00 - 18:00", "Mon-Fri 09:00-18:00 UTC"),
        ("tues, THURSDAY 22:00-00:00 Europe/Berlin", "Tue,Thu 22:00-24:00 Europe/Berlin"),
        ("Fri-Mon utc", "Mon,Fri-Sun 00:00-24:00 UTC"),
        ("Mon-Sun 22:00-06:00 Etc/GMT-3", "daily 22:00-06:00 Etc/GMT-3"),
    ],
)
def test_a_schedule_prints_as_text_that_means_the_same(text, printed):
    assert str(parse_schedule(text)) == printed
    assert parse_schedule(printed) == parse_schedule(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected days, hours"),
        ("09:00-18:00", "expected days, hours"),
        ("Mon 09:00", "expected days, hours"),
        ("Mo-Fr 09:00-18:00", "expected a day .* got 'mo'"),
        ("Mon- 09:00-18:00", "expected days, hours"),
        ("Mon 9-18", "expected a time of day"),
        ("Mon 09:00-25:00", "got '25:00'"),
        ("Mon 09:00-09:00", "has no length"),
        ("Mon 09:00-18:00 Berlin", "expected a time zone"),
        ("Mon 09:00-18:00 Europe", "expected a time zone"),
    ],
)
def test_a_bad_schedule_says_what_is_wrong(text, message):
    with pytest.raises(ValueError, match=message):
        parse_schedule(text)
