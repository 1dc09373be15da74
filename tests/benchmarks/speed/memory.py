"""The daemon's memory: for each port, and over a month in which ports and jobs come and go."""

import asyncio
import gc
import statistics
from dataclasses import replace

from fabwatch.model.job import Outcome, Schedule
from fabwatch.model.topology import Topology
from fabwatch.util.units import DAY, HOUR
from tests.benchmarks.speed.cluster import INTERVAL, Cluster
from tests.benchmarks.speed.hosted import SetClock, daemon_on
from tests.benchmarks.speed.measuring import Result, fresh, resident
from tests.support.rig import START

_SLOW_INTERVAL = 1800
_FLAT = 1.05


async def _settled(ports, folder):
    cluster, clock = Cluster(ports, START), SetClock(START)
    daemon = daemon_on(cluster, clock, folder)
    sizes = []

    async def watch():
        while True:
            sizes.append(resident() - cluster.own_bytes)
            await asyncio.sleep(0.01)

    watching = asyncio.create_task(watch())
    for _ in range(63):  # Past the second file of history.
        clock.at += INTERVAL
        await daemon.tick()
        assert len(daemon.monitor.snapshot.wiring), "an idle daemon would meet every target"
        await daemon.published.metrics(zipped=True)
    watching.cancel()
    await daemon.monitor.close()
    saved = (folder / "engine.npz").stat().st_size
    return len(cluster.ports), (statistics.median(sizes[len(sizes) // 2 :]), max(sizes)), saved


def _with_a_new_host(cluster, number):
    """One host is replaced by another, of a new name."""
    old, new = cluster.topology.nodes[number % 32].name, f"spare{number}"

    def renamed(port):
        return port._replace(node=new) if port.node == old else port

    nodes = tuple(x._replace(name=new) if x.name == old else x for x in cluster.topology.nodes)
    links = tuple(x._replace(a=renamed(x.a)) for x in cluster.topology.links)
    cluster.ports, cluster.topology = tuple(map(renamed, cluster.ports)), Topology(nodes, links)


def _with_new_jobs(cluster, now):
    running = (job for job in cluster.schedule.jobs if job.end is None)
    ended = [replace(job, end=now, outcome=Outcome.COMPLETED) for job in running]
    hosts, like = [node.name for node in cluster.topology.nodes[:32]], cluster.inputs.jobs[0]
    new = [
        replace(like, name=f"{now:.0f}{first}", nodes=tuple(hosts[first::8]), gpus=32, start=now)
        for first in range(8)
    ]
    cluster.schedule = Schedule((*ended, *new))


async def _month(folder):
    """Eight new jobs an hour, four new hosts a day, and nine links that are always faulty."""
    cluster, clock, days = Cluster(1000, START, _SLOW_INTERVAL), SetClock(START), []
    daemon = daemon_on(cluster, clock, folder, interval=_SLOW_INTERVAL)
    for step in range(1, round(30 * DAY / _SLOW_INTERVAL) + 1):
        elapsed = step * _SLOW_INTERVAL
        clock.at = START + elapsed
        if step == 20:
            cluster.break_links(9)
        if elapsed % (6 * HOUR) == 0:
            _with_a_new_host(cluster, round(elapsed / (6 * HOUR)))
        if elapsed % HOUR == 0:
            _with_new_jobs(cluster, clock.at)
            await daemon.published.metrics(zipped=True)
        await daemon.tick()
        assert len(daemon.monitor.snapshot.wiring)
        if elapsed % DAY == 0:
            gc.collect()
            days.append((resident(), len(daemon.monitor.snapshot.wiring)))
    await daemon.monitor.close()
    return days


def _run(work, *arguments):
    return asyncio.run(work(*arguments))


def measure(folder):
    (few, small, _), (many, large, saved) = (
        fresh(_run, _settled, x, folder / str(x)) for x in (1000, 600_000)
    )
    works = "The daemon's memory for each port, as it works", "The same, at its peak"
    for work, less, more in zip(works, small, large, strict=True):
        each = (more - less) / (many - few) / 1024
        sizes = f"{less / 2**20:.0f} MiB at {few:,} ports, {more / 2**20:,.0f} MiB at {many:,}"
        yield Result(work, f"{each:.1f} KiB ({sizes})", "at most 3", each <= 3)
    yield Result("Its checkpoint, for each port", f"{saved / many / 1024:.1f} KiB")
    days, held = zip(*fresh(_run, _month, folder / "month"), strict=True)
    # The resident size of so small a fabric would hide a table that had doubled.
    work = "The ports that it holds state for on day 30 of a month, beside day 15"
    yield Result(work, f"{held[-1]:,} and {held[14]:,}", "no more", held[-1] <= held[14])
    middle, end = statistics.median(days[10:15]), statistics.median(days[-5:])
    measured = f"{end / middle:.2f} times ({middle / 2**20:.0f} MiB, {end / 2**20:.0f} MiB)"
    work = "Its memory on days 26 to 30 of a month, beside days 11 to 15"
    yield Result(work, measured, f"flat: at most {_FLAT}", end <= _FLAT * middle)
