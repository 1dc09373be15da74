"""The schema of the thresholds. Their values and reasons are in `rules/fabwatch_rules/`."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fabwatch.model.cost import Price
from fabwatch.model.estimate import Range
from fabwatch.model.settings import Count, Duration, Fraction, Period, Positive, Settings
from fabwatch.model.topology import Tier

Pattern = Literal["ring", "chain", "grid", "all-to-all"]


class IncidentRule(Settings):
    clear_after: Duration
    reopen_within: Duration
    critical_loss: Fraction
    forget_after: Period


class RepairRule(Settings):
    settle: Duration
    prove_for: Period


class FlapWindow(Settings):
    downs: Count
    within: Period


class FlapRule(Settings):
    windows: tuple[FlapWindow, ...] = Field(min_length=1)
    half_life: Period
    clear_below: Positive
    max_penalty: Positive
    time_down_per_point: Period
    settle: Duration
    job_fails_within: Duration


class LinkDownRule(Settings):
    after: Duration


class SubnetManagerRule(Settings):
    after: Duration
    takeover_timeout: Duration
    init_timeout: Duration
    clear_after: Duration


class NodeDownRule(Settings):
    together: Period
    boot_grace: Duration
    boot_downs: Count
    shortest_reboot: Period
    longest_reboot: Period


class DegradedRule(Settings):
    samples: Count


class BerDriftRule(Settings):
    baseline_period: Period
    floor: Positive
    rise_decades: Positive
    hold: Duration
    samples: Count
    jump_decades: Positive
    notice_decades: Positive
    clear_decades: Positive
    clear_hold: Duration
    ageing_decades_per_day: float = Field(ge=0)
    retrain_decades: float = Field(ge=0)
    relearn_after: Period
    fleet_ports: Count
    fleet_decades: float = Field(ge=0)
    warming_celsius: Positive
    decades_per_degree: float = Field(ge=0)


class LinkErrorsRule(Settings):
    samples: Count
    memory: Period
    quiet: Period
    notice_share: Fraction
    raw_hold: Duration
    assumed_gbps: Positive


class CongestionRule(Settings):
    wait_tick: Period
    tick_uncertainty: float = Field(ge=1)
    stall: Fraction
    hold: Duration
    times_usual: Positive
    times_tail: Positive
    most_times_usual: Positive
    saturated: Fraction


class OpticsRule(Settings):
    fade_db: Positive
    clear_db: Positive
    hold: Duration
    samples: Count
    max_celsius: Positive
    changed_db: Positive
    bias_rise: Positive


class HistogramRule(Settings):
    from_bin: Count
    hold: Duration
    samples: Count


class ImbalanceRule(Settings):
    ratio: Positive
    least_load: Fraction
    hold: Duration


class MiswiredRule(Settings):
    pattern_share: Fraction
    leaf_share: Fraction
    least_votes: Count
    disagree_for: Duration


class SharedRule(Settings):
    links: int = Field(ge=2)
    intervals: Positive


class OutlierRule(Settings):
    every: Period
    average_over: Period
    peers: Count
    measures: Count
    deviations: Positive
    chance: Positive = Field(lt=1)
    excused_from: Positive = Field(lt=1)


class AuditRule(Settings):
    under_traffic: Period
    extra_downs: Count
    errors: Count


class SourceDownRule(Settings):
    intervals: Count
    node_silence: Period
    node_samples: Count


class Technology(Settings):
    """Error limits, per bit, for lanes of at least `lane_gbps`."""

    lane_gbps: float = Field(ge=0)
    raw_copper: Positive
    raw_optical: Positive
    effective: Positive
    symbol: Positive


class CoherentLimits(Settings):
    raw: Positive


class ImpactRule(Settings):
    comm_share: Range
    checkpoint: Range
    restart: Range
    retrain: Range
    retry_timeout: Period
    retries: Count
    packet_bytes: Count
    packets_in_flight: Count
    timeout_share: Range
    busy: Fraction
    window: Period
    hang: Duration
    routing: Literal["unknown", "adaptive", "static"]
    interplay: float = Field(ge=1)
    safe_loss: Fraction
    price_per_gpu_hour: Positive | None = None
    currency: str = Field(min_length=1, max_length=16)

    @property
    def price(self) -> Price | None:
        return Price(self.price_per_gpu_hour, self.currency) if self.price_per_gpu_hour else None

    @property
    def retry_budget(self) -> float:
        return self.retry_timeout * self.retries


class Profile(Settings):
    patterns: tuple[Pattern, ...] = Field(default=("ring", "all-to-all"), min_length=1)
    comm_share: dict[Tier, Range] = Field(default_factory=dict)
    lockstep: bool = True

    @field_validator("comm_share")
    @classmethod
    def _are_shares(cls, shares: dict[Tier, Range]) -> dict[Tier, Range]:
        if any(each.low < 0 or each.high > 1 for each in shares.values()):
            raise ValueError("expected shares from 0 to 1")
        return shares


class WorkloadRule(Settings):
    """Gives a profile to the jobs that match all of these shell patterns."""

    profile: str
    name: str | None = None
    partition: str | None = None
    comment: str | None = None
    label: Mapping[str, str] = Field(default_factory=dict)


class Rules(Settings):
    incident: IncidentRule
    repair: RepairRule
    flap: FlapRule
    link_down: LinkDownRule
    subnet_manager: SubnetManagerRule
    node_down: NodeDownRule
    degraded: DegradedRule
    ber_drift: BerDriftRule
    link_errors: LinkErrorsRule
    congestion: CongestionRule
    optics: OpticsRule
    histogram: HistogramRule
    imbalance: ImbalanceRule
    miswired: MiswiredRule
    shared: SharedRule
    outlier: OutlierRule
    audit: AuditRule
    source_down: SourceDownRule
    technology: dict[str, Technology]
    coherent: CoherentLimits
    impact: ImpactRule
    profile: dict[str, Profile]
    workload: tuple[WorkloadRule, ...]

    @model_validator(mode="after")
    def _profiles_exist(self) -> Self:
        for rule in self.workload:
            if rule.profile not in self.profile:
                known = ", ".join(self.profile)
                raise ValueError(f"no profile is named {rule.profile!r}; there are {known}")
        return self
