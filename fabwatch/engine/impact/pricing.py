"""Prices every incident, sharing each job's loss among those that cause it."""

import math
import statistics
from collections.abc import Container, Mapping
from dataclasses import replace

from fabwatch.engine.impact.accounts import (
    IncidentAccount,
    Interruption,
    JobAccount,
    JobPast,
    Slowdown,
    distinct_gpus,
    share_of,
)
from fabwatch.engine.impact.assumptions import Assumptions
from fabwatch.engine.impact.interruptions import Timeline, checkpoint_and_restart
from fabwatch.engine.impact.observation import PaceRecord
from fabwatch.engine.impact.slowdown import Slowdowns, held_up, waste_of
from fabwatch.engine.impact.stranded import Stranded
from fabwatch.engine.step import Step
from fabwatch.model.cost import Cost, Waste, added
from fabwatch.model.estimate import NOTHING, Range, worse
from fabwatch.model.finding import Claim, Harm, Outage
from fabwatch.model.incident import Impact, Incident
from fabwatch.model.job import Measure, RunKey
from fabwatch.model.keeper import Keeper
from fabwatch.model.rules import Rules
from fabwatch.model.units import HOUR

_ABORT_AT_WORST = Range(0, 0, math.inf)


class Pricing:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._price = rules, rules.impact.price
        self._slowdowns, self.stranded = Slowdowns(rules), Stranded()
        self._assumptions = Assumptions(rules)
        self._last_step: float | None = None
        self._hours: Mapping[Waste, Range] = {}
        self._hours_stranded = 0.0
        self._pasts: dict[RunKey, JobPast] = {}  # From before a restart.
        self.jobs: dict[RunKey, JobAccount] = {}
        self.incidents: dict[int, IncidentAccount] = {}
        self.cluster = Impact()

    def keep(self, keeper: Keeper) -> None:
        self._last_step = keeper.value("last_step", float | None, self._last_step)
        self._hours = keeper.value("hours", Mapping[Waste, Range], self._hours)
        self._hours_stranded = keeper.value("hours_stranded", float, self._hours_stranded)
        pasts = keeper.pairs("jobs", RunKey, JobPast, {x: y.past() for x, y in self.jobs.items()})
        totals = {x: (y.hours, y.hours_stranded, y.has_slowed) for x, y in self.incidents.items()}
        kind = dict[int, tuple[Mapping[Waste, Range], float, bool]]
        totals = keeper.value("incidents", kind, totals)
        if keeper.loading:
            self._pasts = pasts
            self.incidents = {x: IncidentAccount(*each) for x, each in totals.items()}

    def adopt(self, incident: Incident) -> None:
        """What it has cost since the checkpoint is charged again, so that is not taken over."""
        if incident.opened_at <= (self._last_step or math.inf):
            cost, stranded = incident.impact.cost, incident.impact.gpu_hours_stranded
            self.incidents.setdefault(
                incident.id, IncidentAccount(cost.hours_by_waste, stranded, True)
            )

    def update(self, step: Step, claims: Mapping[int, Claim]) -> dict[int, Impact]:
        """Take the present harms of every unresolved incident, by id."""
        previous, self._last_step = self._last_step or step.now, step.now
        self._follow_jobs(step)
        harms = [(incident, harm) for incident, claim in claims.items() for harm in claim.harms]
        self._slowdowns.update(step, (harm for _, harm in harms))
        for incident in claims:
            self.incidents[incident] = account = self.incidents.get(incident) or IncidentAccount()
            account.shares = {}
        for incident, harm in harms:
            if harm.outages:
                self._interrupt(step, incident, harm)
            if harm.since is not None:
                # A fault was already costing time while it was being confirmed.
                unpaid_from = previous if self.incidents[incident].has_slowed else harm.since
                self._slow(step, incident, harm, (harm.since, unpaid_from))
        for incident, harm in harms:
            self.incidents[incident].has_slowed |= harm.since is not None
        for job in self.jobs.values():
            if job.slowdowns or job.interruptions or job.loss is not NOTHING:
                if job.doubts:
                    self._resolve_doubts(step, job)
                self._settle(step.now, job, claims)
        self._observe(step)
        self.stranded.begin_step(step)
        elapsed = step.now - previous
        impacts = {x: self._impact(step, x, claim, elapsed) for x, claim in sorted(claims.items())}
        self.cluster = self._whole(step, claims, impacts)
        return impacts

    def merge(self, part: int, whole: int) -> None:
        """Move what one incident has cost to the incident that has taken it in."""
        old = self.incidents.pop(part, IncidentAccount())
        account = self.incidents.setdefault(whole, IncidentAccount())
        account.hours = added(account.hours, old.hours)
        account.hours_stranded += old.hours_stranded
        account.has_slowed |= old.has_slowed
        for job in self.jobs.values():
            if hours := job.hours_by_incident.pop(part, None):
                job.hours_by_incident[whole] = job.hours_by_incident.get(whole, NOTHING) + hours
            job.doubts = [(whole if x == part else x, outage) for x, outage in job.doubts]
            job.interruptions = [
                each._replace(incident=whole) if each.incident == part else each
                for each in job.interruptions
            ]

    def close(self, incident: int) -> None:
        self.incidents.pop(incident, None)

    def _follow_jobs(self, step: Step) -> None:
        before, self.jobs = self.jobs, {}
        for placed in step.placement.traffic.jobs:
            if not (job := before.get(placed.job.key)):
                start = placed.first_seen if placed.job.start is None else placed.job.start
                past = self._pasts.pop(placed.job.key, JobPast(Timeline.of(placed.job), start))
                job = JobAccount.resumed(placed, past)
            job.placed, job.slowdowns = placed, {}
            self.jobs[placed.job.key] = job

    def _interrupt(self, step: Step, incident: int, harm: Harm) -> None:
        # A switch that takes host links with it aborts jobs, which makes its other links moot.
        outages = [(step.wiring.reaches_host(each.link), each) for each in harm.outages]
        hit: set[tuple[JobAccount, float]] = set()
        for is_host_link, outage in sorted(outages, key=lambda each: not each[0]):
            for placed in step.placement.crossing(outage.link):
                job = self.jobs[placed.job.key]
                if placed.ran_in(outage.after, outage.by) and (job, outage.by) not in hit:
                    hit.add((job, outage.by))
                    seconds = outage.seconds
                    if is_host_link and self._will_show(step, job, outage):
                        job.doubts.append((incident, outage))
                        seconds = replace(seconds, high=self._rules.impact.retry_budget)
                    self._lose(step, job, incident, outage._replace(seconds=seconds), is_host_link)

    def _will_show(self, step: Step, job: JobAccount, outage: Outage) -> bool:
        """Whether the job's traffic will soon tell if an outage of unknown length aborted it."""
        rule = self._rules.impact
        _, restart = checkpoint_and_restart(rule, job.placed)
        return (
            outage.seconds.expected <= rule.retry_budget < outage.seconds.high
            and rule.retry_budget + 2 * step.interval < restart.low
            and bool(step.placement.is_sending(job.placed, 2))
        )

    def _resolve_doubts(self, step: Step, job: JobAccount) -> None:
        gave_up_by = step.now - step.interval - self._rules.impact.retry_budget
        due = [each for each in job.doubts if each[1].by <= gave_up_by]
        job.doubts = [each for each in job.doubts if each not in due]
        if due and not step.placement.is_sending(job.placed, 0):
            for incident, outage in due:
                self._lose(step, job, incident, outage._replace(seconds=_ABORT_AT_WORST), True)

    def _lose(
        self, step: Step, job: JobAccount, incident: int, outage: Outage, on_host: bool
    ) -> None:
        rule = self._rules.impact
        lost = job.timeline.interrupt(rule, job.placed, outage, on_host)
        lost *= held_up(step.wiring, job.placed, outage.link)
        aborted = on_host and outage.seconds.expected > rule.retry_budget
        job.interruptions.append(Interruption(outage.by, incident, lost, aborted))
        stalled = not aborted and outage.seconds is not _ABORT_AT_WORST
        self._charge(job, incident, Waste.STALLS if stalled else Waste.ABORTS, lost)

    def _slow(self, step: Step, incident: int, harm: Harm, times: tuple[float, float]) -> None:
        for placed, loss in self._slowdowns.of(step, harm).items():
            job = self.jobs[placed.job.key]
            new = Slowdown(loss, waste_of(harm), *times)
            waiting = harm.down and not job.placed.assumed
            waiting = waiting and not job.timeline.is_restarting(step.now)
            if waiting and step.placement.is_sending(job.placed, 2) is False:
                new = Slowdown(Range(loss.low, 1, 1), Waste.STALLS, *times)
            if old := job.slowdowns.get(incident):
                leading = max(old, new, key=lambda each: each.loss.expected)
                new = leading._replace(loss=worse(old.loss, new.loss))
            job.slowdowns[incident] = new

    def _settle(self, now: float, job: JobAccount, unresolved: Container[int]) -> None:
        if slowed := job.slowed():
            began = min(job.slowdowns[incident].unpaid_from for incident in slowed)
            seconds = max(0.0, now - max(job.slowed_until, began))
            job.slowed_until = now
            for incident, share in slowed.items():
                self._charge(job, incident, job.slowdowns[incident].waste, share * seconds)
        window = self._rules.impact.window
        job.interruptions = [each for each in job.interruptions if now - each.at < window]
        stalled: dict[int, Range] = {}
        for _, incident, lost, _ in job.interruptions:
            if incident in unresolved:
                stalled[incident] = stalled.get(incident, NOTHING) + lost * (1 / window)
        for incident, part in job.settle(stalled).items():
            self.incidents[incident].shares[job] = part

    def _charge(self, job: JobAccount, incident: int, waste: Waste, seconds: Range) -> None:
        account, hours = self.incidents.get(incident), seconds * (job.placed.job.gpus / HOUR)
        if account and hours.high:
            job.hours_by_incident[incident] = job.hours_by_incident.get(incident, NOTHING) + hours
            job.hours, account.hours, self._hours = (
                added(each, {waste: hours}) for each in (job.hours, account.hours, self._hours)
            )

    def _observe(self, step: Step) -> None:
        samples: dict[tuple[JobAccount, Measure, float], list[float]] = {}
        running = [x for x in self.jobs.values() if step.inputs.paces and x.placed.ended > step.now]
        by_name = {name: x for x in running for name in x.placed.job.names}
        by_host = {host: x for x in running for host in x.placed.hosts.tolist()}
        for time, measure, value, name, host in step.inputs.paces:
            node = step.wiring.find_node(host) if host else None
            job = by_name.get(name or "") or (None if node is None else by_host.get(node))
            if job and time >= (job.placed.job.start or time):
                samples.setdefault((job, measure, time), []).append(value)
        for (job, measure, time), values in samples.items():
            if measure not in job.paces:
                job.paces[measure] = PaceRecord(job.placed.job.name, measure)
            job.paces[measure].add(time, statistics.fmean(values))
        for job in self.jobs.values():
            if job.paces and job.placed.ended > step.now:
                job.observe()

    def _impact(self, step: Step, incident: int, claim: Claim, elapsed: float) -> Impact:
        account = self.incidents[incident]
        links = [link for harm in claim.harms for link in harm.links]
        exposed = {
            self.jobs[placed.job.key]
            for link in links
            for placed in step.placement.crossing(link)
            if placed.ended > step.now
        }
        account.touched = sorted(
            {*account.shares, *exposed}, key=lambda x: (-x.placed.job.gpus, x.placed.job.name)
        )
        jobs = [each.placed for each in account.touched]
        named = [placed.job for placed in jobs if not placed.assumed]
        gpus = {job: job.placed.job.gpus for job in account.shares}
        affected = distinct_gpus(account.shares, step.now)
        alone = sum((share.alone * gpus[job] for job, share in account.shares.items()), NOTHING)
        part = sum((share.part * gpus[job] for job, share in account.shares.items()), NOTHING)
        stranded = self.stranded.claim(step, claim.harms) if claim.warns else 0
        account.hours_stranded += stranded * elapsed / HOUR
        self._hours_stranded += stranded * elapsed / HOUR
        return Impact(
            gpus_affected=affected,
            gpus_at_risk=sum(job.placed.job.gpus for job in exposed),
            jobs=tuple(dict.fromkeys(job.name for job in named)),
            job_titles={job.name: job.title for job in named if job.title},
            utilization_loss=share_of(affected, alone),
            cost=Cost(part, account.hours, self._price),
            gpus_stranded=stranded,
            gpu_hours_stranded=account.hours_stranded,
            observed=tuple(job.observed for job in account.touched if job.observed),
            priced=not links or any(map(step.placement.can_price, links)),
            assumptions=self._assumptions.of(step, claim.harms, jobs, bool(account.hours)),
        )

    def _whole(
        self, step: Step, claims: Mapping[int, Claim], impacts: Mapping[int, Impact]
    ) -> Impact:
        """The cluster's, in which a job counts once however many incidents touch it."""
        touched = {job for x in claims if claims[x].warns for job in self.incidents[x].touched}
        affected = distinct_gpus([x for x in self.jobs.values() if x.loss.high], step.now)
        lost = sum((impact.gpus_lost for impact in impacts.values()), NOTHING)
        return Impact(
            gpus_affected=affected,
            gpus_at_risk=sum(x.placed.job.gpus for x in touched if x.placed.ended > step.now),
            utilization_loss=share_of(affected, lost),
            cost=Cost(lost, self._hours, self._price),
            gpus_stranded=sum(impact.gpus_stranded for impact in impacts.values()),
            gpu_hours_stranded=self._hours_stranded,
        )
