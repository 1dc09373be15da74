"""Keeps one switch's subscription open between sweeps, and reconnects when it fails."""

import asyncio
import logging
import time
from collections.abc import Callable

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.gnmi.connection import SLOW_INTERVAL, Connection
from fabwatch.collectors.gnmi.settings import SwitchSettings
from fabwatch.formats.gnmi.leaves import Leaves
from fabwatch.formats.gnmi.messages import Notification
from fabwatch.formats.gnmi.paths import PathTable
from fabwatch.formats.targets import Target
from fabwatch.util.backoff import Backoff
from fabwatch.util.errors import FabwatchError, SourceError
from fabwatch.util.units import MINUTE, duration_text

_FIRST_BACKOFF, _MAX_BACKOFF = 1.0, MINUTE
_SILENT_SAMPLES = 1.5

log = logging.getLogger(__name__)


class Switch:
    def __init__(
        self,
        target: Target,
        settings: SwitchSettings,
        table: PathTable,
        context: CollectorContext,
        on_change: Callable[[], None],
    ) -> None:
        self.target, self._settings, self._table = target, settings, table
        self._clock, self._interval = context.clock, context.interval
        self._on_change = on_change
        self.leaves = Leaves(table)
        self.live = False
        self.error: str | None = None
        self.failing_since = self._clock()
        self.refused: list[str] = []
        self.last_update = 0.0
        self._last_message_at = time.monotonic()
        self.task = asyncio.create_task(self._keep_subscribed())

    async def _keep_subscribed(self) -> None:
        backoff = Backoff(min(_FIRST_BACKOFF, self._interval), _MAX_BACKOFF, jitter=0.5)
        while True:
            began = time.monotonic()
            try:
                await self._subscribe()
            except FabwatchError as error:
                self.error = str(error)
            except Exception as error:  # A bug must not stop this switch's retries, or the others.
                if not self.error:
                    log.exception("%s: unexpected failure", self.target)
                self.error = f"unexpected failure: {type(error).__name__}"
            if self.live and time.monotonic() - began > _MAX_BACKOFF:
                backoff.reset()
            if self.live:
                self.live, self.failing_since = False, self._clock()
            self._on_change()
            await asyncio.sleep(backoff.next_delay())

    async def _subscribe(self) -> None:
        self.leaves = Leaves(self._table)  # Values from before the reconnection may be stale.
        wanted = self._table.subscriptions(self._settings.vendor, self._settings.origin)
        connection = Connection(self.target, self._settings, self._interval, self._on_update)
        try:
            self.refused = await connection.subscribe(wanted)
            self.live, self.error, self._last_message_at = True, None, time.monotonic()
            self._on_change()
            # A switch that loses power does not close the connection, so silence must time out.
            timeout = _SILENT_SAMPLES * max(SLOW_INTERVAL, self._interval)
            while (left := self._last_message_at + timeout - time.monotonic()) > 0:
                await connection.follow(left)
            raise SourceError(f"it has sent nothing for {duration_text(timeout)}")
        finally:
            await connection.close()

    def _on_update(self, notification: Notification) -> None:
        self.last_update, self._last_message_at = self._clock(), time.monotonic()
        self.leaves.apply(notification, self.last_update)
