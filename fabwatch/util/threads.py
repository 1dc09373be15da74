"""Runs blocking work off the event loop, in a way that cannot delay the daemon's exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from fabwatch.util.errors import SourceError

_Result = TypeVar("_Result")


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
