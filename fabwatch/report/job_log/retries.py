"""Finds the end that a job's earliest retry errors share.

A rank exits after its first error, and its peers then run out of retries towards it. So an error
may be only a consequence if the accused host reported one of its own. That needs no clock.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from fabwatch.report.job_log.digest import End, Event
from fabwatch.util.units import list_some, plural

# Seconds. A consequence comes a retry budget after its cause: 7.5 s in NCCL 2.14, and 30 s now.
FIRST_WAVE = 5.0
_MANY = 3  # Two hosts can share a neighbour by chance, as in any ring.


class Confidence(StrEnum):
    HIGH = auto()
    MEDIUM = auto()
    LOW = auto()


class Scope(StrEnum):
    ADAPTER = auto()
    HOST = auto()  # Several of its adapters, or one that the log does not give.
    PAIR = auto()
    FABRIC = auto()


class Blamed(NamedTuple):
    scope: Scope
    confidence: Confidence
    suspects: list[End]
    events: Sequence[Event]  # The lines that show it.
    reasons: list[str]


class _Shared(NamedTuple):
    """A host that is at one end of each of some errors."""

    host: str
    errors: Sequence[Event]
    ends: list[End]  # Its adapters that they give, or else only the host.
    accusers: list[str]
    accused: list[str]

    @property
    def others(self) -> int:
        """Count the other hosts. Bare LIDs or GIDs on different rails may be one host's."""
        bare = {x.peer.host: x.at.adapter for x in self.errors if x.peer.host == x.peer.adapter}
        rails = Counter(rail for address, rail in bare.items() if address != self.host)
        return len({*self.accusers, *self.accused} - bare.keys()) + max(rails.values(), default=0)

    @property
    def is_one_adapter(self) -> bool:
        return len(self.ends) == 1 and self.ends[0].adapter is not None

    def blamed(self, confidence: Confidence, *doubts: str) -> Blamed:
        name = str(self.ends[0]) if self.is_one_adapter else self.host
        facts = [f"{list_some(self.accusers, 3)} could not reach it"] * bool(self.accusers)
        facts += [f"it could not reach {list_some(self.accused, 3)}"] * bool(self.accused)
        reasons = [f"The earliest retry errors all have {name} at one end: {', and '.join(facts)}."]
        rails = rails_of(self.errors)
        if not self.is_one_adapter and (count := max(len(rails), len(self.ends))) > 1:
            reasons.append(f"They are on {count} rails, so one cable is unlikely to explain them.")
            if confidence is Confidence.MEDIUM:  # A cascade looks just like that.
                confidence = Confidence.LOW
        elif not self.is_one_adapter:
            reasons.append("The lines do not give its adapter.")
            if rails:
                reasons[-1] += f" The others used {rails[0]}: start with its own on that rail."
        if not self.accused:
            reasons.append("A peer that had crashed would look the same, so check that it was up.")
        scope = Scope.ADAPTER if self.is_one_adapter else Scope.HOST
        return Blamed(scope, confidence, self.ends, self.errors, [*reasons, *doubts])


def rails_of(errors: Sequence[Event]) -> list[str]:
    return sorted({x.at.adapter for x in errors if x.at.adapter and x.at.has_port})


def blame(errors: Sequence[Event]) -> Blamed:
    """Take the retry errors, the earliest first."""
    # PyTorch repeats NCCL's last error, without the host that had it.
    accused = {x.peer.host for x in errors if x.at.host}
    errors = [x for x in errors if x.at.host or x.peer.host not in accused]
    causes = _causes(errors)
    if (start := errors[0].line.time) is None:
        return _undated(errors, causes)
    wave = _before_exit([x for x in errors if (x.line.time or start) <= start + FIRST_WAVE])
    if errors[-1].line.time is None:
        return _undated(wave, _causes(wave))
    root = _shared(causes)
    if first := _shared(wave):
        if root and root.host != first.host and len(first.accusers) < _MANY:
            doubt = (
                f"If the hosts' clocks differ by {FIRST_WAVE:g} s or more, it may be {root.host}."
            )
            return first.blamed(Confidence.MEDIUM, doubt)
        is_root = bool(root) or not {x.place for x in wave}.isdisjoint(x.place for x in causes)
        if len(first.accusers) >= _MANY or (is_root and first.others >= _MANY):
            return first.blamed(Confidence.HIGH)
        # If all else follows from one pair, a clock that is behind may have added the third host.
        is_firm = root or (len(_pairs(causes)) > 1 and len({x.at.host for x in wave}) >= _MANY)
        return first.blamed(_confidence(root or first) if is_firm else Confidence.MEDIUM)
    if root and all(root.host in _hosts(x) for x in wave):
        return root.blamed(Confidence.MEDIUM)
    if root and len(_pairs(wave)) > 1 and not set(wave).isdisjoint(causes):
        return root.blamed(Confidence.MEDIUM, "Some as early are taken to follow from those.")
    return _half_named(wave) or _unshared(wave)


