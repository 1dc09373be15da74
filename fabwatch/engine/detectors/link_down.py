"""Detects a link that should be up and has stayed down."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.detectors.base import Detector
from fabwatch.engine.step import Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.util.units import duration_text, iso_time


class LinkDownDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._after = rules.link_down.after

    def update(self, step: Step) -> Iterator[Finding]:
        # While its node is down, a link belongs to that incident. Its own timer starts after.
        suppressed = {
            link: outage.down_until
            for outage in step.down_log.restarts.outages.values()
            for link in outage.downs
        }
        for link, downtime in step.down_log.state.down.items():
            if link in step.down_log.state.inactive:  # The subnet manager's detector reports it.
                continue
            start = max(downtime.since, suppressed.get(link, -np.inf))
            # A polled link must be seen to stay down. A log of events is silent until it changes.
            polled = step.readings.heard[list(step.wiring.ends(link))].max() > -np.inf
            waited = (downtime.seen if polled else step.now) - start
            is_final = step.readings.final[link] and step.now > suppressed.get(link, -np.inf)
            if is_final or waited >= 0.99 * self._after:
                yield self._finding(step, link, downtime.since)

    def _finding(self, step: Step, link: int, since: float) -> Finding:
        wiring = step.wiring
        ends = wiring.ends(link)
        was_up = step.down_log.state.up_at[list(ends)].max() > -np.inf
        cause = "A failed or unplugged cable or module."
        if not was_up:
            cause = "The link was never seen up: the cable may be missing, dead or misplaced."
        elif wiring.on_host[ends[0]] and len(wiring.ports_of(wiring.node_of[ends[0]])) == 1:
            cause = "A failed or unplugged cable or module, or the host is off."
        name, seconds = wiring.link_name(link), step.now - since
        if wiring.is_pcie(link):
            name = f"{name.rpartition('/')[0]} is lost: its PCIe link"
        state = f"stayed down for {duration_text(seconds)}" if seconds >= 1 else "is down"
        return Finding(
            kind=Kind.LINK_DOWN,
            severity=Severity.WARNING,
            subject=step.subject(link),
            ports=ends,
            began_at=since,
            summary=f"{name} {state}",
            cause=cause,
            remedies=at_port(wiring, ends[0], Verb.RESEAT_CABLE, Verb.REPLACE_CABLE),
            evidence={"down_since": iso_time(since), "seconds_down": round(seconds)},
            harm=TrafficEffect((link,), since, capacity_lost=Range.exactly(1), down=True),
        )
