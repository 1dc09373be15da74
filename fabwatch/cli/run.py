"""`fabwatch run`"""

import asyncio
import ipaddress
import logging

from fabwatch.cli.options import ConfigFile, Listen, listen_address
from fabwatch.cli.terminal import start_logging

log = logging.getLogger(__name__)


def run(config: ConfigFile = None, listen: Listen = None) -> None:
    """Run the daemon. With no collector configured, it watches what it finds on this host.

    Example: fabwatch run --config /etc/fabwatch/fabwatch.toml
    """
    from fabwatch.collectors.detect import detect
    from fabwatch.config import load_config
    from fabwatch.daemon import Daemon, SteadyClock

    start_logging()
    settings = load_config(config)
    address = listen_address(listen, settings.listen)
    collectors, choices = (settings.collector, []) if settings.collector else detect()
    settings = settings.model_copy(update={"listen": address, "collector": tuple(collectors)})

    async def started(url: str) -> None:
        for choice in choices:
            log.info("%s", choice)
        log.info("Listening on %s", url)
        if not _is_loopback(address.host):
            log.warning("There is no authentication: anyone who can reach it can read everything.")

    asyncio.run(Daemon(settings, SteadyClock()).run(started))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
