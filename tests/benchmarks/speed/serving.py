"""The daemon on 600,000 ports with 5,000 incidents, while clients scrape, browse and `ack`."""

import asyncio
import gc
import multiprocessing
import random
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

import aiohttp
import numpy as np

from fabwatch.store import records
from fabwatch.util import heap
from tests.benchmarks.speed.cluster import INTERVAL, Cluster
from tests.benchmarks.speed.hosted import daemon_on
from tests.benchmarks.speed.measuring import Result, at_most, seconds

_SECONDS, _CROWDED_SECONDS, _IDLE_REQUESTS = 60, 20, 15
_HISTORY_WINDOW = 300
_ACK, _LINK = "/api/v1/incidents/{number}/ack", "/api/v1/link?name=%23{number}"
_BROWSED = (
    "/api/v1/incidents?limit=50",
    "/api/v1/incidents",
    "/api/v1/impact",
    "/api/v1/jobs",
    "/api/v1/views/overview",
    "/api/v1/views/map",
    _LINK,
    "/api/v1/check?host=node{number:05}",
)
# Each kind of client: how many, the routes that it takes in turn, and its pause between them.
_CLIENTS = ((4, ("/metrics",), 10), (2, ("/healthz", "/readyz"), 0.5), (14, _BROWSED, 2))
_CROWD = ((180, _BROWSED, 2),)
_TIMED = ((1, (_ACK,), 3), (1, (_LINK,), 1))


class _Clock:
    """It starts 75 s before history is due to be written, so that this happens under load."""

    speed = 1.0

    def __init__(self):
        self._offset = time.time() // _HISTORY_WINDOW * _HISTORY_WINDOW - 75
        self.start = self._offset

    def run(self):
        self._offset -= time.monotonic()

    def now(self):
        return self._offset + time.monotonic()


async def _worst_delay(is_over):
    worst = 0
    while not is_over():
        before = time.monotonic()
        await asyncio.sleep(0.01)
        worst = max(worst, time.monotonic() - before - 0.01)
    return worst


async def _until_idle(daemon):
    """Wait for the end of a step, and of the work that other threads do after it."""
    swept_at, used = daemon.published.swept_at, 1
    while daemon.published.swept_at == swept_at or used > 0.02:
        before = time.process_time()
        await asyncio.sleep(0.3)
        used = time.process_time() - before


async def _watch(daemon, cluster, incidents, url, pipe):
    monitor, published = daemon.monitor, daemon.published
    await _worst_delay(lambda: published.ready)
    cluster.break_links(incidents)
    sweeps = set()

    def is_sent():
        sweeps.add(published.swept_at)
        assert len(sweeps) < 12, "the incidents did not open"
        return (
            len(published.snapshot.incidents) >= incidents
            and not published.health().receivers[0].queued
        )

    storm = await _worst_delay(is_sent)
    await _until_idle(daemon)
    pipe.send((url, daemon.access.token, storm))
    await _worst_delay(pipe.poll)
    before, steps = (monitor.checkpoint.time, monitor.history.bytes_used), {}

    def is_over():
        steps[published.swept_at] = monitor.step_seconds
        return pipe.poll()

    pipe.recv()
    # What is due every few minutes is due once in this minute.
    monitor.checkpoint._written_at = -np.inf
    with (
        patch.object(records, "_REFRESH_INTERVAL", _SECONDS),
        patch.object(heap, "_FULL_EVERY", _SECONDS),
    ):
        worst = await _worst_delay(is_over)
    has_written = monitor.checkpoint.time > before[0] and monitor.history.bytes_used > before[1]
    pipe.send((worst, len(steps) - 1, max(steps.values()), has_written))
    pipe.recv()
    pipe.send((await _worst_delay(pipe.poll), seconds(gc.collect)))


async def _serve(folder, pipe, receiver, ports, incidents):
    clock = _Clock()
    cluster = Cluster(ports, clock.start)
    clock.run()
    notify = [{"type": each, "url": receiver} for each in ("alertmanager", "slack")]
    daemon = daemon_on(
        cluster, clock, folder, rules={"shared": {"links": 10**6, "legs": 10**6}}, notify=notify
    )
    async with asyncio.TaskGroup() as tasks:

        async def started(url):
            tasks.create_task(_watch(daemon, cluster, incidents, url, pipe))

        await daemon.run(started)


