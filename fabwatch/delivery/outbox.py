"""One receiver's queue: on disk, in order, at least once, and at that receiver's own pace."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import aiohttp

from fabwatch.model.alert import Alert
from fabwatch.model.keeper import encode
from fabwatch.model.snapshot import ReceiverHealth
from fabwatch.store.database import Database
from fabwatch_exporters.base import DeliveryError, Receiver

MOST_QUEUED = 50_000
_LONGEST_BACKOFF, _LONGEST_WAIT = 60.0, 600.0
# A chat gets up to five messages at once, and then one every 15 s: at most nine in any minute.
_BURST, _REFILL, _APART = 5, 15.0, 1.0

log = logging.getLogger(__name__)


class Outbox:
    """`pace` scales every wait."""

    def __init__(self, name: str, receiver: Receiver, database: Database, pace: float = 1) -> None:
        self.name, self.receiver, self._database, self._pace = name, receiver, database, pace
        own = "FROM outbox WHERE receiver = ? ORDER BY place"
        places = (place for (place,) in database.rows(f"SELECT place {own}", name))
        alerts: list[Alert] = database.records(Alert, f"SELECT record {own}", name)
        self._queue = deque(zip(places, alerts, strict=True))
        self._last_place = self._released = self._queue[-1][0] if self._queue else 0
        self._wake, self.empty = asyncio.Event(), asyncio.Event()
        self._sent = self._failures = self._dropped = 0
        self._error: str | None = None
        self._credit, self._credited_at = float(_BURST), time.monotonic()
        self.firing: Callable[[], Iterable[Alert]] = tuple

    @property
    def health(self) -> ReceiverHealth:
        counts = self._sent, self._failures, self._dropped, len(self._queue)
        return ReceiverHealth(self.name, *counts, self._error)

    def put(self, alert: Alert) -> None:
        """It is not sent before `release`, which follows the commit."""
        if len(self._queue) >= MOST_QUEUED:
            self._database.delete("outbox", self.name, self._queue.popleft()[0])
            self._dropped += 1
        self._last_place += 1
        self._queue.append((self._last_place, alert))
        self._database.put("outbox", self.name, self._last_place, alert.time, encode(Alert, alert))
        self.empty.clear()

    def release(self) -> None:
        self._released = self._last_place
        self._wake.set()

    async def drain(self, session: aiohttp.ClientSession) -> None:
        """Runs until cancelled."""
        backoff, repeated_at = 0.0, -math.inf
        while True:
            self._wake.clear()
            every = self.receiver.repeat_every
            repeat_in = repeated_at + every - time.monotonic() if every else None
            try:
                if self._queue and self._queue[0][0] <= self._released:
                    await self._send_next(session)
                elif repeat_in is not None and repeat_in <= 0 and not self._queue:
                    await self._repeat(session)
                    repeated_at = time.monotonic()
                else:
                    await self._idle(None if self._queue else repeat_in)
                    continue
                backoff = 0.0
            except DeliveryError as error:
                if not backoff:
                    log.warning("%s: %s; retrying until it accepts", self.name, error)
                backoff = min(2 * backoff or 1, _LONGEST_BACKOFF)
                await asyncio.sleep(min(max(error.wait or 0, backoff * self._pace), _LONGEST_WAIT))

    async def _idle(self, seconds: float | None) -> None:
        if not self._queue:
            self.empty.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()

    async def _send_next(self, session: aiohttp.ClientSession) -> None:
        most = await self._chat_turn() if self.receiver.is_chat else self.receiver.most_at_once
        taken = [each for each in islice(self._queue, most) if each[0] <= self._released]
        if await self._send(session, [alert for _, alert in taken]):
            self._sent += len(taken)
        else:
            self._dropped += len(taken)
        self._credit -= 1
        while taken and self._queue and self._queue[0][0] <= taken[-1][0]:
            self._database.delete("outbox", self.name, self._queue.popleft()[0])
        await self._database.commit()
        if self.receiver.is_chat and self._queue:
            await asyncio.sleep(_APART * self._pace)

    async def _chat_turn(self) -> int:
        """Wait for it, and return how many alerts to send: one, or in a storm all, as a digest."""
        while True:
            now, refill = time.monotonic(), _REFILL * self._pace
            self._credit = min(self._credit + (now - self._credited_at) / refill, _BURST)
            self._credited_at = now
            if self._credit >= 1:
                return 1 if len(self._queue) <= self._credit else self.receiver.most_at_once
            await asyncio.sleep((1 - self._credit) * refill)

    async def _repeat(self, session: aiohttp.ClientSession) -> None:
        alerts = iter(self.firing())
        while some := list(islice(alerts, self.receiver.most_at_once)):
            await self._send(session, some)

    async def _send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> bool:
        """False if they are refused for good. DeliveryError if they should be tried again."""
        try:
            await self.receiver.send(session, alerts)
        except Exception as error:  # A fault in a receiver must not stop its queue for ever.
            known = isinstance(error, DeliveryError)
            self._failures += 1
            self._error = str(error) if known else f"unexpected {type(error).__name__}"
            if isinstance(error, DeliveryError) and error.retry:
                raise
            log.error("%s: %s; %d dropped", self.name, self._error, len(alerts))
            return False
        self._error = None
        return True
