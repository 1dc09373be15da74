"""Sorts links into groups, and finds the groups that fail more often than chance explains."""

from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from fabwatch.model.fleet import FleetField
from fabwatch.util.arrays import Bools, Doubles, Indices
from fabwatch.util.units import DAY, YEAR

FALSE_ALARM = 0.01  # The highest chance that any group is named when all links are alike.
_MAX_NAMED = 10
_AGES = {
    "under 1 month": (0, 30 * DAY),
    "1 to 6 months": (30 * DAY, YEAR / 2),
    "6 to 12 months": (YEAR / 2, YEAR),
    "1 to 2 years": (YEAR, 2 * YEAR),
    "2 to 4 years": (2 * YEAR, 4 * YEAR),
    "over 4 years": (4 * YEAR, np.inf),
}


class Worse(NamedTuple):
    group: int
    failed: int
    expected: float
    p_value: float
    explains: list[int]


def split_by_age(links: pd.DataFrame) -> pd.DataFrame:
    """Split each link's time, from `since` to `until`, and its `hours`, where its `age` changes."""
    born = links[["installed", "replaced"]].max(axis=1).to_numpy()
    since, until = links["since"].to_numpy(), links["until"].to_numpy()
    known = {"link": links.index, "place": links["place"].to_numpy(), "tier": links["tier"].array}
    spans = {None: (since, np.where(np.isnan(born) | (born >= until), until, born))}
    spans |= {x: (np.maximum(since, born + y), born + z) for x, (y, z) in _AGES.items()}  # type: ignore[misc]
    parts = []
    for age, (first, last) in spans.items():
        part = pd.DataFrame({**known, "since": first, "until": np.minimum(last, until)})
        part["hours"] = links["hours"].to_numpy() * (part["until"] - first) / (until - since)
        parts.append(part[part["hours"] > 0].assign(age=age))
    return pd.concat(parts, ignore_index=True)


def _labels(links: pd.DataFrame) -> Iterator[tuple[str, "pd.Series[str]"]]:
    def text(values: "pd.Series[float]", unit: str) -> "pd.Series[str]":
        return values.map({x: f"{x:g} {unit}" for x in values.dropna().unique()})

    installed = pd.to_datetime(links["installed"].where(links["replaced"].isna()), unit="s")
    month = installed.map({x: f"installed {x:%Y-%m}" for x in installed.dropna().unique()})
    yield "length", text(links["length_m"], "m")
    yield "medium", links["medium"]
    yield "speed", text(links["speed_gbps"], "Gb/s")
    for side in "ab":
        end = links.filter(regex=f"^{side}_").rename(columns=lambda name: name[2:])
        device = end["role"].map({"host": "adapter", "switch": "switch"})
        yield "batch", _joined(end["part"], ("made " + end["made"]).fillna(month))
        yield "part", end["part"]
        yield "vendor", end["vendor"]
        yield "firmware", _joined(end["part"].fillna("module"), end["firmware"])
        yield "firmware", _joined(device, end["device_firmware"])
        yield "rack", end["rack"]
        yield "switch", end["node"].where(end["role"] == "switch")


def _joined(first: "pd.Series[str]", second: "pd.Series[str]") -> "pd.Series[str]":
    return first.astype(object) + " " + second.astype(object)


def memberships(links: pd.DataFrame, spans: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the groups, each `by` a field and with a `name`, and which `span` is in which `group`.

    A link is in the groups of both its ends, and in each of them once.
    """
    row = links.index.get_indexer(pd.Index(spans["link"]))
    labels: dict[str, list[pd.Series[str]]] = {field: [] for field in get_args(FleetField)}
    for field, values in _labels(links):
        labels[field].append(values)
    groups, members = list[tuple[str, str]](), []
    for field, columns in labels.items():
        codes, names = pd.factorize(pd.concat(columns or [spans["age"]]).astype(object))
        codes = codes.reshape(max(len(columns), 1), -1)[:, row if columns else slice(None)]
        codes = np.sort(codes, axis=0)
        counts = (codes >= 0) & (np.diff(codes, axis=0, prepend=-1) > 0)
        found = {"span": counts.nonzero()[1], "group": codes[counts] + len(groups)}
        members.append(pd.DataFrame(found))
        groups += [(field, name) for name in names]
    return pd.DataFrame(groups, columns=["by", "name"]), pd.concat(members, ignore_index=True)


def worse_groups(
    groups: pd.DataFrame, members: pd.DataFrame, spans: pd.DataFrame
) -> tuple[list[Worse], int]:
    """Return the groups that are worse beyond chance, the surest first, and how many were compared.

    Only a link's first failure counts, so that one bad link cannot condemn its part or its rack.
    Links are compared within their tier. Once a group is named, they are compared within it and
    outside it, so that its vendor and its racks are not named for the same failures.
    """
    span, group = members["span"].to_numpy(), members["group"].to_numpy()
    failed, hours = spans["failed_first"].to_numpy(), spans["hours_unfailed"].to_numpy()
    strata = pd.factorize(spans["tier"])[0]
    fields = [np.isin(group, ids) for ids in groups.groupby("by").groups.values()]
    pairs = [(span[own], group[own]) for own in fields]
    found, compared, explained = list[Worse](), 0, np.zeros(len(groups), np.bool_)
    for _ in range(_MAX_NAMED + 1):
        seen, share, total = np.zeros((3, len(groups)))
        for pair in pairs:
            _compare(*pair, strata, failed, hours, (seen, share, total))
        is_tested = (share > 0) & (share < 1 - 1e-9)
        compared = compared or int(is_tested.sum())
        p_values = np.ones(len(groups))
        tail = bdtrc(seen[is_tested] - 1, total[is_tested].astype(int), share[is_tested])
        p_values[is_tested] = np.minimum(tail * compared, 1)
        if found:
            found[-1].explains.extend(np.flatnonzero(explained & (p_values > FALSE_ALARM)).tolist())
        explained = p_values <= FALSE_ALARM
        if not explained.any() or len(found) == _MAX_NAMED:
            break
        # Rounding keeps the order of the fields among groups that have the same links.
        best = int(np.argmin(np.log(p_values + 1e-300).round(6)))
        expected = (total[best] - seen[best]) * share[best] / (1 - share[best])
        found.append(Worse(best, int(seen[best]), expected, p_values[best], []))
        explained[best] = False
        strata = pd.factorize(2 * strata + np.isin(np.arange(len(spans)), span[group == best]))[0]
    return found, compared


def _compare(
    span: Indices,
    group: Indices,
    strata: Indices,
    failed: Bools,
    hours: Doubles,
    results: tuple[Doubles, Doubles, Doubles],
) -> None:
    """Fill in, for one field's groups, their failures, their fair share of all, and that total.

    Links for which the field is unknown are left out: fewer faults show on an unread module.
    """
    seen, share, total = results
    known = np.zeros(len(strata), np.bool_)
    known[span] = True
    by_stratum = pd.DataFrame({"failed": failed & known, "hours": hours * known}).groupby(strata)
    sums = by_stratum.transform("sum")
    expected = (hours * sums["failed"] / sums["hours"]).fillna(0).to_numpy()
    own, count = np.unique(group), int((failed & known).sum())
    seen[own] = np.bincount(group, failed[span])[own]
    share[own] = np.bincount(group, expected[span])[own] / max(count, 1)
    total[own] = count
