"""Turns an agent's sweeps into reports, and buffers them until the broker accepts them."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fabwatch.collectors.agents.lines import Outbox
from fabwatch.collectors.sysfs import this_host
from fabwatch.formats.agent_report import MAX_BYTES, MAX_READINGS, MAX_TEXT, Head, encode, pack
from fabwatch.model.batch import Batch
from fabwatch.model.source_health import SourceHealth
from fabwatch.mqtt.connection import BrokerError, Connection, keep_connected
from fabwatch.mqtt.settings import PublishSettings, topic_under
from fabwatch.util.arrays import Counts
from fabwatch.util.tasks import cancel

_MAX_READING_BYTES = MAX_BYTES - (1 << 20)  # The remainder is for the report's head.
_MAX_BUFFERED = 4 * MAX_BYTES
_FLUSH_TIMEOUT = 2.0  # Seconds.
_TOO_LARGE = "its ports do not fit in one report: read them from the daemon instead"

log = logging.getLogger(__name__)


class Sweep(NamedTuple):
    kind: str  # The collector's type.
    health: SourceHealth
    batches: Sequence[Batch]


class _Report(NamedTuple):
    head: Head
    parts: list[bytes]


class _DownCounter:
    """Counts the link downs that `up` shows, since the daemon may not get every sample."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str, str], tuple[bool, int]] = {}

    def count(self, kind: str, batch: Batch) -> Counts:
        downs = np.zeros(len(batch.ports), np.uint64)
        if "up" in batch.gauges:
            enabled = batch.gauges.get("enabled", np.ones(len(downs))).tolist()
            for row, up in enumerate(batch.gauges["up"].tolist()):
                key = kind, batch.ports[row].node, batch.ports[row].port
                was_up, count = self._seen.get(key, (False, 0))
                count += was_up and up == 0 and enabled[row] != 0
                self._seen[key] = up > 0 or (was_up and up != 0), count
                downs[row] = count
        return downs


class Publisher:
    def __init__(
        self, settings: PublishSettings, fabric: str, interval: float, clock: Callable[[], float]
    ) -> None:
        settings.credentials()
        self.topic = topic_under(settings.topic, fabric, settings.name or this_host())
        self._settings, self._interval, self._clock = settings, interval, clock
        self._run, self._sequence = time.time_ns(), 0
        self._downs = _DownCounter()
        self._too_large: set[str] = set()
        self._buffer: deque[_Report] = deque(maxlen=settings.buffer)
        self._wake = asyncio.Event()
        self._stopping = False
        self._last_error: str | None = None
        self._task: asyncio.Task[None] | None = None
        self.connected = False
        self.outbox = Outbox()

    def start(self) -> None:
        will = self.topic, encode(self._head().model_copy(update={"farewell": "will"}))
        sending = keep_connected(self._settings, self._interval, self._send, self._failed, will)
        self._task = asyncio.create_task(sending)

    def offer(self, sweeps: Sequence[Sweep]) -> None:
        """Queue a report. A full buffer drops its oldest, whose totals the later ones include."""
        if self._task and self._task.done():
            self._task.result()  # A bug in the sender must end the agent, not leave it silent.
        parts: list[bytes] = []
        health = []
        for kind, source, batches in sweeps:
            packed = parts + [self._pack(kind, source.name, batch) for batch in batches]
            if len(packed) > MAX_READINGS or sum(map(len, packed)) > _MAX_READING_BYTES:
                self._too_large.add(source.name)
            elif batches:
                self._too_large.discard(source.name)
                parts = packed
            if source.name in self._too_large:
                source = replace(source, last_success=None, error=_TOO_LARGE)
            error = source.error and source.error[:MAX_TEXT]
            health.append((source.name, source.last_success or source.started_at, error))
        exclude = tuple((x.names, x.devices) for each in sweeps for x in each.health.exclusions)
        head = self._head().model_copy(update={"health": tuple(health), "exclude": exclude})
        self._buffer.append(_Report(head, parts))
        while sum(len(part) for each in self._buffer for part in each.parts) > _MAX_BUFFERED:
            self._buffer.popleft()
        self._wake.set()

    async def stop(self, goodbye: bool = True) -> None:
        """Send the buffered reports and a goodbye, if the broker accepts them promptly."""
        if self._task and goodbye and self.connected:
            self._stopping = True
            self._wake.set()
            await asyncio.wait([self._task], timeout=_FLUSH_TIMEOUT)
        await cancel(self._task)

    def _pack(self, kind: str, collector: str, batch: Batch) -> bytes:
        kind += batch.source.name.removeprefix(collector)  # A collector can be several sources.
        return pack(kind, batch, self._downs.count(kind, batch))

    def _head(self) -> Head:
        self._sequence += 1
        return Head(run=self._run, sequence=self._sequence, sent=0, wall=0, interval=self._interval)

    async def _send(self, connection: Connection) -> None:
        self.connected, self._last_error = True, None
        log.info("Connected to the broker: publishing to %s", self.topic)
        while self._buffer or not self._stopping:
            if not self._buffer:
                self._wake.clear()
                await connection.run_until_lost(self._wake.wait())
                continue
            report = self._buffer[0]
            await self._publish(connection, report)
            if self._buffer and self._buffer[0] is report:  # Else it was dropped meanwhile.
                self._buffer.popleft()
        goodbye = self._head().model_copy(update={"farewell": "goodbye"})
        await self._publish(connection, _Report(goodbye, []))

    async def _publish(self, connection: Connection, report: _Report) -> None:
        # The report is stamped now, so that the daemon can tell how long it waited here.
        head = report.head.model_copy(update={"sent": self._clock(), "wall": time.time()})
        # Buffered reports go out in a burst, which a daemon that is still reconnecting would miss.
        lines = self.outbox.next_report(head.wall) if len(self._buffer) <= 1 else None
        room = _MAX_READING_BYTES - sum(map(len, report.parts))
        if lines and len(lines.model_dump_json().encode()) > room:
            lines = None
        head = head.model_copy(update={"log": lines})
        await connection.publish(self.topic, encode(head, report.parts))
        if lines:
            self.outbox.accepted(lines, head.wall)

    def _failed(self, error: BrokerError) -> None:
        if str(error) != self._last_error:
            log.warning("%s; trying again", error)
        self.connected, self._last_error = False, str(error)
