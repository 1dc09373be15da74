"""Cancels background tasks."""

import asyncio
from typing import Any


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel the tasks, and wait until they and their processes and connections have ended."""
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)
