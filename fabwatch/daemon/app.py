"""Wires sources, monitor, receivers and routes together, and runs them until told to stop."""

import asyncio
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from fabwatch.config.schema import Config
from fabwatch.daemon import systemd
from fabwatch.daemon.actions import Actions
from fabwatch.daemon.clock import FOLLOW_JUMP_AFTER, Clock, SteadyClock
from fabwatch.daemon.monitor import Monitor
from fabwatch.daemon.sources import Sources
from fabwatch.daemon.suspects import Suspects, faulty_ports
from fabwatch.ml.outliers import WatchList
from fabwatch.model.incident import Event, EventType
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.topology import Port
from fabwatch.store.folder import default_folder, listening, lock
from fabwatch.util import heap
from fabwatch.util.errors import FabwatchError, SetupError
from fabwatch.util.tasks import in_thread
from fabwatch.web.access import Access, page_url
from fabwatch.web.published import Published
from fabwatch.web.server import serve

_WAIT_FOR_SWEEPS = 0.8  # Of an interval. What comes later joins the next step.
_NEED_A_RESTART = ("listen", "state_dir", "history")
# Seconds. After each system call or query, a thread waits this long for a busy one, and a
# request makes hundreds of those.
_SWITCH_INTERVAL = 0.0002
_MANY_INCIDENTS = 500  # Each has about 90 objects for a full garbage collection to visit.
_WATCHDOG_INTERVAL = 5.0  # Seconds between pings of systemd's watchdog.

log = logging.getLogger(__name__)


