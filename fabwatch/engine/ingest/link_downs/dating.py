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
        near = [
            x
            for x in lines.at((*ends, *(wiring.ports[x].node for x in ends)))
            if _fits(event, x, max_skew)
        ]
        own = [x for x in near if x.ports and x.line.type is not LineType.LINK_CHANGED]
        found = [x for x in own if x.ports[0] in ends and _is_nearest(event, histories, x.time)]
        for end in ends:
            portless = [x for x in near if x not in own and x.node == wiring.ports[end].node]
            if portless:
                links = wiring.link_of[wiring.ports_of(wiring.node_of[end])].tolist()
                losses = (x for link in histories.keys() & links for x in histories[link].losses)
                found += _unclaimed(portless, [x for x in losses if x is not event])
        if found:
            best = min(found, key=partial(_rank, event))
            event.logged_at = best.time
            lines.attach(best, best.ports[0] if best in own else ends[0])
            changed.add(event.link)
    return changed


def _fits(event: LinkDownEvent, each: Located, max_skew: float) -> bool:
    line = each.line
    is_sign = line.type in _SIGNS and line.origin is not Origin.JOB and line.time == each.time
    limit = _READ_LAG if line.type is LineType.LINK_CHANGED else max_skew
    return is_sign and _gap(event, each.time) <= limit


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


def _unclaimed(lines: list[Located], others: list[LinkDownEvent]) -> list[Located]:
    """Of a node's lines with no port, return those that its other downs cannot have caused."""
    spans = [(x.after - _READ_LAG, x.by, 2 * x.times) for x in others]  # A down, and a return.
    spans += [(x.downtime.seen, x.ended, 1) for x in others if x.downtime and x.ended]
    claimed = {x for x in lines if any(after < x.time <= by for after, by, _ in spans)}
    expected = sum(n for after, by, n in spans if any(after < x.time <= by for x in claimed))
    # If there are more, one of those may be this down's, and a later one only its return.
    return [x for x in lines if x not in claimed] if len(claimed) <= expected else []
