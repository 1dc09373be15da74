"""Sends events to receivers: in order, with retries, and each receiver at its own pace."""

import asyncio
import logging
from collections import deque

import aiohttp

from fabwatch.model.finding import Severity
from fabwatch.model.incident import Event
from fabwatch.model.snapshot import ReceiverHealth
from fabwatch_exporters.receiver import DeliveryError, Receiver

MOST_QUEUED = 10_000
_LONGEST_BACKOFF, _LONGEST_WAIT = 60.0, 600.0

log = logging.getLogger(__name__)


class Outbox:
    def __init__(
        self, name: str, receiver: Receiver, least: Severity, first_backoff: float = 1.0
    ) -> None:
        self._name, self._receiver, self._least = name, receiver, least
        self._first_backoff = first_backoff
        self._queue: deque[Event] = deque()
        self._waiting, self.empty = asyncio.Event(), asyncio.Event()
        self._sent = self._failures = self._dropped = 0
        self.empty.set()

    @property
    def health(self) -> ReceiverHealth:
        return ReceiverHealth(
            self._name, self._sent, self._failures, self._dropped, len(self._queue)
        )

    def put(self, event: Event) -> None:
        if heard := event.as_heard_from(self._least):
            if len(self._queue) >= MOST_QUEUED:
                del self._queue[1]  # The oldest that is not being sent.
                self._dropped += 1
            self._queue.append(heard)
            self._waiting.set()
            self.empty.clear()

    async def drain(self, session: aiohttp.ClientSession) -> None:
        """Runs until cancelled."""
        while True:
            await self._waiting.wait()
            await self._deliver(session, self._queue[0])
            self._queue.popleft()
            if not self._queue:
                self._waiting.clear()
                self.empty.set()

    async def _deliver(self, session: aiohttp.ClientSession, event: Event) -> None:
        backoff = self._first_backoff
        while True:
            try:
                await self._receiver.send(session, event)
            except DeliveryError as error:
                self._failures += 1
                if not error.retry:
                    log.error("%s refused incident %d: %s", self._name, event.incident.id, error)
                    self._dropped += 1
                    return
                if backoff == self._first_backoff:
                    log.warning("%s: %s; retrying until it accepts", self._name, error)
                await asyncio.sleep(min(max(error.wait or 0, backoff), _LONGEST_WAIT))
                backoff = min(2 * backoff, _LONGEST_BACKOFF)
            else:
                self._sent += 1
                return
