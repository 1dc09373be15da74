"""Detects a link that stays down, and a link or device that its source stops reporting."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fabwatch.engine.detectors.source_down import blind_spot
from fabwatch.engine.step import Detector, Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedies, Remedy, Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Port
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import Doubles, Floats, largest, which
from fabwatch.util.units import duration_text, iso_time, list_some, plural


class LinkDownDetector(Detector):
    def update(self, step: Step) -> Iterator[Finding]:
        # While its node is down or boots, a link belongs to that incident. Its timer starts after.
        outages = {x: each for each in step.down_log.restarts.outages.values() for x in each.downs}
        for link, downtime in step.down_log.state.down.items():
            if link in step.down_log.state.inactive:  # The subnet manager's detector reports it.
                continue
            outage = outages.get(link)
            start = downtime.since
            if outage:
                start = max(start, outage.last_active, outage.down_until)
            # A polled link must be seen to stay down. A log of events is silent until it changes.
            polled = _of_ends(step, step.readings.heard, link, max) > -np.inf
            waited = (downtime.seen if polled else step.now) - start
            is_final = step.readings.final[link] and not (outage and outage.is_down)
            after = step.rules.of(link).link_down.after
            if is_final or waited >= 0.99 * max(after, _wait_for_far_end(step, link, start)):
                yield self._finding(step, link, downtime.since)

    def _finding(self, step: Step, link: int, since: float) -> Finding:
        wiring = step.wiring
        ends = wiring.ends(link)
        was_up = _of_ends(step, step.down_log.state.up_at, link, max) > -np.inf
        cause = "A failed or unplugged cable or module."
        if not was_up:
            cause = "The link was never seen up: the cable may be missing, dead or misplaced."
        elif wiring.on_host[ends[0]] and len(wiring.ports_of(wiring.node_of[ends[0]])) == 1:
            cause = "A failed or unplugged cable or module, or the host is off."
        history = step.down_log.histories.get(link)
        last = history.losses[-1] if history else None
        if last and last.times == 1 and last.ended is None and last.logged_at:
            since = min(last.logged_at, step.now)
        name, seconds = wiring.link_name(link), step.now - since
        if wiring.is_pcie(link):
            name = f"{name.rpartition('/')[0]} is lost: its PCIe link"
        state = f"stayed down for {duration_text(seconds)}" if seconds >= 1 else "is down"
        remedies = at_port(wiring, ends[0], Verb.RESEAT_CABLE, Verb.REPLACE_CABLE)
        return down_finding(step, (link,), since, f"{name} {state}", cause, remedies)


def _of_ends(
    step: Step, values: Floats | Doubles, link: int, choose: Callable[[float, float], float]
) -> float:
    return choose(values.item(link), values.item(step.wiring.far.item(link)))


def _wait_for_far_end(step: Step, link: int, since: float) -> float:
    """An end that has not been read since the link went down may yet say that it was shut down."""
    enabled, ends = step.readings.gauges.get("enabled"), (link, step.wiring.far.item(link))
    is_unread = enabled and any(-np.inf < enabled.at.item(x) < since for x in ends)
    # The unread end's own spacing may be unknown, or a long gap.
    spacing = _of_ends(step, step.readings.heard_every, link, min)
    return 2 * spacing if is_unread and spacing < np.inf else 0


def down_finding(
    step: Step,
    links: tuple[int, ...],
    /,
    since: float,
    summary: str,
    cause: str,
    remedies: Remedies,
    **evidence: object,
) -> Finding:
    """Make the finding for links that carry no data. It is about the first of them."""
    evidence |= {"down_since": iso_time(since), "seconds_down": round(step.now - since)}
    return Finding(
        kind=Kind.LINK_DOWN,
        severity=Severity.WARNING,
        subject=step.subject(links[0]),
        ports=step.wiring.ends(links[0]),
        began_at=since,
        summary=summary,
        cause=cause,
        remedies=remedies,
        evidence=evidence,
        magnitude=step.now - since,
        harm=TrafficEffect(links, since, capacity_lost=Range.exactly(1), down=True),
    )


class Missing(NamedTuple):
    """A port that a file of saved output leaves out, although an earlier one listed it."""

    port: Port
    since: float
    path: str  # The first file that lacks it.
    node_answers: bool


class VanishedDetector(Detector):
    def __init__(
        self, rules: Rules, missing_at: Callable[[float], Sequence[Missing]] | None = None
    ) -> None:
        """Saved output is too sparse to count misses in, so `missing_at` lists what it lacks."""
        self._rules, self._missing_at = rules, missing_at or (lambda now: ())

    def update(self, step: Step) -> Iterator[Finding]:
        presence, wiring = step.readings.presence, step.wiring
        missing: dict[int, Missing] = {}
        if listed := {each.port[:2]: each for each in self._missing_at(step.now)}:
            missing = {at: listed[x[:2]] for at, x in enumerate(wiring.ports) if x[:2] in listed}
        elif not largest(presence.misses) > 0:
            return
        presence.restart(step.renewed)
        # A host's device is one fault, with all its ports, its NVLinks and its PCIe link.
        devices: dict[tuple[int, str], list[int]] = {}
        for port in (*self._gone(step), *(x for x in missing if missing[x].node_answers)):
            near = wiring.ends(port)[0]
            devices.setdefault(_device(step, near), []).append(near)
        found = [port for x in step.findings if x.kind is Kind.LINK_DOWN for port in x.ports[:1]]
        known = {_device(step, port) for port in found}
        for device, ports in devices.items():
            if device not in known and (missing or not _only_pcie_is_unread(step, device, ports)):
                yield _finding(step, device[1], ports, missing)
        known |= devices.keys()
        if unread := {
            x: each for x, each in missing.items() if _device(step, wiring.ends(x)[0]) not in known
        }:
            yield _unread_nodes(unread)

    def _gone(self, step: Step) -> Iterator[int]:
        readings, rules, state = step.readings, self._rules, step.down_log.state
        presence, wiring = readings.presence, step.wiring
        after = step.rules.every.link_down.after
        overdue = (presence.misses > 0) & (presence.missing_for >= 0.99 * after)
        overdue &= wiring.current & ~readings.excluded
        overdue &= step.now - readings.heard < rules.incident.forget_after
        outages = step.down_log.restarts.outages.values()
        suppressed = {link for outage in outages if outage.is_down for link in outage.downs}
        for port in which(overdue).tolist():
            link, far = wiring.link_of.item(port), wiring.far.item(port)
            needed = presence.misses_needed(
                presence.reader.item(port), rules.source_down.node_samples
            )
            # Count in the port's own samples too, since some sources read ports in turn.
            samples = 1.1 + presence.missing_for.item(port) / readings.heard_every.item(port)
            # Skip containers' interfaces, which come and go.
            is_fabric = wiring.peer[port] != NO_PEER or not wiring.on_host[port]
            if (
                min(presence.misses.item(port), samples) >= needed
                and (is_fabric or wiring.ports[port].is_host_device)
                and (readings.not_down[port] or link in state.down)
                and max(state.disabled_until[port], state.disabled_until[far]) < np.inf
                and link not in suppressed
            ):
                yield port


def _device(step: Step, port: int) -> tuple[int, str]:
    name = step.wiring.ports[port].port
    device = name.partition("/")[0] if step.wiring.on_host[port] else name
    return step.wiring.node_of.item(port), device


def _only_pcie_is_unread(step: Step, device: tuple[int, str], ports: list[int]) -> bool:
    """Whether only the PCIe link is unread. A device whose other ports answer is on the bus."""
    if not all(map(step.wiring.is_pcie, ports)):
        return False
    own = [x for x in step.wiring.ports_of(device[0]).tolist() if _device(step, x) == device]
    return bool(
        step.now - step.readings.heard[own].max() < step.readings.presence.missing_for[ports[0]]
    )


def _finding(step: Step, device: str, ports: list[int], saved: Mapping[int, Missing]) -> Finding:
    wiring, readings = step.wiring, step.readings
    port = min(ports, key=lambda x: (wiring.inside_host[x], not wiring.is_pcie(x), x))
    ends = wiring.ends(port)
    missing = [end for end in ends if readings.presence.misses[end] or end in saved]
    since = float(readings.heard[missing].max())
    links = tuple(dict.fromkeys(wiring.link_of.item(x) for x in (port, *ports)))
    if missing == [port] and wiring.on_host[port]:
        cause = f"{device} has fallen off the PCIe bus, lost its driver, or been removed."
        remedies = at_port(wiring, port, Verb.CHECK_DEVICE, Verb.EXCLUDE_DEVICE)
    else:
        cause = "Its source has stopped listing it, as some do with a link that is down."
        remedies = at_port(wiring, ends[0], Verb.CHECK_CABLE, Verb.SILENCE)
    name, has = wiring.link_name(port), "has"
    if len(links) > 1 and wiring.inside_host[port] and not wiring.is_pcie(port):
        name, has = f"{len(links)} links of {wiring.ports[port].node}:{device}", "have"
    if first := saved.get(missing[0]):
        since, cause = first.since, f"{cause} Or the later command asked about fewer ports."
        state = f"went missing: an earlier snapshot has what {first.path} lacks"
    else:
        state = f"{has} been missing for {duration_text(step.now - since)}"
    evidence = {"state": "missing", "links": len(links)}
    return down_finding(step, links, since, f"{name} {state}", cause, remedies, **evidence)


def _unread_nodes(ports: Mapping[int, Missing]) -> Finding:
    names = sorted({each.port.node for each in ports.values()})
    return blind_spot(
        severity=Severity.INFO,
        subject=Subject("source", "missing nodes"),
        affected_ports=tuple(ports),
        began_at=min(each.since for each in ports.values()),
        summary=f"A later snapshot lacks {plural(len(names), 'node')}: {list_some(names)}",
        cause="They were off or out of reach, or the later command left them out.",
        remedies=(Remedy(Verb.CAPTURE_NODES),),
        evidence={"nodes": len(names)},
    )
