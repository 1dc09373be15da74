"""The topology table: one cable a row."""

from fabwatch.formats import rows
from fabwatch.formats.table import Table
from fabwatch.model.errors import ParseError
from fabwatch.model.topology import Link, Medium, Node, Port, Role, Tier, Topology

REQUIRED = ("node_a", "port_a", "node_b", "port_b")
OPTIONAL = ("role_a", "role_b", "speed_gbps", "tier", "medium", "cable", "rack_a", "rack_b")


def parse_topology(table: Table) -> Topology:
    nodes: dict[str, Node] = {}
    ends = []
    for side in "ab":
        names = rows.required(table, f"node_{side}")
        ends.append(list(map(Port, names, rows.required(table, f"port_{side}"))))
        roles, racks = rows.choices(table, f"role_{side}", Role), rows.texts(table, f"rack_{side}")
        for name, role, rack in zip(names, roles, racks, strict=True):
            known = nodes.get(name, Node(name))
            nodes[name] = Node(name, known.role or role, known.rack or rack)
    listed = map(
        Link,
        *ends,
        rows.numbers(table, "speed_gbps", 0.001, 1e6),
        rows.choices(table, "tier", Tier),
        rows.choices(table, "medium", Medium),
        rows.texts(table, "cable"),
    )
    links = []
    cabled: dict[Port, tuple[Port, int]] = {}
    for line, link in zip(table.lines.tolist(), listed, strict=True):
        if link.a == link.b:
            raise ParseError(f"{link.a} is cabled to itself", line)
        for end, far in ((link.a, link.b), (link.b, link.a)):
            if end in cabled and cabled[end][0] != far:
                other, where = cabled[end]
                raise ParseError(f"{end} is already cabled to {other} on line {where}", line)
        if link.a not in cabled:  # Plans often list each cable from both ends.
            cabled[link.a], cabled[link.b] = (link.b, line), (link.a, line)
            links.append(link)
    return Topology(tuple(nodes.values()), tuple(links))
