"""Builds up the fabric's cabling, and the ports to query, from scans that may each be partial."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fabwatch.collectors.infiniband.local_port import Routes
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ibnetdiscover import Cable, Device, Discovery, End
from fabwatch.formats.infiniband.panel import panel_labels
from fabwatch.formats.infiniband.plane_values import PlaneLayout
from fabwatch.formats.infiniband.planes import find_planes
from fabwatch.model.source_health import Exclusion
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Port, Topology
from fabwatch.util.arrays import Bools, Indices, which

STATE_SWEEPS = 6


@dataclass(frozen=True, eq=False)
class Targets:
    """The ports of a fabric that are cabled or should be, and how to address each.

    An XDR port has a row for each plane.
    """

    topology: Topology
    ports: tuple[Port, ...]
    ends: tuple[End, ...]
    planes: PlaneLayout
    lids: Indices  # 0 for a port with no address yet.
    numbers: Indices
    far: Indices  # Its own row, for a port whose cable no scan has seen.
    on_switch: Bools
    port_guids: tuple[int, ...]  # A switch's ports have its node GUID.
    # The rows of excluded ports. Their LID is 0, so nothing queries them.
    excluded: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.ports)

    def node_at(self, lid: int) -> str | None:
        return next((self.ports[row].node for row in which(self.lids == lid)), None)

    def route(self, row: int, routes: Routes) -> bytes | None:
        """Return the directed route to a row's switch, or to its adapter port."""
        guid, number = self.ends[row]
        return routes.get((guid, 0 if self.on_switch[row] else number))

    def only(self, rows: Indices) -> "Targets":
        """Return enough of these rows to query them by LID."""
        ports = tuple(self.ports[row] for row in rows.tolist())
        return replace(self, ports=ports, lids=self.lids[rows], numbers=self.numbers[rows])

    def without(self, patterns: tuple[str, ...]) -> "Targets":
        exclusion = Exclusion(names=patterns)
        rows = [row for row, port in enumerate(self.ports) if exclusion.covers(port)]
        lids = self.lids.copy()
        lids[rows] = 0
        return replace(self, lids=lids, excluded=tuple(rows))


