"""Detects wrong cabling."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.detectors.base import Detector
from fabwatch.engine.detectors.cabling import Miswiring, against_plan, against_rails, odd_modules
from fabwatch.engine.detectors.slow_links import SAME_SPEED
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb, port_target
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Floats, Indices, which
from fabwatch.util.identity import IdentityWatcher

_SAMPLES = 3


class MiswiredDetector(PortArrays, Detector):
    agreed = column(np.bool_, False)  # Ends whose speeds once agreed are known to share a cable.

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rule = rules.miswired
        self._disagreeing = Persistence(self._rule.disagree_for, _SAMPLES)
        self._cabling = IdentityWatcher()
        self._miswirings: list[Miswiring] = []
        self._since: dict[tuple[int, ...], float] = {}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._since = codec.pairs("since", tuple[int, ...], float, self._since)

    def parts(self) -> dict[str, Part]:
        return {"disagreeing": self._disagreeing}

    def update(self, step: Step) -> Iterator[Finding]:
        wiring, parts = step.wiring, step.readings.inventory.parts
        if self._cabling.changed(wiring, parts):
            planned = wiring.misplaced is not None
            wrong = against_plan(wiring) if planned else against_rails(wiring, self._rule)
            self._miswirings = [*wrong, *odd_modules(wiring, parts, self._rule)]
        found = [*self._miswirings, *self._disagreements(step)]
        self._since = {each.links: self._since.get(each.links, step.now) for each in found}
        for each in found:
            yield Finding(
                kind=Kind.MISWIRED,
                severity=Severity.INFO if each.against == "modules" else Severity.WARNING,
                subject=step.subject(each.links[0]),
                ports=tuple(end for link in each.links for end in wiring.ends(link)),
                began_at=self._since[each.links],
                summary=each.summary,
                cause=each.cause,
                remedies=(each.remedy,),
                evidence={"against": each.against, "links": len(each.links)},
            )

    def _disagreements(self, step: Step) -> Iterator[Miswiring]:
        wiring, readings = step.wiring, step.readings
        track = readings.gauges.get("speed_gbps") or readings.gauges.get("lanes")
        for part in (self, self._disagreeing):
            part.fit(len(wiring))
            part.forget(step.recabled)
        if track and track.sampled:
            ports = which(track.fresh & ~self.agreed & (wiring.peer >= 0))
            slower = np.zeros(self.size, np.bool_)
            if ports.size:
                ratio = _to_far_end(step, ports)
                self.agreed[ports] = (ratio > SAME_SPEED) & (ratio < 1 / SAME_SPEED)
                slower[ports] = (ratio <= SAME_SPEED) & readings.not_down[ports]
            self._disagreeing.update(slower, track.fresh, track.span, track.at)
        for port in which(self._disagreeing.active).tolist():
            yield Miswiring(
                (int(wiring.link_of[port]),),
                "ends",
                f"{wiring.link_name(port)} has a different speed or width at each end",
                "Both ends of a cable run at one speed, so these ports are not on one cable.",
                Remedy(Verb.TRACE_CABLE, port_target(wiring, port)),
            )


def _to_far_end(step: Step, ports: Indices) -> Floats:
    """Divide each port's speed by its peer's. A gearbox changes lanes, so those are a fallback."""
    far, measures = step.wiring.far[ports], map(step.readings.latest, ("speed_gbps", "lanes"))
    by_speed, by_lanes = (each[ports] / each[far] for each in measures)
    return np.where(np.isnan(by_speed), by_lanes, by_speed)
