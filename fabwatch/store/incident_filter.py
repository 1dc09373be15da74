"""Selects incidents in the same way in memory and in the `incidents` table."""

import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from fabwatch.model.finding import Severity
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind

_NUMBER = re.compile(r"#([0-9]{1,15})")
_PLAIN = re.compile(r"[a-z0-9_-]+")  # Characters that JSON writes as they are.
_TEXTS = "summary cause cable acknowledged.by acknowledged.comment repair.by repair.comment"
_TEXT = " || ' ' || ".join(f"ifnull(json_extract(json, '$.{x}'), '')" for x in _TEXTS.split())
_NODE, _PORT, _RACK = (f"json_extract(value, '$.{x}')" for x in ("node", "port", "rack"))
_ANY_PORT = "EXISTS (SELECT 1 FROM json_each(incidents.json, '$.ports') WHERE {})"
_ANY_AFFECTED = (
    "(json_array_length(json, '$.ports') = 0"
    " AND EXISTS (SELECT 1 FROM json_each(incidents.json, '$.affected_ports') WHERE {}))"
)


class IncidentFilter(NamedTuple):
    """An incident must match all that is given. Names and text match in any case."""

    severity: Severity | None = None
    kind: Kind | None = None
    node: str = ""
    rack: str = ""
    port: str = ""  # As NODE:PORT.
    text: str = ""  # Each word must be in the incident. `#12` is its number.
    since: float = -math.inf  # It was open at some time from `since` up to `until`.
    until: float = math.inf

    def matches(self, incident: Incident) -> bool:
        nodes = (_lower(x.node) for x in incident.ports or incident.affected_ports)
        racks = (_lower(x.rack or "") for x in incident.details)
        return (
            self.severity in (None, incident.severity)
            and self.kind in (None, incident.kind)
            and (incident.resolved_at or math.inf) >= self.since
            and incident.began_at < self.until
            and (not self.node or _lower(self.node) in nodes)
            and (not self.rack or _lower(self.rack) in racks)
            and (not self.port or self.port in map(str, incident.ports))
            and all(_has_word(incident, word) for word in _lower(self.text).split())
        )

    def sql(self) -> tuple[str, list[object]]:
        """Return a condition on the rows of resolved incidents, and its parameters."""
        values: list[object] = []

        def given(value: object) -> str:
            values.append(value)
            return f"?{len(values)}"

        def may_hold(text: str) -> str:
            """Parsing every row's JSON is slow, so first look for a part of the text in it."""
            part = max(_PLAIN.findall(_lower(text)), key=len, default="")
            return f"json LIKE {given(f'%{part}%')}"

        def tests() -> Iterator[tuple[str, str]]:
            """Yield a quick test that may pass too much, and the exact one."""
            for name, value in (("severity", self.severity), ("kind", self.kind)):
                if value:
                    yield may_hold(value), f"json_extract(json, '$.{name}') = {given(value)}"
            if self.node:
                same = f"lower({_NODE}) = {given(_lower(self.node))}"
                either = f"{_ANY_PORT.format(same)} OR {_ANY_AFFECTED.format(same)}"
                yield may_hold(self.node), either
            if self.rack:
                same = f"lower({_RACK}) = {given(_lower(self.rack))}"
                yield may_hold(self.rack), _ANY_PORT.format(same)
            if self.port:
                same = f"{_NODE} || ':' || {_PORT} = {given(self.port)}"
                yield may_hold(self.port), _ANY_PORT.format(same)
            for word in words:
                wanted, kinds = given(word), _kinds_with(word)
                in_port = _ANY_PORT.format(f"instr(lower({_NODE} || ':' || {_PORT}), {wanted})")
                quick, exact = [may_hold(word)], [f"instr(lower({_TEXT}), {wanted})", in_port]
                if kinds:
                    quick += map(may_hold, kinds)
                    listed = f"SELECT value FROM json_each({given(json.dumps(kinds))})"
                    exact.insert(0, f"json_extract(json, '$.kind') IN ({listed})")
                yield " OR ".join(quick), " OR ".join(exact)

        every = dict.fromkeys(_lower(self.text).split())
        words = [word for word in every if not _NUMBER.fullmatch(word)]
        terms = [f"id = {given(int(word[1:]))}" for word in every if word not in words]
        terms.append(f"resolved = 1 AND at >= {given(self.since)}")
        if self.until < math.inf:  # No index has this column.
            terms.append(f"began_at < {given(self.until)}")
        if pairs := list(tests()):
            quick, exact = (
                " AND ".join(f"({x})" for x in each) for each in zip(*pairs, strict=True)
            )
            # A damaged row would fail the whole query, and only CASE fixes the order of tests.
            terms.append(f"CASE WHEN {quick} AND json_valid(json) THEN {exact} END")
        return " AND ".join(terms), values


def _lower(text: str) -> str:
    """Lower only ASCII letters, as SQLite does."""
    return text.encode(errors="replace").lower().decode()


@lru_cache(256)
def _kinds_with(word: str) -> list[Kind]:
    """Find the kinds that have a word that begins so, in their name or their label."""
    names = ((x, f"{x} {x.replace('_', ' ')} {x.traits.label}".lower()) for x in Kind)
    return [kind for kind, name in names if f" {word}" in f" {name}"]


def _has_word(incident: Incident, word: str) -> bool:
    if number := _NUMBER.fullmatch(word):
        return incident.id == int(number[1])
    remarks = incident.acknowledged, incident.repair and incident.repair.remark
    texts = [incident.summary, incident.lead.cause, incident.cable, *map(str, incident.ports)]
    texts += [text for each in remarks if each for text in (each.by, each.comment)]
    return word in _lower(" ".join(filter(None, texts))) or incident.kind in _kinds_with(word)
