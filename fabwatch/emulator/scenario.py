"""Scenario files: a fabric, its jobs, and what happens to it."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fabwatch.formats.settings_file import parse_toml, validate
from fabwatch.model.settings import Count, Duration, Fraction, Period, Positive, Settings
from fabwatch.util.errors import InputError, ParseError
from fabwatch.util.units import DAY, HOUR, MINUTE


class JobSpec(Settings):
    name: str
    nodes: str
    comm_share: Fraction | None = None
    start: Duration = 0.0
    duration: Period | None = None


class FaultSpec(Settings):
    """The keys common to all faults.

    With no `node`, a random host is chosen (one of `job`, if that is given), or a leaf for a trunk.
    """

    start: Duration = 0.0
    duration: Period | None = None
    node: str | None = None
    port: str | int | None = None
    job: str | None = None
    on: Literal["host", "trunk", "long_haul"] = "host"
    links: Count = 1  # With more than one, neighbouring links of the switch share the fault.


class Flap(FaultSpec):
    kind: Literal["flap"]
    every: Period = Field(default=10 * MINUTE, ge=1)
    down_for: Period = 8.0


class LinkOutageSpec(FaultSpec):
    kind: Literal["link_down", "bounce", "shutdown"]


class NodeOutageSpec(FaultSpec):
    kind: Literal["node_down", "reboot"]


class Degraded(FaultSpec):
    kind: Literal["degraded"]
    width: Fraction = Field(default=0.5, gt=0, lt=1)


class BerDrift(FaultSpec):
    kind: Literal["ber_drift"]
    decades: Positive = Field(default=2.5, le=12)
    over: Duration = 2 * HOUR
    bursty: bool = False


class Optics(FaultSpec):
    kind: Literal["optics"]
    cause: Literal[
        "dirty_connector",
        "damaged_fibre",
        "failing_laser",
        "loose_module",
        "dead_lane",
        "overheating",
    ] = "dirty_connector"
    db: Positive = Field(default=4, le=20)
    over: Duration = HOUR


class Miswired(FaultSpec):
    kind: Literal["miswired"]
    start: Duration = Field(default=0.0, le=0)


class Imbalance(FaultSpec):
    kind: Literal["imbalance"]
    ratio: Positive = 8


class WeakModule(FaultSpec):
    kind: Literal["weak_module"]


class BerShift(FaultSpec):
    kind: Literal["spike", "retrain"]
    decades: Positive = Field(default=0.6, le=12)


class PoorLink(FaultSpec):
    kind: Literal["poor_link"]
    raw_ber: Positive = Field(default=1e-6, le=1e-2)


class Saturated(FaultSpec):
    kind: Literal["saturated"]


class LostSamples(FaultSpec):
    kind: Literal["lost_samples"]
    share: Fraction = 0.2


class LinkErrors(FaultSpec):
    kind: Literal["link_errors"]
    ratio: Positive = Field(default=1e-11, le=1e-3)


class Congestion(FaultSpec):
    kind: Literal["congestion", "burst"]
    root: Literal["incast", "hash_collision", "slow_receiver", "pause_storm"] = "incast"
    stall: Fraction = 0.4
    feeders: Count = 6


class WarmRoom(FaultSpec):
    kind: Literal["warm_room"]
    celsius: Positive = Field(default=12, le=50)


class Everywhere(FaultSpec):
    kind: Literal["clear_counters", "collector_gap"]


AnyFault = Annotated[
    Flap
    | LinkOutageSpec
    | NodeOutageSpec
    | Degraded
    | BerDrift
    | LinkErrors
    | Congestion
    | WarmRoom
    | Optics
    | Miswired
    | Imbalance
    | WeakModule
    | BerShift
    | PoorLink
    | Saturated
    | LostSamples
    | Everywhere,
    Field(discriminator="kind"),
]


class Scenario(Settings):
    fabric: str = "default"
    duration: Period = Field(default=6 * HOUR, le=366 * DAY)
    interval: Period = Field(default=MINUTE, ge=0.1)
    wait_tick: Period = 4e-9
    job: tuple[JobSpec, ...] | None = None  # By default, jobs of several sizes run on most hosts.
    fault: tuple[AnyFault, ...] = ()


def load_scenario(path: Path | None, fabric: str | None = None) -> Scenario:
    """Load a scenario file, or the demo's scenario if there is no path."""
    source = path or files(__package__) / "demo.toml"
    try:
        text = source.read_text(encoding="utf-8-sig")
        return validate(Scenario, parse_toml(text) | ({"fabric": fabric} if fabric else {}), Path())
    except (ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{source}: {error}") from None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None
