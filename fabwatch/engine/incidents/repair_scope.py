"""Finds the links that a repair covers, and their levels before and during the fault."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fabwatch.engine.incidents.condition import Condition, conditions, worsening
from fabwatch.engine.incidents.diagnosis import Cause
from fabwatch.engine.ingest.optical_levels import RX, OpticalLevels
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Port


class Scope(NamedTuple):
    """The findings that a repair covers and leaves open, each by the name of a link or node."""

    covered: dict[str, list[Finding]]
    left_open: dict[str, list[Finding]]


def scope_of(
    rules: Rules,
    readings: Readings,
    light: OpticalLevels,
    incident: Incident,
    named: Collection[Port],
) -> Scope:
    """Split a shared incident: cover the named links, or else all that may now be repaired."""
    wiring, parts = readings.wiring, dict[Subject, list[Finding]]()
    for finding in incident.findings if incident.lead.ports else ():
        for part in finding.members or (finding,):
            parts.setdefault(part.subject, []).append(part)
    recovered = {each.subject for each in incident.lead.recovered}
    for part in incident.lead.recovered:
        parts.setdefault(part.subject, []).append(part)
    scope = Scope({}, {})
    for (kind, name), findings in parts.items():
        if len(parts) == 1:
            is_covered = True
        elif named:
            is_covered = any(wiring.ports[port] in named for x in findings for port in x.ports)
        else:
            is_ongoing = incident.resolved_at is None and not incident.cleared_at
            is_ongoing &= (kind, name) not in recovered
            is_covered = not (is_ongoing and _is_faulty(rules, readings, light, findings))
        label = wiring.link_name(findings[0].ports[0]) if kind == "link" else str(name)
        (scope.covered if is_covered else scope.left_open)[label] = findings
    return scope


def levels(
    rules: Rules, readings: Readings, light: OpticalLevels, findings: Sequence[Finding]
) -> tuple[dict[int, Condition], dict[int, Condition]]:
    """Return each port's light and BER before the fault and during it. Healthy values are NaN."""
    healthy = {port: Condition() for finding in findings for port in finding.ports}
    faulty, rx = dict(healthy), light.levels.get(RX)
    for finding in findings:
        evidence = finding.evidence
        for port in finding.ports:
            name = str(readings.wiring.ports[port])
            whole = evidence.get("receiver") == name and evidence.get("lane") is None
            if whole and evidence.get("baseline_ber"):
                healthy[port] = healthy[port]._replace(raw_ber=evidence["baseline_ber"])
                faulty[port] = faulty[port]._replace(raw_ber=evidence["raw_ber"])
            change = evidence.get("light", {}).get(name, {}).get("rx_change_db") or 0
            if change <= -rules.optics.changed_db and rx and port < rx.size:
                healthy[port] = healthy[port]._replace(rx_dbm=rx.baseline.item(port))
                faulty[port] = faulty[port]._replace(rx_dbm=rx.baseline.item(port) + change)
    return healthy, faulty


def _is_faulty(
    rules: Rules, readings: Readings, light: OpticalLevels, findings: list[Finding]
) -> bool:
    """Whether the latest readings still show the fault, or cannot show that it has gone."""
    healthy, _ = levels(rules, readings, light, findings)
    expected = max(x.evidence.get("expected_gbps") or 0 for x in findings) or math.nan
    now = conditions(readings, np.fromiter(healthy, np.intp))
    return any(
        now[port].gbps == 0
        or readings.presence.misses[port]
        or worsening(rules, before._replace(gbps=expected), now[port])
        for port, before in healthy.items()
    ) or any(
        x.evidence.get("diagnosis") in (Cause.OVERHEATING, Cause.DEAD_LANE)
        or (x.kind is Kind.FLAP and x.severity is not Severity.INFO)
        or (x.kind is Kind.LINK_ERRORS and x.harm and x.harm.since is not None)
        for x in findings
    )
