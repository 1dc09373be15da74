"""Records what happened on each job's links, and how much of that fabwatch could see."""

import math
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.impact.cost.accounts import JobAccount
from fabwatch.engine.impact.cost.pricing import Pricing
from fabwatch.engine.impact.jobs.downs import why_uncertain
from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.step import Step
from fabwatch.model.cost import Cost
from fabwatch.model.estimate import NOTHING
from fabwatch.model.finding import Finding
from fabwatch.model.incident import Incident
from fabwatch.model.job import RunKey
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.run import TOO_BLIND, Bounce, Culprit, Exposure, Run
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Port, link_name
from fabwatch.util.arrays import Doubles, Indices, has_nan, is_in, largest, which
from fabwatch.util.units import MINUTE, list_some

MAX_FINISHED = 2000  # In memory. The store has the rest.
_DOWN_COUNTERS = ("link_downs", "link_transitions")
_TRUNKS_TRACED = 32  # Each costs a search of the fabric.
# Counters still show the downs in a gap, so one this short does not count as blind time.
_MAX_BRIDGED_GAP = 5 * MINUTE
# A job's verdict stands even if these parts fail.
_NOT_NEEDED = {"advice", "totals", "jobs", "fabric changes", "master changes", "incident log"}


@dataclass(slots=True)
class _JobRecord:
    watched_from: float
    watched_until: float
    blind_seconds: float = 0.0  # In the gaps that are over.
    blind: bool = False  # Now, or as the job ended.
    blind_since: float | None = None  # The start of a gap that is not over.
    excused_seconds: float = 0.0  # In which maintenance kept a fault from being priced.
    excused: bool = False  # Now, or as the job ended.
    exposures: dict[str, Exposure] = field(default_factory=dict)  # By incident and subject.
    worst_link: tuple[Port, ...] = ()  # The one that has cost the job most.
    blackholes: set[int] = field(default_factory=set)  # Incidents whose routes lost its packets.
    # Only checkpoints from before `exposures` existed have these:
    incidents: dict[int, Incident] = field(default_factory=dict)
    bounces: dict[str, Bounce] = field(default_factory=dict)
    killed_by: int | None = None


