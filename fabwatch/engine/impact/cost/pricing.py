"""Prices every incident, sharing each job's loss among those that cause it."""

import math
from collections.abc import Collection, Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.impact.cost.accounts import (
    IncidentAccount,
    Interruption,
    JobAccount,
    JobPast,
    Slowdown,
    distinct_gpus,
    observe_paces,
    share_of,
)
from fabwatch.engine.impact.cost.assumptions import Assumptions
from fabwatch.engine.impact.cost.losses import Slowdowns, sprayed_outage, waiting_share, waste_of
from fabwatch.engine.impact.cost.totals import Stranded
from fabwatch.engine.impact.jobs.downs import (
    changed_downs,
    down_together,
    has_vanished,
    hosts_cut_by,
    touches,
)
from fabwatch.engine.incidents.tracker import Assigned
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.step import Step
from fabwatch.model.cost import Cost, Waste, added
from fabwatch.model.estimate import NOTHING, Range, total, worse
from fabwatch.model.finding import CostInput, Outage, TrafficEffect
from fabwatch.model.incident import Impact, Incident
from fabwatch.model.job import Outcome, RunKey
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.identity import Cache
from fabwatch.util.records import replace
from fabwatch.util.units import DAY, HOUR, MINUTE

_ABORT, _ABORT_AT_WORST = Range.exactly(math.inf), Range(0, 0, math.inf)
_NO_INCIDENT = 0  # A loss with no incident still counts for its job and for the cluster.
_CONFIRMED_WITHIN = 5 * MINUTE


class Uptime:
    """Detects gaps between steps: a stop, a hang or a jump of the clock."""

    def __init__(self) -> None:
        self.last_step: float | None = None
        self.since = -math.inf  # The end of the latest gap.
        self.elapsed = 0.0  # Since the step before. 0 after a gap.

    def sync_state(self, codec: StateCodec) -> None:
        self.last_step = codec.value("last_step", float | None, self.last_step)
        self.since = codec.value("up_since", float, self.since)

    def update(self, step: Step) -> None:
        elapsed, self.last_step = step.now - (self.last_step or step.now), step.now
        # A replay spaces its steps ever wider through a quiet log of events.
        if 0 <= elapsed <= max(MINUTE, GAP_INTERVALS * max(step.interval, self.elapsed)):
            self.elapsed = elapsed
        else:
            self.elapsed, self.since = 0.0, step.now


class _Touched(NamedTuple):
    """The jobs that an incident has hit or puts at risk, in the terms of its `Impact`."""

    accounts: list[JobAccount]  # The largest first.
    gpus_affected: int
    gpus_at_risk: int
    names: tuple[str, ...]
    ended: tuple[str, ...]
    titles: dict[str, str]


