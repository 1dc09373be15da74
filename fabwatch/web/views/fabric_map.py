"""The map: a cell for each node or, in a large tier, for a run of nodes, and a few lines.

Nodes are ordered by tier, then by rack or by the stem of their names.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fabwatch.model.finding import Severity, Subject
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Node
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Floats, Indices
from fabwatch.util.errors import NotFoundError
from fabwatch.util.units import rounded
from fabwatch.web.answers import find_incident
from fabwatch.web.requests import MapQuery
from fabwatch.web.views.incidents import brief, ports_at_fault
from fabwatch.web.views.lists import find_node, natural
from fabwatch.web.views.states import is_read, measures

MAX_CELLS, MAX_LINES = 800, 400  # Cells in one tier, and lines in the whole map.

_TIERS = ("Hosts", "Leaf switches", "Spine switches", "Core switches", "Switches further out")
_UNPLACED = "Switches with no known path to a host"
_MAX_BLOCKS = 80
# A cell with several of these states shows the latest in this list.
_HEALTH = ("ok", "ignored", "partly", "unread", "info", "down", "affected", "warning", "critical")
_MAX_INCIDENTS = 12  # More lines would hide the cells.


class Tier(NamedTuple):
    name: str
    nodes: Indices
    blocks: list[str]  # For each node, the caption that it stands under. Empty for none.


_cache: WeakKeyDictionary[Wiring, list[Tier]] = WeakKeyDictionary()


def tiers(wiring: Wiring) -> list[Tier]:
    """Group the nodes by tier, the farthest from the hosts first."""
    if wiring not in _cache:
        levels = np.minimum(wiring.levels, len(_TIERS) - 1)
        present = np.bincount(wiring.node_of[wiring.current], minlength=len(levels)) > 0
        _cache[wiring] = [
            _tier(wiring, _TIERS[level] if level >= 0 else _UNPLACED, present & (levels == level))
            for level in np.unique(levels[present])[::-1].tolist()
        ]
    return _cache[wiring]


def _tier(wiring: Wiring, name: str, members: Bools) -> Tier:
    indices = np.flatnonzero(members).tolist()
    nodes = [wiring.nodes[index] for index in indices]
    blocks = [""] * len(nodes)
    for caption in (lambda node: node.chassis or node.rack or "", _stem):
        captions = [caption(node) for node in nodes]
        if 1 < len(set(captions)) <= min(_MAX_BLOCKS, len(nodes) / 2):
            blocks = captions
            break
    order = sorted(range(len(nodes)), key=lambda x: (natural(blocks[x]), natural(nodes[x].name)))
    return Tier(name, np.array(indices, np.intp)[order], [blocks[x] for x in order])


def _stem(node: Node) -> str:
    return "unnamed" if node.nameless else node.name.rstrip("0123456789").rstrip("-_")


def fabric_map(snapshot: Snapshot, query: MapQuery) -> dict[str, Any]:
    wiring, visible = snapshot.wiring, tiers(snapshot.wiring)
    cell_of = _cells(visible, len(wiring.nodes))
    if query.cell is not None:
        visible = _within(visible, cell_of == query.cell)
        cell_of = _cells(visible, len(wiring.nodes))
    count, at = int(cell_of.max(initial=-1)) + 1, cell_of[wiring.node_of]

    def worst(column: Floats | None) -> list[float | None]:
        result = np.full(count + 1, np.nan, np.float32)  # The last takes what is not shown.
        if column is not None:
            np.fmax.at(result, np.where(wiring.current, at, -1), column)
        return [rounded(value) for value in result[:-1].tolist()]

    health = np.zeros(count + 1, np.intp)
    np.maximum.at(health, cell_of, _health(snapshot))
    columns: dict[str, list[Any]] = {
        "health": [_HEALTH[level] for level in health[:-1]],
        **{name: worst(column) for name, column in measures(snapshot).items()},
    }
    chosen = find_incident(snapshot, query.incident)
    lines = {
        (int(at[port]), int(at[wiring.far[port]]), kind): None
        for port, kind in islice(_lines(snapshot, query, chosen), MAX_LINES)
    }
    drawable = (each for each in snapshot.incidents if each.ports)
    return {
        "tiers": [
            {
                "name": tier.name,
                "nodes": len(tier.nodes),
                "cells": [
                    cell | {name: values[cell["id"]] for name, values in columns.items()}
                    for cell in _describe_cells(snapshot, tier, cell_of)
                ],
            }
            for tier in visible
        ],
        "lines": [{"from": a, "to": b, "kind": kind} for a, b, kind in lines if min(a, b) >= 0],
        "incident": chosen and brief(chosen) | {"victims": len(_victims(chosen))},
        "incidents": [brief(each) for each in islice(drawable, _MAX_INCIDENTS)],
    }


def _run_length(tier: Tier) -> int:
    return math.ceil(len(tier.nodes) / MAX_CELLS)


def _cells(visible: list[Tier], nodes: int) -> Indices:
    """Return each node's cell, or -1 for a node that is not shown."""
    cell_of, first = np.full(nodes, -1, np.intp), 0
    for tier in visible:
        cell_of[tier.nodes] = first + np.arange(len(tier.nodes)) // _run_length(tier)
        first = int(cell_of[tier.nodes[-1]]) + 1
    return cell_of


