"""Keeps the proposals up to date, and runs people's and automatic actions, one at a time."""

import asyncio
import contextlib
import math
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace

from fabwatch.actuators.base import Actuator
from fabwatch.config.schema import Config, named
from fabwatch.daemon.executor import Executor
from fabwatch.daemon.monitor import Monitor
from fabwatch.engine.actions.guards import Guards, Site, incidents_of
from fabwatch.engine.actions.planner import Storms, draft, undoing
from fabwatch.engine.actions.proposals import Proposals
from fabwatch.model.actions import (
    Action,
    ActionRequest,
    ActionState,
    ActionVerb,
    Assessment,
    Breaker,
    Guard,
    Outcome,
)
from fabwatch.model.estimate import NOTHING
from fabwatch.model.names import find
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port, link_name
from fabwatch.util.errors import FabwatchError, InputError, NotFoundError
from fabwatch.util.hostnames import same_host
from fabwatch.util.tasks import cancel, in_thread
from fabwatch.util.units import MINUTE, printable
from fabwatch.web.views.link import find_link

_READ_EVERY = MINUTE
_ASK_AGAIN_AFTER = _STORE_EVERY = 5 * MINUTE
_STOP_TIMEOUT = 5.0  # Seconds. An action that is cut short is settled after the next start.
_SWEEP_TIMEOUT = 20.0  # Seconds. The page waits a little longer for an answer.
_MAX_LABEL = 200


