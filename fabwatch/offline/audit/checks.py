"""The checks that only an audit makes.

They read lifetime counters, which the detectors ignore. They also compare each node with its peers,
since with no plan a dead cable looks like an unused port.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fabwatch.engine.common.limits import error_limits
from fabwatch.engine.common.statistics import poisson_lower
from fabwatch.engine.detectors.error_runs import MEASURES
from fabwatch.engine.detectors.slow_links import MIN_PEERS
from fabwatch.engine.detectors.source_down import clear_counters
from fabwatch.model.finding import Finding
from fabwatch.model.remedy import Remedy, Target, Verb, at_port
from fabwatch.model.wiring import NO_PEER, Wiring, name_pattern
from fabwatch.offline.audit.data import AuditData, Check, listed
from fabwatch.util.arrays import Bools, Floats, Indices
from fabwatch.util.units import plural

_USUAL_SHARE = 0.4  # Of peers. On a neglected fabric, complete nodes can be a minority.
_BY_DESIGN = 0.6  # Several leaves with this share of the usual uplinks were built that way.


def raw_ber(data: AuditData) -> Iterator[Finding]:
    """Check lifetime raw BER, since a single reading gives the detectors no increments."""
    if data.watched:
        return
    wiring, bits = data.wiring, data.lifetime["rx_bits"]
    if data.seconds:
        bits = np.where(bits > 0, bits, data.bit_rate * data.seconds)
    corrected = np.fmax(data.lifetime["corrected_bits"], data.lifetime["corrected_codewords"])
    ratio = corrected / np.where(bits > 0, bits, np.nan)
    limit = _limits(data, "raw")
    over = np.flatnonzero(ratio > limit)
    for link, port in {int(wiring.link_of[x]): x for x in over[np.argsort(ratio[over])]}.items():
        yield data.finding(
            Check.RAW_BER,
            ratio[port] / limit[port],
            f"{wiring.link_name(link)} has a raw BER of {ratio[port]:.1e} at {wiring.ports[port]},"
            f" against a limit of {limit[port]:.0e}",
            at_port(wiring, port, Verb.CLEAN_AND_RETEST),
            links=(link,),
        )


def _limits(data: AuditData, measure: str) -> Floats:
    gbps, lanes = (x.astype(np.float32) for x in (data.bit_rate / 1e9, data.gauge("lanes")))
    return error_limits(data.snapshot.rules, data.wiring, gbps, lanes, measure)


def shut_down(data: AuditData) -> Iterator[Finding]:
    """Find cables that are disabled. The detectors take that to be on purpose."""
    wiring = data.wiring
    for link in shut_links(data):
        first = wiring.ends(link)[0]
        yield data.finding(
            Check.LINK_DOWN,
            float(wiring.on_host[first]),
            f"{wiring.link_name(link)} is shut down",
            at_port(wiring, first, Verb.ENABLE_LINK),
            links=(link,),
        )


def shut_links(data: AuditData) -> list[int]:
    wiring = data.wiring
    shut = (data.gauge("enabled") == 0) & (data.gauge("up") != 1) & (wiring.peer != NO_PEER)
    return sorted(set(wiring.link_of[shut & wiring.current].tolist()))


def lifetime_errors(data: AuditData) -> Iterator[Finding]:
    """Check lifetime error counts. They have no dates, so divide by all the bits received."""
    wiring = data.wiring
    bits = 8 * np.nan_to_num(data.lifetime["rx_bytes"])
    if data.seconds and not data.watched:
        bits = np.fmax(bits, data.bit_rate * data.seconds)
    worst: dict[int, Finding] = {}
    for measure in MEASURES:
        counts, full = data.lifetime[measure.counter], data.saturated[measure.counter]
        limit = _limits(data, measure.limit)
        ports = np.flatnonzero(counts >= data.snapshot.rules.every.audit.errors)
        over = poisson_lower(counts[ports].astype(np.float32)) > limit[ports] * bits[ports]
        for port in ports[over | full[ports]].tolist():
            link, count = int(wiring.link_of[port]), int(counts[port])
            stuck = " or more" * bool(full[port])
            finding = data.finding(
                Check.ERRORS,
                count,
                f"{wiring.link_name(link)} has counted {count:,}{stuck} {measure.label}"
                f" at {wiring.ports[port]}",
                at_port(wiring, port, Verb.CLEAR_AND_WATCH, Verb.CLEAN_AND_RESEAT),
                links=(link,),
            )
            worst[link] = max(finding, worst.get(link, finding), key=lambda each: each.magnitude)
    yield from worst.values()


def lifetime_downs(data: AuditData) -> Iterator[Finding]:
    """Check lifetime downs beyond those of the node's other links, which share its restarts."""
    wiring, downs = data.wiring, data.lifetime["link_downs"]
    either = np.fmax(downs, downs[wiring.far])
    since_clear = data.seconds is not None and not data.watched
    verbs = Verb.CLEAR_AND_WATCH, Verb.RESEAT_CABLE, Verb.REPLACE_CABLE
    for link in wiring.links[either[wiring.links] >= 1].tolist():
        minimum = 1 if since_clear else data.snapshot.rules.of(link).audit.extra_downs
        if either[link] < minimum:
            continue
        usual = 0.0
        for end in wiring.ends(link):
            ports = wiring.ports_of(wiring.node_of[end])
            others = either[ports[ports != end]]
            if (others := others[~np.isnan(others)]).size:
                usual = max(usual, float(np.median(others)))
        if either[link] - usual >= max(minimum, 0 if since_clear else usual):
            yield data.finding(
                Check.DOWNS,
                either[link] - usual,
                f"{wiring.link_name(link)} has gone down {plural(int(either[link]), 'time')},"
                f" where the links beside it have {usual:.0f}",
                at_port(wiring, wiring.ends(link)[0], *verbs),
                links=(link,),
            )


