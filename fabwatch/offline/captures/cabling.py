"""The cables that captures show, and those that have disappeared from them."""

from collections.abc import Iterator, Sequence

from fabwatch.model.topology import Link, Node, Port, Topology
from fabwatch.offline.captures.given import Saved
from fabwatch.runtime.files import Warn
from fabwatch.util.units import list_some, plural


def vanished(moment: Sequence[Saved], links: Sequence[Link]) -> set[Port]:
    """Find the cabled ports that a switch would have listed if they were up."""
    complete = {name for each in moment for name in each.contents.complete}
    if not complete:
        return set()
    listed = {x[:2] for each in moment if each.contents.complete for x in each.contents.ports}
    ends = {port[:2]: port for link in reversed(links) for port in (link.a, link.b)}
    return {port for name, port in ends.items() if port.node in complete and name not in listed}


def cabling_over_time(grouped: Sequence[Sequence[Saved]], warn: Warn) -> Iterator[Topology]:
    """Yield the cabling at each moment. A down cable stays until an end is seen elsewhere."""
    nodes: dict[str, Node] = {}
    by_end: dict[str, Link] = {}
    topology, moved = Topology((), ()), []
    for moment in grouped:
        for contents in (each.contents for each in moment):
            nodes |= {x.name: x for x in contents.nodes if _adds_to(nodes.get(x.name), x)}
            for link in (link._replace(speed_gbps=None) for link in contents.links):
                for old in {by_end[end] for end in _ends(link) if end in by_end}:
                    moved += [f"{old.a} ↔ {old.b}"] if _ends(old) != _ends(link) else []
                    for end in _ends(old):
                        del by_end[end]
                by_end |= dict.fromkeys(_ends(link), link)
        latest = Topology(tuple(nodes.values()), tuple(dict.fromkeys(by_end.values())))
        yield (topology := topology if latest == topology else latest)
    if moved:
        warn(
            f"{plural(len(moved), 'cable')} changed ends between snapshots: {list_some(moved)}."
            " With the earlier file as --topology, that counts as miswiring"
        )


def _adds_to(known: Node | None, node: Node) -> bool:
    return known is None or (known.role is None) or bool(node.chassis and not known.chassis)


def _ends(link: Link) -> set[str]:
    return {link.a.identity, link.b.identity}
