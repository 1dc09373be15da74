"""Validates writes, and builds their responses. A response says if the write was stored."""

import glob
import hashlib
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fabwatch.formats.hostlist import parse_patterns
from fabwatch.model.api import WriteStatusJson, WrittenIncidentJson, WrittenSilenceJson
from fabwatch.model.controls import Command, Remark, Silence
from fabwatch.model.names import find, links_of, split_names
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.model.wiring import Wiring
from fabwatch.util.errors import InputError, NotFoundError
from fabwatch.util.hostnames import NodeSelector
from fabwatch.util.moments import parse_moment
from fabwatch.util.schedule import parse_schedule
from fabwatch.util.units import DAY
from fabwatch.web import answers
from fabwatch.web.requests import AuthorBody, SilenceBody
from fabwatch.web.routing import Context, Json
from fabwatch.web.users import Role

MAX_SILENCE = 90 * DAY
_MAX_SCHEDULE = 3653 * DAY
_MAX_NAMES = 1000


def author(ctx: Context, body: AuthorBody) -> str | None:
    return ctx.require(Role.OPERATOR).remark_author(body.by)


async def run_command(ctx: Context, command: Command) -> Json[WrittenIncidentJson]:
    await ctx.backend.command(command)
    snapshot, status = ctx.published.snapshot, _write_status(ctx)
    return await ctx.json(
        lambda: {**answers.incident(snapshot, command.incident), **status}, "write"
    )


async def silence_response(ctx: Context, silence: Silence, now: float) -> Json[WrittenSilenceJson]:
    snapshot, status = ctx.published.snapshot, _write_status(ctx)
    return await ctx.json(lambda: {**answers.silence(snapshot, silence, now), **status}, "write")


def _write_status(ctx: Context) -> WriteStatusJson:
    reason = ctx.backend.write_error
    warning = reason and (
        f"This is in effect, but not stored yet: fabwatch {reason}."
        " It will be stored once that is fixed. A restart before then loses it."
    )
    return {"stored": not reason, "warning": warning}


def repaired_ports(snapshot: Snapshot, number: int, names: Sequence[str]) -> tuple[Port, ...]:
    if not (incident := answers.find_incident(snapshot, number)):
        raise NotFoundError(f"there is no recent incident {number}")
    wiring, ports = snapshot.wiring, list[Port]()
    own = {port for x in (*incident.findings, *incident.lead.recovered) for port in x.ports}
    for name in names:
        ends = [x for link in links_of(snapshot, name) for x in wiring.ends(link) if x in own]
        if not ends:
            raise InputError(f"{name!r} is not a link of incident {number}")
        ports += (wiring.ports[end] for end in ends)
    return tuple(ports)


def new_silence(snapshot: Snapshot, body: SilenceBody, now: float) -> Silence:
    """Validate a request for a silence. The daemon gives the silence its id."""
    silence = _recurring(body, now) if body.every else _single(body, now)
    key = None
    if body.maintenance and (not body.nodes or body.kinds or body.incident is not None):
        raise InputError("a maintenance window takes nodes, and no incident or kinds")
    if body.incident is not None:
        key = answers.incident(snapshot, body.incident)["key"]
    elif not (body.nodes or body.kinds):
        raise InputError("say what to silence: an incident, nodes or kinds")
    nodes, patterns = _targets(snapshot, body.nodes)
    digest = hashlib.sha256(repr(body).encode()).hexdigest()
    return replace(
        silence,
        remark=Remark(now, body.by, body.comment),
        key=key,
        kinds=body.kinds,
        nodes=nodes,
        patterns=patterns,
        maintenance=body.maintenance,
        incident=body.incident,
        request=(body.request_id, digest) if body.request_id else None,
    )


