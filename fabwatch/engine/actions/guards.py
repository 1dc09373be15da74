"""The guards, which judge an action from a snapshot. Each finds its reasons to refuse."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from fabwatch.engine.impact.removal import (
    NO_MANAGER,
    Removal,
    Situation,
    assess,
    switches_parted,
    unread,
)
from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.impact.traffic.paths import Paths
from fabwatch.engine.impact.what_if import situation_of
from fabwatch.model.action_settings import ActionsSettings
from fabwatch.model.actions import Action, ActionState, ActionVerb, Assessment, Guard, GuardVerdict
from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.source_health import SourceState
from fabwatch.model.topology import Port
from fabwatch.model.wiring import NO_PEER, Wiring, name_pattern
from fabwatch.model.wording import job_text
from fabwatch.util.arrays import Bools, Indices, which
from fabwatch.util.hostnames import NodeSelector, same_host
from fabwatch.util.units import HOUR, list_some, plural

_MAX_COMPARED = 64  # Switches.
_ALLOWS = {
    Guard.JOBS: "no job would abort",
    Guard.COST: "no job would lose more than the fault costs it",
    Guard.HOSTS: "no host or switch would be cut off",
    Guard.DRAINED: "no job can start on a host that lacks a link",
    Guard.UPLINKS: "every switch would keep its share of uplinks",
    Guard.OWN_PATH: "fabwatch would keep its path to the port",
    Guard.MANAGER: "no subnet manager is missing, or would be cut off",
    Guard.DATA: "the readings that this rests on are fresh and complete",
    Guard.MAINTENANCE: "it is in no maintenance window",
    Guard.SILENCE: "it is under no silence",
    Guard.CAPS: "it is within the caps",
    Guard.BREAKER: "the breaker is not tripped",
    Guard.PRIMARY: "this daemon is the one that may act",
    Guard.DEVICE: "the device is as expected",
}

Refusals = dict[Guard, Iterable[str]]


class Site(NamedTuple):
    """What the guards need to know of the config and of this daemon."""

    rules: Rules
    settings: ActionsSettings
    hostname: str
    needless_sources: Collection[str] = ()  # No guard rests on them, so they may be failing.
    can_drain: bool = False  # It has an actuator that does.


class Guards:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._paths: Paths | None = None  # Kept while the wiring stays the same.

    def judge(
        self,
        snapshot: Snapshot,
        action: Action,
        found: Refusals | None = None,
        also_out: Sequence[Port] = (),
        as_if: Sequence[Action] = (),
    ) -> Assessment:
        """Judge an action. `found` is what the daemon itself refuses, as after asking the device.

        `also_out` are ports that others have isolated. `as_if` are proposals to count as done.
        """
        others = [x for x in snapshot.actions if x.id != action.id]
        held = [x for x in others if x.in_effect or x.is_unsettled]  # A failed write may yet land.
        held = [x for x in (*held, *as_if) if x.verb.takes_out]
        incidents = incidents_of(snapshot, action)
        without = with_it = sum((x.impact.gpus_lost for x in incidents), NOTHING)
        refusals: Refusals = {}
        if action.is_guarded:
            refusals = self._always(snapshot, action, incidents)
        if action.verb.takes_out:
            refusals[Guard.CAPS] = self._caps(snapshot, action, others, held)
        if action.verb is ActionVerb.ISOLATE:
            out = [*also_out, *(x.ports[0] for x in held if x.verb.on_link)]
            more, with_it = self._isolating(snapshot, action, incidents, out)
            refusals = _joined(more, refusals)
        elif action.verb is ActionVerb.RESTORE:
            is_faulty = any(x.mitigated for x in incidents)
            with_it = next((x.fault_cost for x in held if x.id == action.undoes), NOTHING)
            with_it = with_it if is_faulty else NOTHING
        elif action.verb is ActionVerb.UNDRAIN:
            refusals[Guard.DRAINED] = [
                f"{x.target} is isolated, so a job on {action.target} would fail; restore it first"
                for x in held
                if x.has_end_on(action.target)
            ]
        reasons = {x: list(each) for x, each in _joined(refusals, found or {}).items()}
        # A job may have begun since the last list. Where fabwatch can drain, it must.
        firm = Guard.DRAINED if self.site.can_drain and action.verb is ActionVerb.ISOLATE else None
        unknown = _cannot_tell(snapshot, action, reasons)
        verdicts = (
            GuardVerdict(x, not reasons[x], "; ".join(reasons[x][:3]) or allows, x is firm)
            for x, allows in _ALLOWS.items()
            if x in reasons and (reasons[x] or x not in unknown)
        )
        return Assessment(tuple(verdicts), without, with_it)

    def _always(self, snapshot: Snapshot, action: Action, incidents: list[Incident]) -> Refusals:
        ports, primary = target_ports(snapshot.wiring, action), self.site.settings.primary
        is_primary = self.site.settings.is_primary(self.site.hostname)
        refusals: Refusals = {
            Guard.MANAGER: _no_master(snapshot),
            Guard.DATA: self._stale(snapshot, ports),
            Guard.MAINTENANCE: _silenced(snapshot, action, incidents, ports, maintenance=True),
            Guard.SILENCE: _silenced(snapshot, action, incidents, ports, maintenance=False),
            Guard.PRIMARY: [] if is_primary else [f"only the daemon on {primary} may act"],
        }
        if action.is_automatic:
            reason = snapshot.breaker.reason
            refusals[Guard.BREAKER] = [f"the breaker is tripped: {reason}"] if reason else []
        return refusals

    def _stale(self, snapshot: Snapshot, ports: Indices) -> Iterator[str]:
        for source in snapshot.sources:
            if not source.up and source.name not in self.site.needless_sources:
                is_new = source.state is SourceState.STARTING
                yield f"source {source.name} {'has not answered yet' if is_new else 'is failing'}"
        if snapshot.failed_parts:
            yield f"part of fabwatch is failing: {list_some(snapshot.failed_parts)}"
        if blind := ports[np.isin(ports, snapshot.unseen_ports)].tolist():
            yield f"{snapshot.wiring.link_name(blind[0])} is not being read"

    def _caps(
        self, snapshot: Snapshot, action: Action, actions: list[Action], held: list[Action]
    ) -> Iterator[str]:
        now, verb = snapshot.time, action.verb
        settings, noun = self.site.settings, "link" if verb.on_link else "host"
        begun = (x for x in actions if x.state in (ActionState.PENDING, ActionState.DONE))
        lately = sum(x.verb is verb and x.at > now - HOUR for x in begun)
        if lately >= settings.max_per_hour:
            yield f"max_per_hour is reached, with {plural(lately, noun)} {verb.past} in an hour"
        limit = settings.max_isolated if verb.on_link else settings.max_drained
        if (total := sum(x.verb is verb for x in held)) >= limit:
            yield f"max_{verb.past} is reached, with {plural(total, noun)} {verb.past}"
        hosts = int(snapshot.wiring.is_host.sum())
        if action.is_automatic and not verb.on_link and total >= max(hosts // 2, 1):
            yield "fabwatch drains at most half of the hosts by itself"

    def _isolating(
        self, snapshot: Snapshot, action: Action, incidents: list[Incident], out: list[Port]
    ) -> tuple[Refusals, Range]:
        """Return the refusals that only a link can have, and the GPUs lost without it."""
        wiring, rules = snapshot.wiring, self.site.rules
        ends = target_ports(wiring, action).tolist()
        if len(ends) != 2 or {wiring.ports[x].identity for x in ends} != action.identities:
            return {Guard.DATA: [f"the far end of {action.target} is unknown"]}, NOTHING
        link, situation = min(ends), self._situation(snapshot, ends, out)
        removal = assess(rules, situation, [link])
        nodes = wiring.node_of[ends].tolist()
        hosts = [wiring.nodes[x].name for x in nodes if wiring.is_host[x]]
        is_busy = bool((snapshot.load[ends] > rules.impact.busy).any())
        refusals: Refusals = {
            Guard.JOBS: _host_in_use(situation, nodes, is_busy),
            Guard.COST: _costlier(removal, incidents),
            Guard.HOSTS: switches_parted(situation, [link]),
            Guard.UPLINKS: _uplinks(situation, ends, self.site.settings.min_uplinks),
            Guard.OWN_PATH: [
                f"it is a link of {host}, where fabwatch runs"
                for host in hosts
                if same_host(host, self.site.hostname)
            ],
            Guard.DATA: _unknown_surroundings(situation, nodes),
        }
        if hosts:
            refusals[Guard.DRAINED] = [
                f"a job could start on {host}; drain it first, and wait for the next list of jobs"
                for host in hosts
                if host not in snapshot.drained
            ]
        lost = (loss * placed.job.gpus for placed, loss in removal.losses.items())
        return _joined(refusals, dict(removal.by_guard)), sum(lost, NOTHING)

    def _situation(self, snapshot: Snapshot, ends: list[int], out: list[Port]) -> Situation:
        wiring = snapshot.wiring
        if not self._paths or self._paths.wiring is not wiring:
            self._paths = Paths(wiring)
        situation = situation_of(self.site.rules, snapshot, self._paths).with_isolated(out)
        # With no job source, the hosts that send are taken for a job. If that is not measured, or
        # if the link's loss would abort a job, one is assumed on every host.
        around = wiring.ports_of_all(wiring.node_of[ends])
        loads = snapshot.load[around[situation.gbps[around] > 0]]
        is_idle = (loads <= self.site.rules.impact.busy).all() and not wiring.reaches_host(ends[0])
        return situation if is_idle else situation.with_assumed_job(self.site.rules)


def target_ports(wiring: Wiring, action: Action) -> Indices:
    """Return the ends of an action's link, or its host's ports. There are none if it is unknown."""
    if action.verb.on_link:
        port = wiring.index_of(action.ports[0])
        return np.array(() if port is None else wiring.ends(port), np.intp)
    node = wiring.find_node(action.target)
    return np.zeros(0, np.intp) if node is None else wiring.ports_of(node)


def incidents_of(snapshot: Snapshot, action: Action) -> list[Incident]:
    """Return the unresolved hardware faults of an action's link or host."""
    ports = set(target_ports(snapshot.wiring, action).tolist())
    return [
        incident
        for incident in snapshot.incidents
        if any(x.kind.traits.hardware and not ports.isdisjoint(x.ports) for x in incident.findings)
        or (incident.id == action.incident and not action.verb.on_link)
    ]


