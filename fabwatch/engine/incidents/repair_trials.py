"""Judges whether a repair has held, once the link has been under traffic for long enough.

The old baselines stay in force until then, so a link that is still poor is found and diagnosed as
before. A new module starts new baselines at once, so each trial also keeps the old levels itself.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.incidents.condition import Condition, Visibility, conditions, worsening
from fabwatch.engine.incidents.diagnosis import Cause, is_hardware_fault, next_step
from fabwatch.engine.incidents.silences import Maintenance
from fabwatch.engine.incidents.tracker import LINK_GONE, IncidentTracker
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.ingest.optical_levels import RX, OpticalLevels
from fabwatch.engine.ingest.readings import Readings
from fabwatch.engine.step import Step
from fabwatch.model.controls import Command, Repair, RepairState
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Port
from fabwatch.util.records import replace

_PHYSICAL_DETECTORS = frozenset(kind for kind in Kind if kind.traits.physical)
_NO_PORT = -1  # Stands for a subject that has none, such as a source.
_DIAGNOSIS = ("diagnosis", "act_at")
_DOWNS = re.compile(r" went down (once|[\d,]+ times in \d+ \w+)")

_Levels = dict[int, Condition]  # By port.


@dataclass(slots=True)
class _Trial:
    subject: Subject
    healthy: _Levels  # Before the fault.
    loaded: dict[int, float] = field(default_factory=dict)  # By port, seconds under traffic.
    judged_at: float | None = None  # Once it has failed, when the fault last showed.
    relapsed: bool = False  # It has failed, and goes on bouncing.
    faulty: _Levels = field(default_factory=dict)  # During the fault.
    lead: Finding | None = None  # The incident's leading finding when the repair was made.
    settled_at: float = 0.0
    poor_for: float = 0.0  # Seconds for which its light or BER has been no better.
    failures: int = 0  # Failed repairs in a row, this one included.
    is_marked: bool = True  # False: a module was changed, and no one has called it a repair.
    downs: dict[int, int] = field(default_factory=dict)  # By link, the flaps before its repairs.

    @property
    def has_failed(self) -> bool:
        return self.relapsed or self.judged_at is not None

    def covers(self, finding: Finding) -> bool:
        if finding.kind.traits.physical:
            return any(port in self.healthy for port in finding.ports)
        return finding.subject == self.subject and not self.is_physical

    @property
    def is_physical(self) -> bool:
        return self.lead.kind.traits.physical if self.lead else self.subject.type == "link"


class _Scope(NamedTuple):
    """The findings that a repair covers and leaves open, each by the name of a link or node."""

    covered: dict[str, list[Finding]]
    left_open: dict[str, list[Finding]]


class _Faults:
    """Compares an incident's findings with the latest readings, as a repair is recorded."""

    def __init__(self, readings: Readings, light: OpticalLevels) -> None:
        self._rules, self._readings, self._light = readings.rules, readings, light

    def scope(self, incident: Incident, named: Collection[Port]) -> _Scope:
        """Split a shared incident: cover the named links, or else all that may now be repaired."""
        wiring, parts = self._readings.wiring, dict[Subject, list[Finding]]()
        for finding in incident.findings if incident.lead.ports else ():
            for part in finding.members or (finding,):
                parts.setdefault(part.subject, []).append(part)
        recovered = {each.subject for each in incident.lead.recovered}
        for part in incident.lead.recovered:
            parts.setdefault(part.subject, []).append(part)
        scope = _Scope({}, {})
        for (kind, name), findings in parts.items():
            if len(parts) == 1:
                is_covered = True
            elif named:
                is_covered = any(wiring.ports[port] in named for x in findings for port in x.ports)
            else:
                is_ongoing = incident.resolved_at is None and not incident.cleared_at
                is_ongoing &= (kind, name) not in recovered
                is_covered = not (is_ongoing and self._is_faulty(findings))
            label = wiring.link_name(findings[0].ports[0]) if kind == "link" else str(name)
            (scope.covered if is_covered else scope.left_open)[label] = findings
        return scope

    def levels(self, findings: Sequence[Finding]) -> tuple[_Levels, _Levels]:
        """Return the light and BER before the fault and during it. Unaffected values are NaN."""
        # Only the log can show a relapse of a device that no source reads.
        healthy = {
            port: Condition()
            for finding in findings
            for port in finding.ports
            if finding.kind is not Kind.DEVICE_FAULT or self._readings.seen_since(port, -math.inf)
        }
        faulty, rx = dict(healthy), self._light.levels.get(RX)
        for finding in findings:
            evidence = finding.evidence
            for port in filter(healthy.__contains__, finding.ports):
                name = str(self._readings.wiring.ports[port])
                whole = evidence.get("receiver") == name and evidence.get("lane") is None
                if whole and evidence.get("baseline_ber"):
                    healthy[port] = healthy[port]._replace(raw_ber=evidence["baseline_ber"])
                    faulty[port] = faulty[port]._replace(raw_ber=evidence["raw_ber"])
                change = evidence.get("light", {}).get(name, {}).get("rx_change_db") or 0
                if change <= -self._rules.of(port).optics.changed_db and rx and port < rx.size:
                    healthy[port] = healthy[port]._replace(rx_dbm=rx.baseline.item(port))
                    faulty[port] = faulty[port]._replace(rx_dbm=rx.baseline.item(port) + change)
        return healthy, faulty

    def hold(self, incident: Incident) -> float:
        """Return for how long an incident's links must be poor."""
        return max(self._rules.of(port).ber_drift.hold for port in incident.lead.ports)

    def _is_faulty(self, findings: list[Finding]) -> bool:
        """Whether the latest readings still show the fault, or cannot show that it has gone."""
        if all(port in self._readings.isolated for x in findings for port in x.ports):
            return False  # Only restoring it can tell.
        healthy, _ = self.levels(findings)
        expected = max(x.evidence.get("expected_gbps") or 0 for x in findings) or math.nan
        now = conditions(self._readings, np.fromiter(healthy, np.intp))
        return any(
            now[port].gbps == 0
            or self._readings.presence.misses[port]
            or worsening(self._rules.of(port), before._replace(gbps=expected), now[port])
            for port, before in healthy.items()
        ) or any(
            x.evidence.get("diagnosis") in (Cause.OVERHEATING, Cause.DEAD_LANE)
            or (x.kind is Kind.FLAP and x.severity is not Severity.INFO)
            or (x.kind is Kind.LINK_ERRORS and x.harm and x.harm.since is not None)
            for x in findings
        )


