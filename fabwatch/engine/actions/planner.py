"""Says which actions the incidents and repairs call for, and when faults come as a storm."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fabwatch.engine.actions.commands import called_for, switch_end
from fabwatch.engine.actions.guards import incidents_of, target_ports
from fabwatch.model.action_settings import ActionsSettings
from fabwatch.model.actions import AUTOMATIC, Action, ActionState, ActionVerb
from fabwatch.model.controls import RepairState
from fabwatch.model.finding import Severity
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import link_name
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.hostnames import same_host
from fabwatch.util.units import HOUR, duration_text, plural

_MAX_NEW = 100  # Only so many of the most urgent faults get a new proposal.
_MAX_FAILURES = 3  # Of automatic actions in an hour.
_DOWN_COUNTERS = ("link_downs", "link_transitions")


class Wanted(NamedTuple):
    action: Action
    needs_person: str | None = None  # Why it is not automatic, even if its verb is.


def draft(verb: ActionVerb, wiring: Wiring, index: int, now: float) -> Action:
    """Make an action on a link or a node of the wiring. It has no id yet."""
    if not verb.on_link:
        return Action(0, verb, wiring.nodes[index].name, ActionState.BLOCKED, now)
    first = switch_end(wiring, index)
    ports = tuple(wiring.ports[x] for x in dict.fromkeys((first, wiring.far.item(first))))
    return Action(0, verb, str(ports[0]), ActionState.BLOCKED, now, ports=ports)


def undoing(held: Action, now: float, comment: str = "") -> Action:
    return Action(
        0,
        held.verb.opposite,
        held.target,
        ActionState.BLOCKED,
        now,
        comment=comment,
        ports=held.ports,
        incident=held.incident,
        actuator=held.actuator,
        undoes=held.id,
    )


def wanted(settings: ActionsSettings, snapshot: Snapshot) -> Iterator[Wanted]:
    """Yield what should be undone, and then what should be done, the most urgent first."""
    held = [x for x in snapshot.actions if x.in_effect]
    for action in (x for x in held if x.state is ActionState.DONE and x.incident is not None):
        is_link = action.verb.on_link
        if undo := _restore(snapshot, action) if is_link else _undrain(settings, snapshot, action):
            yield _limited(settings, snapshot, undo)
    taken = {x.ports[0].identity if x.ports else min(x.identities) for x in held}
    proposed, room = {x.incident for x in snapshot.actions if x.is_waiting}, _MAX_NEW
    for incident in (x for x in snapshot.incidents if room > 0 or x.id in proposed):
        for action in _remedies(snapshot, incident):
            if taken.isdisjoint(action.identities):
                taken, room = taken | action.identities, room - 1
                action = replace(action, incident=incident.id, comment=incident.lead.summary)
                yield Wanted(action, _why_not_automatic(snapshot, incident, action))
    hosts = (
        snapshot.wiring.node_of.item(x) for x in snapshot.isolated if snapshot.wiring.on_host[x]
    )
    for action in (draft(ActionVerb.DRAIN, snapshot.wiring, x, snapshot.time) for x in hosts):
        if action.target not in snapshot.drained and taken.isdisjoint(action.identities):
            taken |= action.identities
            comment = "one of its links is isolated, so a job there may fail"
            yield Wanted(replace(action, comment=comment), "it was left in service on purpose")


def _remedies(snapshot: Snapshot, incident: Incident) -> Iterator[Action]:
    wiring, now = snapshot.wiring, snapshot.time
    hosts, links = called_for(wiring, incident.findings)
    for host in hosts:
        if not wiring.nodes[host].nameless and wiring.nodes[host].name not in snapshot.drained:
            yield draft(ActionVerb.DRAIN, wiring, host, now)
    enabled = snapshot.gauges.get("enabled")
    for link in links:
        ends = list(wiring.ends(link))
        is_shut = enabled is not None and (enabled[ends] == 0).any()
        must_wait = wiring.on_host[ends[0]] and wiring.ports[ends[0]].node not in snapshot.drained
        if not is_shut and not must_wait:
            yield draft(ActionVerb.ISOLATE, wiring, link, now)


def _why_not_automatic(snapshot: Snapshot, incident: Incident, action: Action) -> str | None:
    wiring, ports = snapshot.wiring, list(incident.lead.ports)
    counters = _DOWN_COUNTERS if incident.kind is Kind.FLAP else snapshot.totals
    totals = (snapshot.totals[x][ports] for x in counters if x in snapshot.totals)
    # Any user of a host can write such a line to its syslog.
    if incident.kind is Kind.DEVICE_FAULT or all(np.isnan(each).all() for each in totals):
        return "only a log shows the fault"
    if incident.cleared_at:
        return "the fault does not show now"
    begun = (x for x in snapshot.actions if x.actuator and x.verb is action.verb)
    earlier = [x for x in begun if x.same_target(action)]
    repaired_at = incident.repair.remark.at if incident.repair else -np.inf
    for each in earlier:
        if each.ended_at and each.ended_by != AUTOMATIC and repaired_at < each.at:
            if each.ended_at >= incident.began_at:
                return f"{each.ended_by or 'someone else'} has put it back, with no repair"
        elif each.state is ActionState.FAILED and each.at > snapshot.time - HOUR:
            return f"action {each.id} has just failed"
    own = [x.target for x in snapshot.actions if x.in_effect and not x.verb.on_link]
    for port in action.ports:
        is_host = wiring.is_host[wiring.node_index[port.node]]
        if is_host and not any(same_host(port.node, host) for host in own):
            return f"someone else has drained {port.node}, and may undrain it"
    return (
        None if action.verb.on_link else _why_not_worth_a_drain(snapshot, incident, action.target)
    )


def _why_not_worth_a_drain(snapshot: Snapshot, incident: Incident, host: str) -> str | None:
    """Weigh a fault that only slows jobs against the host's GPUs. An unknown cost is not small."""
    impact, node = incident.impact, snapshot.wiring.find_node(host)
    there = [x.job for x in snapshot.jobs if node in x.hosts and x.job.gpus_known]
    aborts = any(x.kind.traits.drops_link or x.kind.traits.fails_host for x in incident.findings)
    is_known = impact.priced and (impact.gpus_affected or impact.gpu_hours_lost.high)
    if aborts or not is_known or not there:
        return None
    gpus = max(x.gpus / max(len(x.nodes), 1) for x in there)
    # The next job there may be as large as any. Between jobs, only the past shows the cost.
    next_job = impact.utilization_loss.expected * max(x.job.gpus for x in snapshot.jobs)
    so_far = impact.gpu_hours_lost.expected * HOUR / max(snapshot.time - incident.began_at, 1)
    if max(next_job, so_far) < gpus:
        return f"the fault costs less than the {plural(round(gpus), 'GPU')} that a drain would idle"
    return None


