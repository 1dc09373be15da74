"""From incidents to receivers: routing, order, retries, storms and silences."""

import asyncio
import re
from contextlib import suppress

import pytest

from fabwatch.config.schema import Config
from fabwatch.delivery import dispatcher
from fabwatch.delivery.dispatcher import AlertFactory
from fabwatch.formats.settings_file import validate
from fabwatch.model.controls import Command, Remark, Silence
from fabwatch.web import answers
from fabwatch.web.requests import IncidentsQuery
from fabwatch_exporters.receivers.base import Receiver, ReceiverSettings
from tests.support.alerts import ROUTING_KEY
from tests.support.monitoring import monitoring, until
from tests.support.processes import PATIENCE, free_port
from tests.support.receivers import CHATS, HANG, PagerDutyServer, Service, SlackServer, require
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


async def test_no_master_reaches_a_receiver_whose_own_nodes_are_not_stuck(rig, tmp_path):
    for host in ("h1", "h2", "h3"):
        rig.set_link(f"{host}:mlx5_0", active=0)
    with Service() as server:
        async with monitoring(rig, tmp_path, hook(server, nodes=["h4"])) as monitor:
            await monitor.steps(3)
            await monitor.delivered()
    assert heard(server) == ["opened critical"]


@pytest.mark.slow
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
            assert monitor.dispatcher.health[0].queued == 3
            assert slow.bodies == []
            slow.outage = None
            await monitor.delivered()
    # One that timed out may have been taken after all, and so comes twice.
    texts = list(dict.fromkeys(slow.texts)) if impatient else slow.texts
    if kind == "slack":
        firsts = [text.split()[0].strip(":").lower() for text in texts]
        assert firsts == ["warning", "now", "resolved"], texts
    else:
        assert texts == quick.texts


@pytest.mark.slow
async def test_what_a_receiver_that_is_down_has_missed_outlives_a_restart(rig, tmp_path, caplog):
    down = {"type": "webhook", "url": f"http://127.0.0.1:{free_port()}/secret-path"}
    async with monitoring(rig, tmp_path, down) as monitor:
        await a_life(monitor)
        await until(lambda: monitor.dispatcher.health[0].error)
    assert "secret-path" not in caplog.text + str(monitor.dispatcher.health)
    with Service() as server:
        for _ in range(2):
            async with monitoring(rig, tmp_path, hook(server)) as monitor:
                await monitor.delivered()
    assert heard(server) == LIFE


@pytest.mark.slow
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("status", [401, 403, 404, 302, 400])
async def test_a_mended_receiver_hears_of_every_open_incident(rig, tmp_path, status, restart):
    with Service() as server:
        server.outage = status
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            for port in ("h1:mlx5_0", "h2:mlx5_1"):
                await monitor.steps()
                rig.set_link(port, **HALF)
                await monitor.steps(3)
            await until(lambda: server.attempts > 2)
            health = monitor.dispatcher.health[0]
            assert health.queued == 2
            assert health.dropped == 0
            assert f"HTTP {status}" in health.error
            if not restart:
                server.outage = None
                await until(lambda: not monitor.dispatcher.health[0].queued)
        server.outage = None
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            await monitor.delivered()
    assert sorted(body["incident"]["id"] for body in server.bodies) == [1, 2]


class Picky(Service):
    refused = "opened"

    def check(self, body, size):
        require(body["event"] != self.refused, "it cannot take this one")


async def test_a_refused_alert_holds_up_no_other_and_never_undoes_a_later_one(rig, tmp_path):
    with Picky() as server:
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            await a_life(monitor)
            await monitor.delivered()
            health = monitor.dispatcher.health[0]
    assert heard(server) == LIFE[1:]
    assert health.queued == 0
    assert health.dropped == 1
    assert health.error is None


