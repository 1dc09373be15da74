"""Parses the plain text of `lldpctl` and `lldpcli show neighbors` into their JSON's shape."""

import re
from collections.abc import Iterator
from typing import Any

from fabwatch.util.errors import ParseError

_TITLE = re.compile(r"^[ \t]*LLDP neighbors:[ \t]*\r?\n[ \t]*-{20}", re.MULTILINE)
# An alias may come between the name and the protocol.
_INTERFACE = re.compile(r"^([ \t]*)Interface: +([^\s,]+),.* via: (\w+)", re.MULTILINE)
_SECTIONS = {"Chassis": "chassis", "Port": "port", "LLDP-MED": None}
_FIELD_INDENT = 4  # Lines that are indented further continue a description.


def recognise(text: str) -> bool:
    return bool(_TITLE.search(text) or _INTERFACE.search(text))


def interfaces(text: str) -> Iterator[tuple[str, dict[str, Any], int]]:
    """Yield each neighbour's local interface, its fields, and its first line number."""
    lines = enumerate(text.split("\n"), 1)
    for first, line in lines:
        if start := _INTERFACE.match(line):
            heard = _block(lines, len(start[1]) + _FIELD_INDENT, first)
            yield start[2], heard | {"via": start[3]}, first
        elif line.lstrip().startswith(("Interface:", "ChassisID:")):
            raise ParseError("expected a neighbour, as in 'Interface: eth0, via: LLDP'", first)


def _block(lines: Iterator[tuple[int, str]], deepest: int, first: int) -> dict[str, Any]:
    heard: dict[str, Any] = {"chassis": {"capability": []}, "port": {}}
    section = None
    for _, line in lines:
        if len(line) - len(line.lstrip()) > deepest:
            continue
        key, _, value = (each.strip() for each in line.partition(":"))
        if key.startswith("-" * 20):
            return heard
        if key == "Interface":
            break
        section = _SECTIONS.get(key, section)
        if section and key in ("ChassisID", "PortID"):
            kind, _, name = value.partition(" ")
            heard[section]["id"] = {"type": kind, "value": name}
        elif section and key in ("SysName", "PortDescr"):
            heard[section]["name" if key == "SysName" else "descr"] = value
        elif section == "chassis" and key == "Capability":
            role, _, state = value.partition(", ")
            heard[section]["capability"].append({"type": role, "enabled": state == "on"})
    raise ParseError("no line of dashes ends this neighbour; is the file cut off?", first)
