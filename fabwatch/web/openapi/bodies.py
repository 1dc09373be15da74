"""Whole answers, and what is sent to the routes that write."""

from fabwatch.model.finding import Severity
from fabwatch.web.openapi.schemas import (
    LOSS,
    PORT,
    PORT_DETAILS,
    PORTS,
    RANGE,
    SCHEMAS,
    TEXTS,
    VERDICT,
)
from fabwatch.web.openapi.shapes import (
    COUNT,
    FLAG,
    NUMBER,
    TEXT,
    TIME,
    Schema,
    by_name,
    each,
    many,
    maybe,
    one_of,
    record,
    ref,
    told,
)

_KNOWN = maybe(NUMBER)


def page_of(name: str, item: str) -> Schema:
    following = told(maybe(COUNT), "Null on the last page.")
    page = {name: many(ref(item)), "total": COUNT, "next_offset": following, "time": TIME}
    unseen = told(COUNT, "The links on which a fault would go unnoticed.")
    return record(page | ({"unseen": unseen} if name == "links" else {}))


def written(name: str) -> Schema:
    """What a write answers: the record that it changed, and whether that is stored."""
    stored = told(FLAG, "If false, it is in effect but a restart would lose it: see `warning`.")
    properties = SCHEMAS[name]["properties"] | {"stored": stored, "warning": maybe(TEXT)}
    return SCHEMAS[name] | {"properties": properties}


IMPACT = record({"time": TIME, **LOSS, **each(TEXTS, "unmatched_hosts nameless_adapters")})
JOB = record({"job": TEXT, **VERDICT, "runs": many(ref("Run"))})

_RECEIVER = {"name": TEXT, **each(COUNT, "sent failures dropped queued"), "error": maybe(TEXT)}
HEALTH = record(
    {
        **each(TEXT, "version fabric"),
        **each(NUMBER, "interval step_seconds"),
        "receivers": many(record(_RECEIVER)),
        "trouble": told(maybe(TEXT), "Why state cannot be written."),
        "history_bytes": COUNT,
    }
)

_HOST = {
    **each(TEXT, "host summary"),
    "status": one_of(("ok", *Severity, "unknown")),
    "incidents": many(COUNT),
    "aborts_jobs": maybe(FLAG),
    "widespread": FLAG,
}
CHECK = record({"time": TIME, "hosts": many(record(_HOST))})

_CHANGE = each(_KNOWN, "before after")
_JOB_HIT = {
    "job": TEXT,
    "title": maybe(TEXT),
    "gpus": COUNT,
    "aborted": FLAG,
    "utilization_loss": RANGE,
}
WHAT_IF = record(
    {
        "time": TIME,
        **each(TEXTS, "targets reasons hosts_cut_off notes"),
        "links": COUNT,
        "safe": FLAG,
        "verdict": one_of(("safe", "probably", "unknown", "unsafe")),
        "jobs": many(record(_JOB_HIT)),
        "gpus_lost": RANGE,
        "money": maybe(record({"currency": TEXT, "per_hour": RANGE})),
        "adapters_cut_off": PORTS,
        "oversubscription": maybe(record({"switch": TEXT, **_CHANGE})),
        "bisection_gbps": record(_CHANGE),
    }
)

_HISTORY = told(
    record({"time": told(many(NUMBER), "Unix seconds."), "values": by_name(many(_KNOWN))}),
    "A point stands for the time since the one before: a counter's rate per second over that"
    " time, or a gauge's worst value in it.",
)
_END = {
    **PORT,
    "values": told(by_name(NUMBER), "The latest gauges, and `load` and `stall` as shares."),
    "baseline": record(each(_KNOWN, "raw_ber rx_power_dbm")),
    "limits": record(each(_KNOWN, "raw_ber effective_ber")),
    "history": _HISTORY,
}
LINK = record(
    {
        "link": ref("Link"),
        "state": one_of(("up", "not active", "down", "shut down", "unknown")),
        "is_read": told(FLAG, "Whether a source tells its state or its losses of link."),
        "ends": many(record(_END, **PORT_DETAILS)),
        "incidents": told(many(ref("Incident")), "The latest 100, the latest first."),
        "bounces": told(many(ref("Bounce")), "The latest 1,000 in the range, the oldest first."),
        "time": TIME,
    }
)

_HOURS = {
    **each(TIME, "start end"),
    "seen": told(NUMBER, "The share of links and time that fabwatch could see."),
    "modelled": maybe(RANGE),
    "modelled_by_cause": by_name(NUMBER),
    **each(_KNOWN, "observed planned stranded"),
}
_WAITS = record({"count": COUNT, **each(_KNOWN, "median_seconds longest_seconds")})
_PERIOD = record(
    {
        **_HOURS,
        "money": maybe(record({"currency": TEXT, "lost": RANGE})),
        "incidents": record(dict.fromkeys(map(str, Severity), COUNT)),
        "unpriced": COUNT,
        "repairs": record({**each(_WAITS, "acknowledged repaired cleared open"), "failed": COUNT}),
        "series": many(record(_HOURS)),
    }
)
_PLACE = maybe(record(each(maybe(TEXT), "rack node port panel vendor part serial")))
_WORK = {
    **each(COUNT, "incident gpus_at_risk"),
    **each(TEXT, "state summary action"),
    "since": TIME,
    "gpu_hours_lost": _KNOWN,
    **each(_PLACE, "at far_end"),
    "severity": ref("Severity"),
    "kind": ref("Kind"),
    "cable": maybe(TEXT),
}
_OFFENDER = {
    "name": TEXT,
    "kinds": many(ref("Kind")),
    **each(COUNT, "incidents incidents_before downs failed_repairs"),
    "gpu_hours_lost": _KNOWN,
}
REPORT = record(
    {
        "fabric": TEXT,
        "records_begin": maybe(TIME),
        "period": told(_PERIOD, "Its losses are in GPU-hours."),
        "previous": maybe(_PERIOD),
        "change": told(_KNOWN, "In modelled GPU-hours, if both periods were seen well enough."),
        "work": many(record(_WORK)),
        "offenders": many(record(_OFFENDER)),
        "incidents": told(many(ref("Incident")), "The costliest."),
        "warnings": TEXTS,
    }
)

_SAID = each(TEXT, "by comment")
_AHEAD = told(TEXT, "An ISO 8601 time, Unix seconds, or a duration from now such as `2h`.")
REMARK = record({}, **_SAID)
REPAIR = record({}, **_SAID, links=told(TEXTS, "Of a shared incident, those that were repaired."))
NEW_SILENCE = told(
    record(
        {},
        **_SAID,
        incident=COUNT,
        nodes=told(TEXTS, "Names, NODE:PORT, shell patterns or host lists."),
        kinds=many(ref("Kind")),
        maintenance=told(FLAG, "A maintenance window takes `nodes` alone."),
        starts_at=_AHEAD,
        ends_at=_AHEAD,
        duration=told({"type": ["string", "number"]}, 'Seconds, or text such as "2h".'),
    ),
    "It covers what fits all of `incident`, `nodes` and `kinds` that are given. Give one of"
    " `ends_at` and `duration`. It must end within 90 days.",
)