@pytest.mark.slow
async def test_an_ending_is_given_up_only_once_the_receiver_accepts_others(rig, tmp_path):
    with Picky() as server:
        server.refused = "resolved"
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            await a_life(monitor)
            await until(lambda: len(server.refusals) > 2)
            assert monitor.dispatcher.health[0].dropped == 0
            await monitor.steps(3)  # The repair fails, and the incident reopens.
            await until(lambda: not monitor.dispatcher.health[0].queued)
            rig.set_link("h2:mlx5_1", **HALF)
            await monitor.steps(3)
            await until(lambda: len(server.bodies) == 4)
            await monitor.command(Command("repaired", 2, Remark(rig.now)))
            await until(lambda: monitor.dispatcher.health[0].error)
            rig.set_link("h2:mlx5_1", lanes=4, speed_gbps=400)
            rig.set_link("h3:mlx5_0", **HALF)
            await monitor.steps(3)
            await until(lambda: not monitor.dispatcher.health[0].queued)
            assert monitor.dispatcher.health[0].dropped == 2
            assert monitor.dispatcher.health[0].error is None


@pytest.mark.parametrize("error", [OSError(24, "secret"), MemoryError(), RuntimeError("secret")])
async def test_an_error_on_our_side_drops_nothing(rig, tmp_path, caplog, error):
    class Broken(Receiver):
        failure, sent = error, ()

        async def send(self, session, alerts):
            if self.failure:
                raise self.failure
            self.sent += tuple(alert.type for alert in alerts)

    async with monitoring(rig, tmp_path, pace=1e-4) as monitor:
        await monitor.dispatcher.start({"a": (ReceiverSettings(), broken := Broken())}, "east", "")
        await monitor.steps()
        rig.set_link("l0:1", **HALF)
        await monitor.steps(3)
        await until(lambda: monitor.dispatcher.health[0].failures > 10)
        assert monitor.dispatcher.health[0].error == f"unexpected {type(error).__name__}"
        broken.failure = None
        await until(lambda: not monitor.dispatcher.health[0].queued)
        assert broken.sent == ("opened",)
        assert monitor.dispatcher.health[0].dropped == 0
    assert "secret" not in caplog.text


async def test_an_alert_that_cannot_be_built_stops_no_other(rig, tmp_path, monkeypatch):
    def broken(news, kind, incident, *rest, build=AlertFactory.alert):
        return build(news, kind, None if incident.id == 1 else incident, *rest)

    with Service() as server:
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            monkeypatch.setattr(AlertFactory, "alert", broken)
            for port in ("h1:mlx5_0", "h2:mlx5_1"):
                await monitor.steps()
                rig.set_link(port, **HALF)
                await monitor.steps(3)
            monkeypatch.undo()
            await monitor.steps()
            await monitor.delivered()
    assert [body["incident"]["id"] for body in server.bodies] == [2, 1]


