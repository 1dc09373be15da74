"""Detects a subnet with no master or several, a handover, and links stuck in Init."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.detectors.link_down import down_finding
from fabwatch.engine.detectors.no_manager import no_manager
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.ingest.port_index import Selection
from fabwatch.engine.step import Detector, Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedies, Remedy, Target, Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.subnet import Manager, ManagerState, Subnet
from fabwatch.util.arrays import which
from fabwatch.util.units import duration_text, list_some, plural

_WILL_NOT_RETURN = (
    "Links that are Active keep working, but a link that bounces will not return, a host that"
    " boots cannot join, and no route is repaired."
)


@dataclass(slots=True)
class _SubnetState:
    subnet: Subnet
    polled_at: float
    polled_every: float = 0.0
    masters: int = 1  # 0, 1, or 2 for several.
    since: float = -np.inf  # When `masters` last changed.
    may_take_over: bool = False
    overdue: bool = False
    returned_at: float = -np.inf


class SubnetManagerDetector(PortArrays, Detector):
    _sm_lid = column(np.float32, np.nan)  # The last manager that the port named.

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rules, self._rule = rules, rules.subnet_manager
        self._states: dict[str, _SubnetState] = {}  # By source.
        self._ports: dict[str, Selection] = {}
        self._was_down: set[int] = set()
        self._activated_at = -np.inf  # When a link last became Active, which proves a manager.
        self._unmanaged_at = -np.inf  # When ports alone last showed that there is none.
        self.subnets: tuple[Subnet, ...] = ()

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._states = codec.value("watches", dict[str, _SubnetState], self._states)
        self._activated_at = codec.value("activated_at", float, self._activated_at)
        self._unmanaged_at = codec.value("unmanaged_at", float, self._unmanaged_at)

    def update(self, step: Step) -> Iterator[Finding]:
        self.fit(step.readings.size)
        self.forget(step.recabled)
        yield from self._read_polls(step)
        waiting = {x for x in step.down_log.state.inactive if not step.readings.ignored[x]}
        waiting = {x for x in waiting if not step.rules.ignores((x,))}
        unasked = set(waiting)
        subnets, missed = [], set[int | str]()
        for source, tracked in self._states.items():
            inside = self._links_of(step, source, waiting)
            if tracked.overdue and not tracked.masters:
                last = tracked.subnet.last_master  # Two collectors may watch one subnet.
                if (subnet := last.guid if last else source) not in missed:
                    missed.add(subnet)
                    yield self._no_master(step, tracked, inside)
                yield from (self._stuck(step, link) for link in inside)
                waiting -= inside
            elif tracked.overdue:
                yield self._several_masters(tracked)
            elif step.now - tracked.returned_at < self._rule.init_timeout:
                waiting -= inside  # Its first sweep has not reached them yet.
            is_fresh = step.now - tracked.polled_at <= GAP_INTERVALS * max(
                tracked.polled_every, step.interval
            )
            subnets.append(tracked.subnet if is_fresh else replace(tracked.subnet, managers=None))
            unasked -= inside
        stuck = {link for link in waiting if self._has_timed_out(step, link)}
        if "active" in step.readings.gauges:
            yield from self._from_ports(step, stuck & unasked)
            if 0 < step.now - self._unmanaged_at < self._rule.init_timeout:
                stuck -= unasked  # A manager has returned, and hosts report that one by one.
            if not subnets:
                subnets.append(Subnet(None, lids=self._named_lids(step)))
        yield from (self._stuck(step, link) for link in stuck)
        self.subnets = tuple(subnets)

    def _read_polls(self, step: Step) -> Iterator[Finding]:
        for batch, rows in step.batches:
            if batch.managers is not None:
                source, time = batch.source.name, float(np.max(batch.time))
                self._ports[source] = rows
                tracked = self._states.setdefault(source, _SubnetState(Subnet(source), time))
                before = tracked.subnet.last_master
                self._record_poll(tracked, time, batch.managers)
                tracked.overdue |= batch.source.final and tracked.masters != 1
                if before and (after := tracked.subnet.last_master) and after.guid != before.guid:
                    tracked.subnet = replace(tracked.subnet, handovers=tracked.subnet.handovers + 1)
                    yield self._handover(source, time, str(before), str(after))
        configured = {each.name for each in step.inputs.sources}
        for source, tracked in list(self._states.items()):
            forgotten = step.now - tracked.polled_at > self._rules.incident.forget_after
            if forgotten or (configured and source not in configured):
                del self._states[source]

    def _record_poll(
        self, tracked: _SubnetState, time: float, managers: tuple[Manager, ...]
    ) -> None:
        subnet = tracked.subnet = replace(tracked.subnet, managers=managers)
        masters, last = subnet.masters, subnet.last_master
        if masters:
            same = (each for each in masters if last and each.guid == last.guid)
            master = next(same, masters[0])
            tracked.subnet = replace(subnet, last_master=master, last_master_at=time)
        if (count := min(len(masters), 2)) != tracked.masters:
            tracked.returned_at = tracked.returned_at if tracked.masters else time
            tracked.masters, tracked.since = count, time
            tracked.may_take_over = tracked.overdue = False
        tracked.may_take_over |= bool(
            subnet.in_state(ManagerState.STANDBY, ManagerState.DISCOVERING)
        )
        wait = self._rule.takeover_timeout if tracked.may_take_over else self._rule.after
        tracked.overdue |= count != 1 and time - tracked.since >= 0.9 * wait
        tracked.polled_every, tracked.polled_at = time - tracked.polled_at, time

    def _links_of(self, step: Step, source: str, links: set[int]) -> set[int]:
        if not links or source not in self._ports:
            return set(links)
        inside = np.zeros(len(step.wiring), np.bool_)
        inside[self._ports[source]] = True
        return {link for link in links if inside[link] or inside[step.wiring.far[link]]}

    def _has_timed_out(self, step: Step, link: int) -> bool:
        if step.readings.final[link]:
            return True
        down_log, own = step.down_log, step.rules.of(link)
        timeout = min(self._rule.init_timeout, own.link_down.after)
        waited, ends = down_log.state.inactive[link], list(step.wiring.ends(link))
        # An adapter trains at power-on, and may answer its manager only once its driver loads.
        just_booted = waited.since - down_log.booted_at[
            ends
        ].max() < self._rules.node_down.boot_grace or any(
            link in x.downs and x.restarted for x in down_log.restarts.outages.values()
        )
        if just_booted:
            timeout = max(timeout, own.link_down.after)
        polled = step.readings.heard[ends].max() > -np.inf  # A log is silent until a change.
        return (waited.seen if polled else step.now) - waited.since >= 0.99 * timeout

    def _from_ports(self, step: Step, stuck: set[int]) -> Iterator[Finding]:
        """Infer a missing master or a handover from ports, where no collector asks managers."""
        state, wiring, readings = step.down_log.state, step.wiring, step.readings
        active, sm_lid = readings.latest("active"), readings.latest("sm_lid")
        returned = self._was_down - state.down.keys()
        if any(active[end] == 1 for link in returned for end in wiring.ends(link)):
            self._activated_at = step.now
        self._was_down = set(state.down)
        since = [state.inactive[link].since for link in stuck]
        late = {link for link, x in zip(stuck, since, strict=True) if x > self._activated_at}
        nodes = {wiring.node_of[wiring.ends(link)[0]] for link in late}
        if len(nodes) >= self._rules.shared.links or (
            len(late) > 1 and no_manager(active * (readings.working_gbps > 0), sm_lid, len(late))
        ):
            self._unmanaged_at = step.now
            yield self._probably_no_master(step, stuck, min(since))
        if (lid := readings.gauges.get("sm_lid")) and lid.sampled:
            up_to_date = readings.up_to_date("sm_lid")
            named = (lid.value > 0) & up_to_date
            changed = named & (self._sm_lid > 0) & (lid.value != self._sm_lid)
            for source in self._states:
                changed[self._ports.get(source, slice(None))] = False
            if (moved := which(changed)).size:
                before, after = (f"LID {x[moved[0]]:.0f}" for x in (self._sm_lid, lid.value))
                yield self._handover(None, step.now, before, after)
                self._sm_lid[~up_to_date] = np.nan  # Or each would show this again on its return.
            self._sm_lid[named] = lid.value[named]

    def _named_lids(self, step: Step) -> tuple[int, ...]:
        """Return the managers that working ports name, or else the last that any port named."""
        lids = step.readings.latest("sm_lid")
        if not (named := (lids > 0) & step.wiring.current).any():
            return ()
        working = named & step.readings.up_to_date("sm_lid")
        lids = lids[working if working.any() else named]
        return tuple(map(int, lids[:1] if (lids == lids[0]).all() else np.unique(lids)))

    def _no_master(self, step: Step, tracked: _SubnetState, stuck: set[int]) -> Finding:
        subnet = tracked.subnet
        cause = "The subnet manager has stopped, hangs or is cut off."
        master = subnet.last_master
        remedy = Remedy(Verb.START_MANAGER, _node(master), f" on {master}" if master else "")
        if others := subnet.managers:
            states = list_some([f"{each} is {each.state.replace('_', ' ')}" for each in others])
            cause = f"No manager has taken over: {states}."
            remedy = Remedy(Verb.RESTART_MANAGER, _node(others[0]), str(others[0]))
        elif lost := _lost_with_master(step, tracked):
            cause = f"The subnet manager is off or cut off: {list_some(lost, 2)} went down with it."
            remedy = Remedy(Verb.RECONNECT_MANAGER, _node(master), str(master))
        return self._finding(
            subnet.source,
            Severity.CRITICAL,
            subnet.last_master_at or tracked.since,
            f"No master subnet manager; {subnet.last_seen_text}{_stuck_text(stuck)}",
            f"{cause} {_WILL_NOT_RETURN}",
            (remedy,),
            _ends(step, stuck),
            masters=0,
            last_master=str(subnet.last_master) if subnet.last_master else None,
            stuck_links=len(stuck),
        )

    def _probably_no_master(self, step: Step, stuck: set[int], since: float) -> Finding:
        lids = self._named_lids(step)
        last = f"; the last was at LID {list_some(list(map(str, lids)))}" if lids else ""
        names = list_some([step.wiring.link_name(link) for link in sorted(stuck)])
        return self._finding(
            None,
            Severity.CRITICAL,
            since,
            f"No master subnet manager is making ports Active{last}{_stuck_text(stuck)}: {names}",
            f"The subnet manager has probably stopped, or is cut off. {_WILL_NOT_RETURN}",
            (Remedy(Verb.START_MANAGER_IF_NONE),),
            _ends(step, stuck),
            stuck_links=len(stuck),
        )

    def _several_masters(self, tracked: _SubnetState) -> Finding:
        masters = tracked.subnet.masters
        return self._finding(
            tracked.subnet.source,
            Severity.WARNING,
            tracked.since,
            f"{len(masters)} subnet managers are master at once: "
            f"{list_some(list(map(str, masters)))}",
            "They do not recognise each other, usually because their SM_Keys differ. Each rewrites"
            " the other's addresses and routes.",
            (Remedy(Verb.STOP_EXTRA_MANAGER),),
            masters=len(masters),
        )

    def _handover(self, source: str | None, time: float, before: str, after: str) -> Finding:
        finding = self._finding(
            source,
            Severity.INFO,
            time,
            f"The master subnet manager changed from {before} to {after}",
            "The old master stopped, or gave way to one of a higher priority.",
            (Remedy(Verb.IGNORE_IF_PLANNED), Remedy(Verb.READ_MANAGER_LOG, detail=before)),
            before=before,
            after=after,
        )
        return replace(finding, clear_after=None)

    def _finding(
        self,
        source: str | None,
        severity: Severity,
        began_at: float,
        summary: str,
        cause: str,
        remedies: Remedies,
        affected: tuple[int, ...] = (),
        **evidence: Any,
    ) -> Finding:
        return Finding(
            kind=Kind.SUBNET_MANAGER,
            severity=severity,
            subject=Subject("source", f"subnet manager ({source})" if source else "subnet manager"),
            ports=(),
            began_at=began_at,
            summary=summary,
            cause=cause,
            remedies=remedies,
            evidence=evidence,
            affected_ports=affected,
            clear_after=self._rule.clear_after,
        )

    def _stuck(self, step: Step, link: int) -> Finding:
        wiring, state = step.wiring, step.down_log.state
        ends, since = wiring.ends(link), state.inactive[link].since
        cause = "The link has trained, but no subnet manager has made it Active."
        if np.any(step.readings.latest("sm_lid")[list(ends)] == 0):
            cause = "The link has trained, but no subnet manager has ever reached this port."
        seconds = step.now - since
        waited = f"for {duration_text(seconds)}" if seconds >= 1 else "when it was read"
        name = wiring.link_name(link)
        summary = f"{name} is stuck in Init and carries no data: not Active {waited}"
        remedies = at_port(wiring, ends[0], Verb.CHECK_MANAGER)
        finding = down_finding(step, (link,), since, summary, cause, remedies, state="init")
        harm = TrafficEffect((link,), state.down[link].since, Range.exactly(1), down=True)
        return replace(finding, harm=harm, clear_after=self._rule.clear_after)


def with_stuck_links(findings: Iterable[Finding]) -> list[Finding]:
    """Make the findings of links that wait for a missing master members of its finding."""
    remaining = list(findings)
    for manager in [x for x in remaining if x.kind is Kind.SUBNET_MANAGER and x.affected_ports]:
        ports, members, others = set(manager.affected_ports), list[Finding](), list[Finding]()
        for each in remaining:
            # One down is how a link came to wait for the manager. Flapping is a separate fault.
            waits = each.kind is Kind.LINK_DOWN or (
                each.kind is Kind.FLAP and each.evidence["downs"] == 1
            )
            if each is not manager:
                (members if waits and ports.issuperset(each.ports) else others).append(each)
        remaining = [replace(manager, members=tuple(members)), *others]
    return remaining


def _lost_with_master(step: Step, tracked: _SubnetState) -> list[str]:
    """Name the links of the last master's node that have been down since it fell silent."""
    wiring, state, master = step.wiring, step.down_log.state, tracked.subnet.last_master
    if not master or (node := wiring.find_node(master.node or "")) is None:
        return []
    return [
        wiring.link_name(link)
        for link in wiring.link_of[wiring.ports_of(node)].tolist()
        if link in state.down
        and link not in state.inactive
        and abs(state.down[link].since - tracked.since) <= GAP_INTERVALS * step.interval
    ]


def _node(manager: Manager | None) -> Target | None:
    return Target("node", manager.node) if manager and manager.node else None


def _ends(step: Step, links: set[int]) -> tuple[int, ...]:
    return tuple(end for link in sorted(links) for end in step.wiring.ends(link))


def _stuck_text(links: set[int]) -> str:
    return f"; {plural(len(links), 'link')} stuck in Init" if links else ""