class Inventory:
    """The known cables. A scan omits links that are down and nodes that time out, so they are kept.

    A cable is dropped when one of its ends is seen cabled elsewhere, or after a long absence.
    """

    def __init__(self, namer: Namer, forget_after: float, plan: Topology | None = None) -> None:
        planned = [port for link in (plan.links if plan else ()) for port in link[:2]]
        self._planned = {x[:2] for x in planned} | {(x.guid, x.number) for x in planned}
        self._namer, self._forget_after = namer, forget_after
        self.known = Discovery()
        self._seen_at: dict[End, float] = {}
        self._targets: Targets | None = None
        self._routed = self._addressed = frozenset[End]()
        self.isolated = frozenset[End]()  # These ports' cables wait for a repair, however long.

    def sync_state(self, codec: StateCodec) -> None:
        """Save or restore the cables, so that a link that fails during a restart is noticed."""
        self._namer.sync_state(codec)
        known, seen_at = self.known, self._seen_at
        scanned_at = codec.value("scanned_at", float, max(seen_at.values(), default=0))
        absent = {end: time for end, time in seen_at.items() if time < scanned_at}
        absent = codec.pairs("absent", End, float, absent)
        known = Discovery(
            codec.pairs("devices", int, Device, known.devices, frozen=True),
            codec.pairs("cables", End, Cable, known.cables, frozen=True),
            codec.pairs("lids", End, int, known.lids, frozen=True),
            codec.pairs("port_guids", End, int, known.port_guids, frozen=True),
            codec.pairs("labels", End, str, known.labels, frozen=True),
            codec.pairs("lmcs", End, int, known.lmcs, frozen=True),
        )
        if codec.loading:
            self.known = known
            self._seen_at = {end: absent.get(end, scanned_at) for end in known.cables}

    def add_routed(self, ends: set[End]) -> bool:
        """Have the next merge list these uncabled ports, which routes use. True if any is new."""
        sizes = {guid: device.ports for guid, device in self.known.devices.items()} if ends else {}
        # An odd last port leads to the switch's own SHARP node.
        new = {x for x in ends - self._routed if x[1] <= sizes.get(x[0], 0) // 2 * 2}
        self._routed |= new
        return bool(new)

    def merge(self, scan: Discovery, now: float) -> Targets:
        """Add a scan, and return the ports to query: the same object until something changes."""
        old = self.known
        if self._targets is None:  # Time while fabwatch was stopped does not count as absence.
            stopped = now - max(self._seen_at.values(), default=now)
            self._seen_at = {end: time + stopped for end, time in self._seen_at.items()}
        # The dict is replaced, not updated, because `sync_state` may be reading it.
        held = (x for end in self.isolated if end in old.cables for x in (end, old.cables[end].far))
        self._seen_at = self._seen_at | dict.fromkeys((*scan.cables, *held), now)
        kept = {
            end: cable
            for end, cable in old.cables.items()
            if end not in scan.cables
            and cable.far not in scan.cables
            and now - self._seen_at[end] < self._forget_after
        }
        # Rates are left to the port queries: here they would make every retraining a change.
        cables = {
            end: cable._replace(lanes=None, speed_gbps=None)
            for end, cable in sorted((kept | scan.cables).items())
        }
        guids = {guid for guid, _ in cables}
        taken = set(scan.lids.values())  # An absent node's address may have been given away.
        lids = {end: lid for end, lid in old.lids.items() if lid not in taken} | scan.lids
        # For a node that timed out, a scan has only what its neighbours report.
        whole = {guid: each for guid, each in scan.devices.items() if each.ports}
        kept_whole = {guid: each for guid, each in old.devices.items() if each.ports}
        devices = old.devices | scan.devices | kept_whole | whole
        labels = old.labels | panel_labels(scan, list(scan.cables))
        known = Discovery(
            {guid: each for guid, each in devices.items() if guid in guids},
            cables,
            {end: lid for end, lid in lids.items() if end[0] in guids},
            {
                end: each
                for end, each in (old.port_guids | scan.port_guids).items()
                if end in cables
            },
            {end: label for end, label in labels.items() if end in cables},
            {end: x for end, x in old.lmcs.items() if end in lids and end not in scan.lids}
            | scan.lmcs,
        )
        self._seen_at = {end: self._seen_at[end] for end in cables}
        if self._targets is None or known != old or self._routed != self._addressed:
            self._addressed = self._routed
            self.known, self._targets = known, self._address(known)
        return self._targets

    def _empty_ports(self, known: Discovery, cabled: Mapping[End, Port]) -> list[End]:
        """List the switch ports where the plan has a cable that no scan has seen."""
        names = {guid: port.node for (guid, _), port in cabled.items()} if self._planned else {}
        return [
            (guid, number)
            for guid, name in names.items()
            if known.devices[guid].is_switch
            for number in range(1, known.devices[guid].ports + 1)
            if (guid, number) not in cabled
            and ((guid, number) in self._planned or (name, str(number)) in self._planned)
        ]

    def _address(self, known: Discovery) -> Targets:
        topology, ports = self._namer.name(known)
        # A plane that no scan has seen is down, which its switch can confirm.
        planes = (end for end in find_planes(known) if known.devices[end[0]].is_switch)
        more = (*planes, *sorted(x for x in self._addressed if x[0] in known.devices))
        if empty := [*self._empty_ports(known, ports), *(x for x in more if x not in ports)]:
            topology, ports = self._namer.name(known, empty)
        far = (known.cables[end].far if end in known.cables else end for end in ports)
        row = {end: index for index, end in enumerate(ports)}
        return Targets(
            topology,
            tuple(ports.values()),
            tuple(ports),
            PlaneLayout(known, ports),
            lids=np.array([known.lid(end) for end in ports], np.intp),
            numbers=np.array([number for _, number in ports], np.intp),
            far=np.array([row[end] for end in far], np.intp),
            on_switch=np.array([known.devices[guid].is_switch for guid, _ in ports], np.bool_),
            port_guids=tuple(known.port_guids.get(end, end[0]) for end in ports),
        )
