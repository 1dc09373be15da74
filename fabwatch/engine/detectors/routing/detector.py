"""Decides when to check the forwarding tables, and which of their faults to believe."""

import math
from collections import Counter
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
from fabwatch.model.finding import Finding, Subject
from fabwatch.model.routes import Dump, Routes
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.subnet import has_master
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import Bools, which
from fabwatch.util.identity import IdentityWatcher

_BLOCKS_PER_STEP = 32  # Of the check, at about 20 ms each, while live sources wait for the step.

_Key = tuple[Subject, str, int]  # With the problem, and which of those on that subject it is.
_GAP = findings.TABLES, "unread", 1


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

    @property
    def found(self) -> tuple[tuple[Finding, RouteFault], ...]:
        """Each fault that the lack of a master does not explain, with a finding of its own."""
        own = (x for x in self._found if x in self._faults and x not in self._unmanaged)
        return tuple((self._found[x], self._faults[x]) for x in own)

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
            if batch.managers is not None and not has_master(batch.managers):
                self._unmanaged_at = step.now
        if configured := {each.name for each in step.inputs.sources}:
            self._dumps = {x: dump for x, dump in self._dumps.items() if x in configured}

    def _track_links(self, step: Step) -> None:
        readings, far, known = step.readings, step.wiring.far, self.size
        self.fit(readings.size)
        dead = readings.working_gbps == 0
        for port in readings.isolated:  # While it stays trained, a route over it still works.
            dead[port] = not readings.not_down[[port, far[port]]].all()
        disabled = which(readings.latest("enabled") == 0)
        dead[disabled] = dead[far[disabled]] = True
        downs = readings.sampled("link_downs")
        changed = which((dead != self._dead) | (downs.delta > 0 if downs else False))
        self._dead = dead
        for ports in (changed, far[changed], step.recabled):
            self._changed_at[ports] = step.now
        if self._first_at < math.inf:
            self._changed_at[known:] = step.now
        elif (step.wiring.peer != NO_PEER).any():
            self._first_at = step.now

    def _start(self, step: Step) -> Iterator[None] | None:
        """Return the work of a check, if there is anything new to check."""
        saved, is_final = step.inputs.routes, any(x.source.final for x, _ in step.batches)
        if saved and (is_final or not self._dumps):
            # Of the links' later states, only a saved one can be as old as saved tables.
            is_new = self._new_file.changed(saved, step.wiring)
            is_new |= is_final and bool((self._changed_at == step.now).any())
            return self._judge_saved(step, saved, is_final) if is_new else None
        # A dump that has never worked is a blind spot too. An audit lists that among its gaps.
        tried = (each for each in self._dumps.values() if each.began_at > -math.inf)
        dumps = [each for each in tried if each.routes.tables or not is_final]
        is_new = self._new_dump.changed(len(dumps), *dumps)
        return self._judge_live(step, dumps, is_final) if dumps and is_new else None

    def _run_check(
        self, step: Step, routes: Routes, unsure: Bools
    ) -> Generator[None, None, RouteCheck]:
        """Check the tables. Links whose state the tables may not fit count as dead."""
        up = np.where(self._dead | unsure | step.readings.ignored, 0, step.readings.latest("up"))
        imbalance = self._rules.routing.imbalance
        return iter_check(step.wiring, routes, up, step.addresses.lids, imbalance)

    def _judge_saved(self, step: Step, routes: Routes, is_final: bool) -> Iterator[None]:
        was_up = step.down_log.state.up_at > -np.inf
        unsure = (self._changed_at > self._first_at) & (was_up | was_up[step.wiring.far])
        dead, since = self._dead & (~unsure | is_final), min(self._first_at, step.now)
        check = yield from self._run_check(step, routes, unsure)
        self.check, self._faults, self._found = check, {}, {}
        for key, fault in _real(step, check, dead):
            found = findings.describe(self._rules, step, fault, since, self._fallbacks.engine)
            is_loop = fault.problem in (Problem.LOOP, Problem.CREDIT_LOOP)
            if (step.inputs.sources and not is_loop) or unsure[list(found.ports)].any():
                found = findings.as_stale(found)
            self._found[key], self._faults[key] = found, fault
            yield
        self._gap = findings.gap(check, [step.wiring.nodes[x].name for x in check.unread], since)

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
        self.check, self._checked = check, inputs

        before, suspects, onsets = self._found, self._suspects, self._onsets
        unread = self._unread(step, check, dead)
        found = {
            key: each
            for key, each in before.items()
            if check.mismatched or not set(unread).isdisjoint(each.evidence["switches"])
        }
        faults = {key: x for key, x in self._faults.items() if key in found}
        self._suspects, self._onsets = {}, {}
        if gap := findings.gap(check, unread, min(suspects.get(_GAP, began), step.now)):
            self._suspects[_GAP] = gap.began_at
        self._gap = gap if is_final or _GAP in suspects else None  # Datagrams get lost.
        for key, fault in _real(step, check, dead):
            hop = fault.hops[0]
            read, disturbed, onset, is_fresh = began, managed_at, began, began > self._dumped_at
            if fault.problem is Problem.DEAD_PORT and hop.port != NO_PORT:
                read, is_fresh = read_at.get(wiring.nodes[hop.switch].name, began), True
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
                if not ((is_steady and is_fresh) or read >= first + wait):
                    continue
                if is_unmanaged:
                    self._unmanaged.add(key)
            found[key] = findings.describe(self._rules, step, fault, onset, self._fallbacks.engine)
            faults[key] = fault
            yield
        self._found, self._faults, self._dumped_at = found, faults, began

    def _unread(self, step: Step, check: RouteCheck, dead: Bools) -> list[str]:
        """Name the switches that gave no table, although a working trunk leads to them."""
        wiring = step.wiring
        own = [links for source, links in wiring.discovered.items() if source in self._dumps]
        links = np.concatenate(own) if own else wiring.links
        links = links[step.placement.traffic.paths.is_trunk[links] & ~dead[links]]
        joined = wiring.node_of[np.concatenate([links, wiring.far[links]])]
        return [wiring.nodes[x].name for x in np.intersect1d(check.unread, joined).astype(np.intp)]

    def _has_revived(self, finding: Finding) -> bool:
        """Whether the dead ports that routes led into work again, which needs no new tables."""
        was_dead = finding.evidence.get("state") in ("down", "disabled")
        return was_dead and not self._dead[list(finding.ports)].any()


def _real(step: Step, check: RouteCheck, dead: Bools) -> Iterator[tuple[_Key, RouteFault]]:
    """Yield the faults, without dead ports that are only unsure, or lead to a host that is off."""
    wiring, enabled = step.wiring, step.readings.latest("enabled")

    def is_dead(hop: Hop) -> bool:
        if hop.port == NO_PORT or wiring.peer[hop.port] == NO_PEER:
            return True
        return bool(
            dead[hop.port] and (enabled[hop.port] == 0 or not wiring.reaches_host(hop.port))
        )

    seen = Counter[tuple[Subject, Problem]]()
    for fault in (*check.faults, *(x for x in check.leftovers if enabled[x.hops[0].port] == 0)):
        hops = tuple(x for x in fault.hops if fault.problem is not Problem.DEAD_PORT or is_dead(x))
        if hops:
            real = replace(fault, hops=hops)
            seen[place := (findings.subject(step, real), real.problem)] += 1
            yield (*place, seen[place]), real
