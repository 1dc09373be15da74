"""One receiver's queue of alerts, stored on disk and delivered in order, at least once.

A failure blocks the whole queue until a retry succeeds. If the alerts themselves may be the cause,
they are deferred so that later ones get through. Deferred alerts stay on disk, and are retried
until they are accepted or replaced.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice

import aiohttp

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.snapshot import ReceiverHealth
from fabwatch.model.state_codec import encode
from fabwatch.store.database import Database
from fabwatch.util.tasks import Backoff, yielding
from fabwatch.util.units import plural
from fabwatch_exporters.receivers.base import DeliveryError, Receiver

MAX_QUEUED = 50_000
_FIRST_BACKOFF, _MAX_BACKOFF, _MAX_WAIT = 1.0, 60.0, 600.0  # Seconds.
# A chat gets up to five messages at once, and then one every 15 s: at most nine in any minute.
_CHAT_BURST, _CHAT_REFILL, _CHAT_GAP = 5, 15.0, 1.0
_MAX_CRASHES = 5  # Exceptions in a row from a receiver's code, before its alerts are deferred.

_Entry = tuple[int, Alert]  # With its place in the queue.

log = logging.getLogger(__name__)


class Outbox:
    def __init__(self, key: str, receiver: Receiver, database: Database) -> None:
        self.key, self.receiver, self._database = key, receiver, database
        self.name = key  # In logs and metrics. It may change, and the key in the database does not.
        own = "FROM outbox WHERE receiver = ?"
        query = f"SELECT place, record {own} ORDER BY place"
        self._queue: deque[_Entry] = deque(database.decoded_rows(Alert, query, key))
        # A row that cannot be decoded is skipped, and must not be overwritten.
        [(last,)] = database.rows(f"SELECT max(place) {own}", key)
        self._last_place = self._released = last or 0
        self._wake, self.empty = asyncio.Event(), asyncio.Event()
        self._sent = self._failures = self._dropped = 0
        self._error: str | None = None
        self._deferred: dict[Hashable, _Entry] = {}  # By subject, the next to retry first.
        self._sent_when_rejected: dict[int, int] = {}  # By place.
        self._rejection: str | None = None
        self._crashes, self._retry_at = 0, 0.0
        self._credit, self._credited_at = float(_CHAT_BURST), time.monotonic()
        self.firing: Callable[[], Iterable[Alert]] = tuple

    @property
    def health(self) -> ReceiverHealth:
        counts = self._sent, self._failures, self._dropped, len(self._queue) + len(self._deferred)
        error = self._error or (self._rejection if self._deferred else None)
        return ReceiverHealth(self.name, *counts, error)

    def put(self, alert: Alert) -> None:
        """Queue an alert. It is not sent until `release` is called, after the commit."""
        if len(self._queue) >= MAX_QUEUED:
            oldest = self._queue.popleft()
            self._drop_replaced(oldest)
            if _is_open(oldest[1]):
                self._defer(oldest)
            else:
                self._drop(oldest)
        self._last_place += 1
        self._queue.append((self._last_place, alert))
        key = {"receiver": self.key, "place": self._last_place}
        self._database.write("outbox", key, {"at": alert.time, "record": encode(Alert, alert)})
        self.empty.clear()

    def release(self) -> None:
        self._released = self._last_place
        self._wake.set()

    async def drain(self, session: aiohttp.ClientSession) -> None:
        """Send the queued alerts until cancelled."""
        backoff, is_retrying, repeated_at = Backoff(_FIRST_BACKOFF, _MAX_BACKOFF), False, -math.inf
        self._requeue(len(self._deferred))  # The config may have been fixed.
        while True:
            self._wake.clear()
            now, every = time.monotonic(), self.receiver.repeat_every
            repeat_in = repeated_at + every - now if every else math.inf
            retry_in = self._retry_at - now if self._deferred else math.inf
            if retry_in <= 0:
                self._retry_at = now + _MAX_BACKOFF
                self._requeue(1)
            try:
                if self._queue and self._queue[0][0] <= self._released:
                    await self._send_next(session)
                elif repeat_in <= 0 and not self._queue:
                    await self._repeat(session)
                    repeated_at = time.monotonic()
                else:
                    await self._idle(math.inf if self._queue else min(repeat_in, retry_in))
                    continue
                backoff.reset()
                is_retrying = False
            except Exception as error:  # No fault, here or in a receiver, may end the queue.
                self._failed(error)
                if not is_retrying:
                    log.warning(
                        "%s: %s; retrying until the alert is accepted", self.name, self._error
                    )
                is_retrying = True
                asked = error.wait if isinstance(error, DeliveryError) else None
                await asyncio.sleep(min(max(asked or 0, backoff.next_delay()), _MAX_WAIT))

    async def _idle(self, seconds: float) -> None:
        if not self._queue:
            self.empty.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self._wake.wait()

    async def _send_next(self, session: aiohttp.ClientSession) -> None:
        receiver = self.receiver
        limit = await self._wait_for_chat_credit() if receiver.is_chat else receiver.max_in_flight
        batch = [each for each in islice(self._queue, limit) if each[0] <= self._released]
        failure = await self._send(session, [alert for _, alert in batch])
        self._credit -= 1
        while batch and self._queue and self._queue[0][0] <= batch[-1][0]:
            self._queue.popleft()
        if failure:
            self._rejected(batch, failure.drop if isinstance(failure, DeliveryError) else False)
        else:
            self._accepted(batch)
        await self._database.commit()
        if receiver.is_chat and self._queue:
            await asyncio.sleep(_CHAT_GAP)

    async def _wait_for_chat_credit(self) -> int:
        """Wait for the rate limit. Return how many alerts to send: one, or all as a digest."""
        while True:
            now = time.monotonic()
            self._credit = min(self._credit + (now - self._credited_at) / _CHAT_REFILL, _CHAT_BURST)
            self._credited_at = now
            if self._credit >= 1:
                return 1 if len(self._queue) <= self._credit else self.receiver.max_in_flight
            await asyncio.sleep((1 - self._credit) * _CHAT_REFILL)

    async def _repeat(self, session: aiohttp.ClientSession) -> None:
        alerts = iter(self.firing())
        while batch := [x async for x in yielding(islice(alerts, self.receiver.max_in_flight))]:
            await self._send(session, batch)

    async def _send(
        self, session: aiohttp.ClientSession, alerts: Sequence[Alert]
    ) -> Exception | None:
        """Send alerts. Return an error that they may have caused, and raise any other."""
        try:
            await self.receiver.send(session, alerts)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            known = isinstance(error, DeliveryError)
            self._crashes = 0 if known else self._crashes + 1
            if error.retry if isinstance(error, DeliveryError) else self._crashes < _MAX_CRASHES:
                raise
            self._failed(error)
            return error
        self._error, self._crashes = None, 0
        return None

    def _failed(self, error: Exception) -> None:
        # One recipient's fault is not the receiver's, and must not page anyone as if it were.
        self._failures += not isinstance(error, DeliveryError) or error.drop is None
        # Any other error's text may hold the address.
        known = isinstance(error, DeliveryError)
        self._error = str(error) if known else f"unexpected {type(error).__name__}"

    def _accepted(self, entries: Sequence[_Entry]) -> None:
        self._sent += len(entries)
        was_retry = any(place in self._sent_when_rejected for place, _ in entries)
        for entry in entries:
            self._drop_replaced(entry)
            self._remove(entry)
        if was_retry:
            self._requeue(len(self._deferred))

    def _rejected(self, entries: Sequence[_Entry], drop: bool | None) -> None:
        if not drop and any(place not in self._sent_when_rejected for place, _ in entries):
            log.error(
                "%s: %s; will retry %s later", self.name, self._error, plural(len(entries), "alert")
            )
        self._rejection = self._error
        for entry in entries:
            self._drop_replaced(entry)
            # PagerDuty answers 400 to a wrong key too, so blame an alert only if others succeed.
            works = self._sent > self._sent_when_rejected.setdefault(entry[0], self._sent)
            if drop or (drop is None and works and len(entries) == 1 and not _is_open(entry[1])):
                why = "" if drop else ", as others get through"
                log.error("%s: %s; dropped the alert%s", self.name, self._error, why)
                self._drop(entry)
                self._error = None
            else:
                self._defer(entry)

    def _defer(self, entry: _Entry) -> None:
        if not self._deferred:
            self._retry_at = time.monotonic() + _MAX_BACKOFF
        if len(self._deferred) >= MAX_QUEUED:
            self._drop(self._deferred.pop(next(iter(self._deferred))))
        self._deferred[_subject(entry[1])] = entry

    def _requeue(self, count: int) -> None:
        entries = [self._deferred.pop(subject) for subject in list(islice(self._deferred, count))]
        if entries:
            self._queue = deque(sorted([*entries, *self._queue], key=lambda entry: entry[0]))
            self.empty.clear()

    def _drop_replaced(self, entry: _Entry) -> None:
        """Drop the deferred alerts that this one replaces. Sent later, they would undo it."""
        alert = entry[1]
        subjects = {_subject(alert)}
        if alert.incident and alert.type is AlertType.RESOLVED:
            subjects.add((alert.incident["key"], AlertType.ACKNOWLEDGED))
        for subject in subjects & self._deferred.keys():
            self._drop(self._deferred.pop(subject))

    def _drop(self, entry: _Entry) -> None:
        self._dropped += 1
        self._remove(entry)

    def _remove(self, entry: _Entry) -> None:
        self._sent_when_rejected.pop(entry[0], None)
        self._database.remove("outbox", {"receiver": self.key, "place": entry[0]})


def _subject(alert: Alert) -> Hashable:
    """Return an alert's subject. A later alert with the same subject replaces an earlier one."""
    if alert.incident is None or alert.type is AlertType.REPORT:
        return alert.id
    key = alert.incident["key"]  # Not its id: a pager knows an incident by this.
    return (key, alert.type) if alert.type is AlertType.ACKNOWLEDGED else key


def _is_open(alert: Alert) -> bool:
    return alert.type in (AlertType.OPENED, AlertType.ESCALATED, AlertType.ACKNOWLEDGED)
