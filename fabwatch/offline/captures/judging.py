"""Judges captured tool output from one sample, where the daemon would wait for more."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fabwatch.engine.detectors.base import Detector
from fabwatch.engine.detectors.degraded import DegradedDetector
from fabwatch.engine.detectors.link_down import LinkDownDetector
from fabwatch.engine.detectors.no_manager import no_manager
from fabwatch.engine.detectors.optics import OpticsDetector
from fabwatch.engine.detectors.slow_links import slow_links
from fabwatch.engine.detectors.subnet_manager import SubnetManagerDetector
from fabwatch.engine.step import Step
from fabwatch.model.batch import Batch
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.incident import Event
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.wiring import NO_PEER
from fabwatch.offline.captures import missing
from fabwatch.offline.captures.errors_between import ErrorsBetween
from fabwatch.offline.captures.series import SOURCE_PREFIX, CaptureSeries
from fabwatch.offline.coverage import OfflineEngine
from fabwatch.offline.replay import Replay
from fabwatch.util.units import list_some, rounded


class SparseEngine(OfflineEngine):
    """An engine that judges captured links at once. Links in a trace are judged as usual."""

    def __init__(self, rules: Rules, series: CaptureSeries | Replay, fabric: str) -> None:
        """Pass a `Replay` only for a trace of one sweep, which counts as a capture."""
        self._is_one_sweep = isinstance(series, Replay)
        self._at_once = _SingleSampleDetector(
            rules, series if isinstance(series, CaptureSeries) else None
        )
        no_debounce = _changed(rules, flap={"settle": 0})
        super().__init__(no_debounce, series.interval, fabric, self._at_once)

    def step(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event]]:
        saved = [
            x for x in batches if self._is_one_sweep or x.source.name.startswith(SOURCE_PREFIX)
        ]
        self._at_once.captured |= {port[:2] for batch in saved for port in batch.ports}
        self._at_once.has_capture = bool(saved)
        return super().step(now, batches, inputs)


def _changed(rules: Rules, **sections: dict[str, float]) -> Rules:
    changed = {name: getattr(rules, name).model_copy(update=x) for name, x in sections.items()}
    return rules.model_copy(update=changed)


class _SingleSampleDetector(Detector):
    def __init__(self, rules: Rules, series: CaptureSeries | None) -> None:
        no_debounce = _changed(
            rules,
            degraded={"samples": 1},
            optics={"samples": 1, "hold": 0},
            link_down={"after": 0},
            subnet_manager={"init_timeout": 0},
        )
        self._series = series
        self._down, self._manager = (
            LinkDownDetector(no_debounce),
            SubnetManagerDetector(no_debounce),
        )
        self._detectors = (
            DegradedDetector(no_debounce),
            OpticsDetector(no_debounce),
            ErrorsBetween(rules),
        )
        self._slow: list[Finding] = []
        self.captured: set[tuple[str, str]] = set()
        self.has_capture = False

    def update(self, step: Step) -> Iterator[Finding]:
        if self.has_capture:
            since = {each.subject: each.began_at for each in self._slow}
            self._slow = list(_slower_than_peers(step, since))
        found = [each for detector in self._detectors for each in detector.update(step)]
        reported = {(x.subject, x.kind) for x in step.findings if x.severity is not Severity.INFO}
        down = [*self._down_links(step), *self._inactive_links(step)]
        if self._series and (gone := self._series.missing_at(step.now)):
            down += missing.findings(step, gone, [*step.findings, *down])
        for finding in (*down, *found, *self._slow):
            ports = finding.ports or finding.affected_ports
            is_captured = any(step.wiring.ports[port][:2] in self.captured for port in ports)
            if is_captured and (finding.subject, finding.kind) not in reported:
                reported.add((finding.subject, finding.kind))
                yield finding

    def _down_links(self, step: Step) -> Iterator[Finding]:
        """Yield the links that are down, without a duration, which is unknown."""
        of_nodes = {link for x in step.down_log.restarts.outages.values() for link in x.downs}
        for finding in self._down.update(step):
            if finding.subject.name not in of_nodes:
                yield replace(finding, summary=f"{step.wiring.link_name(finding.ports[0])} is down")

    def _inactive_links(self, step: Step) -> Iterator[Finding]:
        stuck = [each for each in self._manager.update(step) if each.kind is Kind.LINK_DOWN]
        names = [step.wiring.link_name(each.ports[0]) for each in stuck]
        for name, finding in zip(names, stuck, strict=True):
            yield replace(finding, summary=f"{name} is trained but not Active, and carries no data")
        states = step.readings.latest("active"), step.readings.latest("sm_lid")
        if summary := no_manager(*states, len(stuck)):
            yield Finding(
                kind=Kind.SUBNET_MANAGER,
                severity=Severity.CRITICAL,
                subject=Subject("source", "subnet manager"),
                ports=(),
                affected_ports=tuple(port for each in stuck for port in each.ports),
                began_at=min(each.began_at for each in stuck),
                summary=f"{summary}. Carrying no data: {list_some(names)}",
                cause="The subnet manager has stopped, was never started, or is cut off.",
                remedies=(Remedy(Verb.START_MANAGER_IF_NONE),),
                evidence={"stuck_links": len(stuck)},
            )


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
            remedies=slow.remedies,
            evidence={"speed_gbps": rounded(slow.gbps), "expected_gbps": rounded(slow.usual_gbps)},
            magnitude=slow.shortfall,
            harm=TrafficEffect((link,), began, capacity_lost=Range.exactly(slow.shortfall))
            if warns
            else None,
        )
