"""Isolates InfiniBand links through the unhealthy ports of UFM's REST API."""

import asyncio
import re
from base64 import b64encode
from contextlib import suppress
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, model_validator
from yarl import URL

from fabwatch.actuators.base import (
    Actuator,
    ActuatorContext,
    ActuatorSettings,
    DeviceState,
    Service,
)
from fabwatch.collectors.http import HttpClient, HttpUrl, StatusError
from fabwatch.formats.json_document import Record, check, parse_json
from fabwatch.model.actions import Action, ActionVerb
from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.model.settings import ConfigPath
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.util.errors import NotFoundError, ParseError, SourceError
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import plural

_UNHEALTHY = "/app/unhealthy_ports"
_POLL_EVERY = 0.5  # Seconds.

_Row = TypeVar("_Row", bound=Record)
_Guid = Annotated[str, Field(pattern=r"^(0x)?[0-9a-fA-F]{1,16}$")]


class UfmActuatorSettings(ActuatorSettings):
    type: Literal["ufm"] = "ufm"  # UFM's REST API. It isolates a link, and leaves it trained.
    url: HttpUrl  # The address of UFM's web server, not that of UFM Telemetry.
    token_file: SecretFile | None = None  # A file that holds a UFM access token.
    token_env: SecretVariable | None = None  # Or an environment variable that holds it.
    username: str | None = None  # Or a UFM user.
    password_file: SecretFile | None = None  # A file that holds the user's password.
    password_env: SecretVariable | None = None  # Or an environment variable that holds it.
    ca_file: ConfigPath | None = None  # PEM certificates to trust in place of the system's.

    @model_validator(mode="after")
    def _has_one_login(self) -> Self:
        if bool(self.username) != bool(self.password_file or self.password_env):
            raise ValueError("username goes with either password_file or password_env")
        if self.username and (self.token_file or self.token_env):
            raise ValueError("give a token or a username, not both")
        return self

    def headers(self) -> dict[str, str]:
        login = self.secret("token").read()  # UFM takes a token as Basic too, but not encoded.
        if password := self.secret("password").read(verbatim=True):
            login = b64encode(f"{self.username}:{password}".encode()).decode()
        return {"Authorization": f"Basic {login}"} if login else {}

    def build(self, context: ActuatorContext) -> Actuator:
        self.headers()  # A missing secret fails now, and not when a link does.
        return UfmActuator(self)


class _KnownPort(Record):
    name: str


class _UnhealthyPort(Record):
    guid: _Guid = Field(alias="UnhealthyGUID")
    number: int = Field(alias="UnhealthyPortNumber")
    peer_guid: str = Field("", alias="PeerGUID")
    peer_number: str = Field("", alias="PeerPortNumber")
    condition: str | list[str] = Field(alias="Condition")

    @property
    def ends(self) -> set[str]:
        ends = (self.guid, self.number), (self.peer_guid, self.peer_number)
        return {f"{guid.lower().removeprefix('0x'):0>16}_{number}" for guid, number in ends}

    @property
    def conditions(self) -> str:
        return self.condition if isinstance(self.condition, str) else ", ".join(self.condition)


class UfmActuator(Actuator):
    verbs = (ActionVerb.ISOLATE,)
    disables = False

    def __init__(self, settings: UfmActuatorSettings) -> None:
        self._settings = settings
        root = re.sub(r"(/ufmRest(V\d)?)?/*$", "", settings.url)
        self._url = root + (
            "/ufmRestV3" if settings.token_file or settings.token_env else "/ufmRest"
        )
        self._client = HttpClient("UFM", settings.timeout, ca_file=settings.ca_file)

    async def prepare(self, action: Action, snapshot: Snapshot) -> Action:
        await self._look_up(action.ports[0])
        return action

    async def own_path(self, action: Action, snapshot: Snapshot) -> str | None:
        server = short_host(URL(self._url).host or "")
        if any(short_host(port.node).lower() == server for port in action.ports):
            return f"it is a link of {server}, where UFM runs"
        return None

    async def isolated(self, snapshot: Snapshot) -> list[Port]:
        marks = await self._list(_UNHEALTHY, _UnhealthyPort)
        return [Port(x.guid, str(x.number), int(x.guid, 16), x.number) for x in marks]

    async def read(self, action: Action, snapshot: Snapshot) -> DeviceState:
        port, marks = action.ports[0], await self._marks(action)
        if not marks:
            await self._look_up(port)  # The list also lacks every port that UFM has lost.
            return DeviceState(Service.IN, f"UFM does not list {port} as unhealthy")
        # UFM keeps no author, so our mark is any that is manual and alone. It may be under either
        # end: NVIDIA's own scripts look for the port that they named now as one, now as the other.
        is_ours = len(marks) == 1 and marks[0].conditions.upper() == "MANUAL"
        listed = " and ".join(f"{x.guid}_{x.number} ({x.conditions})" for x in marks)
        service = Service.OUT if is_ours else Service.OUT_BY_OTHERS
        return DeviceState(service, f"UFM lists the link of {port} as unhealthy, at {listed}")

    async def apply(self, action: Action, snapshot: Snapshot) -> None:
        await self._put(action, {"ports_policy": "UNHEALTHY", "action": "isolate"})

    async def undo(self, action: Action, snapshot: Snapshot) -> None:
        await self._put(action, {"ports_policy": "HEALTHY"})

    async def check(self) -> str:
        marks = await self._list(_UNHEALTHY, _UnhealthyPort)
        return f"UFM lists {plural(len(marks), 'unhealthy port')}; only a write can test the role"

    async def close(self) -> None:
        await self._client.close()

    async def _look_up(self, port: Port) -> None:
        name, found = _name(port), []
        try:
            found = await self._list(f"/resources/ports/{name}", _KnownPort)
        except StatusError as error:
            if error.status != 404:
                raise
        if name not in (each.name for each in found):
            raise NotFoundError(f"UFM does not know {port} ({name}), or `url` is not its REST API")

    async def _list(self, path: str, row: type[_Row]) -> list[_Row]:
        body = await self._client.get(self._url + path, headers=self._settings.headers())
        try:
            if isinstance(rows := parse_json(body), list):
                return [check(row, each, "an entry") for each in rows]
            raise ParseError("expected a list")
        except ParseError as error:
            raise SourceError(f"UFM's answer is unclear ({error}); check url and login") from None

    async def _marks(self, action: Action) -> list[_UnhealthyPort]:
        ends = {_name(port) for port in action.ports if port.guid is not None}
        return [x for x in await self._list(_UNHEALTHY, _UnhealthyPort) if x.ends & ends]

    async def _put(self, action: Action, policy: dict[str, str]) -> None:
        url, document = self._url + _UNHEALTHY, {"ports": [_name(action.ports[0])], **policy}
        await self._client.send("PUT", url, document, headers=self._settings.headers())
        # UFM answers at once, and lists the change only after OpenSM has made it.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.timeout / 2):
                while bool(await self._marks(action)) != ("action" in policy):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_EVERY)


def _name(port: Port) -> str:
    if port.guid is None:
        raise NotFoundError(f"{port} has no GUID, which UFM needs to name a port")
    return f"{port.guid:016x}_{port.number}"
