"""A whole run of the engine, summed up: each incident at its worst."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch
from fabwatch.model.estimate import NOTHING
from fabwatch.model.finding import Finding, Kind
from fabwatch.model.incident import Impact, Incident
from fabwatch.model.snapshot import Inputs, JobCost, Snapshot
from fabwatch.model.topology import Port
from fabwatch.model.units import iso_time

_NEAR_ITS_WORST = 0.9


@dataclass(slots=True)
class Analysis:
    start: float
    last: Snapshot
    incidents: dict[int, Incident] = field(default_factory=dict)
    jobs: dict[tuple[str, float | None], JobCost] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        wiring = self.last.wiring
        jobs: dict[str, JobCost] = {}
        for job in self.jobs.values():  # A requeued job is listed once.
            earlier = jobs[job.name].gpu_hours_lost if job.name in jobs else NOTHING
            jobs[job.name] = replace(job, gpu_hours_lost=job.gpu_hours_lost + earlier)
        return {
            "start": iso_time(self.start),
            "end": iso_time(self.last.time),
            "ports": int(np.count_nonzero(wiring.current)),
            "links": len(wiring.links),
            "incidents": [each.to_json() for each in sorted(self.incidents.values(), key=_cost)],
            "jobs": [
                {"job": x.name, "gpus": x.gpus, "gpu_hours_lost": x.gpu_hours_lost.to_json()}
                for x in sorted(jobs.values(), key=lambda job: -job.gpu_hours_lost.expected)
            ],
            "gpu_hours_lost": self.last.gpu_hours_lost.to_json(),
        }


def analyse(engine: Engine, steps: Iterable[tuple[float, list[Batch]]], inputs: Inputs) -> Analysis:
    analysis = None
    for now, batches in steps:
        snapshot, events = engine.step(now, batches, inputs)
        analysis = analysis or Analysis(now, snapshot)
        analysis.last = snapshot
        analysis.jobs |= {(job.name, job.start): job for job in snapshot.jobs}
        for incident in (*snapshot.incidents, *(event.incident for event in events)):
            earlier = analysis.incidents.get(incident.id, incident)
            analysis.incidents[incident.id] = _at_its_worst(earlier, incident)
    assert analysis
    return analysis


def _cost(incident: Incident) -> tuple[float, ...]:
    return replace(incident, impact=replace(incident.impact, gpus_lost=NOTHING)).urgency


def _at_its_worst(earlier: Incident, now: Incident) -> Incident:
    old, new = earlier.impact, now.impact
    peak = new if _weight(new) >= _weight(old) else old
    # A fault that is fading should still be described as it was, but a flap's count only grows.
    fading = new.utilization_loss.expected < _NEAR_ITS_WORST * old.utilization_loss.expected
    findings: dict[Kind, Finding] = {finding.kind: finding for finding in earlier.findings}
    for finding in now.findings:
        known = findings.get(finding.kind, finding)
        same = finding.rank == known.rank and (not fading or finding.kind is not Kind.CONGESTION)
        findings[finding.kind] = finding if finding.rank < known.rank or same else known
    ordered = tuple(sorted(findings.values(), key=lambda finding: finding.rank))
    describes = now if any(ordered[0] is finding for finding in now.findings) else earlier
    return replace(
        now,
        severity=max(earlier.severity, now.severity, key=lambda severity: severity.level),
        ports=describes.ports,
        affected_ports=describes.affected_ports,
        findings=ordered,
        impact=replace(
            peak,
            gpus_at_risk=max(old.gpus_at_risk, new.gpus_at_risk),
            jobs=tuple(dict.fromkeys((*peak.jobs, *old.jobs, *new.jobs))),
            gpus_lost=new.gpus_lost,
            gpu_hours_lost=new.gpu_hours_lost,
        ),
    )


def _weight(impact: Impact) -> tuple[float, ...]:
    return impact.utilization_loss.expected, impact.utilization_loss.high, impact.gpus_at_risk


def mismatches(ports: Sequence[Port], inputs: Inputs, start: float, end: float) -> Iterator[str]:
    """Files that do not fit together would otherwise look like a fabric with nothing to lose."""
    traced = {port[:2] for port in ports}
    planned = [port for link in inputs.plan.links for port in link[:2]] if inputs.plan else []
    if planned and not any(port[:2] in traced for port in planned):
        yield f"no port of the topology (such as {planned[0]}) is in the trace (such as {ports[0]})"
    nodes = {port.node for port in (*ports, *planned)}
    jobs = inputs.jobs or ()
    during = [job for job in jobs if (job.start or start) <= end and (job.end or end) >= start]
    if jobs and not during:
        yield "no job ran during the trace"
    if lost := [
        x.name
        for x in during
        if not any(n in nodes or n.partition(".")[0] in nodes for n in x.nodes)
    ]:
        yield f"no host of these jobs is in the trace or the topology: {', '.join(lost[:10])}"
