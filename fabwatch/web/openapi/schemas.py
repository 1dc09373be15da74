"""The things that answers are made of."""

from fabwatch.model.controls import RepairState
from fabwatch.model.finding import Kind, Severity
from fabwatch.model.job import Measure, Outcome
from fabwatch.model.run import Blame
from fabwatch.model.source_health import SourceState
from fabwatch.model.subnet import ManagerState
from fabwatch.model.topology import Medium, Tier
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

RANGE, PORTS, TEXTS = ref("Range"), many(ref("Port")), many(TEXT)

PORT = each(TEXT, "node port")
PORT_DETAILS = {
    **each(TEXT, "guid rack gpu down_reason"),
    "label": told(TEXT, "On the front panel, where that differs from `port`."),
    "module": record({}, **each(TEXT, "vendor part serial"), medium=one_of(Medium)),
}
COST = {
    "gpus_lost": told(RANGE, "The work being lost now, in GPUs."),
    "gpu_hours_lost": RANGE,
    "gpu_hours_lost_to": by_name(RANGE),
    "money": maybe(record({"currency": TEXT, "lost": RANGE, "per_hour": RANGE})),
}
LOSS = {
    **each(COUNT, "gpus_affected gpus_at_risk gpus_stranded"),
    "gpu_hours_stranded": NUMBER,
    "utilization_loss": told(RANGE, "The share of the affected GPUs' useful throughput."),
    **COST,
}
VERDICT = {
    "verdict": one_of(Blame),
    "effect": maybe(one_of(("killed", "slowed"))),
    "summary": TEXT,
    "incident": maybe(COUNT),
    "ports": PORTS,
}
_REMARK = {"at": TIME, **each(maybe(TEXT), "by comment")}
_REPAIR = {**each(TEXTS, "covers left_open"), "reason": maybe(TEXT)}
_EVENT = {"time": TIME, "kind": one_of((*Kind, "bounce")), "ports": PORTS, "summary": TEXT}
_PRICED = told(FLAG, "If false, fabwatch cannot tell what the job lost, and zero says nothing.")
_JOB = {
    "job": TEXT,
    "gpus": COUNT,
    **each(maybe(TEXT), "title profile"),
    **each(FLAG, "running stale"),
    **each(maybe(TIME), "start end"),
    "outcome": maybe(one_of(Outcome)),
    "unmatched_hosts": TEXTS,
    "utilization_loss": RANGE,
    **COST,
    "observed": maybe(ref("Observation")),
}

SCHEMAS: dict[str, Schema] = {
    "Error": record({"error": TEXT}),
    "Range": record(each(NUMBER, "low expected high")),
    "Kind": one_of(Kind),
    "Severity": one_of(Severity),
    "Port": record(PORT, **PORT_DETAILS),
    "Link": record(
        {
            "a": ref("Port"),
            "b": told(maybe(ref("Port")), "Null where the far end is unknown."),
            **each(maybe(NUMBER), "up active speed_gbps lanes"),
        },
        tier=one_of(Tier),
        medium=one_of(Medium),
        cable=TEXT,
    ),
    "Observation": record(
        {
            "job": TEXT,
            "measure": one_of(Measure),
            **each(NUMBER, "before now utilization_loss"),
            "estimate": RANGE,
            "agrees": FLAG,
        }
    ),
    "Impact": record(
        {
            **LOSS,
            **each(TEXTS, "jobs assumptions"),
            "job_titles": by_name(TEXT),
            "observed": many(ref("Observation")),
            "priced": told(FLAG, "If false, too little is known, and zero says nothing."),
        },
        jobs_ended=told(TEXTS, "Those of `jobs` that lost work to it and have ended."),
    ),
    "Incident": record(
        {
            "id": told(COUNT, "Local to this daemon. It survives restarts."),
            "key": told(TEXT, "From the fabric's name and the subject, so two daemons agree."),
            "kind": ref("Kind"),
            "severity": ref("Severity"),
            "state": one_of(("open", "acknowledged", "resolved")),
            "began_at": told(TIME, "The estimated onset."),
            "opened_at": TIME,
            **each(maybe(TIME), "resolved_at silenced_until"),
            "merged_into": maybe(COUNT),
            "acknowledged": maybe(record(_REMARK)),
            "repair": maybe(record({"state": one_of(RepairState), **_REMARK}, **_REPAIR)),
            "cable": maybe(TEXT),
            "ports": told(PORTS, "The ends of the links to act on."),
            "affected_ports": told(PORTS, "Victims."),
            **each(TEXT, "summary cause action"),
            "findings": many(record({"kind": ref("Kind"), "evidence": {"type": "object"}})),
            "impact": ref("Impact"),
        },
        unverified=told(maybe(TEXT), "Why a fault that no longer shows may still be there."),
    ),
    "Bounce": record({**_EVENT, "times": COUNT, "explained": FLAG}),
    "Job": record(_JOB, priced=_PRICED),
    "Run": record(
        {
            **_JOB,
            **VERDICT,
            **each(COUNT, "watched_seconds blind_seconds"),
            "nodes": TEXTS,
            "events": many(
                record(
                    _EVENT,
                    incident=COUNT,
                    severity=ref("Severity"),
                    action=TEXT,
                    gpu_hours_lost=RANGE,
                    times=COUNT,
                    explained=FLAG,
                )
            ),
        },
        priced=_PRICED,
    ),
    "Source": record(
        {
            "name": TEXT,
            "up": FLAG,
            "state": one_of(SourceState),
            **each(maybe(COUNT), "targets failing"),
            "last_success": maybe(TIME),
            **each(maybe(TEXT), "error note"),
            "duration_seconds": maybe(NUMBER),
        }
    ),
    "Manager": record(
        {
            "guid": TEXT,
            **each(COUNT, "lid priority"),
            "state": one_of(ManagerState),
            "node": maybe(TEXT),
        }
    ),
    "Subnet": record(
        {
            "source": told(maybe(TEXT), "The collector that asks its managers, if one does."),
            "ok": told(maybe(FLAG), "Whether it has exactly one master. Null: cannot tell."),
            "summary": TEXT,
            "managers": told(many(ref("Manager")), "Those that answer."),
            "last_master": maybe(ref("Manager")),
            "last_master_at": maybe(TIME),
            "handovers": COUNT,
        }
    ),
    "Silence": record(
        {
            "id": COUNT,
            "state": one_of(("pending", "active", "ended")),
            **each(TIME, "starts_at ends_at"),
            "incident": maybe(COUNT),
            **each(maybe(TEXT), "key by comment"),
            "kinds": many(ref("Kind")),
            "nodes": TEXTS,
            "maintenance": FLAG,
            "came_back_worse": told(maybe(TEXTS), "Once a maintenance window has been judged."),
            "not_checked": maybe(TEXTS),
            "verdict": maybe(TEXT),
        }
    ),
}
