"""The daemon on 600,000 ports with 5,000 incidents, while 20 clients scrape and browse."""

import asyncio
import multiprocessing
import os
import random
import signal
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer

import aiohttp
import numpy as np

from fabwatch.daemon.clock import SteadyClock
from tests.benchmarks.speed.cluster import INTERVAL, Cluster
from tests.benchmarks.speed.hosted import daemon_on
from tests.benchmarks.speed.measuring import Result

_SECONDS = 300  # It takes in every periodic write, and a full garbage collection.
_BROWSED = (
    "/api/v1/incidents?limit=50",
    "/api/v1/incidents",
    "/api/v1/impact",
    "/api/v1/jobs",
    "/api/v1/views/overview",
    "/api/v1/views/map",
    "/api/v1/link?name=%23{number}",
    "/api/v1/check?host=node{number:05}",
)
# Each kind of client: how many, the routes that it takes in turn, and its pause between them.
_CLIENTS = ((4, ("/metrics",), 10), (2, ("/healthz", "/readyz"), 0.5), (14, _BROWSED, 2))


async def _worst_delay(is_over):
    worst = 0
    while not is_over():
        before = time.monotonic()
        await asyncio.sleep(0.01)
        worst = max(worst, time.monotonic() - before - 0.01)
    return worst


async def _serve(folder, pipe, receiver):
    clock = SteadyClock()
    cluster = Cluster(600_000, clock.now())
    notify = [{"type": each, "url": receiver} for each in ("alertmanager", "slack")]
    daemon = daemon_on(
        cluster, clock, folder, rules={"shared": {"links": 10**6, "legs": 10**6}}, notify=notify
    )

    async def watch(url):
        await _worst_delay(lambda: daemon.published.ready)
        cluster.break_links(5000)
        until = time.monotonic() + 6 * INTERVAL
        storm = await _worst_delay(lambda: time.monotonic() > until)
        assert len(daemon.published.snapshot.incidents) >= 5000
        pipe.send(url)
        until, steps = time.monotonic() + _SECONDS, {}

        def is_over():
            steps[daemon.published.snapshot.time] = daemon.monitor.step_seconds
            return time.monotonic() > until

        pipe.send((storm, await _worst_delay(is_over), len(steps) - 1, max(steps.values())))

    tasks = []

    async def started(url):
        tasks.append(asyncio.create_task(watch(url)))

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


async def _browse(url):
    times, until = defaultdict(list), time.monotonic() + _SECONDS

    async def client(draw, routes, pause):
        async with aiohttp.ClientSession(auto_decompress=False) as session:
            while time.monotonic() < until:
                await asyncio.sleep(draw.uniform(0, 2 * pause))
                route, began = draw.choice(routes), time.monotonic()
                async with session.get(url + route.format(number=draw.randint(1, 5000))) as reply:
                    await reply.read()
                    assert reply.status == 200, (route, reply.status)
                times[route].append(time.monotonic() - began)

    kinds = [(routes, pause) for count, routes, pause in _CLIENTS for _ in range(count)]
    await asyncio.gather(*(client(random.Random(seed), *x) for seed, x in enumerate(kinds)))
    return times


def measure(folder):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    receiver = HTTPServer(("127.0.0.1", 0), _Receiver)
    threading.Thread(target=receiver.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{receiver.server_port}"
    process = context.Process(target=_daemon, args=(folder, theirs, url))
    process.start()
    theirs.close()
    try:
        times = asyncio.run(_browse(ours.recv()))
        storm, worst, steps, slowest = ours.recv()
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        receiver.shutdown()
    due = _SECONDS // INTERVAL
    work = "With 600,000 ports, 5,000 incidents and 20 clients: sweeps"
    yield Result(work, f"{steps} of {due} (slowest step {slowest:.1f} s)", "all", steps >= due)
    yield Result("The event loop's worst delay", f"{worst:.2f} s", "aim: 0.25", worst <= 0.25)
    work = "The same, in the minute before, as the incidents opened and were sent"
    yield Result(work, f"{storm:.2f} s", "aim: 0.25", storm <= 0.25)
    for route, each in sorted(times.items()):
        name = route.partition("=%")[0].partition("=node")[0]
        measured = f"{np.percentile(each, 99):.2f} s (median {np.median(each):.2f} s)"
        yield Result(f"`{name}`, 99th percentile", measured)
