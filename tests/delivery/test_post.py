"""From incidents to receivers: routing, order, retries, storms and silences."""

import asyncio
import re
from contextlib import suppress

import pytest

from fabwatch.model.controls import Command, Remark, Silence
from fabwatch.web import api
from fabwatch_exporters.base import Receiver, ReceiverSettings
from tests.support.alerts import ROUTING_KEY
from tests.support.monitoring import monitoring, until
from tests.support.processes import PATIENCE, free_port
from tests.support.receivers import CHATS, HANG, PagerDutyServer, Service, SlackServer
from tests.support.rig import HALF, Rig, job

LIFE = ["opened warning", "escalated critical", "resolved critical"]


def hook(server, **keys):
    return {"type": "webhook", "url": server.url, **keys}


def heard(server):
    return [f"{body['event']} {body['incident']['severity']}" for body in server.bodies]


async def a_life(monitor):
    """Info, warning, critical, resolved."""
    rig = monitor.rig
    for _ in range(2):
        await monitor.steps()
        rig.bounce("l0:1")
    await monitor.steps()
    rig.set_link("l0:1", **HALF)
    await monitor.steps(3)
    await monitor.command(Command("repaired", 1, Remark(rig.now)))


@pytest.fixture
def rig():
    return Rig(jobs=(job(),))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"min_severity": "info"}, ["opened info", "escalated warning", *LIFE[1:]]),
        ({}, LIFE),
        ({"min_severity": "critical"}, ["opened critical", LIFE[2]]),
        ({"kinds": ["flap"], "nodes": ["h[1-2]"]}, LIFE),
        ({"nodes": ["l*"]}, LIFE),
        ({"kinds": ["optics"]}, []),
        ({"nodes": ["h[2-4]", "l1"]}, []),
    ],
)
async def test_an_incident_opens_when_a_receiver_first_hears_of_it(rig, tmp_path, keys, expected):
    with Service() as server:
        async with monitoring(rig, tmp_path, hook(server, **keys)) as monitor:
            await a_life(monitor)
            await monitor.delivered()
    assert heard(server) == expected


@pytest.mark.parametrize("outage", [500, (429, {"Retry-After": "0"}), HANG])
@pytest.mark.parametrize("kind", ["webhook", "slack"])
async def test_a_receiver_that_fails_for_a_while_gets_it_all_and_delays_no_other(
    rig, tmp_path, outage, kind
):
    with {"webhook": Service, "slack": SlackServer}[kind]() as slow, Service() as quick:
        slow.outage = outage
        impatient = {"timeout": 0.05} if outage == HANG else {}
        receivers = hook(slow, type=kind, **impatient), hook(quick, name="quick")
        async with monitoring(rig, tmp_path, *receivers) as monitor:
            await a_life(monitor)
            await until(lambda: len(quick.bodies) == 3 and slow.attempts > 2)
            assert (monitor.post.health[0].queued, slow.bodies) == (3, [])
            slow.outage = None
            await monitor.delivered()
    # One that timed out may have been taken after all, and so comes twice.
    texts = list(dict.fromkeys(slow.texts)) if impatient else slow.texts
    if kind == "slack":
        firsts = [text.split()[0].strip(":").lower() for text in texts]
        assert firsts == ["warning", "now", "resolved"], texts
    else:
        assert texts == quick.texts


async def test_what_a_receiver_that_is_down_has_missed_outlives_a_restart(rig, tmp_path, caplog):
    down = {"type": "webhook", "url": f"http://127.0.0.1:{free_port()}/secret-path"}
    async with monitoring(rig, tmp_path, down) as monitor:
        await a_life(monitor)
        await until(lambda: monitor.post.health[0].error)
    assert "secret-path" not in caplog.text + str(monitor.post.health)
    with Service() as server:
        for _ in range(2):
            async with monitoring(rig, tmp_path, hook(server)) as monitor:
                await monitor.delivered()
    assert heard(server) == LIFE


@pytest.mark.parametrize("status", [404, 302])
async def test_a_refusal_is_not_retried(rig, tmp_path, caplog, status):
    with Service([(status, {"Location": "/elsewhere"})]) as server:
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            await a_life(monitor)
            await monitor.delivered()
    assert (server.attempts, heard(server), monitor.post.health[0].dropped) == (3, LIFE[1:], 1)
    assert f"HTTP {status}" in caplog.text


async def test_retry_after_is_heeded(rig, tmp_path):
    with Service([200, (429, {"Retry-After": "1"})]) as server:
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            await a_life(monitor)
            await monitor.delivered()
    assert server.requests[1].time - server.requests[0].time >= 1


