"""Prints the names of the given endpoints. The simulator works only in a process of its own."""

import asyncio
import json
import sys
import time

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.infiniband.collector import InfinibandSettings
from fabwatch.config.fabric import FabricConfig
from fabwatch.engine.engine import Engine
from fabwatch.model.log_line import Endpoint
from fabwatch.model.snapshot import Inputs


async def main(endpoints):
    collector = InfinibandSettings().build("lab", CollectorContext(time.time, 1))
    try:
        batch = await collector.collect()
    finally:
        await collector.close()
    book = Engine(FabricConfig().rules, 1).step(time.time(), [batch], Inputs())[0].addresses
    print(json.dumps([book.named(Endpoint(**each))[:2] for each in endpoints]))


asyncio.run(main(json.loads(sys.argv[1])))
