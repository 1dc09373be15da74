import asyncio
import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from fabwatch.config.schema import Config
from fabwatch.formats.settings_file import validate
from fabwatch.model.alert import Alert, AlertType
from fabwatch.mqtt.settings import AGENTS_TOPIC
from fabwatch.util.errors import InputError
from fabwatch_exporters.receivers.base import DeliveryError
from tests.support.mosquitto import PASSWORD, eventually, open_mosquitto, secure_mosquitto  # noqa: F401

ALERT = Alert("e1", AlertType.OPENED, 1_800_000_000, "east", {"key": "0123abcd", "kind": "flap"})


def receiver(**keys):
    given = {key: str(value) for key, value in keys.items() if value}
    return validate(Config, {"notify": [{"type": "mqtt", **given}]}, Path()).notify[0].build()


async def test_alerts_arrive_in_order_under_topics_of_their_own(broker):
    sender = receiver(**broker.keys)
    test = replace(ALERT, type=AlertType.TEST, incident=None, fabric="a/b+#\0 ü")
    async with broker.overheard() as heard, broker.overheard(f"{AGENTS_TOPIC}/#") as collected:
        await sender.send(None, [ALERT, test])
        await eventually(lambda: len(heard) == 2)
    await sender.close()
    assert [(topic, json.loads(body)) for topic, body in heard] == [
        ("fabwatch/alerts/east/0123abcd", ALERT.to_json()),
        ("fabwatch/alerts/a%2Fb%2B%23%00%20%C3%BC/test", test.to_json()),
    ]
    assert collected == []


async def test_a_broker_that_hangs_or_is_down_is_tried_again(broker):
    sender = receiver(**broker.keys)
    await sender.send(None, [ALERT])
    broker.process.send_signal(signal.SIGSTOP)
    for _ in ("while publishing", "while connecting"):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sender.send(None, [ALERT]), 0.1)
    broker.kill()
    with pytest.raises(DeliveryError, match=r"^cannot reach the broker: Connection ref") as failure:
        await sender.send(None, [ALERT])
    assert failure.value.retry
    broker.start()
    async with broker.overheard() as heard:
        await sender.send(None, [ALERT])
        assert len(await eventually(lambda: heard)) == 1
    await sender.close()


async def test_tls_and_credentials(secure_broker, monkeypatch, caplog):
    keys = secure_broker.keys
    monkeypatch.setenv("RIGHT", PASSWORD)
    monkeypatch.setenv("WRONG", "hunter2")
    refusals = {
        "check the username and password": {"password_file": None, "password_env": "WRONG"},
        "certificate is not trusted": {"ca_file": None},
        "another name": {"url": keys["url"].replace("127.0.0.1", "localhost")},
        "wants a cert_file|closed the connection": {"cert_file": None, "key_file": None},
    }
    for reason, change in refusals.items():
        with pytest.raises(DeliveryError, match=reason):
            await receiver(**keys | change).send(None, [ALERT])
    async with secure_broker.overheard() as heard:
        for change in ({}, {"password_file": None, "password_env": "RIGHT"}):
            sender = receiver(**keys | change)
            await sender.send(None, [ALERT])
            await sender.close()
        await eventually(lambda: len(heard) == 2)
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"url": "http://broker"}, r"notify\[1\].url: expected mqtt://"),
        ({"url": "mqtt://me:hunter2@broker"}, "with no user"),
        ({"url": "mqtt://broker:99999"}, "expected mqtt://"),
        ({"topic": "alerts/#"}, r"with no \+, # or \$"),
        ({"ca_file": "ca.pem"}, "starts with mqtts://"),
        ({"password_env": "X"}, "needs a username"),
        ({"username": "me", "password_env": "hunter2"}, "password_env names is unset or empty"),
        ({"username": "me", "password_file": "absent"}, "cannot read password_file absent"),
        ({"url": "mqtts://broker", "ca_file": __file__}, "expected unencrypted PEM"),
        ({"url": "mqtts://broker", "cert_file": "absent"}, "cannot load cert_file absent"),
    ],
)
def test_bad_settings_are_refused_at_the_start(keys, message):
    with pytest.raises(InputError, match=message) as refusal:
        receiver(**{"url": "mqtt://broker"} | keys)
    assert "hunter2" not in str(refusal.value)
