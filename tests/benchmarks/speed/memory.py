"""The daemon's memory for each port."""

import asyncio
import statistics

from tests.benchmarks.speed.cluster import INTERVAL, Cluster
from tests.benchmarks.speed.hosted import SetClock, daemon_on
from tests.benchmarks.speed.measuring import Result, fresh, resident
from tests.support.rig import START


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


def measure(folder):
    (few, small, _), (many, large, saved) = (
        fresh(_settled, x, folder / str(x)) for x in (1000, 600_000)
    )
    works = "The daemon's memory for each port, as it works", "The same, at its peak"
    for work, less, more in zip(works, small, large, strict=True):
        each = (more - less) / (many - few) / 1024
        sizes = f"{less / 2**20:.0f} MiB at {few:,} ports, {more / 2**20:,.0f} MiB at {many:,}"
        yield Result(work, f"{each:.1f} KiB ({sizes})", "at most 3", each <= 3)
    yield Result("Its checkpoint, for each port", f"{saved / many / 1024:.1f} KiB")
