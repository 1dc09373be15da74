"""The output of `smpquery`, `sminfo`, and `saquery -s`, which lists the managers."""

import re

from fabwatch.formats.infiniband.ib_rates import nominal, rate_gauges, state_gauges
from fabwatch.model.subnet import Manager, ManagerState

_FIELD = re.compile(r"^(\w+):\.*(.*)$", re.MULTILINE)
_GBPS = re.compile(r"(\d{1,3}(?:\.\d+)?) Gbps")
_ACTIVE_SPEEDS = ("LinkSpeedActive", "LinkSpeedExtActive", "LinkSpeedExtActive2")
_SMINFO = re.compile(
    r"sm lid (\d{1,5}) sm guid 0x([0-9a-fA-F]{1,16}),.* priority (\d{1,2}) state ([0-3])\b"
)
_MANAGER_LID = re.compile(r"\bSMLid:\.+(\d{1,5})\b")
_NODE_INFO = re.compile(r"^Guid:\.+(0x[0-9a-fA-F]{1,16})$.*^LocalPort:\.+(\d{1,3})$", re.M | re.S)
_LID = re.compile(r"EndPortLid\.+(\d{1,5})\b")


def parse_portinfo(text: str) -> dict[str, float]:
    """Return a port's gauges, which are empty if the port did not answer."""
    fields = dict(_FIELD.findall(text))
    if "PhysLinkState" not in fields:
        return {}
    gauges = state_gauges(fields["PhysLinkState"], fields.get("LinkState", ""))
    width = re.match(r"(\d{1,2})X", fields.get("LinkWidthActive", ""))
    speeds = _GBPS.findall(" ".join(fields.get(name, "") for name in _ACTIVE_SPEEDS))
    if gauges["up"] and width and speeds:
        gauges |= rate_gauges(int(width[1]), nominal(max(map(float, speeds))))
    return gauges


def parse_nodeinfo(text: str) -> tuple[int, int] | None:
    """Return the GUID of the node that answered, and the port by which the query came in."""
    match = _NODE_INFO.search(text)
    return (int(match[1], 16), int(match[2])) if match else None


def parse_sminfo(text: str) -> Manager | None:
    if not (match := _SMINFO.search(text)):
        return None
    state = list(ManagerState)[int(match[4])]
    return Manager(int(match[2], 16), int(match[1]), int(match[3]), state)


def parse_manager_lids(text: str) -> set[int]:
    return set(map(int, _LID.findall(text.partition("IsSMdisabled")[0])))


def parse_manager_lid(text: str) -> int:
    """Return the LID of a port's manager, from `smpquery portinfo`. 0 means none."""
    match = _MANAGER_LID.search(text)
    return int(match[1]) if match else 0
