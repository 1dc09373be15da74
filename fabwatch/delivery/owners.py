"""Writes the notice that tells a job's owner that the network killed it, once for each run."""

import logging
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.job import Outcome
from fabwatch.model.run import Run
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import link_name
from fabwatch.model.wording import range_text
from fabwatch.store.database import Database
from fabwatch.store.records import KEPT_FOR
from fabwatch.util.hostnames import same_host
from fabwatch.util.units import MINUTE, list_some
from fabwatch_exporters.receivers.escaping import cut, escape_mentions

# A mail cannot be taken back, and a verdict can change just after a job's end: its host turns out
# to have gone down, or the scheduler says late that it completed.
_SETTLES_IN, _SETTLES_WITHOUT_OUTCOME = MINUTE, 5 * MINUTE
_MAX_NAME = 60

log = logging.getLogger(__name__)


class OwnerNotices:
    def __init__(self, key: str, database: Database) -> None:
        """Restore which runs have been dealt with. This blocks on the database."""
        self._told_as, self._database = f"{key}\nruns", database
        query = "SELECT incident FROM told WHERE receiver = ?"
        self._told = {key for (key,) in database.rows(query, self._told_as)}

    def new(
        self, fabric: str, snapshot: Snapshot, address_of: Callable[[str], str | None]
    ) -> Iterator[Alert]:
        for run in snapshot.jobs:
            job = run.job
            if run.ended is None or not job.user or not run.killed_by_network:
                continue
            # The time comes first, so that SQL can read it as a number.
            key = f"{job.start or run.ended:.0f} {job.name!a}"
            wait = _SETTLES_IN if job.outcome else _SETTLES_WITHOUT_OUTCOME
            if key in self._told or snapshot.time < run.ended + wait:
                continue
            if address_of(job.user):
                text = _notice(fabric, snapshot, run, run.ended)
                yield Alert(
                    f"{fabric} {key}",
                    AlertType.REPORT,
                    snapshot.time,
                    fabric,
                    None,
                    text,
                    owner=job.user,
                )
            else:
                log.info("the owner of job %r has no address", job.name)
            self._told.add(key)
            self._database.write("told", {"receiver": self._told_as, "incident": key}, {})
            old = "receiver LIKE ? AND CAST(incident AS REAL) < ?"
            self._database.remove_where("told", old, "%\nruns", snapshot.time - KEPT_FOR)


def _notice(fabric: str, snapshot: Snapshot, run: Run, ended: float) -> tuple[str, ...]:
    """Return the subject and the lines. An incident's text names other jobs, so none is used."""
    job, culprit = run.job, run.killed_by
    assert culprit
    name = cut(escape_mentions(job.alias or job.name), _MAX_NAME)
    if job.title and job.title not in (job.name, job.alias):
        name += f" ({cut(escape_mentions(job.title), _MAX_NAME)})"
    hosts = [x for x in job.nodes if any(same_host(x, port.node) for port in culprit.ports)]
    where = f"the network link of {list_some(hosts)}" if hosts else "a network link"
    advice = "Submit it again, from its last checkpoint if it has one."
    if job.outcome is Outcome.REQUEUED:
        advice = "The scheduler has requeued it, so you need not submit it again."
    if any(x.id == culprit.incident and not x.cleared_at for x in snapshot.incidents):
        advice += " The fault is not fixed yet" + (
            f", so avoid {list_some(hosts)}." if hosts else "."
        )
    hours = run.cost.gpu_hours_lost
    incident = f", incident {culprit.incident}" if culprit.incident else ""
    return (
        f"A network fault probably killed your job {name}",
        f"Your job {name} ended on {datetime.fromtimestamp(ended, UTC):%d %b %Y at %H:%M} UTC,"
        f" after {where} failed while the job was using it.",
        "That is probably why it ended, rather than a bug in your code."
        " Its log may show this as an NCCL, MPI or connection error, or as a timeout.",
        *[f"GPU-hours lost: about {range_text(hours.to_json())}."] * (hours.expected >= 1),
        "",
        advice,
        "",
        f"If you ask the cluster's operators about it, give them this: fabric {fabric},"
        f" job {cut(job.name, _MAX_NAME)}{incident}, link {link_name(culprit.ports[:2])}.",
    )
