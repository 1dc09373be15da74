"""Stores each link's measures: a row for each day and measure, with a byte for each link id.

Counts are mostly zero, and take no room. Of the levels before the last fortnight, only those of
each week's last day are kept.
"""

import json
import math
from collections.abc import Iterator

import numpy as np
from isal import isal_zlib

from fabwatch.model.catalogue import FEC_BINS
from fabwatch.model.link_measures import COUNTS, LEVELS, MEASURES, of_links
from fabwatch.model.snapshot import Snapshot
from fabwatch.store.database import Database, Reader, Row
from fabwatch.store.link_inventory import LinkInventory, unpacked
from fabwatch.util.arrays import Doubles, Floats, grown
from fabwatch.util.units import DAY, HOUR

SUNDAY = 3  # A day's number, modulo 7.
DAYS_KEPT_WHOLE = 14
_AVERAGE_OVER = 6 * HOUR
_LOWEST_BER, _DARK_DBM = 1e-13, -30
_NOTHING = np.zeros(0, np.float32)


def measure_row(day: int, name: str, values: Floats) -> Row:
    lowest, step = MEASURES[name]
    codes = np.fmax(np.rint((values - lowest) / step).clip(0, 254) + 1, 0)  # 0 is unknown.
    data = isal_zlib.compress(codes.astype(np.uint8).tobytes())
    return Row("link_measures", {"day": day, "name": name}, {"at": (day + 1) * DAY, "data": data})


def decoded(name: str, data: bytes) -> Floats:
    lowest, step = MEASURES[name]
    values = np.append(np.nan, lowest + step * np.arange(255)).astype(np.float32)
    return values.take(np.frombuffer(unpacked(data), np.uint8))


def read_measures(database: Reader, first: int, last: int) -> dict[tuple[int, str], bytes]:
    """Return some days' rows by day and name, for `decoded`."""
    query = "SELECT day, name, data FROM link_measures WHERE day BETWEEN ? AND ?"
    return {(day, name): data for day, name, data in database.rows(query, first, last)}


class LinkMeasures:
    def __init__(self, database: Database, links: LinkInventory) -> None:
        self._database, self._links = database, links
        self._day: int | None = None
        self._today: dict[str, Floats] = {}  # By link id.
        self._yesterday: dict[str, Floats] = {}
        self._totals: dict[str, Floats] = {}  # By port, at the last sample.
        self._sampled_at = -math.inf

    def count_bounces(self, snapshot: Snapshot) -> list[Row]:
        """Build the row that stores a step's unexplained link downs, if it had any."""
        wiring, links = snapshot.wiring, self._links.ids
        found = (
            (wiring.index_of(x.ports[0]), x.times) for x in snapshot.bounces if not x.explained
        )
        if not (downs := [(links.item(wiring.link_of[x]), y) for x, y in found if x is not None]):
            return []
        day = self._turn_to(snapshot.time)
        counts = grown(self._today.get("bounces", _NOTHING), max(downs)[0] + 1, np.nan)
        for link, times in downs:
            counts[link] = np.fmax(counts[link], 0) + times
        self._today["bounces"] = counts
        return [measure_row(day, "bounces", counts)]

    def sample(self, snapshot: Snapshot) -> list[Row]:
        """Add a reading of the watched links, and build the day's rows. Call it every 5 minutes."""
        day, near = self._turn_to(snapshot.time), self._links.watched
        ids, far = self._links.ids[near], snapshot.wiring.far[near]
        size = ids.max(initial=0) + 1
        elapsed, self._sampled_at = snapshot.time - self._sampled_at, snapshot.time
        weight = min(abs(elapsed), HOUR) / _AVERAGE_OVER
        for name, values in of_links(dict(self._by_port(snapshot)), near, far):
            today = self._today[name] = grown(self._today.get(name, _NOTHING), size, np.nan)
            old = today[ids]
            if name in COUNTS:
                new = np.fmax(old, 0) + values
            else:
                earlier = grown(self._yesterday.get(name, _NOTHING), size, np.nan)[ids]
                earlier = np.where(np.isnan(old), earlier, old)
                new = np.where(np.isnan(earlier), values, earlier + weight * (values - earlier))
            today[ids] = np.where(np.isnan(values), old, new)
        return [measure_row(day, *each) for each in self._today.items()]

    def thin(self, now: float) -> None:
        """Remove the levels of the older days that end no week."""
        condition = "at < ? AND day % 7 != ? AND name IN (SELECT value FROM json_each(?))"
        values = now - DAYS_KEPT_WHOLE * DAY, SUNDAY, json.dumps([*LEVELS])
        self._database.remove_where("link_measures", condition, *values)

    def _turn_to(self, now: float) -> int:
        """Return the day's number. If it is a new one, go on from what is stored."""
        if (day := int(now // DAY)) != self._day:
            rows = read_measures(self._database, day - 1, day)
            self._yesterday, self._today = (
                {name: decoded(name, rows[x, name]) for name in MEASURES if (x, name) in rows}
                for x in (day - 1, day)
            )
            self._day = day
        return day

    def _by_port(self, snapshot: Snapshot) -> Iterator[tuple[str, Floats]]:
        size = len(snapshot.wiring)

        def current(name: str, values: Floats | Doubles) -> Floats:
            copy = grown(values, size, np.nan).astype(np.float32)
            for names, ports in snapshot.lapsed.items():
                if name in names:
                    copy[ports] = np.nan
            return copy

        def gain(name: str) -> Floats:
            before = grown(self._totals.get(name, _NOTHING), size, np.nan)[:size]
            total = self._totals[name] = current(name, snapshot.totals[name])
            gained: Floats = np.maximum(total - before, 0)
            return gained

        gauges = snapshot.gauges
        yield "bounces", np.zeros(size, np.float32)  # On a watched link, none is known to be none.
        if "raw_ber" in gauges:
            yield "log_ber", np.log10(current("raw_ber", gauges["raw_ber"]).clip(_LOWEST_BER))
        if "rx_power_dbm" in gauges:
            light = current("rx_power_dbm", gauges["rx_power_dbm"])
            # A link that is up has light, so a dark reading is from when it was down.
            yield "rx_dbm", np.where(light > _DARK_DBM, light, np.float32(np.nan))
        if "temperature_celsius" in gauges:
            yield "celsius", current("temperature_celsius", gauges["temperature_celsius"])
        if "link_recoveries" in snapshot.totals:
            yield "retrainings", gain("link_recoveries")
        tail = np.full(size, np.nan, np.float32)  # It stays unknown until a codeword is counted.
        for wrong, name in enumerate(FEC_BINS):
            if name in snapshot.totals:
                np.putmask(tail, gain(name) > 0, wrong)
        if FEC_BINS[1] in snapshot.totals:
            yield "fec_tail", tail
