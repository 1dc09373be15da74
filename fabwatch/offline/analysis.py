"""A whole run of the engine, summed up: each incident at its worst."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from fabwatch.engine.engine import Engine
from fabwatch.ml.outliers import WatchList
from fabwatch.model.batch import Batch
from fabwatch.model.cost import added
from fabwatch.model.finding import Finding, Kind, Severity
from fabwatch.model.incident import Impact, Incident
from fabwatch.model.job import RunKey
from fabwatch.model.rules import Rules
from fabwatch.model.run import Run, verdict_on
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.wiring import NO_PEER
from fabwatch.offline.coverage import BASIC_KINDS, Coverage
from fabwatch.offline.verdict import gaps_among, verdict_json
from fabwatch.util.units import iso_time, list_some

_NEAR_ITS_WORST = 0.8
_TOTALS = ("gpu_hours_lost", "gpu_hours_lost_to", "money")


@dataclass(frozen=True, slots=True)
class Analysis:
    start: float
    last: Snapshot
    incidents: tuple[Incident, ...]  # The costliest first.
    jobs: tuple[Run, ...]

    def doubts(self) -> Iterator[str]:
        wiring = self.last.wiring
        if self.incidents and len(wiring.nodes) > 1 and (wiring.peer == NO_PEER).all():
            yield (
                "no cabling is known, so a link's fault is listed for each end, and a host's reboot"
                " can look like flaps at its switches; give --topology"
            )

    def blind_spots(self) -> list[str]:
        """Nodes that fell silent, and counters that are full."""
        return [x.lead.summary for x in self.incidents if x.lead.kind is Kind.SOURCE_DOWN]

    def verdict(self, coverage: Coverage, warnings: Iterable[str]) -> dict[str, Any]:
        cannot_show = list(coverage.cannot_show(self.last, self.last.time - self.start))
        doubts = [*self.blind_spots(), *gaps_among(warnings)]
        if basic := [each["kind"] for each in cannot_show if each["kind"] in BASIC_KINDS]:
            doubts.insert(0, f"the input cannot show {', '.join(basic)}")
        if names := [self.last.wiring.link_name(link) for link in self.last.down_links]:
            doubts.append(f"it ends with {list_some(names)} down or not Active")
        if not np.any(self.last.working_gbps > 0):
            doubts.append("no link is up")
        faults = (x for x in self.incidents if x.lead.kind is not Kind.SOURCE_DOWN)
        has_faults = any(each.severity is not Severity.INFO for each in faults)
        return verdict_json(has_faults, doubts) | {"cannot_show": cannot_show}

    def to_json(self) -> dict[str, Any]:
        wiring = self.last.wiring
        runs: dict[str, list[Run]] = {}
        for run in self.jobs:  # A requeued job is listed once.
            runs.setdefault(run.job.name, []).append(run)
        jobs, whole = map(_job_json, runs.values()), self.last.impact.to_json()
        return {
            "start": iso_time(self.start),
            "end": iso_time(self.last.time),
            "ports": int(np.count_nonzero(wiring.current)),
            "links": len(wiring.links),
            "incidents": [incident.to_json() for incident in self.incidents],
            "jobs": sorted(jobs, key=lambda job: -job["gpu_hours_lost"]["expected"]),
            **{name: whole[name] for name in (*_TOTALS, "gpu_hours_stranded")},
        }


def _job_json(runs: list[Run]) -> dict[str, Any]:
    last = runs[-1]
    hours = reduce(added, (run.cost.hours_by_waste for run in runs))
    cost = replace(last.cost, hours_by_waste=hours).to_json()
    return {
        "job": last.job.name,
        "title": last.job.title,
        "gpus": last.job.gpus,
        **{name: cost[name] for name in _TOTALS},
        **verdict_on(runs),
    }


def run_analysis(
    rules: Rules,
    engine: Engine,
    steps: Iterable[tuple[float, list[Batch]]],
    inputs: Inputs,
    each_step: Callable[[Snapshot], None] = lambda snapshot: None,
) -> Analysis:
    """`inputs` has all the paces, in time order."""
    stories: dict[int, _Story] = {}
    jobs: dict[RunKey, Run] = {}
    start, last, watch_list = 0.0, None, WatchList(rules.outlier)
    paces, told = inputs.paces, 0
    for now, batches in steps:
        due = bisect_right(paces, now, told, key=lambda pace: pace.time)
        if inputs.paces or due > told:
            inputs, told = replace(inputs, paces=paces[told:due]), due
        snapshot, events = engine.step(now, batches, inputs)
        each_step(snapshot)
        if last is None:
            start = now
        elif snapshot.profiles is not last.profiles:
            watch_list.compare(snapshot)
            inputs = replace(inputs, outliers=watch_list.outliers)
        jobs |= {run.job.key: run for run in snapshot.jobs}
        ended = [event.incident for event in events if event.incident.resolved_at is not None]
        for incident in (*snapshot.incidents, *ended):
            story = stories[incident.id] = stories.get(incident.id) or _Story(incident)
            story.add(incident, now - last.time if last else 0)
            if incident.merged_into is not None:
                del stories[incident.id]
        last = snapshot
    assert last
    incidents = sorted((story.summed_up(start) for story in stories.values()), key=_cost)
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
            told, _ = self._told.setdefault(finding.kind, (finding, incident))
            if finding.rank <= told.rank and finding.magnitude >= _NEAR_ITS_WORST * worst:
                self._told[finding.kind] = finding, incident

    def summed_up(self, start: float) -> Incident:
        """Among its warnings, the one that led it for longest names it.

        Nothing is known of the time before `start`, so no onset is put there.
        """

        def order(told: tuple[Finding, Incident]) -> tuple[object, ...]:
            finding = told[0]
            return finding.severity is Severity.INFO, -self._led_for[finding.rank], finding.rank

        ordered = sorted(self._told.values(), key=order)
        then, now = ordered[0][1], self._latest.impact
        return replace(
            self._latest,
            severity=self._severity,
            began_at=max(self._latest.began_at, min(start, self._latest.opened_at)),
            ports=then.ports,
            affected_ports=then.affected_ports,
            findings=tuple(finding for finding, _ in ordered),
            impact=replace(
                self._peak.with_totals(now),
                gpus_at_risk=self._at_risk,
                jobs=tuple(dict.fromkeys((*self._peak.jobs, *self._jobs))),
            ),
        )


def _cost(incident: Incident) -> tuple[float, ...]:
    return replace(incident, impact=incident.impact.ended()).urgency


def _weight(impact: Impact) -> tuple[float, ...]:
    return impact.utilization_loss.expected, impact.utilization_loss.high, impact.gpus_at_risk
