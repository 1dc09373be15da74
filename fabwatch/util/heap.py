"""Tunes malloc and the garbage collector, to limit a large daemon's size and pauses."""

import ctypes
import gc
import time
from collections.abc import Callable
from pathlib import Path

_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8  # From glibc's malloc.h.
_YOUNG = 2000  # Objects.
_NEVER = 1 << 30
_FULL_EVERY = 240.0  # Seconds.
_FULL_AT_GROWTH = 1.25


def tune() -> None:
    """Set the allocator's and the collector's limits. Call this before any thread starts."""
    # glibc gives each thread an arena, and each keeps the largest step that it ever held: 1.5 KiB
    # a port in all. Threads take turns at the interpreter anyway, so one arena does not slow them.
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
    gc.set_threshold(_YOUNG, 10, 30)  # Spares a command the full collections during its imports.


def settle() -> None:
    """Exclude every live object from later collections. Reference counting still frees them."""
    gc.collect(1)
    gc.freeze()


def release_memory() -> None:
    """Return freed memory to the system. glibc would keep up to a quarter of the heap."""
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)


class FullCollections:
    """Runs a full garbage collection only between steps, because each one pauses every thread.

    With thousands of incidents, the pause is long and finds almost nothing that reference counting
    has not freed. So while `is_crowded`, one runs only if the process has grown.
    """

    def __init__(self, is_crowded: Callable[[], bool]) -> None:
        gc.set_threshold(_YOUNG, 10, _NEVER)
        self._is_crowded, self._last = is_crowded, time.monotonic()
        self._size: int | None = None  # When the first collection was put off.

    def between_steps(self) -> None:
        if time.monotonic() - self._last < _FULL_EVERY:
            return
        if self._is_crowded():
            self._size = self._size or _resident_pages()
            if _resident_pages() < _FULL_AT_GROWTH * self._size:
                return
        gc.collect()
        self._last, self._size = time.monotonic(), None


def _resident_pages() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1])