@pytest.mark.parametrize("interval", [1, 10, 60])
@pytest.mark.parametrize("switch", ["l0", "s1"])
async def test_a_switch_failure_gives_one_message(tmp_path, switch, interval):
    rig = Rig(hosts=8, pods=2, interval=interval, jobs=(job(nodes=("h1", "h2", "h7")),))
    rig.load(0.5)
    with SlackServer() as slack:
        async with monitoring(rig, tmp_path, hook(slack, type="slack")) as monitor:
            await monitor.steps(3)
            rig.power_off(switch)
            await monitor.steps(min(900 // interval, 90))
            await monitor.delivered()
    assert len(slack.texts) == 1, slack.texts
    assert f"{switch} lost" in slack.texts[0]


async def test_500_faults_at_once_are_one_digest_in_every_chat_and_all_in_the_api(tmp_path):
    rig = Rig(hosts=1000, rails=1, pods=1000, jobs=(job(nodes=("h999", "h1000")),))
    servers = {kind: make(limited=True).__enter__() for kind, make in CHATS.items()}
    receivers = (hook(server, type=kind) for kind, server in servers.items())
    async with monitoring(rig, tmp_path, *receivers, pace=1) as monitor:
        await monitor.steps()
        for host in range(1, 1001, 2):
            rig.set_link(f"h{host}:mlx5_0", **HALF)
        await monitor.steps(3)
        await monitor.delivered()
        listed = api.listing(monitor.snapshot, api.parse_query("incidents", {}), monitor.records)
    assert len(listed["incidents"]) == 500
    for server in servers.values():
        server.__exit__()
        (text,) = server.texts
        assert "500" in text
        assert re.search(r"h\d+", text)[0] == "h999", "the costliest comes first"


async def test_faults_that_keep_coming_do_not_flood_a_chat(tmp_path):
    rig, pace = Rig(hosts=100, rails=1, pods=100), 0.05
    with SlackServer() as slack:
        async with monitoring(rig, tmp_path, hook(slack, type="slack"), pace=pace) as monitor:
            for host in range(1, 101):
                await monitor.steps()
                rig.set_link(f"h{host}:mlx5_0", **HALF)
            await monitor.steps(2)
            await monitor.delivered()
            assert monitor.post.health[0].sent == 100
    times = [request.time for request in slack.requests]
    assert all(late - early > 60 * pace for early, late in zip(times, times[10:], strict=False))


async def test_a_silence_holds_alerts_back_until_it_expires(rig, tmp_path):
    with Service() as server:
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            await monitor.steps()
            quiet = Silence(0, rig.now, rig.now + 600, Remark(0), patterns=("h1",))
            await monitor.add_silence(quiet)
            rig.set_link("l0:1", **HALF)
            await monitor.steps(4)
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            await monitor.steps(5)
            assert (len(monitor.snapshot.incidents), monitor.post.health[0].queued) == (1, 0)
            assert server.bodies == []
            await monitor.steps()
            await monitor.delivered()
    assert heard(server) == ["opened critical"]


async def test_a_pager_hears_of_an_acknowledgement_during_a_silence(rig, tmp_path):
    with PagerDutyServer() as pager:
        duty = hook(pager, type="pagerduty", routing_key=ROUTING_KEY)
        async with monitoring(rig, tmp_path, duty) as monitor:
            await monitor.steps()
            rig.bounce("l0:1", times=2)
            await monitor.steps(2)
            quiet = Silence(0, rig.now, rig.now + 600, Remark(0), patterns=("h1",))
            await monitor.add_silence(quiet)
            await monitor.command(Command("ack", 1, Remark(rig.now)))
            rig.set_link("l0:1", **HALF)
            await monitor.steps(3)
            await monitor.delivered()
            assert [x["event_action"] for x in pager.bodies] == ["trigger", "acknowledge"]
            await monitor.steps(8)
            await monitor.delivered()
    assert [x["payload"]["severity"] for x in pager.bodies[::2]] == ["warning", "critical"]


async def test_a_reload_does_not_hang_on_a_sender_that_misses_its_cancellation(rig, tmp_path):
    class Deaf(Receiver):
        sending = asyncio.Event()

        async def send(self, session, alerts):
            self.sending.set()
            with suppress(asyncio.CancelledError):
                await asyncio.Future()

    async with monitoring(rig, tmp_path) as monitor, asyncio.timeout(PATIENCE):
        await monitor.post.start({"deaf": (ReceiverSettings(), Deaf())}, "east", "")
        await monitor.steps()
        rig.bounce("l0:1", times=2)
        await monitor.steps(2)
        await Deaf.sending.wait()
        await monitor.post.start({}, "east", "")
        assert monitor.post.health == ()


async def test_reports_and_acknowledgements_go_to_those_that_want_them(rig, tmp_path):
    with Service() as server, PagerDutyServer() as pager:
        rig.load(0.5)
        duty = hook(pager, type="pagerduty", routing_key=ROUTING_KEY)
        async with monitoring(rig, tmp_path, hook(server), duty) as monitor:
            await monitor.steps()
            rig.set_link("l0:1", **HALF)
            await monitor.steps(3)
            await monitor.command(Command("ack", 1, Remark(rig.now)))
            fields = {"nodes": ("h1",), "patterns": ("h1",), "maintenance": True}
            await monitor.add_silence(Silence(0, rig.now, rig.now + 300, Remark(0), **fields))
            rig.set_link("l0:1", lanes=4, speed_gbps=400)
            await monitor.command(Command("repaired", 1, Remark(rig.now)))
            await monitor.steps(65)
            await monitor.delivered()
    assert [x["event_action"] for x in pager.bodies] == ["trigger", "acknowledge", "resolve"]
    assert [(x["event"], (x["text"] or "").partition("\n")[0]) for x in server.bodies] == [
        ("opened", ""),
        ("resolved", ""),
        ("report", "Maintenance of h1 has ended: 4 links as before"),
        ("report", "The repair has held"),
    ]
