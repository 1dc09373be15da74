"""Converts mlxlink's fields to counters, gauges and module details."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from fabwatch.formats.infiniband.ib_rates import LANE_GBPS
from fabwatch.formats.module_facts import is_one_piece, metres, month, version
from fabwatch.model.batch import Row
from fabwatch.model.catalogue import FEC_BINS, CounterAlias
from fabwatch.model.topology import Details, Medium, Module, Port
from fabwatch.util.errors import ParseError


class MlxlinkField(NamedTuple):
    text: str
    line: int


MlxlinkFields = dict[str, MlxlinkField]
_Number = TypeVar("_Number", int, float)

NO_ERRORS_BELOW = 1e-30  # A link with no errors prints 15E-255.
_DARK_DBM = -40.0  # The lowest power that a module can report. Some versions print it as -inf.
_MAX_LANES = 16

_COUNTERS = {
    "Symbol Errors": "symbol_errors",
    "Effective Physical Errors": "uncorrected_codewords",
    "Link Down Counter": "link_downs",
    "Link Error Recovery Counter": "link_recoveries",
}
_RATIOS = {"Raw Physical BER": "raw_ber", "Effective Physical BER": "effective_ber"}
_LANE_ERRORS, _LANE_RATIOS = "Raw Physical Errors Per Lane", "Raw Physical BER Per Lane"
# For each sensor: its value, then those of its lower and upper limit.
_SENSORS = {
    "Temperature [C]": ("temperature_celsius", "", "temperature_max_celsius"),
    "Rx Power Current [dBm]": ("rx_power_dbm", "rx_power_min_dbm", "rx_power_max_dbm"),
    "Tx Power Current [dBm]": ("tx_power_dbm", "tx_power_min_dbm", "tx_power_max_dbm"),
    "Bias Current [mA]": ("bias_ma", "", ""),
}
_MODULE = ("Vendor Name", "Vendor Part Number", "Vendor Serial Number")
_CABLE = ("Cable Technology", "Cable Type")
_PCIE = ("Link Speed Active (Enabled)", "Link Width Active (Enabled)")
_STATE = ("State", "Speed", "Width", "FEC", "Status Opcode", "Recommendation")
FACTS = ("Firmware Version", "FW Version", "Transfer Distance [m]", "Manufacturing Date")
KEYS = (
    *(*_COUNTERS, *_RATIOS, _LANE_ERRORS, _LANE_RATIOS),
    *(*_SENSORS, *_MODULE, *_CABLE, *_PCIE, *_STATE, *FACTS),
)

_UNKNOWN = ("", "n/a", "na", "nan", "-nan")
_DECIMAL = r"-?[0-9]{1,6}(?:\.[0-9]{1,20})?"
_LIMITS = re.compile(rf"({_DECIMAL}|-inf) ?\.\. ?({_DECIMAL}|-inf)\]")
_BIN = re.compile(r"\[(\d{1,2})(:\d{1,2})?\][ ,]*(\S*)")


def describe_pcie(fields: MlxlinkFields) -> str | None:
    """Describe the PCIe link that `--port_type PCIE` reports. Return None for a network port."""
    return ", ".join(_text(fields, key) or "unknown" for key in _PCIE if key in fields) or None


def parse_port(port: Port, fields: MlxlinkFields) -> Row:
    """Convert one port's fields to a row. BERs are averages since the counters were cleared."""
    row = Row(port, gauges=_state(fields))
    lanes = int(row.gauges.get("lanes", _MAX_LANES))
    # Only InfiniBand has symbol errors, and its counts of downs and recoveries have 8 bits.
    is_infiniband = "Symbol Errors" in fields or _text(fields, "Speed").startswith("IB-")
    for key, value in _COUNTERS.items():
        if (count := _number(fields, key, _count)) is not None:
            narrow = is_infiniband and value in ("link_downs", "link_recoveries")
            row.count(CounterAlias(value, bits=8 if narrow else 64), count)
    _add_raw_errors(row, _lanes(fields, _LANE_ERRORS, _count)[:lanes])
    for key, value in _RATIOS.items():
        if (ratio := _number(fields, key, _ratio)) is not None:
            row.gauges[value] = ratio
    row.gauges |= _by_lane("raw_ber", _lanes(fields, _LANE_RATIOS, _ratio)[:lanes])
    _add_histogram(row, fields)
    for key, names in _SENSORS.items():
        row.gauges |= _sensor(fields, key, names, lanes)
    is_down = row.gauges.get("up") == 0 and _text(fields, "Status Opcode") != "0"
    reason = (is_down and _text(fields, "Recommendation")) or None
    row.details = Details(_module(fields), reason, firmware=version(_text(fields, FACTS[0])))
    return row


def medium_of(description: str) -> Medium | None:
    """Find the medium in a cable's description. Return None if it names both copper and optics."""
    copper = "copper" in description.lower()
    optical = bool(re.search(r"optic|\d ?nm|vcsel", description, re.IGNORECASE))
    return None if copper == optical else Medium.COPPER if copper else Medium.OPTICAL


