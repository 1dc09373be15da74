"""What happened on each job's links, and how much of that fabwatch could see."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from fabwatch.engine.impact.accounts import JobAccount
from fabwatch.engine.impact.pricing import Pricing
from fabwatch.engine.step import Step
from fabwatch.model.cost import Cost
from fabwatch.model.estimate import NOTHING
from fabwatch.model.incident import Incident
from fabwatch.model.job import Outcome, RunKey
from fabwatch.model.keeper import Keeper
from fabwatch.model.rules import Rules
from fabwatch.model.run import Bounce, Exposure, Run

MOST_FINISHED = 2000  # In memory. The store has the rest.
_MOST_BOUNCES = 500  # For one job. The latest are kept.


@dataclass(slots=True)
class _Page:
    watched_from: float
    watched_until: float
    blind_seconds: float = 0.0
    blind: bool = False
    incidents: dict[int, Incident] = field(default_factory=dict)
    bounces: dict[str, Bounce] = field(default_factory=dict)
    killed_by: int | None = None


class Journal:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._pages: dict[RunKey, _Page] = {}
        self._began: float | None = None
        self._filed: deque[Run] = deque(maxlen=MOST_FINISHED)
        self.runs: tuple[Run, ...] = ()  # Those that run, or did until lately.
        self.finished: tuple[Run, ...] = ()

    def keep(self, keeper: Keeper) -> None:
        self._began = keeper.value("began", float | None, self._began)
        self._pages = keeper.pairs("pages", RunKey, _Page, self._pages)

    def update(self, step: Step, pricing: Pricing, incidents: Iterable[Incident]) -> None:
        """`incidents` are the unresolved ones, and those that this step resolved."""
        self._began = self._began or step.now
        if gone := [x for x in self.runs if x.job.key not in pricing.jobs and x.job.nodes]:
            self._filed += (replace(run, utilization_loss=NOTHING) for run in gone)
            self.finished = tuple(self._filed)
        before, self._pages = self._pages, {}
        for key, job in pricing.jobs.items():
            start = max(self._began, job.placed.job.start or job.placed.first_seen)
            self._pages[key] = before.get(key) or _Page(start, start)
        if self._pages:
            self._note_incidents(pricing, incidents)
            self._note_bounces(step)
            self._note_sight(step, pricing)
        self.runs = tuple(self._run(step, job) for job in pricing.jobs.values())

    def _note_incidents(self, pricing: Pricing, incidents: Iterable[Incident]) -> None:
        for incident in incidents:
            if incident.merged_into is not None:
                for page in self._pages.values():
                    page.incidents.pop(incident.id, None)
            elif incident.resolved_at is not None:
                for page in self._pages.values():
                    if incident.id in page.incidents:
                        page.incidents[incident.id] = incident
            else:
                for job in pricing.incidents[incident.id].touched:
                    self._pages[job.placed.job.key].incidents[incident.id] = incident

    def _note_bounces(self, step: Step) -> None:
        wiring, judged = step.wiring, set(step.ledger.judged)
        for link in step.ledger.changed & step.ledger.histories.keys():
            losses = step.ledger.histories[link].losses
            for placed in step.placement.crossing(link):
                bounces = self._pages[placed.job.key].bounces
                for loss in losses:
                    is_news = loss in judged or loss.name not in bounces
                    if is_news and loss.times and placed.ran_in(loss.after, loss.by):
                        bounces[loss.name] = loss.as_bounce(wiring)
                while len(bounces) > _MOST_BOUNCES:
                    del bounces[next(iter(bounces))]

    def _note_sight(self, step: Step, pricing: Pricing) -> None:
        blind = set(step.wiring.node_of[step.unseen_host_ports].tolist())
        for key, job in pricing.jobs.items():
            page, until = self._pages[key], min(job.placed.ended, step.now)
            if until > page.watched_until or job.placed.ended > step.now:
                hosts = job.placed.hosts.tolist() if blind else []
                page.blind = len(hosts) > 1 and not blind.isdisjoint(hosts)
                page.blind_seconds += (until - page.watched_until) * page.blind
                page.watched_until = until

    def _killer(self, job: JobAccount) -> int | None:
        """The latest outage that its end followed closely enough."""
        ended, outcome = job.placed.ended, job.placed.job.outcome
        failed = outcome in (Outcome.FAILED, Outcome.REQUEUED)
        for each in reversed(job.interruptions if outcome is not Outcome.COMPLETED else ()):
            # An aborted job can hang until its watchdog, its owner or its time limit ends it.
            hung = each.aborted and ended - each.at <= self._rules.impact.hang
            if hung or (failed and ended - each.at <= self._rules.flap.job_fails_within):
                return each.incident
        return None

    def _run(self, step: Step, job: JobAccount) -> Run:
        placed, page = job.placed, self._pages[job.placed.job.key]
        running = placed.ended > step.now
        page.killed_by = None if running else self._killer(job) or page.killed_by
        return Run(
            job=placed.job,
            ended=None if running else placed.ended,
            profile=placed.workload.name,
            hosts=placed.hosts,
            unmatched=placed.unmatched,
            stale=running and step.inputs.jobs_stale,
            utilization_loss=job.loss,
            cost=Cost(job.loss * placed.job.gpus, job.hours, self._rules.impact.price),
            observed=job.observed,
            exposures=tuple(
                Exposure(incident, job.hours_by_incident.get(number, NOTHING))
                for number, incident in page.incidents.items()
            ),
            bounces=tuple(page.bounces.values()),
            killed_by=page.killed_by,
            watched_from=page.watched_from,
            watched_seconds=page.watched_until - page.watched_from,
            blind_seconds=page.blind_seconds,
            blind_at_last=page.blind,
        )
