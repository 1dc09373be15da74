"""The output of `ethtool -S`, and a network interface's state files in sysfs."""

import re
from collections.abc import Mapping
from functools import lru_cache

from fabwatch.model.batch import Row
from fabwatch.model.catalogue import ETHERNET, RDMA, CounterAlias, normalize_name
from fabwatch.model.topology import Port

STATE_FILES = ("flags", "carrier", "speed", "carrier_down_count")

_STATISTIC = re.compile(r"^[ \t]*(\S.*):[ \t]*([0-9]{1,20})[ \t\r]*$", re.MULTILINE)
# These three patterns match normalized names.
_LANE_ERRORS = re.compile(r"rxerrlane([0-9]{1,2})phy")
_PAUSE_TIME = re.compile(r"([rt]x)(?:prio\d|global)pauseduration|pfcpri\d([rt]x)durationus")
_PAUSE_FRAMES = re.compile(
    r"([rt]x)(?:prio\dpause|globalpause|pfcframes|pauseframes)"  # mlx5 and bnxt_en.
    r"|(?:port)?(?:([rt]x)priority\dxoff|linkxoff([rt]x))(?:nic)?"  # ice and i40e.
)
_MICROSECOND = 1e-6
_IFF_UP = 0x1
# For each direction, the value that all the priorities add up to.
_SUMMED = (
    # Pause received holds back what this port sends.
    (_PAUSE_TIME, {"rx": "tx_stall_seconds", "tx": "tx_pause_seconds"}, _MICROSECOND),
    (_PAUSE_FRAMES, {"rx": "rx_pause_frames", "tx": "tx_pause_frames"}, 1),
)
_NAMES = {value: tuple(map(normalize_name, names)) for value, names in (ETHERNET | RDMA).items()}


def parse_statistics(text: str) -> dict[str, int]:
    statistics: dict[str, int] = {}
    for name, value in _STATISTIC.findall(text):
        statistics.setdefault(name.strip(), int(value))
    return statistics


def recognise(text: str) -> bool:
    statistics = parse_statistics(text)
    is_ours = any(re.match(r"(port\.|queue_\d+_)?[rt]x_", name) for name in statistics)
    has_header = re.search(r"^[ \t]*NIC statistics:", text, re.MULTILINE)
    return bool(has_header) or any(map(is_known, statistics)) or (is_ours and len(statistics) > 2)


def parse_interface(port: Port, statistics: Mapping[str, int], files: Mapping[str, str]) -> Row:
    row = Row(port)
    state = {name: text.strip() for name, text in files.items()}
    if re.fullmatch(r"[0-9]{1,20}", state.get("carrier_down_count", "")):
        statistics = {**statistics, "carrier_down_count": int(state["carrier_down_count"])}
    _count(row, statistics)

    if re.fullmatch(r"0x[0-9a-f]+", state.get("flags", "")):
        row.gauges["enabled"] = float(int(state["flags"], 16) & _IFF_UP)
    if row.gauges.get("enabled") == 0:  # Its carrier file cannot be read then.
        row.gauges["up"] = 0
    elif state.get("carrier") in ("0", "1"):
        row.gauges["up"] = float(state["carrier"])
    if row.gauges.get("up") and re.fullmatch(r"[1-9][0-9]{0,6}", state.get("speed", "")):
        row.gauges["speed_gbps"] = int(state["speed"]) / 1000
    return row


def is_known(name: str) -> bool:
    """Tell whether fabwatch uses a statistic."""
    normalized, part_of = _meaning(name)
    return bool(part_of) or any(normalized in names for names in _NAMES.values())


def _count(row: Row, statistics: Mapping[str, int]) -> None:
    counts: dict[str, int] = {}
    sums: dict[CounterAlias, int] = {}
    for name, count in statistics.items():
        normalized, part_of = _meaning(name)
        if part_of and normalized not in counts:
            sums[part_of] = sums.get(part_of, 0) + count
        counts.setdefault(normalized, count)
    for value, names in _NAMES.items():
        if name := next((name for name in names if name in counts), ""):
            row.count(CounterAlias(value), counts[name])
    for alias, count in sums.items():
        row.count(alias, count)


@lru_cache(maxsize=1 << 15)  # A large adapter prints thousands of names, the same each time.
def _meaning(name: str) -> tuple[str, CounterAlias | None]:
    """Return the normalized name, and the value that a per-lane or per-priority count adds to."""
    normalized = normalize_name(name)
    if lane := _LANE_ERRORS.fullmatch(normalized):
        return normalized, CounterAlias(f"corrected_bits_lane{int(lane[1])}")
    for pattern, values, scale in _SUMMED:
        if found := pattern.fullmatch(normalized):
            return normalized, CounterAlias(values["".join(found.groups(""))], scale)
    return normalized, None
