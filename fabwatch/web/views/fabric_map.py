"""The map: a cell for each node or, in a large tier, for a run of nodes, and a few lines.

Nodes are ordered by tier, then by rack or by the stem of their names.
"""

import math
from collections.abc import Iterator
from itertools import chain, groupby, islice, pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fabwatch.model.finding import Severity, Subject
from fabwatch.model.incident import Incident, IncidentJson
from fabwatch.model.kinds import Kind
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Node
from fabwatch.model.wiring import Wiring
from fabwatch.store.records import Records
from fabwatch.util.arrays import Bools, Floats, Indices
from fabwatch.util.errors import NotFoundError
from fabwatch.util.units import rounded
from fabwatch.web import answers
from fabwatch.web.requests import MapQuery
from fabwatch.web.views.incidents import brief, ports_at_fault
from fabwatch.web.views.lists import find_node, natural
from fabwatch.web.views.states import is_read, measures

MAX_CELLS, MAX_LINES = 800, 400  # Cells in one tier, and lines of an incident or a node.

_TIERS = ("Hosts", "Leaf switches", "Spine switches", "Core switches", "Switches further out")
_UNPLACED = "Switches with no known path to a host"
_MAX_BLOCKS = 80
# A cell with several of these states shows the latest in this list.
_HEALTH = ("ok", "ignored", "partly", "unread", "info", "down", "affected", "warning", "critical")
_FAULTY, _MAX_FAULTY = _HEALTH.index("down"), 12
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


def fabric_map(
    snapshot: Snapshot, query: MapQuery, records: Records | None = None
) -> dict[str, Any]:
    wiring, of_nodes = snapshot.wiring, _health(snapshot)
    visible = _visible(snapshot, query, of_nodes)
    cell_of = _cells(visible, len(wiring.nodes))
    count, at = int(cell_of.max(initial=-1)) + 1, cell_of[wiring.node_of]

    def worst(column: Floats | None) -> list[float | None]:
        result = np.full(count + 1, np.nan, np.float32)  # The last takes what is not shown.
        if column is not None:
            np.fmax.at(result, np.where(wiring.current, at, -1), column)
        return [rounded(value) for value in result[:-1].tolist()]

    health = np.zeros(count + 1, np.intp)
    np.maximum.at(health, cell_of, of_nodes)
    columns: dict[str, list[Any]] = {
        "health": [_HEALTH[level] for level in health[:-1]],
        **{name: worst(column) for name, column in measures(snapshot).items()},
    }
    node = None if query.node is None else find_node(wiring, query.node)
    chosen = _chosen(snapshot, query.incident, node, records)
    lines = {
        (int(at[port]), int(at[wiring.far[port]]), kind): None
        for port, kind in chain(
            islice(_incident_lines(snapshot, chosen, node is None), MAX_LINES),
            islice(_node_lines(snapshot, node), MAX_LINES),
        )
    }
    faulty = np.flatnonzero((of_nodes >= _FAULTY) & (cell_of >= 0))
    first = faulty[np.argsort(-of_nodes[faulty], kind="stable")[:_MAX_FAULTY]].tolist()
    victims = len(_victims(chosen)) if isinstance(chosen, Incident) else 0
    drawable = [each for each in snapshot.incidents if each.ports]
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
        "node": None
        if node is None
        else {"name": wiring.nodes[node].name, "cell": int(cell_of[node])},
        "faulty": [{"label": wiring.nodes[x].name, "health": _HEALTH[of_nodes[x]]} for x in first],
        "faulty_total": len(faulty),
        "incident": chosen and brief(chosen) | {"victims": victims},
        "incidents": [brief(each) for each in drawable[:_MAX_INCIDENTS]],
        "incidents_total": len(drawable),
    }


