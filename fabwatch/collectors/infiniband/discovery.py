"""Scans the fabric with ibnetdiscover in the background, at a limited rate to spare it."""

import asyncio
import logging
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from fabwatch.collectors.base import CollectorContext, CollectorSettings, Periodic
from fabwatch.collectors.infiniband.diags import Tools
from fabwatch.collectors.infiniband.inventory import Inventory, Targets
from fabwatch.collectors.infiniband.local_port import Routes, directed_routes, find_pair
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ibnetdiscover import (
    Device,
    Discovery,
    End,
    parse_ibnetdiscover,
    parse_origin,
)
from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.model.settings import ConfigPath, Period
from fabwatch.model.topology import Topology
from fabwatch.runtime.files import load_node_name_map
from fabwatch.util.errors import InputError, ParseError, SetupError, SourceError
from fabwatch.util.units import DAY, MINUTE, plural

_NO_NODE_INFO = "Attr 0x11:0) bad status"

log = logging.getLogger(__name__)
DEVICES = Path("/dev/infiniband")


# The InfiniBand collectors share these settings, so that they all name ports alike.
class NamingSettings(CollectorSettings):
    node_name_map: ConfigPath | None = None  # A node name map, in the format of infiniband-diags.

    def namer(self, context: CollectorContext) -> Namer:
        names = load_node_name_map(self.node_name_map) if self.node_name_map else {}
        return Namer(names, context.hosts, context.host_pattern)


class FabricSettings(NamingSettings):
    # The adapter that connects to the fabric. By default the library chooses one.
    device: str | None = Field(default=None, pattern=r"^\w[\w.-]*$")
    port: int | None = Field(default=None, ge=1, le=254)  # The port of that adapter.
    exclude: tuple[str, ...] = ()  # Names or patterns of nodes, ports or GUIDs to leave out.
    m_key_file: SecretFile | None = None  # A file that holds the M_Key, as `0x` and hex digits.
    m_key_env: SecretVariable | None = None  # Or an environment variable that holds it.
    discover_every: Period = 5 * MINUTE  # The time between full scans.
    # The time between scans while the cabling is changing.
    discover_at_most_every: Period = 0.5 * MINUTE
    forget_after: Period = 7 * DAY  # How long to remember a cable that scans no longer see.

    def m_key(self) -> int:
        """Read the M_Key, which is 0 if none is configured."""
        secret = self.secret("m_key")
        text = secret.read() or "0"
        if not re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}|0", text):
            raise InputError(
                f"{secret.origin}: expected 0x and up to 16 hex digits, as in opensm.conf"
            )
        return int(text, 16)

    def discoverer(
        self, tools: Tools, context: CollectorContext, plan: Topology | None = None
    ) -> "Discoverer":
        return Discoverer(
            tools,
            Inventory(self.namer(context), self.forget_after, plan),
            context.clock,
            self.device,
            self.discover_every,
            self.discover_at_most_every,
            self.exclude,
        )


