"""Renders the series of each unresolved incident. There may be thousands."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fabwatch.model.incident import Incident
from fabwatch.util.units import HOUR
from fabwatch_exporters.metrics.text import Chunks, family, info, labels, texts

_SUBJECT = ("node", "port", "peer_node", "peer_port", "source")
_MEASURES: Mapping[str, tuple[str, Callable[[Incident], float]]] = {
    "opened_timestamp_seconds": ("When the incident opened.", lambda each: each.opened_at),
    "gpus_affected": ("GPUs that the incident slows.", lambda each: each.impact.gpus_affected),
    "gpus_at_risk": (
        "GPUs whose jobs use the incident's links.",
        lambda each: each.impact.gpus_at_risk,
    ),
    "utilization_loss_ratio": (
        "Estimated share of the affected GPUs' throughput lost.",
        lambda each: each.impact.utilization_loss.expected,
    ),
    "silenced": ("Whether a silence covers the incident.", lambda each: bool(each.silenced_until)),
    "acknowledged": ("Whether the incident is acknowledged.", lambda each: bool(each.acknowledged)),
    "gpus_lost": (
        "Estimated throughput that the incident is costing, in GPUs.",
        lambda each: each.impact.gpus_lost.expected,
    ),
    "gpu_lost_seconds_total": (
        "Estimated GPU time that the incident has cost.",
        lambda each: sum(x.expected for x in each.impact.cost.hours_by_waste.values()) * HOUR,
    ),
}


def render_incidents(incidents: Sequence[Incident]) -> Chunks:
    key, subjects = texts([each.key for each in incidents]), list(map(_subject, incidents))
    about = labels(
        key=key,
        kind=texts([each.kind for each in incidents]),
        severity=texts([each.severity for each in incidents]),
        **{name: texts([each[at] for each in subjects]) for at, name in enumerate(_SUBJECT)},
    )
    text = "An unresolved incident, and the link, node or source that it is about."
    yield from info("incident", text, about)
    # This is a separate series, since the advice can change while the incident stays the same.
    actions = labels(key=key, action=texts([each.lead.action for each in incidents]))
    yield from info("incident_action", "The recommended action for an incident.", actions)
    rows = labels(key=key)
    for name, (text, read) in _MEASURES.items():
        values = np.fromiter(map(read, incidents), np.float64, len(incidents))
        yield from family(f"incident_{name}", text, rows, values)


def _subject(incident: Incident) -> list[str]:
    kind, name = incident.lead.subject
    if kind == "source":
        return ["", "", "", "", str(name)]
    named = [x for port in incident.ports[:2] for x in (port.node, port.port)]
    if kind != "link":
        named = [str(name) if kind == "node" else f"{kind} {name}"]
    return [*named, *[""] * (len(_SUBJECT) - len(named))]
