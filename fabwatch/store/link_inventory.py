"""Stores each link's hardware, and how long the link was watched on each day.

A row of `links` stands for one link with one set of modules and firmware. A row of `link_days` has
the seconds for which each of them was up and watched, as an array that is indexed by their ids.
"""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from fabwatch.model.event_log import EntryType
from fabwatch.model.link_record import COLUMNS, EndRecord, LinkRecord, link_record
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import PortType
from fabwatch.store.database import Database, Reader, Row
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, grown, which
from fabwatch.util.units import DAY, HOUR, MINUTE

_MAX_LINKS_PER_STEP = 2000  # A larger fabric is gone through over several steps.
_WRITE_INTERVAL = MINUTE
_MAX_STEP_GAP = HOUR  # A longer one is a suspended host or a jump of the clock.
_CURRENT = f"""
SELECT id, since, {", ".join(COLUMNS)} FROM links WHERE id IN (
    SELECT id FROM links WHERE a_identity IN (SELECT value FROM json_each(?1))
    UNION SELECT id FROM links WHERE b_identity IN (SELECT value FROM json_each(?1))
) AND at IS NULL"""


class Day(NamedTuple):
    since: float  # The first and the last step of the UTC day.
    until: float
    seconds: Floats | Doubles  # By link id.


class StoredLink(NamedTuple):
    id: int
    since: float
    record: LinkRecord


def link_row(link: StoredLink, until: float | None = None) -> Row:
    return Row(
        "links", {"id": link.id}, {"since": link.since, "at": until, **link.record.columns()}
    )


