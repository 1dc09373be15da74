"""Validates writes, and builds their responses. A response says if the write was stored."""

import glob
import re
from bisect import bisect_left
from collections.abc import Sequence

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
from fabwatch.util.units import DAY, parse_moment
from fabwatch.web import answers
from fabwatch.web.requests import AuthorBody, SilenceBody
from fabwatch.web.routing import Context, Json
from fabwatch.web.users import Role

MAX_SILENCE = 90 * DAY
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
    status = _write_status(ctx)
    return await ctx.json(lambda: {**silence.to_json(now), **status}, "write")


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
    (starts, ends), key = _times(body, now), None
    if body.maintenance and (not body.nodes or body.kinds or body.incident is not None):
        raise InputError("a maintenance window takes nodes, and no incident or kinds")
    if body.incident is not None:
        key = answers.incident(snapshot, body.incident)["key"]
    elif not (body.nodes or body.kinds):
        raise InputError("say what to silence: an incident, nodes or kinds")
    nodes, patterns = _targets(snapshot, body.nodes)
    covers = key, body.kinds, nodes, patterns, body.maintenance
    return Silence(
        0, starts, ends, Remark(now, body.by, body.comment), *covers, incident=body.incident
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
    for name in names:
        if not any(_matches(x, both if ":" in name else nodes) for x in parse_patterns([name])):
            raise NotFoundError(f"no known node or port matches {name!r}, and no rack or cable")


def _matches(pattern: str, ordered: list[str]) -> bool:
    """Test only the names that share the pattern's literal prefix, which keeps many names quick."""
    prefix = re.split(r"[*?[]", pattern.lower())[0]
    first, end = bisect_left(ordered, prefix), bisect_left(ordered, prefix + "\U0010ffff")
    return any(map(NodeSelector([pattern], ignore_case=True).matches, ordered[first:end]))


def _times(body: SilenceBody, now: float) -> tuple[float, float]:
    """Return a silence's start and end. A start in the past becomes now, and the end stays."""
    if bool(body.ends_at) == bool(body.duration):
        raise InputError('give one of ends_at and duration, such as "2h": every silence expires')
    requested = _moment(body.starts_at, now, now) if body.starts_at else now
    starts = max(requested, now)
    ends = _moment(body.ends_at, now, starts) if body.ends_at else requested + (body.duration or 0)
    if not starts < ends <= now + MAX_SILENCE:
        raise InputError("a silence must end after it starts, in the future, and within 90 days")
    return starts, ends


def _moment(text: str, now: float, after: float) -> float:
    try:
        return parse_moment(text, now, after)
    except ValueError as error:
        raise InputError(str(error)) from None
