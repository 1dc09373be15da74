"""Disables and enables an InfiniBand switch's port, in band, with the infiniband-diags commands.

It uses only directed routes, since a LID's route may cross the very link, or lead to another node.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from fabwatch.actuators.base import (
    Actuator,
    ActuatorContext,
    ActuatorSettings,
    DeviceState,
    Service,
)
from fabwatch.collectors.commands import find_tool
from fabwatch.collectors.infiniband.collector import InfinibandCollector
from fabwatch.collectors.infiniband.local_port import Routes, directed_routes, route_text
from fabwatch.formats.infiniband.ibnetdiscover import End
from fabwatch.formats.infiniband.planes import find_planes
from fabwatch.formats.infiniband.smpquery import parse_nodeinfo, parse_portinfo
from fabwatch.model.actions import Action, ActionVerb
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port, link_name
from fabwatch.util.arrays import which
from fabwatch.util.errors import InputError, NotFoundError, SourceError

_QUERY = "smpquery", "--timeout", "300", "--Direct"  # Milliseconds, for each of three tries.
_MAX_ROUTES = 4  # How many routes to one switch are tried.


class InfinibandActuatorSettings(ActuatorSettings):
    # Disables a switch's port in band, through the `infiniband` collector's adapter.
    type: Literal["infiniband"] = "infiniband"

    def build(self, context: ActuatorContext) -> Actuator:
        collectors = [x for x in context.sources if isinstance(x, InfinibandCollector)]
        if not collectors:
            raise InputError('it needs a [[collector]] with type = "infiniband"')
        return InfinibandActuator(collectors)


class InfinibandActuator(Actuator):
    verbs = (ActionVerb.ISOLATE,)

    def __init__(self, collectors: list[InfinibandCollector]) -> None:
        self._collectors = collectors

    async def prepare(self, action: Action, snapshot: Snapshot) -> Action:
        subnets = (x for x in self._subnets(action, snapshot) if x.has_cable(action.ports))
        name = link_name(action.ports)
        if not (subnet := next(subnets, None)):
            raise NotFoundError(f"{name} is no link that an infiniband collector has discovered")
        if any(map(subnet.collector.exclusion.covers, action.ports)):
            raise NotFoundError(f"{name} is excluded from the infiniband collector")
        planes = await asyncio.to_thread(find_planes, subnet.known)
        if planes or subnet.tools.pair:
            raise NotFoundError(f"{name} is in a multi-plane XDR fabric; use the ufm actuator")
        if not any(map(subnet.on_switch, action.ports)):
            raise NotFoundError(f"{name} has no switch at either end, so only a host can act on it")
        routes = await subnet.routes(await subnet.origin())

        def distance(port: Port) -> tuple[bool, bool, int]:
            route = routes.get((_end(port)[0], 0))
            return not subnet.on_switch(port), route is None, len(route or b"")

        return replace(action, ports=tuple(sorted(action.ports, key=distance)))

    async def own_path(self, action: Action, snapshot: Snapshot) -> str | None:
        subnets = [x for x in self._subnets(action, snapshot) if x.on_switch(action.ports[0])]
        for subnet in subnets:
            if await subnet.origin() in map(_end, action.ports):
                return "it is this node's own link to the fabric"
            for port in filter(subnet.on_switch, action.ports):
                try:
                    await subnet.reach(port)
                except SourceError:
                    return f"without it fabwatch could not reach {port.node}"
        return None

    async def read(self, action: Action, snapshot: Snapshot) -> DeviceState:
        near, far = action.ports
        subnets = self._subnets(action, snapshot)
        is_gone = not any(x.on_switch(near) for x in subnets)
        if is_gone and any(_end(far) in x.known.cables for x in subnets):
            return DeviceState(Service.OUT_BY_OTHERS, f"{near.node} has been replaced")
        subnet = self._subnet(action, snapshot)
        if await subnet.is_disabled(near):
            return DeviceState(Service.OUT, f"{near} is disabled")
        # A far end that cannot be asked does not change what is known of this one.
        with suppress(SourceError):
            is_cabled = subnet.has_cable(action.ports) and subnet.on_switch(far)
            if is_cabled and await subnet.is_disabled(far):
                return DeviceState(Service.OUT_BY_OTHERS, f"someone else has disabled {far}")
        return DeviceState(Service.IN, f"{near} is enabled")

    async def apply(self, action: Action, snapshot: Snapshot) -> None:
        subnet, (near, far) = self._subnet(action, snapshot), action.ports
        beyond = await subnet.ask(await subnet.reach(near) + bytes([_end(near)[1]]))
        if beyond not in (None, _end(far)):  # None: it is down just now, as a flapping link can be.
            raise SourceError(f"{near} no longer leads to {far}")
        await subnet.write(near, "disable")

    async def undo(self, action: Action, snapshot: Snapshot) -> None:
        # Unlike `on`, `enable` would bounce a link that someone has just brought back.
        await self._subnet(action, snapshot).write(action.ports[0], "on")

    async def check(self) -> str:
        find_tool("ibportstate", "infiniband-diags")
        origins = [await _Subnet(each, set()).origin() for each in self._collectors]
        if any(each.tools.pair for each in self._collectors):
            raise SourceError(
                "it cannot act through a multi-plane XDR adapter; use the ufm actuator"
            )
        return "; ".join(f"acts through port {number} of {guid:#018x}" for guid, number in origins)

    def _subnets(self, action: Action, snapshot: Snapshot) -> list["_Subnet"]:
        """Return each collector's subnet without the link, and all that is down or isolated."""
        up = snapshot.gauges.get("up")
        down = [] if up is None else [snapshot.wiring.ports[x] for x in which(up == 0).tolist()]
        held = (x for x in snapshot.actions if x.in_effect or (x.watch_until or 0) > snapshot.time)
        avoid = {
            _end(x) for x in (*action.ports[:1], *down, *(y for x in held for y in x.ports[:1]))
        }
        return [_Subnet(each, avoid) for each in self._collectors]

    def _subnet(self, action: Action, snapshot: Snapshot) -> "_Subnet":
        """Go by the switch alone, since the cable may have been moved while its port was off."""
        for subnet in self._subnets(action, snapshot):
            if subnet.on_switch(action.ports[0]):
                return subnet
        raise SourceError(f"no infiniband collector has discovered {action.ports[0].node}")


