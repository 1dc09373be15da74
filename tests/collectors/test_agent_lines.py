"""Log lines reach the daemon once each, though reports are lost and either side restarts."""

import json
import random

import pytest

from fabwatch.collectors.agents.fleet import Fleet, Message
from fabwatch.collectors.agents.lines import Outbox
from fabwatch.formats.agent_lines import decode_line, encode_line
from fabwatch.formats.agent_report import Head, encode
from fabwatch.model.log_line import Endpoint, LineType, LogLine, Origin
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import ParseError
from tests.support.logs import numbers
from tests.support.rig import START


def line(number, time=START):
    at = Endpoint("gpu01", f"eth{number}")
    return LogLine(LineType.LINK_DOWN, Origin.KERNEL, "Link down", at, time=time)


class Site:
    def __init__(self, skew=0):
        self.now, self.skew, self.outbox, self.fleet = START, skew, Outbox(), Fleet("mqtt")
        self.agent_state, self.daemon_state, self.seen, self.count = {}, {}, [], 0

    def log(self, count=1):
        self.outbox.add(line(self.count + x, self.now + self.skew) for x in range(count))
        self.count += count
        self.outbox.sync_state(StateCodec(self.agent_state, loading=False))

    def report(self, copies=1, wait=10):
        self.now += wait
        wall = self.now + self.skew
        self.outbox.release()
        lines = self.outbox.next_report(wall)
        self.outbox.accepted(lines, wall)
        head = Head(run=1, sequence=int(self.now), sent=self.now, wall=wall, interval=10, log=lines)
        self.fleet.gather([Message("a/gpu01", encode(head), self.now + 0.03)] * copies)
        for batch in self.fleet.lines.drain(self.now):
            self.seen += batch.lines
            batch.acknowledge()

    def restart_agent(self, state):
        self.outbox = Outbox()
        self.outbox.sync_state(StateCodec(state, loading=True))

    @property
    def note(self):
        return self.fleet.check_heartbeats(self.now, 0).note


@pytest.mark.parametrize("seed", range(10))
def test_random_losses_repeats_and_crashes(seed):
    chance, site, saved = random.Random(seed), Site(), 0
    site.report()
    for _ in range(100):
        match chance.choice(["log", "log", "report", "report", "agent", "save", "daemon"]):
            case "log":
                site.log(chance.choice([1, 1, 20]))
            case "report":
                site.report(copies=chance.choice([0, 1, 2]))
            case "agent" if site.agent_state:
                site.restart_agent(site.agent_state)
            case "save":
                site.fleet.lines.sync_state(StateCodec(site.daemon_state, loading=False))
                saved = len(site.seen)
            case "daemon":
                site.fleet = Fleet("mqtt")
                site.fleet.lines.sync_state(StateCodec(site.daemon_state, loading=True))
                del site.seen[saved:]
    site.report(), site.report()
    assert numbers(site.seen) == list(range(site.count))
    assert "lost" not in site.note


def test_a_backlog_survives_three_lost_reports_in_a_row_and_a_crash():
    site = Site()
    site.report()
    site.log(1500)
    for copies in (1, 0, 0, 0, 1):
        site.report(copies)
    site.restart_agent(site.agent_state)
    for _ in range(8):
        site.report()
    assert numbers(site.seen) == list(range(1500))


def test_lines_that_the_daemon_missed_for_an_hour_are_counted():
    site = Site()
    site.report()
    site.log(3)
    site.report(copies=0)
    site.report(wait=3700)
    assert site.seen == []
    assert "3 log lines lost or unreadable (gpu01)" in site.note


def test_an_agent_that_lost_its_state_adds_only_what_is_new():
    site = Site()
    site.log()
    site.report()
    site.restart_agent({})
    site.outbox.add([line(0), line(1, site.now)])
    site.report()
    assert numbers(site.seen) == [0, 1]


def test_an_agent_with_an_old_copy_of_its_state_is_still_heard():
    site = Site()
    site.log()
    old = dict(site.agent_state)
    site.log(5)
    site.report()
    site.restart_agent(old)
    site.log()
    site.report()
    assert numbers(site.seen) == list(range(7))


@pytest.mark.parametrize("skew", [0, 900, -7200])
def test_times_are_on_the_daemons_clock(skew):
    site = Site(skew)
    site.log()
    site.report()
    assert [x.time for x in site.seen] == [START]


def test_a_line_keeps_every_field():
    ends = (
        Endpoint("a", "1", "0000:41:00.0", 2**64 - 1, 3, "::1", "fe80::1", (1, 35)),
        Endpoint("b"),
    )
    whole = LogLine(
        LineType.NO_ANSWER, Origin.MANAGER, "é", *ends, START, 1.5, "why", 0, "7", 9, START
    )
    assert decode_line(encode_line(whole)) == whole


def changed(**fields):
    return json.dumps(json.loads(encode_line(line(1))) | fields)


def test_unknown_keys_are_ignored_and_text_stays_text():
    read = decode_line(changed(new=1, at={"node": "a\x1b[2J", "new": 2}, text="a\n" * 9000))
    assert (read.at, read.text) == (Endpoint("a?[2J"), "a?" * 512)


@pytest.mark.parametrize(
    "fields",
    [
        {"type": "newer"},
        {"time": None},
        {"time": float("nan")},
        {"count": 0},
        {"at": 3},
        {"at": ["\x1b"]},
        {"at": {"guid": 2**64}},
        {"peer": {"path": [1] * 99}},
    ],
)
def test_a_bad_line_is_refused(fields):
    with pytest.raises(ParseError):
        decode_line(changed(**fields))
