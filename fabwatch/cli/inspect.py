"""`fabwatch inspect`"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fabwatch.cli.options import Json
from fabwatch.cli.terminal import print_json, say, warn
from fabwatch.model.units import plural

_MOST_SHOWN = 12


def inspect(
    path: Annotated[Path, typer.Argument(help="A file, or a copy of /sys/class/infiniband.")],
    as_json: Json = False,
) -> None:
    """Recognise a file or a sysfs folder, and show what it holds.

    Example: ibnetdiscover > fabric.txt; fabwatch inspect fabric.txt
    """
    from fabwatch.config import load_config
    from fabwatch.offline import inspection

    wait_tick = load_config(None).rules.congestion.wait_tick
    contents = inspection.inspect(path, time.time()).to_json(wait_tick)
    if as_json:
        print_json(contents)
        return
    for warning in contents["warnings"]:
        warn(f"{path}: {warning}")
    say(f"{path}: {contents['format']}", "bold")
    if nodes := contents["nodes"]:
        roles = Counter(node["role"] for node in nodes if node["role"])
        kinds = ", ".join(f"{count:,} {role}" for role, count in roles.items())
        say(plural(len(nodes), "node") + (f" ({kinds})" if kinds else ""))
    _list("link", contents["links"], _link)
    if not contents["links"]:
        _list("port", contents["ports"], _port)
    _list("job", contents["jobs"], _job)


def _list(noun: str, items: Sequence[Any], describe: Callable[[Any], str]) -> None:
    if items:
        say(plural(len(items), noun))
    for item in items[:_MOST_SHOWN]:
        say(f"  {describe(item)}")
    if len(items) > _MOST_SHOWN:
        say(f"  and {len(items) - _MOST_SHOWN:,} more: use --json to see them all")


def _name(port: Mapping[str, Any]) -> str:
    return f"{port['node']}:{port['port']}"


def _link(link: Mapping[str, Any]) -> str:
    speed = f"  {link['speed_gbps']:g} Gb/s" if link["speed_gbps"] else ""
    return f"{_name(link['a'])} ↔ {_name(link['b'])}{speed}"


def _port(port: Mapping[str, Any]) -> str:
    values = (
        f"{name}={value}" + (" (saturated)" if name in port["saturated"] else "")
        for name, value in port["values"].items()
    )
    return f"{_name(port)}  {' '.join(values)}"


def _job(job: Mapping[str, Any]) -> str:
    return f"{job['job']}  {plural(job['gpus'], 'GPU')} on {plural(len(job['nodes']), 'host')}"