def _before_exit(wave: Sequence[Event]) -> Sequence[Event]:
    """End the wave where a host that had failed is accused on other rails: it has exited."""
    if not (first := _shared(wave)) or first.is_one_adapter:
        return wave
    own = [x for x in wave if x.at.host == first.host]
    rails = {None, *(x.at.adapter for x in own)}
    end = next((x.order[0] for x in wave if x.at.adapter not in rails), math.inf)
    is_exit = own and own[0].order[0] < end < math.inf
    return [x for x in wave if x.order[0] < end] if is_exit else wave


def _undated(errors: Sequence[Event], causes: Sequence[Event]) -> Blamed:
    root, first = _shared(causes), _shared(_opening(errors))
    by_order = "That rests on their order in the file, since the lines have no time."
    is_firm = root and root.accusers and root.accused
    if root and first and root.host != first.host and first.others >= _MANY and not is_firm:
        if len(causes) < len(errors) and len(first.errors) < len(errors):
            return first.blamed(Confidence.LOW, by_order, f"Otherwise it is {root.host}.")
        return first.blamed(Confidence.MEDIUM, by_order)
    if root:
        return root.blamed(_confidence(root))
    if first and len(first.errors) < len(errors):
        is_few = not set(first.errors) <= set(causes) or len(causes) > 2 * len(first.errors)
        is_chance = first.others < _MANY and is_few
        return first.blamed(Confidence.LOW if is_chance else Confidence.MEDIUM, by_order)
    if first:
        other = next(iter(_hosts(causes[0]) - {first.host}), "") or "its peer"
        doubt = f"The lines have no time. If the rest followed its own error, suspect {other}."
        is_clear = first.others >= _MANY and first.is_one_adapter
        return first.blamed(Confidence.MEDIUM if is_clear else Confidence.LOW, doubt)
    return _half_named(causes) or _unshared(causes)


def _causes(errors: Sequence[Event]) -> list[Event]:
    """Leave out the errors that may be consequences, working inwards from the last to fail."""
    reports = defaultdict(list)
    for error in errors:
        reports[error.at.host].append(error)
    accusations = Counter(x.peer.host for x in errors)
    outer = [host for host in reports if not accusations[host]]
    consequences = set()
    for host in outer:
        for error in reports[host]:
            if (peer := error.peer.host) and peer in reports:
                consequences.add(error.place)
                accusations[peer] -= 1
                outer += [peer] * (not accusations[peer])
    return [x for x in errors if x.place not in consequences]


def _opening(errors: Sequence[Event]) -> Sequence[Event]:
    """Return the errors up to the first that shares no host with those before it."""
    common = _hosts(errors[0])
    for count, error in enumerate(errors):
        if not (common := common & _hosts(error)):
            return errors[:count] if len({x.file for x in errors}) == 1 else ()
    return errors


def _hosts(error: Event) -> set[str]:
    return {error.at.host, error.peer.host}


def _pairs(errors: Sequence[Event]) -> set[frozenset[str]]:
    return {frozenset(_hosts(x)) for x in errors}


