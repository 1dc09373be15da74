"""The topology table: one cable a row."""

import csv
import io
from collections.abc import Iterable, Iterator

from fabwatch.formats.tables import rows
from fabwatch.formats.tables.cell_text import SPEED, port_name
from fabwatch.formats.tables.columns import ParsedTable
from fabwatch.model.topology import Link, Medium, Node, Port, Role, Tier, Topology, port_from_name

REQUIRED = ("node_a", "port_a", "node_b", "port_b")
OPTIONAL = ("role_a", "role_b", "speed_gbps", "tier", "medium", "cable", "rack_a", "rack_b")


def parse_topology(table: ParsedTable) -> Topology:
    nodes: dict[str, Node] = {}
    ends = []
    for side in "ab":
        names = rows.required(table, f"node_{side}")
        ports = rows.required(table, f"port_{side}", port_name)
        ends.append(list(map(port_from_name, names, ports)))
        roles, racks = rows.choices(table, f"role_{side}", Role), rows.names(table, f"rack_{side}")
        for name, role, rack in zip(names, roles, racks, strict=True):
            known = nodes.get(name, Node(name))
            nodes[name] = Node(name, known.role or role, known.rack or rack)
    listed = map(
        Link,
        *ends,
        rows.numbers(table, "speed_gbps", 0.001, 1e6, SPEED),
        rows.choices(table, "tier", Tier),
        rows.choices(table, "medium", Medium),
        rows.names(table, "cable"),
    )
    links = []
    cabled: dict[Port, tuple[Port, int]] = {}
    for line, link in zip(table.lines.tolist(), listed, strict=True):
        if link.a == link.b:
            raise table.origin.error(f"{link.a} is cabled to itself", line)
        both_ways = (link.a, link.b), (link.b, link.a)
        taken = [end for end, far in both_ways if end in cabled and cabled[end][0] != far]
        if taken:  # Real plans have such conflicts, so skip the row and keep the rest.
            other, where = cabled[taken[0]]
            table.skip(line, f"{taken[0]} is cabled to {other} on {table.origin.place(where)}")
        elif link.a not in cabled:  # Plans often list each cable from both ends.
            cabled[link.a], cabled[link.b] = (link.b, line), (link.a, line)
            links.append(link)
    table.warnings.extend(_case_conflicts(nodes))
    return Topology(tuple(nodes.values()), tuple(links))


def _case_conflicts(names: Iterable[str]) -> Iterator[str]:
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(name.lower(), name)) != name:
            yield f"{other} and {name} differ only in letter case, but count as two nodes"


def write_topology(topology: Topology) -> str:
    nodes = {node.name: node for node in topology.nodes}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((*REQUIRED, *OPTIONAL))
    for link in topology.links:
        a, b = nodes[link.a.node], nodes[link.b.node]
        speed = link.speed_gbps and f"{link.speed_gbps:g}"
        details = speed, link.tier, link.medium, link.cable
        cells = *link.a[:2], *link.b[:2], a.role, b.role, *details, a.rack, b.rack
        writer.writerow(rows.as_text(cell or "") for cell in cells)
    return text.getvalue()
