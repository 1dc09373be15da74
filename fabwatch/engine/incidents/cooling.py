"""Tells a failure of cooling from one hot module, by whether the modules around it warmed too."""

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.common.statistics import smooth
from fabwatch.engine.detectors.optics import HEAT, heat_limit
from fabwatch.engine.incidents.diagnosis import Cause
from fabwatch.engine.incidents.group import warns
from fabwatch.engine.incidents.shared_parts import ROOM, UNREAD_ROOM
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import which
from fabwatch.util.units import MINUTE

_LEARN_EVERY = 5 * MINUTE
# Someone must act on these whatever the heat, so only several at once are left to the cooling.
_BREAKS = Kind.LINK_DOWN, Kind.DEGRADED, Kind.PACKET_LOSS


def is_overheating(finding: Finding) -> bool:
    return HEAT in finding.evidence or finding.evidence.get("diagnosis") == Cause.OVERHEATING


def may_be_heat(finding: Finding) -> bool:
    return is_overheating(finding) or finding.kind is Kind.BER_DRIFT


def _decades(finding: Finding, name: str) -> float:
    value = finding.evidence.get(name)
    return value if isinstance(value, float) else np.nan


def _is_unread(step: Step, finding: Finding) -> bool:
    """Whether a link has no temperature, or one from before its fault was well under way."""
    heat = step.readings.gauges.get(HEAT)
    read_at = [heat.at[x] for x in finding.ports if heat and not np.isnan(heat.value[x])]
    return min(read_at, default=-np.inf) < (finding.began_at + step.now) / 2


