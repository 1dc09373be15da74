"""The engine with its memory: each step is stored, then published, then sent."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fabwatch.collectors.threads import BlockingReader
from fabwatch.config import Config
from fabwatch.delivery.post import Post
from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch
from fabwatch.model.controls import Command, Silence, WindowReport
from fabwatch.model.errors import NotFoundError
from fabwatch.model.incident import Event
from fabwatch.model.keeper import Cache, Keeper, Kept
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.units import DAY, MINUTE, iso_time
from fabwatch.store.checkpoint import Arrays, Checkpoint
from fabwatch.store.database import Database
from fabwatch.store.history import History
from fabwatch.store.records import Records, Row

_SILENCES_SHOWN_FOR = 7 * DAY
_CLOCK_SLACK = 5 * MINUTE
_GROWTH = 1.1

log = logging.getLogger(__name__)


class Monitor:
    """`sources` are kept in the same checkpoint as the engine."""

    def __init__(self, config: Config, folder: Path, clock: Callable[[], float], sources: Kept):
        self._config, self._clock, self._sources = config, clock, sources
        self._database, self._checkpoint = Database(folder), Checkpoint(folder)
        self.records, self.post = Records(self._database), Post(self._database)
        self._stepper, self._turn = BlockingReader(), asyncio.Lock()
        self.history = History(folder / "history", config.history)
        self._inputs, self._encoded = Inputs(), Cache()
        self._engine, now = self._new_engine(), clock()
        if (saved_at := self._checkpoint.load(self._keep)) is None:
            self._engine = self._new_engine()
        elif saved_at > now + _CLOCK_SLACK:  # Every sample until then would be ignored as late.
            log.error(
                "the state is from %s, so a clock is wrong: baselines start afresh",
                iso_time(saved_at),
            )
            self._engine = self._new_engine()
        else:
            self.records.forget_link_events(saved_at)
        incidents = self.records.live_incidents(now - config.rules.incident.reopen_within)
        self._engine.adopt(now, incidents, self.records.last_id("incidents"))
        self._silences = {x.id: x for x in self.records.silences(now - _SILENCES_SHOWN_FOR)}
        self._last_silence = self.records.last_id("silences")
        self.snapshot, _ = self._new_engine().step(now, (), Inputs())
        self.step_seconds = 0.0
        self.replaying = False  # Then it is not checkpointed, and its caller feeds history.
        self.on_step: Callable[[Snapshot, list[Event]], None] = lambda snapshot, events: None
        self._has_stepped, self._ports_saved = False, 0

    @property
    def trouble(self) -> str | None:
        return self.unstored or self.history.trouble

    @property
    def unstored(self) -> str | None:
        return self._database.trouble or self._checkpoint.trouble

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
        return await self._set_silence(replace(silence, id=self._last_silence))

    async def end_silence(self, number: int) -> Silence:
        if not (silence := self._silences.get(number)):
            raise NotFoundError(f"there is no silence {number}")
        return await self._set_silence(replace(silence, ends=min(silence.ends, self._clock())))

    async def reconfigure(self, config: Config, sources: Kept) -> None:
        """The state moves to a new engine just as it would in a restart."""
        async with self._turn:
            arrays = await asyncio.to_thread(self._gather)
            self._config, self._sources = config, sources
            await asyncio.to_thread(self._start_anew, arrays)

    async def close(self) -> None:
        async with self._turn:
            await asyncio.gather(self.post.stop(), asyncio.to_thread(self.history.close))
            if self._has_stepped:
                rows = self.records.rows_for(self.snapshot, (), refresh=True)
                self.records.put(self.snapshot.time, rows)
                await self._database.commit()
                await self._stepper.call(self._save)
            self._database.close()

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
        async with self._turn:
            now, before = self._clock(), self.snapshot
            work = partial(self._work, now, batches, self._with_own(now, inputs))
            snapshot, events, rows, ports_read = await self._stepper.call(work)
            async with self._database.transaction():
                windows = [self._note_report(x.silence, x) for x in snapshot.window_reports]
                snapshot = replace(snapshot, silences=tuple(self._silences.values()))
                self.snapshot = snapshot
                self.records.put(now, rows)
                await self.post.route(snapshot, events, [each for each in windows if each])
            self.on_step(snapshot, events)
            self.post.release()
            if not self.replaying:
                self.history.offer(snapshot)
            news = events or snapshot.bounces or windows or snapshot.wiring is not before.wiring
            # A bounce during a crash shows only against a baseline that was saved before it.
            must_save |= ports_read > _GROWTH * self._ports_saved
            if (self._checkpoint.is_due(bool(news)) or must_save) and not self.replaying:
                await self._stepper.call(self._save)

    def _work(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event], list[Row], int]:
        """All of a step that grows with the fabric or its incidents. It is not for the loop."""
        began = time.monotonic()
        snapshot, events = self._engine.step(now, batches, inputs)
        self.step_seconds, self._has_stepped = time.monotonic() - began, True
        return snapshot, events, self.records.rows_for(snapshot, events), _ports_read(snapshot)

    def _with_own(self, now: float, inputs: Inputs) -> Inputs:
        oldest, trouble = now - _SILENCES_SHOWN_FOR, self.trouble
        self._silences = {x: each for x, each in self._silences.items() if each.ends > oldest}
        if trouble and not self._inputs.trouble:
            log.error("%s. Detection and alerts go on, but a restart would lose state", trouble)
        elif self._inputs.trouble and not trouble:
            log.info("state is being written again")
        self._inputs = replace(self._inputs, trouble=trouble)
        return replace(inputs, silences=tuple(self._silences.values()), trouble=trouble)

    def _note_report(self, number: int, report: WindowReport) -> Silence | None:
        """A report that was made before a crash is not made again."""
        if not (window := self._silences.get(number)) or window.report:
            return None
        self._silences[number] = replace(window, report=report)
        self.records.put_silence(self._silences[number])
        return self._silences[number]

    def _start_anew(self, arrays: Arrays) -> None:
        self._engine = self._new_engine()
        self._keep(Keeper({name: each.copy() for name, each in arrays.items()}, loading=True))
        incidents = (*reversed(self.snapshot.resolved), *self.snapshot.incidents)
        self._engine.adopt(self._clock(), incidents)

    def _new_engine(self) -> Engine:
        config = self._config
        return Engine(config.rules, config.interval, config.fabric, reuse_indices=True)

    def _keep(self, keeper: Keeper) -> None:
        self._engine.keep(keeper.within("engine"))
        self._sources.keep(keeper.within("sources"))

    def _gather(self) -> Arrays:
        arrays: Arrays = {}
        self._keep(Keeper(arrays, loading=False, cache=self._encoded))
        return arrays

    def _save(self) -> None:
        began, self._ports_saved = time.monotonic(), _ports_read(self.snapshot)
        self._checkpoint.write(self.snapshot.time, self._gather(), began)


def _ports_read(snapshot: Snapshot) -> int:
    totals = (snapshot.totals.get(name) for name in ("link_downs", "link_transitions"))
    return sum(int(np.count_nonzero(~np.isnan(each))) for each in totals if each is not None)
