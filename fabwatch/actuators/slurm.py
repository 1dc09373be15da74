"""Drains Slurm's nodes, through scontrol or slurmrestd."""

import asyncio
import re
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from fabwatch.actuators.base import (
    Actuator,
    ActuatorContext,
    ActuatorSettings,
    DeviceState,
    Service,
)
from fabwatch.actuators.scheduler import SchedulerActuator, inherit
from fabwatch.collectors.schedulers.slurm import (
    SlurmCommands,
    SlurmConnection,
    SlurmRest,
    SlurmSettings,
)
from fabwatch.formats.schedulers import slurm_json, slurm_text
from fabwatch.formats.schedulers.listing import SlurmNode
from fabwatch.model.actions import Action
from fabwatch.model.snapshot import Snapshot
from fabwatch.util.errors import FabwatchError, SetupError, SourceError

_TOKEN = ("token_file", "token_env", "user")
_SERVER = ("bin_dir", "url", "socket", *_TOKEN)  # A token goes only to the server it was given for.
_DISPLACES = {
    "bin_dir": SlurmConnection.model_fields,
    **dict.fromkeys(("url", "socket"), _SERVER),
    **dict.fromkeys(("token_file", "token_env"), _TOKEN),
}
_FIRST_WRITABLE = 39  # Of the API's versions. It came with Slurm 23.02.
_OUT_OF_SERVICE = frozenset({"DOWN", "DRAIN", "FAIL", "REBOOT_ISSUED", "REBOOT_REQUESTED"})
# What slurmctld itself appends to a reason, as when a drained host is switched off for its repair.
_APPENDED = r"( : (Not responding|ResumeTimeout reached|reboot (issued|complete|timed out)))*"


class SlurmActuatorSettings(SlurmConnection, ActuatorSettings):
    type: Literal["slurm"] = "slurm"  # Drains Slurm's nodes. Keys default to the scheduler's.

    def build(self, context: ActuatorContext) -> Actuator:
        return SlurmActuator(inherit(self, context, SlurmSettings, _DISPLACES))


class SlurmActuator(SchedulerActuator[SlurmNode]):
    scheduler = "Slurm"

    def __init__(self, settings: SlurmSettings) -> None:
        client = SlurmRest if settings.url or settings.socket else SlurmCommands
        self._slurm: SlurmRest | SlurmCommands = client(settings, time.time)

    async def apply(self, action: Action, snapshot: Snapshot) -> None:
        states = set((await self._expect(action, Service.IN)).states)
        if states & {"ALLOCATED", "MIXED"} and states & {"POWERING_UP", "POWERED_DOWN"}:
            raise SourceError(
                f"{action.target} is powering up for a job, which a drain would requeue"
            )
        await self._update(action.target, "DRAIN", action.label)

    async def undo(self, action: Action, snapshot: Snapshot) -> None:
        # `scontrol reboot ASAP` keeps the reason, and relies on the drain.
        if "REBOOT_REQUESTED" in (await self._expect(action, Service.OUT)).states:
            raise SourceError(f"{action.target} waits for a reboot; undrain it after that")
        await self._update(action.target, "UNDRAIN")  # RESUME would clear DOWN too.

    async def check(self) -> str:
        return f"Slurm lists {len(await self._names())} nodes; the right to drain is not checked"

    async def close(self) -> None:
        await self._slurm.close()

    def _state(self, action: Action, node: SlurmNode) -> DeviceState:
        detail = f"{action.target} is {'+'.join(node.states)}"
        if _OUT_OF_SERVICE.isdisjoint(node.states):
            return DeviceState(Service.IN, detail)
        if node.reason:
            detail += f", by {node.user or 'someone'}: {' '.join(node.reason.split())}"
        if not (action.label and re.fullmatch(re.escape(action.label) + _APPENDED, node.reason)):
            return DeviceState(Service.OUT_BY_OTHERS, detail)
        # A node that is DOWN keeps the reason after its drain has gone.
        return DeviceState(Service.OUT if "DRAIN" in node.states else Service.IN, detail)

    async def _get(self, name: str) -> SlurmNode | None:
        # An unknown name fails as anything else does. Only the whole list tells them apart.
        with suppress(FabwatchError):
            return (await self._list(name)).get(name)
        return (await self._list()).get(name)

    async def _names(self) -> Collection[str]:
        return await self._list()

    async def _list(self, name: str | None = None) -> dict[str, SlurmNode]:
        slurm = self._slurm
        if isinstance(slurm, SlurmCommands):
            text = await slurm.run("scontrol", "--all", "show", "node", *[name] if name else [])
            nodes = await asyncio.to_thread(slurm_text.parse_nodes, text)
        else:
            body = await slurm.get(f"node/{name}" if name else "nodes")
            if int(slurm.version.rpartition(".")[2]) < _FIRST_WRITABLE:
                raise SetupError(
                    f"slurmrestd {slurm.version} cannot drain nodes: that needs v0.0.39, of Slurm"
                    " 23.02. To use scontrol instead, give the actuator a bin_dir"
                )
            nodes = await asyncio.to_thread(slurm_json.parse_nodes, body)
        if not nodes:
            raise SourceError("Slurm lists no nodes; does PrivateData hide them from this user?")
        return nodes

    async def _update(self, name: str, state: str, reason: str = "") -> None:
        slurm = self._slurm
        if isinstance(slurm, SlurmCommands):
            quoted = [f'Reason="{reason}"'] if reason else []  # scontrol strips one pair of quotes.
            await slurm.run("scontrol", "update", f"NodeName={name}", f"State={state}", *quoted)
            return
        change = {"state": [state]} | ({"reason": reason} if reason else {})
        if (body := await slurm.request(slurm.version, f"node/{name}", change)) is None:
            raise SourceError(f"slurmrestd {slurm.version} does not serve updates of {name}")
        if message := slurm_json.parse_error_message(body):
            raise SourceError(message)
