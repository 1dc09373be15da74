"""`fabwatch doctor`"""

import asyncio
from typing import Annotated

import typer

from fabwatch.cli.options import ConfigFile, Json
from fabwatch.cli.terminal import print_json, say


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
    for each in () if as_json else checks:
        style = {"ok": "", "note": "yellow", "failed": "bold red"}[each.status]
        say(f"{each.status.upper():7}{each.name}: {each.detail}", style)
    if any(each.status == "failed" for each in checks):
        raise typer.Exit(1)
