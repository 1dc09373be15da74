"""Follows runs from one reading to the next, since schedulers forget what they requeue."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from fabwatch.formats.schedulers.listing import Entry, Phase
from fabwatch.model.job import Job, Outcome
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.units import MINUTE

KEPT_FOR = 10 * MINUTE  # After a run is last listed.


class _Listed(NamedTuple):
    start: float | None
    members: frozenset[str]
    paused: bool

    @classmethod
    def from_entry(cls, entry: Entry) -> "_Listed":
        return cls(entry.job.start, entry.members, entry.phase is Phase.PAUSED)


class _Run(NamedTuple):
    listed: _Listed
    job: Job  # As reported.
    widest: Job  # The job at its largest, since its hosts are released one by one as it ends.


class RunHistory:
    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}
        self._past: list[tuple[float, Job]] = []
        self._lock = threading.Lock()  # Readings and checkpoints each have a thread.

    def sync_state(self, codec: StateCodec) -> None:
        """Save or restore the runs, so that a restart keeps their start times and requeues."""
        with self._lock:
            self._runs = codec.pairs("runs", str, _Run, self._runs)
            self._past = list(codec.rows("past", tuple[float, Job], self._past))

    def update(self, entries: Iterable[Entry], now: float) -> tuple[Job, ...]:
        with self._lock:
            return self._update(entries, now)

    def _update(self, entries: Iterable[Entry], now: float) -> tuple[Job, ...]:
        before, self._runs = self._runs, {}
        self._past = [(since, job) for since, job in self._past if now - since < KEPT_FOR]
        listed = {entry.job.name: entry for entry in entries}
        for name, entry in listed.items():
            run = before.pop(name, None)
            if run and not _continues(run, entry):
                self._retire(run, now, min(now, entry.job.start or now))
                run = None
            if run:
                self._runs[name] = _updated(run, entry, now)
            elif entry.phase is Phase.RUNNING or (entry.phase is Phase.ENDED and entry.job.nodes):
                self._runs[name] = _Run(_Listed.from_entry(entry), entry.job, entry.job)
        for run in before.values():
            self._retire(run, now, now)
        # A run that ended with no outcome, and whose job is listed again, was requeued.
        self._past = [
            (since, replace(job, outcome=Outcome.REQUEUED))
            if job.outcome is None and job.name in listed
            else (since, job)
            for since, job in self._past
        ]
        current = [run.job for run in self._runs.values() if not run.listed.paused]
        jobs = {job.key: job for job in (*(job for _, job in self._past), *current)}
        return tuple(sorted(jobs.values(), key=lambda job: (job.name, job.start or 0)))

    def _retire(self, run: _Run, now: float, end: float) -> None:
        self._past.append((now, _ended(run, end, None) if run.job.end is None else run.job))


def _continues(run: _Run, entry: Entry) -> bool:
    if entry.phase is Phase.WAITING or (entry.phase is Phase.RUNNING and run.job.outcome):
        return False
    return entry.job.start == run.listed.start or bool(entry.members & run.listed.members)


def _updated(run: _Run, entry: Entry, now: float) -> _Run:
    job, listed = replace(entry.job, start=run.job.start), _Listed.from_entry(entry)
    if entry.phase is Phase.ENDED and run.job.outcome is None:
        return _Run(listed, _ended(run, job.end or now, job.outcome), run.widest)
    if entry.phase is not Phase.RUNNING and run.job.end is not None:
        return run._replace(listed=listed)
    if entry.phase is Phase.ENDING:
        return _Run(listed, _ended(run, now, None), run.widest)
    if entry.phase is Phase.PAUSED:
        return run._replace(listed=listed)
    return _Run(listed, job, job if job.gpus >= run.widest.gpus else run.widest)


def _ended(run: _Run, end: float, outcome: Outcome | None) -> Job:
    return replace(run.widest, end=max(end, run.job.start or end), outcome=outcome)
