"""The table of incident kinds. A new kind needs a detector, a row here and a runbook entry."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self


@dataclass(frozen=True, slots=True)
class Traits:
    """How the rest of fabwatch names and treats one kind of incident."""

    label: str = ""  # For people. It is in lower case, so that it fits inside a sentence.
    charts: tuple[str, ...] = ()  # The history charts that the page shows first.
    group_symptom: str = ""  # Completes "5 links of leaf1 ...". Without it, links are not grouped.
    physical: bool = False  # A cable, a connector or a module can cause it.
    hardware: bool = False  # It needs a technician, and would harm a new job until then.
    recurs: bool = False  # It is likely to come back if it clears without a repair.
    drops_link: bool = False  # The link goes down, which hides its other physical faults.
    hurts_traffic: bool = False  # It can explain congestion on its link.
    better_disabled: bool = False  # The link does more harm up than down.
    fails_host: bool = False  # A device of the host does not work.
    seen_at_one_end: bool = False  # Only the receiving port's readings show it.
    may_be_loose: bool = False  # With normal light, it points to a loose module.
    basic: bool = False  # An analysis that cannot see it cannot call a fabric healthy.
    suspects_links: bool = True  # Its ports are worth polling more closely.
    symptom: bool = False  # Another fault can cause it. It is then evidence in that one's incident.
    fabric_wide: bool = False  # It concerns the whole fabric, whichever ports it lists.
    blind_spot: bool = False  # It is a gap in monitoring, not a fault, so it has no cost.

    @property
    def better_drained(self) -> bool:
        """Whether it harms a job on its host already, and does not only warn that it may."""
        return self.hurts_traffic or self.fails_host


class Kind(StrEnum):
    """The kinds, in order of precedence: at equal severity, the earlier one leads an incident."""

    traits: Traits
    precedence: int

    def __new__(cls, value: str, traits: Traits = Traits()) -> Self:
        kind = str.__new__(cls, value)
        kind._value_, kind.traits, kind.precedence = value, traits, len(cls.__members__)
        return kind

    # fmt: off
    SUBNET_MANAGER = "subnet_manager", Traits("subnet manager", fabric_wide=True)
    DEVICE_FAULT = "device_fault", Traits(
        "failed device", hardware=True, fails_host=True, suspects_links=False,
    )
    NODE_DOWN = "node_down", Traits(
        "node down", group_symptom="went away", hardware=True, suspects_links=False,
    )
    LINK_DOWN = "link_down", Traits(
        "link down", charts=("up", "link_downs"), group_symptom="are down", physical=True,
        hardware=True, drops_link=True, hurts_traffic=True, basic=True,
    )
    FLAP = "flap", Traits(
        "flapping link", charts=("link_downs", "link_transitions"), group_symptom="went down",
        physical=True, hardware=True, recurs=True, drops_link=True, hurts_traffic=True,
        better_disabled=True, may_be_loose=True, basic=True,
    )
    DEGRADED = "degraded", Traits(
        "degraded link", charts=("speed",), group_symptom="run slow",
        physical=True, hardware=True, recurs=True, hurts_traffic=True, may_be_loose=True,
        basic=True,
    )
    OPTICS = "optics", Traits(
        "optics fault", charts=("rx_power_dbm", "heat"), group_symptom="have optical faults",
        physical=True, hardware=True, recurs=True, seen_at_one_end=True,
    )
    LINK_ERRORS = "link_errors", Traits(
        "link errors",
        charts=("symbol_errors", "uncorrected_codewords", "rx_errors", "effective_ber"),
        group_symptom="have errors", physical=True, hardware=True, recurs=True, hurts_traffic=True,
        better_disabled=True, seen_at_one_end=True, may_be_loose=True, basic=True,
    )
    RETRAINING = "retraining", Traits(
        "retraining link", charts=("link_recoveries",), group_symptom="keep retraining",
        physical=True, hardware=True, recurs=True, hurts_traffic=True, better_disabled=True,
        may_be_loose=True,
    )
    REPLAYS = "replays", Traits(
        "link replays", charts=("link_replays", "rx_replays"), group_symptom="keep replaying",
        physical=True, hardware=True, recurs=True, hurts_traffic=True,
    )
    PACKET_LOSS = "packet_loss", Traits(
        "silent packet loss", charts=("loss", "tx_packets", "rx_packets"),
        group_symptom="lose packets", physical=True, hardware=True, recurs=True, hurts_traffic=True,
        better_disabled=True,
    )
    BER_DRIFT = "ber_drift", Traits(
        "rising bit errors", group_symptom="have a rising BER",
        physical=True, hardware=True, recurs=True, seen_at_one_end=True, may_be_loose=True,
    )
    CONGESTION = "congestion", Traits(
        "congestion", charts=("tx_bytes", "tx_stall_seconds", "rx_pause_frames", "ecn_marks"),
        symptom=True,
    )
    DISCARDS = "discards", Traits(
        "dropped packets", charts=("tx_discards", "rx_discards", "tx_bytes"),
        group_symptom="drop packets", symptom=True,
    )
    RETRANSMITS = "retransmits", Traits(
        "retransmitting adapter", charts=("transport_timeouts", "transport_retries", "tx_bytes"),
        group_symptom="keep retransmitting", symptom=True,
    )
    IDLE_RAIL = "idle_rail", Traits(
        "idle rail", charts=("tx_bytes",), symptom=True,
    )
    ROUTING = "routing", Traits(
        "routing fault", charts=("tx_bytes", "relay_errors"), group_symptom="cannot route packets",
        symptom=True,
    )
    PARTITION = "partition", Traits(
        "refused packets", charts=("rx_constraint_errors", "tx_constraint_errors"),
    )
    GPU_FABRIC = "gpu_fabric", Traits(
        "unhealthy GPU fabric", hardware=True, fails_host=True, suspects_links=False,
    )
    MISWIRED = "miswired", Traits("wrong cabling", hardware=True)
    SOURCE_DOWN = "source_down", Traits("blind spot", suspects_links=False, blind_spot=True)
    BAD_READINGS = "bad_readings", Traits("bad readings", suspects_links=False, blind_spot=True)
    IMBALANCE = "imbalance", Traits(
        "uneven load", charts=("tx_bytes",), symptom=True,
    )
    OUTLIER = "outlier", Traits("unusual link")
    # fmt: on
