"""The engine with its memory: each step is stored, then published, then sent."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fabwatch.config.schema import Config
from fabwatch.daemon.stepper import Stepper
from fabwatch.delivery.dispatcher import Dispatcher
from fabwatch.model.batch import Batch
from fabwatch.model.controls import Command, Silence, WindowReport
from fabwatch.model.incident import Event
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.state_codec import Checkpointable
from fabwatch.runtime.failures import COMMANDS, Failures
from fabwatch.store.checkpoint import CLOCK_SLACK, Checkpoint, ClockChange
from fabwatch.store.cost_totals import CostTotals
from fabwatch.store.database import Database, Row
from fabwatch.store.history import History
from fabwatch.store.records import Records
from fabwatch.store.redating import moved_incident, moved_silence
from fabwatch.util.errors import FabwatchError, NotFoundError
from fabwatch.util.threads import DaemonThreadExecutor
from fabwatch.util.units import DAY

_SILENCES_SHOWN_FOR = 7 * DAY
_GROWTH = 1.1
_REPORT_TIMEOUT = 25.0  # Seconds: less than the page waits for an answer.

log = logging.getLogger(__name__)


class Monitor:
    """`sources` are kept in the same checkpoint as the engine."""

    def __init__(
        self, config: Config, folder: Path, clock: Callable[[], float], sources: Checkpointable
    ):
        self._config, self._clock, self._folder = config, clock, folder
        self.checkpoint = Checkpoint(folder)  # First, so that a refused folder is not migrated.
        self._database = Database(folder)
        self.failures, self._costs = Failures(), CostTotals(self._database)
        self.records, self.dispatcher = (
            Records(self._database, self.failures),
            Dispatcher(self._database),
        )
        self._stepper = Stepper(config, sources, self.checkpoint, self.records, self._costs)
        self._thread, self._lock = DaemonThreadExecutor(), asyncio.Lock()
        self._stepped = asyncio.Event()
        self._inputs, self._silences = Inputs(), dict[int, Silence]()
        self._last_silence, self._ports_saved = self.records.last_id("silences"), 0
        self._resume(None)
        self.history = History(folder / "history", config.history)
        self.snapshot = self._stepper.blank(clock())
        self.step_seconds = 0.0
        self.stalled = False  # The last step failed, so the snapshot is out of date.
        self.replaying = False  # Then it is not checkpointed, and its caller feeds history.
        self.on_step: Callable[[Snapshot, list[Event]], None] = lambda snapshot, events: None

    @property
    def trouble(self) -> str | None:
        return self.write_error or self.history.trouble

    @property
    def write_error(self) -> str | None:
        return self._database.error or self.checkpoint.error

    def now(self) -> float:
        return self._clock()

    async def step(self, batches: Sequence[Batch], inputs: Inputs) -> None:
        self._inputs = replace(inputs, paces=(), trouble=self._inputs.trouble)
        await self._step(batches, inputs)

    async def command(self, command: Command) -> None:
        known = self.snapshot.incidents
        known += self.snapshot.resolved if command.verb == "repaired" else ()
        if not any(incident.id == command.incident for incident in known):
            which = "recent" if command.verb == "repaired" else "unresolved"
            raise NotFoundError(f"there is no {which} incident {command.incident}")
        await self._step((), replace(self._inputs, commands=(command,)), must_save=True)

    async def add_silence(self, silence: Silence) -> Silence:
        self._last_silence += 1
        silence = replace(silence, id=self._last_silence)
        self.records.event_log.silence_added(self._clock(), silence)
        return await self._set_silence(silence)

    async def end_silence(self, number: int, by: str | None = None) -> Silence:
        if not (silence := self._silences.get(number)):
            raise NotFoundError(f"there is no silence {number}")
        now = self._clock()
        was_open = silence.maintenance and silence.holds_at(now)
        if now < silence.ends:
            self.records.event_log.silence_ended(now, silence, by)
        await self._set_silence(replace(silence, ends=min(silence.ends, now)))
        with suppress(TimeoutError):  # Its report needs a sweep from after its end.
            async with asyncio.timeout(min(_REPORT_TIMEOUT, 5 * self._config.interval)):
                while was_open and not self._silences[number].report:
                    self._stepped.clear()
                    await self._stepped.wait()
        return self._silences[number]

    async def reconfigure(self, config: Config, sources: Checkpointable) -> None:
        async with self._lock:
            self._config = config
            await asyncio.to_thread(self._stepper.reconfigure, self._clock(), config, sources)

    async def cross_jump(self, jump: Callable[[], Checkpointable]) -> None:
        """Stop and start again, around a call that steps the clock and returns new sources."""
        await asyncio.shield(self._cross_jump(jump))

    async def close(self) -> None:
        async with self._lock:
            with self.failures.catch("stopping"):
                await asyncio.gather(self.dispatcher.stop(), asyncio.to_thread(self.history.close))
            await self._save_all()
            if self.write_error:
                log.error("%s, so what is new is lost", self.write_error)
            self._database.close()

    async def _cross_jump(self, jump: Callable[[], Checkpointable]) -> None:
        async with self._lock:
            await asyncio.to_thread(self.history.close)
            await self._save_all()
            was, self._stepper.sources = self._clock(), jump()
            self.history = await asyncio.to_thread(
                History, self._folder / "history", self._config.history
            )
            async with self._database.transaction():
                await asyncio.to_thread(self._resume, was)

    def _resume(self, jumped_from: float | None) -> None:
        """Take up the stored state: at a start, or after a jump of the clock."""
        now, records = self._clock(), self.records
        change = self.checkpoint.align(now, self._database.last("at", "totals"))
        if jumped_from is not None:
            change = ClockChange(jumped_from, undone=bool(change and change.undone))
        earliest = min(now, change.was) if change else now
        reopen_within = self._config.rules.incident.reopen_within
        incidents = {x.id: x for x in records.live_incidents(earliest - reopen_within)}
        silences = {x.id: x for x in records.silences(earliest - _SILENCES_SHOWN_FOR)}
        self._silences = silences | self._silences  # A full disk may lack the latest.
        if jumped_from is not None:
            incidents |= {x.id: x for x in self._stepper.incidents}
        if change:
            for number, incident in incidents.items():
                incidents[number] = moved_incident(incident, now, change)
                if incidents[number] != incident:
                    records.put_incident(now, incidents[number])
            for number, silence in self._silences.items():
                self._silences[number] = moved_silence(silence, now, change)
                if self._silences[number] != silence:
                    records.put_silence(self._silences[number])
        live = (x for x in incidents.values() if (x.resolved_at or now) <= now + CLOCK_SLACK)
        by_end = sorted(live, key=lambda x: x.resolved_at or math.inf)
        self._stepper.resume(now, by_end, now - change.was if change and change.undone else 0)

    async def _set_silence(self, silence: Silence) -> Silence:
        self._silences[silence.id] = silence
        self.records.put_silence(silence)
        await self._step((), self._inputs, must_save=silence.maintenance)
        return self._silences[silence.id]

    async def _step(
        self, batches: Sequence[Batch], inputs: Inputs, must_save: bool = False
    ) -> None:
        # A step that was cut short would leave its incidents with no alerts.
        await asyncio.shield(self._whole_step(batches, inputs, must_save))

    async def _whole_step(self, batches: Sequence[Batch], inputs: Inputs, must_save: bool) -> None:
        async with self._lock:
            now = self._clock()
            work = partial(self._work, now, batches, self._with_own(now, inputs))
            done = None
            with self.failures.catch("the engine"):
                done = await self._thread.call(work)
            self.stalled = done is None
            if done:
                await self._store(*done, must_save)
                self._stepped.set()
            if inputs.commands and (self.stalled or COMMANDS in self._stepper.filter.skipped):
                raise FabwatchError("that failed in the daemon, and was not done; its log says why")

    async def _store(
        self, snapshot: Snapshot, events: list[Event], rows: list[Row], ports_read: int, save: bool
    ) -> None:
        before, age_limit = self.snapshot, self.checkpoint.age_limit(snapshot.time)
        async with self._database.transaction():
            windows = [self._note_report(x.silence, x) for x in snapshot.window_reports]
            snapshot = replace(snapshot, silences=tuple(self._silences.values()))
            self.snapshot = snapshot
            self.records.put(age_limit, rows)
            with self.failures.catch("routing alerts"):
                await self.dispatcher.route(snapshot, events, [each for each in windows if each])
        with self.failures.catch("publishing a step"):
            self.on_step(snapshot, events)
        self.dispatcher.release()
        if self.replaying:
            return
        with self.failures.catch("recording history"):
            self.history.offer(snapshot, age_limit=age_limit)
        news = events or snapshot.log_entries or snapshot.bounces or windows
        rewired = snapshot.wiring is not before.wiring
        # A bounce during a crash shows only against a baseline that was saved before it.
        save |= ports_read > _GROWTH * self._ports_saved
        if self.checkpoint.is_due(bool(news) or rewired) or save:
            await self._save(final=False)

    def _work(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event], list[Row], int]:
        """All of a step that grows with the fabric or its incidents. It is not for the loop."""
        began = time.monotonic()
        snapshot, events = self._stepper.step(now, batches, inputs)
        self.step_seconds = time.monotonic() - began
        rows = self.records.rows_for(snapshot, events)
        with self.failures.catch("storing totals"):
            rows += () if self.replaying else self._costs.rows_for(snapshot)
        return snapshot, events, rows, _ports_read(snapshot)

    def _with_own(self, now: float, inputs: Inputs) -> Inputs:
        oldest, trouble = now - _SILENCES_SHOWN_FOR, self.trouble
        self._silences = {x: each for x, each in self._silences.items() if each.ends > oldest}
        if trouble and not self._inputs.trouble:
            log.error("%s. Detection and alerts go on, but a restart would lose state", trouble)
        elif self._inputs.trouble and not trouble:
            log.info("state is being written again")
        self._inputs = replace(self._inputs, trouble=trouble)
        silences = tuple(self._silences.values())
        failures = {**inputs.failures, **self.failures.take()}
        return replace(inputs, silences=silences, trouble=trouble, failures=failures)

    def _note_report(self, number: int, report: WindowReport) -> Silence | None:
        """A report that was made before a crash is not made again."""
        if not (window := self._silences.get(number)) or window.report:
            return None
        self._silences[number] = replace(window, report=report)
        self.records.put_silence(self._silences[number])
        return self._silences[number]

    async def _save_all(self) -> None:
        if self._stepper.has_stepped:
            rows = self.records.refreshed_rows(self.snapshot)
            self.records.put(self.checkpoint.age_limit(self.snapshot.time), rows)
            await self._database.commit()
            await self._save(final=True)

    async def _save(self, final: bool) -> None:
        # A checkpoint that was ahead of the database would hide, after a crash, what that lacks.
        if not self._database.error:
            self._ports_saved = _ports_read(self.snapshot)
            with self.failures.catch("saving the checkpoint"):
                await self._thread.call(partial(self._stepper.save, self.snapshot.time, final))


def _ports_read(snapshot: Snapshot) -> int:
    totals = (snapshot.totals.get(name) for name in ("link_downs", "link_transitions"))
    return sum(int(np.count_nonzero(~np.isnan(each))) for each in totals if each is not None)
