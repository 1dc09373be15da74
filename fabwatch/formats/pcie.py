"""PCIe links: their rates, and their files in a device's sysfs folder."""

import re
from collections.abc import Mapping

from fabwatch.model.batch import Row
from fabwatch.model.catalogue import PCIE_LANE_GBPS, CounterAlias, normalize_name
from fabwatch.model.topology import Port

LIMIT_FILES = ("max_link_speed", "max_link_width")
FILES = ("current_link_speed", "current_link_width", *LIMIT_FILES, "aer_dev_correctable")

_GENERATIONS = {gbps: generation for generation, gbps in PCIE_LANE_GBPS.items()}
_SPEED = re.compile(r"([0-9]{1,3}(?:\.[0-9])?) GT/s")
_WIDTH = re.compile(r"([0-9]{1,2})x?")
_MAX_LANES = 32  # A link that is down reads 0, and a device that has gone reads all ones.
# Each of these errors causes a replay by one end or the other.
_REPLAYED = ("badtlp", "timeout", "replaytimertimeout")


def width(text: str) -> int | None:
    found = _WIDTH.fullmatch(text.strip())
    return int(found[1]) if found and 0 < int(found[1]) <= _MAX_LANES else None


def gbps(generation: int | None, lanes: int | None) -> float | None:
    return PCIE_LANE_GBPS[generation] * lanes if lanes and generation in PCIE_LANE_GBPS else None


def gauges(
    generation: int | None, lanes: int | None, max_generation: int | None, max_lanes: int | None
) -> dict[str, float]:
    """Build a PCIe link's gauges. The maximums are what both ends allow."""
    values = {
        "up": 1 if lanes else None,
        "pcie_generation": generation,
        "lanes": lanes,
        "speed_gbps": gbps(generation, lanes),
        "expected_lanes": max_lanes,
        "expected_speed_gbps": gbps(max_generation, max_lanes),
    }
    return {name: value for name, value in values.items() if value}


def parse_device(port: Port, files: Mapping[str, str], slot: Mapping[str, str]) -> Row:
    """Parse a device's sysfs files. `slot` holds its parent bridge's, which a VM may lack."""
    speeds = [_generation(end.get("max_link_speed", "")) for end in (files, slot)]
    widths = [width(end.get("max_link_width", "")) for end in (files, slot)]
    row = Row(port)
    row.gauges = gauges(
        _generation(files.get("current_link_speed", "")),
        width(files.get("current_link_width", "")),
        min(each or 0 for each in speeds),
        min(each or 0 for each in widths),
    )
    lines = (line.rpartition(" ") for line in files.get("aer_dev_correctable", "").splitlines())
    counts = [x for name, _, x in lines if normalize_name(name) in _REPLAYED]
    if counts and all(re.fullmatch(r"[0-9]{1,20}", each) for each in counts):
        row.count(CounterAlias("link_replays"), sum(map(int, counts)))
    return row


def _generation(text: str) -> int | None:
    found = _SPEED.match(text.strip())
    return _GENERATIONS.get(float(found[1])) if found else None
