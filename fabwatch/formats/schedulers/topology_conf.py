"""Slurm's topology.conf, as a tree of switches or as blocks, and `scontrol show topology`."""

import re
from collections.abc import Iterator

from fabwatch.formats import hostlist
from fabwatch.formats.text import at_line, without_prompts
from fabwatch.model.topology import Link, Node, Port, Role, Topology
from fabwatch.util.errors import ParseError

MARK = re.compile(r"^[ \t]*(?:Switch|Block)Name *=", re.IGNORECASE | re.MULTILINE)
_KEYS = {"switchname", "switches", "nodes", "linkspeed", "level", "blockname", "blocksizes"}


def parse_topology_conf(text: str) -> Topology:
    """Parse switches and blocks (as switches). Ports have no names, so each takes its far end's."""
    switches: dict[str, Node] = {}
    hosts: dict[str, Node] = {}
    children: dict[str, int] = {}
    links, statements = [], {number: _fields(line, number) for number, line in _statements(text)}
    hostlist.check_total(
        (f"line {number}", fields.get(key, ""))
        for number, fields in statements.items()
        for key in ("switches", "nodes")
    )
    for number, fields in statements.items():
        with at_line(number):
            below, members = (hostlist.expand(fields.get(key, "")) for key in ("switches", "nodes"))
            if below and "level" in fields:  # scontrol lists every host under an upper switch.
                members = ()
        if fields.keys() == {"blocksizes"}:
            continue
        name = fields.get("switchname") or fields.get("blockname")
        if not name or name in switches:
            raise ParseError("expected a SwitchName or BlockName that is not used yet", number)
        switches[name] = Node(name, Role.SWITCH)
        hosts |= {host: Node(host, Role.HOST) for host in members}
        children |= dict.fromkeys(below, number)
        links += [Link(Port(name, each), Port(each, name)) for each in (*below, *members)]
    for name, number in children.items():
        if name not in switches:
            raise ParseError(f"the switch {name} has no line of its own", number)
    return Topology((*switches.values(), *hosts.values()), tuple(links))


def _statements(text: str) -> Iterator[tuple[int, str]]:
    joined = ""
    for number, line in enumerate([*without_prompts(text).split("\n"), ""], 1):
        joined += line.partition("#")[0].rstrip()
        if joined.endswith("\\"):
            joined = joined[:-1]
        elif joined:
            yield number, joined
            joined = ""


def _fields(line: str, number: int) -> dict[str, str]:
    fields = {}
    for word in re.sub(r"(?:(?<!\s)\s++)?=\s*", "=", line).split():
        key, equals, value = word.partition("=")
        if not equals or key.lower() not in _KEYS:
            message = f"expected a key such as Nodes= or Switches=, got {word[:80]!r}"
            raise ParseError(message, number)
        fields[key.lower()] = value.strip('"')
    return fields
