"""The output of `iblinkinfo --line`."""

import re

from fabwatch.formats.ib_rates import nominal, state_gauges

_PORT = re.compile(
    r'0x([0-9a-fA-F]{1,16}) ".*?"\s+\d+\s+(\d{1,3})\[[^\]]*\] ==\('
    r"\s*(?:(\d{1,2})X\s+(\d{1,3}(?:\.\d+)?) Gbps)?[^/]*/\s*(\w+)"
)


def parse_iblinkinfo(text: str) -> dict[tuple[int, int], dict[str, float]]:
    """Gauges by GUID and port. An adapter has its port GUID."""
    ports = {}
    for line in text.split("\n"):
        if match := _PORT.match(line.strip()):
            gauges = state_gauges(match[5])
            if match[3] and gauges["up"]:
                gauges["lanes"] = float(match[3])
                gauges["speed_gbps"] = gauges["lanes"] * nominal(float(match[4]))
            ports[int(match[1], 16), int(match[2])] = gauges
    return ports
