"""Helps background tasks to stop, to run blocking work in threads, and to back off."""

import asyncio
import random
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from fabwatch.util.errors import SourceError

_Result = TypeVar("_Result")
_YIELD_EVERY = 0.005  # Seconds.


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel the tasks, and wait until they and their processes and connections have ended."""
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)


class DaemonThreadExecutor:
    """Runs one call at a time in a daemon thread, since a read of a stuck device may never return.

    asyncio's own pool would join such a thread at exit, and start another on every attempt.
    """

    def __init__(self) -> None:
        self._result: Future[Any] | None = None

    async def call(self, read: Callable[[], _Result]) -> _Result:
        if self._result and not self._result.done():
            raise SourceError("an earlier read is still blocked")
        result: Future[_Result] = Future()
        result.set_running_or_notify_cancel()

        def work() -> None:
            try:
                result.set_result(read())
            except Exception as error:
                result.set_exception(error)

        self._result = result
        threading.Thread(target=work, daemon=True).start()
        return await asyncio.wrap_future(result)


async def in_thread(work: Callable[..., _Result], *arguments: object) -> _Result:
    """Run blocking work in a new thread, since slow queries may fill asyncio's shared pool."""
    return await DaemonThreadExecutor().call(partial(work, *arguments))


async def yielding(items: Iterable[_Result]) -> AsyncIterator[_Result]:
    """Iterate, and let the event loop run now and then. A storm has thousands of everything."""
    due = time.monotonic() + _YIELD_EVERY
    for item in items:
        yield item
        if time.monotonic() >= due:
            await asyncio.sleep(0)
            due = time.monotonic() + _YIELD_EVERY


class Backoff:
    """Delays that double from `first` up to `limit`.

    Each is shortened at random by up to the share `jitter`, so that clients which failed together
    do not all retry together.
    """

    def __init__(self, first: float, limit: float, jitter: float = 0) -> None:
        self._first, self._limit, self._jitter = first, limit, jitter
        self._delay = 0.0

    def next_delay(self) -> float:
        self._delay = min(2 * self._delay or self._first, self._limit)
        return self._delay * random.uniform(1 - self._jitter, 1)

    def reset(self) -> None:
        self._delay = 0.0
