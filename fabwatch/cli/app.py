"""The list of commands."""

import sys
from importlib import import_module
from typing import Annotated, Any

import typer

from fabwatch.util.errors import InputError

_UsageError: Any = typer.BadParameter.__base__  # Not every typer has it under one name.

# Each command's module, and a summary that is short enough for the list in `--help`.
_COMMANDS = {
    "demo": ("emulation", "Run the daemon on an emulated cluster."),
    "run": ("daemon", "Run the daemon."),
    "agent": ("daemon", "Publish this host's links to an MQTT broker."),
    "doctor": ("daemon", "Check the config, and try each source and receiver."),
    "status": ("status", "Show unresolved incidents, costliest first."),
    "incidents": ("incidents", "List past and present incidents, with filters."),
    "link": ("reports", "Show one link, or write its evidence for a warranty claim."),
    "job": ("job", "Say whether the network killed or slowed a job."),
    "report": ("reports", "Show what a period cost, and a technician's work list."),
    "changes": ("changes", "Show what changed in the fabric, and who did it."),
    "fleet": ("fleet", "Show what fails most, and how many spares to keep."),
    "risk": ("risk", "List the links that are likely to fail next."),
    "export": ("export", "Write incidents, events, links and jobs as Parquet."),
    "what-if": ("what_if", "Say whether links or switches can go down safely now."),
    "ack": ("controls", "Acknowledge an incident."),
    "silence": ("controls", "Mute alerts, or open a maintenance window."),
    "repaired": ("controls", "Record a repair, and test whether it holds."),
    "isolate": ("actions", "Take a link out of service, if the guards allow it."),
    "restore": ("actions", "Bring an isolated link back."),
    "drain": ("actions", "Keep new jobs off a host."),
    "undrain": ("actions", "Let jobs back on a drained host."),
    "actions": ("actions", "List what was isolated or drained, and what is proposed."),
    "audit": ("audit", "Find and rank the faults that a fabric has now."),
    "inspect": ("inspect", "Recognise a file, and show what it holds."),
    "analyze": ("analyze", "Find incidents in traces, saved output or Prometheus."),
    "emulate": ("emulation", "Write an emulated trace, with its cabling and jobs."),
}


def build_app(only: str = "") -> typer.Typer:
    """Load every command or, if `only` names one, just that, which starts it sooner."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for name in [only] if only in _COMMANDS else _COMMANDS:
        module, summary = _COMMANDS[name]
        command = getattr(import_module(f"fabwatch.cli.{module}"), name.replace("-", "_"))
        app.command(name, short_help=summary)(command)
    if only not in _COMMANDS:
        _add_check(app)
    return app


def _add_check(app: typer.Typer) -> None:
    from fabwatch.cli import check

    @app.command(
        "check",
        help=check.SUMMARY,
        short_help="Say whether hosts' links are fit for a job.",
        context_settings={"allow_extra_args": True},
    )
    def run(context: typer.Context) -> None:
        raise typer.Exit(check.check(context.args))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fabwatch {version('fabwatch')}")
        raise typer.Exit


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
    app = build_app(*sys.argv[1:2])
    try:
        return int(app(prog_name="fabwatch", standalone_mode=False) or 0)
    except _UsageError as error:
        if not sys.argv[1:]:
            error.show()
            return InputError.exit_code
        command = error.ctx.command_path if error.ctx else "fabwatch"
        raise InputError(f"{error.format_message().rstrip('.')}; see `{command} --help`") from None
