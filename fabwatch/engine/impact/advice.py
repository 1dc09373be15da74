"""Adds a caution to each remedy that takes a link down: what that would do to running jobs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from fabwatch.engine.actions.commands import switch_end
from fabwatch.engine.impact.removal import (
    NO_MANAGER,
    Removal,
    Safety,
    Situation,
    assess,
    has_no_master,
    managers_lost,
    switches_parted,
)
from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.incidents.shared_parts import MAX_BREAKOUT
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Caution, Stops, stopped_by
from fabwatch.model.rules import Rules
from fabwatch.model.subnet import Subnet
from fabwatch.model.topology import NO_DETAILS
from fabwatch.model.wiring import Wiring
from fabwatch.model.wording import job_text
from fabwatch.util.identity import Cache, IdentityWatcher
from fabwatch.util.records import replace
from fabwatch.util.units import list_some, plural

_UNKNOWN_EFFECT = Caution("fabwatch cannot tell what this would do to running jobs.")
_UNHEALTHY = Caution(
    "UFM lists the link as unhealthy, but may still route through it: check that there first."
)
_MAX_ASSESSED = 16  # Each needs a search of the fabric. The rest refer to `what-if`.


class _Work(NamedTuple):
    """The links and hosts that a finding's remedies take down."""

    links: tuple[int, ...]
    hosts: tuple[int, ...]  # Hosts that stop altogether, which aborts even one-GPU jobs.