def _visible(snapshot: Snapshot, query: MapQuery, health: Indices) -> list[Tier]:
    """Narrow the map to a rack or to the faulty nodes, and then to one of its cells."""
    visible = tiers(snapshot.wiring)
    if query.rack is not None:
        wanted = np.array([query.rack in (x.rack, x.chassis) for x in snapshot.wiring.nodes], bool)
        if not (visible := _within(visible, wanted)):
            raise NotFoundError(f"no switch or host is in a rack or chassis named {query.rack!r}")
    if query.faulty:
        visible = _within(visible, health >= _FAULTY)
    if query.cell is not None and not (
        visible := _within(visible, _cells(visible, len(health)) == query.cell)
    ):
        raise NotFoundError("the map has no such cell")
    return visible


def _starts(tier: Tier) -> Bools:
    """Mark the nodes that begin a cell. No cell has nodes from under two captions."""
    sizes = [len(list(block)) for _, block in groupby(tier.blocks)]
    length = 1 if sum(sizes) <= MAX_CELLS else math.ceil(sum(sizes) / (MAX_CELLS - len(sizes)))
    return np.concatenate([np.arange(size) % length == 0 for size in sizes])


def _cells(visible: list[Tier], nodes: int) -> Indices:
    """Return each node's cell, or -1 for a node that is not shown."""
    cell_of, last = np.full(nodes, -1, np.intp), -1
    for tier in visible:
        cell_of[tier.nodes] = last + np.cumsum(_starts(tier))
        last = int(cell_of[tier.nodes[-1]])
    return cell_of


def _within(whole: list[Tier], wanted: Bools) -> list[Tier]:
    return [
        Tier(tier.name, tier.nodes[places], [tier.blocks[x] for x in places])
        for tier in whole
        if (places := np.flatnonzero(wanted[tier.nodes])).size
    ]


def _describe_cells(snapshot: Snapshot, tier: Tier, cell_of: Indices) -> Iterator[dict[str, Any]]:
    for start, end in pairwise([*np.flatnonzero(_starts(tier)).tolist(), len(tier.nodes)]):
        first, last = (snapshot.wiring.nodes[tier.nodes[x]] for x in (start, end - 1))
        yield {
            "id": int(cell_of[tier.nodes[start]]),
            "node": first.name if first is last else None,
            "label": first.name if first is last else f"{first.name} to {last.name}",
            "block": tier.blocks[start],
            "is_rack": tier.blocks[start] in (first.rack, first.chassis),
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


def _chosen(
    snapshot: Snapshot, number: int | None, node: int | None, records: Records | None
) -> Incident | IncidentJson | None:
    """Find the incident asked for, as JSON if it is over, or else a tree that stalls the node."""
    if number is not None:
        unresolved = next((each for each in snapshot.incidents if each.id == number), None)
        return unresolved or answers.incident(snapshot, number, records)
    own = set() if node is None else set(snapshot.wiring.ports_of(node).tolist())
    return next((x for x in snapshot.incidents if own and own.intersection(_victims(x))), None)


def _incident_lines(
    snapshot: Snapshot, chosen: Incident | IncidentJson | None, or_costliest: bool
) -> Iterator[tuple[int, str]]:
    """Yield the lines to draw, from a port to its peer. A victim's follows its stalled traffic."""
    wiring = snapshot.wiring
    if isinstance(chosen, dict):
        for port in chosen["ports"]:
            if (node := wiring.node_index.get(port["node"])) is not None:
                own = (x for x in wiring.ports_of(node) if wiring.ports[x].port == port["port"])
                yield from ((int(wiring.link_of[x]), "past") for x in own)
        return
    urgent = (x for x in snapshot.incidents if or_costliest and x.severity is not Severity.INFO)
    for index, incident in ports_at_fault([chosen] if chosen else islice(urgent, _MAX_INCIDENTS)):
        yield int(wiring.link_of[index]), incident.severity
    if chosen:
        yield from ((index, "stalled") for index in _victims(chosen))


def _node_lines(snapshot: Snapshot, node: int | None) -> Iterator[tuple[int, str]]:
    if node is not None:
        faults = dict(reversed(list(ports_at_fault(snapshot.incidents))))
        for port in snapshot.wiring.ports_of(node).tolist():
            yield port, faults[port].severity if port in faults else "link"
