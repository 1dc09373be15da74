"""Finds the log line that gives a link down its exact time."""

from collections.abc import Iterable, Mapping
from functools import partial

from fabwatch.engine.ingest.link_downs.link_state import LinkDownEvent, LinkDownHistory
from fabwatch.engine.ingest.logs.recent import Located, RecentLines
from fabwatch.model.log_line import LineType, Origin
from fabwatch.model.wiring import Wiring

# The best first. A manager logs a trap at once, and a removed port only after its next sweep.
_SIGNS = LineType.LINK_DOWN, LineType.LINK_CHANGED, LineType.PORT_REMOVED
_READ_LAG = 2.0  # Seconds by which a counter may trail the trap of its own down.


def date_downs(
    events: Iterable[LinkDownEvent],
    histories: Mapping[int, LinkDownHistory],
    lines: RecentLines,
    wiring: Wiring,
    max_skew: float,
) -> set[int]:
    """Set `logged_at` where a line fits, and return the links that have changed."""
    changed = set()
    for event in (each for each in events if each.logged_at is None and each.times):
        ends = wiring.ends(event.link)
        nodes = {wiring.ports[end].node for end in ends}
        is_alone: bool | None = None
        found: list[Located] = []
        for each in lines.at((*ends, *nodes)):
            if each.line.type not in _SIGNS or each.line.origin is Origin.JOB:
                continue
            is_own = not set(ends).isdisjoint(each.ports)
            if each.line.time != each.time or (each.ports and not is_own):
                continue
            is_trap = each.line.type is LineType.LINK_CHANGED
            if _gap(event, each.time) > (_READ_LAG if is_trap else max_skew):
                continue
            if is_trap or not is_own:
                is_alone = _is_alone(event, histories, wiring) if is_alone is None else is_alone
                found += [each] * is_alone
            elif _is_nearest(event, histories, each.time):
                found.append(each)
        if found:
            best = min(found, key=partial(_rank, event))
            event.logged_at = best.time
            lines.attach(best, best.ports[0] if best.ports else ends[0])
            changed.add(event.link)
    return changed


def _gap(event: LinkDownEvent, time: float) -> float:
    return max(event.after - time, time - event.by, 0)


def _rank(event: LinkDownEvent, each: Located) -> tuple[int, float, float]:
    """A link's return gives a trap too, so the first one is its down."""
    is_trap = each.line.type is LineType.LINK_CHANGED
    return _SIGNS.index(each.line.type), 0 if is_trap else _gap(event, each.time), each.time


def _is_nearest(
    event: LinkDownEvent, histories: Mapping[int, LinkDownHistory], time: float
) -> bool:
    """Whether a line fits no other down of its link better."""
    others = (x for x in histories[event.link].losses if x is not event and x.times)
    return not any(x.logged_at == time or _gap(x, time) < _gap(event, time) for x in others)


def _is_alone(
    event: LinkDownEvent, histories: Mapping[int, LinkDownHistory], wiring: Wiring
) -> bool:
    """Whether no other down or return at these nodes could have caused a line with no port."""
    ports = wiring.ports_of_all(wiring.node_of[list(wiring.ends(event.link))])
    start, end = event.after - _READ_LAG, event.by
    for link in histories.keys() & wiring.link_of[ports].tolist():
        for other in (each for each in histories[link].losses if each is not event):
            spans = [(other.after, other.by)]
            if other.downtime and other.ended:
                spans.append((other.downtime.seen, other.ended))
            if any(after < end and start < by for after, by in spans):
                return False
    return True