class RepairTrials(Part):
    def __init__(
        self, rules: Rules, interval: float, tracker: IncidentTracker, maintenance: Maintenance
    ) -> None:
        self._rules, self._interval = rules, interval
        self._tracker, self._maintenance = tracker, maintenance
        self._trials: dict[int, _Trial] = {}  # By incident.
        self._proven: list[int] = []  # The ports whose repair held in the last step.
        self._last_step: float | None = None

    def sync_state(self, codec: StateCodec) -> None:
        self._trials = codec.value("trials", dict[int, _Trial], self._trials)
        self._proven = codec.value("proven", list[int], self._proven)

    def apply(
        self,
        now: float,
        commands: Sequence[Command],
        readings: Readings,
        light: OpticalLevels,
        swapped: Collection[int],
    ) -> tuple[list[int], list[int]]:
        """Apply the commands. Return the ports just repaired, and those due for new baselines."""
        faults = _Faults(readings, light)
        self._begin_implicit_trials(now, faults, set(swapped))
        repaired: list[int] = []
        for command in commands:
            if command.verb == "ack":
                self._tracker.acknowledge(command.incident, command.remark)
            elif incident := self._tracker.get(command.incident):
                scope = faults.scope(incident, command.ports)
                covered = [finding for each in scope.covered.values() for finding in each]
                # If no link looks repaired, the work may be newer than the readings, so test all.
                tested = covered or [x for each in scope.left_open.values() for x in each]
                trial = self._begin(now, incident, faults, tested)
                ports = [port for finding in covered for port in finding.ports]
                self._maintenance.suppress_until(np.array(ports, np.intp), trial.settled_at)
                repaired += ports
                names = tuple(scope.covered), tuple(scope.left_open)
                progress = self._settling(now, readings, trial)
                repair = Repair(RepairState.TESTING, command.remark, *names, **progress)
                self._tracker.mark_repaired(incident, repair)
        proven, self._proven = self._proven, []
        return repaired, proven

    def judge(self, step: Step, findings: Iterable[Finding]) -> list[Finding]:
        """Give the verdicts that are due. Return the findings, with new remedies after failures."""
        since_last = max(step.now - (self._last_step or step.now), 0)
        elapsed = min(since_last, GAP_INTERVALS * step.interval)
        self._last_step, findings = step.now, list(findings)
        for incident, trial in list(self._trials.items()):
            for port in trial.healthy.keys() & step.recabled.tolist():
                trial.healthy[port] = Condition()  # It is another link now.
            if trial.healthy and step.now <= trial.settled_at:
                if trial.is_marked:
                    progress = self._settling(step.now, step.readings, trial)
                    self._tracker.judge_repair(incident, RepairState.TESTING, **progress)
                continue
            if self._find_relapse(step, incident, trial, findings, elapsed):
                continue
            if not trial.has_failed:
                self._test(step, incident, trial, elapsed)
            elif step.now - (trial.judged_at or 0) > self._rules.incident.reopen_within:
                del self._trials[incident]
        return findings

    def _begin_implicit_trials(self, now: float, faults: _Faults, swapped: set[int]) -> None:
        """Test a faulty link that has a new module, and a repair whose checkpoint was lost."""
        is_first = self._last_step is None
        if not is_first and not swapped:
            return
        for incident in (*self._tracker.unresolved, *self._tracker.resolved):
            is_marked = incident.is_testing_repair
            is_faulty = not (incident.resolved_at or incident.cleared_at)
            is_faulty &= incident.severity is not Severity.INFO and incident.kind.traits.physical
            is_due = is_marked or (is_faulty and not swapped.isdisjoint(incident.lead.ports))
            if is_due and incident.id not in self._trials:
                parts = [part for x in incident.findings for part in x.members or (x,)]
                trial = self._begin(now, incident, faults, parts)
                trial.is_marked = is_marked
                if not is_marked:  # It was poor until now, so there is nothing to wait for.
                    trial.settled_at, trial.poor_for = now - 1, faults.hold(incident)

    def _begin(
        self, now: float, incident: Incident, faults: _Faults, findings: Sequence[Finding]
    ) -> _Trial:
        healthy, faulty = faults.levels(findings)
        settled_at = now + max(self._rules.repair.settle, 2 * self._interval)
        lead = replace(incident.lead, harm=None, members=())
        trial = _Trial(lead.subject, healthy, faulty=faulty, lead=lead, settled_at=settled_at)
        flaps = (x for x in findings if x.kind is Kind.FLAP)
        trial.downs = {x.ports[0]: x.evidence.get("downs", 0) for x in flaps}
        for number, earlier in list(self._trials.items()):
            again = earlier.healthy.keys() & healthy.keys()
            if number == incident.id or (again and earlier.has_failed):
                del self._trials[number]
                trial.failures = max(trial.failures, earlier.failures if again else 0)
                for link in earlier.downs.keys() & again:
                    since = trial.downs.get(link, 0) if earlier.has_failed else 0
                    trial.downs[link] = earlier.downs[link] + since
                # Keep the levels from before any new module. Other links' tests restart too.
                for port in again if earlier.has_failed else earlier.healthy:
                    if port not in healthy or not np.isnan(earlier.healthy[port]).all():
                        healthy[port] = earlier.healthy[port]
                        faulty[port] = earlier.faulty.get(port, Condition())
        self._trials[incident.id] = trial
        return trial

    def _find_relapse(
        self, step: Step, incident: int, trial: _Trial, findings: list[Finding], elapsed: float
    ) -> bool:
        """Return whether the fault shows, and give its findings the next step."""
        # One bounce is nothing on a healthy link, and a relapse on one that was just repaired.
        bounce_counts = trial.is_marked and trial.is_physical
        bounce_counts &= trial.relapsed or not trial.has_failed
        relapses = [
            index
            for index, each in enumerate(findings)
            if (each.severity is not Severity.INFO or (bounce_counts and each.kind is Kind.FLAP))
            and trial.covers(each)
            and not _is_old_flap(step, trial, each)
        ]
        poor = self._still_poor(step, trial)
        trial.poor_for = trial.poor_for + elapsed if poor else 0
        is_lasting = poor and trial.poor_for >= step.rules.of(poor.ports[0]).ber_drift.hold
        if poor and is_lasting and all(findings[x].kind is not poor.kind for x in relapses):
            relapses.append(len(findings))
            findings.append(poor)
        # A failing detector repeats its old findings, which are no evidence of a relapse.
        if not relapses or step.failures.keys() & _PHYSICAL_DETECTORS:
            return False
        if trial.is_marked and not trial.has_failed:
            trial.failures += 1
            self._tracker.judge_repair(incident, RepairState.FAILED)
        trial.judged_at = step.now
        trial.relapsed = bounce_counts and any(findings[x].kind is Kind.FLAP for x in relapses)
        for index in relapses:
            relapse = _with_earlier_downs(trial, findings[index])
            findings[index] = _with_next_step(step, trial, relapse, bool(poor))
        return True

    def _test(self, step: Step, incident: int, trial: _Trial, elapsed: float) -> None:
        view = Visibility(step.now, step.interval, step.readings)
        ports = [x for x in trial.healthy if not view.is_gone(x, self._rules.incident.forget_after)]
        # A cable that was moved to a spare port leaves the old one unused.
        ports = [x for x in ports if step.wiring.peer[x] >= 0] or ports
        state, reason = RepairState.TESTING, self._why_untestable(step, view, trial, ports)
        if trial.healthy and not ports:
            state, reason = RepairState.UNTESTED, LINK_GONE
        elif not reason:
            unproven = self._unproven(step, trial, ports, elapsed)
            lately = max(self._rules.incident.clear_after, 2 * step.interval)
            if unproven and ports and all(_is_idle(step, x, lately) for x in unproven):
                reason = f"{step.wiring.link_name(unproven[0])} carries no traffic"
            elif not unproven and not trial.poor_for:
                state = RepairState.HELD
        if trial.is_marked:
            progress: dict[str, Any] = {"reason": reason}
            if state is RepairState.TESTING:
                progress |= self._progress(step.readings, trial, ports)
            self._tracker.judge_repair(incident, state, **progress)
            self._proven += ports * (state is RepairState.HELD)
        if state is not RepairState.TESTING:
            del self._trials[incident]

    def _settling(self, now: float, readings: Readings, trial: _Trial) -> dict[str, Any]:
        """Return the progress of a test whose links are still given time to train."""
        view, ports = Visibility(now, self._interval, readings), list(trial.healthy)
        reason = next(filter(None, map(view.why_not_up, ports)), None)
        return self._progress(readings, trial, ports) | {"reason": reason}

    def _progress(self, readings: Readings, trial: _Trial, ports: list[int]) -> dict[str, Any]:
        whole, wiring = self._rules.repair.prove_for, readings.wiring
        loaded = [trial.loaded.get(port, 0) for port in ports or [_NO_PORT]]
        left = max(whole - (min if trial.is_physical else max)(loaded), 0)
        isolated = sorted({wiring.link_of.item(x) for x in ports if x in readings.isolated})
        return {
            "isolated": tuple(str(wiring.ports[link]) for link in isolated),
            "seconds_left": round(left, 1),
            "prove_for": whole,
        }

    def _unproven(self, step: Step, trial: _Trial, ports: list[int], elapsed: float) -> list[int]:
        """Count this step, and return the ports that need more time. Each cable needs its own."""
        timed = ports or [_NO_PORT]
        for port in timed:
            is_loaded = port == _NO_PORT or not _is_idle(step, port, 2 * step.interval)
            trial.loaded[port] = trial.loaded.get(port, 0) + elapsed * is_loaded
        short = [port for port in timed if trial.loaded[port] < self._rules.repair.prove_for]
        return short if trial.is_physical or short == timed else []

    def _why_untestable(
        self, step: Step, view: Visibility, trial: _Trial, ports: list[int]
    ) -> str | None:
        kind = trial.lead.kind if trial.lead else None
        if failed := next(iter(step.failures), None):
            return f"a part of fabwatch is failing: {failed}"
        for port in ports:
            if self._maintenance.until[port] >= step.now:
                return f"{step.wiring.link_name(port)} is being worked on"
            reason = view.why_untestable(port, counts_downs=kind is Kind.FLAP)
            if not reason and kind and kind.traits.seen_at_one_end:
                reason = view.why_unseen((port,)) or view.why_stale(port, trial.settled_at)
            if reason:
                return reason
        return None

    def _still_poor(self, step: Step, trial: _Trial) -> Finding | None:
        """Find a link that is worse than before its fault, and no better than during it."""
        wiring, lead = step.wiring, trial.lead
        view = Visibility(step.now, step.interval, step.readings)
        for port, now in conditions(step.readings, np.fromiter(trial.healthy, np.intp)).items():
            found = worsening(step.rules.of(port), trial.healthy[port], now)
            faulty = trial.faulty.get(port, Condition())
            if not found or worsening(step.rules.of(port), now, faulty):
                continue
            if view.is_gone(port, self._rules.incident.forget_after):
                continue
            if not trial.has_failed and view.why_stale(port, trial.settled_at):
                continue
            own = lead if lead and lead.subject.type == "link" else None
            kept = {x: own.evidence[x] for x in _DIAGNOSIS if own and x in own.evidence}
            return Finding(
                kind=found[0],
                severity=Severity.WARNING,
                subject=step.subject(port),
                ports=wiring.ends(port),
                began_at=own.began_at if own else step.now,
                summary=f"{wiring.link_name(port)} still {found[1]}",
                cause=own.cause if own else "The repair did not fix the fault.",
                remedies=own.remedies if own else at_port(wiring, port, Verb.REPLACE_CABLE),
                failed_repairs=own.failed_repairs if own else 0,
                evidence={"receiver": str(wiring.ports[port]), **kept},
                harm=TrafficEffect((wiring.link_of.item(port),)),
            )
        return None


