"""`fabwatch what-if`"""

import time
from pathlib import Path
from typing import Annotated

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import (
    ConfigFile,
    JobsFile,
    Json,
    TokenFile,
    Url,
)
from fabwatch.cli.terminal import (
    print_json,
    say,
    warn,
)
from fabwatch.model.api import WhatIfJson
from fabwatch.model.wording import job_text, range_text
from fabwatch.util.errors import InputError
from fabwatch.util.units import list_some, plural

_MAX_JOBS = 20
_VERDICTS = {
    "safe": ("SAFE", "bold green"),
    "probably": ("PROBABLY safe", "bold yellow"),
    "unknown": ("CANNOT TELL if it is safe", "bold yellow"),
    "unsafe": ("NOT SAFE", "bold red"),
}


def what_if(
    targets: Annotated[
        list[str], typer.Argument(help="Switches, hosts, racks, NODE:PORT, or cables' labels.")
    ],
    url: Url = None,
    token_file: TokenFile = None,
    topology: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this cabling table, not a daemon.")
    ] = None,
    jobs: JobsFile = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Is it safe to take these links or switches down now, all together?

    Example: fabwatch what-if spine03 leaf07:40
    """
    if topology and url:
        raise InputError("give --url or --topology, not both")
    if topology:
        answer = _what_if_from_files(targets, topology, jobs, config)
    elif jobs or config:
        raise InputError("--jobs and --config go with --topology; a daemon has its own")
    else:
        client = Client(url, token_file=token_file)
        answer = client.get("what-if", "safe", [("target", each) for each in targets])
    if as_json:
        print_json(answer)
    else:
        _show_what_if(answer)


def _what_if_from_files(
    targets: list[str], topology: Path, jobs: Path | None, config: Path | None
) -> WhatIfJson:
    from fabwatch.config.schema import load_config
    from fabwatch.engine.engine import Engine
    from fabwatch.engine.impact import what_if as analysis
    from fabwatch.formats.hostlist import expand_bracketed
    from fabwatch.model.names import find
    from fabwatch.model.snapshot import Inputs
    from fabwatch.runtime import files

    settings = load_config(config)
    plan = settings.load_plan(topology, warn)
    inputs = Inputs(plan, files.load_jobs(jobs, warn) if jobs else None)
    snapshot, _ = Engine(settings.rules, settings.interval).step(time.time(), (), inputs)
    names = expand_bracketed(targets, lambda x: find(snapshot, x))
    return analysis.what_if(settings.rules, snapshot, names, is_plan=True)


def _show_what_if(answer: WhatIfJson) -> None:
    what = f"{list_some(answer['targets'])} ({plural(answer['links'], 'link')})"
    words, style = _VERDICTS[answer["verdict"]]
    why = f": {'; '.join(answer['reasons'])}" if answer["reasons"] else ""
    say(f"{words} to take down {what}{why}.", style)
    jobs = answer["jobs"]
    money = answer["money"]
    price = f", {range_text(money['per_hour'])} {money['currency']} an hour" if money else ""
    lost = f", losing the work of {range_text(answer['gpus_lost'])} GPUs{price}" if jobs else ""
    say(f"  Jobs touched:      {len(jobs):,}{lost}")
    for each in jobs[:_MAX_JOBS]:
        loss = range_text(each["utilization_loss"], 100, "%")
        fate = "aborted" if each["aborted"] else f"loses {loss}"
        say(f"    {job_text(each['job'], each['title'])}, {plural(each['gpus'], 'GPU')}: {fate}")
    if len(jobs) > _MAX_JOBS:
        say(f"    and {len(jobs) - _MAX_JOBS:,} more: use --json to see them all")
    say(f"  Hosts cut off:     {list_some(answer['hosts_cut_off']) or 'none'}")
    if adapters := [f"{port['node']}:{port['port']}" for port in answer["adapters_cut_off"]]:
        say(f"  Adapters cut off:  {list_some(adapters, 3)}")
    if ratio := answer["oversubscription"]:
        before, after = (_ratio(ratio[when]) for when in ("before", "after"))
        say(f"  Oversubscription:  {before} -> {after}, at {ratio['switch']}")
    gbps = answer["bisection_gbps"]
    if gbps["before"]:  # It is zero if no cabling is known.
        say(f"  Bisection:         {gbps['before']:,.0f} -> {gbps['after']:,.0f} Gb/s")
    for note in answer["notes"]:
        say(f"  {note}")


def _ratio(value: float | None) -> str:
    return "no uplink" if value is None else f"{value:g}:1"
