"""The stored links, their watched hours and their failures, as data frames."""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fabwatch.model.event_log import EntryType
from fabwatch.model.kinds import Kind
from fabwatch.model.link_record import COLUMNS
from fabwatch.store.database import Reader
from fabwatch.store.link_inventory import read_days
from fabwatch.util.units import HOUR

_NUMBERS = "since", "until", "speed_gbps", "length_m", "installed", "replaced"
_MAX_LINKS_OF_A_PART = 2  # A twin-port module or a splitter cable serves two.
_PAIR = "coalesce(min({0}, {1}) || ' ' || max({0}, {1}), {0})"
_KEYS = {
    "place": _PAIR.format("a_identity", "b_identity"),
    "names": _PAIR.format("a_node || ':' || a_port", "b_node || ':' || b_port"),
}
_UNDAMAGED = "typeof(since) = 'real' AND a_identity NOT NULL"
_ONLY_LINKS = """
WITH adapters AS (SELECT id, a_node, a_port FROM links WHERE a_role = 'host' AND tier != 'scale-up')
SELECT id FROM adapters
WHERE a_node IN (SELECT a_node FROM adapters GROUP BY 1 HAVING count(DISTINCT a_port) = 1)"""
_REAL_FAULTS = """
SELECT id FROM incidents WHERE id IN (SELECT value FROM json_each(?))
AND CASE WHEN json_valid(json) THEN json_extract(json, '$.repair') NOT NULL OR EXISTS (
    SELECT 1 FROM json_tree(incidents.json, '$.findings') WHERE key = 'downs' AND value > 1
) END"""
_PHYSICAL = [kind.value for kind in Kind if kind.traits.physical]
_DOWNS = [kind.value for kind in Kind if kind.traits.drops_link]
_STATE_CHANGES = (
    *(EntryType.OPENED, EntryType.REOPENED, EntryType.ESCALATED),
    *(EntryType.KIND_CHANGED, EntryType.MERGED),
)


def entries(database: Reader, types: Sequence[EntryType], *after: str) -> pd.DataFrame:
    """Return the event log's entries of some types, in order, with some values of their `after`.

    `port` is the identity of one of an entry's ports, and `ports` is their number.
    """
    values = "".join(
        f", CASE WHEN json_valid(record) THEN json_extract(record, '$.after.{name}') END"
        for name in after
    )
    query = (
        "SELECT at, type, incident, json_extract(ports, '$[0]'), json_array_length(ports)"
        f"{values} FROM events WHERE type IN (SELECT value FROM json_each(?))"
        " AND json_valid(ports) ORDER BY id"
    )
    columns = ["time", "type", "incident", "port", "ports", *after]
    frame = pd.DataFrame(database.rows(query, json.dumps(types)), columns=columns, dtype=object)
    return frame.astype({"time": float, "incident": "Int64", "ports": int})


def links(database: Reader, columns: Sequence[str] = COLUMNS) -> pd.DataFrame:
    """Return the inventory by id, with some columns of a link's record, and its identities.

    A row holds from `since` to `until`, which is infinite for a link's present hardware. The rows
    of one link have the same `place`.
    """
    columns = [*dict.fromkeys(["a_identity", "b_identity", *columns])]
    values = ", ".join([*columns, *_KEYS.values()])
    rows = database.rows(
        f"SELECT id, since, at, {values} FROM links WHERE {_UNDAMAGED} ORDER BY id"
    )
    frame = pd.DataFrame(rows, columns=["id", "since", "until", *columns, *_KEYS], dtype=object)
    frame = frame.astype({"id": int} | {x: float for x in _NUMBERS if x in frame}).set_index("id")
    frame["until"] = frame["until"].fillna(np.inf)
    frame["since"] = _first_watched(database, frame["since"])
    return frame.assign(place=_places(frame)).drop(columns="names")


def _first_watched(database: Reader, stored: "pd.Series[float]") -> "pd.Series[float]":
    """Date each row from its first watched day, which is earlier if the clock was set back."""
    ids, since = stored.index.to_numpy(), stored.to_numpy(copy=True)
    for day in read_days(database, 0, since.max(initial=0)):
        later = np.flatnonzero((since > day.until) & (ids < len(day.seconds)))
        since[later[day.seconds[ids[later]] > 0]] = day.since
    return pd.Series(since, stored.index)


def _places(links: pd.DataFrame) -> "pd.Series[int]":
    """Number the links. A new name, a new adapter or a far end that is learnt makes no new one."""
    ends, names = (pd.factorize(links[x], use_na_sentinel=False)[0] for x in _KEYS)
    place = pd.Series(ends, links.index).groupby(names).transform("min")
    place = place.groupby(ends).transform("min")
    if (is_alone := links["b_identity"].isna()).any():
        whole = links[~is_alone].assign(place=place[~is_alone])
        known = whole.melt("place", ["a_identity", "b_identity"]).groupby("value")["place"].min()
        place = links["a_identity"].where(is_alone).map(known).fillna(place).astype(int)
    return place