def _cannot_tell(snapshot: Snapshot, action: Action, reasons: dict[Guard, list[str]]) -> set[Guard]:
    """Return the guards whose source is missing. Finding no objection, they must not say "ok"."""
    unknown = set[Guard]()
    if reasons.get(Guard.DATA):
        unknown |= {
            Guard.JOBS,
            Guard.COST,
            Guard.HOSTS,
            Guard.DRAINED,
            Guard.UPLINKS,
            Guard.MANAGER,
        }
    if reasons.get(Guard.DEVICE):
        unknown.add(Guard.OWN_PATH)
    if any(subnet.is_sound is None for subnet in snapshot.subnets):
        unknown.add(Guard.MANAGER)
    if not target_ports(snapshot.wiring, action).size:
        unknown.add(Guard.DATA)
    return unknown


def _joined(one: Refusals, other: Refusals) -> Refusals:
    return {guard: [*one.get(guard, ()), *other.get(guard, ())] for guard in one | other}


def _no_master(snapshot: Snapshot) -> Iterator[str]:
    for subnet in snapshot.subnets:
        if subnet.source and not subnet.is_sound:
            yield f"the subnet has no one master ({subnet.summary})"
    for incident in snapshot.incidents:
        if incident.kind is Kind.SUBNET_MANAGER and incident.is_ongoing_warning:
            yield f"{incident.summary}, and {NO_MANAGER}"


