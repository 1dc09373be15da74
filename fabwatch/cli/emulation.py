"""The commands that run the emulator: `fabwatch demo` and `emulate`."""

import asyncio
import time
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from fabwatch.cli.options import Listen, Seed, listen_address
from fabwatch.cli.terminal import say, show_incidents, with_progress, working
from fabwatch.model.address import DEFAULT_ADDRESS
from fabwatch.util.errors import FabwatchError, InputError
from fabwatch.util.units import DAY, HOUR, MINUTE, duration_text, plural

_HISTORY = 3 * HOUR
_PAST = 182 * DAY  # Before that history. It has events and daily measures, and no charts.
_BAD_BATCH = 8  # How many times as often its links fail.
_PRECURSORS = 0.8  # The share of failures that follow a sign.
_INTERVAL = 20.0
# So that the demo starts soon, only the end of its history is sampled at the usual interval.
_PAST_INTERVAL, _RECENT = 5 * MINUTE, 20 * MINUTE
_MAX_SPEED = 1000
_START = datetime(2026, 1, 1, tzinfo=UTC).timestamp()  # Fixed, so that a seed fixes every byte.
_MAX_DURATION = 366 * DAY


class _DemoClock:
    """A clock that is set by hand while the past is replayed, and then runs."""

    def __init__(self, speed: float) -> None:
        self.speed, self.at = speed, time.time() - _HISTORY
        self.released: float | None = None

    def now(self) -> float:
        return (
            self.at + (time.monotonic() - self.released) * self.speed if self.released else self.at
        )


def demo(
    listen: Listen = None,
    seed: Seed = 0,
    speed: Annotated[float, typer.Option(metavar="X", help="Emulated seconds a second.")] = 1,
) -> None:
    """Run the daemon on an emulated cluster with jobs and faults. It needs nothing else.

    Example: fabwatch demo --speed 10
    """
    from fabwatch.collectors.emulator import EmulatorCollector, EmulatorSettings
    from fabwatch.config.schema import Config
    from fabwatch.daemon.app import Daemon
    from fabwatch.model.incident import Event, EventType
    from fabwatch.web.views.incidents import proposals

    if not 0 < speed <= _MAX_SPEED:
        raise InputError(f"--speed must be above 0 and at most {_MAX_SPEED}")
    address = listen_address(listen, DEFAULT_ADDRESS)
    clock = _DemoClock(speed)
    folder = TemporaryDirectory(prefix="fabwatch-demo-")
    scenario = Path(str(files("fabwatch.emulator") / "demo.toml"))
    settings = {
        "fabric": "demo",
        "listen": address,
        "interval": _PAST_INTERVAL,
        "state_dir": Path(folder.name),
        "collector": [EmulatorSettings(seed=seed, scenario=scenario)],
        "actuator": [{"type": "emulator"}],
        "rules": {"impact": {"routing": "adaptive"}},
    }
    _write_past(Path(folder.name), scenario, clock.at, seed)
    daemon = Daemon(Config.model_validate(settings), clock)
    (collector,) = daemon.sources.collectors
    assert isinstance(collector, EmulatorCollector)

    async def started(url: str) -> None:
        fabric = collector.emulator.fabric
        say(f"fabwatch demo: {url}", "bold")
        say(
            f"Emulating {plural(len(fabric.hosts), 'host')},"
            f" {plural(len(fabric.hosts) * fabric.gpus_per_host, 'GPU')} and"
            f" {plural(len(fabric.topology.links), 'link')}."
            f" Running the detectors over the last {duration_text(_HISTORY)}..."
        )
        with daemon.monitor.fast_forward():
            await replay(clock.at)
        daemon.actions.after_step()
        await daemon.actions.idle()
        clock.at += _INTERVAL
        clock.released = time.monotonic()
        daemon.on_event = announce
        show_incidents([incident.to_json() for incident in daemon.published.snapshot.incidents])
        say()
        say(f"Open {url}/#token={daemon.access.token}", "bold")
        for action in proposals(daemon.published.snapshot)[:1]:
            say(
                f"fabwatch proposes to {action.verb} {action.target}, for #{action.incident}."
                " Approve it on the page, and watch the loss fall."
            )
        say(f"For commands that change something: export FABWATCH_TOKEN={daemon.access.token}")
        say(f"Metrics: {url}/metrics    API: {url}/api/v1/incidents    Ctrl-C stops it.")
        daemon.published.ready = True

    async def replay(start: float) -> None:
        for elapsed in range(0, round(_HISTORY), round(_INTERVAL)):
            is_point = elapsed % _PAST_INTERVAL == 0
            if is_point or elapsed > _HISTORY - _RECENT:
                clock.at = start + elapsed
                await daemon.tick(hurry=True)
            if is_point:
                daemon.monitor.history.offer(daemon.monitor.snapshot, wait=True)
            if elapsed == _HISTORY - _RECENT:
                await daemon.set_interval(_INTERVAL)

    def announce(event: Event) -> None:
        if event.type is not EventType.CHANGED:
            show_incidents([event.incident.to_json()])

    daemon.on_event = lambda event: None
    with folder:
        asyncio.run(daemon.run(started))


def _write_past(folder: Path, scenario: Path, end: float, seed: int) -> None:
    """Give the demo months of failures and repairs, with one bad batch of modules."""
    from fabwatch.emulator.modules import module_details
    from fabwatch.emulator.past import EmulatedPast
    from fabwatch.emulator.past_measures import PastMeasures
    from fabwatch.emulator.scenario import load_scenario
    from fabwatch.emulator.shapes import build_fabric
    from fabwatch.store.emulated import write_past

    fabric = build_fabric(load_scenario(scenario).fabric)
    details = module_details(fabric)
    module = details[0].module
    assert module
    bad = {(module.part, module.made): _BAD_BATCH}
    past = EmulatedPast(fabric.wiring, details, end - _PAST, end, seed, bad_batches=bad)
    write_past(folder, past, "demo", PastMeasures(past, _PRECURSORS, leads_to_live=True))


def emulate(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the four files.")],
    fabric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="default, small, three-level, roce, dragonfly, nvl72, ualink, ocs, two-sites or"
            " hosts=N.",
        ),
    ] = None,
    scenario: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Jobs and faults. Default: three faults.")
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
