"""The jobs table: one job a row."""

from dataclasses import replace

from fabwatch.formats import hostlist
from fabwatch.formats.schedulers import slurm_fields
from fabwatch.formats.schedulers.listing import Phase
from fabwatch.formats.tables import rows
from fabwatch.formats.tables.cell_text import Quantity, job_name
from fabwatch.formats.tables.columns import ParsedTable
from fabwatch.model.job import Job, Outcome
from fabwatch.util.errors import ParseError
from fabwatch.util.units import MINUTE

REQUIRED = ("job", "nodes", "gpus")
_TEXTS = ("name", "comment")
_NAMES = ("state", "profile", "partition")
_NUMBERS = ("comm_share", "checkpoint_minutes", "restart_minutes")
OPTIONAL = ("start", "end", *_NUMBERS, *_NAMES, *_TEXTS)

_OUTCOMES = {outcome.value: outcome for outcome in Outcome}


def parse_jobs(table: ParsedTable) -> tuple[Job, ...]:
    """Return the jobs that run or have run. The `state` column overrides the times."""
    jobs, host_lists = [], rows.names(table, "nodes")
    places = map(table.origin.place, table.lines.tolist())
    hostlist.check_total(zip(places, (each or "" for each in host_lists), strict=True))
    columns = zip(
        table.lines.tolist(),
        rows.required(table, "job", job_name),
        host_lists,
        rows.numbers(table, "gpus", 0, quantity=Quantity(whole=True)),
        rows.times(table, "start"),
        rows.times(table, "end"),
        rows.numbers(table, "comm_share", 0, 1),
        zip(*(rows.names(table, name) for name in _NAMES), strict=True),
        zip(*(rows.texts(table, name) for name in _TEXTS), strict=True),
        rows.numbers(table, "checkpoint_minutes", 0),
        rows.numbers(table, "restart_minutes", 0),
        strict=True,
    )
    for line, name, nodes, gpus, start, end, comm_share, names, texts, *minutes in columns:
        (state, profile, partition), (title, comment) = names, texts
        try:
            phase, outcome = _state(state) if state else (None, None)
            hosts = slurm_fields.parse_hosts(nodes or "")
        except ParseError as error:
            raise table.origin.error(str(error), line) from None
        over = phase in (Phase.ENDING, Phase.ENDED)
        if phase in (Phase.WAITING, Phase.PAUSED) or (over and not hosts):
            continue
        if over and end is None:
            table.skip(line, f"job {name} is over but has no end")
            continue
        if gpus is None or not gpus.is_integer():
            raise table.origin.error("gpus: expected a whole number", line)
        if start is not None and end is not None and end < start:
            raise table.origin.error(f"job {name} ends before it starts", line)
        if not hosts:
            raise table.origin.error("nodes: expected a host list such as node[01-04]", line)
        checkpoint, restart = (None if each is None else each * MINUTE for each in minutes)
        end = None if phase is Phase.RUNNING else end  # A running job's end is only its time limit.
        job = Job(name, hosts, int(gpus), start, end, comm_share, checkpoint, restart, profile)
        jobs.append(
            replace(job, outcome=outcome, title=title, partition=partition, comment=comment)
        )
    return tuple(jobs)


def _state(text: str) -> slurm_fields.State:
    if outcome := _OUTCOMES.get(text.lower()):
        return Phase.ENDED, outcome
    return slurm_fields.parse_state(text.replace("+", " ").split())  # Such as "CANCELLED by 1000".
