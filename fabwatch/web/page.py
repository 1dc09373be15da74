"""The page at `/`: the unresolved incidents, costliest first."""

from html import escape

from fabwatch.model.incident import Incident
from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch.model.units import iso_time, plural
from fabwatch.model.wording import cost_text

_MOST_SHOWN = 200
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="refresh" content="10">
<title>fabwatch</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
article { border-left: 4px solid gray; padding: 0 1rem; margin: 1.5rem 0; overflow-wrap: anywhere }
.warning { border-color: darkorange } .critical { border-color: crimson }
h2 { font-size: 1.1rem; margin: 0 } p { margin: .25rem 0 }
</style>
"""


def render(snapshot: Snapshot, daemon: DaemonHealth) -> bytes:
    sources = "; ".join(
        f"{each.name}: {each.error or each.note or ('up' if each.up else 'starting')}"
        for each in snapshot.sources
    )
    overview = (
        f"{plural(len(snapshot.incidents), 'incident')} on"
        f" {plural(len(snapshot.wiring.links), 'link')} at {iso_time(round(snapshot.time))}."
    )
    parts = [
        _HEAD,
        f"<h1>fabwatch: {escape(daemon.fabric)}</h1>",
        f"<p>{overview}</p><p>{escape(sources)}</p>",
        *map(_article, snapshot.incidents[:_MOST_SHOWN]),
        '<p><a href="api/v1/incidents">Incidents as JSON</a> · <a href="metrics">Metrics</a></p>',
    ]
    return "\n".join(parts).encode(errors="replace")


def _article(incident: Incident) -> str:
    lead = incident.lead
    facts = {
        "Cost": cost_text(incident.impact.to_json()),
        "Cause": lead.cause,
        "Action": lead.action,
    }
    return (
        f'<article class="{incident.severity}">'
        f"<h2>{incident.severity.title()} {incident.kind}: {escape(incident.summary)}</h2>"
        + "".join(f"<p><b>{name}:</b> {escape(text)}</p>" for name, text in facts.items())
        + "</article>"
    )
