"""Renders the series of each port and link."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from fabwatch.model.catalogue import COUNTERS, GAUGES
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Indices
from fabwatch.util.arrow import to_arrow
from fabwatch_exporters.metrics.text import Chunks, Texts, family, info, labels, texts


class _Series(NamedTuple):
    name: str
    help: str
    scale: float = 1


# promtool refuses "bits" in a name, and wants base units.
_COUNTERS = {name: _Series(f"{name}_total", text) for name, text in COUNTERS.items()} | {
    "corrected_bits": _Series("fec_corrections_total", COUNTERS["corrected_bits"]),
    "rx_bits": _Series(
        "rx_wire_bytes_total", "Bytes received on the wire, including idle time.", 1 / 8
    ),
}
_GAUGES = {
    "up": _Series("up", GAUGES["up"]),
    "active": _Series("active", GAUGES["active"]),
    "sm_lid": _Series("sm_lid", GAUGES["sm_lid"]),
    "enabled": _Series("enabled", GAUGES["enabled"]),
    "speed_gbps": _Series("speed_bytes_per_second", GAUGES["speed_gbps"], 1e9 / 8),
    "lanes": _Series("lanes", GAUGES["lanes"]),
    "pcie_generation": _Series("pcie_generation", GAUGES["pcie_generation"]),
    "raw_ber": _Series("raw_ber_ratio", GAUGES["raw_ber"]),
    "effective_ber": _Series("effective_ber_ratio", GAUGES["effective_ber"]),
    "rx_power_dbm": _Series("rx_power_dbm", GAUGES["rx_power_dbm"]),
    "tx_power_dbm": _Series("tx_power_dbm", GAUGES["tx_power_dbm"]),
    "bias_ma": _Series("bias_amperes", GAUGES["bias_ma"], 1e-3),
    "temperature_celsius": _Series("temperature_celsius", GAUGES["temperature_celsius"]),
}


class PortRenderer:
    """Renders ports. Labels are cached until the cabling or the selection of ports changes."""

    def __init__(self) -> None:
        self._wiring: Wiring | None = None
        self._ports: Indices = np.zeros(0, np.intp)
        self._port_labels: Texts = None
        self._link_labels: Texts = None

    def render(self, snapshot: Snapshot, selected: Bools) -> Chunks:
        wiring = snapshot.wiring
        ports = np.flatnonzero(selected & wiring.current)
        if wiring is not self._wiring or not np.array_equal(ports, self._ports):
            node, port = _names(wiring, ports)
            self._port_labels = labels(node=node, port=port)
            self._link_labels = _link_labels(wiring, wiring.links[selected[wiring.links]])
            self._wiring, self._ports = wiring, ports
        for table, columns in ((_COUNTERS, snapshot.totals), (_GAUGES, snapshot.gauges)):
            for value, (name, text, scale) in table.items():
                if value in columns:
                    values = columns[value][ports]
                    if (behind := snapshot.totals_behind.get(value)) is not None:
                        # A fall would look like a reset.
                        values = np.where(behind[ports], np.nan, values)
                    scaled = values if scale == 1 else values.astype(np.float64) * scale
                    yield from family(f"port_{name}", text, self._port_labels, scaled)
        yield from self._baselines(snapshot)
        yield from info("link", "The two ends of a link, the host's first.", self._link_labels)

    def _baselines(self, snapshot: Snapshot) -> Chunks:
        size, ports, rows = len(snapshot.wiring), self._ports, self._port_labels
        if (log_ber := snapshot.log_ber_baseline) is not None and len(log_ber) >= size:
            ber = (10 ** log_ber[ports]).astype(np.float32)
            yield from family(
                "port_raw_ber_baseline_ratio", "The port's normal raw BER.", rows, ber
            )
        if (dbm := snapshot.rx_dbm_baseline) is not None and len(dbm) >= size:
            text = "The port's normal received power."
            yield from family("port_rx_power_baseline_dbm", text, rows, dbm[ports])


def _names(wiring: Wiring, ports: Indices) -> tuple[Texts, Texts]:
    named = [wiring.ports[port] for port in ports.tolist()]
    return texts([each.node for each in named]), texts([each.port for each in named])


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
