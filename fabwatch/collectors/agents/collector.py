"""Collects the reports that host agents publish to an MQTT broker."""

import asyncio
from collections import deque
from dataclasses import replace
from typing import Literal

from pydantic import Field

from fabwatch.collectors.agents.fleet import Fleet, HeartbeatCheck, Message
from fabwatch.collectors.base import Collector, CollectorContext, CollectorSettings
from fabwatch.formats.agent_report import MAX_BYTES
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.mqtt.connection import BrokerError, Connection, keep_connected, max_backoff
from fabwatch.mqtt.settings import AGENTS_TOPIC, BrokerSettings, TopicFilter
from fabwatch.util.errors import SourceError
from fabwatch.util.tasks import DaemonThreadExecutor, cancel
from fabwatch.util.units import MINUTE

_INBOX_BYTES = 256 << 20
_OVERHEAD = 200  # The bytes that Python adds to a message.
_WAIT_FOR_AGENTS = 5 * MINUTE


class AgentsSettings(CollectorSettings, BrokerSettings):
    type: Literal["mqtt"] = "mqtt"  # The reports that host agents publish.
    # The topic filters to subscribe to.
    topics: tuple[TopicFilter, ...] = Field((f"{AGENTS_TOPIC}/#",), min_length=1)

    def build(self, name: str, context: CollectorContext) -> Collector:
        self.credentials()
        return AgentsCollector(name, self, context)


class AgentsCollector(Collector):
    def __init__(self, name: str, settings: AgentsSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name)
        self._settings, self._clock = settings, context.clock
        self._interval = context.interval
        self._fleet, self._reader = Fleet(name), DaemonThreadExecutor()
        self._inbox: deque[Message] = deque()
        self._inbox_bytes = 0
        self._dropped: dict[str, int] = {}
        self._listener: asyncio.Task[None] | None = None
        self._has_tried = asyncio.Event()
        self._failure: str | None = None
        self._subscribed_at = 0.0
        self._heartbeats: HeartbeatCheck | None = None

    async def collect(self) -> list[Batch]:
        self._listen()
        await self._has_tried.wait()
        if self._failure and not self._inbox:
            raise SourceError(self._failure)
        messages, self._inbox, self._inbox_bytes = self._inbox, deque(), 0
        dropped, self._dropped = self._dropped, {}
        now, reconnected_by = self._clock(), self._subscribed_at + max_backoff(self._interval)

        def gather() -> tuple[list[Batch], HeartbeatCheck]:
            self._fleet.ignored.update(dropped)
            return self._fleet.gather(messages), self._fleet.check_heartbeats(now, reconnected_by)

        batches, self._heartbeats = await self._reader.call(gather)
        self.note = self._heartbeats.note
        if not self._fleet and now - self._subscribed_at > _WAIT_FOR_AGENTS:
            topics = ", ".join(self._settings.topics)
            raise SourceError(f"no agent publishes to {topics}: check topics and access rules")
        return batches + self._fleet.lines.drain(now) or [Batch(self.source, (), now)]

    def sync_state(self, codec: StateCodec) -> None:
        self._fleet.lines.sync_state(codec)

    def describe(self, health: SourceHealth) -> SourceHealth:
        return replace(health, **self._heartbeats._asdict()) if self._heartbeats else health

    async def close(self) -> None:
        await cancel(self._listener)

    def _listen(self) -> None:
        if self._listener and self._listener.done():
            ended, self._listener = self._listener, None
            ended.result()  # The runner reports it, and the next sweep starts afresh.
        if not self._listener:
            listening = keep_connected(self._settings, self._interval, self._read, self._failed)
            self._listener = asyncio.create_task(listening)

    async def _read(self, connection: Connection) -> None:
        await connection.listen(self._settings.topics, self._subscribed, self._receive)

    def _subscribed(self) -> None:
        self._failure, self._subscribed_at = None, self._clock()
        self._has_tried.set()

    def _failed(self, error: BrokerError) -> None:
        self._failure = str(error)
        self._has_tried.set()

    def _receive(self, topic: str, payload: bytes) -> None:
        if len(payload) > MAX_BYTES:
            self._drop("oversized")
            return
        self._inbox.append(Message(topic, payload, self._clock()))
        self._inbox_bytes += _size(self._inbox[-1])
        while self._inbox_bytes > _INBOX_BYTES:
            self._inbox_bytes -= _size(self._inbox.popleft())
            self._drop("over the memory limit")

    def _drop(self, why: str) -> None:
        self._dropped[why] = self._dropped.get(why, 0) + 1


def _size(message: Message) -> int:
    return len(message.topic) + len(message.payload) + _OVERHEAD