def _daemon(*arguments):
    asyncio.run(_serve(*arguments))


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class _Clients:
    """Each method returns the times of the requests, by route."""

    def __init__(self, url, token, incidents):
        self._url, self._incidents = url, incidents
        self._headers = {"Authorization": f"Bearer {token}"}
        self._draw, self.failed = random.Random(0), 0

    async def alone(self):
        times = defaultdict(list)
        async with self._session() as session:
            for route in (_ACK, _LINK) * _IDLE_REQUESTS:
                await asyncio.sleep(0.02)
                times[route].append(await self._time(session, route))
        return times

    async def together(self, kinds, duration):
        times, until = defaultdict(list), time.monotonic() + duration

        async def client(routes, pause):
            async with self._session() as session:
                while time.monotonic() + (wait := self._draw.uniform(0, 2 * pause)) < until:
                    await asyncio.sleep(wait)
                    route = self._draw.choice(routes)
                    times[route].append(await self._time(session, route))

        clients = (client(*how) for count, *how in kinds for _ in range(count))
        await asyncio.gather(asyncio.sleep(duration), *clients)
        return times

    def _session(self):
        return aiohttp.ClientSession(headers=self._headers, auto_decompress=False)

    async def _time(self, session, route):
        url = self._url + route.format(number=self._draw.randint(1, self._incidents))
        began = time.monotonic()
        async with session.post(url, json={}) if route == _ACK else session.get(url) as reply:
            await reply.read()
        self.failed += reply.status != 200
        return time.monotonic() - began


def _ratios(clients, idle, loaded):
    for name, route in (("`ack`", _ACK), ("A link's history", _LINK)):
        alone, median, slowest = np.median(idle[route]), *np.percentile(loaded[route], (50, 99))
        detail = (
            f"{median * 1e3:.1f} ms against {alone * 1e3:.1f} ms;"
            f" 99th percentile {slowest * 1e3:.0f} ms"
        )
        yield at_most(
            f"{name} with {clients} clients, beside an idle daemon", median / alone, 5, detail
        )


def _delay(work, delay):
    return Result(work, f"{delay:.2f} s", "aim: 0.1", delay <= 0.1)


def measure(folder, ports=600_000, incidents=5000):
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    receiver = HTTPServer(("127.0.0.1", 0), _Receiver)
    threading.Thread(target=receiver.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{receiver.server_port}"
    process = context.Process(target=_daemon, args=(folder, theirs, url, ports, incidents))
    process.start()
    theirs.close()
    try:
        url, token, storm = pipe.recv()
        clients = _Clients(url, token, incidents)
        idle = asyncio.run(clients.alone())
        pipe.send("the load begins")
        loaded = asyncio.run(clients.together(_CLIENTS + _TIMED, _SECONDS))
        pipe.send("the crowd joins")
        worst, steps, slowest, has_written = pipe.recv()
        crowded = asyncio.run(clients.together(_CLIENTS + _CROWD + _TIMED, _CROWDED_SECONDS))
        pipe.send("the load ends")
        worst_crowded, collection = pipe.recv()
    finally:
        process.kill()
        process.join()
        receiver.shutdown()
    yield from _ratios(20, idle, loaded)
    yield _delay("The event loop's worst delay with 20 clients", worst)
    yield _delay("The same, as the incidents opened and were sent", storm)
    yield from _ratios(200, idle, crowded)
    yield _delay("The event loop's worst delay with 200 clients", worst_crowded)
    work = "A full garbage collection, which with so many incidents waits until memory grows"
    yield Result(work, f"{collection:.2f} s")
    yield Result("Requests that failed", str(clients.failed), "none", not clients.failed)
    due = _SECONDS // INTERVAL
    work = f"With {ports:,} ports, {incidents:,} incidents and 20 clients: sweeps"
    yield Result(work, f"{steps} of {due} (slowest step {slowest:.1f} s)", "all", steps >= due)
    work = "The checkpoint and history were written meanwhile"
    yield Result(work, "yes" if has_written else "no", "yes", has_written)
    for route, each in sorted(loaded.items()):
        if route not in (_ACK, _LINK):
            measured = f"{np.percentile(each, 99):.2f} s (median {np.median(each):.2f} s)"
            yield Result(f"`{route.partition('=node')[0]}`, 99th percentile", measured)
