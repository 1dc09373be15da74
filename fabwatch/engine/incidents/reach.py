"""Finds the faults that are near enough to a symptom to have caused it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property

from fabwatch.engine.incidents.clusters import OUTAGES
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.wiring import NO_PEER

_Place = tuple[str, object]
_TAKE_CAPACITY = *OUTAGES, Kind.DEGRADED
_TIMEOUTS_PER_LOSS = 10  # A lost packet gives one at most, but a count of errors can miss losses.
_LOSSES = Kind.DISCARDS, Kind.RETRANSMITS


class _Reach(Flag):
    """Where a symptom can show, other than on its cause's own links."""

    HOST = auto()  # On another link of the same host.
    TRUNKS = auto()  # On a trunk of a switch that the cause touches.
    PARALLEL = auto()  # The same, but only if the cause is on a trunk too.
    SWITCH = auto()  # On any port of such a switch.
    JOB = auto()  # Anywhere in a job that needs the cause's links, or below a faulty trunk.


# Each symptom's reach, and the other symptoms that can cause it. They are judged in this order.
SYMPTOMS: dict[Kind, tuple[_Reach, tuple[Kind, ...]]] = {
    Kind.IDLE_RAIL: (_Reach.HOST, (Kind.CONGESTION,)),
    Kind.CONGESTION: (_Reach.HOST | _Reach.PARALLEL, (Kind.IDLE_RAIL,)),
    Kind.ROUTING: (_Reach.SWITCH | _Reach.JOB, ()),
    Kind.DISCARDS: (_Reach.TRUNKS, (Kind.CONGESTION,)),
    Kind.RETRANSMITS: (_Reach.JOB, (Kind.CONGESTION, Kind.ROUTING, Kind.DISCARDS)),
    Kind.IMBALANCE: (_Reach.TRUNKS, ()),
}
CAUSING = {cause for _, causes in SYMPTOMS.values() for cause in causes}


@dataclass(slots=True)
class Cause:
    subject: Subject
    kind: Kind
    ports: tuple[int, ...]  # With those that it stalls.
    began_at: float
    felt_by: float  # The latest that its symptoms can begin, away from its own links.
    until: float  # The latest that it can have harmed traffic.
    seen_at: float
    warned_at: float | None = None
    was_idle: bool = False  # Its links are known to have carried nothing before it.
    roots: tuple[int, ...] = ()  # Its ports, without those that it stalls.
    losses: float | None = None  # The most packets that it has lost a second, if that is known.
    only_slows: bool = False  # It is a full link, so traffic still moves.
    is_blackhole: bool = False  # Wrong routes, which lose packets wherever those pass.

    @property
    def key(self) -> tuple[Subject, Kind]:
        return self.subject, self.kind


