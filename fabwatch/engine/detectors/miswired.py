"""Detects cables that are not where the plan, or the pattern of the other cables, puts them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.detectors.slow_links import SAME_SPEED
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb, port_target
from fabwatch.model.rules import Rules
from fabwatch.model.rules.links import MiswiredRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER, Wiring, name_pattern
from fabwatch.util.arrays import Floats, Indices, which
from fabwatch.util.identity import IdentityWatcher
from fabwatch.util.units import list_some

_SAMPLES = 3
_MIN_LIKE_CABLES = 10


class Miswiring(NamedTuple):
    links: tuple[int, ...]
    against: str
    summary: str
    cause: str
    remedy: Remedy


def against_plan(wiring: Wiring) -> Iterator[Miswiring]:
    """Find cables that differ from the plan. A swap of two cables counts as one mistake."""
    mistakes: list[tuple[set[int], list[tuple[int, int]]]] = []
    of_link: dict[int, int] = {}
    for planned in wiring.misplaced or ():
        links = {int(wiring.link_of[end]) for end in planned if wiring.peer[end] != NO_PEER}
        moves = [planned]
        for earlier in {of_link[link] for link in links if link in of_link}:
            links, moves = links | mistakes[earlier][0], mistakes[earlier][1] + moves
            mistakes[earlier] = set(), []
        of_link |= dict.fromkeys(links, len(mistakes))
        mistakes.append((links, moves))
    for links, moves in mistakes:
        if links:
            wanted = [f"{wiring.place(a)} to {wiring.place(b)}" for a, b in moves]
            cause, verb = "Cables are swapped, or in the wrong port.", Verb.RECABLE_TO_PLAN
            if all(circuits := [wiring.circuit_ports.get(port) for port, _ in moves]):
                cause = "A circuit switch is not set as planned, or its fibres are swapped."
                wanted, verb = list(map(str, circuits)), Verb.SET_CROSS_CONNECTS
            yield Miswiring(
                tuple(sorted(links)),
                "plan",
                f"Not cabled as planned: {_list([wiring.link_name(x) for x in sorted(links)])}",
                cause,
                Remedy(verb, port_target(wiring, moves[0][0]), _list(wanted)),
            )


def against_rails(wiring: Wiring, rule: MiswiredRule) -> Iterator[Miswiring]:
    """Find adapters on the wrong rail. With rails, a leaf has the same adapter of each host."""
    cabled = which(wiring.on_host & (wiring.peer != NO_PEER) & ~wiring.on_host[wiring.far])
    adapters: dict[int, list[int]] = {}
    for port, host in zip(cabled.tolist(), wiring.node_of[cabled].tolist(), strict=True):
        adapters.setdefault(host, []).append(port)
    # One rail is HCA-1 on some hosts and mlx5_0 on others, so only like hosts are compared.
    leaf_of = wiring.node_of[wiring.far].tolist()
    alike: dict[tuple[int, str, frozenset[str]], list[int]] = {}
    for host, ports in adapters.items():
        model = (
            name_pattern(wiring.nodes[host].name),
            frozenset(wiring.ports[x].port for x in ports),
        )
        for port in ports if len(ports) > 1 else ():
            alike.setdefault((leaf_of[port], *model), []).append(port)
    following = voting = 0
    misplaced: dict[int, list[tuple[int, str]]] = {}
    for ports in alike.values():
        ((rail, votes),) = Counter(wiring.ports[port].port for port in ports).most_common(1)
        if len(ports) >= rule.least_votes:
            following, voting = following + votes, voting + len(ports)
        if votes >= max(rule.least_votes, rule.leaf_share * len(ports)):
            for port in (port for port in ports if wiring.ports[port].port != rail):
                misplaced.setdefault(int(wiring.node_of[port]), []).append((port, rail))
    if following < rule.pattern_share * voting:
        return
    for host, wrong in misplaced.items():
        name = wiring.nodes[host].name
        found = [f"{wiring.link_name(port)}, a leaf of rail {rail}" for port, rail in wrong]
        moves = [
            f"the cable from {wiring.ports[wiring.far[port]]} into {rail}" for port, rail in wrong
        ]
        yield Miswiring(
            tuple(sorted(int(wiring.link_of[port]) for port, _ in wrong)),
            "rails",
            f"{name} is on the wrong rails: {_list(found)}",
            "Its cables are swapped, so its traffic takes a detour through the spines.",
            Remedy(Verb.RECABLE_TO_RAILS, Target("node", name), _list(moves)),
        )


def odd_modules(
    wiring: Wiring, parts: Mapping[int, str], rule: MiswiredRule
) -> Iterator[Miswiring]:
    """Find modules paired with an unusual part. Two ends often differ by design."""
    pairs = {
        port: (part, parts[far])
        for port, part in parts.items()
        if (far := int(wiring.peer[port])) in parts
    }
    partners: dict[str, Counter[str]] = {}
    for part, other in pairs.values():
        partners.setdefault(part, Counter())[other] += 1
    usual = {}
    for part, others in partners.items():
        ((other, count),) = others.most_common(1)
        if count >= max(_MIN_LIKE_CABLES, rule.pattern_share * others.total()):
            usual[part] = other
    odd = {
        int(wiring.link_of[x]): x
        for x, (part, other) in pairs.items()
        if usual.get(part, other) != other
    }
    for link, port in odd.items():
        part, other = pairs[port]
        yield Miswiring(
            (link,),
            "modules",
            f"{wiring.link_name(link)} pairs module {part} with {other}, not with {usual[part]}",
            "The modules at its ends are an unusual pair, and may not be made for each other.",
            Remedy(Verb.CHECK_MODULE_PART, port_target(wiring, wiring.peer.item(port))),
        )


def _list(texts: list[str]) -> str:
    return list_some(texts, 4, "; ")


class MiswiredDetector(PortArrays, Detector):
    agreed = column(np.bool_, False)  # Ends whose speeds once agreed are known to share a cable.

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rule, self._circuit_settle = rules.miswired, rules.circuit.settle
        self._disagreeing = Persistence()
        self._cabling = IdentityWatcher()
        self._miswirings: list[Miswiring] = []
        self._since: dict[tuple[int, ...], float] = {}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._since = codec.pairs("since", tuple[int, ...], float, self._since)

    def parts(self) -> dict[str, Part]:
        return {"disagreeing": self._disagreeing}

    def update(self, step: Step) -> Iterator[Finding]:
        wiring, parts = step.wiring, step.readings.inventory.parts
        if self._cabling.changed(wiring, parts):
            planned = wiring.misplaced is not None
            wrong = against_plan(wiring) if planned else against_rails(wiring, self._rule)
            self._miswirings = [*wrong, *odd_modules(wiring, parts, self._rule)]
        found = [*self._miswirings, *self._disagreements(step)]
        self._since = {each.links: self._since.get(each.links, step.now) for each in found}
        for each in found:
            # A circuit switch may be changed a moment before its table is.
            waits = step.now - self._since[each.links] < self._circuit_settle and not step.is_final
            if waits and any(wiring.circuit_ports.keys() & wiring.ends(x) for x in each.links):
                continue
            yield Finding(
                kind=Kind.MISWIRED,
                severity=Severity.INFO if each.against == "modules" else Severity.WARNING,
                subject=step.subject(each.links[0]),
                ports=tuple(end for link in each.links for end in wiring.ends(link)),
                began_at=self._since[each.links],
                summary=each.summary,
                cause=each.cause,
                remedies=(each.remedy,),
                evidence={"against": each.against, "links": len(each.links)},
            )

    def _disagreements(self, step: Step) -> Iterator[Miswiring]:
        wiring, readings = step.wiring, step.readings
        track = readings.gauges.get("speed_gbps") or readings.gauges.get("lanes")
        for part in (self, self._disagreeing):
            part.fit(readings.size)
            part.forget(step.recabled)
        if track and track.sampled:
            slower = ports = which(track.fresh & ~self.agreed)
            if ports.size:
                ports = ports[wiring.peer[ports] >= 0]
                ratio = _to_far_end(step, ports)
                self.agreed[ports] = (ratio > SAME_SPEED) & (ratio < 1 / SAME_SPEED)
                slower = ports[(ratio <= SAME_SPEED) & readings.not_down[ports]]
            self._disagreeing.needs(step.rules.every.miswired.disagree_for, _SAMPLES)
            self._disagreeing.update(slower, track.fresh, track.span, track.at)
        for port in self._disagreeing.active_ports.tolist():
            yield Miswiring(
                (int(wiring.link_of[port]),),
                "ends",
                f"{wiring.link_name(port)} has a different speed or width at each end",
                "Both ends of a cable run at one speed, so these ports are not on one cable.",
                Remedy(Verb.TRACE_CABLE, port_target(wiring, port)),
            )


def _to_far_end(step: Step, ports: Indices) -> Floats:
    """Divide each port's speed by its peer's. A gearbox changes lanes, so those are a fallback."""
    far, measures = step.wiring.far[ports], map(step.readings.latest, ("speed_gbps", "lanes"))
    by_speed, by_lanes = (each[ports] / each[far] for each in measures)
    return np.where(np.isnan(by_speed), by_lanes, by_speed)
