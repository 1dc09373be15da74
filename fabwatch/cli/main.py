"""The `fabwatch` command."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from fabwatch.cli.analyze import analyze
from fabwatch.cli.audit import audit
from fabwatch.cli.demo import demo
from fabwatch.cli.emulate import emulate
from fabwatch.cli.inspect import inspect
from fabwatch.cli.run import run
from fabwatch.cli.status import status
from fabwatch.cli.terminal import printable
from fabwatch.model.errors import FabwatchError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, run, status, audit, inspect, analyze, emulate):
    app.command()(command)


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


def main() -> None:
    # fabwatch does no linear algebra, and a thread per core would only cost a large node memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app(prog_name="fabwatch")
    except FabwatchError as error:
        print(f"fabwatch: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
