"""From the rows of UFM Telemetry or NMX-T to named ports, their cabling and a batch."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ibnetdiscover import Cable, Device, Discovery, End
from fabwatch.formats.infiniband.mlxlink_values import medium_of
from fabwatch.formats.infiniband.nvlink_domain import GPU, SWITCH_TRAY, Position, name_domain
from fabwatch.formats.infiniband.panel import QUANTUM_3
from fabwatch.formats.infiniband.plane_values import PlaneCombiner, PlaneLayout
from fabwatch.formats.infiniband.planes import correct_adapters, find_planes
from fabwatch.formats.infiniband.sysfs import parse_lid
from fabwatch.formats.infiniband.ufm import DESCRIBED, SEPARATOR, Telemetry
from fabwatch.formats.module_facts import is_one_piece, metres, version
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.topology import Details, Module, Port, Topology
from fabwatch.util.arrays import Bools, Counts, Floats, Indices
from fabwatch.util.errors import ParseError

_MAX_ADAPTER_PORTS = 2
_CHUNK_ROWS = 20_000  # Rows that are Python objects at one time.
_GUID = re.compile(r"(?:0[xX])?[0-9a-fA-F]{1,16}")
_NUMBER = re.compile(r"([0-9]{1,3})(?:\.0)?")
_ADAPTER_ID = re.compile(r"connect|bluefield|^4[0-9]{3}$|^41[0-9]{3}$|^0x(10|a2)..$", re.IGNORECASE)
_SWITCH_ID = re.compile(r"quantum|switch|^5[0-9]{4}$|^0x[cd]...$", re.IGNORECASE)
_QUANTUM_3_ID = re.compile(rf"quantum.?3|{QUANTUM_3}|{QUANTUM_3:#x}", re.IGNORECASE)


class _Hardware(NamedTuple):
    device: str = ""  # A name or a number.
    system_guid: int = 0
    position: Position = Position()


class _RowText(NamedTuple):
    """The descriptive fields of one row."""

    end: End
    description: str
    label: str
    far: End | None
    far_description: str
    details: Details
    hardware: _Hardware
    lid: int | None
    port_guid: int | None  # If it is not the node's.


class UfmFabric:
    """Tracks UFM's port names and cabling. Only rows whose text has changed are parsed again."""

    def __init__(self, namer: Namer, is_nvlink: bool = False) -> None:
        self._namer, self.is_nvlink = namer, is_nvlink
        self._hardware: dict[int, _Hardware] = {}
        self._planes, self._combiner = PlaneLayout(Discovery(), {}), PlaneCombiner()
        self._chips, self._far_rows = np.zeros(0, np.uint64), np.zeros(0, np.intp)
        self._descriptions: dict[int, str] = {}
        self._labels: dict[End, str] = {}
        self._lids: dict[int, int] = {}  # By port GUID, the latest last.
        self._port_guids: dict[End, int] = {}
        # A port that is down names no partner, so a cable stays until an end is seen elsewhere.
        self._far: dict[End, End] = {}  # A port with no known partner maps to itself.
        self._words = self._keys = pa.array([], pa.string())
        self._ports: tuple[Port, ...] = ()
        self._topology = Topology((), ())
        self._repeat = False
        self._plane_warnings: list[str] = []

    def batch(self, source: SourceInfo, telemetry: Telemetry) -> Batch:
        """Build a batch of each port's latest values and changed details, emptying `telemetry`."""
        if not telemetry.rows:
            raise ParseError("no row has a time, a node GUID and a port number", 2)
        guids, numbers, times = map(telemetry.pop_column, ("guid", "number", "time"))
        keys, order = _keys(guids, numbers), np.argsort(times, kind="stable")
        described = pa.chunked_array(telemetry.described)
        words = pc.binary_join_element_wise(keys, described, SEPARATOR)
        telemetry.described.clear()
        repeat, self._repeat = self._repeat, False
        fresh = order if repeat else order[~np.asarray(pc.is_in(words, self._words))[order]]
        details, changed = {}, False
        for row, parsed in _read(words, fresh):
            changed |= self._update(parsed)
            if any(parsed.details):
                details[row] = parsed.details
        self._words = words
        self.is_nvlink |= telemetry.is_nvlink
        if changed:
            self._name()
        ports = np.asarray(pc.index_in(keys, self._keys).fill_null(-1), np.intp)
        order = order[ports[order] >= 0]

        def latest(values: Any, unknown: Any) -> Any:
            rows = order[(values == values)[order] & (values != unknown)[order]]
            column = np.full(len(self._ports), unknown, values.dtype)
            column[ports[rows]] = values[rows]
            return column

        assert telemetry.layout
        counters = {
            name: Counter(latest(telemetry.pop_column(name), MISSING), alias.scale, alias.ceiling)
            for name, alias in telemetry.layout.aliases.items()
        }
        gauges = {name: latest(telemetry.pop_column(name), np.nan) for name in telemetry.names}
        by_port = {int(ports[row]): each for row, each in details.items() if ports[row] >= 0}
        if self.is_nvlink:  # A backplane has no module, though its ports name a vendor and a laser.
            by_port = {
                row: Details(x.module if x.module and x.module.has_serial else None, x.down_reason)
                for row, x in by_port.items()
            }
        time, counters = latest(times, 0), counters | _all_lanes(counters)
        if self._planes.index and "up" in gauges and not telemetry.skipped:
            self._mark_unlisted_planes(gauges["up"], time > 0)
        self._plane_warnings = self._planes.warnings((time > 0) | (gauges.get("up", 1) == 0))
        batch = Batch(source, self._ports, time, counters, gauges, self._topology, by_port)
        return self._combiner.combine(self._planes, batch)

    def caveats(self, telemetry: Telemetry) -> list[str]:
        return telemetry.caveats + self._plane_warnings

    def repeat_details(self) -> None:
        """Make the next batch carry every port's details again, after a batch was lost."""
        self._repeat = True

    def _mark_unlisted_planes(self, up: Floats, listed: Bools) -> None:
        """Mark as down a plane that has left the table while its port's other planes stay.

        A dead chip leaves too. But if a plane is gone everywhere, UFM may only have lost its way.
        """
        in_table = self._planes.whole_ports(listed)
        gone = in_table & ~listed & (up[self._far_rows] != 1)
        chip_answers = (self._chips > 0) & np.isin(self._chips, self._chips[listed])
        at_both_ends = in_table[self._far_rows] & self._planes.whole_planes(listed)
        up[gone & (chip_answers | at_both_ends)] = 0

    def _update(self, parsed: _RowText) -> bool:
        """Record a row's names and cable, and return whether any of them changed."""
        end, far, changed = parsed.end, parsed.far, parsed.end not in self._far
        self._far.setdefault(end, end)
        if parsed.description and parsed.description != self._descriptions.get(end[0]):
            self._descriptions[end[0]], changed = parsed.description, True
        if parsed.hardware != self._hardware.get(end[0]) and parsed.hardware != _Hardware():
            self._hardware[end[0]], changed = parsed.hardware, True
        if parsed.label and parsed.label != self._labels.get(end):
            self._labels[end], changed = parsed.label, True
        if parsed.port_guid and parsed.port_guid != self._port_guids.get(end):
            self._port_guids[end], changed = parsed.port_guid, True
        if parsed.lid and parsed.lid != self._lids.get(owner := parsed.port_guid or end[0]):
            self._lids.pop(owner, None)
            self._lids[owner], changed = parsed.lid, True
        if far and far != self._far[end]:
            for former in (self._far[end], self._far.get(far, far)):
                self._far[former] = former
            self._far[end], self._far[far], changed = far, end, True
        if far and parsed.far_description:
            self._descriptions.setdefault(far[0], parsed.far_description)
        return changed

    def _name(self) -> None:
        # A device that has been replaced must give up its name.
        loose = [end for end, far in self._far.items() if end == far]
        listed = pc.list_element(pc.split_pattern(self._words, SEPARATOR, max_splits=1), 0)
        if loose:
            gone = ~np.asarray(pc.is_in(_keys(*np.array(loose, np.uint64).T), listed))
            for index in np.flatnonzero(gone).tolist():
                del self._far[loose[index]]
        found = self._discovery()
        if self.is_nvlink:
            positions = {guid: each.position for guid, each in self._hardware.items()}
            self._topology, ports = name_domain(self._namer, found, self._far, positions)
            self._planes = PlaneLayout(Discovery(), {})
        else:
            self._topology, ports = self._namer.name(found, (*self._far, *find_planes(found)))
            self._planes = PlaneLayout(found, ports)
        self._ports = tuple(ports.values())
        guids, numbers = np.array(list(ports), np.uint64).reshape(-1, 2).T
        self._keys = _keys(guids, numbers)
        self._chips = guids * np.array([found.devices[x].is_switch for x, _ in ports], np.bool_)
        rows = {end: row for row, end in enumerate(ports)}
        self._far_rows = np.array([rows[self._far.get(end, end)] for end in ports], np.intp)

    def _discovery(self) -> Discovery:
        cables = {end: Cable(far, None, None) for end, far in self._far.items() if far != end}
        found, highest = Discovery(cables=cables), dict(sorted(self._far))
        texts = [*self._descriptions.values(), *(x.device for x in self._hardware.values())]
        self.is_nvlink |= any(GPU.match(text) or SWITCH_TRAY.match(text) for text in texts)
        for guid, number in highest.items():
            description = self._descriptions.get(guid, "")
            device, system_guid, _ = self._hardware.get(guid, _Hardware())
            if self.is_nvlink:
                is_switch = not (GPU.match(device) or GPU.match(description))
            elif _ADAPTER_ID.search(device) or _SWITCH_ID.search(device):
                is_switch = not _ADAPTER_ID.search(device)
            else:
                is_switch = number > _MAX_ADAPTER_PORTS or description.startswith("MF0;")
            device_id = QUANTUM_3 if _QUANTUM_3_ID.match(device) else 0
            found.devices[guid] = Device(description, is_switch, 0, device_id, system_guid)
        correct_adapters(found, self._far)
        switches = {guid for guid, device in found.devices.items() if device.is_switch}
        found.labels = {end: label for end, label in self._labels.items() if end[0] in switches}
        self._add_addresses(found, switches)
        return found

    def _add_addresses(self, found: Discovery, switches: set[int]) -> None:
        holders = {lid: guid for guid, lid in self._lids.items()}  # A LID can be given away.
        self._lids = {guid: lid for lid, guid in holders.items()}
        for end in self._far:
            if lid := self._lids.get(self._port_guids.get(end, end[0])):
                found.lids[(end[0], 0) if end[0] in switches else end] = lid
            if end in self._port_guids and end[0] not in switches:
                found.port_guids[end] = self._port_guids[end]


