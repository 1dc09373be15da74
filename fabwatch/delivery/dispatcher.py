"""Runs the receivers. Each has its own router, outbox and sending task."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence

import aiohttp

from fabwatch.delivery.outbox import Outbox
from fabwatch.delivery.router import AlertFactory, Notes, Router
from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.controls import Silence
from fabwatch.model.incident import Event
from fabwatch.model.snapshot import ReceiverHealth, Snapshot
from fabwatch.store.database import Database
from fabwatch.util.errors import FabwatchError
from fabwatch.util.threads import in_thread
from fabwatch.util.units import plural
from fabwatch_exporters.receivers.base import Receiver, ReceiverSettings

_FLUSH_TIMEOUT, _CANCEL_AGAIN = 1.5, 0.5  # Seconds.

Receivers = Mapping[str, tuple[ReceiverSettings, Receiver]]

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, database: Database) -> None:
        self._database, self._fabric, self._page = database, "", ""
        self._routers: dict[str, Router] = {}
        self._senders: list[asyncio.Task[None]] = []

    @property
    def health(self) -> tuple[ReceiverHealth, ...]:
        return tuple(router.outbox.health for router in self._routers.values())

    async def start(self, receivers: Receivers, fabric: str, page: str) -> None:
        """Start sending, or change the receivers. One that keeps its name keeps its queue."""
        routers = {
            name: self._routers.get(name) or await in_thread(Router, name, receiver, self._database)
            for name, (_, receiver) in receivers.items()
        }
        await self._stop_sending()
        for name, (settings, receiver) in receivers.items():
            routers[name].configure(settings, receiver)
        self._fabric, self._page, self._routers = fabric, page, routers
        self._senders = [asyncio.create_task(_send(x.outbox)) for x in routers.values()]

    async def route(
        self,
        snapshot: Snapshot,
        events: Sequence[Event],
        notes: Notes,
        ended_windows: Sequence[Silence],
    ) -> None:
        factory = AlertFactory(self._fabric, self._page, snapshot, events, notes)
        for router in self._routers.values():
            await router.route(factory, ended_windows)

    def release(self) -> None:
        for router in self._routers.values():
            router.outbox.release()

    async def emptied(self) -> None:
        for router in self._routers.values():
            await router.outbox.empty.wait()

    async def stop(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_TIMEOUT):
                await self.emptied()
        await self._stop_sending()
        for health in (each for each in self.health if each.queued):
            unsent = plural(health.queued, "unsent alert")
            log.warning("%s: %s will be sent after the next start", health.name, unsent)

    async def _stop_sending(self) -> None:
        # Libraries use Python 3.11's `wait_for`, which can lose a cancellation.
        while running := [each for each in self._senders if not each.done()]:
            for sender in running:
                sender.cancel()
            await asyncio.wait(running, timeout=_CANCEL_AGAIN)


async def send_test(receiver: Receiver, fabric: str, page: str) -> None:
    """Send one test alert, or raise FabwatchError.

    The alert has the link and the lines of a real one, since a service may reject those. It has no
    incident, because a site's automation would act on that.
    """
    text = (
        "A test from fabwatch doctor",
        "Alerts will arrive here. There is nothing to do.",
        "Where: example:mlx5_0 (rack A1) ↔ example:1 (rack B7, panel 1/1), cable C-0000",
        "Cost: none, since this is a test.",
        "Action: Check that the link opens fabwatch's page. If not, set external_url.",
    )
    url = f"{page}/#/health"
    alert = Alert(uuid.uuid4().hex, AlertType.TEST, time.time(), fabric, None, text, url)
    async with _session(receiver) as session:
        await receiver.send(session, [alert])


async def _send(outbox: Outbox) -> None:
    async with _session(outbox.receiver) as session:
        await outbox.drain(session)


@contextlib.asynccontextmanager
async def _session(receiver: Receiver) -> AsyncIterator[aiohttp.ClientSession]:
    """Give a receiver its own connections, so that one that hangs cannot use up another's."""
    try:
        async with aiohttp.ClientSession() as session:
            yield session
    finally:
        with contextlib.suppress(FabwatchError):
            await receiver.close()