def with_saturated(data: AuditData, counts: list[Finding]) -> Iterator[Finding]:
    """Add full counters to their link's finding among `counts`, and list the others in one."""
    wiring, stuck = data.wiring, data.stuck.copy()
    for finding in counts:
        if own := [port for port in finding.ports if stuck[port]]:
            stuck[own] = False
            where = " and ".join(str(wiring.ports[port]) for port in own)
            summary = f"{finding.summary}; a counter of {where} is stuck at its maximum"
            remedies = clear_counters(wiring, own), *finding.remedies[1:]
            yield replace(finding, summary=summary, remedies=remedies)
        else:
            yield finding
    if ports := data.snapshot.rules.watched(np.flatnonzero(stuck)).tolist():
        yield data.finding(
            Check.SATURATED,
            len(ports),
            f"Counters are stuck at their maximum on {plural(len(ports), 'port')}:"
            f" {listed([str(wiring.ports[port]) for port in ports])}",
            (clear_counters(wiring, ports),),
            links=tuple(dict.fromkeys(wiring.link_of[ports].tolist())),
        )


def short_of_rails(data: AuditData, reported: Bools) -> Iterator[Finding]:
    """Find hosts that lack more than the `reported` ports, which have findings of their own."""
    wiring, live = data.wiring, _live(data)
    named = np.bincount(wiring.node_of[reported & ~live], minlength=len(wiring.nodes))
    cabled = (wiring.peer != NO_PEER).any()
    for hosts in _peers(wiring, np.flatnonzero(wiring.is_host), pool_the_rest=False):
        ports = {host: wiring.ports_of(host)[live[wiring.ports_of(host)]] for host in hosts}
        devices = {host: frozenset(wiring.ports[x].port for x in ports[host]) for host in hosts}
        usual = _usual([len(each) for each in devices.values()])
        whole = Counter(each for each in devices.values() if len(each) == usual)
        alike: dict[tuple[int, str, frozenset[str]], list[str]] = {}
        for host in (host for host in hosts if len(devices[host]) + named[host] < usual):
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


def short_of_uplinks(data: AuditData, reported: Bools) -> Iterator[Finding]:
    """Find leaves that lack more than the `reported` ports, which have findings of their own."""
    wiring, live = data.wiring, _live(data)
    trunks = (wiring.peer != NO_PEER) & ~wiring.on_host[wiring.far]
    uplinks, named = (
        np.bincount(wiring.node_of[trunks & each], minlength=len(wiring.nodes)).tolist()
        for each in (live, reported & ~live)
    )
    for leaves in _peers(wiring, np.flatnonzero(wiring.levels == 1), pool_the_rest=True):
        counts = Counter(uplinks[leaf] for leaf in leaves)
        usual = _usual(list(counts.elements()))
        for leaf in leaves:
            count, name = uplinks[leaf], wiring.nodes[leaf].name
            by_design = count <= _BY_DESIGN * usual and counts[count] >= MIN_PEERS
            if count + named[leaf] < usual and not by_design:
                yield data.finding(
                    Check.SHORT_OF_UPLINKS,
                    1 - count / usual,
                    f"{name} has {count} uplinks, where its peers have {usual}",
                    (Remedy(Verb.CHECK_UPLINKS, Target("node", name)),),
                    nodes=(name,),
                )


def _live(data: AuditData) -> Bools:
    up, wiring = data.gauge("up"), data.wiring
    live: Bools = np.not_equal(np.fmin(up, up[wiring.far]), 0)
    live[data.snapshot.ignored] = True  # No node is short of an ignored link.
    return live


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