class JobTimeline(Part):
    def __init__(self, rules: Rules, pricing: Pricing) -> None:
        self._rules, self._pricing = rules, pricing
        self._records: dict[RunKey, _JobRecord] = {}
        self._began: float | None = None
        self._finished: deque[Run] = deque(maxlen=MAX_FINISHED)
        self.runs: tuple[Run, ...] = ()  # Running and recently ended jobs.
        self.finished: tuple[Run, ...] = ()

    def sync_state(self, codec: StateCodec) -> None:
        self._began = codec.value("began", float | None, self._began)
        self._records = codec.pairs("pages", RunKey, _JobRecord, self._records)

    def update(self, step: Step, worked_on_until: Doubles, incidents: Iterable[Incident]) -> None:
        """Update each job's record. `incidents` are unresolved, or were resolved just now."""
        self._began, pricing = self._began or step.now, self._pricing
        if gone := [x for x in self.runs if x.job.key not in pricing.jobs and x.job.nodes]:
            self._finished += gone
            self.finished = tuple(self._finished)
        before, self._records = self._records, {}
        for key, job in pricing.jobs.items():
            start = max(self._began, job.placed.job.start or job.placed.first_seen)
            self._records[key] = before.get(key) or _JobRecord(start, start)
        if self._records:
            self._record_incidents(step, incidents)
            self._record_coverage(step)
            self._record_maintenance(step, worked_on_until)
        self.runs = tuple(self._run(step, job) for job in pricing.jobs.values())

    def _record_incidents(self, step: Step, incidents: Iterable[Incident]) -> None:
        live: dict[RunKey, dict[str, Exposure]] = {}
        merged, accounts = dict[int, int](), self._pricing.incidents
        for incident in incidents:
            if incident.merged_into is not None:
                merged[incident.id] = incident.merged_into
            elif incident.resolved_at is None and (account := accounts.get(incident.id)):
                # An incident may stand for many links. A job lists only those that it crosses.
                harms = set(map(id, account.harms))
                for finding in [x for each in incident.findings for x in each.members or (each,)]:
                    if id(finding.harm) in harms:
                        self._expose(step, incident, finding, live)
        for run, record in self._records.items():
            found, job = live.get(run, {}), self._pricing.jobs[run]
            while record.incidents:
                _, old = record.incidents.popitem()
                links = step.wiring.link_of[list(old.lead.ports)].tolist()
                is_own = any(job.placed in step.placement.traffic.crossing(x) for x in links)
                if is_own and all(each.incident != old.id for each in found.values()):
                    exposure = Exposure.from_finding(old, old.lead, old.ports)
                    record.exposures[_key(old.id, old.lead)] = exposure
            for key in [x for x in record.exposures if x not in found]:
                each = record.exposures[key]
                if each.began_at > job.placed.ended and not _lost_any(job, each.ports):
                    del record.exposures[key]  # The scheduler reported its end late.
                    continue
                if each.cleared_at is None:
                    out = any(step.wiring.ports[x] in each.ports for x in step.readings.isolated)
                    each = each._replace(cleared_at=step.now, is_isolated=out)
                    record.exposures[key] = each
                if whole := merged.get(each.incident):
                    del record.exposures[key]
                    moved = f"{whole} {key.partition(' ')[2]}"
                    record.exposures[moved] = each._replace(incident=whole)
            record.exposures |= found

    def _expose(
        self,
        step: Step,
        incident: Incident,
        finding: Finding,
        live: dict[RunKey, dict[str, Exposure]],
    ) -> None:
        for job, ports in _crossed(step, self._pricing, finding).items():
            found = live.setdefault(run := job.placed.job.key, {})
            if finding.affected_ports and finding.cut_off:
                self._records[run].blackholes.add(incident.id)
            if (key := _key(incident.id, finding)) not in found:
                found[key] = Exposure.from_finding(incident, finding, ports)

    def _record_coverage(self, step: Step) -> None:
        now, unseen = step.now, _unseen_jobs(step)
        counts_downs = bool(step.readings.counters.keys() & _DOWN_COUNTERS)
        bridged = max(_MAX_BRIDGED_GAP * counts_downs, GAP_INTERVALS * step.interval)
        for key, job in self._pricing.jobs.items():
            record, ended = self._records[key], job.placed.ended
            until = min(ended, now)
            was_away = record.watched_until < min(until, self._pricing.uptime.since)
            # A source that fell silent just before the end is missed only some intervals later.
            missed_by = job.placed.ended_by + (GAP_INTERVALS + 1) * step.interval
            is_due = until > record.watched_until or now <= missed_by
            is_unseen = job.placed in unseen
            if record.blind_since is None and is_due:
                record.blind = is_unseen or was_away
                record.blind_since = record.watched_until if record.blind else None
            if record.blind_since is not None and not is_unseen:
                is_long = now - record.blind_since > bridged
                record.blind_seconds += max(0, until - record.blind_since) * is_long
                record.blind, record.blind_since = is_long and ended <= now, None
            record.watched_until = until

    def _record_maintenance(self, step: Step, worked_on_until: Doubles) -> None:
        is_worked_on = step.findings and largest(worked_on_until) >= step.now
        excused = {
            job
            for each in (step.findings if is_worked_on else ())
            if each.harm and each.harm.since is not None and each.scope
            if worked_on_until[list(each.scope)].min() >= step.now
            for job in _crossed(step, self._pricing, each)
        }
        for key, job in self._pricing.jobs.items():
            if job.runs(step.now):
                record = self._records[key]
                record.excused = job in excused
                record.excused_seconds += self._pricing.uptime.elapsed * record.excused

    def _run(self, step: Step, job: JobAccount) -> Run:
        placed, record = job.placed, self._records[job.placed.job.key]
        running, loss = job.runs(step.now), job.loss
        if job.harm_by_link and (job.slowdowns or job.interruptions):
            link = max(sorted(job.harm_by_link), key=job.harm_by_link.__getitem__)
            record.worst_link = step.wiring.end_ports(link)
        exposures = _with_costs(job, record.exposures.values()) if record.exposures else ()
        bounces = {**record.bounces, **job.bounces} if record.bounces else job.bounces
        unsure = why_uncertain(self._rules, step, placed, job.downs.values(), job.signs)
        watched = max(0, record.watched_until - record.watched_from)
        if record.excused or record.excused_seconds > TOO_BLIND * watched:
            unsure = unsure or "a fault on its links came in a maintenance window, and has no price"
        cuts = (
            [x for x in exposures if x.incident in record.blackholes] if record.blackholes else ()
        )
        if cuts:
            unsure = unsure or f"it may have taken a wrong route: {cuts[0].summary}"
        # A job that nothing touched lost nothing, even if it was charged before its end was known.
        hours = job.hours if running or exposures or bounces or job.downs else {}
        if running and step.failures and (failed := sorted(set(step.failures) - _NOT_NEEDED)):
            unsure = f"a part of fabwatch is failing: {list_some(failed)}"
        gap = 0 if record.blind_since is None else max(0, record.watched_until - record.blind_since)
        return Run(
            job=placed.job,
            ended=None if running else placed.ended,
            profile=placed.workload.name,
            hosts=placed.hosts,
            unmatched=placed.unmatched,
            stale=running and step.inputs.jobs_stale,
            utilization_loss=loss if running else NOTHING,
            recent_loss=job.recent_loss if running else NOTHING,
            cost=Cost(loss * (placed.job.gpus * running), hours, self._rules.impact.price),
            observed=job.observed,
            exposures=exposures,
            bounces=tuple(bounces.values()),
            killed_by=_killed_by(job, record, exposures),
            slowed_by=_slowed_by(record.worst_link, exposures),
            doubt=unsure,
            cabled=placed not in step.placement.traffic.uncabled,
            watched_from=record.watched_from,
            watched_seconds=watched,
            blind_seconds=record.blind_seconds + gap,
            blind_at_last=record.blind,
        )


