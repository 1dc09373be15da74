"""Whether a repair has held, once the link has been under traffic for long enough."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fabwatch.engine.controls.condition import Condition, conditions, worsening
from fabwatch.engine.light import RX, Light
from fabwatch.engine.step import Step
from fabwatch.model.controls import RepairState
from fabwatch.model.finding import PHYSICAL, Finding, Harm, Kind, Severity, Subject
from fabwatch.model.incident import Incident
from fabwatch.model.keeper import Keeper
from fabwatch.model.rules import Rules


@dataclass(slots=True)
class _Trial:
    subject: Subject
    healthy: dict[int, Condition]  # By port, as it was before the fault.
    seconds: float = 0.0  # Under traffic.
    judged_at: float | None = None
    relapsed: bool = False


class Repairs:
    """A new baseline would take a link that is still poor for normal, so the old one judges it."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._trials: dict[int, _Trial] = {}  # By incident.
        self._last_step: float | None = None
        self.verdicts: dict[int, RepairState] = {}  # Reached in this step.

    def keep(self, keeper: Keeper) -> None:
        self._trials = keeper.value("trials", dict[int, _Trial], self._trials)

    def begin(self, incident: Incident, light: Light) -> None:
        earlier = self._trials.get(incident.id)
        healthy = {
            x: _healthy(incident, light, row, x) for row, x in enumerate(incident.lead.ports)
        }
        self._trials[incident.id] = _Trial(
            incident.lead.subject, healthy | (earlier.healthy if earlier else {})
        )

    def judge(self, step: Step, findings: Iterable[Finding]) -> list[Finding]:
        elapsed, self._last_step = step.now - (self._last_step or step.now), step.now
        self.verdicts, findings = {}, list(findings)
        for incident, trial in list(self._trials.items()):
            relapses = _relapses(trial, findings) if trial.judged_at is None else []
            if relapses or trial.relapsed:
                for index in relapses:
                    findings[index] = _as_warning(findings[index])
                if not trial.relapsed:
                    self.verdicts[incident], trial.relapsed = RepairState.FAILED, True
                if not relapses:
                    del self._trials[incident]
                continue
            trial.seconds += elapsed * self._is_loaded(step, list(trial.healthy))
            if trial.seconds >= self._rules.repair.prove_for:
                still_poor = list(self._still_poor(step, trial))[:1]
                if trial.judged_at is None:
                    self.verdicts[incident] = RepairState.FAILED if still_poor else RepairState.HELD
                    trial.judged_at = step.now
                findings += still_poor
                if not still_poor:
                    del self._trials[incident]
        return findings

    def _is_loaded(self, step: Step, ports: list[int]) -> bool:
        """Where nothing measures traffic, time will have to do."""
        placement, lately = step.placement, step.now - 2 * step.interval
        if not ports or placement.measured_at[ports].max() == -np.inf:
            return True
        return bool(placement.busy_at[ports].max() >= lately)

    def _still_poor(self, step: Step, trial: _Trial) -> Iterator[Finding]:
        wiring = step.wiring
        for port, now in conditions(step.readings, np.fromiter(trial.healthy, np.intp)).items():
            if found := worsening(self._rules, trial.healthy[port], now):
                yield Finding(
                    kind=found[0],
                    severity=Severity.WARNING,
                    subject=trial.subject,
                    ports=tuple(trial.healthy),
                    began_at=trial.judged_at or step.now,
                    summary=f"{wiring.link_name(port)} still {found[1]}",
                    cause="The repair did not reach the fault.",
                    action=f"Replace {wiring.cable_name(port)} at {wiring.place(port)}.",
                    evidence={"receiver": str(wiring.ports[port])},
                    harm=Harm((int(wiring.link_of[port]),)),
                )


def _healthy(incident: Incident, light: Light, row: int, port: int) -> Condition:
    name, level = str(incident.ports[row]), light.levels.get(RX)
    bers = (
        each.evidence.get("baseline_ber")
        for each in incident.findings
        if each.evidence.get("receiver") == name
    )
    rx = float(level.baseline[port]) if level and port < level.size else math.nan
    return Condition(raw_ber=next(filter(None, bers), math.nan), rx_dbm=rx)


def _relapses(trial: _Trial, findings: list[Finding]) -> list[int]:
    """One bounce is nothing on a healthy link, and a relapse on one that was just repaired."""
    return [
        index
        for index, each in enumerate(findings)
        if (each.severity is not Severity.INFO or each.kind is Kind.FLAP)
        and (
            each.subject == trial.subject
            or (each.kind in PHYSICAL and each.ports and each.ports[0] in trial.healthy)
        )
    ]


def _as_warning(finding: Finding) -> Finding:
    if finding.severity is not Severity.INFO:
        return finding
    action = "Replace the cable and its modules: the last repair did not hold."
    return replace(finding, severity=Severity.WARNING, action=action)
