"""Times to acknowledge and to repair, from the event log."""

from collections.abc import Iterable, Sequence

import pandas as pd

from fabwatch.model.incident import IncidentJson
from fabwatch.model.period import DurationsJson, RepairTimesJson
from fabwatch.report.text import seconds

ENTRY_TYPES = "reopened", "resolved", "acknowledged", "repaired", "repair_failed"

Entry = tuple[int | None, float | None, str]  # An incident's id, a time and one of those types.


class RepairTimes:
    """Times each episode of some incidents.

    An episode lasts from an incident's first warning, or from a reopening, until it resolves.
    """

    def __init__(self, incidents: Sequence[IncidentJson], entries: Iterable[Entry]) -> None:
        opened = {x["id"]: seconds(x["opened_at"]) for x in incidents}
        log = _frame(entries).round(3)  # JSON has times in milliseconds.
        log = log[log["time"] >= log["id"].map(opened)]  # Before that, it was only `info`.
        heard = set(log["id"][log["type"] == "acknowledged"])
        # The log lags while the disk is full, and lacks what came before it. Incidents are current.
        latest: list[Entry] = []
        for each in incidents:
            number, end, repair = each["id"], each["resolved_at"], each["repair"]
            latest.append((number, seconds(end), "resolved") if end else (number, None, "reopened"))
            if (remark := each["acknowledged"]) and number not in heard:
                latest.append((number, seconds(remark["at"]), "acknowledged"))
            if repair and repair["state"] == "failed":
                latest.append((number, seconds(repair["at"]), "failed"))
        first = _frame((number, time, "opened") for number, time in opened.items())
        log = pd.concat([first, log, _frame(latest)], ignore_index=True)
        states = log[log["type"].isin(["opened", "reopened", "resolved"])]
        last = states.groupby("id").shift()
        log["time"] = log["time"].fillna(last["time"])
        log = log.assign(**{x: log["time"].where(log["type"] == x) for x in ENTRY_TYPES})
        log["starts"] = log["reopened"].notna() & (last["type"] == "resolved").reindex(log.index)
        by_incident = log.groupby("id")
        self._episodes = (
            log.groupby(["id", by_incident["starts"].cumsum()]).first().reset_index("id")
        )
        made = by_incident["repaired"].ffill().where(log["repair_failed"].notna())
        failed = log.assign(time=made.fillna(log["time"]))[log["type"].str.endswith("failed")]
        self.failed = failed[["id", "time"]].drop_duplicates()  # When each such repair was made.

    def between(self, start: float, end: float, ids: Sequence[int]) -> RepairTimesJson:
        """Summarise some incidents' waits. Each counts in the period in which it ends."""
        own, failed = (x[x["id"].isin(ids)] for x in (self._episodes, self.failed))
        opened, resolved, repaired = own["time"], own["resolved"], own["repaired"].notna()
        heard, ended = own["acknowledged"].clip(lower=opened), resolved.between(start, end, "right")
        return {
            "acknowledged": _durations((heard - opened)[heard.between(start, end, "right")]),
            "repaired": _durations((resolved - opened)[ended & repaired]),
            "cleared": _durations((resolved - opened)[ended & ~repaired]),
            "open": _durations(end - opened[(opened <= end) & ~(resolved <= end)]),
            "failed": int(failed["time"].between(start, end, "right").sum()),
        }


def _frame(entries: Iterable[Entry]) -> pd.DataFrame:
    frame = pd.DataFrame(list(entries), columns=["id", "time", "type"])
    return frame.astype({"id": float, "time": float, "type": str})


def _durations(times: "pd.Series[float]") -> DurationsJson:
    return {
        "count": len(times),
        "median_seconds": round(times.median()) if len(times) else None,
        "longest_seconds": round(times.max()) if len(times) else None,
    }
