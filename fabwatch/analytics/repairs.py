"""Which repairs held, and how many spares the next quarter needs."""

import math
from bisect import bisect_left
from typing import cast

import numpy as np
import pandas as pd
from scipy.special import betainc

from fabwatch.analytics import frames
from fabwatch.model.event_log import EntryType
from fabwatch.model.fleet import FailedRepairJson, RepairCountsJson, SparesJson
from fabwatch.store.database import Reader
from fabwatch.util.units import DAY, HOUR, iso_time

_CAME_BACK_WITHIN = 30 * DAY
_MODULE_SEEN_WITHIN = HOUR  # Modules are read slowly, so a new one can show after `repaired`.
_QUARTER = 91 * DAY
_SERVICE_LEVEL = 0.95
_MIN_RECORD = 7 * DAY  # A quarter cannot be forecast from less.
_OUTCOMES = "held", "failed", "came_back", "untested"


def repairs(
    database: Reader, links: pd.DataFrame, failures: pd.DataFrame, start: float, end: float
) -> tuple[list[RepairCountsJson], list[FailedRepairJson]]:
    """Count a period's repairs by their outcome, and list those that did not hold."""
    verdicts = {EntryType.REPAIR_HELD.value: "held", EntryType.REPAIR_FAILED.value: "failed"}
    types = EntryType.OPENED, EntryType.REOPENED, EntryType.REPAIRED, *map(EntryType, verdicts)
    log = frames.entries(database, types)
    by_incident = log.groupby("incident")
    log["outcome"] = by_incident["type"].shift(-1).map(verdicts).fillna("untested")
    log["previous"] = by_incident["time"].shift().fillna(log["time"])
    reopened = frames.with_links(log[log["type"] == EntryType.REOPENED.value], links)
    start = max(start, links["since"].min())
    made = log[(log["type"] == EntryType.REPAIRED.value) & log["time"].between(start, end)]
    made = frames.with_links(made, links).reset_index(drop=True)
    again = pd.concat([failures[~failures["shared"]], reopened]).sort_values("time")
    came_back = _next(made["time"], made, again) <= made["time"] + _CAME_BACK_WITHIN
    made.loc[came_back & (made["outcome"] == "held"), "outcome"] = "came_back"
    modules = frames.with_links(frames.entries(database, [EntryType.MODULE_REPLACED]), links)
    is_new = _next(made["previous"], made, modules) <= made["time"] + _MODULE_SEEN_WITHIN
    made["name"] = np.where(is_new, "module replaced", "no new module seen")
    counts = made.groupby(["name", "outcome"]).size().unstack(fill_value=0)
    counts = counts.reindex(columns=list(_OUTCOMES), fill_value=0)
    counts.insert(0, "repairs", counts.sum(axis=1))
    failed = made[made["outcome"].isin(["failed", "came_back"])][::-1]
    names = frames.link_names(links.loc[failed["link"]]).to_numpy()
    failed = failed[["time", "incident", "outcome"]].assign(
        time=failed["time"].map(iso_time), link=names
    )
    return (
        cast(list[RepairCountsJson], counts.reset_index().to_dict("records")),
        cast(list[FailedRepairJson], failed.to_dict("records")),
    )


def _next(
    after: "pd.Series[float]", repairs: pd.DataFrame, events: pd.DataFrame
) -> "pd.Series[float]":
    """Return the time of the first event on each repair's link after a given time."""
    asked = pd.DataFrame({"after": after, "place": repairs["place"]}).sort_values("after")
    found = pd.merge_asof(
        *(asked, events[["time", "place"]]),
        left_on="after",
        right_on="time",
        by="place",
        direction="forward",
        allow_exact_matches=False,
    )
    return found["time"].set_axis(asked.index).sort_index()


def spares(
    database: Reader,
    stored: pd.DataFrame,
    watched: pd.DataFrame,
    failures: pd.DataFrame,
    start: float,
    end: float,
) -> list[SparesJson]:
    """Forecast each part's use. A link that fails may need a module at either end."""
    columns = "identity", "part", "serial"
    ends = pd.concat(
        watched[["place", "hours"]].assign(**{x: watched[f"{side}_{x}"] for x in columns})
        for side in "ab"
    ).dropna(subset="part")
    if ends.empty:
        return []
    ends = ends.reset_index(names="link")
    # Both ends of a cable, and both ports of a twin module, have one serial number.
    unit = ends["serial"].fillna(ends["place"].astype(str))
    ends["unit"] = ends.groupby([ends["part"], unit]).ngroup()
    history = stored.melt(
        ["since", "replaced"], ["a_identity", "b_identity"], value_name="identity"
    )
    history["serial"] = pd.concat([stored["a_serial"], stored["b_serial"]]).to_numpy()
    history["link"] = np.tile(stored.index, 2)
    history = history.dropna(subset="identity").sort_values("link")
    later = history.groupby("identity", sort=False)[["serial", "since", "replaced"]].shift(-1)
    is_replaced = history["serial"].notna() & later["serial"].notna()
    is_replaced &= (history["serial"] != later["serial"]) & later["since"].between(start, end)
    # A serial also changes when a module is first read, and corrects the cable list.
    is_replaced &= later["replaced"].notna() & (later["replaced"] != history["replaced"])
    replaced = history.loc[is_replaced, ["link", "identity"]].assign(replaced=True)
    ends = ends.merge(replaced, how="left")
    ends["replaced"] = ends["replaced"].notna()
    ends["used"] = ends["replaced"] | ends["link"].isin(failures["link"])
    recent = frames.hours(database, stored, watched["until"].max() - _MIN_RECORD, math.inf)
    is_current = (stored["until"] == math.inf) & ~stored["place"].isin(_removed(database, stored))
    ends["in_service"] = ends["link"].map((recent > 0) & is_current)
    ends["hours"] = ends.groupby(["unit", "identity"], sort=False)["hours"].transform("sum")
    units = ends.groupby(["part", "unit"])[["in_service", "replaced", "used", "hours"]].max()
    parts = units.groupby("part").sum()
    # With a Jeffreys prior on the rate, the next quarter's use is negative binomial.
    shape, ahead = parts["used"] + 0.5, parts["in_service"] * _QUARTER / HOUR
    parts["expected"] = (parts["used"] * ahead / parts["hours"]).round(1)
    is_enough = round(frames.watched_seconds(watched) / DAY) * DAY >= _MIN_RECORD
    chances = parts["hours"] / (parts["hours"] + ahead)
    needed = [_quantile(*x) if is_enough else None for x in zip(shape, chances, strict=True)]
    parts["spares"] = pd.Series(needed, parts.index, object)
    parts = parts[parts["in_service"] > 0].sort_values("expected", ascending=False, kind="stable")
    return cast(list[SparesJson], parts.drop(columns="hours").reset_index().to_dict("records"))


def _removed(database: Reader, links: pd.DataFrame) -> "pd.Series[int]":
    """Return the places of the links that were removed, and have not been cabled again."""
    types = EntryType.LINK_ADDED, EntryType.LINK_RECABLED, EntryType.LINK_REMOVED
    log = frames.with_links(frames.entries(database, types), links)
    latest = log.drop_duplicates("place", keep="last")
    return latest["place"][latest["type"] == EntryType.LINK_REMOVED.value]


def _quantile(shape: float, chance: float) -> int:
    def is_enough(count: int) -> bool:
        return bool(betainc(shape, count + 1, chance) >= _SERVICE_LEVEL)

    return bisect_left(range(1 << 40), True, key=is_enough)
