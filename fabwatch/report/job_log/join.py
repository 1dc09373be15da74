"""Joins the verdict on a job's output with what the daemon saw."""

from collections.abc import Callable, Collection, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from fabwatch.model.api import JobDetailJson, SuspectLinkJson
from fabwatch.model.job import Outcome
from fabwatch.model.kinds import Kind
from fabwatch.model.log_line import LineType
from fabwatch.model.run import Blame, RunJson, VerdictJson, worst_verdict
from fabwatch.model.topology import PortJson
from fabwatch.report.job_log.retries import Confidence, Scope
from fabwatch.report.job_log.verdict import Cause, LogVerdictJson, SuspectJson, rail_caveat
from fabwatch.report.text import link_name, minute, seconds
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import DAY, HOUR, MINUTE, list_some

# Asks for the suspects' links in the seconds up to a time, or up to now.
AskLinks = Callable[[Sequence[SuspectJson], float | None, float], list[SuspectLinkJson]]

_SLACK = 5 * MINUTE  # For retries to run out, a slow sweep to show a bounce, and clocks to differ.
_HANG = 15 * MINUTE  # How long before a job's end its undated errors may have come.
_MAX_ZONE = 14 * HOUR
# A flap's incident outlasts its bounces by hours, so only the bounces count.
_CUTS_TRAFFIC = {Kind.NODE_DOWN, Kind.ROUTING, Kind.PARTITION} | {
    x for x in Kind if (x.traits.drops_link or x.traits.better_disabled) and x is not Kind.FLAP
}
_STALLS = (LineType.RETRY_EXCEEDED, LineType.FLUSH_ERROR, LineType.JOB_TIMEOUT)


class Match(StrEnum):
    AGREES = auto()
    DIFFERS = auto()
    LOG_ONLY = auto()  # The daemon watched, and saw nothing of it.
    BLIND = auto()
    NO_EVIDENCE = auto()  # The log cannot tell.
    OTHER_JOB = auto()
    OTHER_HOSTS = auto()
    OTHER_TIME = auto()


class JoinedLogJson(LogVerdictJson):
    match: Match
    without_log: VerdictJson  # The daemon's own verdict on that run.


class JobWithLogJson(JobDetailJson):
    job_log: JoinedLogJson


class _Sighting(NamedTuple):
    text: str
    ports: list[PortJson]
    incident: int | None


def join(
    job: JobDetailJson, log: LogVerdictJson, hosts: Collection[str], ask: AskLinks
) -> JobWithLogJson:
    """Add the log's verdict to the daemon's.

    `hosts` wrote the log's errors. A job that the daemon never saw has no runs.
    """
    run = max(reversed(job["runs"]), key=lambda x: _fit(x, log, hosts), default=None)
    own = worst_verdict([run or job])
    if mismatch := _mismatch(job, run, log, hosts):
        match, verdict = mismatch[0], _adding(own, f"The log was not used: {mismatch[1]}.")
    elif log["verdict"] is Cause.UNKNOWN or _survived(run, log):
        match, verdict = Match.NO_EVIDENCE, _adding(own, log["summary"])
    elif log["verdict"] is Cause.NETWORK:
        match, verdict = _network(own, run, log, ask)
    else:
        match, verdict = _not_the_network(own, log)
    runs: list[RunJson] = [{**x, **verdict} if x is run else x for x in job["runs"]]
    # The log is of one run. It has the last word among equals, since it is what was asked about.
    return {
        "job": job["job"],
        **worst_verdict([*runs, verdict]),
        "runs": runs,
        "job_log": {**log, "match": match, "without_log": own},
    }


def _adding(verdict: VerdictJson, text: str) -> VerdictJson:
    return {**verdict, "summary": f"{verdict['summary']} {text}"}


def _key(host: str) -> str:
    return short_host(host).lower()


def _outside(run: RunJson, hosts: Collection[str]) -> list[str]:
    own = set(map(_key, run["nodes"]))
    return [x for x in hosts if own and _key(x) not in own]


def _gap(run: RunJson, log: LogVerdictJson) -> float:
    """Return by how many seconds the log's errors miss the run."""
    if not log["time"]:
        return 0
    time = seconds(log["time"])
    early = seconds(run["start"]) - time if run["start"] else 0
    return max(early, time - seconds(run["end"]) if run["end"] else 0, 0)


