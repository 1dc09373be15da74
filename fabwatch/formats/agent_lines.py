"""Encodes and decodes one log line of an agent's report."""

import json
from dataclasses import replace
from typing import Any

from fabwatch.model.log_line import Endpoint, LogLine
from fabwatch.model.state_codec import decode, encode
from fabwatch.util.errors import ParseError
from fabwatch.util.units import printable

_MAX_TEXT = 1024
_MAX_HOPS = 64
_LATEST = 2**33  # Seconds.


def encode_line(line: LogLine) -> str:
    """Write a line as a JSON object, with names for keys so that a newer agent can add some."""
    fields = json.loads(encode(LogLine, line))
    fields |= {"at": line.at._asdict(), "peer": line.peer and line.peer._asdict()}
    return json.dumps(_given(fields), ensure_ascii=False, separators=(",", ":"))


def decode_line(text: str) -> LogLine:
    """Read a line, and hold it to the limits that the agent's own scanner keeps."""
    try:
        fields = _printable(json.loads(text))
        for end in fields.keys() & {"at", "peer"}:
            fields[end] = {x: each for x, each in fields[end].items() if x in Endpoint._fields}
        line: LogLine = decode(LogLine, json.dumps(fields))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ParseError("not a log line that this version knows") from None
    ends = (line.at, line.peer or line.at)
    wholes = [line.code, *(x for end in ends for x in (end.guid, end.lid, *end.path))]
    if not (
        line.time
        and all(0 <= (x or 0) < _LATEST for x in (line.time, line.last_time, line.uptime))
        and all(0 <= (x or 0) < 2**64 for x in wholes)
        and all(len(end.path) <= _MAX_HOPS for end in ends)
        and 0 < line.count < 2**32
    ):
        raise ParseError("a log line has a number out of range")
    return line


def shifted(line: LogLine, seconds: float, latest: float) -> LogLine:
    time, last = (x and min(x + seconds, latest) for x in (line.time, line.last_time))
    return replace(line, time=time, last_time=last)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    known = ((name, x) for name, x in fields.items() if x is not None and x != ())
    return {name: _given(x) if isinstance(x, dict) else x for name, x in known}


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _printable(x) for name, x in value.items()}
    return printable(value[:_MAX_TEXT]) if isinstance(value, str) else value
