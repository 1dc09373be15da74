"""The folder of history files, and which of them to merge, downsample or drop next."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fabwatch.store.folder import sync
from fabwatch.store.history import parquet
from fabwatch.store.history.parquet import File, UnreadableError
from fabwatch.store.history.rows import GRADES, Rows, merge
from fabwatch.store.history.settings import HistorySettings
from fabwatch.util.units import DAY, HOUR

_FILL = 0.9  # Of the budget. The rest is room for what is written meanwhile.
_MAX_FILE = 1 / 32  # Of the budget.
_SMALL_FILE = 32 * 1024  # Under this size, a file is mostly footer.
_FIVE_MINUTES_FOR = 30 * DAY
_FILES_PER_AGE = 10  # A file spans at most this share of the time that its grade is kept.
_GROWTH = 4.5  # A file is rewritten only into one this much larger, so that rewrites are rare...
_LAST_GROWTH = 1.4  # ...or this much, if that one will be complete.
_MAX_INPUTS = 8

log = logging.getLogger(__name__)


class RetentionTask(NamedTuple):
    files: Sequence[File]
    grade: int | None  # Rewrite them as one file of this grade. None: drop them.


def next_task(files: Sequence[File], now: float, settings: HistorySettings) -> RetentionTask | None:
    """Choose the files to merge, downsample or drop next. This does no I/O."""
    if expired := [file for file in files if file.end < now - settings.keep]:
        return RetentionTask(expired, None)
    by_age = sorted(files, key=lambda file: file.end)
    by_grade = [[x for x in by_age if x.grade == grade] for grade in range(len(GRADES))]
    full = min(settings.full_resolution, settings.keep)
    ages = full, max(full, _FIVE_MINUTES_FOR), settings.keep, settings.keep
    largest = max(settings.budget * _MAX_FILE, _SMALL_FILE)

    for grade, (alike, age) in enumerate(zip(by_grade, ages, strict=True)):
        if run := _worth_merging(alike, largest, max(age / _FILES_PER_AGE, HOUR)):
            return RetentionTask(run, grade)
    for grade, (alike, age) in enumerate(zip(by_grade, ages, strict=True)):
        if alike and alike[0].end < now - age:
            return RetentionTask(alike[:1], grade + 1)
    sizes = [sum(file.size for file in alike) for alike in by_grade]
    if sum(sizes) > settings.budget * _FILL:
        grade = max(range(len(GRADES)), key=lambda x: sizes[x] / GRADES[x].share)
        return RetentionTask(by_grade[grade][:1], grade + 1 if grade + 1 < len(GRADES) else None)
    return None


def _worth_merging(files: Sequence[File], largest: float, longest: float) -> list[File]:
    for index, first in enumerate(files):
        run, size, growth = [first], first.size, _GROWTH
        for file in files[index + 1 : index + _MAX_INPUTS]:
            if size + file.size > largest or file.end - first.start > longest:
                growth = _LAST_GROWTH
                break
            run.append(file)
            size += file.size
        if size >= growth * first.size:
            return run
    return []


class StoppedError(Exception):
    """A rewrite was abandoned, because the daemon is stopping."""


class Archive:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self.files: tuple[File, ...] = ()  # Replaced whole, so that readers need no lock.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def swap(self, old: Sequence[File], new: Sequence[File]) -> None:
        with self._lock:
            self.files = (*(file for file in self.files if file not in old), *new)

    def drop(self, files: Sequence[File]) -> None:
        for file in files:
            self.swap([file], ())
            file.path.unlink(missing_ok=True)

    def drop_oldest(self, budget: int) -> None:
        while self.size > budget:
            self.drop(sorted(self.files, key=lambda file: file.end)[:1])

    def run_task(self, task: RetentionTask, stopping: threading.Event) -> None:
        files, grade = task
        if grade is None:
            self.drop(files)
            return

        def blocks() -> Iterator[Rows]:
            for block in merge(parquet.read_all(file.path) for file in files):
                if stopping.is_set():
                    raise StoppedError
                yield block.downsampled(grade)

        new = parquet.write(self._folder, blocks(), sum(x.rows for x in files), grade, files)
        self.swap(files, [new])
        sync(self._folder)  # The new name must survive a power cut before the old ones go.
        self.drop(files)

    def discard(self, error: UnreadableError) -> bool:
        """Stop using a file that is damaged or gone. Return False if it may be readable later."""
        if not error.damaged and os.path.lexists(error.path):
            return False
        if listed := [file for file in self.files if file.path == error.path]:
            self.swap(listed, ())
            _set_aside(error)
        return True

    def scan(self) -> None:
        """List the folder's files, and delete those that a crash left behind."""
        found = []
        for path in sorted(self._folder.glob("*.parquet")):
            try:
                found.append(parquet.describe(path))
            except UnreadableError as error:
                _set_aside(error)
        replaced = {name for file in found for name in file.replaces}
        self.files = tuple(file for file in found if file.path.name not in replaced)
        left_over = [file.path for file in found if file.path.name in replaced]
        for path in (*left_over, *self._folder.glob(parquet.UNFINISHED)):
            path.unlink()


def _set_aside(error: UnreadableError) -> None:
    outcome = "left as it is"
    if error.damaged:
        # Readers of a whole folder skip a name that starts with an underscore.
        aside = error.path.with_name(f"_{error.path.name}.damaged")
        with suppress(OSError):
            if not aside.exists():
                error.path.rename(aside)
                outcome = f"set aside as {aside.name}"
    log.warning("history: %s. It is %s, and charts go on without it.", error, outcome)
