"""The latest snapshot, and what has been rendered from it."""

import asyncio
import json
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, NamedTuple, TypeVar, get_args

from fabwatch.analytics.worker import Worker
from fabwatch.model.incident import Incident
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch.util.errors import FabwatchError
from fabwatch.util.units import duration_text
from fabwatch_exporters.metrics.exposition import Exposition, MetricsSettings

# Each lane has one thread of its own, so a scrape, a check or a write never waits for a slow query.
# More threads would only compete with the event loop and the step for the interpreter.
Lane = Literal[
    "metrics", "check", "write", "status", "incident", "link", "search", "quick", "slow", "worker"
]
_Result = TypeVar("_Result")
_Render = Callable[[Snapshot, DaemonHealth], bytes]

_MAX_CACHED, _MAX_CACHED_BYTES = 256, 128 << 20
_CHUNK_ITEMS = 10  # So many incidents take about as long as a thread's turn at the interpreter.
_FIRST_STEP_TIMEOUT = 8.0  # Seconds. It is shorter than clients' timeouts.
_STALLED = "the daemon fails in every step; its log says why"
_UNREAD = "the daemon has not read any source yet"

_dumps = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":")).encode


class _Encoded(NamedTuple):
    incident: Incident
    text: str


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
        self._waiting: dict[Hashable, asyncio.Task[bytes]] = {}  # For their lane.
        self._incidents: dict[int, _Encoded] = {}  # By id.
        self._locks = {lane: asyncio.Lock() for lane in get_args(Lane)}
        self._threads = {lane: ThreadPoolExecutor(1, f"web-{lane}") for lane in get_args(Lane)}
        self.worker = Worker()  # For the lane of that name.
        self.ready = self.stalled = False
        self._stepped = asyncio.Event()
        self.swept_at: float | None = None  # By the monotonic clock, once a source has been read.
        self.revision = 0  # Counts the snapshots, since several can have the same time.

    def configure(self, metrics: MetricsSettings, rules: Rules) -> None:
        self._exposition, self.rules = Exposition(metrics), rules

    def update(self, snapshot: Snapshot) -> None:
        if snapshot.time != self.snapshot.time:  # A step replaces every incident.
            self._incidents = {}
        self.snapshot, self._rendered = snapshot, {}
        self.revision += 1
        self._stepped.set()

    def encoded(self, incident: Incident) -> object:
        """Return an incident's JSON, for a list that `encode_json` will be given.

        It is kept, since an acknowledgement replaces the snapshot but only one of its incidents.
        """
        known = self._incidents.get(incident.id)
        if not known or known.incident is not incident:
            known = self._incidents[incident.id] = _Encoded(incident, _dumps(incident.to_json()))
        return known

    async def wait_for_first_step(self) -> None:
        """Wait for the first step. Before it, the snapshot lacks the stored incidents."""
        try:
            async with asyncio.timeout(_FIRST_STEP_TIMEOUT):
                await self._stepped.wait()
        except TimeoutError:
            raise FabwatchError(_UNREAD) from None

    def require_ready(self) -> None:
        if self.stalled or not self.ready:
            raise FabwatchError(_STALLED if self.stalled else _UNREAD)

    def require_fresh(self) -> None:
        self.require_ready()
        if reason := self.why_stale():
            raise FabwatchError(reason)

    def why_stale(self) -> str | None:
        """Give a reason if the snapshot is too old to base a verdict or an action on."""
        if self.stalled or self.swept_at is None:
            return _STALLED if self.stalled else _UNREAD
        if (age := time.monotonic() - self.swept_at) > stale_after(self.health()):
            return f"the daemon's last sweep was {duration_text(age)} ago"
        return None

    async def run(self, lane: Lane, work: Callable[[], _Result]) -> _Result:
        """Run `work` in the lane's thread, after the work that is already queued there."""
        return await asyncio.get_running_loop().run_in_executor(self._threads[lane], work)

    async def metrics(self, zipped: bool) -> bytes:
        make = partial(self._exposition.render, zipped=zipped)
        return await self.render(("metrics", zipped), make, "metrics")

    async def render(self, key: Hashable, make: _Render, lane: Lane = "quick") -> bytes:
        """Call `make` in a thread, and cache its result until the next snapshot."""
        if key in self._rendered:
            return self._rendered[key]
        await self.wait_for_first_step()
        # Those who wait share one answer. Or each might find a new snapshot, and start afresh.
        if key not in self._waiting or self._waiting[key].cancelled():
            self._waiting[key] = asyncio.create_task(self._render(key, make, lane))
        return await self._waiting[key]

    async def _render(self, key: Hashable, make: _Render, lane: Lane) -> bytes:
        async with self._locks[lane]:
            del self._waiting[key]
            cache = self._rendered
            if (body := cache.get(key)) is None:
                body = await self.run(lane, partial(make, self.snapshot, self.health()))
            has_room = sum(map(len, cache.values())) < _MAX_CACHED_BYTES
            if (has_room and len(cache) < _MAX_CACHED) or lane == "metrics":
                cache[key] = body
            return body


def stale_after(health: DaemonHealth) -> float:
    """Return the age, in seconds, at which a snapshot is out of date."""
    return 3 * health.interval + 2 * health.step_seconds + 10


def encode_json(answer: object) -> bytes:
    return b"".join(map(str.encode, _pieces(answer)))


def _pieces(answer: object, depth: int = 0) -> Iterator[str]:
    """Encode long lists in chunks, since no other thread runs during one call of `dumps`."""
    if depth == 0 and isinstance(answer, dict) and answer:
        for place, (name, value) in enumerate(answer.items()):
            yield f"{',' if place else '{'}{_dumps(name)}:"
            yield from _pieces(value, 1)
        yield "}"
    elif isinstance(answer, list) and any(isinstance(each, _Encoded) for each in answer):
        for place, each in enumerate(answer):
            yield "," if place else "["
            yield each.text if isinstance(each, _Encoded) else _dumps(each)
        yield "]"
    elif isinstance(answer, list) and len(answer) > _CHUNK_ITEMS:
        for first in range(0, len(answer), _CHUNK_ITEMS):
            yield ("," if first else "[") + _dumps(answer[first : first + _CHUNK_ITEMS])[1:-1]
        yield "]"
    else:
        yield _dumps(answer)
