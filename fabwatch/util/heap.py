"""Tunes malloc and the garbage collector, to limit a large daemon's size and pauses."""

import ctypes
import gc
from pathlib import Path

_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8  # From glibc's malloc.h.
_YOUNG = 2000  # Objects.
_NEVER = 1 << 30
_COLLECT_AT_GROWTH = 1.1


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
    """Runs a full garbage collection only between steps, and only if the process has grown.

    Each one pauses every thread. With thousands of incidents, Python would start one inside every
    step, though reference counting has freed nearly all that died.
    """

    def __init__(self) -> None:
        gc.set_threshold(_YOUNG, 10, _NEVER)
        self._size = _resident_pages()

    def between_steps(self) -> None:
        if _resident_pages() > _COLLECT_AT_GROWTH * self._size:
            gc.collect()
            self._size = _resident_pages()


def _resident_pages() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1])
