"""`fabwatch run`"""

import asyncio
import logging

from fabwatch.cli.logs import start_logging
from fabwatch.cli.options import ConfigFile, Listen, listen_address

log = logging.getLogger(__name__)


def run(config: ConfigFile = None, listen: Listen = None) -> None:
    """Run the daemon. With no collector configured, it watches what it finds on this host.

    Example: fabwatch run --config /etc/fabwatch/fabwatch.toml
    """
    from fabwatch.collectors.detect import detect
    from fabwatch.config.schema import Config, load_config
    from fabwatch.daemon.app import Daemon
    from fabwatch.daemon.clock import SteadyClock

    def read() -> Config:
        settings = load_config(config)
        address = listen_address(listen, settings.listen)
        collectors, choices = (settings.collector, []) if settings.collector else detect()
        for choice in choices:
            log.info("%s", choice)
        return settings.model_copy(update={"listen": address, "collector": tuple(collectors)})

    async def started(url: str) -> None:
        needs = "Reads and writes need" if daemon.access.guards_reads else "Writes need"
        log.info("Listening on %s", url)
        log.info("%s the token in %s", needs, daemon.access.origin)

    start_logging()
    daemon = Daemon(read(), SteadyClock(), read)
    asyncio.run(daemon.run(started))