class Cooling(PortArrays):
    usual_celsius = column(np.float32, np.nan)

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rule = rules.shared
        self._learnt_at = -np.inf
        self._places: dict[int, Subject] | None = None
        self._high_rise: float | None = None  # This step's 90th percentile, once it is needed.
        self._is_own: dict[Subject, bool] = {}  # By link that warns: heat is not the cause.

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._is_own = codec.pairs("began_cool", Subject, bool, self._is_own)

    def update(self, step: Step, findings: list[Finding]) -> None:
        self._places = self._high_rise = None
        known, self._is_own = self._is_own, {}
        warnings = [x for x in findings if warns(x) and x.subject.type == "link"]
        for x in warnings:
            is_cool = known[x.subject] if x.subject in known else self._is_cool(step, x)
            self._is_own[x.subject] = is_cool
        since = step.now - self._rule.settle
        broken = {x.subject for x in warnings if x.kind in _BREAKS and x.began_at > since}
        if len(broken) < self._rule.links:
            self._is_own |= dict.fromkeys(broken, True)
        if HEAT in step.readings.gauges and abs(step.now - self._learnt_at) >= _LEARN_EVERY:
            self._learnt_at = step.now
            self.fit(len(step.wiring))
            span = np.float32(max(_LEARN_EVERY, step.interval))
            smooth(self.usual_celsius, step.readings.latest(HEAT), span, self._rule.usual_heat_over)

    def has_own_fault(self, subject: Subject) -> bool:
        """Whether a link has had a fault since before its modules warmed up, or broke alone."""
        return self._is_own.get(subject, False)

    def _is_cool(self, step: Step, finding: Finding) -> bool:
        if HEAT not in step.readings.gauges:
            return False
        if self._follows_most_ports(finding) and _is_unread(step, finding):
            return False
        self.fit(len(step.wiring))
        ends = list(finding.ports)
        rises = step.readings.latest(HEAT)[ends] - self.usual_celsius[ends]
        return not (is_overheating(finding) or (rises >= self._rule.warmer_by / 2).any())

    def place_of(self, step: Step, finding: Finding) -> Subject | None:
        """Return the node, rack or room whose cooling explains a finding, if any does."""
        evidence, wiring = finding.evidence, step.wiring
        if not may_be_heat(finding) or self.has_own_fault(finding.subject):
            return None
        if self._follows_most_ports(finding) and _is_unread(step, finding):
            return ROOM if ROOM in self.warm_places(step).values() else UNREAD_ROOM
        if np.isnan(step.readings.latest(HEAT)[list(finding.ports)]).all():
            return None
        if any(self._stands_out(step, end) for end in finding.ports):
            return None
        named = evidence.get("port") or evidence.get("act_at")
        ends = [x for x in finding.ports if str(wiring.ports[x]) == named] or finding.ports
        places = (self.warm_places(step).get(wiring.node_of.item(end)) for end in ends)
        return next(filter(None, places), None)

    def is_proof(self, place: Subject, finding: Finding) -> bool:
        """Whether a finding shows that cooling failed. One rising BER in a warm place does not."""
        is_general = place.type == "room" and self._follows_most_ports(finding)
        return is_overheating(finding) or (is_general and warns(finding))

    def has_cooled(self, step: Step, part: Subject, finding: Finding) -> bool:
        """Whether heat caused it, and it is only waiting to clear."""
        if HEAT in finding.evidence:
            return finding.evidence.get("diagnosis") != Cause.OVERHEATING
        rule = step.rules.of(finding.ports[0]).ber_drift
        is_back = _decades(finding, "latest_rise_decades") < rule.clear_decades
        return is_back and part.type == "room"

    def is_warm(self, step: Step, part: Subject, findings: list[Finding]) -> bool:
        """Whether the cooling of a place with these findings has yet to come back."""
        if part == UNREAD_ROOM:
            return any(map(self._follows_most_ports, findings))
        return part in self.warm_places(step).values()

    def _follows_most_ports(self, finding: Finding) -> bool:
        """Whether most ports' BER has risen too, by enough to explain this one's."""
        shared = _decades(finding, "fleet_rise_decades")
        return _decades(finding, "rise_decades") <= self._rule.heat_spread * shared

    def _stands_out(self, step: Step, port: int) -> bool:
        """Whether a module has warmed by much more than the air around it explains."""
        self.fit(len(step.wiring))
        ports = step.wiring.ports_of(step.wiring.node_of[port])
        rises = step.readings.latest(HEAT)[ports] - self.usual_celsius[ports]
        is_fresh = ~np.isnan(rises)
        if heat := step.readings.gauges.get(HEAT):  # Some sources read modules in turn.
            is_fresh &= heat.at[ports] > heat.at[port] - _LEARN_EVERY
        others = rises[(ports != port) & is_fresh]
        own = rises[ports == port].max(initial=-np.inf)
        if not (others.size and own > 1.5 * max(np.median(others), self._rule.warmer_by)):
            return False
        if ROOM not in self.warm_places(step).values():
            return True
        # A few neighbours do not show how much modules differ. A whole room does.
        if self._high_rise is None:
            everywhere = step.readings.latest(HEAT) - self.usual_celsius
            self._high_rise = float(np.nanquantile(everywhere, 0.9))
        return bool(own > 1.5 * self._high_rise)

    def warm_places(self, step: Step) -> dict[int, Subject]:
        """For each node whose modules have mostly warmed, the widest place that has."""
        if self._places is None:
            self._places = self._find_warm_places(step)
        return self._places

    def _find_warm_places(self, step: Step) -> dict[int, Subject]:
        wiring, celsius = step.wiring, step.readings.latest(HEAT)
        self.fit(len(wiring))
        # Where it was hot from the start, being near the limit is all there is to go by.
        near_limit = heat_limit(step) - self._rule.warmer_by / 2
        is_warm = celsius >= np.fmin(self.usual_celsius + self._rule.warmer_by, near_limit)
        modules, warm = (
            np.bincount(wiring.node_of[each & wiring.current], minlength=len(wiring.nodes))
            for each in (~np.isnan(celsius), is_warm)
        )
        nodes = which(2 * warm > modules).tolist()
        # One module, or one twin module, says nothing of the air around it.
        proof = [wiring.nodes[x] for x in nodes if warm[x] > (1 if wiring.is_host[x] else 2)]
        racks = {node.rack for node in proof}
        if len(proof) > 1 and len(racks) == 1 and (rack := racks.pop()):
            return {x: Subject("rack", rack) for x in nodes if wiring.nodes[x].rack == rack}
        if len(proof) >= self._rule.links:
            return dict.fromkeys(nodes, ROOM)
        return {wiring.node_index[x.name]: Subject("node", x.name) for x in proof}
