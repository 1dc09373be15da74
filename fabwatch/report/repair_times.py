"""Times to acknowledge and to repair, from the event log."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fabwatch.model.api import DurationsJson, RepairTimesJson
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.incident import IncidentJson
from fabwatch.report.text import seconds

ENTRY_TYPES = (
    EntryType.REOPENED,
    EntryType.RESOLVED,
    EntryType.ACKNOWLEDGED,
    EntryType.REPAIRED,
    EntryType.REPAIR_FAILED,
)


@dataclass(slots=True)
class Episode:
    """The time from an incident's first warning, or from a reopening, until it resolves."""

    opened: float
    acknowledged: float | None = None  # The first acknowledgement.
    resolved: float | None = None
    repaired: bool = False


@dataclass(slots=True)
class IncidentHistory:
    episodes: list[Episode]
    failed_repairs: list[float]  # When each of them was made.


def histories(
    incidents: Iterable[IncidentJson], log: Iterable[LogEntry]
) -> dict[int, IncidentHistory]:
    entries: dict[int | None, list[LogEntry]] = {}
    for entry in log:
        entries.setdefault(entry.incident, []).append(entry)
    return {x["id"]: _history(x, entries.get(x["id"], ())) for x in incidents}


def _history(incident: IncidentJson, entries: Iterable[LogEntry]) -> IncidentHistory:
    episodes, failed = [Episode(seconds(incident["opened_at"]))], []
    repaired_at = None
    for entry in entries:
        time, last = round(entry.time, 3), episodes[-1]  # JSON has times in milliseconds.
        if time < episodes[0].opened:  # It was only `info` then.
            continue
        match entry.type:
            case EntryType.REOPENED if last.resolved is not None:
                episodes.append(Episode(time))
            case EntryType.ACKNOWLEDGED if last.acknowledged is None:
                last.acknowledged = time
            case EntryType.RESOLVED if last.resolved is None:
                last.resolved = time
            case EntryType.REPAIRED:
                last.repaired, repaired_at = True, time
            case EntryType.REPAIR_FAILED:
                failed.append(repaired_at or time)
    # The log lags while the disk is full, and lacks what came before it. The incident is current.
    last, resolved_at = episodes[-1], incident["resolved_at"]
    if resolved_at and last.resolved is None:
        last.resolved = seconds(resolved_at)
    elif not resolved_at and last.resolved is not None:
        episodes.append(Episode(last.resolved))
    if (remark := incident["acknowledged"]) and all(x.acknowledged is None for x in episodes):
        episodes[-1].acknowledged = max(seconds(remark["at"]), episodes[-1].opened)
    repair = incident["repair"]
    if repair and repair["state"] == "failed" and seconds(repair["at"]) not in failed:
        failed.append(seconds(repair["at"]))
    return IncidentHistory(episodes, failed)


def repair_times(past: Mapping[int, IncidentHistory], start: float, end: float) -> RepairTimesJson:
    """Summarise a period. Each wait counts in the period in which it ends."""
    acknowledged, repaired, cleared, still_open = [], list[float](), list[float](), []
    for each in (episode for history in past.values() for episode in history.episodes):
        if each.acknowledged is not None and start < each.acknowledged <= end:
            acknowledged.append(each.acknowledged - each.opened)
        if each.resolved is not None and start < each.resolved <= end:
            (repaired if each.repaired else cleared).append(each.resolved - each.opened)
        elif each.opened <= end and (each.resolved is None or each.resolved > end):
            still_open.append(end - each.opened)
    return {
        "acknowledged": _durations(acknowledged),
        "repaired": _durations(repaired),
        "cleared": _durations(cleared),
        "open": _durations(still_open),
        "failed": sum(start < at <= end for x in past.values() for at in x.failed_repairs),
    }


def _durations(times: Sequence[float]) -> DurationsJson:
    return {
        "count": len(times),
        "median_seconds": round(statistics.median(times)) if times else None,
        "longest_seconds": round(max(times)) if times else None,
    }
