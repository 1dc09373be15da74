"""Prints one sweep's raw counters as JSON. The simulator works only in a process started for it."""

import asyncio
import json
import sys
import time

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.infiniband.collector import InfinibandSettings
from fabwatch.model.batch import MISSING


async def main(method):
    settings = InfinibandSettings(method=method, forwarding_tables=False)
    collector = settings.build("lab", CollectorContext(time.time, 1))
    try:
        while await asyncio.to_thread(sys.stdin.readline):
            batch = await collector.collect()
            ports = {f"{port.guid}:{port.number}": {} for port in batch.ports}
            for name, counter in batch.counters.items():
                for values, raw in zip(ports.values(), counter.raw.tolist(), strict=True):
                    values[name] = None if raw == MISSING else raw * counter.scale
            ports["managers"] = {each.lid: each.state for each in batch.managers or ()}
            print(json.dumps(ports), flush=True)
    finally:
        await collector.close()


asyncio.run(main(sys.argv[1]))
