"""`fabwatch audit`"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fabwatch.cli.options import PAST_HELP, ConfigFile, Json, past_time
from fabwatch.cli.terminal import print_json, say, warn, working
from fabwatch.offline.verdict import PASS, cannot_show_lines, verdict_text
from fabwatch.report.text import left_out
from fabwatch.util.errors import FabwatchError, InputError
from fabwatch.util.units import list_some, plural

_MAX_SHOWN = 100


def audit(
    path: Annotated[
        Path | None,
        typer.Argument(help="Any file with ports that `inspect` reads. Default: the live fabric."),
    ] = None,
    topology: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The cabling plan to compare with.")
    ] = None,
    routes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Saved forwarding tables to check, as from dump_fts."),
    ] = None,
    nodes: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="Only these nodes, such as 'gpu[01-16],leaf*'."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help=f"When the test began. {PAST_HELP} Outside a trace, the"
            " counters must have been cleared then.",
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 unless every cable passes.")
    ] = False,
    save_topology: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the cabling as a plan, in CSV.")
    ] = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Find and rank the faults that a fabric has now, and judge each cable. It sends no alerts.

    Example: fabwatch audit --nodes 'gpu[01-16]' --since 6h --strict
    """
    from fabwatch.config.schema import load_config
    from fabwatch.formats.tables.small_tables import write_topology
    from fabwatch.offline.audit import report
    from fabwatch.offline.audit.gather import gather

    settings, chosen = load_config(config), report.select_nodes(nodes)
    began = None if since is None else past_time("--since", since, time.time())
    if save_topology and save_topology.exists():
        raise InputError(f"{save_topology} already exists; remove it, or choose another name")
    warnings: list[str] = []
    with working("Reading" if path else "Sweeping the fabric"):
        survey = gather(settings, path, topology, began, warnings.append, routes)
    if not any(chosen.matches(node.name) for node in survey.wiring.nodes):
        raise InputError(
            f"--nodes {nodes} matches no node" if nodes else "there is nothing to audit"
        )
    if routes and not survey.wiring.cables:
        raise InputError("--routes: no cabling is known; add ibnetdiscover's output, or --topology")
    with working("Judging the cables"):
        found = report.audit(settings.rules, survey, chosen, warnings)
    if save_topology:
        if not (cabling := report.cabling(survey)).links:
            raise InputError("--save-topology: no cabling is known; audit ibnetdiscover's output")
        try:
            save_topology.write_text(write_topology(cabling), encoding="utf-8")
        except OSError as error:
            raise FabwatchError(f"cannot write {save_topology}: {error.strerror}") from None
    if as_json:
        print_json(found)
    else:
        _show(found)
    if strict and found["verdict"] != PASS:
        raise typer.Exit(1)


def _show(found: Mapping[str, Any]) -> None:
    from fabwatch.offline.audit.routes import routes_lines

    for warning in found["warnings"]:
        warn(warning)
    findings, (passed, failed, unproven) = found["findings"], found["verdicts"].values()
    say(
        f"{plural(len(findings), 'standing fault')} among {plural(len(found['cables']), 'cable')}",
        "bold",
    )
    if found["caution"]:
        say(found["caution"])
    for place, finding in enumerate(findings[:_MAX_SHOWN], 1):
        say()
        say(f"{place}. {finding['kind']}: {finding['summary']}")
        say(f"   {finding['action']}", "dim")
    say()
    for text in left_out(len(findings), _MAX_SHOWN):
        say(text)
    say(f"Cables: {passed:,} pass, {failed:,} fail, {unproven:,} have too little evidence.")
    if ignored := found["ignored"]:
        say(f"Overrides ignore {plural(len(ignored), 'more cable')}: {list_some(ignored, 3)}.")
    if cable := next((x for x in found["cables"] if x["verdict"] not in ("pass", "fail")), None):
        name = "{node}:{port}".format(**cable["a"])
        say(f"For example, {name}: {'; '.join(cable['reasons'])}.")
    for line in routes_lines(found["routes"]) if found["routes"] else ():
        say(line)
    say(verdict_text(found), "bold")
    for text in cannot_show_lines(found, len(found["cables"])):
        say(text, "dim")
