"""A whole run of the engine, summed up: each incident at its worst."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch
from fabwatch.model.estimate import NOTHING
from fabwatch.model.finding import Finding, Kind, Severity
from fabwatch.model.incident import Impact, Incident
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs, JobCost, Snapshot
from fabwatch.model.units import iso_time
from fabwatch.outliers import find_outliers

_NEAR_ITS_WORST = 0.8


@dataclass(frozen=True, slots=True)
class Analysis:
    start: float
    last: Snapshot
    incidents: tuple[Incident, ...]  # The costliest first.
    jobs: tuple[JobCost, ...]

    def to_json(self) -> dict[str, Any]:
        wiring = self.last.wiring
        jobs: dict[str, JobCost] = {}
        for job in self.jobs:  # A requeued job is listed once.
            earlier = jobs[job.name].gpu_hours_lost if job.name in jobs else NOTHING
            jobs[job.name] = replace(job, gpu_hours_lost=job.gpu_hours_lost + earlier)
        return {
            "start": iso_time(self.start),
            "end": iso_time(self.last.time),
            "ports": int(np.count_nonzero(wiring.current)),
            "links": len(wiring.links),
            "incidents": [incident.to_json() for incident in self.incidents],
            "jobs": [
                {"job": x.name, "gpus": x.gpus, "gpu_hours_lost": x.gpu_hours_lost.to_json()}
                for x in sorted(jobs.values(), key=lambda job: -job.gpu_hours_lost.expected)
            ],
            "gpu_hours_lost": self.last.gpu_hours_lost.to_json(),
        }


def analyse(
    rules: Rules,
    engine: Engine,
    steps: Iterable[tuple[float, list[Batch]]],
    inputs: Inputs,
    each_step: Callable[[Snapshot], None] = lambda snapshot: None,
) -> Analysis:
    stories: dict[int, _Story] = {}
    jobs: dict[tuple[str, float | None], JobCost] = {}
    start, last = 0.0, None
    for now, batches in steps:
        snapshot, events = engine.step(now, batches, inputs)
        each_step(snapshot)
        if last is None:
            start = now
        elif snapshot.profiles is not last.profiles:
            inputs = replace(inputs, outliers=find_outliers(rules.outlier, snapshot))
        jobs |= {(job.name, job.start): job for job in snapshot.jobs}
        ended = [event.incident for event in events if event.incident.resolved_at is not None]
        for incident in (*snapshot.incidents, *ended):
            story = stories[incident.id] = stories.get(incident.id) or _Story(incident)
            story.add(incident, now - last.time if last else 0)
            if incident.merged_into is not None:
                del stories[incident.id]
        last = snapshot
    assert last
    incidents = sorted((story.summed_up() for story in stories.values()), key=_cost)
    return Analysis(start, last, tuple(incidents), tuple(jobs.values()))


class _Story:
    """One incident's life."""

    def __init__(self, incident: Incident) -> None:
        self._latest, self._severity, self._peak = incident, incident.severity, incident.impact
        self._jobs: dict[str, None] = {}
        self._at_risk = 0
        self._told: dict[Kind, tuple[Finding, Incident]] = {}
        self._worst: dict[tuple[int, int], float] = {}
        self._led_for: Counter[tuple[int, int]] = Counter()

    def add(self, incident: Incident, seconds: float) -> None:
        impact, self._latest = incident.impact, incident
        self._severity = max(self._severity, incident.severity, key=lambda each: each.level)
        self._peak = max(impact, self._peak, key=_weight)
        self._jobs |= dict.fromkeys(impact.jobs)
        self._at_risk = max(self._at_risk, impact.gpus_at_risk)
        self._led_for[incident.lead.rank] += round(seconds * 1000) * (incident.cleared_at is None)
        for finding in incident.findings:
            # The latest tells how long it lasted, unless the fault was already fading by then.
            worst = self._worst[finding.rank] = max(
                finding.magnitude, self._worst.get(finding.rank, 0)
            )
            told, _ = self._told.get(finding.kind, (finding, incident))
            if finding.rank <= told.rank and finding.magnitude >= _NEAR_ITS_WORST * worst:
                self._told[finding.kind] = finding, incident

    def summed_up(self) -> Incident:
        """Among its warnings, the one that led it for longest names it."""

        def order(told: tuple[Finding, Incident]) -> tuple[object, ...]:
            finding = told[0]
            return finding.severity is Severity.INFO, -self._led_for[finding.rank], finding.rank

        ordered = sorted(self._told.values(), key=order)
        then, now = ordered[0][1], self._latest.impact
        return replace(
            self._latest,
            severity=self._severity,
            ports=then.ports,
            affected_ports=then.affected_ports,
            findings=tuple(finding for finding, _ in ordered),
            impact=replace(
                self._peak,
                gpus_at_risk=self._at_risk,
                jobs=tuple(dict.fromkeys((*self._peak.jobs, *self._jobs))),
                gpus_lost=now.gpus_lost,
                gpu_hours_lost=now.gpu_hours_lost,
            ),
        )


def _cost(incident: Incident) -> tuple[float, ...]:
    return replace(incident, impact=replace(incident.impact, gpus_lost=NOTHING)).urgency


def _weight(impact: Impact) -> tuple[float, ...]:
    return impact.utilization_loss.expected, impact.utilization_loss.high, impact.gpus_at_risk
