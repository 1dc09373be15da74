"""What fails most: failure rates by group, which repairs held, and how many spares to keep."""

import math
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.special import gammaincinv

from fabwatch.analytics import frames
from fabwatch.analytics.groups import memberships, split_by_age, worse_groups
from fabwatch.analytics.repairs import repairs, spares
from fabwatch.model.estimate import range_json
from fabwatch.model.fleet import UNKNOWN_GROUP, FleetField, FleetJson, RateJson, WorseJson
from fabwatch.store.database import Reader
from fabwatch.util.units import HOUR, YEAR, duration_text, iso_time, plural

_TAIL = 0.025  # On each side of a 95 % range.
_FEW_FAILURES = 10  # With fewer, even a group that is several times worse would not show.


def fleet(
    database: Reader, start: float, end: float, by: FleetField, rows: slice, is_open: bool = False
) -> FleetJson:
    """A period that `is_open` also has what is dated after its end, by a clock that was ahead."""
    stored, last = frames.links(database), math.inf if is_open else end
    ever = frames.failures(database, stored)
    links = stored.assign(
        since=stored["since"].clip(lower=start),
        until=stored["until"].clip(upper=(stored["since"] + HOUR).clip(end, last)),
        hours=frames.hours(database, stored, start, last),
    )
    links = links[(links["hours"] > 0) & (links["until"] > links["since"])]
    failures = ever[ever["time"].between(start, last) & ever["place"].isin(links["place"])]
    own = failures[~failures["shared"]]
    spans = _with_failures(split_by_age(links), own)
    groups, members = memberships(links, spans)
    found, compared = worse_groups(groups, members, spans)

    def rates(chosen: pd.DataFrame) -> dict[int, RateJson]:
        return _rates(spans.iloc[chosen["span"]].assign(group=chosen["group"].to_numpy()))

    named = [each.group for each in found]
    named_rates = rates(members[members["group"].isin(named)])
    titles = (groups["by"] + " " + groups["name"]).tolist()
    worse: list[WorseJson] = [
        {
            "by": groups["by"][each.group],
            "name": groups["name"][each.group],
            **named_rates[each.group],
            "links_failed": each.failed,
            "links_failed_expected": float(f"{each.expected:.3g}"),
            "p_value": float(f"{each.p_value:.2g}"),
            "explains": [titles[other] for other in each.explains],
        }
        for each in found
    ]
    listed = members[members["group"].isin(groups.index[groups["by"] == by])]
    rest = pd.DataFrame({"span": np.setdiff1d(spans.index, listed["span"]), "group": -1})
    table = rates(pd.concat([listed, rest]))
    order = sorted(table, key=lambda x: (x < 0, -table[x]["failures_per_link_year"]["low"], x))
    names = [*groups["name"], UNKNOWN_GROUP]
    whole = _rates(spans.assign(group=0)).get(0)
    counts, failed_repairs = repairs(database, stored, ever, start, last)
    return {
        "start": iso_time(start),
        "end": iso_time(end),
        "records_begin": iso_time(stored["since"].min()) if len(stored) else None,
        "summary": _summary(whole, worse, compared, frames.watched_seconds(links)),
        "all": whole,
        "shared_failures": len(failures) - len(own),
        "by": by,
        "groups": [{"name": names[x], **table[x], "worse": x in named} for x in order[rows]],
        "groups_compared": compared,
        "worse": worse,
        "repairs": counts,
        "failed_repairs": failed_repairs,
        "spares": spares(database, stored, links, own, start, last),
        "total": len(order),
        "next_offset": rows.stop if rows.stop < len(order) else None,
        "time": iso_time(end),
    }


def _with_failures(spans: pd.DataFrame, failures: pd.DataFrame) -> pd.DataFrame:
    """Count each span's `failures`, and find its link's first failure and the hours before it."""
    ordered = spans[["since", "place"]].reset_index(names="span").sort_values("since")
    # A link that is down has no hours, so its failure may belong to the span before.
    found = pd.merge_asof(failures, ordered, left_on="time", right_on="since", by="place").dropna(
        subset="span"
    )
    first = found.drop_duplicates("place")
    failed_at = spans["place"].map(first.set_index("place")["time"]).astype(float).fillna(math.inf)
    share = (failed_at - spans["since"]) / (spans["until"] - spans["since"])
    return spans.assign(
        failures=np.bincount(found["span"].astype(int), minlength=len(spans)),
        failed_first=spans.index.isin(first["span"]),
        hours_unfailed=spans["hours"] * share.clip(0, 1),
    )


def _rates(spans: pd.DataFrame) -> dict[int, RateJson]:
    by_link = spans.groupby(["group", "place"], sort=False)[["hours", "failures"]].sum()
    sums = by_link.assign(links=1, squares=by_link["failures"] ** 2).groupby("group").sum()
    count, years = sums["failures"], sums["hours"] * HOUR / YEAR
    # Failures that come in runs on one link say less than as many on different links.
    run = (sums["squares"] / count).fillna(1)
    sums["low"] = (run * gammaincinv(count / run, _TAIL)).fillna(0) / years
    sums["rate"] = count / years
    sums["high"] = run * gammaincinv(count / run + 1, 1 - _TAIL) / years
    return {cast(int, group): _rate(row) for group, row in sums.to_dict("index").items()}


def _rate(row: dict[Any, Any]) -> RateJson:
    def mtbf(rate: float) -> float:
        return float(f"{YEAR / HOUR / rate:.4g}")

    has_failed = row["failures"] > 0
    return {
        "links": row["links"],
        "link_hours": float(f"{row['hours']:.7g}"),
        "failures": row["failures"],
        "failures_per_link_year": range_json(row["low"], row["rate"], row["high"]),
        "mtbf_hours": {
            "low": mtbf(row["high"]),
            "expected": mtbf(row["rate"]) if has_failed else None,
            "high": mtbf(row["low"]) if has_failed else None,
        },
    }


def _summary(whole: RateJson | None, worse: list[WorseJson], compared: int, seconds: float) -> str:
    if not whole:
        return "No link was watched in this period, so nothing can be said of it."
    count = whole["failures"]
    text = f"{plural(count, 'failure')} on {plural(whole['links'], 'link')}"
    text += f" in {duration_text(seconds)}"
    text += f": one every {duration_text(seconds / count)}." if count > 1 else "."
    if worse:
        verb = "is" if len(worse) == 1 else "are"
        return f"{text} Of {plural(compared, 'group')}, {len(worse)} {verb} worse beyond chance."
    if count < _FEW_FAILURES:
        return f"{text} That is too few to tell whether any group is worse."
    if not compared:
        return f"{text} Too little is known of the links to compare groups of them."
    return f"{text} Of {plural(compared, 'group')}, none is worse than chance can explain."
