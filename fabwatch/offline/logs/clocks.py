"""Puts logs' lines on the clock of the traces beside them, or else on clocks of their own."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from fabwatch.model.addresses import AddressBook
from fabwatch.model.batch import MISSING, Batch
from fabwatch.model.log_line import Endpoint, LineType, LogLine
from fabwatch.offline.inspection.contents import PLACEHOLDERS
from fabwatch.offline.logs.reading import Log
from fabwatch.report.text import span_text
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import DAY, HOUR, MINUTE, YEAR, duration_text, iso_time

# The engine needs dates, so lines that have none count from these. No report shows them.
BOOT, NO_CLOCK = DAY, 5 * 365 * DAY

_ZONE_STEP, _MAX_ZONE = 15 * MINUTE, 14 * HOUR
_SKEW = 30.0  # Seconds by which clocks that agree may differ.
_MAX_COMPARED = 200
_ZONE = "as if from another time zone (set TZ to the log's, if its times have none)"
_STATES = {LineType.LINK_DOWN, LineType.LINK_UP, LineType.LINK_INIT, LineType.PORT_REMOVED}

Spans = Sequence[tuple[float, float]]  # The times of the samples around each link down.
Downs = Mapping[str, Spans]  # By node.


class Timeline(NamedTuple):
    lines: list[LogLine]  # In order of time.
    end: float
    base: float | None = None  # BOOT or NO_CLOCK, if its dates are made up.


def with_year_of(log: Log, end: float) -> None:
    """Move the times that have no year to the year that is nearest a trace's end."""
    latest = min(end + YEAR / 2, max(log.modified, end) + DAY)

    def moved(time: float | None) -> float | None:
        if time is None:
            return None
        moment = datetime.fromtimestamp(time, UTC).astimezone().replace(tzinfo=None)
        year = moment.year + int((latest - time) // YEAR)
        is_leap_day = (moment.month, moment.day) == (2, 29)
        return moment.replace(year=year - year % 4 * is_leap_day).timestamp()

    if log.last and log.lines and log.lines[-1].year_is_guessed:
        log.last.time = moved(log.last.time)
    log.lines = [
        replace(x, time=moved(x.time), last_time=moved(x.last_time)) if x.year_is_guessed else x
        for x in log.lines
    ]


def dated(logs: Sequence[Log]) -> Timeline:
    lines = sorted((x for log in logs for x in log.lines if x.time), key=lambda x: x.time or 0)
    ends = (log.last.time or 0 for log in logs if log.last and any(x.time for x in log.lines))
    return Timeline(lines, max((*ends, *(x.last_time or x.time or 0 for x in lines)), default=0))


def undated(logs: Sequence[Log]) -> Iterator[Timeline]:
    """Yield each boot of each host, and the lines with no time at all, which keep their order."""
    boots: dict[str | None, list[Timeline]] = {}
    # Two dmesg files of one boot go on from each other.
    for log in sorted(logs, key=lambda x: next((y.uptime for y in x.lines if y.uptime), 0)):
        last = None
        for line in (x for x in log.lines if not x.time and x.uptime is not None):
            time, own = BOOT + (line.uptime or 0), boots.setdefault(line.at.node, [])
            if not own or time < (own[-1].lines[-1].time or 0) - _SKEW:
                own.append(Timeline([], 0, BOOT))
            own[-1].lines.append(replace(line, time=time))
            last = own
        if last and log.last and log.last.uptime and len({x.at.node for x in log.lines}) == 1:
            last[-1] = last[-1]._replace(end=BOOT + log.last.uptime)
    for boot in (boot for own in boots.values() for boot in own):
        yield boot._replace(lines=sorted(boot.lines, key=lambda x: x.time or 0))
    hosts: dict[str | None, list[LogLine]] = {}
    for line in (x for log in logs for x in log.lines if not x.time and x.uptime is None):
        own_lines = hosts.setdefault(line.at.node, [])
        own_lines.append(replace(line, time=NO_CLOCK + len(own_lines)))
    yield from (Timeline(lines, 0, NO_CLOCK) for lines in hosts.values())


def downs_in(steps: Iterable[tuple[float, list[Batch]]], book: AddressBook) -> Downs:
    """List the link downs that counters and states show, for the nodes at both ends."""
    downs: dict[str, list[tuple[float, float]]] = {}
    last: dict[object, tuple[np.ndarray, np.ndarray]] = {}
    for batch in (batch for _, batches in steps for batch in batches):
        counters = (batch.counters.get(name) for name in ("link_downs", "link_transitions"))
        columns = [np.where(x.raw == MISSING, np.nan, x.raw) if x else None for x in counters]
        columns.append(-batch.gauges["up"] if "up" in batch.gauges else None)
        time = np.broadcast_to(batch.time, len(batch.ports))
        for place, new in ((place, x) for place, x in enumerate(columns) if x is not None):
            key = batch.source.name, place, len(new), batch.ports[:1]
            old, then = last.get(key, (new, time))
            for row in np.flatnonzero(new > old).tolist():
                for node in _nodes_of_link(book, *batch.ports[row][:2]):
                    downs.setdefault(node, []).append((then[row], time[row]))
            last[key] = np.where(np.isnan(new), old, new), np.where(np.isnan(new), then, time)
    return downs


def _nodes_of_link(book: AddressBook, node: str, port: str) -> set[str]:
    found, wiring = book.locate(Endpoint(node, port)), book.wiring
    far = wiring.ports[wiring.far[found.port]].node if found and found.port is not None else node
    return {short_host(node).lower(), short_host(far).lower()}


def check_clock(
    log: Log, period: tuple[float, float], downs: Downs, book: AddressBook, is_trace: bool
) -> Iterator[str]:
    """Warn if a log's clock is not the trace's, and leave out the downs that would count twice."""
    if not (times := [x.time for x in log.lines if x.time]):
        return
    (start, end), last = period, max(*times, (log.last and log.last.time) or 0)
    anywhere = [span for spans in downs.values() for span in spans]
    counted = {}  # The lines on links' states, with the downs that they may repeat.
    for line in (x for x in log.lines if x.time and x.type in _STATES):
        node = short_host(book.named(line.at).node or "").lower()
        if spans := downs.get(node, anywhere if node in PLACEHOLDERS else ()):
            counted[line] = spans
    near = {x: y for x, y in counted.items() if start - DAY <= (x.time or 0) <= end + DAY}
    offset, fits = _offset(near or counted, period, _MAX_ZONE if near else math.inf)
    # One down may fit by chance, unless the log has nothing else to say of the trace's period.
    is_shifted = offset and fits > (not near or any(start <= x <= end for x in times))
    gap = max(start - last, min(times) - end)
    if is_shifted and abs(offset) <= _MAX_ZONE:
        side = "behind" if offset > 0 else "ahead of"
        why = f"its link downs are {abs(offset) / HOUR:g} h {side} the trace's, {_ZONE}"
    elif (is_trace or is_shifted) and gap > _SKEW:
        cause = _ZONE if gap <= _MAX_ZONE else "as if from another run, or with a wrong date"
        why = f"it misses the trace's period by {duration_text(gap)}, {cause}"
    elif fits and all(x.at.node in PLACEHOLDERS and x.at.node not in downs for x in near):
        why = "it names no host, and its link downs are at the same times as the trace's"
    else:
        return
    repeats = near or (counted if is_shifted else {})
    log.lines = [x for x in log.lines if x not in repeats]
    yield (
        f"{log.path}: {why}. The log has {span_text(iso_time(min(times)), iso_time(last))}, and"
        f" the trace {span_text(iso_time(start), iso_time(end))}"
        + ". Its ups and downs are left out where the trace counts downs"
        * bool(repeats)
    )


def _offset(
    counted: Mapping[LogLine, Spans], period: tuple[float, float], limit: float
) -> tuple[float, int]:
    """Find the shift, in quarter hours, that best fits logged downs to counted ones. Count them."""
    logged = [x for x in counted if x.type in (LineType.LINK_DOWN, LineType.PORT_REMOVED)]
    logged, fits = logged[:: len(logged) // _MAX_COMPARED + 1], Counter[int]()
    for line in logged:
        spans = (np.array(counted[line]) - (line.time or 0) + (-_SKEW, _SKEW)) / _ZONE_STEP
        steps = np.stack([np.ceil(spans[:, 0]), np.floor(spans[:, 1]) + 1], 1).astype(int)
        found = {x for a, b in steps[steps[:, 0] < steps[:, 1]].tolist() for x in range(a, b)}
        fits.update(x for x in found if abs(x) * _ZONE_STEP <= limit)
    best = max(fits, key=lambda x: (fits[x], x % 4 == 0, -abs(x)), default=0)
    best *= fits[best] > 2 * fits[0]
    within = sum(period[0] <= (x.time or 0) + best * _ZONE_STEP <= period[1] for x in logged)
    return (best * _ZONE_STEP, fits[best]) if 2 * fits[best] > within else (0, 0)