def _keys(guids: Counts, numbers: Counts) -> Any:
    return pc.binary_join_element_wise(
        *(pa.array(x).cast(pa.string()) for x in (guids, numbers)), ":"
    )


def _read(words: Any, rows: Indices) -> Iterator[tuple[int, _RowText]]:
    for start in range(0, len(rows), _CHUNK_ROWS):
        some = rows[start : start + _CHUNK_ROWS]
        for row, text in zip(some.tolist(), words.take(some).to_pylist(), strict=True):
            key, *cells = text.split(SEPARATOR)
            yield row, _parse_row(key, dict(zip(DESCRIBED, cells, strict=True)))


def _parse_row(key: str, cell: dict[str, str]) -> _RowText:
    guid, number = map(int, key.split(":"))
    far, far_number = None, _NUMBER.fullmatch(cell["far_number"])
    if far_number and _GUID.fullmatch(cell["far_guid"]):
        far = int(cell["far_guid"], 16), int(far_number[1])
    vendor, part, serial = (cell[name] or None for name in ("vendor", "part", "serial"))
    # Some versions of UFM give these as coded numbers.
    own_firmware, firmware = (
        version(cell[x]) if cell[x].count(".") > 1 else None for x in ("cable_firmware", "firmware")
    )
    medium = medium_of(cell["cable"]) if cell["cable"] else None
    length = metres(cell["length"]) if cell["length"] and is_one_piece(cell["cable"]) else None
    module = Module(vendor, part, serial, medium, own_firmware, length)
    reason = cell["down_reason"].replace("_", " ")
    if reason.lower() in ("0", "no link down indication"):
        reason = ""
    reason = f"reason code {reason}" if reason.isdecimal() else reason
    details = Details(module if any(module) else None, reason or None, firmware=firmware)
    far = far if far and all(far) else None
    system_guid = int(cell["system"], 16) if _GUID.fullmatch(cell["system"]) else 0
    position = Position(cell["chassis"], cell["slot"], cell["on_tray"])
    texts = cell["description"], cell["label"], far, cell["far_description"]
    hardware, lid = _Hardware(cell["device"], system_guid, position), parse_lid(cell["lid"])
    own = int(cell["port_guid"], 16) if _GUID.fullmatch(cell["port_guid"]) else guid
    return _RowText((guid, number), *texts, details, hardware, lid, None if own == guid else own)


def _all_lanes(counters: dict[str, Counter]) -> dict[str, Counter]:
    """Sum the lanes' corrected bits.

    A narrow port's last lanes are unknown, but a gap before them means that a read failed.
    """
    lanes = [x.raw for name, x in counters.items() if name.startswith("corrected_bits_lane")]
    if not lanes:
        return {}
    known = np.array([raw != MISSING for raw in lanes])
    whole = known[0] & (known[:-1] >= known[1:]).all(axis=0)
    total = sum(np.where(raw == MISSING, np.uint64(0), raw) for raw in lanes)
    return {"corrected_bits": Counter(np.where(whole, total, MISSING))}
