import asyncio
import json
from dataclasses import replace

import aiohttp
import pytest

from fabwatch.delivery import Outbox
from fabwatch.model.errors import InputError
from fabwatch.model.finding import Severity
from fabwatch.model.job import Job
from fabwatch_exporters.receiver import DeliveryError
from fabwatch_exporters.slack import SlackSettings, message
from fabwatch_exporters.webhook import WebhookSettings
from tests.support.processes import Webhook, free_port
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def events():
    """A flap's life: info, warning, critical, resolved."""
    rig = Rig(jobs=(Job("<!channel> & *train*", ("h1", "h2"), 512),)).step()
    for times in (1, 1):
        rig.bounce("l0:1", times)
        rig.step()
    rig.minutes(15, lambda: rig.bounce("l0:1"))
    return rig.minutes(330).events


async def deliver(settings, events):
    outbox = Outbox("hook", settings.build("east"), settings.min_severity, first_backoff=0.001)
    for event in events:
        outbox.put(event)
    async with aiohttp.ClientSession() as session:
        sender = asyncio.create_task(outbox.drain(session))
        await outbox.empty.wait()
        sender.cancel()
    return outbox.health


def heard(hook):
    return [f"{body['event']} {body['incident']['severity']}" for body in hook.bodies]


@pytest.mark.parametrize(
    ("least", "expected"),
    [
        (Severity.INFO, ["opened info", "escalated warning", "escalated critical"]),
        (Severity.WARNING, ["opened warning", "escalated critical"]),
        (Severity.CRITICAL, ["opened critical"]),
    ],
)
async def test_an_incident_opens_when_a_receiver_first_hears_of_it(events, least, expected):
    with Webhook() as hook:
        await deliver(WebhookSettings(type="webhook", url=hook.url, min_severity=least), events)
    assert heard(hook) == [*expected, "resolved critical"]


async def test_a_receiver_that_fails_for_a_while_gets_everything_in_order(events):
    with Webhook([(500, {}), (429, {"Retry-After": "0"}), (200, {}), (503, {})]) as hook:
        health = await deliver(WebhookSettings(type="webhook", url=hook.url), events)
    assert heard(hook) == ["opened warning", "escalated critical", "resolved critical"]
    assert (health.sent, health.failures, health.dropped) == (3, 3, 0)


@pytest.mark.parametrize("status", [404, 302])
async def test_a_refusal_is_not_retried_and_does_not_log_the_url(events, caplog, status):
    with Webhook([(status, {"Location": "/elsewhere"})]) as hook:
        health = await deliver(WebhookSettings(type="webhook", url=hook.url), events)
    assert (hook.attempts, health.sent, health.dropped) == (3, 2, 1)
    assert f"HTTP {status}" in caplog.text
    assert "secret-path" not in caplog.text


async def test_failures_say_whether_and_when_to_retry(events):
    async def failure(url):
        async with aiohttp.ClientSession() as session:
            with pytest.raises(DeliveryError) as caught:
                await WebhookSettings(type="webhook", url=url).build("").send(session, events[0])
        return caught.value

    refused = await failure(f"http://127.0.0.1:{free_port()}/secret-path")
    assert refused.retry
    assert "secret-path" not in str(refused)
    with Webhook([(429, {"Retry-After": "7"})]) as hook:
        assert (await failure(hook.url)).wait == 7


async def test_slack_gets_the_cable_the_cost_and_the_action_as_plain_text(events, tmp_path):
    with Webhook() as hook:
        (tmp_path / "url").write_text(hook.url + "\n")
        await deliver(SlackSettings(type="slack", url_file=tmp_path / "url"), events)
    header, section = (block["text"] for block in hook.bodies[0]["blocks"])
    assert header["text"] == "Warning: flap on east"
    assert section["type"] == "plain_text"
    for words in (
        "h1:mlx5_0 ↔ l0:1",
        "512 GPUs of &lt;!channel&gt; &amp; *train*",
        "Action: Reseat",
    ):
        assert words in section["text"]
    assert "<" not in json.dumps(hook.bodies)


def test_slack_messages_fit_its_limits(events):
    incident = events[1].incident
    wordy = replace(incident, findings=(replace(incident.lead, summary="a&" * 4000),))
    header, section = message(replace(events[1], incident=wordy), "x" * 200)["blocks"]
    assert len(header["text"]["text"]) <= 150
    assert len(section["text"]["text"]) <= 3000
    assert section["text"]["text"].endswith(("&amp;…", "&amp;a…"))


def test_a_bad_url_is_refused_without_being_shown():
    with pytest.raises(InputError, match="http://") as caught:
        WebhookSettings(type="webhook", url="hooks.example.org/secret").build("")
    assert "secret" not in str(caught.value)