def _restore(snapshot: Snapshot, held: Action) -> Wanted | None:
    now, ports = snapshot.time, set(target_ports(snapshot.wiring, held).tolist())
    for finding in (x for incident in snapshot.incidents for x in incident.findings):
        if held.is_automatic and finding.cut_off and not ports.isdisjoint(finding.ports):
            undo = undoing(held, now, f"it was not routed round. {finding.summary}")
            return Wanted(replace(undo, is_rollback=True))
    names = link_name(held.ports), link_name(reversed(held.ports))
    for incident in (*snapshot.incidents, *snapshot.resolved):
        repair = incident.repair
        if repair and repair.state is RepairState.TESTING and repair.remark.at >= held.at:
            is_whole = incident.id == held.incident and not repair.left_open
            if is_whole or any(name in repair.covers for name in names):
                return Wanted(undoing(held, now, f"to test the repair of #{incident.id}"))
    if incidents_of(snapshot, held):
        return None
    return Wanted(undoing(held, now, "its incident is over"), "no one has recorded a repair")


def _undrain(settings: ActionsSettings, snapshot: Snapshot, held: Action) -> Wanted | None:
    wiring, now = snapshot.wiring, snapshot.time
    ports = target_ports(wiring, held)
    is_faulty = any(x.severity is not Severity.INFO for x in incidents_of(snapshot, held))
    if is_faulty or not snapshot.working_gbps[ports[wiring.peer[ports] != NO_PEER]].all():
        return None
    own = set(ports.tolist())
    ended = [x for x in snapshot.resolved if x.id == held.incident or own & set(x.lead.ports)]
    links = (x for x in snapshot.actions if x.has_end_on(held.target))
    times = [*(x.resolved_at for x in ended), *(x.ended_at for x in links), held.at]
    last_down = snapshot.disturbed_at[ports].max(initial=-np.inf)
    if now - max(last_down, *filter(None, times)) < settings.undrain_after:
        return None
    undo = undoing(held, now, "its incident is over")
    if not held.is_automatic:
        return Wanted(undo, f"{held.by} drained it, and may have had other reasons")
    if not ports.size or not any(x.severity is not Severity.INFO for x in ended):
        return Wanted(undo, "nothing shows any more how its fault ended")
    if doubt := next((x.unverified for x in ended if x.unverified), None):
        return Wanted(undo, doubt)
    worked = duration_text(settings.undrain_after)
    return Wanted(replace(undo, comment=f"its links have worked for {worked} with no fault"))