@pytest.mark.slow
async def test_a_full_queue_keeps_what_is_still_open(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("fabwatch.delivery.outbox.MAX_QUEUED", 2)
    with Service() as server:
        server.outage = 401
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            await monitor.steps()
            rig.set_link("h2:mlx5_1", **HALF)
            await monitor.steps(3)
            rig.set_link("l0:1", **HALF)
            await monitor.steps(3)
            await monitor.command(Command("repaired", 2, Remark(rig.now)))
            server.outage = None
            await until(lambda: not monitor.dispatcher.health[0].queued)
    last = {body["incident"]["id"]: body["event"] for body in server.bodies}
    assert last == {1: "opened", 2: "resolved"}


@pytest.mark.slow
async def test_retry_after_is_heeded(rig, tmp_path):
    with Service([200, (429, {"Retry-After": "1"})]) as server:
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            await a_life(monitor)
            await monitor.delivered()
    assert server.requests[1].time - server.requests[0].time >= 1


@pytest.mark.slow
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


@pytest.mark.slow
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
        listed = answers.incidents(monitor.snapshot, IncidentsQuery(), monitor.records)
    assert len(listed["incidents"]) == 500
    for server in servers.values():
        server.__exit__()
        (text,) = server.texts
        assert "500" in text
        assert re.search(r"h\d+", text)[0] == "h999", "the costliest comes first"


@pytest.mark.slow
async def test_faults_that_keep_coming_do_not_flood_a_chat(tmp_path):
    rig, pace = Rig(hosts=100, rails=1, pods=100), 0.05
    with SlackServer() as slack:
        async with monitoring(rig, tmp_path, hook(slack, type="slack"), pace=pace) as monitor:
            for host in range(1, 101):
                await monitor.steps()
                rig.set_link(f"h{host}:mlx5_0", **HALF)
            await monitor.steps(2)
            await monitor.delivered()
            assert monitor.dispatcher.health[0].sent == 100
    times = [request.time for request in slack.requests]
    assert all(late - early > 60 * pace for early, late in zip(times, times[10:], strict=False))


@pytest.mark.slow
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
            assert len(monitor.snapshot.incidents) == 1
            assert monitor.dispatcher.health[0].queued == 0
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


@pytest.mark.slow
async def test_a_reload_does_not_hang_on_a_sender_that_misses_its_cancellation(rig, tmp_path):
    class Deaf(Receiver):
        sending = asyncio.Event()

        async def send(self, session, alerts):
            self.sending.set()
            with suppress(asyncio.CancelledError):
                await asyncio.Future()

    async with monitoring(rig, tmp_path) as monitor, asyncio.timeout(PATIENCE):
        await monitor.dispatcher.start({"deaf": (ReceiverSettings(), Deaf())}, "east", "")
        await monitor.steps()
        rig.bounce("l0:1", times=2)
        await monitor.steps(2)
        await Deaf.sending.wait()
        await monitor.dispatcher.start({}, "east", "")
        assert monitor.dispatcher.health == ()


@pytest.mark.slow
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


async def test_a_receiver_is_told_when_its_incident_turns_out_to_be_wider(rig, tmp_path):
    with Service() as server:
        async with monitoring(rig, tmp_path, hook(server)) as monitor:
            for links in ((), ("l0:1",), ("l0:2", "l0:3")):
                for link in links:
                    rig.set_link(link, **HALF)
                await monitor.steps()
            await monitor.steps(3)
            await monitor.delivered()
    assert heard(server) == ["opened critical", "report critical"]
    assert "wider fault\n3 links of l0 run slow" in server.bodies[-1]["text"]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("after", "names"),
    [
        pytest.param([("b", {})], ["webhook"], id="one is removed"),
        pytest.param([("b", {}), ("a", {})], ["webhook", "webhook-2"], id="they swap"),
        pytest.param([("b", {"timeout": 9})], ["webhook"], id="the other is edited too"),
        pytest.param([("b", {"name": "webhook"})], ["webhook"], id="it takes the other's name"),
        pytest.param(
            [("b", {}), ("c", {})], ["webhook", "webhook-2"], id="an address is corrected"
        ),
    ],
)
async def test_an_unnamed_receiver_keeps_its_own_queue(
    rig, tmp_path, monkeypatch, after, names, restarts
):
    monkeypatch.setattr(dispatcher, "_FLUSH_TIMEOUT", 0)
    with Service() as a, Service() as b, Service() as c:
        servers = {"a": a, "b": b, "c": c}
        notify = [hook(servers[x], **keys) for x, keys in after]
        a.outage = 503
        async with monitoring(rig, tmp_path, hook(a), hook(b)) as monitor:
            await monitor.steps()
            rig.set_link("l0:1", **HALF)
            await monitor.steps(3)
            await until(lambda: [x.queued for x in monitor.dispatcher.health] == [1, 0])
            if not restarts:
                receivers = validate(Config, {"notify": notify}, tmp_path).receivers()
                await monitor.dispatcher.start(receivers, "east", "")
                await until(
                    lambda: not any(x.queued for x in monitor.dispatcher.health if not x.failures)
                )
        a.outage = None
        async with monitoring(rig, tmp_path, *notify) as monitor:
            await monitor.steps()
            await monitor.delivered()
            assert [x.name for x in monitor.dispatcher.health] == names
    for name, server in servers.items():
        assert heard(server) == ["opened critical"] * (name in dict(after))
    assert b"secret-path" not in (tmp_path / "fabwatch.db").read_bytes()
