"""Finds the node, port, cable or rack that a typed name means. Every printed name is accepted."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fabwatch.model.plan_names import find_port
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Indices, which
from fabwatch.util.errors import InputError, NotFoundError
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import list_some

_TYPES = "circuit switch|node|switch|host|port|link|cable|rack|chassis"
_TYPED = re.compile(rf"({_TYPES}) +(.+)", re.IGNORECASE | re.DOTALL)
_ARROW = re.compile("↔|<->")
_ONE_NAME = re.compile(rf'"([^"]+)"|((?:(?:{_TYPES}) +)?\S+(?: *(?:{_ARROW.pattern}) *\S+)?)')
_PLACE = re.compile(r" \((?:rack|panel|LID) .*\)$")  # As in "leaf01:3 (rack A1, panel 2/1)".
_GUID = re.compile(
    r"0x[\da-f]{1,16}|(?:[sh]-)?[\da-f]{16}|[\da-f]{4}(?::[\da-f]{4}){3}", re.IGNORECASE | re.ASCII
)
_OF_NODES = "node", "rack", "chassis"


class Named(NamedTuple):
    type: str  # One of `_TYPES`, so that "TYPE NAME" means this and nothing else.
    name: str
    ports: list[int]  # Its own, not their peers.
    nodes: tuple[int, ...] = ()  # If it is one or more whole nodes.

    def links(self, wiring: Wiring) -> list[int]:
        """Return its links. A port with no known cable counts only if there is no other."""
        cabled = [x for x in self.ports if wiring.peer[x] != NO_PEER]
        return list(dict.fromkeys(wiring.link_of[cabled or self.ports].tolist()))


def links_of(snapshot: Snapshot, text: str) -> list[int]:
    return resolve(snapshot, text).links(snapshot.wiring)


def resolve(snapshot: Snapshot, text: str) -> Named:
    """Find what a name means, or say what is wrong with it."""
    if found := find(snapshot, text):
        return found
    if len(ends := [x.strip() for x in _ARROW.split(text)]) == 2 and all(ends):
        one, other = (resolve(snapshot, end).name for end in ends)
        raise NotFoundError(f"no cable joins {one} and {other}")
    name, wiring = text, snapshot.wiring
    while ":" in name:
        name = name.rpartition(":")[0]
        if owner := next(_owners(snapshot, name, exact=False), None):
            has = list_some([wiring.ports[x].port for x in owner.ports], 8)
            raise NotFoundError(f"{name} has no known port {text[len(name) + 1 :]!r}; it has {has}")
    close = difflib.get_close_matches(name, wiring.node_index, n=1)
    hint = f"did you mean {close[0]}?" if close else "give a switch, NODE:PORT or a cable's label"
    if re.fullmatch(f"{_TYPES}|{_ARROW.pattern}", text):
        hint = "put quotes round a name that has spaces"
    raise NotFoundError(f"no switch, host, port, cable or rack is named {text!r}; {hint}")


def find(snapshot: Snapshot, text: str) -> Named | None:
    """Find what a name means. An exact spelling wins, and two meanings are an error."""
    typed = _TYPED.fullmatch(text)
    readings = [(typed[1].lower(), typed[2])] if typed else []
    for exact in (True, False):
        for type, name in (*readings, (None, text)):
            type = "node" if type in ("switch", "host") else type
            meanings: dict[frozenset[int], Named] = {}
            for each in _meanings(snapshot, name, type, exact):
                if each.ports:  # A node that has left has none.
                    meanings.setdefault(frozenset(each.links(snapshot.wiring)), each)
            if len(meanings) > 1:
                choices = list_some([f"'{x.type} {x.name}'" for x in meanings.values()], 8)
                raise InputError(f"{text!r} is ambiguous; write one of {choices}")
            if meanings:
                return meanings.popitem()[1]
    bare = _PLACE.sub("", text.strip())
    return find(snapshot, bare) if bare != text else None


def split_names(text: str) -> list[str]:
    """Split at spaces, but not inside double quotes, "rack N03" or "a:1 ↔ b:2"."""
    return [quoted or plain for quoted, plain in _ONE_NAME.findall(text)]


def _meanings(snapshot: Snapshot, name: str, type: str | None, exact: bool) -> Iterator[Named]:
    if type in (None, "node"):
        yield from _owners(snapshot, name, exact)
    if type in (None, "port", "link"):
        yield from _ports(snapshot, name, exact)
    if type in (None, "link") and len(arrows := list(_ARROW.finditer(name))) == 1:
        ends = name[: arrows[0].start()], name[arrows[0].end() :]
        one, other = (find(snapshot, end.strip()) for end in ends)
        far = set(other.ports if other else ())
        if ports := [x for x in (one.ports if one else ()) if snapshot.wiring.peer[x] in far]:
            yield Named("link", name, ports)
    if type not in ("node", "port"):
        listed = _listed(snapshot, name, exact)
        yield from (x for x in listed if x.type != "node" and type in (None, x.type))


def _owners(snapshot: Snapshot, name: str, exact: bool) -> Iterator[Named]:
    """Yield the nodes that have a name, or else the device that has it as its GUID."""
    wiring = snapshot.wiring
    if name in wiring.node_index:
        yield _of_nodes(wiring, "node", name, [wiring.node_index[name]])
    elif exact:
        return
    elif found := [x for x in _listed(snapshot, name, exact) if x.type == "node"]:
        yield from found
    elif re.fullmatch(r"[\w.-]+", name) and (node := wiring.find_node(name)) is not None:
        yield _of_nodes(wiring, "node", wiring.nodes[node].name, [node])
    elif _GUID.fullmatch(name) and (guid := int(name.replace(":", "").rpartition("-")[2], 16)):
        for guids in (snapshot.addresses.node_guids, snapshot.addresses.port_guids):
            if (ports := which((guids == np.uint64(guid)) & wiring.current)).size:
                node = wiring.node_of.item(ports[0])
                is_whole = np.array_equal(ports, wiring.ports_of(node))
                yield Named("node", name, ports.tolist(), (node,) * is_whole)
                return


def _ports(snapshot: Snapshot, text: str, exact: bool) -> Iterator[Named]:
    """Try every colon, since either name can hold one, as in et-0/0/1:2."""
    for colon in re.finditer(":", text):
        node, name = text[: colon.start()], text[colon.end() :]
        for owner in _owners(snapshot, node, exact):
            own = {snapshot.wiring.ports[x]: x for x in owner.ports}
            found = [x for x in own if str(x.number) == name] if _GUID.fullmatch(node) else []
            found = (
                [x for x in own if str(x) == text] or found or [x for x in own if x.port == name]
            )
            found = found or [x for x in own if x.label == name]
            if not (found or exact) and (meant := find_port(name, own)):
                found = [meant]
            yield from (Named("port", str(x), [own[x]]) for x in found)


def _listed(snapshot: Snapshot, name: str, exact: bool) -> Iterator[Named]:
    """Yield the nodes, racks, chassis, cables and circuit switches that have a name."""
    wiring, key = snapshot.wiring, name.lower()
    rows, hashes = _INDEXES.get(wiring) or _INDEXES.setdefault(wiring, _index(wiring))
    members = defaultdict[tuple[str, str], set[int]](set)
    for type, own, member in (rows[x] for x in which(hashes == hash(key)).tolist()):
        members[type, wiring.nodes[member].name if type == "node" else own].add(member)
    for port, details in () if exact or members else list(snapshot.details.items()):
        if details.rack and details.rack.lower() == key:  # A GPU knows its own rack.
            members["rack", details.rack].add(wiring.node_of.item(port))
    for (type, own), found in members.items():
        if exact and own != name:
            continue
        if type in _OF_NODES:
            yield _of_nodes(wiring, type, own, sorted(found))
        else:
            yield Named(type, own, sorted(found))


def _of_nodes(wiring: Wiring, type: str, name: str, nodes: list[int]) -> Named:
    return Named(type, name, wiring.ports_of_all(np.array(nodes)).tolist(), tuple(nodes))


# Rows of a type, a name and a node or link, with the hashes of the names in lower case.
_Index = tuple[list[tuple[str, str, int]], Indices]
_INDEXES: WeakKeyDictionary[Wiring, _Index] = WeakKeyDictionary()


def _index(wiring: Wiring) -> _Index:
    rows: list[tuple[str, str, int]] = []
    for index, node in enumerate(wiring.nodes):
        names = {"node": node.name, "rack": node.rack, "chassis": node.chassis}
        rows += [(type, name, index) for type, name in names.items() if name]
        rows += [("node", short_host(node.name), index)] * ("." in node.name)
    for link, cable in wiring.cables.items():
        if cable.cable:
            rows.append(("cable", cable.cable, link))
        if circuit := cable.circuit:
            rows += ("circuit switch", circuit.switch, link), ("link", str(circuit), link)
    return rows, np.array([hash(name.lower()) for _, name, _ in rows], np.intp)
