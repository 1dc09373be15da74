"""The latest snapshot, and what has been rendered from it."""

import asyncio
import json
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Literal, get_args

from aiohttp import web

from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch.util.errors import FabwatchError
from fabwatch.util.units import duration_text
from fabwatch_exporters.metrics.exposition import Exposition, MetricsSettings

# A scrape or a quick answer never waits for a slow one, such as one that reads the disk.
Lane = Literal["metrics", "quick", "slow"]

_MAX_CACHED, _MAX_CACHED_BYTES = 256, 128 << 20
_PIECE = 200
_FIRST_STEP_TIMEOUT = 8.0  # Seconds: less than clients wait.

_dumps = partial(json.dumps, allow_nan=False, separators=(",", ":"))


class Published:
    def __init__(
        self,
        metrics: MetricsSettings,
        rules: Rules,
        snapshot: Snapshot,
        health: Callable[[], DaemonHealth],
    ) -> None:
        self.configure(metrics, rules)
        self.snapshot, self.health = snapshot, health
        self._rendered: dict[Hashable, bytes] = {}
        # Threads share one interpreter, so renders in parallel would only starve the event loop.
        self._turns = {lane: asyncio.Lock() for lane in get_args(Lane)}
        self.ready = self.stalled = False
        self._stepped = asyncio.Event()
        self.updated_at = time.monotonic()

    def configure(self, metrics: MetricsSettings, rules: Rules) -> None:
        self._exposition, self.rules = Exposition(metrics), rules

    def update(self, snapshot: Snapshot) -> None:
        self.snapshot, self._rendered = snapshot, {}
        self.updated_at = time.monotonic()
        self._stepped.set()

    async def _need_a_step(self) -> None:
        """Until the first, the snapshot lacks the stored incidents, and would read as all clear."""
        try:
            async with asyncio.timeout(_FIRST_STEP_TIMEOUT):
                await self._stepped.wait()
        except TimeoutError:
            raise FabwatchError("the daemon has not read any source yet") from None

    def need_a_sweep(self) -> None:
        if self.stalled:
            raise FabwatchError("the daemon fails in every step; its log says why")
        if not self.ready:
            raise FabwatchError("the daemon has not read any source yet")

    def need_a_fresh_sweep(self) -> None:
        """For a verdict, which a daemon that has stopped stepping cannot give."""
        self.need_a_sweep()
        if (age := time.monotonic() - self.updated_at) > stale_after(self.health()):
            raise FabwatchError(f"the daemon's last sweep was {duration_text(age)} ago")

    async def json(
        self, key: Hashable, make: Callable[[Snapshot], object], lane: Lane = "quick"
    ) -> web.Response:
        body = await self.render(key, lambda snapshot, _: _encoded(make(snapshot)).encode(), lane)
        return web.Response(body=body, content_type="application/json")

    async def metrics(self, zipped: bool) -> bytes:
        make = partial(self._exposition.render, zipped=zipped)
        return await self.render(("metrics", zipped), make, "metrics")

    async def render(
        self, key: Hashable, make: Callable[[Snapshot, DaemonHealth], bytes], lane: Lane = "quick"
    ) -> bytes:
        """Once per snapshot and key, off the event loop."""
        if key not in self._rendered:
            await self._need_a_step()
            async with self._turns[lane]:
                cache = self._rendered
                if (body := cache.get(key)) is None:
                    body = await asyncio.to_thread(make, self.snapshot, self.health())
                has_room = sum(map(len, cache.values())) < _MAX_CACHED_BYTES
                if (has_room and len(cache) < _MAX_CACHED) or lane == "metrics":
                    cache[key] = body
                return body
        return self._rendered[key]


def stale_after(health: DaemonHealth) -> float:
    """The age in seconds at which a snapshot no longer tells the present."""
    return 3 * health.interval + 2 * health.step_seconds + 10


def _encoded(answer: object, depth: int = 0) -> str:
    """A long list is written in pieces, since nothing else runs during one call of `dumps`."""
    if depth == 0 and isinstance(answer, dict):
        return "{" + ",".join(f"{_dumps(x)}:{_encoded(y, 1)}" for x, y in answer.items()) + "}"
    if isinstance(answer, list) and len(answer) > _PIECE:
        pieces = (_dumps(answer[x : x + _PIECE])[1:-1] for x in range(0, len(answer), _PIECE))
        return f"[{','.join(pieces)}]"
    return _dumps(answer)
