"""Stores each time that a link went down exactly once, even across a crash.

Rows are committed before the checkpoint is written. After a crash, the engine finds the downs since
that checkpoint again, as one increment, but only if a counter still shows them. So the stored rows
stay, and their counts are subtracted from what the engine finds.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fabwatch.model.run import Bounce
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import link_key
from fabwatch.store.database import Database, Row
from fabwatch.util.units import DAY, iso_time

_Counts = dict[tuple[str, float], int]  # By link and time, which is a row's key.


class LinkEvents:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._last_row: int | None = None  # The last row that the checkpoint reflects.
        self._ahead: _Counts = {}  # Stored downs that the engine has not found again.
        self._subtracted: _Counts = {}  # Kept, because the engine can report a down twice.
        self._forget_at = math.inf

    def sync_state(self, codec: StateCodec) -> None:
        """Save or load the checkpoint's place in the table. To save, commit every row first."""
        last = None if codec.loading else self._database.last("rowid", "link_events") or 0
        self._last_row = codec.value("last_row", int | None, last)
        self._ahead = codec.pairs("ahead", tuple[str, float], int, self._ahead)
        self._subtracted = codec.pairs("taken_off", tuple[str, float], int, self._subtracted)

    def resume(self, now: float, saved_at: float, shift: float) -> None:
        """Find the rows that are newer than the checkpoint, and move their times by `shift`."""
        which = ("at", saved_at) if self._last_row is None else ("rowid", self._last_row)
        query = f"SELECT link, at, json FROM link_events WHERE {which[0]} > ? ORDER BY at DESC"
        rows = self._database.decoded_rows(dict[str, Any], query, which[1])
        for place, (link, at, document) in enumerate(rows):
            if shift:
                self._database.remove("link_events", {"link": link, "at": at})
                # A row may be from before the jump, or span it.
                at = next((x for x in (at + shift, at) if saved_at < x <= now), now - place / 1000)
                self._database.write(*_row(link, at, document | {"time": iso_time(at)}))
            self._ahead[link, at] = document.get("times", 0)
        self._forget_at = now + DAY

    def rows(self, now: float, bounces: Sequence[Bounce]) -> Iterator[Row]:
        if now >= self._forget_at:
            self._ahead, self._subtracted, self._forget_at = {}, {}, math.inf
        named = [(link_key(bounce.ports), bounce) for bounce in bounces]
        for link, bounce in named:  # These were pending in the checkpoint, and replace their rows.
            self._ahead.pop((link, bounce.at), None)
        stored: dict[str, list[float]] = {}
        for link, at in self._ahead if named else ():
            stored.setdefault(link, []).append(at)
        for link, bounce in named:
            times = bounce.times - self._subtracted.get((link, bounce.at), 0)
            for at in (each for each in stored.get(link, ()) if bounce.after < each < bounce.at):
                same = min(times, self._ahead[link, at])
                self._ahead[link, at] -= same
                times -= same
            if times < bounce.times:
                self._subtracted[link, bounce.at] = bounce.times - times
            if times:
                yield _row(link, bounce.at, bounce._replace(times=times).to_json())


def _row(link: str, at: float, document: Mapping[str, Any]) -> Row:
    return Row("link_events", {"link": link, "at": at}, {"json": json.dumps(document)})
