"""Publishes alerts as JSON to an MQTT broker, with one topic for each incident."""

import json
from collections.abc import Sequence
from typing import Literal

import aiohttp

from fabwatch.model.alert import Alert
from fabwatch.mqtt.connection import BrokerError, Connection
from fabwatch.mqtt.settings import BrokerSettings, TopicPrefix, topic_under
from fabwatch_exporters.receivers.base import DeliveryError, Receiver, ReceiverSettings


class MqttReceiverSettings(ReceiverSettings, BrokerSettings):
    type: Literal["mqtt"]  # The webhook's JSON, on a broker.
    topic: TopicPrefix = "fabwatch/alerts"  # Alerts go to `TOPIC/FABRIC/KEY`.

    def build(self) -> Receiver:
        self.credentials()
        return MqttReceiver(self)


class MqttReceiver(Receiver):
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