def _state(fields: MlxlinkFields) -> dict[str, float]:
    gauges: dict[str, float] = {}
    if state := _text(fields, "State").lower():
        gauges["up"] = float(state in ("active", "physical linkup"))
        gauges["enabled"] = float(not state.startswith("disable"))
        if not gauges["up"]:
            return gauges
    if width := re.fullmatch(r"([1-9][0-9]?)[xX]", _text(fields, "Width")):
        gauges["lanes"] = float(width[1])
    speed = _text(fields, "Speed")
    if ethernet := re.match(r"([0-9]{1,4}(?:\.5)?)G", speed):
        gauges["speed_gbps"] = float(ethernet[1])
    elif width and speed.removeprefix("IB-") in LANE_GBPS:
        gauges["speed_gbps"] = gauges["lanes"] * LANE_GBPS[speed.removeprefix("IB-")]
    return gauges


def _add_raw_errors(row: Row, counts: list[int | None]) -> None:
    known = {lane: count for lane, count in enumerate(counts) if count is not None}
    for lane, count in known.items():
        row.count(CounterAlias(f"corrected_bits_lane{lane}"), count)
    # A sum with a lane missing would drop, and then jump when the lane came back.
    if known and len(known) == row.gauges.get("lanes", len(counts)):
        row.count(CounterAlias("corrected_bits"), sum(known.values()))
        row.gauges.setdefault("lanes", len(known))


def _add_histogram(row: Row, fields: MlxlinkFields) -> None:
    for key, (text, line) in fields.items():
        if key.startswith("Bin "):
            if not (match := _BIN.fullmatch(text)):
                raise ParseError(f"{key}: expected a range and a count, got {text[:40]!r}", line)
            count = _number({key: MlxlinkField(match[3], line)}, key, _count)
            # Some devices pool several symbol counts in one bin, which cannot be taken apart.
            if count is not None and not match[2] and int(match[1]) < len(FEC_BINS):
                row.count(CounterAlias(FEC_BINS[int(match[1])]), count)


def _sensor(
    fields: MlxlinkFields, key: str, names: tuple[str, str, str], lanes: int
) -> dict[str, float]:
    value, low, high = names
    readings = _lanes(fields, key, _level)[:lanes]
    known = [each for each in readings if each is not None]
    limits = _LIMITS.match(_text(fields, key).partition("[")[2])
    bounds = [_level(each) for each in limits.groups()] if limits else [0, 0]
    if not known or not any([*known, *bounds]):  # Passive copper prints "0 [0..0]".
        return {}
    gauges = {value: min(known) if low else max(known)}
    if bounds[0] < bounds[1]:
        gauges |= {name: bound for name, bound in zip((low, high), bounds, strict=True) if name}
    return gauges | (_by_lane(value, readings) if value != "temperature_celsius" else {})


def _module(fields: MlxlinkFields) -> Module | None:
    vendor, part, serial = (_text(fields, key)[:64] or None for key in _MODULE)
    technology, kind = (medium_of(_text(fields, key)) for key in _CABLE)
    firmware, length, made = (_text(fields, key) for key in FACTS[1:])
    length = length if is_one_piece(_text(fields, "Cable Type")) else ""
    facts = version(firmware), metres(length), month(made)
    module = Module(vendor, part, serial, technology or kind, *facts)
    return module if any(module) else None


def _by_lane(value: str, readings: list[float | None]) -> dict[str, float]:
    return {f"{value}_lane{lane}": x for lane, x in enumerate(readings) if x is not None}


def _text(fields: MlxlinkFields, key: str) -> str:
    text = fields[key].text if key in fields else ""
    return "" if text.lower() in _UNKNOWN else text


def _number(fields: MlxlinkFields, key: str, read: Callable[[str], _Number]) -> _Number | None:
    first, *others = _lanes(fields, key, read)
    if others:
        raise ParseError(f"{key}: expected one number", fields[key].line)
    return first


def _lanes(fields: MlxlinkFields, key: str, read: Callable[[str], _Number]) -> list[_Number | None]:
    cells = [cell.strip() for cell in _text(fields, key).partition("[")[0].split(",")]
    try:
        return [None if cell.lower() in _UNKNOWN else read(cell) for cell in cells]
    except ValueError:
        text, line = fields[key]
        raise ParseError(f"{key}: expected numbers or N/A, got {text[:60]!r}", line) from None


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text):
        raise ValueError
    return int(text)


def _ratio(text: str) -> float:
    if not 0 <= (ratio := float(text)) <= 1:
        raise ValueError
    return ratio if ratio >= NO_ERRORS_BELOW else 0


def _level(text: str) -> float:
    if text != "-inf" and not re.fullmatch(_DECIMAL, text):
        raise ValueError
    return max(float(text), _DARK_DBM)
