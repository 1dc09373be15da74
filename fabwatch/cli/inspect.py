"""`fabwatch inspect`"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fabwatch.cli.analyze import fabric_config
from fabwatch.cli.options import ConfigFile, Json
from fabwatch.cli.terminal import print_json, say, warn
from fabwatch.util.units import plural

_MAX_SHOWN = 12
_OTHER_INPUTS = (
    "logs of the kernel, OpenSM, UFM, switches and Slurm, and a job's output with NCCL's or UCX's",
    "many hosts' output from pdsh, clush or dshbak",
    "a copy of /sys/class/infiniband",
)
_STATE = {"up", "active", "sm_lid", "enabled", "speed_gbps", "lanes"}


def _list_formats(is_asked: bool) -> None:
    if is_asked:
        from fabwatch.offline.inspection.readers import READERS

        say("fabwatch reads these, alone or pasted together, gzipped or in a tar or zip archive:")
        for text in (*(reader.description for reader in READERS), *_OTHER_INPUTS):
            say(f"- {text}")
        raise typer.Exit


def inspect(
    path: Annotated[
        Path,
        typer.Argument(help="A file, an archive, a copy of sysfs, or ibdiagnet2's folder."),
    ],
    topology: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="ibnetdiscover output, to name a log's LIDs and GUIDs."),
    ] = None,
    config: ConfigFile = None,
    as_json: Json = False,
    _formats: Annotated[
        bool,
        typer.Option("--formats", callback=_list_formats, is_eager=True, help="List the formats."),
    ] = False,
) -> None:
    """Recognise a file or a sysfs folder, and show what it holds.

    Example: ibnetdiscover > fabric.txt; fabwatch inspect fabric.txt
    """
    from fabwatch.offline import inspection
    from fabwatch.offline.logs.hosts import name_lines
    from fabwatch.offline.logs.reading import LogReader

    settings = fabric_config(config)
    namer = settings.namer(warn)
    logs = LogReader(settings.log_shape)
    found = inspection.inspect(path, time.time(), namer, logs=logs, cable_list=settings.cable_list)
    name_lines(found, path, settings, topology)
    contents = found.to_json(settings.rules.congestion.wait_tick)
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
    # Where links are listed, so are the states of their ports.
    ports = [
        x
        for x in contents["ports"]
        if not contents["links"] or x["values"].keys() - _STATE or x["values"].get("active") == 0
    ]
    _list("port", ports, _port)
    _list("job", contents["jobs"], _job)
    _list("event", contents["events"], _event)
    if not found.log and not any(contents[key] for key in ("nodes", "links", "ports", "jobs")):
        say("It holds no nodes, ports or running jobs.")


def _list(noun: str, items: Sequence[Any], describe: Callable[[Any], str]) -> None:
    if items:
        say(plural(len(items), noun))
    for item in items[:_MAX_SHOWN]:
        say(f"  {describe(item)}")
    if len(items) > _MAX_SHOWN:
        say(f"  and {len(items) - _MAX_SHOWN:,} more: use --json to see them all")


def _name(port: Mapping[str, Any]) -> str:
    label = f" ({port['label']})" if "label" in port else ""
    return f"{port['node']}:{port['port']}{label}"


def _link(link: Mapping[str, Any]) -> str:
    speed = f"  {link['speed_gbps']:g} Gb/s" if link["speed_gbps"] else ""
    module, installed = link.get("module", {}), link.get("installed")
    facts: tuple[str | None, ...] = (
        *(link.get(name) for name in ("medium", "cable")),
        *(module.get(name) for name in ("vendor", "part", "serial")),
        f"{module['length_m']:g} m" if "length_m" in module else None,
        installed and f"installed {installed[:10]}",
    )
    return "  ".join([f"{_name(link['a'])} ↔ {_name(link['b'])}{speed}", *filter(None, facts)])


def _port(port: Mapping[str, Any]) -> str:
    values = (
        f"{name}={value}" + (" (saturated)" if name in port["saturated"] else "")
        for name, value in port["values"].items()
    )
    return f"{_name(port)}  {' '.join(values)}"


def _event(event: Mapping[str, Any]) -> str:
    uptime = f"[{event['uptime']:.3f}]" if "uptime" in event else None
    place = ":".join(filter(None, (event["node"], event["port"])))
    peer = event["peer"] and f"peer {event['peer']}"
    count = f"{event['count']:,} times" if event.get("count", 1) > 1 else None
    parts = event["time"] or uptime, event["type"], place, peer, event.get("reason"), count
    return "  ".join(filter(None, parts))


def _job(job: Mapping[str, Any]) -> str:
    gpus = "an unknown number of GPUs" if job["gpus"] is None else plural(job["gpus"], "GPU")
    size = f"{gpus} on {plural(len(job['nodes']), 'host')}"
    return "  ".join(filter(None, (job["job"], job.get("title"), size, job.get("profile"))))