def _unseen_jobs(step: Step) -> set[PlacedJob]:
    """Return the jobs that cross a link which could go down unnoticed."""
    wiring, readings, traffic = step.wiring, step.readings, step.placement.traffic
    if not (unseen := _blind_ports(step)).size:
        return set()
    unseen = unseen[is_in(wiring.far[unseen], unseen) & wiring.current[unseen]]
    unseen = unseen[readings.working_gbps[unseen] > 0]
    on_hosts = unseen[wiring.on_host[unseen] & ~wiring.inside_host[unseen]]
    hosts = set(wiring.node_of[on_hosts].tolist())
    jobs = {x for host in hosts & traffic.on_host.keys() for x in traffic.on_host[host]}
    if (trunks := unseen[traffic.paths.is_trunk[unseen]]).size:
        leaves = set(wiring.node_of[trunks].tolist()) & traffic.on_leaf.keys()
        jobs.update(x for leaf in leaves for x in traffic.on_leaf[leaf])
        traced = wiring.link_of[trunks[:: math.ceil(len(trunks) / _TRUNKS_TRACED)]]
        jobs.update(x for link in traced.tolist() for x in traffic.crossing(link))
    return {placed for placed in jobs if len(placed.hosts) > 1}


def _blind_ports(step: Step) -> Indices:
    """Return the ports that are not watched, or have given neither a state nor a count of downs."""
    readings = step.readings
    if not has_nan(up := readings.latest("up")):
        return step.unwatched
    is_blind = np.isnan(up)
    for name in readings.counters.keys() & _DOWN_COUNTERS:
        is_blind &= readings.counters[name].at == -np.inf
    is_blind[step.unwatched] = True
    return which(is_blind)


def _key(incident: int, finding: Finding) -> str:
    return f"{incident} {finding.subject.type} {finding.subject.name}"


def _crossed(step: Step, pricing: Pricing, finding: Finding) -> dict[JobAccount, list[Port]]:
    """The jobs that a finding's links carried, each with the ports of its own among them."""
    wiring, found = step.wiring, dict[JobAccount, list[Port]]()
    for link in finding.harm.links if finding.harm else ():
        for placed in step.placement.traffic.crossing(link):
            job = pricing.jobs.get(placed.job.key)
            if job and (placed.ended > finding.began_at or job.lost(link)):
                found.setdefault(job, []).extend(wiring.end_ports(link))
    return found


def _lost_any(job: JobAccount, ports: Collection[Port]) -> bool:
    return any(down.ports[0] in ports for down in job.downs.values())


def _with_costs(job: JobAccount, exposures: Collection[Exposure]) -> tuple[Exposure, ...]:
    """Share each incident's cost evenly among its exposures."""
    parts: dict[int, int] = {}
    for each in exposures:
        parts[each.incident] = parts.get(each.incident, 0) + 1
    hours, priced = job.hours_by_incident, []
    for each in exposures:
        if cost := hours.get(each.incident):
            each = each._replace(gpu_hours_lost=cost * (1 / parts[each.incident]))
        priced.append(each)
    return tuple(priced)


def _killed_by(
    job: JobAccount, record: _JobRecord, exposures: Collection[Exposure]
) -> Culprit | None:
    if not (down := job.killer):
        if not (record.blackholes or record.killed_by):
            return None
        for x in exposures if job.placed.job.failed else ():
            is_during = x.began_at <= job.placed.ended <= (x.cleared_at or math.inf)
            if is_during and x.incident in record.blackholes:
                return x.as_culprit()
        return next((x.as_culprit() for x in exposures if x.incident == record.killed_by), None)
    own = (x for x in exposures if down.ports[0] in x.ports and x.kind is not Kind.CONGESTION)
    if not (fault := max(own, key=lambda x: (x.began_at, x.cleared_at is None), default=None)):
        return Culprit(down.summary, down.ports, None)
    cause = f", when {fault.summary}" * (fault.kind is Kind.NODE_DOWN)
    is_host = f"{fault.incident} node {down.ports[0].node}" in record.exposures and not down.cut_off
    if may_be_host := is_host and fault.kind is Kind.NODE_DOWN:
        cause += ". The host itself may have crashed"
    return Culprit(down.summary + cause, down.ports, fault.incident, may_be_host)


def _slowed_by(link: tuple[Port, ...], exposures: Collection[Exposure]) -> Culprit | None:
    if own := [each for each in exposures if not link or link[0] in each.ports]:
        return max(own, key=lambda each: each.gpu_hours_lost.expected).as_culprit()
    return Culprit(f"{link_name(link)} had a fault", link, None) if link else None
