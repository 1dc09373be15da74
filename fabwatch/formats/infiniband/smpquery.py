"""The output of `smpquery portinfo`."""

import re

from fabwatch.formats.infiniband.ib_rates import nominal, state_gauges

_FIELD = re.compile(r"^(\w+):\.*(.*)$", re.MULTILINE)
_GBPS = re.compile(r"(\d{1,3}(?:\.\d+)?) Gbps")
_ACTIVE_SPEEDS = ("LinkSpeedActive", "LinkSpeedExtActive", "LinkSpeedExtActive2")


def parse_portinfo(text: str) -> dict[str, float]:
    """Return a port's gauges, which are empty if the port did not answer."""
    fields = dict(_FIELD.findall(text))
    if "PhysLinkState" not in fields:
        return {}
    gauges = state_gauges(fields["PhysLinkState"], fields.get("LinkState", ""))
    width = re.match(r"(\d{1,2})X", fields.get("LinkWidthActive", ""))
    speeds = _GBPS.findall(" ".join(fields.get(name, "") for name in _ACTIVE_SPEEDS))
    if gauges["up"] and width and speeds:
        gauges["lanes"] = float(width[1])
        gauges["speed_gbps"] = gauges["lanes"] * nominal(max(map(float, speeds)))
    return gauges