class Advice:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._work = Cache[tuple[Subject, tuple[int, ...], bool, bool], _Work]()
        self._parts = Cache[int, dict[int, list[int]]]()  # By node: `_shared_parts`.
        self._states = IdentityWatcher()
        self._cache_key: object = None
        self._cautions: list[Caution] = []

    def add_to(
        self, step: Step, subnets: Sequence[Subnet], findings: list[Finding]
    ) -> list[Finding]:
        """Return the findings, with their cautions added or brought up to date."""
        stops = [stopped_by(x.remedies) if x.ports else Stops.NOTHING for x in findings]
        order = sorted(
            (x.severity is Severity.INFO, x.began_at, row)
            for row, x in enumerate(findings)
            if stops[row]
        )
        if not (rows := [row for _, _, row in order]):
            return findings
        readings = step.readings
        for known in (self._work, self._parts):
            known.renew(len(rows), step.wiring, readings.inventory.details)
        tasks = [self._task(step, findings[row], stops[row] is Stops.HOST) for row in rows]
        situation = _situation(step, subnets, findings)
        cache_key = tasks, _fingerprint(step, situation)
        if self._states.changed(readings.setting("up"), readings.setting("enabled")):
            self._cache_key = None
        if cache_key != self._cache_key:
            self._cache_key, self._cautions = cache_key, list(self._advise(step, situation, tasks))
        advised = list(findings)
        for row, caution in zip(rows, self._cautions, strict=True):
            finding = findings[row]
            is_back_up = finding.kind is Kind.LINK_DOWN and _is_back(step, finding)
            if caution != finding.caution or is_back_up != finding.is_back_up:
                advised[row] = replace(finding, caution=caution, is_back_up=is_back_up)
        return advised

    def _task(self, step: Step, finding: Finding, stops_host: bool) -> tuple[_Work, int | None]:
        """Return a finding's work, and any link that is better disabled meanwhile."""
        key = finding.subject, finding.ports, "shared" in finding.evidence, stops_host
        if not (work := self._work.get(key)):
            work = self._work[key] = self._find_work(step, _worked_on(step, finding), stops_host)
        return work, _link_to_disable(step, finding)

    def _find_work(self, step: Step, ports: tuple[int, ...], stops_host: bool) -> _Work:
        wiring, links = step.wiring, set[int]()
        for port in ports:
            if (node := wiring.node_of.item(port)) not in self._parts:
                self._parts[node] = _shared_parts(step, node)
            same = (
                _cabled(wiring, node) if wiring.chassis(port) else self._parts[node].get(port, ())
            )
            links.update(map(wiring.link_of.item, (port, *same)))
        whole = (x for x in ports if wiring.inside_host[x] or (stops_host and wiring.on_host[x]))
        return _Work(tuple(sorted(links)), tuple(sorted({wiring.node_of.item(x) for x in whole})))

    def _advise(
        self, step: Step, situation: Situation, tasks: list[tuple[_Work, int | None]]
    ) -> Iterator[Caution]:
        wiring, as_read = step.wiring, situation.with_assumed_job(self._rules)
        situation = as_read.with_isolated(step.inputs.unhealthy)
        by_others = situation.isolated - as_read.isolated
        drained = set(map(wiring.find_node, step.inputs.unschedulable))
        assessed = cache(partial(assess, self._rules, situation))  # Often of the same one link.
        removals: dict[tuple[int, ...], Removal] = {}
        meanwhile: dict[int, str] = {}
        approved: list[int] = []
        spared: dict[int | None, bool] = {}
        for work, link in tasks:
            used = tuple(as_read.in_use(work.links))
            if situation.lacks_manager(used):
                yield Caution(f"Wait: {NO_MANAGER}.")
            elif work.hosts or any(map(wiring.reaches_host, used or work.links)):
                before = _on_managers(as_read, work) + _on_hosts(step, as_read, work, drained)
                yield Caution(before, _enabling(as_read, work))
            elif not used:
                yield Caution(f"The {_idle(as_read, work)}.", _enabling(as_read, work))
            elif not by_others.isdisjoint(used):
                yield _UNHEALTHY
            elif used not in removals and len(removals) >= _MAX_ASSESSED:
                port = wiring.ports[wiring.ends(used[0])[0]]
                command = f"fabwatch what-if {port}"
                yield Caution(f"The effect on jobs is unknown: run `{command}` first.")
            else:
                if used not in removals:
                    removals[used] = assessed(used)
                if link is not None and link in used and link not in meanwhile:
                    out = [*filter(spared.get, meanwhile), link]
                    is_refused = any(assessed(tuple(out)).by_guard.values())
                    spared[link] = not (is_refused or switches_parted(situation, out))
                    removal = assessed((*approved, link))
                    meanwhile[link] = self._disabling(wiring, removal, link, approved, spared[link])
                after = _enabling(as_read, work)  # Work on a disabled link may take others down.
                what = "the link" if len(used) == 1 else f"{len(used)} links"
                what = plural(len(used), "other link") if after else what
                after = after if link is None else meanwhile.get(link, after)
                before = _between_switches(situation, removals[used], what)
                yield Caution(before, after, spared.get(link))

    def _disabling(
        self, wiring: Wiring, removal: Removal, link: int, approved: list[int], can_spare: bool
    ) -> str:
        """Say whether to disable a link, given the links already `approved` for disabling."""
        port = wiring.ports[switch_end(wiring, link)]
        if can_spare and removal.safety is Safety.UNSAFE:
            return f"Disable {port} meanwhile only if the fault costs more: {removal.reasons[0]}."
        if can_spare and removal.safety in (Safety.SAFE, Safety.PROBABLY):
            approved.append(link)
            if removal.safety is Safety.SAFE:
                return f"Until then it is safe to disable {port}: other paths can take its load."
            loss = max(each.high for each in removal.losses.values())
            return (
                f"Until then you can disable {port}, if a loss of up to {loss:.0%} is acceptable."
            )
        if approved and removal.reasons:
            return f"Do not disable it as well as other faulty links: {removal.reasons[0]}."
        return "Do not disable it meanwhile."


