"""Finds the faults that began together on a part that they share."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fabwatch.engine.incidents.shared_parts import (
    FABRIC,
    PORTS,
    UNREAD_ROOM,
    is_guessed,
    is_real,
    is_wide,
    shared_parts,
    width,
)
from fabwatch.engine.incidents.switch_trays import behind_few_switches
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.rules.incidents import SharedRule
from fabwatch.model.wiring import NO_PEER

_BLUR = 0.25
_MIN_FABRIC_LINKS = 12  # With fewer, a few unrelated faults would be a large share of the fabric.
OUTAGES = Kind.NODE_DOWN, Kind.LINK_DOWN
SHARP = *OUTAGES, Kind.FLAP, Kind.DEGRADED  # One sample dates these.


class Cluster(NamedTuple):
    part: Subject
    findings: list[Finding]  # By onset.
    within: float  # How far apart their onsets may be.


def sample_slack(rule: SharedRule, step: Step, finding: Finding) -> float:
    """How far apart two things may seem, given the samples of a finding, and be simultaneous."""
    spacing = max(map(step.readings.spacing.item, finding.ports), default=step.interval)
    return max(rule.together, rule.intervals * float(spacing) * 1.05)


def _onset_slack(rule: SharedRule, step: Step, finding: Finding) -> float:
    # A ramp, or a rare event, has no sharp onset: the longer it took to show, the vaguer it is.
    is_sharp = finding.kind in SHARP
    blur = 0 if is_sharp else _BLUR * (step.now - finding.began_at)
    return max(sample_slack(rule, step, finding), blur)


def clusters(
    rule: SharedRule, step: Step, findings: Sequence[Finding], new: Sequence[Finding]
) -> list[Cluster]:
    """Return each set of findings that has a new one and could have one cause, likeliest first."""
    fresh: dict[tuple[Subject, Kind | None], list[Finding]] = {}
    for finding in new:
        for key in _keys(step, finding):
            fresh.setdefault(key, []).append(finding)
    slacks = {id(each): _onset_slack(rule, step, each) for each in new}
    earliest = min(each.began_at - slacks[id(each)] for each in new)
    sharing: dict[tuple[Subject, Kind | None], list[Finding]] = {key: [] for key in fresh}
    for finding in sorted((x for x in findings if x.began_at >= earliest), key=_onset):
        for key in _keys(step, finding):
            if key in sharing:
                sharing[key].append(finding)
    found = []
    for key, candidates in sharing.items():
        within = max(slacks[id(each)] for each in fresh[key])
        if is_guessed(key[0]):  # Time is all that they are known to share, so it must fit closely.
            within = max(rule.together, within / rule.intervals)
            down_at = step.down_log.disturbed_at
            latest = down_at[fresh[key][0].ports[0]]
            candidates = [
                x
                for x in candidates
                if x.kind is not Kind.FLAP
                or math.isclose(down_at[x.ports[0]], latest, rel_tol=0, abs_tol=within)
            ]
        first, last = (pick(map(_onset, fresh[key])) for pick in (min, max))
        near = [x for x in candidates if first - within <= x.began_at <= last + within]
        if key[0].type == "switch_tray":
            near = behind_few_switches(rule, step, near)
        run = _longest_run(near, within, slacks)
        if len({each.subject for each in run}) > 1 and is_real(step, key[0], run[0]):
            found.append(Cluster(key[0], run, within))
    found += _flapping_in_step(rule, step, findings, fresh.keys())
    found = [x for x in found if not _is_chance(step, x, findings)]
    # Of two racks that the same links join, the one with fewer other links fits better.
    sizes = _ports_by_rack(step) if any(x.part.type == "rack" for x in found) else {}
    return sorted(found, key=lambda x: (*_likelihood(x), sizes.get(x.part, 0)))


def _flapping_in_step(
    rule: SharedRule,
    step: Step,
    findings: Sequence[Finding],
    keys: Collection[tuple[Subject, Kind | None]],
) -> Iterator[Cluster]:
    """Yield the links of a module or cable that now flap together, whenever each began."""
    legs: dict[Subject, list[Finding]] = {
        part: [] for part, kind in keys if kind is None and not is_guessed(part)
    }
    for finding in findings if legs else ():
        if finding.kind is Kind.FLAP and finding.severity is not Severity.INFO:
            for part in legs.keys() & shared_parts(step, finding):
                legs[part].append(finding)
    for part, flaps in legs.items():
        if len(flaps) > 1 and is_real(step, part, flaps[0]):
            within = _same_moment(rule, sample_slack(rule, step, flaps[0]))
            if np.ptp(step.down_log.disturbed_at[[x.ports[0] for x in flaps]]) <= within:
                yield Cluster(part, sorted(flaps, key=_onset), within)


def _same_moment(rule: SharedRule, slack: float) -> float:
    """Allow half a sample, since the ports of one sample are not all read at once."""
    return max(rule.together, slack / rule.intervals / 2)


def _is_chance(step: Step, cluster: Cluster, findings: Sequence[Finding]) -> bool:
    """Whether uncabled ports flap in step by chance: more went down just once at that time."""
    if cluster.part != PORTS or cluster.findings[0].kind is not Kind.FLAP:
        return False
    lone = [x.ports[0] for x in findings if x.kind is Kind.FLAP and x.severity is Severity.INFO]
    down_at = step.down_log.disturbed_at
    near = np.isclose(down_at[lone], down_at[cluster.findings[0].ports[0]], 0, cluster.within)
    near &= step.wiring.peer[lone] == NO_PEER
    return bool(near.sum() > len(cluster.findings))


def is_pair(rule: SharedRule, step: Step, cluster: Cluster) -> bool:
    """Whether it is two hosts, or two switches, that were lost at the same moment."""
    lost = [x for x in cluster.findings if x.kind is Kind.NODE_DOWN]
    if cluster.part.type not in ("rack", "nodes") or not len(lost) == len(cluster.findings) == 2:
        return False
    wiring = step.wiring
    roles = {bool(wiring.is_host[wiring.node_index[str(x.subject.name)]]) for x in lost}
    within = _same_moment(rule, cluster.within)
    warn = all(x.severity is not Severity.INFO for x in lost)
    return warn and len(roles) == 1 and lost[1].began_at - lost[0].began_at <= within


def is_enough(
    rule: SharedRule, step: Step, cluster: Cluster, group_of: Mapping[Subject, Subject]
) -> bool:
    """Whether a cluster is too large for chance, and no narrower group explains it as well."""
    part, subjects = cluster.part, {each.subject for each in cluster.findings}
    largest = max(Counter(group_of.get(x, x) for x in subjects).values())
    # On a wide part, one more fault beside a group is a coincidence.
    is_group = largest > (2 if part.type == "nodes" else 1)  # A pair of nodes may be a start.
    if len(subjects) - largest < 1 + (is_wide(part) and is_group):
        return False
    if part == PORTS:
        ports = [each.ports[0] for each in cluster.findings]
        is_ethernet = step.wiring.is_ethernet[ports]
        is_infiniband = ~np.isnan(step.readings.setting("active")[ports]) & ~is_ethernet
        is_mixed = is_ethernet.any() and is_infiniband.any()  # No cable or switch has both.
        return len(set(step.wiring.node_of[ports])) > 1 and not is_mixed
    if part == UNREAD_ROOM:
        return len(subjects) >= 2 * rule.links
    if part == FABRIC:
        return _covers_fabric(rule, step, cluster.findings)
    if part.type == "rack" and len(subjects) < rule.links:  # A small rack can fail as a whole.
        nodes = (Subject("node", x.name) for x in step.wiring.nodes if x.rack == part.name)
        return all(each in subjects for each in nodes)
    return len(subjects) >= (rule.legs if part.type in ("module", "cable") else rule.links)


def _covers_fabric(rule: SharedRule, step: Step, findings: Sequence[Finding]) -> bool:
    wiring = step.wiring
    hosts = (wiring.find_node(str(x.subject.name)) for x in findings if x.subject.type == "node")
    if sum(x is not None and bool(wiring.is_host[x]) for x in hosts) == len(findings):
        return False
    if step.is_final and findings[0].kind not in OUTAGES:  # Saved output has no onsets.
        return False
    links = np.unique(wiring.link_of[[port for each in findings for port in each.ports]])
    used = step.readings.working_gbps[wiring.links] > 0
    used &= ~wiring.inside_host[wiring.links] | wiring.inside_host[links].any()
    counted = np.zeros(len(wiring), np.bool_)
    counted[links] = counted[wiring.links[used]] = True
    total = np.count_nonzero(counted)
    return len(links) >= max(_MIN_FABRIC_LINKS, rule.links, rule.fabric_share * total)


def _keys(step: Step, finding: Finding) -> Iterator[tuple[Subject, Kind | None]]:
    """Yield each part of a finding, with the kind that others must have to be grouped with it."""
    for part in shared_parts(step, finding):
        if part.type in ("module", "cable"):  # A small part can fail each link in its own way.
            yield part, None
        elif is_wide(part) and part != PORTS and finding.kind in OUTAGES:
            yield part, Kind.NODE_DOWN
        else:
            yield part, finding.kind


def _onset(finding: Finding) -> float:
    return finding.began_at


def _likelihood(cluster: Cluster) -> tuple[float, int]:
    """A wide part must explain two more faults than a narrow one, to come before it."""
    part, size = cluster.part, len({each.subject for each in cluster.findings})
    if part.type == "switch_tray":  # Its pattern is too exact for chance.
        return -np.inf, width(part)
    if part == PORTS:  # Half of them may be the far ends of the others.
        return -size / 2, width(part)
    if part.type == "nodes":  # It says the least, so it loses to a rack and to the fabric.
        return 2 - size, width(FABRIC) + 1
    return is_wide(part) + (part == FABRIC) - size, width(part)


def _ports_by_rack(step: Step) -> Mapping[Subject, int]:
    sizes = Counter[Subject]()
    for index, node in enumerate(step.wiring.nodes):
        if node.rack:
            sizes[Subject("rack", node.rack)] += len(step.wiring.ports_of(index))
    return sizes


def _longest_run(findings: list[Finding], within: float, new: Mapping[int, float]) -> list[Finding]:
    """Return the longest run of findings that began close together, and that has a new one."""
    best, first, last_new = slice(0, 0), 0, -1
    for last, finding in enumerate(findings):
        last_new = last if id(finding) in new else last_new
        while finding.began_at - findings[first].began_at > within:
            first += 1
        if last_new >= first and last + 1 - first > best.stop - best.start:
            best = slice(first, last + 1)
    return findings[best]
