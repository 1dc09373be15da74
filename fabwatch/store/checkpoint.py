"""The engine's and the sources' state, as named arrays in one file that is replaced whole."""

import os
import time
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabwatch.model.errors import FabwatchError
from fabwatch.model.keeper import Keeper
from fabwatch.store.folder import newer, set_aside

FORMAT = 1

Arrays = dict[str, NDArray[Any]]

# The rest after a write, in times its length: small fabrics are saved often, and large ones seldom.
_REST, _REST_AFTER_NEWS = 200, 20
_LEAST_REST = 60.0
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, NotImplementedError)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "engine.npz"
        self._written_at, self._took = -np.inf, 0.0
        self._has_news = False
        self.trouble: str | None = None

    def load(self, restore: Callable[[Keeper], None]) -> float | None:
        """Return when it was written. If None, whatever `restore` has done must be thrown away."""
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                if (version := int(stored["format"])) > FORMAT:
                    raise newer(self._path, version, FORMAT)
                arrays = dict(stored)
            restore(Keeper(arrays, loading=True))
            return float(arrays["time"])
        except FileNotFoundError:
            return None
        except PermissionError as error:
            raise FabwatchError(f"{self._path}: {error.strerror}") from None
        except (*_DAMAGE, OSError) as error:
            reason = str(error).partition("\n")[0]
            set_aside(self._path, reason, "baselines and flap history start afresh")
            return None

    def is_due(self, news: bool) -> bool:
        self._has_news |= news
        rest = max(_REST * self._took, _LEAST_REST)
        if self._has_news or self.trouble:
            rest = _REST_AFTER_NEWS * self._took
        return time.monotonic() - self._written_at >= rest

    def write(self, now: float, arrays: Arrays, began: float) -> None:
        """`began` is when the arrays began to be gathered, by the monotonic clock."""
        fresh = self._path.with_suffix(".new")
        try:
            with fresh.open("wb") as file:
                np.savez(file, format=FORMAT, time=now, **arrays)  # type: ignore[arg-type]
                file.flush()
                os.fsync(file.fileno())
            fresh.replace(self._path)
            self.trouble, self._has_news = None, False
        except OSError as error:
            self.trouble = f"cannot write {self._path}: {error.strerror}"
            if fresh.is_file():
                fresh.unlink()
        self._written_at = time.monotonic()
        self._took = self._written_at - began
