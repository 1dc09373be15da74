"""The schema of the thresholds. Their values and reasons are in `rules/fabwatch_rules/`."""

from typing import Self

from pydantic import model_validator

from fabwatch.model.rules.balance import IdleRailRule, ImbalanceRule, UnusedLinkRule
from fabwatch.model.rules.congestion import CongestionRule
from fabwatch.model.rules.counters import CounterRules, PacketLossRule, RatesRule
from fabwatch.model.rules.impact import ImpactRule, Profile, WorkloadRule
from fabwatch.model.rules.incidents import (
    CircuitRule,
    FlapRule,
    IncidentRule,
    LinkDownRule,
    LogsRule,
    NodeDownRule,
    RepairRule,
    SharedRule,
    SubnetManagerRule,
)
from fabwatch.model.rules.links import (
    AuditRule,
    BerDriftRule,
    CoherentLimits,
    DegradedRule,
    HistogramRule,
    LinkErrorsRule,
    MiswiredRule,
    OpticsRule,
    OutlierRule,
    Technology,
)
from fabwatch.model.rules.routing import RoutingRule
from fabwatch.model.rules.sources import BadReadingsRule, SourceDownRule
from fabwatch.model.settings import Settings


class Rules(Settings):
    incident: IncidentRule
    repair: RepairRule
    flap: FlapRule
    link_down: LinkDownRule
    logs: LogsRule
    circuit: CircuitRule
    subnet_manager: SubnetManagerRule
    routing: RoutingRule
    node_down: NodeDownRule
    degraded: DegradedRule
    ber_drift: BerDriftRule
    link_errors: LinkErrorsRule
    rates: RatesRule
    counter: CounterRules
    packet_loss: PacketLossRule
    congestion: CongestionRule
    optics: OpticsRule
    histogram: HistogramRule
    imbalance: ImbalanceRule
    unused_link: UnusedLinkRule
    idle_rail: IdleRailRule
    miswired: MiswiredRule
    shared: SharedRule
    outlier: OutlierRule
    audit: AuditRule
    source_down: SourceDownRule
    bad_readings: BadReadingsRule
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
