"""Steps, saves and restores the engine. A step that raises is rolled back and run again."""

import logging
from collections import deque
from collections.abc import Sequence
from functools import partial

from fabwatch.config.schema import Config
from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.incident import Event, Incident
from fabwatch.model.log_line import LogLine
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.state_codec import Arrays, Cache, Checkpointable, StateCodec
from fabwatch.runtime.failures import Failures, InputFilter, Trial
from fabwatch.store.checkpoint import Checkpoint
from fabwatch.store.cost_totals import CostTotals
from fabwatch.store.records import Records
from fabwatch.util.errors import FabwatchError

_REPLAYED = SourceInfo("earlier log lines")
_MAX_LINES = 200_000  # Reached only while the checkpoint cannot be written.

log = logging.getLogger(__name__)


class Stepper:
    """Owns the engine. Every method blocks, and only one thread may call at a time."""

    def __init__(
        self,
        config: Config,
        sources: Checkpointable,
        checkpoint: Checkpoint,
        records: Records,
        costs: CostTotals,
    ) -> None:
        self._config, self.sources, self._checkpoint = config, sources, checkpoint
        self._records, self._costs = records, costs
        self._engine, self._encoded, self._errors = self._new_engine(), Cache(), Failures()
        self.incidents: list[Incident] = []  # As of the last step. The checkpoint lacks them.
        self._last_id = 0
        self._needs_rollback = False  # A step raised, so the engine's state is unknown.
        self.has_stepped = False
        self.filter = InputFilter()
        # Since the checkpoint. After a rollback, counters show their gains again, and logs do not.
        self._lines = deque[LogLine](maxlen=_MAX_LINES)

    def empty_snapshot(self, now: float) -> Snapshot:
        """Build the snapshot that is published until the first step."""
        return self._costs.apply_floor(self._new_engine().step(now, (), Inputs())[0])

    def restore(self, now: float, incidents: Sequence[Incident], shift: float) -> None:
        """Load the checkpoint and the incidents. `shift` corrects the times of later rows."""
        self.incidents = list(incidents)
        self._lines.clear()  # The logs go back to the checkpoint's positions.
        try:
            self._load(now, with_sources=True, shift=shift)
        except FabwatchError:
            raise
        except Exception:  # One bad incident would stop every start, so find it and skip it.
            self.incidents = []
            for incident in incidents:
                with self._errors.catch(f"restoring incident {incident.id}"):
                    self._new_engine().restore_incidents(now, [incident])
                    self.incidents.append(incident)
            self._load(now, with_sources=True, shift=shift)

    def step(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event]]:
        """Run one step, leaving out any input that makes it raise.

        This raises only if a new engine with no input does too.
        """
        if not self._needs_rollback:
            try:
                if self.filter.retry_due:
                    self.filter.retry(self._trial(now), batches, inputs)
                return self._step(now, batches, inputs)
            except Exception as error:
                self._needs_rollback, self.has_stepped = True, False
                self._errors.add("a step", error)
        self._load(now)
        replayed = Batch(_REPLAYED, (), now, lines=list(self._lines))
        batches = [replayed, *batches] if replayed.lines else batches
        if not self.filter.search(self._trial(now), batches, inputs):
            self._engine = self._with_incidents(now, self._new_engine())
            if not self.filter.search(self._trial(now), batches, inputs):
                raise RuntimeError("no step succeeds, even with no state and no input")
            self._checkpoint.discard("no step succeeds from it")
            self._costs.resume(restored=False)
        result = self._step(now, batches, inputs)
        self.filter.forget(replayed)
        return result

    def reconfigure(self, now: float, config: Config, sources: Checkpointable) -> None:
        """Move the state to a new engine and new sources, as a restart would."""
        try:
            arrays = self._gather(with_sources=True)
            self._config = config
            self._engine = self._copy(now, arrays)
            sources.sync_state(StateCodec(_copied(arrays), loading=True).within("sources"))
        except Exception as error:
            self._errors.add("moving the state", error)
            self._needs_rollback, self.has_stepped = True, False
        self._config, self.sources = config, sources

    def save(self, now: float, final: bool) -> None:
        """Write the checkpoint. Every row of the steps so far must have been committed."""

        def gather() -> Arrays:
            arrays = self._gather(with_sources=True)
            self._sync_records(StateCodec(arrays, loading=False))
            return arrays

        self._checkpoint.write(now, gather, final)
        if not self._checkpoint.error:
            self._lines.clear()

    def _step(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event]]:
        kept, inputs = self.filter.apply(batches, inputs)
        snapshot, events = self._engine.step(now, kept, inputs)
        snapshot = self._costs.apply_floor(snapshot)
        self._lines.extend(line for x in kept if x.source != _REPLAYED for line in x.lines)
        for batch in batches:
            if batch.acknowledge:
                batch.acknowledge()
        self._needs_rollback, self.has_stepped = False, True
        self.incidents = [*reversed(snapshot.resolved), *snapshot.incidents]
        self._last_id = max([self._last_id, *(event.incident.id for event in events)])
        return snapshot, events

    def _load(self, now: float, with_sources: bool = False, shift: float = 0) -> None:
        engine = self._new_engine()

        def sync(codec: StateCodec) -> None:
            engine.sync_state(codec.within("engine"))
            self._costs.load(codec.within("engine"))
            self._sync_records(codec)
            if with_sources:
                self.sources.sync_state(codec.within("sources"))

        if restored := self._checkpoint.load(sync):
            self._records.bounces.resume(now, self._checkpoint.time, shift)
        self._records.event_log.resume(now)
        self._costs.resume(restored)
        self._last_id = max(self._last_id, self._records.last_id("incidents"))
        self._engine = self._with_incidents(now, engine if restored else self._new_engine())
        self.has_stepped = False

    def _sync_records(self, codec: StateCodec) -> None:
        self._records.bounces.sync_state(codec.within("link_events"))
        self._records.event_log.sync_state(codec.within("event_log"))

    def _trial(self, now: float) -> Trial:
        copy = partial(self._copy, now, self._gather(with_sources=False))
        return lambda batches, inputs: copy().step(now, batches, inputs)

    def _gather(self, with_sources: bool) -> Arrays:
        arrays: Arrays = {}
        codec = StateCodec(arrays, loading=False, cache=self._encoded)
        self._engine.sync_state(codec.within("engine"))
        if with_sources:
            self.sources.sync_state(codec.within("sources"))
        return arrays

    def _copy(self, now: float, arrays: Arrays) -> Engine:
        engine = self._new_engine()
        engine.sync_state(StateCodec(_copied(arrays), loading=True).within("engine"))
        return self._with_incidents(now, engine)

    def _with_incidents(self, now: float, engine: Engine) -> Engine:
        engine.restore_incidents(now, self.incidents, self._last_id)
        return engine

    def _new_engine(self) -> Engine:
        config = self._config
        return Engine(
            config.rules,
            config.interval,
            config.fabric,
            reuse_indices=True,
            on_failure=partial(log.exception, "%s failed; the rest goes on"),
        )


def _copied(arrays: Arrays) -> Arrays:
    return {name: each.copy() for name, each in arrays.items()}
