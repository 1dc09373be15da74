"""Runs the engine's steps. Each step is stored, then published, and then its alerts are sent."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fabwatch.config.schema import Config
from fabwatch.daemon.acknowledgements import Acknowledgements
from fabwatch.daemon.clock import redate_incident
from fabwatch.daemon.silences import SilenceList
from fabwatch.daemon.stepper import Stepper
from fabwatch.delivery.dispatcher import Dispatcher
from fabwatch.model.actions import Action
from fabwatch.model.batch import Batch
from fabwatch.model.controls import Command, Silence
from fabwatch.model.event_log import EntryType
from fabwatch.model.incident import Event, Incident
from fabwatch.model.snapshot import DaemonHealth, Inputs, Snapshot
from fabwatch.model.state_codec import Checkpointable
from fabwatch.model.topology import Port
from fabwatch.runtime.failures import COMMANDS, Failures
from fabwatch.store.checkpoint import CLOCK_SLACK, Checkpoint, ClockChange
from fabwatch.store.cost_totals import CostTotals
from fabwatch.store.database import Database, Row
from fabwatch.store.history.history import History
from fabwatch.store.records import Records
from fabwatch.util.errors import FabwatchError, NotFoundError
from fabwatch.util.tasks import in_thread, yielding

_SAVE_AT_GROWTH = 1.1  # The checkpoint is saved at once when this many times more ports are read.
_REPORT_TIMEOUT = 25.0  # Seconds. This is less than the page waits for an answer.

log = logging.getLogger(__name__)


class _StepResult(NamedTuple):
    snapshot: Snapshot
    events: list[Event]
    rows: list[Row]
    ports_read: int


class Monitor:
    """The engine with its storage and receivers.

    `sources` are saved in the same checkpoint as the engine. The callbacks run after each commit.
    """

    def __init__(
        self,
        config: Config,
        folder: Path,
        clock: Callable[[], float],
        sources: Checkpointable,
        on_snapshot: Callable[[Snapshot], None] = lambda snapshot: None,
        on_event: Callable[[Event], None] = lambda event: None,
    ):
        self._config, self.now, self._folder = config, clock, folder
        self._on_snapshot, self._on_event = on_snapshot, on_event
        self.checkpoint = Checkpoint(folder)  # First, so that a refused folder is not migrated.
        self._database, self.failures = Database(folder), Failures()
        self._costs = CostTotals(self._database)
        self.records = Records(self._database, self.failures)
        self.dispatcher = Dispatcher(self._database)
        self._stepper = Stepper(config, sources, self.checkpoint, self.records, self._costs)
        self._lock, self._stepped = asyncio.Lock(), asyncio.Event()
        self._inputs, self._silences = Inputs(), SilenceList(self.records)
        self._acknowledgements = Acknowledgements()
        self.unhealthy: tuple[Port, ...] | str = ()  # As in Inputs. `Actions` keeps it up to date.
        self._ports_saved = 0
        self._had_storage_error = False
        self._fast_forward = False
        self._inputs_at = clock()
        self.records.actions.load(clock())
        self._restore(None)
        self.history = History(folder / "history", config.history)
        self.snapshot = self._stepper.empty_snapshot(clock())
        self.step_seconds = 0.0
        self.stalled = False  # The last step failed, so the snapshot is out of date.

    @property
    def storage_error(self) -> str | None:
        """Why the database, the checkpoint or history cannot be written."""
        return self.write_error or self.history.error

    @property
    def write_error(self) -> str | None:
        """Why a restart would lose the latest changes. None if they are on disk."""
        return self._database.error or self.checkpoint.error

    def health(self, version: str) -> DaemonHealth:
        return DaemonHealth(
            version,
            self._config.fabric,
            self._config.interval,
            self.step_seconds,
            self.dispatcher.health,
            self.storage_error,
            self.history.bytes_used,
        )

    async def step(self, batches: Sequence[Batch], inputs: Inputs) -> None:
        self._inputs, self._inputs_at = replace(inputs, paces=()), self.now()
        await asyncio.shield(self._whole_step(batches, inputs, must_save=False, is_sweep=True))

    async def step_early(self, batches: Sequence[Batch]) -> None:
        """Run a step between sweeps, on quick batches."""
        await self._step(batches, self._inputs)

    @contextmanager
    def fast_forward(self) -> Iterator[None]:
        """Run through a made-up past: save no checkpoint, and leave history to the caller."""
        self._fast_forward = self.history.is_replaying = True
        try:
            yield
        finally:
            self._fast_forward = self.history.is_replaying = False

    async def command(self, command: Command) -> None:
        if command.verb == "ack":
            await asyncio.shield(self._acknowledge(command))
        else:  # A repair's test starts from the engine's readings.
            _find(command.incident, self.snapshot.incidents + self.snapshot.resolved, "recent")
            await self._step((), replace(self._inputs, commands=(command,)), must_save=True)

    async def add_silence(self, silence: Silence) -> Silence:
        silence = self._silences.add(self.now(), silence)
        await self._step((), self._inputs, must_save=silence.maintenance)
        return self._silences.by_id[silence.id]

    async def end_silence(self, number: int, by: str | None = None, skip: bool = False) -> Silence:
        now = self.now()
        silence = self._silences.end(now, number, by, skip)
        await self._step((), self._inputs, must_save=silence.maintenance)
        was_open = silence.maintenance and silence.starts <= silence.ends == now
        with suppress(TimeoutError):  # A window's report needs a sweep from after its end.
            async with asyncio.timeout(min(_REPORT_TIMEOUT, 5 * self._config.interval)):
                while was_open and not self._silences.by_id[silence.id].report:
                    self._stepped.clear()
                    await self._stepped.wait()
        return self._silences.by_id.get(silence.id, silence)

    async def commit(self) -> str | None:
        """Store the rows that are queued. Return why that failed, if it did."""
        await self._database.commit()
        return self._database.error

    async def announce(self, text: Sequence[str], action: Action | None = None) -> None:
        """Tell the receivers of an action or the breaker, in the same commit as its record."""
        log.info("%s", ". ".join(text))
        async with self._database.transaction():
            with self.failures.catch("routing alerts"):
                self.dispatcher.announce(self.now(), self.snapshot, tuple(text), action)
        self.dispatcher.release()
        await self.publish_actions()

    async def publish_actions(self) -> None:
        """Publish the record of actions. If the fabric was changed, the next guard needs a step."""
        record = self.records.actions
        is_same = _carried_out(self.snapshot.actions) == _carried_out(record.recent.values())
        if not is_same or self.snapshot.unhealthy != self.unhealthy:
            await self._step((), self._inputs)
            return
        async with self._lock:  # A step that is under way has the older record.
            async with self._database.transaction():
                actions = tuple(record.recent.values())
                self.snapshot = replace(self.snapshot, actions=actions, breaker=record.breaker)
            self._publish(self.snapshot)

    async def reconfigure(self, config: Config, sources: Checkpointable) -> None:
        async with self._lock:
            self._config = config
            await in_thread(self._stepper.reconfigure, self.now(), config, sources)

    async def close(self) -> None:
        async with self._lock:
            with self.failures.catch("stopping"):
                await asyncio.gather(self.dispatcher.stop(), in_thread(self.history.close))
            await self._save_all()
            if self.write_error:
                log.error("%s, so the latest changes are lost", self.write_error)
            self._database.close()

    async def cross_jump(self, jump: Callable[[], Checkpointable]) -> None:
        """Save, call `jump` to step the clock and get new sources, and restore as in a restart."""
        async with self._lock:
            await in_thread(self.history.close)
            await self._save_all()
            was, self._stepper.sources = self.now(), jump()
            self.history = await in_thread(History, self._folder / "history", self._config.history)
            async with self._database.transaction():
                await in_thread(self._restore, was)

    def _restore(self, jumped_from: float | None) -> None:
        """Restore the stored state, at a start or after the clock has jumped."""
        now, records = self.now(), self.records
        change = self.checkpoint.align(now, self._database.last("at", "totals"))
        if jumped_from is not None:
            change = ClockChange(jumped_from, undone=bool(change and change.undone))
        earliest = min(now, change.was) if change else now
        reopen_within = self._config.rules.incident.reopen_within
        incidents = {x.id: x for x in records.live_incidents(earliest - reopen_within)}
        self._silences.restore(now, change)
        if jumped_from is not None:
            incidents |= {x.id: x for x in self._stepper.incidents}
            incidents |= self._acknowledgements.pending
            self._acknowledgements.pending = {}
        if change:
            for number, incident in incidents.items():
                incidents[number] = redate_incident(incident, now, change)
                if incidents[number] != incident:
                    records.put_incident(now, incidents[number])
        live = (x for x in incidents.values() if (x.resolved_at or now) <= now + CLOCK_SLACK)
        by_end = sorted(live, key=lambda x: x.resolved_at or math.inf)
        records.event_log.load_notes(incidents)
        self._stepper.restore(now, by_end, now - change.was if change and change.undone else 0)

    async def _acknowledge(self, command: Command) -> None:
        """Store, publish and send an acknowledgement, even while the engine is in a step."""
        async with self._database.transaction():
            before = _find(command.incident, self.snapshot.incidents, "unresolved")
            if before.acknowledged == command.remark:
                return
            incident = replace(before, acknowledged=command.remark)
            self.records.put_incident(self.snapshot.time, incident)
            self.records.event_log.acknowledged(incident, command.remark)
            self.snapshot = snapshot = self._acknowledgements.add(self.snapshot, incident)
            with self.failures.catch("routing alerts"):
                notes = self.records.event_log.notes.by_incident
                self.dispatcher.route_change(snapshot, incident, notes)
        self._publish(snapshot)

    def _publish(self, snapshot: Snapshot) -> None:
        with self.failures.catch("publishing a step"):
            self._on_snapshot(snapshot)
        self.dispatcher.release()

    async def _step(
        self, batches: Sequence[Batch], inputs: Inputs, must_save: bool = False
    ) -> None:
        # A step that was cancelled halfway would leave its incidents with no alerts.
        await asyncio.shield(self._whole_step(batches, inputs, must_save))

    async def _whole_step(
        self, batches: Sequence[Batch], inputs: Inputs, must_save: bool, is_sweep: bool = False
    ) -> None:
        async with self._lock:
            now, result, commands = self.now(), None, inputs.commands
            inputs = self._complete_inputs(now, inputs)
            with self.failures.catch("the engine"):
                step = partial(self._compute, now, batches, inputs)
                result = step() if self._fast_forward else await in_thread(step)
            self.stalled = result is None
            if result:
                await self._store(result, must_save, is_sweep)
                self._stepped.set()
            else:
                await self._database.commit()  # A silence that was just set must not wait.
            if commands and (self.stalled or COMMANDS in self._stepper.filter.skipped):
                raise FabwatchError(
                    "the command failed in the daemon and was not done; the daemon's log says why"
                )

    async def _store(self, result: _StepResult, must_save: bool, is_sweep: bool) -> None:
        snapshot, events, rows, ports_read = result
        before, age_limit = self.snapshot, self.checkpoint.age_limit(snapshot.time)
        async with self._database.transaction():
            windows = list(filter(None, map(self._silences.attach, snapshot.window_reports)))
            snapshot, events = self._acknowledgements.apply(snapshot, events)
            self.snapshot = snapshot = replace(
                snapshot, silences=tuple(self._silences.by_id.values())
            )
            async for row in yielding(rows):
                self._database.write(*row)
            self.records.prune(age_limit)
            for incident in self._acknowledgements.pending.values():
                with self.failures.catch("storing an incident"):
                    self.records.put_incident(snapshot.time, incident)
            with self.failures.catch("routing alerts"):
                notes = self.records.event_log.notes
                notes.update(snapshot)
                await self.dispatcher.route(snapshot, events, notes.by_incident, windows)
        self._publish(snapshot)
        with self.failures.catch("publishing a step"):
            async for event in yielding(events):
                self._on_event(event)
        if self._fast_forward:
            return
        with self.failures.catch("recording history"):
            if is_sweep:  # Between sweeps, the ports that were not read would look idle.
                self.history.offer(snapshot, age_limit=age_limit)
        changed = bool(events or snapshot.log_entries or snapshot.bounces or windows)
        # A link that bounces during a crash shows only against a counter that was saved before it.
        must_save |= ports_read > _SAVE_AT_GROWTH * self._ports_saved
        if self.checkpoint.is_due(changed or snapshot.wiring is not before.wiring) or must_save:
            await self._save(final=False)

    def _compute(self, now: float, batches: Sequence[Batch], inputs: Inputs) -> _StepResult:
        """Do the part of a step that grows with the fabric. It blocks, so it runs in a thread."""
        began = time.monotonic()
        snapshot, events = self._stepper.step(now, batches, inputs)
        self.step_seconds = time.monotonic() - began
        # An acknowledgement was logged when it was made.
        entries = tuple(x for x in snapshot.log_entries if x.type is not EntryType.ACKNOWLEDGED)
        snapshot = replace(snapshot, log_entries=entries)
        rows = self.records.rows_for(snapshot, events)
        with self.failures.catch("storing totals"):
            rows += () if self._fast_forward else self._costs.rows_for(snapshot)
        return _StepResult(snapshot, events, rows, _ports_read(snapshot))

    def _complete_inputs(self, now: float, inputs: Inputs) -> Inputs:
        """Add the acknowledgements, silences and actions, and the daemon's own failures."""
        with self.failures.catch("repeating silences"):
            self._silences.advance(now)
        error = self.storage_error
        if error and not self._had_storage_error:
            log.error("%s. Detection and alerts go on, but a restart would lose state", error)
        elif self._had_storage_error and not error:
            log.info("state is being written again")
        self._had_storage_error = bool(error)
        silences = tuple(self._silences.by_id.values())
        failures = {**inputs.failures, **self.failures.pop_recent()}
        return replace(
            inputs,
            jobs_age=inputs.jobs_age + max(now - self._inputs_at, 0),
            commands=self._acknowledgements.commands + inputs.commands,
            silences=silences,
            actions=tuple(self.records.actions.recent.values()),
            breaker=self.records.actions.breaker,
            unhealthy=self.unhealthy,
            storage_error=error,
            failures=failures,
        )

    async def _save_all(self) -> None:
        if self._stepper.has_stepped:
            rows = self.records.refreshed_rows(self.snapshot)
            self.records.put(self.checkpoint.age_limit(self.snapshot.time), rows)
        await self._database.commit()
        if self._stepper.has_stepped:
            await self._save(final=True)

    async def _save(self, final: bool) -> None:
        # After a crash, a checkpoint that is ahead of the database would hide what that lacks.
        if not self._database.error:
            self._ports_saved = _ports_read(self.snapshot)
            with self.failures.catch("saving the checkpoint"):
                await in_thread(self._stepper.save, self.snapshot.time, final)


def _carried_out(actions: Iterable[Action]) -> list[Action]:
    return [each for each in actions if each.in_effect or each.ended_at]


def _find(number: int, incidents: Sequence[Incident], which: str) -> Incident:
    if not (found := next((each for each in incidents if each.id == number), None)):
        raise NotFoundError(f"there is no {which} incident {number}")
    return found


def _ports_read(snapshot: Snapshot) -> int:
    totals = (snapshot.totals.get(name) for name in ("link_downs", "link_transitions"))
    return sum(int(np.count_nonzero(~np.isnan(each))) for each in totals if each is not None)