class _Subnet:
    """A collector's known cabling, which may be stale, and its way into the fabric."""

    def __init__(self, collector: InfinibandCollector, avoid: set[End]) -> None:
        self.collector, self.tools, self._avoid = collector, collector.tools, set(avoid)
        self.known = collector.discoverer.inventory.known

    def on_switch(self, port: Port) -> bool:
        device = self.known.devices.get(_end(port)[0])
        return bool(device and device.is_switch)

    def has_cable(self, ports: Iterable[Port]) -> bool:
        near, *far = map(_end, ports)
        return near in self.known.cables and [self.known.cables[near].far] == far

    async def ask(self, route: bytes) -> End | None:
        """Return the port at which a route arrives, or None if nothing answers."""
        return parse_nodeinfo((await self.tools.run(*_QUERY, "nodeinfo", route_text(route))).stdout)

    async def origin(self) -> End:
        """Return this node's own port: an adapter's, or port 0 of a switch."""
        output = await self.tools.run(*_QUERY, "nodeinfo", "0")
        if not (origin := parse_nodeinfo(output.stdout)):
            raise SourceError(f"smpquery: {output.error_text}")
        return origin

    async def routes(self, origin: End) -> Routes:
        return await asyncio.to_thread(directed_routes, self.known, [origin], self._avoid)

    async def reach(self, port: Port) -> bytes:
        """Return a route to a port's switch, by which that switch has just given its GUID."""
        origin = await self.origin()
        for _ in range(_MAX_ROUTES):
            if (route := (await self.routes(origin)).get((_end(port)[0], 0))) is None:
                break
            arrivals = [origin]
            for number in route:
                arrivals.append(self.known.cables[arrivals[-1][0], number].far)
            hops = len(route)
            while hops and await self.ask(route[:hops]) != arrivals[hops]:
                hops -= 1
            if hops == len(route):
                return route
            self._avoid.add(arrivals[hops + 1])  # That cable has failed, or has been moved.
        raise SourceError(f"no working route leads to {port.node} without this link")

    async def is_disabled(self, port: Port) -> bool:
        address = route_text(await self.reach(port)), str(port.number)
        output = await self.tools.run(*_QUERY, "portinfo", *address)
        if not (gauges := parse_portinfo(output.stdout)):
            raise SourceError(f"cannot read the state of {port}: {output.error_text}")
        return not gauges["enabled"]

    async def write(self, port: Port, operation: str) -> None:
        address = route_text(await self.reach(port)), str(port.number)
        try:
            output = await self.tools.run("ibportstate", "--Direct", *address, operation)
        finally:
            self.collector.written.add(_end(port))
        if output.status:
            raise SourceError(f"ibportstate: {output.error_text}")


def _end(port: Port) -> End:
    return port.guid or 0, port.number or 0