class Pricing(Part):
    def __init__(self, rules: Rules) -> None:
        self._rules, self._price = rules, rules.impact.price
        self._slowdowns, self.stranded = Slowdowns(rules), Stranded()
        self._assumptions = Assumptions(rules)
        self.uptime = Uptime()
        self._slowed_at: dict[int, float] = {}  # By link: its latest step with a lasting harm.
        self._hours: Mapping[Waste, Range] = {}
        self._hours_stranded = 0.0
        self._pasts: dict[RunKey, JobPast] = {}  # From before a restart.
        self.jobs: dict[RunKey, JobAccount] = {}
        self.incidents: dict[int, IncidentAccount] = {}
        self.cluster = Impact()
        self._runs: dict[JobAccount, bool] = {}  # The same object until a job starts or ends.
        self._touched = Cache[object, _Touched]()  # By links and jobs hit.

    def sync_state(self, codec: StateCodec) -> None:
        self.uptime.sync_state(codec)
        self._slowed_at = codec.value("slowed_at", dict[int, float], self._slowed_at)
        self._hours = codec.value("hours", Mapping[Waste, Range], self._hours)
        self._hours_stranded = codec.value("hours_stranded", float, self._hours_stranded)
        pasts = self._pasts | {key: job.past() for key, job in self.jobs.items()}
        pasts = codec.pairs("jobs", RunKey, JobPast, pasts)
        totals = {x: (y.hours, y.hours_stranded, True) for x, y in self.incidents.items()}
        kind = dict[int, tuple[Mapping[Waste, Range], float, bool]]  # Stored, with an unused flag.
        totals = codec.value("incidents", kind, totals)
        if codec.loading:
            self._pasts = pasts
            self.incidents = {x: IncidentAccount(*each[:2]) for x, each in totals.items()}

    def restore(self, incident: Incident) -> None:
        """Restore a stored incident's cost. One newer than the checkpoint is charged afresh."""
        if incident.opened_at <= (self.uptime.last_step or math.inf):
            cost, stranded = incident.impact.cost, incident.impact.gpu_hours_stranded
            self.incidents.setdefault(incident.id, IncidentAccount(cost.hours_by_waste, stranded))

    def update(self, step: Step, assigned: Assigned) -> dict[int, Impact]:
        """Charge this step's losses, and return each unresolved incident's impact by its id."""
        cost_inputs, merged = assigned
        for part, whole in merged:
            self._merge(part, whole)
        self.uptime.update(step)
        self._update_jobs(step)
        harms = [(x, harm) for x, claim in cost_inputs.items() for harm in claim.harms]
        self._slowdowns.update(step, (harm for _, harm in harms))
        for incident, claim in cost_inputs.items():
            self.incidents[incident] = account = self.incidents.get(incident) or IncidentAccount()
            account.shares, account.harms = {}, claim.harms
        slowed_at = {x: at for x, at in self._slowed_at.items() if 0 <= step.now - at < DAY}
        for incident, harm in harms:
            if harm.outages:
                self._interrupt(step, incident, harm.outages)
            if harm.since is not None:
                self._slow(step, incident, harm, harm.since)
                slowed_at |= dict.fromkeys(harm.links, step.now)
        self._slowed_at = slowed_at
        self._charge_unclaimed(step, harms)
        uncleared = {x for x, _ in harms if not cost_inputs[x].is_mitigated}
        for job in self.jobs.values():
            if job.slowdowns or job.interruptions or job.recent_loss is not NOTHING:
                if job.doubts:
                    self._confirm_aborts(step, job)
                self._settle(step.now, job, uncleared)
        observe_paces(step, self.jobs.values())
        self.stranded.begin_step(step)
        self._assumptions.begin_step(step, len(cost_inputs))
        if (runs := {job: job.runs(step.now) for job in self.jobs.values()}) != self._runs:
            self._runs = runs
        self._touched.renew(len(cost_inputs), step.placement.traffic, self._runs)
        impacts = {x: self._impact(step, x, claim) for x, claim in sorted(cost_inputs.items())}
        self.cluster = self._cluster_impact(step, cost_inputs, impacts)
        return impacts

    def _merge(self, part: int, whole: int) -> None:
        """Move what one incident has cost to the incident that it was merged into."""
        old = self.incidents.pop(part, IncidentAccount())
        account = self.incidents.setdefault(whole, IncidentAccount())
        account.hours = added(account.hours, old.hours)
        account.hours_stranded += old.hours_stranded
        for job in self.jobs.values():
            if hours := job.hours_by_incident.pop(part, None):
                job.hours_by_incident[whole] = job.hours_by_incident.get(whole, NOTHING) + hours
            job.doubts = [(whole if x == part else x, outage) for x, outage in job.doubts]
            job.held = [(whole if x == part else x, outage) for x, outage in job.held]
            job.interruptions = [
                each._replace(incident=whole) if each.incident == part else each
                for each in job.interruptions
            ]

    def _update_jobs(self, step: Step) -> None:
        before, self.jobs, earliest_start = self.jobs, {}, math.inf
        for placed in step.placement.traffic.jobs:
            if not (job := before.get(placed.job.key)):
                job = JobAccount.open(placed, self._pasts.pop(placed.job.key, None))
                earliest_start = min(earliest_start, placed.started)
            job.placed, job.slowdowns = placed, {}
            self.jobs[placed.job.key] = job
        self._pasts = {}
        for name, down in changed_downs(step, earliest_start) if self.jobs else ():
            for placed in step.placement.traffic.crossing(down.link):
                if touches(down, placed):
                    self.jobs[placed.job.key].record_down(name, down)
        cut = hosts_cut_by(step)
        for job in self.jobs.values():
            job.find_killer(self._rules, step, cut)
            held, job.held = job.held, []
            for incident, outage in held:
                self._apply_outage(step, job, incident, outage)

    def _charge_unclaimed(self, step: Step, harms: list[tuple[int, TrafficEffect]]) -> None:
        """Charge the outages and aborts that no finding includes, to their link's incident."""
        claimed = {outage for _, harm in harms for outage in harm.outages}
        outages = [x for each in step.down_log.outages.values() for x in each if x not in claimed]
        killed = {x: x.killer for x in self.jobs.values() if x.killer and not x.abort_charged}
        if not outages and not killed:
            return
        # An incident that only slows a link, such as congestion, did not take it down.
        downs = ((x, harm) for x, harm in harms if harm.down or harm.since is None)
        incident_of = {link: x for x, harm in downs for link in harm.links}
        for outage in outages:
            self._interrupt(step, incident_of.get(outage.link, _NO_INCIDENT), [outage])
        for job, down in killed.items():
            job.abort_charged = any(each.aborted for each in job.interruptions)
            incident = incident_of.get(down.link, _NO_INCIDENT)
            # A fault may yet be confirmed, and then its incident should pay.
            is_due = incident != _NO_INCIDENT or step.now > job.placed.ended + _CONFIRMED_WITHIN
            if down.on_host and is_due and not job.abort_charged:
                at = max(down.by, job.placed.job.start or down.by)
                abort = Outage(down.link, down.after, at, 1, _ABORT)
                self._charge_outage(step, job, incident, abort, on_host=True)
                job.abort_charged = True

    def _interrupt(self, step: Step, incident: int, outages: Iterable[Outage]) -> None:
        # A switch's outage counts once for each job. Host links come first, since they abort it.
        hit: set[tuple[JobAccount, float]] = set()
        for outage in sorted(outages, key=lambda x: not step.wiring.reaches_host(x.link)):
            for placed in step.placement.traffic.crossing(outage.link):
                job = self.jobs[placed.job.key]
                if placed.ran_in(outage.after, outage.by) and (job, outage.by) not in hit:
                    hit.add((job, outage.by))
                    self._apply_outage(step, job, incident, outage)

    def _apply_outage(self, step: Step, job: JobAccount, incident: int, outage: Outage) -> None:
        placed, seconds, budget = job.placed, outage.seconds, self._rules.impact.retry_budget
        # A job that completed cannot have run through the outage, so it ended first.
        was_done = placed.job.outcome is Outcome.COMPLETED and placed.ended <= outage.by + budget
        was_gone = has_vanished(self._rules, placed, job.signs)
        is_early = seconds.expected > budget and step.awaits_jobs(outage.after)
        if (step.inputs.jobs_stale or is_early) and job.runs(step.now):
            job.held.append((incident, outage))  # Until the scheduler says if it was still running.
        elif placed.ran_in(outage.after, outage.by) and not was_done and not was_gone:
            on_host = step.wiring.reaches_host(outage.link)
            if on_host and self._will_confirm(step, job, outage):
                job.doubts.append((incident, outage))
                seconds = replace(seconds, high=budget)
            self._charge_outage(step, job, incident, outage._replace(seconds=seconds), on_host)

    def _will_confirm(self, step: Step, job: JobAccount, outage: Outage) -> bool:
        """Whether the job's traffic will soon tell if an outage of unknown length aborted it."""
        rule = self._rules.impact
        _, restart = job.placed.checkpoint_and_restart(rule)
        return (
            outage.seconds.expected <= rule.retry_budget < outage.seconds.high
            and rule.retry_budget + 2 * step.interval < restart.low
            and bool(step.placement.is_sending(job.placed, 2))
        )

    def _confirm_aborts(self, step: Step, job: JobAccount) -> None:
        gave_up_by = step.now - step.interval - self._rules.impact.retry_budget
        due = [each for each in job.doubts if each[1].by <= gave_up_by]
        job.doubts = [each for each in job.doubts if each not in due]
        if due and not step.placement.is_sending(job.placed, 0):
            for incident, outage in due:
                abort = outage._replace(seconds=_ABORT_AT_WORST)
                self._charge_outage(step, job, incident, abort, on_host=True)

    def _charge_outage(
        self, step: Step, job: JobAccount, incident: int, outage: Outage, on_host: bool
    ) -> None:
        rule = self._rules.impact
        aborted = on_host and outage.seconds.expected > rule.retry_budget
        if job.placed.workload.sprays and (links := down_together(step, outage.link, outage.after)):
            lost, waste = sprayed_outage(step, rule, job.placed, outage, links), Waste.BANDWIDTH
        else:
            lost = job.timeline.interrupt(rule, job.placed, outage, on_host)
            lost *= waiting_share(step.wiring, job.placed, outage.link)
            waste = Waste.ABORTS if aborted or outage.seconds is _ABORT_AT_WORST else Waste.STALLS
        job.record_harm(outage.link, lost.expected)
        job.interruptions.append(Interruption(outage.by, incident, lost, aborted))
        self._charge(job, incident, waste, lost)

    def _unpaid_from(self, step: Step, links: tuple[int, ...], since: float) -> float:
        """Return when to charge a fault from: its onset, but only for as long as it was seen."""
        if not _is_read(step, links):
            return step.now
        for link in links:
            if self._slowed_at.get(link, -math.inf) >= since:
                return step.now - self.uptime.elapsed
        return max(since, self.uptime.since)

    def _slow(self, step: Step, incident: int, harm: TrafficEffect, since: float) -> None:
        unpaid_from = self._unpaid_from(step, harm.links, since)
        for placed, (link, loss) in self._slowdowns.job_losses(step, harm).items():
            job = self.jobs[placed.job.key]
            new = Slowdown(loss, waste_of(harm), since, unpaid_from)
            if harm.down and self._waits(step, job, link, since):
                new = Slowdown(Range(loss.low, 1, 1), Waste.STALLS, since, unpaid_from)
            elif harm.is_blackhole and step.placement.is_sending(placed, 0):
                new = new._replace(loss=Range(0, 0, loss.high))  # Its traffic goes another way.
            unpaid = step.now - max(unpaid_from, placed.job.start or -math.inf)
            job.record_harm(link, new.loss.expected * unpaid)
            if old := job.slowdowns.get(incident):
                leading = max(old, new, key=lambda each: each.loss.expected)
                new = leading._replace(loss=worse(old.loss, new.loss))
            job.slowdowns[incident] = new

    def _waits(self, step: Step, job: JobAccount, link: int, down_since: float) -> bool:
        # Traffic is routed round any link but a host's, and a short outage is charged apart.
        aborted_by = down_since + self._rules.impact.retry_budget + 2 * step.interval
        return (
            not job.placed.assumed
            and step.wiring.reaches_host(link)
            and step.now > aborted_by
            and not job.timeline.is_restarting(step.now)
            and step.placement.is_sending(job.placed, 2) is False
        )

    def _settle(self, now: float, job: JobAccount, unresolved: Container[int]) -> None:
        if slowed := job.slowed():
            began = min(job.slowdowns[incident].unpaid_from for incident in slowed)
            seconds = max(0.0, now - max(job.slowed_until, began))
            job.slowed_until = now
            for incident, share in slowed.items():
                if (slowdown := job.slowdowns[incident]).unpaid_from < now:
                    self._charge(job, incident, slowdown.waste, share * seconds)
        window = self._rules.impact.window
        job.interruptions = [each for each in job.interruptions if now - each.at < window]
        for incident, part in job.settle(slowed, window, unresolved).items():
            self.incidents[incident].shares[job] = part

    def _charge(self, job: JobAccount, incident: int, waste: Waste, seconds: Range) -> None:
        account, hours = self.incidents.get(incident), seconds * (job.placed.job.gpus / HOUR)
        if not hours.high:
            return
        charge = {waste: hours}
        job.hours, self._hours = added(job.hours, charge), added(self._hours, charge)
        if account:
            job.hours_by_incident[incident] = job.hours_by_incident.get(incident, NOTHING) + hours
            account.hours = added(account.hours, charge)

    def _impact(self, step: Step, incident: int, claim: CostInput) -> Impact:
        account, links, is_known = self.incidents[incident], list[int](), True
        for harm in claim.harms:
            links += harm.links
            is_known &= harm.priced
        if not (touched := self._touched.get(key := (*links, *account.shares))):
            touched = self._touched[key] = self._find_touched(step, links, account.shares)
        jobs = account.touched = touched.accounts
        alone, lost, losses = NOTHING, NOTHING, dict[str, Range]()
        for job, share in account.shares.items():
            alone += share.alone * job.placed.job.gpus
            if self._runs[job]:  # A job that has ended has lost all that it will.
                lost += share.part * job.placed.job.gpus
                losses[job.placed.job.name] = share.alone
        stranded = self.stranded.claim(step, claim.harms) if claim.warns else 0
        if stranded and _is_read(step, links):
            account.hours_stranded += stranded * self.uptime.elapsed / HOUR
            self._hours_stranded += stranded * self.uptime.elapsed / HOUR
        largest = jobs[0].placed if jobs else None
        return Impact(
            gpus_affected=touched.gpus_affected,
            gpus_at_risk=touched.gpus_at_risk,
            jobs=touched.names,
            jobs_ended=touched.ended,
            job_titles=touched.titles,
            utilization_loss=share_of(touched.gpus_affected, alone),
            job_losses=losses,
            cost=Cost(lost, account.hours, self._price),
            gpus_stranded=stranded,
            gpu_hours_stranded=account.hours_stranded,
            observed=tuple([job.observed for job in jobs if job.observed]),
            priced=bool(account.shares or is_known)
            and not (links and all(map(step.placement.why_unpriced, links))),
            assumptions=self._assumptions.describe(step, claim.harms, largest, bool(account.hours)),
        )

    def _find_touched(self, step: Step, links: list[int], hit: Collection[JobAccount]) -> _Touched:
        crossing = (placed for link in links for placed in step.placement.traffic.crossing(link))
        exposed = {self.jobs[placed.job.key] for placed in crossing if placed.ended > step.now}
        accounts = sorted({*hit, *exposed}, key=lambda x: (-x.placed.job.gpus, x.placed.job.name))
        named = [each.placed for each in accounts if not each.placed.assumed]
        return _Touched(
            accounts,
            gpus_affected=distinct_gpus(hit, step.now),
            gpus_at_risk=sum(job.placed.job.gpus for job in exposed),
            names=tuple(dict.fromkeys(x.job.name for x in named)),
            ended=tuple(dict.fromkeys(x.job.name for x in named if x.ended <= step.now)),
            titles={x.job.name: x.job.title for x in named if x.job.title},
        )

    def _cluster_impact(
        self, step: Step, cost_inputs: Mapping[int, CostInput], impacts: Mapping[int, Impact]
    ) -> Impact:
        """Return the cluster's impact. A job counts once, however many incidents touch it."""
        warning = (self.incidents[x] for x, claim in cost_inputs.items() if claim.warns)
        touched = {job for account in warning for job in account.touched}
        running = [job for job, runs in self._runs.items() if runs]
        affected = sum([job.placed.job.gpus for job in running if job.loss.high])
        lost = total([impact.cost.gpus_lost for impact in impacts.values()])
        return Impact(
            gpus_affected=affected,
            gpus_at_risk=sum([job.placed.job.gpus for job in running if job in touched]),
            utilization_loss=share_of(affected, lost),
            cost=Cost(lost, self._hours, self._price),
            gpus_stranded=sum(impact.gpus_stranded for impact in impacts.values()),
            gpu_hours_stranded=self._hours_stranded,
        )


def _is_read(step: Step, links: Iterable[int]) -> bool:
    """Whether a source still reports an end of any of these links."""
    far, lately = step.wiring.far, step.now - 2 * GAP_INTERVALS * step.interval
    ends = []
    for link in links:
        for end in (link, far.item(link)):
            if step.readings.seen_since(end, lately):
                return True
            ends.append(end)
    return bool(step.readings.is_watched(np.array(ends, np.intp), step.now).any())
