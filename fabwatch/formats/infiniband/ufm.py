"""Parses UFM Telemetry and NMX-T into columns: CSV, Prometheus text or a forwarder's JSON."""

import re
from collections.abc import Callable, Collection, Mapping
from copy import copy
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fabwatch.formats.infiniband.ib_rates import (
    ACTIVE,
    DOWN,
    LANE_GBPS,
    LANES,
    SPEED_CODES,
    logical_state,
    state_gauges,
)
from fabwatch.formats.infiniband.ibnetdiscover import INSIDE_SWITCH
from fabwatch.formats.infiniband.mlxlink_values import NO_ERRORS_BELOW
from fabwatch.formats.infiniband.ufm_fields import SERIES_MARK, UfmHeader, find_header
from fabwatch.formats.infiniband.ufm_series import SeriesRows
from fabwatch.formats.json_document import parse_json
from fabwatch.formats.samples import split_samples
from fabwatch.formats.text import decode, to_utf8
from fabwatch.model.batch import MISSING
from fabwatch.util.arrays import Counts, Doubles
from fabwatch.util.errors import ParseError
from fabwatch.util.units import plural

MAX_ROWS = 5_000_000
PIECE_BYTES = 8 << 20
SEPARATOR = "\x1f"
# Fields that rarely change. They are joined into one string per row, to be compared quickly.
DESCRIBED = (
    *("description", "label", "far_guid", "far_number", "far_description"),
    *("vendor", "part", "serial", "cable", "length", "cable_firmware", "firmware", "down_reason"),
    *("device", "system", "chassis", "slot", "on_tray", "lid", "port_guid"),
)

_MAX_LINE = 1 << 20
_BLANKS = ("", "N/A", "NA", "n/a", "nan", "NaN", "None", "null")
_STATES = {"2": "Polling", "3": "Disabled", "5": "LinkUp", "6": "LinkErrorRecovery"}
# The codes of the PTYS register, in which a width is its number of lanes.
_PTYS_SPEEDS = {"16": "FDR", "32": "EDR", "64": "HDR", "128": "NDR", "256": "XDR"}
_PORT_INFO_SPEEDS = {str(code): name for code, name in SPEED_CODES.items() if code > 256}
_LAST_SECOND = 1e11
_EXPECTED = "a header with timestamp, node_guid and port_num, or series with those labels"


