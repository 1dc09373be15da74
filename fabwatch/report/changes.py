"""Lays out what changed, for a terminal."""

from collections.abc import Iterator, Sequence

from fabwatch.model.api import ChangePageJson, LinkDetailJson
from fabwatch.model.changes import ChangeJson
from fabwatch.model.incident import IncidentJson
from fabwatch.report.text import Line, heading, indented, left_out, minute, seconds, span_text
from fabwatch.util.units import DAY, duration_text, plural

_MAX_GAPS = 3


def changes_lines(answer: ChangePageJson) -> Iterator[Line]:
    yield Line(answer["summary"], "bold")
    yield Line(span_text(answer["start"], answer["end"]), "dim")
    yield from (Line(text, "yellow") for text in _blind_spots(answer))
    if answer["changes"]:
        yield Line()
        yield from map(_line, answer["changes"])
        yield from indented(left_out(answer["total"], len(answer["changes"])))
    if counts := answer["counts"]:
        yield Line()
        yield Line(", ".join(f"{x} {y:,}" for x, y in counts.items()), lead="By --type: ")


def link_change_lines(answer: LinkDetailJson) -> Iterator[Line]:
    if changes := answer["changes"]:
        yield from heading("What changed")
        yield from (_line(x, _before(x, answer["incidents"])) for x in changes)
        yield from indented(left_out(answer["changes_total"] or 0, len(changes), "`changes`"))


def _blind_spots(answer: ChangePageJson) -> Iterator[str]:
    if (first := answer["records_begin"]) and seconds(first) > seconds(answer["start"]):
        yield f"Its records begin at {minute(first)}."
    gaps = sorted(answer["unwatched"], key=lambda x: seconds(x["start"]) - seconds(x["end"]))
    for gap in sorted(gaps[:_MAX_GAPS], key=lambda x: x["start"]):
        span, share = span_text(gap["start"], gap["end"]), gap["watched"]
        yield (
            f"From {span} it watched only {share:.0%}: it was stopped, or links were not read."
            if share
            else f"From {span} it was not running, or could read no link."
        )
    if (more := len(gaps) - _MAX_GAPS) > 0:
        yield f"And {plural(more, 'shorter gap')}: use --json to see them all."
    yield from answer["warnings"]


def _line(change: ChangeJson, note: str = "") -> Line:
    text = change["text"] + (f" By {change['by']}." if change["by"] else "") + note
    if burst := change.get("burst"):
        many = f"{burst['count']:,} changes of --type {change['type']}"
        text = f"{many} since {minute(burst['since'])}. The last: {text}"
    return Line(text, lead=f"  {minute(change['time'])}  ")


def _before(change: ChangeJson, latest_first: Sequence[IncidentJson]) -> str:
    for incident in reversed(latest_first):
        if 0 < (ahead := seconds(incident["began_at"]) - seconds(change["time"])) <= DAY:
            return f" That was {duration_text(ahead)} before #{incident['id']} began."
    return ""
