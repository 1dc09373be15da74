"""The jobs table: one job a row."""

from fabwatch.formats import hostlist, rows
from fabwatch.formats.table import Table
from fabwatch.model.errors import ParseError
from fabwatch.model.job import Job
from fabwatch.model.units import MINUTE

REQUIRED = ("job", "nodes", "gpus")
OPTIONAL = ("start", "end", "comm_share", "checkpoint_minutes", "restart_minutes")


def parse_jobs(table: Table) -> tuple[Job, ...]:
    jobs = []
    columns = zip(
        table.lines.tolist(),
        rows.required(table, "job"),
        rows.required(table, "nodes"),
        rows.numbers(table, "gpus", 0),
        rows.times(table, "start"),
        rows.times(table, "end"),
        rows.numbers(table, "comm_share", 0, 1),
        rows.numbers(table, "checkpoint_minutes", 0),
        rows.numbers(table, "restart_minutes", 0),
        strict=True,
    )
    for line, name, nodes, gpus, start, end, comm_share, *minutes in columns:
        if gpus is None or not gpus.is_integer():
            raise ParseError("gpus: expected a whole number", line)
        if start is not None and end is not None and end < start:
            raise ParseError(f"job {name} ends before it starts", line)
        try:
            hosts = hostlist.expand(nodes)
        except ParseError as error:
            raise ParseError(str(error), line) from None
        if not hosts:
            raise ParseError("nodes: expected a host list such as node[01-04]", line)
        checkpoint, restart = (None if each is None else each * MINUTE for each in minutes)
        jobs.append(Job(name, hosts, int(gpus), start, end, comm_share, checkpoint, restart))
    return tuple(jobs)
