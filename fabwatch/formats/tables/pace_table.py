"""The pace table: how fast a job, or a host's GPUs, ran at some time."""

from fabwatch.formats.tables import rows
from fabwatch.formats.tables.cell_text import job_name
from fabwatch.formats.tables.columns import ParsedTable
from fabwatch.model.catalogue import normalize_name
from fabwatch.model.job import JobThroughput, Measure
from fabwatch.util.errors import ParseError

REQUIRED = ("time",)
OPTIONAL = ("job", "host", "step_seconds", "tensor_activity")


def parse_pace(table: ParsedTable) -> tuple[JobThroughput, ...]:
    """Return the measurements in time order, skipping empty cells."""
    for either in (("job", "host"), tuple(Measure)):
        if not any(normalize_name(name) in table.columns for name in either):
            raise ParseError(f"no column named {' or '.join(either)}; the header needs one of them")
    paces = []
    columns = zip(
        table.lines.tolist(),
        rows.times(table, "time"),
        rows.names(table, "job", job_name),
        rows.names(table, "host"),
        rows.numbers(table, Measure.STEP_SECONDS, 1e-6),
        rows.numbers(table, Measure.TENSOR_ACTIVITY, 0, 1),
        strict=True,
    )
    for line, time, job, host, step, activity in columns:
        if time is None:
            raise table.origin.error("time: expected a value, got nothing", line)
        if not job and not host:
            raise table.origin.error("expected a job or a host, got neither", line)
        for measure, value in ((Measure.STEP_SECONDS, step), (Measure.TENSOR_ACTIVITY, activity)):
            if value is not None:
                paces.append(JobThroughput(time, measure, value, job, host))
    return tuple(sorted(paces, key=lambda pace: pace.time))