def _targets(snapshot: Snapshot, texts: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names in what was typed, and the shell patterns that they stand for."""
    names = [x for text in texts for x in ([text] if find(snapshot, text) else split_names(text))]
    if texts and not 0 < len(names) <= _MAX_NAMES:
        raise InputError(f"give from 1 to {_MAX_NAMES:,} names")
    found = {name: find(snapshot, name) for name in names}
    unknown = [name for name, named in found.items() if not named]
    patterns = list(parse_patterns(unknown))
    if unknown:
        _require_matches(snapshot.wiring, unknown)
    for named in filter(None, found.values()):
        nodes = [snapshot.wiring.nodes[x].name for x in named.nodes]
        patterns += map(glob.escape, nodes or [str(snapshot.wiring.ports[x]) for x in named.ports])
    return tuple(found), tuple(dict.fromkeys(patterns))


def _require_matches(wiring: Wiring, names: Sequence[str]) -> None:
    """Refuse a name that matches nothing, since a typo would otherwise let the alerts through."""
    ports = [wiring.ports[x] for x in np.flatnonzero(wiring.current).tolist()]
    nodes = sorted({port.node.lower() for port in ports})
    both = sorted([*nodes, *(str(x).lower() for x in ports)]) if ":" in "".join(names) else nodes

    def is_known(name: str, patterns: Sequence[str]) -> bool:
        return any(_matches(x, both if ":" in name else nodes) for x in patterns)

    for text in (x for x in names if not is_known(x, [x] * ("[" not in x))):
        # A range may have gaps, but each name between commas must match.
        for name in re.split(r",(?![^[]*\])", text.removesuffix(",")):
            if not is_known(name, parse_patterns([name])):
                raise NotFoundError(f"no known node or port matches {name!r}, and no rack or cable")


def _matches(pattern: str, ordered: list[str]) -> bool:
    """Test only the names that share the pattern's literal prefix, which keeps many names quick."""
    prefix = re.split(r"[*?[]", pattern.lower())[0]
    first, end = bisect_left(ordered, prefix), bisect_left(ordered, prefix + "\U0010ffff")
    return any(map(NodeSelector([pattern], ignore_case=True).matches, ordered[first:end]))


def _single(body: SilenceBody, now: float) -> Silence:
    """Time a silence that does not recur. A start in the past becomes now, and the end stays."""
    if bool(body.ends_at) == bool(body.duration):
        raise InputError('give one of ends_at and duration, such as "2h": every silence expires')
    requested = _moment(body.starts_at, now, now) if body.starts_at else now
    starts = max(requested, now)
    if starts > now + MAX_SILENCE:
        raise InputError("a silence must start and end within 90 days")
    ends = _moment(body.ends_at, now, starts) if body.ends_at else requested + (body.duration or 0)
    if not starts < ends <= now + MAX_SILENCE:
        raise InputError("a silence must end after it starts, in the future, and within 90 days")
    return Silence(0, starts, ends, Remark(now))


def _recurring(body: SilenceBody, now: float) -> Silence:
    """Time the first occurrence of a schedule."""
    try:
        schedule = parse_schedule(body.every or "")
    except ValueError as error:
        raise InputError(f"every: {error}") from None
    if schedule.is_always:
        raise InputError("that schedule covers the whole week; give hours, as in daily 22:00-06:00")
    if body.duration:
        raise InputError("a schedule's hours give its length, as in Tue 02:00-04:00; give no other")
    starts = max(_moment(body.starts_at, now, now), now) if body.starts_at else now
    if starts > now + MAX_SILENCE:
        raise InputError("a schedule must start within 90 days")
    until = _moment(body.ends_at, now, starts) if body.ends_at else None
    if until is not None and not starts < until < now + _MAX_SCHEDULE:
        raise InputError("a schedule must end after it starts, and within 10 years or never")
    draft = Silence(0, starts, starts, Remark(now), every=str(schedule), until=until)
    if not (first := draft.occurrence_from(starts)):
        raise InputError(f"{schedule} does not occur before that end")
    return first


def _moment(text: str, now: float, after: float) -> float:
    try:
        return parse_moment(text, now, after)
    except ValueError as error:
        raise InputError(str(error)) from None
