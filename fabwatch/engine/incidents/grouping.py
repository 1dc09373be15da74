"""Groups links of one cable, node or rack that fail in the same way at the same time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.incidents.condition import Visibility
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec

# By the type of a group's subject, narrowest first: the suspected part, and the remedies.
_SHARED_PARTS = {
    "cable": ("the breakout cable or its module", (Verb.RESEAT_BREAKOUT, Verb.REPLACE_CABLE)),
    "node": ("a shared module, board, fan or power supply of {name}", (Verb.CHECK_SHARED_PARTS,)),
    "rack": ("the power, cooling or cable tray of rack {name}", (Verb.CHECK_RACK,)),
}
_NARROWEST_FIRST = list(_SHARED_PARTS)
_RAMP_BLUR = 0.25


@dataclass(slots=True)
class _Group:
    onsets: dict[Kind, float]
    members: set[Subject]
    has_warned: bool = False
    warned: list[Finding] = field(default_factory=list)  # Last warnings of unrecovered links.
    recovered: list[Finding] = field(default_factory=list)


class SharedCauses(Part):
    def __init__(self, rules: Rules) -> None:
        self._rule, self._forget_after = rules.shared, rules.incident.forget_after
        self._groups: dict[Subject, _Group] = {}
        self._seen: set[tuple[Subject, Kind]] | None = set()

    def sync_state(self, codec: StateCodec) -> None:
        self._groups = codec.pairs("groups", Subject, _Group, self._groups)
        seen = None if codec.loading else self._seen  # Older checkpoints lack it.
        self._seen = codec.value("seen", set[tuple[Subject, Kind]] | None, seen)

    def group(self, step: Step, findings: Iterable[Finding]) -> list[Finding]:
        result: list[Finding] = []
        candidates: list[Finding] = []
        for finding in findings:
            (candidates if finding.kind.traits.group_symptom else result).append(finding)
        seen, self._seen = self._seen, {(each.subject, each.kind) for each in candidates}
        if seen is not None and (new := self._seen - seen):
            self._form(step, candidates, new)
        of_subject: dict[Subject, list[Finding]] = {}
        for finding in candidates:
            of_subject.setdefault(finding.subject, []).append(finding)
        warning = {each.subject for each in candidates if _warns(each)}
        for subject, group in list(self._groups.items()):
            group.members &= of_subject.keys()
            held = [each for member in sorted(group.members) for each in of_subject.pop(member)]
            before = group.warned
            hidden = self._update_warnings(step, group, held, warning)
            # If only hidden links are left, the tracker holds the incident open and says why.
            held += [] if before == hidden == group.warned else hidden
            result += self._group_findings(subject, group, held)
            group.members |= {each.subject for each in hidden}
            if not group.members:
                del self._groups[subject]
        return result + [finding for each in of_subject.values() for finding in each]

    def group_of(self, subject: Subject) -> Subject:
        """Return the group that a subject belongs to, or else the subject itself."""
        return next((x for x, group in self._groups.items() if subject in group.members), subject)

    def _form(self, step: Step, findings: list[Finding], new: set[tuple[Subject, Kind]]) -> None:
        """Form or extend groups. Only new findings do so, so a new interval regroups nothing."""
        within = self._rule.intervals * step.interval * 1.05
        taken = {member for group in self._groups.values() for member in group.members}
        sharing: dict[tuple[Subject, Kind], list[Finding]] = {}
        for finding in sorted(findings, key=lambda each: each.began_at):
            if finding.subject not in taken:
                for part in _shared_parts(step, finding):
                    sharing.setdefault((part, finding.kind), []).append(finding)

        def likeliest(key: tuple[Subject, Kind]) -> tuple[int, int]:
            return -len(_together(sharing[key], within)), _NARROWEST_FIRST.index(key[0].type)

        for part, kind in sorted(sharing, key=likeliest):
            free = [each for each in sharing[part, kind] if each.subject not in taken]
            onset = self._groups[part].onsets.get(kind) if part in self._groups else None
            # A ramp has no sharp onset: the longer it took to show, the less exactly it is dated.
            blur = _RAMP_BLUR * (step.now - (onset or step.now)) * kind.traits.gradual
            fresh = [x for x in free if (x.subject, kind) in new]
            if not fresh:
                continue
            joining = [x for x in fresh if onset and abs(x.began_at - onset) <= max(within, blur)]
            earliest, latest = fresh[0].began_at - within, fresh[-1].began_at + within
            near = [x for x in free if earliest <= x.began_at <= latest]
            if not joining and len(cluster := _together(near, within)) >= self._rule.links:
                joining, onset = cluster, cluster[len(cluster) // 2].began_at
            if joining and onset is not None:
                group = self._groups.setdefault(part, _Group({}, set()))
                group.onsets[kind] = onset
                group.members |= {each.subject for each in joining}
                taken |= group.members

    def _update_warnings(
        self, step: Step, group: _Group, held: list[Finding], warning: set[Subject]
    ) -> list[Finding]:
        """Record which links recovered. Return the last warnings of those down or unseen."""
        view, hidden = Visibility(step.now, step.interval, step.readings), list[Finding]()
        for last in (each for each in group.warned if each.subject not in warning):
            if not view.is_gone(last.ports[0], self._forget_after):
                is_hidden = view.why_untestable(last.ports[0])
                (hidden if is_hidden else group.recovered).append(replace(last, harm=None))
        repaired = set(map(step.subject, np.setdiff1d(step.renewed, step.relearnt).tolist()))
        hidden = [each for each in hidden if each.subject not in repaired]
        group.recovered = [
            x for x in group.recovered if x.subject not in repaired and x.subject not in warning
        ]
        live = [x for x in held if x.kind.traits.physical and _warns(x)]
        group.warned = live * (group.has_warned or len({x.subject for x in live}) > 1) + hidden
        return hidden

    def _group_findings(
        self, subject: Subject, group: _Group, held: list[Finding]
    ) -> list[Finding]:
        warning = {each.subject for each in held if _warns(each) and not _is_single_down(each)}
        alone = []
        # A link that gets worse alone, after one shared down, leaves the group.
        if len(warning) == 1 and not group.has_warned:
            alone = [each for each in held if each.subject in warning]
            held = [each for each in held if each.subject not in warning]
            group.members -= warning
        group.has_warned |= len(warning) > 1
        alike: dict[tuple[Kind, Severity], list[Finding]] = {}
        single_down = next((each for each in held if _is_single_down(each) and _warns(each)), None)
        for finding in sorted(held, key=lambda each: not _warns(each)):
            like = single_down if single_down and _is_single_down(finding) else finding
            alike.setdefault((like.kind, like.severity), []).append(finding)
        merged = (_merged(subject, each) for each in alike.values())
        return alone + [replace(each, recovered=tuple(group.recovered)) for each in merged]


def _warns(finding: Finding) -> bool:
    return finding.severity is not Severity.INFO


def _is_single_down(finding: Finding) -> bool:
    """Whether it is a single down. One that ended a job warns, but still belongs to the group."""
    return finding.kind is Kind.FLAP and finding.evidence.get("downs") == 1


def _shared_parts(step: Step, finding: Finding) -> Iterator[Subject]:
    wiring, (scope, name) = step.wiring, finding.subject
    if finding.kind.traits.physical and isinstance(name, int):
        nodes = {wiring.nodes[wiring.node_of[end]] for end in finding.ports}
        cable = wiring.cables.get(name)
        yield from [Subject("cable", cable.cable)] if cable and cable.cable else []
        yield from (Subject("node", node.name) for node in sorted(nodes, key=lambda x: x.name))
    else:
        nodes = {wiring.nodes[wiring.node_index[str(name)]]} if scope == "node" else set()
    yield from (Subject("rack", rack) for rack in sorted({x.rack for x in nodes if x.rack}))


def _together(findings: list[Finding], within: float) -> list[Finding]:
    """Return the longest run of findings that began close together. They are sorted by onset."""
    best, first = slice(0, 0), 0
    for last, finding in enumerate(findings):
        while finding.began_at - findings[first].began_at > within:
            first += 1
        if last + 1 - first > best.stop - best.start:
            best = slice(first, last + 1)
    return findings[best]


def shared_target(subject: Subject) -> Target:
    """Return the cable, node or rack that a group is about."""
    assert subject.type != "link"
    place = str(subject.name) if subject.type == "node" else f"{subject.type} {subject.name}"
    return Target(subject.type, str(subject.name), place, cable=place * (subject.type == "cable"))


def _merged(subject: Subject, members: list[Finding]) -> Finding:
    first = members[0]
    if len(members) == 1:
        return replace(first, subject=subject, harm=None, members=(first,))
    suspect, verbs = _SHARED_PARTS[subject.type]
    suspect, target = suspect.format(name=subject.name), shared_target(subject)
    what = "nodes" if first.kind is Kind.NODE_DOWN else "links"
    symptom = first.kind.traits.group_symptom
    summary = f"{len(members)} {what} of {target.place} {symptom}. For one, {first.summary}"
    return replace(
        first,
        subject=subject,
        ports=tuple(dict.fromkeys(port for each in members for port in each.ports)),
        began_at=min(each.began_at for each in members),
        summary=summary,
        cause=f"Shared component: they failed together, which points to {suspect}.",
        remedies=tuple(Remedy(x, target) for x in verbs) if _warns(first) else first.remedies,
        evidence={"diagnosis": "shared_component", "shared": target.place, "members": len(members)},
        harm=None,
        magnitude=len(members),
        members=tuple(members),
    )
