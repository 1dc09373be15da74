"""Combines several alerts into one message, with the costliest incident first."""

from collections import Counter
from collections.abc import Sequence
from urllib.parse import urldefrag

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.finding import Severity
from fabwatch.model.incident import IncidentJson
from fabwatch.model.wording import brief_cost_text, summed_cost_text
from fabwatch.util.units import plural
from fabwatch_exporters.receivers.escaping import cut
from fabwatch_exporters.receivers.message import Message, message, repair_failed, state_of

_STATES = (*reversed(Severity), "resolved", "closed", "merged")
_MAX_SUMMARY = 200


def digest(alerts: Sequence[Alert]) -> Message:
    """Build a message with the latest state of each incident. A single alert is shown in full."""
    latest: dict[int, Alert] = {}
    reports = []
    for alert in alerts:
        if alert.incident is None or alert.type in (AlertType.REPORT, AlertType.TEST):
            reports.append(alert)
        else:
            latest[alert.incident["id"]] = alert
    if len(latest) + len(reports) == 1:
        return message(alerts[-1])

    incidents = sorted((x.incident for x in latest.values() if x.incident), key=_urgency)
    ongoing = [each for each in incidents if each["state"] != "resolved"]
    # A report is sent only once and needs attention, so it goes before resolved incidents.
    items = [*map(_line, ongoing), *map(_report_line, reports)]
    items += map(_line, incidents[len(ongoing) :])
    worst = max((Severity(x["severity"]) for x in ongoing), key=lambda x: x.level, default=None)
    counts = (len(incidents), "incident"), (len(reports), "report")
    subject = " and ".join(plural(count, noun) for count, noun in counts if count)
    return Message.create(
        f"{subject} on {alerts[-1].fabric}",
        _totals(incidents) if incidents else (),
        items,
        worst or ("resolved" if incidents else "info"),
        next((urldefrag(x.url).url for x in reversed(alerts) if x.url), None),
    )


def _urgency(incident: IncidentJson) -> tuple[float, ...]:
    """Return a sort key like `Incident.urgency`, with resolved incidents last."""
    impact, severity = incident["impact"], Severity(incident["severity"])
    return (
        incident["state"] == "resolved",
        severity is Severity.INFO,
        -impact["gpus_lost"]["expected"],
        -impact["gpu_hours_lost"]["expected"],
        -severity.level,
        -impact["gpus_stranded"],
        -impact["gpus_at_risk"],
        incident["id"],
    )


def _totals(incidents: Sequence[IncidentJson]) -> tuple[str, str]:
    states = Counter(map(state_of, incidents))
    counts = ", ".join(f"{states[state]:,} {state}" for state in _STATES if states[state])
    return f"{counts}.", f"Cost: {summed_cost_text([each['impact'] for each in incidents])}"


def _line(incident: IncidentJson) -> str:
    state = state_of(incident)
    notes = [
        cut(incident["summary"], _MAX_SUMMARY),
        incident.get("cable") and f"cable {incident['cable']}",
        incident["state"] == "acknowledged" and "acknowledged",
        repair_failed(incident) and "the repair did not hold",
        state == "merged" and f"now part of incident {incident['merged_into']}",
        brief_cost_text(incident["impact"], ongoing=incident["state"] != "resolved"),
    ]
    return f"• {state.title()}: {'; '.join(note for note in notes if note)}"


def _report_line(alert: Alert) -> str:
    title, *lines = alert.text or (alert.type.title(),)
    return f"• {title}" + (f": {' '.join(lines)}" if lines else "")
