"""`fabwatch isolate`, `restore`, `drain`, `undrain` and `actions`"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from fabwatch.cli.client import Client, NoAnswerError
from fabwatch.cli.controls import By, Comment, remark
from fabwatch.cli.options import Json, TokenFile, Url
from fabwatch.cli.terminal import print_json, say, show, working
from fabwatch.model.actions import ActionVerb, OutcomeJson
from fabwatch.model.api import ActionPageJson
from fabwatch.model.wording import range_text
from fabwatch.report.text import (
    MAX_SHOWN,
    Line,
    Table,
    breaker_lines,
    left_out,
    link_name,
    minute,
    table_lines,
)
from fabwatch.util.errors import FabwatchError, InputError

_TIMEOUT = 300  # Seconds. An action waits for the one before it, and then for a device's answers.
_LINK = "Either end as NODE:PORT, a cable's label or an incident's number."
_FATES = {"refused": "was refused", "failed": "failed", "pending": "may have been done"}

_Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would happen.")]
_Force = Annotated[
    bool, typer.Option("--force", help="Override the guards on cost and capacity. Needs an admin.")
]


def _command(verb: ActionVerb, summary: str) -> Callable[..., None]:
    argument = typer.Argument(
        metavar="LINK" if verb.on_link else "HOST", help=_LINK if verb.on_link else "Its name."
    )

    def command(
        target: Annotated[str, argument],
        yes: _Yes = False,
        dry_run: _DryRun = False,
        force: _Force = False,
        comment: Comment = None,
        by: By = None,
        url: Url = None,
        token_file: TokenFile = None,
        as_json: Json = False,
    ) -> None:
        body = {"verb": verb, "target": target, "force": force, **remark(by, comment)}
        outcome = _carry_out(Client(url, _TIMEOUT, token_file), body, yes, dry_run, as_json)
        if as_json:
            print_json(outcome)
        if outcome["error"]:
            state = outcome["action"]["state"] if outcome["action"] else ""
            fate = "would be refused" if dry_run else _FATES.get(state, "was not done")
            raise FabwatchError(f"{verb} {outcome['target']} {fate}: {outcome['error']}")
        if not as_json:
            show(_result_lines(outcome))

    command.__name__ = verb.value
    command.__doc__ = (
        f"{summary}\n\nIt shows the guards' verdicts and the cost, and asks. It exits 0 once the"
        " change is read back, and 1 if it is refused or fails.\n\n"
        f"Example: fabwatch {verb} {'leaf04:25' if verb.on_link else 'gpu017'} --dry-run"
    )
    return command


isolate = _command(ActionVerb.ISOLATE, "Take a link out of service.")
restore = _command(ActionVerb.RESTORE, "Bring back a link that fabwatch isolated.")
drain = _command(ActionVerb.DRAIN, "Keep new jobs off a host. Its running jobs go on.")
undrain = _command(ActionVerb.UNDRAIN, "Let jobs back on a host that fabwatch drained.")


def _carry_out(
    client: Client, body: Mapping[str, Any], yes: bool, dry_run: bool, as_json: bool
) -> OutcomeJson:
    asks = not (yes or dry_run)
    outcome = _send(client, {**body, "dry_run": dry_run or not yes})
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        show(_outcome_lines(outcome) if asks or not as_json else ())
    if not (asks and outcome["ok"] and outcome["guards"]):
        return outcome
    if refusal := _ask():
        return {**outcome, "ok": False, "error": refusal}
    # Send the target that was shown, since a name such as `#12` may mean another link by now.
    return _send(client, {**body, "target": outcome["target"], "dry_run": False})


def _send(client: Client, body: Mapping[str, Any]) -> OutcomeJson:
    try:
        with working("Asking the daemon"):
            outcome: OutcomeJson = client.send("POST", "actions", body, "guards")
    except (NoAnswerError, KeyboardInterrupt) as error:
        if body["dry_run"]:
            raise
        why = error.reason if isinstance(error, NoAnswerError) else "interrupted"
        raise FabwatchError(
            f"the daemon's answer was lost ({why}), so it may have been done;"
            " look at `fabwatch actions`"
        ) from None
    return outcome


def _ask() -> str | None:
    """Ask on stderr. Return why not to go ahead, or None for a yes."""
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.buffer.readline() if sys.stdin else b""
    if not (answer and sys.stdin.isatty()):  # Only a terminal echoes the end of the line.
        print(file=sys.stderr)
    if not answer:
        return "there was no answer on stdin; add --yes to do it without asking"
    return None if answer.strip().lower() in (b"y", b"yes") else "it was not confirmed"


def _outcome_lines(outcome: OutcomeJson) -> Iterator[Line]:
    what = link_name(outcome["ports"]) or outcome["target"]
    how = f", with the actuator {outcome['actuator']}" if outcome["actuator"] else ""
    yield Line(f"{outcome['verb'].capitalize()} {what}{how}", "bold")
    for guard in outcome["guards"]:
        verdict, style = ("ok", "dim") if guard["ok"] else ("REFUSES", "bold red")
        if not guard["ok"] and guard["can_force"] and outcome["ok"]:
            verdict, style = "FORCED", "bold yellow"
        yield Line(guard["reason"], "", f"  {verdict:9}{guard['name']:13}", style)
    without, with_it = (range_text(outcome[x]) for x in ("gpus_lost_without", "gpus_lost_with"))
    if outcome["guards"]:  # There are none if it has been done already.
        yield Line(f"GPUs whose work is lost: {without} without it, {with_it} with it", lead="  ")


def _result_lines(outcome: OutcomeJson) -> list[Line]:
    past, target = ActionVerb(outcome["verb"]).past, outcome["target"]
    done = f"{past.capitalize()} {target}, and read it back."
    if not outcome["guards"]:
        done = f"{target} is already {past}."
    elif outcome["dry_run"]:
        return [Line("The guards allow it. Nothing was changed.")]
    return [Line(done, "bold"), Line(outcome["undo"], lead="To undo: ", is_command=True)]


def actions(
    reset_breaker: Annotated[
        bool, typer.Option("--reset-breaker", help="Let automatic actions go on after a trip.")
    ] = False,
    forget: Annotated[
        int | None,
        typer.Option(
            metavar="ID", min=1, help="End an action whose device is gone. Needs an admin."
        ),
    ] = None,
    by: By = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """List what fabwatch has isolated or drained, what it proposes, and what it did before.

    Example: fabwatch actions
    """
    client = Client(url, token_file=token_file)
    author = {"by": remark(by, None)["by"]}
    if forget:
        client.send("POST", f"actions/{forget}/forget", author)
    if reset_breaker:
        client.send("POST", "actions/breaker/reset", author, "tripped")
    elif by and not forget:
        raise InputError("--by goes with --reset-breaker or --forget")
    page: ActionPageJson = client.whole("actions")
    # A new action shifts the pages, so one may be listed twice.
    page["actions"] = list({each["id"]: each for each in page["actions"]}.values())
    if as_json:
        print_json(page)
    elif reset_breaker and not page["breaker"]["tripped"]:
        say("The breaker is reset.")
    else:
        show(_list_lines(page))


def _list_lines(page: ActionPageJson) -> Iterator[Line]:
    if page["actuators"]:
        automatic = " and ".join(page["automatic"]) or "nothing"
        yield Line(f"Actuators: {', '.join(page['actuators'])}. Automatic: {automatic}.")
    else:
        yield Line("There is no [[actuator]], so fabwatch changes nothing.")
    yield from breaker_lines(page["breaker"])
    # What is in effect or waits is never left out, however old it is.
    shown = [
        each
        for place, each in enumerate(page["actions"])
        if place < MAX_SHOWN or each["in_effect"] or each["state"] in ("proposed", "blocked")
    ]
    rows = [
        [
            *(str(x["id"]), minute(x["at"]), x["verb"], x["target"]),
            *(x["state"] + ", in effect" * x["in_effect"], x["by"], x["reason"]),
        ]
        for x in shown
    ]
    header = "ID", "At", "Verb", "Target", "State", "By", "Reason"
    yield from table_lines(Table(header, rows, [0])) if rows else [Line("No action so far.")]
    yield from map(Line, left_out(len(page["actions"]), len(shown)))
