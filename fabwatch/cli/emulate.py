"""`fabwatch emulate`"""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from fabwatch.cli.options import Seed
from fabwatch.cli.terminal import say, with_progress, working
from fabwatch.util.errors import FabwatchError, InputError
from fabwatch.util.units import DAY, HOUR, plural

_START = datetime(2026, 1, 1, tzinfo=UTC).timestamp()  # Fixed, so that a seed fixes every byte.
_MAX_DURATION = 366 * DAY


def emulate(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the four files.")],
    fabric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="default, small, three-level, roce, dragonfly, nvl72, two-sites or hosts=N.",
        ),
    ] = None,
    scenario: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Jobs and faults. Default: the demo's.")
    ] = None,
    hours: Annotated[
        float | None, typer.Option(metavar="H", help="Default: the scenario's duration, or 6.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Write an emulated trace.parquet, topology.csv, jobs.csv and truth.json.

    Example: fabwatch emulate --out run1 --fabric small; fabwatch analyze run1
    """
    from fabwatch.emulator.emulator import Emulator
    from fabwatch.emulator.recording import record
    from fabwatch.emulator.scenario import load_scenario

    chosen = load_scenario(scenario, fabric)
    seconds = chosen.duration if hours is None else hours * HOUR
    if not 0 < seconds <= _MAX_DURATION:
        raise InputError(f"--hours must be above 0 and at most {_MAX_DURATION / HOUR:.0f}")
    with working("Building the fabric"):
        emulator = Emulator(chosen, seed, _START)
    samples = int(seconds / chosen.interval) + 1
    times = (_START + index * chosen.interval for index in range(samples))
    try:
        out.mkdir(parents=True, exist_ok=True)
        rows = record(emulator, with_progress(times, "Emulating", samples), out, seed)
    except OSError as error:
        raise FabwatchError(f"cannot write to {out}: {error.strerror or error}") from None
    ports, events = len(emulator.fabric.wiring), len(emulator.truth())
    say(
        f"Wrote {plural(rows, 'row')} of {plural(ports, 'port')},"
        f" with {plural(events, 'event')}, to {out}"
    )
    say(f"Next: fabwatch analyze {out}")
