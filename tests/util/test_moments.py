"""Times as people type them."""

import os
import subprocess
import sys

import pytest

from fabwatch.util.moments import parse_moment
from fabwatch.util.units import iso_time

NOW = 1798817400.0  # Friday 2027-01-01 15:30 UTC, which is Saturday 00:30 in Tokyo.


@pytest.mark.parametrize(
    ("text", "latest", "coming"),
    [
        ("22:00", "2026-12-31T22:00", "2027-01-01T22:00"),
        ("9:00", "2027-01-01T09:00", "2027-01-02T09:00"),
        ("15:30Z", "2027-01-01T15:30", "2027-01-02T15:30"),
        ("tuesday", "2026-12-29T00:00", "2027-01-05T00:00"),
        ("Friday", "2027-01-01T00:00", "2027-01-08T00:00"),
        ("tue 14:00", "2026-12-29T14:00", "2027-01-05T14:00"),
        ("fri 16:00", "2026-12-25T16:00", "2027-01-01T16:00"),
        ("yesterday", "2026-12-31T00:00", "2026-12-31T00:00"),
        ("tomorrow 06:00", "2027-01-02T06:00", "2027-01-02T06:00"),
        ("today Asia/Tokyo", "2027-01-01T15:00", "2027-01-01T15:00"),
        ("sat 00:15 Asia/Tokyo", "2027-01-01T15:15", "2027-01-08T15:15"),
        ("22:00 Europe/Berlin", "2026-12-31T21:00", "2027-01-01T21:00"),
        ("2027-07-01 22:00 Europe/Berlin", "2027-07-01T20:00", "2027-07-01T20:00"),
        ("2027-01-03 10:00 UTC", "2027-01-03T10:00", "2027-01-03T10:00"),
        ("2027-01-03T10:00+02:00", "2027-01-03T08:00", "2027-01-03T08:00"),
        ("now", "2027-01-01T15:30", "2027-01-01T15:30"),
        ("2h", "2027-01-01T13:30", "2027-01-01T17:30"),
    ],
)
def test_a_time_is_the_latest_such_time_or_the_next(text, latest, coming):
    assert iso_time(parse_moment(text, NOW))[:16] == latest
    assert iso_time(parse_moment(text, NOW, after=NOW))[:16] == coming


@pytest.mark.parametrize(
    "text", ["", "UTC", "25:00", "10:00 pm", "22", "tue 14", "mondays", "22:00 Berlin", "now 10:00"]
)
def test_a_time_is_never_guessed(text):
    with pytest.raises(ValueError, match="expected a time such as"):
        parse_moment(text, NOW)


def test_a_bare_time_is_in_utc_on_any_host_and_is_printed_by_both_clocks():
    code = f"from fabwatch.cli.options import *; print(past_time('--since', '22:00', {NOW}))"
    env = os.environ | {"TZ": "JST-9"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert iso_time(float(done.stdout)) == "2026-12-31T22:00:00Z"
    assert done.stderr == "--since 22:00 is Thu 2026-12-31 22:00 UTC (Fri 07:00 JST here)\n"
