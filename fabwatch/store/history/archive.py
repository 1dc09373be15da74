"""The folder of history, and which of its files count."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fabwatch.store.folder import sync
from fabwatch.store.history import parquet
from fabwatch.store.history.parquet import File, UnreadableError
from fabwatch.store.history.retention import RetentionTask
from fabwatch.store.history.rows import Rows, merge

log = logging.getLogger(__name__)


class StoppedError(Exception):
    """A rewrite was given up, because the daemon is stopping."""


class Archive:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self.files: tuple[File, ...] = ()  # Replaced whole, so that readers need no lock.
        with suppress(OSError):  # The first write will say what is wrong with the folder.
            self._scan()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def write(self, streams: Iterable[Iterator[Rows]], rows: int) -> File:
        """A new file, which counts once it is given to `swap`."""
        return parquet.write(self._folder, merge(streams), rows, grade=0)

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

    def do(self, chore: RetentionTask, stopping: threading.Event) -> None:
        files, grade = chore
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
        sync(self._folder)  # The new name must outlast a power cut before the old ones go.
        self.drop(files)

    def give_up(self, error: UnreadableError) -> bool:
        """Stop using a file that is damaged or gone. False for one that may be readable later."""
        if not error.damaged and os.path.lexists(error.path):
            return False
        if listed := [file for file in self.files if file.path == error.path]:
            self.swap(listed, ())
            _set_aside(error)
        return True

    def _scan(self) -> None:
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
