"""One step of the engine, with ten times the ports or incidents."""

import statistics
import tracemalloc

from tests.benchmarks.speed.measuring import at_most
from tests.benchmarks.speed.steps import Stepping


def _memory(stepping):
    """What a minute's steps allocate and keep."""
    tracemalloc.start()
    stepping.minute()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size


def _compare(what, small, large, sizes):
    minutes = [(small.minute(), large.minute()) for _ in range(3)]
    quick, slow = map(statistics.median, zip(*minutes, strict=True))
    yield at_most(f"Ten times the {what}: time", slow / quick, 12, f"{quick:.2f} s, {slow:.2f} s")
    detail = f"{sizes[0] >> 20} MiB, {sizes[1] >> 20} MiB"
    yield at_most(f"Ten times the {what}: memory", sizes[1] / sizes[0], 11, detail)


def measure(folder):
    small, large = Stepping(60_000), Stepping(600_000)
    sizes = _memory(small), _memory(large)
    yield from _compare("ports", small, large, sizes)

    few, many = small, Stepping(60_000)
    many.minute()
    for each, count in ((few, 500), (many, 5000)):
        each.cluster.break_links(count)
    sizes = _memory(few), _memory(many)
    assert len(many.snapshot.incidents) >= 5000
    yield from _compare("open incidents", few, many, sizes)
