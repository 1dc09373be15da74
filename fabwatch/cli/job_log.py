"""`job --log`. The log is read here: the daemon is only asked for names and events."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from fabwatch.cli.client import Client
from fabwatch.cli.terminal import warn, working
from fabwatch.formats.logs.scanner import Scanner
from fabwatch.model.api import JobDetailJson, SuspectLinkJson
from fabwatch.model.log_line import Endpoint, Origin
from fabwatch.model.run import Blame
from fabwatch.report.job_log.digest import JobLog, Names, clean
from fabwatch.report.job_log.join import JobWithLogJson, join
from fabwatch.report.job_log.verdict import SuspectJson, judge
from fabwatch.runtime.files import read_log
from fabwatch.util.errors import FabwatchError, NotFoundError

_MAX_NAMED = 10_000  # The earliest ends. Later ones keep the names that the log gives them.
_MAX_QUERY = 2_400  # Bytes. Escaping can triple them, and the server takes a line of 8,190.
_MAX_SUSPECTS = 8


def job_with_log(client: Client, route: str, name: str, paths: Sequence[Path]) -> JobWithLogJson:
    job = _job(client, route, name)
    log = JobLog()
    with working("Reading the log"):
        for number, path in enumerate(dict.fromkeys(paths)):
            lines = read_log(path, Scanner(context=True), warn)
            log.add((x for x in lines if x.origin is Origin.JOB or x.job == job["job"]), number)
        names = _names(client, log)
    hosts = dict.fromkeys(x.at.host for x in log.events(names) if x.at.has_name)
    return join(job, judge(log, names), hosts, partial(_links, client))


def _job(client: Client, route: str, name: str) -> JobDetailJson:
    try:
        job: JobDetailJson = client.get(route, "verdict")
    except NotFoundError as error:
        return {
            "job": name,
            "verdict": Blame.BLIND,
            "effect": None,
            "summary": f"Cannot tell, because {error}.",
            "incident": None,
            "ports": [],
            "runs": [],
        }
    except FabwatchError as error:
        raise type(error)(f"{error}. `fabwatch analyze FILE` needs no daemon") from None
    return job


def _names(client: Client, log: JobLog) -> Names:
    known: dict[Endpoint, Endpoint] = {}
    log.events(lambda x: known.setdefault(x, x))
    for batch in _batches([x for x in known if any(x)][:_MAX_NAMED]):
        answer = client.get("names", "names", [("end", _text(x)) for x in batch])
        for end, name in zip(batch, answer["names"], strict=True):
            known[end] = end._replace(node=name["node"], port=name["port"])
    return known.__getitem__


def _batches(ends: Sequence[Endpoint]) -> Iterator[list[Endpoint]]:
    batch: list[Endpoint] = []
    size = 0
    for end in ends:
        if (size := size + (length := len(_text(end).encode()) + 2)) > _MAX_QUERY:
            yield batch
            batch, size = [], length
        batch.append(end)
    if batch:
        yield batch


def _text(end: Endpoint) -> str:
    parts = end.node, end.port, end.ip, end.gid, (end.lid or 0) < 2**16 and end.lid
    return ",".join(clean(str(x or "")).replace(",", "?") for x in parts)


def _links(
    client: Client, suspects: Sequence[SuspectJson], until: float | None, seconds: float
) -> list[SuspectLinkJson]:
    ends = [Endpoint(x["node"], x["port"]) for x in suspects[:_MAX_SUSPECTS]]
    query: list[tuple[str, object]] = [("end", _text(x)) for x in ends]
    query += [("seconds", seconds), *([("until", until)] if until else [])]
    links: list[SuspectLinkJson] = client.get("link-events", "links", query)["links"]
    return links