def _fit(run: RunJson, log: LogVerdictJson, hosts: Collection[str]) -> tuple[float, ...]:
    return -len(_outside(run, hosts)), -_gap(run, log), _ended_badly(run)


def _ended_badly(run: RunJson) -> bool:
    return not run["running"] and run["outcome"] != Outcome.COMPLETED


def _survived(run: RunJson | None, log: LogVerdictJson) -> bool:
    """Whether the job outlived a line that need not be fatal, such as a port error."""
    fatal = (LineType.RETRY_EXCEEDED, LineType.MEMORY_ERROR, LineType.RECEIVER_NOT_READY)
    return bool(run and not _ended_badly(run)) and log["counts"].keys().isdisjoint(fatal)


def _mismatch(
    job: JobDetailJson, run: RunJson | None, log: LogVerdictJson, hosts: Collection[str]
) -> tuple[Match, str] | None:
    # Slurm prints the plain number of an array's task, which only the daemon can look up.
    if log["jobs"] and job["job"] not in log["jobs"] and (run or job["job"].isdecimal()):
        return Match.OTHER_JOB, f"it is of job {list_some(log['jobs'], 3)}"
    if not run:
        return None
    if len(outside := _outside(run, hosts)) * 2 > len(hosts):
        return Match.OTHER_HOSTS, f"it is from {list_some(outside, 3)}, where the job did not run"
    # With the job's own number in it, some hours can only be a time zone.
    if log["time"] and (gap := _gap(run, log)) > (_MAX_ZONE if log["jobs"] else _SLACK):
        hint = "; if its hosts are in another time zone, set TZ" * (gap <= _MAX_ZONE)
        return (
            Match.OTHER_TIME,
            f"it is from {minute(log['time'])}, when the job was not running{hint}",
        )
    return None


def _window(run: RunJson | None, log: LogVerdictJson) -> tuple[float | None, float]:
    if log["time"] and not (run and _gap(run, log) > _SLACK):
        return seconds(log["time"]) + _SLACK, 2 * _SLACK
    if not (run and run["end"]):
        return None, (run and run["watched_seconds"]) or DAY
    end = seconds(run["end"])
    return end + MINUTE, MINUTE + min(_HANG, end - seconds(run["start"]) if run["start"] else _HANG)


def _sighting(link: SuspectLinkJson, time: str | None) -> _Sighting | None:
    faults = [x for x in link["incidents"] if x["kind"] in _CUTS_TRAFFIC]
    if faults:
        return _Sighting(faults[-1]["summary"], link["ports"], faults[-1]["id"])
    flap = next((x["id"] for x in link["incidents"] if x["kind"] == Kind.FLAP), None)
    if bounces := link["bounces"]:
        # The last before the errors or, since a slow sweep shows one late, the first after them.
        before = [x for x in bounces if not time or seconds(x["time"]) <= seconds(time)]
        down = before[-1] if before else bounces[0]
        return _Sighting(f"{down['summary']} at {minute(down['time'])}", link["ports"], flap)
    return (
        _Sighting(f"{link_name(link['ports'])} is down", link["ports"], flap)
        if link["is_down"]
        else None
    )


