"""Disables a switch's interface over gNMI, through OpenConfig's `config/enabled`."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from ipaddress import ip_address
from typing import TYPE_CHECKING, Literal

from fabwatch.actuators.base import (
    Actuator,
    ActuatorContext,
    ActuatorSettings,
    DeviceState,
    Service,
)
from fabwatch.collectors.gnmi.collector import MANAGEMENT, PORT, GnmiCollector, import_connection
from fabwatch.collectors.gnmi.settings import ConnectionSettings
from fabwatch.formats.gnmi.messages import Element, bare, split_path
from fabwatch.formats.targets import Target, TargetList, host_of, parse_targets
from fabwatch.model.actions import Action, ActionVerb
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.util.errors import InputError, NotFoundError, SourceError
from fabwatch.util.hostnames import short_host

if TYPE_CHECKING:
    from fabwatch.collectors.gnmi.connection import Session

_NAMES = "/lldp/state/system-name", "/system/state/hostname"  # In the collector's order.
_ADDRESSES = "subinterfaces/subinterface[index=*]/ipv{}/addresses/address[ip=*]/state/ip"
_INTERFACE = re.compile(r"interfaces/interface\[name=([^\]]+)\]")

# By `enabled` and `admin-status`. One that is disabled and UP is not IN: it may yet go down.
_SERVICE = {
    ("true", "UP"): Service.IN,
    ("false", "DOWN"): Service.OUT,
    ("true", "DOWN"): Service.OUT_BY_OTHERS,
    ("true", "TESTING"): Service.OUT_BY_OTHERS,
}


class GnmiActuatorSettings(ActuatorSettings, ConnectionSettings):
    type: Literal["gnmi"] = "gnmi"  # Ethernet switches. Keys default to the `gnmi` collector's.
    targets: tuple[TargetList, ...] = ()  # The collectors' targets to change. The default is all.
    # Whether a switch that does not list its target's address is reached by its management port.
    out_of_band: bool = False

    def over(self, reader: ConnectionSettings) -> ConnectionSettings:
        """Fill in the collector's keys. A login is taken whole, from one or the other."""
        own = self.model_fields_set | (
            {"password_file", "password_env"} if self.username else set()
        )
        if self.ca_file or self.cert_file or self.server_name:
            own.add("tls")
        keys = own & ConnectionSettings.model_fields.keys()
        return reader.model_copy(update={key: getattr(self, key) for key in keys})

    def build(self, context: ActuatorContext) -> Actuator:
        if not any(isinstance(each, ConnectionSettings) for each in context.settings):
            raise InputError("it needs a gnmi collector, to say which address is which switch")
        self.secret("password").read()  # A missing secret fails now, and not when a link does.
        return GnmiActuator(self, [x for x in context.sources if isinstance(x, GnmiCollector)])


