"""The JSON of `squeue --json` and slurmrestd, from 21.08 (v0.0.37) to 25.11 (v0.0.44)."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from fabwatch.formats import hostlist
from fabwatch.formats.json_document import Record, check, parse_json
from fabwatch.formats.schedulers import slurm_fields
from fabwatch.formats.schedulers.listing import Entry, Listing, SlurmNode
from fabwatch.formats.text import json_opener
from fabwatch.model.job import Job
from fabwatch.util.errors import ParseError

_BULKY = ("job_resources",)  # It lists every core.
_NO_VALUE = 0xFFFFFFFE  # How Slurm marks a number as not set, where it does not say null.
_OUT_OF_SERVICE = frozenset(
    {"DOWN", "DRAIN", "FAIL", "INVALID_REG", "MAINTENANCE", "REBOOT_ISSUED"}
)
_BUSY = frozenset({"ALLOCATED", "MIXED"})


def _unwrapped(value: object) -> object:
    """Unwrap a number, which since 23.02 is {"set": true, "infinite": false, "number": 5}."""
    if isinstance(value, dict):
        return value.get("number") if value.get("set") and not value.get("infinite") else None
    return None if value == _NO_VALUE else value


_Number = Annotated[Annotated[int, Field(ge=0, lt=10**11)] | None, BeforeValidator(_unwrapped)]
_Words = Annotated[list[str], BeforeValidator(lambda x: x.split("+") if isinstance(x, str) else x)]


class _Job(Record):
    job_id: int
    job_state: _Words
    nodes: str = ""
    name: str = ""
    partition: str = ""
    comment: str = ""
    user_name: str = ""
    start_time: _Number = None
    end_time: _Number = None
    array_job_id: _Number = None
    array_task_id: _Number = None
    het_job_id: _Number = None
    het_job_offset: _Number = None
    gres_detail: tuple[str, ...] = ()
    tres_alloc_str: str = ""
    tres_per_job: str = ""
    tres_per_node: str = ""


class _Node(Record):
    name: str
    state: _Words
    state_flags: tuple[str, ...] = ()
    reason: str = ""
    reason_set_by_user: str = ""


class _Error(Record):
    description: str = ""
    error: str = ""


class _Answer(Record):
    errors: tuple[_Error, ...] = ()
    jobs: list[_Job] | None = None
    nodes: list[_Node] | None = None

    @property
    def error_text(self) -> str | None:
        if not self.errors:
            return None
        message = ": ".join(filter(None, (self.errors[0].description, self.errors[0].error)))
        return f"Slurm reports {message[:200]!r}"


def recognise(head: str) -> bool:
    opener = json_opener(head)
    if opener == "[":  # The list alone, as `jq .jobs` leaves it.
        return '"job_id"' in head and '"job_state"' in head
    return bool(
        opener
        and re.search(r'"jobs"\s*:\s*\[', head)
        and re.search(r'"(job_id|last_backfill|[Ss]lurm)"\s*:', head)
    )


def parse_jobs(text: str | bytes) -> Listing:
    document: Any = parse_json(text, _BULKY)
    answer = check(_Answer, {"jobs": document} if isinstance(document, list) else document)
    # With slurmctld down, squeue exits with 0 and lists no jobs. Only `errors` shows the failure.
    if answer.jobs is None or (answer.error_text and not answer.jobs):
        raise ParseError(_without("jobs", answer))
    hostlist.check_total((f"job {job.job_id}", job.nodes) for job in answer.jobs)
    entries = [_entry(job) for job in answer.jobs]
    return Listing(entries, list(filter(None, [answer.error_text])))


def parse_nodes(text: str | bytes) -> dict[str, SlurmNode]:
    answer = check(_Answer, parse_json(text))
    if answer.nodes is None or (answer.error_text and not answer.nodes):
        raise ParseError(_without("nodes", answer))
    return {
        x.name: SlurmNode(
            tuple(map(str.upper, (*x.state, *x.state_flags))), x.reason, x.reason_set_by_user
        )
        for x in answer.nodes
    }


def parse_unschedulable(text: str | bytes) -> frozenset[str]:
    return frozenset(name for name, node in parse_nodes(text).items() if _is_out_of_service(node))


def _is_out_of_service(node: SlurmNode) -> bool:
    words = set(node.states)
    # A node that is to reboot goes on taking jobs until it happens to be idle.
    return bool(words & _OUT_OF_SERVICE or ("REBOOT_REQUESTED" in words and not words & _BUSY))


def parse_error_message(text: str | bytes) -> str | None:
    """Return the error message in the body of a failed slurmrestd request, if it is JSON."""
    try:
        return check(_Answer, parse_json(text)).error_text
    except ParseError:
        return None


def _without(key: str, answer: _Answer) -> str:
    if answer.error_text:
        return f"no {key} are listed, and {answer.error_text}; is slurmctld up?"
    return f"expected a list named {key!r}"


def _entry(job: _Job) -> Entry:
    try:
        hosts = slurm_fields.parse_hosts(job.nodes)
        detailed = sum(map(slurm_fields.gpus_in, job.gres_detail))
        resources = job.tres_alloc_str, job.tres_per_job, job.tres_per_node
        listed = Job(
            str(job.job_id),
            hosts,
            slurm_fields.count_gpus(detailed, *resources, len(hosts)),
            job.start_time or None,
            job.end_time or None,
            title=job.name or None,
            alias=_alias(job),
            partition=job.partition or None,
            comment=job.comment or None,
            user=slurm_fields.user_name(job.user_name),
        )
        return slurm_fields.entry(listed, job.job_state)
    except ParseError as error:
        raise ParseError(f"job {job.job_id}: {error}") from None


def _alias(job: _Job) -> str | None:
    if job.array_job_id and job.array_task_id is not None:
        return f"{job.array_job_id}_{job.array_task_id}"
    return f"{job.het_job_id}+{job.het_job_offset or 0}" if job.het_job_id else None