def _around(host: str, errors: Sequence[Event]) -> _Shared:
    ends = [end for x in errors for end in (x.at, x.peer) if end.host == host]
    adapters = list(dict.fromkeys(x for x in ends if x.adapter))
    inward = [x for x in errors if x.peer.host == host and not x.peer.adapter]
    own = {(x.peer.host, x.at.adapter) for x in errors if x.at.host == host}
    is_answered = any((x.at.host, x.at.adapter) in own for x in inward)
    # One cable cannot explain several rails, unless it also failed in both directions.
    if len(adapters) == 1 and len(rails_of(inward)) > 1 and not is_answered:
        adapters = [adapters[0]._replace(adapter=None)]
    accusers = dict.fromkeys(str(x.at._replace(adapter=None)) for x in errors if x.at.host != host)
    accused = dict.fromkeys(x.peer.host for x in errors if x.peer.host not in (host, ""))
    return _Shared(host, errors, adapters or ends[:1], list(accusers), list(accused))


def _shared(errors: Sequence[Event]) -> _Shared | None:
    """Find the one host that every error has. The ends of a single pair do not count."""
    common = set.intersection(*map(_hosts, errors)) - {""} if errors else set()
    found = [_around(host, errors) for host in common]
    if len(found) == 2 and any(len(x.ends) > 1 for x in found):
        found = [x for x in found if x.is_one_adapter]  # It failed towards several of the other's.
        return found[0] if found else None
    return found[0] if len(found) == 1 and found[0].others > 1 else None


def _confidence(shared: _Shared) -> Confidence:
    is_mutual = shared.accusers and shared.accused and shared.is_one_adapter and shared.others > 1
    return Confidence.HIGH if is_mutual or shared.others >= _MANY else Confidence.MEDIUM


def _half_named(errors: Sequence[Event]) -> Blamed | None:
    """Find one host that appears by its name where it reports, and by an address where accused."""
    found = []
    for address in (x for x, _ in Counter(x.peer.host for x in errors).most_common(2)):
        inward = [x for x in errors if x.peer.host == address and not x.peer.has_name]
        outward = [x for x in errors if x.peer.host != address]
        if inward and len(hosts := {x.at.host for x in outward}) == 1:
            accused, reporter = _around(address, inward), _around(hosts.pop(), outward)
            if reporter.host and reporter.host not in accused.accusers:
                found.append((accused, reporter))
    for accused, reporter in found:
        if max(accused.others, reporter.others) > 1:
            best = reporter if reporter.others > 1 else accused
            same = f"{accused.host} is probably {reporter.host}, which all the other errors have."
            blamed = best.blamed(Confidence.MEDIUM)
            return blamed._replace(events=errors, reasons=[blamed.reasons[0], same])
    return None


def _unshared(errors: Sequence[Event]) -> Blamed:
    pairs, first = _pairs(errors), errors[0]
    is_named = all(x.at.has_name and x.peer.has_name for x in errors)
    if not frozenset.intersection(*pairs) - {""} and len(pairs) >= (2 if is_named else _MANY):
        reasons = [
            f"The earliest retry errors are between {plural(len(pairs), 'pair')} of hosts with no"
            f" end in common. The first is from {first.at} to {first.peer}."
        ]
        if not is_named:
            reasons.append("But the unnamed peers may be one host's adapters, or its cascade.")
        is_clear = is_named and len(frozenset.union(*pairs)) >= 2 * _MANY
        return Blamed(
            Scope.FABRIC, Confidence.MEDIUM if is_clear else Confidence.LOW, [], errors, reasons
        )
    own = [x for x in errors if _hosts(x) == _hosts(first)]
    near = errors if all(x.at.host == first.at.host for x in errors) else own
    hosts = dict.fromkeys(end.host for x in near for end in (x.at, x.peer) if end.host)
    sides = [_around(x, near).ends for x in hosts]
    reasons = [f"{first.at} could not reach {first.peer}. One pair cannot tell its ends apart."]
    if any(len(ends) > 1 for ends in sides):
        reasons.append("Several adapters failed, so no one cable explains it.")
    if len(own) < len(errors):
        other = next(x for x in errors if _hosts(x) != _hosts(first))
        reasons.append(f"{other.at} could not reach {other.peer}, which may be the same pair.")
    return Blamed(Scope.PAIR, Confidence.LOW, [x for ends in sides for x in ends], errors, reasons)
