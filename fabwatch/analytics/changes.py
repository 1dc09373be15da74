"""What changed in a period, and how much of that period fabwatch watched."""

import math
from collections.abc import Collection, Sequence
from typing import cast

import numpy as np
import pandas as pd

from fabwatch.analytics.report import totals
from fabwatch.model.api import ChangePageJson
from fabwatch.model.changes import ChangeJson, ChangeType, UnwatchedJson
from fabwatch.store.changes import ChangeLog, Found, Scope
from fabwatch.store.database import Reader
from fabwatch.store.records import Document
from fabwatch.util.units import MINUTE, duration_text, iso_time, optional_time, plural

_BURST_GAP = 10 * MINUTE  # The longest pause within a burst.
_MIN_BURST = 10
_WELL_WATCHED = 0.99
_MIN_UNWATCHED = MINUTE


def changes(
    database: Reader,
    start: float,
    end: float,
    rows: slice,
    types: Collection[ChangeType] = (),
    scope: Scope | None = None,
    fold: bool = False,
    latest_totals: Sequence[Document] = (),
    warnings: Sequence[str] = (),
    is_open: bool = False,
) -> ChangePageJson:
    """A period that `is_open` also has what is dated after its end, by a clock that was ahead."""
    log = ChangeLog(database)
    every = pd.DataFrame(log.find(start, end, scope, is_open), columns=Found._fields, dtype=object)
    every = every.astype({"time": float, "type": "category"}).sort_values("time", kind="stable")
    chosen = every[every["type"].isin(types)] if types else every
    listed = (_folded(chosen) if fold else chosen.assign(count=1, since=chosen["time"]))[::-1]
    page, shown = listed.iloc[rows], list[ChangeJson]()
    described = log.describe(page["source"].tolist())
    for change, count, since in zip(described, page["count"], page["since"], strict=True):
        if change and count > 1:
            change["burst"] = {"count": count, "since": iso_time(since)}
        shown += [change] if change else []
    damaged = page.index[[x is None for x in described]]
    counts = every["type"].drop(damaged).value_counts()
    # The inventory is as old as the log of changes. Totals can be older, from release 0.1.0.
    first = database.rows("SELECT min(since) FROM link_days")[0][0]
    known_from = end if first is None else min(max(start, first), end)
    seen, unwatched = _coverage(totals(database, latest_totals).spans, known_from, end)
    watched = min(seen / (end - start), 1)
    is_whole = watched >= _WELL_WATCHED and not unwatched and known_from < start + _MIN_UNWATCHED
    return {
        "start": iso_time(start),
        "end": iso_time(end),
        "summary": _summary(len(chosen) - len(damaged), end - start, watched, is_whole),
        "records_begin": optional_time(first),
        "watched": round(watched, 4),
        "unwatched": unwatched,
        "warnings": list(warnings),
        "counts": cast(dict[ChangeType, int], counts[counts > 0].to_dict()),
        "changes": shown,
        "total": len(listed) - len(damaged),
        "next_offset": rows.stop if rows.stop < len(listed) else None,
        "time": iso_time(end),
    }


def _folded(found: pd.DataFrame) -> pd.DataFrame:
    """Keep only the last change of each burst of one type, with its `count` and `since`."""
    starts = found.groupby("type")["time"].diff() > _BURST_GAP
    bursts = found.groupby(["type", starts.groupby(found["type"]).cumsum()])["time"]
    size = bursts.transform("size")
    found = found.assign(count=size.where(size >= _MIN_BURST, 1), since=bursts.transform("min"))
    return found[(size < _MIN_BURST) | (bursts.cumcount(ascending=False) == 0)]


def _coverage(spans: pd.DataFrame, start: float, end: float) -> tuple[float, list[UnwatchedJson]]:
    """Return the seconds that were watched, and the stretches that were not, or only in part."""
    times = np.maximum.accumulate([0, *spans[["start", "end"]].to_numpy().ravel()])
    seen = np.append(0, spans["seen_seconds"].cumsum()).repeat(2)[:-1]
    cuts = np.unique(np.append(times, end).clip(start, end))
    parts = pd.DataFrame({"start": cuts[:-1], "end": cuts[1:], "length": np.diff(cuts)})
    parts["seen"] = np.diff(np.interp(cuts, times, seen))
    state = np.sign(parts["seen"]) + (parts["seen"] >= _WELL_WATCHED * parts["length"])
    merged = parts[state < 2].groupby((state != state.shift()).cumsum())
    gaps = merged.agg({"start": "first", "end": "last", "length": "sum", "seen": "sum"})
    return float(parts["seen"].sum()), [
        {"start": iso_time(first), "end": iso_time(last), "watched": round(seen / length, 4)}
        for first, last, length, seen in gaps.to_numpy().tolist()
        if length - seen >= _MIN_UNWATCHED
    ]


def _summary(count: int, seconds: float, watched: float, is_whole: bool) -> str:
    text = f"{plural(count, 'change')}" if count else "No change was seen"
    if is_whole:
        return f"{text} in {duration_text(seconds)}."
    if not watched:
        blind = "fabwatch has no record of the fabric in this period."
        return f"{text}, but {blind}" if count else f"Cannot tell what changed: {blind}"
    share = f"only {min(math.floor(watched * 100), 99)}%" if watched >= 0.01 else "under 1%"
    return f"{text}, but fabwatch watched {share} of these {duration_text(seconds)}."
