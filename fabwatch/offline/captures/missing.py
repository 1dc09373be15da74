"""Finds ports that a capture leaves out, although an earlier capture or the plan has them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fabwatch.engine.ingest.port_index import is_adapter
from fabwatch.engine.step import Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb, at_port
from fabwatch.model.topology import Link, Port, Role
from fabwatch.model.wiring import name_pattern
from fabwatch.offline.captures.input_files import Capture
from fabwatch.offline.captures.timing import CaptureScope
from fabwatch.offline.inspection.contents import Contents
from fabwatch.offline.verdict import gaps_among
from fabwatch.util.units import list_some, plural

_LIST_EVERY_ADAPTER = ("ibstat", "ibstatus", "sysfs")

_Name = tuple[str, str]


class Missing(NamedTuple):
    port: Port
    since: float
    path: Path  # The first snapshot that lacks it.
    node_answers: bool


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
                        first = before or Missing(port, each.time, each.path, answers)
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
        if is_up != 0 and (port in cabled or port.node not in hosts or is_adapter(port))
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


def findings(step: Step, missing: Sequence[Missing], known: Sequence[Finding]) -> list[Finding]:
    """Make a finding for each device that no `known` finding has down, and one for whole nodes."""
    wiring = step.wiring
    index = {port[:2]: at for at, port in enumerate(wiring.ports)}

    def device(port: int) -> tuple[str, str]:
        node, name = wiring.ports[wiring.ends(port)[0]][:2]
        return node, name.partition("/")[0] if wiring.inside_host[port] else name

    down = {device(x.ports[0]) for x in known if x.kind is Kind.LINK_DOWN}
    devices: dict[tuple[str, str], dict[int, Missing]] = {}
    unread: dict[int, Missing] = {}
    for each in missing:
        if (port := index.get(each.port[:2])) is not None and device(port) not in down:
            (devices.setdefault(device(port), {}) if each.node_answers else unread)[port] = each
    found = [_missing_device(step, name, ports) for name, ports in devices.items()]
    unread = {port: each for port, each in unread.items() if device(port) not in devices}
    return [*found, *([_unread_nodes(unread)] if unread else [])]


def _missing_device(step: Step, device: tuple[str, str], ports: Mapping[int, Missing]) -> Finding:
    wiring, (port, first) = step.wiring, next(iter(ports.items()))
    links = tuple(dict.fromkeys(wiring.link_of.item(each) for each in ports))
    name = (
        wiring.link_name(port) if len(links) == 1 else f"{len(links)} links of {':'.join(device)}"
    )
    cause = "The link is down, and the tool leaves it out."
    verb = Verb.CHECK_CABLE
    if wiring.on_host[port] and is_adapter(first.port):
        cause = "The device has fallen off the PCIe bus, lost its driver, or been removed."
        verb = Verb.CHECK_DEVICE
    return Finding(
        kind=Kind.LINK_DOWN,
        severity=Severity.WARNING,
        subject=step.subject(port),
        ports=wiring.ends(port),
        began_at=first.since,
        summary=f"{name} went missing: an earlier snapshot has what {first.path} lacks",
        cause=f"{cause} Or the later command asked about fewer ports.",
        remedies=at_port(wiring, port, verb),
        evidence={"state": "missing", "links": len(links)},
        harm=TrafficEffect(links, first.since, capacity_lost=Range.exactly(1), down=True),
    )


def _unread_nodes(ports: Mapping[int, Missing]) -> Finding:
    names = sorted({each.port.node for each in ports.values()})
    return Finding(
        kind=Kind.SOURCE_DOWN,
        severity=Severity.INFO,
        subject=Subject("source", "missing nodes"),
        ports=(),
        affected_ports=tuple(ports),
        began_at=min(each.since for each in ports.values()),
        summary=f"A later snapshot lacks {plural(len(names), 'node')}: {list_some(names)}",
        cause="They were off or out of reach, or the later command left them out.",
        remedies=(Remedy(Verb.CAPTURE_NODES),),
        evidence={"nodes": len(names)},
    )
