"""The output of `ethtool -S`, and a network interface's state files in sysfs."""

import re
from collections.abc import Mapping

from fabwatch.model.batch import Row
from fabwatch.model.catalogue import ETHERNET, Spelling
from fabwatch.model.topology import Port

STATE_FILES = ("flags", "carrier", "speed", "carrier_down_count")

_STATISTIC = re.compile(r"^[ \t]*(\S.*):[ \t]*([0-9]{1,20})[ \t]*$", re.MULTILINE)
_LANE_ERRORS = re.compile(r"rx_err_lane_(\d{1,2})_phy")
_PAUSE = re.compile(
    r"([rt]x)_(?:prio\d|global)_pause_duration|pfc_pri\d_([rt]x)_duration_us",
)
# Pause received holds back what this port sends.
_PAUSE_VALUES = {"rx": "tx_stall_seconds", "tx": "tx_pause_seconds"}
_MICROSECOND = 1e-6
_IFF_UP = 0x1


def parse_statistics(text: str) -> dict[str, int]:
    statistics: dict[str, int] = {}
    for name, value in _STATISTIC.findall(text):
        statistics.setdefault(name.strip(), int(value))
    return statistics


def recognise(text: str) -> bool:
    statistics = parse_statistics(text)
    is_ours = any(re.match(r"(port\.|queue_\d+_)?[rt]x_", name) for name in statistics)
    return text.lstrip().startswith("NIC statistics:") or (is_ours and len(statistics) > 2)


def parse_interface(port: Port, statistics: Mapping[str, int], files: Mapping[str, str]) -> Row:
    row = Row(port)
    state = {name: text.strip() for name, text in files.items()}
    if state.get("carrier_down_count", "").isdecimal():
        statistics = {**statistics, "carrier_down_count": int(state["carrier_down_count"])}
    for value, names in ETHERNET.items():
        if name := next((name for name in names if name in statistics), None):
            row.count(Spelling(value), statistics[name])

    paused: dict[str, int] = {}
    for name, count in statistics.items():
        if lane := _LANE_ERRORS.fullmatch(name):
            row.count(Spelling(f"corrected_bits_lane{int(lane[1])}"), count)
        elif pause := _PAUSE.fullmatch(name):
            value = _PAUSE_VALUES[pause[1] or pause[2]]
            paused[value] = paused.get(value, 0) + count
    for value, microseconds in paused.items():
        row.count(Spelling(value, _MICROSECOND), microseconds)

    if re.fullmatch(r"0x[0-9a-f]+", state.get("flags", "")):
        row.gauges["enabled"] = float(int(state["flags"], 16) & _IFF_UP)
    if row.gauges.get("enabled") == 0:  # Its carrier file cannot be read then.
        row.gauges["up"] = 0
    elif state.get("carrier") in ("0", "1"):
        row.gauges["up"] = float(state["carrier"])
    if row.gauges.get("up") and re.fullmatch(r"[1-9][0-9]{0,6}", state.get("speed", "")):
        row.gauges["speed_gbps"] = int(state["speed"]) / 1000
    return row
