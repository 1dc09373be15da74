"""Changes devices, so that the record always shows what may be out of service.

The intent is stored before each write. What the device then says, and never what the write
returned, decides the record. So the same code settles a write, a crash and someone else's change.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from typing import TypeVar

from fabwatch.actuators.base import Actuator, DeviceState, Service
from fabwatch.daemon.monitor import Monitor
from fabwatch.engine.actions.guards import Refusals
from fabwatch.model.actions import Action, ActionState, Guard, fabwatch_command
from fabwatch.model.topology import Port, link_name
from fabwatch.util.errors import FabwatchError, NotFoundError, SourceError
from fabwatch.util.units import MINUTE

_READ_BACK_FOR, _READ_BACK_EVERY = 5.0, 0.25  # Seconds. A switch takes a moment to obey.
_LANDS_WITHIN = 2 * MINUTE  # After its timeout. A command outlives a daemon that is killed.

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


class Executor:
    """Only `read` and `isolated` may be called without the caller's lock on actions."""

    def __init__(self, monitor: Monitor, actuators: Mapping[str, Actuator]) -> None:
        self._monitor, self._log = monitor, monitor.records.actions
        # The preferred come first: a link that is isolated can still be measured.
        self.actuators = dict(sorted(actuators.items(), key=lambda x: x[1].disables))

    async def inspect(self, action: Action) -> tuple[Action, Refusals, list[Port]]:
        """Choose an actuator, and ask the device. Also return the ports that others have isolated.

        Raise NotFoundError if there are actuators, and none knows the target.
        """
        snapshot, out = self._monitor.snapshot, list[Port]()
        try:
            if action.undoes:
                state = await self.read(self._log.recent[action.undoes])
                is_ours = state.service is not Service.OUT_BY_OTHERS
                return action, {Guard.DEVICE: [] if is_ours else [state.detail]}, out
            action = await self._prepare(action)
            actuator, found = self._actuator(action), Refusals({Guard.DEVICE: []})
            if action.verb.on_link:
                out = await self.isolated()
                for drain in self._drains_under(action):  # The scheduler's list may be old.
                    if (state := await self.read(drain)).service is Service.IN:
                        found[Guard.DRAINED] = [state.detail]
                if reason := await self._call(actuator, actuator.own_path(action, snapshot)):
                    return action, {Guard.OWN_PATH: [reason]}, out
            if (state := await self.read(action)).service is not Service.IN:
                found[Guard.DEVICE] = [f"{state.detail}, and fabwatch leaves that alone"]
        except NotFoundError:
            raise
        except FabwatchError as error:
            found = {Guard.DEVICE: [str(error)]}
        return action, found, out

    async def isolated(self) -> list[Port]:
        """Ask the devices for the ports that anyone has isolated."""
        ports: list[Port] = []
        for each in self.actuators.values():
            ports += await self._call(each, each.isolated(self._monitor.snapshot))
        return ports

    async def carry_out(self, action: Action) -> Action:
        """Store the intent, write, read back, and return the record. The guards have passed."""
        monitor, actuator, now = self._monitor, self._actuator(action), self._monitor.now()
        action = replace(action, state=ActionState.PENDING, at=now, problem=None)
        action = replace(action, watch_until=now + actuator.timeout + _LANDS_WITHIN)
        self._log.put(action)
        if error := await monitor.commit():
            why = f"the intent was not stored, so nothing was done: fabwatch {error}"
            self._log.put(replace(action, state=ActionState.FAILED, problem=why, watch_until=None))
            return self._log.recent[action.id]
        held = self._log.recent[action.undoes or action.id]
        goal, problem = Service.IN if action.undoes else Service.OUT, None
        try:
            if not action.undoes:
                await self._call(actuator, actuator.apply(held, monitor.snapshot))
            elif (await self.read(held)).service is Service.OUT:
                await self._call(actuator, actuator.undo(held, monitor.snapshot))
        except FabwatchError as error:
            problem = str(error)
        state = await self._read_back(held, goal, 0 if problem else _READ_BACK_FOR)
        if isinstance(state, str):
            problem = f"cannot tell if it was done, and fabwatch keeps checking: {problem or state}"
            self._log.put(action := replace(action, problem=problem))
            await self.announce(action)
        else:
            await self.settle(held, state, now, problem)
        return self._log.recent[action.id]

    async def read(self, held: Action) -> DeviceState:
        actuator = self._actuator(held)
        return await self._call(actuator, actuator.read(held, self._monitor.snapshot))

    async def settle(
        self, held: Action, state: DeviceState, read_at: float, problem: str | None = None
    ) -> None:
        """Make the record of an `isolate` or a `drain`, and of its undo, agree with the device."""
        now, is_out = self._monitor.now(), state.service is Service.OUT
        undos = [x for x in self._log.recent.values() if x.undoes == held.id and x.is_unsettled]
        write = undos[-1] if undos else held
        if write.is_unsettled and state.service is (Service.IN if undos else Service.OUT):
            new = replace(write, state=ActionState.DONE, at=now, problem=None, watch_until=None)
        elif write.state is ActionState.PENDING:
            problem = problem or f"it did not take effect: {state.detail}"
            new = replace(write, state=ActionState.FAILED, at=now, problem=problem)
        else:
            new = write
        if new.watch_until and (read_at > new.watch_until or (undos and not is_out)):
            new = replace(new, watch_until=None)
        has_ended = held.state is ActionState.DONE and not is_out
        if not is_out and (has_ended or new.watch_until is None):
            await self._release(held)
        if new != write:
            self._log.put(new)
        if has_ended:
            by = new.by if undos and new.state is ActionState.DONE else None
            problem = None if by else f"it was changed without fabwatch: {state.detail}"
            self._log.put(held := replace(held, ended_at=now, ended_by=by, problem=problem))
        if new.state is not write.state or has_ended:
            await self.announce(new if new.state is not write.state else held)

    async def close(self) -> None:
        await asyncio.gather(*(actuator.close() for actuator in self.actuators.values()))

    async def _prepare(self, action: Action) -> Action:
        able = [x for x in self.actuators.items() if action.verb in x[1].verbs]
        if not able:
            raise FabwatchError(f"the config has no [[actuator]] that can {action.verb}")
        reasons = []
        for name, actuator in able:
            try:
                action = await self._call(
                    actuator, actuator.prepare(action, self._monitor.snapshot)
                )
            except NotFoundError as error:
                reasons.append(f"{name}: {error}")
            else:
                target = str(action.ports[0]) if action.ports else action.target
                return replace(action, actuator=name, target=target)
        is_known = (
            action.ports or self._monitor.snapshot.wiring.find_node(action.target) is not None
        )
        raise (FabwatchError if is_known else NotFoundError)("; ".join(reasons))

    def _drains_under(self, action: Action) -> list[Action]:
        drains = (x for x in self._log.recent.values() if x.in_effect and not x.verb.on_link)
        return [x for x in drains if action.has_end_on(x.target)]

    def _actuator(self, action: Action) -> Actuator:
        if not action.actuator or action.actuator not in self.actuators:
            raise FabwatchError(f"its actuator, {action.actuator}, is no longer in the config")
        return self.actuators[action.actuator]

    async def _call(self, actuator: Actuator, work: Awaitable[_Result]) -> _Result:
        try:
            async with asyncio.timeout(actuator.timeout):
                return await work
        except FabwatchError:
            raise
        except TimeoutError:
            raise SourceError(f"the device did not answer in {actuator.timeout:g} s") from None
        except Exception as error:  # The device must still be read back.
            self._monitor.failures.add("an actuator", error)
            raise SourceError("the actuator failed; the daemon's log says why") from None

    async def _read_back(self, held: Action, goal: Service, seconds: float) -> DeviceState | str:
        """Wait for the device to show the change. Return its state, or why that is unknown."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                state: DeviceState | str = await self.read(held)
            except FabwatchError as error:
                state = str(error)
            is_there = isinstance(state, DeviceState) and state.service is goal
            if is_there or time.monotonic() >= deadline:
                return state
            await asyncio.sleep(_READ_BACK_EVERY)

    async def _release(self, held: Action) -> None:
        actuator = self._actuator(held)
        try:
            await self._call(actuator, actuator.release(held, self._monitor.snapshot))
        except FabwatchError as error:
            log.warning("cannot remove the marks of action %d: %s", held.id, error)

    async def announce(self, action: Action) -> None:
        """Tell the receivers, and store the record in the same commit."""
        what, undo = link_name(action.ports) or action.target, action.verb.opposite
        if action.ended_at:
            text = [f"{what} is no longer {action.verb.past} by fabwatch", f"Why: {action.problem}"]
            links = (x for x in self._log.recent.values() if x.in_effect and x.verb.on_link)
            text += [
                f"Warning: {link_name(x.ports)} is still isolated, so a job there may fail"
                for x in links
                if x.has_end_on(action.target)
            ]
        elif action.state is ActionState.DONE:
            text = [f"{action.by} {action.verb.past} {what}"]
            text += [f"Why: {action.comment}"] * bool(action.comment)
            text += [f"Overrode: {', '.join(action.forced)}"] * bool(action.forced)
            text += [f"Undo: {fabwatch_command(undo, action.target)}"]
        else:
            text = [f"{action.by} tried to {action.verb} {what}", f"Result: {action.problem}"]
        await self._monitor.announce(text, action)
