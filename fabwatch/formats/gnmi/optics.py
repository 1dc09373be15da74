"""Reads a port's module, and the optical power of its lanes, from gNMI leaves."""

import re

from fabwatch.formats.gnmi.leaves import Leaf, best_text
from fabwatch.model.catalogue import split_lane
from fabwatch.model.topology import Medium, Module

# Each function picks the worst lane.
_LIGHT = {"rx_power_dbm": min, "tx_power_dbm": min, "bias_ma": max}
_NO_LIGHT, _DARK = -40.0, -30.0
_MEDIA = (
    (Medium.COHERENT, re.compile(r"COHERENT|[48]00G\w*[_-]ZR")),
    (Medium.COPPER, re.compile(r"[_-]CR\d?$|DAC|_ACC")),
    (Medium.OPTICAL, re.compile(r"[_-][ADEFLSVZ]R\d{0,2}$|AOC|CWDM|PSM|(LC|SC|MPO)_CONNECTOR")),
)
_BLANK = ("n/a", "na", "none", "unknown")


def settle_light(gauges: dict[str, float]) -> None:
    """Drop unused lanes and unset limits, and give the whole port its worst lane's values."""
    lanes: dict[int | None, dict[str, str]] = {}
    for name in gauges:
        value, lane = split_lane(name)
        if value in _LIGHT:
            lanes.setdefault(lane, {})[value] = name
            gauges[name] = max(gauges[name], _NO_LIGHT)
    by_value: dict[str, list[float]] = {}
    for lane, names in lanes.items():
        light = {value: gauges[name] for value, name in names.items()}
        if _is_unused(light):
            for name in names.values():
                del gauges[name]
        elif lane is not None:
            for value, level in light.items():
                by_value.setdefault(value, []).append(level)
    gauges |= {value: _LIGHT[value](levels) for value, levels in by_value.items()}

    for way in ("rx", "tx"):
        low, high = f"{way}_power_min_dbm", f"{way}_power_max_dbm"
        if low in gauges and high in gauges and gauges[low] >= gauges[high]:
            del gauges[low], gauges[high]
    for name in ("temperature_celsius", "temperature_max_celsius"):
        if gauges.get(name) == 0:  # Copper has no sensor.
            del gauges[name]


def module_in(leaves: list[Leaf], gauges: dict[str, float]) -> Module | None:
    texts = (best_text(leaves, word) for word in ("vendor", "part", "serial"))
    vendor, part, serial = (x if x and x.lower() not in _BLANK else None for x in texts)
    module = Module(vendor, part, serial, _medium(leaves, gauges))
    return module if any(module) else None


def _is_unused(light: dict[str, float]) -> bool:
    powers = [level for value, level in light.items() if value != "bias_ma"]
    return light.get("bias_ma") == 0 and all(level <= _DARK or level == 0 for level in powers)


def _medium(leaves: list[Leaf], gauges: dict[str, float]) -> Medium | None:
    if best_text(leaves, "laser_frequency").strip("0."):  # Only a coherent laser is tuned.
        return Medium.COHERENT
    kinds = [leaf.text.upper() for leaf in leaves if leaf.meaning.value == "medium"]
    for medium, pattern in _MEDIA:
        if any(map(pattern.search, kinds)):
            return medium
    return Medium.OPTICAL if gauges.get("rx_power_dbm", _DARK) > _DARK else None