def _silenced(
    snapshot: Snapshot, action: Action, incidents: list[Incident], ports: Indices, maintenance: bool
) -> Iterator[str]:
    wiring = snapshot.wiring
    ends = [wiring.ports[x] for x in np.union1d(ports, wiring.far[ports]).tolist()]
    for silence in snapshot.silences:
        if silence.maintenance is not maintenance or not silence.holds_at(snapshot.time):
            continue
        names = NodeSelector(silence.patterns, ignore_case=True)
        is_named = names.matches(action.target) or any(names.matches_port(*x[:2]) for x in ends)
        is_on_fault = any(
            silence.key in (None, x.key) and (not silence.kinds or x.kind in silence.kinds)
            for x in incidents
        )
        if (is_named or not silence.patterns) and (
            is_on_fault or not (silence.key or silence.kinds)
        ):
            what = "maintenance window" if maintenance else "silence"
            yield f"{what} {silence.id} covers it; `fabwatch silence --end {silence.id}` ends that"


def _host_in_use(situation: Situation, nodes: list[int], is_busy: bool) -> Iterator[str]:
    """Even a job on one host may need the link, and so may work that no scheduler lists."""
    for node in (x for x in nodes if situation.wiring.is_host[x]):
        name, jobs = situation.wiring.nodes[node].name, situation.traffic.on_host.get(node, ())
        if running := [job_text(x.job.name) for x in jobs if not x.assumed]:
            yield f"{list_some(running, 3)} runs on {name}; drain the host, and wait for the end"
        elif is_busy:
            yield f"{name} is sending or receiving over it"