def day_row(day: Day) -> Row:
    seconds = isal_zlib.compress(day.seconds.astype("<f4").tobytes())
    values = {"since": day.since, "at": day.until, "seconds": seconds}
    return Row("link_days", {"day": int(day.until // DAY)}, values)


def read_days(database: Reader, start: float, end: float) -> Iterator[Day]:
    """Yield the days that overlap a period, in order."""
    query = "SELECT since, at, seconds FROM link_days WHERE at >= ? AND since < ? ORDER BY day"
    for since, until, seconds in database.rows(query, start, end):
        yield Day(since, until, np.frombuffer(unpacked(seconds), "<f4"))


def unpacked(data: bytes) -> bytes:
    """Decompress an array by link id. A damaged one is empty, so it says nothing of any link."""
    try:
        return isal_zlib.decompress(data)
    except (isal_zlib.error, TypeError):  # type: ignore[misc]  # Its stub is wrong.
        return b""


class LinkInventory:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._last_id: int = database.last("id", "links") or 0
        self.ids = np.zeros(0, np.intp)  # By lead port. 0 is a link that has no row yet.
        self.watched: Indices = np.zeros(0, np.intp)  # Lead ports with an id, in the last step.
        self._hashes = np.zeros(0, np.int64)  # Of each link's record, when it was last compared.
        self._is_pcie = np.zeros(0, np.bool_)
        self._unchecked: Indices = np.zeros(0, np.intp)
        self._checked: tuple[object, ...] = (None, None, None)
        self._is_outdated = False
        self._replaced: dict[str, float] = {}  # When each port got a new module.
        self._day: Day | None = None
        self._stepped_at = self._written_at = -math.inf

    def rows_for(self, snapshot: Snapshot) -> list[Row]:
        """Build the rows that store one step."""
        for entry in snapshot.log_entries:
            if entry.type is EntryType.MODULE_REPLACED:
                self._replaced |= {port.identity: entry.time for port in entry.ports}
        watched = self._watched(snapshot)
        # The comparison reads the stored rows, which are behind while commits fail.
        rows = [] if self._database.error else list(self._compare(snapshot, watched))
        self.watched = which(watched & (self.ids[: len(watched)] > 0))
        return rows + self._count(snapshot.time, self.ids[self.watched])

    def unwritten_rows(self) -> list[Row]:
        is_written, self._written_at = self._written_at == self._stepped_at, self._stepped_at
        return [day_row(self._day)] if self._day and self._last_id and not is_written else []

    def unstored(self, snapshot: Snapshot) -> dict[int, LinkRecord]:
        """Return the links that have not been watched since the start, by negative numbers."""
        wiring = snapshot.wiring
        links = wiring.links[grown(self.ids, len(wiring), 0)[wiring.links] == 0]
        return {
            -1 - link: link_record(wiring, snapshot.details, link, speed)
            for link, speed in zip(links.tolist(), _full_speeds(snapshot, links), strict=True)
            if wiring.ports[link].type is not PortType.PCIE
        }

    def _watched(self, snapshot: Snapshot) -> Bools:
        """Mark the lead ports of the links that are up, and on which a fault would be reported."""
        wiring = snapshot.wiring
        self.ids, self._hashes = (grown(x, len(wiring), 0) for x in (self.ids, self._hashes))
        if wiring is not self._checked[0]:
            inside = which(wiring.inside_host).tolist()
            self._is_pcie = np.zeros(len(wiring), np.bool_)
            self._is_pcie[[x for x in inside if wiring.ports[x].type is PortType.PCIE]] = True
        watched = np.zeros(len(wiring), np.bool_)
        watched[wiring.links] = True
        watched &= (snapshot.working_gbps > 0) & ~self._is_pcie
        watched[snapshot.unseen_ports] = watched[snapshot.ignored] = False
        return watched

    def _compare(self, snapshot: Snapshot, watched: Bools) -> Iterator[Row]:
        now, wiring, ids = snapshot.time, snapshot.wiring, self.ids[: len(watched)]
        was, day = self._checked, now // DAY  # A speed that is learnt changes no object.
        if wiring is not was[0] or snapshot.details is not was[1] or day != was[2]:
            self._checked = wiring, snapshot.details, day
            self._is_outdated = True
        if not self._unchecked.size:
            known = wiring.links[ids[wiring.links] > 0] if self._is_outdated else wiring.links[:0]
            self._unchecked = np.concatenate([which(watched & (ids == 0)), known])
            self._is_outdated = False
        links, self._unchecked = np.split(self._unchecked, [_MAX_LINKS_PER_STEP])
        links = links[links < len(wiring)]
        if not (links := links[(wiring.link_of[links] == links) & wiring.current[links]]).size:
            return
        changed = {}
        for link, speed in zip(links.tolist(), _full_speeds(snapshot, links), strict=True):
            record = link_record(wiring, snapshot.details, link, speed)
            if hash(record) != self._hashes[link]:
                changed[link] = record
        stored = self._stored([x.identity for each in changed.values() for x in each[:2]])
        for link, record in changed.items():
            old = {stored[x.identity] for x in record[:2] if x.identity in stored}
            new = self._updated(now, record, old)
            yield from (link_row(each, now) for each in old if each.id != new.id)
            yield from [link_row(new)] if new not in old else ()
            self._hashes[wiring.far[link]] = 0  # It may have led a link of its own.
            self.ids[link], self._hashes[link] = new.id, hash(record)

    def _stored(self, identities: list[str | None]) -> dict[str | None, StoredLink]:
        size = len(EndRecord._fields)
        links = (
            StoredLink(
                number,
                since,
                LinkRecord(EndRecord(*x[:size]), EndRecord(*x[size : 2 * size]), *x[2 * size :]),
            )
            for number, since, *x in (
                self._database.rows(_CURRENT, json.dumps(identities)) if identities else ()
            )
        )
        return {end.identity: link for link in links for end in link.record[:2] if end.identity}

    def _updated(self, now: float, new: LinkRecord, stored: set[StoredLink]) -> StoredLink:
        """Return the link's row: the stored one with what is new, or another for new hardware."""
        replaced = [self._replaced.pop(end.identity or "", 0) for end in new[:2]]
        new = new._replace(replaced=max(replaced) or None)
        same = (x for x in stored if {y.identity for y in x.record[:2]} == {y[0] for y in new[:2]})
        if link := next(same, None):
            old = link.record
            if old.a.identity != new.a.identity:
                old = old._replace(a=old.b, b=old.a)
            is_other = new.a.differs_in_hardware(old.a) or new.b.differs_in_hardware(old.b)
            speed = max(new.speed_gbps or 0, old.speed_gbps or 0) or None
            new = new._replace(speed_gbps=speed, replaced=new.replaced or old.replaced)
            if not is_other:
                ends = EndRecord(*_over(new.a, old.a)), EndRecord(*_over(new.b, old.b))
                return link._replace(record=LinkRecord(*ends, *_over(new[2:], old[2:])))
        self._last_id += 1
        return StoredLink(self._last_id, now, new)

    def _count(self, now: float, ids: Indices) -> list[Row]:
        elapsed, rows = now - self._stepped_at, []
        elapsed = elapsed if 0 <= elapsed <= _MAX_STEP_GAP else 0
        if not self._day or self._day.until // DAY != now // DAY:
            rows, midnight = self.unwritten_rows(), now // DAY * DAY
            stored = (x for x in read_days(self._database, midnight, midnight + DAY))
            empty = Day(now - elapsed, now, np.zeros(0))
            day = next((x for x in stored if x.until // DAY == now // DAY), empty)
            self._day = day._replace(seconds=day.seconds.astype(np.float64))
        since, until, seconds = self._day
        seconds = grown(seconds, self._last_id + 1, 0)
        seconds[ids] += elapsed
        self._day, self._stepped_at = Day(min(since, now), max(until, now), seconds), now
        is_due = abs(now - self._written_at) >= _WRITE_INTERVAL or now - since < _WRITE_INTERVAL
        return rows + (self.unwritten_rows() if is_due else [])


def _over(new: tuple[Any, ...], old: tuple[Any, ...]) -> list[Any]:
    return [theirs if mine is None else mine for mine, theirs in zip(new, old, strict=True)]


def _full_speeds(snapshot: Snapshot, links: Indices) -> list[float | None]:
    wiring, names = snapshot.wiring, snapshot.gauges.keys() & {"speed_gbps", "expected_speed_gbps"}
    seen = (snapshot.gauges[x][ends] for x in names for ends in (links, wiring.far[links]))
    speeds = np.fmax.reduce([wiring.planned_gbps[links], *seen])
    return [round(x, 3) if x > 0 else None for x in speeds.tolist()]
