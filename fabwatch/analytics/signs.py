"""What was known of each link at the end of a day, and whether it warned in the week after."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from fabwatch.analytics import frames
from fabwatch.model.event_log import EntryType
from fabwatch.model.link_measures import COUNTS, LEVELS
from fabwatch.store.database import Reader
from fabwatch.store.link_inventory import read_days
from fabwatch.store.link_measures import SUNDAY, decoded, read_measures
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, grown, which
from fabwatch.util.units import DAY, WEEK, duration_text, plural

_MIN_WATCHED = 0.8 * WEEK  # With less, a week with no warning does not show that a link was well.
_LATELY = 100 * DAY  # `lateness` is this, divided by the time since the last failure.
_JOINS = EntryType.OPENED, EntryType.REOPENED, EntryType.KIND_CHANGED, EntryType.MERGED
_OPEN = """
SELECT min(events.at), CASE WHEN resolved THEN incidents.at END, value
FROM events JOIN incidents ON incidents.id = incident, json_each(ports)
WHERE events.type IN (SELECT value FROM json_each(?)) GROUP BY incident, value"""


class Sign(NamedTuple):
    unit: float  # The least that is worth a mention.
    words: Callable[[float], str]


def _times(count: float) -> str:
    return {1: "once", 2: "twice"}.get(round(count), f"{count:,.0f} times")


def _fold(decades: float) -> str:
    return f"{float(f'{10**decades:.2g}'):,.9g}"


# Higher is worse in each. Peers are the links of the same medium and speed.
SIGNS = {
    "ber": Sign(0.5, lambda x: f"its raw BER is {_fold(x)} times its peers'"),
    "ber_rise": Sign(0.2, lambda x: f"its raw BER rose {_fold(x)}-fold in a week"),
    "tail": Sign(1, lambda x: f"its FEC tail is {x:.1f} symbols longer than its peers'"),
    "tail_rise": Sign(0.5, lambda x: f"its FEC tail grew by {x:.1f} symbols in a week"),
    "dimness": Sign(0.5, lambda x: f"it receives {x:.1f} dB less light than its peers"),
    "light_fall": Sign(0.3, lambda x: f"its light fell by {x:.1f} dB in a week"),
    "heat": Sign(3, lambda x: f"a module is {x:.0f} °C hotter than its peers"),
    "heat_rise": Sign(2, lambda x: f"a module warmed by {x:.0f} °C in a week"),
    "bounces": Sign(0.5, lambda x: f"it went down {_times(x)} in a week"),
    "retrainings": Sign(0.5, lambda x: f"it retrained {_times(x)} in a week"),
    "lateness": Sign(2, lambda x: f"it last failed {duration_text(_LATELY / x)} ago"),
    "failures": Sign(0.5, lambda x: f"it has failed {_times(x)}"),
    "repairs": Sign(0.5, lambda x: f"it was repaired {_times(x)}"),
    "failed_repairs": Sign(0.5, lambda x: f"{plural(round(x), 'repair')} of it failed"),
}


class Week(NamedTuple):
    start: float
    links: Indices  # Ids.
    signs: Floats  # A row for each of `SIGNS`, and a column for each link. NaN is unknown.
    warned: Bools


class Past:
    """The stored links, measures and failures. Arrays are by link id, unless they are by place."""

    def __init__(self, database: Reader, now: float) -> None:
        self._database, self._now = database, now
        links = frames.links(database, ["medium", "speed_gbps"])
        self._size = size = links.index.max() + 1 if len(links) else 0
        failures = frames.failures(database, links)
        self.failures = failures[~failures["shared"] & (failures["time"] <= now)]
        kinds = EntryType.REPAIRED, EntryType.REPAIR_FAILED
        repairs = frames.with_links(frames.entries(database, kinds), links)
        logs = self.failures, *(repairs[repairs["type"] == x.value] for x in kinds)
        self._logs = [(x["time"].to_numpy(), x["place"].to_numpy()) for x in logs]
        opened = database.rows(_OPEN, json.dumps(_JOINS))
        incidents = pd.DataFrame(opened, columns=["time", "until", "port"])
        incidents = frames.with_links(incidents.astype({"time": float, "until": float}), links)
        self._open = incidents[["time", "until", "place"]].fillna(np.inf).to_numpy(float).T
        links["peers"] = links.groupby(["medium", "speed_gbps"], dropna=False).ngroup()
        links = links[["since", "until", "place", "peers"]].reindex(range(size))
        self._since, self._until = links[["since", "until"]].to_numpy().T
        # An id that has no row gets a place of its own.
        self._place, self._peers = links[["place", "peers"]].fillna(size).to_numpy(np.intp).T
        self._measures = read_measures(database, 0, int(now // DAY))

    def weeks(self) -> Iterator[Week]:
        """Yield each whole week, in order, with the links whose outcome is known."""
        days = {day for day, _ in self._measures if day % 7 == SUNDAY}
        for day in sorted(x for x in days if (x + 1) * DAY + WEEK <= self._now):
            start = (day + 1) * DAY
            opened, resolved, places = self._open
            is_open = self._by_place(places[(opened < start) & (resolved >= start)].astype(int))
            is_judged = (self._since < start) & (start <= self._until) & (is_open == 0)
            is_judged &= ~np.isnan(self._measure("bounces", day))  # It was watched on that day.
            times, places = self._logs[0]
            warned = self._by_place(places[(times >= start) & (times < start + WEEK)]) > 0
            seconds = np.zeros(self._size)
            for each in read_days(self._database, start, start + WEEK - 1):
                if start <= each.until < start + WEEK:
                    seconds[: len(each.seconds)] += each.seconds[: self._size]
            is_known = self._by_place(self._place, seconds) >= _MIN_WATCHED
            # After a long stop, the links that warned would be the only ones with an outcome.
            if np.count_nonzero(is_judged & is_known) > np.count_nonzero(is_judged) / 2:
                links = which(is_judged & (is_known | warned))
                yield Week(start, links, self.signs(links, day), warned[links])

    def stored(self, links: Indices) -> Indices:
        """Leave out the links whose rows are not yet committed."""
        return links[links < self._size]

    def signs(self, links: Indices, day: int) -> Floats:
        """Return what was known of some links at the end of a day, or now."""
        end, peers = min((day + 1) * DAY, self._now), self._peers[links]
        groups = [which(peers == x) for x in which(np.bincount(peers) > 0)]

        def level(name: str, days_ago: int) -> Floats:
            values = self._measure(name, day - days_ago)
            if end == self._now:  # The day may have only just begun.
                values = np.where(np.isnan(values), self._measure(name, day - days_ago - 1), values)
            return values[links] * (-1 if name.endswith("dbm") else 1)

        rows = []
        for name in ("log_ber", "fec_tail", "rx_dbm", "celsius"):
            values, better = level(name, 0), f"better_{name}"
            rise = values - level(name, 7)
            if better in LEVELS:
                rise = np.fmax(rise, level(better, 0) - level(better, 7))
            for group in groups:
                known = values[group]
                if (known := known[~np.isnan(known)]).size:
                    values[group] -= np.median(known)
            rows += [values, rise]
        for name in COUNTS:
            days = np.array([self._measure(name, day - x) for x in range(7)])
            # The sum is unknown only if each day's count is.
            rows.append((np.fmax(days, 0).sum(axis=0) + 0 * np.fmax.reduce(days))[links])
        times, places = self._logs[0]
        last = np.full(self._size + 1, -np.inf)
        np.maximum.at(last, places[times < end], times[times < end])
        rows.append(_LATELY / (end - last[self._place[links]]))
        rows += [self._by_place(places[times < end])[links] for times, places in self._logs]
        return np.array(rows, np.float32)

    def _measure(self, name: str, day: int) -> Floats:
        data = self._measures.get((day, name))
        values = decoded(name, data) if data else np.zeros(0, np.float32)
        return grown(values, self._size, np.nan)[: self._size]

    def _by_place(self, places: Indices, weights: Doubles | None = None) -> Doubles:
        """Return, for each link, how often its place is among these, or their total weight."""
        return np.bincount(places, weights, self._size + 1).astype(np.float64)[self._place]