def _costlier(removal: Removal, incidents: list[Incident]) -> Iterator[str]:
    def fault_cost(placed: PlacedJob) -> float:
        # An incident of several links is shared evenly among them.
        shares = ((x.impact.job_losses, max(len(x.ports) // 2, 1)) for x in incidents)
        return max((x.get(placed.job.name, NOTHING).high / links for x, links in shares), default=0)

    for placed, loss in sorted(removal.losses.items(), key=lambda x: -x[1].high):
        if loss.low < 1 and loss.high > (fault := fault_cost(placed)):
            name = "a job that runs there" if placed.assumed else job_text(placed.job.name)
            yield f"{name} would lose up to {loss.high:.1%}, and the fault costs it {fault:.1%}"


def _uplinks(situation: Situation, ends: list[int], min_share: float) -> Iterator[str]:
    wiring = situation.wiring
    is_uplink = (wiring.climb >= 0) & (wiring.peer != NO_PEER) & wiring.current
    is_uplink &= ~wiring.on_host & ~wiring.on_host[wiring.far]
    for end in (x for x in ends if is_uplink[x]):
        node, name = wiring.node_of.item(end), wiring.ports[end].node
        ports = wiring.ports_of(node)
        ports = ports[is_uplink[ports]]
        total, capacity = _full_uplinks(situation, is_uplink, node)
        left = situation.gbps[ports[ports != end]]
        share = left.sum() / capacity
        if share < min_share - 1e-6:
            yield (
                f"{name} would keep {np.count_nonzero(left)} of its {plural(total, 'uplink')},"
                f" which is {share:.0%} of their capacity, and min_uplinks is {min_share:.0%}"
            )


def _full_uplinks(situation: Situation, is_uplink: Bools, node: int) -> tuple[int, float]:
    """Return how many uplinks a switch should have, and their Gb/s with no fault.

    No scan shows a cable that was down before fabwatch started, or the speed that a slow one should
    have. The plan does, or else the switches like this one.
    """
    wiring, pattern = situation.wiring, name_pattern(situation.wiring.nodes[node].name)
    level = which(wiring.levels == wiring.levels[node]).tolist()
    alike = (x for x in level if x != node and name_pattern(wiring.nodes[x].name) == pattern)
    own, *others = (
        ports[is_uplink[ports]].tolist()
        for ports in map(wiring.ports_of, (node, *islice(alike, _MAX_COMPARED)))
    )
    fastest = dict[str, float]()
    for port in chain(own, *others):
        name = wiring.ports[port].port
        fastest[name] = max(fastest.get(name, 0), situation.gbps.item(port))
    rates = np.array([fastest[wiring.ports[port].port] for port in own])
    rates = np.where(np.isnan(wiring.planned_gbps[own]), rates, wiring.planned_gbps[own])
    for finding in situation.findings:
        if expected := finding.evidence.get("expected_gbps"):
            rates = np.where(np.isin(own, finding.ports), np.maximum(rates, expected), rates)
    usual = max(Counter(map(len, (own, *others))).items(), key=lambda x: x[::-1])[0]
    unknown = max(usual, len(own)) - np.count_nonzero(rates)
    return max(usual, len(own)), float(rates.sum() + unknown * max(rates.max(), 1))


def _unknown_surroundings(situation: Situation, nodes: list[int]) -> Iterator[str]:
    wiring = situation.wiring
    if (wiring.levels[nodes] < 0).any():
        yield "no host is known behind it, so nothing says what it carries"
    for node in (wiring.nodes[x] for x in nodes if wiring.nodes[x].nameless):
        yield f"nothing says which host {node.name} is in"
    ports = wiring.ports_of_all(np.array(nodes))
    ports = ports[situation.traffic.paths.is_trunk[ports] & (situation.gbps[ports] > 0)]
    assert situation.up is not None
    if blind := unread(wiring, situation.up, situation.unseen, ports).tolist():
        yield f"{wiring.link_name(blind[0])}, which is beside it, is not being read"