def _situation(step: Step, subnets: Sequence[Subnet], findings: list[Finding]) -> Situation:
    placement, readings = step.placement, step.readings
    return Situation(
        now=step.now,
        traffic=placement.traffic,
        gbps=readings.working_gbps,
        up=readings.setting("up"),
        unseen=step.unseen_ports,
        enabled=readings.latest("enabled"),
        isolated=set(readings.isolated),
        findings=findings,
        subnets=subnets,
        silences=step.inputs.silences,
        has_job_source=placement.knows_jobs,
        jobs_stale=step.inputs.jobs_stale,
        unmanaged=readings.latest("active") if has_no_master(findings) else None,
    )


def _is_back(step: Step, finding: Finding) -> bool:
    """Whether a link that was down is up again, while its incident waits to clear."""
    gbps, misses = step.readings.working_gbps, step.readings.presence.misses
    return all(gbps.item(port) and not misses.item(port) for port in finding.ports)


def with_unknown_effect(findings: list[Finding]) -> list[Finding]:
    """Give a general caution in place of the usual ones, for use while `Advice` is failing."""
    return [
        replace(x, caution=_UNKNOWN_EFFECT, is_back_up=False)
        if x.ports and stopped_by(x.remedies)
        else x
        for x in findings
    ]


def _fingerprint(step: Step, situation: Situation) -> object:
    """Return what the cautions depend on, other than the findings and the ports' states."""
    return (
        situation.traffic,
        situation.flapping,
        situation.isolated,
        situation.lossy,
        situation.wrong_routes and situation.wrong_routes.summary,
        [each.managers for each in situation.subnets],
        situation.jobs_stale,
        situation.unmanaged is None,
        [each for each in situation.silences if each.holds_at(step.now)],
        step.inputs.unschedulable,
        situation.gbps.tobytes(),
        step.inputs.unhealthy,
        situation.unseen.tobytes(),
    )


def _link_to_disable(step: Step, finding: Finding) -> int | None:
    scope, link = finding.subject
    is_harmful = finding.kind.traits.better_disabled and finding.severity is not Severity.INFO
    if is_harmful and scope == "link" and step.placement.traffic.paths.is_trunk[int(link)]:
        return int(link)
    return None


def _worked_on(step: Step, finding: Finding) -> tuple[int, ...]:
    """Return the ports that the work touches. A shared part may carry all of a node's links."""
    wiring, (scope, name) = step.wiring, finding.subject
    node = wiring.find_node(str(name)) if scope == "node" and "shared" in finding.evidence else None
    others = [] if node is None else wiring.ports_of(node).tolist()
    return (*finding.ports, *(x for x in others if wiring.far[x] != x))


def _cabled(wiring: Wiring, node: int) -> list[int]:
    ports = wiring.ports_of(node)
    cabled: list[int] = ports[wiring.far[ports] != ports].tolist()
    return cabled


def _shared_parts(step: Step, node: int) -> dict[int, list[int]]:
    """For a node's ports that share a breakout cable or a twin module, list its cabled ports."""
    wiring, details = step.wiring, step.readings.inventory.details
    parts: dict[tuple[str, str], list[int]] = {}
    for port in wiring.ports_of(node).tolist():
        if (cable := wiring.cables.get(wiring.link_of.item(port))) and cable.cable:
            parts.setdefault(("label", cable.cable), []).append(port)
        if (module := details.get(port, NO_DETAILS).module) and module.serial:
            parts.setdefault(("serial", module.serial), []).append(port)
    shared: dict[int, list[int]] = {}
    for ports in (each for each in parts.values() if len(each) > 1):
        if len(cabled := [x for x in ports if wiring.far.item(x) != x]) <= MAX_BREAKOUT:
            for port in ports:
                shared.setdefault(port, []).extend(cabled)
    return shared


