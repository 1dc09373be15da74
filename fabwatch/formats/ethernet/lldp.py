"""The output of `lldpctl`: plain, `-f json` and `-f json0`.

In `json`, one item is an object and several are a list, and an item with a name is nested under it.
In `json0`, everything is a list of objects.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fabwatch.formats.json_document import parse_json
from fabwatch.model.topology import Link, Node, Port, Role, Topology, port_from_name
from fabwatch.util.errors import ParseError
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import list_some

_STARTS = re.compile(r'"lldp"\s*:\s*(\[\s*)?\{')
INTERFACE_NAME = re.compile(r"[A-Za-z][A-Za-z-]*\d[\w/:.-]*")

_Object = dict[str, Any]
_TITLE = re.compile(r"^[ \t]*LLDP neighbors:[ \t]*\r?\n[ \t]*-{20}", re.MULTILINE)
# An alias may come between the name and the protocol.
_INTERFACE = re.compile(r"^([ \t]*)Interface: +([^\s,]+),.* via: (\w+)", re.MULTILINE)
_SECTIONS = {"Chassis": "chassis", "Port": "port", "LLDP-MED": None}
_FIELD_INDENT = 4  # Lines that are indented further continue a description.


class Neighbour(NamedTuple):
    node: str  # The short system name, or the chassis id if there is none.
    port: str
    is_switch: bool


def recognise(text: str) -> bool:
    return bool(re.search(r"^[ \t]*\{", text, re.MULTILINE) and _STARTS.search(text))


def parse_lldp(text: str, warn: Callable[[str], None] = lambda _: None) -> dict[str, Neighbour]:
    """Return the neighbour on each local interface, skipping those that are ambiguous."""
    document = parse_json(text)
    if not isinstance(document, dict) or "lldp" not in document:
        raise ParseError("no 'lldp' key: this is not the output of lldpctl -f json")
    interfaces = _named(_first(document, "lldp"), "interface", "chassis")
    return _best_neighbours(((name, interface, None) for name, interface in interfaces), warn)


def parse_plain_lldp(
    text: str, warn: Callable[[str], None] = lambda _: None
) -> dict[str, Neighbour]:
    return _best_neighbours(_plain_interfaces(text), warn)


def _best_neighbours(
    interfaces: Iterable[tuple[str, _Object, int | None]], warn: Callable[[str], None]
) -> dict[str, Neighbour]:
    found: dict[str, dict[Neighbour, tuple[bool, bool]]] = {}
    for name, interface, line in interfaces:
        if not name:
            raise ParseError("an interface has no name")
        neighbour = _neighbour(name, interface, line)
        # Virtual machines and adapter firmware also send LLDP, and CDP repeats it under other
        # names. So prefer switches, and then LLDP.
        rank = neighbour.is_switch, interface.get("via", "LLDP") == "LLDP"
        ranks = found.setdefault(name, {})
        ranks[neighbour] = max(rank, ranks.get(neighbour, rank))
    neighbours = {}
    for name, ranks in found.items():
        best = [each for each, rank in ranks.items() if rank == max(ranks.values())]
        if len(best) == 1:
            neighbours[name] = best[0]
        else:
            warn(
                f"skipped {name}, which has several neighbours: "
                f"{list_some([f'{x.node}:{x.port}' for x in best])}"
            )
    return neighbours


def cabling(host: str, neighbours: Mapping[str, Neighbour]) -> Topology:
    """Build a host's cabling from its neighbours, which are keyed by local port name."""
    nodes = {
        x.node: Node(x.node, Role.SWITCH if x.is_switch else None) for x in neighbours.values()
    }
    links = (
        Link(port_from_name(host, name), (Port if x.is_switch else port_from_name)(x.node, x.port))
        for name, x in neighbours.items()
    )
    return Topology(tuple((nodes | {host: Node(host, Role.HOST)}).values()), tuple(links))


def _neighbour(name: str, interface: _Object, line: int | None) -> Neighbour:
    system, chassis = next(_named(interface, "chassis", "id"), ("", {}))
    node = short_host(system) or _text(chassis, "id")
    port = _port_name(_first(interface, "port"))
    if not node or not port:
        raise ParseError(f"the neighbour on {name} has no {'port' if node else 'chassis'} id", line)
    roles = [x.get("type") for x in _items(chassis, "capability") if x.get("enabled") is True]
    return Neighbour(node, port, not roles or "Bridge" in roles or "Router" in roles)


def _port_name(port: _Object) -> str:
    """Return the port id or, if that is an address or index, a name-like description."""
    given, description = _text(port, "id"), _text(port, "descr")
    kind = _first(port, "id").get("type")
    opaque = kind in ("mac", "ip", "unhandled") or (kind == "local" and given.isdecimal())
    return description if opaque and INTERFACE_NAME.fullmatch(description) else given


def _named(parent: _Object, key: str, field: str) -> Iterator[tuple[str, _Object]]:
    """Yield the items under a key with their names. `field` is a key that every item has."""
    for item in _items(parent, key):
        if all(isinstance(inner, dict) and field in inner for inner in item.values()):
            yield from item.items()
        else:
            yield _text(item, "name"), item


def _items(parent: _Object, key: str) -> list[_Object]:
    found = parent.get(key, [])
    items = found if isinstance(found, list) else [found]
    if not all(isinstance(item, dict | str) for item in items):
        raise ParseError(f"{key}: expected an object, or a list of them")
    return [item if isinstance(item, dict) else {"value": item} for item in items]


def _first(parent: _Object, key: str) -> _Object:
    return next(iter(_items(parent, key)), {})


def _text(parent: _Object, key: str) -> str:
    return " ".join(str(_first(parent, key).get("value", "")).split())


def recognise_plain(text: str) -> bool:
    return bool(_TITLE.search(text) or _INTERFACE.search(text))


def _plain_interfaces(text: str) -> Iterator[tuple[str, dict[str, Any], int]]:
    """Yield each neighbour's local interface, its fields, and its first line number."""
    lines = enumerate(text.split("\n"), 1)
    for first, line in lines:
        if start := _INTERFACE.match(line):
            found = _block(lines, len(start[1]) + _FIELD_INDENT, first)
            yield start[2], found | {"via": start[3]}, first
        elif line.lstrip().startswith(("Interface:", "ChassisID:")):
            raise ParseError("expected a neighbour, as in 'Interface: eth0, via: LLDP'", first)


def _block(lines: Iterator[tuple[int, str]], deepest: int, first: int) -> dict[str, Any]:
    found: dict[str, Any] = {"chassis": {"capability": []}, "port": {}}
    section = None
    for _, line in lines:
        if len(line) - len(line.lstrip()) > deepest:
            continue
        key, _, value = (each.strip() for each in line.partition(":"))
        if key.startswith("-" * 20):
            return found
        if key == "Interface":
            break
        section = _SECTIONS.get(key, section)
        if section and key in ("ChassisID", "PortID"):
            kind, _, name = value.partition(" ")
            found[section]["id"] = {"type": kind, "value": name}
        elif section and key in ("SysName", "PortDescr"):
            found[section]["name" if key == "SysName" else "descr"] = value
        elif section == "chassis" and key == "Capability":
            role, _, state = value.partition(", ")
            found[section]["capability"].append({"type": role, "enabled": state == "on"})
    raise ParseError("no line of dashes ends this neighbour; is the file cut off?", first)
