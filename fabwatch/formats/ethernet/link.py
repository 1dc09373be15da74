"""The link settings that `ethtool INTERFACE` prints."""

import re
from typing import NamedTuple

from fabwatch.formats.ethernet.fields import TextField, fields

_MODE = re.compile(r"\b([0-9]{1,7})base\w{1,20}/Full")
_SPEED = re.compile(r"([0-9]{1,10}) ?Mb/s")
_UNKNOWN_SPEEDS = (0, 0xFFFF, 0xFFFFFFFF)  # How old versions print it.
_DETECTED = re.compile(r"(yes|no)(?: \((.*)\))?")
_MEGABITS = 1000


class LinkSettings(NamedTuple):
    gauges: dict[str, float]
    down_reason: str | None = None


def parse_link(text: str, first_line: int = 1) -> LinkSettings:
    found: dict[str, TextField] = {}
    modes: dict[str, set[int]] = {}
    name = ""
    for field in fields(text, first_line):
        name = field.name or name
        found.setdefault(field.name, field)
        modes.setdefault(name, set()).update(map(int, _MODE.findall(field.value)))

    gauges: dict[str, float] = {}
    if detected := found.get("link detected"):
        if not (state := _DETECTED.fullmatch(detected.value)):
            raise detected.broken("yes or no")
        if state[1] == "no":  # Without a link, the speed is only the one that the port would try.
            return LinkSettings({"up": 0}, state[2])
        gauges["up"] = 1
    if (speed := found.get("speed")) and not speed.value.startswith("Unknown"):
        if not (megabits := _SPEED.fullmatch(speed.value)):
            raise speed.broken("a speed in Mb/s")
        if int(megabits[1]) not in _UNKNOWN_SPEEDS:
            gauges["speed_gbps"] = int(megabits[1]) / _MEGABITS
    if (lanes := found.get("lanes")) and not lanes.value.startswith("Unknown") and lanes.as_count():
        gauges["lanes"] = lanes.as_count()
    # With the speed set by hand, what is advertised means nothing.
    if (negotiation := found.get("auto-negotiation")) and negotiation.value == "on":
        own = modes.get("advertised link modes", set())
        common = own & modes.get("link partner advertised link modes", set())
        limits = {"max_speed_gbps": own, "expected_speed_gbps": common}
        gauges |= {name: max(speeds) / _MEGABITS for name, speeds in limits.items() if speeds}
    return LinkSettings(gauges)
