"""The questions about the past, asked of a daemon with 13 months of events from 60,000 ports."""

import asyncio
import os
import signal
import sqlite3
import statistics
import time
from contextlib import closing

import aiohttp

from fabwatch.daemon.clock import SteadyClock
from fabwatch.emulator.modules import module_details
from fabwatch.emulator.past import EmulatedPast
from fabwatch.emulator.past_measures import PastMeasures
from fabwatch.emulator.shapes import build_fabric
from fabwatch.store.emulated import write_past
from fabwatch.store.records import KEPT_FOR
from tests.benchmarks.speed.cluster import FABRICS, Cluster
from tests.benchmarks.speed.hosted import daemon_on
from tests.benchmarks.speed.measuring import Result, at_most, fresh

_RATE = 0.2  # Failures per link-year.
_INTERVAL = 1  # Short, so that many steps fall within the questions.
_ROUNDS = 3
_QUESTIONS = {
    "changes": "changes?since=397d&limit=50",
    "fleet": "fleet?since=397d&by=switch&limit=50",
    "risk": "risk?limit=50",
    "export": "export/events.parquet?since=397d",
}


def _write(folder, rate):
    fabric, now = build_fabric(FABRICS[60_000]), time.time()
    details = module_details(fabric)
    bad = {(details[0].module.part, details[0].module.made): 3}
    folder.mkdir()
    past = EmulatedPast(fabric.wiring, details, now - KEPT_FOR, now, 0, rate, bad)
    write_past(folder, past, "default", PastMeasures(past))
    with closing(sqlite3.connect(folder / "fabwatch.db")) as database:
        return database.execute("SELECT count(*) FROM events").fetchone()[0]


async def _ask(daemon, url):
    """Return each question's times, and the steps' times without and with questions."""
    steps, times = {}, {name: [] for name in _QUESTIONS}

    async def take_steps(count):
        wanted = len(steps) + count
        while len(steps) < wanted:
            steps[daemon.published.snapshot.time] = daemon.monitor.step_seconds
            await asyncio.sleep(0.05)

    await take_steps(40)  # The inventory is compared with the fabric in the first of them.
    idle, watching = [*steps.values()][-20:], asyncio.create_task(take_steps(10**6))
    async with aiohttp.ClientSession() as session:
        for turn in range(_ROUNDS + 1):
            for name, route in _QUESTIONS.items():
                began = time.monotonic()
                async with session.get(f"{url}/api/v1/{route}&offset={turn}") as reply:
                    assert reply.status == 200, await reply.text()
                    await reply.read()
                times[name].append(time.monotonic() - began)
    watching.cancel()
    gaps = [b - a for a, b in zip([*steps][39:], [*steps][40:], strict=False)]
    return times, idle, [*steps.values()][40:], max(gaps)


def _serve(folder):
    clock, tasks = SteadyClock(), []
    daemon = daemon_on(Cluster(60_000, clock.now(), _INTERVAL), clock, folder, interval=_INTERVAL)

    async def started(url):
        tasks.append(asyncio.create_task(_ask(daemon, url)))
        tasks[0].add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGTERM))

    asyncio.run(daemon.run(started))
    return tasks[0].result()


def measure(folder):
    few, many = (fresh(_write, folder / str(x), x * _RATE) for x in (1, 11))
    (small, *_), (large, idle, busy, gap) = (fresh(_serve, folder / str(x)) for x in (1, 11))
    for name in _QUESTIONS:
        first, once, longer = (
            small[name][0],
            *(statistics.median(x[name][1:]) for x in (small, large)),
        )
        work = f"`{name}` of {few:,} events from 60,000 ports"
        yield Result(work, f"{once:.2f} s ({first:.2f} s the first time)", "aim: 2 s", once <= 2)
        yield at_most(f"The same of {many:,} events", longer / once, 12, f"{longer:.2f} s")
    usual, beside = statistics.median(idle), statistics.median(busy)
    yield Result("A step beside those questions", f"{beside:.3f} s ({usual:.3f} s without)")
    measured = f"{gap:.2f} s, over {len(busy)} steps"
    yield Result("The longest time between steps of 1 s", measured, "at most 1.25", gap <= 1.25)