def _is_old_flap(step: Step, trial: _Trial, finding: Finding) -> bool:
    """Whether a flap's downs all predate the repair, and so say nothing about it."""
    if finding.kind is not Kind.FLAP or trial.has_failed:
        return False
    ports = [port for port in finding.ports if port in trial.healthy]
    return bool(ports and step.down_log.disturbed_at[ports].max() <= trial.settled_at)


def _is_idle(step: Step, port: int, within: float) -> bool:
    """Whether a link has sent nothing for that long. False if its traffic is not measured."""
    placement, ends = step.placement, list(step.wiring.ends(port))
    is_measured = placement.measured_at[ends].max() > -np.inf
    return bool(is_measured and placement.busy_at[ends].max() < step.now - within)


def _with_earlier_downs(trial: _Trial, finding: Finding) -> Finding:
    """Say how often a link flapped before, since a repair starts its count again."""
    is_flap = finding.kind is Kind.FLAP and trial.is_marked
    if not (downs := is_flap and trial.downs.get(finding.ports[0])):
        return finding
    before = "once" if downs == 1 else f"{downs:,} times"
    summary = _DOWNS.sub(rf"\g<0> since it was repaired, and {before} before", finding.summary, 1)
    evidence = {**finding.evidence, "downs_before_repair": downs}
    return replace(finding, summary=summary, evidence=evidence)


def _with_next_step(step: Step, trial: _Trial, finding: Finding, is_poor: bool) -> Finding:
    """Keep the diagnosis unless the light gives a new one, and go on from what was tried."""
    if not (trial.is_physical and is_hardware_fault(finding)):
        return finding
    lead, diagnosis = trial.lead, finding.evidence.get("diagnosis")
    before = lead.evidence.get("diagnosis") if lead else None
    if lead and before and is_poor and diagnosis == Cause.LOOSE_MODULE:  # Baselines are new.
        kept = {x: lead.evidence[x] for x in _DIAGNOSIS if x in lead.evidence}
        finding = replace(finding, cause=lead.cause, evidence={**finding.evidence, **kept})
    elif diagnosis and diagnosis != (before or Cause.LOOSE_MODULE):
        return finding  # Another cause, whose own first step has not been tried.
    if not trial.failures:
        return finding
    remedies = (next_step(step.wiring, finding, trial.failures),)
    return replace(
        finding, severity=Severity.WARNING, remedies=remedies, failed_repairs=trial.failures
    )
