"""History's two threads: one records, and one compacts, which can take a minute for a file."""

import logging
import os
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fabwatch.model.snapshot import Snapshot
from fabwatch.store.history import parquet
from fabwatch.store.history.archive import Archive, StoppedError, next_task
from fabwatch.store.history.chart import chart
from fabwatch.store.history.recorder import Recorder, Sample
from fabwatch.store.history.rows import GRADES
from fabwatch.store.history.settings import HistorySettings
from fabwatch.util.units import MINUTE

_WINDOW = GRADES[1].seconds  # Everything is written this often...
_IDLE_TIMEOUT = 2 * MINUTE  # ...and when no sample comes for this long.
_MIN_QUEUE, _MAX_QUEUE = 3, 16  # Samples. A larger fabric gets a shorter queue.
_MAX_ROWS = 50_000  # Held in memory, beside each port's open row.
_COMPACTION_TIMEOUT = 30.0  # Seconds that downsampling gets, before the oldest files are dropped.
_CLOSE_TIMEOUT = 2.0

log = logging.getLogger(__name__)


class Workers:
    def __init__(self, folder: Path, settings: HistorySettings) -> None:
        self._folder, self._settings = folder, settings
        self.archive, self._recorder = Archive(folder), Recorder(settings)
        self._samples: queue.SimpleQueue[Sample | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Under it, a row is either in the recorder or in a file.
        self._stopping, self._compaction_due = threading.Event(), threading.Event()
        self._progress = threading.Condition()
        self._now: float | None = None
        self._age_limit = 0.0
        self._offered = self._awaited = self._recorded = self._refused = self._dropped = 0
        self._errors: dict[str, str | None] = {"record": None, "write": None, "compact": None}
        self._threads = [
            threading.Thread(target=work, name="history", daemon=True)
            for work in (self._record_forever, self._compact_forever)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def error(self) -> str | None:
        return next(filter(None, self._errors.values()), None)

    @property
    def skipped(self) -> int:
        return self._refused + self._dropped

    def offer(self, snapshot: Snapshot, age_limit: float, wait: bool) -> None:
        sample = Sample.from_snapshot(snapshot, age_limit)
        limit = min(max(_MAX_ROWS // max(len(sample.wiring), 1), _MIN_QUEUE), _MAX_QUEUE)
        with self._progress:
            if wait:
                self._progress.wait_for(lambda: self._offered - self._recorded < limit)
            if self._stopping.is_set():
                return
            if self._offered - self._recorded >= limit:
                self._refused += 1
                return
            self._offered += 1
            self._awaited = self._offered if wait else self._awaited
            self._samples.put(sample)

    def series(
        self, identities: Sequence[str], start: float, end: float, points: int
    ) -> list[dict[str, Any]]:
        with self._progress:
            awaited = self._awaited
            self._progress.wait_for(lambda: self._recorded >= awaited)
        while True:
            with self._lock:
                parts = {identity: self._recorder.unwritten(identity) for identity in identities}
                files = [x for x in self.archive.files if x.end >= start and x.reach <= end]
            for file in files:
                try:
                    for identity, rows in parquet.read_ports(file.path, parts).items():
                        parts[identity].append(rows)
                except parquet.UnreadableError as error:
                    if file not in self.archive.files:
                        break  # It has just been merged into another, so start again.
                    if not self.archive.discard(error):
                        log.warning("history: %s", error)
            else:
                return chart([parts[identity] for identity in identities], start, end, points)

    def close(self) -> None:
        with self._progress:
            if not self._stopping.is_set():
                self._stopping.set()
                self._samples.put(None)
            self._progress.notify_all()
        self._compaction_due.set()
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _record_forever(self) -> None:
        while True:
            try:
                sample = self._samples.get(timeout=_IDLE_TIMEOUT)
            except queue.Empty:
                self._write(everything=True)
                continue
            if sample is None:
                self._write(everything=True)
                return
            try:
                self._record(sample)
                self._report("record", None)
            except Exception as error:  # A failure in history must not stop the daemon.
                self._dropped += 1
                self._report("record", error)
            del sample
            with self._progress:
                self._recorded += 1
                self._progress.notify_all()

    def _record(self, sample: Sample) -> None:
        if self._now is not None and sample.time // _WINDOW != self._now // _WINDOW:
            self._write(everything=True)
        self._now, self._age_limit = sample.time, sample.age_limit
        with self._lock:
            self._recorder.add(sample)
        if sum(map(len, self._recorder.chunks)) >= _MAX_ROWS:
            self._write(everything=False)

    def _write(self, everything: bool) -> None:
        chunks = self._recorder.chunks
        try:
            if everything:
                with self._lock:
                    self._recorder.close_rows()
            if chunks:
                self._write_chunks()
        except Exception as error:
            self._report("write", error)
            with self._lock:  # The newest rows wait for the next try.
                while sum(map(len, chunks)) >= _MAX_ROWS:
                    del chunks[0]
                    self._dropped += 1
        self._compaction_due.set()
        with suppress(OSError):  # Writes to that folder fail too, and those are reported.
            self._keep_to_budget()

    def _write_chunks(self) -> None:
        chunks = self._recorder.chunks
        file = self.archive.write([chunk.blocks() for chunk in chunks], sum(map(len, chunks)))
        with self._lock:
            self.archive.swap((), [file])
            chunks.clear()
        if file.size > self._settings.budget:
            self.archive.drop([file])
            raise OSError("history.budget is too small for five minutes of it")
        self._report("write", None)

    def _keep_to_budget(self) -> None:
        budget = self._settings.budget
        with self._progress:
            self._progress.wait_for(
                lambda: self.archive.size <= budget or self._stopping.is_set() or self.error,
                _COMPACTION_TIMEOUT,
            )
        self.archive.drop_oldest(budget)

    def _compact_forever(self) -> None:
        while not self._stopping.is_set():
            self._compaction_due.wait()
            self._compaction_due.clear()
            more = True
            while more and not self._stopping.is_set():
                more = self._compact_once()
                with self._progress:
                    self._progress.notify_all()

    def _compact_once(self) -> bool:
        """Run one retention task, and return whether there may be more."""
        try:
            if task := next_task(self.archive.files, self._age_limit, self._settings):
                self.archive.run_task(task, self._stopping)
            self._report("compact", None)
        except parquet.UnreadableError as error:
            if self.archive.discard(error):
                return True
            self._report("compact", error)
            return False
        except StoppedError:
            return False
        except Exception as error:
            self._report("compact", error)
            return False
        return task is not None

    def _report(self, work: str, error: Exception | None) -> None:
        before, message = self.error, None
        if error:
            number = getattr(error, "errno", None)
            reason = os.strerror(number) if number else str(error) or type(error).__name__
            message = f"cannot write history to {self._folder}: {reason}"
        self._errors[work] = message
        if error and self.error != before:
            expected = isinstance(error, OSError | parquet.UnreadableError)
            log.warning("%s", self.error, exc_info=None if expected else error)
        elif before and not self.error:
            log.info("history is being written again")
