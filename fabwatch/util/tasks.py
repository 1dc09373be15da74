"""Ends the work that collectors do in the background."""

import asyncio
from typing import Any


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """Return once they have all ended, so that their processes and connections have too."""
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)