def _network(
    own: VerdictJson, run: RunJson | None, log: LogVerdictJson, ask: AskLinks
) -> tuple[Match, VerdictJson]:
    named = [x for x in log["suspects"] if x["node"]]
    links = ask(named, *_window(run, log)) if named else []
    is_fatal = not run or _ended_badly(run)
    theirs = {(x["node"], x["port"]) for link in links for x in link["ports"]}
    is_same = any((x["node"], x["port"]) in theirs for x in own["ports"])
    seen = [x for link in links if (x := _sighting(link, log["time"]))]
    seen = [x for x in seen if not _caveat(log, x.ports)] or seen
    if own["effect"] == "killed" and is_same and not (seen and log["time"]):
        agrees = f"Its log agrees{_number(own['incident'])}.{_caveat(log, own['ports'])}"
        return Match.AGREES, _adding(own, agrees)
    is_other = own["effect"] == "killed" and not seen
    if is_other:
        hosts = set(map(_key, run["nodes"] if run else ()))
        is_between = hosts.isdisjoint(_key(x["node"]) for x in own["ports"])
        is_vague = log["scope"] is Scope.FABRIC or len(named) < len(log["suspects"])
        if is_vague or (is_between and log["scope"] is Scope.PAIR):
            return Match.AGREES, _adding(own, "Its log shows network errors that fit that.")
        if is_between or log["confidence"] is not Confidence.HIGH:
            return Match.DIFFERS, _adding(own, f"Its log points elsewhere. {log['summary']}")

    verdict: VerdictJson = {
        "verdict": Blame.NETWORK,
        "effect": "killed" if is_fatal else own["effect"],
        "summary": "The network probably killed it" if is_fatal else "It had network errors",
        "incident": None,
        "ports": [],
    }
    if seen:
        what = list_some([x.text + _number(x.incident) for x in seen], 3, "; ")
        verdict["ports"] = [x for each in seen for x in each.ports]
        verdict["summary"] += f": {what}. Its log agrees.{_caveat(log, verdict['ports'])}"
        if not (run or log["time"]):
            verdict["summary"] += " But the log has no time, so check that the job ran then."
        verdict["incident"] = next((x.incident for x in seen if x.incident), None)
        return Match.AGREES, verdict

    if log["scope"] is Scope.ADAPTER:
        logged: list[PortJson] = [
            {"node": x["node"], "port": x["port"]} for x in named if x["node"] and x["port"]
        ]
        verdict["ports"] = links[0]["ports"] if len(links) == 1 else logged
    match, note = _nothing_seen(own, run, log, links)
    if own["effect"] == "slowed":
        note += f" {own['summary']}"
    if is_other:
        match, note = Match.DIFFERS, f"{note} {_also_down(own)}, but the errors are not about it."
    verdict["summary"] = f"{verdict['summary']}, by its log. {log['summary']} {note}"
    return match, verdict


def _caveat(log: LogVerdictJson, ports: Sequence[PortJson]) -> str:
    return rail_caveat(log, ((x["node"], x["port"]) for x in ports))


def _number(incident: int | None) -> str:
    return f" (incident #{incident})" if incident else ""


def _also_down(own: VerdictJson) -> str:
    return f"{link_name(own['ports'][:2])} went down at about that time{_number(own['incident'])}"


def _nothing_seen(
    own: VerdictJson, run: RunJson | None, log: LogVerdictJson, links: Sequence[SuspectLinkJson]
) -> tuple[Match, str]:
    where = link_name(links[0]["ports"]) if len(links) == 1 else "those links"
    if run and own["verdict"] == Blame.BLIND:
        return Match.BLIND, f"fabwatch cannot confirm it. {own['summary']}"
    if log["suspects"] and not links:
        return Match.BLIND, "fabwatch knows no link by those names, so it cannot confirm it."
    if not run and not (links and all(x["was_read"] for x in links)):
        why = f"has no readings of {where} from then" if links else "did not see the job"
        return Match.BLIND, f"fabwatch {why}, so it cannot confirm it."
    when = "then" if run or log["time"] else "in the last day"
    note = f"fabwatch saw nothing on {where if links else 'its links'} {when} that explains it."
    if others := {x["id"]: f"#{x['id']} ({x['kind']})" for y in links for x in y["incidents"]}:
        note += f" See also incident {list_some(list(others.values()), 3)}."
    return (
        Match.LOG_ONLY,
        f"{note} Counters do not show a dead peer, a bad route or a wrong setting.",
    )


def _not_the_network(own: VerdictJson, log: LogVerdictJson) -> tuple[Match, VerdictJson]:
    is_sure = log["confidence"] is Confidence.HIGH or log["counts"].keys().isdisjoint(_STALLS)
    is_blind = own["verdict"] == Blame.BLIND
    if log["verdict"] is Cause.NODE_FAILURE or not is_sure or own["effect"] == "slowed":
        match = Match.BLIND if is_blind else Match.LOG_ONLY
        if own["effect"] == "killed":
            is_same = {x["node"] for x in log["suspects"]} <= {x["node"] for x in own["ports"]}
            is_same &= log["verdict"] is Cause.NODE_FAILURE
            match = Match.AGREES if is_same else Match.DIFFERS
        return match, _adding(own, f"From its log: {log['summary']}")
    match, note = Match.AGREES, "fabwatch saw no harm from its links either."
    if is_blind:
        match, note = Match.BLIND, f"That is by its log alone. Without it: {own['summary']}"
    elif own["effect"] == "killed":
        match = Match.DIFFERS
        note = f"{_also_down(own)}, but no link causes that."
    summary = f"{log['summary']} {note}"
    return match, {
        "verdict": Blame.NO_EVIDENCE,
        "effect": None,
        "summary": summary,
        "incident": None,
        "ports": [],
    }