def _on_hosts(step: Step, situation: Situation, work: _Work, drained: set[int | None]) -> str:
    """Word the caution for work on hosts. Draining is always right, so nothing is assessed."""
    wiring, traffic, used = step.wiring, situation.traffic, situation.in_use(work.links)
    ends = (end for link in used or work.links for end in wiring.ends(link) if wiring.on_host[end])
    hosts = sorted({*work.hosts, *map(wiring.node_of.item, ends)})
    names = list_some([wiring.nodes[host].name for host in hosts], 3)
    hit = [x for link in used if wiring.reaches_host(link) for x in traffic.crossing(link)]
    hit += [x for host in work.hosts for x in traffic.on_host.get(host, ())]
    if not used and not work.hosts:
        effect = f"the {_idle(situation, work)}"
    elif not situation.has_job_source:
        effect = "any job there would abort, and with no job source it is unknown if one runs"
    elif aborted := _running(step, hit):
        effect = f"{aborted} would abort"
    elif situation.jobs_stale:
        effect = "the scheduler does not answer, so it is unknown if a job would abort"
    elif step.placement.traffic.matches_no_job or any(wiring.nodes[x].nameless for x in hosts):
        effect = "it is not matched to a scheduler's host, so it is unknown if a job would abort"
    elif there := _running(step, (x for host in hosts for x in traffic.on_host.get(host, ()))):
        effect = f"{there} may need the link, as for storage"
    elif drained.issuperset(hosts):
        return f"No job runs on {names}, and none can start there."
    else:
        effect = "no job runs there now, but one could start"
    if drained.issuperset(hosts):
        return f"No new job can start on {names}; {effect}."
    return f"Drain {names} first; {effect}."


def _on_managers(situation: Situation, work: _Work) -> str:
    wiring, links = situation.wiring, situation.in_use(work.links)
    hosts = {*work.hosts, *(wiring.node_of.item(x) for link in links for x in wiring.ends(link))}
    masters = (x.node or "" for subnet in situation.subnets for x in subnet.masters)
    if hosts.isdisjoint(map(wiring.find_node, masters)):
        return ""
    dead = np.isin(wiring.link_of, links) | np.isin(wiring.node_of, work.hosts)
    alone, _ = managers_lost(situation, dead)
    return f"Start another subnet manager before this: {alone[0]}. " if alone else ""


def _running(step: Step, jobs: Iterable[PlacedJob]) -> str:
    return list_some([job_text(x.job.name) for x in dict.fromkeys(jobs) if x.ended > step.now], 3)


def _between_switches(situation: Situation, removal: Removal, what: str) -> str:
    assumed = "" if situation.has_job_source else "With no job source, a job is assumed. "
    reasons = "; ".join(removal.reasons)
    if removal.safety is Safety.UNSAFE:
        return f"{assumed}This takes {what} down, which is not safe now: {reasons}."
    if removal.safety is Safety.UNKNOWN:
        return f"This takes {what} down, and the effect on jobs is unknown: {reasons}."
    if removal.safety is Safety.PROBABLY:
        return f"{assumed}Taking {what} down is probably safe: {reasons}."
    max_loss = max((loss.high for loss in removal.losses.values()), default=0)
    effect = f"lose more than {max_loss:.1%}" if max_loss else "be slowed"
    return f"{assumed}Taking {what} down is safe if no others go: no running job would {effect}."


def _idle(situation: Situation, work: _Work) -> str:
    if all(map(situation.disabled_ends, work.links)):
        how = "isolated" if situation.isolated.issuperset(work.links) else "disabled"
        state = f"link is {how}" if len(work.links) == 1 else f"links are {how}"
    else:
        state = "link carries nothing" if len(work.links) == 1 else "links carry nothing"
    return f"{state}, so no running job would notice"


def _enabling(situation: Situation, work: _Work) -> str:
    if not situation.isolated.isdisjoint(work.links):
        return "Then record the repair, so that the link is restored and tested."
    ends = (end for link in work.links for end in situation.disabled_ends(link)[:1])
    ports = list_some([str(situation.wiring.ports[end]) for end in ends], 3)
    return f"Then enable {ports} again." if ports else ""