def _limited(settings: ActionsSettings, snapshot: Snapshot, undo: Wanted) -> Wanted:
    """Leave an undo to a person once it has been tried too often, or has just failed."""
    action, now = undo.action, snapshot.time
    earlier = [x for x in snapshot.actions if x.verb is action.verb and x.same_target(action)]
    if failed := [x for x in earlier if x.state is ActionState.FAILED and x.at > now - HOUR]:
        return Wanted(action, f"action {failed[-1].id} has just failed")
    tries = sum(x.state is ActionState.DONE and x.is_automatic for x in earlier)
    if tries >= settings.max_tries and not action.is_rollback:
        return Wanted(
            action, f"it was {action.verb.past} {plural(tries, 'time')}, which is max_tries"
        )
    return undo


class Storms:
    """Finds why the breaker must trip. Many faults at once have a cause that no action cures."""

    def __init__(self) -> None:
        self._since: dict[int | str, float] | None = None  # By faulty link, or by node's name.

    def update(self, settings: ActionsSettings, snapshot: Snapshot) -> str | None:
        wiring, now, since = snapshot.wiring, snapshot.time, dict[int | str, float]()
        for incident in snapshot.incidents:
            faults = (x for x in incident.findings if x.kind.traits.hardware)
            for part in (y for x in faults for y in x.members or (x,)):
                if incident.severity is not Severity.INFO and part.ports:
                    end = wiring.ends(part.ports[0])[0]
                    key = (
                        wiring.ports[end].node if wiring.on_host[end] else wiring.link_of.item(end)
                    )
                    known = self._since
                    since[key] = incident.opened_at if known is None else known.get(key, now)
        self._since, reset_at = since, snapshot.breaker.at or -np.inf
        new = sum(x > max(now - settings.storm_within, reset_at) for x in since.values())
        if new >= settings.storm_faults:
            return f"{new:,} links or hosts failed within {duration_text(settings.storm_within)}"
        lately = [
            x for x in snapshot.actions if x.is_automatic and x.at > max(now - HOUR, reset_at)
        ]
        if rollback := next((x for x in lately if x.is_rollback), None):
            return f"{rollback.target} was isolated, and {rollback.comment}"
        if (failed := sum(x.state is ActionState.FAILED for x in lately)) >= _MAX_FAILURES:
            return f"{failed} automatic actions failed within an hour"
        return None