def link_names(links: pd.DataFrame) -> "pd.Series[str]":
    near, far = (links[f"{x}_node"].str.cat(links[f"{x}_port"], sep=":") for x in "ab")
    return near.where(far.isna(), near.str.cat(far, sep=" ↔ "))


def hours(database: Reader, links: pd.DataFrame, start: float, end: float) -> "pd.Series[float]":
    """Return the hours for which each link was up and watched. Part of a day counts in part."""
    total = np.zeros(links.index.max() + 1 if len(links) else 0)
    for since, until, seconds in read_days(database, start, end):
        size = min(len(seconds), len(total))
        share = np.ones(size)
        if since < start or until > end:
            ids = links.index[links.index < size]
            first = links["since"][ids].clip(lower=since)
            last = links["until"][ids].clip(upper=until)
            inside = (last.clip(upper=end) - first.clip(lower=start)).clip(lower=0)
            share[ids] = (inside / (last - first)).fillna(0).clip(0, 1)
        total[:size] += seconds[:size] * share
    return pd.Series(total[links.index] / HOUR, links.index)


def watched_seconds(links: pd.DataFrame) -> float:
    """Return for how long the fabric was watched, from its links' `hours`."""
    return float(links.groupby("place")["hours"].sum().max()) * HOUR


def with_links(events: pd.DataFrame, links: pd.DataFrame) -> pd.DataFrame:
    """Add the id of the `link` that each event's `port` had at its `time`, and that link's `place`.

    Events on no stored link are left out. The rest are sorted by time. A link is stored once it is
    up, so an earlier event, such as the repair that brought it up, goes to its first row.
    """
    ends = links.reset_index(names="link").melt(
        ["link", "place", "since"], ["a_identity", "b_identity"], value_name="port"
    )
    ends = ends.dropna().drop(columns="variable").sort_values(["since", "link"])
    ends["since"] = ends["since"].where(ends["port"].duplicated(), -np.inf)
    ends = ends.sort_values("since", kind="stable")
    joined = pd.merge_asof(
        events.sort_values("time", kind="stable").astype({"port": object}),
        ends.astype({"port": object}),
        left_on="time",
        right_on="since",
        by="port",
    )
    return joined.dropna(subset="link").drop(columns="since").astype({"link": int, "place": int})


def failures(database: Reader, links: pd.DataFrame) -> pd.DataFrame:
    """Return each incident that warned of a physical fault, at the `time` of its first warning.

    It has an `incident`, a `kind`, a `link` and its `place`. It is `shared` if it took in more
    links than one module or cable serves, as a failed switch does. A fault that was there when its
    link was first watched is left out, and so is one that may have been its host's reboot.
    """
    log = entries(database, _STATE_CHANGES, "kind", "severity", "merged_into")
    by_incident = log.groupby("incident")
    log[["kind", "severity"]] = by_incident[["kind", "severity"]].ffill()
    log["absorbed"] = log["ports"].where(log["type"] == EntryType.MERGED.value, 0)
    ports = log.groupby("incident").agg(
        own=("ports", "first"), most=("ports", "max"), absorbed=("absorbed", "sum")
    )
    size = ports["most"].clip(lower=ports["own"] + ports["absorbed"])
    warns = log["kind"].isin(_PHYSICAL) & log["severity"].isin(["warning", "critical"])
    is_part = log["incident"].isin(log["incident"][log["merged_into"].notna()])
    found = log[warns & ~is_part].drop_duplicates("incident")
    found = with_links(found[["time", "incident", "kind", "port"]], links)
    has_other_kind = found["incident"].isin(log["incident"][warns & ~log["kind"].isin(_DOWNS)])
    found = found[has_other_kind | ~_may_be_reboot(database, found)]
    ends = 1 + links["b_identity"].notna().loc[found["link"]].to_numpy()
    found["shared"] = found["incident"].map(size) > _MAX_LINKS_OF_A_PART * ends
    began = dict(database.rows("SELECT id, began_at FROM incidents"))
    watched_since = found["place"].map(links.groupby("place")["since"].min())
    return found[found["incident"].map(began).astype(float) > watched_since].drop(columns="port")


def _may_be_reboot(database: Reader, downs: pd.DataFrame) -> "pd.Series[bool]":
    """A host's only link is down while the host is off. A repair or a flap shows a fault."""
    is_only = downs["link"].isin([number for (number,) in database.rows(_ONLY_LINKS)])
    faults = database.rows(_REAL_FAULTS, json.dumps(downs["incident"][is_only].tolist()))
    return is_only & ~downs["incident"].isin([number for (number,) in faults])