def _within(whole: list[Tier], wanted: Bools) -> list[Tier]:
    for tier in whole:
        if (places := np.flatnonzero(wanted[tier.nodes])).size:
            return [Tier(tier.name, tier.nodes[places], [tier.blocks[x] for x in places])]
    raise NotFoundError("the map has no such cell")


def _describe_cells(snapshot: Snapshot, tier: Tier, cell_of: Indices) -> Iterator[dict[str, Any]]:
    length = _run_length(tier)
    for start in range(0, len(tier.nodes), length):
        run = tier.nodes[start : start + length]
        first, last = (snapshot.wiring.nodes[run[end]].name for end in (0, -1))
        yield {
            "id": int(cell_of[run[0]]),
            "node": first if len(run) == 1 else None,
            "label": first if len(run) == 1 else f"{first} to {last}",
            "block": tier.blocks[start],
        }


def _health(snapshot: Snapshot) -> Indices:
    """Return each node's index in _HEALTH. A link that is read at one end counts for both."""
    wiring = snapshot.wiring
    health = np.full(len(wiring.nodes), _HEALTH.index("unread"))
    health[wiring.node_of[is_read(snapshot)]] = _HEALTH.index("ok")
    unseen = wiring.node_of[snapshot.unseen_ports]
    health[unseen] = np.maximum(health[unseen], _HEALTH.index("partly"))
    faults, ignored = list(ports_at_fault(snapshot.incidents)), snapshot.ignored.tolist()
    unfiled = set(snapshot.down_links).difference(ignored, (port for port, _ in faults))
    marks = [(port, "down") for link in unfiled for port in wiring.ends(link)]
    marks += [(port, "ignored") for port in ignored]
    marks += [(port, "affected") for each in snapshot.incidents for port in _victims(each)]
    for port, incident in faults:
        if not _is_bystander(snapshot, port, incident.lead.subject):
            marks.append((port, incident.severity))
        elif incident.severity is not Severity.INFO:
            marks.append((port, "affected"))
    if marks:
        ports, states = zip(*marks, strict=True)
        np.maximum.at(health, wiring.node_of[list(ports)], [_HEALTH.index(x) for x in states])
    return health


def _is_bystander(snapshot: Snapshot, port: int, subject: Subject) -> bool:
    """Whether the fault is in another node, or in a part of one, at the far end of this link."""
    node = snapshot.wiring.ports[port].node
    if subject.type in ("module", "board"):  # Their names end with their node's.
        return not str(subject.name).endswith(f" {node}")
    return subject.type == "node" and not f"{subject.name} ".startswith(f"{node} ")


def _victims(incident: Incident) -> list[int]:
    trees = (each for each in incident.findings if each.kind is Kind.CONGESTION)
    return [port for tree in trees for port in tree.affected_ports]


def _lines(
    snapshot: Snapshot, query: MapQuery, chosen: Incident | None
) -> Iterator[tuple[int, str]]:
    """Yield the lines to draw, from a port to its peer. A victim's follows its stalled traffic."""
    wiring = snapshot.wiring
    if query.node is not None:
        faults = dict(reversed(list(ports_at_fault(snapshot.incidents))))
        for port in wiring.ports_of(find_node(wiring, query.node)).tolist():
            yield port, faults[port].severity if port in faults else "link"
        return
    urgent = (each for each in snapshot.incidents if each.severity is not Severity.INFO)
    for port, incident in ports_at_fault([chosen] if chosen else islice(urgent, _MAX_INCIDENTS)):
        yield int(wiring.link_of[port]), incident.severity
    if chosen:
        yield from ((port, "stalled") for port in _victims(chosen))
