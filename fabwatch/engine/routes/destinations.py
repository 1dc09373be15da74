"""Finds the adapter port that each LID belongs to."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from fabwatch.engine.routes.faults import NO_PORT, Flows, Problem, RouteCheck, RouteFault
from fabwatch.engine.routes.subnets import DEAD, UNKNOWN, Subnet
from fabwatch.model.address_table import MAX_LMC
from fabwatch.model.routes import NO_ROUTE
from fabwatch.util.arrays import Bools, Indices, which
from fabwatch.util.units import list_some

_AGGREGATION_PORTS = 37, 41, 65, 81, 129  # A SHARP node has a LID, and is in no cabling.


def find_owners(
    net: Subnet, lids: Indices | None, check: RouteCheck
) -> tuple[Indices, dict[int, list[int]]]:
    """Return each LID's adapter port, from the dump's words, the cabling or else the tables.

    With it come the LIDs whose owners are a guess, each with the set that it cannot be told from.
    """
    owner = np.full(net.out.shape[1], NO_PORT, np.intp)
    claimed = _from_dump(net, owner)
    if lids is not None:
        known = net.adapters[lids[net.adapters] > 0]
        is_named = np.isin(known, owner)
        if moved := known[is_named & (owner.take(lids[known], mode="clip") != known)].tolist():
            check.gaps.append(
                "the tables and the cabling are from different times: they give different LIDs to"
                f" {list_some([str(net.wiring.ports[x]) for x in moved])}"
            )
        _from_cabling(net, owner, known[~is_named], lids)
        claimed += lids[net.port[net.port != NO_PORT]].tolist()
    is_free = (owner == NO_PORT) & ~np.isin(np.arange(len(owner)), claimed)
    if np.isin(net.sources, owner).all():
        return owner, {}
    addressed = net.adapters[lids[net.adapters] > 0] if lids is not None else owner[:0]
    rivals = _from_tables(net, owner, which(is_free), np.union1d(owner, addressed))
    if inferred := np.unique(owner[is_free & (owner != NO_PORT)]).tolist():
        check.notes.append(
            "delivery to the right host was not checked for"
            f" {list_some([str(net.wiring.ports[x]) for x in inferred], 3)}: only the tables show"
            " whose each LID is. Save dump_fts without -n, or give ibnetdiscover's output"
        )
    return owner, rivals


def find_leftovers(
    net: Subnet, owner: Indices, faults: list[RouteFault], check: RouteCheck
) -> Iterator[RouteFault]:
    """Find the ports with no link that LIDs with no owner still lead into."""
    lids, told = defaultdict[int, list[int]](list), {x for fault in faults for x in fault.hops}
    is_left = (owner == NO_PORT) & (net.out != NO_ROUTE).any(axis=0) & net.out.all(axis=0)
    for lid, entry in _where_most_routes_end(net, which(is_left), net.to_host):
        if net.next.item(entry) == DEAD and net.hop(*divmod(entry, 256)) not in told:
            lids[entry].append(lid)
    unlisted = []
    for entry, each in lids.items():
        if (hop := net.hop(*divmod(entry, 256))).port != NO_PORT:
            yield RouteFault(Problem.DEAD_PORT, (hop,), (Flows(owner[:0], owner[:0]),), tuple(each))
        elif hop.number not in _AGGREGATION_PORTS:
            unlisted.append(f"{net.wiring.nodes[hop.switch].name}:{hop.number}")
    if unlisted:
        check.notes.append(
            f"routes lead into {list_some(unlisted)}, where the cabling has nothing. That is no"
            " fault if the host is off, and iblinkinfo's output shows if the port is disabled"
        )


def list_destinations(
    net: Subnet, owner: Indices, known: Indices | None, check: RouteCheck
) -> tuple[Indices, Indices]:
    """Return the LIDs to check, and their adapters. One that is in no table may have LID 0."""
    lost = np.setdiff1d(net.sources[net.is_whole[net.leaf(net.sources)]], owner)
    given = np.zeros_like(lost) if known is None else known[lost]
    is_up = (net.up[lost] == 1) | (given > 0)
    # A LID that the dump gives to another adapter is not this one's.
    given[owner.take(given, mode="clip") != NO_PORT] = 0
    lids = np.concatenate([which(owner != NO_PORT), given])
    adapters = np.concatenate([owner[owner != NO_PORT], lost])
    is_sure = np.concatenate([np.ones(len(lids) - len(lost), np.bool_), is_up])
    omitted = np.isin(lids, last := [len(x.out_port) - 1 for x in net.tables if x and x.omits_last])
    if last and not omitted.any() and len(lost) == 1:
        omitted = lids == 0
    for mask, notes, reason in (
        (omitted, check.notes, "dump_fts leaves out the highest LID if it is a multiple of 64"),
        (~omitted & ~is_sure, check.gaps, "no table leads there, and it may be switched off"),
    ):
        if names := [str(net.wiring.ports[x]) for x in adapters[mask].tolist()]:
            notes.append(f"routes to {list_some(names)} were not checked: {reason}")
    return lids[is_sure & ~omitted], adapters[is_sure & ~omitted]


def _from_dump(net: Subnet, owner: Indices) -> list[int]:
    """Fill in the owners that the dump names. Return the LIDs that it gives to switches."""
    wiring = net.wiring
    ports = [(wiring.ports[x], x) for x in net.adapters.tolist()]
    # A port's GUID is its node's, or on older adapters that plus the port's number.
    by_guid = {port.guid + (port.number or 0): x for port, x in ports if port.guid}
    by_guid |= {port.guid: x for port, x in ports if port.guid and port.number == 1}
    by_name: dict[tuple[int | None, str], int] = {
        (wiring.node_of.item(x), port.port): x for port, x in ports if not port.guid
    }
    switches = []
    for owners in {id(x.owners): x.owners for x in net.tables if x and x.owners}.values():
        for lid, port in owners.items():
            if port is None:
                switches.append(lid)
            elif 0 < lid < len(owner) - 1:
                named = by_name.get((wiring.find_node(port.node), port.port), NO_PORT)
                owner[lid] = by_guid.get(port.guid or 0, named)
    return switches


def _from_cabling(net: Subnet, owner: Indices, adapters: Indices, lids: Indices) -> None:
    """Fill in base LIDs, and the further ones of an LMC above 0, which only the tables show."""
    base, leaves, count = lids[adapters], net.leaf(adapters), 1
    for _ in range(MAX_LMC):
        last = np.minimum(base + 2 * count - 1, len(owner) - 1)
        agrees = (net.far[leaves, net.out[leaves, last]] == adapters) & (base % (2 * count) == 0)
        if 2 * agrees.sum() <= net.is_read[leaves].sum():
            break
        count *= 2
    for offset in reversed(range(count)):
        fits = base + offset < len(owner) - 1
        fits[fits] = (owner[base[fits] + offset] == NO_PORT) | np.isin(
            owner[base[fits] + offset], adapters
        )
        owner[base[fits] + offset] = adapters[fits]


def _from_tables(
    net: Subnet, owner: Indices, free: Indices, placed: Indices
) -> dict[int, list[int]]:
    """Give each LID to the adapter that it is delivered to, or that its routes fall short of."""
    deliveries = np.zeros(len(free), np.intp)
    for row in np.unique(net.leaf(net.adapters)).tolist():
        numbers = net.out[row, free]
        here = net.to_host[row, numbers]
        deliveries += here
        owner[free[here]] = net.far[row, numbers[here]]
    counts = np.bincount(owner[owner != NO_PORT], minlength=len(net.wiring) + 1)
    usual = min(Counter(counts[counts > 0].tolist()).most_common(), key=_rank, default=(1,))[0]
    is_clear = (deliveries == 1) & (counts[owner[free]] <= usual) & ~np.isin(owner[free], placed)
    is_routed = (net.out != NO_ROUTE).any(axis=0)[free]
    is_switch = (net.out == 0).any(axis=0)[free] & (deliveries == 0)
    doubtful = free[~is_clear & is_routed & ~is_switch]
    owner[doubtful] = NO_PORT

    counts = np.bincount(owner[owner != NO_PORT], minlength=len(net.wiring) + 1)
    counts[placed] = usual
    strays, arrivals = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for lid, entry in _where_most_routes_end(net, doubtful, counts[net.far] < usual):
        row, number = divmod(entry, NO_ROUTE + 1)
        if net.to_host[row, number] and counts[net.far[row, number]] < usual:
            owner[lid] = net.far[row, number]
            counts[owner[lid]] += 1
            arrivals[entry].append(lid)
        elif net.cabled[row, number] or number not in _AGGREGATION_PORTS:
            strays[row].append(lid)
            if entry in arrivals:  # It has as good a claim to that adapter.
                arrivals[entry].append(lid)
    rivals = {lid: each for each in arrivals.values() if len(each) > usual for lid in each}
    for row, astray in strays.items():
        there = net.sources[net.leaf(net.sources) == row]
        wanting = np.repeat(there, (usual - counts[there]).clip(0))
        owner[astray[: len(wanting)]] = wanting[: len(astray)]
        if len(np.unique(wanting)) > 1 or 0 < len(wanting) < len(astray):
            either = [x for lid in astray for x in rivals.get(lid, [lid])]
            rivals |= dict.fromkeys(either, either) if len(either) > 1 else {}
    return rivals


def _rank(count: tuple[int, int]) -> tuple[int, int]:
    return -count[1], count[0]


def _where_most_routes_end(net: Subnet, lids: Indices, wants: Bools) -> Iterator[tuple[int, int]]:
    """Yield each LID whose routes mostly end at one entry, and that entry. Others are stale.

    A tie goes to an entry that leads to a host, and first to one in `wants`.
    """
    leaves = which(net.weight > 0)
    for block in net.blocks(len(lids)):
        entries = net.entries(lids[block])
        following, last = net.follow(entries)
        for lid, ends in zip(lids[block].tolist(), last.reshape(entries.shape), strict=True):
            ends = ends[leaves][net.next.take(entries.take(ends[leaves])) != UNKNOWN]
            # Of a loop between two switches, take the one with more hosts.
            weights = net.weight[ends % len(net)], net.weight[following[ends] % len(net)]
            ends = np.where(weights[1] > weights[0], following[ends], ends)
            found, votes = np.unique(entries.take(ends), return_counts=True)
            if 2 * votes.max(initial=0) >= max(len(ends), 1) + (len(ends) > 2):
                best = found[votes == votes.max()]
                if len(best) == 1 or net.to_host.take(best).any():
                    yield lid, int(best[(net.to_host.take(best) * (1 + wants.take(best))).argmax()])
