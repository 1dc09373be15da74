"""Which incidents a receiver gets, and when."""

from dataclasses import replace
from datetime import datetime

import pytest

from fabwatch.delivery.selection import Selection
from fabwatch.model.controls import Command, Remark
from fabwatch.model.topology import Tier
from fabwatch.util.errors import InputError
from tests.support.alerts import settings
from tests.support.monitoring import monitoring, until
from tests.support.receivers import Service
from tests.support.rig import HALF, Rig, job, port

OFFICE = "Mon-Fri 09:00-18:00 Europe/Berlin"


def selection(**keys):
    return Selection(settings("webhook", url="http://127.0.0.1", **keys))


def at(text):
    return datetime.fromisoformat(text).timestamp()


def heard(server):
    return [(x["event"], x["incident"] and x["incident"]["severity"]) for x in server.bodies]


@pytest.fixture(scope="module")
def snapshot():
    """Slow links of h1 and of a long trunk, and a dead switch."""
    rig = Rig().in_racks(h1="A1", h2="A2", l0="N1")
    links = (
        x._replace(tier=Tier.SCALE_ACROSS) if x.a == port("l1:51") else x for x in rig.plan.links
    )
    rig.plan = replace(rig.plan, links=tuple(links))
    rig.step().set_link("l0:1", **HALF)
    rig.step(20).set_link("l1:51", **HALF)
    rig.step(20).power_off("l3")
    return rig.step(3).snapshot


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"host", "trunk", "switch"}),
        ({"exclude_nodes": ["H1"]}, {"trunk", "switch"}),
        ({"exclude_nodes": ["l[0,3]"]}, {"trunk"}),
        ({"exclude_nodes": ["l0:1"], "nodes": ["h*"]}, {"switch"}),
        ({"racks": ["n*"]}, {"host"}),
        ({"racks": ["A[2-9]"]}, {"switch"}),
        ({"racks": ["Hall A1"]}, set()),
        ({"racks": ["*"], "nodes": ["s1"]}, set()),
        ({"tiers": ["scale-across"]}, {"trunk"}),
        ({"tiers": ["scale-out"], "racks": ["A1"], "exclude_nodes": ["l3"]}, {"host"}),
    ],
)
def test_an_incident_passes_if_one_of_its_links_passes_every_filter(snapshot, keys, expected):
    names, chosen = {1: "host", 2: "trunk", 3: "switch"}, selection(**keys)
    assert {names[x.id] for x in snapshot.incidents if chosen.has_incident(snapshot, x)} == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({"racks": ["A1"]}, True), ({"racks": ["A2"]}, False), ({"exclude_nodes": ["h1"]}, False)],
)
def test_a_windows_report_goes_by_its_links(snapshot, keys, expected):
    for window in (["h1"], ["l0:1"]):
        assert selection(**keys).has_window(snapshot, window) is expected


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ("2027-03-26T07:59Z", False),
        ("2027-03-26T08:00Z", True),
        ("2027-03-28T03:59Z", True),  # Saturday's night, in which summer time began.
        ("2027-03-28T04:00Z", False),
        ("2027-03-29T07:00Z", True),
        ("2027-03-29T16:00Z", False),
    ],
)
def test_hours_follow_the_zones_clocks(time, expected):
    chosen = selection(hours=[OFFICE, "Sat 22:00-06:00 Europe/Berlin"])
    assert chosen.is_in_hours(at(time)) is expected


@pytest.mark.parametrize("hours", ["9-5", ["Mon 09:00-18:00 Berlin"], 9, [{"days": "Mon"}]])
def test_wrong_hours_are_refused(hours):
    with pytest.raises(InputError, match="hours"):
        selection(hours=hours)


async def test_what_is_still_open_is_sent_when_the_hours_begin(tmp_path):
    rig = Rig()
    rig.now = at("2027-01-15T07:50Z")
    with Service() as server:
        keys = {"type": "webhook", "url": server.url, "hours": OFFICE}
        async with monitoring(rig, tmp_path, keys) as monitor:
            for link in ("l0:1", "l1:2"):
                await monitor.steps()
                rig.set_link(link, **HALF)
                await monitor.steps()
            rig.set_link("l0:1", lanes=4, speed_gbps=400)
            await monitor.command(Command("repaired", 1, Remark(rig.now)))
            await monitor.announce(["The breaker has tripped"])
            await monitor.steps(5)
            await monitor.delivered()
        assert server.bodies == []
        for _ in range(2):
            async with monitoring(rig, tmp_path, keys) as monitor:
                await monitor.steps()
                await monitor.delivered()
    report, opened = server.bodies
    assert "tripped\nThis was at 2027-01-15T07:54:00Z" in report["text"]
    assert (opened["event"], opened["incident"]["id"]) == ("opened", 2)
    assert opened["time"] == "2027-01-15T08:00:00Z"


async def test_after_hours_an_incident_is_kept_alive_and_resolved_but_not_escalated(tmp_path):
    rig = Rig(jobs=(job(),))
    rig.now = at("2027-01-15T16:56Z")
    with Service() as server, Service() as manager:
        hook = {"type": "webhook", "url": server.url, "hours": OFFICE}
        repeated = hook | {"type": "alertmanager", "url": manager.url, "repeat_every": 0.02}
        async with monitoring(rig, tmp_path, hook, repeated) as monitor:
            for _ in range(2):
                await monitor.steps()
                rig.bounce("l0:1")
            await monitor.steps()
            rig.set_link("l0:1", **HALF)
            await monitor.steps(3)
            assert monitor.snapshot.incidents[0].severity == "critical"
            before = len(manager.bodies)
            await until(lambda: len(manager.bodies) > before + 2)
            assert {x["labels"]["severity"] for body in manager.bodies for x in body} == {"warning"}
            await monitor.command(Command("repaired", 1, Remark(rig.now)))
            await monitor.delivered()
    assert heard(server) == [("opened", "warning"), ("resolved", "critical")]
