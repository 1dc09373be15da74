"""Scenario files: a fabric, its jobs, and what happens to it."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fabwatch.emulator.source_specs import AnySourceFault, SourceSpec
from fabwatch.formats.settings_file import parse_toml, validate
from fabwatch.model.settings import Count, Duration, Fraction, Period, Positive, Settings
from fabwatch.util.errors import InputError, ParseError
from fabwatch.util.units import DAY, HOUR, MINUTE

_Component = Literal["module", "board", "switch", "circuit_switch", "rack", "room", "fabric"]


class JobSpec(Settings):
    name: str
    nodes: str
    comm_share: Fraction | None = None
    start: Duration = 0.0
    duration: Period | None = None
    step: Period | None = None  # One training step. By default it is drawn, from 2 s to a minute.
    rails: tuple[Annotated[int, Field(ge=0)], ...] | None = Field(default=None, min_length=1)
    checkpoint_every: Period = HOUR
    checkpoint_for: Duration = Field(default=40.0, ge=0)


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
    far_end: bool = False  # It is at the other end of the chosen link.
    shared_by: _Component | None = None
    name: str | None = None  # For later faults to refer to.
    same_link_as: str | None = None
    same_switch_as: str | None = None
    same_cause_as: str | None = None  # It changes only the ground truth.
    period: Period | None = Field(default=None, ge=1)  # It comes back this often,
    active_for: Period | None = None  # and lasts this long each time.
    jitter: Fraction = Field(default=0.0, lt=1)  # How much both vary, either way.

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if (self.period is None) != (self.active_for is None):
            raise ValueError("a fault that comes and goes needs both period and active_for")
        if self.period and self.active_for and self.active_for >= self.period:
            raise ValueError("active_for must be shorter than period")
        if sum(map(bool, (self.node, self.same_link_as, self.same_switch_as))) > 1:
            raise ValueError("give only one of node, same_link_as and same_switch_as")
        if self.shared_by and self.links > 1:
            raise ValueError("give either shared_by or links")
        return self


class UnsharedSpec(FaultSpec):
    """A fault that no component can share among its links."""

    shared_by: None = None


class Flap(FaultSpec):
    kind: Literal["flap"]
    every: Period = Field(default=10 * MINUTE, ge=1)
    down_for: Period = 8.0


class LinkOutageSpec(FaultSpec):
    kind: Literal["link_down", "bounce", "shutdown"]


class NodeOutageSpec(FaultSpec):
    kind: Literal["node_down", "reboot"]
    hosts: Count = 1  # With more than one, the next hosts go too, within `job` if that is given.
    after_job: bool = False  # `start` counts from the end of `job`.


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
    celsius: Positive = Field(default=40, le=80)
    over: Duration = HOUR


class Miswired(UnsharedSpec):
    kind: Literal["miswired"]
    period: None = None
    start: Duration = Field(default=0.0, le=0)


class Reconfigure(UnsharedSpec):
    kind: Literal["reconfigure"]
    period: None = None
    start: Duration = Field(default=MINUTE, gt=0)


class Imbalance(UnsharedSpec):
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
    tenfold_every: Period | None = None  # The ratio climbs from there.


class Retraining(FaultSpec):
    kind: Literal["retraining"]
    every: Period = Field(default=4 * MINUTE, ge=1)


class RisingCounter(FaultSpec):
    """A fault that raises one counter at a steady rate."""

    kind: Literal[
        "replays",
        "discards",
        "timeouts",
        "relay_errors",
        "rx_constraint_errors",
        "tx_constraint_errors",
        "integrity_errors",
        "buffer_overruns",
        "vl15_dropped",
    ]
    rate: Positive | None = Field(default=None, le=1e6)  # A second. Each kind has a default.


class SilentLoss(FaultSpec):
    kind: Literal["silent_loss"]
    share: Fraction = Field(default=0.03, gt=0)  # Of the packets that its port sends.


class IdleRail(UnsharedSpec):
    kind: Literal["idle_rail"]


class Unrouted(FaultSpec):
    kind: Literal["unrouted"]


class AllToAll(UnsharedSpec):
    kind: Literal["all_to_all"]
    stall: Fraction = Field(default=0.18, le=0.5)


class Congestion(UnsharedSpec):
    kind: Literal["congestion", "burst"]
    root: Literal["incast", "hash_collision", "slow_receiver", "pause_storm"] = "incast"
    stall: Fraction = 0.4
    feeders: Count = 6
    marks: Fraction = 0.3  # The share of its packets that a full Ethernet port marks.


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
    | Retraining
    | RisingCounter
    | SilentLoss
    | IdleRail
    | Unrouted
    | AllToAll
    | Congestion
    | WarmRoom
    | Optics
    | Miswired
    | Reconfigure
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
    routing: Literal["adaptive", "hashed"] | None = None  # By default, only Ethernet hashes.
    pfc: bool = True  # Without it, RoCE has only DCQCN, and nothing pauses.
    wide_counters: bool = False  # InfiniBand's error counters have 64 bits, as UFM's do.
    plan_racks: bool = True
    plan_speeds: bool = True
    job: tuple[JobSpec, ...] | None = None  # By default, jobs of several sizes run on most hosts.
    fault: tuple[AnyFault, ...] = ()
    source: tuple[SourceSpec, ...] = ()  # By default, every true value is read on time.
    source_fault: tuple[AnySourceFault, ...] = ()


def load_scenario(path: Path | None, fabric: str | None = None) -> Scenario:
    """Load a scenario file, or the default scenario if there is no path."""
    source = path or files(__package__) / "default.toml"
    try:
        text = source.read_text(encoding="utf-8-sig")
        return validate(Scenario, parse_toml(text) | ({"fabric": fabric} if fabric else {}), Path())
    except (ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{source}: {error}") from None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None
