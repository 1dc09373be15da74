"""Sweeps the lab, and prints the forwarding tables as JSON each time that a line comes in."""

import asyncio
import json
import sys
import time

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.infiniband.collector import InfinibandSettings


async def main():
    settings = InfinibandSettings(forwarding_tables=True, discover_at_most_every=0.05)
    collector, last, versions = settings.build("lab", CollectorContext(time.time, 1)), None, 0
    try:
        while await asyncio.to_thread(sys.stdin.readline):
            routes = (await collector.collect()).routes
            last, versions = routes, versions + (routes is not last)
            tables = {x.switch: x.out_port.tolist() for x in routes.tables} if routes else None
            reading = {"tables": tables, "versions": versions, "note": collector.note}
            print(json.dumps(reading), flush=True)
    finally:
        await collector.close()


asyncio.run(main())
