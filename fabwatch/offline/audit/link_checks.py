"""Checks each link's own state and counters."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.limits import error_limits
from fabwatch.engine.common.statistics import poisson_lower
from fabwatch.engine.detectors.link_errors import MEASURES
from fabwatch.engine.detectors.no_manager import no_manager
from fabwatch.engine.detectors.source_down import clear_counters
from fabwatch.model.finding import Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.offline.audit.data import ERRORS, AuditData
from fabwatch.offline.audit.finding import AuditFinding, Check, listed
from fabwatch.util.arrays import Floats
from fabwatch.util.units import plural

_CHECKS = {Kind.DEGRADED: Check.SLOW_LINK, Kind.MISWIRED: Check.MISWIRED}


def from_detectors(data: AuditData) -> Iterator[AuditFinding]:
    down = links_down(data).union(data.snapshot.inactive_links)
    for incident in data.incidents:
        over = "" if incident.cleared_at is None else " (it has since cleared)"
        for finding in (each for whole in incident.findings for each in whole.members or (whole,)):
            links = tuple(dict.fromkeys(data.wiring.link_of[list(finding.ports)].tolist()))
            warns, kind = finding.severity is not Severity.INFO, finding.kind
            if kind.traits.drops_link and down.issuperset(links):
                continue
            if kind is Kind.MISWIRED or (kind.traits.physical and warns):
                check = _CHECKS.get(kind, Check.FAULT)
                size = finding.magnitude if check is Check.SLOW_LINK else 1
                yield AuditFinding(
                    check, size, finding.summary + over, finding.remedies, links=links
                )
            elif kind is Kind.FLAP:  # One bounce pages no one, but new hardware should have none.
                retest = at_port(data.wiring, finding.ports[0], Verb.CLEAN_AND_RETEST)
                yield AuditFinding(Check.FAULT, 0, finding.summary, retest, links=links)


def inactive_links(data: AuditData) -> Iterator[AuditFinding]:
    """Report links in Init or Armed, as one finding if no subnet manager is master."""
    wiring, subnets = data.wiring, data.snapshot.subnets
    links = tuple(sorted(set(data.snapshot.inactive_links) - links_down(data)))
    for subnet in (each for each in subnets if len(each.masters) > 1):
        stop = (Remedy(Verb.STOP_EXTRA_MANAGER),)
        yield AuditFinding(Check.SUBNET_MANAGER, 0, f"Subnet managers: {subnet.summary}", stop)
    summary = no_manager(data.gauge("active"), data.gauge("sm_lid"), len(links))
    if asked := [each for each in subnets if each.managers is not None]:
        summary = None if all(x.masters for x in asked) else "No subnet manager is master"
    if summary:
        names = listed([wiring.link_name(link) for link in links])
        summary += f". Carrying no data: {names}" if links else ""
        start = (Remedy(Verb.START_MANAGER_IF_NONE),)
        yield AuditFinding(Check.SUBNET_MANAGER, 1, summary, start, links=links)
        return
    for link in links:
        yield AuditFinding(
            Check.LINK_DOWN,
            float(wiring.reaches_host(link)),
            f"{wiring.link_name(link)} is trained but not Active (Init or Armed), and carries no"
            " data",
            at_port(wiring, wiring.ends(link)[0], Verb.CHECK_MANAGER),
            links=(link,),
        )


def raw_ber(rules: Rules, data: AuditData) -> Iterator[AuditFinding]:
    """Check raw BER in a single reading, which gives the detectors no increments."""
    if data.watched:
        return
    wiring, bits = data.wiring, data.lifetime["rx_bits"]
    if data.seconds:
        bits = np.where(bits > 0, bits, data.bit_rate * data.seconds)
    counted = data.lifetime["corrected_bits"] / np.where(bits > 0, bits, np.nan)
    ratio, limit = np.fmax(counted, data.gauge("raw_ber")), _limits(rules, data, "raw")
    over = np.flatnonzero(ratio > limit)
    for link, port in {int(wiring.link_of[x]): x for x in over[np.argsort(ratio[over])]}.items():
        yield AuditFinding(
            Check.RAW_BER,
            ratio[port] / limit[port],
            f"{wiring.link_name(link)} has a raw BER of {ratio[port]:.1e} at {wiring.ports[port]},"
            f" against a limit of {limit[port]:.0e}",
            at_port(wiring, port, Verb.CLEAN_AND_RETEST),
            links=(link,),
        )


def _limits(rules: Rules, data: AuditData, measure: str) -> Floats:
    gbps, lanes = (x.astype(np.float32) for x in (data.bit_rate / 1e9, data.gauge("lanes")))
    return error_limits(rules, data.wiring, gbps, lanes, measure)


def down_links(data: AuditData) -> Iterator[AuditFinding]:
    wiring, enabled = data.wiring, data.gauge("enabled")
    for link in sorted(links_down(data)):
        ends = wiring.ends(link)
        if wiring.inside_host[link]:
            yield _lost_device(wiring, link)
            continue
        shut = bool((enabled[list(ends)] == 0).any())
        state = "is shut down" if shut else "is down or missing"
        yield AuditFinding(
            Check.LINK_DOWN,
            float(wiring.on_host[ends[0]]),
            f"{wiring.link_name(link)} {state}",
            at_port(wiring, ends[0], Verb.ENABLE_LINK if shut else Verb.CHECK_CABLE),
            links=(link,),
        )


def _lost_device(wiring: Wiring, link: int) -> AuditFinding:
    host, device = wiring.ports[link].node, wiring.ports[link].port.rpartition("/")[0]
    return AuditFinding(
        Check.LINK_DOWN,
        2,
        f"{host}:{device} is lost: its PCIe link is down",
        at_port(wiring, link, Verb.DRAIN, Verb.POWER_CYCLE, Verb.RESEAT_CARD),
        links=(link,),
    )


def links_down(data: AuditData) -> set[int]:
    wiring, up = data.wiring, data.gauge("up")
    up = np.fmin(up, up[wiring.far])
    down = ((up == 0) | (np.isnan(up) & data.discovered)) & (wiring.peer != NO_PEER)
    # A port with no cable may be unused, but a device that is listed always has a PCIe link.
    lost = filter(wiring.is_pcie, np.flatnonzero((up == 0) & wiring.inside_host).tolist())
    return {*wiring.links[down[wiring.links]].tolist(), *lost}


def lifetime_errors(rules: Rules, data: AuditData) -> Iterator[AuditFinding]:
    """Check lifetime error counts. They have no dates, so divide by all the bits received."""
    wiring = data.wiring
    bits = 8 * np.nan_to_num(data.lifetime["rx_bytes"])
    if data.seconds and not data.watched:
        bits = np.fmax(bits, data.bit_rate * data.seconds)
    worst: dict[int, AuditFinding] = {}
    for measure in MEASURES:
        counts, full = data.lifetime[measure.counter], data.saturated[measure.counter]
        limit = _limits(rules, data, measure.limit)
        ports = np.flatnonzero(counts >= rules.audit.errors)
        over = poisson_lower(counts[ports].astype(np.float32)) > limit[ports] * bits[ports]
        for port in ports[over | full[ports]].tolist():
            link, count = int(wiring.link_of[port]), int(counts[port])
            stuck = " or more" * bool(full[port])
            finding = AuditFinding(
                Check.ERRORS,
                count,
                f"{wiring.link_name(link)} has counted {count:,}{stuck} {measure.label}"
                f" at {wiring.ports[port]}",
                at_port(wiring, port, Verb.CLEAR_AND_WATCH, Verb.CLEAN_AND_RESEAT),
                links=(link,),
            )
            worst[link] = max(finding, worst.get(link, finding), key=lambda each: each.size)
    yield from worst.values()


def lifetime_downs(rules: Rules, data: AuditData) -> Iterator[AuditFinding]:
    """Check lifetime downs beyond those of the node's other links, which share its restarts."""
    wiring, downs = data.wiring, data.lifetime["link_downs"]
    either = np.fmax(downs, downs[wiring.far])
    since_clear = data.seconds is not None and not data.watched
    minimum = 1 if since_clear else rules.audit.extra_downs
    verbs = Verb.CLEAR_AND_WATCH, Verb.RESEAT_CABLE, Verb.REPLACE_CABLE
    for link in wiring.links[either[wiring.links] >= minimum].tolist():
        usual = 0.0
        for end in wiring.ends(link):
            ports = wiring.ports_of(wiring.node_of[end])
            others = either[ports[ports != end]]
            if (others := others[~np.isnan(others)]).size:
                usual = max(usual, float(np.median(others)))
        if either[link] - usual >= max(minimum, 0 if since_clear else usual):
            yield AuditFinding(
                Check.DOWNS,
                either[link] - usual,
                f"{wiring.link_name(link)} has gone down {plural(int(either[link]), 'time')},"
                f" where the links beside it have {usual:.0f}",
                at_port(wiring, wiring.ends(link)[0], *verbs),
                links=(link,),
            )


def saturated(data: AuditData) -> Iterator[AuditFinding]:
    wiring = data.wiring
    stuck = np.logical_or.reduce([data.saturated[name] for name in (*ERRORS, "link_downs")])
    if ports := np.flatnonzero(stuck).tolist():
        yield AuditFinding(
            Check.SATURATED,
            len(ports),
            f"Counters are stuck at their maximum on {plural(len(ports), 'port')}:"
            f" {listed([str(wiring.ports[port]) for port in ports])}",
            (clear_counters(wiring, ports),),
            links=tuple(dict.fromkeys(wiring.link_of[ports].tolist())),
        )
