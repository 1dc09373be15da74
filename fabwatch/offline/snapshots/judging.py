"""The daemon's detectors wait for more samples. With snapshots, no more are coming."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fabwatch.engine.detectors.degraded import DegradedDetector
from fabwatch.engine.detectors.link_down import LinkDownDetector
from fabwatch.engine.detectors.optics import OpticsDetector
from fabwatch.engine.engine import Engine
from fabwatch.engine.step import Step
from fabwatch.model.batch import Batch
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Harm, Kind, Severity, Subject
from fabwatch.model.incident import Event
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.units import rounded
from fabwatch.model.wiring import NO_PEER
from fabwatch.offline.audit.slow_links import slow_links
from fabwatch.offline.snapshots.errors_between import ErrorsBetween
from fabwatch.offline.snapshots.series import SOURCE_PREFIX


class SparseEngine(Engine):
    """It also judges at first sight the links that snapshots show. A trace's are left alone."""

    def __init__(self, rules: Rules, interval: float, fabric: str) -> None:
        self._at_once = _AtOnce(rules)
        super().__init__(
            _changed(rules, flap={"settle": 0}), interval, fabric, at_once=self._at_once
        )

    def step(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event]]:
        saved = [batch for batch in batches if batch.source.name.startswith(SOURCE_PREFIX)]
        self._at_once.shown |= {port[:2] for batch in saved for port in batch.ports}
        self._at_once.is_moment = bool(saved)
        return super().step(now, batches, inputs)


def _changed(rules: Rules, **sections: dict[str, float]) -> Rules:
    changed = {name: getattr(rules, name).model_copy(update=x) for name, x in sections.items()}
    return rules.model_copy(update=changed)


class _AtOnce:
    def __init__(self, rules: Rules) -> None:
        hasty = _changed(
            rules, degraded={"samples": 1}, optics={"samples": 1, "hold": 0}, link_down={"after": 0}
        )
        self._down = LinkDownDetector(hasty)
        self._detectors = DegradedDetector(hasty), OpticsDetector(hasty), ErrorsBetween(rules)
        self._slow: list[Finding] = []
        self.shown: set[tuple[str, str]] = set()
        self.is_moment = False

    def update(self, step: Step) -> Iterator[Finding]:
        if self.is_moment:
            since = {each.subject: each.began_at for each in self._slow}
            self._slow = list(_slower_than_peers(step, since))
        found = [each for detector in self._detectors for each in detector.update(step)]
        told = {(x.subject, x.kind) for x in step.findings if x.severity is not Severity.INFO}
        for finding in (*self._down_links(step), *found, *self._slow):
            is_shown = any(step.wiring.ports[port][:2] in self.shown for port in finding.ports)
            if is_shown and (finding.subject, finding.kind) not in told:
                told.add((finding.subject, finding.kind))
                yield finding

    def _down_links(self, step: Step) -> Iterator[Finding]:
        """How long they had been down is unknown."""
        of_nodes = {link for x in step.ledger.restarts.outages.values() for link in x.downs}
        for finding in self._down.update(step):
            if finding.subject.name not in of_nodes:
                yield replace(finding, summary=f"{step.wiring.link_name(finding.ports[0])} is down")


def _slower_than_peers(step: Step, since: dict[Subject, float]) -> Iterator[Finding]:
    wiring, up = step.wiring, step.readings.latest("up")
    for slow in slow_links(wiring, step.readings.latest, np.fmin(up, up[wiring.far]) != 0):
        link = slow.link
        began = since.get(step.subject(link), step.now)
        # One host's adapters may serve different networks, at different speeds.
        warns = slow.narrow or wiring.peer[link] != NO_PEER
        yield Finding(
            kind=Kind.DEGRADED,
            severity=Severity.WARNING if warns else Severity.INFO,
            subject=step.subject(link),
            ports=wiring.ends(link),
            began_at=began,
            summary=slow.summary,
            cause="It trained below its peers: a poor signal, the wrong cable, or a port setting.",
            action=slow.action,
            evidence={"speed_gbps": rounded(slow.gbps), "expected_gbps": rounded(slow.usual_gbps)},
            magnitude=slow.shortfall,
            harm=Harm((link,), began, capacity_lost=Range.exactly(slow.shortfall))
            if warns
            else None,
        )