class Daemon:
    """The running daemon. On SIGHUP it calls `reread` for the new config."""

    def __init__(
        self,
        config: Config,
        clock: Clock,
        reread: Callable[[], Config] | None = None,
        config_file: Path | None = None,
    ):
        self._config, self._clock, self._reread = config, clock, reread
        self._config_file = config_file
        self._receivers = config.receivers()
        self.sources = Sources(config, clock.now, self._faulty_ports)
        self._folder = folder = config.state_dir or default_folder()
        self._lock = lock(folder)
        self.access = Access(config.access, config.listen, folder)
        self.monitor = Monitor(
            config,
            folder,
            clock.now,
            self.sources,
            self._publish,
            lambda event: self.on_event(event),
        )
        if isinstance(clock, SteadyClock):
            clock.not_before(self.monitor.checkpoint.time)
        self.suspects = Suspects(self.monitor)
        self._watch_list = WatchList(config.rules.outlier)
        self._address = config.listen
        self._inputs, self._reload_requested = Inputs(), asyncio.Event()
        self._ticked_at = time.monotonic()
        health = partial(self.monitor.health, version("fabwatch"))
        self.published = Published(config.metrics, config.rules, self.monitor.snapshot, health)
        self.actions = Actions(
            config, self.monitor, self.sources.actuators, self.published.why_stale
        )
        self.on_event: Callable[[Event], None] = _log_event

    async def run(self, started: Callable[[str], Awaitable[None]]) -> None:
        """Run until SIGTERM or SIGINT. `started` gets the address before the first sweep."""
        sys.setswitchinterval(_SWITCH_INTERVAL)
        loop, work = asyncio.get_running_loop(), asyncio.create_task(self._serve(started))
        # Cancel only once, so that a second signal cannot interrupt the last save.
        # `cancelling()` cannot be used for this, because a timeout sets it too.
        stop = cache(work.cancel)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop)
        loop.add_signal_handler(signal.SIGHUP, self._request_reload if self._reread else stop)
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    def _request_reload(self) -> None:
        """Reload the users now. The rest waits for the step to end, and may fail on its own."""
        self._reload_requested.set()
        self.access.reload(self._config_file)

    async def tick(self, seconds: float | None = None, hurry: bool = False) -> None:
        """Sweep every source, wait this many seconds for them, and step the engine.

        With `hurry`, leave freeing memory and planning actions to a later tick.
        """
        watch_list, failures = self._watch_list, self.monitor.failures
        with failures.catch("checking the clock"):
            await self._check_clock()
        try:
            batches, self._inputs = await self.sources.sweep(seconds)
        except SetupError:
            raise
        except Exception as error:
            failures.add("gathering the sources", error)
            batches, self._inputs = [], replace(self._inputs, paces=(), jobs_stale=True)
        inputs = replace(self._inputs, outliers=watch_list.outliers, failures=watch_list.failed)
        await self.monitor.step(batches, inputs)
        self.suspects.note_lines(batches)
        self.published.stalled = self.monitor.stalled
        self._ticked_at = time.monotonic()
        self.published.swept_at = self._ticked_at if self.sources.has_read else None
        if not hurry:
            await in_thread(heap.release_memory)
            self.actions.after_step()

    async def set_interval(self, interval: float) -> None:
        """Sweep the same sources at another interval."""
        self._config = self._config.model_copy(update={"interval": interval})
        await self.actions.reconfigure(self._config, self.sources.actuators)
        await self.monitor.reconfigure(self._config, self.sources)

    async def _check_clock(self) -> None:
        """Follow a lasting jump of the clock. Sources hold times too, so they are restarted."""
        clock, old = self._clock, self.sources
        if not isinstance(clock, SteadyClock) or (lasted := clock.check()) is None:
            return
        # A jump that undoes a gap is followed at once, as when the clock was wrong at the start.
        undoes_gap = self.monitor.checkpoint.undoes_fresh_gap
        if lasted < FOLLOW_JUMP_AFTER and not undoes_gap(clock.wall()):
            return

        def jump() -> Sources:
            clock.follow()
            with self.monitor.failures.catch("starting the sources again"):
                self.sources = Sources(self._config, clock.now, self._faulty_ports, old.files)
                self.sources.has_read = old.has_read
            return self.sources

        self.published.ready = False
        try:
            await asyncio.shield(self.monitor.cross_jump(jump))  # A stop waits for it to finish.
        finally:
            if self.sources is not old:
                await self.actions.reconfigure(self._config, self.sources.actuators)
                await old.stop()

    def _publish(self, snapshot: Snapshot) -> None:
        if snapshot.wiring is not self.published.snapshot.wiring:
            # The wiring's millions of objects would make each full GC take a second.
            heap.settle()
        self.published.update(snapshot)
        self._watch_list.offer(snapshot)

    def _faulty_ports(self) -> list[Port]:
        return faulty_ports(self.published.snapshot)

    async def _serve(self, started: Callable[[str], Awaitable[None]]) -> None:
        config, scheme = self._config, "https" if self.access.tls else "http"
        watchdog = asyncio.create_task(self._feed_watchdog())
        try:
            serving = serve(self.published, self.monitor, self.actions, self.access, config.listen)
            async with serving as address:
                self._address = address
                await self._start_sending()
                with listening(self._folder, *address):
                    await started(f"{scheme}://{address}")
                    systemd.notify("READY=1")
                    await self._tick_forever()
        finally:
            watchdog.cancel()
            systemd.notify("STOPPING=1")
            with self.monitor.failures.catch("stopping the actuators"):
                await self.actions.close()
            # A source that fails to stop must not cut the last save short.
            closing = asyncio.create_task(self.monitor.close())
            with self.monitor.failures.catch("stopping the sources"):
                await self.sources.stop()
            await closing
            if self._lock is not None:
                os.close(self._lock)

    async def _start_sending(self) -> None:
        config = self._config
        self.access.external_url = config.external_url
        page = page_url(config.external_url, self._address, bool(self.access.tls))
        await self.monitor.dispatcher.start(self._receivers, config.fabric, page)

    async def _tick_forever(self) -> None:
        loop = asyncio.get_running_loop()
        due, collections = loop.time(), heap.FullCollections(self._has_many_incidents)
        while True:
            period = self._config.interval / self._clock.speed
            await self.tick(max(period * _WAIT_FOR_SWEEPS, 0.05))
            self.published.ready = self.sources.has_read and not self.monitor.stalled
            collections.between_steps()
            due = max(due + period, loop.time())  # Never hurry to catch up.
            await self._wait_for_sweep(due)
            if not self._reload_requested.is_set():
                continue
            self._reload_requested.clear()
            with self.monitor.failures.catch("reloading the config"):
                await self._reload()
            due = loop.time()

    def _has_many_incidents(self) -> bool:
        snapshot = self.published.snapshot
        return len(snapshot.incidents) + len(snapshot.resolved) >= _MANY_INCIDENTS

    async def _wait_for_sweep(self, due: float) -> None:
        """Read the suspects until the next sweep is due, or a reload is requested."""
        loop, every = asyncio.get_running_loop(), self._config.suspect_interval or math.inf
        wake = loop.time()
        while True:
            wake = min(max(wake + every, loop.time()), due)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(wake):
                    await self._reload_requested.wait()
            if wake == due or self._reload_requested.is_set():
                return
            with self.monitor.failures.catch("reading the suspects"):
                await self.suspects.read(self.sources, due - loop.time())

    async def _reload(self) -> None:
        assert self._reread
        try:
            config = await asyncio.to_thread(self._reread)
            receivers = await asyncio.to_thread(config.receivers)
            sources = await asyncio.to_thread(Sources, config, self._clock.now, self._faulty_ports)
        except FabwatchError as error:
            log.error("Keeping the old config: %s", error)
            return
        old = {name: getattr(self._config, name) for name in _NEED_A_RESTART}
        if changed := [name for name, value in old.items() if getattr(config, name) != value]:
            log.warning("A change to %s takes effect only at a restart", " and ".join(changed))
        config, sources.has_read = config.model_copy(update=old), self.sources.has_read
        await self.actions.reconfigure(config, sources.actuators)
        with self.monitor.failures.catch("stopping the old sources"):
            await self.sources.stop()
        self._config, self._receivers, self.sources = config, receivers, sources
        await self.monitor.reconfigure(config, sources)
        self._watch_list.rule = config.rules.outlier
        self.published.configure(config.metrics, config.rules)
        await self._start_sending()
        log.info("Reloaded the config")

    async def _feed_watchdog(self) -> None:
        """Ping systemd's watchdog for as long as ticks keep finishing, whatever the interval."""
        while True:
            timeout = 3 * self._config.interval + 12 * _WATCHDOG_INTERVAL
            if time.monotonic() - self._ticked_at < timeout:
                systemd.notify("WATCHDOG=1")
            await asyncio.sleep(_WATCHDOG_INTERVAL)


def _log_event(event: Event) -> None:
    incident = event.incident
    if event.type is not EventType.CHANGED:
        log.info("%s %s %s: %s", event.type, incident.severity, incident.kind, incident.summary)