class GnmiActuator(Actuator):
    verbs = (ActionVerb.ISOLATE,)

    def __init__(self, settings: GnmiActuatorSettings, collectors: list[GnmiCollector]) -> None:
        self._settings, self._collectors = settings, collectors
        self._only = {x for text in settings.targets for x in parse_targets(text, PORT)}

    async def prepare(self, action: Action, snapshot: Snapshot) -> Action:
        wiring, switches = snapshot.wiring, {name for name, _, _ in self._switches()}
        for port in action.ports:
            node = wiring.node_index.get(port.node)
            if port.node in switches and node is not None and not wiring.is_host[node]:
                return replace(action, ports=(port, *(x for x in action.ports if x != port)))
        raise NotFoundError(f"no end of {action.target} is on a switch that gNMI may change")

    async def own_path(self, action: Action, snapshot: Snapshot) -> str | None:
        port = action.ports[0]
        async with self._connect(port.node) as session:
            holders, addresses = set(), await _resolve(session.target)
            for version in {ip_address(x).version for x in addresses}:
                path = _path("*", _ADDRESSES.format(version))
                for leaf, address in (await session.get(path, optional=True)).items():
                    if str(address).lower() in addresses:
                        holders.update(_INTERFACE.findall(leaf))
        is_local = all(ip_address(x).is_loopback for x in addresses)
        return _in_band(port, holders, self._settings.out_of_band or is_local)

    async def read(self, action: Action, snapshot: Snapshot) -> DeviceState:
        port = action.ports[0]
        async with self._connect(port.node) as session:
            name = await _spelling(session, port)
            # A switch may leave out the default.
            enabled = (await session.leaf(_path(name, "config/enabled")) or "true").lower()
            if not (status := await session.leaf(_path(name, "state/admin-status"))):
                raise SourceError(f"it gives no admin-status for an interface {name}")
        detail = f"{port} has enabled = {enabled} and admin-status {status}"
        if not (service := _SERVICE.get((enabled, bare(status).upper()))):
            raise SourceError(detail)
        return DeviceState(service, detail)

    async def apply(self, action: Action, snapshot: Snapshot) -> None:
        await self._set(action.ports[0], enabled=False)

    async def undo(self, action: Action, snapshot: Snapshot) -> None:
        await self._set(action.ports[0], enabled=True)

    async def check(self) -> str:
        for name, _, _ in self._switches():
            async with self._connect(name) as session:
                if not await session.get(_path("*", "state/admin-status")):
                    raise SourceError("it gives no admin-status in OpenConfig's interfaces")
            return f"{name}, the first switch, answers Get; only a write can test the role"
        raise SourceError("none of its targets has answered a gnmi collector")

    async def _set(self, port: Port, enabled: bool) -> None:
        async with self._connect(port.node) as session:
            await session.set(_path(await _spelling(session, port), "config/enabled"), enabled)

    def _switches(self) -> Iterator[tuple[str, Target, GnmiCollector]]:
        for collector in self._collectors:
            for target, name in collector.names.items():
                if target in self._only or not self._only:
                    yield name, target, collector

    @asynccontextmanager
    async def _connect(self, node: str) -> AsyncIterator["Session"]:
        """Connect to a switch, and check its name, since its address may have been given away."""
        found = {target: reader for name, target, reader in self._switches() if name == node}
        if len(found) != 1:
            raise SourceError(f"{len(found)} of the gnmi collectors' targets answer as {node}")
        ((target, reader),) = found.items()
        settings = self._settings.over(reader.settings)
        session = import_connection().Session(target, settings, self._settings.timeout)
        try:
            stated = ""
            for path in (*(x.path for x in reader.settings.path if x.value == "hostname"), *_NAMES):
                stated = stated or await session.leaf(split_path(path)[1], optional=True) or ""
            if node not in (name := short_host(stated) or host_of(str(target)), str(target)):
                raise SourceError(f"it now answers as {name}")
            yield session
        except SourceError as error:
            raise SourceError(f"{node} ({target}): {error}") from None
        finally:
            await session.close()


def _path(interface: str, rest: str) -> list[Element]:
    return [("interfaces", {}), ("interface", {"name": interface}), *split_path(rest)[1]]


async def _spelling(session: "Session", port: Port) -> str:
    """Return the switch's own name for a port. The collector writes `)` for `]`."""
    if ")" not in port.port:
        return port.port
    listed = map(str, (await session.get(_path("*", "state/name"))).values())
    return next((x for x in listed if x.replace("]", ")") == port.port), port.port)


async def _resolve(target: Target) -> set[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(target.host.strip("[]"), None)
    except OSError:
        raise SourceError("its name does not resolve") from None
    return {str(address[0]) for *_, address in found}


def _in_band(port: Port, holders: set[str], is_vouched: bool) -> str | None:
    """Say why the connection may run over a port. `holders` have the address that it goes to."""
    if port.port in holders or MANAGEMENT.match(port.port):
        return f"{port} is the interface by which {port.node} is managed"
    if inside := sorted(x for x in holders if not MANAGEMENT.match(x)):
        return f"{port.node} is managed in band, at {inside[0]}, perhaps over this link"
    if not holders and not is_vouched:
        unknown = f"{port.node} does not say which interface has the address that fabwatch uses"
        return f"{unknown}; set out_of_band if it is the management port"
    return None
