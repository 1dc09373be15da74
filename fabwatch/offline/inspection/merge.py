"""Joins what several tools or hosts printed into one reading."""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress

import numpy as np

from fabwatch.model.batch import MISSING, Batch, Counter
from fabwatch.model.topology import NO_DETAILS, Details, Link, Node, Port
from fabwatch.offline.inspection.contents import NOT_COMPARED, SOURCE, Contents
from fabwatch.offline.inspection.port_names import Directory, renamed
from fabwatch.util.arrays import Bools, Counts
from fabwatch.util.units import list_some

# A down port's reading omits these, so an earlier reading's would otherwise stand.
_ONLY_WHILE_UP = ("active", "speed_gbps", "lanes")


def merge_parts(parts: Sequence[Contents], warnings: list[str]) -> Contents:
    """Merge one file's parts by port. `analyze` compares each part with the same tool's."""
    warnings = list(dict.fromkeys(chain(*(each.warnings for each in parts), warnings)))
    if len(parts) == 1:
        return replace(parts[0], warnings=warnings)
    stated = max((x.taken_at for x in parts if x.taken_at), default=None)
    parts = [replace(x, taken_at=x.taken_at or stated) for x in _with_one_name(parts)]
    cabled = [x for x in parts if not x.format.endswith("topology")] or parts
    return Contents(
        "+".join(dict.fromkeys(each.format for each in parts)),
        joined_nodes(parts),
        joined_links(cabled),
        joined_values([*(each.values for each in parts if each.values), *_zeros(parts)]),
        list({job.key: job for each in parts for job in each.jobs}.values()),
        warnings + _read_twice(parts),
        stated,
        partial=any(x.partial for x in parts) and not any(x.complete for x in parts),
        names_hosts=any(each.names_hosts for each in parts),
        port_guids={port: guid for each in parts for port, guid in each.port_guids.items()},
        lids={port: lid for each in parts for port, lid in each.lids.items()},
        parts=parts,
    )


def _with_one_name(parts: Sequence[Contents]) -> list[Contents]:
    """Match ports by name, where a tool prints no GUID, and then by GUID and LID."""
    ports = [port for each in parts for port in each.ports]
    fullest = sorted(ports, key=lambda x: (x.guid is not None, x.number is not None))
    by_name = {port[:2]: port for port in fullest}
    named = [renamed(each, lambda x: x if x.guid else by_name[x[:2]]) for each in parts]
    directory = Directory(named)
    return [renamed(each, directory.find) for each in named]


def _zeros(parts: Sequence[Contents]) -> Iterator[Batch]:
    """Yield the zeros that ibqueryerrors implies for the cables that a scan beside it lists."""
    links = joined_links(each for each in parts if each.complete)
    ports = [port for link in links for port in (link.a, link.b)]
    for each in parts:
        if each.zeros and (checked := tuple(compress(ports, each.was_checked(ports)))):
            zero = np.zeros(len(checked), np.uint64)
            counters = {x.value: Counter(zero, x.scale) for x in each.zeros.counters}
            yield Batch(SOURCE, checked, 0, counters)


def _read_twice(parts: Sequence[Contents]) -> list[str]:
    runs = Tally(each.format for each in parts)
    readings = Tally(
        (each.format, port, name)
        for each in parts
        if (values := each.values) and runs[each.format] > 1
        for name, was_read in _was_read(values)
        for port in compress(values.ports, was_read)
    )
    ports = list(dict.fromkeys(str(port) for (_, port, _), times in readings.items() if times > 1))
    note = f"it holds several readings of {list_some(ports)}, {NOT_COMPARED}"
    return [note] if ports else []


def _was_read(values: Batch) -> Iterator[tuple[str, Bools]]:
    yield from ((name, counter.raw != MISSING) for name, counter in values.counters.items())
    yield from ((name, ~np.isnan(gauge)) for name, gauge in values.gauges.items())


def joined_nodes(parts: Iterable[Contents]) -> list[Node]:
    """A node with a role wins over the same one as a neighbour with none."""
    nodes: dict[str, Node] = {}
    for node in (node for each in parts for node in each.nodes):
        if node.name not in nodes or (node.role and not nodes[node.name].role):
            nodes[node.name] = node
    return list(nodes.values())


def joined_links(parts: Iterable[Contents]) -> list[Link]:
    """List each cable once, though both of its ends or several tools list it."""
    links = (link for each in parts for link in each.links)
    return list({frozenset(x.identity for x in link[:2]): link for link in links}.values())


def joined_values(batches: Sequence[Batch]) -> Batch | None:
    """Give each port one row, with its last gauges and its highest counts.

    Tools' counters differ in width and in when they were cleared, and none may hide errors.
    """
    ports: dict[str, Port] = {}
    for port in (port for batch in batches for port in batch.ports):
        ports.setdefault(port.identity, port)
    row_of = {identity: row for row, identity in enumerate(ports)}
    scales: dict[str, float] = {}
    for name, counter in (item for batch in batches for item in batch.counters.items()):
        scales[name] = min(counter.scale, scales.get(name, counter.scale))
    raw = {name: np.full(len(ports), MISSING) for name in scales}
    ceiling = {name: column.copy() for name, column in raw.items()}
    measured = dict.fromkeys(name for batch in batches for name in batch.gauges)
    gauges = {name: np.full(len(ports), np.nan, np.float32) for name in measured}
    details: dict[int, Details] = {}
    for batch in batches:
        rows = np.array([row_of[port.identity] for port in batch.ports], np.intp)
        for name, counter in batch.counters.items():
            new, top = _rescaled(counter, scales[name])
            old = raw[name][rows]
            wins = (new != MISSING) & ((old == MISSING) | (new > old))
            raw[name][rows[wins]], ceiling[name][rows[wins]] = new[wins], top[wins]
        if "up" in batch.gauges:
            for name in gauges.keys() & _ONLY_WHILE_UP:
                gauges[name][rows[batch.gauges["up"] == 0]] = np.nan
        for name, gauge in batch.gauges.items():
            gauges[name][rows] = np.where(np.isnan(gauge), gauges[name][rows], gauge)
        for row, each in batch.details.items():
            details[int(rows[row])] = each.over(details.get(int(rows[row]), NO_DETAILS))
    counters = {name: Counter(raw[name], scale, ceiling[name]) for name, scale in scales.items()}
    merged = Batch(SOURCE, tuple(ports.values()), 0, counters, gauges, details=details)
    return merged if ports else None


def _rescaled(counter: Counter, scale: float) -> tuple[Counts, Counts]:
    """Return a counter's values and ceilings in a finer unit."""
    factor = np.uint64(round(counter.scale / scale))
    ceiling = np.broadcast_to(np.asarray(counter.ceiling, np.uint64), counter.raw.shape)
    raw, top = (
        np.where(x > MISSING // factor, MISSING, x * factor) for x in (counter.raw, ceiling)
    )
    return raw, top