class Search:
    """Finds the causes of the symptoms of one kind."""

    def __init__(
        self, step: Step, symptoms: list[Finding], causes: list[Cause], late_after: float
    ) -> None:
        self._step, self._symptoms, self._causes = step, symptoms, causes
        self._kind, self._late_after = symptoms[0].kind, late_after
        self._reach, self._by_symptoms = SYMPTOMS[self._kind]

    @cached_property
    def _at(self) -> dict[_Place, list[Cause]]:
        at: dict[_Place, list[Cause]] = {}
        for cause in self._causes:
            if (
                not cause.kind.traits.symptom
                or cause.kind in self._by_symptoms
                or cause.is_blackhole
            ):
                for place in set(self._places_of(cause)):
                    at.setdefault(place, []).append(cause)
        return at

    @cached_property
    def _suffering(self) -> Counter[_Place]:
        """How many symptoms each place has, leaving out those on the faulty links themselves."""
        link_of = self._step.wiring.link_of
        away = (
            x
            for x in self._symptoms
            if not any(("link", link_of.item(port)) in self._at for port in x.ports)
        )
        return Counter(y for x in away for y in set(self._places_around(x)))

    def is_alone(self, symptom: Finding) -> bool:
        """Whether it is of one healthy link, and no other link of its jobs suffers too."""
        if symptom.subject.type != "link":
            return False
        places = set(self._places_around(symptom)) - {("job", None)}
        is_faulty = any(x in self._at for x in places if x[0] == "link")
        return not is_faulty and all(self._suffering[x] <= 1 for x in places)

    def near(self, symptom: Finding) -> list[tuple[Cause, bool]]:
        """Return each cause in reach, and whether it is so close that their onsets need not fit."""
        places = dict.fromkeys(self._places_around(symptom))
        near = ((x, place) for place in places for x in self._at.get(place, ()))
        near = (each for each in near if not self._is_too_mild(each[0], symptom))
        return [(x, self._is_close(x, place, symptom)) for x, place in near]

    def _is_too_mild(self, cause: Cause, symptom: Finding) -> bool:
        """Whether a fault on another link does too little to explain one port's symptom."""
        if symptom.subject.type != "link" or not set(symptom.ports).isdisjoint(cause.roots):
            return False
        if symptom.evidence.get("counter") == "transport_timeouts":
            return symptom.magnitude > _TIMEOUTS_PER_LOSS * (cause.losses or math.inf)
        if self._kind is Kind.DISCARDS and cause.only_slows:  # It would not single out one port.
            others = (x for x in self._symptoms if x is not symptom)
            return all(set(x.ports).isdisjoint(cause.ports) for x in others)
        return False

    def _is_close(self, cause: Cause, place: _Place, symptom: Finding) -> bool:
        if cause.is_blackhole:  # It loses the packets of every job that starts while it lasts.
            return True
        if place[0] == "link" and self._kind in _LOSSES and cause.roots:
            # A stalled port that only starts to lose packets much later has a fault of its own.
            is_own = not set(symptom.ports).isdisjoint(cause.roots)
            return is_own or cause.kind is not Kind.CONGESTION
        if place[0] != "rail":
            return place[0] == "link"
        # So has one adapter of a rail that starts to suffer long after the fault.
        link_of = self._step.wiring.link_of
        jobs = self._step.placement.traffic.crossing(link_of.item(symptom.scope[0]))
        since = max([cause.felt_by, *(x.job.start or 0 for x in jobs if not x.assumed)])
        return self._suffering[place] > 1 or symptom.began_at <= since + self._late_after

    def _places_of(self, cause: Cause) -> Iterator[_Place]:
        wiring, placement = self._step.wiring, self._step.placement
        if cause.kind is Kind.BER_DRIFT and self._kind is not Kind.RETRANSMITS:
            return
        # Lost packets make their senders retry. Only lost capacity holds up other links.
        spreads = self._kind is Kind.RETRANSMITS or cause.kind in (
            *_TAKE_CAPACITY,
            *self._by_symptoms,
        )
        spreads |= cause.is_blackhole
        spreads &= cause.kind is not Kind.BER_DRIFT  # Once it loses packets, it is `link_errors`.
        if self._kind is Kind.IDLE_RAIL and cause.kind is Kind.CONGESTION:
            spreads = False  # On the host's other adapters, it is the effect of the idle rail.
        is_loss = not (cause.kind in OUTAGES or cause.kind.traits.drops_link)
        may_worsen = cause.warned_at and cause.kind not in (*OUTAGES, Kind.CONGESTION)
        for port in (each for each in cause.ports if each < len(wiring)):
            link, node = wiring.link_of.item(port), wiring.node_of.item(port)
            yield "link", link
            if not spreads or cause.was_idle:
                continue
            yield "node", node
            if not wiring.reaches_host(port):
                yield "fabric", None
                # One trunk's traffic moves to the other uplinks of the switch below it.
                is_above = cause.subject.type == "link" and wiring.climb[port] < 0
                yield from [("trunk", node)] * (self._kind is not Kind.CONGESTION or not is_above)
            is_unplaced = wiring.peer[port] == NO_PEER and not wiring.on_host[port]
            if is_unplaced:
                yield "unplaced", None
            if is_unplaced or not placement.knows_jobs:
                yield "job", None
            for job in placement.traffic.crossing(link):
                # One host's lossy link does not single out an adapter on another rail.
                yield "whole job" if is_loss and wiring.reaches_host(port) else "job", job
                if wiring.on_host[port] and may_worsen:
                    yield "rail", (job, wiring.ports[port].port)

    def _places_around(self, symptom: Finding) -> Iterator[_Place]:
        wiring, traffic, reach = self._step.wiring, self._step.placement.traffic, self._reach
        scope, name = symptom.subject
        if "unused_links" in symptom.evidence:  # Only a fault among the trunks changes routes.
            reach = _Reach.PARALLEL
        if scope == "fabric":
            yield "fabric", None
        elif scope == "job":
            jobs = [job for job in traffic.jobs if job.job.name == name]
            yield from ((place, job) for place in ("job", "whole job") for job in jobs)
        for port in symptom.ports:
            node, is_trunk = wiring.node_of.item(port), not wiring.reaches_host(port)
            yield "link", wiring.link_of.item(port)
            if wiring.on_host[port]:
                yield from [("node", node)] * (_Reach.HOST in reach)
            elif _Reach.SWITCH in reach or (is_trunk and _Reach.TRUNKS in reach):
                yield "node", node
                yield from [("unplaced", None)] * (wiring.peer.item(port) == NO_PEER)
            elif _Reach.JOB in reach or (is_trunk and _Reach.PARALLEL in reach):
                yield "trunk", node
        for port in (symptom.ports or symptom.affected_ports) if _Reach.JOB in reach else ():
            yield "job", None
            for job in traffic.crossing(wiring.link_of.item(port)):
                yield "job", job
                yield from [("whole job", job)] * (scope != "link")
                # Each adapter sends to the same adapter of its job's other hosts.
                if wiring.on_host[port] and self._kind is Kind.RETRANSMITS:
                    yield "rail", (job, wiring.ports[port].port)