class Telemetry:
    """The rows read so far, as columns. A bad row is skipped and counted."""

    def __init__(self, now: float = 1) -> None:
        """Start an empty reading. `now` dates the series that have no timestamp."""
        self._now, self.is_dated = now, True
        self._series: SeriesRows | None = None
        self.is_nvlink = False  # Whether it is NMX-T's, as far as the field names show.
        self.layout: UfmHeader | None = None
        self.described: list[Any] = []  # In Arrow arrays.
        self.rows = self.skipped = self._no_speed = 0
        self._columns: dict[str, list[Any]] = {}
        self._held = b""
        self._line = 1

    def feed(self, data: bytes, last: bool = False) -> None:
        """Parse the next chunk of CSV or Prometheus text, which may be cut anywhere."""
        data = self._held + data
        cut = len(data) if last else data.rfind(b"\n") + 1
        data, self._held = to_utf8(data[:cut]), data[cut:]
        if len(self._held) > _MAX_LINE:
            raise ParseError("the line is longer than 1 MiB", self._line + data.count(b"\n"))
        if not (self.layout or self._series) and (data or last):
            head = decode(data[:_MAX_LINE].replace(b"\r", b""))
            if found := find_header(head):
                self.layout, line = found
                data, self._line = b"".join(data.split(b"\n", line)[line:]), line + 1
            elif SERIES_MARK.search(head):
                self._series = SeriesRows(self._now)
            else:
                raise ParseError(f"expected {_EXPECTED}", 1)
        if self._series:
            self._series.feed(decode(data))
            self._check_size(len(self._series.rows))
            if last:
                self._add_series(self._series)
        elif self.layout and data.strip():
            self.add(self._split(self.layout, data))
        self._line += data.count(b"\n")

    def add_records(self, rows: Collection[Mapping[str, object]]) -> None:
        """Add all the rows, given under the source's own field names."""
        self.layout = layout = UfmHeader(list(dict.fromkeys(name for row in rows for name in row)))
        if not layout.is_complete:
            raise ParseError("expected known counters with a timestamp, node_guid and port_num", 1)
        cells = {}
        for name, place in layout.places.items():
            texts = (str(row.get(layout.header[place])).encode(errors="replace") for row in rows)
            cells[name] = pa.array(
                [None if x.decode() in _BLANKS else x for x in texts], pa.string()
            )
        self.add(cells)

    def _add_series(self, series: SeriesRows) -> None:
        self.add_records(series.rows.values())
        assert self.layout
        self.skipped, self.is_dated = self.skipped + series.skipped, series.is_dated
        # The sets in which UFM has this label also describe each node.
        is_bare = self.layout.places.keys().isdisjoint(("description", "device"))
        self.is_nvlink = is_bare and "Port_Number" in self.layout.header
        self._series = None

    def _check_size(self, rows: int) -> None:
        if rows > MAX_ROWS:
            raise ParseError(f"more than the limit of {MAX_ROWS:,} rows", self._line)

    def add(self, cells: dict[str, Any]) -> None:
        """Append rows, given as text columns under fabwatch's name for each field."""
        assert self.layout
        size, header = len(cells["guid"]), self.layout.header[self.layout.places["guid"]]
        guid = _counts(pc.replace_substring_regex(cells["guid"], "^(?:0[xX])?(.+)$", r"0x\1"))
        number, time = _counts(cells["number"]), _seconds(cells["time"])
        valid = (guid != MISSING) & (guid > 0) & (number < 255) & ~np.isnan(time)
        headers = pc.sum(pc.equal(cells["guid"], header)).as_py() or 0  # Appended downloads.
        wanted = np.ones(size, np.bool_)
        # The ports of an XDR link's planes are listed once each, and once more together.
        if "port_type" in cells:
            wanted &= _each(cells["port_type"], lambda text: text.lower() == "aggregated") != 1
        self.skipped += int(np.count_nonzero(wanted & ~valid)) - headers
        wanted &= valid & (number > 0)
        for name in cells.keys() & {"description", "far_description"}:  # Inside a switch: no cable.
            inside = _each(cells[name], lambda text: bool(INSIDE_SWITCH.search(text)))
            wanted &= inside != 1
        self.rows += int(np.count_nonzero(wanted))
        self._check_size(self.rows)
        columns = {"guid": guid, "number": number, "time": time, **_gauges(cells)}
        columns |= {name: _counts(cells[name]) for name in self.layout.aliases}
        if "speed_gbps" in columns:
            is_up = wanted & (columns.get("up", 1) == 1)
            self._no_speed += int(np.count_nonzero(is_up & np.isnan(columns["speed_gbps"])))
        for name, values in columns.items():
            self._columns.setdefault(name, []).append(values[wanted])
        texts = [cells.get(name, pa.nulls(size, pa.string())).fill_null("") for name in DESCRIBED]
        texts = [pc.replace_substring(each, SEPARATOR, " ") for each in texts]
        self.described.append(pc.binary_join_element_wise(*texts, SEPARATOR).filter(wanted))

    @property
    def caveats(self) -> list[str]:
        broken = f"left out {plural(self.skipped, 'broken row')}"
        no_speed = f"the speed or width in {plural(self._no_speed, 'row')} is not a known code"
        return [text for text, rows in ((broken, self.skipped), (no_speed, self._no_speed)) if rows]

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def samples(self) -> list["Telemetry"]:
        """Split appended downloads. Return nothing if there is only one."""
        if not self.rows:
            return []
        columns = {name: np.concatenate(pieces) for name, pieces in self._columns.items()}
        ports = list(zip(columns["guid"].tolist(), columns["number"].tolist(), strict=True))
        times, order = columns["time"].tolist(), list(range(self.rows))
        # A row that UFM has not refreshed must stay with its download.
        if len(set(zip(ports, times, strict=True))) == self.rows:
            order.sort(key=times.__getitem__)
        split, parts = split_samples((x, times[x], [ports[x]]) for x in order), []
        described = pa.chunked_array(self.described)
        for rows in split if len(split) > 1 else ():
            parts.append(part := copy(self))
            part._columns = {name: [values[rows]] for name, values in columns.items()}
            part.described, part.rows = described.take(rows).chunks, len(rows)
        return parts

    def pop_column(self, name: str) -> Any:
        """Remove and return one column, so that the rows are never held twice."""
        return np.concatenate(self._columns.pop(name))

    def _split(self, layout: UfmHeader, data: bytes) -> dict[str, Any]:
        def skip(_: object) -> str:
            self.skipped += 1
            return "skip"

        names = [str(place) for place in range(len(layout.header))]
        used = [names[place] for place in layout.places.values()]
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                csv.ParseOptions(invalid_row_handler=skip),
                csv.ConvertOptions(
                    include_columns=used,
                    column_types=dict.fromkeys(used, pa.string()),
                    null_values=_BLANKS,
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowException:
            raise ParseError("the CSV is broken, here or further on", self._line) from None
        return {
            name: pc.ascii_trim_whitespace(table[names[place]].combine_chunks())
            for name, place in layout.places.items()
        }


def parse_text(data: bytes) -> Telemetry:
    telemetry, data = Telemetry(), to_utf8(data)
    for start in range(0, len(data), PIECE_BYTES):
        telemetry.feed(data[start : start + PIECE_BYTES])
    telemetry.feed(b"", last=True)
    return telemetry


def parse_forwarded(text: str) -> Telemetry:
    document = parse_json(text)
    values = document.get("values") if isinstance(document, dict) else None
    rows = [x for x in (values if isinstance(values, list) else [values]) if isinstance(x, dict)]
    telemetry = Telemetry()
    telemetry.add_records(rows)
    return telemetry


def _only(cells: Any, pattern: str) -> Any:
    return pc.if_else(pc.match_substring_regex(cells, f"^(?:{pattern})$"), cells, None)


def _counts(cells: Any) -> Counts:
    try:
        numbers = cells.cast(pa.uint64())
    except pa.ArrowException:
        whole = pc.replace_substring_regex(cells, r"\.0+$", "")
        numbers = _only(whole, "[0-9]{1,19}|0x[0-9a-fA-F]{1,16}").cast(pa.uint64())
    raw = np.asarray(numbers.fill_null(pa.scalar(int(MISSING), pa.uint64())))
    return np.where(raw == MISSING - np.uint64(1), MISSING, raw)  # That one means "unsupported".


def _numbers(cells: Any) -> Doubles:
    numbers = _only(cells, r"-?[0-9]{1,20}(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?").cast(pa.float64())
    return np.array(numbers.fill_null(np.nan), np.float64)


def _seconds(cells: Any) -> Doubles:
    """Convert timestamps to seconds. They are microseconds, or milliseconds in some versions."""
    time = _numbers(cells)
    for _ in range(3):
        time[time >= _LAST_SECOND] /= 1000
    return np.where((time > 0) & (time < _LAST_SECOND), time, np.nan)


def _each(cells: Any, read: Callable[[str], float | None]) -> Doubles:
    """Apply `read` once to each distinct text of a column."""
    coded = cells.dictionary_encode()
    values = np.array([*map(read, coded.dictionary.to_pylist()), None], np.float64)
    return np.asarray(values[np.asarray(coded.indices.fill_null(-1))])


def _state(text: str) -> dict[str, float]:
    name = re.sub(r"[ _]", "", _STATES.get(text, text))
    return state_gauges(name) if name.isalpha() or name in ("1", "4", "7") else {}


def _lane_gbps(text: str) -> float | None:
    name = (_PTYS_SPEEDS | _PORT_INFO_SPEEDS).get(text) or text.upper().rpartition("-")[2]
    return LANE_GBPS.get(name)


def _lanes(cells: dict[str, Any]) -> Doubles:
    """Read widths such as 4x, or codes. A 2 is 2x in PTYS and 4x in PortInfo: the rest decide."""
    widths = {f"{n}x": n for n in LANES.values()} | {"1": 1, "4": 4, "16": 2}
    codes = set(cells["width"].unique().to_pylist())
    speeds = set(cells["speed"].unique().to_pylist()) if "speed" in cells else set()
    if "16" in codes or not speeds.isdisjoint(_PORT_INFO_SPEEDS):
        widths["2"] = 4
    elif "4" in codes:
        widths["2"] = 2
    return _each(cells["width"], lambda text: widths.get(text.lower()))


def _gauges(cells: dict[str, Any]) -> dict[str, Any]:
    gauges = {}
    if "state" in cells:
        gauges["up"] = _each(cells["state"], lambda text: _state(text).get("up"))
        gauges["enabled"] = _each(cells["state"], lambda text: _state(text).get("enabled"))
    if "logical_state" in cells:
        state = _each(cells["logical_state"], lambda x: logical_state(x) if x.isalpha() else None)
        gauges["active"] = np.where(state > DOWN, state == ACTIVE, np.nan)
        up = gauges.get("up", np.where(np.isnan(state), np.nan, 1))
        gauges["up"] = np.where(state == DOWN, 0, up)
    if "width" in cells:
        gauges["lanes"] = np.where(gauges.get("up", 1) == 0, np.nan, _lanes(cells))
        if "speed" in cells:
            gauges["speed_gbps"] = gauges["lanes"] * _each(cells["speed"], _lane_gbps)
    if "temperature_celsius" in cells:
        celsius = _numbers(pc.ascii_rtrim(cells["temperature_celsius"], "C "))
        no_sensor = (celsius == 0) | (np.abs(celsius) > 200)
        gauges["temperature_celsius"] = np.where(no_sensor, np.nan, celsius)
    for name in cells.keys() & {"raw_ber", "effective_ber"}:
        ratio = _numbers(cells[name])
        ratio[(ratio < 0) | (ratio > 1)] = np.nan
        gauges[name] = np.where(ratio < NO_ERRORS_BELOW, 0, ratio)
    return {name: values.astype(np.float32) for name, values in gauges.items()}
