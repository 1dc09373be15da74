"""Records and reads history. One thread records, and one compacts, which can take a minute."""

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.store.history import parquet
from fabwatch.store.history.archive import Archive, StoppedError, next_task
from fabwatch.store.history.chart import chart
from fabwatch.store.history.recorder import Recorder, Sample
from fabwatch.store.history.rows import GRADES, merge
from fabwatch.store.history.settings import HistorySettings
from fabwatch.util.units import MINUTE

_WINDOW = GRADES[1].seconds  # Everything is written this often...
_IDLE_TIMEOUT = 2 * MINUTE  # ...and when no sample comes for this long.
_MIN_QUEUE, _MAX_QUEUE = 3, 16  # Samples. A larger fabric gets a shorter queue.
_MAX_ROWS = 50_000  # Held in memory, beside each port's open row.
_COMPACTION_TIMEOUT = 30.0  # Seconds that downsampling gets, before the oldest files are dropped.
_CLOSE_TIMEOUT = 2.0

log = logging.getLogger(__name__)


class History:
    """Records one engine's ports, in a folder that no other process writes to."""

    def __init__(self, folder: Path, settings: HistorySettings) -> None:
        self._folder, self._settings = folder, settings
        self._archive, self._recorder = Archive(folder), Recorder(settings)
        self._samples: queue.SimpleQueue[Sample | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Under it, a row is either in the recorder or in a file.
        self._stopping, self._compaction_due = threading.Event(), threading.Event()
        self._progress = threading.Condition()
        self._now: float | None = None
        self._age_limit = 0.0
        self.is_replaying = False  # Time runs fast, so a file for each window would be a waste.
        self._offered = self._awaited = self._recorded = 0
        self._errors: dict[str, str | None] = {"record": None, "write": None, "compact": None}
        self._threads = [
            threading.Thread(target=work, name="history", daemon=True)
            for work in (self._record_forever, self._compact_forever)
            if settings.budget
        ]
        if settings.budget:
            with suppress(OSError):  # The first write will say what is wrong with the folder.
                self._archive.scan()
        for thread in self._threads:
            thread.start()

    @property
    def error(self) -> str | None:
        """Why history cannot be written now."""
        return next(filter(None, self._errors.values()), None)

    @property
    def bytes_used(self) -> int:
        """The size on disk, not counting damaged or newer files, which are never deleted."""
        return self._archive.size

    def offer(self, snapshot: Snapshot, wait: bool = False, age_limit: float = math.inf) -> None:
        """Queue a snapshot for recording. If the queue is full, skip it, or block if `wait`.

        A skipped snapshot's counts join the next one's. `series` sees all that was waited for.
        """
        if not self._settings.budget:
            return
        sample = Sample.from_snapshot(snapshot, age_limit)
        limit = min(max(_MAX_ROWS // max(len(sample.wiring), 1), _MIN_QUEUE), _MAX_QUEUE)
        with self._progress:
            if wait:
                self._progress.wait_for(lambda: self._offered - self._recorded < limit)
            if self._stopping.is_set() or self._offered - self._recorded >= limit:
                return
            self._offered += 1
            self._awaited = self._offered if wait else self._awaited
            self._samples.put(sample)

    def series(
        self, ports: Sequence[Port], start: float, end: float, points: int = 600
    ) -> list[dict[str, Any]]:
        """Return each port's `time` and known `values`. This blocks.

        All ports get the same times. A point stands for the time since the one before: it has a
        counter's rate per second over that time, and a gauge's worst value in it.
        """
        if not (self._settings.budget and ports and start <= end):
            return [{"time": [], "values": {}} for _ in ports]
        identities = [port.identity.encode(errors="replace").decode() for port in ports]
        with self._progress:
            awaited = self._awaited
            self._progress.wait_for(lambda: self._recorded >= awaited)
        while True:
            with self._lock:
                parts = {identity: self._recorder.unwritten(identity) for identity in identities}
                files = [x for x in self._archive.files if x.end >= start and x.reach <= end]
            for file in files:
                try:
                    for identity, rows in parquet.read_ports(file.path, parts).items():
                        parts[identity].append(rows)
                except parquet.UnreadableError as error:
                    if file not in self._archive.files:
                        break  # It has just been merged into another, so start again.
                    if not self._archive.discard(error):
                        log.warning("history: %s", error)
            else:
                return chart([parts[each] for each in identities], start, end, max(points, 1))

    def close(self) -> None:
        """Write the rows that are in memory, waiting two seconds at most."""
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
                self._report("record", error)
            del sample
            with self._progress:
                self._recorded += 1
                self._progress.notify_all()

    def _record(self, sample: Sample) -> None:
        if self._now is not None and sample.time // _WINDOW != self._now // _WINDOW:
            if self.is_replaying:
                with self._lock:
                    self._recorder.close_rows()
            else:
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
        self._compaction_due.set()
        with suppress(OSError):  # Writes to that folder fail too, and those are reported.
            self._keep_to_budget()

    def _write_chunks(self) -> None:
        chunks = self._recorder.chunks
        blocks = merge(chunk.blocks() for chunk in chunks)
        columns = {name for chunk in chunks for name in chunk.columns}
        file = parquet.write(self._folder, blocks, sum(map(len, chunks)), grade=0, columns=columns)
        with self._lock:
            self._archive.swap((), [file])
            chunks.clear()
        if file.size > self._settings.budget:
            self._archive.drop([file])
            raise OSError("history.budget is too small for five minutes of it")
        self._report("write", None)

    def _keep_to_budget(self) -> None:
        budget = self._settings.budget
        with self._progress:
            self._progress.wait_for(
                lambda: self._archive.size <= budget or self._stopping.is_set() or self.error,
                _COMPACTION_TIMEOUT,
            )
        self._archive.drop_oldest(budget)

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
            if task := next_task(self._archive.files, self._age_limit, self._settings):
                self._archive.run_task(task, self._stopping)
            self._report("compact", None)
            return task is not None
        except StoppedError:
            return False
        except Exception as error:
            if isinstance(error, parquet.UnreadableError) and self._archive.discard(error):
                return True
            self._report("compact", error)
            return False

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
