"""The latest snapshot, and what has been rendered from it."""

import asyncio
from collections.abc import Callable, Hashable

from isal import igzip

from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch_exporters.prometheus import Exposition, MetricsSettings

_MOST_CACHED = 64


class Published:
    def __init__(self, metrics: MetricsSettings, snapshot: Snapshot, daemon: DaemonHealth) -> None:
        self._exposition = Exposition(metrics)
        self._latest = snapshot, daemon
        self._rendered: dict[Hashable, bytes] = {}
        # Threads share one interpreter, so renders in parallel would only starve the event loop.
        self._turn = asyncio.Lock()
        self.ready = False

    @property
    def snapshot(self) -> Snapshot:
        return self._latest[0]

    def update(self, snapshot: Snapshot, daemon: DaemonHealth) -> None:
        self._latest, self._rendered = (snapshot, daemon), {}

    async def metrics(self, zipped: bool) -> bytes:
        def render(snapshot: Snapshot, daemon: DaemonHealth) -> bytes:
            text = self._exposition.render(snapshot, daemon)
            return igzip.compress(text, compresslevel=1) if zipped else text

        return await self.render(("metrics", zipped), render)

    async def render(self, key: Hashable, make: Callable[[Snapshot, DaemonHealth], bytes]) -> bytes:
        """Once per snapshot and key, off the event loop."""
        if key not in self._rendered:
            async with self._turn:
                cache = self._rendered
                body = cache.get(key) or await asyncio.to_thread(make, *self._latest)
                if len(cache) < _MOST_CACHED:
                    cache[key] = body
                return body
        return self._rendered[key]
