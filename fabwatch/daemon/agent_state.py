"""Keeps an agent's positions in its logs, with the lines that it may still have to send."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from fabwatch.model.state_codec import Arrays, StateCodec
from fabwatch.store.folder import sync
from fabwatch.util.tasks import in_thread
from fabwatch.util.units import MINUTE

log = logging.getLogger(__name__)


class StateFile:
    def __init__(self, path: Path, sync_state: Callable[[StateCodec], None]) -> None:
        self._path, self._sync_state = path, sync_state
        self._saved_at = -np.inf
        self._written: dict[str, bytes] = {}
        self._lock = threading.Lock()  # A write goes on after its task is cancelled.
        self.error: str | None = None  # Why the last write failed.

    def load(self) -> None:
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                self._sync_state(StateCodec(dict(stored), loading=True))
        except FileNotFoundError:
            pass
        except Exception as error:  # Whatever the error is, it would stop every start.
            log.error("%s cannot be read (%s): reading logs as at a first start", self._path, error)

    async def save(self, at_once: bool) -> None:
        """Write the state, at once or if it is a minute old. A failure only sets `error`."""
        if not at_once and time.monotonic() - self._saved_at < MINUTE:
            return
        arrays: Arrays = {}
        self._sync_state(StateCodec(arrays, loading=False))
        self._saved_at, content = time.monotonic(), {x: y.tobytes() for x, y in arrays.items()}
        if content == self._written:
            return
        try:
            await in_thread(self._write, arrays)
            self._written, self.error = content, None
        except OSError as error:
            if not self.error:
                log.error("cannot write %s: %s; set state_dir", self._path, error.strerror)
            self._written, self.error = {}, f"cannot write {self._path}: {error.strerror}"
            with suppress(OSError):  # A restart from it would use its lines' numbers again.
                self._path.unlink()

    def _write(self, arrays: Arrays) -> None:
        self._path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        fresh = self._path.with_suffix(".new")
        with self._lock:
            with fresh.open("wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
                file.flush()
                os.fsync(file.fileno())
            fresh.replace(self._path)
        sync(self._path.parent)
