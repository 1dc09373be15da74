"""Runs the engine over recorded data, and summarises each incident at its worst."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NotRequired

import numpy as np

from fabwatch.engine.engine import Engine
from fabwatch.engine.ingest.bad_readings import BadReason
from fabwatch.ml.outliers import WatchList
from fabwatch.model.api import GapJson
from fabwatch.model.batch import Batch
from fabwatch.model.cost import TotalCostJson, added
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.incident import Impact, Incident, IncidentJson
from fabwatch.model.job import RunKey
from fabwatch.model.json_types import rounded_known
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.run import Bounce, Run, VerdictJson, worst_verdict
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.wiring import NO_PEER
from fabwatch.offline.coverage import Coverage
from fabwatch.offline.verdict import OutcomeJson, gaps_among, verdict_json
from fabwatch.report.job_log.verdict import LogVerdictJson
from fabwatch.util.units import iso_time, list_some, plural

_NEAR_ITS_WORST = 0.8


class JobSummaryJson(TotalCostJson, VerdictJson):
    job: str
    title: str | None
    gpus: int


class SummaryJson(TotalCostJson):
    start: str
    end: str
    ports: int
    links: int
    incidents: list[IncidentJson]
    jobs: list[JobSummaryJson]
    gpu_hours_stranded: float
    bad_readings: dict[str, dict[str, int]]  # By source and reason.


class AnalysisVerdictJson(OutcomeJson):
    cannot_show: list[GapJson]


class JobLogJson(LogVerdictJson):
    files: list[str]
    agrees: bool  # A trace or a system's log shows that a suspect's link went down.


class AnalysisJson(SummaryJson, AnalysisVerdictJson):
    """What `fabwatch analyze --json` prints."""

    warnings: list[str]
    events: NotRequired[list[dict[str, Any]]]
    job_log: NotRequired[JobLogJson]
    other_job_logs: NotRequired[list[JobLogJson]]


@dataclass(frozen=True, slots=True)
class Analysis:
    start: float
    last: Snapshot
    incidents: tuple[Incident, ...]  # The costliest first.
    jobs: tuple[Run, ...]
    bounces: tuple[Bounce, ...]

    def down_links(self) -> list[str]:
        last = self.last
        return [last.wiring.link_name(x) for x in last.down_links if not last.rules.ignores((x,))]

    def warnings(self) -> Iterator[str]:
        wiring = self.last.wiring
        yield from self.last.rules.unmatched()
        if ignored := self.last.ignored_links:
            yield f"overrides ignore {plural(len(ignored), 'link')}, whose faults are not listed"
        if self.incidents and len(wiring.nodes) > 1 and (wiring.peer == NO_PEER).all():
            yield (
                "no cabling is known, so a link's fault is listed for each end, and a host's reboot"
                " can look like flaps at its switches; give --topology"
            )

    def verdict(self, coverage: Coverage, warnings: Iterable[str]) -> AnalysisVerdictJson:
        cannot_show = list(coverage.cannot_show(self.last, self.last.time - self.start))
        reasons = [x.lead.summary for x in self.incidents if x.kind.traits.blind_spot]
        reasons += gaps_among(warnings)
        unseen = {each["kind"] for each in cannot_show}
        if basic := [kind for kind in Kind if kind.traits.basic and kind in unseen]:
            reasons.insert(0, f"the input cannot show {', '.join(basic)}")
        if names := self.down_links():
            reasons.append(f"it ends with {list_some(names)} down or not Active")
        if ports := sum(x.get(BadReason.UNCONFIRMED, 0) for x in self.last.bad_readings.values()):
            reasons.append(f"it ends with downs on {plural(ports, 'port')} that no other end saw")
        if not np.any(self.last.working_gbps > 0):
            reasons.append("no link is up")
        faults = (x for x in self.incidents if not x.kind.traits.blind_spot)
        has_faults = any(each.severity is not Severity.INFO for each in faults)
        return {**verdict_json(has_faults, reasons), "cannot_show": cannot_show}

    def to_json(self) -> SummaryJson:
        wiring = self.last.wiring
        runs: dict[str, list[Run]] = {}
        for run in self.jobs:  # A requeued job is listed once.
            runs.setdefault(run.job.name, []).append(run)
        jobs, whole = map(_job_json, runs.values()), self.last.impact
        return {
            "start": iso_time(self.start),
            "end": iso_time(self.last.time),
            "ports": int(np.count_nonzero(wiring.current)),
            "links": len(wiring.links),
            "incidents": [incident.to_json() for incident in self.incidents],
            "jobs": sorted(jobs, key=lambda job: -job["gpu_hours_lost"]["expected"]),
            **whole.cost.total_json(),
            "gpu_hours_stranded": rounded_known(whole.gpu_hours_stranded, 7),
            "bad_readings": {name: dict(x) for name, x in self.last.bad_readings.items()},
        }


def _job_json(runs: list[Run]) -> JobSummaryJson:
    last = runs[-1]
    hours = reduce(added, (run.cost.hours_by_waste for run in runs))
    return {
        "job": last.job.name,
        "title": last.job.title,
        "gpus": last.job.gpus,
        **replace(last.cost, hours_by_waste=hours).total_json(),
        **worst_verdict([run.verdict.to_json() for run in runs]),
    }


def run_analysis(
    rules: Rules,
    engine: Engine,
    steps: Iterable[tuple[float, list[Batch]]],
    inputs: Inputs,
    each_step: Callable[[Snapshot], None] = lambda snapshot: None,
) -> Analysis:
    """Run the engine over `steps`. `inputs.paces` has every measurement, in time order."""
    summaries: dict[int, _IncidentSummary] = {}
    jobs: dict[RunKey, Run] = {}
    bounces: list[Bounce] = []
    start, last, watch_list = 0.0, None, WatchList(rules.outlier)
    paces, sent = inputs.paces, 0
    for now, batches in steps:
        due = bisect_right(paces, now, sent, key=lambda pace: pace.time)
        if inputs.paces or due > sent:
            inputs, sent = replace(inputs, paces=paces[sent:due]), due
        snapshot, events = engine.step(now, batches, inputs)
        each_step(snapshot)
        if last is None:
            start = now
        elif snapshot.profiles is not last.profiles:
            watch_list.compare(snapshot)
            inputs = replace(inputs, outliers=watch_list.outliers)
        jobs |= {run.job.key: run for run in snapshot.jobs}
        bounces += snapshot.bounces
        ended = [event.incident for event in events if event.incident.resolved_at is not None]
        for incident in (*snapshot.incidents, *ended):
            if incident.id not in summaries:
                summaries[incident.id] = _IncidentSummary(incident)
            summaries[incident.id].add(incident, now - last.time if last else 0)
            if incident.merged_into is not None:
                del summaries[incident.id]
        last = snapshot
    assert last
    incidents = sorted((summary.result(start) for summary in summaries.values()), key=_cost)
    return Analysis(start, last, tuple(incidents), tuple(jobs.values()), tuple(bounces))


class _IncidentSummary:
    """Accumulates one incident over all steps."""

    def __init__(self, incident: Incident) -> None:
        self._latest, self._severity, self._peak = incident, incident.severity, incident.impact
        self._jobs: dict[str, None] = {}
        self._at_risk = 0
        self._findings: dict[Kind, tuple[Finding, Incident]] = {}
        self._worst: dict[tuple[tuple[int, int], bool], float] = {}
        self._led_for: Counter[tuple[int, int]] = Counter()

    def add(self, incident: Incident, seconds: float) -> None:
        impact, self._latest = incident.impact, incident
        self._severity = max(self._severity, incident.severity, key=lambda each: each.level)
        self._peak = max(impact, self._peak, key=_weight)
        self._jobs |= dict.fromkeys(impact.jobs)
        self._at_risk = max(self._at_risk, impact.gpus_at_risk)
        self._led_for[incident.lead.rank] += round(seconds * 1000) * (incident.cleared_at is None)
        for finding in incident.findings:
            # Keep the latest finding, which has the whole duration, unless the fault was fading.
            # A group's magnitude is its size, so it does not compare with one link's.
            is_group = len(finding.members) > 1
            key = finding.rank, is_group
            worst = self._worst[key] = max(finding.magnitude, self._worst.get(key, 0))
            kept, _ = self._findings.setdefault(finding.kind, (finding, incident))
            is_as_bad = (finding.rank, not is_group) <= (kept.rank, len(kept.members) <= 1)
            if is_as_bad and finding.magnitude >= _NEAR_ITS_WORST * worst:
                self._findings[finding.kind] = finding, incident

    def result(self, start: float) -> Incident:
        """Return the incident, led by the warning that led it for longest.

        Nothing is known of the time before `start`, so no onset is put there.
        """

        def order(pair: tuple[Finding, Incident]) -> tuple[object, ...]:
            finding = pair[0]
            return finding.severity is Severity.INFO, -self._led_for[finding.rank], finding.rank

        ordered = sorted(self._findings.values(), key=order)
        then, now = ordered[0][1], self._latest.impact
        lead, *others = (finding for finding, _ in ordered)
        flap = next(
            (x for x in others if x.kind is Kind.FLAP and x.severity is not Severity.INFO), None
        )
        if lead.is_back_up and flap and (downs := flap.evidence.get("downs")):
            # The outage is over, but a link that flaps still needs its repair.
            summary = f"{lead.summary}, and went down {plural(downs, 'time')}"
            lead = replace(lead, summary=summary, is_back_up=False)
            lead = replace(lead, remedies=flap.remedies, caution=flap.caution)
        return replace(
            self._latest,
            severity=self._severity,
            began_at=max(self._latest.began_at, min(start, self._latest.opened_at)),
            ports=then.ports,
            affected_ports=then.affected_ports,
            findings=(lead, *others),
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
