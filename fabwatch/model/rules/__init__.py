"""The schema of the thresholds. Their values and reasons are in `rules/fabwatch_rules/`."""

from typing import Any, Self

from pydantic import PrivateAttr, model_validator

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
from fabwatch.model.rules.overrides import Key, Selection, leaves, optional
from fabwatch.model.rules.routing import RoutingRule
from fabwatch.model.rules.sources import BadReadingsRule, SourceDownRule
from fabwatch.model.settings import Settings


class _Sections(Settings):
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


class Override(optional(_Sections, base=Selection)):  # type: ignore[misc]
    """Limits for a class of links, and whether they are ignored."""

    ignore: bool | None = None

    @property
    def limits(self) -> dict[Key, Any]:
        sections = self.model_fields_set & _Sections.model_fields.keys()
        return dict(leaves({name: getattr(self, name) for name in sections}))

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not self.model_fields_set & Selection.model_fields.keys():
            raise ValueError(f"select its links by {' or '.join(Selection.model_fields)}")
        if self.ignore is None and not self.limits:
            raise ValueError(
                'it changes nothing; add ignore, or a key such as link_down.after = "30s"'
            )
        return self


class Rules(_Sections):
    override: tuple[Override, ...] = ()
    _configured: frozenset[Key] = PrivateAttr(frozenset())

    def mark_configured(self, given: object) -> None:
        """Remember which keys the config sets. The others have their defaults."""
        self._configured = frozenset(key[:3] for key, _ in leaves(given))

    def is_configured(self, key: Key) -> bool:
        return key in self._configured

    @model_validator(mode="after")
    def _technologies_exist(self) -> Self:
        for number, override in enumerate(self.override, 1):
            for name in (override.technology or {}).keys() - self.technology.keys():
                known = ", ".join(self.technology)
                raise ValueError(
                    f"override[{number}]: no technology is named {name!r}; there are {known}"
                )
        return self

    @model_validator(mode="after")
    def _profiles_exist(self) -> Self:
        for rule in self.workload:
            if rule.profile not in self.profile:
                known = ", ".join(self.profile)
                raise ValueError(f"no profile is named {rule.profile!r}; there are {known}")
        return self
