"""The commands that run a config's sources: `fabwatch run`, `agent` and `doctor`."""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

import typer

from fabwatch.cli.options import ConfigFile, Json, Listen, listen_address
from fabwatch.cli.terminal import print_json, say
from fabwatch.util.errors import InputError
from fabwatch.util.units import printable

_STYLES = {"ok": "", "note": "yellow", "failed": "bold red"}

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

    _start_logging()
    daemon = Daemon(read(), SteadyClock(), read, config)
    asyncio.run(daemon.run(started))


def agent(
    config: Annotated[
        Path,
        typer.Option("--config", metavar="FILE", help="A TOML config with an [agent] section."),
    ],
) -> None:
    """Read this host's links and publish them to an MQTT broker, for a daemon to judge.

    Example: fabwatch agent --config /etc/fabwatch/agent.toml
    """
    from fabwatch.config.schema import load_config
    from fabwatch.daemon.agent import Agent, on_this_host

    _start_logging()
    settings = load_config(config)
    if not settings.agent:
        raise InputError(f'{config}: add an [agent] section, with url = "mqtt://BROKER:1883"')
    if any(each.type == "mqtt" for each in settings.collector):
        raise InputError(f"{config}: the mqtt collector belongs in the daemon's config; remove it")
    found = settings.model_copy(update={"collector": settings.collector or tuple(on_this_host())})
    asyncio.run(Agent(found, settings.agent).run())


def doctor(
    config: ConfigFile = None,
    notify: Annotated[
        bool, typer.Option("--notify", help="Send a test alert to every receiver.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check the config, try each source once, and say what fabwatch can and cannot see.

    It exits 1 if something does not work.

    Example: fabwatch doctor --config /etc/fabwatch/fabwatch.toml --notify
    """
    from fabwatch.config.schema import load_config
    from fabwatch.daemon.doctor import examine

    checks = asyncio.run(examine(load_config(config), notify))
    if as_json:
        print_json({"checks": [each._asdict() for each in checks]})
    else:
        for each in checks:
            say(f"{each.status.upper():7}{each.name}: {each.detail}", _STYLES[each.status])
    if any(each.status == "failed" for each in checks):
        raise typer.Exit(1)


def _start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))
