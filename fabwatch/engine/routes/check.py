"""Follows the route from every adapter to every other, and finds what is wrong with them."""

from collections.abc import Generator, Iterator

import numpy as np

from fabwatch.engine.impact.traffic.paths import SwitchGraph
from fabwatch.engine.routes.causes import Causes
from fabwatch.engine.routes.destinations import find_leftovers, find_owners, list_destinations
from fabwatch.engine.routes.faults import NO_PORT, Problem, RouteCheck
from fabwatch.engine.routes.subnets import DEAD, HOST, MISSING, UNKNOWN, Subnet, tables_by_node
from fabwatch.engine.routes.traffic import Traffic
from fabwatch.model.routes import HIGH_PORT, NO_ROUTE, Routes
from fabwatch.model.topology import Tier
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Floats, Indices, which
from fabwatch.util.units import list_some, plural

_MIN_MISMATCHES = 4  # Fewer faults than this are believed, however much of the fabric they cut off.


def iter_check(
    wiring: Wiring, routes: Routes, up: Floats, lids: Indices | None, imbalance: float
) -> Generator[None, None, RouteCheck]:
    """Check the tables in pieces, and yield after each.

    By port, `up` is 1 if Active, 0 if not, or NaN, and `lids` is 0 if unknown.
    """
    check = RouteCheck()
    up, tables = np.fmin(up, up[wiring.far]), tables_by_node(wiring, routes)
    check.notes += routes.warnings
    used = {id(table) for table in tables.values()}
    if unused := [table.switch for table in routes.tables if id(table) not in used]:
        check.gaps.append(
            f"the cabling lacks {list_some(unused)}, so {plural(len(unused), 'table')} of"
            f" {len(routes.tables):,} went unchecked: the tables are from another time or fabric,"
            " or of further XDR planes, or the switches have other names"
        )
    check.mismatched = not tables
    cabled = wiring.current & (wiring.peer != NO_PEER) & ~wiring.on_host
    trunks = which(cabled & ~wiring.on_host[wiring.far])
    graph = SwitchGraph(len(wiring.nodes), *wiring.node_of[np.stack([trunks, wiring.far[trunks]])])
    part = graph.components(np.ones(len(trunks), np.bool_))
    other_kind = (
        wiring.is_ethernet | wiring.has_tier[Tier.SCALE_UP] | wiring.has_tier[Tier.FRONT_END]
    )
    expected = set(wiring.node_of[cabled & ~other_kind & (up != 0)].tolist())
    check.unread += sorted(expected - tables.keys())
    for label in np.unique(part[list(tables)]).tolist():
        net = Subnet(wiring, which(part == label), tables, up)
        yield
        if unnumbered := [x for x in net.nodes[~net.is_read].tolist() if x in tables]:
            names = list_some([wiring.nodes[x].name for x in unnumbered])
            check.gaps.append(f"the cabling must give the ports of {names} by number, as tables do")
        if partial := net.nodes[net.is_read & ~net.is_whole].tolist():
            names = list_some([wiring.nodes[x].name for x in partial])
            check.gaps.append(
                f"dump_fts leaves out the routes by port {HIGH_PORT} and above, so the entries"
                f" missing on {names} were not checked. Save `dump_fts -a`, or `ibroute`, instead"
            )
        yield from _check_subnet(net, lids, imbalance, check)
    if check.unread and (tables or not routes.tables):
        names = list_some([wiring.nodes[x].name for x in check.unread])
        check.gaps.append(f"there is no table for {names}, so routes through there are unchecked")
    return check


def _check_subnet(
    net: Subnet, known: Indices | None, imbalance: float, check: RouteCheck
) -> Iterator[None]:
    owner, rivals = find_owners(net, known, check)
    yield
    lids, adapters = list_destinations(net, owner, known, check)
    numbers = net.out[leaves := net.leaf(adapters), lids.clip(max=len(owner) - 1)]
    is_astray = (numbers != NO_ROUTE) & (net.far[leaves, numbers] != adapters)
    is_astray |= (lids == 0) & (net.out.min(axis=1) != NO_ROUTE)[leaves]
    astray, judged = (len(np.unique(adapters[x])) for x in (is_astray, net.is_read[leaves]))
    if astray >= _MIN_MISMATCHES and 2 * astray > judged:
        return _mismatch(check, f"{astray:,} adapters are not where the tables deliver to")

    is_live, causes = net.is_live(adapters), Causes(net, owner, rivals)
    traffic, leaves = Traffic(net, lids[is_live], adapters[is_live]), which(net.weight > 0)
    followed = failed = 0
    for block in net.blocks(len(lids)):
        entries, goal, live = net.entries(lids[block]), adapters[block, None], is_live[block, None]
        following, last = net.follow(entries)
        starts = np.arange(0, entries.size, len(net))[:, None] + leaves
        ends = last.take(starts)
        final = entries.take(ends)
        leads, is_there = net.next.take(final), net.far.take(final) == goal
        senders = net.weight[leaves] - (live & (net.leaf(goal) == leaves))
        is_sent = (senders > 0) & (leads != UNKNOWN)
        # Routes to an adapter that is down matter only where they lead into what cut it off.
        is_cut = (leads == DEAD) & (is_there | (net.up[goal] != 0))
        fails = is_sent & np.where(live, (leads != HOST) | ~is_there, is_cut)
        followed += int(senders.sum(where=is_sent & live))
        failed += int(senders.sum(where=fails & live & (leads != MISSING)))
        for at in which(fails.any(axis=1)).tolist():
            lid, rows = lids[block].item(at), ends[at, fails[at]] % len(net)
            causes.add(lid, goal.item(at), entries[at], leaves[fails[at]], rows)
        traffic.add(entries, following, starts[(senders > 0) & live & (leads < 0)])
        yield
    faults = list(causes.faults())
    # Ports that are known to be down explain themselves, however many they are.
    odd = [x for x in faults if x.problem is not Problem.NO_ROUTE]
    odd = [x for x in odd if x.hops[0].port == NO_PORT or net.up[x.hops[0].port] != 0]
    if len(odd) >= _MIN_MISMATCHES and 2 * failed > followed:
        return _mismatch(check, f"{failed / followed:.0%} of the routes go astray")
    check.leftovers += find_leftovers(net, owner, faults, check)
    check.faults += [*faults, *traffic.credit_loops()]
    yield
    check.faults += traffic.imbalances(imbalance)
    check.switches += int(net.is_read.sum())
    check.destinations += len(np.unique(adapters[is_live]))
    check.routes += followed
    return None


def _mismatch(check: RouteCheck, reason: str) -> None:
    check.mismatched = True
    check.gaps.append(
        f"the tables and the cabling are from different times or fabrics: {reason}."
        " Save both again, one after the other"
    )