class Discoverer:
    def __init__(
        self,
        tools: Tools,
        inventory: Inventory,
        clock: Callable[[], float],
        device: str | None,
        every: float,
        min_gap: float,
        exclude: tuple[str, ...] = (),
    ) -> None:
        self._tools, self.inventory, self._clock, self._device = tools, inventory, clock, device
        self.refresh = Periodic(clock, every)
        self._min_gap, self._exclude = min_gap, exclude
        self._folder = tempfile.TemporaryDirectory(prefix="fabwatch-")
        self._targets: Targets | None = None
        self._whole: Targets | None = None  # The same with nothing excluded.
        self.cache = Path(self._folder.name) / "fabric"  # Saves ibqueryerrors a scan of its own.
        self.switches: dict[int, Device] = {}  # By GUID, the switches whose model is known.
        self.suspects_change = False
        self.unanswered = 0  # The number of neighbours that did not answer the last scan.
        self.routes: Routes = {}  # Over the cables of the last scan.

    async def targets(self) -> Targets:
        """Return the latest cabling. Only the first call waits for a scan."""
        if self._targets is None:
            self._targets = await self._scan()
        if self.refresh.is_due(after=self._min_gap if self.suspects_change else None):
            self.refresh.start(self._rescan())
        return self._targets

    async def relist(self) -> None:
        """List the inventory's ports again, with no scan."""
        self._targets = await self._merge(Discovery())

    async def close(self) -> None:
        await self.refresh.close()
        self._folder.cleanup()

    async def _rescan(self) -> None:
        try:
            self._targets = await self._scan()
        except SourceError as error:
            log.warning("keeping the last known cabling: %s", error)

    async def _scan(self) -> Targets:
        self.refresh.restart()
        self.suspects_change = False
        self._tools.pair = pair = await asyncio.to_thread(find_pair, self._device)
        scan, origins, unanswered, errors = Discovery(), list[End](), 0, []
        # Each plane is a network of its own, unless a switch's management links join them.
        for plane in pair.planes if pair else (None,):
            if origins and plane and (origins[0][0], plane) in scan.cables:
                origins.append((origins[0][0], plane))
                continue
            try:
                found, origin, silent = await self._scan_from(plane)
            except SourceError as error:
                errors.append(error)
                continue
            scan.add(found)
            origins, unanswered = [*origins, origin], unanswered + silent
        if not scan.cables:
            problem = SourceError("ibnetdiscover found no link; is this node's own port up?")
            raise errors[0] if errors else problem
        if errors:
            log.warning("cannot scan %s: %s", plural(len(errors), "plane"), errors[0])
        self.unanswered = unanswered
        self.routes = await asyncio.to_thread(directed_routes, scan, origins)
        self.switches |= {guid: x for guid, x in scan.devices.items() if x.is_switch and x.ports}
        return await self._merge(scan)

    async def _merge(self, scan: Discovery) -> Targets:
        whole = await asyncio.to_thread(self.inventory.merge, scan, self._clock())
        if self._targets and whole is self._whole:
            return self._targets
        targets = await asyncio.to_thread(whole.without, self._exclude) if self._exclude else whole
        self._whole = whole
        return targets

    async def _scan_from(self, plane: int | None) -> tuple[Discovery, End, int]:
        """Return a scan, the port that it started from, and how many nodes did not answer."""
        fresh = self.cache.with_suffix(".new")
        fresh.unlink(missing_ok=True)
        # ibnetdiscover exits 0 even when nodes time out. The inventory allows for that.
        output = await self._tools.run("ibnetdiscover", "--cache", str(fresh), plane=plane)
        if output.status:
            device = self._tools.pair.smi if self._tools.pair else self._device
            raise explain(output.stderr + output.stdout + output.error_text, device)
        try:
            scan = await asyncio.to_thread(parse_ibnetdiscover, output.stdout)
        except ParseError as error:
            raise SourceError(f"ibnetdiscover: {error}") from None
        if scan.cables and fresh.exists():
            fresh.replace(self.cache)
        guid, port_guid = parse_origin(output.stdout)
        own = (end[1] for end, x in scan.port_guids.items() if x == port_guid)
        return scan, (guid, plane or next(own, 0)), output.stderr.count(_NO_NODE_INFO)


def explain(stderr: str, device: str | None, devices: Path = DEVICES) -> SourceError:
    """Find the cause of a failed scan. The tools say only that they cannot open the port."""
    nodes = sorted(devices.glob("umad*"))
    denied = [node for node in nodes if not os.access(node, os.R_OK | os.W_OK, effective_ids=True)]
    if "UMAD port" not in stderr and "ABI version" not in stderr:
        return SourceError(f"ibnetdiscover failed: {stderr.strip().splitlines()[0][:200]}")
    if denied:
        return SetupError(
            f"no permission to open {denied[0]}; run as root, or give fabwatch's user read and"
            f" write access to {devices}/umad*"
        )
    if not nodes and "ABI version" in stderr:
        return SetupError(
            f"{devices}/umad* is missing; check that this host has an InfiniBand adapter,"
            " and run `modprobe ib_umad`"
        )
    return SetupError(
        f"cannot open the InfiniBand port{f' on {device}' if device else ''}; check `device` and"
        f" `port` against `ibstat`, and that fabwatch has permission to use {devices}/umad*"
    )
