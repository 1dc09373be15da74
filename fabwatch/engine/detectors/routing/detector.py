"""Decides when to check the forwarding tables, and which of their faults to believe."""

import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.detectors.routing import findings
from fabwatch.engine.detectors.routing.fallback import Fallbacks
from fabwatch.engine.impact.removal import has_no_master
from fabwatch.engine.routes.check import iter_check
from fabwatch.engine.routes.faults import NO_PORT, Hop, Problem, RouteCheck, RouteFault
from fabwatch.engine.step import Detector, Step
from fabwatch.model.dump import Dump
from fabwatch.model.finding import Finding, Subject
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.subnet import ManagerState
from fabwatch.model.wiring import Routes
from fabwatch.util.arrays import Bools, which
from fabwatch.util.identity import IdentityWatcher

_BLOCKS_PER_STEP = 32  # Of the check, at about 20 ms each, while live sources wait for the step.

_Key = tuple[Subject, str]  # With the problem.


class RoutingDetector(PortArrays, Detector):
    _dead = column(np.bool_, False)
    _changed_at = column(np.float64, -np.inf)  # When its link was last seen to die or come back.

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rules, self._fallbacks = rules, Fallbacks(rules)
        self._dumps: dict[str, Dump] = {}  # By source.
        self._new_dump, self._new_file = IdentityWatcher(), IdentityWatcher()
        self._new_tables, self._new_jobs = IdentityWatcher(), IdentityWatcher()
        self._work: Iterator[None] | None = None
        self._checked: object = None  # What `check` was made from, beside tables and cabling.
        self.check: RouteCheck | None = None  # The latest.
        self._suspects: dict[_Key, float] = {}  # When the first reading that showed each began.
        self._onsets: dict[_Key, float] = {}
        self._faults: dict[_Key, RouteFault] = {}
        self._found: dict[_Key, Finding] = {}
        self._gap: Finding | None = None
        self._dumped_at = self._unmanaged_at = -math.inf
        self._unmanaged: set[_Key] = set()  # The faults that came while there was no master.
        self._first_at = math.inf  # When there was first cabling to hold saved tables against.

    def parts(self) -> dict[str, Part]:
        return {"fallbacks": self._fallbacks}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._found = codec.pairs("found", _Key, Finding, self._found)
        self._dumped_at = codec.value("dumped_at", float, self._dumped_at)
        self._unmanaged = codec.value("unmanaged", set[_Key], self._unmanaged)
        self._first_at = codec.value("first_at", float, self._first_at)

    def update(self, step: Step) -> Iterator[Finding]:
        yield from self._fallbacks.update(step)
        self._read_batches(step)
        if not (self._dumps or step.inputs.routes or self._found):
            return
        self._track_links(step)
        # A check that raises is not resumed.
        work, self._work = self._work or self._start(step), None
        limit = _BLOCKS_PER_STEP if step.inputs.sources else None
        if work and len(list(islice(work, limit))) == limit:
            self._work = work
        is_unread = step.now - self._dumped_at > self._rules.incident.forget_after
        self._found = {
            key: each
            for key, each in self._found.items()
            if not self._has_revived(each) and (key in self._faults or not is_unread)
        }
        if self._new_jobs.changed(step.placement.traffic, self._faults):
            for key in self._found.keys() & self._faults.keys():
                if (found := self._found[key]).affected_ports:
                    harm = findings.harm(self._rules, step, self._faults[key], found)
                    self._found[key] = replace(found, harm=harm)
        yield from findings.one_for_each_subject(self._under_manager(step))
        yield from [self._gap] if self._gap else []

    def _under_manager(self, step: Step) -> list[Finding]:
        """Give the faults that came while there was no master to that incident."""
        manager = next((x for x in step.findings if has_no_master([x])), None)
        own = {x: y for x, y in self._found.items() if x not in self._unmanaged}
        if not manager:
            self._found, self._unmanaged = own, set()  # A new master has yet to be judged.
            return list(own.values())
        others = (y for x, y in self._found.items() if x in self._unmanaged)
        return [*own.values(), *(replace(x, subject=manager.subject) for x in others)]

    def _read_batches(self, step: Step) -> None:
        for batch, _ in step.batches:
            if batch.dump:
                self._dumps[batch.source.name] = batch.dump
            states = {each.state for each in batch.managers or ()}
            if batch.managers is not None and ManagerState.MASTER not in states:
                self._unmanaged_at = step.now
        if configured := {each.name for each in step.inputs.sources}:
            self._dumps = {x: dump for x, dump in self._dumps.items() if x in configured}

    def _track_links(self, step: Step) -> None:
        readings, far = step.readings, step.wiring.far
        self.fit(readings.size)
        self.forget(step.recabled)
        dead = readings.working_gbps == 0
        disabled = which(readings.latest("enabled") == 0)
        dead[disabled] = dead[far[disabled]] = True
        bounced = which(step.down_log.disturbed_at == step.now)
        changed = np.concatenate([which(dead != self._dead), bounced[~dead[bounced]]])
        self._dead, self._changed_at[changed] = dead, step.now
        self._changed_at[step.recabled] = step.now
        if self._first_at == math.inf and (far != np.arange(len(far))).any():
            self._first_at = step.now

    def _start(self, step: Step) -> Iterator[None] | None:
        """Return the work of a check, if there is anything new to check."""
        saved, is_final = step.inputs.routes, any(x.source.final for x, _ in step.batches)
        if saved and (is_final or not self._dumps):
            # The links' later states say nothing about tables that were saved once.
            has_changed = self._new_file.changed(saved, step.wiring)
            return self._judge_saved(step, saved) if has_changed else None
        dumps = [each for each in self._dumps.values() if each.routes.tables]
        has_changed = self._new_dump.changed(len(dumps), *dumps)
        return self._judge_live(step, dumps, is_final) if dumps and has_changed else None

    def _run_check(
        self, step: Step, routes: Routes, unsure: Bools
    ) -> Generator[None, None, RouteCheck]:
        """Check the tables. Links whose state the tables may not fit count as dead."""
        up = np.where(self._dead | unsure | step.readings.ignored, 0, step.readings.latest("up"))
        imbalance = self._rules.routing.imbalance
        return iter_check(step.wiring, routes, up, step.addresses.lids, imbalance)

    def _judge_saved(self, step: Step, routes: Routes) -> Iterator[None]:
        never_up = step.down_log.state.up_at == -np.inf
        unsure = (self._changed_at > self._first_at) & ~(never_up & never_up[step.wiring.far])
        dead = self._dead & ~unsure
        check = self.check = yield from self._run_check(step, routes, unsure)
        self._faults, self._found = {}, {}
        for fault in filter(None, (_on_dead_links(step, x, dead) for x in check.faults)):
            found = findings.describe(self._rules, step, fault, step.now, self._fallbacks.engine)
            if step.inputs.sources and fault.problem not in (Problem.LOOP, Problem.CREDIT_LOOP):
                found = findings.as_stale(found)
            key = found.subject, fault.problem
            self._found[key], self._faults[key] = found, fault
        self._gap = findings.gap(step, check, self._first_at)

    def _judge_live(self, step: Step, dumps: list[Dump], is_final: bool) -> Iterator[None]:
        rule, wiring = self._rules.routing, step.wiring
        read_at = {x: at for dump in dumps for x, at in dump.read_at.items() if at >= dump.began_at}
        tables = tuple(x for dump in dumps for x in dump.routes.tables if x.switch in read_at)
        wait = -math.inf if is_final else rule.after + rule.after_per_switch * len(tables)
        began, is_steady = min(x.began_at for x in dumps), all(x.is_steady for x in dumps)
        dead, changed_at = self._dead, self._changed_at.copy()
        unsure = changed_at + wait > began
        # A new master needs time as well. While there is none, that incident takes the faults.
        is_unmanaged = has_no_master(step.findings)
        managed_at = -math.inf if is_unmanaged else self._unmanaged_at
        check, inputs = self.check, (read_at.keys(), (dead | unsure).tobytes())
        is_new = self._new_tables.changed(wiring, step.addresses, *(x.routes for x in dumps))
        if not check or is_new or inputs != self._checked:
            self._checked = None
            check = yield from self._run_check(step, Routes(tables), unsure)
        had_gap = is_final or (self.check and (self.check.unread or self.check.mismatched))
        self.check, self._checked = check, inputs
        since = self._gap.began_at if self._gap else step.now
        self._gap = findings.gap(step, check, since) if had_gap else None

        before, suspects, onsets = self._found, self._suspects, self._onsets
        unread = {wiring.nodes[x].name for x in check.unread}
        self._found = {
            key: each
            for key, each in before.items()
            if check.mismatched or not unread.isdisjoint(each.evidence["switches"])
        }
        self._faults = {key: x for key, x in self._faults.items() if key in self._found}
        self._suspects, self._onsets = {}, {}
        for fault in filter(None, (_on_dead_links(step, x, dead) for x in check.faults)):
            key, hop = (findings.subject(step, fault), fault.problem), fault.hops[0]
            read, disturbed, onset = began, managed_at, began
            if fault.problem is Problem.DEAD_PORT and hop.port != NO_PORT:
                read = read_at.get(wiring.nodes[hop.switch].name, began)
                disturbed = max(managed_at, changed_at.item(hop.port))
                last_up = step.down_log.state.up_at[list(wiring.ends(hop.port))].min()
                onset = max(last_up, self._dumped_at) if last_up > -np.inf else began
            onset = before[key].began_at if key in before else onsets.get(key, onset)
            self._onsets[key] = onset = min(float(onset), step.now)
            if key not in before:
                if read < disturbed + wait:
                    continue
                # A reroute can tear a dump, so tables that have just changed must show it twice.
                first = self._suspects[key] = suspects.get(key, read)
                if not (is_final or is_steady or read >= first + wait):
                    continue
                if is_unmanaged:
                    self._unmanaged.add(key)
            found = findings.describe(self._rules, step, fault, onset, self._fallbacks.engine)
            self._found[key], self._faults[key] = found, fault
        self._dumped_at = began

    def _has_revived(self, finding: Finding) -> bool:
        """Whether the dead ports that routes led into work again, which needs no new tables."""
        ports = list(finding.ports)
        return bool(finding.evidence.get("state") in ("down", "disabled") and ports) and not (
            self._dead[ports].any()
        )


def _on_dead_links(step: Step, fault: RouteFault, dead: Bools) -> RouteFault | None:
    """Drop the hops of a dead port's fault that are only unsure, or lead to a host that is off."""
    if fault.problem is not Problem.DEAD_PORT:
        return fault
    wiring, enabled = step.wiring, step.readings.latest("enabled")

    def is_real(hop: Hop) -> bool:
        if hop.port == NO_PORT:
            return True
        if wiring.reaches_host(hop.port):
            return bool(dead[hop.port] and enabled[hop.port] == 0)
        return bool(dead[hop.port] or wiring.far[hop.port] == hop.port)

    hops = tuple(filter(is_real, fault.hops))
    return replace(fault, hops=hops) if hops else None
