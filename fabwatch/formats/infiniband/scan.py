"""What one saved file shows of a fabric, before its nodes are named."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from fabwatch.formats.infiniband.ibnetdiscover import (
    AGGREGATION_NODE,
    Cable,
    Device,
    Discovery,
    End,
)
from fabwatch.formats.infiniband.panel import is_split
from fabwatch.formats.infiniband.planes import correct_adapters, find_planes, switch_chips
from fabwatch.model.batch import Row
from fabwatch.model.catalogue import CounterAlias
from fabwatch.model.topology import Port
from fabwatch.util.units import list_some

_UNNAMED = Port("", "")
_UNSUPPORTED = 0xFFFF_FFFF_FFFF_FFFE  # What ibdiagnet prints for a counter that a device lacks.
_MAX_ADAPTER_PORTS = 2
_MIN_SWITCH_PORTS = 36  # A shorter list may be the top of a longer one.
_SWITCH = re.compile(r"^MF\d+;|Switch|Quantum|Infiniscale|ISR9|Voltaire \d")


class Zeros(NamedTuple):
    """The counters that are known to be zero where a report omits them."""

    counters: tuple[CounterAlias, ...]
    everywhere: bool  # Otherwise only on the nodes that it lists.
    failed: tuple[str, ...] = ()  # The nodes that did not answer.


@dataclass(slots=True)
class Scan:
    """A fabric as one file shows it. An adapter's port GUID often stands in for its node GUID."""

    fabric: Discovery = field(default_factory=Discovery)
    rows: dict[End, Row] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    has_node_guids: bool = False
    complete: set[int] = field(default_factory=set)  # Switches whose unlisted ports have no link.
    zeros: Zeros | None = None
    variant: str = ""

    def row(self, end: End) -> Row:
        return self.rows.setdefault(end, Row(_UNNAMED))

    def add_device(
        self, end: End, description: str, lid: int, is_switch: bool | None = None
    ) -> None:
        """Record a port's device, guessing whether it is a switch if the tool does not say."""
        guid, number = end
        known = self.fabric.devices.get(guid)
        if is_switch is None:
            is_switch = (
                bool(known and known.is_switch)
                or not 1 <= number <= _MAX_ADAPTER_PORTS
                or (known is None and bool(_SWITCH.search(description)))
            )
        if known is None or known.is_switch != is_switch:
            self.fabric.devices[guid] = Device(description.strip(), is_switch)
        if lid:
            self.fabric.lids[(guid, 0) if is_switch else end] = lid

    def connect(self, near: End, far: End) -> None:
        """Record a cable. The far end gets the near end's state, unless it has its own."""
        gauges, cables = self.row(near).gauges, self.fabric.cables
        if near == far:
            return
        lanes, speed = int(gauges.get("lanes", 0)) or None, gauges.get("speed_gbps")
        cables.setdefault(near, Cable(far, lanes, speed))
        cables.setdefault(far, Cable(near, lanes, speed))
        self.row(far).gauges = self.row(far).gauges or dict(gauges)

    def count_ports(self) -> None:
        """Infer switches' port counts, for a tool that lists every port.

        An aggregation node is always on the last port.
        """
        devices = self.fabric.devices
        listed, highest = Counter(guid for guid, _ in self.rows), dict(sorted(self.rows))
        counts = {guid: n for guid, n in highest.items() if n == listed[guid] >= _MIN_SWITCH_PORTS}
        for (guid, number), cable in self.fabric.cables.items():
            if AGGREGATION_NODE in devices[cable.far[0]].description:
                counts[guid] = number
        devices |= {guid: devices[guid]._replace(ports=n) for guid, n in counts.items()}

    def merge(self, other: "Scan") -> None:
        """Add what is missing here from another file of the same run."""
        ours, theirs = self.fabric, other.fabric
        other._rekey({port_guid: end[0] for end, port_guid in ours.port_guids.items()})
        ours.devices = theirs.devices | ours.devices
        ours.cables = ours.cables or theirs.cables
        ours.lids, ours.labels = theirs.lids | ours.lids, theirs.labels | ours.labels
        ours.port_guids, ours.lmcs = theirs.port_guids | ours.port_guids, theirs.lmcs | ours.lmcs
        for end, row in other.rows.items():
            own = self.row(end)
            own.counters, own.gauges = row.counters | own.counters, row.gauges | own.gauges
        self.warnings += other.warnings

    def finalize(self) -> None:
        """Drop aggregation nodes and inconsistent cables. Call it once all lines are parsed."""
        fabric = self.fabric
        correct_adapters(fabric, self.rows)
        if not self.has_node_guids:
            self._join_twin_ports()
        inner = fabric.drop_aggregation_nodes()
        # If two lines disagree about a port's peer, the first is used.
        cables = fabric.cables
        fabric.cables = {
            end: x for end, x in cables.items() if x.far in cables and cables[x.far].far == end
        }
        self.rows = {
            end: row
            for end, row in self.rows.items()
            if end[0] in fabric.devices and end not in inner
        }
        for end, cable in fabric.cables.items():
            if cable.lanes == 2 and cable.speed_gbps and is_split(fabric, end):
                gauges = self.row(end).gauges
                gauges["max_speed_gbps"] = cable.speed_gbps
        for end in find_planes(fabric):
            if end[0] in self.complete and end not in self.rows:
                self.row(end).gauges = {"up": 0}

    def plane_warnings(self) -> list[str]:
        """Name the switches that have a plane about which the file says nothing."""
        chips = switch_chips(self.fabric) if self.fabric.cables and not self.zeros else {}
        partial = {
            self.fabric.devices[guid].description.rpartition("/")[0]
            for guid, guids in chips.items()
            if None in guids
        }
        warning = (
            f"the file lacks some of the four planes of {list_some(sorted(partial))}, so their"
            " links' speeds are unknown and faults may be missing; unless a chip is dead, scan from"
            " each port of the smi device, into one file"
        )
        return [warning] if partial else []

    def _join_twin_ports(self) -> None:
        """Merge old dual-port adapters, whose port GUIDs are node GUID + port number."""
        devices, moved = self.fabric.devices, dict[int, int]()
        for guid, number in self.rows:
            second = guid + 1, 2
            if (
                number == 1 <= guid
                and second in self.rows
                and self.rows.keys().isdisjoint([(guid, 2), (guid + 1, 1)])
                and not devices[guid].is_switch
                and devices[guid] == devices[guid + 1]
                and guid - 1 not in devices
            ):
                moved |= {guid: guid - 1, guid + 1: guid - 1}
                self.fabric.port_guids |= {(guid, 1): guid, second: guid + 1}
        self._rekey(moved)

    def _rekey(self, guids: dict[int, int]) -> None:
        def key(end: End) -> End:
            return guids.get(end[0], end[0]), end[1]

        fabric = self.fabric
        fabric.devices = {guids.get(guid, guid): x for guid, x in fabric.devices.items()}
        fabric.cables = {key(end): x._replace(far=key(x.far)) for end, x in fabric.cables.items()}
        fabric.lids = {key(end): x for end, x in fabric.lids.items()}
        fabric.labels = {key(end): x for end, x in fabric.labels.items()}
        fabric.port_guids = {key(end): x for end, x in fabric.port_guids.items()}
        self.rows = {key(end): x for end, x in self.rows.items()}


def count(row: Row, alias: CounterAlias | None, raw: int) -> None:
    """Add a counter to a row, preferring the 64-bit version unless the device leaves that at 0."""
    if alias and alias.is_counter and raw != _UNSUPPORTED:
        old, was = row.counters.get(alias.value, (0, alias))
        if was.bits == alias.bits or (raw > 0, alias.bits) > (old > 0, was.bits):
            row.count(alias, raw)
