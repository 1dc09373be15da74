"""`fabwatch agent`"""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from fabwatch.cli.logs import start_logging
from fabwatch.util.errors import InputError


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

    start_logging()
    settings = load_config(config)
    if not settings.agent:
        raise InputError(f'{config}: add an [agent] section, with url = "mqtt://BROKER:1883"')
    if any(each.type == "mqtt" for each in settings.collector):
        raise InputError(f"{config}: the mqtt collector belongs in the daemon's config; remove it")
    found = settings.model_copy(update={"collector": settings.collector or tuple(on_this_host())})
    asyncio.run(Agent(found, settings.agent).run())
