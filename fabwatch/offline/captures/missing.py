"""Finds ports that a capture leaves out, although an earlier capture or the plan has them."""

from collections.abc import Iterator, Sequence

from fabwatch.engine.detectors.vanished import Missing
from fabwatch.model.topology import Link, Port, Role
from fabwatch.model.wiring import name_pattern
from fabwatch.offline.captures.input_files import Capture
from fabwatch.offline.captures.timing import CaptureScope
from fabwatch.offline.inspection.contents import Contents
from fabwatch.offline.verdict import gaps_among

_LIST_EVERY_ADAPTER = ("ibstat", "ibstatus", "sysfs")

_Name = tuple[str, str]


def missing_over_time(moments: Sequence[Sequence[Capture]]) -> Iterator[list[Missing]]:
    """Yield each moment's missing ports: those that their tool listed before, and now omits."""
    earlier: list[tuple[CaptureScope, dict[_Name, Port]]] = []
    missing: dict[tuple[tuple[str, str], _Name], Missing] = {}
    for moment in moments:
        scopes = [
            (CaptureScope.from_capture(each), each)
            for each in moment
            if _lists_every_port(each.contents)
        ]
        listed = {(scope.source, x[:2]) for scope, each in scopes for x in each.contents.ports}
        answering = {(source, node) for source, (node, _) in listed}
        for scope, each in scopes:
            expected = _in_use(each.contents)
            for ports in (ports for old, ports in earlier if scope.repeats(old)):
                for name, port in ports.items():
                    if (key := (scope.source, name)) not in listed:
                        expected[name], before = port, missing.get(key)
                        answers = (scope.source, port.node) in answering
                        first = before or Missing(port, each.time, str(each.path), answers)
                        missing[key] = first._replace(node_answers=answers)
            earlier = [(old, ports) for old, ports in earlier if not scope.repeats(old)]
            earlier.append((scope, expected))
        missing = {key: each for key, each in missing.items() if key not in listed}
        yield list(missing.values())


def _lists_every_port(contents: Contents) -> bool:
    """Whether a port that a capture omits is missing. In a scan or a failed run, it may not be."""
    failed = gaps_among(contents.warnings) and not contents.names_hosts
    return not (contents.partial or contents.complete or failed)


def _in_use(contents: Contents) -> dict[_Name, Port]:
    """Return a capture's ports, except those that are down and containers' interfaces."""
    cabled = {link.a for link in contents.links}
    if not (values := contents.values):
        return {port[:2]: port for port in cabled}
    hosts = {node.name for node in contents.nodes if node.role is Role.HOST}
    up = values.gauges["up"].tolist() if "up" in values.gauges else [1] * len(values.ports)
    return {
        port[:2]: port
        for port, is_up in zip(values.ports, up, strict=True)
        if is_up != 0 and (port in cabled or port.node not in hosts or port.is_host_device)
    }


def unlisted_adapters(contents: Contents, links: Sequence[Link]) -> set[Port]:
    """The cabled adapters that a host's own list of its adapters lacks."""
    # With one name only, the tool may have been asked about one adapter.
    if contents.format not in _LIST_EVERY_ADAPTER or len({x.port for x in contents.ports}) < 2:
        return set()
    listed = {port[:2] for port in contents.ports}
    kinds = {(node, name_pattern(name)) for node, name in listed}
    ends = (port for link in links for port in (link.a, link.b))
    return {x for x in ends if (x.node, name_pattern(x.port)) in kinds and x[:2] not in listed}
