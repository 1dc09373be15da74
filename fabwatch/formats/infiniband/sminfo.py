"""The output of `sminfo`, and of `saquery -s`, which lists the ports that run a manager."""

import re

from fabwatch.model.subnet import Manager, ManagerState

_SMINFO = re.compile(
    r"sm lid (\d{1,5}) sm guid 0x([0-9a-fA-F]{1,16}),.* priority (\d{1,2}) state ([0-3])\b"
)
_PORT_LIDS = re.compile(r"\bLid:\.+(\d{1,5})\s+SMLid:\.+(\d{1,5})\b")
_LID = re.compile(r"EndPortLid\.+(\d{1,5})\b")


def parse_sminfo(text: str) -> Manager | None:
    if not (match := _SMINFO.search(text)):
        return None
    state = list(ManagerState)[int(match[4])]
    return Manager(int(match[2], 16), int(match[1]), int(match[3]), state)


def parse_manager_lids(text: str) -> set[int]:
    return set(map(int, _LID.findall(text.partition("IsSMdisabled")[0])))


def parse_port_lids(text: str) -> tuple[int, int]:
    """Return a port's LID and its manager's, from `smpquery portinfo`. 0 means none."""
    match = _PORT_LIDS.search(text)
    return (int(match[1]), int(match[2])) if match else (0, 0)
