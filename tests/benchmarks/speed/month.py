"""The daemon's memory over a month in which ports and jobs come and go."""

import gc
import sys
from dataclasses import replace

import numpy as np

from fabwatch.model.job import Outcome, Schedule
from fabwatch.model.topology import Topology
from fabwatch.util.units import DAY, HOUR
from tests.benchmarks.speed.cluster import Cluster
from tests.benchmarks.speed.hosted import SetClock, daemon_on
from tests.benchmarks.speed.measuring import Result, at_most, fresh, resident
from tests.support.rig import START

_SLOW_INTERVAL = 1800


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
    cluster, clock, steps = Cluster(1000, START, _SLOW_INTERVAL), SetClock(START), []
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
        steps.append((resident(), len(daemon.monitor.snapshot.wiring), sys.getallocatedblocks()))
        if elapsed % DAY == 0:
            gc.collect()
    await daemon.monitor.close()
    return steps


def measure(folder):
    # Writing history moves the size by a tenth, so it is read after every step.
    days = np.reshape(fresh(_month, folder), (30, -1, 3))
    middle, end = (np.median(each, axis=(0, 1)) for each in (days[10:15], days[-5:]))
    work = "Memory on days 26 to 30 of a month, beside days 11 to 15"
    sizes = f"{middle[0] / 2**20:.0f} MiB, {end[0] / 2**20:.0f} MiB"
    yield at_most(work, end[0] / middle[0], 1.02, sizes, digits=3)
    # The resident size of so small a fabric would hide a table that had doubled.
    yield Result("Its Python objects on those days", f"{middle[2]:,.0f} and {end[2]:,.0f}")
    held = f"{middle[1]:,.0f} and {end[1]:,.0f}"
    yield Result("The ports that it holds state for", held, "no more", end[1] <= middle[1])
