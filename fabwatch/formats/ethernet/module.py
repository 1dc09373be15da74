"""The output of `ethtool -m`, for SFP, QSFP and CMIS modules."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fabwatch.formats.ethernet.ethtool import TextField, fields
from fabwatch.formats.module_facts import metres, month, version
from fabwatch.model.catalogue import COHERENT_PART
from fabwatch.model.topology import Medium, Module

_RX, _TX, _BIAS = "rx_power_dbm", "tx_power_dbm", "bias_ma"
_NO_LIGHT = -40.0  # The lowest power that a module can report. It stands for -inf.
_LIT_ABOVE = {_RX: -30, _TX: -30, _BIAS: 0}
_WORST = {_RX: min, _TX: min, _BIAS: max}

_READINGS = {
    "receiver signal average optical power": _RX,
    "receiver signal oma": _RX,
    "rcvr signal avg optical power": _RX,
    "rcvr signal oma": _RX,
    "laser output power": _TX,
    "transmit avg optical power": _TX,
    "laser bias current": _BIAS,
    "laser tx bias current": _BIAS,
}
# The first threshold that is set is used. Temperature prefers the warning, which is the top of the
# rated range. Power prefers the alarm, since a link still works at a warning and a fade is detected
# from the lane's history.
_LIMITS = {
    "rx_power_min_dbm": ("laser rx power low", ("alarm", "warning")),
    "rx_power_max_dbm": ("laser rx power high", ("alarm", "warning")),
    "tx_power_min_dbm": ("laser output power low", ("alarm", "warning")),
    "tx_power_max_dbm": ("laser output power high", ("alarm", "warning")),
    "temperature_max_celsius": ("module temperature high", ("warning", "alarm")),
}
_CHANNEL = re.compile(r"([a-z ]{1,60}?) ?\(chan(?:nel)? ([0-9]{1,2})\)")
_NUMBER = r"-?[0-9]{1,6}(?:\.[0-9]{1,6})?"
_UNITS = {
    "dBm": re.compile(rf"{_NUMBER} mW / ({_NUMBER}|-inf) dBm"),
    "mA": re.compile(rf"({_NUMBER}) mA"),
    "degrees C": re.compile(rf"({_NUMBER}) degrees C.*"),
}
_COPPER = re.compile(r"copper|passive cable|base-?(cr|t\b)|rj45", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ModuleReading:
    module: Module
    whole: Mapping[str, float]  # Its temperature and limits.
    # By the module's lane number, or None on an SFP.
    lanes: Mapping[int | None, Mapping[str, float]]

    @property
    def lit(self) -> frozenset[int | None]:
        return frozenset(
            lane
            for lane, values in self.lanes.items()
            if any(value > _LIT_ABOVE[name] for name, value in values.items())
        )

    def gauges(self, lit_before: Collection[int | None] = ()) -> dict[str, float]:
        """Return the gauges, leaving out lanes that have no light or bias and never had any."""
        lit = self.lit
        used = {lane: x for lane, x in self.lanes.items() if lane in lit or lane in lit_before}
        gauges = dict(self.whole)
        for name, worst in _WORST.items():
            if values := [x[name] for x in (used or self.lanes).values() if name in x]:
                gauges[name] = worst(values)
            gauges |= {f"{name}_lane{n}": x[name] for n, x in used.items() if n and name in x}
        return gauges


def parse_module(text: str, first_line: int = 1) -> ModuleReading | None:
    """Parse a module's readings. Return None if there are none, as in a hex dump."""
    found: dict[str, TextField] = {}
    lanes: dict[int | None, dict[str, float]] = {}
    kinds = []
    for field in fields(text, first_line):
        found.setdefault(field.name, field)
        channel = _CHANNEL.fullmatch(field.name)
        if value := _READINGS.get(channel[1] if channel else field.name):
            lane = lanes.setdefault(int(channel[2]) if channel else None, {})
            lane[value] = _number(field, "mA" if value == _BIAS else "dBm")
        elif field.name in ("connector", "transceiver type", "transmitter technology"):
            kinds.append(field.value)
    if not lanes and not found.keys() & {"identifier", "vendor pn", "module temperature"}:
        return None

    vendor, part, serial = (
        found[name].value.strip("_ ") or None if name in found else None  # NUL prints as _.
        for name in ("vendor name", "vendor pn", "vendor sn")
    )
    whole = _limits(found)
    heat = found.get("module temperature")
    if heat and (celsius := _number(heat, "degrees C")):  # With no sensor, it prints 0.
        whole["temperature_celsius"] = celsius
    medium = _medium(found, kinds, part)
    _drop_unmonitored(lanes, whole)
    reading = ModuleReading(
        Module(vendor, part, serial, medium, *_facts(found, medium)), whole, lanes
    )
    if medium is Medium.COPPER or not (reading.lit or "temperature_celsius" in whole):
        heat_only = {name: x for name, x in whole.items() if name.startswith("temperature")}
        return ModuleReading(reading.module, heat_only, {})
    return reading


def _facts(
    found: Mapping[str, TextField], medium: Medium | None
) -> tuple[str | None, float | None, str | None]:
    def text(name: str) -> str:
        return found[name].value if name in found else ""

    # Some versions print a CMIS cable's metres as km.
    length = metres(text("cable assembly length").removesuffix("km"))
    # In a transceiver, the older standards use this field for its reach.
    if medium is Medium.COPPER or "no separable" in text("connector").lower():
        length = length or metres(
            text("length (copper or active cable)") or text("length (copper)")
        )
    return version(text("active firmware version")), length, month(text("date code"))


def _drop_unmonitored(
    lanes: Mapping[int | None, dict[str, float]], limits: Mapping[str, float]
) -> None:
    """Remove the transmit power of a module that cannot measure it, as many active cables cannot.

    It then reads zero on every lane while the lasers have bias, and has no lower limit.
    """
    is_dark = all(x.get(_TX, _NO_LIGHT) <= _NO_LIGHT for x in lanes.values())
    has_bias = any(x.get(_BIAS) for x in lanes.values())
    if is_dark and has_bias and "tx_power_min_dbm" not in limits:
        for values in lanes.values():
            values.pop(_TX, None)


def _number(field: TextField, unit: str) -> float:
    if not (found := _UNITS[unit].fullmatch(" ".join(field.value.split()))):
        raise field.broken(f"a value in {unit}")
    return max(float(found[1]), _NO_LIGHT) if unit == "dBm" else float(found[1])


def _limits(found: Mapping[str, TextField]) -> dict[str, float]:
    limits: dict[str, float] = {}
    for value, (stem, levels) in _LIMITS.items():
        unit, unset = ("dBm", _NO_LIGHT) if value.endswith("dbm") else ("degrees C", 0)
        for level in levels:
            field = found.get(f"{stem} {level} threshold")
            if field and (limit := _number(field, unit)) > unset:
                limits.setdefault(value, limit)
    return limits


def _medium(found: Mapping[str, TextField], kinds: list[str], part: str | None) -> Medium | None:
    """Find the medium, trusting the transmitter over compliance codes, which are often wrong."""
    if technology := found.get("transmitter technology"):
        kinds = [technology.value]
    if any(map(_COPPER.search, kinds)):
        return Medium.COPPER
    if "tunable laser" in " ".join(kinds).lower() or COHERENT_PART.search(part or ""):
        return Medium.COHERENT
    wavelength = found.get("laser wavelength")
    is_laser = wavelength and wavelength.value.strip("0.nm ")
    return Medium.OPTICAL if is_laser or " nm " in " ".join(kinds) else None
