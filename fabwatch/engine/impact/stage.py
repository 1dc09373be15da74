"""The fourth stage: works out what each incident costs, and keeps each job's record."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from fabwatch.engine.common.failures import StageFailures
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.impact.cost.pricing import Pricing
from fabwatch.engine.impact.cost.totals import RunningTotals
from fabwatch.engine.impact.jobs.timeline import JobTimeline
from fabwatch.engine.incidents.stage import Tracked
from fabwatch.engine.incidents.tracker import Assigned
from fabwatch.engine.ingest.stage import Ingested
from fabwatch.engine.step import Step
from fabwatch.model.incident import EventType, Impact, Incident
from fabwatch.model.rules import Rules
from fabwatch.model.run import Run
from fabwatch.model.snapshot import Tally


class Accounted(NamedTuple):
    cluster: Impact
    jobs: tuple[Run, ...]
    finished_jobs: tuple[Run, ...]
    tally: Tally


class PriceStage(Part):
    def __init__(self, rules: Rules, failures: StageFailures) -> None:
        self._failures = failures
        self._pricing = Pricing(rules)
        self._timeline = JobTimeline(rules, self._pricing)
        self._totals = RunningTotals(self._pricing.stranded)

    def parts(self) -> dict[str, Part]:
        return {"pricing": self._pricing, "journal": self._timeline, "tallies": self._totals}

    def restore(self, incidents: Iterable[Incident]) -> None:
        for incident in incidents:
            self._pricing.restore(incident)

    def price(self, step: Step, assigned: Assigned) -> Mapping[int, Impact]:
        """Return each incident's impact by its id, or nothing if pricing raised."""
        update = partial(self._pricing.update, step, assigned)
        return self._failures.run(step.now, "pricing", update) or {}

    def account(self, ingested: Ingested, tracked: Tracked) -> Accounted:
        """Update the jobs' timelines and the running totals with this step's incidents."""
        step, pricing, timeline = ingested.step, self._pricing, self._timeline
        contained, worked_on = partial(self._failures.run, step.now), ingested.worked_on_until
        ended = [event.incident for event in tracked.events if event.type is EventType.RESOLVED]
        incidents = (*tracked.unresolved, *ended)
        contained("jobs", lambda: timeline.update(step, worked_on, incidents))
        elapsed, jobs = pricing.uptime.elapsed, pricing.jobs.values()
        contained("totals", lambda: self._totals.update(step, elapsed, jobs, worked_on))
        for incident in tracked.expired:
            pricing.incidents.pop(incident, None)
        return Accounted(pricing.cluster, timeline.runs, timeline.finished, self._totals.tally)
