"""Per-port and per-link series, rendered column by column: prometheus-client is too slow here."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.model.arrays import Bools
from fabwatch.model.catalogue import COUNTERS, GAUGES
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import Wiring


class _Series(NamedTuple):
    name: str
    help: str
    scale: float = 1


# promtool refuses "bits" in a name, and wants base units.
_COUNTERS = {name: _Series(f"{name}_total", text) for name, text in COUNTERS.items()} | {
    "corrected_bits": _Series("fec_corrections_total", COUNTERS["corrected_bits"]),
    "rx_bits": _Series("rx_wire_bytes_total", "Bytes received on the wire, idle too.", 1 / 8),
}
_GAUGES = {
    "up": _Series("up", GAUGES["up"]),
    "enabled": _Series("enabled", GAUGES["enabled"]),
    "speed_gbps": _Series("speed_bytes_per_second", GAUGES["speed_gbps"], 1e9 / 8),
    "lanes": _Series("lanes", GAUGES["lanes"]),
    "raw_ber": _Series("raw_ber_ratio", GAUGES["raw_ber"]),
    "effective_ber": _Series("effective_ber_ratio", GAUGES["effective_ber"]),
    "rx_power_dbm": _Series("rx_power_dbm", GAUGES["rx_power_dbm"]),
    "tx_power_dbm": _Series("tx_power_dbm", GAUGES["tx_power_dbm"]),
    "bias_ma": _Series("bias_amperes", GAUGES["bias_ma"], 1e-3),
    "temperature_celsius": _Series("temperature_celsius", GAUGES["temperature_celsius"]),
}
_LINK_INFO = "fabwatch_link_info"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


class PortRenderer:
    """Labels change only with the cabling, so they are kept between scrapes."""

    def __init__(self) -> None:
        self._wiring: Wiring | None = None
        self._labels: Any = None
        self._link_lines: Any = None

    def render(self, snapshot: Snapshot, shown: Bools) -> Iterator[bytes]:
        wiring = snapshot.wiring
        if wiring is not self._wiring:
            self._relabel(wiring)
        shown = shown & wiring.current
        for kind, table, columns in (
            ("counter", _COUNTERS, snapshot.totals),
            ("gauge", _GAUGES, snapshot.gauges),
        ):
            for value, series in table.items():
                if value in columns:
                    yield from self._family(kind, series, columns[value], shown)
        lines = self._link_lines.filter(shown[wiring.links])
        if len(lines):
            yield _header(_LINK_INFO, "gauge", "The two ends of a link.")
            yield _joined(lines)

    def _family(self, kind: str, series: _Series, column: Any, shown: Bools) -> Iterator[bytes]:
        rows = shown & np.isfinite(column)
        if rows.any():
            name = f"fabwatch_port_{series.name}"
            labels, values = self._labels, column
            if not rows.all():
                labels, values = labels.filter(rows), column[rows]
            if series.scale != 1:
                values = values.astype(np.float64) * series.scale
            numbers = pa.array(values).cast(pa.large_string())
            parts = _text(name), labels, numbers, _text("\n"), _text("")
            yield _header(name, kind, series.help)
            yield _joined(pc.binary_join_element_wise(*parts))

    def _relabel(self, wiring: Wiring) -> None:
        ports = wiring.ports
        labels = [_labels({"node": port.node, "port": port.port}) + " " for port in ports]
        lines = []
        for link in wiring.links.tolist():
            first, *rest = (ports[end] for end in wiring.ends(link))
            cable = wiring.cables.get(link)
            known = {"node": first.node, "port": first.port}
            known |= {"peer_node": rest[0].node, "peer_port": rest[0].port} if rest else {}
            known |= {"cable": cable.cable} if cable and cable.cable else {}
            lines.append(f"{_LINK_INFO}{_labels(known)} 1\n")
        self._labels = pa.array(labels, pa.large_string())
        self._link_lines = pa.array(lines, pa.large_string())
        self._wiring = wiring


def _labels(values: Mapping[str, str]) -> str:
    pairs = (f'{name}="{value.translate(_ESCAPES)}"' for name, value in values.items())
    return "{" + ",".join(pairs).encode(errors="replace").decode() + "}"


def _header(name: str, kind: str, text: str) -> bytes:
    return f"# HELP {name} {text}\n# TYPE {name} {kind}\n".encode()


def _text(value: str) -> Any:
    return pa.scalar(value, pa.large_string())


def _joined(lines: Any) -> bytes:
    """An Arrow string array already holds its text end to end."""
    _, offsets, data = lines.buffers()
    start, end = np.frombuffer(offsets, np.int64)[[lines.offset, lines.offset + len(lines)]]
    return bytes(data[start:end])
