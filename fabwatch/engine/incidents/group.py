"""One group of faults with a shared cause: its findings, and whether it has recovered."""

from dataclasses import dataclass, field

import numpy as np

from fabwatch.engine.incidents.condition import Visibility
from fabwatch.engine.incidents.shared_parts import (
    FABRIC,
    ROOM,
    UNREAD_ROOM,
    merged,
    with_peak,
)
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.util.records import replace

_STRAGGLERS = 0.1  # A group has recovered once no more than this share of it is left.
_SIGNS_OF_HEAT = {ROOM: Kind.OPTICS, UNREAD_ROOM: Kind.BER_DRIFT}


@dataclass(slots=True)
class Group:
    members: set[Subject] = field(default_factory=set)
    has_warned: bool = False
    warned: list[Finding] = field(default_factory=list)  # Last warnings of unrecovered links.
    recovered: list[Finding] = field(default_factory=list)
    peak: int = 0  # The most members that it has had.
    most_links: dict[Kind, int] = field(default_factory=dict)  # That have warned at once.
    recovered_at: float | None = None
    is_heat: bool = False
    is_symptoms: bool = False  # It began as symptoms, whose cause may show later.
    # In an outage of several nodes: the links that it took down, when, and its last warning.
    links: set[int] = field(default_factory=set)
    began_at: float = 0.0
    outage: Finding | None = None

    def has_recovered(self, step: Step, held: list[Finding]) -> bool:
        self.peak = max(self.peak, len(self.members), 1)
        if self.began_at:
            held = [each for each in held if each.kind is not Kind.FLAP]
            down = len(self.links & step.down_log.state.down.keys())
            if down > max(_STRAGGLERS, 1 / self.peak) * len(self.links):
                return False
        hidden = {each.subject for each in self.warned} - {each.subject for each in held}
        left = len({each.subject for each in held} | hidden)
        return left <= max(1, _STRAGGLERS * self.peak)

    def is_in_outage(self, step: Step, part: Subject, finding: Finding) -> bool:
        if not (self.links and self.has_warned and finding.began_at >= self.began_at):
            return False
        if part == FABRIC and self.recovered_at is None:
            return True
        # A port that fell silent with the others is seen to be down only once its switch is back.
        up_at = step.down_log.state.up_at[list(finding.ports)].max()
        return -np.inf < up_at < self.began_at or links_of(step, finding) <= self.links

    def findings(
        self,
        step: Step,
        part: Subject,
        held: list[Finding],
        warning: set[Subject],
        forget_after: float,
    ) -> list[Finding]:
        """Merge the findings that its members have now into one for each kind."""
        before = self.warned
        hidden = self._update_warnings(step, held, warning, forget_after)
        self.members |= {each.subject for each in hidden}
        # If only hidden links are left, the tracker holds the incident open and says why.
        held += [] if before == hidden == self.warned else hidden
        if self.began_at and self.recovered_at is not None:
            since = self.recovered_at
            held = [as_info(x) if is_quiet_flap(step, x, since) else x for x in held]
        self.has_warned |= len(warning_subjects(held)) > 1
        alike: dict[tuple[Kind, Severity], list[Finding]] = {}
        single_down = next((each for each in held if _is_single_down(each) and warns(each)), None)
        for finding in sorted(held, key=lambda each: not warns(each)):
            like = single_down if single_down and _is_single_down(finding) else finding
            alike.setdefault((like.kind, like.severity), []).append(finding)
        recovered = tuple(self.recovered)
        found = [replace(merged(step.wiring, part, x), recovered=recovered) for x in alike.values()]
        found = [self._with_most_links(each) for each in found]
        sign = _SIGNS_OF_HEAT.get(part)
        if any(x.kind is sign and warns(x) for x in found):
            # The heat leads the incident, whatever it has done to some of the links.
            harms = (x for x in found if warns(x) and x.kind not in _SIGNS_OF_HEAT.values())
            also = next((f". Also, {x.members[0].summary}" for x in harms), "")
            found = [
                replace(x, summary=x.summary + also) if x.kind is sign else as_info(x)
                for x in found
            ]
        if any(map(warns, found)):
            if self.links and found[0].kind is Kind.NODE_DOWN:
                found[0] = with_peak(found[0], self.outage)
                self.outage = replace(found[0], members=(), recovered=())
        elif self.outage and not self.links.isdisjoint(step.down_log.state.down):
            # Its nodes are back, and their last links have no finding yet.
            found.append(self.outage)
        return found

    def _update_warnings(
        self, step: Step, held: list[Finding], warning: set[Subject], forget_after: float
    ) -> list[Finding]:
        """Record which links recovered. Return the last warnings of those down or unseen."""
        view, hidden = Visibility(step.now, step.interval, step.readings), list[Finding]()
        for last in (each for each in self.warned if each.subject not in warning):
            if not view.is_gone(last.ports[0], forget_after):
                is_hidden = view.why_untestable(last.ports[0])
                (hidden if is_hidden else self.recovered).append(replace(last, harm=None))
        repaired = set(
            map(step.subject, {*step.renewed.tolist()}.difference(step.relearnt.tolist()))
        )
        hidden = [each for each in hidden if each.subject not in repaired]
        self.recovered = [
            x for x in self.recovered if x.subject not in repaired and x.subject not in warning
        ]
        live = [x for x in held if x.kind.traits.physical and warns(x)]
        self.warned = live * (self.has_warned or len({x.subject for x in live}) > 1) + hidden
        return hidden

    def _with_most_links(self, finding: Finding) -> Finding:
        """Say how large a group was. Its last summary is the one that a resolved incident keeps."""
        if finding.kind is Kind.NODE_DOWN or not warns(finding):
            return finding
        size = len(finding.members)
        most = self.most_links[finding.kind] = max(size, self.most_links.get(finding.kind, 0))
        if most == size:
            return finding
        return replace(
            finding, summary=f"{finding.summary}. At its peak, this affected {most} links"
        )


def links_of(step: Step, finding: Finding) -> set[int]:
    return set(map(step.wiring.link_of.item, finding.ports))


def warning_subjects(findings: list[Finding]) -> set[Subject]:
    return {x.subject for x in findings if warns(x) and not _is_single_down(x)}


def as_info(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.INFO)


def is_quiet_flap(step: Step, finding: Finding, since: float) -> bool:
    """Whether it is a flap, and its link has not been down since then."""
    return finding.kind is Kind.FLAP and step.down_log.disturbed_at[finding.ports[0]] <= since


def warns(finding: Finding) -> bool:
    return finding.severity is not Severity.INFO


def _is_single_down(finding: Finding) -> bool:
    """Whether it is a single down. One that ended a job warns, but still belongs to the group."""
    return finding.kind is Kind.FLAP and finding.evidence.get("downs") == 1
