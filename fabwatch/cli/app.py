"""The list of commands."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer

from fabwatch.cli import check
from fabwatch.cli.actions import actions, drain, isolate, restore, undrain
from fabwatch.cli.analyze import analyze
from fabwatch.cli.audit import audit
from fabwatch.cli.changes import changes
from fabwatch.cli.controls import ack, repaired, silence
from fabwatch.cli.daemon import agent, doctor, run
from fabwatch.cli.emulation import demo, emulate
from fabwatch.cli.export import export
from fabwatch.cli.fleet import fleet
from fabwatch.cli.incidents import incidents
from fabwatch.cli.inspect import inspect
from fabwatch.cli.job import job
from fabwatch.cli.reports import link, report
from fabwatch.cli.risk import risk
from fabwatch.cli.status import status
from fabwatch.cli.what_if import what_if
from fabwatch.util.errors import InputError

_UsageError: Any = typer.BadParameter.__base__  # Not every typer has it under one name.

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# Each command has a summary that is short enough for the list in `--help`.
_COMMANDS: dict[Callable[..., None], str] = {
    demo: "Run the daemon on an emulated cluster.",
    run: "Run the daemon.",
    agent: "Publish this host's links to an MQTT broker.",
    doctor: "Check the config, and try each source and receiver.",
    status: "Show unresolved incidents, costliest first.",
    incidents: "List past and present incidents, with filters.",
    link: "Show one link, or write its evidence for a warranty claim.",
    job: "Say whether the network killed or slowed a job.",
    report: "Show what a period cost, and a technician's work list.",
    changes: "Show what changed in the fabric, and who did it.",
    fleet: "Show what fails most, and how many spares to keep.",
    risk: "List the links that are likely to fail next.",
    export: "Write incidents, events, links and jobs as Parquet.",
    what_if: "Say whether links or switches can go down safely now.",
    ack: "Acknowledge an incident.",
    silence: "Mute alerts, or open a maintenance window.",
    repaired: "Record a repair, and test whether it holds.",
    isolate: "Take a link out of service, if the guards allow it.",
    restore: "Bring an isolated link back.",
    drain: "Keep new jobs off a host.",
    undrain: "Let jobs back on a drained host.",
    actions: "List what was isolated or drained, and what is proposed.",
    audit: "Find and rank the faults that a fabric has now.",
    inspect: "Recognise a file, and show what it holds.",
    analyze: "Find incidents in traces, saved output or Prometheus.",
    emulate: "Write an emulated trace, with its cabling and jobs.",
}
for command, line in _COMMANDS.items():
    app.command(short_help=line)(command)


@app.command(
    "check",
    help=check.SUMMARY,
    short_help="Say whether hosts' links are fit for a job.",
    context_settings={"allow_extra_args": True},
)
def _check(context: typer.Context) -> None:
    raise typer.Exit(check.check(context.args))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fabwatch {version('fabwatch')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Link health for GPU cluster fabrics: which cable, what it costs, and what to do.

    Example: fabwatch demo
    """


def dispatch() -> int:
    """Run the command that was asked for. A usage error becomes a one-line InputError."""
    try:
        return int(app(prog_name="fabwatch", standalone_mode=False) or 0)
    except _UsageError as error:
        if not sys.argv[1:]:
            error.show()
            return InputError.exit_code
        command = error.ctx.command_path if error.ctx else "fabwatch"
        raise InputError(f"{error.format_message().rstrip('.')}; see `{command} --help`") from None
