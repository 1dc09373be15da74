"""Groups the faults that have one cause, from a twin-port module up to the whole fabric.

A group grows as more faults show, and may be taken over by a wider one. It lasts until it has
recovered and settled. Any member that is still broken then stands alone.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.incidents.clusters import OUTAGES, SHARP, Cluster, clusters, is_enough, is_pair
from fabwatch.engine.incidents.cooling import Cooling, may_be_heat
from fabwatch.engine.incidents.group import (
    Group,
    as_info,
    is_quiet_flap,
    links_of,
    warning_subjects,
    warns,
)
from fabwatch.engine.incidents.shared_parts import (
    NODES,
    PORTS,
    ROOM,
    is_wide,
    node_name,
    width,
)
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec


class SharedCauses(Part):
    def __init__(self, rules: Rules) -> None:
        self._rule, self._forget_after = rules.shared, rules.incident.forget_after
        self._cooling = Cooling(rules)
        self._groups: dict[Subject, Group] = {}
        self._group_of: dict[Subject, Subject] = {}  # By member.
        self._seen: set[tuple[Subject, Kind]] | None = set()
        self._warning: set[Subject] | None = None  # The subjects that warned in the last step.
        self._started_at: float | None = None
        self._waiting: dict[Subject, float] = {}  # Until when each warning is held back.

    def parts(self) -> dict[str, Part]:
        return {"cooling": self._cooling}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._groups = codec.pairs("groups", Subject, Group, self._groups)
        self._waiting = codec.pairs("waiting", Subject, float, self._waiting)
        self._warning = codec.value("warning", set[Subject] | None, self._warning)
        self._started_at = codec.value("started_at", float | None, self._started_at)
        seen = None if codec.loading else self._seen  # Older checkpoints lack it.
        self._seen = codec.value("seen", set[tuple[Subject, Kind]] | None, seen)
        self._index()

    def group(self, step: Step, findings: Iterable[Finding]) -> list[Finding]:
        self._started_at = self._started_at or step.now
        result: list[Finding] = []
        of_subject: dict[Subject, list[Finding]] = {}
        for finding in findings:
            if finding.kind.traits.group_symptom and finding.ports:
                of_subject.setdefault(finding.subject, []).append(finding)
            else:
                result.append(finding)
        candidates = [finding for each in of_subject.values() for finding in each]
        self._cooling.update(step, candidates)
        warning = {each.subject for each in candidates if warns(each)}
        seen, self._seen = self._seen, {(each.subject, each.kind) for each in candidates}
        worse = set() if self._warning is None else warning - self._warning
        self._warning = warning
        released = self._release(step, of_subject)
        # Only a change forms groups, so a new interval regroups nothing.
        if seen is not None and (self._seen - seen or worse or released):
            changed = worse | released.keys()
            new = [x for x in candidates if (x.subject, x.kind) not in seen or x.subject in changed]
            self._form(step, candidates, new, worse, released)
        for subject, group in list(self._groups.items()):
            group.members &= of_subject.keys()
            held = [each for member in sorted(group.members) for each in of_subject.pop(member)]
            result += group.findings(step, subject, held, warning, self._forget_after)
            if not (group.members or group.links or group.is_heat):
                del self._groups[subject]
        self._index()
        self._waiting = {x: until for x, until in self._waiting.items() if step.now < until}
        for subject in self._waiting.keys() & of_subject.keys():
            of_subject[subject] = list(map(as_info, of_subject[subject]))
        return result + [finding for each in of_subject.values() for finding in each]

    def group_of(self, subject: Subject) -> Subject:
        """Return the group that a subject belongs to, or else the subject itself."""
        return self._group_of.get(subject, subject)

    def is_apart_from_heat(self, subject: Subject) -> bool:
        """Whether cooling has failed, and a link has a fault of its own."""
        is_own = self._cooling.has_own_fault(subject)
        return is_own and any(x.is_heat for x in self._groups.values())

    def _index(self) -> None:
        self._group_of = {x: part for part, group in self._groups.items() for x in group.members}

    def _form(
        self,
        step: Step,
        findings: list[Finding],
        new: list[Finding],
        worse: set[Subject],
        released: dict[Subject, Subject],
    ) -> None:
        new = [x for x in new if x.subject in released or not self._join_by_place(step, x)]
        if not new:
            return
        # What heat explains is no evidence of a wider fault.
        heated = {x for group in self._groups.values() if group.is_heat for x in group.members}
        findings = [x for x in findings if not (x.subject in heated and may_be_heat(x))]
        found = clusters(self._rule, step, findings, new)
        for cluster in found:
            part = self._name(step, cluster)
            mine = [x for x in cluster.findings if self._can_take(part, x.subject)]
            if cluster.part == PORTS:  # A fault that was there from the start has no onset.
                known = (self._started_at or 0) + self._rule.together + 2 * cluster.within
                mine = [x for x in mine if x.kind.traits.drops_link or x.began_at > known]
            group, warning = self._groups.get(part), warning_subjects(mine)
            if group and group.recovered_at is not None:
                mine = [x for x in mine if released.get(x.subject) != part]
            if len(warning) == 1 and not (group and group.has_warned):
                mine = [x for x in mine if x.subject not in warning]
            cluster = cluster._replace(findings=mine)
            is_known = any(self._group_of.get(x.subject) == part for x in mine)
            if is_known or (len(mine) > 1 and is_enough(self._rule, step, cluster, self._group_of)):
                self._add(step, part, mine)
            elif not step.is_final:
                self._hold_back(step, cluster, worse)
        for cluster in found:  # A pair is the weakest evidence, so it gets only what is left.
            is_free = not any(x.subject in self._group_of for x in cluster.findings)
            if is_free and is_pair(self._rule, step, cluster):
                self._add(step, self._name(step, cluster), cluster.findings)

    def _join_by_place(self, step: Step, finding: Finding) -> bool:
        """Add a finding to a failure of cooling, or to an outage, whenever it began."""
        place = self._cooling.place_of(step, finding)
        if place and (place in self._groups or self._cooling.is_proof(place, finding)):
            if self._can_take(place, finding.subject):
                self._add(step, place, [finding]).is_heat = True
                for part, group in list(self._groups.items()):  # The heat has spread.
                    if group.is_heat and place == ROOM != part:
                        self._take_over(place, part)
            return True
        if finding.kind is Kind.NODE_DOWN or finding.kind.traits.drops_link:
            # Links bounce, and nodes restart once more, on the way back up.
            for part, group in self._groups.items():
                is_free = self._can_take(part, finding.subject)
                if is_free and group.is_in_outage(step, part, finding):
                    self._add(step, part, [finding])
                    return True
        return False

    def _name(self, step: Step, cluster: Cluster) -> Subject:
        """Return the subject of the group that a cluster would join or form."""
        part, first = cluster.part, cluster.findings[0]
        if part not in (NODES, PORTS):
            return part
        sizes = Counter(self.group_of(each.subject) for each in cluster.findings)
        for group, size in sizes.most_common():
            # A group with half of the ports has one end of each link, and names their part.
            is_half = group in self._groups and 2 * size >= sizes.total()
            if group.type == part.type or (part == PORTS and is_half):
                return group
        name = node_name(step.wiring, first) if part == NODES else step.wiring.ports[first.ports[0]]
        return part._replace(name=f"{name} and others")

    def _can_take(self, part: Subject, member: Subject) -> bool:
        group = self._group_of.get(member)
        if group is None or group == part:
            return True
        return width(group) < width(part) and group.type != "switch_tray"

    def _add(self, step: Step, part: Subject, findings: list[Finding]) -> Group:
        group = self._groups.setdefault(part, Group(is_symptoms=findings[0].kind.traits.symptom))
        for finding in findings:
            if (old := self._group_of.get(finding.subject, part)) != part:
                self._take_over(part, old)
            group.members.add(finding.subject)
            self._group_of[finding.subject] = part
            if finding.kind in OUTAGES and is_wide(part):
                group.began_at = min(group.began_at if group.links else np.inf, finding.began_at)
                group.links |= links_of(step, finding)
        return group

    def _take_over(self, part: Subject, narrower: Subject) -> None:
        group, old = self._groups[part], self._groups.pop(narrower)
        group.members |= old.members
        group.has_warned |= old.has_warned
        self._group_of |= dict.fromkeys(old.members, part)

    def _hold_back(self, step: Step, cluster: Cluster, worse: set[Subject]) -> None:
        """Let one of two warnings page. The other waits to see if a third makes them a group."""
        warning = [x for x in cluster.findings if warns(x) and x.subject not in self._group_of]
        subjects = sorted(dict.fromkeys(x.subject for x in warning), key=lambda x: x in worse)
        if len(subjects) >= self._rule.links or cluster.part.type == "fabric":
            return
        free = [x for x in subjects if x not in self._waiting]
        # Links that fail sharply, in one sample, have all shown by now.
        is_whole = all(x.kind in SHARP and x.subject.type == "link" for x in warning)
        for subject in free[1:]:
            if subject in worse and not (is_whole and free[0] in worse):
                self._waiting[subject] = step.now + cluster.within

    def _release(
        self, step: Step, of_subject: dict[Subject, list[Finding]]
    ) -> dict[Subject, Subject]:
        """Take out the members that their groups no longer explain. Return each one's group."""
        released: dict[Subject, Subject] = {}
        for part, group in list(self._groups.items()):
            group.links = {x for x in group.links if not step.rules.ignores((x,))}
            held = [x for member in group.members for x in of_subject.get(member, ())]
            leaving = warning_subjects(held)
            # The others did not recover if they became this member's symptoms.
            is_cause = group.is_symptoms and any(x.kind.traits.physical and warns(x) for x in held)
            if is_cause or not self._has_recovered(step, part, group, held):
                group.recovered_at = None
            elif group.recovered_at is None:
                group.recovered_at = step.now
            if group.recovered_at and step.now - group.recovered_at >= self._rule.settle:
                # A flap that is only fading is not still broken.
                broken = (x for x in held if not is_quiet_flap(step, x, group.recovered_at))
                leaving = {x.subject for x in broken if not self._cooling.has_cooled(step, part, x)}
                group.links, group.outage, group.is_heat = set(), None, False
                group.warned = [x for x in group.warned if x.subject not in leaving]
            elif group.is_heat:
                leaving = set(filter(self._cooling.has_own_fault, leaving))
                group.warned = [x for x in group.warned if x.subject not in leaving]
            # A link that gets worse alone, after one shared down, leaves the group too.
            elif len(leaving) != 1 or group.has_warned:
                continue
            group.members -= leaving
            released |= dict.fromkeys(leaving, part)
            if leaving and not group.members:
                del self._groups[part]
        if released:
            self._index()
        return released

    def _has_recovered(self, step: Step, part: Subject, group: Group, held: list[Finding]) -> bool:
        if group.is_heat:
            return not self._cooling.is_warm(step, part, held)
        return group.has_recovered(step, held)