class Actions:
    """`why_stale` gives a reason while the monitor's snapshot is out of date."""

    def __init__(
        self,
        config: Config,
        monitor: Monitor,
        actuators: Mapping[str, Actuator],
        why_stale: Callable[[], str | None],
    ) -> None:
        self._monitor, self._log, self._why_stale = monitor, monitor.records.actions, why_stale
        self._lock, self._storms = asyncio.Lock(), Storms()
        self._pass: asyncio.Task[None] | None = None
        self._listing: asyncio.Task[None] | None = None
        self._stored_at = -math.inf
        self._sweeps, self._has_rates = 0, asyncio.Event()
        self._read_at: dict[int, float] = {}
        self.page = self._log.page
        self._configure(config, actuators)

    @property
    def actuator_names(self) -> list[str]:
        return list(self._executor.actuators)

    async def isolated(self) -> list[Port]:
        return await self._executor.isolated()

    async def request(self, request: ActionRequest) -> Outcome:
        """Do what a person asks, if the guards allow it."""
        needs_rates = request.verb is ActionVerb.ISOLATE and self._monitor.snapshot.schedule is None
        if needs_rates and self._sweeps == 1:  # Only a second sweep shows which hosts are busy.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_TIMEOUT):
                    await self._has_rates.wait()
        await self._reconcile(await in_thread(self._resolve, self._monitor.snapshot, request))
        async with self._lock:
            action = await in_thread(self._resolve, self._monitor.snapshot, request)
            if action.in_effect:  # There is nothing to do, so that a script can safely try again.
                error = action.problem or ("it is being done" if action.is_unsettled else None)
                return Outcome(action, Assessment(()), request.dry_run, error)
            outcome = await self._attempt(action, request.force, request.dry_run)
            if not request.dry_run and outcome.action.state is ActionState.REFUSED:
                refused = replace(outcome.action, id=0, proposed_at=None, would_have_saved=NOTHING)
                self._log.put(refused := self._log.numbered(replace(refused, watch_until=None)))
                outcome = outcome._replace(action=refused)
                await self._monitor.publish_actions()
            return outcome

    async def reset_breaker(self, by: str) -> Breaker:
        async with self._lock:
            if self._log.breaker.reason:
                self._log.set_breaker(Breaker(None, self._monitor.now()), by)
                await self._monitor.announce([f"{by} reset the breaker on automatic actions"])
            return self._log.breaker

    async def forget(self, number: int, by: str) -> Action:
        """End the record of an action whose device cannot be read. Change no device."""
        if known := self._log.recent.get(number):
            await self._reconcile(known)
        async with self._lock:
            if not ((action := self._log.recent.get(number)) and action.in_effect):
                raise NotFoundError(f"no action {number} is in effect")
            if not (action.problem or action.is_unsettled):
                raise InputError(
                    f"the device of action {number} answers, so {action.verb.opposite} it"
                )
            now, problem = (
                self._monitor.now(),
                f"{by} had it forgotten, and the device may be unchanged",
            )
            for each in [
                x for x in self._log.recent.values() if x.undoes == number and x.is_unsettled
            ]:
                self._log.put(
                    replace(each, state=ActionState.FAILED, problem=problem, watch_until=None)
                )
            action = replace(action, ended_at=now, ended_by=by, problem=problem, watch_until=None)
            self._log.put(action)
            await self._executor.announce(action)
            return action

    def after_step(self) -> None:
        """Start a pass in the background, so that a slow device delays no step."""
        if self._why_stale():
            return
        self._sweeps += 1
        if self._sweeps > 1:
            self._has_rates.set()
        if not self._pass or self._pass.done():
            self._pass = asyncio.create_task(self._run_pass())
        if self._can_list and (not self._listing or self._listing.done()):
            self._listing = asyncio.create_task(self._list_unhealthy())

    async def idle(self) -> None:
        for task in filter(None, (self._pass, self._listing)):
            await task

    async def reconfigure(self, config: Config, actuators: Mapping[str, Actuator]) -> None:
        async with self._lock:  # An action that is under way finishes first.
            await cancel(self._pass)
            await cancel(self._listing)
            self._listing = None
            old = self._executor
            self._configure(config, actuators)
        with self._monitor.failures.catch("stopping the old actuators"):
            await old.close()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT), self._lock:
                await cancel(self._pass)
        await cancel(self._pass)
        await cancel(self._listing)
        await self._executor.close()

    def _configure(self, config: Config, actuators: Mapping[str, Actuator]) -> None:
        self.settings = config.actions
        sources = (*config.collector, *config.scheduler, *config.pace)
        needless = {
            name
            for (name, _), each in zip(named(sources), sources, strict=True)
            if each in config.pace or each.type == "log"
        }
        self._executor = Executor(self._monitor, actuators)
        self._can_list = not all(x.disables for x in actuators.values())
        self._monitor.unhealthy = "UFM has not answered yet" if self._can_list else ()
        preferred_last = reversed(self._executor.actuators.items())
        able = {verb: name for name, each in preferred_last for verb in each.verbs}
        self._monitor.dispatcher.able = able
        site = Site(config.rules, config.actions, socket.gethostname(), needless)
        self._guards = Guards(site._replace(can_drain=ActionVerb.DRAIN in able))
        self._proposals = Proposals(self._guards, config.interval, able)

    def _resolve(self, snapshot: Snapshot, request: ActionRequest) -> Action:
        """Find what a request is about. It takes over a proposal, or a write that may yet land."""
        verb, name, now = request.verb, request.target, self._monitor.now()
        wiring, recent = snapshot.wiring, list(self._log.recent.values())
        held = [x for x in recent if x.in_effect and x.verb.on_link is verb.on_link]
        # A link that has long been disabled may have left the wiring.
        if known := [x for x in held if _is_named(x, name) and not verb.takes_out]:
            action = known[-1]
        elif verb.on_link:
            action = draft(verb, wiring, find_link(snapshot, name, self._monitor.records), now)
        elif (node := _find_node(snapshot, verb, name)) is None:
            action = Action(0, verb, name, ActionState.BLOCKED, now)
        elif wiring.is_host[node]:
            action = draft(verb, wiring, node, now)
        else:
            raise InputError(f"{name} is a switch; {verb} takes a host")
        if own := next((x for x in held if x.covers(action)), None):
            if verb.takes_out:
                return own
            action = undoing(own, now)
        same = [x for x in recent if (x.verb, x.undoes) == (verb, action.undoes)]
        same = [x for x in same if x.same_target(action)]
        action = next((x for x in same if x.is_waiting or x.is_unsettled), action)
        if verb.takes_out and action.incident is None and verb.on_link:
            action = replace(
                action, incident=next((x.id for x in incidents_of(snapshot, action)), None)
            )
        comment = request.comment or action.comment
        return replace(action, by=request.by, comment=comment, is_rollback=False)

    async def _attempt(self, action: Action, force: bool = False, dry_run: bool = False) -> Outcome:
        """Ask the device, run the guards on the latest snapshot, and act. Hold the lock."""
        if action.verb.takes_out or action.undoes:
            action, found, out = await self._executor.inspect(action)
        else:
            how = action.verb.opposite.past
            reason = f"fabwatch has not {how} {action.target}, and undoes only its own work"
            found, out = {Guard.DEVICE: [reason]}, []
        if action.is_guarded and (stale := self._why_stale()):
            found[Guard.DATA] = [stale]
        assessment = await in_thread(self._guards.judge, self._snapshot(), action, found, out)
        if refusals := assessment.refusals(force):
            problem = "; ".join(x.reason for x in refusals)
            action = replace(
                action, state=ActionState.REFUSED, at=self._monitor.now(), problem=problem
            )
            return Outcome(action, assessment, dry_run, problem)
        if dry_run:
            return Outcome(action, assessment, dry_run)
        action = self._log.numbered(action)
        label = f"fabwatch action {action.id} on {socket.gethostname()}, by {action.by}"
        label = printable(" ".join(f"{label}: {action.comment}".split()))[:_MAX_LABEL].rstrip(": ")
        action = replace(
            action,
            label=action.label or label,
            forced=tuple(x.guard for x in assessment.refusals()),
            fault_cost=assessment.cost_without,
        )
        action = await self._executor.carry_out(action)
        await self._monitor.publish_actions()
        error = None if action.state is ActionState.DONE else action.problem
        return Outcome(action, assessment, dry_run, error)

    def _snapshot(self) -> Snapshot:
        """Return the latest snapshot, with the record as it is at this moment."""
        actions = tuple(self._log.recent.values())
        return replace(self._monitor.snapshot, actions=actions, breaker=self._log.breaker)

    async def _list_unhealthy(self) -> None:
        """Tell the engine of the links that anyone has isolated, since they still read as up."""
        with self._monitor.failures.catch("listing isolated links"):
            try:
                self._monitor.unhealthy = tuple(await self.isolated())
            except FabwatchError as error:
                self._monitor.unhealthy = str(error)
            if self._monitor.unhealthy != self._monitor.snapshot.unhealthy:
                await self._monitor.publish_actions()

    async def _run_pass(self) -> None:
        with self._monitor.failures.catch("planning actions"):
            await self._reconcile()
            async with self._lock:
                self._log.forget_old(self._monitor.now())
                await self._check_breaker()
                await self._propose()

    async def _reconcile(self, only: Action | None = None) -> None:
        """Read the devices that are due, or only one action's, and settle their records."""
        now, recent = self._monitor.now(), self._log.recent
        unsettled = {x.undoes or x.id for x in recent.values() if x.is_unsettled}
        held = [x for x in recent.values() if x.in_effect or x.id in unsettled]
        self._read_at = {x.id: self._read_at.get(x.id, -math.inf) for x in held}
        if only:
            due = [x for x in held if x.same_target(only)]
        else:
            due = [
                x
                for x in held
                if x.id in unsettled or abs(now - self._read_at[x.id]) >= _READ_EVERY
            ]
        before = {x.id: x for x in recent.values() if not x.is_waiting}
        states = await asyncio.gather(*map(self._executor.read, due), return_exceptions=True)
        for action, state in zip(due, states, strict=True):
            self._read_at[action.id] = now
            async with self._lock:
                # An action that ran meanwhile may have made the reading out of date.
                same = (x for x in self._log.recent.values() if action.id in (x.id, x.undoes))
                is_current = all(x.is_waiting or before.get(x.id) is x for x in same)
                if not is_current:
                    continue
                is_read = not isinstance(state, BaseException)
                problem = None if is_read else f"it cannot be checked: {state}"
                if action.state is ActionState.DONE and action.problem != problem:
                    self._log.put(action := replace(action, problem=problem))
                if not isinstance(state, BaseException):
                    await self._executor.settle(action, state, now)

    async def _check_breaker(self) -> None:
        if not self.settings.automatic or not self._executor.actuators:
            return
        reason = await in_thread(self._storms.update, self.settings, self._snapshot())
        if reason and not self._log.breaker.reason:
            self._log.set_breaker(Breaker(reason, self._monitor.now()))
            title = "The breaker has tripped, so no action is automatic"
            await self._monitor.announce(
                [title, f"Why: {reason}", "Reset: fabwatch actions --reset-breaker"]
            )

    async def _propose(self) -> None:
        snapshot, record = self._snapshot(), self._log
        old = {x.id: x for x in snapshot.actions if x.is_waiting}
        if not (old or snapshot.incidents or any(x.in_effect for x in snapshot.actions)):
            return
        waiting, due = await in_thread(self._proposals.update, snapshot)
        is_news, is_stale = False, abs(snapshot.time - self._stored_at) >= _STORE_EVERY
        self._stored_at = snapshot.time if is_stale else self._stored_at
        for each in waiting:
            action, before = record.numbered(each), old.pop(each.id, None)
            due = action if each is due else due
            is_changed = not before or before.state is not action.state
            is_news |= is_changed
            if is_changed or is_stale:
                record.put(action)
            record.recent[action.id] = action
        for action in old.values():
            record.put(replace(action, state=ActionState.WITHDRAWN, at=snapshot.time, problem=None))
        if due:
            await self._act(due)
        elif is_news or old:
            await self._monitor.publish_actions()

    async def _act(self, action: Action) -> None:
        try:
            outcome = await self._attempt(action)
        except NotFoundError as error:
            problem, is_device = str(error), True
        else:
            if outcome.action.state is not ActionState.REFUSED:
                return
            problem = outcome.error or ""
            is_device = any(x.guard is not Guard.DATA for x in outcome.assessment.refusals())
        self._proposals.postpone(action, self._monitor.now() + _ASK_AGAIN_AFTER * is_device)
        self._log.put(replace(action, state=ActionState.BLOCKED, problem=problem))
        await self._monitor.publish_actions()


def _find_node(snapshot: Snapshot, verb: ActionVerb, name: str) -> int | None:
    if name in snapshot.wiring.node_index or not (found := find(snapshot, name)):
        return snapshot.wiring.find_node(name)
    if found.type != "node":
        raise InputError(f"{name} is a {found.type}; {verb} takes a host")
    return snapshot.wiring.node_of.item(found.ports[0])


def _is_named(action: Action, name: str) -> bool:
    names = (*map(str, action.ports), link_name(action.ports), link_name(reversed(action.ports)))
    return name in names if action.ports else same_host(name, action.target)
