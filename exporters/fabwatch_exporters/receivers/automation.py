"""Sends each alert as JSON, for a site's own automation: to a webhook, or to an MQTT broker."""

import hmac
import json
import time
from collections.abc import Sequence
from typing import Literal

import aiohttp
from pydantic import SecretStr

from fabwatch.model.alert import Alert
from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.mqtt.connection import BrokerError, Connection
from fabwatch.mqtt.settings import BrokerSettings, TopicPrefix, topic_under
from fabwatch_exporters.receivers.base import DeliveryError, Receiver, ReceiverSettings
from fabwatch_exporters.receivers.endpoint import Endpoint, HttpSettings, encoded


class WebhookSettings(HttpSettings):
    type: Literal["webhook"]  # A POST of JSON.
    # A file that holds a secret, with which each request is signed.
    secret_file: SecretFile | None = None
    secret_env: SecretVariable | None = None  # Or an environment variable that holds it.

    def build(self) -> Receiver:
        return Webhook(Endpoint(self), self.secret("secret").read())


class Webhook(Receiver):
    def __init__(self, endpoint: Endpoint, secret: str | None) -> None:
        self._endpoint, self._secret = endpoint, SecretStr(secret) if secret else None

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            body = encoded(alert.to_json())
            headers = {"X-Fabwatch-Event-Id": alert.id, **self._signature(body)}
            await self._endpoint.post(session, body, headers)

    def _signature(self, body: bytes) -> dict[str, str]:
        if self._secret is None:
            return {}
        now = str(int(time.time()))  # Each attempt is signed anew, so a retry is not a replay.
        key, signed = self._secret.get_secret_value().encode(), f"{now}.".encode() + body
        return {
            "X-Fabwatch-Timestamp": now,
            "X-Fabwatch-Signature": f"sha256={hmac.new(key, signed, 'sha256').hexdigest()}",
        }


class MqttReceiverSettings(ReceiverSettings, BrokerSettings):
    type: Literal["mqtt"]  # The webhook's JSON, on a broker.
    topic: TopicPrefix = "fabwatch/alerts"  # Alerts go to `TOPIC/FABRIC/KEY`.

    def build(self) -> Receiver:
        self.credentials()
        return MqttReceiver(self)


class MqttReceiver(Receiver):
    """Publishes to one topic for each incident."""

    def __init__(self, settings: MqttReceiverSettings) -> None:
        self._settings = settings
        self._connection: Connection | None = None

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        # The connection is kept only after a success, so that a timeout also reconnects.
        connection, self._connection = self._connection, None
        try:
            if not connection or connection.is_lost:
                connection = await Connection.open(self._settings)
            for alert in alerts:
                subject = alert.incident["key"] if alert.incident else alert.type
                topic = topic_under(self._settings.topic, alert.fabric, subject)
                await connection.publish(topic, json.dumps(alert.to_json()).encode())
            self._connection = connection
        except BrokerError as error:
            raise DeliveryError(str(error)) from None
        finally:
            if connection and not self._connection:
                connection.abort()

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()
