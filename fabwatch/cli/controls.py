"""`fabwatch ack`, `repaired` and `silence`"""

import contextlib
import getpass
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from fabwatch.cli.client import Client, NoAnswerError
from fabwatch.cli.options import Json, TokenFile, Url, local_text, parsing
from fabwatch.cli.terminal import print_json, say
from fabwatch.model.actions import ActionVerb, fabwatch_command
from fabwatch.model.controls import SilenceJson
from fabwatch.model.incident import IncidentJson
from fabwatch.model.kinds import Kind
from fabwatch.report.text import minute
from fabwatch.util.errors import FabwatchError, InputError
from fabwatch.util.moments import parse_moment
from fabwatch.util.units import list_some, parse_duration

_MAX_NAMED = 8

Number = Annotated[str, typer.Argument(metavar="INCIDENT", help="Its number, from `status`.")]
Comment = Annotated[
    str | None, typer.Option("--comment", "-m", metavar="TEXT", help="A note for others.")
]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Default: your user name.")]


def ack(
    incident: Number,
    comment: Comment = None,
    by: By = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Acknowledge an incident, until it gets worse or resolves. Your note stays on its timeline.

    Example: fabwatch ack 12 -m "technician on the way"
    """
    client = Client(url, token_file=token_file)
    answer = client.send("POST", f"incidents/{_number(incident)}/ack", remark(by, comment))
    _print_answer(answer, as_json, f"Acknowledged #{answer['id']}: {answer['summary']}")


def repaired(
    incident: Number,
    link: Annotated[
        list[str] | None,
        typer.Option(
            "--link",
            metavar="LINK",
            help="The NODE:PORT, node or cable that was repaired, if the incident has several.",
        ),
    ] = None,
    comment: Comment = None,
    by: By = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Record a repair. fabwatch then watches the link, and reports whether the repair held.

    Example: fabwatch repaired 12 -m "replaced the cable"
    """
    body = remark(by, comment) | ({"links": link} if link else {})
    client = Client(url, token_file=token_file)
    answer = client.send("POST", f"incidents/{_number(incident)}/repaired", body)
    _print_answer(answer, as_json, *_repair_lines(answer))


def silence(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            help="An incident's number, or nodes, NODE:PORT, cables, racks or patterns."
        ),
    ] = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Such as 2h. Default: 1h.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Such as 22:00, 'tue 14:00', 2026-01-31T14:00Z, or 2h from now. In UTC, or add a"
            " zone. Default: now.",
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="When it ends, in place of --for.")
    ] = None,
    every: Annotated[
        str | None,
        typer.Option(metavar="SCHEDULE", help="Recur, as in 'Tue,Thu 02:00-04:00 Europe/Berlin'."),
    ] = None,
    kind: Annotated[
        list[str] | None, typer.Option("--kind", metavar="KIND", help="Only this kind, as in flap.")
    ] = None,
    maintenance: Annotated[
        bool, typer.Option("--maintenance", help="Planned work: no flap history and no cost.")
    ] = False,
    end: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="End this silence, and its schedule.")
    ] = None,
    skip: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="End only this occurrence of a schedule.")
    ] = None,
    comment: Comment = None,
    by: By = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Mute alerts for a while, or open a maintenance window. With no arguments, list them.

    Example: fabwatch silence leaf07 'gpu[01-04]' --for 2h --maintenance -m "firmware"
    """
    client = Client(url, token_file=token_file)
    is_new = targets or duration or start or until or every or kind or maintenance or comment
    if numbers := [x for x in (end, skip) if x is not None]:
        if is_new or len(numbers) > 1:
            flag = "--skip" if end is None else "--end"
            raise InputError(f"{flag} takes a silence's number, and no other option but --by")
        ending = {"by": _author(by), "skip": end is None}
        answer = client.send("DELETE", f"silences/{numbers[0]}", ending)
    elif is_new or by:
        if duration and (until or every):
            raise InputError("--for does not go with --until or --every, which give the end")
        body = _covers(targets or [], kind or []) | remark(by, comment)
        body |= {"maintenance": maintenance, "starts_at": start, "ends_at": until, "every": every}
        with parsing("--for"):
            body["duration"] = None if until or every else parse_duration(duration or "1h")
        try:
            answer = client.send("POST", "silences", body)
        except NoAnswerError as error:
            raise FabwatchError(f"{error}. It may have been made: see `fabwatch silence`") from None
    else:
        silences = client.every("silences")
        lines = [line for each in silences for line in _lines(each)] or ["There is no silence."]
        _print_answer({"silences": silences}, as_json, *lines)
        return
    lines = _lines(answer)
    if (start or until or every) and (here := local_text(parse_moment(answer["starts_at"], 0))):
        lines.append(f"  It starts on {here}.")
    if answer["every"] and answer["state"] == "ended":
        lines.append(f"  {'Only this occurrence' if end is None else 'Its schedule'} has ended.")
    _print_answer(answer, as_json, *lines)


def _repair_lines(incident: IncidentJson) -> Iterator[str]:
    repair = incident["repair"]
    assert repair
    covers, left_open = repair["covers"], repair["left_open"]
    if isolated := repair["isolated"]:
        yield f"Recorded the repair of #{incident['id']}. It is not back in service yet."
    else:
        yield f"#{incident['id']} stays open." if left_open else f"Resolved #{incident['id']}."
    if covers:
        yield f"The repair covers {list_some(covers, _MAX_NAMED)}."
    if left_open and not covers and incident["kind"] == Kind.FLAP:
        names = list_some(left_open, _MAX_NAMED)
        yield f"Readings cannot show which of these were repaired: {names}."
        yield "They stay open until the repair has held. To close some now, name them with --link."
    elif left_open:
        yield f"Still faulty: {list_some(left_open, _MAX_NAMED)}."
    yield repair["summary"]
    for port in isolated:
        yield f"Unless that is automatic, restore it: {fabwatch_command(ActionVerb.RESTORE, port)}"


def _covers(targets: list[str], kinds: list[str]) -> dict[str, Any]:
    for kind in kinds:
        if kind not in tuple(Kind):
            raise InputError(f"--kind: expected one of {', '.join(Kind)}, got {kind!r}")
    if not any(each.removeprefix("#").isdecimal() for each in targets):
        return {"nodes": targets, "kinds": kinds}
    if len(targets) > 1:  # It would cover only what fits them all, which is likely nothing.
        raise InputError("a silence takes one incident, or else nodes; make one for each")
    return {"incident": _number(targets[0]), "kinds": kinds}


def _lines(silence: SilenceJson) -> list[str]:
    what = [f"incident #{silence['incident']}"] if silence["incident"] else []
    what += [*silence["nodes"], *silence["kinds"]]
    note = ": ".join(filter(None, (silence["by"], silence["comment"])))
    state, starts = silence["state"], minute(silence["starts_at"])
    when = f"from {starts} to {minute(silence['ends_at'])}"
    if cancelled := silence["cancelled_at"]:
        when = f"on {minute(cancelled)}, before its start on {starts}"
    lines = [
        f"{'Maintenance' if silence['maintenance'] else 'Silence'} {silence['id']},"
        f" {'cancelled' if cancelled else state}: {', '.join(what)}, {when}"
        + (f" ({note})" if note else "")
    ]
    if silence["repeats"]:
        until = silence["repeats_until"]
        lines.append(f"  Repeats {silence['every']}, until {minute(until) if until else 'ended'}.")
    if covered := [f"#{number}" for number in silence["incidents"]]:
        lines.append(f"  Covers {', '.join(covered)}.")
    if (worse := silence["came_back_worse"]) is None:
        is_due = silence["maintenance"] and state == "ended" and not cancelled
        return [*lines, *["  Its report comes once its links have been read again."] * is_due]
    unchecked = silence["not_checked"] or ()
    return [
        *lines,
        f"  Result: {silence['verdict']}.",
        *(f"  Came back worse: {x}" for x in worse),
        *(f"  Not checked: {x}" for x in unchecked),
        *([] if worse or unchecked else ["  Nothing came back worse."]),
    ]


def _number(text: str) -> int:
    digits = text.removeprefix("#")
    if not (digits.isascii() and digits.isdecimal() and len(digits) < 16):
        raise InputError(f"expected an incident's number, as `fabwatch status` shows, got {text!r}")
    return int(digits)


def _author(by: str | None) -> str | None:
    with contextlib.suppress(OSError, KeyError):
        by = by or getpass.getuser()
    return by


def remark(by: str | None, comment: str | None) -> dict[str, Any]:
    return {"by": _author(by), "comment": comment}


def _print_answer(answer: Mapping[str, Any], as_json: bool, *lines: str) -> None:
    if as_json:
        print_json(answer)
    else:
        for line in lines:
            say(line)
        if warning := answer.get("warning"):
            say(warning)
