"""Reports the ports whose counters of retrainings, replays, drops or retries rise too fast."""

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.detectors.rates.comparison import PeerGroups
from fabwatch.engine.detectors.rates.findings import of_counter
from fabwatch.engine.detectors.rates.history import RateHistory
from fabwatch.engine.detectors.rates.outages import Disruptions
from fabwatch.engine.detectors.rates.table import MEASURES
from fabwatch.engine.detectors.rates.windows import Counts, key
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec


class RatesDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._counts, groups = Counts(), PeerGroups(rules)
        self._histories = [RateHistory(rules, each, self._counts, groups) for each in MEASURES]
        self._judged_at = -np.inf

    def parts(self) -> dict[str, Part]:
        return {"counts": self._counts, **{x.measure.counter: x for x in self._histories}}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._judged_at = codec.value("judged_at", float, self._judged_at)

    def update(self, step: Step) -> list[Finding]:
        window, age = self._rules.rates.window, step.now - self._judged_at
        is_due = step.is_final or not 0 <= age < window - step.interval / 2
        if step.renewed.size:
            self.erase(step.renewed)
        for number, history in enumerate(self._histories):
            if track := step.readings.sampled(history.measure.counter):
                history.watched_since = min(history.watched_since, step.now)
                self._counts.add(number, track, min(age, window))
        if is_due:
            self._judged_at = step.now
            self._judge(step)
        if not (found := self._findings(step)):
            return []
        # Symbol errors and bad packets say more of a link than its integrity errors do.
        told = {x.subject: x.severity for x in step.findings if x.kind is Kind.LINK_ERRORS}
        return [
            x
            for x in found
            if x.kind is not Kind.LINK_ERRORS or told.get(x.subject) in (None, Severity.INFO)
        ]

    def _judge(self, step: Step) -> None:
        counts, followed = self._counts, []
        if windows := counts.close(step):
            disruptions = Disruptions(self._rules, step, windows.ports, windows.opened)
            for number, own in counts.by_counter(windows.rows):
                self._histories[number].judge(step, windows.only(own), disruptions)
            counts.learn(step, windows)
        for number, history in enumerate(self._histories):
            if (
                history.runs
                or history.jobs
                or history.episodes.by_port
                or history.episodes.recurring
            ):
                history.expire(step)
                followed += [key(number, port) for port in history.runs]
        counts.expire(step, followed)

    def _findings(self, step: Step) -> list[Finding]:
        """Return one finding of each kind for a link: the most severe, then the table's first."""
        found: dict[tuple[Kind, Subject], Finding] = {}
        for history in self._histories:
            for finding in of_counter(self._rules, step, history) if history.runs else ():
                first = found.setdefault(about := (finding.kind, finding.subject), finding)
                if first is not finding and finding.rank < first.rank:
                    found[about] = finding
        return list(found.values())
