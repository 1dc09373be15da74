"""Renders the series of each port and link."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fabwatch.model.addresses import AddressBook
from fabwatch.model.catalogue import COUNTERS, GAUGES
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Indices
from fabwatch.util.arrow import to_arrow
from fabwatch_exporters.metrics.compression import Section
from fabwatch_exporters.metrics.text import Texts, family, info, labels, texts

# For each value that is exported, the name of its metric.
_COUNTERS = {name: f"{name}_total" for name in COUNTERS} | {
    "corrected_bits": "fec_corrections_total",  # promtool refuses "bits" in a name.
    "rx_bits": "rx_wire_bytes_total",
}
_GAUGES = {
    "up": "up",
    "active": "active",
    "sm_lid": "sm_lid",
    "enabled": "enabled",
    "speed_gbps": "speed_bytes_per_second",
    "lanes": "lanes",
    "pcie_generation": "pcie_generation",
    "raw_ber": "raw_ber_ratio",
    "effective_ber": "effective_ber_ratio",
    "osnr_db": "osnr_db",
    "rx_power_dbm": "rx_power_dbm",
    "tx_power_dbm": "tx_power_dbm",
    "bias_ma": "bias_amperes",
    "temperature_celsius": "temperature_celsius",
}
_TO_BASE_UNIT = {"rx_bits": 1 / 8, "speed_gbps": 1e9 / 8, "bias_ma": 1e-3}
_HELP = {**COUNTERS, **GAUGES, "rx_bits": "Bytes received on the wire, including idle time."}


class PortRenderer:
    """Renders ports. Labels are cached until the cabling or the selection of ports changes."""

    def __init__(self) -> None:
        self._wiring: Wiring | None = None
        self._ports: Indices = np.zeros(0, np.intp)
        self._port_labels: Texts = None
        self._link_labels: Texts = None
        self._addresses: AddressBook | None = None
        self._info_labels: Texts = None
        self._labels_version = 0

    def render(self, snapshot: Snapshot, selected: Bools) -> Iterator[Section]:
        wiring = snapshot.wiring
        ports = np.flatnonzero(selected & wiring.current)
        if wiring is not self._wiring or not np.array_equal(ports, self._ports):
            node, port = _names(wiring, ports)
            self._port_labels = labels(node=node, port=port)
            self._link_labels = _link_labels(wiring, wiring.links[selected[wiring.links]])
            self._wiring, self._ports, self._addresses = wiring, ports, None
        if snapshot.addresses is not self._addresses:  # A LID can change with no change of cabling.
            self._info_labels = _info_labels(wiring, snapshot.addresses, ports)
            self._addresses = snapshot.addresses
            self._labels_version += 1
        for table, columns in ((_COUNTERS, snapshot.totals), (_GAUGES, snapshot.gauges)):
            for value, name in table.items():
                if value in columns:
                    values = columns[value][ports]
                    if (behind := snapshot.totals_behind.get(value)) is not None:
                        # A fall would look like a reset.
                        values = np.where(behind[ports], np.nan, values)
                    if scale := _TO_BASE_UNIT.get(value):
                        values = values.astype(np.float64) * scale
                    yield self._family(name, _HELP[value], values)
        yield from self._baselines(snapshot)
        for name, text, rows in (
            ("port", "A port's GUID, LID and number, and its peer.", self._info_labels),
            ("link", "The two ends of a link, the host's first.", self._link_labels),
        ):
            yield Section(info(name, text, rows), (name, self._labels_version))

    def _family(self, name: str, text: str, values: NDArray[Any]) -> Section:
        key = name, self._labels_version, hashlib.sha256(values.data).digest()
        return Section(family(f"port_{name}", text, self._port_labels, values), key)

    def _baselines(self, snapshot: Snapshot) -> Iterator[Section]:
        size, ports = len(snapshot.wiring), self._ports
        if (log_ber := snapshot.log_ber_baseline) is not None and len(log_ber) >= size:
            ber = (10 ** log_ber[ports]).astype(np.float32)
            yield self._family("raw_ber_baseline_ratio", "The port's normal raw BER.", ber)
        if (dbm := snapshot.rx_dbm_baseline) is not None and len(dbm) >= size:
            text = "The port's normal received power."
            yield self._family("rx_power_baseline_dbm", text, dbm[ports])


def _names(wiring: Wiring, ports: Indices) -> tuple[Texts, Texts]:
    named = [wiring.ports[port] for port in ports.tolist()]
    return texts([each.node for each in named]), texts([each.port for each in named])


def _info_labels(wiring: Wiring, addresses: AddressBook, ports: Indices) -> Texts:
    named = [wiring.ports[port] for port in ports.tolist()]
    numbers = np.array([each.number or 0 for each in named], np.intp)
    # A source that gives only the node's GUID leaves that, which most ports have as their own.
    guids = addresses.port_guids[ports]
    guids = np.where(guids, guids, np.array([each.guid or 0 for each in named], np.uint64))
    node, port = _names(wiring, ports)
    peer_node, peer_port = _names(wiring, wiring.far[ports])
    alone, nothing = to_arrow(wiring.peer[ports] == NO_PEER), texts([None])[0]
    return labels(
        node=node,
        port=port,
        role=_formatted(wiring.on_host[ports], lambda x: "host" if x else "switch"),
        guid=_formatted(guids, lambda x: f"{x:#018x}" if x else None),
        number=_formatted(numbers, lambda x: str(x) if x else None),
        lid=_formatted(addresses.lids[ports], lambda x: str(x) if x else None),
        peer_node=pc.if_else(alone, nothing, peer_node),
        peer_port=pc.if_else(alone, nothing, peer_port),
    )


def _formatted(values: NDArray[Any], text: Callable[[int], str | None]) -> Texts:
    """Format each distinct value once, since a switch's ports share theirs."""
    distinct, places = np.unique(values, return_inverse=True)
    return texts(list(map(text, distinct.tolist()))).take(to_arrow(places))


def _link_labels(wiring: Wiring, links: Indices) -> Texts:
    """Label links with their ends in the order of `Wiring.ends`, which is too slow to call here."""
    far = wiring.far[links]
    (node, port), (far_node, far_port) = _names(wiring, links), _names(wiring, far)
    by_name = pc.if_else(pc.equal(node, far_node), pc.less(far_port, port), pc.less(far_node, node))
    far_on_host = wiring.on_host[far]
    alike = to_arrow(far_on_host == wiring.on_host[links])
    swap = pc.if_else(alike, by_name, to_arrow(far_on_host))
    alone, nothing = to_arrow(wiring.peer[links] == NO_PEER), texts([None])[0]
    cables = map(wiring.cables.get, links.tolist())
    return labels(
        node=pc.if_else(swap, far_node, node),
        port=pc.if_else(swap, far_port, port),
        peer_node=pc.if_else(alone, nothing, pc.if_else(swap, node, far_node)),
        peer_port=pc.if_else(alone, nothing, pc.if_else(swap, port, far_port)),
        cable=texts([(each.cable or None) if each else None for each in cables]),
    )
