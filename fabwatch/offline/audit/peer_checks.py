"""Compares each node with its peers, since with no plan a dead cable looks like an unused port."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fabwatch.engine.detectors.slow_links import MIN_PEERS
from fabwatch.model.finding import Finding
from fabwatch.model.remedy import Remedy, Target, Verb
from fabwatch.model.wiring import NO_PEER, Wiring, name_pattern
from fabwatch.offline.audit.data import AuditData, Check, listed
from fabwatch.util.arrays import Bools, Indices
from fabwatch.util.units import plural

_USUAL_SHARE = 0.4  # Of peers. On a neglected fabric, complete nodes can be a minority.
_BY_DESIGN = 0.6  # Several leaves with this share of the usual uplinks were built that way.


def short_of_rails(data: AuditData) -> Iterator[Finding]:
    wiring, live = data.wiring, _live(data)
    cabled = (wiring.peer != NO_PEER).any()
    for hosts in _peers(wiring, np.flatnonzero(wiring.is_host), pool_the_rest=False):
        ports = {host: wiring.ports_of(host)[live[wiring.ports_of(host)]] for host in hosts}
        devices = {host: frozenset(wiring.ports[x].port for x in ports[host]) for host in hosts}
        usual = _usual([len(each) for each in devices.values()])
        whole = Counter(each for each in devices.values() if len(each) == usual)
        alike: dict[tuple[int, str, frozenset[str]], list[str]] = {}
        for host in (host for host in hosts if len(devices[host]) < usual):
            model = next((x for x, _ in whole.most_common() if devices[host] < x), devices[host])
            leaves = frozenset(wiring.ports[wiring.far[x]].node for x in ports[host] if cabled)
            key = len(devices[host]), ", ".join(sorted(model - devices[host])), leaves
            alike.setdefault(key, []).append(wiring.nodes[host].name)
        for (count, lacking, leaves), names in alike.items():
            remedy = Remedy(Verb.CHECK_MISSING_ADAPTER)
            if len(names) >= MIN_PEERS and leaves:
                remedy = Remedy(Verb.RESTORE_LEAF, detail=listed(sorted(leaves)))
            yield data.finding(
                Check.SHORT_OF_RAILS,
                len(names) * (usual - count),
                f"{plural(len(names), 'host')} with {count} of the usual {usual} rails"
                f"{f', lacking {lacking}' if lacking else ''}: {listed(sorted(names))}",
                (remedy,),
                nodes=tuple(sorted(names)),
            )


def short_of_uplinks(data: AuditData) -> Iterator[Finding]:
    wiring = data.wiring
    trunks = _live(data) & (wiring.peer != NO_PEER) & ~wiring.on_host[wiring.far]
    uplinks = np.bincount(wiring.node_of[trunks], minlength=len(wiring.nodes)).tolist()
    for leaves in _peers(wiring, np.flatnonzero(wiring.levels == 1), pool_the_rest=True):
        counts = Counter(uplinks[leaf] for leaf in leaves)
        usual = _usual(list(counts.elements()))
        for leaf in leaves:
            count, name = uplinks[leaf], wiring.nodes[leaf].name
            if count < usual and not (count <= _BY_DESIGN * usual and counts[count] >= MIN_PEERS):
                yield data.finding(
                    Check.SHORT_OF_UPLINKS,
                    1 - count / usual,
                    f"{name} has {count} uplinks, where its peers have {usual}",
                    (Remedy(Verb.CHECK_UPLINKS, Target("node", name)),),
                    nodes=(name,),
                )


def _live(data: AuditData) -> Bools:
    up, wiring = data.gauge("up"), data.wiring
    return np.not_equal(np.fmin(up, up[wiring.far]), 0)


def _peers(wiring: Wiring, nodes: Indices, pool_the_rest: bool) -> Iterator[list[int]]:
    groups: dict[str, list[int]] = {}
    for node in nodes.tolist():
        groups.setdefault(name_pattern(wiring.nodes[node].name), []).append(node)
    rest = [node for group in groups.values() if len(group) < MIN_PEERS for node in group]
    candidates = [*groups.values(), *([rest] if pool_the_rest else [])]
    yield from (group for group in candidates if len(group) >= MIN_PEERS)


def _usual(counts: list[int]) -> int:
    """The highest count that enough peers have, or 0 if they have none in common."""
    common = (
        n for n, peers in Counter(counts).items() if peers >= max(2, _USUAL_SHARE * len(counts))
    )
    return max(common, default=0)
